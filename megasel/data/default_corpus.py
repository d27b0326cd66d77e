"""The text that a bare run trains on: Python's language reference and its library's docstrings."""

import hashlib
import inspect
import json
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megasel.data.cache import Cache
from megasel.data.sources import TextSource
from megasel.errors import UserError

DEFAULT_CORPUS_VERSION = 1
PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest")
PASSAGE_CHARS = 400
# Finds nearly all docstrings, much faster than parsing the modules would.
DOCSTRING = re.compile(r'(?:\A|:\n +)r?"""(.*?)"""', re.DOTALL)


def default_source(cache: Cache) -> TextSource:
    def build(folder: Path) -> None:
        lines = [json.dumps({"text": passage}) + "\n" for passage in passages()]
        if not lines:
            raise UserError("this Python ships no documentation to train on; give --data-path")
        (folder / "python.jsonl").write_text("".join(lines))

    folder = cache.entry("python", DEFAULT_CORPUS_VERSION, sys.version, build)
    return TextSource("Python's documentation", (folder / "python.jsonl",))


def passages() -> list[str]:
    """A few paragraphs each, none twice, and shuffled: any --split is then a fair, unseen draw."""
    seen: set[str] = set()
    found = []
    for text in _texts():
        passage = ""
        for paragraph in text.strip().split("\n\n"):
            words = " ".join(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                passage += paragraph + "\n\n"
            if len(passage) >= PASSAGE_CHARS:
                found.append(passage)
                passage = ""
        if passage:
            found.append(passage)
    return sorted(found, key=lambda passage: hashlib.sha256(passage.encode()).digest())


def _texts() -> Iterator[str]:
    with suppress(ImportError):  # Slim distributions leave it out.
        from pydoc_data.topics import topics

        yield from (topics[name] for name in sorted(topics))
    library = Path(sysconfig.get_path("stdlib"))
    for folder in (library, *(library / package for package in PACKAGES)):
        for module in sorted(folder.glob("*.py")):
            source = module.read_text("utf-8", errors="replace")
            yield "\n\n".join(map(inspect.cleandoc, DOCSTRING.findall(source)))
