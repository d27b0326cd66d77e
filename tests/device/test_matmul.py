import pytest
import torch

from megasel.device.matmul import add_weight_gradient


def accumulation_errors(device, rows):
    """Against float64, over 8 microbatches: ours, and that of adding 16-bit products in fp32."""
    random = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.empty(rows, 24, dtype=torch.bfloat16, device=device))
    weight.grad_dtype = torch.float32
    exact = rounded = 0
    for _ in range(8):
        grad, inputs = (torch.randn(64, n, generator=random).to(weight) for n in (rows, 24))
        add_weight_gradient(weight, grad, inputs)
        exact = exact + grad.double().t() @ inputs.double()
        rounded = rounded + (grad.t() @ inputs).float()
    return [((each - exact).norm() / exact.norm()).item() for each in (weight.grad, rounded)]


@pytest.mark.parametrize("rows", [40, 600], ids=["one block", "uneven blocks"])
def test_no_microbatchs_gradient_is_rounded_to_16_bits(rows):
    own, rounded = accumulation_errors(torch.device("cpu"), rows)
    assert own < 1e-6
    assert rounded > 1e-3
