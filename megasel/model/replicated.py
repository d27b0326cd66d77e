"""Finding the replicated weights whose gradients must be summed over the tensor-parallel ranks.

From a column-parallel layer to the next row-parallel one, each rank holds its own heads or
channels. A replicated weight that is applied there, such as a norm on the queries, gets only that
rank's part of its gradient. Anywhere else, each rank computes the whole of it.
"""

from collections.abc import Sequence

from torch import nn

from megasel.errors import UserError
from megasel.parallel.layout import weights_of
from megasel.recompute.checks import Call


def partial_gradients(layer: nn.Module, calls: Sequence[Call]) -> set[str]:
    """The names of those weights. Raises UserError where a gradient would be part of each kind."""
    cut_along = {weight.name: weight.layout.dim for weight in weights_of(layer)}
    # By op and by replicated weight: whether the ranks work on different channels there.
    # An op that reads neither activations nor weights, such as a mask, has no entry.
    is_sharded = {"": False}
    applied_to_shards: dict[str, bool] = {}
    for call in calls:
        inputs = {is_sharded[name] for name in call.inputs if name in is_sharded}
        cuts = {cut_along[name] for name in call.weights} - {None}
        if len(inputs) > 1:
            raise UserError(
                f"op {call.name} mixes a tensor that tensor parallelism shards with one that it "
                "replicates; pass one of them through a parallel linear layer first"
            )
        if inputs or call.weights:
            is_sharded[call.name] = 1 not in cuts and (0 in cuts or True in inputs)
        for name in sorted(name for name in call.weights if cut_along[name] is None):
            if cuts or applied_to_shards.setdefault(name, True in inputs) != (True in inputs):
                raise UserError(
                    f"op {call.name}: under tensor parallelism, the replicated weight {name} must "
                    "be in ops without sharded weights, and on one side of the parallel linear "
                    "layers only; give it an op of its own"
                )
    return {name for name, is_partial in applied_to_shards.items() if is_partial}
