"""What belongs to one microbatch. Every layer gets it whole, on every pipeline stage."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Microbatch:
    # Each sample's index among all that the run consumes, which keys its dropout masks.
    samples: tuple[int, ...]
    # The samples end to end. Middle stages get neither.
    tokens: Tensor | None
    labels: Tensor | None
    # What one token's loss counts for.
    loss_weight: float
