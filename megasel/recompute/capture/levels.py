"""Ranking a block's ops into levels by their measured times, and choosing levels for a budget.

An `OpRanker` times a few calls of one kind of block. From each timed call it makes an `OpRanking`,
which says at which level each op may be replayed: the cheapest ops per freed byte come first. A
ranking applied to any one call gives that call's `TradeoffCurve`, from which a budget picks a
level.

A ranking that does not suit a call can cost time, but it cannot change a gradient or make the count
of kept bytes wrong.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from megasel.recompute.capture.operators import Operator
from megasel.recompute.capture.recorder import ModulePathRecorder, RecorderSetup
from megasel.recompute.capture.recording import Recording
from megasel.recompute.capture.values import Op, OpKey, Value
from megasel.recompute.min_cut import NO_OP, Dataflow, Level, levels_of
from megasel.recompute.stopwatch import Stopwatch

# How many calls of each kind of block are timed at the start. The fastest time of each op counts.
FIRST_TIMED_CALLS = 3
# A later call is timed if it does something new. This many are allowed, and two more whenever the
# number of calls doubles.
FURTHER_TIMED_CALLS = 6
# Ops with the same workload are timed only this often in a call, which keeps long loops quick.
TIMINGS_PER_WORKLOAD = 2
# Replaying an op costs the host this much time, on top of the op's own.
HOST_SECONDS = 1e-5


# Timing ops.


class Workload(NamedTuple):
    """Ops that agree in all of this take about the same time for each byte."""

    operator: Operator
    input_dtype: torch.dtype | None
    # Of the arguments that are not tensors, only the dtype that a cast makes is known to matter.
    output_dtype: torch.dtype | None
    # The inputs' shapes, with each size reduced to its number of bits.
    rough_shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, op: Op) -> "Workload":
        # An op whose arguments could not be recorded has no `kwargs`.
        kwargs = getattr(op, "kwargs", {})
        return cls(
            op.operator,
            input_dtype=op.inputs[0].dtype if op.inputs else None,
            output_dtype=kwargs.get("dtype"),
            rough_shapes=tuple(tuple(map(int.bit_length, view.shape)) for view in op.inputs),
        )


class TimingRecorder(ModulePathRecorder):
    """A recorder that also times the ops."""

    def __init__(self, setup: RecorderSetup, device: torch.device) -> None:
        super().__init__(setup)
        self._stopwatch = Stopwatch(device)
        self._timed_ops: dict[Workload, list[Op]] = {}

    def perform(self, op: Op, args: Any, kwargs: dict) -> Any:
        timed_ops = self._timed_ops.setdefault(Workload.of(op), [])
        if len(timed_ops) == TIMINGS_PER_WORKLOAD:
            return super().perform(op, args, kwargs)
        result = self._stopwatch.time(str(id(op)), partial(super().perform, op, args, kwargs))
        timed_ops.append(op)
        return result

    def seconds_per_byte(self) -> Iterator[tuple[Workload, float]]:
        """Yield the workload of each timed op, with the seconds that it took for each byte."""
        laps = self._stopwatch.laps()
        for workload, ops in self._timed_ops.items():
            for op in ops:
                seconds = laps[str(id(op))][0]
                yield workload, seconds / _bytes_moved(op)


def _bytes_moved(op: Op) -> int:
    """Return the bytes that the op reads and writes, plus one so that it can be a divisor."""
    total = 1 + sum(view.shape.numel() * view.dtype.itemsize for view in op.inputs)
    for _, reference in op.results:
        result = reference()
        if result is not None:
            total += result.size
    return total


# Ranking ops.


class RankingKey(NamedTuple):
    """Calls of one kind of block that agree in this share a ranking."""

    op_count: int
    # The number of bits in the call's plain bytes, so sizes within a factor of two may agree.
    size_class: int

    @classmethod
    def of(cls, recording: Recording) -> "RankingKey":
        return cls(len(recording.ops), recording.plain_bytes.bit_length())


class OpRanking:
    """The levels that were found for one timed call, in a form that fits any other call."""

    def __init__(self, flow: Dataflow, op_keys: list[OpKey], module_names: list[str]) -> None:
        """Find the levels of `flow`. The two lists have an entry for each of its ops."""
        self.flow = flow
        self.op_keys = op_keys
        self.module_names = module_names
        levels = levels_of(flow)

        # By level: the seconds that it adds for each byte that it saves.
        self.prices = [0.0]
        for previous, level in pairwise(levels):
            added_seconds = level.seconds - previous.seconds
            self.prices.append(added_seconds / (previous.kept_bytes - level.kept_bytes))
        # One more level lets every op be replayed, for calls that differ from the timed one.
        self.levels: list[Level] = [*levels, levels[-1]]
        self.prices.append(max(self.prices) * 2 + 1e-9)

        # Each level replays all that the one before it does. The number of levels that do not
        # replay an op is therefore the first level that does.
        first_levels = np.sum([~level.is_replayed for level in levels], axis=0).tolist()
        self._level_by_key: dict[OpKey, int] = dict(zip(op_keys, first_levels, strict=True))
        self._level_by_operator = {
            operator: level for (operator, _), level in self._level_by_key.items()
        }

        # The ops with a result that some level keeps, although autograd does not save it.
        is_ever_kept = np.any([flow.is_kept(level.is_replayed) for level in levels], axis=0)
        makers = flow.makers[is_ever_kept & ~flow.is_saved].tolist()
        self.held_ops = frozenset(op_keys[maker] for maker in makers if maker != NO_OP)

    def level_of(self, key: OpKey) -> int:
        """Return the first level at which the op may be replayed.

        An op that the timed call lacked, as in a longer loop, is ranked like the last op of the
        same operator. An operator that the timed call never ran may be replayed from level 1.
        """
        operator, _ = key
        return self._level_by_key.get(key) or self._level_by_operator.get(operator, 1)


class OpRanker:
    """Decides which calls of one kind of block to time, and keeps the rankings made from them."""

    def __init__(self) -> None:
        self.rankings: dict[RankingKey, OpRanking] = {}
        self.latest_ranking: OpRanking | None = None
        # The key of the latest call of any of the blocks. The next call is likely to have the same.
        self.latest_key: RankingKey | None = None
        self._call_count = 0
        self._timed_call_count = 0
        # The keys that lacked a ranking and so caused a call to be timed. That call may turn out to
        # have another key, so each key gets only one attempt.
        self._attempted_keys: set[RankingKey] = set()
        # The fastest rate at which each workload has been timed.
        self._seconds_per_byte: dict[Workload, float] = {}

    def decide_to_time(self, previous_key: RankingKey | None) -> bool:
        """Count a call that is about to start, and return whether to time it.

        `previous_key` is the key of the same block's previous call, if it has had one.
        """
        self._call_count += 1
        if previous_key is None:
            # The first step's times are the least accurate, so one call of that step will do.
            return self.latest_ranking is None
        if self._timed_call_count < FIRST_TIMED_CALLS:
            return True
        allowed = FIRST_TIMED_CALLS + FURTHER_TIMED_CALLS + 2 * math.log2(self._call_count)
        likely_keys = {previous_key, self.latest_key or previous_key}
        unranked_keys = likely_keys - self.rankings.keys()
        if unranked_keys <= self._attempted_keys or self._timed_call_count >= allowed:
            return False
        self._attempted_keys |= unranked_keys
        return True

    def add_ranking(self, recorder: TimingRecorder, recording: Recording) -> None:
        """Rank the ops of a timed call."""
        self._timed_call_count += 1
        rates = self._seconds_per_byte
        for workload, rate in recorder.seconds_per_byte():
            rates[workload] = min(rate, rates.get(workload, rate))
        ops = recording.ops
        seconds = np.array([rates[Workload.of(op)] * _bytes_moved(op) for op in ops]) + HOST_SECONDS
        # Equal ops get slightly different times, so that each makes a level of its own.
        seconds *= np.linspace(1.001, 1, len(ops))
        paths = [recorder.paths[op] for op in ops]
        self.latest_ranking = OpRanking(
            _dataflow_of(recording, seconds),
            op_keys=[op.key for op in ops],
            module_names=[path[-1] if path else "" for path in paths],
        )
        self.rankings[RankingKey.of(recording)] = self.latest_ranking


def _dataflow_of(recording: Recording, seconds: np.ndarray) -> Dataflow:
    """Return the recording as the arrays that the minimum cut works on."""
    values = recording.values
    value_numbers = {value: number for number, value in enumerate(values)}
    readers = []
    read_values = []
    for op in recording.ops:
        for view in op.inputs:
            readers.append(op.number)
            read_values.append(value_numbers[view.value])
    return Dataflow(
        seconds,
        sizes=np.array([_cost_of_keeping(value) for value in values], float),
        makers=np.array([value.recipe.number if value.recipe else NO_OP for value in values], int),
        is_saved=np.array([value.is_saved for value in values], bool),
        readers=np.array(readers, int),
        read_values=np.array(read_values, int),
    )


def _cost_of_keeping(value: Value) -> float:
    """Return the value's bytes, or infinity if a later call could not hold on to it."""
    can_be_kept = value.tensor is not None or (value.recipe is not None and not value.is_shared)
    return value.size if can_be_kept else math.inf


# Choosing levels.


class TradeoffCurve(NamedTuple):
    """How one call can trade time for memory. The default is a call that keeps nothing."""

    # What the call would keep without megasel.
    plain_bytes: int = 0
    # By level: what the call keeps.
    kept_bytes: Sequence[float] = (0,)
    # By level: the seconds that it adds for each byte that it saves.
    prices: Sequence[float] = (0,)

    @property
    def least_bytes(self) -> float:
        return min(self.kept_bytes)

    def level_within(self, allowance: float) -> int:
        """Return the first level that fits in `allowance`, or else the one that keeps least."""
        allowance = max(allowance, self.least_bytes)
        return next(level for level, kept in enumerate(self.kept_bytes) if kept <= allowance)

    def seconds_within(self, allowance: float) -> float:
        """Return the time that the replays take at the first level that fits in `allowance`."""
        sizes = pairwise(self.kept_bytes[: self.level_within(allowance) + 1])
        steps = zip(sizes, self.prices[1:], strict=False)
        return sum(price * max(0, before - after) for (before, after), price in steps)

    def scaled(self, factor: float) -> "TradeoffCurve":
        """Return the curve of a call that is `factor` times as large."""
        kept_bytes = [kept * factor for kept in self.kept_bytes]
        return TradeoffCurve(round(self.plain_bytes * factor), kept_bytes, self.prices)

    def raised_by(self, size: int) -> "TradeoffCurve":
        """Return the curve with `size` more bytes, which no level can drop."""
        kept_bytes = [kept + size for kept in self.kept_bytes]
        return TradeoffCurve(self.plain_bytes + size, kept_bytes, self.prices)


class _Move(NamedTuple):
    """Taking one call to its next level that keeps less. The cheapest move sorts first."""

    price: float
    call: int
    level: int


def divide_budget(curves: Sequence[TradeoffCurve], limits: Sequence[float]) -> list[float]:
    """Return the bytes that each call keeps, so that calls 0 to n together fit in `limits[n]`.

    Wherever the calls do not fit, the one with the cheapest next level moves to it. This goes on
    until they fit or keep the least that they can.
    """
    kept: list[float] = []
    total = 0.0
    moves: list[_Move] = []

    def offer_next_move(call: int) -> None:
        curve = curves[call]
        if kept[call] > curve.least_bytes:
            # Asking for half a byte less passes over the levels that save nothing.
            level = curve.level_within(kept[call] - 0.5)
            heapq.heappush(moves, _Move(curve.prices[level], call, level))

    for call, limit in enumerate(limits):
        kept.append(curves[call].kept_bytes[0])
        total += kept[call]
        offer_next_move(call)
        while total > limit and moves:
            move = heapq.heappop(moves)
            kept_after_move = curves[move.call].kept_bytes[move.level]
            total -= kept[move.call] - kept_after_move
            kept[move.call] = kept_after_move
            offer_next_move(move.call)
    return kept
