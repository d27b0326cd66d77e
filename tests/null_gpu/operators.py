"""The torch operators for which a kernel that does nothing is not enough.

Programs branch on small integer and boolean tensors: transformers looks for padding and for packed
sequences, and megasel compares checksums. Such results are computed on the host, after the real
operator has checked its arguments and allocated them.

Floating-point tensors hold whatever was in their memory before. They are made finite on their way
to the host, since a NaN in a loss or a checkpoint would stop a run at random.
"""

import ctypes
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from megasel.torch_private import never_compiled

aten = torch.ops.aten

# As in device.c, which leaves larger copies out.
LARGEST_COMPUTED_BYTES = 1 << 20
BINARY = [aten.add.Tensor, aten.sub.Tensor, aten.eq.Tensor]
COMPUTED = [
    *BINARY,
    aten._to_copy.default,
    aten.all.default,
    aten.amax.default,
    aten.amin.default,
    aten.any.default,
    aten.arange.start_out,
    aten.cat.default,
    aten.cumsum.default,
    aten.eq.Scalar,
    aten.fill_.Scalar,
    aten.max.default,
    aten.ne.Scalar,
    aten.sum.dim_IntList,
    aten.zero_.default,
]
# The kernels that cuDNN's attention stands for take as long as one matmul.
ATTENTION_LAUNCHES = 10


def register():
    """Put these functions in the place of torch's CUDA kernels, for the life of the process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        # A registration ends when its library is collected.
        library = torch.null_gpu_library = torch.library.Library("aten", "IMPL")
        for operator in COMPUTED:
            library.impl(operator, computing_integers(operator), "CUDA", with_keyset=True)
        library.impl(aten.copy_.default, copying_zeros_to_the_host(), "CUDA", with_keyset=True)
        library.impl(aten._local_scalar_dense.default, item, "CUDA")
        library.impl(aten.nonzero.default, nonzero, "CUDA")
        library.impl(aten.searchsorted.Tensor, evenly_spaced, "CUDA")
        library.impl(aten._scaled_dot_product_cudnn_attention.default, cudnn_attention, "CUDA")
        backward = aten._scaled_dot_product_cudnn_attention_backward.default
        library.impl(backward, cudnn_attention_backward, "CUDA")


def on_host(tensor):
    """A CPU tensor with the same memory, since the device's addresses are the host's."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
    elements = torch.frombuffer(memory, dtype=tensor.dtype, count=len(memory) // tensor.itemsize)
    return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def has_values(tensor):
    """Whether the null GPU computes such a tensor."""
    return not tensor.is_floating_point() and tensor.nbytes <= LARGEST_COMPUTED_BYTES


def as_tensors(left, right):
    """In `x + 1` Python is handed the 1 as a number, though the kernel takes only tensors."""
    dtype = torch.result_type(left, right)
    return [
        each if isinstance(each, torch.Tensor) else torch.tensor(each, dtype=dtype, device="cpu")
        for each in (left, right)
    ]


def computing_integers(operator):
    """The CUDA kernel of `operator`, followed by the CPU's where its result should have values."""
    kernel = torch.library.get_kernel(operator, "CUDA")

    @never_compiled
    def run(keys, *args, **kwargs):
        if operator in BINARY:
            args = as_tensors(*args)
        result = kernel.call_boxed(keys, *args, **kwargs)
        if not has_values(result):
            return result
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if all(map(has_values, inputs)):
            args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = "cpu"
            on_host(result).copy_(operator(*args, **kwargs))
        else:
            on_host(result).zero_()
        return result

    return run


@never_compiled
def item(tensor):
    """`Tensor.item` waits for the device, and gives 1.0 for any floating-point number."""
    torch.cuda.current_stream(tensor.device).synchronize()
    return 1.0 if tensor.is_floating_point() else on_host(tensor).item()


@never_compiled
def nonzero(tensor):
    """The size of its result depends on the values, so it waits for the device too."""
    torch.cuda.current_stream(tensor.device).synchronize()
    return on_host(tensor).nonzero().to(tensor.device)


@never_compiled
def evenly_spaced(sorted_values, bounds, *, out_int32=False, **_options):
    """`searchsorted` finds as many values between any two bounds, so a router is always even."""
    places = torch.linspace(0, len(sorted_values), len(bounds), dtype=torch.float64, device="cpu")
    result = torch.empty_like(bounds, dtype=torch.int32 if out_int32 else torch.int64)
    on_host(result).copy_(places.round())
    return result


def copying_zeros_to_the_host():
    """`Tensor.copy_`, by which weights arrive on the host as zeros.

    float64 is copied as it is, since ranks send each other their measurements in that type.
    """
    kernel = torch.library.get_kernel(aten.copy_.default, "CUDA")

    @never_compiled
    def copy(keys, target, source, *args):
        kernel.call_boxed(keys, target, *as_tensors(target, source)[1:], *args)
        if target.is_cpu and source.is_floating_point() and source.dtype != torch.float64:
            target.zero_()
        return target

    return copy


@never_compiled
def cudnn_attention(query, key, value, _bias, _wants_log_sums, dropout_p=0.0, *_args, **_kwargs):
    """Allocate what cuDNN's attention returns. Building its graph would take a real device."""
    for _ in range(ATTENTION_LAUNCHES):
        torch.cuda._sleep(1)
    batch, heads, length, width = query.shape
    if width == value.shape[-1]:
        output = torch.empty_like(query)
    else:
        output = query.new_empty(batch, heads, length, value.shape[-1])
    log_sums = query.new_empty(batch, heads, length, 1, dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    if dropout_p:
        seed.random_()  # This advances the device's generator, as the real kernel does.
    return output, log_sums, None, None, length, key.shape[2], seed, offset, None


@never_compiled
def cudnn_attention_backward(_gradient, query, key, value, *_args, **_kwargs):
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
