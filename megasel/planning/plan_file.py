"""Plans as JSON files that a person can read and edit. docs/recomputation.md has the format."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from megasel.config.flag import Bounds
from megasel.config.parallel import ScheduleName
from megasel.config.textfile import read_settings_text
from megasel.errors import UserError, raise_problems
from megasel.recompute.plan import Choice, LayerPlan, Plan, equal_runs, range_text
from megasel.schema import load

FORMAT = "megasel-recompute-plan"
VERSION = 1
# Only the shape of a model with experts has this key.
EXPERTS_KEY = "num-experts"
# One layer such as "3", or an inclusive range such as "0-7".
LAYER_RANGE = re.compile(r"\s*(?P<first>[0-9]{1,9})\s*(?:-\s*(?P<last>[0-9]{1,9})\s*)?")
# An unknown op name that is this similar to a known one is taken for a typing mistake.
TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class Entry:
    """The plan of one layer, or of a range of layers."""

    layers: str | int
    recompute: list[str] = field(default_factory=list)
    keep_internals: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PlanFile:
    """The keys of a plan file, with their types and defaults."""

    format: str
    version: int
    layers: list[Entry]
    # The values of the flags that the plan was made for.
    shape: dict[str, Any] = field(default_factory=dict)
    # The names of the layers' ops, for whoever edits the file.
    ops: list[str] = field(default_factory=list)
    split: list[int] | None = None
    schedule: ScheduleName = "1f1b"
    # The pipeline size. Only interleaved 1f1b has it, since its split could otherwise be that of a
    # deeper pipeline.
    stages: Annotated[int, Bounds(at_least=1)] | None = None


def write_plan(
    path: str, plan: Plan, ops: Sequence[str], shape: Mapping[str, object], stages: int
) -> None:
    """Write a plan that was made for the flag values in `shape` and a pipeline of `stages`.

    `ops` are the names of all layers' ops, in the order in which to list them.
    """
    header = {"format": FORMAT, "version": VERSION, "shape": shape, "ops": ops, "split": plan.split}
    if plan.schedule != PlanFile.schedule:
        header["schedule"] = plan.schedule
    elif len(plan.split) > stages:
        header["stages"] = stages
    entries = [_entry_of(layers, layer, ops) for layers, layer in equal_runs(plan.layers)]

    # Each key and each entry gets one line. `json.dumps(indent=2)` would give one to every op name.
    lines = ["{"]
    lines += [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    lines.append('  "layers": [')
    lines.append(",\n".join(f"    {json.dumps(entry)}" for entry in entries))
    lines += ["  ]", "}"]
    try:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the plan to {path}: {error.strerror}") from None


def _entry_of(layers: range, plan: LayerPlan, ops: Sequence[str]) -> dict[str, object]:
    entry: dict[str, object] = {
        "layers": range_text(layers),
        "recompute": [op for op in ops if op in plan.recompute],
    }
    keep_internals = [op for op in ops if plan.choice(op) is Choice.RECOMPUTE_OUTPUT]
    if keep_internals:
        entry["keep_internals"] = keep_internals
    return entry


def read_plan(path: str, ops: Sequence[Sequence[str]], shape: Mapping[str, object]) -> Plan:
    """Return the plan in a file, for a run with the flag values in `shape`. Refuse any mistake.

    `ops` has the op names of each layer. Layers that the file leaves out recompute nothing. If the
    file has no split, the plan has an empty one.
    """
    document = _read_document(path)
    header_problem = _header_problem(document, len(ops), shape)
    if header_problem:
        # If the file is for another model, what is wrong with its entries would only be noise.
        raise UserError(f"plan file {path}: {header_problem}")

    plans: dict[int, LayerPlan] = {}
    problems = []
    for entry in document.layers:
        try:
            layers = _layers_of(entry, len(ops))
            _check_op_names(entry, [ops[layer] for layer in layers])
        except ValueError as error:
            problems.append(str(error))
            continue
        repeated = plans.keys() & layers
        if repeated:
            problems.append(f"layer {min(repeated)} is listed twice; keep one entry")
        plans.update(dict.fromkeys(layers, LayerPlan.of(entry.recompute, entry.keep_internals)))
    raise_problems(f"plan file {path}: {problem}" for problem in problems)

    layer_plans = tuple(plans.get(layer, LayerPlan()) for layer in range(len(ops)))
    return Plan(layer_plans, tuple(document.split or ()), document.schedule)


def interleaved_stages(path: str) -> int | None:
    """Return the pipeline size if the plan was made for interleaved 1f1b, and otherwise None."""
    return _read_document(path).stages


def _read_document(path: str) -> PlanFile:
    """Parse a plan file, and check its format, its version and the types of its keys."""
    try:
        text = read_settings_text(path, "plan file")
        document = json.loads(text, object_pairs_hook=_dict_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(f"plan file {path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UserError(f"{path} is not a megasel plan; --save-recompute-plan writes one")
    if type(document.get("version")) is int and document["version"] != VERSION:
        raise UserError(
            f"plan file {path} has format version {document['version']}, and this megasel "
            f"reads version {VERSION}; upgrade megasel or write the plan again"
        )
    return load(PlanFile, document, f"plan file {path}")


def _dict_without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a dict. Refuse a repeated key, of which `json` takes the last."""
    table = dict(pairs)
    if len(table) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        raise ValueError(f"the key {max(counts, key=counts.__getitem__)!r} is repeated")
    return table


def _header_problem(
    document: PlanFile, layer_count: int, shape: Mapping[str, object]
) -> str | None:
    """Return the first reason why the file as a whole does not suit this run, if there is one."""
    if EXPERTS_KEY in document.shape and EXPERTS_KEY not in shape:
        return "it was made for a model with experts, and this one has none; make a plan for it"
    if document.shape.keys() - shape.keys():
        return f'"shape" must be an object with keys from {", ".join(shape)}'
    differences = [
        f"--{flag} {value!r} (now {shape[flag]})"
        for flag, value in document.shape.items()
        if value != shape[flag]
    ]
    if differences:
        return f"it was made for {', '.join(differences)}; make a plan for this shape"
    if document.split is not None and not _is_valid_split(document.split, layer_count):
        return f'"split" must list layer counts that add up to {layer_count}'
    if document.stages and not _is_interleaved(document):
        return '"stages" must divide the chunks in "split" under interleaved 1f1b; or drop it'
    if len(document.layers) > layer_count:
        entry_count = len(document.layers)
        return f"it has {entry_count} entries for {layer_count} layers; list each layer once"
    return None


def _is_valid_split(split: list[int], layer_count: int) -> bool:
    # Only the first and the last chunk may be without layers. They have the embedding and the head.
    return sum(split) == layer_count and min(split) >= 0 and 0 not in split[1:-1]


def _is_interleaved(document: PlanFile) -> bool:
    chunks = len(document.split or ())
    stages = document.stages or 1
    return document.schedule == "1f1b" and chunks > stages and chunks % stages == 0


def _layers_of(entry: Entry, layer_count: int) -> range:
    """Return the layers that an entry covers. Raise ValueError unless the model has them."""
    match = LAYER_RANGE.fullmatch(str(entry.layers))
    if match:
        first = int(match["first"])
        last = int(match["last"] or match["first"])
        if first <= last < layer_count:
            return range(first, last + 1)
    raise ValueError(f"layers {entry.layers!r} must be one or a range within 0-{layer_count - 1}")


def _check_op_names(entry: Entry, ops_by_layer: Sequence[Sequence[str]]) -> None:
    """Raise ValueError if the entry names an op that none of its layers has."""
    known = list(dict.fromkeys(name for ops in ops_by_layer for name in ops))
    for name in entry.recompute + entry.keep_internals:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=1, cutoff=TYPO_SIMILARITY)
            remedy = f"did you mean {similar[0]}?" if similar else f"its ops are {', '.join(known)}"
            raise ValueError(f"with these flags a layer has no op {name!r} to recompute; {remedy}")
