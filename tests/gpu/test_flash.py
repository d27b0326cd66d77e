"""Windows and packed documents, through flash attention's variable-length kernel."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from megasel.model.attention.cuda import DOCUMENT_PADDING, backward_scratch_bytes, varlen_attention
from megasel.model.attention.heads import Heads, Visibility
from megasel.rng.masks import DropoutRate
from megasel.torch_private import TorchDispatchMode, arguments_of
from tests.model.test_attention import (
    BOUNDS,
    SITE,
    WINDOWS,
    documents,
    each_document_alone,
    random_qkv,
)

pytestmark = pytest.mark.gpu

HEADS = Heads(2, 150, 4, 2, 8, 0, softmax_scale=0.3)


class FlashCalls(TorchDispatchMode):
    """Notes the arguments of flash's two operators by name, and lets the real ones run."""

    def __init__(self):
        super().__init__()
        self.forward, self.backward = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "flash_attention" in str(func):
            names = [name for name, _ in arguments_of(func)]
            call = SimpleNamespace(**dict(zip(names, args, strict=False)), **kwargs, result=result)
            (self.backward if "backward" in str(func) else self.forward).append(call)
        return result


def attend(qkv, heads, bounds, window=None):
    visibility = Visibility(window, bounds and documents(*bounds, device="cuda"))
    return varlen_attention(qkv, heads, DropoutRate(0), SITE, visibility, False)


def on_gpu(qkv):
    return qkv.detach().to("cuda", torch.bfloat16).requires_grad_()


def first_token(part, whole):
    """Where the view `part` starts among the tokens of `whole`."""
    assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    return part.storage_offset() // whole.stride(0)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("bounds", BOUNDS)
def test_flash_is_given_each_document_once_in_both_passes(window, bounds):
    qkv = on_gpu(random_qkv(HEADS))
    with FlashCalls() as calls:
        output = attend(qkv, HEADS, bounds, window)
        gradient = torch.ones_like(output)
        output.backward(gradient)
    given = []
    for forward, backward in zip(calls.forward, calls.backward, strict=True):
        start, offsets = first_token(forward.query, qkv), forward.cum_seq_q.tolist()
        given += [(start + first, start + last) for first, last in pairwise(offsets)]
        assert first_token(backward.grad_out, gradient) == start
        assert first_token(backward.out, output) == start
        assert backward.logsumexp.data_ptr() == forward.result[1].data_ptr()
        for call in (forward, backward):
            for part in (call.query, call.key, call.value):
                assert (first_token(part, qkv), len(part)) == (start, offsets[-1])
            assert call.cum_seq_q.tolist() == call.cum_seq_k.tolist() == offsets
            assert call.max_q == call.max_k == max(b - a for a, b in pairwise(offsets))
            assert (call.is_causal, call.dropout_p, call.scale) == (True, 0, 0.3)
            assert (getattr(call, "window_size_left", None), call.window_size_right) == (window, 0)
    assert given == list(pairwise(bounds or (0, 150, 300)))


def test_short_documents_do_not_swell_flashs_scratch_space():
    heads = Heads(1, 8192, 16, 4, 128, 0)
    qkv = on_gpu(random_qkv(heads))
    output = attend(qkv, heads, range(0, 8193, 8))
    gradient = torch.ones_like(output)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output.backward(gradient)
    scratch = torch.cuda.max_memory_allocated() - before - qkv.grad.nbytes
    allowed = backward_scratch_bytes(
        heads, qkv.dtype, False, 8192 // DOCUMENT_PADDING, DOCUMENT_PADDING
    )
    in_one_call = backward_scratch_bytes(heads, qkv.dtype, False, 8192 // 8, DOCUMENT_PADDING)
    assert 0 < scratch <= allowed < in_one_call / 5


@pytest.mark.real_gpu
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("bounds", BOUNDS)
def test_it_equals_each_document_alone(window, bounds):
    qkv = on_gpu(random_qkv(HEADS))
    on_cpu = qkv.detach().cpu().float().requires_grad_()
    ours = attend(qkv, HEADS, bounds, window)
    theirs = each_document_alone(on_cpu, HEADS, bounds or (0, 150, 300), window)
    gradient = ours.detach().cos()
    ours.backward(gradient)
    theirs.backward(gradient.cpu().float())
    tolerance = {"atol": 0.06, "rtol": 0.06}
    torch.testing.assert_close(ours.cpu().float(), theirs, **tolerance)
    torch.testing.assert_close(qkv.grad.cpu().float(), on_cpu.grad, **tolerance)
    other_documents = each_document_alone(on_cpu, HEADS, (0, 149, 300), window)
    assert not torch.allclose(ours.cpu().float(), other_documents, **tolerance)
