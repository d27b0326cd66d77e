"""Bytes that can be read only once, from start to end: pipes, and compressed data."""

import gzip
import hashlib
import importlib
import io
import re
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

from megasel.data.files.names import format_suffix
from megasel.errors import UserError

STANDARD_INPUT = "-"
BUFFER_BYTES = 1 << 16
# Formats are recognised by this many bytes at the start of a file, which are called its head.
HEAD_BYTES = 4096
GZIP_MAGIC = b"\x1f\x8b"
XZ_MAGIC = b"\xfd7zXZ\0"
# bzip2's header is followed by a first block, or by the end of the stream.
BZIP2_MAGIC = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
# Zstandard starts with a frame of data, or with a skippable frame if pzstd wrote it.
ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


class Pipe:
    """Standard input, or a path such as the shell's `<(command)`. It can be read only once."""

    def __init__(self, name: str) -> None:
        self.name = name
        # The digest of the content is known only after `copy_to`.
        self.sha256: str | None = None
        self._copy: IO[bytes] | None = None

    def __str__(self) -> str:
        return "standard input" if self.name == STANDARD_INPUT else self.name

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        """Open the pipe as `Path.open` opens a file, or open its copy if it has one."""
        if self._copy:
            self._copy.seek(0)
            yield self._copy
        elif self.name != STANDARD_INPUT:
            with Path(self.name).open(mode) as file:
                yield file
        elif sys.stdin is None or sys.stdin.isatty():
            raise UserError(
                "- means standard input, but nothing is piped in; do so, or give a path"
            )
        else:
            yield sys.stdin.buffer

    def copy_to(self, copy: IO[bytes]) -> None:
        """Read the pipe into `copy`, which `open` then gives any number of times."""
        digest = hashlib.sha256()
        with self.open() as file:
            while block := file.read(BUFFER_BYTES):
                digest.update(block)
                copy.write(block)
        copy.flush()
        self._copy = copy
        self.sha256 = digest.hexdigest()


Input = Path | Pipe


def input_suffix(file: Input) -> str:
    """Return the suffix that names the input's format. A pipe has none."""
    return "" if isinstance(file, Pipe) else format_suffix(file)


def paths_of(inputs: Iterable[Input]) -> list[Path]:
    """Return a path for each input, with which to check its read permissions."""
    paths = []
    for file in inputs:
        if isinstance(file, Path):
            paths.append(file)
        else:
            paths.append(Path("/dev/stdin" if file.name == STANDARD_INPUT else file.name))
    return paths


def pipes_among(inputs: Iterable[Input]) -> list[Pipe]:
    """Return the inputs that are pipes, and refuse a pipe that is named twice."""
    pipes = [file for file in inputs if isinstance(file, Pipe)]
    for name, count in Counter(map(str, pipes)).items():
        if count > 1:
            raise UserError(f"{name} can be read only once; name it once, or save it to a file")
    return pipes


@contextmanager
def rereadable(pipes: Iterable[Pipe], folder: Path) -> Iterator[None]:
    """Copy the pipes into `folder`, so that they can be read many times inside this context.

    The copies have no names, so not even a killed process leaves them behind.
    """
    with ExitStack() as stack:
        for pipe in pipes:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                pipe.copy_to(stack.enter_context(tempfile.TemporaryFile(dir=folder)))
            except OSError as error:
                raise UserError(
                    f"cannot copy {pipe} into {folder}: {error.strerror}; make room there, or "
                    "give megasel preprocess a tokenizer, so that it needs no copy"
                ) from None
        yield


def peek(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """Return the head of `stream`, and a stream that still starts with that head."""
    head = stream.read(HEAD_BYTES)
    return head, io.BufferedReader(_PrefixedStream(head, stream), BUFFER_BYTES)


class _PrefixedStream(io.RawIOBase):
    """A stream that gives the bytes `head`, and then those of `rest`."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)


class DamagedStream(Exception):
    """Compressed data is cut off or damaged. The message says how."""


@contextmanager
def decompressed(stream: IO[bytes], file_name: str) -> Iterator[IO[bytes]]:
    """Give `stream` decompressed if it is gzip, Zstandard, xz or bzip2, and otherwise as it is.

    The head decides, since a pipe has no suffix. Reading damaged data raises `DamagedStream`.
    """
    head, stream = peek(stream)
    decompressor = _open_decompressor(head, stream)
    if decompressor is None:
        if file_name.lower().endswith((".zst", ".zstd")):
            raise DamagedStream("the Zstandard data is cut off or damaged (it has no header)")
        yield stream
        return
    try:
        with decompressor.file as plain:
            yield plain
            # xz and bzip2 stop without an error at a later stream whose header is damaged.
            if not plain.read(1) and stream.read(1):
                raise EOFError("more follows its end")
    except decompressor.errors as error:
        raise DamagedStream(
            f"the {decompressor.name} data is cut off or damaged ({error})"
        ) from None


class _Decompressor(NamedTuple):
    """A file of decompressed bytes, with the errors that its library raises for damaged data."""

    name: str
    file: Any
    errors: tuple[type[Exception], ...]


def _open_decompressor(head: bytes, stream: IO[bytes]) -> _Decompressor | None:
    if head.startswith(GZIP_MAGIC):
        file = gzip.GzipFile(fileobj=stream, mode="rb")
        return _Decompressor("gzip", file, (EOFError, zlib.error, gzip.BadGzipFile))
    if ZSTD_MAGIC.match(head):
        zstd = _import_zstd()
        # The default limit refuses what `zstd --long=31` writes, and so do pyarrow's streams.
        window_limit = zstd.DecompressionParameter.window_log_max
        _, largest_window = window_limit.bounds()
        file = zstd.ZstdFile(stream, options={window_limit: largest_window})
        return _Decompressor("Zstandard", file, (EOFError, zstd.ZstdError))
    if head.startswith(XZ_MAGIC):
        lzma = _import_optional("lzma")
        return _Decompressor("xz", lzma.open(stream), (EOFError, lzma.LZMAError))
    if BZIP2_MAGIC.match(head):
        bz2 = _import_optional("bz2")
        return _Decompressor("bzip2", bz2.open(stream), (EOFError, OSError))
    return None


def _import_optional(name: str) -> ModuleType:
    """Import a module of the standard library that some builds of Python lack."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"this Python was built without {name}; unpack the data") from None


def _import_zstd() -> ModuleType:
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError:
        raise UserError(
            "Zstandard data needs the package backports.zstd; pip install it, or unpack the data"
        ) from None
    return zstd
