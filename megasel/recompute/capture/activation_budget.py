"""Keeping at most a share of what the blocks would keep without megasel."""

import math
from itertools import accumulate
from typing import Any

from megasel.recompute.capture.calls import Budget, Call
from megasel.recompute.capture.levels import OpRanker, TradeoffCurve, divide_budget
from megasel.recompute.capture.recording import Recording

# Once a budget has been met, a batch for which it cannot be met may exceed it by this much.
TOLERANCE = 0.02
# Two calls are alike only if their plain bytes differ by at most this share.
SIZE_TOLERANCE = 0.03


class ActivationBudget(Budget):
    """Each call drops enough to bring all calls so far within the share.

    A pass therefore meets the budget however many calls it has, and whatever their sizes are.
    Passes keep the least that they can until one has shown that the budget can be met.
    """

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share
        self._has_been_met = False
        # By call: the share that the calls up to it may keep. Where blocks differ, the early ones
        # may have to leave room for later ones. Calls beyond this list have the whole `share`.
        self._shares_by_call: list[float] = []
        # The totals of the calls so far in this pass.
        self._plain_bytes = 0.0
        self._kept_bytes = 0.0
        # The latest call of each kind of block in this pass. A kind is known by its ranker.
        self._latest_of_kind: dict[OpRanker | None, Call] = {}

    def start_pass(self, first: Call) -> None:
        self.keeps_minimum = not self._has_been_met
        self._plain_bytes = 0
        self._kept_bytes = 0
        self._latest_of_kind = {}

    def before_call(self, call: Call) -> bool:
        """Give the call the template of the previous one of its kind, if the two were alike."""
        block = call.block
        call.makes_template = block.is_like_next
        previous = self._latest_of_kind.get(block.ranker)
        # The last call of a kind is recorded in full, so that it can make up for the others.
        may_use_template = block.is_like_previous and block.is_like_next
        if may_use_template and previous and previous.template and call.shape == previous.shape:
            call.template = previous.template
            call.ranking = previous.ranking
            call.signature = previous.signature
            expected = previous.template.curve
            call.partial_level = expected.level_within(self._allowance(expected.plain_bytes))
        return True

    def after_call(self, call: Call, recording: Recording, output: Any) -> None:
        curve = call.current_curve(stays_open=False)
        call.curve = curve
        self._compare_with_previous(call)
        if call.template is None:
            call.make_template(recording)
        else:
            full = call.template.curve
            if call.block.is_like_previous:
                # A partial recording misses some bytes, such as those of a key-value cache.
                curve = curve.raised_by(max(0, full.plain_bytes - curve.plain_bytes))
            # The next pass is planned with what a full recording could have dropped.
            call.curve = full.scaled(curve.plain_bytes / (full.plain_bytes or 1))
        call.keep_at_most(self._allowance(curve.plain_bytes), curve)
        self._plain_bytes += curve.plain_bytes
        self._kept_bytes += call.kept_bytes
        recording.close()

    def end_backward(self) -> None:
        curves = [call.curve for call in self.calls]
        least_bytes = min(self._kept_bytes, sum(curve.least_bytes for curve in curves))
        least_share = least_bytes / (self._plain_bytes or 1)
        tolerance = TOLERANCE if self._has_been_met else 0
        if least_share > self.share + tolerance:
            raise ValueError(
                f"activation_budget={self.share:g} cannot be met, since "
                f"{self._reason_for_refusal(least_share)}; the smallest that can is "
                f"{math.ceil(least_share * 1e3) / 1e3:g}"
            )
        self._has_been_met = True
        is_uniform = len({call.ranking for call in self.calls}) == 1
        was_exceeded = self._kept_bytes > self.share * self._plain_bytes
        self._shares_by_call = self._plan_shares(curves) if was_exceeded or not is_uniform else []

    def _allowance(self, plain_bytes: int) -> float:
        """Return what the latest call may keep, if it would keep `plain_bytes` without megasel."""
        if self.keeps_minimum:
            return 0
        index = len(self.calls) - 1
        share = self._shares_by_call[index] if index < len(self._shares_by_call) else self.share
        return share * (self._plain_bytes + plain_bytes) - self._kept_bytes

    def _plan_shares(self, curves: list[TradeoffCurve]) -> list[float]:
        """Return the share up to each call but the last, in the fastest plan for the whole pass."""
        limits = [math.inf] * (len(curves) - 1) + [self.share * self._plain_bytes]
        kept_totals = accumulate(divide_budget(curves, limits))
        plain_totals = accumulate(curve.plain_bytes for curve in curves)
        shares = []
        for kept, plain in zip(kept_totals, plain_totals, strict=True):
            # The extra byte keeps rounding from pushing a call past its planned level.
            shares.append(min(self.share, (kept + 1) / (plain or 1)))
        return shares[:-1]

    def _compare_with_previous(self, call: Call) -> None:
        """Note whether the call is like the previous one of its kind, for the next pass."""
        previous = self._latest_of_kind.get(call.block.ranker)
        if previous is not None:
            size_difference = abs(call.curve.plain_bytes - previous.curve.plain_bytes)
            is_alike = (
                size_difference <= SIZE_TOLERANCE * call.curve.plain_bytes
                and call.shape == previous.shape
                and call.signature == previous.signature
            )
            call.block.is_like_previous = is_alike
            previous.block.is_like_next = is_alike
        self._latest_of_kind[call.block.ranker] = call

    def _reason_for_refusal(self, least_share: float) -> str:
        """Return the most likely reason why the blocks cannot keep less than `least_share`."""
        shared_share = sum(call.shared_bytes for call in self.calls) / self._plain_bytes
        if shared_share > least_share - self.share:
            return (
                f"{shared_share:.0%} of the blocks' bytes are also held by something else, such as "
                "a key-value cache (use_cache=True) or a hook"
            )
        if any(call.block.audit.uses_streams for call in self.calls):
            return "a block that uses CUDA streams of its own must keep everything"
        if least_share > 0.99:
            return "the blocks keep nothing that can be recomputed (is their own checkpointing on?)"
        return "each block must keep its input, and whatever cannot be recomputed"
