"""Opening the tokenizer that the flags name, or the one that a checkpoint carries."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megasel.config.data import TokenizerConfig, TokenizerKind
from megasel.data.tokenizers.base import (
    SAVED_VERSION,
    NullTokenizer,
    Tokenizer,
    read_tokenizer_file,
)
from megasel.data.tokenizers.huggingface import MAIN_FILE, SETTINGS_FILE, HuggingFaceTokenizer
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError

KINDS = (NullTokenizer.kind, SentencePieceTokenizer.kind, HuggingFaceTokenizer.kind)


def load_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    """Return the tokenizer that the checked `config` names, or None if the data must decide."""
    null_eod = config.null_tokenizer_eod_id
    if config.vocab_size and (config.kind == "null" or null_eod is not None):
        vocab_size = config.vocab_size + 1 if config.adds_end_token else config.vocab_size
        return NullTokenizer(vocab_size, null_eod)
    tokenizer = _load_from_files(config)
    if tokenizer is None:
        return None
    if config.tokenizer_hf_no_include_special_tokens and (tokenizer.prefix or tokenizer.suffix):
        _remove_prefix_and_suffix(tokenizer)
    if config.vocab_size and config.vocab_size < tokenizer.min_embeddings:
        raise UserError(
            f"--vocab-size {config.vocab_size} is less than the {tokenizer.vocab_size} tokens of "
            f"{config.tokenizer_model or config.vocab_file}; raise it or drop it. With "
            "--init-from-hf it is the model's: give a tokenizer that fits, or call "
            "resize_token_embeddings() in transformers first"
        )
    return tokenizer


def _load_from_files(config: TokenizerConfig) -> Tokenizer | None:
    if config.vocab_file and config.merge_file:
        vocab_file = Path(config.vocab_file)
        return HuggingFaceTokenizer.from_gpt2_files(vocab_file, Path(config.merge_file))
    if not config.tokenizer_model:
        return None
    path = Path(config.tokenizer_model)
    kind = config.kind or _implied_kind(path)
    if kind == "huggingface":
        return HuggingFaceTokenizer.from_name(config.tokenizer_model)
    model_file = path / SentencePieceTokenizer.MODEL_FILE if path.is_dir() else path
    return SentencePieceTokenizer.from_file(model_file)


def _implied_kind(path: Path) -> TokenizerKind:
    """Return the kind of a --tokenizer-model that comes without --tokenizer-type.

    A JSON file, a model's folder and a name on the hub are left to transformers.
    """
    if path.is_dir():
        has_model_file = (path / SentencePieceTokenizer.MODEL_FILE).exists()
        is_sentencepiece = has_model_file and not any(path.glob("*.json"))
    else:
        is_sentencepiece = path.suffix == ".model" or (path.exists() and path.suffix != ".json")
    return "sentencepiece" if is_sentencepiece else "huggingface"


def _remove_prefix_and_suffix(tokenizer: Tokenizer) -> None:
    """Make the tokenizer add no tokens around a text.

    Its files are changed too, so that an export encodes text as the run did.
    """
    tokenizer.prefix = ()
    tokenizer.suffix = ()
    changes_by_file: dict[str, dict[str, Any]] = {
        MAIN_FILE: {"post_processor": None},
        SETTINGS_FILE: {"add_bos_token": False, "add_eos_token": False},
    }
    for name, changes in changes_by_file.items():
        contents = json.loads(tokenizer.files[name]) | changes
        tokenizer.files[name] = json.dumps(contents).encode()


def load_saved_tokenizer(folder: Path, description: Mapping[str, Any]) -> Tokenizer:
    """Return the tokenizer whose `save(folder)` returned `description`."""
    version = description.get("version")
    kind = description.get("kind")
    if version != SAVED_VERSION or kind not in KINDS:
        raise UserError(
            f"the tokenizer in {folder} has kind {kind} and format version {version}, which this "
            "megasel does not read; upgrade megasel"
        )
    files = _read_saved_files(folder, description["files"])
    if kind == NullTokenizer.kind:
        return NullTokenizer(description["vocab_size"], description["eod"])
    if kind == SentencePieceTokenizer.kind:
        return SentencePieceTokenizer(files[SentencePieceTokenizer.MODEL_FILE])
    return HuggingFaceTokenizer(
        files, description["eod"], description["prefix"], description["suffix"]
    )


def _read_saved_files(folder: Path, checksums: Mapping[str, str]) -> dict[str, bytes]:
    """Read the files that `checksums` names, and refuse one that has changed."""
    remedy = "restore it from a copy"
    files = {}
    for name, checksum in checksums.items():
        # A stored name must not lead out of the folder.
        path = folder / Path(name).name
        contents = read_tokenizer_file(path, remedy)
        if hashlib.sha256(contents).hexdigest() != checksum:
            raise UserError(f"{path} has changed since it was saved; {remedy}")
        files[path.name] = contents
    return files
