"""Which layers each pipeline stage holds, and the order in which it works."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import NamedTuple

from torch.distributed.pipelining import ScheduleInterleaved1F1B

from megasel.device.torch_private import actions_of, interleaved_schedule


class Action(NamedTuple):
    # F or B for a pass; RECV_F or RECV_B where the buffer for its input is allocated;
    # SEND_F or SEND_B where its output leaves, in `interleaved_orders` only.
    kind: str
    # Counted over the whole model. Chunk c lives on stage c % stages.
    chunk: int
    microbatch: int

    @property
    def source(self) -> "Action":
        """The pass whose output this one takes. At the model's ends there is no such pass."""
        return Action(self.kind, self.chunk + (-1 if self.kind == "F" else +1), self.microbatch)


class Span(NamedTuple):
    start: float
    end: float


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
        orders = interleaved_orders(interleaved_schedule(stages, chunks_per_stage, microbatches))
        return [[a for a in order if not a.kind.startswith("SEND")] for order in orders]
    return [_one_forward_one_backward(stage, stages, microbatches) for stage in range(stages)]


def interleaved_orders(schedule: ScheduleInterleaved1F1B) -> list[list[Action]]:
    """The schedule's passes, with both ends of each transfer at the simulated time of its send.

    So a receive is posted just before the first pass that starts at or after that time. The
    schedule would post it earlier, and under NCCL a receive occupies SMs while it waits.
    """
    passes = [[Action(*action) for action in own] for own in actions_of(schedule, ("F", "B"))]
    spans = pass_spans(passes, lambda action: 1 if action.kind == "F" else 2)
    transfers = [
        (spans[action.source].end, end._replace(kind=f"{verb}_{action.kind}"))
        for action in spans
        if action.source in spans
        for verb, end in (("SEND", action.source), ("RECV", action))
    ]
    starts = [(span.start, action) for action, span in spans.items()]
    orders: list[list[Action]] = [[] for _ in passes]
    # No deadlock, even if posting blocks: all stages follow one sequence, in which a transfer's
    # ends are neighbours. The sort is stable, so at equal times transfers go before passes.
    for _, action in sorted(transfers + starts, key=itemgetter(0)):
        orders[action.chunk % len(orders)].append(action)
    return orders


def pass_spans(
    orders: Sequence[Sequence[Action]],
    seconds: Callable[[Action], float],
    transfer_seconds: float = 0.0,
) -> dict[Action, Span]:
    """When each pass runs, if it takes `seconds(pass)` and waits for nothing but its input."""
    queues = [[action for action in reversed(order) if action.kind in "FB"] for order in orders]
    last_chunk = max(action.chunk for action in queues[-1])
    clocks, spans = [0.0] * len(queues), dict[Action, Span]()
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                start, source = clocks[stage], queue[-1].source
                if 0 <= source.chunk <= last_chunk:
                    if source not in spans:
                        break
                    start = max(start, spans[source].end + transfer_seconds)
                clocks[stage] = start + seconds(queue[-1])
                spans[queue.pop()] = Span(start, clocks[stage])
    return spans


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
