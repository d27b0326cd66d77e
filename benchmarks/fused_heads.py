"""The peers of `whole_step`: losses that never hold all logits, and checkpointed layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

IGNORED_LABEL = -100
# The tokens in one chunk of logits. On the CPU, sizes from 32 to 1,024 were no faster or smaller.
CHUNK_TOKENS = 128
# The entries of the vocabulary in one of TRL's tiles. Its own choice would span a small vocabulary.
TRL_TILE_ENTRIES = 128

# A function from a batch of tokens to their loss. Its other keywords go to the model.
Loss = Callable[..., Tensor]


@dataclass(frozen=True)
class Peer:
    """A way to train without megasel."""

    has_chunked_loss: bool = False
    # One layer in this many is checkpointed, or none if it is 0.
    checkpoint_every: int = 0

    def apply(self, model: PreTrainedModel) -> Loss:
        """Change the model, and return the function that computes its loss."""
        if self.checkpoint_every:
            model.gradient_checkpointing_enable()
            for index, layer in enumerate(model.model.layers):
                layer.gradient_checkpointing = index % self.checkpoint_every == 0
        if not self.has_chunked_loss:
            return partial(own_loss, model)
        if getattr(model.config, "final_logit_softcapping", None):
            return trl_loss(model)
        return partial(chunked_loss, model)


def own_loss(model: PreTrainedModel, tokens: Tensor, **inputs: object) -> Tensor:
    """Return the loss as transformers computes it."""
    return model(tokens, labels=tokens, **inputs).loss


def chunked_loss(model: PreTrainedModel, tokens: Tensor, **inputs: object) -> Tensor:
    """Return the loss by torch's chunked function, or by `ChunkedLoss` where torch has none."""
    hidden = model.model(tokens, **inputs).last_hidden_state.flatten(0, 1)
    # Shifting the labels, and not the hidden states, saves a copy of those.
    labels = F.pad(tokens[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
    if not hasattr(F, "linear_cross_entropy"):
        return ChunkedLoss.apply(hidden, model.lm_head.weight, labels)
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=CHUNK_TOKENS, chunking_method=None
    )
    return F.linear_cross_entropy(hidden, model.lm_head.weight, labels, options=options)


def trl_loss(model: PreTrainedModel) -> Loss:
    """Give the model TRL's fused head, which can cap its logits, and return its loss function."""
    from trl.trainer import utils

    utils._CHUNKED_LOGPROB_CHUNK_SIZE = TRL_TILE_ENTRIES
    utils.add_fused_lm_head(model)
    return partial(own_loss, model, fused_lm_head=True)


class ChunkedLoss(torch.autograd.Function):
    """The output layer and the mean loss, with gradients taken in the forward pass as in Liger."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if weight.requires_grad else None
        counted = (labels != IGNORED_LABEL).float()
        shares = counted / counted.sum()
        loss = shares.new_zeros(())
        for start in range(0, len(hidden), CHUNK_TOKENS):
            rows = slice(start, start + CHUNK_TOKENS)
            targets = labels[rows, None].clamp(min=0)
            share = shares[rows, None]
            log_probabilities = F.linear(hidden[rows], weight).log_softmax(1, dtype=torch.float32)
            loss -= (log_probabilities.gather(1, targets) * share).sum()
            gradient = log_probabilities.exp_().mul_(share).scatter_add_(1, targets, -share)
            gradient = gradient.to(hidden.dtype)
            torch.mm(gradient, weight, out=hidden_gradient[rows])
            if weight_gradient is not None:
                weight_gradient.addmm_(gradient.T, hidden[rows])
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [each if each is None else each.mul_(loss_gradient) for each in ctx.saved_tensors]
        return *scaled, None
