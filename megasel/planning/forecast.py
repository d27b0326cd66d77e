"""What a run will hold and how long its steps will take, worked out in one process."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config
from megasel.device.kernels import choose_device
from megasel.device.memory import less_margin, usable_bytes
from megasel.model.flops import flops_per_sample
from megasel.planning.advice import Advisor
from megasel.planning.builder import StageBuilder
from megasel.planning.estimate import StageEstimate
from megasel.planning.hardware import Hardware, peak_flops_of
from megasel.planning.local_machine import match_launcher_threads, measure_rates, time_locally
from megasel.planning.outlook import Outlook, make_outlook
from megasel.planning.parts import trace_model
from megasel.planning.planner import HEADROOM, Planner
from megasel.planning.rates import Rates, step_seconds, with_estimated_times

ALTERNATIVES = {
    "none": RecomputeConfig(),
    "core_attn": RecomputeConfig("selective", recompute_modules=("core_attn",)),
    "full": RecomputeConfig("full"),
}
CURVE_POINTS = 12


@dataclass(frozen=True)
class Scenario:
    stages: list[StageEstimate]
    step_seconds: float
    mfu: float

    @property
    def peak_bytes(self) -> int:
        return max(stage.peak_bytes for stage in self.stages)


class Forecast:
    def __init__(self, config: Config, vocab_size: int, hardware: Hardware | None) -> None:
        """Without `hardware`, this machine is measured."""
        self.config, self.hardware = config, hardware
        self._model_flops = flops_per_sample(config.model, vocab_size) * config.global_batch_size
        if hardware:
            self.device_type, self._rates = "cuda", Rates.of(hardware, config)
            graphs = trace_model(config, vocab_size, self.device_type)
            graphs, self.was_timed = with_estimated_times(graphs, self._rates, False), False
            usable, self.peak_flops = less_margin(hardware.memory_bytes), hardware.flops
        else:
            device = choose_device(config.parallel.distributed_backend, local_rank=0)
            match_launcher_threads(config.world_size)
            self.device_type, self._rates = device.type, measure_rates(config, device)
            usable = usable_bytes(device, config.world_size)
            graphs = trace_model(config, vocab_size, self.device_type)
            graphs, self.was_timed = time_locally(
                config, vocab_size, graphs, self._rates, device, usable
            )
            self.peak_flops = peak_flops_of(device) or self._rates.flops
        self._builder = StageBuilder(config, graphs, self.device_type)
        self.advisor = Advisor(config, vocab_size, self.device_type, graphs)
        budget = config.recompute.memory_budget
        self._budget = usable if budget == "auto" else budget
        # A budget says what the user has; but on named hardware it cannot add memory.
        self.available_bytes = self._budget or usable
        if hardware:
            self.available_bytes = min(self.available_bytes, hardware.memory_bytes)

    @cached_property
    def outlook(self) -> Outlook:
        planner = Planner(self.config, self._builder, self._budget)
        with self.advisor.on_refusal():
            return make_outlook(planner, planner.plan())

    @cached_property
    def chosen(self) -> Scenario:
        return self._scenario(self.outlook.stages)

    @cached_property
    def alternatives(self) -> dict[str, Scenario]:
        return {name: self._planned(self._planner(r, None)) for name, r in ALTERNATIVES.items()}

    def fits(self, peak_bytes: int) -> bool:
        return peak_bytes * (1 + HEADROOM) <= self.available_bytes

    def curve(self) -> list[Scenario]:
        """The planner's answers, from the smallest budget to one where everything fits."""
        largest = self.alternatives["none"].peak_bytes * (1 + HEADROOM) + 1
        planner = self._planner(RecomputeConfig("selective", memory_budget="auto"), int(largest))
        smallest, _ = planner.smallest_budget()
        budgets = np.linspace(smallest, max(largest, smallest), CURVE_POINTS)
        return [self._planned(planner.within(int(budget))) for budget in budgets]

    def _planner(self, recompute: RecomputeConfig, budget: int | None) -> Planner:
        return Planner(dataclasses.replace(self.config, recompute=recompute), self._builder, budget)

    def _planned(self, planner: Planner) -> Scenario:
        return self._scenario(self._builder.estimate(planner.plan()))

    def _scenario(self, stages: list[StageEstimate]) -> Scenario:
        seconds = step_seconds(self._builder, stages, self._rates)
        mfu = self._model_flops / seconds / self.config.world_size / self.peak_flops
        return Scenario(stages, seconds, mfu)
