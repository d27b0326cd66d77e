"""Working in fp32 beside 16-bit tensors, above all for the sums of weight gradients."""

import torch
from torch import Tensor

# Eager ops widen a large tensor in this many blocks, so that no whole fp32 copy of it exists.
WIDENED_BLOCKS = 8
# A matmul on fewer rows than this would be slow.
MIN_BLOCK_ROWS = 256
# A loss may hold the logits of one slice of the tokens at a time. Thinner slices than
# MIN_SLICE_TOKENS would leave the matmuls waiting for memory, and thicker ones than
# MAX_SLICE_TOKENS would be no faster.
SLICES = 8
MIN_SLICE_TOKENS = 128
MAX_SLICE_TOKENS = {"cuda": 2048, "cpu": 512}


def slice_tokens(tokens: int, device_type: str) -> int:
    """Return how many of the tokens go through a matmul at once, when they go in slices."""
    per_slice = max(MIN_SLICE_TOKENS, -(-tokens // SLICES))
    return min(per_slice, MAX_SLICE_TOKENS[device_type])


def widened(tensor: Tensor) -> Tensor:
    """Return an fp32 copy of a 16-bit tensor, and any wider tensor itself."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widen_gradients(module: torch.nn.Module) -> None:
    """Make autograd keep the gradients of 16-bit weights in fp32."""
    for weight in module.parameters():
        weight.grad_dtype = torch.promote_types(weight.dtype, torch.float32)


def add_weight_gradient(weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """Do `weight.grad += grad.T @ inputs`, without a 16-bit product to write, read and add."""
    is_first = weight.grad is None
    if weight.grad is None:
        weight.grad = torch.empty_like(weight, dtype=weight.grad_dtype)
    add_product(weight.grad, grad, inputs, is_first)


def add_product(total: Tensor, grad: Tensor, inputs: Tensor, is_first: bool) -> None:
    """Do `total += grad.T @ inputs`. The first product ignores what the memory of `total` holds."""
    beta = 0 if is_first else 1
    if total.dtype == grad.dtype:
        total.addmm_(grad.t(), inputs, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, grad.t(), inputs, out_dtype=total.dtype, beta=beta, out=total)
    else:
        _add_with_widened_operands(total, grad, inputs.float(), beta)


def _add_with_widened_operands(total: Tensor, grad: Tensor, inputs: Tensor, beta: int) -> None:
    """Stand in for the matmul with 16-bit operands and an fp32 result, which the CPU lacks.

    A product of two 16-bit numbers is exact in fp32, so widening the operands gives the same sums.
    """
    rows = max(MIN_BLOCK_ROWS, -(-len(total) // WIDENED_BLOCKS))
    if rows >= len(total):  # Splitting takes the host longer than a small matmul.
        total.addmm_(grad.float().t(), inputs, beta=beta)
        return
    for block, columns in zip(total.split(rows), grad.split(rows, 1), strict=True):
        block.addmm_(columns.float().t(), inputs, beta=beta)
