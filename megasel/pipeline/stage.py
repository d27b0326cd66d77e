"""One rank's part of the pipeline: what each action of the schedule does."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megasel.parallel.data_parallel import Replica
from megasel.parallel.mesh import Mesh
from megasel.pipeline.actions import Action
from megasel.pipeline.schedule import Schedule
from megasel.pipeline.spans import Spans
from megasel.recompute.boundary import graph_input, graph_output
from megasel.torch_private import PipelineRuntime


class Stage:
    """Runs its chunks on torch's pipeline runtime, and holds each tensor only while it is needed.

    A chunk is called with (hidden states or None, microbatch). The last one returns the loss.
    """

    def __init__(
        self,
        chunks: Mapping[int, Replica],
        schedule_for: Callable[[int], Schedule],
        mesh: Mesh,
        hidden_shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        """`schedule_for` takes the number of microbatches, which may change with each batch."""
        self._chunks, self._mesh = chunks, mesh
        self.spans = Spans()
        self._last_chunk = len(chunks) * mesh.pp.size - 1
        self._new_buffer = partial(torch.empty, hidden_shape, dtype=dtype, device=mesh.device)
        # One for training and one for evaluation.
        self._runtime = lru_cache(2)(partial(_make_runtime, schedule_for, mesh))
        # By pass: its input, the receive that fills it, and its result until that is sent.
        self._inputs: dict[Action, Tensor] = {}
        self._receives: dict[Action, list[dist.Work]] = {}
        self._results: dict[Action, Tensor] = {}
        # By backward pass: the tensor that it starts from.
        self._in_flight: dict[Action, Tensor] = {}
        self._latest_send: list[dist.Work] = []

    def train(self, microbatches: Sequence[Any]) -> Tensor | None:
        """Accumulate gradients. The last stage gets the sum of the microbatches' losses."""
        return self._run(microbatches, training=True)

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Any]) -> Tensor | None:
        """Forward passes only. Call `finish_evaluation` after the last batch."""
        return self._run(microbatches, training=False)

    def finish_evaluation(self) -> None:
        for replica in self._chunks.values():
            replica.release()

    def _run(self, microbatches: Sequence[Any], training: bool) -> Tensor | None:
        runtime = self._runtime(len(microbatches), training)
        for replica in self._chunks.values():
            if replica.chunk.training != training:  # It would visit every module.
                replica.chunk.train(training)
        runtime.run(lambda *action: self._perform(Action(*action), microbatches))
        _wait_for(self._latest_send)
        # Only the losses were not sent on.
        losses, self._results = list(self._results.values()), {}
        return torch.stack(losses).double().sum() if losses else None

    def _perform(self, action: Action, microbatches: Sequence[Any]) -> None:
        if action.kind.startswith("RECV"):
            buffer = self._inputs[action.receiver] = self._new_buffer()
            self._receives[action.receiver] = self._start_transfer(action, buffer)
        elif action.kind.startswith("SEND"):
            _wait_for(self._latest_send)
            result = self._results.pop(action._replace(kind=action.kind[-1]))
            self._latest_send = self._start_transfer(action, result.contiguous())
        else:
            _wait_for(self._receives.pop(action, []))
            with self.spans.of(action.kind):
                if action.kind == "F":
                    self._forward(action, microbatches)
                else:
                    start = self._in_flight.pop(action)
                    start.backward(torch.ones_like(start))

    def _forward(self, action: Action, microbatches: Sequence[Any]) -> None:
        replica, backward, hidden = self._chunks[action.chunk], action._replace(kind="B"), None
        if action.chunk > 0:
            keep_gradient = partial(self._results.__setitem__, backward)
            hidden = graph_input(
                partial(self._inputs.pop, action), self._mesh.device, keep_gradient
            )
        training = replica.chunk.training
        reduces = training and action.microbatch == len(microbatches) - 1
        output = replica.forward(hidden, microbatches[action.microbatch], reduces)
        self._results[action] = output.detach()
        if training and action.chunk == self._last_chunk:
            self._in_flight[backward] = output
        elif training:
            self._in_flight[backward] = graph_output(output, partial(self._inputs.pop, backward))

    def _start_transfer(self, action: Action, tensor: Tensor) -> list[dist.Work]:
        own, is_send = self._mesh.pp.rank, action.kind.startswith("SEND")
        peer = (own + action.direction * (1 if is_send else -1)) % self._mesh.pp.size
        link = self._mesh.link(own if is_send else peer, forwards=action.direction > 0)
        start = dist.isend if is_send else dist.irecv
        return dist.batch_isend_irecv(
            [dist.P2POp(start, tensor, group=link.handle, group_peer=peer)]
        )


def _make_runtime(
    schedule_for: Callable[[int], Schedule], mesh: Mesh, microbatches: int, training: bool
) -> PipelineRuntime:
    actions = schedule_for(microbatches).actions(mesh.pp.rank)
    wanted = [action for action in actions if training or action.kind.endswith("F")]
    return PipelineRuntime(wanted, mesh.pp.rank, mesh.pp.size)


def _wait_for(transfers: list[dist.Work]) -> None:
    """Empties the list, since a transfer holds its tensor."""
    while transfers:
        transfers.pop().wait()
