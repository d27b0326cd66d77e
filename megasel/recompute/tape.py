"""The one mechanism behind every recompute mode: a layer runs its ops through a tape."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from megasel.device.torch_private import version_of
from megasel.recompute.plan import LayerPlan
from megasel.recompute.saved import OUTPUT, Dropped, Handle, Kept, Recipe, View
from megasel.rng.tracker import RandomSite, RNGTracker


class Tape:
    """Runs ops and leaves autograd to save what it likes.

    An op is a function from tensors to one new tensor. It changes no input, and gets its
    randomness from a `site`, so running it again gives the same bits.
    """

    def __init__(self, tracker: RNGTracker, samples: tuple[int, ...], layer: int) -> None:
        self.tracker, self.samples, self.layer = tracker, samples, layer

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)

    def site(self, name: str) -> RandomSite:
        return RandomSite(self.tracker, self.samples, self.layer, name)


@dataclass
class Ledger:
    """What a rank's tapes share. It keeps no tensor alive."""

    # Keyed by live storage, since addresses are reused at once. A layer finds here whether the
    # one before it dropped its output.
    dropped: weakref.WeakKeyDictionary[UntypedStorage, Dropped] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    kept: weakref.WeakSet[Kept] = field(default_factory=weakref.WeakSet)
    # Called with the layer and op whose replay differed; None turns the comparison off.
    on_mismatch: Callable[[str], None] | None = None

    def kept_bytes(self) -> int:
        """Counted by storage, since a view pins all that it is a view of."""
        return sum(storage.nbytes() for storage in {k.tensor.untyped_storage() for k in self.kept})


class PlannedTape(Tape):
    """Drops what the planned ops produce, and rebuilds whatever of it backward reads."""

    def __init__(self, tape: Tape, plan: LayerPlan, owner: nn.Module, ledger: Ledger) -> None:
        super().__init__(tape.tracker, tape.samples, tape.layer)
        self.plan, self.ledger = plan, ledger
        self.constants = {t.untyped_storage() for t in chain(owner.parameters(), owner.buffers())}

    def op(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        where = f"layer {self.layer}, op {name}"
        recipe = None
        if name in self.plan.recompute:
            sources = [(self._source(Kept(t, where)), t.requires_grad) for t in inputs]
            recipe = Recipe(where, function, sources, self.ledger.on_mismatch)
        handles: list[Handle] = []

        def pack(tensor: Tensor) -> Handle:
            handles.append(Handle(tensor, where))
            return handles[-1]

        with saved_tensors_hooks(pack, Handle.unpack):
            output = function(*inputs)

        if recipe:
            self.ledger.dropped[output.untyped_storage()] = Dropped(output, recipe, OUTPUT)
        external = {tensor.untyped_storage() for tensor in (*inputs, output)}
        for position, handle in enumerate(handles):
            kept = handle.source
            assert isinstance(kept, Kept)
            storage = kept.tensor.untyped_storage()
            if storage in self.constants:
                continue
            if recipe and storage not in external and name not in self.plan.keep_internals:
                handle.source = Dropped(kept.get(), recipe, position)
            else:
                handle.source = self._source(kept)
        # Autograd keeps `pack` alive, and with it this list, as long as any tensor it saved.
        handles.clear()
        return output

    def _source(self, kept: Kept) -> Kept | View:
        dropped = self.ledger.dropped.get(kept.tensor.untyped_storage())
        if dropped is None:
            self.ledger.kept.add(kept)
            return kept
        if dropped.version != version_of(kept.tensor):
            raise RuntimeError(f"{kept.where}: a recomputed tensor was changed in place")
        return View(dropped, kept.tensor)
