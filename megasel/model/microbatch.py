"""What belongs to one microbatch. Every layer gets it whole, on every pipeline stage."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megasel.parallel.vocabulary import LabelledTokens


@dataclass(frozen=True)
class Documents:
    """The stretches of a microbatch's tokens that attention stays within.

    A new one starts with each sample, and after each end-of-document token.
    """

    # Where each document starts, and where the last one ends. These numbers are on the host, so
    # that no op has to wait for the device to read them.
    bounds: tuple[int, ...]
    # The same numbers on the device, in int32.
    offsets: Tensor

    @classmethod
    def one_per_sample(cls, samples: int, length: int, device: torch.device) -> "Documents":
        stop = samples * length + 1
        offsets = torch.arange(0, stop, length, dtype=torch.int32, device=device)
        return cls(tuple(range(0, stop, length)), offsets)


@dataclass(frozen=True)
class Microbatch:
    """The samples of one forward and backward pass."""

    # Each sample's index among all that the run consumes, which keys its dropout masks.
    samples: tuple[int, ...]
    # This context-parallel rank's part of the samples, end to end. On a middle pipeline stage,
    # both may be None. A negative label takes no loss.
    tokens: Tensor | None
    labels: Tensor | None
    # The factor by which each token's loss is multiplied.
    loss_weight: float
    # Each token's position for the embeddings. None if positions count from the sample's start.
    positions: Tensor | None = None
    # These cover whole samples, even under context parallelism. None without document masks.
    documents: Documents | None = None
    # The factor on a loss that is already a mean over the microbatch, as a router's is.
    mean_weight: float = 1.0
    # With this, the output layer skips the tokens that have no label.
    labelled: LabelledTokens | None = None
