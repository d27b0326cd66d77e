"""Showing ops and their replays under their own names, in a trace of torch's profiler."""

from collections.abc import Callable

from torch import Tensor
from torch.profiler import record_function

from megasel.recompute.store import FunctionRecipe, Observer, OpId, Result


class ProfilerLabels(Observer):
    """Labels each op as "mlp.fc1 (layer 3)", and its replay as "recompute mlp.fc1 (layer 3)"."""

    wraps_ops = True

    def around_op(self, op: OpId, run: Callable[[], Result]) -> Result:
        with record_function(_label(op)):
            return run()

    def around_replay(
        self, recipe: FunctionRecipe, run: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        with record_function(f"recompute {_label(recipe.op)}"):
            return run()


def _label(op: OpId) -> str:
    # The embedding and the head have a negative index, since they are not layers.
    return op.name if op.layer < 0 else f"{op.name} (layer {op.layer})"
