"""Flags that pick out layers: every N-th, or a list such as `([1]*3+[0])*8`, as in Megatron."""

import ast
from collections.abc import Iterable

MAX_ENTRIES = 1 << 12
SYNTAX = "must be a number above 0, or a list of 0 and 1 such as '[1,1,0]' or '([1]*3+[0])*8'"


def parse_pattern(text: str) -> str:
    """The number, or the list written out."""
    try:
        value = _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(SYNTAX) from None
    if not value:
        raise ValueError(SYNTAX)
    return str(value) if isinstance(value, int) else listed(map(bool, value))


def listed(marks: Iterable[bool]) -> str:
    return f"[{','.join(str(int(mark)) for mark in marks)}]"


def marks_of(pattern: str, layers: int, every_nth: bool) -> tuple[bool, ...]:
    """A list's entries. A number N gives each N-th layer `every_nth`, and the rest its opposite."""
    if pattern.isdecimal():
        return tuple((n % int(pattern) == 0) == every_nth for n in range(1, layers + 1))
    return tuple(entry == "1" for entry in pattern.strip("[]").split(","))


def _evaluate(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int(number)) if number <= MAX_ENTRIES:
            return int(number)
        case ast.List(items) if all(_evaluate(item) in (0, 1) for item in items):
            return [int(_evaluate(item) == 1) for item in items]
        case ast.BinOp(left, operator, right):
            match _evaluate(left), operator, _evaluate(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(entries), ast.Mult(), int(n)) | (int(n), ast.Mult(), list(entries)):
                    if n * len(entries) <= MAX_ENTRIES:
                        return entries * n
    raise ValueError(SYNTAX)
