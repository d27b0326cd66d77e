"""--use-checkpoint-args: the model's flags come from the checkpoint in --load."""

from dataclasses import asdict, replace
from pathlib import Path

from megasel.checkpoint.finding import Found, candidates, checkpoint_at
from megasel.checkpoint.manifest import DamageError, read_manifest
from megasel.config.checkpoint import CheckpointConfig
from megasel.config.flag import flag_name
from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.errors import UserError, raise_problems

# These belong to the job: they choose kernels and padding.
JOB_FIELDS = {
    "attention_backend",
    "use_flash_attn",
    "attention_softmax_in_fp32",
    "make_vocab_size_divisible_by",
}
# A checkpoint allows a change of these, but under this flag Megatron would overrule it.
OVERRULED_FIELDS = ("hidden_dropout", "attention_dropout", "rotary_base", "rotary_percent")
# Megatron has no defaults for these.
SHAPE_FIELDS = {"num_layers", "hidden_size", "num_attention_heads"}


def with_saved_model(config: Config) -> Config:
    """`config` with the checkpoint's value for each flag of the model that was not given.

    Call it between `read_config` and `validated`. It reads no weights.
    """
    found = _newest_readable(config.checkpoint)
    if found is None:
        if not (config.run.init_from_hf or config.given >= SHAPE_FIELDS):
            raise UserError(
                f"--load {config.checkpoint.load} holds no checkpoint for --use-checkpoint-args to "
                "take the model from; check the path, or give the model's flags"
            )
        return config
    saved, tokenizer = asdict(found.manifest.model), config.tokenizer
    raise_problems(
        f"{flag_name(name)} {value} contradicts {found.path}, which has {saved[name]}; give that "
        "value, or give all of the model's flags instead of --use-checkpoint-args"
        for name in OVERRULED_FIELDS
        if name in config.given and (value := getattr(config.model, name)) != saved[name]
    )
    if not (tokenizer.vocab_size or tokenizer.has_files):
        # NullTokenizer's --vocab-size does not count its end token.
        size = found.manifest.vocab_size - (tokenizer.kind == "null")
        tokenizer = replace(tokenizer, vocab_size=size)
    return replace(config, model=_model(config, found.manifest.model), tokenizer=tokenizer)


def _model(config: Config, saved: ModelConfig) -> ModelConfig:
    kept = {k: v for k, v in asdict(config.model).items() if k in config.given | JOB_FIELDS}
    if not saved.rotary_size and kept.get("seq_length", saved.seq_length) != saved.seq_length:
        # The table of positions keeps its size.
        kept.setdefault("max_position_embeddings", saved.max_positions)
    return replace(saved, **kept)


def _newest_readable(flags: CheckpointConfig) -> Found | None:
    """The run itself checks the files later, and reports what it passes over."""
    folder = Path(flags.load or "")
    if flags.ckpt_step:
        folder = checkpoint_at(folder, flags.ckpt_step)
    paths = candidates(folder, warn=lambda _: None)
    for path in paths:
        try:
            return Found(path, read_manifest(path))
        except DamageError:
            if path == paths[-1]:
                raise
    return None
