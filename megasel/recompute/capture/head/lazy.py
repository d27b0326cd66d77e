"""The tensor that stands for the logits, and for what has been computed from them row by row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megasel.recompute.capture.head.formulas import LazyStorage, LazyView
from megasel.recompute.capture.head.rules import apply_operator, map_items, read
from megasel.recompute.capture.operators import describe
from megasel.torch_private import (
    TensorWithHiddenBase,
    announce_data_assignments,
    attach_storage,
    never_compiled,
    running_compilation,
    tensor_without_data,
    without_modes,
    without_subclass_functions,
)

# These methods bypass the dispatcher. The first read a tensor's elements, and the others hand its
# memory out.
READING_METHODS = frozenset(
    {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "__float__"}
)
EXPOSING_METHODS = frozenset(
    {"data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__", "share_memory_"}
)
CANNOT_RESIZE = (
    "megasel: lazy logits cannot get another size or type in place; give selective_recompute "
    "lazy_logits=False"
)
CANNOT_BE_READ = (
    "megasel: C++ code tried to read the memory of lazy logits, which have none yet; give "
    "selective_recompute lazy_logits=False"
)


class _HiddenFromOwnCompilation:
    """Hides a method of the logits from the `torch.compile` under which the output layer ran.

    Dynamo cannot trace a subclass that lacks `__tensor_flatten__`. A compiled model or training
    step therefore leaves its loss to eager code, which keeps one copy of the logits.
    """

    def __init__(self, method: Callable) -> None:
        self._method = method

    def __get__(self, tensor: "LazyTensor | None", owner: type) -> Callable:
        compilation = None if tensor is None else tensor.lazy_view.source.compilation
        if compilation is not None and compilation is running_compilation():
            raise AttributeError(self._method.__name__)
        return self._method.__get__(tensor, owner)


class LazyTensor(TensorWithHiddenBase):
    """A tensor with an ordinary place in autograd, whose elements are computed when needed."""

    lazy_view: LazyView

    @staticmethod
    def __new__(cls: type["LazyTensor"], view: LazyView) -> "LazyTensor":
        tensor = tensor_without_data(cls, view.layout, view.storage.device, CANNOT_BE_READ)
        tensor.lazy_view = view
        return tensor

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        with without_subclass_functions():
            is_own_method = bool(args) and isinstance(args[0], LazyTensor)
            if is_own_method and name == "__set__" and func.__self__ is Tensor.data:  # type: ignore[attr-defined]
                return args[0]._set_data(args[1])
            if is_own_method and (name in READING_METHODS or name in EXPOSING_METHODS):
                args = (args[0]._as_real_tensor(exposes=name in EXPOSING_METHODS), *args[1:])
            if is_own_method and torch.is_inference_mode_enabled():
                # A view of this tensor cannot be an inference tensor, since this one is not.
                with torch.inference_mode(False), torch.no_grad():
                    return func(*args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in ("resize_", "set_") and isinstance(args[0], LazyTensor):
            raise RuntimeError(CANNOT_RESIZE)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], LazyTensor):
            return args[0]._change_layout(partial(_call_on, func, args[1:], kwargs))
        views = partial(map_items, lambda tensor: tensor.lazy_view, kind=LazyTensor)
        result = apply_operator(func, views(args), views(kwargs))
        written = describe(func).written_arguments(args, kwargs)
        if len(written) == 1 and isinstance(result, Tensor | LazyView):
            return written[0]  # An in-place operator returns the very tensor that it was given.
        return map_items(cls, result)

    # The next three members let `torch.compile` take this tensor as an input. It then traces a
    # plain tensor, and so compiles the very graph that it does without megasel.

    @_HiddenFromOwnCompilation
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """Name the attributes that hold the plain tensors of which this one consists."""
        return ["exposed_elements"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_layout: Any) -> Tensor:
        """Return the tensor that the compiler traces in place of a lazy one."""
        return parts["exposed_elements"].detach()

    @property
    @never_compiled
    def exposed_elements(self) -> Tensor:
        """A plain tensor with the memory that this one has from now on.

        Dynamo's guards read this before each call of compiled code, whose kernels need that memory.
        """
        attach_storage(self, self.lazy_view.exposed)
        return self.lazy_view.exposed

    def _as_real_tensor(self, exposes: bool) -> Tensor:
        """Return a plain tensor with these elements, which `exposes` lets its user change."""
        real = self.exposed_elements if exposes else read(self.lazy_view).clone()
        # The compiler asks for the storage under its mode of fake tensors, which refuses real ones.
        with without_modes():
            return real.detach().requires_grad_(self.requires_grad)

    def _set_data(self, data: Tensor) -> None:
        """Do `self.data = data`."""
        if data.shape != self.shape or data.dtype != self.dtype:
            raise RuntimeError(CANNOT_RESIZE)
        view = self.lazy_view
        view.source.was_edited = True
        real = with_real_tensors(data.detach())
        storage = LazyStorage(None, view.storage.rows, real, view.storage.device)
        attach_storage(self, real)
        layout = torch.empty(real.untyped_storage().nbytes() // real.itemsize, device="meta")
        layout = layout.to(real.dtype).as_strided(real.shape, real.stride(), real.storage_offset())
        self.lazy_view = LazyView(storage, layout)

    def _change_layout(self, change: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Follow an op such as `squeeze_`, which changes the shape and no element."""
        self.lazy_view = LazyView(self.lazy_view.storage, change(self.lazy_view.layout.detach()))
        with without_modes():
            change(self)
        return self


# `buffer.data = logits` would otherwise leave the buffer without memory, and a read would crash.
_DATA_ASSIGNMENTS = announce_data_assignments(LazyTensor, lambda tensor: tensor.exposed_elements)


def _call_on(func: Any, args: Any, kwargs: dict[str, Any], tensor: Tensor) -> Tensor:
    return func(tensor, *args, **kwargs)


class _Real(torch.autograd.Function):
    """Turns a lazy tensor into a plain one with the same memory."""

    @staticmethod
    def forward(_ctx: Any, tensor: LazyTensor) -> Tensor:
        view = tensor.lazy_view
        return view.within(view.storage.expose()).detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


def with_real_tensors(items: Any) -> Any:
    """Return `items` with a plain tensor in place of each lazy one, and the same gradients."""
    return map_items(_Real.apply, items, LazyTensor)
