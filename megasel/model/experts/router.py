"""Choosing each token's experts and weighing them, with Megatron's losses that balance them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.device.kernels import Kernels
from megasel.device.matmul import widened
from megasel.model.context import ModelContext
from megasel.parallel.layout import Init, Layout, ShardedModule, WeightSpec

ROUTER_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}
# Megatron adds this to a sum of scores before it divides by it.
TINY = 1e-20


class Scorer(ShardedModule):
    """A linear map from this rank's tokens to a few logits. All ranks have its whole weight."""

    def __init__(self, context: ModelContext, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.kernels = context.kernels
        self.dtype = dtype
        layout = Layout((outputs, context.model.hidden_size))
        self.weight = self.add_parameter("weight", layout, WeightSpec(Init.NORMAL, decays=True))

    def forward(self, x: Tensor) -> Tensor:
        return _Logits.apply(x, self.weight, self.dtype, self.kernels)


class _Logits(torch.autograd.Function):
    """Computes in `dtype`, but saves no copy of its input in that type."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        ctx.kernels = kernels
        return F.linear(x.to(dtype), weight.to(dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad = grad.to(x.dtype)
        ctx.kernels.add_weight_gradient(ctx.weight, grad, x)
        return torch.mm(grad, ctx.weight), None, None, None


@dataclass
class Tally:
    """What a router has done on this rank in the current iteration. Evaluation adds nothing."""

    # How many of this rank's tokens have chosen each expert.
    load: Tensor
    # This rank's part of each loss in `LossConfig.router_losses`, summed over the microbatches.
    losses: Tensor
    # For `global_aux_loss`: the plain top-k choices of all data-parallel ranks so far.
    global_counts: Tensor

    def clear(self) -> None:
        for tensor in self.load, self.losses, self.global_counts:
            tensor.zero_()


class Router(Scorer):
    """Gives each token a logit for each expert, and turns the logits into choices and weights."""

    # With --moe-router-enable-expert-bias, this shifts the choices. No gradient trains it.
    bias: Tensor | None
    tally: Tally

    def __init__(self, context: ModelContext) -> None:
        model = context.model
        dtype = ROUTER_DTYPES.get(model.moe_router_dtype or "", context.dtype)
        super().__init__(context, model.num_experts, torch.promote_types(dtype, context.dtype))
        self.context = context
        self.coefficients = context.loss.router_losses
        self._balancing = [name for name in self.coefficients if name != "z_loss"]
        if model.moe_router_enable_expert_bias:
            self.add_buffer("bias", Layout((model.num_experts,)))
        else:
            self.bias = None

    def allocate(self, device: torch.device) -> None:
        """Start the bias and the tally at zero, once the module has its memory."""
        if self.bias is not None:
            self.bias.zero_()
        experts = self.context.model.num_experts
        self.tally = Tally(
            load=torch.zeros(experts, dtype=torch.int64, device=device),
            losses=torch.zeros(len(self.coefficients), dtype=torch.float64, device=device),
            global_counts=torch.zeros(experts, dtype=torch.int64, device=device),
        )

    @torch.no_grad()
    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts, and each expert's share of the choices.

        The shares are indexed [balancing loss, sample, expert]. This op counts in the tally, so it
        must run only once.
        """
        model = self.context.model
        scores = widened(logits) if model.softmax_follows_topk else self._scores(logits)
        ranking = scores if self.bias is None else scores + self.bias
        if model.moe_router_group_topk:
            ranking = self._within_best_groups(ranking)
        choices = ranking.topk(model.moe_router_topk).indices
        if not self.training:
            return choices.int(), scores.new_empty(0)

        counts = self._counts_by_sample(choices)
        self.tally.load += counts.sum(0)
        if not self._balancing:
            return choices.int(), scores.new_empty(0)
        if ranking is not scores:
            # The losses look at what the router would choose without its bias and its groups.
            counts = self._counts_by_sample(scores.topk(model.moe_router_topk).indices)
        return choices.int(), self._shares(counts, scores.dtype)

    def weigh(self, loss_weight: float, logits: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        """Return a column with each slot's weight. Backward adds the router's losses.

        Those enter the gradient `loss_weight` times, and never the language model's loss.
        """
        return _Weights.apply(logits, choices, shares, self, loss_weight)

    def slot_weights(self, logits: Tensor, choices: Tensor) -> Tensor:
        """Return what `weigh` does, without the losses."""
        model = self.context.model
        if model.softmax_follows_topk:
            weights = widened(logits).gather(1, choices.long()).softmax(1)
        else:
            weights = self._scores(logits).gather(1, choices.long())
        if model.moe_router_score_function != "softmax" and model.moe_router_topk > 1:
            weights = _normalized(weights)
        if model.moe_router_topk_scaling_factor:
            weights = weights * model.moe_router_topk_scaling_factor
        # Each slice of an expert has a slot of its own.
        weights = weights[..., None].expand(-1, -1, self.context.expert_parallel.slices)
        return weights.to(self.context.dtype).reshape(-1, 1)

    def losses(self, logits: Tensor, shares: Tensor) -> list[Tensor]:
        """Return this rank's part of each of the microbatch's losses, without its coefficient."""
        model = self.context.model
        losses = []
        if self._balancing:
            scores = self._scores(logits)
            if model.moe_router_score_function != "softmax":
                scores = _normalized(scores)
            samples = self._sample_of_each_token(logits.device)
            losses += [model.num_experts * (share[samples] * scores).sum() for share in shares]
        if "z_loss" in self.coefficients:
            losses.append(widened(logits).logsumexp(1).square().sum())
        tokens = self.context.micro_batch_size * model.seq_length
        return [loss / tokens for loss in losses]

    def _scores(self, logits: Tensor) -> Tensor:
        match self.context.model.moe_router_score_function:
            case "softmax":
                return widened(logits).softmax(1)
            case "sigmoid":
                return widened(logits).sigmoid()
            case "sqrtsoftplus":
                return F.softplus(widened(logits)).sqrt()

    def _within_best_groups(self, ranking: Tensor) -> Tensor:
        """Rule out the experts of all groups but those whose best experts rank highest."""
        model = self.context.model
        assert model.moe_router_group_topk is not None
        grouped = ranking.view(len(ranking), model.moe_router_num_groups or 1, -1)
        best_in_group = grouped.topk(model.moe_router_topk // model.moe_router_group_topk).values
        group_scores = best_in_group.sum(-1)
        best_groups = group_scores.topk(model.moe_router_group_topk).indices
        is_ruled_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, 0)
        return grouped.masked_fill(is_ruled_out[..., None], -torch.inf).flatten(1)

    def _counts_by_sample(self, choices: Tensor) -> Tensor:
        """Return how often this rank's tokens of each sample have chosen each expert."""
        experts = self.context.model.num_experts
        cells = (experts * self._sample_of_each_token(choices.device)[:, None] + choices).flatten()
        counts = choices.new_zeros(self.context.micro_batch_size * experts)
        return counts.index_add_(0, cells, torch.ones_like(cells)).view(-1, experts)

    def _shares(self, own_counts: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the shares for `choose`, given the counts of only this rank's tokens."""
        context = self.context
        by_sample = context.parallel.group.all_reduce(own_counts)()
        if "global_aux_loss" in self._balancing:
            self.tally.global_counts += context.replica_group.all_reduce(by_sample.sum(0))()
        by_sample = context.context_group.all_reduce(by_sample)()
        counts_by_loss = {
            "seq_aux_loss": by_sample,
            "aux_loss": by_sample.sum(0).expand_as(by_sample),
            "global_aux_loss": self.tally.global_counts.expand_as(by_sample),
        }
        counts = torch.stack([counts_by_loss[name] for name in self._balancing]).to(dtype)
        return counts / counts.sum(-1, keepdim=True)

    def _sample_of_each_token(self, device: torch.device) -> Tensor:
        return self.context.own_token_indices(device) // len(self.context.held_positions)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + TINY)


class _Weights(torch.autograd.Function):
    """Saves only its inputs. The losses are computed in backward, which runs once in any plan."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, choices: Tensor, shares: Tensor, router: Router, weight: float
    ) -> Tensor:
        ctx.save_for_backward(logits, choices, shares)
        ctx.router = router
        ctx.loss_weight = weight
        return router.slot_weights(logits, choices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, choices, shares = ctx.saved_tensors
        router = ctx.router
        leaf = widened(logits.detach()).requires_grad_()
        with torch.enable_grad():
            weights = router.slot_weights(leaf, choices)
            losses = router.losses(leaf, shares.detach())
        loss_grads = [
            leaf.new_full((), ctx.loss_weight * coefficient)
            for coefficient in router.coefficients.values()
        ]
        (grad_logits,) = torch.autograd.grad([weights, *losses], leaf, [grad, *loss_grads])
        if losses:
            router.tally.losses += torch.stack(losses)
        return grad_logits.to(logits.dtype), None, None, None, None
