"""Simulating the stages' lists of actions, without running a model.

`Dependencies` works out what waits for what. Given each pass's duration, it returns a `Timing`,
which says when each pass runs. `with_holdings` adds what each stage holds during each pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from megasel.pipeline.action import PASS_OF, RECEIVES, SENDS, Action, ActionKind

# For each chunk, the seconds that each of its layers takes to recompute, last layer first.
RecomputeSeconds = Sequence[Sequence[float]]


class TimedAction(NamedTuple):
    """A pass, and when it runs."""

    action: Action
    start: float
    end: float
    # When its input arrived from another stage, or None if it needs no transfer.
    arrival: float | None


class SimulatedAction(NamedTuple):
    """A pass, when it runs, and what its stage holds meanwhile.

    Each of the tuples has one entry for each of the stage's chunks.
    """

    action: Action
    start: float
    end: float
    # The index of the running chunk in those tuples.
    own_chunk: int
    # The microbatches that have ended their forward pass, and not begun their backward pass.
    in_flight: tuple[int, ...]
    # The backward passes that have ended.
    done: tuple[int, ...]
    # The tensors on their way from one chunk to another, apart from this pass's own input.
    transfers: int
    # The microbatches between the start of their backward pass and the end of their WEIGHT_GRAD.
    deferred: tuple[int, ...]
    # Whether the chunk has a REDUCE action that has yet to end.
    unreduced: tuple[bool, ...]
    # The layers that RECOMPUTE actions have already rebuilt for this chunk and microbatch.
    rebuilt: int
    # When its input arrived from another stage, or 0 if it needs no transfer.
    arrival: float
    # The seconds that it spends recomputing.
    recompute: float


class Dependencies:
    """What waits for what in the stages' lists. It is found once, and is then quick to time.

    The rules are those by which `Stage` runs a list:

    - A transfer starts once the sender and the receiver have both posted it.
    - A pass waits for its input.
    - A send waits until the stage's previous send has arrived.

    Each pass and each send is a step. Steps are numbered from 1, so that each comes after all that
    it waits for. Step 0 is the start of the iteration.
    """

    def __init__(self, orders: Sequence[Sequence[Action]]) -> None:
        """`orders` has each stage's list of actions. Raise ValueError if they deadlock."""
        self.orders = orders
        # For each stage, the steps that are passes.
        self.pass_steps: list[list[int]] = [[] for _ in orders]

        # The next four lists have one entry for each step, from step 1 on.
        self.actions: list[Action] = []
        # The step that the same stage takes before it.
        self.previous_steps: list[int] = []
        # For the transfer that it waits for: the send, and the step after which the receive is
        # posted. The send is 0 if it waits for no transfer.
        self.send_steps: list[int] = []
        self.receive_steps: list[int] = []

        self._number_steps()

    def time(self, seconds: Callable[[Action], float], transfer_seconds: float = 0.0) -> "Timing":
        """Time the lists. `seconds` is called once for each pass, in its stage's order."""
        durations = [0 if action.kind in SENDS else seconds(action) for action in self.actions]
        return self._time(durations, transfer_seconds)

    def time_by_chunk(
        self, seconds: Mapping[tuple[str, int], float], transfer_seconds: float = 0.0
    ) -> "Timing":
        """Time the lists more quickly, given the seconds of a pass by its kind and chunk."""
        keys, key_index_by_step = self._kinds_and_chunks
        by_key = [0 if kind in SENDS else seconds[kind, chunk] for kind, chunk in keys]
        return self._time(map(by_key.__getitem__, key_index_by_step), transfer_seconds)

    @cached_property
    def step_of(self) -> dict[Action, int]:
        """The number of each pass and send."""
        return {action: step for step, action in enumerate(self.actions, 1)}

    def _time(self, durations: Iterable[float], transfer_seconds: float) -> "Timing":
        # A layout search spends much of its time in this loop, where `max` would triple the cost.
        ends = [0.0]
        steps = zip(
            self.previous_steps, self.send_steps, self.receive_steps, durations, strict=True
        )
        for previous, send, receive, duration in steps:
            start = ends[previous]
            if send:
                both_posted = ends[send]
                if ends[receive] > both_posted:
                    both_posted = ends[receive]
                arrival = both_posted + transfer_seconds
                if arrival > start:
                    start = arrival
            ends.append(start + duration)
        return Timing(self, ends, transfer_seconds)

    @cached_property
    def _kinds_and_chunks(self) -> tuple[list[tuple[ActionKind, int]], list[int]]:
        """The distinct (kind, chunk) pairs, and for each step the index of its pair."""
        indices: dict[tuple[ActionKind, int], int] = {}
        index_by_step = [
            indices.setdefault((kind, chunk), len(indices)) for kind, chunk, _ in self.actions
        ]
        return list(indices), index_by_step

    def _number_steps(self) -> None:
        """Let each stage in turn go as far as it can, until all have reached their end."""
        # The steps at which each transfer was posted. The key is the pass that it feeds, as a plain
        # tuple, which equals the `Action` and is quicker to make.
        sends: dict[tuple, int] = {}
        receives: dict[tuple, int] = {}
        walks = [self._walk(stage, sends, receives) for stage in range(len(self.orders))]
        while walks:
            posted_before = len(sends) + len(receives)
            waiting = [walk for walk in walks if next(walk, False)]
            has_posted = len(sends) + len(receives) > posted_before
            if len(waiting) == len(walks) and not has_posted:
                raise ValueError("the schedule deadlocks: its stages all wait for each other")
            walks = waiting

    def _walk(
        self, stage: int, sends: dict[tuple, int], receives: dict[tuple, int]
    ) -> Iterator[bool]:
        """Number one stage's steps, and yield True whenever it must wait for another stage."""
        step = 0
        latest_send: tuple | None = None
        for action in self.orders[stage]:
            kind, chunk, microbatch = action
            if kind in RECEIVES:
                receives[PASS_OF[kind], chunk, microbatch] = step
                continue

            is_send = kind in SENDS
            awaited: tuple | None = None
            if is_send:
                awaited = latest_send
            elif action in receives:
                awaited = action
            while awaited and not (awaited in sends and awaited in receives):
                yield True

            self.actions.append(action)
            self.previous_steps.append(step)
            self.send_steps.append(sends[awaited] if awaited else 0)
            self.receive_steps.append(receives[awaited] if awaited else 0)
            step = len(self.actions)
            if is_send:
                latest_send = (PASS_OF[kind], chunk + action.direction, microbatch)
                sends[latest_send] = step
            else:
                self.pass_steps[stage].append(step)


class Timing(NamedTuple):
    """When the steps of an iteration run."""

    dependencies: Dependencies
    # When each step ends, from step 0 on.
    ends: list[float]
    transfer_seconds: float

    @property
    def end(self) -> float:
        """When the last pass of any stage ends."""
        return max(self.ends[steps[-1]] for steps in self.dependencies.pass_steps)

    def start_of(self, action: Action) -> float:
        """Return when this pass starts."""
        return self._timed(self.dependencies.step_of[action]).start

    def passes(self) -> list[list[TimedAction]]:
        """Return each stage's passes with their times."""
        return [list(map(self._timed, steps)) for steps in self.dependencies.pass_steps]

    def _timed(self, step: int) -> TimedAction:
        dependencies = self.dependencies
        ends = self.ends
        index = step - 1
        start = ends[dependencies.previous_steps[index]]
        send = dependencies.send_steps[index]
        arrival = None
        if send:
            receive = dependencies.receive_steps[index]
            arrival = max(ends[send], ends[receive]) + self.transfer_seconds
            start = max(start, arrival)
        return TimedAction(dependencies.actions[index], start, ends[step], arrival)


def with_recomputation(
    seconds: Callable[[Action], float], recompute_seconds: RecomputeSeconds
) -> Callable[[Action], float]:
    """Return a function like `seconds` that also counts recomputation.

    Each RECOMPUTE action takes its chunk's next layer, and the backward pass takes those that are
    left. The function remembers which are taken, so it can time only one iteration.
    """
    recompute = ActionKind.RECOMPUTE
    backward = ActionKind.BACKWARD
    rebuilt: dict[tuple[int, int], int] = {}

    def total_seconds(action: Action) -> float:
        kind, chunk, microbatch = action
        if kind != recompute and kind != backward:
            return seconds(action)
        layers = rebuilt.get((chunk, microbatch), 0)
        recomputing = _seconds_recomputing(recompute_seconds, action, layers)
        if kind == backward:
            return recomputing + seconds(action)
        rebuilt[chunk, microbatch] = layers + 1
        return recomputing

    def plain_seconds(action: Action) -> float:
        return 0 if action.kind == recompute else seconds(action)

    recomputes_anything = any(any(layers) for layers in recompute_seconds)
    return total_seconds if recomputes_anything else plain_seconds


def with_holdings(
    timing: Timing, recompute_seconds: RecomputeSeconds = ()
) -> list[list[SimulatedAction]]:
    """Return each stage's passes, with what the stage holds during each."""
    stages = zip(timing.dependencies.orders, timing.passes(), strict=True)
    return [_follow_stage(order, passes, recompute_seconds) for order, passes in stages]


def _follow_stage(
    order: Sequence[Action], passes: Sequence[TimedAction], recompute_seconds: RecomputeSeconds
) -> list[SimulatedAction]:
    """Go through one stage's list, and count what it holds. `SimulatedAction` names the counts."""
    # Looking up a member of an enum is slow enough to show in this loop.
    forward = ActionKind.FORWARD
    backward = ActionKind.BACKWARD
    weight_grad = ActionKind.WEIGHT_GRAD
    recompute = ActionKind.RECOMPUTE
    reduce = ActionKind.REDUCE

    chunks = sorted({action.chunk for action in order})
    index_of = {chunk: index for index, chunk in enumerate(chunks)}
    deferring_chunks = {action.chunk for action in order if action.kind == weight_grad}
    reducing_chunks = {action.chunk for action in order if action.kind == reduce}

    in_flight = [0] * len(chunks)
    done = [0] * len(chunks)
    deferred = [0] * len(chunks)
    unreduced = [chunk in reducing_chunks for chunk in chunks]
    rebuilt = 0
    # Inputs that wait for their pass, whether they come from another stage or from this one.
    waiting_inputs = 0
    # From its first send on, a stage always holds the tensor of its latest one.
    held_sends = 0

    simulated: list[SimulatedAction] = []
    for action in order:
        kind, chunk, _ = action
        if kind in RECEIVES:
            waiting_inputs += 1
            continue
        if kind in SENDS:
            held_sends = 1
            continue
        timed = passes[len(simulated)]
        own = index_of[chunk]
        # Neighbouring chunks on one stage hand their results over without a transfer.
        takes_local_input = False
        leaves_local_input = False
        if kind in (forward, backward):
            direction = action.direction
            takes_local_input = chunk - direction in index_of
            leaves_local_input = chunk + direction in index_of

        # The pass starts.
        if takes_local_input or timed.arrival is not None:
            waiting_inputs -= 1
        if kind == backward:
            in_flight[own] -= 1
            if chunk in deferring_chunks:
                deferred[own] += 1
        recomputing: float = 0
        if kind in (backward, recompute):
            recomputing = _seconds_recomputing(recompute_seconds, action, rebuilt)
        simulated.append(
            SimulatedAction(
                action=action,
                start=timed.start,
                end=timed.end,
                own_chunk=own,
                in_flight=tuple(in_flight),
                done=tuple(done),
                transfers=waiting_inputs + held_sends,
                deferred=tuple(deferred),
                unreduced=tuple(unreduced),
                rebuilt=rebuilt,
                arrival=timed.arrival or 0.0,
                recompute=recomputing,
            )
        )

        # The pass ends.
        if leaves_local_input:
            waiting_inputs += 1
        rebuilt = rebuilt + 1 if kind == recompute else 0
        if kind == forward:
            in_flight[own] += 1
        elif kind == backward:
            done[own] += 1
        elif kind == weight_grad:
            deferred[own] -= 1
        elif kind == reduce:
            unreduced[own] = False
    return simulated


def _seconds_recomputing(
    recompute_seconds: RecomputeSeconds, action: Action, rebuilt: int
) -> float:
    """Return how long a RECOMPUTE or BACKWARD action recomputes, after `rebuilt` layers."""
    if not recompute_seconds:
        return 0
    layers_left = recompute_seconds[action.chunk][rebuilt:]
    return sum(layers_left[:1] if action.kind == ActionKind.RECOMPUTE else layers_left)
