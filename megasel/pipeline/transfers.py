"""Sending a tensor from one pipeline stage to its neighbour, and measuring how long that takes."""

import time
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from megasel.device.kernels import synchronize
from megasel.parallel.mesh import Mesh
from megasel.pipeline.schedule import Route

ROUND_TRIPS = 9

# A transfer that has been posted. It keeps its tensor alive until `wait_for` has emptied it.
Transfer = list[dist.Work]


def post_transfer(mesh: Mesh, route: Route, tensor: Tensor) -> Transfer:
    """Start sending `tensor` if this stage is the route's sender, and else start receiving it."""
    group = mesh.link(route.sender, route.forwards).handle
    if mesh.pp.rank == route.sender:
        operation = dist.P2POp(dist.isend, tensor, group=group, group_peer=route.receiver)
    else:
        operation = dist.P2POp(dist.irecv, tensor, group=group, group_peer=route.sender)
    return dist.batch_isend_irecv([operation])


def wait_for(transfer: Transfer) -> None:
    """Wait until the transfer has ended, and let go of its tensor."""
    while transfer:
        transfer.pop().wait()


def transfer_seconds(mesh: Mesh, hidden_shape: tuple[int, ...], dtype: torch.dtype) -> float:
    """Time one microbatch's hidden states over the slowest link. Every rank must call this."""
    hidden = torch.zeros(hidden_shape, dtype=dtype, device=mesh.device)
    stage = mesh.pp.rank
    slowest = 0.0
    # Stages 0 and 1, 2 and 3 and so on pair up first, and then stages 1 and 2, 3 and 4.
    for parity in (0, 1):
        neighbour = stage + 1 if stage % 2 == parity else stage - 1
        if 0 <= neighbour < mesh.pp.size:
            trips = [_round_trip_seconds(mesh, neighbour, hidden) for _ in range(ROUND_TRIPS)]
            slowest = max(slowest, median(trips) / 2)
    return mesh.gather_numbers([slowest]).max().item()


def _round_trip_seconds(mesh: Mesh, neighbour: int, hidden: Tensor) -> float:
    """Time a transfer from the earlier of the two stages to the later one, and back."""
    started = time.perf_counter()
    earlier, later = sorted((mesh.pp.rank, neighbour))
    wait_for(post_transfer(mesh, Route(earlier, later, forwards=True), hidden))
    wait_for(post_transfer(mesh, Route(later, earlier, forwards=False), hidden))
    synchronize(mesh.device)
    return time.perf_counter() - started
