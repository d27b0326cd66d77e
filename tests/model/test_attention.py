from contextlib import closing
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from megasel.device.memory import MemoryMeter
from megasel.model.attention.blocked import blocked_attention
from megasel.model.attention.cuda import sdpa_attention, seeded
from megasel.model.attention.heads import Heads, Visibility
from megasel.model.microbatch import Documents
from megasel.recompute.allocations import Allocations
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite, RNGTracker

SITE = RandomSite(RNGTracker(0), (0, 1), 0, "attn.weights")


def random_qkv(heads, dtype=torch.float32):
    width = (heads.query_heads + 2 * heads.kv_heads) * heads.size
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


def documents(*bounds, device="cpu"):
    return Documents(bounds, torch.tensor(bounds, dtype=torch.int32, device=device))


def each_document_alone(qkv, heads, bounds, window):
    contexts = []
    for start, stop in pairwise(bounds):
        by_head = qkv[start:stop].unflatten(1, (-1, heads.size)).transpose(0, 1)
        seen = torch.ones(stop - start, stop - start).tril().triu(-(window or stop)).bool()
        parts = by_head.split([heads.query_heads, heads.kv_heads, heads.kv_heads])
        context = F.scaled_dot_product_attention(*parts, seen, scale=0.3, enable_gqa=True)
        contexts.append(context.transpose(0, 1).flatten(1))
    return torch.cat(contexts)


WINDOWS = [None, 1, 63, 64, 100]
# Where documents start and end, in two samples of 150 tokens.
BOUNDS = [None, (0, 150, 300), (0, 1, 2, 64, 149, 150, 213, 215, 278, 300), (0, 10, 150, 300)]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("bounds", BOUNDS)
@pytest.mark.quick
def test_masked_attention_equals_each_document_alone(window, bounds):
    heads = Heads(2, 150, 4, 2, 8, 0, softmax_scale=0.3)
    qkv = random_qkv(heads, torch.float64)
    visibility = Visibility(window, bounds and documents(*bounds))
    theirs = each_document_alone(qkv, heads, bounds or (0, 150, 300), window)
    ours = blocked_attention(qkv, heads, DropoutRate(0), SITE, visibility)
    gradients = [torch.autograd.grad(out, qkv, ours.detach().cos()) for out in (ours, theirs)]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*gradients)
    assert not torch.allclose(ours, each_document_alone(qkv, heads, (0, 149, 300), window))


@pytest.mark.parametrize(
    "visibility", [Visibility(64), Visibility(None, documents(*range(0, 4097, 128)))]
)
def test_hidden_blocks_are_not_computed(visibility):
    heads = Heads(2, 2048, 1, 1, 8, 0)

    def flops(*limits):
        with Allocations([]) as allocations:
            blocked_attention(
                random_qkv(heads), heads, DropoutRate(0), SITE, *limits
            ).sum().backward()
        return allocations.work.flops

    assert flops(visibility) < flops() / 8


@pytest.mark.parametrize(
    "visibility", [Visibility(), Visibility(700), Visibility(900, documents(0, 9, 1024, 2048))]
)
def test_no_s_by_s_tensor_ever_exists_even_with_dropout(visibility):
    heads = Heads(2, 1024, 1, 1, 8, 0)
    qkv = random_qkv(heads)
    with closing(MemoryMeter(qkv.device)) as meter, meter.record() as memory:
        blocked_attention(qkv, heads, DropoutRate(0.1), SITE, visibility).sum().backward()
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
