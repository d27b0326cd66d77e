"""--init-from-hf, first half: the flags that follow from a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.config.flag import flag_name
from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.config.training import PRETRAINED_LR
from megasel.data.sources import TextSource, find_blends, sources_in
from megasel.data.tokenizers.huggingface import GPT2_FILES, MAIN_FILE
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import raise_problems
from megasel.huggingface.hub import config_file, model_file, read_object
from megasel.huggingface.pretrained import Pretrained, read_pretrained


def with_pretrained_shape(config: Config) -> Config:
    """`config` with the shape, tokenizer and defaults of its --init-from-hf model, if any.

    Call it between `read_config` and `validated`. It downloads no weights.
    """
    name = config.run.init_from_hf
    if name is None:
        return config
    path = config_file(name)
    pretrained = read_pretrained(read_object(path), str(path))
    model = _model(config, pretrained)
    tokenizer = _tokenizer(config.tokenizer, pretrained, name)
    raise_problems(
        [
            *_contradictions(config, pretrained, name),
            *_length_problems(model, pretrained, name),
            *_tokenizer_problems(config, tokenizer, name),
        ]
    )
    optimizer = config.optimizer
    if "lr" not in config.given:
        optimizer = replace(optimizer, lr=max(PRETRAINED_LR, optimizer.min_lr))
    return replace(config, model=model, tokenizer=tokenizer, optimizer=optimizer)


def has_tokenizer(name: str) -> bool:
    files = (MAIN_FILE, SentencePieceTokenizer.MODEL_FILE, GPT2_FILES[0])
    return any(model_file(name, file) for file in files)


def _model(config: Config, pretrained: Pretrained) -> ModelConfig:
    defaults = {k: value for k, value in pretrained.defaults.items() if k not in config.given}
    model = replace(config.model, **defaults | pretrained.flags)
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


def _tokenizer(given: TokenizerConfig, pretrained: Pretrained, name: str) -> TokenizerConfig:
    """The user's files, or else the model's, of the kind that --tokenizer-type asks for."""
    # NullTokenizer's --vocab-size does not count its end token.
    own = replace(given, vocab_size=pretrained.vocab_size - (given.kind == "null"))
    if given.has_files:
        return own
    if given.kind in (None, "huggingface") and has_tokenizer(name):
        return replace(own, tokenizer_type="HuggingFaceTokenizer", tokenizer_model=name)
    if given.kind == "sentencepiece":
        pieces = model_file(name, SentencePieceTokenizer.MODEL_FILE)
        return replace(own, tokenizer_model=str(pieces)) if pieces else own
    # Qwen2 has files of GPT-2's names too, but splits text by other rules.
    if given.kind == "gpt2" and not pretrained.flags["swiglu"]:
        vocab, merges = (model_file(name, file) for file in GPT2_FILES)
        if vocab and merges:
            return replace(own, vocab_file=str(vocab), merge_file=str(merges))
    return own


def _tokenizer_problems(config: Config, tokenizer: TokenizerConfig, name: str) -> Iterator[str]:
    if config.tokenizer.vocab_size not in (None, tokenizer.vocab_size):
        yield (
            f"--vocab-size {config.tokenizer.vocab_size} contradicts {name}, which has "
            f"--vocab-size {tokenizer.vocab_size}; drop the flag"
        )
    if tokenizer.kind == "null" or any(tokenizer.problems()) or any(config.data.problems()):
        return  # `validated` reports those.
    if not tokenizer.has_files and _reads_text(config.data):
        # Otherwise a new tokenizer would be trained, whose ids mean nothing to the weights.
        yield (
            f"{name} has no tokenizer to read text with; give --tokenizer-model, tokenized data "
            "or --mock-data"
        )


def _reads_text(data: DataConfig) -> bool:
    sources = sources_in(find_blends(data, log=lambda _: None))
    return any(isinstance(each, TextSource) for each in sources) if sources else not data.mock_data
