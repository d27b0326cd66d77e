"""Which layers each pipeline stage holds, and the order in which it works."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from megasel.device.torch_private import interleaved_orders


class Action(NamedTuple):
    # F or B for a pass; RECV_F or RECV_B where the buffer for its input is allocated.
    kind: str
    # Counted over the whole model. Chunk c lives on stage c % stages.
    chunk: int
    microbatch: int


def even_split(layers: int, chunks: int) -> tuple[int, ...]:
    """Layers per chunk. Spare layers go to the middle first: the ends hold the vocabulary."""
    share, spare = divmod(layers, chunks)
    by_preference = [*range(chunks - 2, -1, -1), chunks - 1]
    return tuple(share + (chunk in by_preference[:spare]) for chunk in range(chunks))


def layer_ranges(split: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise(accumulate(split, initial=0))]


def stage_orders(stages: int, chunks_per_stage: int, microbatches: int) -> list[list[Action]]:
    """What each stage does in one iteration. A test holds the running pipeline to this."""
    if chunks_per_stage > 1:
        orders = interleaved_orders(stages, chunks_per_stage, microbatches)
        return [[Action(*action) for action in order] for order in orders]
    return [_one_forward_one_backward(stage, stages, microbatches) for stage in range(stages)]


def _one_forward_one_backward(stage: int, stages: int, microbatches: int) -> list[Action]:
    warmup = min(microbatches, stages - stage)
    passes = [("F", microbatch) for microbatch in range(warmup)]
    for microbatch in range(microbatches):
        passes.append(("B", microbatch))
        if microbatch + warmup < microbatches:
            passes.append(("F", microbatch + warmup))
    order = []
    for kind, microbatch in passes:
        if stage != (0 if kind == "F" else stages - 1):
            order.append(Action(f"RECV_{kind}", stage, microbatch))
        order.append(Action(kind, stage, microbatch))
    return order
