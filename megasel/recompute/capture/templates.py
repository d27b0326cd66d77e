"""Recording only those parts of a block that its level replays.

Recording an op takes the host longer than running it, and most levels replay few ops. So one call
in a pass is recorded in full, and becomes the *template* of the later calls that are like it. Those
are recorded in part: they skip the ops and submodules that the template shows to be of no use. What
the skipped parts save is counted and kept, so a call that differs from its template is still right.

A foreign kernel *touches* a value when it asks for the address of the value's storage. A value is
*watched* if megasel would notice that, as `storages` explains.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from megasel.recompute.capture.levels import TradeoffCurve
from megasel.recompute.capture.operators import Operator, describe
from megasel.recompute.capture.overrides import overriding_forwards
from megasel.recompute.capture.recorder import (
    ModulePath,
    ModulePathRecorder,
    Recorder,
    RecorderSetup,
)
from megasel.recompute.capture.recording import NEVER, Recording
from megasel.recompute.capture.storages import storage_of
from megasel.recompute.capture.values import Op, OpKey, SavedTensor
from megasel.torch_private import innermost_mode, is_output_of_saving_node, suspending_mode

# A submodule with fewer ops than this is not skipped as a whole, since skipping its ops one by one
# takes the host less time.
FEWEST_OPS_TO_SKIP_SUBMODULE = 3


class Skips(NamedTuple):
    """What a partial recording leaves out."""

    # The outermost submodules that need no recording, each with the operators that it calls.
    submodules: dict[str, Counter[Operator]]
    # The other ops that need no recording, each with whether a recorded op reads its results.
    ops: dict[OpKey, bool]
    # The in-place ops that are recorded but not replayed, so that they need no copy of their input.
    unreplayed_writes: set[OpKey]


class _TemplateOp(NamedTuple):
    """What a template remembers of one op."""

    operator: Operator
    key: OpKey
    path: ModulePath
    # The first level at which the op is replayed.
    replayed_from: int
    # The first level at which it must be recorded.
    recorded_from: int
    # The first level at which a recorded op reads one of its results.
    read_from: int
    # Whether it works in place, and only on values that other ops can make again.
    overwrites_only_recomputable: bool


class CallTemplate:
    """What a fully recorded call shows about the calls that are like it. It holds no tensors."""

    def __init__(
        self, recorder: ModulePathRecorder, recording: Recording, curve: TradeoffCurve
    ) -> None:
        """Study a call whose `curve` has just been computed, and whose recording is still open."""
        self.curve = curve
        self._ops: list[_TemplateOp] = []
        self._skips_by_level: dict[int, Skips] = {}
        # By submodule: the first level at which it must be recorded.
        self._submodule_recorded_from: dict[str, int] = {}
        op_counts = Counter(chain.from_iterable(recorder.paths.values()))
        for name, op_count in op_counts.items():
            # The ops of a submodule that is called several times cannot be counted per call.
            is_called_once = recorder.submodule_calls[name] == 1
            is_skippable = is_called_once and op_count >= FEWEST_OPS_TO_SKIP_SUBMODULE
            self._submodule_recorded_from[name] = NEVER if is_skippable else 0
        self._add_ops(recorder, recording)

    def skips_at(self, level: int) -> Skips:
        """Return what a call may leave out if it will drop no more than this level does."""
        if level not in self._skips_by_level:
            self._skips_by_level[level] = self._find_skips(level)
        return self._skips_by_level[level]

    def _add_ops(self, recorder: ModulePathRecorder, recording: Recording) -> None:
        """Note each op, from the last to the first, so that its readers come before it."""
        replay_levels = dict(zip(recording.ops, recording.replayed_from, strict=True))
        touching_operators = {op.operator for op in recorder.touching_ops}
        submodule_levels = self._submodule_recorded_from
        read_from: dict[Op | None, int] = {}
        for op, path in reversed(recorder.paths.items()):
            operator = op.operator
            replayed_from = replay_levels.get(op, NEVER)
            # An op that may change or touch other values is recorded at every level.
            may_affect_others = (
                not operator.is_builtin or operator.writes or operator in touching_operators
            )
            recorded_from = 0 if may_affect_others else replayed_from
            for view in op.inputs:
                maker = view.value.recipe
                read_from[maker] = min(recorded_from, read_from.get(maker, NEVER))
            for name in path:
                submodule_levels[name] = min(replayed_from, submodule_levels[name])
            for name in _submodules_with_side_effects(op, recorder):
                submodule_levels[name] = 0
            only_recomputable = bool(op.written) and all(view.value.recipe for view in op.written)
            template_op = _TemplateOp(
                operator,
                op.key,
                path,
                replayed_from,
                recorded_from,
                read_from=read_from.get(op, NEVER),
                overwrites_only_recomputable=only_recomputable,
            )
            self._ops.append(template_op)

    def _find_skips(self, level: int) -> Skips:
        """Work out what `skips_at` returns."""
        skips = Skips(submodules=defaultdict(Counter), ops={}, unreplayed_writes=set())
        for op in self._ops:
            skipped = [name for name in op.path if self._submodule_recorded_from[name] > level]
            if skipped:
                outermost = skipped[0]
                skips.submodules[outermost][op.operator] += 1
            elif op.operator.depends_on_data:
                # Another call may then run other ops, so nothing is safe to skip.
                return Skips(submodules={}, ops={}, unreplayed_writes=set())
            elif op.recorded_from > level:
                skips.ops[op.key] = op.read_from <= level
            elif op.replayed_from > level and op.overwrites_only_recomputable:
                skips.unreplayed_writes.add(op.key)
        return skips


def _submodules_with_side_effects(op: Op, recorder: ModulePathRecorder) -> Iterator[str]:
    """Yield the submodules in which the op changes or touches a value that was made outside them.

    If such a submodule were skipped, that value would be left with no way to make it again.
    """
    affected = []
    if op in recorder.touching_ops:
        affected += [view for view in op.inputs if view.value.is_watched]
    if op.operator.writes:
        affected += op.written or op.inputs
    for view in affected:
        maker = view.value.recipe
        maker_path = recorder.paths[maker] if maker else ()
        yield from set(recorder.paths[op]).difference(maker_path)


class PartialRecorder(Recorder):
    """A recorder that leaves out `skips`. Their results are values that no op can make again."""

    def __init__(self, setup: RecorderSetup, skips: Skips) -> None:
        super().__init__(setup)
        self._skips = skips
        self.unreplayed_writes = skips.unreplayed_writes
        self.storages.has_unrecorded_ops = True

    def run(self, forward: Callable[[], Any]) -> tuple[Any, Recording]:
        submodules = _existing_submodules(self.module, self._skips.submodules)
        with self.submodule_overrides as overrides:
            overrides.enter_context(overriding_forwards(submodules, self._call_submodule))
            return super().run(forward)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a view or a skipped op directly, and record any other op as usual."""
        operator = describe(func)
        is_read_later = False
        if not operator.is_view:
            occurrence = self.operator_counts.get(operator, 0)
            key = operator, occurrence
            if key not in self._skips.ops or types or self.function_call:
                return super().__torch_dispatch__(func, types, args, kwargs)
            self.operator_counts[operator] = occurrence + 1
            is_read_later = self._skips.ops[key]
        result = operator.function(*args, **kwargs) if kwargs else operator.function(*args)
        if is_read_later:
            self.storages.add_unrecorded_results(result)
        return result

    def pack(self, tensor: Tensor) -> Any:
        """Save a tensor that has a value as usual, and only count and hold any other."""
        storage = None if self.function_call else storage_of(tensor)
        if storage is None or self.storages.find(storage):
            return super().pack(tensor)
        self.storages.count_unrecorded(tensor, storage)
        # Autograd also detaches a node's own output, which avoids a cycle through the node.
        held = tensor.detach() if is_output_of_saving_node(tensor) else tensor
        return SavedTensor(held, None, self.rebuilder)

    def _call_submodule(self, name: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Run a skipped submodule with the recorder switched off."""
        if innermost_mode() is not self or self.function_call:
            return forward(*args, **kwargs)
        with suspending_mode():
            output = forward(*args, **kwargs)
            self.storages.add_unrecorded_results(output)
        # Counting its ops gives the later ones the same keys as in the template and the ranking.
        for operator, count in self._skips.submodules[name].items():
            self.operator_counts[operator] = self.operator_counts.get(operator, 0) + count
        return output


def _existing_submodules(block: nn.Module, names: Iterable[str]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the named submodules that the block has. It may have changed since its kind was set."""
    for name in names:
        try:
            yield name, block.get_submodule(name)
        except AttributeError:
            continue
