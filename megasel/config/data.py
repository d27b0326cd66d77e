"""Flags for the corpus and the tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megasel.config.flag import flag


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    data_path: tuple[str, ...] = flag((), "Text or .bin/.idx prefixes.", metavar="PATH")
    split: str = flag("969,30,1", "Shares of training, validation and test data.")
    data_cache_path: str | None = flag(None, "Folder for the cache.", metavar="DIR")
    mock_data: bool = flag(False, "Train on made-up tokens; needs --vocab-size.")


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokenizer."""

    tokenizer_type: Literal["SentencePieceTokenizer", "NullTokenizer"] | None = flag(None, "Kind.")
    tokenizer_model: str | None = flag(None, "The tokenizer's file.", metavar="PATH")
    vocab_size: int | None = flag(None, "Size of the vocabulary.", at_least=2)


def data_problems(data: DataConfig, tokenizer: TokenizerConfig) -> Iterator[str]:
    if data.mock_data and tokenizer.vocab_size is None:
        yield "--mock-data needs --vocab-size N"
