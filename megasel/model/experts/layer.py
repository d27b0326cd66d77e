"""The transformer layer whose MLP is a mixture of experts."""

from functools import partial

import torch
from torch import Tensor

from megasel.model.context import ModelContext
from megasel.model.experts.mlp import Experts
from megasel.model.experts.router import Router, Scorer
from megasel.model.layer import ParallelTransformerLayer
from megasel.model.microbatch import Microbatch
from megasel.parallel.layout import Layout, ShardedModule, WeightSpec
from megasel.recompute.tape import Tape


class ExpertLayer(ParallelTransformerLayer):
    """Each token goes through the experts that it chooses, and through the shared one if any.

    The shared expert is the dense layer's MLP, with a width of its own.
    """

    def add_mlp(self, context: ModelContext) -> None:
        model = context.model
        self.router = Router(context)
        self.experts = Experts(context)
        self.output_biases = OutputBiases(context) if context.has_bias else None
        self.has_shared_expert = bool(model.moe_shared_expert_intermediate_size)
        if model.moe_shared_expert_intermediate_size:
            self.add_dense_mlp(context, model.moe_shared_expert_intermediate_size)
        self.shared_gate = Scorer(context, 1, context.dtype) if model.has_shared_gate else None

    @property
    def mlp_bias(self) -> Tensor | None:
        return None

    def run_mlp(self, tape: Tape, x: Tensor, batch: Microbatch) -> Tensor:
        experts = self.experts
        h = tape.op("mlp.norm", self.mlp_norm, x) if self.mlp_norm else x
        logits = tape.op("moe.router", self.router, h)
        # Rounding could flip a near tie, and the tally would count twice, so no plan routes again.
        choices, shares = tape.decision("moe.route", self.router.choose, logits)
        weigh = partial(self.router.weigh, batch.mean_weight)
        weights = tape.op("moe.weights", weigh, logits, choices, shares)
        del logits, shares
        counts, indices = tape.decision("moe.order", experts.exchange.prepare, choices)

        addends = [self._run_shared_expert(tape, h)] if self.has_shared_expert else []
        if self.output_biases:
            addends.append(tape.op("moe.bias", self.output_biases, weights, choices))
        if experts.exchange.group.size > 1:
            addends.append(tape.op("moe.overflow", experts.overflow, h, weights, counts, choices))

        row_weights = tape.op("moe.send_weights", experts.send_weights, weights, counts, indices)
        del weights, choices
        rows = tape.op("moe.fc1", experts.first_projection, h, counts, indices)
        del h
        rows = tape.op("moe.act", experts.activation, *rows, *row_weights)
        del row_weights
        return tape.op("moe.fc2", experts.second_projection, counts, indices, *rows, *addends)

    def _run_shared_expert(self, tape: Tape, x: Tensor) -> Tensor:
        h = x
        for name, op in self.dense_mlp_ops().items():
            h = tape.op(f"shared.{name}", op, h)
        if self.fc2.bias is not None:
            h = tape.op("shared.bias", partial(self.dropout.add_bias, self.fc2.bias), h)
        if self.shared_gate:
            h = tape.op("shared.gate", self._gated, x, h)
        return h

    def _gated(self, x: Tensor, shared: Tensor) -> Tensor:
        assert self.shared_gate is not None
        return shared * self.shared_gate(x).sigmoid()


class OutputBiases(ShardedModule):
    """The bias of each expert's second projection. Every rank has all, and adds its own tokens'."""

    def __init__(self, context: ModelContext) -> None:
        super().__init__()
        layout = Layout((context.model.num_experts, context.model.hidden_size))
        self.weight = self.add_parameter("weight", layout, WeightSpec())

    def forward(self, weights: Tensor, choices: Tensor) -> Tensor:
        """Return the sum for each token of its experts' biases, times their `weights`."""
        of_first_slice = weights.view(*choices.shape, -1)[..., 0]
        by_expert = weights.new_zeros(len(choices), len(self.weight))
        return torch.mm(by_expert.scatter(1, choices.long(), of_first_slice), self.weight)
