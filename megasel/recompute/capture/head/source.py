"""The logits of one call of the output layer, as a matrix with a row for each token."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.device.matmul import add_product, slice_tokens, widened
from megasel.torch_private import running_compilation, version_of, without_autocast

# The elements in a piece. On the CPU a piece fits in the cache, and on a GPU it has enough rows to
# occupy every multiprocessor.
PIECE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 25}
# Pieces start at multiples of this many rows, so that each row's address is aligned as it is in the
# whole. CUDA's softmax sums in an order that depends on that alignment.
ROW_ALIGNMENT = 8

# Takes a piece of the logits and the rows that it covers, and returns their gradient.
GradientOfPiece = Callable[[Tensor, slice], Tensor]


class Operands(NamedTuple):
    """The arguments of `F.linear`, or their gradients."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class LogitSource:
    """Holds the logits, or else computes them from the output layer's operands."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor | None
    ) -> None:
        """Without `logits`, they are computed a slice at a time, in the type of `weight`."""
        self.hidden = hidden.detach()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.rows = hidden.shape[:-1].numel()
        self.width = len(weight)
        self.device = weight.device
        self.dtype = weight.dtype if logits is None else logits.dtype
        self.is_sliced = logits is None
        # Whether something has needed all of the logits at once, so that slices would save nothing.
        self.was_read_whole = False
        # Whether the logits, or a tensor made from them, were changed in place.
        self.was_edited = False
        # Whether the user still has the tensor that the output layer returned.
        self.is_held = True
        # The `torch.compile` under which the output layer ran, if there was one.
        self.compilation = running_compilation()
        self._logits = None if logits is None else logits.detach().view(self.rows, self.width)
        self._versions = self._operand_versions()
        self._has_own_weights = False

    def pieces(self, rows: range) -> Iterator[tuple[Tensor, slice]]:
        """Yield pieces of the logits that cover `rows`, each with the rows that it has."""
        for logits, covered in self._slices(rows):
            for piece in self._pieces_of(covered):
                yield logits[piece.start - covered.start : piece.stop - covered.start], piece

    def whole(self) -> Tensor:
        """Return all of the logits, which the caller must not change."""
        if self._logits is None:
            self._logits = self._compute(self.hidden).view(self.rows, self.width)
        return self._logits

    def take(self) -> Tensor:
        """Return all of the logits for the caller to change. A later read computes them again."""
        logits = self.whole()
        if not self._can_compute:
            return logits.clone()
        self._logits = None
        return logits

    def release_if_idle(self) -> None:
        """Free the logits if the user does not hold them, and the loss works on real tensors."""
        if self.was_read_whole and not self.is_held and self._can_compute:
            self._logits = None

    def whole_gradient(self, gradient_of: GradientOfPiece) -> Tensor:
        """Return the gradient of all logits, which usually takes their place in memory.

        Overwriting logits that the user holds costs a copy of the weight. With fewer tokens than
        channels, a second copy of the logits is smaller than that.
        """
        if self._can_compute and (not self.is_held or self.rows > self.weight.shape[1]):
            logits = gradient = self.take()
        else:
            logits = self.whole()
            gradient = torch.empty_like(logits)
        for piece in self._pieces_of(slice(0, self.rows)):
            gradient[piece] = gradient_of(logits[piece], piece)
        return gradient

    def sliced_gradients(self, gradient_of: GradientOfPiece, needs: tuple[bool, ...]) -> Operands:
        """Return the gradients of the operands, of which `needs` says which are wanted.

        Those of the weight and the bias are summed in fp32, or in a wider type.
        """
        needs_hidden, needs_weight, needs_bias = needs[:3]
        sum_dtype = torch.promote_types(self.dtype, torch.float32)
        hidden = self.hidden.reshape(self.rows, -1)
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = torch.empty_like(self.weight, dtype=sum_dtype) if needs_weight else None
        grad_bias = hidden.new_zeros(self.width, dtype=sum_dtype) if needs_bias else None
        for logits, covered in self._slices(range(self.rows), are_overwritten=True):
            for piece in self._pieces_of(covered):
                own = logits[piece.start - covered.start : piece.stop - covered.start]
                own.copy_(gradient_of(own, piece))
                if grad_bias is not None:
                    grad_bias += widened(own).sum(0)
            # By now `logits` holds its own gradient.
            with without_autocast():
                if grad_hidden is not None:
                    torch.mm(logits, self.weight, out=grad_hidden[covered])
                if grad_weight is not None:
                    add_product(grad_weight, logits, hidden[covered], is_first=covered.start == 0)
        return Operands(grad_hidden, grad_weight, grad_bias)

    def copy_weights(self) -> None:
        """Make sure that the logits can be read even after the weights have changed."""
        if self._logits is not None or self._has_own_weights:
            return
        if not self._can_compute:
            return  # A read will raise the error, if there ever is one.
        self.hidden = self.hidden.clone()
        self.weight = self.weight.to(self.dtype, copy=True)
        if self.bias is not None:
            self.bias = self.bias.to(self.dtype, copy=True)
        self._versions = self._operand_versions()
        self._has_own_weights = True

    def _slices(self, rows: range, are_overwritten: bool = False) -> Iterator[tuple[Tensor, slice]]:
        """Yield slices of the logits that cover `rows`. Each is valid until the next one."""
        start = rows.start - rows.start % ROW_ALIGNMENT
        if not self.is_sliced or (self._logits is not None and not are_overwritten):
            yield self.whole()[start : rows.stop], slice(start, rows.stop)
            return
        hidden = self.hidden.reshape(self.rows, -1)
        step = slice_tokens(self.rows, self.device.type)
        memory = hidden.new_empty(min(step, rows.stop - start), self.width)
        for first in range(start, rows.stop, step):
            covered = slice(first, min(first + step, rows.stop))
            yield self._compute(hidden[covered], out=memory[: covered.stop - first]), covered

    def _pieces_of(self, covered: slice) -> Iterator[slice]:
        """Cut a slice of rows into pieces."""
        step = PIECE_ELEMENTS[self.device.type] // self.width
        step = max(ROW_ALIGNMENT, step - step % ROW_ALIGNMENT)
        # The last piece never has a single row, whose sum torch would divide among its threads.
        starts = range(covered.start, max(covered.start + 1, covered.stop - 1), step)
        return (slice(start, stop) for start, stop in pairwise([*starts, covered.stop]))

    def _compute(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the logits of these hidden states."""
        self._check_operands()
        weight = self.weight.to(self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with without_autocast():
            if out is None:
                return F.linear(hidden.to(self.dtype), weight, bias)
            if bias is None:
                return torch.mm(hidden, weight.t(), out=out)
            return torch.addmm(bias, hidden, weight.t(), out=out)

    def _operand_versions(self) -> list[int]:
        operands = self.hidden, self.weight, self.bias
        return [version_of(operand) for operand in operands if operand is not None]

    @property
    def _can_compute(self) -> bool:
        """Whether the operands are still those of the forward pass."""
        was_freed = not self.weight.untyped_storage().nbytes()
        return not was_freed and self._operand_versions() == self._versions

    def _check_operands(self) -> None:
        """Refuse to compute logits other than those of the forward pass."""
        if not self._can_compute:
            raise RuntimeError(
                "megasel: these logits must be computed again, but the output layer's input or "
                "weight has changed since the forward pass; read them before you change it"
            )
