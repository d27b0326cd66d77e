"""The embedding and the loss, with the vocabulary divided among tensor-parallel ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.device.kernels import Kernels
from megasel.parallel.layout import Layout, ShardedModule
from megasel.parallel.linear import TensorParallel, sum_across_ranks

# The loss holds the logits of one slice of the tokens at a time. Thinner slices than
# MIN_SLICE_TOKENS would leave the matmuls waiting for memory.
LOSS_SLICES = 8
MIN_SLICE_TOKENS = 128


class VocabParallelTable(ShardedModule):
    """A row per token: the input embedding, the output layer, or both."""

    def __init__(
        self, vocab_size: int, width: int, multiple: int, parallel: TensorParallel, kernels: Kernels
    ) -> None:
        """Each rank's rows are padded to a `multiple`. Padding takes no part in anything."""
        super().__init__()
        self.parallel = parallel
        self.rows = -(-vocab_size // (multiple * parallel.group.size)) * multiple
        self.first_row = self.rows * parallel.group.rank
        self.real_rows = min(max(vocab_size - self.first_row, 0), self.rows)
        layout = Layout((vocab_size, width), 0, ((self.first_row, self.rows),))
        self.weight = self.add_parameter("weight", layout)
        self.exponentiate = kernels.fuse(_exponentiate)
        self.logit_gradients = kernels.fuse(_logit_gradients)

    def embed(self, tokens: Tensor) -> Tensor:
        if self.parallel.group.size == 1:
            return F.embedding(tokens, self.weight)
        rows, owned = self.locate(tokens)
        partial = F.embedding(rows, self.weight).masked_fill_(~owned[:, None], 0)
        return sum_across_ranks(partial, self.parallel)

    def loss(self, hidden: Tensor, labels: Tensor, weight: float) -> Tensor:
        """`weight` times the summed cross-entropy of this table's logits."""
        return _SlicedLoss.apply(hidden, self.weight, labels, weight, self, torch.is_grad_enabled())

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's local row (any row where another rank has it), and whether it is here."""
        rows = tokens - self.first_row
        return rows.clamp(0, self.rows - 1), (rows >= 0) & (rows < self.rows)


def _exponentiate(logits: Tensor, rows: Tensor, owned: Tensor, real: int) -> tuple[Tensor, Tensor]:
    """exp(logits - max), in place where it can be, and this rank's (max, sum, label's logit)."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    label_logit = torch.where(owned, logits.gather(1, rows[:, None])[:, 0], 0)
    # Not -inf: a rank may hold nothing but padding, and -inf minus -inf is NaN.
    logits[:, real:] = torch.finfo(logits.dtype).min
    largest = logits.amax(1)
    exponentials = logits.sub_(largest[:, None]).exp_()
    return exponentials, torch.stack([largest, exponentials.sum(1), label_logit])


def _logit_gradients(
    exponentials: Tensor, factor: Tensor, rows: Tensor, at_label: Tensor, dtype: torch.dtype
) -> Tensor:
    exponentials.mul_(factor[:, None])
    return exponentials.scatter_add_(1, rows[:, None], at_label[:, None]).to(dtype)


class _SlicedLoss(torch.autograd.Function):
    """Computes the gradients along with the loss, while a slice's logits are at hand.

    That takes the same three matmuls as holding all logits until backward.
    """

    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor,
        matrix: Tensor,
        labels: Tensor,
        weight: float,
        table: VocabParallelTable,
        training: bool,
    ) -> Tensor:
        hidden = table.parallel.gather(own)()
        rows, owned = table.locate(labels)
        grad_hidden = torch.empty_like(hidden) if training else None
        grad_matrix = torch.empty_like(matrix) if training else None
        losses = []
        step = max(MIN_SLICE_TOKENS, -(-len(hidden) // LOSS_SLICES))
        for start in range(0, len(hidden), step):
            part = slice(start, start + step)
            exponentials, own_stats = table.exponentiate(
                hidden[part] @ matrix.t(), rows[part], owned[part], table.real_rows
            )
            largest, sums, label_logit = table.parallel.group.all_gather(own_stats[None])().unbind(
                1
            )
            log_total = (largest + sums.log()).logsumexp(0)
            losses.append((log_total - label_logit.sum(0)).sum())
            if grad_hidden is not None and grad_matrix is not None:
                # `weight` carries fp16's loss scale, so it must enter before the rounding.
                factor = (own_stats[0] - log_total).exp() * weight
                at_label = owned[part].to(factor.dtype) * -weight
                exponentials = table.logit_gradients(
                    exponentials, factor, rows[part], at_label, matrix.dtype
                )
                torch.mm(exponentials, matrix, out=grad_hidden[part])
                grad_matrix.addmm_(exponentials.t(), hidden[part], beta=1 if start else 0)
            del exponentials  # Or two slices would be alive during the next matmul.
        if grad_hidden is not None:
            ctx.save_for_backward(table.parallel.reduce(grad_hidden)(), grad_matrix)
        return torch.stack(losses).sum() * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_matrix = ctx.saved_tensors
        return grad_hidden.mul_(grad), grad_matrix.mul_(grad), None, None, None, None
