"""Tracking which value each storage holds, while a block's call is being recorded.

The dispatcher does not show foreign kernels, so the tracker *watches* every storage that the call
makes: it marks the storage as copy-on-write, with no second owner. torch's own kernels leave that
mark when they read. Any other kernel clears it by asking for the address, and the storage then
counts as *touched*. The mark cannot tell a read from a write, so a touched storage is taken to hold
a new value, which no op can make again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, nn

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.audit import Checksum
from megasel.recompute.capture.values import Op, Value
from megasel.recompute.replay import View
from megasel.torch_private import is_untouched, is_weight, local_tensor, version_of, watcher

# State such as a buffer is copied when an op reads it, if it has at most this size. It may then
# change in any way before backward.
SMALL_STATE_BYTES = 1 << 16


class BlockArguments(NamedTuple):
    """The tensors that a block is called with."""

    tensors: Sequence[Tensor] = ()
    # The activations among them whose bytes count as this call's.
    inputs: Sequence[Tensor] = ()
    # The other tensors whose bytes count as this call's, such as masks.
    side_inputs: Sequence[Tensor] = ()


class StorageTracker:
    """Knows the current value of each storage that one call has made or read."""

    def __init__(self, arguments: BlockArguments, is_audited: bool) -> None:
        # Every value so far, including those that were overwritten.
        self.values: list[Value] = []
        # Whether a value that ops have read is gone, with no way to make it again.
        self.has_lost_values = False
        # Whether some ops go unrecorded, so that an unknown activation must be one of theirs.
        self.has_unrecorded_ops = False
        # While a custom function runs, this list collects the storages that its kernels touch.
        self.touched_in_function: list[UntypedStorage] | None = None
        self._is_audited = is_audited
        self._start_watch = watcher()
        # By the storage's id: the bytes of each storage that unrecorded ops have saved.
        self.unrecorded_sizes: dict[int, int] = {}
        # By the storage's id: the value that it holds now.
        self._current: dict[int, Value] = {}
        # The storages of the block's arguments, by their id.
        self._arguments = {id(storage): storage for storage in storages_of(arguments.tensors)}
        # Each external value with the size that its storage had. FSDP2 may free it during the call.
        self._external_sizes: list[tuple[Value, int]] = []

        self.inputs = [self._add_input(tensor) for tensor in arguments.inputs]
        for value, tensor in zip(self.inputs, arguments.inputs, strict=True):
            if value.size:
                self._try_to_watch(value, tensor)
        self.side_inputs = [self._add_input(tensor) for tensor in arguments.side_inputs]

    # Looking values up.

    def find(self, storage: UntypedStorage) -> Value | None:
        """Return the storage's current value, or None if it has no known value."""
        value = self._current.get(id(storage))
        # A new storage may have the id of one that is gone.
        return value if value is not None and value.storage() is storage else None

    def find_checked(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        """Return what `find` does, but start a new value if a foreign kernel has touched it."""
        # This repeats `find`, to save a call for every input of every op.
        value = self._current.get(id(storage))
        if value is None or value.storage() is not storage:
            return None
        if not value.is_watched or is_untouched(tensor):
            return value
        if self.touched_in_function is not None:
            # `FunctionCall` deals with all of the function's foreign kernels at its end.
            self.touched_in_function.append(storage)
            self._start_watch(tensor)
            return value
        self.retire(value, may_copy=False)
        changed = self.add(tensor, storage, op=None, is_held=True, replaces=value)
        changed.is_received = value.is_received
        return changed

    def value_of(self, tensor: Tensor) -> Value:
        """Return the tensor's value, known or not. Raise RuntimeError without a plain storage."""
        storage = tensor.untyped_storage()
        return self.find_checked(tensor, storage) or self._add_unknown(tensor, storage)

    def read(self, tensor: Tensor) -> View[Value]:
        """Note that an op reads `tensor`. Raise RuntimeError if no `View` can describe it."""
        if tensor.is_conj() or tensor.is_neg():
            raise RuntimeError("a view cannot describe it")
        storage = tensor.untyped_storage()
        value = self.find_checked(tensor, storage) or self._add_unknown(tensor, storage)
        value.read_count += 1
        if (
            self._is_audited
            and value.recipe is None
            and value.checksum is None
            and value.is_watched
        ):
            # A kernel that has had the address may write to it again without asking.
            value.checksum = Checksum(tensor)
        return View(value, tensor)

    # Adding values.

    def add(
        self,
        tensor: Tensor,
        storage: UntypedStorage,
        op: Op | None,
        is_held: bool,
        replaces: Value | None = None,
        is_received: bool = False,
    ) -> Value:
        """Give the storage a new value, and return that.

        Args:
            op: The op that can make the value again, if there is one.
            is_held: Whether to hold the tensor even though `op` can make it again.
            replaces: The value that the storage had before an in-place op.
            is_received: Whether other ranks send the value.
        """
        held = tensor if is_held or op is None else None
        value = Value(storage, storage.nbytes(), held, op)
        if replaces is not None and replaces.is_external and not replaces.is_watched:
            # State such as a buffer outlives the call anyway, so holding it costs nothing.
            value.is_external = True
            value.size = 0
        elif is_received:
            # Another thread may be writing it, so it counts as touched until it is next read.
            value.is_received = True
            value.is_watched = True
        elif value.size and not self._try_to_watch(value, tensor):
            value.tensor = tensor
            value.recipe = None
        self._current[id(storage)] = value
        self.values.append(value)
        return value

    def add_unrecorded_results(self, results: Any) -> None:
        """Add values for the new tensors that unrecorded ops have returned."""
        for result in (results,) if type(results) is Tensor else tensors_in(results):
            tensor = result if type(result) is Tensor else local_tensor(result)
            if tensor is None:
                continue
            storage = storage_of(tensor)
            if storage is None or self.find(storage):
                continue
            if is_weight(result) or id(storage) in self._arguments:
                continue
            value = self.add(tensor, storage, op=None, is_held=True)
            if id(storage) in self.unrecorded_sizes:
                value.size = 0  # Its bytes have been counted there.

    def count_unrecorded(self, tensor: Tensor, storage: UntypedStorage) -> None:
        """Count the bytes of a tensor that has no value, and that an unrecorded op has saved."""
        if not (is_weight(tensor) or id(storage) in self._arguments):
            self.unrecorded_sizes[id(storage)] = storage.nbytes()

    def _add_unknown(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        """Return a new value for a tensor that no recorded op has made."""
        if self.has_unrecorded_ops and tensor.grad_fn:
            self.add_unrecorded_results(tensor)
            activation = self.find(storage)
            if activation is not None:
                return activation
        is_state = not (tensor.requires_grad or id(storage) in self._arguments or is_weight(tensor))
        if not is_state or storage.nbytes() > SMALL_STATE_BYTES:
            return self._add_external(tensor, storage)
        # The copy does not become the storage's current value, so each read makes another.
        value = Value(storage, 0, tensor, None)
        value.is_external = True
        value.become_copy()
        self.values.append(value)
        return value

    def _add_input(self, tensor: Tensor) -> Value:
        """Return a new value for an argument of the block whose bytes count as this call's."""
        storage = tensor.untyped_storage()
        value = self._add_external(tensor.detach(), storage)
        value.size = storage.nbytes()
        return value

    def _add_external(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        """Return a new value for a storage that existed before the call, such as a weight's."""
        value = Value(storage, 0, tensor, None)
        value.is_external = True
        value.version = version_of(tensor)
        if self._is_audited:
            value.checksum = Checksum(tensor)
        self._current[id(storage)] = value
        self._external_sizes.append((value, storage.nbytes()))
        self.values.append(value)
        return value

    # Watching storages.

    def _try_to_watch(self, value: Value, tensor: Tensor) -> bool:
        """Start to watch the storage. Return False for memory that torch did not allocate."""
        try:
            self._start_watch(tensor)
        except RuntimeError:
            return False
        value.is_watched = True
        return True

    def watch_again(self, tensors: Sequence[Tensor], views: Sequence[View[Value]]) -> bool:
        """Renew the watch on the inputs that an op has touched, and return whether there were any.

        Call this after each op, since some kernels ask for a writable address only to read.
        """
        has_touched = False
        for tensor, view in zip(tensors, views, strict=True):
            value = view.value
            is_touched = value.is_watched and not is_untouched(tensor)
            if is_touched and self.find(tensor.untyped_storage()) is value:
                self._start_watch(tensor)
                has_touched = True
        return has_touched

    # Ending values.

    def retire(self, value: Value, may_copy: bool) -> None:
        """End a value whose storage is about to change, or has changed.

        The ops that have read the value need it for their replay. If no op can make it again, it is
        copied where that is allowed and affordable, and otherwise it is lost.
        """
        storage = value.storage()
        if storage is None or self._current.get(id(storage)) is not value:
            return  # It is a copy already.
        del self._current[id(storage)]
        if value.recipe is not None or value.tensor is None or not value.read_count:
            value.tensor = None
            return
        # A value with a size counts against the budget anyway. State is copied only if it is small.
        is_affordable = value.size or storage.nbytes() <= SMALL_STATE_BYTES
        if may_copy and is_affordable and not value.has_other_data():
            value.become_copy()
        else:
            self._lose(value)

    def before_resize(self, storage: UntypedStorage) -> None:
        """End the value of a storage that is about to be resized.

        That is how FSDP2 frees the gathered weights of a module that it shards within the block.
        """
        value = self.find(storage)
        if value is not None:
            self.retire(value, may_copy=False)
            _end_watch(value, storage)

    def forget(self, value: Value) -> None:
        """From now on, treat the value's storage as one that existed before the call."""
        storage = value.storage()
        if storage is not None and self._current.get(id(storage)) is value:
            del self._current[id(storage)]
            _end_watch(value, storage)
        value.tensor = None
        value.recipe = None

    def close(self) -> None:
        """Stop watching, and let go of every tensor that no longer holds its value."""
        for value, size in self._external_sizes:
            tensor = value.tensor
            if tensor is None:
                continue
            was_freed = tensor.untyped_storage().nbytes() < size
            if was_freed or version_of(tensor) != value.version:
                self._lose(value)
        for value in self.values:
            if value.has_other_data():
                self._lose(value)
        for value in self._current.values():
            storage = value.storage() if value.is_watched else None
            if storage is not None:
                if value.tensor is not None and not is_untouched(value.tensor):
                    self._lose(value)
                storage.data_ptr()  # Asking for the address ends the watch.
        self._arguments.clear()

    def _lose(self, value: Value) -> None:
        """Let go of a tensor that no longer holds its value."""
        value.tensor = None
        self.has_lost_values |= value.recipe is None


def _end_watch(value: Value, storage: UntypedStorage) -> None:
    if value.is_watched:
        storage.data_ptr()  # Asking for the address ends the watch.


def end_watches(tensors: Sequence[Tensor]) -> None:
    """Clear the copy-on-write mark of these tensors, before a kernel that cannot deal with it."""
    for tensor in tensors:
        if is_untouched(tensor):
            tensor.untyped_storage().data_ptr()


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Return the tensor's storage, or None if it is sparse or nested or only wraps others."""
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter and local_tensor(tensor) is not tensor:
        return None
    try:
        return None if tensor.is_nested else tensor.untyped_storage()
    except RuntimeError:
        return None


def storages_of(tensors: Sequence[Tensor]) -> list[UntypedStorage]:
    """Return the storages of those tensors that have one."""
    return [storage for storage in map(storage_of, tensors) if storage is not None]
