"""Which earlier keys a query sees, under a sliding window and document masks."""

from bisect import bisect_right
from dataclasses import dataclass

import torch
from torch import Tensor

from megasel.model.microbatch import Documents


@dataclass(frozen=True)
class Visibility:
    """Queries and keys are counted within a sample, which starts at the microbatch's `origin`."""

    # How many keys before itself a query sees.
    window: int | None = None
    documents: Documents | None = None
    origin: int = 0

    @property
    def is_limited(self) -> bool:
        return self.window is not None or self.documents is not None

    def first_key(self, query: int) -> int:
        first = 0 if self.window is None else max(0, query - self.window)
        if self.documents is None:
            return first
        bounds = self.documents.bounds
        return max(first, bounds[bisect_right(bounds, self.origin + query) - 1] - self.origin)

    def too_early(self, queries: slice, keys: slice, device: torch.device) -> Tensor:
        """[query, key]: whether the key lies before the query's `first_key`."""
        places = torch.arange(queries.start, queries.stop, dtype=torch.int32, device=device)
        first = torch.zeros_like(places) if self.window is None else places - self.window
        if self.documents is not None:
            offsets = self.documents.offsets - self.origin
            first = first.maximum(offsets[torch.searchsorted(offsets, places, right=True) - 1])
        return torch.arange(keys.start, keys.stop, device=device) < first[:, None]
