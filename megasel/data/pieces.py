"""Tokenizing a long text piece by piece, with the tokens that it has as a whole."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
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
    # Part of a file that is one document, which --split must be able to divide.
    is_divisible: bool = False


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
            yield Piece(text[start:stop], is_first, False, is_divisible=True)
            start, is_first = stop, False
        held, size = [text[start:]], len(text) - start
        enough = 2 * max(size, PIECE_CHARS)
    if size:
        yield Piece("".join(held), is_first, True, is_divisible=True)


def _end_of_piece(text: str, start: int) -> int | None:
    limit = start + MAX_PIECE_CHARS
    if word_end := WORD_END.search(text, start + PIECE_CHARS, limit):
        return word_end.start()
    return limit if limit < len(text) else None


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece], threads: int) -> list[list[int]]:
    """Keeps the space that a tokenizer may put before a text out of the middle."""
    texts = [piece.text if piece.starts_document else WORD + piece.text for piece in pieces]
    encoded = tokenizer.encode_batch(texts, threads)
    if all(piece.starts_document for piece in pieces):
        return encoded
    opening = tokenizer.encode(WORD)
    for piece, tokens in zip(pieces, encoded, strict=True):
        if not piece.starts_document and tokens[: len(opening)] == opening:
            del tokens[: len(opening)]
        elif not piece.starts_document:  # Cut inside a word, which WORD has joined.
            tokens[:] = tokenizer.encode(piece.text)
    return encoded
