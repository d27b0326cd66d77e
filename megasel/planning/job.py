"""From a job's flags to its graphs and its planner.

The planner, the simulator and the memory model take only what they need, and never see a `Config`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

from megasel.config.layer_split import ACCOUNT_FOR_FIELDS, CHUNKS_PER_STAGE_FIELD
from megasel.config.parallel import SCHEDULES, ParallelConfig
from megasel.config.run import Config
from megasel.costs.machine import (
    CONTEXT,
    DATA,
    EXPERT,
    EXPERT_DATA,
    TENSOR,
    UNTIMED,
    Machine,
    Rates,
)
from megasel.costs.parts import ModelGraphs, trace_parts, tracing_kernels
from megasel.device.kernels import compute_dtype, master_dtype
from megasel.model.context import ModelContext
from megasel.parallel.fsdp import ZeroPolicy
from megasel.parallel.group import StandInGroup
from megasel.pipeline.schedule import Schedule
from megasel.planning.auto import DEFAULT_SCHEDULE, AutoPlanner
from megasel.planning.plan_file import EXPERTS_KEY, write_plan
from megasel.planning.planner import Planner
from megasel.planning.prediction import Prediction
from megasel.planning.simulator import Simulator
from megasel.planning.weight_memory import Replicas, WeightMemory
from megasel.recompute.allocations import Allocations
from megasel.recompute.tape.meta_cache import MetaCache
from megasel.recompute.work import Event

# On Hopper, the forward and the backward thread each take 32 MiB for cuBLAS and 1 MiB for cuBLASLt.
CUDA_WORKSPACE_BYTES = 66 << 20
# The part of the model that each --account-for-*-in-pipeline-split flag counts as a layer.
ACCOUNTED_PARTS = dict(zip(ACCOUNT_FOR_FIELDS, ("embedding", "loss"), strict=True))


def trace_model(
    config: Config, vocab_size: int, device_type: str, any_schedule: bool = False
) -> ModelGraphs:
    """Return the sizes and FLOPs on one rank of a run. No device of that type need be at hand.

    With `any_schedule`, the graphs also serve schedules that defer the weight gradients, whichever
    schedule the flags name.
    """
    events: list[Event] = []
    like_gloo = device_type == "cpu"
    tensor = StandInGroup(config.parallel.tp, like_gloo=like_gloo, name=TENSOR, events=events)
    context_group = StandInGroup(
        config.parallel.cp, like_gloo=like_gloo, name=CONTEXT, events=events
    )
    experts = StandInGroup(config.expert_ranks, like_gloo=like_gloo, name=EXPERT, events=events)
    allocations = Allocations(events)
    kernels = tracing_kernels(allocations, device_type, config.run.deterministic_mode)
    context = ModelContext.of(config, vocab_size, tensor, context_group, kernels, experts)
    with MetaCache():
        return trace_parts(context, allocations, any_schedule or config.parallel.may_defer)


def trace_key(config: Config) -> tuple:
    """Return what a trace depends on. Jobs with equal keys can share a trace for any schedule."""
    parallel = config.parallel
    return (
        config.model,
        config.loss,
        config.data.sft,
        config.run.micro_batch_size,
        config.run.deterministic_mode,
        config.precision.dtype_name,
        parallel.tp,
        parallel.shards_sequence,
        parallel.cp,
        parallel.mlp_chunks_for_training,
        config.expert_ranks,
        parallel.etp if config.model.num_experts else 1,
    )


def rates_of(config: Config, machine: Machine) -> Rates:
    """Place the job's ranks on `machine`."""
    parallel = config.parallel
    return Rates(
        machine,
        pp=parallel.pp,
        dp=config.dp,
        cp=parallel.cp,
        tp=parallel.tp,
        expert_ranks=config.expert_ranks,
        zero_stage=config.zero_stage,
    )


def weight_memory_of(config: Config, device_type: str) -> WeightMemory:
    """Return the memory model of the job's weights, gradients and optimizer state."""
    master_itemsize = master_dtype(config.precision).itemsize
    return WeightMemory(
        compute_itemsize=compute_dtype(config.precision).itemsize,
        master_itemsize=master_itemsize,
        uses_fsdp=config.uses_fsdp,
        replicas=(
            Replicas(DATA, config.replicas, config.optimizer_shards),
            Replicas(EXPERT_DATA, config.expert_replicas, config.expert_optimizer_shards),
        ),
        on_cpu=device_type == "cpu",
        reduce_itemsize=2 if config.reduces_in_bf16 else master_itemsize,
        policy=ZeroPolicy.for_stage(config.zero_stage, config.recompute.layers_per_replay),
    )


def pipeline_schedule(config: Config, microbatches: int) -> Schedule:
    """Return the schedule of an iteration with this number of microbatches."""
    schedule = Schedule.of(config.parallel, config.model.num_layers, microbatches)
    return replace(schedule, gathers_once=config.uses_fsdp and config.zero_stage < 2)


def make_planner(
    config: Config,
    graphs: ModelGraphs,
    device_type: str,
    memory_budget: int | None = None,
    rates: Rates = UNTIMED,
    microbatches: int | None = None,
) -> Planner:
    """Return a planner for all of the run's batch sizes, or for one number of `microbatches`."""

    def planner_for(config: Config, simulates_splits: bool) -> Planner:
        return Planner(
            simulator=_simulator(config, graphs, device_type, rates, microbatches),
            recompute=config.recompute,
            memory_budget=memory_budget,
            split=config.parallel.layer_split(config.model.num_layers),
            shape=plan_shape(config),
            simulates_splits=simulates_splits,
        )

    if config.parallel.pipeline_schedule != "auto" or config.parallel.pp == 1:
        return planner_for(config, simulates_splits=config.parallel.may_defer)

    schedules: dict[str, Planner | str] = {}
    for name, parallel in _named_schedules(config):
        named = replace(config, parallel=parallel)
        # A ramp may have batch sizes that do not divide into an interleaved pipeline's rounds.
        suits_batches = len(named.batch_size_problems()) <= len(config.batch_size_problems())
        if name == DEFAULT_SCHEDULE or (suits_batches and not any(named.problems())):
            schedules[name] = planner_for(named, simulates_splits=True)
        elif name in SCHEDULES:
            schedules[name] = "cannot run with these flags"
    return AutoPlanner(**vars(schedules[DEFAULT_SCHEDULE]), schedules=schedules)


class _NamedSchedule(NamedTuple):
    name: str
    parallel: ParallelConfig


def _named_schedules(config: Config) -> Iterator[_NamedSchedule]:
    """Yield what a user could name in the place of `--pipeline-schedule auto`, simplest first."""
    parallel = config.parallel
    split = parallel.pipeline_layer_split
    if not (split or parallel.stage_fields or config.recompute.recompute_plan):
        split = "auto"
    for name in SCHEDULES:
        named = replace(parallel, pipeline_schedule=cast(Any, name), pipeline_layer_split=split)
        yield _NamedSchedule(name, named)

    plain = replace(parallel, pipeline_schedule="1f1b", pipeline_layer_split=None)
    for fields in parallel.interleavings(config.model.num_layers):
        label = f"1f1b x{fields[CHUNKS_PER_STAGE_FIELD]}"
        counted_ends = [
            ACCOUNTED_PARTS[field] for field in fields if field != CHUNKS_PER_STAGE_FIELD
        ]
        if counted_ends:
            label += f" (counting the {' and the '.join(counted_ends)})"
        yield _NamedSchedule(label, replace(plain, **fields))


def _simulator(
    config: Config, graphs: ModelGraphs, device_type: str, rates: Rates, microbatches: int | None
) -> Simulator:
    counts = [microbatches] if microbatches else config.microbatch_counts
    return Simulator(
        graphs=graphs,
        schedule=pipeline_schedule(config, microbatches or config.microbatches),
        memory=weight_memory_of(config, device_type),
        is_tied=config.model.tied_embeddings,
        overhead_bytes=_overhead_bytes(config, device_type, max(counts)),
        rates=rates,
        other_schedules=tuple(pipeline_schedule(config, count) for count in counts),
    )


def _overhead_bytes(config: Config, device_type: str, microbatches: int) -> int:
    """Return what a device holds besides weights and activations."""
    model = config.model
    local_length = model.seq_length // config.parallel.cp
    positions = model.seq_length if config.loss.reset_position_ids else local_length
    rotary_tables = config.chunks_per_stage * (2 if model.window_rotary_base else 1)
    element_bytes = master_dtype(config.precision).itemsize
    rotary_bytes = rotary_tables * positions * model.rotary_size * element_bytes
    if device_type != "cuda":
        return rotary_bytes
    # A GPU also holds the iteration's inputs, labels, positions and labelled tokens, in int64.
    tokens = local_length * config.run.micro_batch_size * microbatches
    tensors = 2 + config.loss.reset_position_ids + config.data.sft
    return rotary_bytes + 8 * tokens * tensors + CUDA_WORKSPACE_BYTES


def plan_shape(config: Config) -> dict[str, object]:
    """Return the flags that a plan file is made for. It may be used in another parallel layout."""
    model = config.model
    shape: dict[str, object] = {
        "num-layers": model.num_layers,
        "hidden-size": model.hidden_size,
        "ffn-hidden-size": model.ffn_size,
        "num-attention-heads": model.num_attention_heads,
        "num-query-groups": model.query_groups,
        "kv-channels": model.head_size,
        "swiglu": model.swiglu,
        "attention-backend": "fused" if model.fused_attention else "unfused",
        "seq-length": model.seq_length,
        "micro-batch-size": config.run.micro_batch_size,
    }
    if model.num_experts:
        shape |= {
            EXPERTS_KEY: model.num_experts,
            "moe-router-topk": model.moe_router_topk,
            "moe-ffn-hidden-size": model.expert_size,
            "moe-shared-expert-intermediate-size": model.moe_shared_expert_intermediate_size,
            # A pattern has many spellings, so this is always the whole list.
            "moe-layer-freq": f"[{','.join(str(int(each)) for each in model.expert_layers)}]",
        }
    return shape


def save_plan(config: Config, prediction: Prediction) -> None:
    """Write the plan to a file, if the flags ask for that."""
    path = config.recompute.save_recompute_plan
    if path:
        ops = prediction.graphs.op_names
        write_plan(path, prediction.plan, ops, plan_shape(config), config.parallel.pp)
