"""Fused attention on CUDA.

Plain causal attention goes through SDPA, which takes cuDNN's kernel or flash's. Under a window or
document masks, flash's variable-length kernel visits only the blocks that a query can see.

The planner runs both on meta tensors, where they allocate what the real kernels would.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megasel.errors import UserError
from megasel.model.attention.heads import Heads, Visibility
from megasel.model.microbatch import Documents
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite
from megasel.torch_private import FlashAttention, flash_attention_on_meta

# The SMs of an H100. In deterministic mode, flash's backward gives each SM a sum of its own.
MULTIPROCESSORS = 132
# The variable-length kernel's backward pads its fp32 sums by this many tokens for each document.
DOCUMENT_PADDING = 128


def sdpa_attention(
    qkv: Tensor,
    heads: Heads,
    rate: DropoutRate,
    site: RandomSite,
    backends: list[SDPBackend],
    deterministic: bool,
) -> Tensor:
    """Attend causally, with the first of `backends` that can."""
    queries, keys, values = heads.split(qkv)
    is_grouped = heads.kv_heads != heads.query_heads
    if is_grouped and qkv.dtype.itemsize > 2:
        # The memory-efficient kernel is the only one for fp32, and it takes no grouped queries.
        keys = keys.repeat_interleave(heads.queries_per_kv_head, 1)
        values = values.repeat_interleave(heads.queries_per_kv_head, 1)
        is_grouped = False
    if qkv.is_meta:
        attended = flash_attention_on_meta(queries, keys, values)
        if attended.grad_fn:
            scratch_bytes = backward_scratch_bytes(heads, qkv.dtype, deterministic, heads.batch)
            attended.grad_fn.register_hook(lambda *_: _show_scratch_to_the_planner(scratch_bytes))
        return heads.merge(attended)
    try:
        with sdpa_kernel(backends, set_priority=True), _seeding(qkv.device, heads, rate, site):
            attended = F.scaled_dot_product_attention(
                queries,
                keys,
                values,
                dropout_p=rate.probability,
                is_causal=True,
                scale=heads.softmax_scale,
                enable_gqa=is_grouped,
            )
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        raise UserError(
            f"this GPU has no fused attention for heads of size {heads.size} in {qkv.dtype}; "
            "change --kv-channels or the precision, or use --attention-backend unfused"
        ) from None
    return heads.merge(attended)


def varlen_attention(
    qkv: Tensor,
    heads: Heads,
    rate: DropoutRate,
    site: RandomSite,
    visibility: Visibility,
    deterministic: bool,
) -> Tensor:
    """Attend causally within each document, and within the window."""
    documents = visibility.documents
    if documents is None:
        documents = Documents.one_per_sample(heads.batch, heads.length, qkv.device)
    scratch_bytes = 0
    if qkv.is_meta:
        # A trace draws no dropout, and allows for the most scratch space that any data can take.
        rate = DropoutRate(0)
        counts = range(1, _documents_per_call(heads) + 1) if visibility.documents else [heads.batch]
        scratch_bytes = max(
            backward_scratch_bytes(heads, qkv.dtype, deterministic, count, DOCUMENT_PADDING)
            for count in counts
        )
    calls = list(_flash_calls(documents, heads, rate, visibility.window))
    with _seeding(qkv.device, heads, rate, site):
        return _VarlenAttention.apply(qkv, heads, calls, scratch_bytes)


class _FlashCall(NamedTuple):
    """One call of the variable-length kernel, on some whole documents."""

    rows: slice
    kernel: FlashAttention


def _documents_per_call(heads: Heads) -> int:
    """Return the most documents in one call, so that their padding does not exceed the tokens."""
    return max(heads.batch, heads.tokens // DOCUMENT_PADDING)


def _flash_calls(
    documents: Documents, heads: Heads, rate: DropoutRate, window: int | None
) -> Iterator[_FlashCall]:
    per_call = _documents_per_call(heads)
    for first in range(0, len(documents.bounds) - 1, per_call):
        in_call = slice(first, first + per_call + 1)
        bounds = documents.bounds[in_call]
        offsets = documents.offsets[in_call]
        if first:
            offsets = offsets - bounds[0]
        longest = max(stop - start for start, stop in pairwise(bounds))
        kernel = FlashAttention(offsets, longest, rate.probability, heads.scale, window)
        yield _FlashCall(slice(bounds[0], bounds[-1]), kernel)


def _by_token(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Return views of the queries, keys and values, each [token, head, channel]."""
    return qkv.view(len(qkv), -1, heads.size).split(heads.qkv_heads, 1)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, heads: Heads, calls: list[_FlashCall], scratch_bytes: int
    ) -> Tensor:
        """Make the `calls`. `scratch_bytes` is what a trace allocates for each in backward."""
        attended_by_call = []
        states = []
        for call in calls:
            attended, state = call.kernel.forward(*_by_token(qkv[call.rows], heads))
            attended_by_call.append(attended)
            states += state
        # A trace always allows for the copy that several calls need.
        needs_copy = len(calls) > 1 or qkv.is_meta
        output = (torch.cat(attended_by_call) if needs_copy else attended_by_call[0]).flatten(1)
        ctx.save_for_backward(qkv, output, *states)
        ctx.heads = heads
        ctx.calls = calls
        ctx.scratch_bytes = scratch_bytes
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, output, *states = ctx.saved_tensors
        heads = ctx.heads
        grad_qkv = torch.empty_like(qkv)
        per_call = len(states) // len(ctx.calls)
        for index, (rows, kernel) in enumerate(ctx.calls):
            gradients = kernel.backward(
                grad[rows].unflatten(1, (-1, heads.size)),
                output[rows].unflatten(1, (-1, heads.size)),
                *_by_token(qkv[rows], heads),
                states[index * per_call : (index + 1) * per_call],
            )
            _show_scratch_to_the_planner(ctx.scratch_bytes)
            torch.cat([each.flatten(1) for each in gradients], 1, out=grad_qkv[rows])
            del gradients
        return grad_qkv, None, None, None


def backward_scratch_bytes(
    heads: Heads, dtype: torch.dtype, deterministic: bool, sequences: int, padding: int = 0
) -> int:
    """Return what flash's backward allocates besides its results.

    It sums the queries' gradient in fp32. With grouped queries, it also makes the gradients of the
    keys and values for each query head, before it sums them.
    """
    fp32_sums = -(-MULTIPROCESSORS // (sequences * heads.query_heads)) if deterministic else 1
    bytes_per_channel = 4 * fp32_sums * (heads.tokens + padding * sequences)
    if heads.kv_heads != heads.query_heads:
        bytes_per_channel += 2 * dtype.itemsize * heads.tokens
    return heads.query_heads * heads.size * bytes_per_channel


def _show_scratch_to_the_planner(size: int) -> None:
    """Allocate and free a meta tensor, which a trace counts towards the peak."""
    torch.empty(size, dtype=torch.uint8, device="meta")


def _seeding(
    device: torch.device, heads: Heads, rate: DropoutRate, site: RandomSite
) -> AbstractContextManager:
    """Seed the dropout of a fused kernel, which draws its own mask from torch's generator.

    That keeps recomputation and resuming exact, though the mask then depends on the layout.
    """
    return seeded(device, site.keys(heads.first_head)[0]) if rate else nullcontext()


@contextmanager
def seeded(device: torch.device, key: int) -> Iterator[None]:
    """Seed this device's default generator for a moment. Its state lives on the host."""
    # fork_rng without a list would initialise every GPU, and torch.manual_seed seeds them all.
    gpus = [device.index] if device.type == "cuda" else []
    generator = torch.cuda.default_generators[device.index] if gpus else torch.default_generator
    with torch.random.fork_rng(gpus, device_type="cuda"):
        generator.manual_seed(key % 2**63)
        yield
