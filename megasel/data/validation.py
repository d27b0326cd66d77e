"""The names under which --multiple-validation-sets reports its losses."""

from collections.abc import Sequence
from pathlib import Path

from megasel.data.listing import is_pattern
from megasel.data.textfiles import first_few
from megasel.errors import UserError


def name_sets(paths: Sequence[str], given: Sequence[str]) -> Sequence[str]:
    """A path's last part, where that tells it apart: its curve then outlasts a move."""
    if given and len(given) != len(paths):
        raise UserError(
            f"--validation-set-names needs one name for each of the {len(paths)} validation sets "
            f"({first_few(paths)}), not {len(given)}"
        )
    short = [path if is_pattern(path) else Path(path).name or path for path in paths]
    for names in [given] if given else [short, paths]:
        if len(set(names)) == len(names):
            return names
    raise UserError("two validation sets have one name; give each its own --validation-set-names")
