"""The syntax of --pipeline-model-parallel-layout, such as `Et*3|(tt|)*2,L`."""

import re

MAX_LETTERS = 1 << 13
# A group, and then a single letter, that is repeated.
REPEATS = (r"\(([^()]+)\)\*([0-9]{1,9})", r"([^)])\*([0-9]{1,9})")


def parse_layout(text: str) -> tuple[int, ...]:
    """The layers in each chunk."""
    text = _limited(text.replace(",", ""))
    for pattern in REPEATS:
        text = _limited(re.sub(pattern, lambda m: _limited(m[1], int(m[2])), text))
    if "m" in text:
        raise ValueError("has an m, but megasel does not support multi-token prediction")
    if not re.fullmatch(r"E[t|]*L", text):
        raise ValueError(
            "must be E, then a t for each layer and a | between chunks, then L; t*3 and (t|)*3 "
            "repeat, as in 'Et*3|(tt|)*2,L'"
        )
    if "||" in text:
        raise ValueError("has an empty chunk; give each a layer, the embedding or the loss")
    return tuple(chunk.count("t") for chunk in text.split("|"))


def _limited(text: str, times: int = 1) -> str:
    if len(text) * times > MAX_LETTERS:
        raise ValueError(f"is over {MAX_LETTERS:,} letters long when written out")
    return text * times
