"""One rank's part of the pipeline: the loop over its list of actions, and what each action does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megasel.parallel.fsdp import Replica
from megasel.parallel.mesh import Mesh
from megasel.pipeline.action import FORWARD_KINDS, PASS_OF, RECEIVES, SENDS, Action, ActionKind
from megasel.pipeline.schedule import Schedule
from megasel.pipeline.spans import Spans
from megasel.pipeline.transfers import Transfer, post_transfer, wait_for
from megasel.recompute.backward import DeferredGradients, WeightGradients, graph_input, graph_output
from megasel.recompute.manager import RecipesByLayer, RecomputeManager
from megasel.recompute.plan import NO_IDLE_RECOMPUTE, IdleRecompute
from megasel.recompute.store import rebuild


class _Program(NamedTuple):
    """What a stage runs for one batch."""

    actions: list[Action]
    # The backward passes that have RECOMPUTE actions before them.
    recomputed_ahead: frozenset[Action]


class Stage:
    """Runs one rank's chunks through a schedule, and holds each tensor only while it is needed.

    A chunk is called with its hidden states and the microbatch. The first chunk gets None for the
    hidden states, and the last one returns the loss.
    """

    def __init__(
        self,
        chunks: Mapping[int, Replica],
        schedule_for: Callable[[int], Schedule],
        mesh: Mesh,
        hidden_shape: tuple[int, ...],
        dtype: torch.dtype,
        weight_gradients: WeightGradients,
        recompute: RecomputeManager,
    ) -> None:
        """`schedule_for` takes the number of microbatches, which may change with each batch.

        The chunks must add to their weights' gradients through `weight_gradients`.
        """
        self.spans = Spans()
        self._chunks = chunks
        self._mesh = mesh
        self._weight_gradients = weight_gradients
        self._recompute = recompute
        self._new_buffer = partial(torch.empty, hidden_shape, dtype=dtype, device=mesh.device)
        # Where the chunks are, and which of them defer, is the same for any number of microbatches.
        self._schedule = schedule_for(1)
        # The cache has room for one program for training and one for evaluation.
        self._program_for = lru_cache(2)(partial(_make_program, schedule_for, mesh.pp.rank))

        # For each pass that is still to run: its input, and the transfer that fills that input.
        self._inputs: dict[Action, Tensor] = {}
        self._receives: dict[Action, Transfer] = {}
        # For each pass that has run: its result, until that is sent.
        self._results: dict[Action, Tensor] = {}
        self._latest_send: Transfer = []
        # For each backward pass: the tensor that it starts from, and how to rebuild its layers if
        # RECOMPUTE actions come before it.
        self._backward_roots: dict[Action, Tensor] = {}
        self._recipes: dict[Action, RecipesByLayer] = {}
        # For each WEIGHT_GRAD action: the gradients that it has to compute.
        self._deferred: dict[Action, DeferredGradients] = {}

    def train(self, microbatches: Sequence[Any]) -> Tensor | None:
        """Accumulate gradients. On the stage with the last chunk, return the sum of the losses."""
        return self._run(microbatches, training=True)

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Any]) -> Tensor | None:
        """Like `train`, with forward passes only. Call `finish_evaluation` after the last batch."""
        return self._run(microbatches, training=False)

    def finish_evaluation(self) -> None:
        """Free the weights that evaluation has gathered."""
        for replica in self._chunks.values():
            replica.release()

    def _run(self, microbatches: Sequence[Any], training: bool) -> Tensor | None:
        idle = self._recompute.plan.idle_recompute if training else NO_IDLE_RECOMPUTE
        program = self._program_for(len(microbatches), training, idle)
        for replica in self._chunks.values():
            # `train` visits every module, so it is called only to change the mode.
            if replica.chunk.training != training:
                replica.chunk.train(training)

        for action in program.actions:
            # A profiler's trace shows each action under this name.
            with record_function(f"PP:{action.chunk}{action.kind}{action.microbatch}"):
                if action.kind in RECEIVES:
                    self._receive(action)
                elif action.kind in SENDS:
                    self._send(action)
                else:
                    self._run_pass(action, program, microbatches)
        wait_for(self._latest_send)

        # The losses are the only results that were not sent on.
        losses = list(self._results.values())
        self._results.clear()
        return torch.stack(losses).double().sum() if losses else None

    def _receive(self, action: Action) -> None:
        buffer = self._new_buffer()
        route = self._schedule.route(action)
        self._inputs[action.receiver] = buffer
        self._receives[action.receiver] = post_transfer(self._mesh, route, buffer)

    def _send(self, action: Action) -> None:
        # Waiting here means that a stage never holds more than one tensor that it has sent.
        wait_for(self._latest_send)
        result = self._results.pop(action.with_kind(PASS_OF[action.kind]))
        route = self._schedule.route(action)
        self._latest_send = post_transfer(self._mesh, route, result.contiguous())

    def _run_pass(self, action: Action, program: _Program, microbatches: Sequence[Any]) -> None:
        wait_for(self._receives.pop(action, []))
        with self.spans.of(action.kind):
            match action.kind:
                case ActionKind.FORWARD:
                    self._forward(action, program, microbatches)
                case ActionKind.BACKWARD:
                    self._backward(action)
                case ActionKind.WEIGHT_GRAD:
                    self._weight_gradients.finish(self._deferred.pop(action))
                case ActionKind.RECOMPUTE:
                    # Layers are rebuilt from the last to the first, as backward needs them.
                    layers = self._recipes[action.with_kind(ActionKind.BACKWARD)]
                    rebuild(layers.pop())
                case ActionKind.GATHER:
                    self._chunks[action.chunk].gather()
                case ActionKind.REDUCE:
                    self._chunks[action.chunk].reduce()

    def _forward(self, action: Action, program: _Program, microbatches: Sequence[Any]) -> None:
        replica = self._chunks[action.chunk]
        training = replica.chunk.training
        backward = action.with_kind(ActionKind.BACKWARD)

        hidden = None
        if action.chunk > 0:
            take_input = partial(self._inputs.pop, action)
            hand_on_gradient = partial(self._hand_on, backward)
            hidden = graph_input(take_input, self._mesh.device, hand_on_gradient)

        is_last = action.microbatch == len(microbatches) - 1
        ends_iteration = training and is_last and not self._schedule.has_reduce_action(action.chunk)
        with ExitStack() as stack:
            if backward in program.recomputed_ahead:
                self._recipes[backward] = stack.enter_context(self._recompute.noting_recipes())
            output = replica.forward(hidden, microbatches[action.microbatch], ends_iteration)
        self._hand_on(action, output.detach())

        if not training:
            return
        if action.chunk == self._schedule.last_chunk:
            self._backward_roots[backward] = output
        else:
            take_gradient = partial(self._inputs.pop, backward)
            self._backward_roots[backward] = graph_output(output, take_gradient)

    def _backward(self, action: Action) -> None:
        # The backward pass itself rebuilds the layers that no RECOMPUTE action has.
        self._recipes.pop(action, None)
        root = self._backward_roots.pop(action)
        with ExitStack() as stack:
            if self._schedule.defers(action.chunk):
                pending = stack.enter_context(self._weight_gradients.deferring())
                self._deferred[action.with_kind(ActionKind.WEIGHT_GRAD)] = pending
            root.backward(torch.ones_like(root))

    def _hand_on(self, action: Action, result: Tensor) -> None:
        """Give a pass's result to the next chunk if that is on this stage, and else to the send."""
        next_pass = action._replace(chunk=action.chunk + action.direction)
        if next_pass.chunk in self._chunks:
            self._inputs[next_pass] = result
        else:
            self._results[action] = result


def _make_program(
    schedule_for: Callable[[int], Schedule],
    stage: int,
    microbatches: int,
    training: bool,
    idle: IdleRecompute,
) -> _Program:
    actions = schedule_for(microbatches).actions(stage, idle)
    if not training:
        actions = [action for action in actions if action.kind in FORWARD_KINDS]
    recomputed_ahead = frozenset(
        action.with_kind(ActionKind.BACKWARD)
        for action in actions
        if action.kind == ActionKind.RECOMPUTE
    )
    return _Program(actions, recomputed_ahead)
