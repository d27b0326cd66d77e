"""Where this process stands in the job, as its launcher describes it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # A URL for torch.distributed.rendezvous; None for a lone process.
    rendezvous: str | None = None
    restarts: int = 0


def detect_launch(environ: Mapping[str, str]) -> Launch:
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return Launch(
            rank=int(environ["RANK"]),
            world_size=int(environ["WORLD_SIZE"]),
            local_rank=int(environ.get("LOCAL_RANK", 0)),
            local_world_size=int(environ.get("LOCAL_WORLD_SIZE", 1)),
            rendezvous="env://",
            restarts=int(environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
        )
    return Launch()
