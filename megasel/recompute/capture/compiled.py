"""Blocks under `torch.compile`.

megasel's own code is never compiled. When Dynamo reaches a block, it breaks its graph, and the
block's forward method is compiled separately, inside megasel's recorder. Inductor compiles its
backward graph as usual, and its forward graph as the ops that `stretches` finds. Those are
recorded, ranked and replayed like any other ops, so a change of plan compiles nothing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from megasel.recompute.capture.operators import CompiledOperator
from megasel.recompute.capture.overrides import NO_FULL_GRAPH, Override
from megasel.recompute.capture.recorder import Recorder
from megasel.recompute.capture.stretches import Stretch, can_divide, find_stretches, runs_as_it_is
from megasel.torch_private import (
    Backend,
    BoxedFunction,
    active_modes,
    backend_of,
    compile_with_own_forward,
    inductor_options_of,
    innermost_mode,
    never_traced,
    parts_of_compiled,
    set_frame_compiler,
    without_ddp_splitting,
)

CompilePart = Callable[[GraphModule], BoxedFunction]


class BlockOverride(Override):
    """An override of `forward` whose `original` is compiled by megasel, if the user compiles it."""

    def __init__(self, module: nn.Module, replacement: Callable) -> None:
        super().__init__(module, "forward", replacement)
        # The method may be compiled itself, and not only be called from compiled code.
        parts = parts_of_compiled(self._original)
        self._always_compiled = CompiledForward(*parts) if parts else None
        self._compiled: CompiledForward | None = None

    @never_traced(NO_FULL_GRAPH)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._replacement is None:
            return self._original(*args, **kwargs)
        frame_compiler = set_frame_compiler(None)
        try:
            return self._replacement(self._forward_under(frame_compiler), *args, **kwargs)
        finally:
            set_frame_compiler(frame_compiler)

    def _forward_under(self, frame_compiler: Any) -> Callable:
        """Return the block's own forward method, compiled as the caller asks."""
        if self._always_compiled:
            return self._always_compiled
        if frame_compiler is None:
            return self._original
        if frame_compiler is not False:
            backend = backend_of(frame_compiler)
            if self._compiled is None or self._compiled.users_backend != backend:
                self._compiled = CompiledForward(self._original, backend)
        return self._compiled or self._original


class CompiledForward:
    """A block's forward method, compiled with the user's backend and options."""

    def __init__(self, forward: Callable, users_backend: Backend) -> None:
        self.users_backend = users_backend
        options = inductor_options_of(users_backend)
        backend = users_backend if options is None else _InductorInStretches(options)
        dynamic = getattr(users_backend, "dynamic", None)
        self._forward = torch.compile(forward, backend=backend, dynamic=dynamic)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = innermost_mode()
        if isinstance(recorder, Recorder):
            # Only some calls override submodules. Dynamo would compile other kernels for those.
            recorder.submodule_overrides.close()
        # The break after each block already lets DDP reduce gradients during backward.
        with without_ddp_splitting():
            return self._forward(*args, **kwargs)


@dataclass
class _InductorInStretches:
    """The backend. Dynamo compares backends by value, so blocks of a kind share their graphs."""

    options: dict[str, Any]

    def __call__(self, graph: GraphModule, examples: list) -> Callable[..., Any]:
        return compile_with_own_forward(graph, examples, self.options, _compile_forward)


def _compile_forward(forward: GraphModule, compile_part: CompilePart) -> Callable[..., Any] | None:
    """Return a function that runs the forward graph op by op, or None if it must stay whole."""
    return _ForwardBuilder(forward, compile_part).build() if can_divide(forward.graph) else None


class _ForwardBuilder:
    """Copies a forward graph, with one call of a compiled operator in place of each stretch."""

    def __init__(self, forward: GraphModule, compile_part: CompilePart) -> None:
        self._forward = forward
        self._compile_part = compile_part
        stretches = find_stretches(forward.graph)
        self._stretch_of = {result: each for each in stretches for result in each.results}
        self._stretch_at = {stretch.main: stretch for stretch in stretches}
        self._graph = Graph()
        # By node of the forward graph: its counterpart in the new one.
        self._copies: dict[Node, Node] = {}
        self._submodule = ""

    def build(self) -> Callable[..., Any]:
        """Return the new graph's function. Its ops keep their order, and views come on demand."""
        for node in self._forward.graph.nodes:
            if node in self._stretch_at:
                self._copy(self._stretch_at[node].results[0])
            elif node.op == "placeholder" or runs_as_it_is(node):
                self._copy(node)
        results = torch.fx.map_arg(self._forward.graph.output_node().args[0], self._copy)
        self._enter_submodule("")
        self._graph.output(results)
        return GraphModule(self._forward, self._graph).forward

    def _copy(self, node: Node) -> Node:
        """Return the node's counterpart, after adding it and all that it reads if it is new."""
        if node in self._copies:
            return self._copies[node]
        if node in self._stretch_of:
            self._add_stretch(self._stretch_of[node])
            return self._copies[node]
        for source in node.all_input_nodes:
            self._copy(source)
        if runs_as_it_is(node):
            self._enter_submodule(_submodule_of(node))
        copy = self._graph.node_copy(node, self._copies.__getitem__)
        if copy.target is torch.ops.prims.inductor_seeds.default:
            copy.target = _draw_seeds
        self._copies[node] = copy
        return copy

    def _add_stretch(self, stretch: Stretch) -> None:
        """Compile the stretch, and add a call of it."""
        arguments = tuple(map(self._copy, stretch.inputs))
        function = self._compile_part(stretch.as_graph(self._forward))
        operator = CompiledOperator(function, stretch.name, stretch.is_replayable)
        self._enter_submodule(_submodule_of(stretch.main))
        call = self._graph.call_function(operator.__call__, arguments)
        for position, result in enumerate(stretch.results):
            self._copies[result] = self._graph.call_function(getitem, (call, position))

    def _enter_submodule(self, name: str) -> None:
        """Have the ops from here on count as this submodule's in the report."""
        if name != self._submodule:
            self._submodule = name
            self._graph.call_function(_tell_recorder, (name,))


def _tell_recorder(submodule: str) -> None:
    for mode in active_modes():
        if isinstance(mode, Recorder):
            mode.path = (submodule,) if submodule else ()


def _draw_seeds(count: int, device: torch.device) -> torch.Tensor:
    """Draw the seeds of a graph's random ops as Inductor does, which gives the same masks."""
    bounds = torch.iinfo(torch.int64)
    return torch.randint(bounds.min, bounds.max, [count], device=device)


def _submodule_of(node: Node) -> str:
    """Return the name of the submodule that the node comes from, or "" for the block itself."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    if not stack:
        return ""
    # The source is an expression, such as `L['self']._modules['mlp'].experts[0]`.
    source, _ = stack[-1]
    _, _, attributes = source.partition("]")
    return ".".join(name for name in re.findall(r"\w+", attributes) if name != "_modules")
