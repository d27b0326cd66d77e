"""Flags for the parallel layout, and the checks that a layout can divide a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal, cast, get_args

from megasel.config.flag import flag, flag_name
from megasel.config.layer_split import (
    ACCOUNT_FOR_EMBEDDING_FIELD,
    ACCOUNT_FOR_FIELDS,
    ACCOUNT_FOR_LOSS_FIELD,
    CHUNKS_PER_STAGE_FIELD,
    END_STAGE_FIELDS,
    LAYERS_PER_CHUNK_FIELD,
    equal_split,
    interleaved_split,
    parse_layer_split,
    parse_pipeline_layout,
    stages_with_given_ends,
    v_schedule_split,
)
from megasel.config.model import ModelConfig

# The simplest schedule comes first.
ScheduleName = Literal["1f1b", "zero-bubble", "v"]
SCHEDULES: tuple[str, ...] = get_args(ScheduleName)
# These schedules work with only one number of chunks per stage.
FIXED_CHUNKS_PER_STAGE = {"zero-bubble": 1, "v": 2}

# A strategy's index is its ZeRO stage.
ShardingStrategy = Literal["no_shard", "optim", "optim_grads", "optim_grads_params"]
SHARDINGS: tuple[str, ...] = get_args(ShardingStrategy)

# The fields of all of Megatron's flags that divide the layers among the stages.
STAGE_FIELDS = (
    LAYERS_PER_CHUNK_FIELD,
    CHUNKS_PER_STAGE_FIELD,
    *END_STAGE_FIELDS,
    *ACCOUNT_FOR_FIELDS,
    "pipeline_model_parallel_layout",
)
# Two of those may be given together only if they are in one of these sets.
_COMPATIBLE_STAGE_FIELDS = (
    {LAYERS_PER_CHUNK_FIELD, *ACCOUNT_FOR_FIELDS},
    {CHUNKS_PER_STAGE_FIELD, *ACCOUNT_FOR_FIELDS},
    {CHUNKS_PER_STAGE_FIELD, *END_STAGE_FIELDS},
)

_TP_FLAG = "--tensor-model-parallel-size"
_CP_FLAG = "--context-parallel-size"

# The layers in each chunk, "auto" if the planner chooses them, or None for an even split.
LayerSplit = tuple[int, ...] | Literal["auto"] | None


@dataclass(frozen=True)
class ParallelConfig:
    """Parallel layout."""

    tensor_model_parallel_size: int = flag(
        1, "Ranks that share each layer.", at_least=1, at_most=2**12
    )
    pipeline_model_parallel_size: int = flag(1, "Pipeline stages.", at_least=1, at_most=2**10)
    context_parallel_size: int = flag(
        1, "Ranks that share each sequence.", at_least=1, at_most=2**12
    )
    expert_model_parallel_size: int = flag(
        1,
        "Ranks that divide the experts. They are taken from a pipeline stage's other ranks.",
        at_least=1,
        at_most=2**12,
    )
    expert_tensor_parallel_size: int | None = flag(
        None,
        "Ranks that share each expert: 1, or the default, --tensor-model-parallel-size.",
        at_least=1,
        at_most=2**12,
    )
    sequence_parallel: bool = flag(
        False, "Also divide norms, dropout and residual sums among the tensor-parallel ranks."
    )
    pipeline_schedule: Literal[ScheduleName, "auto"] = flag(
        "1f1b",
        "zero-bubble and v defer weight gradients into idle time, and v has two chunks on each "
        "stage. auto takes the fastest schedule that fits, which may be interleaved 1f1b. It also "
        "chooses the layer split, unless a flag gives one.",
    )
    pipeline_layer_split: tuple[int, ...] | Literal["auto"] | None = flag(
        None,
        "Layers per stage. auto chooses them together with the recompute plan. "
        "Default: as even as possible.",
        metavar="auto|N,N,...",
        parse=parse_layer_split,
        joins_with_commas=True,
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "Interleave the pipeline in chunks of this many layers.", at_least=1
    )
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        None,
        "Interleave the pipeline with this many chunks on each stage.",
        at_least=1,
        at_most=2**12,
    )
    decoder_first_pipeline_num_layers: int | None = flag(
        None, "Layers on the first stage. The other stages share the rest equally.", at_least=1
    )
    decoder_last_pipeline_num_layers: int | None = flag(
        None, "Layers on the last stage. The other stages share the rest equally.", at_least=1
    )
    account_for_embedding_in_pipeline_split: bool = flag(
        False, "Count the embedding as a layer when dividing the layers equally."
    )
    account_for_loss_in_pipeline_split: bool = flag(
        False, "Count the loss as a layer when dividing the layers equally."
    )
    pipeline_model_parallel_layout: tuple[int, ...] | None = flag(
        None,
        "What each chunk holds, such as Et*3|(tt|)*2,L. E is the embedding, t a layer and L the "
        "loss. With more chunks than stages, the pipeline is interleaved.",
        metavar="LAYOUT",
        parse=parse_pipeline_layout,
    )
    use_distributed_optimizer: bool = flag(
        False, "Divide master weights and optimizer state among the data and context ranks."
    )
    data_parallel_sharding_strategy: ShardingStrategy = flag(  # noqa: RUF009 (a string)
        "no_shard",
        "ZeRO stage 0 to 3. optim is --use-distributed-optimizer, optim_grads also divides the "
        "gradients, and optim_grads_params also divides the weights.",
    )
    mlp_chunks_for_training: int = flag(
        1,
        "Run the MLP on the tokens in this many pieces, and keep only its input for backward.",
        at_least=1,
        at_most=2**10,
    )
    distributed_backend: Literal["nccl", "gloo"] | None = flag(
        None, "nccl trains on CUDA, and gloo on the CPU. Default: nccl if there is a GPU."
    )
    distributed_timeout_minutes: float = flag(
        10, "How long a rank waits for another.", above=0, at_most=10**7
    )

    @property
    def tp(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def cp(self) -> int:
        return self.context_parallel_size

    @property
    def ep(self) -> int:
        return self.expert_model_parallel_size

    @property
    def etp(self) -> int:
        return self.expert_tensor_parallel_size or self.tp

    @property
    def expert_ranks(self) -> int:
        """The number of ranks that hold one copy of a layer's experts between them."""
        return self.ep * self.etp

    @property
    def model_ranks(self) -> int:
        """The number of ranks that work on one sample. The world size is a multiple of it."""
        return self.tp * self.cp * self.pp

    @property
    def shards_sequence(self) -> bool:
        """Whether sequence parallelism is in effect."""
        return self.sequence_parallel and self.tp > 1

    @property
    def sequence_shards(self) -> int:
        """The number of ranks among which a sequence's tokens are divided."""
        return self.cp * (self.tp if self.shards_sequence else 1)

    @property
    def schedule(self) -> str:
        """The schedule that runs. It is 1f1b without a pipeline, and until `auto` has chosen."""
        if self.pp == 1 or self.pipeline_schedule == "auto":
            return "1f1b"
        return self.pipeline_schedule

    @property
    def may_defer(self) -> bool:
        """Whether the schedule may defer weight gradients."""
        return self.pp > 1 and self.pipeline_schedule != "1f1b"

    @property
    def stage_fields(self) -> list[str]:
        """The fields in `STAGE_FIELDS` that are set. One chunk per stage counts as not set."""
        fields = [field for field in STAGE_FIELDS if getattr(self, field)]
        if self.num_virtual_stages_per_pipeline_rank == 1:
            fields.remove(CHUNKS_PER_STAGE_FIELD)
        return fields

    @property
    def _fixes_an_end_stage(self) -> bool:
        return bool(self.decoder_first_pipeline_num_layers or self.decoder_last_pipeline_num_layers)

    @property
    def _parts_counted_as_layers(self) -> int:
        """How many of the embedding and the loss count as a layer in an equal split."""
        return sum(getattr(self, field) for field in ACCOUNT_FOR_FIELDS)

    def chunks_per_stage(self, num_layers: int) -> int:
        """Return the number of chunks on each stage, for a model with `num_layers` layers."""
        if self.pipeline_model_parallel_layout:
            return max(1, len(self.pipeline_model_parallel_layout) // self.pp)
        if self.num_layers_per_virtual_pipeline_stage:
            total = num_layers + self._parts_counted_as_layers
            return max(1, total // (self.pp * self.num_layers_per_virtual_pipeline_stage))
        requested = self.num_virtual_stages_per_pipeline_rank or 1
        return max(requested, FIXED_CHUNKS_PER_STAGE.get(self.schedule, 1))

    def layer_split(self, layers: int) -> LayerSplit:
        """Return the split that the flags ask for, or raise ValueError if they do not fit `layers`.

        The first and the last chunk may have no layers.
        """
        stage_fields = self.stage_fields
        if not stage_fields:
            split = self.pipeline_layer_split
            if self.schedule == "v" and isinstance(split, tuple) and len(split) == self.pp:
                return v_schedule_split(split)
            return split
        chunks_per_stage = self.chunks_per_stage(layers)
        is_interleaved = self.num_layers_per_virtual_pipeline_stage or chunks_per_stage > 1
        if is_interleaved and self.pp == 1:
            raise ValueError(
                f"{flag_name(stage_fields[0])} needs --pipeline-model-parallel-size 2 or more"
            )
        layout = self.pipeline_model_parallel_layout
        if layout:
            if len(layout) % self.pp or sum(layout) != layers:
                raise ValueError(
                    f"--pipeline-model-parallel-layout has {sum(layout)} layers in {len(layout)} "
                    f"chunks; give it --num-layers {layers} in a multiple of {self.pp} chunks"
                )
            return layout
        if self._fixes_an_end_stage:
            layers_by_stage = stages_with_given_ends(
                layers,
                stages=self.pp,
                first=self.decoder_first_pipeline_num_layers,
                last=self.decoder_last_pipeline_num_layers,
            )
            if self.schedule == "v":
                return v_schedule_split(layers_by_stage)
            return interleaved_split(layers_by_stage, chunks_per_stage)
        return equal_split(
            layers,
            stages=self.pp,
            chunks_per_stage=chunks_per_stage,
            layers_per_chunk=self.num_layers_per_virtual_pipeline_stage,
            counts_embedding=self.account_for_embedding_in_pipeline_split,
            counts_loss=self.account_for_loss_in_pipeline_split,
        )

    def as_planned(self, schedule: str, split: Sequence[int]) -> "ParallelConfig":
        """Return these flags with a plan's `schedule` and `split` in the place of `auto`."""
        planned = replace(self, pipeline_schedule=cast(ScheduleName, schedule))
        if len(split) != self.pp * planned.chunks_per_stage(sum(split)):
            # The planner chose to interleave, and only a layout can describe every such split.
            values: dict[str, Any] = {
                field: getattr(ParallelConfig, field) for field in STAGE_FIELDS
            }
            values["pipeline_model_parallel_layout"] = tuple(split)
            return replace(planned, pipeline_layer_split=None, **values)
        if self.stage_fields:
            return replace(planned, pipeline_layer_split=None)  # Those fields give the split.
        return replace(planned, pipeline_layer_split=tuple(split))

    def interleavings(self, layers: int) -> Iterator[dict[str, Any]]:
        """Yield each way to interleave this pipeline, as values for the fields that must change.

        There are none if the flags already fix the number of chunks.
        """
        if (
            self.num_layers_per_virtual_pipeline_stage
            or self.num_virtual_stages_per_pipeline_rank
            or self.pipeline_model_parallel_layout
            or isinstance(self.pipeline_layer_split, tuple)
        ):
            return
        # The chunks must be equal. Counting the loss or the embedding as a layer may make them so,
        # but that is tried only if the user has not divided the layers in any way.
        switch_options: list[tuple[str, ...]] = [()]
        if not self.stage_fields:
            switch_options += [
                (ACCOUNT_FOR_LOSS_FIELD,),
                (ACCOUNT_FOR_EMBEDDING_FIELD,),
                ACCOUNT_FOR_FIELDS,
            ]
        for switches in switch_options:
            total = layers + self._parts_counted_as_layers + len(switches)
            for chunks_per_stage in range(2, total // self.pp + 1):
                # If an end stage is fixed, the stages differ and only each one's chunks are equal.
                divisor = chunks_per_stage * (1 if self._fixes_an_end_stage else self.pp)
                if total % divisor == 0:
                    yield {CHUNKS_PER_STAGE_FIELD: chunks_per_stage} | dict.fromkeys(switches, True)

    def problems(self, model: ModelConfig) -> Iterator[str]:
        yield from self._width_problems(model)
        yield from self._sequence_problems(model.seq_length)
        yield from self._pipeline_problems(model.num_layers)

    def _width_problems(self, model: ModelConfig) -> Iterator[str]:
        """Refuse tensor or context ranks that cannot divide a layer, and name sizes that can."""
        heads = model.num_attention_heads
        sizes = range(1, heads + 1)
        heads_per_rank = heads // self.tp
        problem = _tensor_parallel_problem(model, self.tp)
        if problem:
            valid_sizes = [tp for tp in sizes if not _tensor_parallel_problem(model, tp)]
            yield f"{problem}; this model takes {_one_of(valid_sizes)}"
        elif heads_per_rank % self.cp:
            per_rank = f", {heads_per_rank} on each tensor rank," if self.tp > 1 else ""
            valid_sizes = [cp for cp in sizes if heads_per_rank % cp == 0]
            yield (
                f"--num-attention-heads {heads}{per_rank} is not a multiple of {_CP_FLAG} "
                f"{self.cp}; this model takes {_one_of(valid_sizes)}"
            )

    def _sequence_problems(self, seq_length: int) -> Iterator[str]:
        """Refuse a sequence that the ranks cannot divide, and name the nearest lengths that fit."""
        remainder = seq_length % self.sequence_shards
        if not remainder:
            return
        factors = []
        if self.cp > 1:
            factors.append(f"{_CP_FLAG} {self.cp}")
        if self.shards_sequence:
            factors.append(f"{_TP_FLAG} {self.tp}")
        shorter = seq_length - remainder
        longer = shorter + self.sequence_shards
        lengths = _one_of([shorter, longer] if shorter else [longer])
        multiple = " x ".join(factors)
        yield f"--seq-length {seq_length} is not a multiple of {multiple}; make it {lengths}"

    def _pipeline_problems(self, layers: int) -> Iterator[str]:
        yield from self._given_split_problems(layers)
        stage_fields = self.stage_fields
        for one, other in combinations(stage_fields, 2):
            if not any({one, other} <= fields for fields in _COMPATIBLE_STAGE_FIELDS):
                yield f"{flag_name(one)} and {flag_name(other)} exclude each other; keep one"
                return
        if stage_fields and self.pipeline_layer_split is not None:
            name = flag_name(stage_fields[0])
            yield f"{name} divides the layers; drop it or --pipeline-layer-split"
        if not stage_fields and layers < self.pp:
            yield (
                f"--num-layers {layers} cannot fill {self.pp} stages; "
                "lower --pipeline-model-parallel-size"
            )
        try:
            split = self.layer_split(layers)
        except ValueError as error:
            yield str(error)
        else:
            yield from self._schedule_problems(layers, split)

    def _given_split_problems(self, layers: int) -> Iterator[str]:
        """Refuse a --pipeline-layer-split with the wrong length or the wrong sum."""
        split = self.pipeline_layer_split
        if not isinstance(split, tuple):
            return
        chunks = self.pp * FIXED_CHUNKS_PER_STAGE.get(self.schedule, 1)
        if len(split) not in (self.pp, chunks) or sum(split) != layers:
            or_chunks = f" or {chunks} chunks" if chunks > self.pp else ""
            yield (
                f"--pipeline-layer-split {','.join(map(str, split))} must give one count for each "
                f"of the {self.pp} stages{or_chunks}, adding up to --num-layers {layers}"
            )

    def _schedule_problems(self, layers: int, split: LayerSplit) -> Iterator[str]:
        """Refuse a split that the schedule cannot run."""
        name = f"--pipeline-schedule {self.schedule}"
        actual = self.chunks_per_stage(layers)
        needed = FIXED_CHUNKS_PER_STAGE.get(self.schedule, actual)
        if actual != needed:
            yield (
                f"{name} needs {needed * self.pp} chunks, {needed} on each stage, but "
                f"{flag_name(self.stage_fields[0])} makes {actual * self.pp}; change or drop that"
            )
        elif self.schedule == "v" and isinstance(split, tuple):
            if 0 in split[1:-1]:
                yield f"{name} has two chunks on each stage; give each stage 2 layers or more"
        elif self.schedule == "v" and layers < 2 * self.pp:
            yield (
                f"{name} has two chunks on each stage, so {self.pp} stages need --num-layers "
                f"{2 * self.pp} or more; take fewer stages, or zero-bubble"
            )


def _tensor_parallel_problem(model: ModelConfig, tp: int) -> str | None:
    """Return the first reason why `tp` ranks cannot divide a layer, or None if they can."""
    sizes = {"--num-attention-heads": model.num_attention_heads}
    if model.has_dense_layers:
        sizes["--ffn-hidden-size"] = model.ffn_size
    if model.num_experts and model.moe_shared_expert_intermediate_size:
        sizes["--moe-shared-expert-intermediate-size"] = model.moe_shared_expert_intermediate_size
    for name, size in sizes.items():
        if size % tp:
            return f"{name} {size} is not a multiple of {_TP_FLAG} {tp}"
    groups = model.query_groups
    key_width = model.qkv_widths.keys
    ranks_divide_groups = groups % tp == 0
    ranks_share_groups = tp % groups == 0 and key_width % tp == 0
    if model.group_query_attention and not (ranks_divide_groups or ranks_share_groups):
        return (
            f"{_TP_FLAG} {tp} must divide --num-query-groups {groups}, or be a multiple of it that "
            f"divides their {key_width} channels"
        )
    return None


def _one_of(values: Iterable[int]) -> str:
    """Format alternatives for a message, such as `1, 2 or 4`."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
