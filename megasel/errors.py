"""The one exception that reaches users as a message instead of a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


def raise_problems(problems: Iterable[str]) -> None:
    """Raise one UserError that lists all `problems`, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise UserError(distinct[0])
    if distinct:
        raise UserError(f"{len(distinct)} problems:" + "".join(f"\n  - {p}" for p in distinct))
