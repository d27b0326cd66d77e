"""The records that the training loop hands to every kind of output."""

import math
from dataclasses import dataclass
from typing import Literal

from numpy.typing import NDArray

from megasel.reporting.timelines import Timelines

# A baseline is the validation of loaded weights before a job's first step.
EvaluationKind = Literal["baseline", "valid", "test"]
# Megatron's logs have other names for the router's losses than its flags have.
LOGGED_LOSS_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
    "z_loss": "z_loss",
}


def perplexity(loss: float) -> float:
    """Return the perplexity of `loss`, capped as in Megatron. A NaN stays a NaN."""
    return math.exp(min(loss, 20))


@dataclass(frozen=True)
class Evaluation:
    """The result of one validation or test."""

    kind: EvaluationKind
    # These two say how far the evaluated weights had been trained.
    iteration: int
    consumed_samples: int
    loss: float
    # With --multiple-validation-sets, this has each set's loss by name, and `loss` is their mean.
    by_set: dict[str, float]
    # How long it took, by the clock of the rank that reports.
    seconds: float

    def losses_by_suffix(self, separator: str) -> dict[str, float]:
        """Return every loss, by the suffix that it adds to a metrics key or a TensorBoard tag.

        The overall loss has no suffix. A set's loss has `separator` and the set's name.
        """
        of_sets = {separator + name: loss for name, loss in self.by_set.items()}
        return {"": self.loss} | of_sets


@dataclass(frozen=True)
class Routing:
    """The routers' figures for one global batch, which are the same on every rank."""

    # The indices of the layers that have experts. The arrays have a row for each of them.
    layers: list[int]
    # By [layer, expert]: how many tokens chose the expert.
    loads: NDArray
    # By their names in `LossConfig.router_losses`: each layer's loss, without its coefficient.
    losses: dict[str, NDArray]

    @property
    def relative_loads(self) -> NDArray:
        """By [layer, expert]: the expert's load divided by its layer's mean."""
        return self.loads / self.loads.mean(axis=1, keepdims=True)

    def scalars(self, per_layer: bool = False) -> dict[str, float]:
        """Return the losses' means over the layers and the imbalance, by their names in the logs.

        The imbalance is the largest relative load in any layer. `per_layer` adds each layer's
        losses.
        """
        losses = {LOGGED_LOSS_NAMES[name]: by_layer for name, by_layer in self.losses.items()}
        scalars = {name: float(by_layer.mean()) for name, by_layer in losses.items()}
        scalars["expert_imbalance"] = float(self.relative_loads.max())
        if per_layer:
            for name, by_layer in losses.items():
                for layer, loss in zip(self.layers, by_layer.tolist(), strict=True):
                    scalars[f"moe/{name}_layer_{layer}"] = loss
        return scalars


@dataclass(frozen=True)
class IterationRecord:
    """All that is reported of one training iteration.

    A list has an entry for each pipeline stage, which is the largest among that stage's ranks.
    """

    iteration: int
    consumed_samples: int
    loss: float
    grad_norm: float
    lr: float
    loss_scale: float
    # Whether the optimizer step was skipped, because the gradients overflowed.
    skipped: bool
    batch_size: int
    step_seconds: float
    tokens_per_second: float
    # The model's TFLOP/s per rank, and their share of the 16-bit peak if the GPU is a known one.
    tflops: float
    mfu: float | None
    activation_bytes: list[int]
    predicted_peak_bytes: list[int]
    decoupled_lr: float | None = None
    memory_budget_bytes: int | None = None
    # Only a model with experts has this.
    routing: Routing | None = None
    # These need --log-params-norm and --log-num-zeros-in-grad.
    params_norm: float | None = None
    num_zeros: int | None = None
    # These three are None in iterations whose memory was not measured.
    peak_bytes: list[int] | None = None
    live_bytes: list[int] | None = None
    reserved_bytes: list[int] | None = None
    # This is measured only on CUDA.
    peak_reserved_bytes: list[int] | None = None
    # This is set in iterations that get a picture.
    timelines: Timelines | None = None
    # This is set in iterations whose recomputation was timed.
    recompute_seconds: list[float] | None = None
    # The evaluations that followed this iteration. A job's first record also has the baseline.
    evaluations: tuple[Evaluation, ...] = ()
