"""Choosing the fastest way for one pass to stay under a limit on one device.

A plan has three parts: the level of each call, whether the logits are sliced, and how many blocks
drop their inputs. The first two are weighed against each other by their measured times. A dropped
input costs a block's whole forward pass, more for each byte than any level, so it comes last.
"""

from collections.abc import Sequence
from itertools import accumulate, compress
from typing import NamedTuple

from megasel.recompute.capture.forecast import CallStats, peak_of
from megasel.recompute.capture.inputs import saved_by_dropping
from megasel.recompute.capture.levels import TradeoffCurve, divide_budget
from megasel.recompute.solver import HEADROOM


class CallOptions(NamedTuple):
    """All the ways in which one call can save memory."""

    curve: TradeoffCurve
    # The bytes of its input, if that can be dropped, and whether it has been.
    droppable_bytes: float = 0
    has_dropped_input: bool = False
    # The part of its backward pass's peak that it does not need if it keeps the least that it can.
    reserve_for_other_levels: float = 0
    # For the output layer: how the peaks from this call on differ from the measured ones, with
    # whole logits and with sliced ones, and the time that slices add.
    change_if_whole: float = 0
    change_if_sliced: float = 0
    slicing_seconds: float = 0

    @classmethod
    def like(cls, measured: CallStats, growth: float, is_sliced: bool | None) -> "CallOptions":
        """Return the options of a call that is `growth` times as large as a measured one.

        `is_sliced` says how its logits are, or is None if a plan may choose that.
        """
        curve = measured.curve or TradeoffCurve()
        options = cls(
            curve.scaled(growth) if growth > 1 else curve,
            droppable_bytes=measured.droppable_bytes * growth,
            reserve_for_other_levels=measured.reserve_for_other_levels * growth,
        )
        head = measured.head
        if head is None:
            return options
        if_whole = head.logit_bytes * growth if head.is_sliced else 0
        if_sliced = 0 if head.is_sliced else -head.saved_by_slices * growth
        if is_sliced is not None:
            if_whole = if_sliced = if_sliced if is_sliced else if_whole
        matmul_seconds = head.seconds_per_byte * head.logit_bytes * growth
        return options._replace(
            change_if_whole=if_whole,
            change_if_sliced=if_sliced,
            slicing_seconds=matmul_seconds * head.slicing_matmuls,
        )


class PassPlan(NamedTuple):
    """A plan for all calls of a pass."""

    # By call: the bytes that it keeps, with its input counted, and whether it drops that input.
    kept_bytes: list[float]
    drops_input: list[bool]
    # By call: whether its own backward pass fits only if it keeps the least that it can.
    keeps_least: list[bool]
    slices_logits: bool
    # Entry n is the peak of all that is not kept, while the first n calls hold what they keep.
    other_peaks: list[float]
    seconds: float

    @property
    def peak(self) -> float:
        return peak_of(self.other_peaks, self.kept_bytes)


def fastest_plan(
    calls: Sequence[CallOptions], other_peaks: Sequence[float], limit: float
) -> PassPlan:
    """Return the fastest plan under the limit, or else the one with the lowest peak.

    The limit must leave `HEADROOM` below the budget.
    """
    plans = [_plan_with(calls, other_peaks, limit, slices_logits=False)]
    if any(call.change_if_sliced < call.change_if_whole for call in calls):
        plans.append(_plan_with(calls, other_peaks, limit, slices_logits=True))
    return min(plans, key=lambda plan: (max(limit, plan.peak), sum(plan.drops_input), plan.seconds))


def lowest_peak(
    calls: Sequence[CallOptions], other_peaks: Sequence[float], drops_inputs: bool = True
) -> float:
    """Return the lowest peak that any plan has."""
    drops = [drops_inputs and call.droppable_bytes > 0 for call in calls]
    peaks = _other_peaks_under(calls, other_peaks, drops, slices_logits=True)
    return _peak_if_all_keep_least(calls, peaks)


def _peak_if_all_keep_least(calls: Sequence[CallOptions], other_peaks: Sequence[float]) -> float:
    """Return the peak if every call keeps the least that it can."""
    reserves = [*(call.reserve_for_other_levels for call in calls), 0]
    peaks = [peak - reserve for peak, reserve in zip(other_peaks, reserves, strict=True)]
    return peak_of(peaks, [call.curve.least_bytes for call in calls])


def _plan_with(
    calls: Sequence[CallOptions], other_peaks: Sequence[float], limit: float, slices_logits: bool
) -> PassPlan:
    """Return the fastest plan with this choice for the logits."""
    drops = [call.has_dropped_input for call in calls]
    peaks = _other_peaks_under(calls, other_peaks, drops, slices_logits)
    # If some moment needs a part of the headroom whatever the plan, the others may use as much.
    input_limit = min(max(limit, lowest_peak(calls, other_peaks)), limit * (1 + HEADROOM))
    # The earliest inputs go first, since they would be held for the longest.
    for index, call in enumerate(calls):
        if call.droppable_bytes and _peak_if_all_keep_least(calls, peaks) > input_limit:
            drops[index] = True
            peaks = _other_peaks_under(calls, other_peaks, drops, slices_logits)

    # If a call's backward pass does not fit even when the earlier calls keep the least they can,
    # the call must keep the least too. It then needs no reserve for other levels.
    curves = [call.curve for call in calls]
    least_before = list(accumulate((curve.least_bytes for curve in curves), initial=0))
    keeps_least = [least_before[index] + peaks[index] > limit for index in range(len(calls))]
    for index in compress(range(len(calls)), keeps_least):
        curves[index] = TradeoffCurve(kept_bytes=[curves[index].least_bytes])
        peaks[index] -= calls[index].reserve_for_other_levels
    # The first n calls may keep `limit - peaks[n]` together.
    kept = divide_budget(curves, [limit - peak for peak in peaks[1:]])

    seconds = sum(call.curve.seconds_within(size) for call, size in zip(calls, kept, strict=True))
    if slices_logits:
        seconds += sum(call.slicing_seconds for call in calls)
    return PassPlan(kept, drops, keeps_least, slices_logits, peaks, seconds)


def _other_peaks_under(
    calls: Sequence[CallOptions],
    other_peaks: Sequence[float],
    drops: Sequence[bool],
    slices_logits: bool,
) -> list[float]:
    """Return the measured peaks as they are with these inputs dropped, and with these logits."""
    dropped = [call.droppable_bytes * drop for call, drop in zip(calls, drops, strict=True)]
    changes = [call.change_if_sliced if slices_logits else call.change_if_whole for call in calls]
    terms = zip(other_peaks, accumulate([*changes, 0]), saved_by_dropping(dropped), strict=True)
    return [peak + change - saved for peak, change, saved in terms]
