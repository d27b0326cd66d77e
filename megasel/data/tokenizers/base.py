"""What every tokenizer offers, and the null tokenizer, whose text is bare token ids."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from megasel.errors import UserError

# This is the format version of `Tokenizer.describe`, whose result checkpoints store.
SAVED_VERSION = 1
MAX_FILE_BYTES = 1 << 28
# The null tokenizer refuses a longer number before it parses it.
MAX_ID_DIGITS = 18


class Tokenizer(ABC):
    """Turns text into token ids and back, and can be saved with a checkpoint."""

    # Checkpoints store the kind, and messages use the name.
    kind: ClassVar[str]
    name: ClassVar[str]

    vocab_size: int
    # This token ends a document, if the tokenizer has one.
    eod: int | None
    # The pad token is ambiguous if it also has another role, such as ending a document. Both fields
    # follow from `files`, so `describe` leaves them out.
    pad: int | None = None
    pad_is_ambiguous: bool = False
    # These tokens go before and after each document, as Llama's start token does.
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    # The files stay in memory, so a checkpoint gets what the run used even if the originals change.
    files: dict[str, bytes]

    @property
    def min_embeddings(self) -> int:
        """Return the fewest embeddings with which a model can still read its text."""
        return self.vocab_size

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Return the tokens of each text, without `prefix`, `suffix` or end token."""

    @abstractmethod
    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of the tokens."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def refusal(self, texts: Sequence[str]) -> str | None:
        """Return why one of `texts` cannot be encoded, or None if all can."""
        return None

    def vocabulary(self) -> dict[str, int]:
        """Return the id of each token, by its text."""
        return {}

    def vocabulary_id(self) -> str:
        """Return a digest of the tokens and the end token, whatever files they came in."""
        return _digest([self.vocabulary(), self.eod])

    def describe(self) -> dict[str, Any]:
        """Return what `load_saved_tokenizer` needs beside the files, in a form for JSON."""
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
        """Return a digest that changes with any of the tokenizer's files and special tokens."""
        return _digest(self.describe())

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tokenizer's files into `folder`, and return its description."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        return self.describe()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_tokenizer_file(path: Path, remedy: str = "check the path") -> bytes:
    """Return the file's contents, and refuse one that is too large to be a tokenizer's."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is too large to be a tokenizer's file; {remedy}")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {path}: {error.strerror}; {remedy}") from None


class NullTokenizer(Tokenizer):
    """Reads text that is token ids with spaces between them.

    The last of its `vocab_size` ids ends a document, unless `eod` names another.
    """

    kind = "null"
    name = "null"

    def __init__(self, vocab_size: int, eod: int | None = None) -> None:
        self.vocab_size = vocab_size
        self.eod = vocab_size - 1 if eod is None else eod
        self.files = {}

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [list(map(int, text.split())) for text in texts]

    def decode(self, tokens: Iterable[int]) -> str:
        return " ".join(str(int(token)) for token in tokens)

    def refusal(self, texts: Sequence[str]) -> str | None:
        for text in texts:
            for match in re.finditer(r"\S+", text):
                word = match[0]
                is_number = word.isdecimal() and len(word) <= MAX_ID_DIGITS
                if not is_number or int(word) >= self.vocab_size:
                    return f"NullTokenizer takes ids up to {self.vocab_size - 1}, not {word[:40]!r}"
        return None
