"""Dropping a block's input, which the block before it can make again.

This is the last resort of a memory budget, since it costs a further forward pass of that block.
The blocks form *segments*. The first block of a segment keeps its input. When backward reaches the
end of the segment, all the other inputs are rebuilt from that one.

Backward holds the first inputs of the earlier segments, and all inputs of the current one. Each
segment is therefore one block shorter than the one before it. Of n blocks, about the square root of
2n then hold their inputs at any time.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megasel.recompute.capture.audit import Checksum
from megasel.recompute.capture.operators import Operator
from megasel.recompute.capture.values import Op, Value, copy_of_storage, results_of_replay
from megasel.recompute.replay import View
from megasel.torch_private import version_of

WHOLE_BLOCK = Operator("whole block")
# A recipe for an input must run before any op of the call, and those are numbered from 0.
FIRST_NUMBER = -(1 << 30)


class OutputRecipe(Op):
    """Replays all the ops behind a call's output, and keeps none of their other results."""

    __slots__ = ("_output", "_steps")

    def __init__(self, position: int, output: Value) -> None:
        """`position` is the call's index in its pass."""
        super().__init__(FIRST_NUMBER + position, WHOLE_BLOCK, 0, function=lambda: None)
        self._output = output
        steps: dict[int, Op] = {}
        given: dict[Value, View[Value]] = {}
        unvisited = [output.recipe] if output.recipe else []
        while unvisited:
            step = unvisited.pop()
            if step.number in steps:
                continue
            steps[step.number] = step
            for view in step.inputs:
                if view.value.recipe is None:
                    given[view.value] = view
                else:
                    unvisited.append(view.value.recipe)
        self._steps = [steps[number] for number in sorted(steps)]
        self.inputs = list(given.values())

    def run(self, bases: dict[Value, Tensor]) -> Sequence[Tensor]:
        """Return the output. Every other tensor is freed after its last reader."""
        tensors = dict(bases)
        readers_left = Counter(view.value for step in self._steps for view in step.inputs)
        readers_left[self._output] += 1
        for step in self._steps:
            tensors |= {
                value: tensor
                for value, tensor in _results_of(step, tensors).items()
                if readers_left[value]
            }
            for view in step.inputs:
                readers_left[view.value] -= 1
                if not readers_left[view.value]:
                    del tensors[view.value]
        return [tensors[self._output]]


def _results_of(step: Op, tensors: dict[Value, Tensor]) -> dict[Value, Tensor]:
    """Run one op, which changes only copies of `tensors`, and return its results."""
    bases = {view.value: tensors[view.value] for view in step.inputs}
    for value in dict.fromkeys(view.value for view in step.written):
        bases[value] = copy_of_storage(bases[value])
    results = results_of_replay(step, bases)
    values = {position: reference() for position, reference in step.results}
    return {value: results[position] for position, value in values.items() if value is not None}


class CallOutput(NamedTuple):
    """What a call has returned, and how to make that again."""

    value: Value
    recipe: OutputRecipe
    # These two show whether something has changed the tensor since. Only an audited call has a
    # checksum.
    version: int
    checksum: Checksum | None

    def is_version_of(self, next_input: Value) -> bool:
        """Return whether the next call's input is this output, with no write counted in between."""
        storage = next_input.storage()
        if next_input.tensor is None or storage is None or storage is not self.value.storage():
            return False
        return version_of(next_input.tensor) == self.version

    @property
    def has_its_weights(self) -> bool:
        """Whether all that the recipe reads still exists. FSDP2 frees a block's weights."""
        for view in self.recipe.inputs:
            tensor = view.value.tensor
            if tensor is not None and view.shape.numel() and not tensor.untyped_storage().nbytes():
                return False
        return True


def starts_segment(position: int, block_count: int) -> bool:
    """Return whether the block at this position in a run of blocks must keep its input."""
    length = math.ceil((math.sqrt(8 * block_count + 1) - 1) / 2)
    while position >= length:
        position -= length
        length = max(2, length - 1)
    return position == 0


def saved_by_dropping(dropped_bytes: Sequence[float]) -> list[float]:
    """Return what dropped inputs save while call n runs. The last entry is for the loss.

    `dropped_bytes` has the size of each call's input, or 0 if the call keeps it.
    """
    saved = []
    in_earlier_segments = 0.0
    in_this_segment = 0.0
    for size in (*dropped_bytes, 0):
        if not size:
            in_earlier_segments += in_this_segment
            in_this_segment = 0
        in_this_segment += size
        saved.append(in_earlier_segments)
    return saved
