"""The trainer's activation store: what autograd holds in place of the tensors that ops save.

For each saved tensor, autograd holds a `Handle`. It leads either to a `Kept` tensor, or to a
`Dropped` one and the `FunctionRecipe` that makes it again. `replay` explains how they are freed.
"""

import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from megasel.recompute.replay import Recipe, StoredValue, View, recipes_to_replay
from megasel.torch_private import version_of

# What an op returns.
Outputs = Tensor | tuple[Tensor, ...]
Result = TypeVar("Result")


class OpId(NamedTuple):
    """One op of one layer."""

    layer: int
    name: str

    def __str__(self) -> str:
        return f"layer {self.layer}, op {self.name}"


def as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    """Return an op's outputs as a tuple, also if there is only one."""
    return outputs if isinstance(outputs, tuple) else (outputs,)


def changed_in_place(where: OpId | str) -> RuntimeError:
    """Return the error for a saved tensor that was overwritten. `where` names who saved it."""
    return RuntimeError(f"{where}: a tensor that backward needs was changed in place")


class Kept:
    """A tensor that stays in memory until backward reads it."""

    __slots__ = ("__weakref__", "tensor", "version", "where")

    def __init__(self, tensor: Tensor, version: int, where: OpId | str) -> None:
        """`version` is the tensor's version when it was saved. `where` names who saved it."""
        self.tensor = tensor.detach()
        self.version = version
        self.where = where

    def get(self) -> Tensor:
        """Return the tensor, or raise RuntimeError if it has been changed in place."""
        # Hooks on saved tensors switch off autograd's own check.
        if version_of(self.tensor) != self.version:
            raise changed_in_place(self.where)
        return self.tensor


class Dropped(StoredValue["FunctionRecipe"]):
    """An op's result that is rebuilt when first read, and then stays while anyone can read it."""

    __slots__ = ()

    def __init__(self, recipe: "FunctionRecipe", version: int) -> None:
        self.tensor = None
        self.recipe = recipe
        self.version = version

    def get(self) -> Tensor:
        """Return the tensor, after replaying all the ops that it takes to make it again."""
        if self.tensor is None:
            for recipe in recipes_to_replay(self):
                recipe.replay()
        assert self.tensor is not None
        return self.tensor


class DroppedView(View[Dropped]):
    """A tensor that lies within a dropped output."""

    __slots__ = ()

    def get(self) -> Tensor:
        return self.within(self.value.get())


class Handle:
    """What autograd holds in place of one saved tensor.

    It gets its source only when the op has returned. Until then, the tape cannot tell whether the
    tensor is one of the op's outputs.
    """

    __slots__ = ("source",)
    source: Kept | Dropped | DroppedView

    def unpack(self) -> Tensor:
        # Autograd may ask twice, so nothing is freed here.
        return self.source.get()


class FunctionRecipe(Recipe[Dropped]):
    """Runs an op again by calling its Python function."""

    __slots__ = ("arguments", "function", "op", "requires_grad")

    def __init__(
        self,
        number: int,
        op: OpId,
        function: Callable[..., Outputs],
        arguments: Sequence[Kept | DroppedView],
        requires_grad: Sequence[bool],
    ) -> None:
        self.number = number
        self.inputs = [source for source in arguments if isinstance(source, DroppedView)]
        self.results = []
        self.op = op
        self.function = function
        # All of the op's inputs, kept or dropped. `inputs` lists only the dropped ones.
        self.arguments = arguments
        # Whether each argument requires a gradient. This decides which tensors the op saves.
        self.requires_grad = requires_grad

    @property
    def where(self) -> str:
        """The layer and the op, worded for a message."""
        return str(self.op)

    def run(self) -> list[Tensor]:
        """Run the op again, and return its outputs followed by the tensors that it saves."""
        inputs = [
            source.get().detach().requires_grad_(requires_grad)
            for source, requires_grad in zip(self.arguments, self.requires_grad, strict=True)
        ]
        saved: list[Tensor] = []
        hooks = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), never_unpacked)
        with torch.enable_grad(), hooks:
            outputs = self.function(*inputs)
        if isinstance(outputs, tuple):
            return [output.detach() for output in outputs] + saved
        return [outputs.detach(), *saved]

    def replay(self) -> None:
        """Run the op again, and hand its tensors to the results that are still awaited."""
        for result in self.fill_results(self.run()):
            result.recipe = None  # This lets go of the op's inputs.


class Observer:
    """Watches the ops of a store. A subclass overrides the methods that it needs.

    An observer must not keep a recipe or a tensor alive, or the memory would not be as planned.
    """

    # Whether `around_op` is called. That costs time for every op, so a subclass must ask for it.
    wraps_ops = False

    def on_layer(self) -> None:
        """Note that the forward pass enters a layer."""

    def on_recipe(self, recipe: FunctionRecipe) -> None:
        """Note that an op's results are about to be dropped."""

    def on_drop(self, result: Dropped, tensor: Tensor) -> None:
        """Note that `result` now stands for `tensor`."""

    def around_op(self, op: OpId, run: Callable[[], Result]) -> Result:
        """Return `run()`, which runs an op in the forward pass."""
        return run()

    def around_replay(
        self, recipe: FunctionRecipe, run: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        """Return `run()`, which runs an op again. Its inputs are ready, so replays never nest."""
        return run()


class ObservedRecipe(FunctionRecipe):
    """A recipe that runs inside the observers that its forward pass had.

    It is a class of its own so that an iteration without observers pays nothing for them.
    """

    __slots__ = ("observers",)
    observers: tuple[Observer, ...]

    def run(self) -> list[Tensor]:
        run: Callable[[], list[Tensor]] = super().run
        for observer in reversed(self.observers):
            run = partial(observer.around_replay, self, run)
        return run()


class ActivationStore:
    """Knows which of a rank's activations are dropped. It keeps no tensor alive itself."""

    def __init__(self) -> None:
        # The dropped outputs whose original tensors are still in use. A layer finds out here
        # whether the layer before it dropped its output. The key is the storage itself, because an
        # address is reused as soon as it is free.
        self.dropped = weakref.WeakKeyDictionary[UntypedStorage, Dropped]()
        # All that the layers keep for backward, or None while that is not being counted.
        self.kept: weakref.WeakSet[Kept] | None = None
        # Where observers wrap an op or a replay, the first of them is the outermost.
        self.observers: tuple[Observer, ...] = ()
        self._recipe_numbers: Iterator[int] = itertools.count()

    def add_observer(self, observer: Observer) -> None:
        self.observers = (*self.observers, observer)

    def remove_observer(self, observer: Observer) -> None:
        self.observers = tuple(other for other in self.observers if other is not observer)

    def pack(
        self, tensor: Tensor, version: int, storage: UntypedStorage, op: OpId
    ) -> Kept | DroppedView:
        """Return what to hold for a tensor that the backward pass or a replay of `op` will read.

        That is a view if the tensor lies in a dropped output, and otherwise the tensor itself.
        """
        dropped = self.dropped.get(storage)
        if dropped is None:
            kept = Kept(tensor, version, op)
            if self.kept is not None:
                self.kept.add(kept)
            return kept
        if dropped.version != version_of(tensor):
            raise RuntimeError(f"{op}: a recomputed tensor was changed in place")
        return DroppedView(dropped, tensor)

    def new_recipe(
        self, op: OpId, function: Callable[..., Outputs], inputs: Sequence[Tensor]
    ) -> FunctionRecipe:
        """Return the recipe for an op that is about to run on `inputs`."""
        sources = []
        requires_grad = []
        for tensor in inputs:
            sources.append(self.pack(tensor, version_of(tensor), tensor.untyped_storage(), op))
            requires_grad.append(tensor.requires_grad)
        number = next(self._recipe_numbers)
        if not self.observers:
            return FunctionRecipe(number, op, function, sources, requires_grad)
        recipe = ObservedRecipe(number, op, function, sources, requires_grad)
        recipe.observers = self.observers
        for observer in self.observers:
            observer.on_recipe(recipe)
        return recipe

    def drop(self, tensor: Tensor, recipe: FunctionRecipe, position: int) -> Dropped:
        """Return a stand-in for `tensor`, which has this `position` among the recipe's results."""
        result = Dropped(recipe, version_of(tensor))
        recipe.results.append((position, weakref.ref(result)))
        for observer in self.observers:
            observer.on_drop(result, tensor)
        return result

    def kept_bytes(self, weights: Iterable[UntypedStorage]) -> int:
        """Return the bytes of what is kept, apart from `weights`.

        Whole storages are counted, because a view keeps all of its storage alive.
        """
        if self.kept is None:
            return 0
        storages = {kept.tensor.untyped_storage() for kept in self.kept}
        return sum(storage.nbytes() for storage in storages.difference(weights))


def rebuild(recipes: Sequence[weakref.ref[FunctionRecipe]]) -> None:
    """Replay now those of `recipes` that backward would replay later."""
    for reference in recipes:
        recipe = reference()
        if recipe is not None:
            recipe.replay()


def never_unpacked(_: None) -> Tensor:
    """Serve as the unpack hook of a replay, whose own autograd graph is thrown away."""
    raise RuntimeError("nothing runs backward through a replay")


def digest_of(tensor: Tensor) -> bytes:
    """Return a hash of the tensor's bits. Unlike a copy, it leaves the memory as planned."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy()
    return hashlib.blake2b(data.data, digest_size=16).digest()
