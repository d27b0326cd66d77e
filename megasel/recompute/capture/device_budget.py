"""Holding one device to a memory budget: predict the pass, drop what does not fit, and measure.

A `DeviceBudget` lasts for the whole run, and collects the profiles of measured passes. Each pass
gets a new `DevicePass`, which plans it, and a new `PassMeasurement`, which follows its memory.
`forecast` explains profiles, and the terms *kept* and *other* bytes.
"""

import math
import warnings
import weakref
from itertools import accumulate, zip_longest
from typing import NamedTuple

import torch

from megasel.recompute.capture.calls import Call
from megasel.recompute.capture.forecast import CallStats, Forecast, Profile
from megasel.recompute.capture.levels import TradeoffCurve
from megasel.recompute.capture.meter import CpuMeter, CudaMeter
from megasel.recompute.capture.plans import CallOptions, fastest_plan, lowest_peak
from megasel.recompute.solver import HEADROOM
from megasel.sizes import format_size, size_argument
from megasel.torch_private import retains_graph

# Differences up to this share, of a call's size or of the limit, are left to the headroom.
TOLERANCE = HEADROOM / 4
# A pass needs no profile of its own if it has at least this share of a measured pass's size.
SIMILAR_GROWTH = 0.95
MOST_PROFILES = 64
# Calls are not even recorded while the plain model takes at most this share of the limit.
AMPLE_MEMORY_SHARE = 0.5


class OptimizerBytes(NamedTuple):
    """What the optimizers' next step will allocate."""

    # The state that stays allocated afterwards.
    new_state: int = 0
    # The temporaries that the step takes while it runs.
    scratch: int = 0


class DeviceBudget:
    """One device's limit, and all that earlier passes have shown about its memory."""

    def __init__(self, device: torch.device, meter: CpuMeter | CudaMeter, limit: int) -> None:
        self.device = device
        self.meter = meter
        self.limit = limit
        # A forecast that is wrong by no more than this still counts as right.
        self.tolerance_bytes = TOLERANCE * limit
        # The highest peak of all steps so far.
        self.measured_peak = 0
        # The prediction for the latest pass that had a plan.
        self.predicted_peak: float | None = None
        self.profiles: list[Profile] = []
        # Whether a pass has ever exceeded the limit, for a reason that its forecast did not show.
        self.has_overrun = False
        # Whether the latest pass has had a backward pass with `retain_graph`.
        self.retains_graph = False

    def add_profile(self, profile: Profile, replaces: Profile | None) -> None:
        """Remember a measured pass, and forget the oldest ones if there are too many."""
        others = [other for other in self.profiles if other is not replaces]
        self.profiles = [*others, profile][-MOST_PROFILES:]

    def correct_profiles(self, used: Profile, excess: float, is_overrun: bool) -> None:
        """Raise the profile `used`, since a pass took `excess` more bytes than it forecast.

        No call's size has shown the reason. If the limit was exceeded, all profiles are raised.
        """
        self.has_overrun |= is_overrun
        self.profiles = [
            profile.raised_by(excess) if is_overrun or profile is used else profile
            for profile in self.profiles
        ]

    def is_close_enough(self, forecast: Forecast) -> bool:
        """Return whether the forecast's profile fits so well that this pass need not add one."""
        if forecast.growth > 1 + TOLERANCE:
            return False
        if self.has_overrun:
            return True  # A smaller pass may just be a lucky one, so it must not become a profile.
        difference = max(abs(forecast.extra_other_bytes), abs(forecast.extra_gradient_bytes))
        return forecast.growth >= SIMILAR_GROWTH and difference <= 2 * self.tolerance_bytes

    def check_optimizer_step(self) -> None:
        """Raise ValueError if the optimizer's step, which has just ended, exceeded the limit."""
        peak = self.meter.read(may_reset=False).peak_bytes
        self.measured_peak = max(self.measured_peak, peak)
        if peak > self.limit:
            raise self.refusal(peak, "The optimizer's step took that, with its state")

    def refusal(self, smallest_peak: float, remedy: str) -> ValueError:
        """Return the error for a limit that is below the smallest possible peak."""
        where = f" on {self.device}" if self.device.type == "cuda" else ""
        return ValueError(
            f"memory_budget={format_size(self.limit)} cannot be met{where}; the smallest that can "
            f"is {_budget_for(smallest_peak)}. {remedy}"
        )


def _budget_for(peak: float) -> str:
    """Return the `memory_budget` argument under which a plan may have this peak."""
    return size_argument(math.ceil(peak * (1 + HEADROOM)))


def _lowest_peak_of(profile: Profile, as_if_inexact: bool) -> float:
    """Return the lowest peak that a plan could give the measured pass."""
    options = []
    for call in profile.calls:
        may_slice = as_if_inexact or bool(call.head and call.head.may_be_sliced)
        options.append(CallOptions.like(call, growth=1, is_sliced=may_slice))
    return lowest_peak(options, profile.other_peaks)


class PassMeasurement:
    """Follows the memory of one pass on one device, and splits it into kept and other bytes."""

    def __init__(self, budget: DeviceBudget) -> None:
        self._budget = budget
        self._meter = budget.meter
        self.calls: list[Call] = []
        self.stats: list[CallStats] = []
        self.peak = 0
        # Whether the meter's peak is reset at every reading, so that the pass can become a profile.
        self.is_profiled = False
        # This becomes `Profile.other_peaks`. If the pass is not profiled, only the entry at the
        # pass's peak is right.
        self.other_peaks = [0.0]
        # By call: what its entry in `other_peaks` would be in backward if it had dropped nothing.
        self.peaks_if_kept: dict[Call, float] = {}
        # Entry n is what the first n calls keep together. It covers the calls that have returned.
        self.kept_totals = [0.0]
        # The calls from this index on have released what they kept, or have yet to return.
        self._holding_count = 0
        # The calls whose backward pass has begun to free what they kept.
        self._freed: set[Call] = set()
        self._calls_without_input: list[Call] = []

    def start_call(self, call: Call) -> None:
        """Note a call that is about to run."""
        if not self.calls:
            self._meter.start_pass(self._budget.limit)
        elif self.calls[-1].device == self._budget.device:
            self.stats[-1].droppable_bytes = self.calls[-1].droppable_bytes
        other_bytes = self.read_meter() - self.kept_totals[-1] + self._missing_input_bytes()
        self.calls.append(call)
        head = call.head if call.device == self._budget.device else None
        self.stats.append(CallStats(call.block, call.size, call.shape, other_bytes, head=head))

    def drop_input(self, call: Call) -> None:
        """Make a call drop its input, if that is on this device and can be dropped."""
        if call.device != self._budget.device or call.dropped_input:
            return
        call.drop_input()
        if call.dropped_input:
            self._calls_without_input.append(call)
            self.recount_kept()

    def finish_call(self) -> None:
        """Note that the latest call has returned, and has dropped what it had to."""
        self.recount_kept()
        self._holding_count = len(self.kept_totals) - 1
        self.other_peaks += [0.0] * (len(self.kept_totals) - len(self.other_peaks))

    def free_call(self, call: Call) -> None:
        """Note that backward has begun to free what the call kept."""
        self._freed.add(call)
        if self.is_profiled and call.rebuilder and call.device == self._budget.device:
            call.rebuilder.before_rebuild = weakref.WeakMethod(self.read_meter)
        while self._holding_count and self.has_released(self.calls[self._holding_count - 1]):
            self._holding_count -= 1

    def start_profiling(self) -> None:
        """Measure every peak from here on, and not only those above all earlier ones."""
        if not self.is_profiled:
            self.is_profiled = True
            self._meter.read(may_reset=True)

    def read_meter(self) -> int:
        """Enter the peak since the previous reading in `other_peaks`, and return the live bytes."""
        peak, live = self._meter.read(self.is_profiled)
        self.peak = max(self.peak, peak)
        self._budget.measured_peak = max(self._budget.measured_peak, peak)
        holding = self._holding_count
        other_bytes = peak - self.kept_totals[holding] + self._missing_input_bytes()
        if len(self._freed) > len(self.calls) - holding:
            # Of several forward passes, an earlier one has had its backward pass first.
            freed_early = self._freed.intersection(self.calls[:holding])
            other_bytes += sum(map(self.kept_by, freed_early))
        self.other_peaks[holding] = max(self.other_peaks[holding], other_bytes)
        if holding < len(self.calls) and self.calls[holding] in self._freed:
            self._note_peak_if_kept(self.calls[holding], other_bytes)
        return live

    def recount_kept(self) -> None:
        """Add up what the calls keep, after some of them have dropped tensors."""
        kept = [self.kept_by(call) for call in self.calls if call.has_returned]
        self.kept_totals = list(accumulate(kept, initial=0.0))
        # This reading is thrown away, so that what was just dropped is in no later peak.
        self._meter.read(self.is_profiled)

    def kept_by(self, call: Call) -> float:
        """Return the bytes that the call keeps on this device."""
        return call.kept_bytes if call.device == self._budget.device else 0

    def has_released(self, call: Call) -> bool:
        """Return whether backward has reached the call's tensors, or its graph is gone."""
        return call in self._freed or call.is_abandoned

    def _note_peak_if_kept(self, call: Call, other_bytes: float) -> None:
        """Note what this peak in the call's backward pass would be if it had dropped nothing.

        The tensors that it has yet to rebuild would then be in memory too.
        """
        if call.rebuilder and call.device == self._budget.device:
            still_dropped = call.curve.plain_bytes - call.kept_bytes - call.rebuilder.rebuilt_bytes
            peak = other_bytes + max(0, still_dropped)
            self.peaks_if_kept[call] = max(peak, self.peaks_if_kept.get(call, 0))

    def _missing_input_bytes(self) -> int:
        """Return the bytes that `kept_totals` counts, but that are not in memory at the moment."""
        calls = [call for call in self._calls_without_input if call not in self._freed]
        if self._budget.retains_graph:
            # An input that has been rebuilt by now may still have been missing at the peak.
            return sum(call.droppable_bytes for call in calls)
        return sum(call.missing_input_bytes for call in calls)


class PlannedCall(NamedTuple):
    """What a plan asks of a call that has yet to return."""

    # What the calls up to this one may keep together.
    allowance: float
    # Whether it must keep the least that it can, even if the allowance leaves room for more.
    keeps_least: bool
    drops_input: bool


class DevicePass:
    """Plans one pass on one device, and plans it again whenever it outgrows its forecast."""

    def __init__(self, budget: DeviceBudget, missing_gradient_bytes: int) -> None:
        """Start a pass. Its backward will allocate `missing_gradient_bytes` of new gradients."""
        self.budget = budget
        self._missing_gradient_bytes = missing_gradient_bytes
        self._measurement = PassMeasurement(budget)
        # A pass is likely to retain its graph if the previous one did.
        self._expects_retained_graph = budget.retains_graph
        budget.retains_graph = False
        self._forecast: Forecast | None = None
        # The calls from the latest one on, by their index in the forecast's profile.
        self._planned: dict[int, PlannedCall] = {}
        self._slices_logits = False
        # Whether there was no forecast at some point, so that every call keeps the least it can.
        self.keeps_minimum = False
        # The profile that this pass has added. A further backward pass replaces it.
        self._own_profile: Profile | None = None

    def has_ample_memory(self) -> bool:
        """Return whether the limit is so far away that the latest call needs no recording."""
        if self._forecast is None or self._measurement.is_profiled or self.budget.has_overrun:
            return False
        return self._forecast.plain_peak <= AMPLE_MEMORY_SHARE * self.budget.limit

    def start_call(self, call: Call) -> None:
        """Note a call that is about to run. The one before it can now drop its input."""
        measurement = self._measurement
        measurement.start_call(call)
        if len(measurement.calls) > 1:
            is_planned = self._forecast and self._planned[self._forecast.indices[-1]].drops_input
            if is_planned or self.keeps_minimum:
                measurement.drop_input(measurement.calls[-2])

    def needs_sliced_tokens(self) -> bool:
        """Return whether the pass might not fit unless its blocks run in slices.

        This is decided at the first call, since such blocks have other ops and need other profiles.
        """
        for forecast in self._possible_forecasts(self.budget.profiles):
            growth = max(1, forecast.growth)
            added = [growth * call.saved_by_slices for call in forecast.measured_calls]
            peaks = list(map(sum, zip(forecast.other_peaks, [*added, 0], strict=True)))
            options = self._options_under(forecast)
            if lowest_peak(options, peaks, drops_inputs=False) <= self._planned_limit:
                return False
        return True

    def before_call(self, call: Call) -> None:
        """Make a new plan, unless the call is the one that the forecast expects."""
        forecast = self._forecast
        index = forecast.profile.find_call(call.block, forecast.indices[-1]) if forecast else None
        if forecast and index is not None:
            forecast.indices.append(index)
        if not (forecast and index is not None and self._matches_forecast(forecast)):
            self._plan()
        if call.head and call.head.may_be_sliced and call.device == self.budget.device:
            call.head.is_sliced = self._slices_logits or self.keeps_minimum
            call.head.is_timed = self._measurement.is_profiled

    def after_call(self, call: Call) -> None:
        """Make the call keep what the plan allows, or make a new plan if it was not as forecast."""
        measurement = self._measurement
        measurement.read_meter()
        forecast = self._forecast
        is_here = call.device == self.budget.device
        if is_here and forecast and call.block.ranker and not call.ranking:
            # The call was not recorded, so it is taken to keep all that the forecast says.
            plain_bytes = forecast.curves_from(forecast.indices[-1])[0].plain_bytes
            call.curve = TradeoffCurve(plain_bytes, [plain_bytes])
            call.kept_bytes = plain_bytes
        measurement.stats[-1].curve = call.curve if is_here else TradeoffCurve()
        measurement.stats[-1].saved_by_slices = call.saved_by_slices if is_here else 0

        if forecast and not self._matches_forecast(forecast):
            self._plan()
        elif is_here and forecast:
            planned = self._planned[forecast.indices[-1]]
            room = planned.allowance - measurement.kept_totals[-1]
            call.keep_at_most(0 if planned.keeps_least else room, call.curve)
            if call.kept_bytes > room + self.budget.tolerance_bytes:
                self._plan()  # The call could not drop enough, so the others must.
        elif is_here:
            call.keep_at_most(0, call.curve)
        measurement.finish_call()

    def enter_backward(self, call: Call) -> None:
        """Note that backward has reached the call's output."""
        self._measurement.read_meter()
        if not retains_graph():
            self._measurement.free_call(call)
            return
        self.budget.retains_graph = True
        if self._forecast and not self._forecast.profile.retains_graph:
            # The forecast counts on kept bytes being freed as the gradients appear.
            self._keep_minimum()

    def end_backward(self, optimizer_bytes: OptimizerBytes, is_fully_recorded: bool) -> None:
        """Learn from the pass, and raise ValueError if no plan would fit it."""
        budget = self.budget
        measurement = self._measurement
        live_bytes = measurement.read_meter()
        # A call that has raised an exception has no entry in `other_peaks`.
        stats = measurement.stats[: len(measurement.other_peaks) - 1]
        if not stats:
            return
        other_peaks = list(measurement.other_peaks)
        slices_tokens = measurement.calls[0].slices_tokens
        profile = Profile(
            stats, other_peaks, self._missing_gradient_bytes, budget.retains_graph, slices_tokens
        )
        if is_fully_recorded:
            self._refuse_if_nothing_fits(profile, live_bytes, optimizer_bytes)
        is_overrun = measurement.peak > budget.limit
        if is_overrun:
            warnings.warn(
                f"megasel: a step took {format_size(measurement.peak)}, over its memory_budget, in "
                "a way that the model's sizes did not show; later steps leave room for that",
                stacklevel=1,
            )
        excess = measurement.peak - (budget.predicted_peak or 0)
        if self._forecast and excess > budget.tolerance_bytes:
            budget.correct_profiles(self._forecast.profile, excess, is_overrun)
        if measurement.is_profiled and is_fully_recorded:
            self._allow_for_other_plans(profile)
            budget.add_profile(profile, replaces=self._own_profile)
            self._own_profile = profile

    def _matches_forecast(self, forecast: Forecast) -> bool:
        """Return whether the latest call is no larger than the forecast says."""
        latest = self._measurement.stats[-1]
        measured = forecast.profile.calls[forecast.indices[-1]]
        if latest.growth_over(measured) > max(1, forecast.growth) * (1 + TOLERANCE):
            return False
        expected_other_bytes = forecast.scale(measured.other_bytes)
        return latest.other_bytes <= expected_other_bytes + self.budget.tolerance_bytes

    def _plan(self) -> None:
        """Choose a forecast for the calls so far, and make the pass fit the limit under it."""
        slices_tokens = self._measurement.calls[0].slices_tokens
        profiles = [profile for profile in self.budget.profiles if profile.suits(slices_tokens)]
        forecasts = self._possible_forecasts(profiles)
        if self.keeps_minimum or not forecasts:
            self._keep_minimum()
            return
        # Every forecast is an upper bound, so the lowest is the best.
        self._forecast = min(forecasts, key=lambda forecast: forecast.plain_peak)
        if not any(map(self.budget.is_close_enough, forecasts)):
            self._measurement.start_profiling()
        self._fit_to(self._forecast)

    def _possible_forecasts(self, profiles: list[Profile]) -> list[Forecast]:
        """Return a forecast from each of these profiles that has the calls so far."""
        forecasts = []
        for profile in profiles:
            forecast = profile.forecast(self._measurement.stats, self._missing_gradient_bytes)
            if forecast is not None:
                forecasts.append(forecast)
        if self._expects_retained_graph:
            return [each for each in forecasts if each.profile.retains_graph] or forecasts
        return forecasts

    @property
    def _planned_limit(self) -> float:
        return self.budget.limit / (1 + HEADROOM)

    def _options_under(self, forecast: Forecast) -> list[CallOptions]:
        """Return what each call can still save, from the first call to the forecast's last."""
        growth = max(1, forecast.growth)
        calls = self._measurement.calls
        options = []
        for call, measured in zip_longest(calls, forecast.measured_calls):
            if call is None or not call.has_returned:
                is_open = measured.head and measured.head.may_be_sliced
                options.append(CallOptions.like(measured, growth, None if is_open else False))
            elif call.device != self.budget.device:
                options.append(CallOptions(TradeoffCurve()))
            else:
                like = CallOptions.like(measured, growth, bool(call.head and call.head.is_sliced))
                # Only the next call shows whether the latest one can drop its input.
                is_latest = call is calls[-1]
                own = like._replace(
                    curve=call.current_curve(stays_open=True),
                    droppable_bytes=like.droppable_bytes if is_latest else call.droppable_bytes,
                    has_dropped_input=call.dropped_input is not None,
                )
                options.append(own)
        return options

    def _fit_to(self, forecast: Forecast) -> None:
        """Make the calls that have returned drop enough, and set the allowances of the others."""
        options = self._options_under(forecast)
        plan = fastest_plan(options, forecast.other_peaks, self._planned_limit)
        calls = self._measurement.calls
        returned = [call for call in calls if call.has_returned]
        for index, call in enumerate(returned):
            if call.device == self.budget.device:
                call.keep_at_most(plan.kept_bytes[index], options[index].curve)
            if plan.drops_input[index]:
                self._measurement.drop_input(call)

        # No allowance exceeds a later limit, even if the forecast does not fit. Such a forecast may
        # be too high, and the calls must not fill the difference.
        limits = [self._planned_limit - peak for peak in plan.other_peaks]
        lowest_limits_ahead = list(accumulate(reversed(limits[1:]), min))[::-1]
        allowances = list(map(min, accumulate(plan.kept_bytes), lowest_limits_ahead))
        planned = list(map(PlannedCall, allowances, plan.keeps_least, plan.drops_input))
        # From the latest call on, the plan's calls are consecutive ones of the profile.
        self._planned = dict(enumerate(planned[len(calls) - 1 :], start=forecast.indices[-1]))
        self._slices_logits = plan.slices_logits
        self.budget.predicted_peak = plan.peak
        self._measurement.recount_kept()

    def _keep_minimum(self) -> None:
        """Go on without a forecast: every call keeps the least that it can, and is measured."""
        self._forecast = None
        self._measurement.start_profiling()
        if not self.keeps_minimum:
            self.keeps_minimum = True
            for call in self._measurement.calls:
                if call.has_returned and call.device == self.budget.device:
                    call.keep_minimum()
                    self._measurement.drop_input(call)
            self._measurement.recount_kept()

    def _refuse_if_nothing_fits(
        self, profile: Profile, live_bytes: int, optimizer_bytes: OptimizerBytes
    ) -> None:
        """Raise ValueError if no plan would fit both this pass and the optimizer's step."""
        measurement = self._measurement
        least_kept = [curve.least_bytes for curve in profile.curves]
        pass_peak = min(measurement.peak, _lowest_peak_of(profile, as_if_inexact=False))
        pass_peak += optimizer_bytes.new_state
        # Calls that still hold their tensors could have kept this much less under a tighter plan.
        avoidable_bytes = 0.0
        for call, least_bytes in zip(measurement.calls, least_kept, strict=False):
            if not measurement.has_released(call):
                avoidable_bytes += measurement.kept_by(call) - least_bytes
        optimizer_peak = (
            live_bytes - avoidable_bytes + optimizer_bytes.new_state + optimizer_bytes.scratch
        )
        smallest_peak = max(pass_peak, optimizer_peak)
        if smallest_peak <= self.budget.limit:
            return
        remedy = "A smaller batch or shorter sequences would need less"
        # Under gradient accumulation, all gradients exist from the start of a pass.
        accumulation_peak = pass_peak + self._missing_gradient_bytes
        if accumulation_peak > smallest_peak * (1 + HEADROOM):
            remedy += f", and gradient accumulation up to {_budget_for(accumulation_peak)}"
        if any(call.head and call.head.was_read_whole for call in profile.calls):
            remedy = f"This step has read all of the logits at once, which takes memory. {remedy}"
        inexact_peak = _lowest_peak_of(profile, as_if_inexact=True) + optimizer_bytes.new_state
        inexact_peak = max(inexact_peak, optimizer_peak)
        if inexact_peak * (1 + HEADROOM) < smallest_peak:
            remedy = (
                "With exact=False, which changes the order of some sums, "
                f"{_budget_for(inexact_peak)} is enough. {remedy}"
            )
        raise self.budget.refusal(smallest_peak, remedy)

    def _allow_for_other_plans(self, profile: Profile) -> None:
        """Raise the profile's peaks to what the calls' backward passes could take at other levels.

        A call may rebuild its parts one after another, and so never hold them all at once. Another
        plan cannot rely on that. It happens even at the last level if the parts are parallel, as
        attention and the MLP are in GPT-J.
        """
        calls = self._measurement.calls
        most_also_dropped = 0.0
        for index, (call, curve) in enumerate(zip(calls, profile.curves, strict=False)):
            kept = self._measurement.kept_by(call)
            dropped = curve.plain_bytes - kept
            could_also_drop = kept - curve.least_bytes
            most_also_dropped = max(most_also_dropped, could_also_drop)
            peak_if_kept = self._measurement.peaks_if_kept.get(call, 0)
            extra_if_kept = peak_if_kept - profile.other_peaks[index]
            reserve = max(0, min(could_also_drop, dropped), extra_if_kept)
            profile.other_peaks[index] += reserve
            if could_also_drop <= 0:
                profile.calls[index].reserve_for_other_levels = reserve
        if profile.retains_graph:
            # No call frees what it keeps, so what one of them rebuilds comes on top of all that.
            profile.other_peaks[-1] += most_also_dropped
