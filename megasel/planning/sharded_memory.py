"""`WeightMemory` under ZeRO 2 and 3, with its policy given as separate fields."""

from dataclasses import dataclass

from megasel.parallel.fsdp import ZeroPolicy
from megasel.planning.weight_memory import WeightMemory


@dataclass(frozen=True)
class ShardedMemory(WeightMemory):
    """A `WeightMemory` whose policy shards the gradients."""

    shards_weights: bool = False
    layers_per_replay: int = 1

    def __post_init__(self) -> None:
        policy = ZeroPolicy.for_stage(3 if self.shards_weights else 2, self.layers_per_replay)
        object.__setattr__(self, "policy", policy)
