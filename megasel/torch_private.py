"""Every private or undocumented torch API that megasel uses.

tests/test_torch_private.py fails when one of them changes.
"""

import ctypes
import inspect
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

__all__ = ["TorchDispatchMode"]

# The operator behind `Tensor.to`.
CAST = torch.ops.aten._to_copy.default
# nn.DataParallel calls this method of each module, to make its replica for another GPU.
REPLICATE_METHOD = "_replicate_for_data_parallel"
# The backends and kinds of kernel that may compute fp32 with fewer bits.
FP32_KERNELS = (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))


# Tensors and their storages.


def version_of(tensor: Tensor) -> int:
    """Return the counter that every in-place change advances. Inference tensors have none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def is_weight(tensor: Tensor) -> bool:
    """Return whether the tensor is a parameter, or a view of one."""
    base = tensor._base
    # Asking `isinstance` about a plain tensor would run Python.
    return (type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)) or (
        base is not None and type(base) is not Tensor and isinstance(base, nn.Parameter)
    )


def shard_of(tensor: DTensor) -> Tensor:
    """Do what `to_local` does, without its autograd function, which is slower than a small op."""
    return tensor._local_tensor


def local_tensor(tensor: Tensor) -> Tensor | None:
    """Return a plain tensor itself, a DTensor's shard, and None for any other kind of tensor."""
    if isinstance(tensor, DTensor):
        return tensor._local_tensor
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_plain = not has_own_dispatch and not is_lazy(tensor) and tensor.layout == torch.strided
    return tensor if is_plain and torch._C._has_storage(tensor) else None


def tensor_without_data(kind: type, layout: Tensor, device: torch.device, error: str) -> Any:
    """Return a tensor of a subclass, with the shape, strides and type of `layout`.

    C++ code that asks for its address gets a RuntimeError that says `error`. A build of torch
    without CUDA cannot be given a message, and raises an error of its own.
    """
    tensor: Any = Tensor._make_wrapper_subclass(
        kind,
        layout.shape,
        layout.stride(),
        layout.storage_offset(),
        dtype=layout.dtype,
        device=device,
    )
    with without_subclass_functions():
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
        if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
            torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, error)
    return tensor


class TensorWithHiddenBase(Tensor):
    """A tensor that `torch.compile` does not take for a view, even if it is one.

    The compiler would trace a view back to its base, and requires both to be traced as subclasses.
    """

    def _is_view(self) -> bool:
        return running_compilation() is None and self._base is not None


def attach_storage(wrapper: Tensor, real: Tensor) -> None:
    """Let C++ code find the elements of `real` in a result of `tensor_without_data`."""
    with torch.inference_mode(False), without_modes(), without_subclass_functions():
        # `real` may be an inference tensor, which the wrapper must not become.
        alias = torch.empty(0, dtype=real.dtype, device=real.device)
        alias.set_(real.untyped_storage(), real.storage_offset(), real.shape, real.stride())
        # `wrapper.set_` would ask for the address that the wrapper does not have.
        wrapper.data = alias


def announce_data_assignments(kind: type, before: Callable[[Any], object]) -> torch.library.Library:
    """Call `before(tensor)` ahead of `other.data = tensor`, for the tensors of one subclass.

    That assignment takes over the tensor's storage without asking its class. It only calls an
    operator that compares the two tensors' types, so this registers a kernel for that operator.
    The kernel gives torch's own answer, and lasts for as long as the returned object does.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    @never_compiled
    def compare_types(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, kind):
            before(source)
        with torch._C.DisableTorchFunction():
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

    library = torch.library.Library("aten", "IMPL")
    # Only calls that involve a tensor subclass or a dispatch mode have this key.
    library.impl(operator, compare_types, "PythonTLSSnapshot")
    return library


def without_subclass_functions() -> AbstractContextManager:
    """Keep the calls under it from reaching any tensor's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def with_shard(like: DTensor) -> Callable[[Tensor], DTensor]:
    """Return a function that wraps another shard as `like` wraps its own."""
    return partial(DTensor, spec=like._spec, requires_grad=False)


def tensors_sharing(storage: UntypedStorage) -> int:
    """Return how many tensors hold this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def watcher() -> Callable[[Tensor], Any]:
    """Return a function that marks a tensor's storage, so that `is_untouched` shows later access.

    The storage becomes copy-on-write with no second owner, so nothing is ever copied or moved.
    torch's own kernels read it without ending that state. Triton, NumPy and C++ extensions ask for
    a writable address, which ends it. The function raises RuntimeError for memory that torch did
    not allocate. It is hidden from the dispatch modes that are active now, but not from later ones.
    """

    def watch_without_modes(tensor: Tensor) -> None:
        with without_modes():
            torch._lazy_clone(tensor)

    return watch_without_modes if torch._C._len_torch_dispatch_stack() else torch._lazy_clone


# Whether nothing has asked for the storage's writable address since `watcher` marked it.
is_untouched: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@contextmanager
def announcing_resizes(before: Callable[[UntypedStorage], None]) -> Iterator[None]:
    """Call `before(storage)` ahead of each `storage.resize_`, which no dispatch mode sees.

    Resizing a storage that `watcher` has marked breaks it for good. torch replaces its memory, but
    still treats it as copy-on-write at the next write.
    """

    @never_compiled
    def resize_(storage: UntypedStorage, size: int) -> UntypedStorage:
        before(storage)
        return super(UntypedStorage, storage).resize_(size)

    UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        with suppress(AttributeError):  # Another thread may have been quicker.
            del UntypedStorage.resize_


def scale_in_place(tensors: Sequence[Tensor], factor: float) -> None:
    """Multiply all `tensors` in a few kernel launches."""
    torch._foreach_mul_(list(tensors), factor)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert `condition` without waiting for the device."""
    torch._assert_async(condition, message)


# Dispatch modes.


class TransparentMode(TorchDispatchMode):
    """A dispatch mode under which compiled functions, `torch.cond` and the like still work."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        """Keep the compiler out of the mode. torch's own wrapper for that costs time in each op."""
        never_compiled(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def active_modes() -> list[TorchDispatchMode]:
    """Return the active dispatch modes, from the outermost to the innermost."""
    return list(map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())))


def innermost_mode() -> TorchDispatchMode | None:
    """Return the dispatch mode that sees an op first, if there is any."""
    count = torch._C._len_torch_dispatch_stack()
    return torch._C._get_dispatch_stack_at(count - 1) if count else None


def set_outermost_mode(mode: TorchDispatchMode, is_active: bool) -> None:
    """Make `mode` the outermost dispatch mode, or deactivate it, even inside other modes' blocks.

    Under inference mode this does nothing. Leaving inference mode puts the dispatcher's keys back
    as they were, and they must agree with the modes.
    """
    if torch.is_inference_mode_enabled():
        return
    count = torch._C._len_torch_dispatch_stack()
    innermost_first = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    if is_active:
        torch._C._push_on_torch_dispatch_stack(mode)
    for other in reversed(innermost_first):
        if other is not mode:
            torch._C._push_on_torch_dispatch_stack(other)


@contextmanager
def suspending_mode() -> Iterator[None]:
    """Take the innermost dispatch mode away for a while."""
    mode = torch._C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        torch._C._push_on_torch_dispatch_stack(mode)


def without_modes() -> AbstractContextManager:
    """Hide the ops under it from all dispatch modes."""
    return torch._C._DisableTorchDispatch()


def is_faking() -> bool:
    """Return whether ops run on fake tensors, as when DTensor works out the shape of a result."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


# Operators, and the settings that they run under.


def is_operator(func: Any) -> bool:
    """Return whether `func` is an ordinary operator. `torch.cond` and the like are not."""
    return isinstance(func, torch._ops.OpOverload)


def kernel_of(operator: Any) -> Callable[..., Any]:
    """Return the function behind one of torch's own operators, without the Python in between."""
    return operator._op


class SchemaArgument(NamedTuple):
    """One argument in an operator's schema."""

    name: str
    is_written: bool


def arguments_of(operator: Any) -> list[SchemaArgument]:
    """Return the arguments that the operator's schema declares."""
    arguments = []
    for argument in operator._schema.arguments:
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        arguments.append(SchemaArgument(argument.name, is_written))
    return arguments


@cache
def touches_data(operator: Any) -> bool:
    """Return whether an ATen call reads or writes its tensors' elements."""
    return not operator.is_view and not any(word in str(operator) for word in ("empty", "view"))


def draws_random_numbers(operator: Any, args: Any, kwargs: Any) -> bool:
    """Return whether an ATen call advances a generator. Attention does so only for its dropout."""
    names = [argument.name for argument in arguments_of(operator)]
    values = dict(zip(names, args, strict=False)) | kwargs
    has_no_dropout = "dropout_p" in names and not values.get("dropout_p")
    return torch.Tag.nondeterministic_seeded in operator.tags and not has_no_dropout


def flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Count one ATen call's FLOPs by torch's own formulas, which cover matmuls and attention."""
    aten = torch.ops.aten
    if operator.overloadpacket is aten._grouped_mm:
        # Whichever axis the groups divide, each element on the left meets one row on the right.
        return 2 * args[0].numel() * args[1].shape[-1]
    in_place = {aten.addmm_: aten.addmm, aten.baddbmm_: aten.baddbmm}
    formula = flop_registry.get(in_place.get(operator.overloadpacket, operator.overloadpacket))
    # Flash's backward takes the output's gradient and the output as further arguments.
    is_backward = "backward" in str(operator)
    if "flash_attention" in str(operator):
        # torch 2.11's formula refuses grouped keys and values, which cost as much as whole ones.
        query_at = 1 if is_backward else 0
        query = args[query_at]
        args = (*args[:query_at], query, query, query, *args[query_at + 3 :])
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    window = kwargs.get("window_size_left")
    if window is not None:
        longest_sequence = args[8 if is_backward else 5]  # The schemas call it `max_q`.
        beyond_window = max(0, 1 - (window + 1) / longest_sequence)
        flops *= 1 - beyond_window**2
    return int(flops)


class KernelSettings(NamedTuple):
    """The switches that change what a matmul, a convolution or a factory function returns."""

    default_dtype: torch.dtype
    uses_mkldnn: bool
    uses_cudnn: bool
    # There is one for each of FP32_KERNELS.
    precisions: tuple[str, ...]

    @classmethod
    def current(cls) -> "KernelSettings":
        """Return the settings that are in force."""
        precisions = tuple(starmap(torch._C._get_fp32_precision_getter, FP32_KERNELS))
        uses_mkldnn = torch._C._get_mkldnn_enabled()
        uses_cudnn = torch._C._get_cudnn_enabled()
        return cls(torch.get_default_dtype(), uses_mkldnn, uses_cudnn, precisions)

    def put_in_force(self) -> None:
        """Change torch's global switches to these settings."""
        torch.set_default_dtype(self.default_dtype)
        torch._C._set_mkldnn_enabled(self.uses_mkldnn)
        torch._C._set_cudnn_enabled(self.uses_cudnn)
        current = self.current().precisions
        for kernel, wanted, now in zip(FP32_KERNELS, self.precisions, current, strict=True):
            if wanted != now:
                torch._C._set_fp32_precision_setter(*kernel, wanted)


def without_autocast() -> AbstractContextManager:
    """Switch autocast off for every type of device."""
    return torch._C._DisableAutocast()


# Autograd.


@contextmanager
def intercepting_functions(apply: Callable[..., Any]) -> Iterator[None]:
    """Hand each call of a custom `autograd.Function` to `apply(real_apply, *args, **kwargs)`.

    torch has no hook for these. Every `apply`, even one that was looked up long ago, goes through
    this base class.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    @never_compiled
    def intercept(function: type, *args: Any, **kwargs: Any) -> Any:
        return apply(super(base, function).apply, *args, **kwargs)  # type: ignore[misc]

    base.apply = classmethod(intercept)
    try:
        yield
    finally:
        with suppress(AttributeError):  # Another thread may have been quicker.
            del base.apply


# The number that autograd will give to the next node that this thread makes.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def node_number_of(node: Any) -> int:
    """Return an autograd node's place in the order in which its thread made nodes."""
    return node._sequence_nr()


def is_output_of_saving_node(tensor: Tensor) -> bool:
    """Return whether a tensor that is being saved is an output of the node that saves it."""
    node = tensor.grad_fn
    return node is not None and node_number_of(node) == next_node_number() - 1


def lasting_node(tensor: Tensor) -> Any:
    """Return an autograd node that backward will run on its way from `tensor`.

    A view's own node will not do, since a later in-place change replaces it.
    """
    base = tensor._base
    return tensor.grad_fn if base is None or base.grad_fn is None else base.grad_fn


def has_saved_tensors_hooks() -> bool:
    """Return whether hooks on saved tensors are active, as under checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_functorch() -> bool:
    """Return whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def backward_number() -> int:
    """Return the number of the backward pass that this thread is in, or -1 outside of any."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return backward_number() != -1


def retains_graph() -> bool:
    """Return whether the running backward pass has `retain_graph`. It is true outside of any."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` called at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class FinalCallbacks:
    """Does what `after_backward` does, in a program that may end right after a backward pass.

    A GPU's thread lets go of a callback only after `backward` has returned. That aborts the process
    if Python has begun to exit by then, so the exit waits for it.
    """

    def __init__(self) -> None:
        self._queued: list[weakref.ref] = []
        weakref.finalize(self, self._wait_for, self._queued)

    def add(self, callback: Callable[[], None]) -> None:
        """From inside a backward pass, have `callback` called at its end."""
        # Only autograd holds this wrapper, so its end shows that autograd has let go.
        queued = partial(callback)
        self._queued[:] = [*(each for each in self._queued if each()), weakref.ref(queued)]
        after_backward(queued)

    @staticmethod
    def _wait_for(queued: list[weakref.ref]) -> None:
        deadline = time.monotonic() + 1
        while any(each() for each in queued) and time.monotonic() < deadline:
            time.sleep(0.001)


# The compiler and flash attention.


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module has hooks of its own, for its forward or its backward pass."""
    forward_hooks = module._forward_pre_hooks or module._forward_hooks
    return bool(forward_hooks or module._backward_pre_hooks or module._backward_hooks)


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module comes from `torch.compile`, or has had `compile()` called."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def compile_with_inductor(graph: GraphModule, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Compile `graph` for inputs with exactly the shapes, strides and types of `examples`."""
    import torch._inductor

    # Choosing a reduction by timing it could make two ranks round a replicated tensor differently.
    options: dict[str, Any] = {"deterministic": True, "size_asserts": False}
    # By default a long formula, such as GeGLU's gradient, is split over an fp32 buffer.
    options["realize_opcount_threshold"] = 100
    # This pass would make constants on the device, though the kernel gets them inline anyway.
    options["joint_graph_constant_folding"] = False
    return torch._inductor.compile(graph, list(examples), options)


def flash_attention_on_meta(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Allocate and save what the flash kernel would. SDPA takes its unfused path on meta."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    return flash(query, key, value, is_causal=True)[0]


@dataclass(frozen=True)
class FlashAttention:
    """Causal flash attention on [token, head, channel], within each of several sequences.

    torch's public `varlen_attn` has no dropout, and in 2.11 no grouped keys.
    """

    # The first token of each sequence, followed by the number of tokens.
    offsets: Tensor
    # The length of the longest sequence.
    longest: int
    dropout: float
    scale: float
    # How many earlier tokens a query sees, or None for all.
    window: int | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the context, and the state that `backward` needs."""
        flash = torch.ops.aten._flash_attention_forward
        context, *state, _ = flash(query, key, value, *self._positional, False, **self._named)
        return context, state

    def backward(
        self,
        grad: Tensor,
        context: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        state: list[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the queries, the keys and the values."""
        flash = torch.ops.aten._flash_attention_backward
        log_sum_exp, *rng_state = state
        tensors = (grad, query, key, value, context, log_sum_exp)
        return flash(*tensors, *self._positional, *rng_state, **self._named)

    @property
    def _positional(self) -> tuple:
        """The operators' `cum_seq_q`, `cum_seq_k`, `max_q`, `max_k`, `dropout_p`, `is_causal`."""
        return self.offsets, self.offsets, self.longest, self.longest, self.dropout, True

    @property
    def _named(self) -> dict[str, Any]:
        return {"scale": self.scale, "window_size_left": self.window, "window_size_right": 0}


# Process groups, FSDP2 and Distributed Checkpoint.


def world_collectives() -> int:
    """Return how many collectives this rank has started on the default group."""
    world = dist.group.WORLD
    return world._get_sequence_number_for_group() if world else 0  # type: ignore[attr-defined]


def join_fsdp_modules(root: FSDPModule) -> None:
    """Give `root` and the modules in it their shared streams, as its first hooked call would."""
    root._get_fsdp_state()._lazy_init()


def start_reduction(module: FSDPModule) -> None:
    """Reshard a module and start to reduce its gradients, as FSDP2 does after its backward pass."""
    if group := module._get_fsdp_state()._fsdp_param_group:
        group.post_backward()


def finish_reductions(root: FSDPModule) -> None:
    """Reduce the remaining gradients and wait for all, as FSDP2 does when backward ends."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def place_in_checkpoint(metadata: Any, index: Any) -> tuple[str, int, int]:
    """Return the file in which Distributed Checkpoint stored a block, its offset and its length."""
    place = metadata.storage_data[index]
    return place.relative_path, place.offset, place.length


# Allocators and timing.


def allocator_settings() -> str:
    """Return what CUDA's allocator was last told, by PYTORCH_ALLOC_CONF or at run time."""
    torch.cuda.init()
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def set_allocator_settings(settings: str) -> None:
    """Do what PYTORCH_ALLOC_CONF does, at any time. Some settings that are left out are reset."""
    torch._C._accelerator_setAllocatorSettings(settings)


def count_cpu_allocations(enabled: bool) -> None:
    """Make the CPU allocator keep its running total, in every thread.

    By default it counts only in a thread that is being profiled, and so misses older tensors
    and all that gloo's threads free.
    """
    library = next((Path(torch.__file__).parent / "lib").glob("libc10.*"))
    switch = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_report_cpu_memory_usage")
    switch.value = enabled


@contextmanager
def cpu_allocator_totals(
    profiler: torch.profiler.profile | None = None,
) -> Iterator[list[tuple[int, int]]]:
    """Yield a list that, on exit, has (nanoseconds, live bytes) for each allocation and free.

    Only one profiler can run at a time. To trace the block too, give one with `profile_memory`.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Kineto logs each start and stop otherwise.
    totals: list[tuple[int, int]] = []
    running: Any
    with profiler or torch.autograd.profiler.profile(profile_memory=True) as running:
        # Allocations are still recorded. A record of every op too would take hundreds of MiB.
        torch._C._autograd._enable_record_function(profiler is not None)
        try:
            yield totals
        finally:
            torch._C._autograd._enable_record_function(True)
    results = (running.profiler if profiler else running).kineto_results
    pending = list(results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        total = getattr(event.extra_fields, "total_allocated", None)
        if total is not None:
            totals.append((event.start_time_ns, total))
    totals.sort()


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that does nothing for `cycles` of the GPU's clock."""
    torch.cuda._sleep(cycles)


# Blocks under torch.compile.

# What Dynamo hands each graph to, as in `torch.compile(backend=...)`.
Backend = Callable[[GraphModule, list], Callable[..., Any]]
# A compiled graph. It takes its inputs as one list, which it empties so that they can be freed.
BoxedFunction = Callable[[list], Any]
# Tells Dynamo what to do with the Python frames that start from now on, and returns what it did
# before. None is to leave them alone, and False is to use only what is compiled already.
set_frame_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame


def never_compiled(function: Any) -> Any:
    """Keep Dynamo out of a callback, and of all that it calls.

    Where a graph breaks, Dynamo otherwise compiles every function that starts, whoever calls it.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def never_traced(reason: str) -> Callable[[Any], Any]:
    """Return a decorator that makes a function a graph break, at no cost to its calls.

    Unlike `torch.compiler.disable`, it leaves Dynamo on, so that the function can find out from
    `set_frame_compiler` whether and how its caller is compiled. `fullgraph=True` shows `reason`.
    """

    def decorate(function: Any) -> Any:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, skip)
        function._torchdynamo_disable = True
        function._torchdynamo_disable_msg = reason
        return function

    return decorate


def running_compilation() -> object | None:
    """Return an object that identifies the innermost `torch.compile` whose function is running.

    It is the same while Dynamo traces that function, and in eager code between its graphs.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        if is_dynamos and frame.f_code.co_name == "compile_wrapper":
            return frame.f_locals["callback"]
        frame = frame.f_back
    return None


def backend_of(frame_compiler: Any) -> Backend:
    """Return the backend behind what `set_frame_compiler` has returned."""
    while hasattr(frame_compiler, "_torchdynamo_orig_backend"):
        frame_compiler = frame_compiler._torchdynamo_orig_backend
    return frame_compiler


def inductor_options_of(backend: Backend) -> dict[str, Any] | None:
    """Return the options that `mode` and `options` gave Inductor, or None for another backend."""
    return backend.config if isinstance(backend, torch._TorchCompileInductorWrapper) else None


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def without_ddp_splitting() -> AbstractContextManager:
    """Stop Dynamo from splitting graphs at DDP's buckets, which it does under dispatch modes."""
    from torch._dynamo import config

    return config.patch(optimize_ddp=False)


class CompiledParts(NamedTuple):
    """What `torch.compile` was given."""

    function: Callable[..., Any]
    backend: Backend


def parts_of_compiled(function: Callable[..., Any]) -> CompiledParts | None:
    """Take apart a function or method that comes from `torch.compile`. Return None for others."""
    wrapper: Any = getattr(function, "__func__", function)
    if getattr(getattr(wrapper, "__code__", None), "co_name", None) != "compile_wrapper":
        return None
    inner = wrapper._torchdynamo_orig_callable
    if isinstance(function, MethodType):
        inner = MethodType(inner, function.__self__)
    return CompiledParts(inner, backend_of(inspect.getclosurevars(wrapper).nonlocals["callback"]))


def compile_with_own_forward(
    graph: GraphModule,
    examples: list,
    options: dict[str, Any],
    compile_forward: Callable[[GraphModule, Callable], Callable[..., Any] | None],
) -> Callable[..., Any]:
    """Do what Inductor's backend does, but leave a forward graph that trains to the caller.

    `compile_forward(forward, compile_part)` gets a graph of ATen calls, whose outputs include all
    that backward reads. It may return None to have Inductor compile that graph whole.
    `compile_part(graph)` returns a `BoxedFunction`, whose results have the strides that the graph's
    nodes state.
    """
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_graph(whole: GraphModule, inputs: list, **settings: Any) -> Any:
        part_settings: dict[str, Any] = {**settings, "static_input_idxs": ()}

        def compile_part(part: GraphModule) -> BoxedFunction:
            output = part.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(output.all_input_nodes)))
            values = [node.meta["val"] for node in part.graph.find_nodes(op="placeholder")]
            # Otherwise the part's strides would be taken for those of the whole graph.
            with torch._guards.TracingContext.report_output_strides():
                return compile_fx_inner(part, values, **part_settings)

        trains = not (settings.get("is_backward") or settings.get("is_inference"))
        if trains:
            # `retain_graph` needs this list to be empty, and without donation it is left as None.
            metadata: Any = torch._guards.TracingContext.get().fw_metadata
            metadata.bw_donated_idxs = []
        forward = compile_forward(whole, compile_part) if trains else None
        if forward is None:
            return compile_fx_inner(whole, inputs, **settings)

        def boxed_forward(arguments: list) -> Any:
            return forward(*arguments)

        boxed_forward._boxed_call = True  # type: ignore[attr-defined]
        return boxed_forward

    with autograd_config.patch(
        # Backward must not write over a saved tensor, since a replay may still read it.
        donated_buffer=False,
        # This cache does not know who compiled the forward graph. Inductor's own cache still works.
        enable_autograd_cache=False,
        enable_remote_autograd_cache=False,
        # Compiling within backward would add to the peak that a memory budget measures there.
        force_non_lazy_backward_lowering=True,
        activation_memory_budget=1.0,
    ):
        # A CUDA graph owns the memory of its results, so dropping one would free nothing.
        patches = options | {"triton.cudagraphs": False, "keep_output_stride": True}
        return compile_fx(graph, examples, compile_graph, patches)  # type: ignore[return-value]


def inductor_generates(operator: Any) -> bool:
    """Return whether Inductor has code of its own for the operator, and does not just call it."""
    from torch._inductor.lowering import fallbacks, lowerings

    return operator in lowerings and operator not in fallbacks


def is_higher_order(target: Any) -> bool:
    """Return whether a node's target is an operator such as `torch.cond` or `flex_attention`."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def example_size(size: int | torch.SymInt) -> int | None:
    """Return a symbolic size's value in the call being compiled, or None if data decide it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def show_inductor_allocations() -> None:
    """Make Inductor's code allocate its CPU tensors through the dispatcher, from now on.

    It takes a shortcut otherwise, which no dispatch mode sees. The tensors are the same either way.
    """
    guards: Any = torch._C._dynamo.guards
    if guards._empty_strided_cpu is _empty_strided_cpu:
        return
    guards._empty_strided_cpu = _empty_strided_cpu
    for name, module in list(sys.modules.items()):
        is_generated = name.startswith("torch._inductor.runtime.compile_tasks.")
        if is_generated and "empty_strided_cpu" in vars(module):
            vars(module)["empty_strided_cpu"] = _empty_strided_cpu


def _empty_strided_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
