"""The tape, through which a layer runs its named ops.

A layer is written once, and the tape that it is given decides what happens. The plain `Tape` here
only runs the ops. The other modules of this package have tapes that follow a plan (`planned`),
check the rules (`checks`), find the graph (`tracer`) and time the ops (`timing`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from megasel.recompute.graph import PartKind
from megasel.recompute.plan import ALL_CHOICES, Choice
from megasel.recompute.store import Outputs
from megasel.rng.tracker import RandomSite, RNGTracker

OutputsT = TypeVar("OutputsT", bound=Outputs)


class Tape:
    """Runs ops, and leaves autograd to save what it needs.

    An op is a function from tensors to a new tensor, or to a tuple of new tensors. It changes no
    input, and gets its randomness from a `site`, so running it again gives the same bits.
    """

    def __init__(self, tracker: RNGTracker, layer: int) -> None:
        self.tracker = tracker
        self.layer = layer

    def op(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        """Return `function(*inputs)`. Plans refer to the op by `name`."""
        return function(*inputs)

    def decision(self, name: str, function: Callable[..., OutputsT], *inputs: Tensor) -> OutputsT:
        """Run an op that no plan recomputes, such as one that routes tokens or counts them."""
        return self.op(name, function, *inputs)

    def site(self, name: str, samples: tuple[int, ...]) -> RandomSite:
        """Return the keys for one random draw of this layer, for these samples."""
        return RandomSite(self.tracker, samples, self.layer, name)


@dataclass(frozen=True)
class Part:
    """A piece of a model that can be checked, traced and timed alone."""

    # It holds the part's weights.
    module: nn.Module
    # Runs the forward pass on a tape and an input.
    run: Callable[[Tape, Tensor], Tensor]
    new_input: Callable[[], Tensor]
    kind: PartKind = PartKind.LAYER
    # What the solver may choose for each of its ops.
    allowed_choices: frozenset[Choice] = ALL_CHOICES
