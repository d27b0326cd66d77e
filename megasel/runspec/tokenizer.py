"""The tokenizer of a run that loads a checkpoint.

The loaded weights have learned what each token id means, so the run takes the checkpoint's
tokenizer unless its flags name another, and a resumed run is refused one that gives other ids.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from megasel.checkpoint.manifest import TOKENIZER_FOLDER, Manifest, SavedCheckpoint
from megasel.checkpoint.stored_flags import with_defaults
from megasel.config.data import TokenizerConfig
from megasel.config.run import Config
from megasel.data.corpus import Corpus
from megasel.data.tokenizers import Tokenizer, load_saved_tokenizer, load_tokenizer
from megasel.errors import UserError

NO_SPECIAL_TOKENS_FIELD = "tokenizer_hf_no_include_special_tokens"


def inherit_tokenizer_flags(checkpoint: SavedCheckpoint, config: Config) -> TokenizerConfig:
    """Return the tokenizer's flags, with the checkpoint's kind, size and special tokens.

    The checkpoint's files are named only once it has been verified, by `with_saved_files`.
    """
    flags = config.tokenizer
    if not config.run.init_from_hf:
        flags = _with_kind_and_size(checkpoint.manifest, flags)
    flags = _with_end_token(checkpoint.manifest, flags, is_size_given="vocab_size" in config.given)
    return _with_special_tokens(checkpoint, flags, resumes=not config.checkpoint.finetune)


def _with_kind_and_size(saved: Manifest, flags: TokenizerConfig) -> TokenizerConfig:
    """Fill in --tokenizer-type and --vocab-size."""
    if flags.has_files:
        # The embedding may have another number of rows than the tokenizer has tokens.
        has_own_size = saved.vocab_size != saved.tokenizer["vocab_size"]
        if has_own_size and not flags.vocab_size:
            return replace(flags, vocab_size=saved.vocab_size)
        return flags

    if saved.tokenizer["files"]:
        # A type that names the checkpoint's tokenizer needs no files of its own, so it is dropped.
        # GPT-2's files are saved as a Hugging Face tokenizer.
        kind_when_saved = "huggingface" if flags.kind == "gpt2" else flags.kind
        if kind_when_saved == saved.tokenizer["kind"]:
            flags = replace(flags, tokenizer_type=None)
    elif flags.kind is None and flags.vocab_size != saved.vocab_size:
        # A NullTokenizer reads text only if it is named, so the name must come back.
        flags = replace(flags, tokenizer_type=with_defaults(saved.flags)["tokenizer_type"])

    if flags.vocab_size:
        return flags
    # NullTokenizer's --vocab-size does not count its end token.
    return replace(flags, vocab_size=saved.vocab_size - int(flags.adds_end_token))


def _with_end_token(
    saved: Manifest, flags: TokenizerConfig, is_size_given: bool
) -> TokenizerConfig:
    """Fill in --null-tokenizer-eod-id, for a run on bare token ids."""
    if flags.has_files or flags.kind not in (None, "null"):
        return flags
    if flags.null_tokenizer_eod_id is None:
        flags = replace(flags, null_tokenizer_eod_id=saved.flags.get("null_tokenizer_eod_id"))
    elif saved.tokenizer["files"] and flags.kind is None:
        raise UserError(
            "--null-tokenizer-eod-id needs --tokenizer-type NullTokenizer; the checkpoint's "
            "tokenizer has its own end token"
        )
    # An end token that is named lies within the vocabulary, and adds nothing to its size.
    if flags.null_tokenizer_eod_id is not None and not is_size_given:
        flags = replace(flags, vocab_size=saved.vocab_size)
    return flags


def _with_special_tokens(
    checkpoint: SavedCheckpoint, flags: TokenizerConfig, resumes: bool
) -> TokenizerConfig:
    """Make a resumed run keep the special tokens around each document, or go on without them."""
    saved = checkpoint.manifest
    # This is None if the command says nothing about them.
    leaves_them_out = flags.tokenizer_hf_no_include_special_tokens

    if saved.tokenizer["prefix"] or saved.tokenizer["suffix"]:
        if leaves_them_out and not resumes:
            # The flag only acts on a tokenizer that is loaded from files, so name the saved ones.
            return with_saved_files(checkpoint, flags)
        if leaves_them_out and not saved.may_have_had(NO_SPECIAL_TOKENS_FIELD):
            raise UserError(
                f"{checkpoint.path} was trained with special tokens around each document; drop "
                "--tokenizer-hf-no-include-special-tokens, or start a new run with --finetune"
            )
        return flags

    uses_saved_tokenizer = resumes or not flags.has_files
    if saved.flags.get(NO_SPECIAL_TOKENS_FIELD) and uses_saved_tokenizer:
        if leaves_them_out is False:
            raise UserError(
                f"{checkpoint.path} was trained with --tokenizer-hf-no-include-special-tokens, so "
                "its tokenizer adds none; keep that, or start a new run with --finetune and "
                "--tokenizer-model"
            )
        return replace(flags, tokenizer_hf_no_include_special_tokens=True)
    return flags


def with_saved_files(checkpoint: SavedCheckpoint, flags: TokenizerConfig) -> TokenizerConfig:
    """Point flags that name no tokenizer at the checkpoint's, unless they contradict it.

    Otherwise the run would train a new tokenizer on its text, whose ids would mean other tokens.
    """
    saved = checkpoint.manifest
    if flags.has_files or not saved.tokenizer["files"]:
        return flags
    has_same_size = flags.vocab_size in (None, saved.vocab_size)
    has_same_kind = flags.kind in (None, saved.tokenizer["kind"])
    if not (has_same_size and has_same_kind):
        return flags

    path = checkpoint.path / TOKENIZER_FOLDER
    if saved.tokenizer["kind"] == "sentencepiece":
        # SentencePiece has one file, and is named by it.
        path /= next(iter(saved.tokenizer["files"]))
    return replace(flags, tokenizer_model=str(path), vocab_size=saved.vocab_size)


def inherited_tokenizer(
    checkpoint: SavedCheckpoint,
    flags: TokenizerConfig,
    resumes: bool,
    notice: Callable[[str], None],
) -> Tokenizer | None:
    """Return the checkpoint's tokenizer if the run is to use it, or None if the flags decide.

    `flags` are those from before `with_saved_files`. A resumed run prefers its saved tokenizer even
    to the same files, since another version of megasel or transformers may give other ids for them.
    """
    saved = checkpoint.manifest
    if not flags.has_files:
        takes_saved_files = with_saved_files(checkpoint, flags).has_files
        return _load_saved(checkpoint) if takes_saved_files else None
    if not resumes or not saved.tokenizer["files"]:
        return None

    saved_tokenizer = _load_saved(checkpoint)
    keeps_saved = f"the run goes on with the tokenizer in {checkpoint.path}"
    try:
        tokenizer_as_given = load_tokenizer(replace(flags, vocab_size=None))
    except UserError as error:
        # The files that the run began with may be gone by now.
        original_names = {saved.flags["tokenizer_model"], saved.flags["init_from_hf"]} - {None}
        if flags.tokenizer_model not in original_names:
            raise
        notice(f"{keeps_saved}: {error}")
        return saved_tokenizer
    assert tokenizer_as_given is not None

    # In both of these cases `check_vocabulary` goes on to compare the two byte for byte.
    if saved_tokenizer.kind == tokenizer_as_given.kind == "sentencepiece":
        return None
    if not saved_tokenizer.vocabulary().items() <= tokenizer_as_given.vocabulary().items():
        return None

    if saved_tokenizer.describe() != tokenizer_as_given.describe():
        notice(
            f"{keeps_saved}, not with {flags.tokenizer_model or flags.vocab_file} as it loads today"
        )
    return saved_tokenizer


def check_vocab_size(checkpoint: SavedCheckpoint, vocab_size: int) -> None:
    """Refuse a vocabulary of another size than the checkpoint's."""
    saved_size = checkpoint.manifest.vocab_size
    if saved_size != vocab_size:
        raise UserError(
            f"{checkpoint.path} has a vocabulary of {saved_size} tokens, and this run one of "
            f"{vocab_size}; drop --vocab-size and the tokenizer's flags to use its own"
        )


def check_vocabulary(
    checkpoint: SavedCheckpoint, flags: TokenizerConfig, corpus: Corpus, resumes: bool
) -> None:
    """Refuse a corpus whose token ids do not mean what the checkpoint's weights have learned."""
    check_vocab_size(checkpoint, corpus.vocab_size)
    is_newly_trained = corpus.tokenizer.files and not flags.has_files
    if is_newly_trained:
        raise UserError(
            f"{checkpoint.path} holds no tokenizer for this text, and the ids of a new one would "
            "mean nothing to its weights; give --tokenizer-model, or the data that it was "
            "trained on"
        )
    if resumes and _has_other_files(checkpoint, corpus.tokenizer):
        if corpus.data.chat_template and not _has_other_tokens(checkpoint, corpus.tokenizer):
            raise UserError(
                f"{checkpoint.path} was trained with another chat template; drop --chat-template "
                "to use its own, or start a new run with --finetune"
            )
        raise UserError(
            f"{checkpoint.path} was trained with another tokenizer; drop --tokenizer-model, "
            "--vocab-file and --merge-file to use its own, or start a new run with --finetune"
        )


def tokenizer_changes(checkpoint: SavedCheckpoint, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield a warning for each way in which the run's tokenizer differs from the checkpoint's."""
    saved = checkpoint.manifest.tokenizer
    if _has_other_files(checkpoint, tokenizer) and _has_other_tokens(checkpoint, tokenizer):
        yield f"{checkpoint.path} was trained with another tokenizer than this run's"
    if tokenizer.files:
        return

    has_end_tokens = saved["eod"] is not None and tokenizer.eod is not None
    if has_end_tokens and saved["eod"] != tokenizer.eod:
        yield (
            f"changed since the checkpoint: documents ended with {saved['eod']}, and now "
            f"{tokenizer.eod}"
        )
    if saved["files"]:
        yield f"{checkpoint.path} holds a tokenizer, and this run's checkpoints will hold none"


def _load_saved(checkpoint: SavedCheckpoint) -> Tokenizer:
    return load_saved_tokenizer(checkpoint.path / TOKENIZER_FOLDER, checkpoint.manifest.tokenizer)


def _has_other_files(checkpoint: SavedCheckpoint, tokenizer: Tokenizer) -> bool:
    """Return whether both have files, and those differ. Bare ids may stand for any tokenizer."""
    saved_files = checkpoint.manifest.tokenizer["files"]
    files = tokenizer.describe()["files"]
    return bool(saved_files and files) and saved_files != files


def _has_other_tokens(checkpoint: SavedCheckpoint, tokenizer: Tokenizer) -> bool:
    """Return whether the vocabulary or the special tokens around a document differ."""
    saved = _load_saved(checkpoint)
    return (
        saved.vocabulary_id() != tokenizer.vocabulary_id()
        or saved.prefix != tokenizer.prefix
        or saved.suffix != tokenizer.suffix
    )
