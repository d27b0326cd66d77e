"""Flags for the parallel layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megasel.config.flag import flag
from megasel.config.model import ModelConfig


def _parse_split(text: str) -> tuple[int, ...] | str:
    if text == "auto":
        return text
    counts = [count.strip() for count in text.split(",")]
    if not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise ValueError("must be auto, or each stage's layer count (1 or more), such as 5,3")
    return tuple(map(int, counts))


@dataclass(frozen=True)
class ParallelConfig:
    """Parallel layout."""

    tensor_model_parallel_size: int = flag(
        1, "Ranks that share each layer.", at_least=1, at_most=2**12
    )
    pipeline_model_parallel_size: int = flag(1, "Pipeline stages.", at_least=1, at_most=2**10)
    sequence_parallel: bool = flag(
        False, "Also divide norms, dropout and residual sums among the tensor-parallel ranks."
    )
    pipeline_layer_split: tuple[int, ...] | Literal["auto"] | None = flag(
        None,
        "Layers per stage; auto chooses them together with the recompute plan. "
        "Default: as even as possible.",
        metavar="auto|N,N,...",
        parse=_parse_split,
        commas=True,
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "Interleave the pipeline in chunks of this many layers.", at_least=1
    )
    use_distributed_optimizer: bool = flag(
        False, "Divide master weights and optimizer state among the data-parallel ranks."
    )
    distributed_backend: Literal["nccl", "gloo"] | None = flag(
        None, "nccl trains on CUDA, gloo on the CPU. Default: nccl if there is a GPU."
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
    def shards_sequence(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    def chunks_per_stage(self, num_layers: int) -> int:
        chunk = self.num_layers_per_virtual_pipeline_stage
        return max(1, num_layers // (self.pp * chunk)) if chunk else 1

    def problems(self, model: ModelConfig) -> Iterator[str]:
        divided = {
            "--num-attention-heads": model.num_attention_heads,
            "--ffn-hidden-size": model.ffn_size,
            "--seq-length": model.seq_length if self.sequence_parallel else 0,
        }
        for name, size in divided.items():
            if size % self.tp:
                yield (
                    f"{name} {size} is not a multiple of --tensor-model-parallel-size {self.tp}; "
                    "change one of them"
                )
        groups, keys = model.query_groups, model.qkv_widths[1]
        if (
            model.group_query_attention
            and groups % self.tp
            and (self.tp % groups or keys % self.tp)
        ):
            yield (
                f"--tensor-model-parallel-size {self.tp} must divide --num-query-groups {groups}, "
                f"or be a multiple of it that divides their {keys} channels; change one of them"
            )
        yield from self._pipeline_problems(model.num_layers)

    def _pipeline_problems(self, layers: int) -> Iterator[str]:
        stages, split = self.pp, self.pipeline_layer_split
        if layers < stages:
            yield (
                f"--num-layers {layers} cannot fill {stages} stages; "
                "lower --pipeline-model-parallel-size"
            )
        if isinstance(split, tuple) and (len(split) != stages or sum(split) != layers):
            yield (
                f"--pipeline-layer-split {','.join(map(str, split))} must give one count for each "
                f"of the {stages} stages, adding up to --num-layers {layers}"
            )
        if chunk := self.num_layers_per_virtual_pipeline_stage:
            name = "--num-layers-per-virtual-pipeline-stage"
            if stages == 1:
                yield f"{name} needs --pipeline-model-parallel-size 2 or more"
            elif layers % (stages * chunk):
                yield f"{name} {chunk} times {stages} stages must divide --num-layers {layers}"
            if split is not None:
                yield f"{name} makes equal chunks; drop it or --pipeline-layer-split"
