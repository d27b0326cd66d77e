"""The recompute manager, from which every layer gets its tape, and the observers that it uses."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from megasel.errors import UserError, raise_problems
from megasel.recompute.labels import ProfilerLabels
from megasel.recompute.plan import Plan
from megasel.recompute.stopwatch import Stopwatch
from megasel.recompute.store import ActivationStore, Dropped, FunctionRecipe, Observer, digest_of
from megasel.recompute.tape import Tape
from megasel.recompute.tape.planned import ObservedTape, PlannedTape
from megasel.rng.tracker import RNGTracker

# For each layer of one forward pass, its recipes in order.
RecipesByLayer = list[list[weakref.ref[FunctionRecipe]]]


class Ranks(Protocol):
    """How the processes of a job exchange Python objects."""

    def gather(self, value: Any) -> list: ...
    def broadcast(self, value: Any) -> Any: ...


class RecomputeManager:
    """Owns the plan and the RNG tracker, and hands each layer a tape that follows both."""

    def __init__(self, plan: Plan, tracker: RNGTracker, verify: bool = False) -> None:
        """With `verify`, each recomputed tensor is compared with the original."""
        self.tracker = tracker
        self._store = ActivationStore()
        # By layer: the storages of its weights and buffers, which are not activations.
        self._weights: dict[int, frozenset[UntypedStorage]] = {}
        self._labels = ProfilerLabels()
        self._timer: ReplayTimer | None = None
        self._verifier: ReplayVerifier | None = None
        if verify:
            self._verifier = ReplayVerifier()
            self._store.add_observer(self._verifier)
        self.follow(plan)

    @classmethod
    def agreed(cls, plan: Plan, seed: int, ranks: Ranks, verify: bool) -> "RecomputeManager":
        """Return a manager that has the leader's plan on every rank. Refuse different seeds.

        A replay repeats collectives, so ranks with different plans would deadlock. With different
        seeds, replicated tensors would get different dropout masks.
        """
        seeds = sorted(set(ranks.gather(seed)))
        if len(seeds) > 1:
            raise UserError(f"ranks were started with different seeds, {seeds}; give one --seed")
        return cls(ranks.broadcast(plan), RNGTracker(seed), verify)

    def follow(self, plan: Plan) -> None:
        """Use `plan` from the next iteration on. Every rank must be given the same plan."""
        self.plan = plan
        # The most that the layers keep for backward at once. Shapes do not change, so it is counted
        # only in a plan's first iteration.
        self.activation_bytes = 0
        self._store.kept = weakref.WeakSet()

    def tape(self, owner: nn.Module, layer: int) -> Tape:
        """Return the tape for one microbatch's forward pass through the layer `owner`."""
        store = self._store
        for observer in store.observers:
            observer.on_layer()
        plan = self.plan.layers[layer]
        is_counting = store.kept is not None
        # A layer that recomputes nothing may still get an input that the layer before has dropped.
        needs_hooks = plan.recompute or store.dropped or is_counting
        if not (needs_hooks and torch.is_grad_enabled()):
            return self.labelled(Tape(self.tracker, layer))
        if is_counting:
            # FSDP2 empties these storages but never replaces them, so they are found only once.
            tensors = chain(owner.parameters(), owner.buffers())
            self._weights[layer] = frozenset(tensor.untyped_storage() for tensor in tensors)
        return self.labelled(PlannedTape(self.tracker, layer, plan, self._weights[layer], store))

    def labelled(self, tape: Tape) -> Tape:
        """Return `tape` inside the observers that wrap ops, such as the profiler's labels."""
        observers = [observer for observer in self._store.observers if observer.wraps_ops]
        return ObservedTape(tape, observers) if observers else tape

    @property
    def labels_ops(self) -> bool:
        """Whether ops get labels for torch's profiler. Set it while a profiler traces."""
        return self._labels in self._store.observers

    @labels_ops.setter
    def labels_ops(self, is_on: bool) -> None:
        self._store.remove_observer(self._labels)
        if is_on:
            self._store.add_observer(self._labels)

    @contextmanager
    def noting_recipes(self) -> Iterator[RecipesByLayer]:
        """List the recipes of the forward pass in the block.

        With them, `store.rebuild` can recompute layers before their backward pass has begun.
        """
        log = RecipeLog()
        self._store.add_observer(log)
        try:
            yield log.recipes
        finally:
            self._store.remove_observer(log)

    def time_replays(self, device: torch.device) -> Callable[[], float]:
        """Time the next iteration's replays, and return a function that tells their seconds."""
        self._stop_timing()
        self._timer = ReplayTimer(device)
        self._store.add_observer(self._timer)
        return self._timer.total_seconds

    def count_kept(self) -> None:
        """Update `activation_bytes`. Call this after a chunk's layers, when they keep the most."""
        kept_bytes = self._store.kept_bytes(chain.from_iterable(self._weights.values()))
        self.activation_bytes = max(self.activation_bytes, kept_bytes)

    def finish_iteration(self, ranks: Ranks) -> None:
        """Stop counting and timing. With `verify`, stop every rank if a replay differed on any."""
        self._store.kept = None
        self._stop_timing()
        if self._verifier is not None:
            raise_problems(
                f"--recompute-verify: {where} gave a different result when it was recomputed; "
                "on a GPU add --deterministic-mode, or else keep that op in the plan"
                for where in ranks.gather(self._verifier.first_mismatch)
                if where is not None
            )

    def _stop_timing(self) -> None:
        if self._timer is not None:
            self._store.remove_observer(self._timer)
            self._timer = None


class ReplayVerifier(Observer):
    """Compares each rebuilt tensor with a hash of the original."""

    def __init__(self) -> None:
        # The layer and op of the first replay that differed.
        self.first_mismatch: str | None = None
        self._digests = weakref.WeakKeyDictionary[Dropped, bytes]()

    def on_drop(self, result: Dropped, tensor: Tensor) -> None:
        # One or two integers, such as flash attention's unused seed, may be uninitialised.
        if tensor.is_floating_point() or tensor.numel() > 2:
            self._digests[result] = digest_of(tensor)

    def around_replay(
        self, recipe: FunctionRecipe, run: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        tensors = run()
        for position, reference in recipe.results:
            result = reference()
            if result is None or result not in self._digests:
                continue
            if self._digests[result] != digest_of(tensors[position]):
                self.first_mismatch = self.first_mismatch or recipe.where
        return tensors


class ReplayTimer(Observer):
    """Measures how long the replays of a real iteration take on the device."""

    LAP_NAME = "replay"

    def __init__(self, device: torch.device) -> None:
        self._stopwatch = Stopwatch(device, head_start=False)

    def around_replay(
        self, recipe: FunctionRecipe, run: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        return self._stopwatch.time(self.LAP_NAME, run)

    def total_seconds(self) -> float:
        """Wait for the device, and return the seconds of all replays so far."""
        return sum(self._stopwatch.laps().get(self.LAP_NAME, ()))


class RecipeLog(Observer):
    """Lists the recipes of a forward pass, without keeping them alive."""

    def __init__(self) -> None:
        self.recipes: RecipesByLayer = []

    def on_layer(self) -> None:
        self.recipes.append([])

    def on_recipe(self, recipe: FunctionRecipe) -> None:
        self.recipes[-1].append(weakref.ref(recipe))
