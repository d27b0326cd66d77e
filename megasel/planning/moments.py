"""The different situations in which a stage runs a pass, read from its schedule."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from megasel.parallel.schedule import Action


class Phase(IntEnum):
    """How far a chunk has come in the iteration."""

    IDLE = 0
    STARTED = 1
    HAS_GRADIENTS = 2
    FINISHED = 3


class Moment(NamedTuple):
    is_backward: bool
    # Counted within the stage.
    chunk: int
    is_last_microbatch: bool
    # By chunk: microbatches that await backward, besides the one that is running.
    waiting: tuple[int, ...]
    phases: tuple[Phase, ...]
    # Hidden-state tensors that the pipeline holds for transfers, besides this pass's input.
    buffers: int


def stage_moments(order: Sequence[Action], stage: int, stages: int) -> list[Moment]:
    chunks = max(action.chunk for action in order) // stages + 1
    last_microbatch = max(action.microbatch for action in order)
    waiting, phases = [0] * chunks, [Phase.IDLE] * chunks
    receiving = 0
    moments = set()
    for kind, global_chunk, microbatch in order:
        if kind.startswith("RECV"):
            receiving += 1
            continue
        chunk, is_backward = global_chunk // stages, kind == "B"
        is_last = is_backward and microbatch == last_microbatch
        receiving -= global_chunk != (stages * chunks - 1 if is_backward else 0)
        waiting[chunk] -= is_backward
        phases[chunk] = max(phases[chunk], Phase.STARTED)
        if chunks > 1:
            lingering = 1  # The link holds its latest send.
        else:
            # 1F1B holds its latest send in each direction, and one from the warm-up until the
            # forward passes are over.
            sent_gradient = stage > 0 and phases[0] > Phase.STARTED
            warmup_send = waiting[0] >= max(1, min(stages - stage - 1, last_microbatch))
            lingering = sent_gradient + (stage < stages - 1) * (1 + warmup_send)
        buffers = receiving + lingering
        moments.add(Moment(is_backward, chunk, is_last, tuple(waiting), tuple(phases), buffers))
        if is_backward:
            phases[chunk] = Phase.FINISHED if is_last else Phase.HAS_GRADIENTS
        else:
            waiting[chunk] += 1
    return sorted(moments)
