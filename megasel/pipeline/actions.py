"""The actions that a schedule is made of, and a simulator that walks through lists of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple


class Action(NamedTuple):
    # F or B: a forward or a backward pass. RECV_F or RECV_B: allocate a buffer for that pass's
    # input, and start receiving. SEND_F or SEND_B: start sending that pass's result.
    kind: str
    # Counted over the whole model. Chunk c lives on stage c % stages.
    chunk: int
    microbatch: int

    @property
    def direction(self) -> int:
        """The step from this chunk to the one that takes its result."""
        return +1 if self.kind.endswith("F") else -1

    @property
    def receiver(self) -> "Action":
        """For a send or a receive, the pass whose input it carries."""
        step = self.direction if self.kind.startswith("SEND") else 0
        return Action(self.kind[-1], self.chunk + step, self.microbatch)


class Pass(NamedTuple):
    """When a forward or backward pass runs, and what its stage holds meanwhile."""

    action: Action
    start: float
    end: float
    # The running chunk's place among those of its stage.
    own_chunk: int
    # For each of the stage's chunks: the other microbatches that wait for their backward pass.
    in_flight: tuple[int, ...]
    # For each of its chunks: the backward passes that are done.
    done: tuple[int, ...]
    # Tensors that are being sent or received, apart from this pass's own input.
    transfers: int


def simulate(
    orders: Sequence[Sequence[Action]],
    seconds: Callable[[Action], float],
    transfer_seconds: float = 0.0,
) -> list[list[Pass]]:
    """The passes of each stage, given its list of actions and the time that each pass takes.

    The rules are those of `Stage`. A transfer starts once both ends have asked for it. A pass
    waits for its input. A stage holds its latest send, and the next send waits for that one.
    """
    stages = len(orders)
    chunks = max(action.chunk for action in orders[-1]) // stages + 1
    # When each end of a transfer was started, by the (kind, chunk, microbatch) that it is for.
    sends: dict[tuple, float] = {}
    receives: dict[tuple, float] = {}
    passes: list[list[Pass]] = [[] for _ in orders]

    def walk(stage: int) -> Iterator[bool]:
        """Yields whenever it must wait for another stage."""
        clock, sending, receiving = 0.0, None, 0
        in_flight, done = [0] * chunks, [0] * chunks
        for action in orders[stage]:
            kind, chunk, microbatch = action
            if kind in ("RECV_F", "RECV_B"):
                receives[kind[-1], chunk, microbatch] = clock
                receiving += 1
                continue
            is_send, is_backward = kind in ("SEND_F", "SEND_B"), kind == "B"
            awaited = sending if is_send else action if action in receives else None
            if awaited:
                while awaited not in sends or awaited not in receives:
                    yield True
                clock = max(clock, max(sends[awaited], receives[awaited]) + transfer_seconds)
            if is_send:
                sending = kind[-1], chunk + action.direction, microbatch
                sends[sending] = clock
                continue
            own, start, clock = chunk // stages, clock, clock + seconds(action)
            receiving -= awaited is not None
            in_flight[own] -= is_backward
            held = tuple(in_flight), tuple(done), receiving + (sending is not None)
            passes[stage].append(Pass(action, start, clock, own, *held))
            (done if is_backward else in_flight)[own] += 1

    waiting = [walk(stage) for stage in range(stages)]
    while waiting:
        before = len(sends) + len(receives), len(waiting)
        waiting = [stage for stage in waiting if next(stage, False)]
        if before == (len(sends) + len(receives), len(waiting)):
            raise ValueError("the schedule deadlocks: its stages all wait for each other")
    return passes
