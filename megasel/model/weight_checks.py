"""What a layer's weights need in order to be trained right under every layout."""

from collections.abc import Sequence

from torch import Tensor, nn

from megasel.errors import UserError
from megasel.model.rotary import Rotary
from megasel.parallel.layout import weights_of
from megasel.recompute.checks import Call


def check_weights(layer: nn.Module, on_one_rank: nn.Module) -> None:
    """`on_one_rank` is the same layer without tensor parallelism. Raises UserError."""
    for weight, whole in zip(weights_of(layer), weights_of(on_one_rank), strict=True):
        if not weight.layout.shape:
            raise UserError(f"the weight {weight.name} is a scalar; give it the shape (1,)")
        if weight.layout.shape != whole.layout.shape:
            raise UserError(
                f"the shape of the weight {weight.name} depends on tensor parallelism; declare "
                "how it is cut with ShardedModule.add_parameter"
            )
    for module in (module for module in layer.modules() if not isinstance(module, Rotary)):
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if isinstance(value, Tensor):
                raise UserError(
                    f"the tensor {name} would lose its values, since layers are built on the meta "
                    "device; make it inside its op, or in GPTChunk.allocate as the rotary table is"
                )


def partial_gradients(layer: nn.Module, calls: Sequence[Call]) -> set[str]:
    """The replicated weights whose gradients must be summed over the tensor-parallel ranks.

    From a column-parallel layer to the next row-parallel one, each rank holds its own heads or
    channels. A replicated weight that is applied there, such as a norm on the queries, gets only
    that rank's part of its gradient. Anywhere else, each rank computes the whole of it.
    Raises UserError where a gradient would be partial in one place and whole in another.
    """
    cut_along = {weight.name: weight.layout.dim for weight in weights_of(layer)}
    # By op. One that reads neither activations nor weights, such as a mask, has no entry.
    output_is_sharded = {"": False}
    is_partial: dict[str, bool] = {}
    for call in calls:
        inputs = {output_is_sharded[name] for name in call.inputs if name in output_is_sharded}
        if len(inputs) > 1:
            raise UserError(
                f"op {call.name} mixes a tensor that tensor parallelism shards with one that it "
                "replicates; pass one of them through a parallel linear layer first, or, if it "
                "comes from a weight alone, compute it inside this op"
            )
        cuts, reads_shards = {cut_along[name] for name in call.weights}, True in inputs
        is_column, is_row = 0 in cuts, 1 in cuts
        if inputs or call.weights:
            output_is_sharded[call.name] = (is_column or reads_shards) and not is_row
        for name in sorted(name for name in call.weights if cut_along[name] is None):
            if is_column or is_row or is_partial.setdefault(name, reads_shards) != reads_shards:
                raise UserError(
                    f"op {call.name}: under tensor parallelism, the replicated weight {name} must "
                    "be in ops without sharded weights, and on one side of the parallel linear "
                    "layers only; give it an op of its own"
                )
    return {name for name in is_partial if is_partial[name]}
