"""A set of ranks and its collectives. With one rank they cost nothing.

Each collective returns at once with a function that waits for it, so that the caller can compute
meanwhile. Over gloo they also see to it that every buffer is freed at a certain time, since the
planner predicts a CPU rank's memory to the byte.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megasel.recompute.work import Collective, Event, Wait

# A collective that is running. Calling it waits for the collective, and returns the result.
Pending = Callable[[], Tensor]

# torch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# gloo's thread first wakes the waiting thread, and only then lets go of its tensors. On busy cores
# the woken thread takes its place, and the tensors would stay for a whole time slice. A short sleep
# gives the core back.
RELEASE_SECONDS = 1e-5
RELEASE_TRIES = 1000


def let_gloo_release(result: Tensor) -> None:
    """Give gloo time to free a finished collective's buffers, before the next op allocates."""
    if result.is_cpu:
        time.sleep(RELEASE_SECONDS)


@dataclass(frozen=True)
class Group:
    """A process group, with this rank's place in it. The default is a rank on its own."""

    size: int = 1
    rank: int = 0
    handle: dist.ProcessGroup | None = None

    def all_reduce(self, tensor: Tensor) -> Pending:
        """Start summing `tensor` in place."""
        if self.size == 1:
            return lambda: tensor
        if not tensor.is_contiguous():
            raise ValueError("gloo would silently reduce the wrong elements of a strided tensor")
        return self._start(dist.all_reduce, tensor, tensor)

    def all_gather(self, shard: Tensor, whole: Tensor | None = None) -> Pending:
        """Start concatenating every rank's `shard` along dimension 0, into `whole` if given."""
        if whole is None:
            if self.size == 1:
                return lambda: shard
            whole = shard.new_empty((shard.shape[0] * self.size, *shard.shape[1:]))
        gather = _GatherByBroadcasts if self._is_gloo(whole) else all_gather
        return self._start(gather, whole, whole, shard.contiguous())

    def reduce_scatter(self, whole: Tensor, shard: Tensor) -> Pending:
        """Start summing `whole`, of which `shard` gets this rank's part of dimension 0.

        This may overwrite `whole`.
        """
        if not self._is_gloo(whole):
            return self._start(reduce_scatter, shard, shard, whole.contiguous())
        # gloo's own also sums everything, but in a copy that it frees at no certain time.
        wait_for_sum = self.all_reduce(whole)
        return lambda: shard.copy_(wait_for_sum().chunk(self.size)[self.rank])

    def all_to_all(self, by_rank: Tensor) -> Pending:
        """Start sending `by_rank[n]` to rank n. Row n of the result comes from rank n."""
        result = by_rank.new_empty(by_rank.shape)
        return self._start(dist.all_to_all_single, result, result, by_rank.contiguous())

    def all_to_all_rows(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> Pending:
        """Start sending the next `sent_rows[n]` rows to rank n, and receiving into `received`.

        Both tensors may have further rows, which stay as they are.
        """
        return self._start(
            dist.all_to_all_single,
            received,
            received[: sum(received_rows)],
            sent[: sum(sent_rows)],
            output_split_sizes=received_rows,
            input_split_sizes=sent_rows,
        )

    def _is_gloo(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def _start(
        self, collective: Callable, result: Tensor, *tensors: Tensor, **options: Any
    ) -> Pending:
        """Call `collective(*tensors)` without waiting. It leaves its answer in `result`."""
        # The collective gets aliases of the tensors. Once those are gone, it has let go.
        aliases = [tensor.detach() for tensor in tensors]
        lent = [weakref.ref(alias) for alias in aliases] if result.is_cpu else []
        # These are lists so that `finish` can drop its references, even if it is itself kept.
        works = [collective(*aliases, group=self.handle, async_op=True, **options)]
        held = list(tensors)

        def finish() -> Tensor:
            works.pop().wait()
            _wait_until_freed(lent)
            # They are dropped last, so that this thread frees their memory, and not gloo's.
            held.clear()
            return result

        return finish


def _wait_until_freed(tensors: Sequence[weakref.ref]) -> None:
    """Sleep until gloo has let go of these tensors, or for a limited time."""
    for _ in range(RELEASE_TRIES):
        if all(tensor() is None for tensor in tensors):
            return
        time.sleep(RELEASE_SECONDS)


class _GatherByBroadcasts:
    """An all-gather in place. gloo's own uses a second buffer, and frees it at no certain time."""

    def __init__(self, whole: Tensor, shard: Tensor, group: Any, async_op: bool) -> None:
        parts = whole.tensor_split(dist.get_world_size(group))
        parts[dist.get_rank(group)].copy_(shard)
        self._broadcasts = [
            dist.broadcast(part, group=group, async_op=async_op, group_src=rank)
            for rank, part in enumerate(parts)
        ]

    def wait(self) -> None:
        for broadcast in self._broadcasts:
            broadcast.wait()


@dataclass(frozen=True)
class StandInGroup(Group):
    """A group whose other ranks do not exist, for tracing and timing in one process."""

    # Whether to use the collectives that a group over gloo would.
    like_gloo: bool = False
    # Each collective is noted in `events` under this name, and so is the wait for it.
    name: str = ""
    events: list[Event] = field(default_factory=list)

    def _is_gloo(self, tensor: Tensor) -> bool:
        return self.like_gloo

    def _start(
        self, collective: Callable, result: Tensor, *tensors: Tensor, **options: Any
    ) -> Pending:
        is_all_reduce = collective is dist.all_reduce
        # An all-reduce is a reduce-scatter and then an all-gather. In each of those, and in an
        # all-to-all, a rank sends all of the whole tensor but its own part.
        exchanges = 2 if is_all_reduce else 1
        whole = max(tensors, key=torch.numel)
        sent = exchanges * whole.nbytes * (self.size - 1) // self.size
        laps = 0 if collective is dist.all_to_all_single else exchanges
        started_at = len(self.events)
        self.events.append(Collective(self.name, sent, laps))

        # A real collective also holds its tensors until the wait.
        held = list(tensors)
        if not is_all_reduce and not result.is_meta:
            result.zero_()

        def finish() -> Tensor:
            self.events.append(Wait(len(self.events) - started_at))
            held.clear()
            return result

        return finish
