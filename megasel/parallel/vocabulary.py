"""The embedding and the loss, with the vocabulary divided among the tensor-parallel ranks.

Like the linear layers, both add to the table's gradient themselves.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.device.kernels import Kernels
from megasel.device.matmul import WIDENED_BLOCKS, slice_tokens, widened
from megasel.device.softmax import softmax_terms, write_softmax
from megasel.parallel.layout import Init, Layout, Role, ShardedModule, WeightSpec
from megasel.parallel.tokens import TensorParallel
from megasel.torch_private import assert_on_device

# A compiled kernel serves one shape. So a last slice has one of this many sizes, and is filled up
# with tokens that have no label.
COMPILED_SLICE_SIZES = 4


@dataclass(frozen=True)
class LabelledTokens:
    """Which of a microbatch's tokens have a label."""

    # These are the indices of all tokens, with those that have a label first.
    order: Tensor
    # This many have one. It is on the host, so that no op has to wait for the device to read it.
    count: int

    def indices(self, multiple: int) -> Tensor:
        """Return the labelled tokens, filled up with others to a `multiple` where there are enough.

        There is always one, so that the output layer has a gradient in every microbatch.
        """
        return self.order[: max(1, -(-self.count // multiple)) * multiple]


class VocabParallelTable(ShardedModule):
    """A table with one row for each token id: the input embedding, the output layer, or both."""

    def __init__(
        self, vocab_size: int, width: int, multiple: int, parallel: TensorParallel, kernels: Kernels
    ) -> None:
        """Each rank's rows are padded to a `multiple`. The padding takes no part in anything."""
        super().__init__()
        self.parallel = parallel
        self.kernels = kernels
        self.rows = -(-vocab_size // (multiple * parallel.group.size)) * multiple
        self.first_row = self.rows * parallel.group.rank
        self.unpadded_rows = min(max(vocab_size - self.first_row, 0), self.rows)
        self.weight = self.add_parameter(
            "weight",
            Layout((vocab_size, width), dim=0, spans=((self.first_row, self.rows),)),
            WeightSpec(Init.NORMAL, decays=True, role=Role.WORD_TABLE),
        )
        self._softmax_terms = kernels.fuse(softmax_terms)
        self._write_softmax = kernels.fuse(write_softmax)

    def embed(self, tokens: Tensor, padding_idx: int | None = None) -> Tensor:
        """Look the tokens up. As in torch, the token `padding_idx` adds nothing to the gradient."""
        return _Lookup.apply(self.weight, tokens, self, padding_idx)

    def loss(
        self,
        hidden: Tensor,
        labels: Tensor,
        loss_weight: float,
        z_weight: float = 0,
        labelled: LabelledTokens | None = None,
    ) -> Tensor:
        """Return `loss_weight` times the summed cross-entropy. A negative label takes no loss.

        The gradient also has that of the z-loss, which is `z_weight` times the square of each
        token's log-normalizer. The table gets its gradient during this call, so backward must start
        from the result as it is, unscaled. With `labelled`, only those tokens get logits.
        """
        wants_gradients = torch.is_grad_enabled()
        return _SlicedLoss.apply(
            hidden, self.weight, labels, loss_weight, z_weight, self, wants_gradients, labelled
        )

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's local row, and whether this rank has the token at all.

        A token of another rank gets an arbitrary valid row.
        """
        rows = tokens - self.first_row
        return rows % self.rows, (rows >= 0) & (rows < self.rows)

    def cross_entropy(
        self,
        logits: Tensor,
        rows: Tensor,
        is_local: Tensor,
        token_weights: Tensor | None,
        z_weight: float,
    ) -> Tensor:
        """Return each token's loss. `rows` and `is_local` are what `locate` says of the labels.

        With `token_weights`, the gradient of the weighted loss is written over `logits`.
        """
        # This is not -inf, since a rank may hold nothing but padding, and -inf minus -inf is NaN.
        logits[:, self.unpadded_rows :] = torch.finfo(logits.dtype).min
        # Indexing stands in for `gather` and `scatter_`, which on the CPU may widen all the logits.
        at_labels = (torch.arange(len(rows), device=rows.device), rows)
        label_logits = widened(logits[at_labels])

        # A compiled kernel widens 16-bit logits in registers. Eager ops widen a block at a time.
        widens_in_memory = logits.dtype.itemsize == 2 and not self.kernels.fuses_pointwise
        blocks = logits.chunk(WIDENED_BLOCKS if widens_in_memory else 1)
        largest_by_block, sums_by_block = zip(*map(self._softmax_terms, blocks), strict=True)
        largest = torch.cat(largest_by_block)
        sums = torch.cat(sums_by_block)

        # One collective brings both numbers from every rank's part of the vocabulary.
        own = torch.stack([largest + sums.log(), torch.where(is_local, label_logits, 0)])
        log_sums_by_rank, labels_by_rank = self.parallel.group.all_gather(own[None])().unbind(1)
        log_normalizer = log_sums_by_rank.logsumexp(0)

        if token_weights is not None:
            probabilities = torch.stack([largest, label_logits]).sub_(log_normalizer).exp_()
            if z_weight:
                probabilities *= 1 + 2 * z_weight * log_normalizer
            largest_probability, label_probability = probabilities
            # The weights carry fp16's loss scale, so they must enter before anything is rounded.
            factors = largest_probability * token_weights
            largest_columns = largest[:, None].split(len(blocks[0]))
            factor_columns = factors[:, None].split(len(blocks[0]))
            for arguments in zip(blocks, largest_columns, factor_columns, strict=True):
                self._write_softmax(*arguments)
            label_gradients = (label_probability - is_local.to(label_logits.dtype)) * token_weights
            logits[at_labels] = label_gradients.to(logits.dtype)
        return log_normalizer - labels_by_rank.sum(0)


class _Lookup(torch.autograd.Function):
    """An embedding. torch's would make a 16-bit gradient of the whole table in each microbatch."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, tokens: Tensor, table: VocabParallelTable, padding_idx: int | None
    ) -> Tensor:
        ctx.matrix = matrix
        ctx.tokens = tokens
        ctx.table = table
        ctx.padding_idx = padding_idx
        rows, is_local = table.locate(tokens)
        partial = F.embedding(rows, matrix)
        if table.parallel.group.size > 1:
            partial.masked_fill_(~is_local[:, None], 0)
        return table.parallel.reduce(partial)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        matrix = ctx.matrix
        table = ctx.table
        rows, is_local = table.locate(ctx.tokens)
        grad = widened(table.parallel.gather(grad)())
        if table.parallel.group.size > 1:
            grad = grad.masked_fill(~is_local[:, None], 0)
        if matrix.grad is None:
            matrix.grad = torch.zeros_like(matrix, dtype=grad.dtype)
        # Restoring the padding token's row costs less than masking every token. The row cannot
        # simply be zeroed, since a tied output layer has added to it.
        pad_row = -1 if ctx.padding_idx is None else ctx.padding_idx - table.first_row
        pad_gradient = matrix.grad[pad_row].clone() if 0 <= pad_row < table.rows else None
        # On CUDA the order of these sums is fixed only under --deterministic-mode.
        matrix.grad.index_add_(0, rows, grad)
        if pad_gradient is not None:
            matrix.grad[pad_row] = pad_gradient
        return None, None, None, None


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
        loss_weight: float,
        z_weight: float,
        table: VocabParallelTable,
        wants_gradients: bool,
        labelled: LabelledTokens | None,
    ) -> Tensor:
        hidden = table.parallel.gather(own)()
        per_slice = slice_tokens(len(hidden), table.kernels.device_type)
        chosen = None
        if labelled:
            is_compiled = table.kernels.fuses_pointwise
            chosen = labelled.indices(-(-per_slice // COMPILED_SLICE_SIZES) if is_compiled else 1)
            labels = labels[chosen]
        rows, is_local = table.locate(labels)
        is_labelled = (labels >= 0).to(torch.promote_types(own.dtype, torch.float32))
        grad_hidden = None
        if wants_gradients:
            grad_hidden = torch.empty_like(hidden) if chosen is None else torch.zeros_like(hidden)
        starts = range(0, len(labels), per_slice)
        slice_losses = is_labelled.new_empty(len(starts))
        for start in table.kernels.rounds(starts):
            part = slice(start, start + per_slice)
            inputs = hidden[part] if chosen is None else hidden[chosen[part]]
            logits = F.linear(inputs, matrix)
            token_weights = is_labelled[part] * loss_weight if wants_gradients else None
            losses = table.cross_entropy(
                logits, rows[part], is_local[part], token_weights, z_weight
            )
            torch.sum(losses.mul_(is_labelled[part]), 0, out=slice_losses[start // per_slice])
            if grad_hidden is not None:
                # By now `logits` holds its own gradient.
                if chosen is None:
                    torch.mm(logits, matrix, out=grad_hidden[part])
                else:
                    grad_hidden.index_copy_(0, chosen[part], logits @ matrix)
                table.kernels.add_weight_gradient(matrix, logits, inputs)
            del logits, inputs  # Otherwise two slices would be alive during the next matmul.
        if grad_hidden is not None:
            ctx.save_for_backward(table.parallel.reduce(grad_hidden)())
        return slice_losses.sum() * loss_weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        assert_on_device(grad == 1, "scale the loss through its `loss_weight`, not afterwards")
        (grad_hidden,) = ctx.saved_tensors
        return grad_hidden, None, None, None, None, None, None, None
