"""The form in which both the trainer and `selective_recompute` store an activation.

A `StoredValue` either holds a tensor, or has been dropped and knows the `Recipe` that makes it
again. Autograd and recipes refer to a value only through a `View`, which holds no tensor. The
trainer's recipes call an op's Python function (`store`), and those of `selective_recompute` call
one ATen operator (`capture.values`).

References point one way: from an autograd node to a view, to its value, to the value's recipe, to
the views that the recipe reads. Memory is therefore freed by reference counts alone. Tensors are
stored detached, since a cycle through the autograd graph survives even the garbage collector.

One of these objects is made for nearly every op. Subclasses therefore fill the fields in their own
`__init__`, which saves a call.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

RecipeT = TypeVar("RecipeT", bound="Recipe[Any]")
ValueT = TypeVar("ValueT", bound="StoredValue[Any]")


class StoredValue(Generic[RecipeT]):
    """The content of one storage, which backward or a replay will read."""

    __slots__ = ("__weakref__", "recipe", "tensor", "version")
    # Any tensor of the storage, or None while the value is dropped.
    tensor: Tensor | None
    # What can make the value again, or None if it can only be kept.
    recipe: RecipeT | None
    # The version counter of the original tensor. A later write would be missing from a replay.
    version: int


class View(Generic[ValueT]):
    """One tensor within a value, such as the keys within the queries, keys and values."""

    __slots__ = ("dtype", "offset", "shape", "strides", "value")

    def __init__(self, value: ValueT, tensor: Tensor) -> None:
        self.value = value
        self.dtype = tensor.dtype
        self.shape = tensor.size()
        self.strides = tensor.stride()
        self.offset = tensor.storage_offset()

    def within(self, base: Tensor) -> Tensor:
        """Return this view of the storage that `base` has. That is often `base` itself."""
        if base.dtype is not self.dtype:
            base = base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage())
        if (
            base.size() == self.shape
            and base.stride() == self.strides
            and base.storage_offset() == self.offset
        ):
            return base
        return base.as_strided(self.shape, self.strides, self.offset)


class Recipe(Generic[ValueT]):
    """All that it takes to run an op again. It lives only while one of its results is awaited."""

    __slots__ = ("__weakref__", "inputs", "number", "results")
    # Recipes are numbered in the order of the forward pass.
    number: int
    # What it reads of stored values. The trainer's recipes hold their kept inputs separately.
    inputs: list[View[ValueT]]
    # Each value that it makes, with the position of that value's tensor among its results.
    results: list[tuple[int, weakref.ref[ValueT]]]

    def fill_results(self, tensors: Sequence[Tensor]) -> list[ValueT]:
        """Hand a replay's tensors to the values that still await them, and return those values."""
        filled = []
        for position, reference in self.results:
            value = reference()
            if value is not None and value.tensor is None:
                value.tensor = tensors[position]
                filled.append(value)
        return filled


def recipes_to_replay(dropped: StoredValue[RecipeT]) -> Iterator[RecipeT]:
    """Yield the recipes that make a dropped value again, in the order in which they must run.

    The iterator lets go of each recipe that it yields, so that the recipe's inputs can be freed
    before the next one runs.
    """
    last_to_first = _recipes_behind(dropped)
    while last_to_first:
        yield last_to_first.pop()


def _recipes_behind(dropped: StoredValue[RecipeT]) -> list[RecipeT]:
    """Return the value's recipe and all that must run before it, from the last to the first."""
    by_number: dict[int, RecipeT] = {}
    # This is a loop, because a group of layers can be deeper than Python's call stack.
    unvisited = [dropped]
    while unvisited:
        recipe = unvisited.pop().recipe
        assert recipe is not None
        if recipe.number not in by_number:
            by_number[recipe.number] = recipe
            unvisited += [view.value for view in recipe.inputs if view.value.tensor is None]
    return [by_number[number] for number in sorted(by_number, reverse=True)]
