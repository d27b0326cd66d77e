"""Blocks, their calls, and following those calls from a forward pass to its backward pass."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.audit import Audit
from megasel.recompute.capture.head.layer import HeadCall
from megasel.recompute.capture.inputs import starts_segment
from megasel.recompute.capture.levels import (
    OpRanker,
    OpRanking,
    RankingKey,
    TimingRecorder,
    TradeoffCurve,
)
from megasel.recompute.capture.operators import Operator
from megasel.recompute.capture.recorder import ModulePathRecorder, Recorder, RecorderSetup
from megasel.recompute.capture.recording import Recording
from megasel.recompute.capture.storages import BlockArguments, StorageTracker, storage_of
from megasel.recompute.capture.templates import CallTemplate, PartialRecorder
from megasel.recompute.capture.tokenwise import TokenwiseParts
from megasel.recompute.capture.values import Rebuilder, Value
from megasel.torch_private import FinalCallbacks, backward_number, lasting_node, local_tensor


@dataclass(eq=False)
class Block:
    """What is known of one block. It does not hold the module, so that a model can be freed."""

    name: str
    # Blocks of one kind share this. The output layer has None, since only its size is of interest.
    ranker: OpRanker | None
    verifies: bool = False
    # The number of blocks in its model. It is 0 for a module outside of them, such as a final norm.
    model_depth: int = 0
    # Whether its input has been seen to change in a hidden way after the previous block made it.
    must_keep_input: bool = False
    audit: Audit = field(default_factory=Audit)
    # The ranking and the ranking key of its previous call.
    ranking: OpRanking | None = None
    ranking_key: RankingKey | None = None
    # Its calls in the latest recorded pass that reached backward. The report describes them.
    calls: list["Call"] = field(default_factory=list)
    # Whether its latest call was like the previous call of its kind in that pass, and like the next
    # one. Calls that are alike can share a template.
    is_like_previous: bool = False
    is_like_next: bool = False

    @property
    def is_repeated(self) -> bool:
        """Whether it is one of the model's repeated blocks, and not a module outside of them."""
        return self.model_depth > 0


class Signature(NamedTuple):
    """What two calls must have in common for one to be the other's template."""

    # How often the call ran each operator.
    operator_counts: dict[Operator, int]
    argument_bytes: int


@dataclass(eq=False)
class Call:
    """One forward call of a block, as the budgets see it."""

    # These are known before the call runs.
    block: Block
    device: torch.device
    # The bytes of its largest argument, or for the output layer the bytes of the logits.
    size: int
    # The shape of its first tensor argument.
    shape: Sequence[int]
    # Only a call of the output layer has this.
    head: HeadCall | None = None
    # With `exact=False`, a block has these. The budget says whether they run in slices.
    tokenwise_parts: TokenwiseParts | None = None
    slices_tokens: bool = False

    # These are known once it has returned. A call that was not recorded has no ranking.
    has_returned: bool = False
    ranking: OpRanking | None = None
    # The bytes that each level would keep, as they were when the call returned.
    curve: TradeoffCurve = field(default_factory=TradeoffCurve)
    level: int = 0
    kept_bytes: float = 0
    shared_bytes: int = 0
    # The hooks on the call's outputs hold the recording, for as long as their graph lives.
    recording: weakref.ref[Recording] | None = None
    # This outlives the recording, and knows what backward has rebuilt.
    rebuilder: Rebuilder | None = None

    # At most how much more it would have needed without `slices_tokens`.
    saved_by_slices: int = 0

    # How many calls in a row, up to this one, have got their input from the call before.
    chain_position: int = 0
    # The bytes of its input if that can be dropped. This is known once the next call starts.
    droppable_bytes: int = 0
    dropped_input: weakref.ref[Value] | None = None

    has_started_backward: bool = False
    # Autograd's number for the `backward` that ended this call's pass.
    backward_number: int = 0

    # The rest serves partial recording, which `templates` explains.
    # Whether the next call of its kind will want a template.
    makes_template: bool = False
    # The template that it uses, or the one that was made from it.
    template: CallTemplate | None = None
    # If this is set, the call is recorded in part, and can drop no more than at this level.
    partial_level: int | None = None
    # A call that is recorded in part has its template's signature.
    signature: Signature | None = None
    # Its recorder, from the end of the call until `make_template`.
    _template_recorder: ModulePathRecorder | None = None

    @property
    def is_abandoned(self) -> bool:
        """Whether the call's autograd graph has been freed."""
        return self.recording is not None and self.recording() is None

    def record(
        self, module: nn.Module, forward: Callable[[], Any], arguments: BlockArguments
    ) -> tuple[Any, Recording]:
        """Run the call under a recorder, and find the ranking that suits it."""
        block = self.block
        ranker = block.ranker
        assert ranker is not None
        # A call with a template has that call's ranking, so that their levels mean the same.
        ranking = self.ranking or block.ranking or ranker.latest_ranking
        recorder = self._new_recorder(module, arguments, ranking)
        if self.slices_tokens and self.tokenwise_parts:
            output, recording = recorder.run(partial(self.tokenwise_parts.run, forward))
            self.saved_by_slices = self.tokenwise_parts.saved_bytes
        else:
            output, recording = recorder.run(forward)
        # The block lists its calls, and must not keep its submodules alive.
        self.tokenwise_parts = None
        if not isinstance(recorder, PartialRecorder):
            self.template = None
            self.partial_level = None
            self.signature = Signature(recorder.operator_counts, recording.argument_bytes)
            if self.makes_template and isinstance(recorder, ModulePathRecorder):
                self._template_recorder = recorder
            if isinstance(recorder, TimingRecorder):
                ranker.add_ranking(recorder, recording)
            ranker.latest_key = RankingKey.of(recording)
            ranking = ranker.rankings.get(ranker.latest_key, ranking)
        if block.audit.uses_streams:
            recording.forbid_replays()
        if block.verifies:
            recording.take_digests()
        block.ranking_key = ranker.latest_key
        block.ranking = ranking
        self.ranking = ranking
        self.shared_bytes = recording.shared_bytes
        return output, recording

    def make_template(self, recording: Recording) -> None:
        """Make a template of this call if it was recorded for that. Set `curve` first."""
        if self._template_recorder is not None:
            self.template = CallTemplate(self._template_recorder, recording, self.curve)
            self._template_recorder = None

    def current_curve(self, stays_open: bool) -> TradeoffCurve:
        """Return what the call can still be made to keep, after all that it has dropped."""
        recording = self.recording() if self.recording else None
        if not (recording and recording.values and self.ranking):
            return TradeoffCurve(self.curve.plain_bytes, [self.kept_bytes])
        prices = self.ranking.prices
        kept_bytes = recording.kept_by_level(self.ranking.level_of, len(prices), stays_open)
        return TradeoffCurve(recording.plain_bytes, kept_bytes, prices)

    def keep_at_most(self, allowance: float, curve: TradeoffCurve) -> None:
        """Drop what is cheapest to recompute. `curve` is what `current_curve` has just returned."""
        level = curve.level_within(allowance)
        recording = self.recording() if self.recording else None
        if recording is not None:
            recording.drop_to(level)
        self.level = max(level, self.level)
        self.kept_bytes = curve.kept_bytes[level]

    def keep_minimum(self) -> None:
        """Drop all that can be dropped from a recording that has stayed open."""
        self.keep_at_most(0, self.current_curve(stays_open=True))

    def follow(self, previous: "Call", recording: Recording) -> None:
        """Let this call rebuild its input from `previous`, if that is where it came from."""
        earlier = previous.recording() if previous.recording else None
        output = earlier.output if earlier else None
        value = recording.input_from(output) if output else None
        if output is None or value is None or value.tensor is None or not output.has_its_weights:
            return
        if output.checksum is not None and not output.checksum.matches(value.tensor):
            self.block.must_keep_input = True
        if self.block.must_keep_input or previous.device != self.device:
            return
        self.chain_position = previous.chain_position + 1
        if not starts_segment(self.chain_position, self.block.model_depth):
            recording.link_input(value, output.recipe)

    def find_droppable_bytes(self) -> None:
        """Set `droppable_bytes`, now that the model has gone on to its next call."""
        recording = self.recording() if self.recording else None
        self.droppable_bytes = recording.droppable_input_bytes() if recording else 0

    def drop_input(self) -> None:
        """Free the call's input until backward, if it can be."""
        recording = self.recording() if self.recording and self.droppable_bytes else None
        value = recording.drop_input() if recording else None
        if value is not None:
            self.dropped_input = weakref.ref(value)

    @property
    def missing_input_bytes(self) -> int:
        """The bytes of its input while that is dropped. `kept_bytes` counts them all the same."""
        value = self.dropped_input() if self.dropped_input else None
        return value.size if value is not None and value.tensor is None else 0

    def _new_recorder(
        self, module: nn.Module, arguments: BlockArguments, ranking: OpRanking | None
    ) -> Recorder:
        """Return the fastest recorder that notes all that is needed of this call."""
        block = self.block
        assert block.ranker is not None
        block.audit.start_call(self.device)
        storages = StorageTracker(arguments, is_audited=block.audit.is_due)
        held_ops = ranking.held_ops if ranking else ()
        setup = RecorderSetup(block.name, module, storages, block.audit, held_ops)
        if block.ranker.decide_to_time(block.ranking_key):
            return TimingRecorder(setup, self.device)
        if self.template and self.partial_level is not None and not block.audit.is_due:
            return PartialRecorder(setup, self.template.skips_at(self.partial_level))
        if self.makes_template:
            return ModulePathRecorder(setup)
        return Recorder(setup)


class Budget:
    """Runs the blocks' calls, and groups them into passes.

    A subclass decides what each call keeps, by overriding the methods from `enter_model` to
    `end_backward`.
    """

    def __init__(self) -> None:
        # The calls of the current pass.
        self.calls: list[Call] = []
        # Whether a block's forward method is being recorded.
        self.is_in_block = False
        # Whether this pass keeps the least that it can, because too little is known for a plan.
        self.keeps_minimum = True
        # Whether that was so in the latest pass that finished backward.
        self.last_pass_kept_minimum = True
        # The number of the backward pass that has reached these calls, if one has.
        self._backward_number: int | None = None
        # The first call of this pass whose output needs a gradient.
        self._first_trained_call: Call | None = None
        # The storages of the calls' arguments. One that several calls get counts for the first.
        self._counted_arguments = weakref.WeakSet[UntypedStorage]()
        # By device: the rebuilder of the call that backward is in.
        self._active_rebuilders: dict[torch.device, Rebuilder] = {}
        self._final_callbacks = FinalCallbacks()

    def enter_model(self) -> None:
        """Note that a module with blocks in it starts a forward pass with gradients."""

    def pause(self) -> None:
        """Note that a block runs without gradients, as in an evaluation."""

    def start_pass(self, first: Call) -> None:
        """Prepare for a pass that starts with this call. `calls` is still the previous pass."""

    def before_call(self, call: Call) -> bool:
        """Prepare for the call, which is the last of `calls`, and return whether to record it."""
        return True

    def after_call(self, call: Call, recording: Recording, output: Any) -> None:
        """Make the call drop what does not fit."""

    def enter_backward(self, call: Call) -> None:
        """Note that backward has reached the call's output."""

    def end_backward(self) -> None:
        """Learn from the pass, and raise ValueError if the budget cannot be met."""

    @property
    def is_between_passes(self) -> bool:
        """Whether no call is waiting for its backward pass."""
        if self._backward_number is not None or self._first_trained_call is None:
            return True
        return self._first_trained_call.is_abandoned

    def forget_pass(self) -> None:
        """Let go of the current pass, so that the next call starts a new one."""
        self.calls = []
        self._backward_number = None
        self._first_trained_call = None
        self._counted_arguments.clear()

    def run(
        self,
        call: Call,
        module: nn.Module,
        forward: Callable[[], Any],
        arguments: Sequence[Tensor],
    ) -> Any:
        """Make the call, whose `arguments` are the tensors that `forward` passes to the module."""
        if self._starts_pass(call.block):
            self.start_pass(call)
            self.forget_pass()
        self.calls.append(call)
        if self.before_call(call) and call.block.ranker:
            block_arguments = self._classify_arguments(arguments, call.device)
            self.is_in_block = True
            try:
                output, recording = call.record(module, forward, block_arguments)
            finally:
                self.is_in_block = False
        else:
            output = forward()
            recording = Recording(Rebuilder(call.block.name))
        call.has_returned = True
        call.recording = weakref.ref(recording)
        call.rebuilder = recording.rebuilder
        self.after_call(call, recording, output)

        nodes = [lasting_node(tensor) for tensor in tensors_in(output) if tensor.grad_fn]
        for node in nodes:
            node.register_prehook(partial(self._on_backward, call, recording))
        if not nodes:
            recording.close()
        elif self._first_trained_call is None:
            self._first_trained_call = call
        return output

    def _starts_pass(self, block: Block) -> bool:
        """Return whether a call of this block is the first of a new pass."""
        if self._first_trained_call is None and self._backward_number is None:
            # Frozen blocks leave no graph, so only a second call of one of them shows a new pass.
            return not self.calls or any(call.block is block for call in self.calls)
        return self.is_between_passes

    def _classify_arguments(
        self, tensors: Sequence[Tensor], device: torch.device
    ) -> BlockArguments:
        """Find the arguments whose bytes count as this call's, and tell activations from others."""
        inputs: list[Tensor] = []
        side_inputs: list[Tensor] = []
        activations = [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]
        for argument in tensors:
            tensor = argument if type(argument) is Tensor else local_tensor(argument)
            if tensor is None:
                continue
            storage = storage_of(tensor)
            if storage is None or storage in self._counted_arguments:
                continue
            # Under a device map, an argument may be on another GPU.
            if tensor.device != device or isinstance(tensor, nn.Parameter):
                continue
            self._counted_arguments.add(storage)
            if any(argument is activation for activation in activations):
                inputs.append(tensor)
            elif tensor.nbytes >= storage.nbytes():  # Otherwise it is a slice of a lasting table.
                side_inputs.append(tensor)
        return BlockArguments(tensors, inputs, side_inputs)

    def _on_backward(self, call: Call, recording: Recording, _gradients: Any) -> None:
        """Note that backward has reached one of the call's outputs."""
        if self.is_in_block:
            return  # A later block is taking a gradient with respect to its input.
        if self._backward_number != backward_number():
            self._backward_number = backward_number()
            self._final_callbacks.add(self._after_backward)
        previous = self._active_rebuilders.get(call.device)
        if previous is not recording.rebuilder:
            self.enter_backward(call)
            call.has_started_backward = True
            recording.close()
            if previous:
                previous.drop_again()
            self._active_rebuilders[call.device] = recording.rebuilder

    def _after_backward(self) -> None:
        """Free what backward has rebuilt, and hand the recorded calls to their blocks."""
        while self._active_rebuilders:
            _, rebuilder = self._active_rebuilders.popitem()
            rebuilder.drop_again()
        recorded = [call for call in self.calls if call.ranking]
        for call in recorded:
            call.block.calls = []
        for call in recorded:
            call.block.calls.append(call)
            call.backward_number = self._backward_number or 0
        self.last_pass_kept_minimum = self.keeps_minimum
        self.end_backward()
