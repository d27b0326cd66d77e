"""What remains to be done with gradients after FSDP2 has averaged them over the data ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megasel.parallel.layout import Role, Weight
from megasel.parallel.mesh import Mesh
from megasel.torch_private import scale_in_place


def complete_gradients(
    weights: Sequence[Weight], partial_weights: Sequence[Weight], mesh: Mesh, tied_name: str | None
) -> None:
    """Sum the gradients of the weights whose copies each saw only a part of the work.

    These are the `partial_weights`, across the tensor-parallel ranks, and the table `tied_name`,
    which the first and the last pipeline stage both hold.
    """
    gradients = [weight.local_gradient for weight in partial_weights]
    if gradients:
        total = mesh.tp.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))()
        sums = total.split([gradient.numel() for gradient in gradients])
        for gradient, summed in zip(gradients, sums, strict=True):
            gradient.copy_(summed.view_as(gradient))
    for weight in weights:
        if weight.name == tied_name:
            mesh.embedding.all_reduce(weight.local_gradient)()


def rescale_expert_gradients(weights: Sequence[Weight], mesh: Mesh) -> None:
    """Turn the experts' gradients into a mean over the data ranks, as all other gradients are.

    An expert has added up the tokens of its whole group, and FSDP2 has averaged only its copies.
    """
    factor = mesh.expert_replicas.size / mesh.replicas.size
    gradients = [weight.local_gradient for weight in weights if weight.spec.role is Role.EXPERT]
    if gradients and factor != 1:
        scale_in_place(gradients, factor)


def owned_weights(
    weights: Sequence[Weight], mesh: Mesh, sharded: bool, tied_name: str | None
) -> list[Weight]:
    """Return this rank's share of the weights, so that the job counts each element exactly once.

    Of several copies, the one on the first rank counts. `sharded` says whether the data-parallel
    ranks divide the weights among them.
    """
    owned = []
    for weight in weights:
        replicas = mesh.expert_replicas if weight.spec.role is Role.EXPERT else mesh.replicas
        is_data_parallel_copy = replicas.rank > 0 and not sharded
        is_tensor_parallel_copy = weight.layout.dim is None and mesh.tp.rank > 0
        is_tied_copy = weight.name == tied_name and mesh.pp.rank > 0
        if not (is_data_parallel_copy or is_tensor_parallel_copy or is_tied_copy):
            owned.append(weight)
    return owned


def squared_norm(weights: Sequence[Weight]) -> Tensor:
    """Return the sum of the squares of this rank's gradients, in float64."""
    gradients = [weight.local_gradient for weight in weights]
    non_empty = [gradient for gradient in gradients if gradient.numel()]
    return torch.nn.utils.get_total_norm(non_empty).double().square()
