"""Reading records from JSON: one on each line, or an array of them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from megasel.data.files.streams import Input
from megasel.data.files.textfiles import MAX_LINE_CHARS, WRONG_KEY_REMEDY, BadRecord, is_unicode
from megasel.errors import UserError

# The parser's own limit depends on Python's version and on the caller's stack. A fixed limit below
# it makes --skip-bad-lines skip the same lines everywhere.
MAX_NESTING = 256
# Once parsed, each character of numbers and brackets takes up to 30 bytes of memory.
MAX_CHARS_OUTSIDE_STRINGS = 1 << 24
BLOCK_CHARS = 1 << 16
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
# Files that were joined with cat may have byte-order marks between their values.
NOT_SPACE = re.compile(r"[^\s\ufeff]")
TYPE_NAMES = {type(None): "null", bool: "true or false", float: "a number", list: "a list"}
# Python refuses to parse an integer of thousands of digits.
MAX_INTEGER_DIGITS = 600


def _parse_integer(digits: str) -> float:
    return int(digits) if len(digits) <= MAX_INTEGER_DIGITS else float(digits)


# Raw tabs in strings are harmless. Text has no use for integers, and floats are quicker to parse.
DECODER = json.JSONDecoder(strict=False, parse_int=float)
EXACT_DECODER = json.JSONDecoder(strict=False, parse_int=_parse_integer)


def parse_line(line: str, exact_numbers: bool = False) -> Any:
    """Return the value on one line of JSON Lines, or raise `BadRecord`.

    Without `exact_numbers`, an integer comes back as a float.
    """
    if _is_too_large_to_parse(line):
        problem = f"over the limit of {MAX_CHARS_OUTSIDE_STRINGS:,} characters outside strings"
        raise BadRecord(problem, "drop the fields that hold no text")
    try:
        value = (EXACT_DECODER if exact_numbers else DECODER).decode(line)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})"
        raise BadRecord(problem, "keep to one whole object a line, and no comments") from None
    except RecursionError:
        raise _nesting_error() from None
    # Counting brackets is quicker than walking the value, and rules out most lines.
    if line.count("[") + line.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    """Raise `BadRecord` if a parsed value has too many levels of lists and objects."""
    if _nesting_depth(value) > MAX_NESTING:
        raise _nesting_error()


def is_json_object(line: str) -> bool:
    """Return whether the line is one whole JSON object."""
    if _is_too_large_to_parse(line):
        return line.startswith("{")
    try:
        return isinstance(DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def texts_of_record(record: Any, keys: Sequence[str]) -> tuple[str, ...]:
    """Return the string under each of `keys`, or raise `BadRecord`."""
    if not isinstance(record, dict):
        raise BadRecord("not a JSON object", 'put one like {"text": "..."} in its place')
    return tuple([_text_under(record, key) for key in keys])


def _text_under(record: dict[str, Any], key: str) -> str:
    if key not in record:
        present = ", ".join(repr(name[:40]) for name in list(record)[:8]) or "none"
        raise BadRecord(f"no key {key!r} (it has {present})", WRONG_KEY_REMEDY)
    text = record[key]
    if not isinstance(text, str):
        type_name = TYPE_NAMES.get(type(text), "an object")
        holds_records = isinstance(text, list) and text and isinstance(text[0], dict)
        remedy = "save that list as a file of its own" if holds_records else "mend the record"
        raise BadRecord(f"{key!r} is {type_name}, not a string", remedy)
    if not is_unicode(text):
        problem = f"{key!r} holds half of a surrogate pair, or bytes that are not text"
        raise BadRecord(problem, "mend the record")
    return text


def _is_too_large_to_parse(text: str) -> bool:
    """Return whether `text` has more than the limit of characters outside its strings."""
    if len(text) <= MAX_CHARS_OUTSIDE_STRINGS:
        return False
    # An empty string costs as much memory as a bracket, so its two quotes count as outside.
    inside = sum(string.end() - string.start() - 2 for string in JSON_STRING.finditer(text))
    return len(text) - inside > MAX_CHARS_OUTSIDE_STRINGS


def _nesting_depth(value: Any) -> int:
    """Return how many levels of lists and objects a parsed value has."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, (list, dict))]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def _nesting_error() -> BadRecord:
    return BadRecord(f"nested deeper than the limit of {MAX_NESTING}", "flatten it")


class JsonValues:
    """Iterates over JSON that is not laid out in lines, with one value in memory at a time.

    It gives the items of each outermost array, and each value that stands outside any array.
    """

    def __init__(self, path: Input, text: IO[str], exact_numbers: bool = False) -> None:
        self._decoder = EXACT_DECODER if exact_numbers else DECODER
        self._path = path
        self._text = text
        self._buffer = ""
        # Everything in the buffer before this position has been parsed.
        self._position = 0
        self._first_line_of_buffer = 1

    def __iter__(self) -> Iterator[Any]:
        while self._peek():
            if self._accept("["):
                yield from self._array_items()
            else:
                yield self._parse_value()

    def _array_items(self) -> Iterator[Any]:
        while not self._accept("]"):
            yield self._parse_value()
            if not self._accept(",") and self._peek() != "]":
                raise self._syntax_error("Expecting ',' or ']'", self._position)

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            if found := NOT_SPACE.search(self._buffer, self._position):
                self._position = found.start()
                return found[0]
            self._position = len(self._buffer)
            if not self._read_more():
                return ""

    def _accept(self, character: str) -> bool:
        """Step over `character` if it comes next, and return whether it did."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _parse_value(self) -> Any:
        """Parse the next value, and read more of the file until all of it is in the buffer."""
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                offset = error.pos - self._position
                is_at_limit = len(self._buffer) - self._position > MAX_LINE_CHARS
                if is_at_limit or not self._read_more() or _is_too_large_to_parse(self._buffer):
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._syntax_error(problem, self._position + offset) from None
            except RecursionError:
                raise self._syntax_error("Nested too deeply", self._position) from None
            else:
                # A number at the end of the buffer may go on in what has not been read.
                if end < len(self._buffer) or type(value) not in (int, float):
                    self._position = end
                    return value
                if not self._read_more():
                    raise self._syntax_error("Expecting ']'", self._position)

    def _read_more(self) -> bool:
        """Drop what has been parsed, and read on. Return whether there was more to read."""
        self._first_line_of_buffer += self._buffer.count("\n", 0, self._position)
        unparsed = self._buffer[self._position :]
        # The buffer at least doubles, so that a long value is parsed only a few times.
        wanted = max(BLOCK_CHARS, len(unparsed))
        room = MAX_LINE_CHARS + 1 - len(unparsed)
        block = self._text.read(min(wanted, room))
        self._buffer = unparsed + block
        self._position = 0
        return bool(block)

    def _syntax_error(self, problem: str, position: int) -> UserError:
        line = self._first_line_of_buffer + self._buffer.count("\n", 0, position)
        return UserError(
            f"{self._path}, line {line}: not valid JSON ({problem}), or a record of over "
            f"{MAX_LINE_CHARS:,} characters, or {MAX_CHARS_OUTSIDE_STRINGS:,} outside "
            "strings; mend it, or copy the file again if it is cut off"
        )
