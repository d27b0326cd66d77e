"""What all ranks must learn of each other in every iteration, in one collective.

The gradient norm needs a world-wide gather anyway. Signals, failures and measurements travel
with it, since every further gather would make each rank wait for the slowest again. Only a
memory budget has a gather of its own, since it must know an iteration's end before the next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from megasel.errors import UserError, raise_problems
from megasel.parallel.mesh import Mesh


@dataclass(eq=False)
class Question:
    # Gives this rank's numbers, as many on every rank.
    answer: Callable[[], Sequence[float]]
    # From the latest poll, indexed [stage, data rank, tensor rank, number].
    answers: Tensor | None = None

    @property
    def any_said_yes(self) -> bool:
        return self.answers is not None and bool(self.answers.any())


class Poll:
    """Every rank must ask the same questions in the same order."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._questions: list[Question] = []
        self._problem: str | None = None
        self._has_problem = self.ask(lambda: [self._problem is not None])

    def ask(self, answer: Callable[[], Sequence[float]]) -> Question:
        """Ask this in every poll from now on."""
        self._questions.append(Question(answer))
        return self._questions[-1]

    def take(self, numbers: Sequence[float] = ()) -> Tensor:
        """Renew all answers, and return every rank's `numbers`."""
        rows = [numbers, *(question.answer() for question in self._questions)]
        table = self._mesh.gather_numbers([number for row in rows for number in row])
        own, *others = table.split([len(row) for row in rows], -1)
        for question, answers in zip(self._questions, others, strict=True):
            question.answers = answers
        if self._has_problem.any_said_yes:
            raise_problems(problem for problem in self._mesh.gather(self._problem) if problem)
        return own

    @contextmanager
    def failing_later(self) -> Iterator[None]:
        """Raise any rank's UserError on all, at the next poll."""
        try:
            yield
        except UserError as error:
            self._problem = self._problem or str(error)
