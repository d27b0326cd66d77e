"""Formatting tables and durations for the console."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Format `rows` as an indented table, with the first row as its header.

    The columns whose indices are in `left` are aligned left, and the others right.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = rows
    rule = ["-" * width for width in widths]
    lines = []
    for row in (header, rule, *body):
        cells = []
        for column, cell in enumerate(row):
            align = cell.ljust if column in left else cell.rjust
            cells.append(align(widths[column]))
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def format_seconds(seconds: float) -> str:
    """Format a duration in s, ms or us, with at least three significant digits."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    return f"{significant(seconds * 1e6)} us"


def significant(number: float) -> str:
    """Format a number with at least three significant digits, and without an exponent."""
    if not number:
        return "0"
    # Formatting rounds first, so that 9.996 gets the exponent of 10.0.
    _, _, exponent = f"{number:.2e}".partition("e")
    decimals = max(0, 2 - int(exponent))
    return f"{number:,.{decimals}f}"
