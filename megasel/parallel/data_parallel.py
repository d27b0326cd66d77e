"""Data parallelism, optimizer sharding and mixed precision, all through FSDP2."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from megasel.parallel.group import let_gloo_release


def distribute(
    chunk: nn.Module, layers: Iterable[nn.Module], mesh: DeviceMesh, dtype: torch.dtype
) -> None:
    """Make `chunk` compute in `dtype` on copies of its master weights, which `mesh` divides.

    The copies are gathered once per iteration and stay until its last backward pass, as with
    Megatron's distributed optimizer. Replay therefore finds them in place.
    """
    policy = MixedPrecisionPolicy()
    if dtype.itemsize == 2:
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in (*layers, chunk):
        fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
        if mesh.device_type == "cpu" and mesh.size() > 1:
            cast(FSDPModule, module).set_all_reduce_hook(let_gloo_release)


def prepare_backward(chunk: nn.Module, is_last: bool) -> None:
    """Accumulate locally, except in the last pass, where reducing overlaps with backward."""
    if isinstance(chunk, FSDPModule):
        chunk.set_is_last_backward(is_last)
        chunk.set_requires_gradient_sync(is_last)
        chunk.set_reshard_after_backward(is_last)


def release_copies(chunk: nn.Module) -> None:
    """Free the gathered weights after forward passes that no backward pass follows."""
    for module in chunk.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
