"""The one mechanism behind every recompute mode: a layer runs its ops through a tape."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from megasel.recompute.plan import LayerPlan
from megasel.recompute.saved import OUTPUT, Dropped, FunctionRecipe, Handle, Kept, View
from megasel.rng.tracker import RandomSite, RNGTracker
from megasel.torch_private import version_of


class Tape:
    """Runs ops and leaves autograd to save what it likes.

    An op is a function from tensors to one new tensor. It changes no input, and gets its
    randomness from a `site`, so running it again gives the same bits. checks.py enforces this.
    """

    def __init__(self, tracker: RNGTracker, layer: int) -> None:
        self.tracker, self.layer = tracker, layer

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)

    def site(self, name: str, samples: tuple[int, ...]) -> RandomSite:
        """The keys for one random draw of this layer."""
        return RandomSite(self.tracker, samples, self.layer, name)


@dataclass(frozen=True)
class Part:
    """A piece of a model that can be traced and timed alone: a layer, the embedding or the loss."""

    module: nn.Module
    run: Callable[[Tape, Tensor], Tensor]
    new_input: Callable[[], Tensor]
    is_layer: bool = True


@dataclass
class Ledger:
    """What a rank's tapes share. It keeps no tensor alive."""

    # Keyed by live storage, since addresses are reused at once. A layer finds here whether the
    # one before it dropped its output.
    dropped: weakref.WeakKeyDictionary[UntypedStorage, Dropped] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # All that the layers hold for backward, while that is being counted.
    kept: weakref.WeakSet[Kept] | None = None
    # Called with the layer and op whose replay differed; None turns the comparison off.
    on_mismatch: Callable[[str], None] | None = None
    # Makes the recipes. Another kind stands in while replays are timed.
    new_recipe: Callable[..., FunctionRecipe] = FunctionRecipe
    # Numbers the recipes in the order of the forward pass.
    recipes: Iterator[int] = field(default_factory=itertools.count)

    def kept_bytes(self) -> int:
        """Counted by storage, since a view pins all that it is a view of."""
        storages = {kept.tensor.untyped_storage() for kept in self.kept or ()}
        return sum(storage.nbytes() for storage in storages)


class PlannedTape(Tape):
    """Drops what the planned ops produce, and rebuilds whatever of it backward reads."""

    def __init__(
        self, tape: Tape, plan: LayerPlan, weights: frozenset[UntypedStorage], ledger: Ledger
    ) -> None:
        super().__init__(tape.tracker, tape.layer)
        self.plan, self.weights, self.ledger = plan, weights, ledger

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ledger, is_recomputed = self.ledger, name in self.plan.recompute
        storages = [tensor.untyped_storage() for tensor in inputs]
        if not is_recomputed and ledger.kept is None and not any(map(ledger.dropped.get, storages)):
            return function(*inputs)  # It saves nothing that is dropped, so it needs no hooks.
        where = f"layer {self.layer}, op {name}"
        recipe = None
        if is_recomputed:
            sources = [
                self._source(tensor, version_of(tensor), storage, where)
                for tensor, storage in zip(inputs, storages, strict=True)
            ]
            recipe = ledger.new_recipe(
                next(ledger.recipes), where, function, sources, ledger.on_mismatch
            )
            recipe.requires_grad = [tensor.requires_grad for tensor in inputs]
        saved: list[tuple[Handle, Tensor, int]] = []

        def pack(tensor: Tensor) -> Handle:
            saved.append((handle := Handle(), tensor, version_of(tensor)))
            return handle

        with saved_tensors_hooks(pack, Handle.unpack):
            output = function(*inputs)

        storages.append(output.untyped_storage())
        if recipe:
            ledger.dropped[storages[-1]] = Dropped(output, recipe, OUTPUT)
        drops_internals = name not in self.plan.keep_internals
        for position, (handle, tensor, version) in enumerate(saved):
            storage = tensor.untyped_storage()
            if recipe and drops_internals and not (storage in storages or storage in self.weights):
                handle.source = Dropped(Kept(tensor, version, where).get(), recipe, position)
            else:
                handle.source = self._source(tensor, version, storage, where)
        # Autograd keeps `pack` alive, and with it this list, as long as any tensor it saved.
        saved.clear()
        return output

    def _source(
        self, tensor: Tensor, version: int, storage: UntypedStorage, where: str
    ) -> Kept | View:
        dropped = self.ledger.dropped.get(storage)
        if dropped is None:
            kept = Kept(tensor, version, where)
            if self.ledger.kept is not None and storage not in self.weights:
                self.ledger.kept.add(kept)
            return kept
        if dropped.version != version_of(tensor):
            raise RuntimeError(f"{where}: a recomputed tensor was changed in place")
        return View(dropped, tensor)
