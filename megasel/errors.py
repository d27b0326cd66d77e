"""The one exception that reaches users as a message instead of a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can put right. Its message names the cause and the remedy."""


def raise_problems(problems: Iterable[str]) -> None:
    """Raise one UserError that lists each distinct problem, unless there are none."""
    distinct = list(dict.fromkeys(problems))
    if not distinct:
        return
    if len(distinct) == 1:
        raise UserError(distinct[0])
    bullets = "".join(f"\n  - {problem}" for problem in distinct)
    raise UserError(f"{len(distinct)} problems:{bullets}")
