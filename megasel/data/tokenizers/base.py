"""What every tokenizer offers."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from megasel.errors import UserError

SAVED_VERSION = 1
MAX_FILE_BYTES = 1 << 28


class Tokenizer(ABC):
    kind: ClassVar[str]
    name: ClassVar[str]

    vocab_size: int
    # The token that ends a document, if the tokenizer has one.
    eod: int | None
    # The token that pads, if it has one, and whether that id has another role too, such as ending
    # a document. Both follow from `files`, so `describe` leaves them out.
    pad: int | None = None
    pad_is_ambiguous: bool = False
    # What it puts before and after each document, such as Llama's start token.
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    # Held in memory, so a checkpoint gets what the run used even if the originals have changed.
    files: dict[str, bytes]

    @property
    def least_vocab_size(self) -> int:
        """The fewest embeddings that a model can have and still read its text."""
        return self.vocab_size

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """The tokens of each text, without `prefix`, `suffix` or end token."""

    @abstractmethod
    def decode(self, tokens: Iterable[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def refusal(self, texts: Sequence[str]) -> str | None:
        """Why one of `texts` cannot be encoded, if so."""
        return None

    def vocabulary(self) -> dict[str, int]:
        return {}

    def vocabulary_id(self) -> str:
        """Equal for tokenizers with the same tokens and end token, whatever files they came in."""
        return _digest([self.vocabulary(), self.eod])

    def describe(self) -> dict[str, Any]:
        return {
            "version": SAVED_VERSION,
            "kind": self.kind,
            "vocab_size": self.vocab_size,
            "eod": self.eod,
            "prefix": list(self.prefix),
            "suffix": list(self.suffix),
            "files": {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()},
        }

    def fingerprint(self) -> str:
        return _digest(self.describe())

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tokenizer's files. `load_saved_tokenizer` takes the JSON-able result."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        return self.describe()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_tokenizer_file(path: Path, remedy: str = "check the path") -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is too large to be a tokenizer's file; {remedy}")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {path}: {error.strerror}; {remedy}") from None
