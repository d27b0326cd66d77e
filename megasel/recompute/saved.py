"""What autograd holds in place of a saved tensor.

References point one way: autograd node > Handle > Dropped > Recipe > its inputs. Memory is
therefore freed by reference counts alone. Tensors are stored detached, since a cycle through
the autograd graph survives even the garbage collector.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megasel.torch_private import version_of

OUTPUT = -1


class Kept:
    """A tensor that stays in memory."""

    __slots__ = ("__weakref__", "tensor", "version", "where")

    def __init__(self, tensor: Tensor, version: int, where: str) -> None:
        self.tensor, self.version, self.where = tensor.detach(), version, where

    def get(self) -> Tensor:
        # Hooks on saved tensors switch off autograd's own check.
        if version_of(self.tensor) != self.version:
            raise RuntimeError(f"{self.where}: a tensor that backward needs was changed in place")
        return self.tensor


class Dropped:
    """An op's result that is rebuilt when first read, and then stays while anyone can read it."""

    __slots__ = ("__weakref__", "digest", "recipe", "tensor", "version")

    def __init__(self, original: Tensor, recipe: "Recipe", position: int) -> None:
        """`position` is OUTPUT, or the place among the tensors that the op saves."""
        self.recipe: Recipe | None = recipe
        self.tensor: Tensor | None = None
        self.version = version_of(original)
        # Integer internals, such as flash attention's unused seed, may be uninitialised.
        checked = recipe.on_mismatch and (position == OUTPUT or original.is_floating_point())
        self.digest = _digest(original) if checked else None
        recipe.results.append((position, weakref.ref(self)))

    def get(self) -> Tensor:
        if self.recipe is not None:
            # Popping a recipe lets go of its inputs before the next one runs.
            recipes = self.recipe.with_missing_inputs()
            while recipes:
                recipes.pop().replay()
        assert self.tensor is not None
        return self.tensor


class View:
    """A view into a dropped output, such as the values within queries, keys and values."""

    __slots__ = ("base", "geometry")

    def __init__(self, base: Dropped, tensor: Tensor) -> None:
        self.base = base
        self.geometry = tensor.size(), tensor.stride(), tensor.storage_offset()

    def get(self) -> Tensor:
        return self.base.get().as_strided(*self.geometry)


class Recipe:
    """How to run an op again."""

    __slots__ = ("function", "inputs", "number", "on_mismatch", "results", "where")

    def __init__(
        self,
        number: int,
        where: str,
        function: Callable[..., Tensor],
        inputs: Sequence[tuple[Kept | View, bool]],
        on_mismatch: Callable[[str], None] | None,
    ) -> None:
        """`inputs` come with their `requires_grad`, which decides what a kernel saves."""
        self.where, self.function, self.inputs = where, function, inputs
        self.number, self.on_mismatch = number, on_mismatch
        self.results: list[tuple[int, weakref.ref[Dropped]]] = []

    def with_missing_inputs(self) -> list["Recipe"]:
        """This recipe and all that must run before it, from the last op to the first."""
        found, unvisited = {self.number: self}, [self]
        while unvisited:
            for source, _ in unvisited.pop().inputs:
                recipe = source.base.recipe if isinstance(source, View) else None
                if recipe and recipe.number not in found:
                    found[recipe.number] = recipe
                    unvisited.append(recipe)
        return [found[number] for number in sorted(found, reverse=True)]

    def replay(self) -> None:
        inputs = [source.get().detach().requires_grad_(flag) for source, flag in self.inputs]
        saved: list[Tensor] = []
        hooks = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _never_unpacked)
        with torch.enable_grad(), hooks:
            output = self.function(*inputs).detach()
        for position, reference in self.results:
            if (result := reference()) is None:
                continue
            result.tensor = output if position == OUTPUT else saved[position]
            result.recipe = None
            if self.on_mismatch and result.digest and result.digest != _digest(result.tensor):
                self.on_mismatch(self.where)


class Handle:
    """Gets its source when its op has returned, and the tape knows what the tensor is."""

    __slots__ = ("source",)
    source: Kept | Dropped | View

    def unpack(self) -> Tensor:
        # Autograd may ask twice, so nothing is freed here.
        return self.source.get()


def _never_unpacked(_: None) -> Tensor:
    raise RuntimeError("nothing runs backward through a replay")


def _digest(tensor: Tensor) -> bytes:
    """A hash instead of a copy, so that verifying leaves the memory as planned."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy()
    return hashlib.blake2b(data.data, digest_size=16).digest()
