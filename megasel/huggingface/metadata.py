"""The files of an export besides its weights: config.json, generation_config.json, the tokenizer.

Much of this decides where the exported model stops generating, which is at its end tokens and at
the end of its context.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from megasel.checkpoint.reader import Checkpoint
from megasel.config.model import ModelConfig
from megasel.data.chat.template import ChatTemplate, with_chat_template
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer
from megasel.huggingface.architectures import (
    Architecture,
    choose_architecture,
    restored_architecture,
)
from megasel.huggingface.hub import CONFIG_FILE, GENERATION_FILE, JsonObject, without_loader_keys
from megasel.huggingface.origin import (
    END_TOKEN_KEY,
    Origin,
    imported_model,
    is_imported_tokenizer,
)
from megasel.huggingface.tokenizer import export_tokenizer, special_ids

# This many positions hold a prompt and the 256 tokens that transformers' pipeline adds by default.
AMPLE_POSITIONS = 512


@dataclass(frozen=True)
class ExportMetadata:
    """All that an export consists of, except for the values of its weights."""

    architecture: Architecture
    dtype_name: str
    # The content of each file, by its name.
    files: dict[str, bytes]


def export_metadata(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    includes_tokenizer: bool,
    dtype_name: str | None,
    warn: Callable[[str], None],
) -> ExportMetadata:
    """Choose the architecture and the type of a checkpoint's export, and make its small files.

    `tokenizer` gives the special tokens even if the export does not include its files.
    """
    model = checkpoint.model
    origin = checkpoint.origin
    files = {}
    may_be_qwen2 = True
    if includes_tokenizer:
        is_imported = origin is not None and is_imported_tokenizer(origin, tokenizer)
        max_length = _tokenizer_max_length(checkpoint, tokenizer)
        exported = export_tokenizer(tokenizer, max_length, warn, is_imported)
        files = dict(exported.files)
        may_be_qwen2 = exported.suits_qwen2
    if origin:
        architecture = restored_architecture(origin, model, may_be_qwen2)
    else:
        architecture = choose_architecture(model, may_be_qwen2)
    dtype_name = dtype_name or default_dtype(checkpoint, architecture)

    tokens = _token_settings(checkpoint, tokenizer)
    documents = {
        CONFIG_FILE: architecture.config(checkpoint.vocab_size, dtype_name) | tokens.config
    }
    if tokens.generation is not None:
        documents[GENERATION_FILE] = tokens.generation
    if origin:
        imported_context = imported_model(origin).model.max_positions
        for document in documents.values():
            _update_max_length(document, imported_context, model.max_positions)
    for name, document in documents.items():
        files[name] = (json.dumps(document, indent=2) + "\n").encode()
    return ExportMetadata(architecture, dtype_name, files)


def default_dtype(checkpoint: Checkpoint, architecture: Architecture) -> str:
    """Return the type that the run computed in, so that the export has the weights it evaluated."""
    shifts_gains = checkpoint.model.apply_layernorm_1p != architecture.model.apply_layernorm_1p
    if shifts_gains and checkpoint.dtype_name != "float64":
        return "float32"  # Adding 1 to a 16-bit gain would round most of it away.
    return checkpoint.dtype_name


# Special tokens


@dataclass(frozen=True)
class _TokenSettings:
    """What an export's two config files say about its special tokens."""

    # The keys to set in config.json.
    config: JsonObject
    # The whole of generation_config.json. It is None for an imported model that had no such file,
    # so that transformers goes on taking that model's defaults from config.json.
    generation: JsonObject | None


def stop_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens at which the export stops. A chat model may also stop at a turn's end."""
    tokens = _token_settings(checkpoint, tokenizer)
    if checkpoint.origin is None:
        # A run on bare ids may export no end token. Sampling then stops at the null tokenizer's,
        # which is also the one at which the run's document masks cut.
        return _end_tokens(tokens.config) or _end_tokens({END_TOKEN_KEY: tokenizer.eod})
    in_generation_config = _end_tokens(tokens.generation or {})
    if in_generation_config:
        return in_generation_config
    return _end_tokens(imported_model(checkpoint.origin).config | tokens.config)


def _token_settings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> _TokenSettings:
    ids: JsonObject = {}
    for key, token in special_ids(tokenizer).items():
        # transformers cannot build a model whose pad token has no embedding.
        has_embedding = token is not None and token < checkpoint.vocab_size
        ids[key] = token if has_embedding else None
    tokenizer_end = ids[END_TOKEN_KEY]
    if checkpoint.names_null_tokenizer and not tokenizer.files:
        tokenizer_end = tokenizer.eod
    # A --tokenizer-model may name another end token than the one that the model learned.
    ends = [token for token in (checkpoint.end_token, tokenizer_end) if token is not None]
    if checkpoint.is_chat:
        # The tokenizer's end token need not be the one that ends a turn, as in a base model's.
        template = ChatTemplate(with_chat_template(checkpoint.tokenizer(), None))
        ends = list(dict.fromkeys([*template.end_tokens(), *ends]))
    ids = _with_end_tokens(ids | {END_TOKEN_KEY: None}, ends, tokenizer)

    origin = checkpoint.origin
    if origin is None:
        return _TokenSettings(ids, generation=ids | _length_limit(checkpoint.model))
    if is_imported_tokenizer(origin, tokenizer):
        return _imported_token_settings(origin, ends, tokenizer)
    generation = _imported_generation_config(origin)
    return _TokenSettings(ids, generation=None if generation is None else generation | ids)


def _imported_token_settings(
    origin: Origin, ends: list[int], tokenizer: Tokenizer
) -> _TokenSettings:
    """Keep an imported model's special tokens, and only add `ends` to its end tokens."""
    imported_end = {END_TOKEN_KEY: imported_model(origin).config.get(END_TOKEN_KEY)}
    new_end = _with_end_tokens(imported_end, ends, tokenizer)
    generation = _imported_generation_config(origin)
    if generation is not None and ends:
        if not _end_tokens(generation):
            # transformers does not look in config.json for what generation_config.json lacks.
            generation |= imported_end
        generation = _with_end_tokens(generation, ends, tokenizer)
    return _TokenSettings({} if new_end == imported_end else new_end, generation)


def _imported_generation_config(origin: Origin) -> JsonObject | None:
    """Return a copy of the imported generation_config.json, without the loader's keys."""
    generation = origin["generation_config"]
    return None if generation is None else without_loader_keys(generation)


def _end_tokens(config: JsonObject) -> list[int]:
    """Return the end tokens in either config file, which may give one, several or none."""
    value = config.get(END_TOKEN_KEY)
    tokens = value if isinstance(value, list) else [value]
    return [token for token in tokens if type(token) is int]


def _with_end_tokens(config: JsonObject, ends: list[int], tokenizer: Tokenizer) -> JsonObject:
    """Return either config file with `ends` among its end tokens."""
    existing = _end_tokens(config)
    if set(ends) <= set(existing):
        return config
    if isinstance(tokenizer, HuggingFaceTokenizer):
        # A file that lacks the real end token may hold its model class's default id instead. In
        # this tokenizer that id is ordinary text, so only added tokens are kept.
        existing = [token for token in existing if token in tokenizer.added_ids]
    tokens = list(dict.fromkeys([*ends, *existing]))
    return config | {END_TOKEN_KEY: tokens if len(tokens) > 1 else tokens[0]}


# The context's length


def _length_limit(model: ModelConfig) -> dict[str, int]:
    """Return a `max_length` for a model that would crash when it ran out of learned positions.

    Other models get none, because transformers warns if it finds one beside `max_new_tokens`.
    """
    if model.rotary_size or model.max_positions >= AMPLE_POSITIONS:
        return {}
    return {"max_length": model.max_positions}


def _update_max_length(config: JsonObject, imported_context: int, context: int) -> None:
    """Set a `max_length` that stood for the imported model's context to the run's `context`."""
    max_length = config.get("max_length")
    if context == imported_context or not isinstance(max_length, int):
        return
    if max_length >= min(imported_context, context):
        config["max_length"] = context


def _tokenizer_max_length(checkpoint: Checkpoint, tokenizer: Tokenizer) -> int | None:
    """Return the tokenizer's `model_max_length`, or None if an imported one's own still holds."""
    model = checkpoint.model
    origin = checkpoint.origin
    if origin is None or not is_imported_tokenizer(origin, tokenizer):
        return model.max_positions
    own_length = getattr(tokenizer, "settings", {}).get("model_max_length")
    holds_a_sample = isinstance(own_length, int | float) and own_length >= model.seq_length
    has_same_context = model.max_positions == imported_model(origin).model.max_positions
    return None if holds_a_sample and has_same_context else model.max_positions
