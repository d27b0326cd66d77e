"""Keys for every random draw of a run."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class RNGTracker:
    """Names each random stream by what it is for, and so holds no state.

    An element's place in the unsharded tensor is its position in the stream. Ranks that replicate
    a tensor therefore draw the same numbers, and ranks that shard it each draw their own part.
    Neither a replay nor a checkpoint needs a generator's state.
    """

    seed: int

    def key(self, *path: str | int) -> int:
        """Return the 128-bit key of the stream that `path` names."""
        digest = hashlib.blake2b(repr((self.seed, *path)).encode(), digest_size=16).digest()
        return int.from_bytes(digest, "little")


@dataclass(frozen=True)
class RandomSite:
    """One dropout in one microbatch.

    It holds all that the mask depends on, since a pipeline has several microbatches in flight.
    """

    tracker: RNGTracker
    # Each sample's index among all that the run consumes.
    samples: tuple[int, ...]
    layer: int
    name: str

    def keys(self, part: int = 0) -> list[int]:
        """Return a key for each sample. `part` tells apart several draws at one site."""
        return [
            self.tracker.key("dropout", sample, self.layer, self.name, part)
            for sample in self.samples
        ]
