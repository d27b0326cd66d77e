"""The transformer layer. It names its ops; the manager's tape decides which are recomputed."""

from functools import partial

from torch import Tensor, nn

from megasel.model.attention import FusedAttention, UnfusedAttention
from megasel.model.blueprint import Blueprint
from megasel.model.heads import Rotary
from megasel.model.microbatch import Microbatch
from megasel.model.norms import make_norm
from megasel.model.pointwise import Activation, HiddenDropout
from megasel.parallel.linear import ColumnParallelLinear, RowParallelLinear
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.tape import Tape


class ParallelTransformerLayer(nn.Module):
    def __init__(
        self, blueprint: Blueprint, index: int, recompute: RecomputeManager, rotary: Rotary | None
    ) -> None:
        super().__init__()
        model, parallel, kernels = blueprint.model, blueprint.parallel, blueprint.kernels
        width, ffn, bias = model.hidden_size, model.ffn_size, blueprint.bias
        queries = model.num_attention_heads * model.head_size
        keys = model.query_groups * model.head_size
        self.index, self.recompute = index, recompute
        self.dropout = HiddenDropout(blueprint)

        self.attn_norm = make_norm(blueprint)
        self.qkv = ColumnParallelLinear(
            width, [queries, keys, keys], parallel, kernels, bias or model.add_qkv_bias
        )
        self.rotary = rotary
        self.attention = (FusedAttention if model.fused_attention else UnfusedAttention)(blueprint)
        self.proj = RowParallelLinear(queries, width, parallel, kernels, bias)

        self.mlp_norm = make_norm(blueprint)
        # Compiled, the activation adds the bias for free; eagerly, the matmul does.
        self.fc1 = ColumnParallelLinear(
            width,
            [ffn, ffn] if model.swiglu else [ffn],
            parallel,
            kernels,
            bias,
            adds_bias=not kernels.fuses_pointwise,
        )
        self.activation = Activation(blueprint)
        self.fc2 = RowParallelLinear(ffn, width, parallel, kernels, bias)

    def forward(self, x: Tensor, batch: Microbatch) -> Tensor:
        return self.run(self.recompute.tape(self, self.index), x, batch)

    def run(self, tape: Tape, x: Tensor, batch: Microbatch) -> Tensor:
        """Let go of each tensor after its last use, as the planner assumes."""
        h = tape.op("attn.norm", self.attn_norm, x)
        h = tape.op("attn.qkv", self.qkv, h)
        if self.rotary is not None:
            h = tape.op("attn.rotary", self.rotary, h)
        h = self.attention(tape, h, batch, self.training)
        h = tape.op("attn.proj", self.proj, h)
        mask = self.dropout.draw(tape, "attn.mask", batch, x.device, self.training)
        x = tape.op("attn.residual", partial(self.dropout.add, self.proj.bias), x, h, *mask)
        del mask

        h = tape.op("mlp.norm", self.mlp_norm, x)
        h = tape.op("mlp.fc1", self.fc1, h)
        bias = None if self.fc1.adds_bias else self.fc1.bias
        h = tape.op("mlp.act", partial(self.activation, bias=bias), h)
        h = tape.op("mlp.fc2", self.fc2, h)
        mask = self.dropout.draw(tape, "mlp.mask", batch, x.device, self.training)
        return tape.op("mlp.residual", partial(self.dropout.add, self.fc2.bias), x, h, *mask)
