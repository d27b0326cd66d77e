"""What to tell a user whose run does not fit. Each remedy is planned before it is advised."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from megasel.config.flag import flag_name
from megasel.config.parallel import ParallelConfig
from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config
from megasel.costs.parts import ModelGraphs
from megasel.errors import UserError
from megasel.planning.job import make_planner, trace_key, trace_model
from megasel.planning.planner import MemoryBudgetError
from megasel.sizes import format_size, size_argument

# A remedy must save at least this share of the memory.
MIN_GAIN = 0.01
# No further remedy is tried after this much processor time, so that a refusal stays quick.
MAX_SECONDS = 4.0
# With this many pieces, a layer no longer peaks in its MLP.
MLP_PIECES = 8


class Remedy(NamedTuple):
    """A change of flags as the user is told it, and the config that results."""

    flags: str
    config: Config


class Advisor:
    """Compares settings by the smallest `--memory-budget` that each can meet."""

    def __init__(
        self, config: Config, vocab_size: int, device_type: str, graphs: ModelGraphs | None = None
    ) -> None:
        """Give the `graphs` of `config` if they are at hand, to save tracing it again."""
        self._config = replace(config, recompute=RecomputeConfig(memory_budget="auto"))
        self._given_recompute = config.recompute
        self._vocab_size = vocab_size
        self._device_type = device_type
        self._graphs = {_graphs_key(config): graphs} if graphs else {}

    @cached_property
    def smallest_budget(self) -> int:
        """The smallest budget that any plan meets, without changing another flag."""
        return self._smallest_budget(self._config)

    @cached_property
    def remedies(self) -> dict[str, int]:
        """Each change of flags that lowers the smallest budget, with that budget, best first."""
        deadline = time.thread_time() + MAX_SECONDS
        budgets: dict[str, int] = {}
        for remedy in valid_remedies(self._config):
            if time.thread_time() > deadline:
                break
            budget = self._smallest_budget(remedy.config)
            if budget < self.smallest_budget * (1 - MIN_GAIN):
                budgets[remedy.flags] = budget
        return {flags: budgets[flags] for flags in sorted(budgets, key=budgets.__getitem__)}

    def remedies_text(self) -> str:
        """Return the sentence that lists the `remedies`."""
        if not self.remedies:
            return "No change of flags that was tried needs less; shrink the model or --seq-length"
        listed = [f"{flags} ({size_argument(size)})" for flags, size in self.remedies.items()]
        return f"What else would help, each with its smallest budget: {'; '.join(listed)}"

    def recomputation_text(self, peak_bytes: int | None) -> str:
        """Return the sentence on what a budget can do. `peak_bytes` is the run's peak, if known."""
        smallest = size_argument(self.smallest_budget)
        if peak_bytes is not None and self.smallest_budget > peak_bytes * (1 - MIN_GAIN):
            return f"More recomputation would not help: the smallest budget is {smallest}"

        given = self._given_recompute
        flags = "--memory-budget auto"
        if given.memory_budget is not None:
            flags = "a lower --memory-budget"
        elif given.mode != "planner" and given != RecomputeConfig():
            flags = f"--recompute-granularity selective {flags}, and no other recompute flag"
        sentence = f"What would help: {flags}, with which the run needs as little as {smallest}"
        if peak_bytes is not None:
            sentence += f" instead of {format_size(peak_bytes)}"
        return sentence

    def after_out_of_memory(self, peak_bytes: int | None = None) -> str:
        """Return the advice for a run that has run out of memory."""
        return f"{self.recomputation_text(peak_bytes)}. {self.remedies_text()}"

    @contextmanager
    def on_refusal(self) -> Iterator[None]:
        """Add the remedies to the planner's refusal of a memory budget."""
        try:
            yield
        except MemoryBudgetError as error:
            raise UserError(f"{error}. {self.remedies_text()}") from None

    def _smallest_budget(self, config: Config) -> int:
        key = _graphs_key(config)
        if key not in self._graphs:
            self._graphs[key] = trace_model(config, self._vocab_size, self._device_type)
        return make_planner(config, self._graphs[key], self._device_type).smallest_budget().bytes


def _graphs_key(config: Config) -> tuple:
    """Return the cache key. These traces cover deferred gradients only if the schedule has them."""
    return trace_key(config), config.parallel.may_defer


def valid_remedies(config: Config) -> Iterator[Remedy]:
    """Yield the remedies that training would accept, and that keep the global batch size."""
    batch = config.global_batch_size
    batch_problems = len(config.batch_size_problems())
    for flags, changed in _possible_remedies(config):
        if changed == config:
            continue
        if changed.global_batch_size != batch:
            flags += f" with --global-batch-size {batch}"
            changed = _with(changed, "run", global_batch_size=batch)
        if any(changed.problems()) or len(changed.batch_size_problems()) > batch_problems:
            continue
        if changed.batch_sizes == config.batch_sizes:
            yield Remedy(flags, changed)


def _possible_remedies(config: Config) -> Iterator[Remedy]:
    """Yield every change that may save memory. Those that need no new trace come first."""
    yield from _sharding_remedies(config)
    yield from _pipeline_remedies(config)
    yield from _expert_remedies(config)
    yield from _layer_remedies(config)


def _sharding_remedies(config: Config) -> Iterator[Remedy]:
    if not config.has_replicas:
        return
    if not config.zero_stage:
        zero_1 = _with(config, "parallel", use_distributed_optimizer=True)
        yield Remedy("--use-distributed-optimizer", zero_1)
    zero_3 = _with(config, "parallel", data_parallel_sharding_strategy="optim_grads_params")
    yield Remedy("--data-parallel-sharding-strategy optim_grads_params", zero_3)


def _pipeline_remedies(config: Config) -> Iterator[Remedy]:
    parallel = config.parallel
    # These are the given flags that interleave the stages, or that set their numbers of layers.
    stage_flags = " and ".join(map(flag_name, parallel.stage_fields))
    defaults = {name: getattr(ParallelConfig, name) for name in parallel.stage_fields}
    without_stage_flags = _with(config, "parallel", **defaults)
    if config.chunks_per_stage > 1:
        yield Remedy(f"dropping {stage_flags}", without_stage_flags)
    elif parallel.pp > 1:
        flags = "--pipeline-layer-split auto"
        if stage_flags:
            flags += f" in place of {stage_flags}"
        yield Remedy(flags, _with(without_stage_flags, "parallel", pipeline_layer_split="auto"))

    flags, deeper = _doubled(config, "pipeline_model_parallel_size", parallel.pp, config.dp)
    if isinstance(parallel.pipeline_layer_split, tuple):
        flags += " with --pipeline-layer-split auto"
        deeper = _with(deeper, "parallel", pipeline_layer_split="auto")
    yield Remedy(flags, deeper)


def _expert_remedies(config: Config) -> Iterator[Remedy]:
    """Yield the change that halves the experts on a rank. It needs a trace of its own."""
    if config.model.num_experts:
        yield _doubled(
            config, "expert_model_parallel_size", config.parallel.ep, config.expert_replicas
        )


def _layer_remedies(config: Config) -> Iterator[Remedy]:
    """Yield the changes that shrink a layer's tensors. Each needs a trace of its own."""
    parallel = config.parallel
    if not config.model.fused_attention:
        yield Remedy("--attention-backend fused", _with(config, "model", attention_backend="fused"))
    yield Remedy("--micro-batch-size 1", _with(config, "run", micro_batch_size=1))
    pieces = max(MLP_PIECES, 2 * parallel.mlp_chunks_for_training)
    in_pieces = _with(config, "parallel", mlp_chunks_for_training=pieces)
    yield Remedy(f"--mlp-chunks-for-training {pieces}", in_pieces)
    if parallel.tp > 1:
        yield Remedy("--sequence-parallel", _with(config, "parallel", sequence_parallel=True))
    yield _doubled(config, "tensor_model_parallel_size", parallel.tp, config.dp)
    yield _doubled(config, "context_parallel_size", parallel.cp, config.dp)
    if not config.precision.mixed:
        flags = "--bf16 in place of --fp64" if config.precision.fp64 else "--bf16"
        yield Remedy(flags, _with(config, "precision", bf16=True, fp64=False))


def _doubled(config: Config, field: str, size: int, replicas: int) -> Remedy:
    """Double a parallel size. That takes more ranks, unless half of the `replicas` can go."""
    flags = f"{flag_name(field)} {2 * size}"
    changed = _with(config, "parallel", **{field: 2 * size})
    if replicas % 2 == 0:
        return Remedy(flags, changed)
    ranks = 2 * config.world_size
    return Remedy(f"{flags} on {ranks} ranks", replace(changed, world_size=ranks))


def _with(config: Config, section: str, **values: Any) -> Config:
    """Return `config` with these values in one of its sections."""
    return replace(config, **{section: replace(getattr(config, section), **values)})
