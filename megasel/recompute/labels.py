"""Ops and their recomputation under their own names, in a trace of torch's profiler."""

from collections.abc import Callable
from itertools import chain, repeat

from torch import Tensor
from torch.profiler import record_function

from megasel.recompute.tape import Tape


class LabelledTape(Tape):
    """Goes around another tape, in traced iterations only, so that others pay nothing."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape.tracker, tape.layer)
        self._tape = tape

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        label = name if self.layer < 0 else f"{name} (layer {self.layer})"
        # A replay calls the same function again.
        labels = chain([label], repeat(f"recompute {label}"))

        def labelled(*tensors: Tensor) -> Tensor:
            with record_function(next(labels)):
                return function(*tensors)

        return self._tape.op(name, labelled, *inputs)
