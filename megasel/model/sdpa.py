"""The fused backend on CUDA: torch's flash and cuDNN attention."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megasel.errors import UserError
from megasel.model.heads import Heads
from megasel.rng.masks import DropoutRate
from megasel.rng.tracker import RandomSite
from megasel.torch_private import flash_attention_on_meta

# An H100's. To be deterministic, flash's backward gives each a sum of its own.
MULTIPROCESSORS = 132


def sdpa_attention(
    qkv: Tensor,
    heads: Heads,
    rate: DropoutRate,
    site: RandomSite,
    backends: list[SDPBackend],
    deterministic: bool,
) -> Tensor:
    queries, keys, values = heads.split(qkv)
    grouped = heads.groups != heads.heads
    if grouped and qkv.dtype.itemsize > 2:
        # The memory-efficient kernel is the only one for fp32, and takes no groups.
        keys, values = (t.repeat_interleave(heads.heads // heads.groups, 1) for t in (keys, values))
        grouped = False
    if qkv.is_meta:
        context = flash_attention_on_meta(queries, keys, values)
        if context.grad_fn:
            scratch = backward_scratch_bytes(heads, qkv.dtype, deterministic, heads.batch)

            def allocate_scratch(*_gradients: object) -> None:
                torch.empty(scratch, dtype=torch.uint8, device="meta")

            context.grad_fn.register_hook(allocate_scratch)
        return heads.merge(context)
    # The kernel draws its own mask. Seeding it keeps replay and resume exact, though the mask
    # then depends on the layout.
    seeding = seeded(qkv.device, site.keys(heads.first_head)[0]) if rate else nullcontext()
    try:
        with sdpa_kernel(backends, set_priority=True), seeding:
            context = F.scaled_dot_product_attention(
                queries,
                keys,
                values,
                dropout_p=rate.probability,
                is_causal=True,
                scale=heads.softmax_scale,
                enable_gqa=grouped,
            )
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        raise UserError(
            f"this GPU has no fused attention for heads of size {heads.size} in {qkv.dtype}; "
            "change --kv-channels or the precision, or use --attention-backend unfused"
        ) from None
    return heads.merge(context)


def backward_scratch_bytes(
    heads: Heads, dtype: torch.dtype, deterministic: bool, sequences: int, padding: int = 0
) -> int:
    """Flash sums the queries' gradient in fp32, and groups' gradients from a copy for each head."""
    tokens = heads.batch * heads.length
    sums = -(-MULTIPROCESSORS // (sequences * heads.heads)) if deterministic else 1
    copies = 2 * dtype.itemsize * tokens * (heads.groups != heads.heads)
    return heads.heads * heads.size * (4 * sums * (tokens + padding * sequences) + copies)


@contextmanager
def seeded(device: torch.device, key: int) -> Iterator[None]:
    """Seed this device's default generator for a moment. Its state lives on the host."""
    # Without `devices`, fork_rng would initialise every GPU; torch.manual_seed would seed them all.
    indices = [device.index] if device.type == "cuda" else []
    generator = torch.cuda.default_generators[device.index] if indices else torch.default_generator
    with torch.random.fork_rng(indices, device_type="cuda"):
        generator.manual_seed(key % 2**63)
        yield
