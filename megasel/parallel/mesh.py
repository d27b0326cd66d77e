"""The job's ranks as a (pipeline, data, context, tensor) grid, and how they agree on things."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from megasel.config.run import Config
from megasel.errors import UserError, raise_problems
from megasel.parallel.group import Group

Value = TypeVar("Value")


@dataclass(frozen=True)
class Mesh:
    """This rank's device and process groups."""

    device: torch.device
    world: Group
    # The tensor-parallel and the context-parallel group.
    tp: Group
    cp: Group
    # The data and context ranks together, which compute with the same weights.
    replicas: Group
    # One rank of each pipeline stage.
    pp: Group
    # Several groups with the ranks of `pp`, among which `link` chooses.
    links: tuple[Group, ...]
    # The first and the last stage, which each hold a copy of tied embeddings.
    embedding: Group
    # All ranks, always over gloo, so that Python objects travel without touching the GPU.
    control: dist.ProcessGroup
    # The ranks of `replicas` as FSDP2 sees them, or None if the job does not use FSDP2.
    fsdp: DeviceMesh | None
    # The ranks of this stage that hold one copy of the experts between them. The last two fields
    # are to the experts what `replicas` and `fsdp` are to all other weights.
    experts: Group
    expert_replicas: Group
    expert_fsdp: DeviceMesh | None

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which reports for the job."""
        return self.world.rank == 0

    def link(self, sender: int, forwards: bool) -> Group:
        """Return the group in which stage `sender` sends to the next or the previous stage.

        NCCL runs a group's transfers in order, and a receive may wait for its sender. A stage
        therefore needs four groups: for sending and for receiving, in each direction. Even and odd
        senders use different pairs of groups. In a ring with an odd number of stages, the last and
        the first are both even, so the last gets a third pair.
        """
        closes_odd_ring = self.pp.size % 2 == 1 and sender == self.pp.size - 1
        pair = 2 if closes_odd_ring else sender % 2
        return self.links[2 * pair + int(forwards)]

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.world.size
        if self.world.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: Value) -> Value:
        """Return the leader's `value`, on every rank."""
        box = [value]
        if self.world.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def from_stages(self, value: Value) -> list[Value]:
        """On the leader, return the `value` of each stage's first rank.

        Only those ranks communicate. All ranks but the leader get just their own value back.
        """
        ranks_per_stage = self.world.size // self.pp.size
        first_ranks = range(0, self.world.size, ranks_per_stage)
        values = [value]
        if self.is_leader:
            for rank in first_ranks[1:]:
                box = [value]
                dist.recv_object_list(box, rank, self.control)
                values += box
        elif self.world.rank in first_ranks:
            dist.send_object_list(values, 0, self.control)
        return values

    def on_leader(self, work: Callable[[], Value]) -> Value:
        """Do the work on the leader, and give every rank its result or its UserError."""
        outcome: Any = None
        if self.is_leader:
            try:
                outcome = work()
            except UserError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def gather_numbers(self, numbers: list[float]) -> Tensor:
        """Return all ranks' `numbers` as float64, indexed [stage, replica, tensor rank, number]."""
        row = torch.tensor([numbers], dtype=torch.float64, device=self.device)
        wait = self.world.all_gather(row)
        table = wait().cpu()
        return table.view(self.pp.size, self.replicas.size, self.tp.size, -1)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises a UserError on any rank, raise it on all.

        The block must not wait for another rank, since that one may have failed and left.
        """
        problem = None
        try:
            yield
        except UserError as error:
            problem = str(error)
        if self.gather_numbers([problem is not None]).any():
            raise_problems(message for message in self.gather(problem) if message)


def build_mesh(config: Config, device: torch.device) -> Mesh:
    """Arrange the ranks of the default process group. Every rank must call this."""
    stages = config.parallel.pp
    tensor_size = config.parallel.tp
    world_size = stages * config.replicas * tensor_size
    timeout = timedelta(minutes=config.parallel.distributed_timeout_minutes)
    groups = GroupMaker(device, timeout)

    # Neighbouring ranks share a node, so tensor parallelism, which talks most, is innermost.
    grid = torch.arange(world_size).view(stages, config.replicas, tensor_size)
    context_grid = grid.view(stages, config.dp, -1, tensor_size)

    # Other ranks wait for these groups' transfers, so their kernels go ahead of queued matmuls.
    tensor = groups.along(grid, dim=2, high_priority=True)
    context = groups.along(context_grid, dim=2, high_priority=True)
    # `Mesh.link` explains why a pipeline needs this many groups.
    link_count = 6 if stages % 2 else 4
    links = tuple(groups.along(grid, dim=0, high_priority=True) for _ in range(link_count))
    pipeline = links[0]

    end_stages = sorted({0, stages - 1})
    embedding = groups.along(grid[end_stages], dim=0)

    replicas = Replicas()
    if config.uses_fsdp:
        replicas = Replicas.along(grid, config.optimizer_shards, groups)

    experts = Group()
    expert_replicas = Replicas()
    if config.model.num_experts:
        # As in Megatron, the experts arrange each stage's ranks in a second way.
        expert_grid = grid.view(stages, config.expert_replicas, config.expert_ranks)
        experts = groups.along(expert_grid, dim=2, high_priority=True)
        if config.uses_fsdp:
            expert_replicas = Replicas.along(expert_grid, config.expert_optimizer_shards, groups)

    return Mesh(
        device=device,
        world=Group(world_size, dist.get_rank(), dist.group.WORLD),
        tp=tensor,
        cp=context,
        replicas=replicas.group,
        pp=pipeline,
        links=links,
        embedding=embedding,
        control=dist.new_group(backend="gloo", timeout=timeout),
        fsdp=replicas.fsdp,
        experts=experts,
        expert_replicas=expert_replicas.group,
        expert_fsdp=expert_replicas.fsdp,
    )


@dataclass(frozen=True)
class Replicas:
    """The ranks that compute with the same weights, as a group and as FSDP2 sees them."""

    group: Group = field(default_factory=Group)
    fsdp: DeviceMesh | None = None

    @classmethod
    def along(cls, grid: Tensor, shards: int, groups: "GroupMaker") -> "Replicas":
        """Return this rank's replicas in a `grid` that is indexed [stage, replica, part].

        Either each replica holds a copy of the master weights, and `shards` is 1, or they all
        shard one set of them. One of FSDP2's two groups therefore has a single rank.
        """
        stages, _, parts = grid.shape
        stage, _, part = (grid == dist.get_rank()).nonzero()[0].tolist()
        fsdp_grid = grid.view(stages, -1, shards, parts)
        copying = groups.along(fsdp_grid, dim=1)
        sharding = groups.along(fsdp_grid, dim=2, even_alone=True)
        fsdp = _fsdp_mesh(copying, sharding, fsdp_grid[stage, :, :, part], groups.device)
        return cls(copying if shards == 1 else sharding, fsdp)


def _fsdp_mesh(copying: Group, sharding: Group, ranks: Tensor, device: torch.device) -> DeviceMesh:
    """Return a DeviceMesh of these groups, whose `ranks` are indexed [copy, shard].

    DeviceMesh could make the groups itself, but would give them a timeout of 30 minutes.
    """
    assert sharding.handle is not None
    if copying.handle is None:
        return DeviceMesh.from_group(sharding.handle, device.type, mesh_dim_names=("shard",))
    handles = [copying.handle, sharding.handle]
    return DeviceMesh.from_group(handles, device.type, ranks, mesh_dim_names=("replica", "shard"))


@dataclass(frozen=True)
class GroupMaker:
    """Makes process groups without involving other ranks, so that a large job starts quickly.

    Every rank must make the same number of calls, in the same order. torch names such a group after
    its ranks and the number of groups that the caller has so far. Members whose counts differ would
    wait for each other under different names.
    """

    device: torch.device
    timeout: timedelta

    def along(
        self, grid: Tensor, dim: int, even_alone: bool = False, high_priority: bool = False
    ) -> Group:
        """Return the group of the ranks in `grid` that differ from this one only along `dim`.

        A single rank gets a process group only with `even_alone`.
        """
        size = grid.shape[dim]
        if size == 1 and not even_alone:
            return Group()
        rows = grid.movedim(dim, -1).reshape(-1, size)
        has_this_rank = (rows == dist.get_rank()).any(1)
        ranks = rows[has_this_rank].flatten().tolist()
        return self.join(ranks, high_priority) if ranks else self.sit_out()

    def join(self, ranks: list[int], high_priority: bool = False) -> Group:
        """Return the group of `ranks`, which must ascend and include this rank."""
        options = None
        bound_device = None
        if self.device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=high_priority)
            # NCCL then connects at once, and one communicator serves batched and single transfers.
            bound_device = self.device
        with warnings.catch_warnings():
            # torch warns that `timeout` replaces the options' default, which is what we want.
            warnings.filterwarnings("ignore", "backend_options._timeout")
            handle = dist.new_group(
                ranks,
                timeout=self.timeout,
                pg_options=options,
                use_local_synchronization=True,
                device_id=bound_device,
            )
        return Group(len(ranks), ranks.index(dist.get_rank()), handle)

    def sit_out(self) -> Group:
        """Make an unused group where other ranks join one, to keep the counts of groups equal."""
        alone = [dist.get_rank()]
        dist.new_group(alone, timeout=self.timeout, backend="gloo", use_local_synchronization=True)
        return Group()
