"""A call that has returned: what it holds for backward, and dropping some of that.

Level 0 keeps all that autograd has saved, and each later level recomputes more. An op ranking gives
every op the level from which it may be replayed. The ranking may come from another call, but the
bytes are worked out from what this very call did, and only its own ops are replayed.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from megasel.recompute.allocations import storages_in
from megasel.recompute.capture.audit import Checksum
from megasel.recompute.capture.inputs import CallOutput, OutputRecipe
from megasel.recompute.capture.storages import StorageTracker, storage_of
from megasel.recompute.capture.values import Digest, Op, OpKey, Rebuilder, SavedTensor, Value
from megasel.recompute.replay import View
from megasel.recompute.store import digest_of
from megasel.torch_private import node_number_of, tensors_sharing, version_of

# A level beyond every real one.
NEVER = 1 << 20


class Recording:
    """The ops and values of one call. It can drop values until it is closed."""

    def __init__(self, rebuilder: Rebuilder) -> None:
        self.rebuilder = rebuilder
        self.ops: list[Op] = []
        self.values: list[Value] = []
        self._saved: list[weakref.ref[SavedTensor]] = []
        # What the call would keep without megasel.
        self.plain_bytes = 0
        # The part of that which others hold too, so that dropping it would free nothing.
        self.shared_bytes = 0
        # The shared bytes, and what unrecorded ops have saved. No level can drop these.
        self._fixed_bytes = 0
        # The bytes of the call's arguments, leaving out those that an earlier call was given too.
        self.argument_bytes = 0
        # By the op's number: the first level that replays it. `kept_by_level` works this out.
        self.replayed_from: list[int] = []

        # The rest serves the dropping of inputs, which `inputs` explains.
        self._inputs: list[Value] = []
        self._returned: Value | None = None
        # How to make the call's output again, and the values that must stay for that.
        self.output: CallOutput | None = None
        self._needed_for_output: set[Value] = set()
        # The call's input, with the previous call's recipe for it.
        self._link: tuple[Value, OutputRecipe] | None = None

    def take_over(
        self,
        ops: list[Op],
        storages: StorageTracker,
        saved_references: list[weakref.ref[SavedTensor]],
        weight_casts: Sequence[Value],
        output: Any,
    ) -> None:
        """Take what a recorder has noted. Nothing holds a part of the autograd graph afterwards."""
        self.ops = ops
        self.values = storages.values
        self._saved = saved_references
        for reference in saved_references:
            saved = reference()
            if saved is not None:
                _link_to_value(saved, storages)
        storages.close()
        for value in self.values:
            if value.tensor is not None:
                value.tensor = value.tensor.detach()
                value.version = version_of(value.tensor)
        for value in storages.side_inputs:
            # A side input is a cost of the plan only if it is held just for a replay.
            if value.is_saved or not value.read_count:
                value.size = 0
        self.argument_bytes = sum(value.size for value in storages.inputs + storages.side_inputs)
        returned = [storages.find(storage) for storage in storages_in(output)]
        self._inputs = storages.inputs
        self._returned = returned[0] if returned else None
        self._account_for_shared_values(storages, returned, set(weight_casts))
        if storages.has_lost_values:
            self._forget_ops_without_inputs()
        self._fixed_bytes = self.shared_bytes + sum(storages.unrecorded_sizes.values())
        saved_bytes = sum(value.size for value in self.values if value.is_saved)
        self.plain_bytes = self._fixed_bytes + saved_bytes

    def forbid_replays(self) -> None:
        """Make every level keep all that autograd has saved."""
        for value in self.values:
            value.recipe = None

    def take_digests(self) -> None:
        """Hash each saved tensor that may be recomputed, so that backward can verify it."""
        for reference in self._saved:
            saved = reference()
            if saved is None or saved.view is None or saved.view.value.recipe is None:
                continue
            name = saved.view.value.recipe.operator.name
            tensor = saved.unpack()
            # Unused seeds, and workspaces such as a recurrent layer's, may hold any bits.
            is_seed = not tensor.is_floating_point() and tensor.numel() <= 2
            if not (is_seed or "empty" in name or "rnn" in name):
                saved.digest = Digest(digest_of(tensor), name)

    def kept_by_level(
        self, level_of: Callable[[OpKey], int], level_count: int, stays_open: bool
    ) -> list[int]:
        """Return the bytes that each level would keep.

        Args:
            level_of: Gives the first level at which an op may be replayed.
            stays_open: Whether the recording may have to drop more later. It then holds on to the
                inputs that a later level would need.
        """
        self._assign_levels(level_of)
        # By level: the bytes that it keeps, less those that the level before it keeps.
        differences = [0] * level_count
        differences[0] = self._fixed_bytes
        for value in self.values:
            if value.needed_from == NEVER or not value.size:
                continue
            if value.recipe:
                kept_from = value.needed_from
                dropped_from = self.replayed_from[value.recipe.number]
            else:
                kept_from = 0 if stays_open else value.needed_from
                dropped_from = NEVER
            if kept_from < dropped_from:
                differences[kept_from] += value.size
                if dropped_from < NEVER:
                    differences[dropped_from] -= value.size
        return list(accumulate(differences))

    def drop_to(self, level: int) -> None:
        """Free what this level does not keep. Call `kept_by_level` first."""
        for value in self.values:
            if value.recipe:
                is_kept = value.needed_from <= level < self.replayed_from[value.recipe.number]
            else:
                # Nothing could bring it back, so it stays if any level needs it.
                is_kept = value.needed_from != NEVER or value in self._needed_for_output
            if not is_kept:
                value.tensor = None

    def close(self) -> None:
        """Give up dropping anything more. From here on, reference counts free all else."""
        for value in self.values:
            if value.tensor is not None and not value.is_rebuilt:
                value.recipe = None
        self.ops = []
        self.values = []
        self._saved = []
        self._inputs = []
        self._returned = None
        self.output = None
        self._needed_for_output = set()
        self._link = None

    def describe_output(self, tensor: Tensor, position: int, is_audited: bool) -> None:
        """Set `output`, if that can be made again at no cost in memory.

        Call this after `kept_by_level`, and before anything is dropped.
        """
        value = self._returned
        if value is None or value.recipe is None or value.storage() is not storage_of(tensor):
            return
        recipe = OutputRecipe(position, value)
        needed = {view.value for view in recipe.inputs}
        for each in needed:
            if each.tensor is None or (each.size and each.needed_from == NEVER):
                return
        self._needed_for_output = needed
        checksum = Checksum(tensor) if is_audited else None
        self.output = CallOutput(value, recipe, version_of(tensor), checksum)

    def input_from(self, previous: CallOutput) -> Value | None:
        """Return the call's input that is the previous call's output, if it keeps such a one."""
        for value in self._inputs:
            if previous.is_version_of(value) and value.size and value.needed_from != NEVER:
                return value
        return None

    def link_input(self, value: Value, recipe: OutputRecipe) -> None:
        """Note that `recipe` can make this input again, and have autograd hold only views of it."""
        self._link = value, recipe
        for reference in self._saved:
            saved = reference()
            if saved is None or saved.tensor is None or saved.version != value.version:
                continue
            tensor = saved.tensor
            if storage_of(tensor) is value.storage() and not (tensor.is_conj() or tensor.is_neg()):
                saved.view = View(value, tensor)
                saved.tensor = None

    def droppable_input_bytes(self) -> int:
        """Return what `drop_input` would free. Call this once the caller has let go of it."""
        if self._link is None:
            return 0
        value, _ = self._link
        storage = value.storage()
        is_only_holder = value.tensor is not None and storage and tensors_sharing(storage) == 1
        return value.size if is_only_holder else 0

    def drop_input(self) -> Value | None:
        """Free the linked input, and return its value. The levels go on counting it as kept."""
        if self._link is None:
            return None
        value, recipe = self._link
        self._link = None
        self.values.remove(value)
        self._fixed_bytes += value.size
        recipe.results.append((0, weakref.ref(value)))
        value.recipe = recipe
        value.tensor = None
        value.checksum = None
        return value

    def _assign_levels(self, level_of: Callable[[OpKey], int]) -> None:
        """Find the first level that needs each value, and the first that replays each op.

        An op is replayed once a level both needs one of its results and allows the replay. From
        that level on, the op's inputs are needed too. The walk therefore goes from the last op
        back.
        """
        for value in self.values:
            value.needed_from = 0 if value.is_saved else NEVER
        self.replayed_from = [NEVER] * len(self.ops)
        for op in reversed(self.ops):
            first_level = NEVER
            for _, reference in op.results:
                result = reference()
                assert result is not None  # `self.values` holds it.
                if result.needed_from < first_level and result.recipe is op:
                    # A value that is not held must be rebuilt, whatever the ranking says.
                    allowed_from = 0 if result.tensor is None else level_of(op.key)
                    first_level = min(first_level, max(allowed_from, result.needed_from))
            if first_level < NEVER:
                self.replayed_from[op.number] = first_level
                for view in op.inputs:
                    if first_level < view.value.needed_from:
                        view.value.needed_from = first_level

    def _account_for_shared_values(
        self, storages: StorageTracker, returned: list[Value | None], weight_casts: set[Value]
    ) -> None:
        """Find the values that something else holds too, since dropping them would free nothing."""
        for value in self.values:
            storage = value.storage()
            if storage is None or (value.is_external and not value.recipe) or value in weight_casts:
                continue
            is_held_here = value.tensor is not None and value.tensor.untyped_storage() is storage
            if tensors_sharing(storage) == int(is_held_here):
                continue  # Nothing else holds it.
            if storages.find(storage) not in (value, None):
                continue  # The storage holds a later value by now.
            value.is_shared = True
            if not value.is_saved and value.recipe:
                value.tensor = None  # Whoever holds it may change it.
            if value not in returned:
                # FSDP2's buffers for a module within the block are weights, or already freed.
                if storage.nbytes() and not value.is_received:
                    self.shared_bytes += value.size
            elif value is not returned[0]:
                # The model usually discards a block's further outputs, such as attention weights.
                continue
            # Its bytes count among the shared ones, or else as the next block's input.
            value.size = 0
            if value.is_saved:
                value.recipe = None

    def _forget_ops_without_inputs(self) -> None:
        """Rule out the replay of each op that has read a lost value, directly or not."""
        for op in self.ops:
            if any(view.value.tensor is None and not view.value.recipe for view in op.inputs):
                for _, reference in op.results:
                    result = reference()
                    if result is not None:
                        result.recipe = None


def _link_to_value(saved: SavedTensor, storages: StorageTracker) -> None:
    """Have a saved tensor refer to its value where it can, so that dropping the value frees it.

    Backward reads a storage as it is at the end of the call, just as it does without megasel.
    """
    tensor = saved.tensor
    assert tensor is not None
    storage = storage_of(tensor)
    storage_when_saved = saved.storage
    saved.storage = None
    has_other_data = storage_when_saved is not None and storage is not storage_when_saved
    if has_other_data and tensor.grad_fn and node_number_of(tensor.grad_fn) == saved.node_number:
        # A node that saves its own output does not see a later `output.data = ...`.
        storage = storage_when_saved
        tensor = _with_storage(tensor, storage)
        saved.tensor = tensor
        saved.version = version_of(tensor)

    value = None if storage is None else storages.find_checked(tensor, storage)
    if value is not None:
        value.is_saved = True
        if not value.is_external:
            is_unchanged = version_of(tensor) == saved.version
            if is_unchanged and not (tensor.is_conj() or tensor.is_neg()):
                value.tensor = tensor
                saved.tensor = None
                saved.view = View(value, tensor)
                return
            value.tensor = _with_storage(tensor, value.storage())
        elif value.recipe:
            value.tensor = tensor
    # Autograd goes on holding the tensor itself.
    if tensor.grad_fn is not None:
        saved.tensor = tensor.detach()


def _with_storage(like: Tensor, storage: Any) -> Tensor:
    """Return a tensor of `storage` that has the layout of `like`."""
    return like.new_empty(0).set_(storage, like.storage_offset(), like.size(), like.stride())
