"""Speeding up traces on meta tensors, most of whose kernels torch implements in slow Python."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasel.torch_private import TorchDispatchMode


class _NewTensor(NamedTuple):
    """A result that has a storage of its own."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def make(self, arguments: list[Tensor]) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class _Argument(NamedTuple):
    """A result that is one of the call's tensor arguments, as an in-place op returns."""

    position: int

    def make(self, arguments: list[Tensor]) -> Tensor:
        return arguments[self.position]


class MetaCache(TorchDispatchMode):
    """Runs a call once for each signature of its arguments, and afterwards only makes results."""

    def __init__(self) -> None:
        super().__init__()
        # An empty list stands for a call whose results cannot be imitated.
        self._results: dict[tuple, list[_NewTensor | _Argument]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        arguments = (*args, *kwargs.values())
        tensors: list[Tensor] = []
        signature = _signature(arguments, tensors)
        key = (func, tuple(kwargs), signature)
        known = self._results.get(key)
        if known:
            results = [each.make(tensors) for each in known]
            return results[0] if len(results) == 1 else tuple(results)

        result = func(*args, **kwargs)
        # A call may resize its `out` argument, which the cache would not do.
        arguments_are_unchanged = signature == _signature(arguments, [])
        if tensors and arguments_are_unchanged:
            self._results[key] = _describe(result, tensors)
        return result


def _signature(argument: Any, tensors: list[Tensor]) -> Any:
    """Return all of `argument` that can decide a result, and append its tensors to `tensors`."""
    if isinstance(argument, Tensor):
        tensors.append(argument)
        return argument.shape, argument.stride(), argument.dtype, argument.is_meta
    if isinstance(argument, list | tuple):
        return tuple([_signature(item, tensors) for item in argument])
    # The type matters, since 2 and 2.0 are equal but give different dtypes.
    return type(argument), argument


def _describe(result: Any, arguments: list[Tensor]) -> list[_NewTensor | _Argument]:
    """Return how to make each of a call's results, or an empty list if one cannot be made.

    Each must be a meta tensor that either is an argument, or exactly fills a storage of its own.
    """
    is_several = type(result) is tuple and len(result) > 1
    descriptions: list[_NewTensor | _Argument] = []
    seen_storages = {tensor.untyped_storage() for tensor in arguments}
    for tensor in result if is_several else [result]:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_meta:
            return []
        positions = [index for index, argument in enumerate(arguments) if argument is tensor]
        if len(positions) == 1:
            descriptions.append(_Argument(positions[0]))
            continue
        storage = tensor.untyped_storage()
        if storage in seen_storages or tensor.storage_offset():
            return []
        new = _NewTensor(tensor.shape, tensor.stride(), tensor.dtype)
        if new.make(arguments).untyped_storage().nbytes() != storage.nbytes():
            return []
        descriptions.append(new)
        seen_storages.add(storage)
    return descriptions
