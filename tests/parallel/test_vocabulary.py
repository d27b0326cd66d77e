from contextlib import closing

import pytest
import torch
import torch.nn.functional as F

from megasel.device.kernels import Kernels
from megasel.device.matmul import widen_gradients
from megasel.device.memory import MemoryMeter
from megasel.parallel.tokens import TensorParallel
from megasel.parallel.vocabulary import VocabParallelTable


def problem(vocab, width, tokens, spread):
    random = torch.Generator().manual_seed(0)
    table = VocabParallelTable(vocab, width, 128, TensorParallel(), Kernels())
    table.weight.detach().normal_(0, spread, generator=random)
    hidden = torch.randn(tokens, width, generator=random).requires_grad_()
    return table, hidden, torch.randint(vocab, (tokens,), generator=random)


@pytest.mark.parametrize("tokens", [1, 128, 129, 1100])
@pytest.mark.parametrize("spread", [0.1, 100], ids=["usual", "logits that overflow exp"])
@pytest.mark.quick
def test_the_sliced_loss_is_cross_entropy(tokens, spread):
    table, hidden, labels = problem(200, 8, tokens, spread)
    ours = table.loss(hidden, labels, 1 / tokens)
    plain = F.cross_entropy(F.linear(hidden, table.weight[:200]), labels)
    torch.testing.assert_close(ours, plain)
    ours.backward()
    expected = torch.autograd.grad(plain, (hidden, table.weight))
    gradients = hidden.grad, table.weight.grad
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=3e-5 * spread)


def test_a_loss_that_is_scaled_afterwards_is_refused():
    table, hidden, labels = problem(200, 8, 4, 0.1)
    with pytest.raises(RuntimeError, match="through its `loss_weight`"):
        (3 * table.loss(hidden, labels, 1)).backward()


def test_the_loss_peaks_under_half_of_one_logits_tensor():
    vocab, tokens = 50_304, 4096
    with closing(MemoryMeter(torch.device("cpu"))) as meter, meter.record() as memory:
        table, hidden, labels = problem(vocab, 256, tokens, 0.02)
        table.loss(hidden, labels, 1 / tokens).backward()
    assert 2 * table.weight.nbytes < memory.peak_bytes < vocab * tokens * 4 / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_never_widened_whole(dtype):
    vocab, tokens = 20_000, 128
    table, hidden, labels = problem(vocab, 8, tokens, 0.5)
    table, hidden = table.to(dtype), hidden.detach().to(dtype).requires_grad_()
    widen_gradients(table)
    with closing(MemoryMeter(torch.device("cpu"))) as meter, meter.record() as memory:
        loss = table.loss(hidden, labels, 1)
        loss.backward()
    logits = 2 * vocab * tokens
    assert logits < memory.peak_bytes < 2 * logits, "an fp32 copy alone takes twice the logits"
    matrix = table.weight.detach()[:vocab].double().requires_grad_()
    plain = F.cross_entropy(F.linear(hidden.detach().double(), matrix), labels, reduction="sum")
    plain.backward()
    assert loss.item() == pytest.approx(plain.item(), rel=1e-3)
    assert table.weight.grad.dtype == torch.float32
    torch.testing.assert_close(
        table.weight.grad[:vocab].double(), matrix.grad, rtol=0.05, atol=0.02
    )
    assert not table.weight.grad[vocab:].any()
