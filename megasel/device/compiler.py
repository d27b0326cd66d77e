"""Turning a function of pointwise ops and reductions into one kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from megasel.torch_private import compile_with_inductor

Kernel = Callable[..., Any]
# A backend makes a kernel from a graph and example inputs.
Backend = Callable[[GraphModule, Sequence[Tensor]], Kernel]


def eager(function: Kernel) -> Kernel:
    """Leave a function uncompiled. This takes a `Compiler`'s place on the CPU."""
    return function


class Compiler:
    """Compiles a function once per shape, for all the layers that use it.

    It is for the forward and the backward pass of a custom autograd function, since the kernels
    that it makes are not differentiable. Their results depend on their arguments alone, so they
    need none of `torch.compile`'s guards, which take longer than a small kernel.
    """

    def __init__(self, backend: Backend = compile_with_inductor) -> None:
        self._backend = backend
        self._kernels: dict[tuple, Kernel] = {}

    def __call__(self, function: Kernel) -> Kernel:
        def call(*arguments: Any) -> Any:
            tensors = []
            signature: list[object] = [function]
            for argument in arguments:
                if isinstance(argument, Tensor):
                    tensors.append(argument)
                    signature.append((argument.shape, argument.stride(), argument.dtype))
                else:
                    signature.append(argument)
            key = tuple(signature)
            kernel = self._kernels.get(key)
            if kernel is None:
                tensors = [tensor.detach() for tensor in tensors]
                kernel = self._backend(graph_of(function, arguments), tensors)
                self._kernels[key] = kernel
            results = kernel(*tensors)
            return results[0] if len(results) == 1 else tuple(results)

        return call


def graph_of(function: Kernel, arguments: Sequence[Any]) -> GraphModule:
    """Trace a graph that takes the tensors among `arguments` and returns a tuple.

    All other arguments become constants.
    """

    def of_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        result = function(*(next(given) if isinstance(a, Tensor) else a for a in arguments))
        return result if isinstance(result, tuple) else (result,)

    examples = [a.detach() for a in arguments if isinstance(a, Tensor)]
    return make_fx(of_tensors, tracing_mode="fake")(*examples)
