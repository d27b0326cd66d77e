"""Tokenizing a long text piece by piece, with the tokens that it has as a whole."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

from megasel.data.tokenizers import Tokenizer

PIECE_CHARS, MAX_PIECE_CHARS = 1 << 13, 1 << 20
# No token reaches across the end of a word.
WORD_END = re.compile(r"(?<=[^\W_])(?=[ \t\n\u3002\uff0c])")
# Stands for the word before a piece. Every tokenizer takes it, even the one for bare ids.
WORD = "0"


class Piece(NamedTuple):
    text: str
    starts_document: bool = True
    ends_document: bool = True


def cut_into_pieces(strings: Iterable[str]) -> Iterator[Piece]:
    """The document that `strings` make up, cut at word ends where it has any."""
    held: list[str] = []
    size, enough, is_first = 0, 2 * PIECE_CHARS, True
    for string in chain(strings, [""]):
        held.append(string)
        size += len(string)
        if string and size < enough:
            continue
        text, start = "".join(held), 0
        while stop := _end_of_piece(text, start):
            yield Piece(text[start:stop], is_first, False)
            start, is_first = stop, False
        held, size = [text[start:]], len(text) - start
        enough = 2 * max(size, PIECE_CHARS)
    if size:
        yield Piece("".join(held), is_first, True)


def _end_of_piece(text: str, start: int) -> int | None:
    limit = start + MAX_PIECE_CHARS
    if word_end := WORD_END.search(text, start + PIECE_CHARS, limit):
        return word_end.start()
    return limit if limit < len(text) else None


@dataclass(frozen=True)
class PieceTokenizer:
    """Keeps what a tokenizer puts around a text, such as <s> or a space, out of the middle."""

    tokenizer: Tokenizer
    threads: int

    def encode(self, pieces: Sequence[Piece]) -> list[list[int]]:
        texts = [piece.text if piece.starts_document else WORD + piece.text for piece in pieces]
        encoded = self.tokenizer.encode_batch(texts, self.threads)
        if all(piece.starts_document and piece.ends_document for piece in pieces):
            return encoded
        empty, word = self.tokenizer.encode_batch(["", WORD])
        closing = empty[_shared(empty, word) :]
        opening = word[: len(word) - len(closing)]
        for piece, tokens in zip(pieces, encoded, strict=True):
            if not piece.starts_document and tokens[: len(opening)] == opening:
                del tokens[: len(opening)]
            elif not piece.starts_document:  # Cut inside a word, which WORD has joined.
                alone = self.tokenizer.encode(piece.text)
                tokens[:] = alone[_shared(alone, empty) :]
            if closing and not piece.ends_document:
                del tokens[-len(closing) :]
        return encoded


def _shared(first: list[int], second: list[int]) -> int:
    """How many tokens the two start with in common."""
    return sum(takewhile(bool, map(operator.eq, first, second)))
