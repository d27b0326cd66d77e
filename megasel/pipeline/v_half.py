"""The order of passes in V-Half (Qi et al. 2024, Pipeline Parallelism with Controllable Memory).

Time runs in ticks, and each forward, backward and WEIGHT_GRAD pass takes one. What the paper calls
the building block gives the ticks of the first microbatch's passes. Each later microbatch follows
one period after the one before it.

The block leaves gaps at the start and the end of an iteration. To close them, each stage runs at
each tick the ready pass that comes earliest in the building block. No chunk holds more than it does
in the block.
"""

from typing import NamedTuple

from megasel.pipeline.action import Action, ActionKind

FORWARD = ActionKind.FORWARD
BACKWARD = ActionKind.BACKWARD
WEIGHT_GRAD = ActionKind.WEIGHT_GRAD

# A stage has two chunks, with three passes each.
PERIOD = 6
# Deferred weight gradients hold memory that no plan can free. The block itself never has more
# than this many waiting on a stage.
MOST_DEFERRED = 2


class _Slot(NamedTuple):
    """A pass in the building block. Every microbatch goes through it, in order."""

    kind: ActionKind
    chunk: int
    # The tick at which the first microbatch runs this pass.
    tick: int


def v_half_passes(stages: int, microbatches: int) -> list[list[Action]]:
    """Return each stage's passes, in the order they run."""
    progress = _Progress(stages, microbatches)
    passes: list[list[Action]] = [[] for _ in range(stages)]
    while not progress.is_finished():
        # All stages choose before any of them runs, since a result is ready only a tick later.
        choices = [progress.next_slot(stage) for stage in range(stages)]
        for stage_passes, slot in zip(passes, choices, strict=True):
            if slot:
                stage_passes.append(progress.run(slot))
    return passes


class _Progress:
    """How many microbatches have been through each pass of each chunk."""

    def __init__(self, stages: int, microbatches: int) -> None:
        self._microbatches = microbatches
        self._last_chunk = 2 * stages - 1
        self._blocks = [_building_block(stages, stage) for stage in range(stages)]
        self._done = {kind: [0] * 2 * stages for kind in (FORWARD, BACKWARD, WEIGHT_GRAD)}
        self._weight_grad_ticks = {
            slot.chunk: slot.tick
            for block in self._blocks
            for slot in block
            if slot.kind is WEIGHT_GRAD
        }

    def is_finished(self) -> bool:
        return min(self._done[WEIGHT_GRAD]) == self._microbatches

    def next_slot(self, stage: int) -> _Slot | None:
        """Return what the stage runs at this tick, or None if it must wait."""
        ready = [slot for slot in self._blocks[stage] if self._is_ready(slot)]
        if self._is_cooling_down(stage):
            # Other stages wait for the other passes, so weight gradients only fill the gaps.
            urgent = [slot for slot in ready if slot.kind is not WEIGHT_GRAD]
            ready = urgent or ready
        return min(ready, key=self._tick_in_block, default=None)

    def run(self, slot: _Slot) -> Action:
        """Take the next microbatch through `slot`, and return that pass."""
        microbatch = self._done[slot.kind][slot.chunk]
        self._done[slot.kind][slot.chunk] += 1
        return Action(slot.kind, slot.chunk, microbatch)

    def _tick_in_block(self, slot: _Slot) -> int:
        """Return the tick at which the block has the slot's next microbatch."""
        return slot.tick + PERIOD * self._done[slot.kind][slot.chunk]

    def _is_ready(self, slot: _Slot) -> bool:
        """Return whether the slot's next microbatch has its input, and room for what it keeps."""
        kind, chunk, tick = slot
        done = self._done
        microbatch = done[kind][chunk]
        if kind is WEIGHT_GRAD:
            return microbatch < done[BACKWARD][chunk]
        if kind is BACKWARD:
            if chunk == self._last_chunk:
                return microbatch < done[FORWARD][chunk]
            return microbatch < done[BACKWARD][chunk + 1]
        inputs = done[FORWARD][chunk - 1] if chunk else self._microbatches
        # In the block, a chunk holds a microbatch for `lifetime` ticks, and gets one each period.
        lifetime = self._weight_grad_ticks[chunk] - tick
        held = microbatch - done[WEIGHT_GRAD][chunk]
        return microbatch < inputs and held * PERIOD < lifetime

    def _is_cooling_down(self, stage: int) -> bool:
        """Return whether no microbatch is left to enter the stage, and it may defer some more."""
        done = self._done
        chunks = (stage, self._last_chunk - stage)
        if done[FORWARD][stage] < self._microbatches:
            return False
        deferred = sum(done[BACKWARD][chunk] - done[WEIGHT_GRAD][chunk] for chunk in chunks)
        return deferred < MOST_DEFERRED


def _building_block(stages: int, stage: int) -> list[_Slot]:
    """Return the stage's six passes for the first microbatch.

    On its way from the first stage to the last, a microbatch takes two ticks for each stage. On its
    way back it takes one.
    """
    down_chunk = stage
    up_chunk = 2 * stages - 1 - stage
    # This pause before backward keeps a stage's passes on different ticks of the period.
    pause = 0 if stages % 2 else 3
    backward_start = 3 * stages - 1 + pause
    tick_going_down = 2 * stage
    tick_going_up = 3 * stages - 2 - stage
    backwards = [
        _Slot(BACKWARD, up_chunk, backward_start + tick_going_down),
        _Slot(BACKWARD, down_chunk, backward_start + tick_going_up + 1),
    ]
    block = [
        _Slot(FORWARD, down_chunk, tick_going_down),
        _Slot(FORWARD, up_chunk, tick_going_up),
        *backwards,
    ]
    # The weight gradients take the first free tick after their backward pass.
    for backward in backwards:
        taken = {slot.tick % PERIOD for slot in block}
        tick = backward.tick
        while tick % PERIOD in taken:
            tick += 1
        block.append(_Slot(WEIGHT_GRAD, backward.chunk, tick))
    return block
