"""Dividing the rows that the ranks send to each other's experts into rounds of a limited size.

Every rank knows how many rows each rank has for each expert, so all of them find the same rounds.
The sizes follow from the shapes alone. They decide how sums round, so no plan may change them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The quota has at most this many rounds. A round of the overflow is the quota divided by this.
MOST_QUOTA_ROUNDS = 4
# A quota is not divided into rounds of fewer rows, whose matmuls would be slow.
MIN_ROUND_ROWS = {"cuda": 8192, "cpu": 1024}
# In one round, a rank may send this many times the rows that it may receive.
SENDING_ROOM = 2


class Capacity(NamedTuple):
    """The rows of the buffers through which a rank sends and receives in one round."""

    sent: int
    received: int


class RoundSizes(NamedTuple):
    """All that is known about the rounds before the router has chosen."""

    quota_rounds: int
    quota: Capacity
    overflow: Capacity

    @classmethod
    def of(cls, slots: int, ranks: int, device_type: str) -> "RoundSizes":
        """Return the sizes for a group of `ranks`, each of which sends `slots` rows."""

        def capacity(rounds: int) -> Capacity:
            received = -(-slots // rounds)
            if ranks == 1:
                return Capacity(sent=received, received=received)
            # With room for a row to each rank, some round always fits.
            return Capacity(min(slots, max(ranks, SENDING_ROOM * received)), received)

        rounds = min(max(slots // MIN_ROUND_ROWS[device_type], 1), MOST_QUOTA_ROUNDS)
        return cls(rounds, capacity(rounds), capacity(MOST_QUOTA_ROUNDS))


class Round(NamedTuple):
    """What one rank sends and receives in one round."""

    capacity: Capacity
    # By [receiver, its expert]: the number of rows, and where they start among this rank's slots
    # once those are sorted by expert.
    sent: NDArray
    first_sent: NDArray
    # By [sender, own expert]: the number of rows.
    received: NDArray

    def sent_positions(self) -> NDArray:
        """Return the position of each sent row among the sorted slots."""
        return _concatenated_ranges(self.first_sent, self.sent)

    def order_by_expert(self) -> NDArray:
        """Return the permutation that sorts the receiving buffer by expert instead of by sender."""
        order = np.arange(self.capacity.received)
        arrivals = _concatenated_ranges(_starts_of(self.received).T, self.received.T)
        order[: len(arrivals)] = arrivals
        return order


class Rounds(NamedTuple):
    """The rounds of one microbatch in one layer."""

    quota: list[Round]
    overflow: list[Round]

    @classmethod
    def of(cls, counts: NDArray, rank: int, sizes: RoundSizes) -> "Rounds":
        """Return one rank's rounds. `counts[sender, expert]` covers all of the group's experts."""
        queues = _Queues(counts, rank)
        quota = [queues.next_round(sizes.quota) for _ in range(sizes.quota_rounds)]
        overflow = []
        while not queues.are_empty:
            overflow.append(queues.next_round(sizes.overflow))
        return cls(quota, overflow)


class _Queues:
    """The rows that wait for each receiver, sorted by expert, so that a round has few experts.

    Its arrays are indexed [sender, receiver, expert of the receiver].
    """

    def __init__(self, counts: NDArray, rank: int) -> None:
        ranks = len(counts)
        self._rank = rank
        self._counts = counts.astype(np.int64).reshape(ranks, ranks, -1)
        self._first_own_slot = _starts_of(self._counts[rank])
        self._taken = np.zeros_like(self._counts)
        # For each expert, a receiver starts with its own rows and goes on around the ring. If all
        # started with the same sender, that one would have to serve them all at once.
        each_rank = np.arange(ranks)
        in_turn = self._counts[(each_rank[:, None] + each_rank) % ranks, each_rank]
        for_earlier_senders = in_turn.cumsum(0) - in_turn
        turn_of_sender = (each_rank[:, None] - each_rank) % ranks
        by_expert = self._counts.sum(0)
        for_earlier_experts = by_expert.cumsum(1) - by_expert
        self._place_in_queue = for_earlier_experts + for_earlier_senders[turn_of_sender, each_rank]
        # Every receiver has taken this many rows, or else all of its rows.
        self._position = 0
        self._longest = by_expert.sum(1).max()

    @property
    def are_empty(self) -> bool:
        return self._position >= self._longest

    def next_round(self, capacity: Capacity) -> Round:
        """Take as many rows from each queue as the receiver's and all senders' buffers hold."""
        step = capacity.received
        while True:
            taken = np.clip(self._position + step - self._place_in_queue, 0, self._counts)
            rows = taken - self._taken
            if rows.sum((1, 2)).max() <= capacity.sent:
                break
            step //= 2
        first_sent = self._first_own_slot + self._taken[self._rank]
        self._position += step
        self._taken = taken
        return Round(capacity, rows[self._rank], first_sent, received=rows[:, self._rank])


def _starts_of(lengths: NDArray) -> NDArray:
    """Return where each of these lengths starts, if they are laid end to end."""
    return lengths.cumsum().reshape(lengths.shape) - lengths


def _concatenated_ranges(starts: NDArray, lengths: NDArray) -> NDArray:
    """Return all numbers in the ranges with these starts and lengths, one range after another."""
    shifts = starts - _starts_of(lengths)
    return np.repeat(shifts.ravel(), lengths.ravel()) + np.arange(lengths.sum())
