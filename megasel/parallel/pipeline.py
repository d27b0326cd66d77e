"""Running a rank's model chunks under PyTorch's pipeline schedules.

The schedules decide the order of passes, and 1F1B also of transfers. `PipelineStage` itself
keeps receive buffers and outputs for every microbatch, which would undo what recomputation
saves, so `_Stage` shows torch empty placeholders and holds the real tensors itself, each only
for as long as it is needed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

from megasel.device.torch_private import AnyCount1F1B
from megasel.parallel.data_parallel import Replica
from megasel.parallel.mesh import Mesh
from megasel.parallel.schedule import Action, interleaved_orders


class _Link:
    """Point-to-point transfers for an interleaved schedule.

    That schedule would keep every sent tensor until the iteration ends, and post receives long
    before their sends. So the stages post their transfers here, and give it none.
    """

    def __init__(self) -> None:
        self._sending: list[dist.Work] = []
        # For each pass and each send, the receives that are posted just before it.
        self._due: dict[Action, list[Action]] = {}
        self._stages: Mapping[int, _Stage] = {}

    def follow(self, order: Sequence[Action], stages: Sequence["_Stage"]) -> None:
        # Weak, since the stages hold the link, and a cycle would keep the model in memory.
        self._stages = WeakValueDictionary({stage.stage_index: stage for stage in stages})
        receives: list[Action] = []
        for action in order:
            if action.kind.startswith("RECV"):
                receives.append(action)
            else:
                self._due[action], receives = receives, []

    def before(self, action: Action) -> None:
        for kind, chunk, microbatch in self._due.get(action, ()):
            self._stages[chunk].post_receive(-1 if kind == "RECV_F" else +1, microbatch)

    def send(self, op: dist.P2POp) -> None:
        # No deadlock: `interleaved_orders` has both ends of the previous send before this one.
        self.flush()
        self._sending = dist.batch_isend_irecv([op])

    def flush(self) -> None:
        while self._sending:
            self._sending.pop().wait()


class _Stage(PipelineStage):
    def __init__(
        self,
        replica: Replica,
        index: int,
        chunks: int,
        mesh: Mesh,
        new_buffer: Callable[[], Tensor],
        link: _Link | None,
    ) -> None:
        placeholder = torch.empty(0, device="meta", requires_grad=True)
        super().__init__(
            nn.Identity(),
            index,
            chunks,
            mesh.device,
            placeholder,
            placeholder,
            group=mesh.pp.handle,
        )
        self.replica = replica
        self.microbatches: Sequence[Any] = ()
        self._ranks, self._new_buffer, self._link = mesh, new_buffer, link
        self._inbox: dict[tuple[int, int], tuple[Tensor, list[dist.Work]]] = {}
        self._outbox: dict[tuple[int, int], Tensor] = {}
        # Backward starts from the output's edge in the graph, so the output itself can go.
        self._in_flight: dict[int, tuple[Tensor | None, GradientEdge]] = {}

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self._link or self.is_first else self._receive(-1, fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self._link or self.is_last else self._receive(+1, bwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        self._receive_before("SEND_F", fwd_chunk_id)
        return [] if self.is_last else self._send(+1, fwd_chunk_id)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        self._receive_before("SEND_B", bwd_chunk_id)
        return [] if self.is_first or not self.has_backward else self._send(-1, bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Tensor:
        self._receive_before("F", fwd_chunk_id)
        hidden = None
        if not self.is_first:
            hidden = self._received(-1, fwd_chunk_id).requires_grad_(self.has_backward)
        reduces = self.has_backward and fwd_chunk_id == len(self.microbatches) - 1
        output = self.replica.forward(hidden, self.microbatches[fwd_chunk_id], reduces)
        if self.has_backward:
            self._in_flight[fwd_chunk_id] = hidden, get_gradient_edge(output)
        if self.is_last:
            return output.detach()
        self._outbox[+1, fwd_chunk_id] = output.detach()
        return torch.empty(0)

    def backward_one_chunk(self, bwd_chunk_id: int, loss: Any = None, *_: Any, **__: Any) -> None:
        self._receive_before("B", bwd_chunk_id)
        if not self.has_backward:
            return
        hidden, edge = self._in_flight.pop(bwd_chunk_id)
        grad = torch.ones_like(loss) if self.is_last else self._received(+1, bwd_chunk_id)
        torch.autograd.backward([edge], [grad])
        if hidden is not None:
            assert hidden.grad is not None
            self._outbox[-1, bwd_chunk_id], hidden.grad = hidden.grad, None

    def post_receive(self, side: int, microbatch: int) -> None:
        for op in self._receive(side, microbatch):
            self._inbox[side, microbatch] = op.tensor, dist.batch_isend_irecv([op])

    def _receive_before(self, kind: str, microbatch: int) -> None:
        if self._link:
            self._link.before(Action(kind, self.stage_index, microbatch))

    def _op(self, transfer: Callable, tensor: Tensor, side: int) -> dist.P2POp:
        own = self._ranks.pp.rank
        peer, sends = (own + side) % self._ranks.pp.size, transfer is dist.isend
        # With two stages both neighbours are one rank; gloo tells the directions apart by tag.
        forwards = (side == +1) == sends
        group = self._ranks.link(own if sends else peer, forwards).handle
        return dist.P2POp(transfer, tensor, group=group, tag=int(forwards), group_peer=peer)

    def _receive(self, side: int, microbatch: int) -> list[dist.P2POp]:
        if side == +1 and not self.has_backward:
            return []
        op = self._op(dist.irecv, self._new_buffer(), side)
        self._inbox[side, microbatch] = op.tensor, []
        return [op]

    def _received(self, side: int, microbatch: int) -> Tensor:
        buffer, works = self._inbox.pop((side, microbatch))
        for work in works:
            work.wait()
        return buffer

    def _send(self, side: int, microbatch: int) -> list[dist.P2POp]:
        op = self._op(dist.isend, self._outbox.pop((side, microbatch)).contiguous(), side)
        if self._link is None:
            return [op]
        self._link.send(op)
        return []


class Pipeline:
    """A chunk is called with (hidden states or None, microbatch); the last returns the loss."""

    def __init__(
        self,
        chunks: Mapping[int, Replica],
        mesh: Mesh,
        microbatches: int,
        hidden_shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        def new_buffer() -> Tensor:
            return torch.empty(hidden_shape, dtype=dtype, device=mesh.device)

        self._link = _Link() if len(chunks) > 1 else None
        total = len(chunks) * mesh.pp.size
        self._stages = [
            _Stage(chunk, index, total, mesh, new_buffer, self._link)
            for index, chunk in chunks.items()
        ]
        kind: Any = ScheduleInterleaved1F1B if self._link else AnyCount1F1B
        self._schedule = kind(
            self._stages if self._link else self._stages[0],
            microbatches,
            loss_fn=lambda loss, _target: loss,
            scale_grads=False,
        )
        if self._link:
            self._link.follow(interleaved_orders(self._schedule)[mesh.pp.rank], self._stages)

    def train(self, microbatches: Sequence[Any]) -> Tensor | None:
        """Accumulate gradients. The last stage gets the sum of the microbatches' losses."""
        return self._run(self._schedule.step, microbatches, training=True)

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Any]) -> Tensor | None:
        """Forward passes only. Call `finish_evaluation` after the last batch."""
        return self._run(self._schedule.eval, microbatches, training=False)

    def finish_evaluation(self) -> None:
        for stage in self._stages:
            stage.replica.release()

    def _run(self, step: Callable, microbatches: Sequence[Any], training: bool) -> Tensor | None:
        for stage in self._stages:
            stage.microbatches = microbatches
            if stage.replica.chunk.training != training:  # It would visit every module.
                stage.replica.chunk.train(training)
        losses: list[Tensor] = []
        step(target=torch.empty(len(microbatches), 0), losses=losses, return_outputs=False)
        if self._link:
            self._link.flush()
        for stage in self._stages:
            stage.microbatches = ()
        return torch.stack(losses).double().sum() if losses else None
