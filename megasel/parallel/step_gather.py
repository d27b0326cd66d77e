"""The one collective in which all ranks learn of each other in every iteration.

The gradient norm needs a gather over all ranks anyway. Signals, failures and measurements travel
with it, since every further gather would make each rank wait for the slowest again. Only a memory
budget has a gather of its own, since it must know how an iteration ended before the next starts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from megasel.errors import UserError, raise_problems
from megasel.parallel.mesh import Mesh


@dataclass(eq=False)
class GatheredField:
    """A few numbers that every rank adds to each gather."""

    # Returns this rank's numbers. Every rank must have the same count of them.
    read: Callable[[], Sequence[float]]
    # All ranks' numbers from the latest gather, indexed [stage, replica, tensor rank, number].
    # It is None before the first.
    by_rank: Tensor | None = None

    @property
    def any_nonzero(self) -> bool:
        """Whether any rank had a number other than 0 in the latest gather."""
        return self.by_rank is not None and bool(self.by_rank.any())


class StepGather:
    """Gathers several fields at once. Every rank must add the same fields in the same order."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._fields: list[GatheredField] = []
        self._problem: str | None = None
        self._has_problem = self.add_field(lambda: [self._problem is not None])

    def add_field(self, read: Callable[[], Sequence[float]]) -> GatheredField:
        """Add a field to every gather from now on. `read` returns this rank's numbers for it."""
        field = GatheredField(read)
        self._fields.append(field)
        return field

    def take(self, numbers: Sequence[float] = ()) -> Tensor:
        """Gather all fields together with `numbers`, and return every rank's `numbers`.

        If any rank has failed in `failing_later`, raise its error instead.
        """
        sections = [numbers, *(field.read() for field in self._fields)]
        table = self._mesh.gather_numbers([number for section in sections for number in section])
        gathered_numbers, *by_field = table.split([len(section) for section in sections], dim=-1)
        for field, by_rank in zip(self._fields, by_field, strict=True):
            field.by_rank = by_rank
        if self._has_problem.any_nonzero:
            raise_problems(problem for problem in self._mesh.gather(self._problem) if problem)
        return gathered_numbers

    @contextmanager
    def failing_later(self) -> Iterator[None]:
        """If the block raises a UserError on any rank, raise it on all at the next gather."""
        try:
            yield
        except UserError as error:
            self._problem = self._problem or str(error)
