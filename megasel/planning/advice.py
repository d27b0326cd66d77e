"""What to tell a user whose run does not fit."""

from collections.abc import Iterator
from math import ceil

from megasel.config.run import Config
from megasel.config.sizes import format_size, size_argument
from megasel.errors import UserError
from megasel.planning.stage import Stage


def ways_to_save_memory(config: Config) -> Iterator[str]:
    parallel = config.parallel
    if config.run.micro_batch_size > 1:
        yield "a smaller --micro-batch-size"
    if not config.model.fused_attention:
        yield "--attention-backend fused"
    if not config.precision.mixed:
        yield "--bf16 (halves the activations)"
    if config.dp > 1 and not parallel.use_distributed_optimizer:
        yield "--use-distributed-optimizer"
    if parallel.tp > 1 and not parallel.sequence_parallel:
        yield "--sequence-parallel"
    if config.chunks_per_stage > 1:
        yield "dropping --num-layers-per-virtual-pipeline-stage"
    elif parallel.pp > 1 and parallel.pipeline_layer_split != "auto":
        yield "--pipeline-layer-split auto"
    yield "a larger --tensor-model-parallel-size or --pipeline-model-parallel-size"


def activation_budget_error(fraction: float, smallest: float) -> UserError:
    return UserError(
        f"--activation-budget {fraction:g} cannot be met, since each layer must keep its input; "
        f"the smallest that fits is {ceil(smallest * 1e4 + 1e-6) / 1e4:g}. To keep less, use "
        "--recompute-granularity uniform"
    )


def memory_budget_error(config: Config, budget: int, smallest: int, stage: Stage) -> UserError:
    weights = stage.memory.static(stage.elements)
    return UserError(
        f"--memory-budget {format_size(budget)} cannot be met; the smallest that fits is "
        f"{size_argument(smallest)}, of which master weights and optimizer state take "
        f"{format_size(weights)}. What else would help: {', '.join(ways_to_save_memory(config))}"
    )


def out_of_memory_error(config: Config, rank: int, detail: str) -> UserError:
    planning = "--recompute-granularity selective --memory-budget auto"
    if config.recompute.memory_budget is not None:
        planning = "a lower --memory-budget (is another process using the device?)"
    remedies = ", ".join([planning, *ways_to_save_memory(config)])
    return UserError(
        f"rank {rank} ran out of memory ({detail}). What would help: {remedies}. "
        "`megasel plan` with the same flags shows what each stage holds"
    )
