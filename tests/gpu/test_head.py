"""The output layer and the loss on CUDA: their bits on a real GPU, and their bytes on any."""

import pytest
import torch

import megasel
from benchmarks.models import published
from megasel.device import matmul
from megasel.recompute.capture.head import source
from tests.capture.models import both, train
from tests.capture.test_head import LOSSES, Model, assert_close, batch, loss_with, usual
from tests.gpu.shapes import GIBIBYTE
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setitem(source.PIECE_ELEMENTS, "cuda", 512)
    monkeypatch.setattr(matmul, "MIN_SLICE_TOKENS", 24)
    with torch.device("cuda"):
        yield


@pytest.mark.real_gpu
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_keeps_its_bits_and_slices_change_only_sums(name):
    loss_of = loss_with(LOSSES[name])
    both(lambda: Model(torch.bfloat16), loss_of, {"activation_budget": 1}, steps=2)
    plain = train(Model(torch.float64), loss_of, None, steps=2)
    assert_close(train(Model(torch.float64), loss_of, {"exact": False}, steps=2), plain)


@pytest.mark.gpu(count=2)
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("start", [0, 1])
def test_logits_reach_another_gpu_only_when_they_are_read(start, exact):
    model = Model()
    megasel.selective_recompute(model, exact=exact)
    tokens, labels = batch()
    logits = model(tokens)[:, start:]
    before = torch.cuda.memory_allocated(1)
    sent = logits.to("cuda:1")
    assert sent.device == torch.device("cuda:1")
    assert torch.cuda.memory_allocated(1) == before
    loss = usual(sent, labels[:, start:].to("cuda:1"))
    assert loss.device == sent.device
    assert torch.cuda.memory_allocated(1) >= before + sent.nbytes
    loss.backward()
    assert model.head.weight.grad is not None


def highest_peak(budget, exact):
    """Train on 16,384 tokens, holding each step's logits until the next step has its own."""
    model = published("Qwen3 1.7B")
    handle = megasel.selective_recompute(model, memory_budget=budget, exact=exact)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(1000, (1, 16_384)).cuda()
    for _ in range(4):
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(), str(handle)


@pytest.mark.whole_gpu
@pytest.mark.filterwarnings("error:megasel")
@pytest.mark.parametrize(("gibibytes", "exact"), [(18, True), (15.1, False)])
def test_a_long_sequence_with_a_large_vocabulary_meets_a_tight_budget(gibibytes, exact):
    budget = int(gibibytes * GIBIBYTE)
    peak, report = on_ranks(1, highest_peak, budget, exact)[0]
    assert 0.95 * budget < peak <= budget, report
    assert "first of its kind" not in report
