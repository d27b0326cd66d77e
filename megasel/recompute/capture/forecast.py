"""Predicting the memory of a running pass on one device, from passes that were measured.

The live bytes have two parts. The *kept* bytes are what the calls hold for backward, and a plan
controls them. The *other* bytes are everything else: weights, gradients, optimizer state, logits
and temporaries. A dropped input counts as kept, so that a profile serves plans that drop other
inputs. A `Profile` has the other bytes of a measured pass, and a `Forecast` scales them to
the pass that is running.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from megasel.recompute.capture.calls import Block
from megasel.recompute.capture.head.layer import HeadCall
from megasel.recompute.capture.levels import TradeoffCurve


@dataclass
class CallStats:
    """The sizes of a call, as one device sees them. A call on another device keeps nothing here."""

    block: Block
    # The `Call`'s size and shape.
    size: int
    shape: Sequence[int]
    # The other bytes when the call started.
    other_bytes: float
    # This is None until the call has returned.
    curve: TradeoffCurve | None = None
    # These are the `Call`'s, if it is on this device.
    head: HeadCall | None = None
    droppable_bytes: int = 0
    saved_by_slices: int = 0
    # The part of the call's entry in `Profile.other_peaks` that was added to the measured peak. Its
    # backward pass can need that only if it keeps more than the least that it can.
    reserve_for_other_levels: float = 0

    def growth_over(self, measured: "CallStats") -> float:
        """Return by what factor this call is larger than `measured`, as far as that is known."""
        growth = (self.size + 1) / (measured.size + 1)
        if self.shape != measured.shape:
            # The same number of tokens takes more in attention if they come in longer rows.
            for length, measured_length in zip(self.shape, measured.shape, strict=False):
                if length != measured_length:
                    growth = max(growth, length / (measured_length or 1))
        if self.curve and measured.curve and self.curve.plain_bytes:
            growth = max(growth, self.curve.plain_bytes / (measured.curve.plain_bytes + 1))
        return growth


@dataclass
class Profile:
    """A measured pass."""

    calls: list[CallStats]
    # Entry n is the peak of the other bytes while exactly the first n calls held what they kept.
    # That covers the next call's forward and backward. The last entry covers the loss.
    other_peaks: list[float]
    # The bytes of the weights' gradients that did not exist when the pass started.
    missing_gradient_bytes: int
    # Whether one of its backward passes had `retain_graph`.
    retains_graph: bool
    # Whether its blocks were told to run their tokenwise parts in slices.
    slices_tokens: bool

    @cached_property
    def curves(self) -> list[TradeoffCurve]:
        return [call.curve or TradeoffCurve() for call in self.calls]

    @cached_property
    def plain_peak(self) -> float:
        """The most that the pass would take if no call dropped anything, and with whole logits."""
        heads = [call.head for call in self.calls if call.head]
        logit_bytes = sum(head.logit_bytes for head in heads if head.is_sliced)
        kept_bytes = [curve.kept_bytes[0] for curve in self.curves]
        return peak_of(self.other_peaks, kept_bytes) + logit_bytes

    def suits(self, slices_tokens: bool) -> bool:
        """Return whether it can forecast a pass whose blocks do or do not run in slices."""
        if slices_tokens:
            return self.slices_tokens
        return not any(call.saved_by_slices for call in self.calls)

    def raised_by(self, excess: float) -> "Profile":
        """Return the profile with `excess` more other bytes throughout."""
        return replace(self, other_peaks=[peak + excess for peak in self.other_peaks])

    def find_call(self, block: Block, after: int) -> int | None:
        """Return the index of the block's next call after the index `after`, if there is one.

        It need not be the very next index, since a pass may skip blocks, as LayerDrop does.
        """
        for index in range(after + 1, len(self.calls)):
            if self.calls[index].block is block:
                return index
        return None

    def forecast(
        self, calls: Sequence[CallStats], missing_gradient_bytes: int
    ) -> "Forecast | None":
        """Return a forecast for a pass that starts with `calls`, or None if they do not match."""
        indices: list[int] = []
        growth = 0.0
        extra_other_bytes = -math.inf
        for call in calls:
            index = self.find_call(call.block, after=indices[-1] if indices else -1)
            if index is None:
                return None
            indices.append(index)
            measured = self.calls[index]
            growth = max(growth, call.growth_over(measured))
            extra_other_bytes = max(extra_other_bytes, call.other_bytes - measured.other_bytes)
        # A kind of block is known by its ranker.
        seen_kinds = {call.block.ranker for call in calls if call.curve}
        seen_kinds.add(calls[0].block.ranker)
        unseen_indices = {
            index
            for index, measured in enumerate(self.calls)
            if measured.block.ranker and measured.block.ranker not in seen_kinds
        }
        extra_gradient_bytes = missing_gradient_bytes - self.missing_gradient_bytes
        return Forecast(
            self, indices, growth, extra_other_bytes, extra_gradient_bytes, unseen_indices
        )


class Forecast(NamedTuple):
    """An upper bound for the running pass, made from one profile.

    Whatever the measured pass allocated is taken to grow as much as any call has grown, and nothing
    is taken to shrink. Input sizes that recur get a profile of their own.
    """

    profile: Profile
    # For each call so far: the index of the same call in the profile.
    indices: list[int]
    # The largest factor by which a call has grown over the profile's.
    growth: float
    # The most by which the other bytes at the start of a call have exceeded the profile's.
    extra_other_bytes: float
    # How many more bytes of gradients backward will allocate.
    extra_gradient_bytes: int
    # The profile's calls of the kinds of block that this pass has not yet seen. They may grow with
    # the square of the length, as the first attention layer of a recurrent model does.
    unseen_indices: set[int]

    def scale(self, measured_bytes: float, power: int = 1) -> float:
        """Return what a figure of the profile comes to in the running pass.

        Only what the measured pass allocated grows, by `growth` to the given power.
        """
        allocated = max(0, measured_bytes - self.profile.calls[0].other_bytes)
        extra = max(0, self.extra_other_bytes) + max(0, self.extra_gradient_bytes)
        return measured_bytes + extra + allocated * max(0, self.growth**power - 1)

    @property
    def plain_peak(self) -> float:
        return self.scale(self.profile.plain_peak)

    @property
    def other_peaks(self) -> list[float]:
        """The profile's `other_peaks`, scaled, for the calls so far and those still to come."""
        measured = self.profile.other_peaks
        indices = [*self.indices, *range(self.indices[-1] + 1, len(measured))]
        return [
            self.scale(measured[index], power=2 if index in self.unseen_indices else 1)
            for index in indices
        ]

    @property
    def measured_calls(self) -> list[CallStats]:
        """The profile's calls that stand for the calls so far, and for those still to come."""
        calls = self.profile.calls
        return [*(calls[index] for index in self.indices), *calls[self.indices[-1] + 1 :]]

    def curves_from(self, index: int) -> list[TradeoffCurve]:
        """Return the predicted curves of the profile's calls from this index on."""
        curves = self.profile.curves[index:]
        return [curve.scaled(self.growth) for curve in curves] if self.growth > 1 else curves


def peak_of(other_peaks: Sequence[float], kept_bytes: Sequence[float]) -> float:
    """Return the peak of a pass in which each call keeps its entry of `kept_bytes`."""
    kept_totals = accumulate(kept_bytes, initial=0)
    return max(map(sum, zip(other_peaks, kept_totals, strict=True)))
