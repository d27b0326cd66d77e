"""The object that every transformer layer consults."""

import torch
from torch import nn

from megasel.errors import UserError, raise_problems
from megasel.parallel.mesh import Mesh
from megasel.recompute.plan import Plan
from megasel.recompute.tape import Ledger, PlannedTape, Tape
from megasel.rng.tracker import RNGTracker


class RecomputeManager:
    """Owns the plan and the RNG tracker, and hands each layer a tape that follows both."""

    def __init__(self, plan: Plan, tracker: RNGTracker, verify: bool = False) -> None:
        self.plan, self.tracker = plan, tracker
        self._mismatches: list[str] = []
        self._ledger = Ledger(on_mismatch=self._mismatches.append if verify else None)
        self._most_kept = 0

    @classmethod
    def agreed(cls, plan: Plan, seed: int, mesh: Mesh, verify: bool) -> "RecomputeManager":
        """A manager with the leader's plan on every rank.

        Replay repeats collectives, so ranks with different plans would deadlock; with different
        seeds, replicated tensors would get different masks.
        """
        seeds = sorted(set(mesh.gather(seed)))
        if len(seeds) > 1:
            raise UserError(f"ranks were started with different seeds, {seeds}; give one --seed")
        return cls(mesh.broadcast(plan), RNGTracker(seed), verify)

    def tape(self, owner: nn.Module, layer: int, samples: tuple[int, ...]) -> Tape:
        """The tape for one microbatch's forward pass through `owner`, which is layer `layer`."""
        tape = Tape(self.tracker, samples, layer)
        if not torch.is_grad_enabled():
            return tape
        return PlannedTape(tape, self.plan.layers[layer], owner, self._ledger)

    def count_kept(self) -> None:
        """Call after a forward pass through a chunk's layers, when they hold the most."""
        self._most_kept = max(self._most_kept, self._ledger.kept_bytes())

    def take_activation_bytes(self) -> int:
        """The most that the layers held for backward at once since the last call."""
        most, self._most_kept = self._most_kept, 0
        return most

    def check_replays(self, mesh: Mesh) -> None:
        """With `verify`, stop every rank if a replay on any of them differed."""
        if self._ledger.on_mismatch:
            raise_problems(
                f"--recompute-verify: {where} gave a different result when it was recomputed; "
                "on a GPU add --deterministic-mode, or else keep that op in the plan"
                for firsts in mesh.gather(self._mismatches[:1])
                for where in firsts
            )
