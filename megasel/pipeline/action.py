"""The actions that a pipeline schedule is made of.

A chunk is a run of consecutive layers. A stage holds one or more chunks, and works through a list
of actions in every iteration. An action is either a transfer between two stages, or a pass, which
is anything that keeps the stage itself busy.
"""

from enum import StrEnum
from typing import NamedTuple


class ActionKind(StrEnum):
    """What an action does. The values are the short names that traces and tests show."""

    FORWARD = "F"
    BACKWARD = "B"
    # Compute the weight gradients that a backward pass has deferred.
    WEIGHT_GRAD = "W"
    # Recompute one more layer, while the stage waits for the gradient of a backward pass.
    RECOMPUTE = "R"
    # Gather the chunk's weights from the data-parallel ranks, before its first forward pass.
    GATHER = "G"
    # Reduce the chunk's gradients over the data-parallel ranks, after the stage's last pass.
    REDUCE = "D"

    # Start sending the result of a forward or backward pass.
    SEND_FORWARD = "SEND_F"
    SEND_BACKWARD = "SEND_B"
    # Allocate a buffer for the input of a forward or backward pass, and start receiving it.
    RECEIVE_FORWARD = "RECV_F"
    RECEIVE_BACKWARD = "RECV_B"


# For each kind of pass, the transfer that sends its result, and the one that receives its input.
SEND_OF = {
    ActionKind.FORWARD: ActionKind.SEND_FORWARD,
    ActionKind.BACKWARD: ActionKind.SEND_BACKWARD,
}
RECEIVE_OF = {
    ActionKind.FORWARD: ActionKind.RECEIVE_FORWARD,
    ActionKind.BACKWARD: ActionKind.RECEIVE_BACKWARD,
}
# For each kind of transfer, the kind of pass that it serves.
PASS_OF = {transfer: kind for kind, transfer in (*SEND_OF.items(), *RECEIVE_OF.items())}

SENDS = frozenset(SEND_OF.values())
RECEIVES = frozenset(RECEIVE_OF.values())
# These take a microbatch towards the loss. Evaluation runs no others.
FORWARD_KINDS = frozenset({ActionKind.FORWARD, ActionKind.SEND_FORWARD, ActionKind.RECEIVE_FORWARD})


class Action(NamedTuple):
    """One entry in a stage's list."""

    kind: ActionKind
    # Chunks are numbered over the whole model. `Schedule.stage_of` says which stage holds one.
    chunk: int
    microbatch: int

    @property
    def is_pass(self) -> bool:
        """Whether it is anything but a transfer."""
        return self.kind not in PASS_OF

    @property
    def direction(self) -> int:
        """+1 if its result goes to the next chunk, and -1 if it goes to the previous one."""
        return +1 if self.kind in FORWARD_KINDS else -1

    @property
    def receiver(self) -> "Action":
        """The pass whose input this send or receive carries."""
        chunk = self.chunk + self.direction if self.kind in SENDS else self.chunk
        return Action(PASS_OF[self.kind], chunk, self.microbatch)

    def with_kind(self, kind: ActionKind) -> "Action":
        """Return another action for the same chunk and microbatch."""
        return Action(kind, self.chunk, self.microbatch)
