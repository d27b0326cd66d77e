"""The ways to lay a job out on its ranks, as flags to append to its command.

A layout is built up in three steps: `grids`, then `shardings`, then `pipelines`. Only
`Config.problems` says which layouts are valid, so the trainer accepts all that come out.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import gcd, inf, isqrt
from typing import Any, NamedTuple

from megasel.config.flag import as_typed
from megasel.config.layer_split import CHUNKS_PER_STAGE_FIELD
from megasel.config.parallel import SCHEDULES, SHARDINGS, STAGE_FIELDS
from megasel.config.run import Config

# The names of the config fields that a search sets.
TP = "tensor_model_parallel_size"
SEQUENCE_PARALLEL = "sequence_parallel"
CP = "context_parallel_size"
PP = "pipeline_model_parallel_size"
EP = "expert_model_parallel_size"
ETP = "expert_tensor_parallel_size"
MICRO_BATCH = "micro_batch_size"
SHARDING = "data_parallel_sharding_strategy"
SCHEDULE = "pipeline_schedule"
SPLIT = "pipeline_layer_split"
GRID_FIELDS = (TP, SEQUENCE_PARALLEL, CP, PP, EP, ETP, MICRO_BATCH)
SEARCHED = (*GRID_FIELDS, SHARDING, SCHEDULE, SPLIT, *STAGE_FIELDS)
# These flags are spelled out even at their defaults, since a reader looks for them.
ALWAYS_SHOWN = (TP, PP, MICRO_BATCH)
# The sections of a `Config` that hold the fields which a layout sets.
SECTIONS = ("parallel", "run", "recompute")
# Most layouts share a trace with this many samples. They have no more tokens on a rank than it has,
# and a larger trace would be slower to use.
SHARED_TRACE_SAMPLES = 16

# Values of config fields, by the fields' names.
Values = Mapping[str, Any]


class Grid(NamedTuple):
    """The sizes that tell the rows of a ranking apart. The data-parallel size follows from them."""

    tp: int
    cp: int
    pp: int
    ep: int
    micro_batch_size: int


@dataclass(frozen=True, eq=False)
class ParallelLayout:
    """The user's config, with some of its fields set to other values."""

    # What the user's flags say.
    base: Config
    # The fields that must keep the user's values.
    fixed: frozenset[str]
    # The fields that this layout has set.
    values: Values = field(default_factory=dict)

    @classmethod
    def of(
        cls, config: Config, keeps_flags: bool = True, device_bytes: float = inf
    ) -> "ParallelLayout":
        """Return the layout that all others start from.

        It pins the global batch size, and lets the planner choose the recomputation unless the
        flags choose it. With `keeps_flags`, whatever the user gave stays fixed.
        """
        fixed: set[str] = set()
        if keeps_flags:
            fixed.update(config.given)
            if config.parallel.use_distributed_optimizer:
                fixed.add(SHARDING)
        if config.parallel.pipeline_schedule == "auto":
            fixed.discard(SCHEDULE)
        recompute = config.recompute
        if recompute.recompute_plan:
            # A plan file is made for one microbatch size.
            fixed.add(MICRO_BATCH)

        values: dict[str, Any] = {}
        if not (config.run.global_batch_size or config.run.step_batch_size_schedule):
            values["global_batch_size"] = config.global_batch_size
        has_no_flags = recompute.mode == "none" and not recompute.recompute_granularity
        if (has_no_flags or recompute.mode == "planner") and not recompute.memory_budget:
            values["memory_budget"] = "auto"
        # A budget above the device's memory would give plans that do not fit.
        if isinstance(recompute.memory_budget, int) and recompute.memory_budget > device_bytes:
            values["memory_budget"] = "auto"
        return cls(config, frozenset(fixed), values)

    @cached_property
    def config(self) -> Config:
        """The user's config with this layout's values."""
        sections = {}
        for name in SECTIONS:
            section = getattr(self.base, name)
            values = {key: value for key, value in self.values.items() if key in vars(section)}
            if values:
                sections[name] = replace(section, **values)
        return replace(self.base, **sections)

    @cached_property
    def changes(self) -> Values:
        """The values that differ from the user's config."""
        return {
            name: value for name, value in self.values.items() if value != self._base_value(name)
        }

    @cached_property
    def grid(self) -> Grid:
        parallel = self.config.parallel
        size = self.config.run.micro_batch_size
        return Grid(parallel.tp, parallel.cp, parallel.pp, parallel.ep, size)

    @property
    def flags(self) -> list[str]:
        """The words to append to the user's command."""
        shown = (set(ALWAYS_SHOWN) - self.base.given) | set(self.changes)
        typed = [as_typed(name, value) for name, value in self.values.items() if name in shown]
        return " ".join(typed).split()

    @property
    def fixed_by_user(self) -> list[str]:
        """The fields that a search would set, if the user had not given them."""
        given = self.fixed & self.base.given
        return [name for name in (*SEARCHED, "use_distributed_optimizer") if name in given]

    @cached_property
    def problems(self) -> list[str]:
        """Why this layout cannot be used. It is valid if there are none."""
        config = self.config
        problems = [*config.problems(), *config.batch_size_problems()]
        if config.run.decrease_batch_size_if_needed:
            # Layouts with different batch sizes would be different runs.
            exact = replace(config, run=replace(config.run, decrease_batch_size_if_needed=False))
            problems += exact.batch_size_problems()
        return problems

    def on_ranks(self, world_size: int) -> "ParallelLayout":
        return replace(self, base=replace(self.base, world_size=world_size))

    def grids(self) -> Iterator["ParallelLayout"]:
        """Yield a layout for each `Grid`, with and without sequence parallelism.

        Any experts are cut by tensor parallelism in one layout, and whole in another. Some of the
        layouts are invalid.
        """
        world_size = self.base.world_size
        model = self.base.model
        head_divisors = _divisors(gcd(world_size, model.num_attention_heads))
        depths = [size for size in _divisors(world_size) if size <= model.num_layers]
        batch = self.config.global_batch_size
        batch_divisors = _divisors(batch)
        for tp, cp, pp in product(
            self._options(TP, head_divisors),
            self._options(CP, head_divisors),
            self._options(PP, depths),
        ):
            dp, spare_ranks = divmod(world_size, tp * cp * pp)
            if spare_ranks:
                continue
            on_or_off = [False, True] if tp > 1 else [self._base_value(SEQUENCE_PARALLEL)]
            # If no size divides the batch, one invalid layout remains to say what is wrong.
            sizes = [size for size in batch_divisors if batch % (size * dp) == 0] or [1]
            for is_on, size, experts in product(
                self._options(SEQUENCE_PARALLEL, on_or_off),
                self._options(MICRO_BATCH, sizes),
                self._expert_divisions(tp, stage_ranks=world_size // pp),
            ):
                values = {TP: tp, SEQUENCE_PARALLEL: is_on, CP: cp, PP: pp}
                yield self._with({**values, **experts, MICRO_BATCH: size})

    def _expert_divisions(self, tp: int, stage_ranks: int) -> Iterator[Values]:
        """Yield each way in which a stage's ranks can divide the experts. A dense model has one."""
        experts = self.base.model.num_experts
        if not experts:
            yield {}
            return
        # Without its flag, the expert-tensor-parallel size is the tensor-parallel size.
        uncut = [1] if tp > 1 else []
        for etp in self._options(ETP, [tp if self._base_value(ETP) else None, *uncut]):
            most = gcd(experts, max(1, stage_ranks // (etp or tp)))
            for ep in self._options(EP, _divisors(most)):
                yield {EP: ep, ETP: etp}

    def shardings(self) -> list["ParallelLayout"]:
        """Return this grid with each valid sharding strategy."""
        if not self.config.has_replicas:
            return self._valid([{}])
        return self._valid({SHARDING: name} for name in self._options(SHARDING, SHARDINGS))

    def pipelines(self) -> list["ParallelLayout"]:
        """Return this layout with each valid schedule and division of the layers.

        These layouts are complete.
        """
        parallel = self.config.parallel
        if parallel.pp == 1:
            return [self]
        divisions: list[dict[str, Any]] = [{}, {SPLIT: "auto"}]
        divisions += parallel.interleavings(self.base.model.num_layers)
        options = []
        for schedule in self._options(SCHEDULE, SCHEDULES):
            for division in divisions:
                is_interleaved = CHUNKS_PER_STAGE_FIELD in division
                if self.fixed.isdisjoint(division) and (schedule == "1f1b" or not is_interleaved):
                    options.append({SCHEDULE: schedule} | division)
        return self._valid(options)

    def closest_to_valid(self) -> "ParallelLayout":
        """Return the first grid without problems, or else the one with the fewest."""
        invalid = []
        for layout in self.grids():
            if not layout.problems:
                return layout
            invalid.append(layout)
        return min(invalid, key=lambda layout: len(layout.problems), default=self)

    def larger_stand_in(self) -> "ParallelLayout":
        """Return a layout to trace in place of this one, with no fewer tokens on each rank.

        It has the same tensor and expert ranks and no context ranks, and need not be valid.
        """
        config = self.config
        samples = config.global_batch_size
        if config.run.micro_batch_size <= SHARED_TRACE_SAMPLES * config.parallel.cp:
            samples = min(samples, SHARED_TRACE_SAMPLES)
        return self._with({CP: 1, PP: 1, MICRO_BATCH: samples})

    def smaller_stand_in(self) -> "ParallelLayout":
        """Return a layout to trace in place of this one, with no more samples in a microbatch.

        It has the same tensor, context and expert ranks, and need not be valid.
        """
        config = self.config
        # This is the largest microbatch without a pipeline, which is likely to be traced anyway.
        samples = max(1, config.global_batch_size // (config.dp * config.parallel.pp))
        if samples > config.run.micro_batch_size:
            samples = 1
        return self._with({MICRO_BATCH: samples})

    def _valid(self, options: Iterable[Values]) -> list["ParallelLayout"]:
        return [layout for layout in map(self._with, options) if not layout.problems]

    def _with(self, values: Values) -> "ParallelLayout":
        return ParallelLayout(self.base, self.fixed, {**self.values, **values})

    def _options(self, name: str, values: Iterable[Any]) -> Iterable[Any]:
        """Return the values to try for a field: `values`, unless the user has fixed it."""
        return [self._base_value(name)] if name in self.fixed else values

    def _base_value(self, name: str) -> Any:
        for section_name in SECTIONS:
            fields = vars(getattr(self.base, section_name))
            if name in fields:
                return fields[name]
        raise KeyError(name)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small]
    return sorted({*small, *large})
