"""Working in fp32 beside 16-bit tensors, above all for the sums of weight gradients."""

import torch
from torch import Tensor

# Eager ops widen a large tensor in this many blocks, so that no whole fp32 copy of it exists.
WIDENED_BLOCKS = 8
# A matmul on fewer rows than this would be slow.
MIN_BLOCK_ROWS = 256


def widened(tensor: Tensor) -> Tensor:
    """Return an fp32 copy of a 16-bit tensor, and any wider tensor itself."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widen_gradients(module: torch.nn.Module) -> None:
    """Make autograd keep the gradients of 16-bit weights in fp32."""
    for weight in module.parameters():
        weight.grad_dtype = torch.promote_types(weight.dtype, torch.float32)


def add_weight_gradient(weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """Do `weight.grad += grad.T @ inputs`, without a 16-bit product to write, read and add."""
    # With a beta of 0, addmm ignores what a new gradient's memory holds.
    beta = 1
    if weight.grad is None:
        weight.grad = torch.empty_like(weight, dtype=weight.grad_dtype)
        beta = 0
    total = weight.grad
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
