"""What a recorded call leaves for backward: values, and the ops that can make them again.

A value is the content of a storage between two writes. Views are therefore free, and an in-place op
makes a new value.

Values and ops build on the classes in `recompute.replay`, which explains how they are freed. A
value's `recipe` is the `Op` that can make it again.
"""

import random
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.audit import Checksum
from megasel.recompute.capture.operators import Operator
from megasel.recompute.replay import Recipe, StoredValue, View, recipes_to_replay
from megasel.recompute.store import digest_of
from megasel.torch_private import (
    KernelSettings,
    assert_on_device,
    next_node_number,
    retains_graph,
    version_of,
    without_autocast,
)

# An operator, and how often the call has run it before. This identifies the same op in different
# calls. It is a bare tuple, since making a named one would run Python for every op.
OpKey = tuple[Operator, int]


class Value(StoredValue["Op"]):
    """The content of a storage between two writes."""

    __slots__ = (
        "checksum",
        "is_copy",
        "is_external",
        "is_rebuilt",
        "is_received",
        "is_saved",
        "is_shared",
        "is_watched",
        "needed_from",
        "read_count",
        "size",
        "storage",
    )
    # The first level at which backward or a replay reads it. `Recording` works this out.
    needed_from: int

    def __init__(
        self, storage: UntypedStorage, size: int, tensor: Tensor | None, recipe: "Op | None"
    ) -> None:
        self.storage = weakref.ref(storage)
        # The bytes that holding it costs. A weight costs nothing.
        self.size = size
        self.tensor = tensor
        self.recipe = recipe
        self.version = 0
        # How often recorded ops have read it.
        self.read_count = 0
        # Whether autograd has saved it for backward.
        self.is_saved = False
        # Whether `tensor` comes from a replay.
        self.is_rebuilt = False
        # Whether `tensor` is a private copy of the storage.
        self.is_copy = False
        # Whether its storage existed before the call.
        self.is_external = False
        # Whether something outside of megasel holds it, such as a key-value cache.
        self.is_shared = False
        # Whether other ranks sent it.
        self.is_received = False
        # Whether megasel notices a foreign kernel that touches its storage. See `storages`.
        self.is_watched = False
        # An audited call takes a checksum of each value that no op can make again.
        self.checksum: Checksum | None = None

    def has_other_data(self) -> bool:
        """Return whether `tensor.data = ...` has given the held tensor another storage."""
        if self.tensor is None or self.is_copy:
            return False
        return self.tensor.untyped_storage() is not self.storage()

    def become_copy(self) -> None:
        """Hold a copy of the storage from now on, so that the storage itself may change."""
        assert self.tensor is not None
        self.tensor = copy_of_storage(self.tensor)
        self.is_copy = True
        self.checksum = None
        self.size = self.tensor.untyped_storage().nbytes()
        self.version = version_of(self.tensor)


# A tensor that an op changes in place, and the value that its storage had before.
Write = tuple[Tensor, Value]


class ShapeOnly(NamedTuple):
    """Stands for a tensor of which an operator reads only the shape, as `zeros_like` does."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class RandomState:
    """The state of the generators that an op draws from, so that it can draw the same again."""

    __slots__ = ("_numpy_state", "_python_state", "_torch_states")

    def __init__(self, generators: Iterable[torch.Generator], with_python: bool = False) -> None:
        """Save the state. `with_python` adds the global generators of Python and NumPy."""
        # The states are held as bytes, since a CPU generator's 5 kB would count as a tensor.
        self._torch_states = [(each, each.get_state().numpy().tobytes()) for each in generators]
        self._python_state: Any = random.getstate() if with_python else None
        self._numpy_state: Any = np.random.get_state() if with_python else None

    def current(self) -> "RandomState":
        """Return the state that the same generators have now."""
        generators = [generator for generator, _ in self._torch_states]
        return RandomState(generators, with_python=self._python_state is not None)

    def put_in_force(self) -> None:
        """Set the generators to this state."""
        for generator, state in self._torch_states:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        if self._python_state is not None:
            random.setstate(self._python_state)
            np.random.set_state(self._numpy_state)


def default_generators(candidates: Iterable[Any]) -> list[torch.Generator]:
    """Return the default generators of the CPU, and of any CUDA devices among `candidates`.

    No other GPU's generator may be rewound, since that GPU's thread may be running backward.
    """
    indices = set()
    for device in candidates:
        if isinstance(device, torch.device) and device.type == "cuda":
            indices.add(torch.cuda.current_device() if device.index is None else device.index)
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in indices)]


class Op(Recipe[Value]):
    """One call of an operator. Its results are what it returns, followed by what it changes."""

    __slots__ = (
        "args",
        "function",
        "key",
        "kwargs",
        "operator",
        "random_state",
        "settings",
        "was_grad_enabled",
        "written",
    )
    # The call's arguments, with a `View` or a `ShapeOnly` in place of each tensor.
    args: list
    kwargs: dict[str, Any]

    def __init__(
        self, number: int, operator: Operator, occurrence: int, function: Callable
    ) -> None:
        self.number = number
        self.inputs = []
        self.results = []
        self.operator = operator
        self.key: OpKey = operator, occurrence
        self.function = function
        # The inputs that it changes in place.
        self.written: Sequence[View[Value]] = ()
        self.was_grad_enabled = torch.is_grad_enabled()
        # These two are saved only if the results may depend on them.
        self.random_state: RandomState | None = None
        self.settings: KernelSettings | None = None

    def run(self, bases: dict[Value, Tensor]) -> Sequence[Tensor]:
        """Call the operator again. `bases` has a tensor for each value that it reads."""
        result = self.function(*fill_args(self.args, bases), **fill_kwargs(self.kwargs, bases))
        return [result] if type(result) is Tensor else list(tensors_in(result))


def fill_args(recorded: Sequence, bases: dict[Value, Tensor]) -> list:
    """Return recorded arguments with tensors in them again."""
    args = []
    for item in recorded:
        kind = type(item)
        if kind is View:
            item = item.within(bases[item.value])
        elif kind is list or kind is tuple:
            item = kind(fill_args(item, bases))
        elif kind is ShapeOnly:
            item = item.allocate()
        args.append(item)
    return args


def fill_kwargs(recorded: dict[str, Any], bases: dict[Value, Tensor]) -> dict[str, Any]:
    """Return recorded keyword arguments with tensors in them again."""
    if not recorded:
        return recorded
    return dict(zip(recorded, fill_args([*recorded.values()], bases), strict=True))


def copy_of_storage(tensor: Tensor) -> Tensor:
    """Return a flat copy of the tensor's whole storage, since other views of it may be read."""
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone())


class Rebuilder:
    """Makes one call's dropped values again, when backward first reads them."""

    __slots__ = ("_retained", "before_rebuild", "block_name", "rebuilt_bytes")

    def __init__(self, block_name: str) -> None:
        self.block_name = block_name
        # The bytes of the saved values that it has made again so far, apart from inputs.
        self.rebuilt_bytes = 0
        # This is called before each rebuild, so that a memory budget can read its meter.
        self.before_rebuild: weakref.WeakMethod | None = None
        # The values that were rebuilt under `retain_graph`, where no reference count frees them.
        self._retained: list[weakref.ref[Value]] = []

    def read(self, value: Value) -> Tensor:
        """Return the value's tensor. Rebuild it if it was dropped, or check that it is intact."""
        if value.tensor is None:
            self._rebuild(value)
        elif not value.is_rebuilt and version_of(value.tensor) != value.version:
            raise self.in_place_error()
        elif value.checksum is not None:
            assert_on_device(
                value.checksum.matches(value.tensor),
                f"megasel: a tensor that block {self.block_name} has read was changed before "
                "backward, through .data or outside of torch; change it only after backward",
            )
        assert value.tensor is not None
        return value.tensor

    def in_place_error(self) -> RuntimeError:
        return RuntimeError(
            f"megasel: a tensor that the backward pass of block {self.block_name} needs was "
            "modified by an inplace operation; write x = x + block(x), not x += block(x), and "
            "update weights only after backward"
        )

    def drop_again(self) -> None:
        """Free what a backward pass with `retain_graph` has rebuilt."""
        while self._retained:
            value = self._retained.pop()()
            if value is not None and value.recipe is not None:
                value.tensor = None

    def _rebuild(self, value: Value) -> None:
        """Replay all the ops that it takes to make the value again."""
        is_last_use = not retains_graph()
        observer = self.before_rebuild() if self.before_rebuild else None
        if observer is not None:
            observer()
        with without_autocast(), torch.set_grad_enabled(True):
            for op in recipes_to_replay(value):
                self._replay(op, is_last_use)

    def _replay(self, op: Op, is_last_use: bool) -> None:
        """Run one op again, and give its values their tensors."""
        bases = {view.value: self.read(view.value) for view in op.inputs}
        written = [view.value for view in op.written]
        for value in dict.fromkeys(written):
            # An in-place op gets a copy, unless nothing will read the old value again.
            is_temporary = value.is_rebuilt and value.read_count == 1 and not value.is_saved
            if not (is_temporary and is_last_use):
                bases[value] = copy_of_storage(bases[value])
        for result in op.fill_results(results_of_replay(op, bases)):
            result.is_rebuilt = True
            if result.is_saved and not result.is_external:
                self.rebuilt_bytes += result.size
            if is_last_use:
                result.recipe = None  # This lets go of the op's inputs.
            else:
                self._retained.append(weakref.ref(result))


def results_of_replay(op: Op, bases: dict[Value, Tensor]) -> Sequence[Tensor]:
    """Run the op again, and return what it returns, followed by the `bases` that it changes."""
    returned = _run_as_recorded(op, bases)
    return [*returned, *(bases[view.value] for view in op.written)] if op.written else returned


def _run_as_recorded(op: Op, bases: dict[Value, Tensor]) -> Sequence[Tensor]:
    """Run the op with the random state and the settings that it had, and then undo those."""
    current_settings = KernelSettings.current() if op.settings else None
    if op.was_grad_enabled and op.random_state is None and current_settings == op.settings:
        return op.run(bases)
    current_random_state = op.random_state.current() if op.random_state else None
    try:
        if op.settings:
            op.settings.put_in_force()
        if op.random_state:
            op.random_state.put_in_force()
        with torch.set_grad_enabled(op.was_grad_enabled):
            return op.run(bases)
    finally:
        if current_settings:
            current_settings.put_in_force()
        if current_random_state:
            current_random_state.put_in_force()


class Digest(NamedTuple):
    """What `verify=True` compares a recomputed tensor with."""

    hash: bytes
    operator_name: str


class SavedTensor:
    """What autograd holds in place of a tensor that it saves for backward."""

    __slots__ = (
        "__weakref__",
        "digest",
        "node_number",
        "rebuilder",
        "storage",
        "tensor",
        "unpacks_a_copy",
        "version",
        "view",
    )

    def __init__(
        self, tensor: Tensor, storage: UntypedStorage | None, rebuilder: Rebuilder
    ) -> None:
        # The tensor stays until the call returns. Then a `view` of a value may take its place.
        self.tensor: Tensor | None = tensor
        self.view: View[Value] | None = None
        self.version = version_of(tensor)
        self.rebuilder = rebuilder
        # The storage that the tensor had, and the autograd node that saved it. These two decide
        # what backward reads after `tensor.data = ...`.
        self.storage = storage
        self.node_number = next_node_number() - 1
        self.digest: Digest | None = None
        # Whether backward gets a copy, since it may overwrite what a later replay reads.
        self.unpacks_a_copy = False

    def unpack(self) -> Tensor:
        """Return the tensor to autograd, after recomputing it if it was dropped."""
        if self.view is not None:
            tensor = self.view.within(self.rebuilder.read(self.view.value))
        else:
            assert self.tensor is not None
            tensor = self.tensor
            # Hooks on saved tensors switch off autograd's own check.
            if version_of(tensor) != self.version:
                raise self.rebuilder.in_place_error()
        if self.digest and self.digest.hash != digest_of(tensor):
            raise RuntimeError(
                f"verify=True: {self.digest.operator_name} in block {self.rebuilder.block_name} "
                "gave a different result when it was recomputed; on a GPU, call "
                "torch.use_deterministic_algorithms(True)"
            )
        if self.unpacks_a_copy:
            copy = copy_of_storage(tensor)
            return copy.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())
        return tensor
