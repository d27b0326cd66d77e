"""Plans as JSON files that a person can read and edit."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megasel.config.textfile import read_settings_text
from megasel.errors import UserError, raise_problems
from megasel.recompute.plan import LayerPlan, Plan, equal_runs, range_text

FORMAT = "megasel-recompute-plan"
VERSION = 1
_KEYS = ("format", "version", "shape", "ops", "split", "layers")
_ENTRY_KEYS = ("layers", "recompute", "keep_internals")


def write_plan(path: str, plan: Plan, ops: Sequence[str], shape: Mapping[str, object]) -> None:
    """`shape` maps flags to the values that the plan was made for."""
    entries = []
    for layers, layer in equal_runs(plan.layers):
        entry = {
            "layers": range_text(layers),
            "recompute": [o for o in ops if o in layer.recompute],
        }
        if layer.keep_internals:
            entry["keep_internals"] = [op for op in ops if op in layer.keep_internals]
        entries.append("    " + json.dumps(entry))
    header = {"format": FORMAT, "version": VERSION, "shape": shape, "ops": ops, "split": plan.split}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    text = "\n".join(["{", *lines, '  "layers": [', ",\n".join(entries), "  ]", "}", ""])
    try:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the plan to {path}: {error.strerror}") from None


def read_plan(path: str, layers: int, ops: Sequence[str], shape: Mapping[str, object]) -> Plan:
    """Layers that the file leaves out recompute nothing. Without a split it has an empty one."""
    document = _read_document(path)
    plans: dict[int, LayerPlan] = {}
    problems = list(_header_problems(document, layers, shape))
    # Under another shape, what is wrong with the entries would only be noise.
    for entry in () if problems else document["layers"]:
        try:
            covered, plan = _parse_entry(entry, layers, ops)
        except ValueError as error:
            problems.append(str(error))
            continue
        if repeated := plans.keys() & covered:
            problems.append(f"layer {min(repeated)} is listed twice; keep one entry")
        plans.update(dict.fromkeys(covered, plan))
    raise_problems(f"plan file {path}: {problem}" for problem in problems)
    split = tuple(document.get("split", ()))
    return Plan(tuple(plans.get(layer, LayerPlan()) for layer in range(layers)), split)


def _read_document(path: str) -> dict[str, Any]:
    try:
        document = json.loads(read_settings_text(path, "plan file"), object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"plan file {path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UserError(f"{path} is not a megasel plan; --save-recompute-plan writes one")
    if document.get("version") != VERSION:
        raise UserError(
            f"plan file {path} has format version {document.get('version')!r}, and this megasel "
            f"reads version {VERSION}; upgrade megasel or write the plan again"
        )
    return document


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is repeated")
    return dict(pairs)


def _header_problems(
    document: dict[str, Any], layers: int, shape: Mapping[str, object]
) -> Iterator[str]:
    for key in document:
        if key not in _KEYS:
            yield f"unknown key {key!r}; the keys are {', '.join(_KEYS)}"
    if not isinstance(document.get("layers"), list):
        yield '"layers" must be a list of entries'
    recorded, split = document.get("shape", {}), document.get("split", [layers])
    if not isinstance(recorded, dict) or recorded.keys() - shape.keys():
        yield f'"shape" must be an object with keys from {", ".join(shape)}'
    elif changed := [name for name in recorded if recorded[name] != shape[name]]:
        differences = (f"--{name} {recorded[name]!r} (now {shape[name]})" for name in changed)
        yield f"it was made for {', '.join(differences)}; make a plan for this shape"
    elif not (
        isinstance(split, list)
        and all(type(count) is int and count > 0 for count in split)
        and sum(split) == layers
    ):
        yield f'"split" must list layer counts that add up to {layers}'


def _parse_entry(entry: Any, layers: int, ops: Sequence[str]) -> tuple[range, LayerPlan]:
    if not isinstance(entry, dict) or entry.keys() - set(_ENTRY_KEYS) or "layers" not in entry:
        raise ValueError(f"each entry must be an object with the keys {', '.join(_ENTRY_KEYS)}")
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", str(entry["layers"]))
    covered = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not covered or covered.stop > layers:
        raise ValueError(f"layers {entry['layers']!r} must be one or a range within 0-{layers - 1}")
    lists = [entry.get(key, []) for key in _ENTRY_KEYS[1:]]
    for names in lists:
        if not isinstance(names, list):
            raise ValueError(f"layers {entry['layers']}: give the ops as a list, not {names!r}")
        for name in (name for name in names if name not in ops):
            close = difflib.get_close_matches(str(name), ops, 1, 0.8)
            remedy = f"did you mean {close[0]}?" if close else f"its ops are {', '.join(ops)}"
            raise ValueError(f"with these flags a layer has no op {name!r}; {remedy}")
    return covered, LayerPlan.of(*lists)
