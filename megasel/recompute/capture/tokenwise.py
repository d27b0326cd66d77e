"""Running the parts of a block that treat each token alone, its MLP and its norms, in slices.

Each slice is checkpointed, so backward holds the inner activations of only one slice at a time. The
weights' gradients are then summed in another order, so this needs `exact=False`.

No list says which modules qualify. A candidate is *probed* with a few tokens, under a dispatch mode
that stops it at the first op that could mix tokens, draw random numbers or change any state. A
second probe with more tokens must call the same ops with the same constants.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from megasel.device.matmul import MAX_SLICE_TOKENS, SLICES, slice_tokens
from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.blocks import could_be_block
from megasel.recompute.capture.operators import describe
from megasel.recompute.capture.overrides import eager_submodules, overriding_forwards
from megasel.torch_private import TransparentMode, has_hooks, suspending_mode

# The two probes have these numbers of tokens. No layer is likely to have such a width, so an axis
# of that length is the one of the tokens.
PROBE_TOKENS = (7, 11)
# Besides pointwise ops and views, these treat each row alone if their results keep the rows.
ROW_OPERATORS = re.compile(r"_to_copy|clone|cat|glu|mean|sum|native_layer_norm|_fused_rms_norm")
# The position of each matmul's left matrix among its arguments.
MATMULS = {"mm": 0, "addmm": 1}


class TokenwiseParts:
    """The submodules of one block that can run in slices."""

    def __init__(self, block: nn.Module) -> None:
        self._candidates = {
            name: module for name, module in eager_submodules(block) if could_be_block(module)
        }
        self._mlps = {
            name
            for name, module in self._candidates.items()
            if sum(weight.dim() == 2 for weight in module.parameters()) >= 2
        }
        # By a candidate's name and settings, such as its training mode and dropout rates: the most
        # that it needs for each token, or None if it must see all tokens at once.
        self._bytes_per_token: dict[tuple, int | None] = {}
        self._is_in_part = False
        # At most how much more the latest call of the block would have needed without slices.
        self.saved_bytes = 0

    def run(self, forward: Callable[[], Any]) -> Any:
        """Call the block's `forward`, with its tokenwise parts in slices."""
        self.saved_bytes = 0
        with overriding_forwards(self._candidates.items(), self._call_candidate):
            return forward()

    def _call_candidate(self, name: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if self._is_in_part or type(hidden) is not Tensor or not _has_rows(hidden):
            return forward(*args, **kwargs)
        rows = hidden.view(-1, hidden.size(-1))
        per_slice = self._rows_per_slice(name, hidden)
        if len(rows) <= max(per_slice, *PROBE_TOKENS):
            return forward(hidden)

        inner_modules = islice(self._candidates[name].modules(), 1, None)
        if any(map(has_hooks, inner_modules)):
            return forward(hidden)  # A hook would expect all tokens, and only one call.
        # The module gets as many axes as it is used to.
        forward_on_rows = partial(_call_with_axes, forward, hidden.dim())

        self._is_in_part = True
        try:
            bytes_per_row = self._probed(name, forward_on_rows, rows)
            if bytes_per_row is not None:
                self.saved_bytes += bytes_per_row * len(rows)
                results = [
                    checkpoint(forward_on_rows, each, use_reentrant=False, preserve_rng_state=False)
                    for each in rows.split(per_slice)
                ]
                return torch.cat(results, -2).view(*hidden.shape[:-1], -1)
        finally:
            self._is_in_part = False
        return forward(hidden)

    def _rows_per_slice(self, name: str, hidden: Tensor) -> int:
        """Return how many rows the candidate gets at once. A norm may have a row for each head."""
        rows = hidden.shape[:-1].numel()
        if name in self._mlps:
            return slice_tokens(rows, hidden.device.type)
        # A norm's kernels are so quick that only long inputs hide the host's time for slices.
        tokens = hidden.shape[: min(2, hidden.dim() - 1)].numel()
        is_long = tokens > SLICES * MAX_SLICE_TOKENS[hidden.device.type]
        return -(-rows // SLICES) if is_long else rows

    def _probed(self, name: str, forward: Callable, rows: Tensor) -> int | None:
        """Return the most bytes that a tokenwise module needs for each token, or else None."""
        modules = self._candidates[name].modules()
        attributes = (value for module in modules for value in vars(module).values())
        key = name, *(value for value in attributes if type(value) in (bool, float))
        if key not in self._bytes_per_token:
            # The probe is no part of the block, so the block's recorder must not see it.
            with suspending_mode():
                short, long = (_probe(forward, rows, tokens) for tokens in PROBE_TOKENS)
            is_tokenwise = short.is_tokenwise and long.is_tokenwise and short.calls == long.calls
            self._bytes_per_token[key] = long.most_bytes_per_token if is_tokenwise else None
        return self._bytes_per_token[key]


def _call_with_axes(forward: Callable, axes: int, rows: Tensor) -> Tensor:
    return forward(rows.view(*[1] * (axes - 2), *rows.shape))


def _has_rows(hidden: Tensor) -> bool:
    """Return whether the tensor can be viewed as a matrix with a row for each token."""
    is_plain = hidden.layout == torch.strided and not hidden.is_nested
    return (
        is_plain
        and hidden.numel() > 0
        and hidden.dim() >= 2
        and hidden.is_floating_point()
        and hidden.is_contiguous()
    )


def _probe(forward: Callable, rows: Tensor, tokens: int) -> "_Probe":
    """Call a module with the first few of `rows`, and return the probe that has watched it."""
    probe = _Probe(tokens)
    try:
        shape = probe.shape_of_result(forward, rows)
        probe.is_tokenwise &= shape[:-1].numel() == shape[-2] == tokens
        # A module that stores an activation, as for an auxiliary loss, would store only a slice.
        probe.is_tokenwise &= not probe.has_live_tensors
    except Exception:
        # A module that fails on a few tokens, for whatever reason, does not treat each alone.
        probe.is_tokenwise = False
    return probe


class _NotTokenwiseError(Exception):
    """Ends a probe."""


class _Probe(TransparentMode):
    """Follows the tensors that derive from the tokens, and raises at any op that may mix them."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        # This stays False even if the module catches the error.
        self.is_tokenwise = True
        # For each tensor that has been made from the tokens: its bytes for each token.
        self._widths: list[int] = []
        # Each op that has computed something, with its arguments that are not tensors.
        self.calls: list[tuple] = []
        self._tokens = tokens
        self._derived = WeakIdKeyDictionary()

    def shape_of_result(self, forward: Callable, rows: Tensor) -> torch.Size:
        """Run `forward` on a copy of the first rows, under this mode."""
        sample = rows.detach()[: self._tokens].clone()
        self._derived[sample.untyped_storage()] = True
        with torch.no_grad(), self:
            return forward(sample).shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = describe(func)
        self._require(not types and not operator.is_random)
        self._require(operator.is_view or (operator.is_builtin and not operator.depends_on_data))
        self._require(all(map(self._is_derived, operator.written_arguments(args, kwargs))))
        # This brings in a Python number, which may be the number of tokens.
        self._require(operator.name != "lift_fresh")
        if not operator.is_view:
            self.calls.append((func, *tensors_in([args, kwargs], int | float)))
        tensors = list(tensors_in([args, kwargs]))
        others = [tensor for tensor in tensors if not self._is_derived(tensor)]
        if len(others) == len(tensors):
            return func(*args, **kwargs)

        if operator.name in MATMULS:
            # Only the left matrix may come from the tokens.
            self._require(len(others) == len(tensors) - 1)
            self._require(self._is_derived(args[MATMULS[operator.name]]))
            self._require(operator.name == "mm" or args[0].dim() <= 1)
        else:
            is_pointwise = torch.Tag.pointwise in func.tags or operator.is_view
            self._require(is_pointwise or bool(ROW_OPERATORS.fullmatch(operator.name)))
            # Every other operand must be the same for all tokens.
            self._require(all(tensor.shape[:-1].numel() == 1 for tensor in others))
            self._require(operator.name != "native_layer_norm" or len(args[1]) == 1)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            self._require(tensor.dim() >= 2 and tensor.size(-2) == self._tokens)
            self._require(tensor.shape[:-1].numel() == self._tokens)
            if not self._is_derived(tensor):
                self._derived[tensor.untyped_storage()] = True
                self._widths.append(tensor.size(-1) * tensor.itemsize)
        return result

    @property
    def has_live_tensors(self) -> bool:
        """Whether anything still holds a tensor that was made from the tokens."""
        return len(self._derived) > 0

    @property
    def most_bytes_per_token(self) -> int:
        """What the module could need in backward: all its tensors, and one op's gradients."""
        return sum(self._widths) + 3 * max(self._widths, default=0)

    def _is_derived(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._derived

    def _require(self, condition: bool) -> None:
        if not condition:
            self.is_tokenwise = False
            raise _NotTokenwiseError
