"""Reading this rank's share of each global batch, one batch ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megasel.config.batch_sizes import BatchSizes
from megasel.config.run import Config
from megasel.data.samples import Samples
from megasel.parallel.mesh import Mesh
from megasel.parallel.poll import Poll


@dataclass(frozen=True)
class Batch:
    # By microbatch, each sample's index among all that the run consumes.
    samples: list[tuple[int, ...]]
    # [inputs or labels, microbatch, token]; None on stages that need neither.
    tokens: Tensor | None


class BatchReader:
    def __init__(
        self,
        samples: Samples,
        config: Config,
        mesh: Mesh,
        poll: Poll | None = None,
        sizes: BatchSizes | None = None,
    ) -> None:
        """With a `poll` after each read, the ranks need not tell each other how the next went.

        `sizes` replace those of training.
        """
        self._sizes = sizes or config.batch_sizes
        self._samples, self._config, self._mesh = samples, config, mesh
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="megasel-reader")
        self._ahead: tuple[int, Future[Batch]] | None = None
        self._failures = poll.ask(self._has_failed_ahead) if poll else None

    @property
    def will_fail(self) -> bool:
        """Whether the latest poll found that a rank cannot read the next batch."""
        return self._failures is not None and self._failures.any_said_yes

    def read(self, first_sample: int) -> Batch:
        """The global batch that starts at `first_sample`. Every rank must call this."""
        ahead = self._ahead[1] if self._ahead and self._ahead[0] == first_sample else None
        is_safe = ahead and self._failures and not self.will_fail
        with nullcontext() if is_safe else self._mesh.failing_together():
            batch = ahead.result() if ahead else self._load(first_sample)
        following, self._ahead = first_sample + self._sizes.at(first_sample), None
        if following + self._sizes.at(following) <= len(self._samples):
            self._ahead = following, self._thread.submit(self._load, following)
        if batch.tokens is None:
            return batch
        return Batch(batch.samples, batch.tokens.to(self._mesh.device, non_blocking=True))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _has_failed_ahead(self) -> list[bool]:
        return [self._ahead is not None and self._ahead[1].exception() is not None]

    def _load(self, first_sample: int) -> Batch:
        config, mesh = self._config, self._mesh
        # As in Megatron, the data ranks take turns, a microbatch at a time.
        indices = np.arange(first_sample, first_sample + self._sizes.at(first_sample))
        own = indices.reshape(-1, mesh.dp.size, config.run.micro_batch_size)[:, mesh.dp.rank]
        samples = [tuple(row) for row in own.tolist()]
        if 0 < mesh.pp.rank < mesh.pp.size - 1:
            return Batch(samples, None)
        rows = np.stack([self._samples[index] for row in samples for index in row])
        tokens = torch.from_numpy(np.stack([rows[:, :-1], rows[:, 1:]]).reshape(2, len(own), -1))
        if mesh.device.type == "cuda":
            # A new thread starts on GPU 0, and pinning would open a context there.
            with torch.cuda.device(mesh.device):
                tokens = tokens.pin_memory()
        return Batch(samples, tokens)
