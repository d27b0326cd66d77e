"""`megasel plan`: predictions for a job that is not running, worked out in one process."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config
from megasel.model.flops import flops_per_sample
from megasel.planning.planner import MemoryBudgetError, Planner
from megasel.planning.prediction import Prediction
from megasel.planning.target import Target
from megasel.recompute.solver import HEADROOM
from megasel.search.advice import Advisor
from megasel.search.parameters import count_parameters

# The fixed settings that every plan is shown beside.
ALTERNATIVES = {
    "none": RecomputeConfig(),
    "core_attn": RecomputeConfig("selective", recompute_modules=("core_attn",)),
    "full": RecomputeConfig("full"),
}
CURVE_POINTS = 12
SECONDS_PER_DAY = 24 * 3600


class DryRun:
    """All that `megasel plan` reports about one layout."""

    def __init__(self, config: Config, target: Target, chosen: Prediction | None = None) -> None:
        """Plan `config`, unless its prediction is already given as `chosen`."""
        self.config = config
        self.hardware = target.hardware
        self.device = target.device
        self.device_type = target.device_type
        self.machine = target.machine
        self.peak_flops = target.peak_flops
        self.vocab_size = target.vocab_size
        self._target = target
        self._planner = target.planner(config)
        parameters = count_parameters(config, target.vocab_size)
        self.parameters = parameters.total
        self.active_parameters = parameters.active
        self.was_timed = target.timed(config) is not None
        self.available_bytes = target.available_bytes(config)
        self.advisor = Advisor(config, target.vocab_size, target.device_type, target.traced(config))
        # Why the memory budget cannot be met. `chosen` is then the plan that needs the least.
        self.refusal: str | None = None
        try:
            self.chosen = chosen or self._planner.predict()
        except MemoryBudgetError as error:
            self.refusal = f"{error}. {self.advisor.remedies_text()}"
            planner = self._memory_only_planner
            self.chosen = planner.within(planner.smallest_budget().bytes).predict()

    @property
    def device_name(self) -> str:
        return self.hardware.name if self.hardware else f"this machine ({self.device_type})"

    @property
    def tokens(self) -> int:
        """The tokens of the whole run."""
        return self.config.samples_at_end * self.config.model.seq_length

    @property
    def tokens_per_second(self) -> float:
        config = self.config
        return config.global_batch_size * config.model.seq_length / self.chosen.step_seconds

    @property
    def days(self) -> float:
        """The length of the whole run, without evaluating, saving or restarting."""
        return self.tokens / self.tokens_per_second / SECONDS_PER_DAY

    @property
    def gpu_hours(self) -> float:
        return 24 * self.days * self.config.world_size

    @cached_property
    def alternatives(self) -> dict[str, Prediction]:
        """The prediction for each of ALTERNATIVES, in the same layout."""
        return {
            name: replace(self._planner, recompute=flags, memory_budget=None).predict()
            for name, flags in ALTERNATIVES.items()
        }

    def curve(self) -> list[Prediction]:
        """Return the best plans, from the smallest budget to one that needs no recomputation."""
        planner = self._memory_only_planner
        smallest = planner.smallest_budget().bytes
        largest = max(self.alternatives["none"].peak_bytes) * (1 + HEADROOM) + 1
        budgets = np.linspace(smallest, max(largest, smallest), CURVE_POINTS)
        return [planner.within(int(budget)).predict() for budget in budgets]

    def fits(self, peak_bytes: int) -> bool:
        return self._target.fits(self.config, peak_bytes)

    def mfu(self, prediction: Prediction) -> float:
        """Return the model FLOPs utilization. Recomputed FLOPs do not count."""
        config = self.config
        flops = flops_per_sample(config.model, self.vocab_size) * config.global_batch_size
        return flops / config.world_size / prediction.step_seconds / self.peak_flops

    @property
    def _memory_only_planner(self) -> Planner:
        """A planner that ignores the recompute flags. Give it a budget with `within`."""
        return replace(self._planner, recompute=RecomputeConfig(memory_budget="auto"))
