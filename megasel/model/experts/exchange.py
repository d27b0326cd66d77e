"""Moving rows to the ranks that hold their experts, and adding the results up for each token.

Every buffer has its full capacity however few rows it holds. So the memory is the same for any
routing, and a compiled kernel always sees the same shapes. The unused rows may hold anything.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from megasel.device.grouped import RowGroups
from megasel.device.matmul import widened
from megasel.model.context import ModelContext
from megasel.model.experts.rounds import Capacity, Round, Rounds, RoundSizes
from megasel.parallel.group import Pending

# Under `ExpertParallel.assumes_routing`, the first rank's experts are this much more popular than
# the others. That gives one round of overflow, which has the peak of any number.
ASSUMED_POPULARITY = 1.125


class Shipment(NamedTuple):
    """A round, with the indices on the device that move its rows."""

    sent_by_rank: list[int]
    received_by_rank: list[int]
    capacity: Capacity
    # The slot of each sent row.
    slots: Tensor
    # These sort the received rows by expert, and back. They are None if the rows arrive sorted.
    by_expert: Tensor | None
    by_sender: Tensor | None
    # The sorted rows of each of this rank's experts.
    groups: RowGroups


class Exchange:
    """Carries one layer's rows between its tokens and its experts."""

    def __init__(self, context: ModelContext) -> None:
        self.parallel = context.expert_parallel
        self.group = self.parallel.group
        self.own_experts = len(self.parallel.own_experts(context.model.num_experts))
        tokens, _ = context.hidden_shape
        # An expert that tensor parallelism cuts counts as one expert for each of its slices.
        self.slots = tokens * context.model.moe_router_topk * self.parallel.slices
        self._sizes = RoundSizes.of(self.slots, self.group.size, context.kernels.device_type)
        self._needs_sorting = self.group.size > 1 and self.own_experts > 1
        self.add_slots = context.kernels.fuse(_add_slots)
        self.is_compiled = context.kernels.fuses_pointwise
        # Several ops need the rounds of the same counts.
        self._rounds = weakref.WeakKeyDictionary[UntypedStorage, Rounds]()

    def prepare(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the group's counts, on the host, and the indices of each round of the quota.

        This is the layer's only wait for the device.
        """
        experts, order = self._sorted_slots(choices)
        bounds = torch.arange(self.group.size * self.own_experts + 1, device=choices.device)
        own_counts = torch.searchsorted(experts, bounds.int(), out_int32=True).diff()
        counts = self.group.all_gather(own_counts[None])()
        if counts.is_cuda:
            counts = counts.cpu()
        return counts, self._indices_of(self._rounds_of(counts).quota, order)

    def quota(self, counts: Tensor, indices: Tensor) -> list[Shipment]:
        """Return the rounds of the quota, given what `prepare` has returned."""
        return list(map(self._shipment, self._rounds_of(counts).quota, indices))

    def overflow(self, counts: Tensor, choices: Tensor) -> Iterator[Shipment]:
        """Yield the further rounds. Their indices are made one round at a time."""
        rounds = self._rounds_of(counts).overflow
        if rounds:
            order = self._sorted_slots(choices)[1]
            for each in rounds:
                yield self._shipment(each, self._indices_of([each], order)[0])

    def send(self, source: Tensor, shipment: Shipment) -> Pending:
        """Start to send one round's rows, and return a function that gives the arrivals by expert.

        `source` has a row for each token, or a row for each slot.
        """
        source_rows = shipment.slots // (self.slots // len(source))
        sent = _selected(source, source_rows, shipment.capacity.sent)
        if self.group.size == 1:
            return lambda: sent
        received = source.new_empty(shipment.capacity.received, source.shape[1])
        wait = self.group.all_to_all_rows(
            sent, shipment.sent_by_rank, received, shipment.received_by_rank
        )
        return lambda: _reordered(wait(), shipment.by_expert)

    def arrivals(self, source: Tensor, shipments: Sequence[Shipment]) -> Iterator[Tensor]:
        """Yield what `send` gives for each round, while the next round is already on its way."""
        rounds_ahead = int(self.group.size > 1)
        running: deque[Pending] = deque()
        for shipment in shipments:
            running.append(self.send(source, shipment))
            if len(running) > rounds_ahead:
                yield running.popleft()()
        while running:
            yield running.popleft()()

    def send_back(self, rows: Tensor, shipment: Shipment) -> Pending:
        """Start to return a result for each arrival. The rows come back in the order sent."""
        if self.group.size == 1:
            return lambda: rows
        returned = rows.new_empty(shipment.capacity.sent, rows.shape[1])
        by_sender = _reordered(rows, shipment.by_sender)
        return self.group.all_to_all_rows(
            by_sender, shipment.received_by_rank, returned, shipment.sent_by_rank
        )

    def _sorted_slots(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots' experts in rising order, and the slots in that order."""
        slices = self.parallel.slices
        if slices > 1:
            # The group numbers its experts by rank, and neighbouring ranks hold an expert's slices.
            first_rank = choices // self.own_experts * slices
            ranks = first_rank[..., None] + torch.arange(slices, device=choices.device).int()
            choices = ranks * self.own_experts + choices[..., None] % self.own_experts
        experts, order = choices.flatten().sort(stable=True)
        return experts, order.int()

    def _rounds_of(self, counts: Tensor) -> Rounds:
        key = counts.untyped_storage()
        if key not in self._rounds:
            numbers = self._assumed_counts() if self.parallel.assumes_routing else counts.numpy()
            self._rounds[key] = Rounds.of(numbers, self.group.rank, self._sizes)
        return self._rounds[key]

    def _assumed_counts(self) -> NDArray:
        popularity = np.ones(self.group.size * self.own_experts)
        popularity[: self.own_experts] = ASSUMED_POPULARITY
        cumulative = popularity.cumsum()
        ends = np.ceil(cumulative / cumulative[-1] * self.slots)
        return np.tile(np.diff(ends, prepend=0), (self.group.size, 1))

    def _indices_of(self, rounds: Sequence[Round], order: Tensor) -> Tensor:
        """Return a row of indices for each of these rounds, which `_shipment` takes apart."""
        capacity = rounds[0].capacity
        if order.is_meta:
            # A trace needs only the shape, and filling the table would be most of its time.
            width = sum(self._section_lengths(capacity))
            table = torch.from_numpy(np.empty((len(rounds), width), np.int32))
        else:
            table = torch.from_numpy(np.stack(list(map(self._host_row, rounds))).astype(np.int32))
        indices = order.new_empty(table.shape)
        indices.copy_(table.pin_memory() if order.is_cuda else table, non_blocking=True)
        # The host knows only where each slot lies in the sorted order.
        positions_on_device = indices[:, : capacity.sent]
        slots = order.index_select(0, positions_on_device.flatten())
        positions_on_device.copy_(slots.view(len(rounds), -1))
        return indices

    def _host_row(self, its_round: Round) -> NDArray:
        positions = its_round.sent_positions()
        sections = [positions, np.zeros(its_round.capacity.sent - len(positions), np.int64)]
        if self._needs_sorting:
            by_expert = its_round.order_by_expert()
            by_sender = np.empty_like(by_expert)
            by_sender[by_expert] = np.arange(len(by_expert))
            sections += [by_expert, by_sender]
        return np.concatenate([*sections, its_round.received.sum(0).cumsum()])

    def _section_lengths(self, capacity: Capacity) -> list[int]:
        sorted_rows = capacity.received if self._needs_sorting else 0
        return [capacity.sent, sorted_rows, sorted_rows, self.own_experts]

    def _shipment(self, its_round: Round, indices: Tensor) -> Shipment:
        capacity = its_round.capacity
        sections = self._section_lengths(capacity)
        slots, by_expert, by_sender, group_ends = indices.split(sections)
        sent_by_rank = its_round.sent.sum(1).tolist()
        arrived = int(its_round.received.sum())
        return Shipment(
            sent_by_rank=sent_by_rank,
            received_by_rank=its_round.received.sum(1).tolist(),
            capacity=capacity,
            slots=slots[: sum(sent_by_rank)],
            by_expert=by_expert[:arrived] if self._needs_sorting else None,
            by_sender=by_sender[:arrived] if self._needs_sorting else None,
            groups=RowGroups(its_round.received.sum(0).tolist(), group_ends),
        )


class ReturnedSum:
    """Adds up the rows that come back for each token or slot, in fp32 and in a fixed order."""

    def __init__(
        self, exchange: Exchange, like: Tensor, shape: Sequence[int], overlaps: bool
    ) -> None:
        """With `overlaps`, each round travels while the caller computes the next one."""
        self._exchange = exchange
        self._dtype = like.dtype
        self._total = like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))
        self._rounds_behind = int(overlaps and exchange.group.size > 1)
        self._running: deque[tuple[Pending, Shipment]] = deque()

    def add(self, rows: Tensor, shipment: Shipment) -> None:
        """Send this rank's results for a round back, and add those that it gets."""
        self._running.append((self._exchange.send_back(rows, shipment), shipment))
        del rows
        if len(self._running) > self._rounds_behind:
            self._add_oldest()

    def result(self, addends: Sequence[Tensor] = ()) -> Tensor:
        """Return the sum of all rounds and of `addends`."""
        while self._running:
            self._add_oldest()
        for addend in addends:
            self._total += addend
        return self._total.to(self._dtype)

    def _add_oldest(self) -> None:
        wait, shipment = self._running.popleft()
        exchange = self._exchange
        slots = shipment.slots
        slots_per_row = exchange.slots // len(self._total)
        if not exchange.is_compiled:
            self._total.index_add_(0, slots // slots_per_row, widened(wait())[: len(slots)])
            return
        # On a GPU, `index_add_` adds in no fixed order. Each token fetches its own rows instead.
        row_of_slot = slots.new_full((exchange.slots,), -1)
        rows = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
        row_of_slot.index_add_(0, slots, rows + 1)
        self._total = exchange.add_slots(self._total, wait(), row_of_slot.view(-1, slots_per_row))


def _add_slots(total: Tensor, returned: Tensor, row_of_slot: Tensor) -> Tensor:
    """Add each token's returned rows to `total`. A slot of another round has the row -1."""
    for rows in row_of_slot.unbind(1):
        total = total + torch.where(rows[:, None] >= 0, returned[rows.clamp(min=0)], 0)
    return total


def _selected(source: Tensor, rows: Tensor, capacity: int) -> Tensor:
    """Return a buffer of `capacity` rows, which starts with these rows of `source`."""
    buffer = source.new_empty(capacity, source.shape[1])
    torch.index_select(source, 0, rows, out=buffer[: len(rows)])
    return buffer


def _reordered(buffer: Tensor, order: Tensor | None) -> Tensor:
    return buffer if order is None else _selected(buffer, order, len(buffer))
