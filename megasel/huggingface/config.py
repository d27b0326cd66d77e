"""--init-from-hf, first half: the flags that follow from a model. It needs no torch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.config.flag import flag_name
from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.data.cache import Cache, default_cache_folder
from megasel.data.sources import TextSource, find_blends
from megasel.data.tokenizers import load_tokenizer
from megasel.data.tokenizers.huggingface import GPT2_FILES, MAIN_FILE
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import raise_problems
from megasel.huggingface.hub import CONFIG_FILE, model_folder
from megasel.huggingface.pretrained import Pretrained, read_pretrained


def with_pretrained_shape(config: Config) -> Config:
    """`config` with the shape, vocabulary and tokenizer of its --init-from-hf model, if any.

    Call it between `read_config` and `validated`. It downloads no weights.
    """
    name = config.run.init_from_hf
    if name is None:
        return config
    folder = model_folder(name)
    pretrained = read_pretrained(folder / CONFIG_FILE)
    model = _model(config, pretrained)
    tokenizer = _tokenizer(config.tokenizer, pretrained, folder)
    raise_problems(
        [
            *_contradictions(config, pretrained, name),
            *_length_problems(model, pretrained, name),
            *_tokenizer_problems(config, tokenizer, pretrained.vocab_size, name),
        ]
    )
    return replace(config, model=model, tokenizer=tokenizer)


def _model(config: Config, pretrained: Pretrained) -> ModelConfig:
    longest = min(pretrained.max_positions, pretrained.window or pretrained.max_positions)
    # Rotary positions have no weights, so their limit is the user's to move.
    limit = config.model.max_position_embeddings or longest
    model = replace(replace(config.model, max_position_embeddings=limit), **pretrained.flags)
    if "seq_length" in config.given:
        return model
    return replace(model, seq_length=min(model.seq_length, model.max_positions))


def _contradictions(config: Config, pretrained: Pretrained, name: str) -> Iterator[str]:
    for field, needed in pretrained.flags.items():
        given = getattr(config.model, field)
        if field in config.given and given != needed:
            yield (
                f"{_spelled(field, given)} contradicts {name}, which has "
                f"{_spelled(field, needed)}; drop the flag"
            )


def _spelled(field: str, value: Any) -> str:
    flag = flag_name(field)
    if isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {value}"


def _length_problems(model: ModelConfig, pretrained: Pretrained, name: str) -> Iterator[str]:
    window = pretrained.window
    if window and max(model.seq_length, model.max_positions) > window:
        field = "seq_length" if model.seq_length > window else "max_position_embeddings"
        yield (
            f"{_spelled(field, getattr(model, field))} is above the sliding_window of {name}, and "
            f"megasel has no sliding-window attention; give at most {window}"
        )
    if not model.rotary_size and model.seq_length > model.max_positions:
        yield (
            f"--seq-length {model.seq_length} is above the {model.max_positions} positions that "
            f"{name} has learned; lower it"
        )


def _tokenizer(given: TokenizerConfig, pretrained: Pretrained, folder: Path) -> TokenizerConfig:
    """The user's files, or else the model's, of the kind that --tokenizer-type asks for."""
    # NullTokenizer's --vocab-size does not count its end token.
    own = replace(given, vocab_size=pretrained.vocab_size - (given.kind == "null"))
    if given.has_files:
        return own
    vocab, merges = (folder / file for file in GPT2_FILES)
    pieces = folder / SentencePieceTokenizer.MODEL_FILE
    # Qwen2 has files of these names too, but splits text by other rules.
    has_gpt2_files = pretrained.model_type == "gpt2" and vocab.exists() and merges.exists()
    if given.kind in (None, "huggingface") and ((folder / MAIN_FILE).exists() or has_gpt2_files):
        return replace(own, tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    if given.kind in (None, "sentencepiece") and pieces.exists():
        return replace(own, tokenizer_model=str(pieces))
    if given.kind == "gpt2" and has_gpt2_files:
        return replace(own, vocab_file=str(vocab), merge_file=str(merges))
    return own


def _tokenizer_problems(
    config: Config, tokenizer: TokenizerConfig, rows: int, name: str
) -> Iterator[str]:
    if config.tokenizer.vocab_size not in (None, tokenizer.vocab_size):
        yield (
            f"--vocab-size {config.tokenizer.vocab_size} contradicts {name}, which has "
            f"--vocab-size {tokenizer.vocab_size}; drop the flag"
        )
    if tokenizer.kind == "null" or any(tokenizer.problems()) or any(config.data.problems()):
        return  # `validated` reports those.
    loaded = load_tokenizer(replace(tokenizer, vocab_size=None))
    if loaded is None and _reads_text(config.data):
        # Otherwise a new tokenizer would be trained, whose ids mean nothing to the weights.
        yield (
            f"{name} has no tokenizer to read text with; give --tokenizer-model, tokenized data "
            "or --mock-data"
        )
    if loaded is not None and loaded.vocab_size > rows:
        yield (
            f"the tokenizer {tokenizer.tokenizer_model or tokenizer.vocab_file} has "
            f"{loaded.vocab_size} tokens, but {name} has embeddings for {rows}; give a tokenizer "
            "that fits, or call resize_token_embeddings() in transformers first"
        )


def _reads_text(data: DataConfig) -> bool:
    if data.mock_data or not data.paths_by_flag:
        return not data.mock_data
    blends = find_blends(data, Cache(default_cache_folder(), log=lambda _: None))
    return any(isinstance(s, TextSource) for blend in blends.values() for s in blend.sources)
