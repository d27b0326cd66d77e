"""Data parallelism, ZeRO and mixed precision, all through FSDP2.

FSDP2 holds the master weights, gathers them into the copies that compute, and reduces the
gradients. megasel decides when it does so. `Buckets` lists those moves for every pass,
`FsdpReplica` makes them, and the planner adds up the bytes of the same lists.

    ZeRO stage   Weights are gathered         Gradients are reduced
    0 and 1      in the first forward pass    in the last backward pass
    2            in the first forward pass    in every backward pass
    3            in every pass                in every backward pass

FSDP2's own hooks take as long as a small layer, would reduce the embedding together with the head,
and cannot gather layers that are recomputed together. They run only in the last microbatch below
ZeRO 2, where they make the listed moves of its backward pass.

A bucket's experts have other replicas than its other weights, so they are a unit of their own for
FSDP2. Each move is made first for the other weights, and then for the experts. No hook of FSDP2's
ever runs in a chunk with experts.

A chunk consists of parts: its embedding if it has one, each of its layers, and its head if it has
one. Moves are made at the boundaries between parts. Boundary `i` lies just before part `i`, so a
chunk of `n` parts has the boundaries 0 to `n`. A forward pass crosses them from 0 to `n`, and a
backward pass from `n` to 0.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from megasel.device.matmul import widen_gradients
from megasel.parallel.group import Group, let_gloo_release, reduce_scatter
from megasel.torch_private import (
    after_backward,
    finish_reductions,
    join_fsdp_modules,
    start_reduction,
)

# Smaller layers share a collective, which would otherwise be all latency.
MIN_BUCKET_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class ZeroPolicy:
    """What the data-parallel ranks divide, besides the master weights and the optimizer's state."""

    # From ZeRO 2 on, a rank has whole gradients only for the bucket that backward is in.
    shards_gradients: bool = False
    # Under ZeRO 3, a rank has whole weights only for the buckets that a pass is using.
    shards_weights: bool = False
    # This many layers are recomputed together, so backward needs all their weights at once.
    layers_per_replay: int = 1

    @classmethod
    def for_stage(cls, zero_stage: int, layers_per_replay: int = 1) -> "ZeroPolicy":
        """Return the policy of ZeRO stage 0, 1, 2 or 3."""
        return cls(
            shards_gradients=zero_stage >= 2,
            shards_weights=zero_stage == 3,
            layers_per_replay=layers_per_replay,
        )


class Bucket(NamedTuple):
    """Weights that are gathered in one collective, and whose gradients are reduced in one."""

    # The parts that own the weights.
    parts: tuple[int, ...]
    # It is gathered before the first of these parts runs, and is reduced once backward has left
    # them all.
    held_for: range


class MoveKind(Enum):
    """What FSDP2 can be told to do with a bucket."""

    START_GATHER = auto()
    # Wait for the gather, and copy the weights out of its buffer.
    FINISH_GATHER = auto()
    # Free the gathered weights.
    FREE = auto()
    # Start reducing the gradients, which frees the whole ones.
    REDUCE = auto()


class Move(NamedTuple):
    """One call to FSDP2."""

    kind: MoveKind
    bucket: Bucket


# The moves of one pass, by boundary.
PassMoves = list[list[Move]]


@dataclass(frozen=True)
class Buckets:
    """How a chunk's weights are divided into buckets, and the moves that each pass makes."""

    # The number of weights in each of the chunk's layers. A chunk may have no layer.
    layer_elements: tuple[int, ...]
    has_embedding: bool
    has_head: bool
    # Whether this chunk's embedding and head use the same word table.
    shares_table: bool
    policy: ZeroPolicy

    @cached_property
    def layers(self) -> list[Bucket]:
        """The layers' buckets, in the model's order."""
        if not self.layer_elements:
            return []
        # The first layer decides the size of all buckets, even if the layers differ.
        size = math.ceil(MIN_BUCKET_ELEMENTS / self.layer_elements[0])
        parts = self._layer_parts
        runs = (parts[first : first + size] for first in range(0, len(parts), size))
        return [Bucket(tuple(run), held_for=run) for run in runs]

    @cached_property
    def embedding(self) -> Bucket | None:
        """The embedding's own bucket, if it has one.

        It has one from ZeRO 2 on, so that the head's gradients need not wait for the embedding's.
        """
        if self.has_embedding and self.policy.shards_gradients and not self.shares_table:
            return Bucket((0,), held_for=range(1))
        return None

    @cached_property
    def root(self) -> Bucket | None:
        """The bucket of all other weights: the head's, and the embedding's if it has no bucket."""
        last_part = self._part_count - 1
        parts = []
        if self.has_embedding and not self.embedding:
            parts.append(0)
        if self.has_head:
            parts.append(last_part)
        if not parts:
            return None
        first_part = parts[0] if self.policy.shards_gradients else 0
        return Bucket(tuple(parts), held_for=range(first_part, last_part + 1))

    @cached_property
    def all(self) -> list[Bucket]:
        """All buckets, in the order in which forward needs them."""
        buckets = [bucket for bucket in (self.embedding, self.root, *self.layers) if bucket]
        return sorted(buckets, key=lambda bucket: bucket.held_for.start)

    def forward_moves(self, has_weights: bool, training: bool = True) -> PassMoves:
        """Return the moves of a forward pass. With `has_weights`, an earlier one has left them."""
        moves = self._no_moves()
        if self.policy.shards_weights:
            for bucket in self.all:
                # The head's weights stay, since its backward pass follows at once.
                if not (training and bucket == self.root):
                    moves[bucket.held_for.stop].append(Move(MoveKind.FREE, bucket))
        if not has_weights:
            needed_at = {bucket: bucket.held_for.start for bucket in self.all}
            _add_gathers(moves, needed_at, first_boundary=0)
        return moves

    def backward_moves(self, ends_iteration: bool) -> PassMoves:
        """Return the moves of a backward pass, which may be the last one of its iteration."""
        policy = self.policy
        moves = self._no_moves()
        if not (policy.shards_gradients or ends_iteration):
            return moves
        for bucket in reversed(self.all):
            # Under ZeRO 3 the embedding is not gathered again, since its backward reads no weights.
            frees = bucket != self.embedding if policy.shards_weights else ends_iteration
            if frees:
                moves[bucket.held_for.start].append(Move(MoveKind.FREE, bucket))
            moves[bucket.held_for.start].append(Move(MoveKind.REDUCE, bucket))
        if policy.shards_weights:
            needed_at = {bucket: self._backward_needs(bucket) for bucket in reversed(self.layers)}
            _add_gathers(moves, needed_at, first_boundary=self._part_count)
        return moves

    def _backward_needs(self, bucket: Bucket) -> int:
        """Return the boundary at which backward first needs this bucket of layers.

        That is the end of the group in which the bucket's last layer is recomputed.
        """
        parts = self._layer_parts
        group_size = self.policy.layers_per_replay
        groups = math.ceil((bucket.held_for.stop - parts.start) / group_size)
        return min(parts.start + groups * group_size, parts.stop)

    def _no_moves(self) -> PassMoves:
        return [[] for _ in range(self._part_count + 1)]

    @property
    def _layer_parts(self) -> range:
        first = 1 if self.has_embedding else 0
        return range(first, first + len(self.layer_elements))

    @property
    def _part_count(self) -> int:
        return self._layer_parts.stop + (1 if self.has_head else 0)


def _add_gathers(moves: PassMoves, needed_at: Mapping[Bucket, int], first_boundary: int) -> None:
    """Gather each bucket in turn, so that it has arrived at the boundary where it is needed.

    A gather starts when the one before it has finished, and so runs while that one's layers do.
    """
    previous = first_boundary
    for bucket, boundary in needed_at.items():
        moves[previous].append(Move(MoveKind.START_GATHER, bucket))
        moves[boundary].append(Move(MoveKind.FINISH_GATHER, bucket))
        previous = boundary


class Replica:
    """A rank's copy of a chunk, as the pipeline calls it.

    This class computes on the master weights themselves, so it has nothing to gather or reduce.
    """

    def __init__(self, chunk: nn.Module) -> None:
        self.chunk = chunk

    def forward(self, hidden: Tensor | None, batch: Any, ends_iteration: bool) -> Tensor:
        """Run a microbatch. With `ends_iteration`, its backward pass is the last to reduce."""
        return self.chunk(hidden, batch)

    def gather(self) -> None:
        """Below ZeRO 2, gather now the weights that an iteration's first `forward` would."""

    def reduce(self) -> None:
        """Below ZeRO 2, reduce the gradients, if no `forward` was told `ends_iteration`."""

    def release(self) -> None:
        """Free the gathered weights, after forward passes that no backward pass follows."""


class ExpertModules(NamedTuple):
    """The modules with a chunk's experts, and the ranks that have the same ones."""

    # By the part that they lie within.
    by_part: Mapping[int, nn.Module]
    mesh: DeviceMesh


class FsdpReplica(Replica):
    """A chunk that computes in `dtype`, on copies of the master weights that `mesh` divides."""

    def __init__(
        self,
        chunk: nn.Module,
        part_modules: Sequence[Sequence[nn.Module]],
        buckets: Buckets,
        mesh: DeviceMesh,
        dtype: torch.dtype,
        reduces_in_bf16: bool,
        experts: ExpertModules | None = None,
    ) -> None:
        """`part_modules` has the modules of each part but the head, which gets all that are left.

        The chunk's `forward` must take a third argument `call`, and run each part through it.
        """
        super().__init__(chunk)
        self._policy = buckets.policy
        self._forward_moves = cache(buckets.forward_moves)
        self._backward_moves = cache(buckets.backward_moves)

        modules = {
            bucket: [module for part in bucket.parts for module in part_modules[part]]
            for bucket in buckets.all
            if bucket != buckets.root
        }
        expert_modules = {}
        if experts:
            for bucket in buckets.layers:
                own = [experts.by_part[part] for part in bucket.parts if part in experts.by_part]
                if own:
                    expert_modules[bucket] = own
            _shard([*expert_modules.values()], experts.mesh, dtype, reduces_in_bf16)
        self._may_run_hooks = not (self._policy.shards_gradients or expert_modules)
        # FSDP2 needs the chunk as its root, even if no weights are left for it.
        _shard([*modules.values(), [chunk]], mesh, dtype, reduces_in_bf16)
        if buckets.root:
            modules[buckets.root] = [chunk]
        self._root = cast(FSDPModule, chunk)
        # FSDP2 is told what to do with a unit through its first module.
        self._units = {bucket: [cast(FSDPModule, each[0])] for bucket, each in modules.items()}
        for bucket, each in expert_modules.items():
            self._units[bucket].append(cast(FSDPModule, each[0]))
        if self._policy.shards_gradients:
            for unit in self._all_units:
                unit.set_reshard_after_backward(False, recurse=False)
                if mesh.device_type == "cpu":
                    unit.set_custom_all_gather(cast(Any, _GlooAllGather()))

        # FSDP2 creates the parameters of a bucket's copies in its first gather, and keeps them.
        self._never_gathered = modules
        self._running_gathers: dict[Bucket, list[Any]] = {}
        self._has_weights = False

    def forward(self, hidden: Tensor | None, batch: Any, ends_iteration: bool) -> Tensor:
        if self._never_gathered:
            join_fsdp_modules(self._root)
            if not self._policy.shards_gradients:
                # All copies will be held together anyway, so they are all created up front.
                self.gather()
        training = torch.is_grad_enabled()
        forward_moves = self._forward_moves(self._has_weights, training)
        runs_hooks = ends_iteration and self._may_run_hooks
        backward_moves = self._backward_moves(ends_iteration and not runs_hooks)
        self._has_weights = not (self._policy.shards_weights or ends_iteration)
        part_indices = itertools.count()

        def call(part: Callable[..., Tensor], *inputs: Any) -> Tensor:
            index = next(part_indices)
            if index > 0:
                self._make(forward_moves[index])
            output = (part if runs_hooks else _without_hooks(part))(*inputs)
            if training and backward_moves[index + 1]:
                # This hook runs once backward has left all later parts.
                output.register_hook(lambda _: self._make(backward_moves[index + 1]))
            return output

        # These come first, since the chunk's own hook would otherwise gather by itself.
        self._make(forward_moves[0])
        output = (self.chunk if runs_hooks else _without_hooks(self.chunk))(hidden, batch, call)
        self._make(forward_moves[-1])
        if training and backward_moves[0]:
            # An embedding has no input to put a hook on, so these moves wait for backward's end.
            finish = partial(self._finish_backward, backward_moves[0])
            output.register_hook(lambda _: after_backward(finish))
        return output

    def gather(self) -> None:
        if self._never_gathered:
            join_fsdp_modules(self._root)
        for moves in self._forward_moves(self._has_weights):
            self._make(moves)
        self._has_weights = True

    def reduce(self) -> None:
        by_boundary = self._backward_moves(ends_iteration=True)
        self._finish_backward([move for moves in reversed(by_boundary) for move in moves])
        self._has_weights = False

    def release(self) -> None:
        for unit in self._all_units:
            unit.reshard()
        self._has_weights = False

    @property
    def _all_units(self) -> list[FSDPModule]:
        return [unit for units in self._units.values() for unit in units]

    def _make(self, moves: Sequence[Move]) -> None:
        for kind, bucket in moves:
            units = self._units[bucket]
            match kind:
                case MoveKind.START_GATHER:
                    self._running_gathers[bucket] = [unit.unshard(async_op=True) for unit in units]
                case MoveKind.FINISH_GATHER:
                    for gather in self._running_gathers.pop(bucket):
                        gather.wait()
                    for module in self._never_gathered.pop(bucket, ()):
                        widen_gradients(module)
                case MoveKind.FREE:
                    for unit in units:
                        unit.reshard()
                case MoveKind.REDUCE:
                    for unit in units:
                        start_reduction(unit)

    def _finish_backward(self, moves: Sequence[Move]) -> None:
        """Make a backward pass's last moves, and wait for all its reductions."""
        self._make(moves)
        finish_reductions(self._root)


def _without_hooks(part: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a function that runs `part`, but not the hooks that FSDP2 has put on it."""
    return part.forward if isinstance(part, nn.Module) else part


def _shard(
    buckets: Sequence[list[nn.Module]], mesh: DeviceMesh, dtype: torch.dtype, reduces_in_bf16: bool
) -> None:
    """Hand the modules of each bucket to FSDP2. Inner modules must come first."""
    after_scatter: Callable[[Tensor], None] | None = None
    if reduces_in_bf16 and mesh.ndim == 2:
        # FSDP2's own `reduce_dtype` would leave the fp32 gradients in another stream's pool, so
        # only the collectives are narrowed. Its all-reduce cannot be replaced, only left out, by
        # hiding the replicas from it.
        after_scatter = partial(_average_in_bf16, mesh.get_group("replica"))
        shards = mesh.get_group("shard")
        mesh = DeviceMesh.from_group(shards, mesh.device_type, mesh_dim_names=("shard",))
    elif mesh.device_type == "cpu" and mesh.size() > 1:
        after_scatter = let_gloo_release

    precision = MixedPrecisionPolicy()
    if dtype.itemsize == 2:
        precision = MixedPrecisionPolicy(
            param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
    for modules in buckets:
        fully_shard(modules, mesh=mesh, reshard_after_forward=False, mp_policy=precision)
        unit = cast(FSDPModule, modules[0])
        unit.set_custom_reduce_scatter(cast(Any, _ReduceScatter(mesh.device_type, reduces_in_bf16)))
        if after_scatter:
            unit.set_all_reduce_hook(after_scatter)


def _average_in_bf16(replicas: dist.ProcessGroup, gradients: Tensor) -> None:
    """Average fp32 `gradients` in place, sending them as bf16."""
    narrow = gradients.bfloat16()
    if narrow.is_cpu:
        # This also waits until gloo has let go of the copy, so that it is freed here.
        wait = Group(replicas.size(), replicas.rank(), replicas).all_reduce(narrow)
        wait().div_(replicas.size())
    else:
        dist.all_reduce(narrow, dist.ReduceOp.AVG, replicas)
    gradients.copy_(narrow)


class _ReduceScatter:
    """FSDP2's reduce-scatter, with buffers from the compute stream's pool, and optionally in bf16.

    FSDP2 would allocate the reduced gradients on its own stream, whose pool activations cannot use.
    Sharing the pool is safe. FSDP2's stream waits for the compute stream before it reduces. The
    compute stream waits for it before the optimizer step, after which the gradients are freed.
    """

    def __init__(self, device_type: str, in_bf16: bool) -> None:
        self._device = torch.get_device_module(device_type)
        self._compute_stream = self._device.current_stream()
        self._in_bf16 = in_bf16

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self._device.stream(self._compute_stream):
            return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> None:
        if output_tensor.is_cuda:
            # ZeRO 2 and 3 add it to the gradients so far, and free it while that is still queued.
            output_tensor.record_stream(self._device.current_stream())
        if not self._in_bf16:
            _scatter(output_tensor, input_tensor, **options)
            return
        # FSDP2 asks for a blocking call, so its stream orders the casts around the collective.
        narrow = torch.empty_like(output_tensor, dtype=torch.bfloat16)
        _scatter(narrow, input_tensor.bfloat16(), **options)
        output_tensor.copy_(narrow)


def _scatter(shard: Tensor, whole: Tensor, group: dist.ProcessGroup, op: Any) -> None:
    """Reduce `whole` over the group, and leave this rank's part in `shard`."""
    if not whole.is_cpu:
        reduce_scatter(shard, whole, group=group, op=op)
        return
    # gloo's own works on a copy of `whole`, which it may free only during the next reduction.
    wait = Group(group.size(), group.rank(), group).reduce_scatter(whole, shard)
    wait()
    if op == dist.ReduceOp.AVG:
        shard.div_(group.size())


class _GlooAllGather:
    """An all-gather in place. gloo's own makes a second copy, and frees it at no certain time."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        # FSDP2 has already put this rank's shard in its place.
        for rank, shard in enumerate(output_tensor.chunk(group.size())):
            dist.broadcast(shard, group=group, group_src=rank)
        let_gloo_release(output_tensor)
