"""A model's weights: their first values, and the checks that every layout can train them."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from megasel.config.model import ModelConfig
from megasel.errors import UserError
from megasel.model.rotary import Rotary
from megasel.parallel.layout import Init, Role, ShardedModule, Weight, weights_of
from megasel.recompute.tape.checks import Call
from megasel.rng.streams import fill_normal
from megasel.rng.tracker import RNGTracker

# The dimension of its weight that tensor parallelism cuts in each kind of linear layer.
COLUMN_PARALLEL_DIM = 0
ROW_PARALLEL_DIM = 1


def initialize(weights: Iterable[Weight], model: ModelConfig, tracker: RNGTracker) -> None:
    """Give each weight its first value.

    Random values are keyed by the weight's name, so each rank draws its own part of the same model.
    """
    for weight in weights:
        init = weight.spec.init
        # Padding keeps this value even in a random weight.
        weight.local.fill_(1 if init is Init.ONES else 0)
        if init is Init.NORMAL:
            _draw(weight, model.init_method_std, tracker)
        elif init is Init.RESIDUAL_NORMAL:
            _draw(weight, model.init_method_std / math.sqrt(2 * model.num_layers), tracker)


def _draw(weight: Weight, std: float, tracker: RNGTracker) -> None:
    key = tracker.key("weights", weight.name)
    # Dimensions after the second are never cut, so they count as further columns.
    _, columns, *further = weight.layout.shape
    per_column = math.prod(further)
    for (row, column, *_), piece in weight.pieces(weight.local):
        matrix = piece.view(len(piece), -1)
        fill_normal(matrix, key, (row, column * per_column), columns * per_column, std)


def check_weights(layer: nn.Module, on_one_rank: nn.Module) -> None:
    """Refuse a layer with a weight or a tensor that could not be sharded or initialised.

    `on_one_rank` is the same layer without tensor parallelism.
    """
    for weight, whole in zip(weights_of(layer), weights_of(on_one_rank), strict=True):
        if not weight.layout.shape:
            raise UserError(f"the weight {weight.name} is a scalar; give it the shape (1,)")
        if weight.layout.shape != whole.layout.shape:
            raise UserError(
                f"the shape of the weight {weight.name} depends on tensor parallelism; declare "
                "how it is cut with ShardedModule.add_parameter"
            )
    for module in layer.modules():
        if isinstance(module, Rotary):
            continue
        declared = module.layouts if isinstance(module, ShardedModule) else {}
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if isinstance(value, Tensor) and name not in declared:
                raise UserError(
                    f"the tensor {name} would lose its values, since layers are built on the meta "
                    "device; make it inside its op, or in GPTChunk.allocate as the rotary table is"
                )


def partial_gradients(layer: nn.Module, calls: Sequence[Call]) -> set[str]:
    """Return the replicated weights whose gradients must be summed over tensor-parallel ranks.

    From a column-parallel layer to the next row-parallel one, each rank holds its own heads or
    channels. A replicated weight that is applied there, such as a norm on the queries, gets only
    that rank's part of its gradient. Anywhere else, each rank computes the whole of it. This raises
    UserError where a gradient would be partial in one place and whole in another.
    """
    # Experts return whole results, however they are cut.
    weights = [weight for weight in weights_of(layer) if weight.spec.role is not Role.EXPERT]
    cut_dim = {weight.name: weight.layout.dim for weight in weights}
    # By op, with "" for the layer's input. An op that reads nothing, such as a mask, has no entry.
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
        reads_shards = True in inputs
        names = call.weights.intersection(cut_dim)
        cut_dims = {cut_dim[name] for name in names}
        is_column = COLUMN_PARALLEL_DIM in cut_dims
        is_row = ROW_PARALLEL_DIM in cut_dims
        if inputs or call.weights:
            output_is_sharded[call.name] = (is_column or reads_shards) and not is_row
        for name in sorted(name for name in names if cut_dim[name] is None):
            is_partial.setdefault(name, reads_shards)
            if is_column or is_row or is_partial[name] != reads_shards:
                raise UserError(
                    f"op {call.name}: under tensor parallelism, the replicated weight {name} must "
                    "be in ops without sharded weights, and on one side of the parallel linear "
                    "layers only; give it an op of its own"
                )
    return {name for name in is_partial if is_partial[name]}
