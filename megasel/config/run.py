"""`Config`, which holds all the flags of a training run and what follows from them together."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from megasel.config.checkpoint import CheckpointConfig, ExitConfig
from megasel.config.data import DataConfig, TokenizerConfig, data_problems
from megasel.config.experts import expert_problems
from megasel.config.flag import flag_name
from megasel.config.logs import LoggingConfig, ProfileConfig, WandbConfig
from megasel.config.model import ModelConfig
from megasel.config.parallel import SHARDINGS, ParallelConfig
from megasel.config.recompute import RecomputeConfig
from megasel.config.schedules import BatchSizes, BatchStep
from megasel.config.training import (
    DEFAULT_TRAIN_ITERS,
    LossConfig,
    OptimizerConfig,
    PrecisionConfig,
    RunConfig,
)


class Limit(NamedTuple):
    """The largest value of a quantity that follows from several flags, and how to lower it."""

    maximum: int
    remedy: str


# No real run comes near these. Refusing a larger one at once spares the user a hang or a crash.
TOTAL_LIMITS = {
    "microbatches per rank and iteration": Limit(
        1 << 16, "lower --global-batch-size, or raise --micro-batch-size or the number of ranks"
    ),
    "microbatches times pipeline chunks": Limit(
        1 << 21, "lower --global-batch-size or --pipeline-model-parallel-size"
    ),
    "tokens in a microbatch": Limit(1 << 26, "lower --micro-batch-size or --seq-length"),
    "training tokens": Limit(10**18, "lower --train-iters or --train-samples"),
    "validation tokens": Limit(10**18, "lower --eval-iters, or raise --eval-interval"),
}


@dataclass(frozen=True)
class Config:
    """The groups of flags of a training run, where the run resumes, and where each flag came from.

    A run may take several jobs, each of which resumes from the checkpoint of the one before.
    """

    model: ModelConfig = field(default_factory=ModelConfig)
    recompute: RecomputeConfig = field(default_factory=RecomputeConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    run: RunConfig = field(default_factory=RunConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    exit: ExitConfig = field(default_factory=ExitConfig)

    world_size: int = 1

    # The iterations done and the samples consumed before this job.
    resumed_iterations: int = 0
    resumed_samples: int = 0
    # The part of `sample_offset` that does not move the end of the learning rate's decay. Only a
    # run that changed its batch size under checkpoint format 1 has such a part.
    unscheduled_samples: int = 0

    # The samples in one pass over the training data, once a run in epochs has opened that.
    samples_per_epoch: int | None = None

    # The fields that count as set by the user. One flag may imply another, which is then added.
    # A checkpoint may show that the run has always ignored one, which is then removed.
    given: frozenset[str] = frozenset()
    # The fields that the command line and its config files set, without those adjustments.
    in_command: frozenset[str] = frozenset()
    # The model's and the tokenizer's fields whose defaults the checkpoint in --load has replaced.
    inherited_model_fields: tuple[str, ...] = ()
    # The other fields whose defaults that checkpoint has replaced.
    inherited_run_fields: tuple[str, ...] = ()
    # The flags that were given and are ignored, by their names on the command line.
    ignored_flags: tuple[str, ...] = ()

    def flag_values(self) -> dict[str, Any]:
        """Return the values of all flags by field name, in the order in which they are declared."""
        values = {}
        for group in config_groups():
            values.update(vars(getattr(self, group)))
        return values

    def with_flag_values(self, values: Mapping[str, Any]) -> "Config":
        """Return the flags with these values, whichever groups they belong to."""
        groups = {}
        for group_name in config_groups():
            group = getattr(self, group_name)
            changes = {name: value for name, value in values.items() if name in vars(group)}
            groups[group_name] = replace(group, **changes)
        return replace(self, **groups)

    # The layout

    @property
    def dp(self) -> int:
        """The data-parallel size."""
        return max(1, self.world_size // self.parallel.model_ranks)

    @property
    def replicas(self) -> int:
        """The number of data and context ranks, which all compute with the same weights."""
        return self.dp * self.parallel.cp

    @property
    def expert_ranks(self) -> int:
        """The size of a group that divides the experts. It is 1 for a dense model."""
        return self.parallel.expert_ranks if self.model.num_experts else 1

    @property
    def expert_replicas(self) -> int:
        """The number of ranks that compute with the same experts. It is 1 for a dense model."""
        if not self.model.num_experts:
            return 1
        return max(1, self.replicas * self.parallel.tp // self.expert_ranks)

    @property
    def has_replicas(self) -> bool:
        """Whether any weights have copies on several ranks, whose gradients FSDP2 averages."""
        return self.replicas > 1 or self.expert_replicas > 1

    @property
    def chunks_per_stage(self) -> int:
        return self.parallel.chunks_per_stage(self.model.num_layers)

    @property
    def uses_fsdp(self) -> bool:
        """Whether the run needs FSDP2, for data parallelism or for mixed precision.

        Without either, FSDP2 would only add a copy of the weights.
        """
        return self.has_replicas or self.precision.mixed

    @property
    def reduces_in_bf16(self) -> bool:
        """Whether --grad-reduce-in-bf16 takes effect."""
        return self.precision.grad_reduce_in_bf16 and self.precision.bf16 and self.has_replicas

    @property
    def zero_stage(self) -> int:
        """What the replicas divide: 1 is the optimizer's state, 2 adds gradients, 3 weights."""
        if not self.has_replicas:
            return 0
        stage = SHARDINGS.index(self.parallel.data_parallel_sharding_strategy)
        return max(stage, 1) if self.parallel.use_distributed_optimizer else stage

    @property
    def optimizer_shards(self) -> int:
        """The number of ranks that divide the optimizer's state."""
        return self.replicas if self.zero_stage else 1

    @property
    def expert_optimizer_shards(self) -> int:
        """The number of ranks that divide the optimizer's state of the same experts."""
        return self.expert_replicas if self.zero_stage else 1

    # The batch size

    @cached_property
    def batch_sizes(self) -> BatchSizes:
        """The global batch size throughout the run, rounded to suit the layout where allowed."""
        unit = self._batch_size_unit
        # Any number of ranks may evaluate a checkpoint, so a size that comes from it is rounded up.
        size_fields = {"global_batch_size", "step_batch_size_schedule"}
        rounds_up = self.run.skip_train and not size_fields.isdisjoint(self.inherited_run_fields)
        steps = []
        for threshold, size in self._requested_batch_steps():
            if self.run.decrease_batch_size_if_needed and size > unit:
                size -= size % unit
            if rounds_up and size % unit:
                size += unit - size % unit
            steps.append(BatchStep(threshold, size))
        return BatchSizes(tuple(steps))

    def _requested_batch_steps(self) -> tuple[BatchStep, ...]:
        """Return the batch sizes that the flags ask for. An invalid ramp is left out."""
        schedule = self.run.step_batch_size_schedule
        if schedule:
            seq_length = self.model.seq_length
            return tuple(BatchStep(tokens // seq_length, size) for tokens, size in schedule)
        ramp = self.run.rampup_batch_size
        if ramp and not ramp.problem(self._requested_batch_size):
            return ramp.steps(self._requested_batch_size)
        return (BatchStep(0, self._requested_batch_size),)

    @property
    def _batch_size_unit(self) -> int:
        """One microbatch for each data-parallel rank. A global batch must be a multiple of it."""
        return self.run.micro_batch_size * self.dp

    @property
    def _requested_batch_size(self) -> int:
        return self.run.global_batch_size or self._batch_size_unit

    @property
    def global_batch_size(self) -> int:
        """The final global batch size. Evaluation uses it throughout the run."""
        return self.batch_sizes.final

    @property
    def microbatches(self) -> int:
        """The microbatches per iteration on one rank, at the final global batch size."""
        return self.microbatches_in(self.global_batch_size)

    def microbatches_in(self, batch_size: int) -> int:
        """Return the microbatches that one rank runs for a global batch of this size."""
        return batch_size // self._batch_size_unit

    @property
    def microbatch_counts(self) -> list[int]:
        """The microbatches per rank at each batch size that is to come and suits this layout."""
        sizes = self.batch_sizes.since(self.resumed_samples)
        return [self.microbatches_in(size) for size in sizes if not self._batch_size_problem(size)]

    # The run's length

    @property
    def train_epochs(self) -> float | None:
        """The run's length in epochs, or None if it has a length in iterations or samples."""
        if self.run.train_iters or self.run.train_samples:
            return None
        return self.run.train_epochs or (1 if self.data.sft else None)

    @cached_property
    def train_iters(self) -> int:
        """The number of the run's last iteration, which counts those of earlier jobs too.

        A run in epochs has the default length until `samples_per_epoch` is known.
        """
        samples = self.run.train_samples
        if self.train_epochs and self.samples_per_epoch:
            # The exact decimal keeps 1.1 epochs of 10 samples from being 12.
            samples = math.ceil(Decimal(str(self.train_epochs)) * self.samples_per_epoch)
        if not samples:
            return self.run.train_iters or DEFAULT_TRAIN_ITERS
        remaining = self.batch_sizes.batches_within(self.resumed_samples, samples)
        # Megatron drops a partial last batch, except under a step schedule, where it completes it.
        # An epoch's last batch is completed too, so that no sample is left out.
        if self.run.step_batch_size_schedule or self.train_epochs:
            consumed = self.batch_sizes.after(self.resumed_samples, remaining)
            if consumed < samples:
                remaining += 1
        return self.resumed_iterations + remaining

    @property
    def samples_at_end(self) -> int:
        """The samples that the run will have consumed after its last iteration."""
        remaining = self.train_iters - self.resumed_iterations
        return self.batch_sizes.after(self.resumed_samples, remaining)

    @property
    def sample_offset(self) -> int:
        """How many more samples the run consumes because earlier jobs had other batch sizes."""
        return self.samples_at_end - self.batch_sizes.after(0, self.train_iters)

    @property
    def train_samples(self) -> int:
        """The size of the training dataset. It is Megatron's, unless the run consumes more."""
        in_whole_batches = self.train_iters * self.global_batch_size + self.sample_offset
        count = self.run.train_samples or in_whole_batches
        if self.run.step_batch_size_schedule:
            return max(count, self.samples_at_end)
        return count

    @property
    def valid_samples(self) -> int:
        """The size of the validation dataset."""
        if self.data.full_validation:
            return 1  # Any count above 0 then gives all samples, even with --eval-iters 0.
        evaluations = self.train_iters // self.run.eval_interval + 1
        return evaluations * self.run.eval_iters * self.global_batch_size

    # Checks

    def problems(self) -> Iterator[str]:
        """Yield every problem of the flags. Each says which of its flags a checkpoint filled in."""
        from_checkpoint = [flag_name(name) for name in self.inherited_run_fields]
        for problem in self._problems():
            mentioned = [name for name in from_checkpoint if name in problem.split()]
            if mentioned:
                problem += f" (from the checkpoint: {', '.join(mentioned)})"
            yield problem

    def batch_size_problems(self) -> list[str]:
        """Return the problems of the batch sizes that are still to come.

        A run that is past a size may move to a layout which that size does not suit. So with
        --load, `problems` leaves these out, and they are checked once the checkpoint is known.
        """
        sizes = self.batch_sizes.since(self.resumed_samples)
        problems = [self._batch_size_problem(size) for size in sizes]
        return [problem for problem in problems if problem]

    def _problems(self) -> Iterator[str]:
        yield from self._limit_problems()
        yield from self.model.problems()
        yield from self.recompute.problems(self.model)
        yield from self.parallel.problems(self.model)
        yield from expert_problems(self.model, self.loss, self.parallel, self.world_size)
        if self.parallel.schedule != "1f1b" and self.zero_stage > 1:
            yield (
                f"--pipeline-schedule {self.parallel.schedule} needs whole weight gradients until "
                "an iteration's end, which --data-parallel-sharding-strategy "
                f"{SHARDINGS[self.zero_stage]} divides; take optim, or --pipeline-schedule 1f1b"
            )
        yield from self._mlp_chunk_problems()
        yield from self.run.problems()
        yield from self.optimizer.problems()
        yield from self.precision.problems()
        yield from self.checkpoint.problems()
        yield from data_problems(self.data, self.tokenizer, trains=not self.run.skip_train)
        if self.run.train_epochs and self.data.mock_data and not self.run.skip_train:
            yield "--mock-data has no end for --train-epochs to reach; give --train-iters"
        yield from self._batch_problems()
        if self.recompute.recompute_plan and self.parallel.pipeline_layer_split == "auto":
            yield "--recompute-plan brings its own split; drop --pipeline-layer-split auto"

    def _limit_problems(self) -> Iterator[str]:
        seq_length = self.model.seq_length
        chunks = self.parallel.pp * self.chunks_per_stage
        most_microbatches = self.microbatches_in(max(self.batch_sizes.since(0)))
        totals = {
            "microbatches per rank and iteration": most_microbatches,
            "microbatches times pipeline chunks": most_microbatches * chunks,
            "tokens in a microbatch": self.run.micro_batch_size * seq_length,
            "training tokens": self.train_samples * seq_length,
            "validation tokens": self.valid_samples * seq_length,
        }
        for name, limit in TOTAL_LIMITS.items():
            if totals[name] > limit.maximum:
                yield (
                    f"{totals[name]:,} {name} are over the limit of {limit.maximum:,}; "
                    f"{limit.remedy}"
                )

    def _mlp_chunk_problems(self) -> Iterator[str]:
        microbatch_tokens = self.run.micro_batch_size * self.model.seq_length
        rank_tokens = max(1, microbatch_tokens // self.parallel.sequence_shards)
        if self.parallel.mlp_chunks_for_training > rank_tokens:
            yield f"--mlp-chunks-for-training must not be more than a rank's {rank_tokens} tokens"

    def _batch_problems(self) -> Iterator[str]:
        # Each of these checks depends on the one before, so only the first failure is reported.
        problem = self._world_size_problem() or self._batch_size_problem(self.global_batch_size)
        if problem:
            yield problem
        elif not self.checkpoint.load:
            yield from self.batch_size_problems()[:1]
        if self.run.rampup_batch_size:
            problem = self.run.rampup_batch_size.problem(self._requested_batch_size)
            if problem:
                yield problem
        if self.train_iters == 0:
            yield f"--train-samples must be at least one global batch, {self.batch_sizes.at(0)}"

    def _world_size_problem(self) -> str | None:
        parallel = self.parallel
        if self.world_size % parallel.model_ranks == 0:
            return None
        context = f" x --context-parallel-size {parallel.cp}" if parallel.cp > 1 else ""
        return (
            f"--tensor-model-parallel-size {parallel.tp}{context} x "
            f"--pipeline-model-parallel-size {parallel.pp} needs a multiple of "
            f"{parallel.model_ranks} ranks, not {self.world_size}; change the layout or the "
            "number of ranks (torchrun --nproc-per-node)"
        )

    def _batch_size_problem(self, size: int) -> str | None:
        """Return why this layout cannot run a global batch of `size`, or None if it can."""
        if self.run.step_batch_size_schedule:
            name = "the --step-batch-size-schedule size"
        elif size != self.global_batch_size:
            name = "the --rampup-batch-size size"
        else:
            name = "--global-batch-size"
        if size % self._batch_size_unit:
            return (
                f"{name} {size} must be a multiple of --micro-batch-size "
                f"{self.run.micro_batch_size} x {self.dp} data-parallel ranks"
            )
        is_interleaved = self.chunks_per_stage > 1 and self.parallel.schedule == "1f1b"
        microbatches = self.microbatches_in(size)
        rounds = max(1, microbatches // self.parallel.pp)
        if is_interleaved and microbatches % rounds:
            return (
                f"an interleaved pipeline cannot divide {microbatches} microbatches into equal "
                f"rounds; make {name} {size} a multiple of "
                f"{self.parallel.pp * self._batch_size_unit}"
            )
        return None


def config_groups() -> dict[str, type]:
    """Return the dataclass of each group of flags in `Config`, by the name of its field."""
    defaults = vars(Config())
    return {
        name: type(value) for name, value in defaults.items() if dataclasses.is_dataclass(value)
    }
