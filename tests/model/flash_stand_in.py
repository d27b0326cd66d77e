"""What flash's two variable-length operators compute, for the CPU. torch checks their schemas."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _attend(q, k, v, offsets, longest, scale, window):
    assert offsets.dtype == torch.int32
    assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(q), longest)
    seen = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in pairwise(offsets.tolist())))
    seen = seen.tril().triu(-len(q) if window is None else -window)
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = (torch.einsum("qhc,khc->hqk", q, k) * scale).masked_fill(seen == 0, -torch.inf)
    return scores.softmax(-1), scores.logsumexp(-1), k, v


@contextmanager
def flash_on_the_cpu():
    """Yields the number of documents in each forward call."""
    counts = []

    def forward(q, k, v, offsets, _, longest, __, dropout, causal, ___, *, scale, **window):
        assert (dropout, causal, window["window_size_right"]) == (0, True, 0)
        counts.append(len(offsets) - 1)
        weights, log_sums, _, v = _attend(
            q, k, v, offsets, longest, scale, window.get("window_size_left")
        )
        context = torch.einsum("hqk,khc->qhc", weights, v).contiguous()
        return context, log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0)

    def backward(grad, q, k, v, context, log_sums, offsets, _, longest, *__, scale, **window):
        groups = k.shape[1]
        weights, expected, k, v = _attend(
            q, k, v, offsets, longest, scale, window.get("window_size_left")
        )
        assert torch.equal(log_sums, expected)
        along = (grad * context).sum(-1).T[..., None]
        scores = weights * (torch.einsum("qhc,khc->hqk", grad, v) - along) * scale
        shared = (
            torch.einsum("hqk,qhc->khc", scores, q),
            torch.einsum("hqk,qhc->khc", weights, grad),
        )
        sums = (each.unflatten(1, (groups, -1)).sum(2) for each in shared)
        return torch.einsum("hqk,khc->qhc", scores, k), *sums

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield counts
