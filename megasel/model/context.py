"""Everything that the model's modules are built from."""

from dataclasses import dataclass, field, replace

import torch

from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.config.training import LossConfig
from megasel.device.kernels import Kernels, compute_dtype
from megasel.errors import UserError
from megasel.parallel.experts import ExpertParallel
from megasel.parallel.group import Group
from megasel.parallel.mesh import Mesh
from megasel.parallel.tokens import TensorParallel
from megasel.recompute.backward import WeightGradients


@dataclass(frozen=True)
class ModelContext:
    """The model's flags, this rank's place in the job, and the kernels that it runs.

    Every module of the model takes one, under the name `context`. That name has nothing to do with
    context parallelism, which is only the field `context_group`.
    """

    model: ModelConfig
    vocab_size: int
    micro_batch_size: int
    # The type that the model computes in.
    dtype: torch.dtype
    parallel: TensorParallel
    kernels: Kernels
    loss: LossConfig = field(default_factory=LossConfig)
    # The context-parallel ranks, which divide each sample's positions among them.
    context_group: Group = field(default_factory=Group)
    # The data- and context-parallel ranks together.
    replica_group: Group = field(default_factory=Group)
    expert_parallel: ExpertParallel = field(default_factory=ExpertParallel)
    # The value of --mlp-chunks-for-training.
    mlp_pieces: int = 1
    # Whether each microbatch says which of its tokens have labels, as under --sft.
    lists_labelled_tokens: bool = False

    @classmethod
    def of(
        cls,
        config: Config,
        vocab_size: int,
        tensor_group: Group,
        context_group: Group,
        kernels: Kernels,
        expert_group: Group | None = None,
    ) -> "ModelContext":
        """Return the context of a rank in these groups. By default, it holds all experts."""
        pad = config.model.embedding_padding_idx or 0
        if pad >= vocab_size:
            raise UserError(
                f"--embedding-padding-idx {pad} is outside the vocabulary of {vocab_size:,}; give "
                "the id of the pad token"
            )
        micro_batch_size = config.run.micro_batch_size
        parallel = TensorParallel.for_tokens(
            micro_batch_size * config.model.seq_length // context_group.size,
            tensor_group,
            config.parallel.shards_sequence,
            kernels.device_type,
        )
        expert_parallel = ExpertParallel()
        if expert_group and expert_group.size > 1:
            expert_parallel = ExpertParallel(expert_group, slices=config.parallel.etp)
        return cls(
            model=config.model,
            vocab_size=vocab_size,
            micro_batch_size=micro_batch_size,
            dtype=compute_dtype(config.precision),
            parallel=parallel,
            kernels=kernels,
            loss=config.loss,
            context_group=context_group,
            expert_parallel=expert_parallel,
            mlp_pieces=config.parallel.mlp_chunks_for_training,
            lists_labelled_tokens=config.data.sft,
        )

    @classmethod
    def on_mesh(
        cls, config: Config, vocab_size: int, mesh: Mesh, kernels: Kernels
    ) -> "ModelContext":
        """Return the context of this rank of a running job."""
        context = cls.of(config, vocab_size, mesh.tp, mesh.cp, kernels, mesh.experts)
        return replace(context, replica_group=mesh.replicas)

    @property
    def held_positions(self) -> range:
        """The positions of each sample that this context-parallel rank holds outside attention."""
        length = self.model.seq_length // self.context_group.size
        return range(self.context_group.rank * length, (self.context_group.rank + 1) * length)

    @property
    def tokens(self) -> int:
        """The number of a microbatch's tokens on this context-parallel rank."""
        return self.micro_batch_size * len(self.held_positions)

    @property
    def own_tokens(self) -> list[range]:
        """Those of `tokens` that this tensor-parallel rank holds between the layers."""
        return self.parallel.own_tokens(self.tokens)

    def own_token_indices(self, device: torch.device) -> torch.Tensor:
        """Return `own_tokens` as one tensor."""
        return torch.cat(
            [torch.arange(own.start, own.stop, device=device) for own in self.own_tokens]
        )

    @property
    def mlp_parallel(self) -> TensorParallel:
        """Tensor parallelism for the tokens of one of the MLP's pieces.

        Its collectives overlap with matmuls only if all of the MLP's pieces have the same size.
        """
        if self.tokens % self.mlp_pieces:
            return replace(self.parallel, pieces=1)
        return TensorParallel.for_tokens(
            self.tokens // self.mlp_pieces,
            self.parallel.group,
            self.parallel.shards_sequence,
            self.kernels.device_type,
        )

    @property
    def mlp_kernels(self) -> Kernels:
        """The MLP's kernels.

        An MLP in pieces defers no weight gradient, since every piece's inner activations would then
        stay in memory.
        """
        add = self.kernels.add_weight_gradient
        if self.mlp_pieces > 1 and isinstance(add, WeightGradients):
            return replace(self.kernels, add_weight_gradient=add.kernel)
        return self.kernels

    @property
    def hidden_shape(self) -> tuple[int, int]:
        """The shape of the hidden states between layers, and between pipeline stages."""
        return sum(map(len, self.own_tokens)), self.model.hidden_size

    @property
    def has_bias(self) -> bool:
        """Whether all linear layers have a bias."""
        return not self.model.disable_bias_linear
