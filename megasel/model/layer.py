"""The transformer layer. It names its ops, and the manager's tape decides which are recomputed."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from megasel.model.attention.exchanges import ContextParallelExchange, KeyValueSharing
from megasel.model.attention.ops import FusedAttention, UnfusedAttention
from megasel.model.context import ModelContext
from megasel.model.dropout import HiddenDropout
from megasel.model.microbatch import Microbatch
from megasel.model.mlp import Activation, PiecewiseMLP
from megasel.model.norms import QueryKeyNorm, make_norm
from megasel.model.rotary import Rotary
from megasel.parallel.linear import ColumnParallelLinear, RowParallelLinear
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.tape import Tape


class ParallelTransformerLayer(nn.Module):
    """Attention and an MLP, each added to the residual stream.

    The order in which the submodules are made is the order of the weights. It decides how the
    gradient's norm rounds, so changing it changes every run's bits.
    """

    def __init__(
        self,
        context: ModelContext,
        index: int,
        recompute: RecomputeManager,
        rotary: Rotary | None,
        window: int | None,
    ) -> None:
        super().__init__()
        model = context.model
        width = model.hidden_size
        has_pre_norms = model.norm_placement != "post"
        has_post_norms = model.norm_placement != "pre"
        self.index = index
        self.recompute = recompute
        self.dropout = HiddenDropout(context)

        self.attn_norm = make_norm(context) if has_pre_norms else None
        self.qkv = ColumnParallelLinear(
            width,
            model.qkv_widths,
            context.parallel,
            context.kernels,
            bias=context.has_bias or model.add_qkv_bias,
        )
        self.qk_norm = QueryKeyNorm(context) if model.qk_layernorm else None
        self.head_ops = _head_ops(context, self.qk_norm)
        self.rotary = rotary
        attention = FusedAttention if model.fused_attention else UnfusedAttention
        self.attention = attention(context, window)
        is_context_parallel = context.context_group.size > 1
        self.exchange = ContextParallelExchange(context) if is_context_parallel else None
        self.proj = RowParallelLinear(
            model.qkv_widths.queries,
            width,
            context.parallel,
            context.kernels,
            bias=context.has_bias or model.add_proj_bias,
        )
        self.attn_post_norm = make_norm(context) if has_post_norms else None

        self.mlp_norm = make_norm(context) if has_pre_norms else None
        self.add_mlp(context)
        self.mlp_post_norm = make_norm(context) if has_post_norms else None

    def add_mlp(self, context: ModelContext) -> None:
        """Make the modules of `run_mlp`. A subclass overrides both, and `mlp_bias`."""
        self.add_dense_mlp(context, context.model.ffn_size)

    def add_dense_mlp(self, context: ModelContext, inner_width: int) -> None:
        """Make the modules of `dense_mlp_ops`."""
        model = context.model
        self.fc1 = ColumnParallelLinear(
            model.hidden_size,
            [inner_width] * (2 if model.gated else 1),
            context.mlp_parallel,
            context.mlp_kernels,
            bias=context.has_bias,
            # A compiled activation adds the bias for free. Otherwise the matmul does.
            adds_bias=not context.kernels.fuses_pointwise,
        )
        self.activation = Activation(context)
        self.fc2 = RowParallelLinear(
            inner_width,
            model.hidden_size,
            context.mlp_parallel,
            context.mlp_kernels,
            bias=context.has_bias,
        )
        self.mlp_pieces = context.mlp_pieces

    def forward(self, x: Tensor, batch: Microbatch) -> Tensor:
        return self.run(self.recompute.tape(self, self.index), x, batch)

    def run(self, tape: Tape, x: Tensor, batch: Microbatch) -> Tensor:
        """Run the layer's ops on `tape`.

        The planner assumes that each tensor is freed after its last use. That is why the name `h`
        is reused, and never passed to a function that goes on after its last use.
        """
        # Attention.
        h = tape.op("attn.norm", self.attn_norm, x) if self.attn_norm else x
        h = tape.op("attn.qkv", self.qkv, h)
        for name, op in self.head_ops.items():
            h = tape.op(name, op, h)
        if self.rotary:
            h = tape.op("attn.rotary", partial(self.rotary, positions=batch.positions), h)
        if self.exchange:
            h = tape.op("attn.to_heads", self.exchange.to_heads, h)
        h = self.attention(tape, h, batch, self.training)
        if self.exchange:
            h = tape.op("attn.to_tokens", self.exchange.to_tokens, h)
        h = tape.op("attn.proj", self.proj, h)
        bias: Tensor | None = self.proj.bias
        if self.attn_post_norm:
            h = tape.op("attn.post_norm", partial(self._post_norm, self.attn_post_norm, bias), h)
            bias = None
        masks = self.dropout.draw(tape, "attn.mask", batch, x.device, self.training)
        x = tape.op("attn.residual", partial(self.dropout.add, bias), x, h, *masks)
        del h, masks

        # The MLP.
        h = self.run_mlp(tape, x, batch)
        bias = self.mlp_bias
        if self.mlp_post_norm:
            h = tape.op("mlp.post_norm", partial(self._post_norm, self.mlp_post_norm, bias), h)
            bias = None
        masks = self.dropout.draw(tape, "mlp.mask", batch, x.device, self.training)
        return tape.op("mlp.residual", partial(self.dropout.add, bias), x, h, *masks)

    def run_mlp(self, tape: Tape, x: Tensor, batch: Microbatch) -> Tensor:
        """Return the MLP's output for the residual stream `x`, without `mlp_bias`."""
        h = tape.op("mlp.norm", self.mlp_norm, x) if self.mlp_norm else x
        for name, op in self.dense_mlp_ops().items():
            h = tape.op(f"mlp.{name}", op, h)
        return h

    @property
    def mlp_bias(self) -> Tensor | None:
        """The bias that `run_mlp` leaves to the residual sum."""
        return self.fc2.bias

    def dense_mlp_ops(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Return the ops of an MLP that all tokens go through, by name and in order."""
        if self.mlp_pieces > 1:
            return {"pieces": PiecewiseMLP(self.fc1, self.activation, self.fc2, self.mlp_pieces)}
        activation = partial(self.activation, bias=self.fc1.bias_to_add)
        return {"fc1": self.fc1, "act": activation, "fc2": self.fc2}

    def _post_norm(self, norm: nn.Module, bias: Tensor | None, x: Tensor) -> Tensor:
        return norm(x if bias is None else self.dropout.add_bias(bias, x))


def _head_ops(
    context: ModelContext, norm: QueryKeyNorm | None
) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return the ops between the QKV projection and the rotation, by name and in order.

    A norm over all heads works on each rank's slice, so it comes before ranks share their key-value
    heads. A norm over each head needs whole heads, so it comes after that.
    """
    ops: dict[str, Callable[[Tensor], Tensor]] = {}
    if norm and not norm.is_per_head:
        ops["attn.qk_norm"] = norm
    if context.parallel.group.size > context.model.query_groups:
        ops["attn.share"] = KeyValueSharing(context)
    if norm and norm.is_per_head:
        ops["attn.qk_norm"] = norm
    return ops
