"""Everything that the model's modules are built from."""

from dataclasses import dataclass, field

import torch

from megasel.config.loss import LossConfig
from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.device.kernels import Kernels, compute_dtype
from megasel.parallel.group import Group
from megasel.parallel.tokens import TensorParallel


@dataclass(frozen=True)
class Blueprint:
    model: ModelConfig
    vocab_size: int
    micro_batch_size: int
    dtype: torch.dtype
    parallel: TensorParallel
    kernels: Kernels
    loss: LossConfig = field(default_factory=LossConfig)

    @classmethod
    def of(cls, config: Config, vocab_size: int, group: Group, kernels: Kernels) -> "Blueprint":
        micro_batch_size, dtype = config.run.micro_batch_size, compute_dtype(config.precision)
        parallel = TensorParallel.for_tokens(
            micro_batch_size * config.model.seq_length,
            group,
            config.parallel.shards_sequence,
            kernels.device_type,
        )
        return cls(
            config.model, vocab_size, micro_batch_size, dtype, parallel, kernels, config.loss
        )

    @property
    def own_tokens(self) -> list[range]:
        return self.parallel.own_tokens(self.micro_batch_size * self.model.seq_length)

    @property
    def hidden_shape(self) -> tuple[int, int]:
        """The shape of the hidden states between layers, and between pipeline stages."""
        return sum(map(len, self.own_tokens)), self.model.hidden_size

    @property
    def bias(self) -> bool:
        return not self.model.disable_bias_linear
