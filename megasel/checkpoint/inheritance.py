"""What a run takes from its checkpoint besides tensors, so that it stays the run that it was."""

from collections.abc import Callable
from dataclasses import replace

from megasel.checkpoint.compatibility import saved_flags, saved_tokenizer, tokenizer_flags
from megasel.checkpoint.finding import Found
from megasel.checkpoint.manifest import Manifest
from megasel.config.rate_schedule import SCHEDULE_FIELDS
from megasel.config.run import Config
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.errors import UserError

DROPOUT_FIELDS = ("hidden_dropout", "attention_dropout")
# Megatron's scheduler also holds the weight decay.
SCHEDULER_FIELDS = (*SCHEDULE_FIELDS, "weight_decay")


def with_saved_rates(saved: Manifest, config: Config, resumes: bool) -> Config:
    """`config` with the flags of the optimizer that it takes from the checkpoint."""
    config = _with_imported_defaults(saved, config, resumes)
    if not config.checkpoint.keeps_schedule:
        return config
    flags = saved_flags(saved)
    scheduler = {name: flags[name] for name in SCHEDULER_FIELDS}
    return replace(config, optimizer=replace(config.optimizer, **scheduler))


def _with_imported_defaults(saved: Manifest, config: Config, resumes: bool) -> Config:
    """An imported model's run keeps its dropout and learning rate, unless flags give others."""
    if not (resumes if config.run.init_from_hf else saved.origin):
        return config
    dropout = {k: getattr(saved.model, k) for k in DROPOUT_FIELDS if k not in config.given}
    optimizer = config.optimizer
    if "lr" not in config.given:
        optimizer = replace(optimizer, lr=max(saved.flags["lr"], optimizer.min_lr))
    return replace(config, model=replace(config.model, **dropout), optimizer=optimizer)


def inherited_tokenizer(
    found: Found, config: Config, resumes: bool, notice: Callable[[str], None]
) -> Tokenizer | None:
    """The checkpoint's tokenizer, if the run is to use it instead of what the flags name.

    The same Hugging Face files can give other ids under another megasel or transformers.
    """
    flags, saved = config.tokenizer, found.manifest
    if not flags.has_files:
        return saved_tokenizer(found) if tokenizer_flags(found, flags).has_files else None
    if not resumes or not saved.tokenizer["files"]:
        return None
    own = saved_tokenizer(found)
    keeps = f"the run goes on with the tokenizer in {found.path}"
    try:
        named = load_tokenizer(replace(flags, vocab_size=None))
    except UserError as error:
        names = {saved.flags["tokenizer_model"], saved.flags["init_from_hf"]} - {None}
        if flags.tokenizer_model not in names:
            raise
        notice(f"{keeps}: {error}")
        return own
    assert named is not None
    if own.kind == named.kind == "sentencepiece":
        return None  # Those are compared byte for byte.
    if not own.vocabulary().items() <= named.vocabulary().items():
        return None
    if own.describe() != named.describe():
        notice(f"{keeps}, not with {flags.tokenizer_model or flags.vocab_file} as it loads today")
    return own
