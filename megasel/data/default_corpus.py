"""The text that a run without data flags trains on: Python's reference and its docstrings."""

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
FILE_NAME = "python.jsonl"
# The docstrings come from the standard library's top-level modules, and from these packages.
PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest")
# Paragraphs are joined into a document until it has this many characters.
PASSAGE_CHARS = 400
# This finds nearly all docstrings, and is much faster than parsing the modules.
DOCSTRING = re.compile(r'(?:\A|:\n +)r?"""(.*?)"""', re.DOTALL)


def default_source(cache: Cache) -> TextSource:
    """Write the corpus into the cache as JSON Lines, and return it as a source."""

    def build(folder: Path) -> None:
        lines = [json.dumps({"text": document}) + "\n" for document in default_documents()]
        if not lines:
            raise UserError("this Python ships no documentation to train on; give --data-path")
        (folder / FILE_NAME).write_text("".join(lines))

    folder = cache.entry("python", DEFAULT_CORPUS_VERSION, sys.version, build)
    return TextSource("Python's documentation", (folder / FILE_NAME,))


def default_documents() -> list[str]:
    """Return the corpus as documents of a few paragraphs each.

    No paragraph comes twice and the documents are shuffled, so any --split holds out a fair sample
    of text that training does not see.
    """
    seen: set[str] = set()
    found = []
    for text in _documentation_texts():
        document = ""
        for paragraph in text.strip().split("\n\n"):
            words = " ".join(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                document += paragraph + "\n\n"
            if len(document) >= PASSAGE_CHARS:
                found.append(document)
                document = ""
        if document:
            found.append(document)
    return sorted(found, key=lambda document: hashlib.sha256(document.encode()).digest())


def _documentation_texts() -> Iterator[str]:
    """Yield each topic of the language reference, and then the docstrings of each module."""
    with suppress(ImportError):  # Slim distributions leave the reference out.
        from pydoc_data.topics import topics

        for name in sorted(topics):
            yield topics[name]
    library = Path(sysconfig.get_path("stdlib"))
    folders = [library] + [library / package for package in PACKAGES]
    for folder in folders:
        for module in sorted(folder.glob("*.py")):
            source = module.read_text("utf-8", errors="replace")
            yield "\n\n".join(map(inspect.cleandoc, DOCSTRING.findall(source)))
