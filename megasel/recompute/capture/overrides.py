"""Changes to a model that can be taken back, and that a copy or a pickle of it does not have."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from megasel.torch_private import is_compiled, never_traced, set_frame_compiler

# transformers checkpoints a layer by handing it to the function in this attribute.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
NO_FULL_GRAPH = (
    "selective_recompute compiles each block separately, so it does not go with fullgraph=True"
)


class Override:
    """Takes the place of a module's method, and calls `replacement(original, *args, **kwargs)`."""

    def __init__(self, module: nn.Module, method: str, replacement: Callable) -> None:
        self._module = module
        self._method = method
        self._original: Callable = getattr(module, method)
        self._replacement: Callable | None = replacement
        self._was_instance_attribute = method in vars(module)
        functools.update_wrapper(self, self._original, updated=())  # type: ignore[arg-type]
        vars(module)[method] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._replacement is None:
            return self._original(*args, **kwargs)
        return self._replacement(self._original, *args, **kwargs)

    def remove(self) -> None:
        """Put the original method back.

        If another library has wrapped or replaced the method since, its change stays, and this
        override passes every call on.
        """
        self._replacement = None
        attributes = vars(self._module)
        if attributes.get(self._method) is not self:
            return
        if self._was_instance_attribute:
            attributes[self._method] = self._original
        else:
            del attributes[self._method]

    def __reduce__(self) -> tuple:
        """Give a copy of the module the original method."""
        return functools.partial, (self._original,)


class EagerOverride(Override):
    """An override that `torch.compile` leaves alone, together with all that it calls."""

    @never_traced(NO_FULL_GRAPH)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        frame_compiler = set_frame_compiler(None)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            set_frame_compiler(frame_compiler)


def eager_submodules(block: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named submodules whose forward methods can be overridden for a single call.

    Within a compiled submodule, an override would change what is compiled.
    """
    named = [(name, module) for name, module in block.named_modules() if name]
    compiled = {inner for _, module in named if is_compiled(module) for inner in module.modules()}
    return [
        (name, module)
        for name, module in named
        if module not in compiled and not isinstance(module, torch.jit.ScriptModule)
    ]


@contextmanager
def overriding_forwards(
    named_modules: Iterable[tuple[str, nn.Module]], wrapper: Callable
) -> Iterator[None]:
    """Have each module call `wrapper(name, forward, *args, **kwargs)` in place of its forward."""
    overrides = [
        Override(module, "forward", functools.partial(wrapper, name))
        for name, module in named_modules
    ]
    try:
        yield
    finally:
        for override in overrides:
            override.remove()


class EntryHook:
    """Calls `on_entry` before each call of a module, until `remove` is called."""

    def __init__(self, module: nn.Module, on_entry: Callable[[], None]) -> None:
        self._on_entry = on_entry
        self._handle = module.register_forward_pre_hook(self)

    @never_traced(NO_FULL_GRAPH)
    def __call__(self, _module: nn.Module, _args: tuple) -> None:
        frame_compiler = set_frame_compiler(None)
        try:
            self._on_entry()
        finally:
            set_frame_compiler(frame_compiler)

    def remove(self) -> None:
        self._handle.remove()

    def __reduce__(self) -> tuple:
        """Give a copy of the module a hook that does nothing, and that loads without megasel.

        That hook is `{}.get`. Called with a module and its arguments, it returns the arguments.
        """
        return getattr, ({}, "get")


class CheckpointingTakeover:
    """Makes transformers' checkpointing run each layer once, as a plain call.

    The checkpointing flags stay on, so a model goes on doing what it does under checkpointing, such
    as making no key-value cache.
    """

    def __init__(self) -> None:
        self._overrides: dict[nn.Module, Override] = {}

    def apply(self, modules: list[nn.Module]) -> None:
        """Take over these modules' checkpointing.

        Call this before every use of them, since trainers may turn checkpointing on at any time.
        """
        for module in modules:
            function = vars(module).get(CHECKPOINT_FUNCTION)
            if function is not None and not isinstance(function, Override):
                self._overrides[module] = Override(module, CHECKPOINT_FUNCTION, _call_layer)

    def remove(self) -> None:
        """Give every module its own checkpointing back."""
        while self._overrides:
            _, override = self._overrides.popitem()
            override.remove()


def _call_layer(_checkpoint: Callable, layer: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)
