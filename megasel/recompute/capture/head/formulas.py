"""Tensors that are known by how each of their rows follows from one row of the logits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megasel.recompute.capture.head.source import LogitSource
from megasel.torch_private import without_autocast


class PerRow(NamedTuple):
    """An argument of a formula that has a row for each row of the logits, as the labels do."""

    values: Tensor


class Formula:
    """A function of rows. Its arguments are other formulas, `PerRow` values and constants."""

    def __init__(self, function: Callable | None, *args: Any, **kwargs: Any) -> None:
        """Without a function, the formula stands for the logits themselves."""
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.inputs = [argument for argument in args if isinstance(argument, Formula)]
        # All the formulas that this one builds on, each after its own inputs.
        self.earlier: list[Formula] = list(
            dict.fromkeys(step for each in self.inputs for step in (*each.earlier, each))
        )

    @cached_property
    def _reader_counts(self) -> Counter["Formula"]:
        return Counter(each for step in (*self.earlier, self) for each in step.inputs)

    def evaluate(self, logits: Tensor, rows: slice) -> Any:
        """Return the result for a piece of the logits, which covers `rows`."""
        results: dict[Formula, Any] = {}
        readers_left = dict(self._reader_counts)
        with without_autocast():
            for step in (*self.earlier, self):
                results[step] = step._apply(results, logits, rows)
                for used in step.inputs:
                    readers_left[used] -= 1
                    if not readers_left[used]:
                        del results[used]
        return results[self]

    def _apply(self, results: dict["Formula", Any], logits: Tensor, rows: slice) -> Any:
        """Call the function, given the `results` of its inputs."""
        if self.function is None:
            return logits
        args = []
        for argument in self.args:
            if isinstance(argument, Formula):
                argument = results[argument]
            elif isinstance(argument, PerRow):
                argument = argument.values[rows]
            args.append(argument)
        return self.function(*args, **self.kwargs)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of the logits' rows, such as all but each sample's last."""

    source: LogitSource
    # Their indices, in rising order.
    indices: NDArray

    @classmethod
    def all_of(cls, source: LogitSource) -> "Rows":
        return cls(source, np.arange(source.rows))

    def __len__(self) -> int:
        return len(self.indices)

    def equals(self, other: "Rows") -> bool:
        return self.source is other.source and np.array_equal(self.indices, other.indices)

    @property
    def are_all(self) -> bool:
        return len(self) == self.source.rows

    def spread(self, values: Tensor, fill: int = 0) -> PerRow:
        """Return a copy of `values`, with a row of `fill` for each row that is not among these."""
        if self.are_all:
            return PerRow(values.detach().clone())
        spread = values.new_full((self.source.rows, *values.shape[1:]), fill)
        return PerRow(spread.index_copy_(0, self._on_device(self.indices), values.detach()))

    def compute(self, formula: Formula) -> list[Tensor]:
        """Evaluate the formula for these rows, and return each tensor that it gives."""
        # Each row has a place in the results. Rows that are not wanted share an extra place.
        places = None
        if not self.are_all:
            place_of_row = np.full(self.source.rows, len(self))
            place_of_row[self.indices] = np.arange(len(self))
            places = self._on_device(place_of_row)
        results: list[Tensor] = []
        for logits, rows in self.source.pieces(range(self.indices[0], self.indices[-1] + 1)):
            pieces = formula.evaluate(logits, rows)
            pieces = [pieces] if isinstance(pieces, Tensor) else pieces
            if not results:
                length = len(self) + (places is not None)
                results = [piece.new_empty(length, *piece.shape[1:]) for piece in pieces]
            for result, piece in zip(results, pieces, strict=True):
                if places is None:
                    result[rows] = piece
                else:
                    result.index_copy_(0, places[rows].to(piece.device), piece)
        return [result[: len(self)] for result in results]

    def _on_device(self, indices: NDArray) -> Tensor:
        return torch.from_numpy(indices).to(self.source.device, non_blocking=True)


class LazyStorage:
    """What a lazy tensor and its views share: a matrix that is given by a formula."""

    def __init__(
        self,
        formula: Formula | None,
        rows: Rows,
        elements: Tensor | None = None,
        device: torch.device | None = None,
    ) -> None:
        """Give `device` if the formula's results lie on another one than the logits."""
        # This is None once the elements may have been changed in a way that no formula describes.
        self.formula: Formula | None = formula
        self.rows = rows
        self.device = device or rows.source.device
        self._elements = elements

    def replace_formula(self, formula: Formula) -> None:
        """Follow an op that changes all elements in place."""
        self.formula = formula
        self._elements = None
        self.rows.source.was_edited = True

    def read(self) -> Tensor:
        """Return all elements, which the caller must not change."""
        source = self.rows.source
        source.was_read_whole = True
        if self._is_logits:
            return source.whole()
        if self._elements is None:
            assert self.formula is not None
            (self._elements,) = self.rows.compute(self.formula)
            source.release_if_idle()
        return self._elements

    def expose(self) -> Tensor:
        """Return all elements for good, so that the caller may change them at any time."""
        elements = self.read()
        self._elements = self.rows.source.take() if self._is_logits else elements
        self.formula = None
        return self._elements

    @property
    def _is_logits(self) -> bool:
        return self.formula is not None and self.formula.function is None and self.rows.are_all


class LazyView:
    """One tensor within a `LazyStorage`."""

    def __init__(self, storage: LazyStorage, layout: Tensor) -> None:
        self.storage = storage
        # A meta tensor with the view's type, shape, strides and offset.
        self.layout = layout

    @classmethod
    def new(cls, formula: Formula, rows: Rows, shape: Sequence[int], dtype: Any) -> "LazyView":
        """Return a contiguous tensor with a storage of its own."""
        return cls(LazyStorage(formula, rows), torch.empty(shape, dtype=dtype, device="meta"))

    @property
    def source(self) -> LogitSource:
        return self.storage.rows.source

    @property
    def formula(self) -> Formula:
        """The formula of each row. Only a view that has `rows` has one."""
        assert self.storage.formula is not None
        return self.storage.formula

    @property
    def rows(self) -> Rows | None:
        """The logits' row behind each of its rows, or None if it is not whole rows in order.

        A copy on another device has none either, since formulas run on the logits' device.
        """
        if self.storage.device != self.source.device:
            return None
        layout = self.layout
        width = self.source.width
        if self.storage.formula is None or not layout.dim() or not layout.numel():
            return None
        if layout.size(-1) != width or layout.stride(-1) != 1:
            return None
        starts = np.array(layout.storage_offset())
        for size, stride in zip(layout.shape[:-1], layout.stride(), strict=False):
            starts = np.add.outer(starts, stride * np.arange(size))
        positions, remainders = np.divmod(starts.ravel(), width)
        if remainders.any() or (np.diff(positions) <= 0).any():
            return None
        return Rows(self.source, self.storage.rows.indices[positions])

    @cached_property
    def exposed(self) -> Tensor:
        """A plain tensor that has this view's elements from now on.

        Dynamo's guards expect the same object each time.
        """
        return self.within(self.storage.expose())

    def within(self, elements: Tensor) -> Tensor:
        """Return this view of its storage's elements."""
        layout = self.layout
        return elements.as_strided(layout.shape, layout.stride(), layout.storage_offset())
