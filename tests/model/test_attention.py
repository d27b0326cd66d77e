from contextlib import closing

import pytest
import torch
from torch.nn.attention import SDPBackend

from megasel.device.memory import MemoryMeter
from megasel.model.blocked_attention import blocked_attention
from megasel.model.heads import Heads
from megasel.model.sdpa import sdpa_attention, seeded
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite, RNGTracker

SITE = RandomSite(RNGTracker(0), (0, 1), 0, "attn.weights")


def random_qkv(heads, dtype=torch.float32):
    width = (heads.heads + 2 * heads.groups) * heads.size
    generator = torch.Generator().manual_seed(0)
    return (
        torch.randn(heads.batch * heads.length, width, generator=generator)
        .to(dtype)
        .requires_grad_()
    )


@pytest.mark.parametrize("length", [1, 63, 64, 150])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_the_blocked_kernel_equals_sdpa(length, groups, dtype, tolerance):
    heads = Heads(2, length, 4, groups, 8, 0)
    qkv = random_qkv(heads, dtype)
    ours = blocked_attention(qkv, heads, DropoutRate(0), SITE)
    theirs = sdpa_attention(qkv, heads, DropoutRate(0), SITE, [SDPBackend.FLASH_ATTENTION], True)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    gradients = [torch.autograd.grad(out, qkv, ours.detach().cos()) for out in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


def test_no_s_by_s_tensor_ever_exists_even_with_dropout():
    heads = Heads(2, 1024, 1, 1, 8, 0)
    qkv = random_qkv(heads)
    with closing(MemoryMeter(qkv.device)) as meter, meter.record() as memory:
        blocked_attention(qkv, heads, DropoutRate(0.1), SITE).sum().backward()
    one_score_matrix = 2 * 1024 * 1024 * 4
    assert 0 < memory.peak_bytes < one_score_matrix / 3


def test_seeding_repeats_and_leaves_the_generator_as_it_was():
    state, draws = torch.get_rng_state(), []
    for key in (2**100 + 1, 2**100 + 1, 2**100 + 2):
        with seeded(torch.device("cpu"), key):
            draws.append(torch.rand(4))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_seeding_one_gpu_touches_no_other(monkeypatch):
    own = torch.Generator().manual_seed(1)
    generators, state = {2: own}, own.get_state()
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda i: generators[i].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, i: generators[i].set_state(s))
    with seeded(torch.device("cuda", 2), 7):
        assert own.initial_seed() == 7 != torch.initial_seed()
    assert torch.equal(own.get_state(), state)
