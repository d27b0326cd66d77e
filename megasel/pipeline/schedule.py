"""Which layers each pipeline stage holds, and the list of actions that it runs in an iteration.

A schedule only has to order each stage's passes, in `Schedule.passes`. The transfers, gathers,
reductions and idle recomputation are placed around them here.

A round is one microbatch for each stage. A long schedule repeats one round many times, so only a
shortened schedule is ever simulated.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import ClassVar, NamedTuple

from megasel.config.parallel import ParallelConfig
from megasel.pipeline.action import RECEIVE_OF, SEND_OF, Action, ActionKind
from megasel.pipeline.simulation import Dependencies, Timing
from megasel.pipeline.v_half import v_half_passes
from megasel.recompute.plan import NO_IDLE_RECOMPUTE, IdleRecompute

# This round, counted from 0, is past the warm-up and before the cool-down.
STEADY_ROUND = 2
# A schedule with more rounds than this only repeats the steady one.
DISTINCT_ROUNDS = 4


def even_split(layers: int, chunks: int) -> tuple[int, ...]:
    """Return the number of layers in each chunk, as evenly as possible.

    Spare layers go to the middle chunks first, since the first and last also hold the vocabulary.
    """
    share, spare = divmod(layers, chunks)
    last = chunks - 1
    by_preference = [*reversed(range(last)), last]
    larger = set(by_preference[:spare])
    return tuple(share + 1 if chunk in larger else share for chunk in range(chunks))


def layer_ranges(split: Sequence[int]) -> list[range]:
    """Return the layers of each chunk, given how many each has."""
    return [range(start, end) for start, end in pairwise(accumulate(split, initial=0))]


class Route(NamedTuple):
    """The way that a transfer takes. The stages form a ring, in which the last joins the first."""

    sender: int
    receiver: int
    # Whether it goes forwards round that ring.
    forwards: bool


@dataclass(frozen=True)
class Schedule:
    """1F1B: after a warm-up, forward and backward passes alternate.

    With several chunks on each stage it is Megatron's interleaved 1F1B.
    """

    name: ClassVar[str] = "1f1b"

    stages: int
    # The number of chunks on each stage.
    chunks: int
    microbatches: int
    # Whether weights are gathered, and gradients reduced, only once in an iteration.
    gathers_once: bool = False

    @staticmethod
    def of(parallel: ParallelConfig, layers: int, microbatches: int) -> "Schedule":
        """Return the schedule that the flags ask for."""
        by_name = {each.name: each for each in (Schedule, ZeroBubble, VSchedule)}
        schedule_class = by_name[parallel.schedule]
        return schedule_class(parallel.pp, parallel.chunks_per_stage(layers), microbatches)

    # Where the chunks are.

    @property
    def last_chunk(self) -> int:
        """The chunk that computes the loss."""
        return self.stages * self.chunks - 1

    def stage_of(self, chunk: int) -> int:
        """Return the stage that holds `chunk`."""
        return chunk % self.stages

    def chunks_of(self, stage: int) -> list[int]:
        """Return the chunks that `stage` holds, in the model's order."""
        return list(range(stage, self.last_chunk + 1, self.stages))

    def crosses_stages(self, chunk: int, other: int) -> bool:
        """Return whether a chunk `other` exists, and is on another stage than `chunk`."""
        return 0 <= other <= self.last_chunk and self.stage_of(other) != self.stage_of(chunk)

    def route(self, transfer: Action) -> Route:
        """Return the way that a send or a receive takes."""
        destination = transfer.receiver.chunk
        sender = self.stage_of(destination - transfer.direction)
        receiver = self.stage_of(destination)
        if self.stages == 2:
            # Both ways round the ring lead to the same stage, so the kind of pass decides.
            return Route(sender, receiver, forwards=transfer.direction > 0)
        return Route(sender, receiver, forwards=receiver == (sender + 1) % self.stages)

    # Which passes a chunk has, and their order.

    def defers(self, chunk: int) -> bool:
        """Return whether its backward passes leave the weight gradients to WEIGHT_GRAD actions."""
        return False

    def has_gather_action(self, chunk: int) -> bool:
        """Return whether the chunk has a GATHER action.

        Otherwise it gathers in its first forward pass. If every chunk did that, the waits would add
        up along the pipeline.
        """
        return self.gathers_once and chunk > 0

    def has_reduce_action(self, chunk: int) -> bool:
        """Return whether the chunk has a REDUCE action.

        Otherwise it reduces in its last backward pass. That would hold up the chunk before it, and
        would miss any weight gradients that are deferred.
        """
        return self.gathers_once and (chunk > 0 or self.defers(chunk))

    def passes(self, stage: int) -> list[Action]:
        """Return the stage's forward, backward and WEIGHT_GRAD passes, in the order they run."""
        chunks = self.chunks_of(stage)
        forwards = self._round_by_round(ActionKind.FORWARD, chunks)
        backwards = self._round_by_round(ActionKind.BACKWARD, chunks[::-1])

        later_stages = self.stages - 1 - stage
        if self.chunks == 1:
            warmup = later_stages
        else:
            warmup = (self.chunks - 1) * self._round_size + 2 * later_stages

        order = forwards[:warmup]
        steady_forwards = forwards[warmup:]
        for forward, backward in zip(steady_forwards, backwards, strict=False):
            order += (forward, backward)
        return order + backwards[len(steady_forwards) :]

    def _round_by_round(self, kind: ActionKind, chunks: Sequence[int]) -> list[Action]:
        """Return passes that take each round's microbatches through `chunks`, chunk by chunk."""
        actions = []
        size = self._round_size
        for first in range(0, self.microbatches, size):
            microbatches = range(first, min(first + size, self.microbatches))
            for chunk in chunks:
                actions += [Action(kind, chunk, microbatch) for microbatch in microbatches]
        return actions

    @property
    def _round_size(self) -> int:
        """The microbatches in a round. Interleaving needs equal rounds, and may enlarge them."""
        if self.chunks == 1:
            return self.stages
        rounds = max(1, self.microbatches // self.stages)
        return self.microbatches // rounds

    # The complete lists of actions.

    def actions(self, stage: int, idle: IdleRecompute = NO_IDLE_RECOMPUTE) -> list[Action]:
        """Return the list that a stage runs: `orders[stage]`, with the RECOMPUTE actions added.

        It is built from the shortened schedule, so the repeated rounds are never simulated.
        """
        order = self._with_idle_recomputation(stage, idle)
        if not self.repeats:
            return order
        steady = self._steady_round_in(order, stage)
        actions = order[: steady.start]
        for repeat in range(self.repeats):
            actions += self._rounds_later(order[steady.start : steady.stop], repeat)
        return actions + self._rounds_later(order[steady.start :], self.repeats)

    @cached_property
    def orders(self) -> list[list[Action]]:
        """Each stage's list: its passes, with transfers, gathers and reductions between them."""
        first_microbatch_gathers = {
            Action(ActionKind.FORWARD, chunk, 0): Action(ActionKind.GATHER, chunk, 0)
            for chunk in self._all_chunks
            if self.has_gather_action(chunk)
        }
        orders: list[list[Action]] = [[] for _ in range(self.stages)]
        for action in self._job_wide_order():
            order = orders[self.stage_of(action.chunk)]
            if action in first_microbatch_gathers:
                order.append(first_microbatch_gathers[action])
            order.append(action)
        for chunk in self._all_chunks:
            if self.has_reduce_action(chunk):
                reduction = Action(ActionKind.REDUCE, chunk, self.microbatches - 1)
                orders[self.stage_of(chunk)].append(reduction)
        return orders

    @cached_property
    def dependencies(self) -> Dependencies:
        """What waits for what in `orders`."""
        return Dependencies(self.orders)

    def _job_wide_order(self) -> list[Action]:
        """Return the passes and transfers of all stages, in the order of a typical iteration.

        Both ends of a transfer stand at the time of its send. An earlier receive would hold its
        buffer, and under NCCL some SMs, for nothing.

        The two ends are also neighbours in this one sequence, which all stages follow. The stages
        therefore cannot deadlock, even if posting a transfer blocks until the other end is posted.
        """
        eager = [self._with_eager_transfers(self.passes(stage)) for stage in range(self.stages)]
        timing = Dependencies(eager).time_by_chunk(self._typical_seconds())
        transfers: list[tuple[float, Action]] = []
        passes: list[tuple[float, Action]] = []
        for stage_passes in timing.passes():
            for timed in stage_passes:
                passes.append((timed.start, timed.action))
                kind, chunk, microbatch = timed.action
                destination = self._destinations.get((kind, chunk))
                if destination is not None:
                    transfers.append((timed.end, Action(SEND_OF[kind], chunk, microbatch)))
                    transfers.append((timed.end, Action(RECEIVE_OF[kind], destination, microbatch)))
        # The sort is stable, so at equal times the transfers go before the passes.
        return [action for _, action in sorted(transfers + passes, key=itemgetter(0))]

    def _typical_seconds(self) -> dict[tuple[str, int], float]:
        """Return times by kind and chunk, in which backward takes twice as long as forward."""
        seconds: dict[tuple[str, int], float] = {}
        for chunk in self._all_chunks:
            seconds[ActionKind.FORWARD, chunk] = 1
            seconds[ActionKind.BACKWARD, chunk] = 1 if self.defers(chunk) else 2
            seconds[ActionKind.WEIGHT_GRAD, chunk] = 1
        return seconds

    def _with_eager_transfers(self, passes: Sequence[Action]) -> list[Action]:
        """Add transfers with all receives first, so that a pass waits only for its input."""
        needs_receive = {
            (kind, destination) for (kind, _), destination in self._destinations.items()
        }
        receives = []
        passes_and_sends = []
        for action in passes:
            kind, chunk, microbatch = action
            if (kind, chunk) in needs_receive:
                receives.append(Action(RECEIVE_OF[kind], chunk, microbatch))
            passes_and_sends.append(action)
            if (kind, chunk) in self._destinations:
                passes_and_sends.append(Action(SEND_OF[kind], chunk, microbatch))
        return receives + passes_and_sends

    @cached_property
    def _destinations(self) -> dict[tuple[ActionKind, int], int]:
        """For each kind and chunk whose result goes to another stage, the chunk that takes it."""
        destinations = {}
        for chunk in self._all_chunks:
            if self.crosses_stages(chunk, chunk + 1):
                destinations[ActionKind.FORWARD, chunk] = chunk + 1
            if self.crosses_stages(chunk, chunk - 1):
                destinations[ActionKind.BACKWARD, chunk] = chunk - 1
        return destinations

    def _with_idle_recomputation(self, stage: int, idle: IdleRecompute) -> list[Action]:
        """Return the stage's shortened list, with recomputation where it waits for a gradient.

        RECOMPUTE actions stand right before their backward pass. Its gradient is then already on
        its way, and no transfer has to move.
        """
        shortened = self.shortened()
        order = shortened.orders[stage]
        if idle.microbatches != shortened.microbatches:
            return order
        own_chunks = set(self.chunks_of(stage))
        layer_counts = {
            Action(ActionKind.BACKWARD, chunk, microbatch): layers
            for chunk, microbatch, layers in idle.passes
            if chunk in own_chunks
        }
        actions = []
        for action in order:
            if action in layer_counts:
                actions += [action.with_kind(ActionKind.RECOMPUTE)] * layer_counts[action]
            actions.append(action)
        return actions

    @property
    def _all_chunks(self) -> range:
        return range(self.last_chunk + 1)

    # The rounds that only repeat the steady one.

    @property
    def repeats(self) -> int:
        """The number of rounds that the shortened schedule leaves out."""
        if self._round_size != self.stages:
            return 0
        return max(0, self.microbatches // self.stages - DISTINCT_ROUNDS)

    def shortened(self) -> "Schedule":
        """Return this schedule without its repeated rounds."""
        return self._shortened if self.repeats else self

    def repeated_passes(self, stage: int, idle: IdleRecompute = NO_IDLE_RECOMPUTE) -> range:
        """Return the indices, among the stage's passes, that the shortened schedule leaves out."""
        if not self.repeats:
            return range(0)
        passes = [action for action in self.shortened().actions(stage, idle) if action.is_pass]
        steady = self._steady_round_in(passes, stage)
        return range(steady.start, steady.start + len(steady) * self.repeats)

    def repeated_seconds(self, timing: Timing) -> float:
        """Return the seconds that the repeated rounds add to a timing of the shortened schedule."""
        if not self.repeats:
            return 0.0
        round_seconds = []
        for stage in range(self.stages):
            start = timing.start_of(self._first_pass_of(STEADY_ROUND, stage))
            end = timing.start_of(self._first_pass_of(STEADY_ROUND + 1, stage))
            round_seconds.append(end - start)
        # The slowest stage sets the pace.
        return self.repeats * max(round_seconds)

    @cached_property
    def _shortened(self) -> "Schedule":
        return replace(self, microbatches=self.microbatches - self.repeats * self.stages)

    def _first_pass_of(self, round_index: int, stage: int) -> Action:
        """Return the pass with which a stage starts a round."""
        first_chunk = stage
        return Action(ActionKind.FORWARD, first_chunk, round_index * self.stages)

    def _steady_round_in(self, actions: list[Action], stage: int) -> range:
        """Return the indices of the steady round in one of the stage's lists."""
        start = actions.index(self._first_pass_of(STEADY_ROUND, stage))
        stop = actions.index(self._first_pass_of(STEADY_ROUND + 1, stage))
        return range(start, stop)

    def _rounds_later(self, actions: Sequence[Action], rounds: int) -> list[Action]:
        """Return the same actions for the microbatches of so many rounds later."""
        shift = rounds * self.stages
        return [Action(kind, chunk, microbatch + shift) for kind, chunk, microbatch in actions]


class ZeroBubble(Schedule):
    """ZB-H1 (Qi et al. 2023): 1F1B, in which stage s defers weight gradients by s backward passes.

    The weight gradients that are left over fill the stage's wait at the end of the iteration. No
    stage holds more microbatches than the first.
    """

    name = "zero-bubble"

    def defers(self, chunk: int) -> bool:
        return chunk > 0

    def passes(self, stage: int) -> list[Action]:
        order = []
        deferred: deque[Action] = deque()
        for action in super().passes(stage):
            order.append(action)
            if action.kind == ActionKind.BACKWARD and self.defers(action.chunk):
                deferred.append(action.with_kind(ActionKind.WEIGHT_GRAD))
            if len(deferred) > stage:
                order.append(deferred.popleft())
        return [*order, *deferred]


class VSchedule(Schedule):
    """V-Half: the chunks go down the stages and up again, and all defer their weight gradients.

    A stage holds at most `stages + 2` microbatches over its two chunks. In the same unit, the first
    stage of 1F1B holds `2 * stages`.
    """

    name = "v"

    def stage_of(self, chunk: int) -> int:
        return min(chunk, self.last_chunk - chunk)

    def chunks_of(self, stage: int) -> list[int]:
        return [stage, self.last_chunk - stage]

    def defers(self, chunk: int) -> bool:
        return True

    def passes(self, stage: int) -> list[Action]:
        return self._passes[stage]

    @cached_property
    def _passes(self) -> list[list[Action]]:
        return v_half_passes(self.stages, self.microbatches)

    @property
    def _round_size(self) -> int:
        return self.stages
