"""Weight gradients, summed in fp32 by the matmul that makes them."""

import torch
from torch import Tensor

# The CPU widens at most this share of the larger operand at a time, but no fewer columns.
WIDENED_BLOCKS, MIN_BLOCK_COLUMNS = 8, 256


def add_weight_gradient(weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """`weight.grad += grad.T @ inputs`, without a 16-bit product to write, read and add."""
    total, beta = weight.grad, 1
    if total is None:
        total = weight.grad = torch.empty_like(weight, dtype=weight.grad_dtype)
        beta = 0
    if total.dtype == grad.dtype:
        total.addmm_(grad.t(), inputs, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, grad.t(), inputs, out_dtype=total.dtype, beta=beta, out=total)
    else:
        # The CPU has no such matmul. A product of two 16-bit numbers is exact in fp32, so
        # widening the operands gives the same sums.
        inputs, rows = inputs.float(), total.shape[0]
        step = max(MIN_BLOCK_COLUMNS, -(-rows // WIDENED_BLOCKS))
        blocks = (
            [(total, grad)]
            if step >= rows
            else zip(total.split(step), grad.split(step, 1), strict=True)
        )
        for block, columns in blocks:
            block.addmm_(columns.float().t(), inputs, beta=beta)


def widen_gradients(module: torch.nn.Module) -> None:
    """Make autograd keep the gradients of 16-bit weights in fp32."""
    for weight in module.parameters():
        weight.grad_dtype = torch.promote_types(weight.dtype, torch.float32)
