"""Running a block's call again from the state that it started in, and leaving no trace of that."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megasel.recompute.boundary import graph_input
from megasel.torch_private import buffers_by_name, version_of

# A buffer up to this size is copied without asking whether it changes, which would wait for a GPU.
SMALL_BUFFER_BYTES = 1 << 16
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def default_generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@contextmanager
def drawing_from(states: dict[torch.Generator, Tensor]) -> Iterator[None]:
    """Give the generators these states, and afterwards their own again."""
    current = {generator: generator.get_state() for generator in states}
    try:
        for generator, state in states.items():
            generator.set_state(state)
        yield
    finally:
        for generator, state in current.items():
            generator.set_state(state)


def copied(value: Any, change: Callable[[Tensor], Any], memo: dict[int, Any]) -> Any:
    """A copy of containers and plain objects, such as a key-value cache, with tensors changed."""
    if id(value) in memo:
        return memo[id(value)]
    result = value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        result = change(value)
    elif isinstance(value, tuple):
        items = [copied(item, change, memo) for item in value]
        result = getattr(value, "_make", type(value))(items)
    elif isinstance(value, list | dict):
        result = memo[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = copied(item, change, memo)
    elif (
        type(getattr(value, "__dict__", None)) is dict
        and not isinstance(value, Tensor)
        and not callable(value)
    ):
        result = memo[id(value)] = copy.copy(value)
        if result is not value:
            vars(result).update(copied(vars(value), change, memo))
    memo[id(value)] = result
    return result


class _Argument:
    """A tensor among a call's arguments, as it was before the call."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), version_of(tensor)
        self.requires_grad = tensor.requires_grad
        self.backup = self.tensor.clone() if tensor.requires_grad else None

    def value(self, block: str) -> Tensor:
        if self.backup is None and version_of(self.tensor) != self.version:
            raise RuntimeError(
                f"an argument of {block} was changed in place, so the block cannot run again; "
                "pass it a clone"
            )
        tensor = self.tensor.detach() if self.backup is None else self.backup.clone()
        return graph_input(lambda: tensor, tensor.device) if self.requires_grad else tensor


class Snapshot:
    """A call's arguments, the attributes and buffers of the block's modules, and the generators."""

    def __init__(
        self, block: nn.Module, name: str, arguments: tuple[tuple, dict], device: torch.device
    ) -> None:
        self._name, self._tensors = name, dict[int, _Argument]()

        def note(tensor: Tensor) -> Tensor:
            argument = _Argument(tensor)
            self._tensors[id(argument.tensor)] = argument
            return argument.tensor

        self._arguments = copied(arguments, note, {})
        self._modules = {module: _attributes(module) for module in block.modules()}
        self._buffers = {buffer: buffer.detach().clone() for buffer in block.buffers()}
        self._buffer_names = {module: dict(buffers_by_name(module)) for module in self._modules}
        values = (value for each in self._modules.values() for value in each.values())
        generators = [value for value in values if isinstance(value, torch.Generator)]
        self.generators = {g: g.get_state() for g in (*default_generators(device), *generators)}
        self._python_state = random.getstate()

    def forget_unchanged(self) -> None:
        """Call after the first run, to free the copies of all that it left as it was."""
        for argument in self._tensors.values():
            if version_of(argument.tensor) == argument.version:
                argument.backup = None
        self._buffers = {
            buffer: old
            for buffer, old in self._buffers.items()
            if old.nbytes <= SMALL_BUFFER_BYTES or not torch.equal(buffer, old)
        }

    @contextmanager
    def restored(self, as_it_is_now: bool = False) -> Iterator[tuple[tuple, dict]]:
        """Yields fresh arguments, while the block works on copies of its state."""
        now = {
            module: (dict(vars(module)), dict(buffers_by_name(module))) for module in self._modules
        }
        python_state = random.getstate()
        try:
            for module, attributes in self._modules.items():
                buffers = now[module][1] if as_it_is_now else self._buffer_names[module]
                attributes = _attributes(module) if as_it_is_now else attributes
                fresh = {
                    k: self._buffers[b].clone() if b in self._buffers else b
                    for k, b in buffers.items()
                }
                _set_state(module, {k: _own(value) for k, value in attributes.items()}, fresh)
            random.setstate(self._python_state)
            with drawing_from(self.generators):
                yield copied(self._arguments, lambda t: self._tensors[id(t)].value(self._name), {})
        finally:
            random.setstate(python_state)
            for module, state in now.items():
                _set_state(module, *state)


def _own(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict, set) else value


def _attributes(module: nn.Module) -> dict[str, Any]:
    """With nn.Module's own tables of weights and hooks left as they are, for FSDP2 to change."""
    return {
        k: _own(v) for k, v in vars(module).items() if k == "training" or k not in MODULE_ATTRIBUTES
    }


def _set_state(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    for name in vars(module).keys() - MODULE_ATTRIBUTES:
        del vars(module)[name]
    vars(module).update(attributes)
    buffers_by_name(module).clear()
    buffers_by_name(module).update(buffers)


def checkpoint_whole(forward: Callable, snapshot: Snapshot, args: tuple, kwargs: dict) -> Any:
    """`torch.utils.checkpoint`, but a second run updates no buffer and no cache a second time."""
    first = [(args, kwargs)]

    def run() -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        with snapshot.restored() as (args, kwargs):
            return forward(*args, **kwargs)

    output = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
    snapshot.forget_unchanged()
    return output
