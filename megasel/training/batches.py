"""Reading this rank's share of each global batch, with the next one read ahead in a thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megasel.config.run import Config
from megasel.config.schedules import BatchSizes
from megasel.data.sampling.samples import Samples
from megasel.model.microbatch import Documents, Microbatch
from megasel.parallel.mesh import Mesh
from megasel.parallel.step_gather import StepGather
from megasel.parallel.vocabulary import LabelledTokens
from megasel.training.packing import NO_LOSS, Packing

# These index the first dimension of `Batch.tokens`.
INPUTS = 0
LABELS = 1
POSITIONS = 2
LABELLED_FIRST = 3


@dataclass(frozen=True)
class Batch:
    """This rank's share of a global batch. Each list has an entry for each microbatch."""

    # These are the samples' indices among all that the run consumes.
    samples: list[tuple[int, ...]]
    # A microbatch has `unmasked_tokens` that take a loss, out of `microbatch_tokens` in all. Both
    # counts cover all context ranks.
    unmasked_tokens: list[int]
    microbatch_tokens: int
    context_ranks: int
    # This holds the inputs, the labels, the positions if they are reset, and under --sft the order
    # of `LabelledTokens`. They share one tensor so that one copy takes them to the device. Its
    # shape is [2 to 4, microbatch, token], for this context rank's part of each sample. It is empty
    # on pipeline stages that need none of them.
    tokens: Tensor
    # Under --reset-attention-mask, these say where each document starts and where the last ends.
    document_bounds: list[tuple[int, ...]]
    # This holds the same bounds end to end, for the device.
    document_offsets: Tensor
    # Under --sft, this many of this context rank's tokens have a label.
    own_labels: list[int] = field(default_factory=list)

    @property
    def unmasked_share(self) -> float:
        """Return the share of this rank's tokens that take a loss."""
        return sum(self.unmasked_tokens) / (len(self.samples) * self.microbatch_tokens)

    def map_tensors(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `move` applied to each tensor that is not empty."""

        def moved(tensor: Tensor) -> Tensor:
            return move(tensor) if tensor.numel() else tensor

        tokens = moved(self.tokens)
        return replace(self, tokens=tokens, document_offsets=moved(self.document_offsets))

    def microbatches(self, scale: float, per_token: bool) -> list[Microbatch]:
        """Return microbatches whose losses add up to `scale` times the mean of their mean losses.

        With `per_token`, they add up to `scale` times the mean over all tokens, in which a masked
        token counts as 0.
        """
        # Losses and gradients are averaged over the context ranks, but their parts must add up.
        scale *= self.context_ranks
        documents = self._documents()
        microbatches = []
        for number, samples in enumerate(self.samples):
            divisor = self.microbatch_tokens if per_token else max(1, self.unmasked_tokens[number])
            # A middle stage has none of these, and the positions are there only if they are reset.
            tensors = dict(enumerate(self.tokens[:, number]))
            labelled = None
            if self.own_labels:
                labelled = LabelledTokens(tensors[LABELLED_FIRST], self.own_labels[number])
            microbatches.append(
                Microbatch(
                    samples=samples,
                    tokens=tensors.get(INPUTS),
                    labels=tensors.get(LABELS),
                    loss_weight=scale / (len(self.samples) * divisor),
                    positions=tensors.get(POSITIONS),
                    documents=documents[number] if documents else None,
                    mean_weight=scale / len(self.samples),
                    labelled=labelled,
                )
            )
        return microbatches

    def _documents(self) -> list[Documents]:
        if not self.document_bounds:
            return []
        offsets = self.document_offsets.split([len(bounds) for bounds in self.document_bounds])
        return list(map(Documents, self.document_bounds, offsets))


class _Rows(NamedTuple):
    """Whole samples, as arrays of the shape [sample, seq_length]."""

    inputs: np.ndarray
    labels: np.ndarray
    # This says which inputs end a document.
    document_ends: np.ndarray


class _ReadAhead(NamedTuple):
    """The batch that the reader's thread is loading, or has loaded."""

    first_sample: int
    batch: Future[Batch]


class BatchReader:
    """Reads batches of `samples`, and raises any rank's failure to read on all ranks.

    Telling each other of a failure costs the ranks a collective in each `read`. With a
    `step_gather`, which the caller must take after each read, the failure travels with that.

    `sizes` replace the batch sizes of training. The samples from `masked_from` on take no loss.
    """

    def __init__(
        self,
        samples: Samples,
        packing: Packing,
        config: Config,
        mesh: Mesh,
        step_gather: StepGather | None = None,
        sizes: BatchSizes | None = None,
        masked_from: int | None = None,
    ) -> None:
        self._samples = samples
        self._packing = packing
        self._mesh = mesh
        self._sizes = sizes or config.batch_sizes
        self._masked_from = masked_from
        self._data_ranks = config.dp
        self._micro_batch_size = config.run.micro_batch_size
        self._seq_length = config.model.seq_length
        self._loss_flags = config.loss
        self._is_chat = config.data.sft
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="megasel-reader")
        self._ahead: _ReadAhead | None = None
        self._failures = step_gather.add_field(self._read_ahead_has_failed) if step_gather else None

    @property
    def will_fail(self) -> bool:
        """Return whether the latest gather found that some rank cannot read the next batch."""
        return self._failures is not None and self._failures.any_nonzero

    def read(self, first_sample: int) -> Batch:
        """Return the global batch that starts at `first_sample`. Every rank must call this."""
        ahead = self._ahead
        if ahead and ahead.first_sample != first_sample:
            ahead = None
        # If the gather has shown that every rank's read-ahead worked, no collective is needed.
        all_ranks_have_it = ahead is not None and self._failures is not None and not self.will_fail
        with nullcontext() if all_ranks_have_it else self._mesh.failing_together():
            batch = ahead.batch.result() if ahead else self._load(first_sample)
        self._start_reading_ahead(first_sample + self._sizes.at(first_sample))
        return batch.map_tensors(lambda tensor: tensor.to(self._mesh.device, non_blocking=True))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _start_reading_ahead(self, first_sample: int) -> None:
        self._ahead = None
        if first_sample + self._sizes.at(first_sample) <= len(self._samples):
            self._ahead = _ReadAhead(first_sample, self._thread.submit(self._load, first_sample))

    def _read_ahead_has_failed(self) -> list[bool]:
        """Wait for the read-ahead, and return this rank's field for the step gather."""
        return [self._ahead is not None and self._ahead.batch.exception() is not None]

    def _load(self, first_sample: int) -> Batch:
        """Return this rank's share of a global batch in host memory, pinned if it is for a GPU."""
        indices = self._own_indices(first_sample)
        microbatch_count = len(indices)
        microbatch_tokens = self._micro_batch_size * self._seq_length
        nothing = torch.empty(0, microbatch_count)
        batch = Batch(
            samples=[tuple(row) for row in indices.tolist()],
            unmasked_tokens=[microbatch_tokens] * microbatch_count,
            microbatch_tokens=microbatch_tokens,
            context_ranks=self._mesh.cp.size,
            tokens=nothing,
            document_bounds=[],
            document_offsets=nothing,
        )
        is_middle_stage = 0 < self._mesh.pp.rank < self._mesh.pp.size - 1
        if is_middle_stage and not self._loss_flags.finds_documents:
            return batch

        batch = self._with_tokens(batch, indices.flatten().tolist())
        if self._mesh.device.type != "cuda":
            return batch
        # A new thread starts on GPU 0, and pinning would open a context there.
        with torch.cuda.device(self._mesh.device):
            return batch.map_tensors(Tensor.pin_memory)

    def _own_indices(self, first_sample: int) -> np.ndarray:
        """Return the indices of this rank's samples, with a row for each microbatch."""
        indices = np.arange(first_sample, first_sample + self._sizes.at(first_sample))
        # `replicas` spans the data and the context ranks, and the context ranks share samples.
        data_rank = self._mesh.replicas.rank // self._mesh.cp.size
        # As in Megatron, the data ranks take turns, a microbatch at a time.
        return indices.reshape(-1, self._data_ranks, self._micro_batch_size)[:, data_rank]

    def _with_tokens(self, batch: Batch, indices: list[int]) -> Batch:
        """Read the samples `indices`, and return `batch` with their tokens and documents."""
        rows = self._read_rows(indices)
        microbatch_count = len(batch.samples)
        arrays = [rows.inputs, rows.labels]
        bounds = []
        if self._loss_flags.finds_documents:
            positions = self._packing.positions(rows.document_ends)
            if self._loss_flags.reset_position_ids:
                arrays.append(positions)
            if self._loss_flags.reset_attention_mask:
                for microbatch_positions in positions.reshape(microbatch_count, -1):
                    starts = np.flatnonzero(microbatch_positions == 0).tolist()
                    bounds.append((*starts, batch.microbatch_tokens))
        all_bounds = [bound for microbatch_bounds in bounds for bound in microbatch_bounds]
        takes_loss = (rows.labels != NO_LOSS).reshape(microbatch_count, -1)

        context = self._mesh.cp
        own_parts = [np.split(array, context.size, axis=1)[context.rank] for array in arrays]
        own_parts = [part.reshape(microbatch_count, -1) for part in own_parts]
        own_labels = []
        if self._is_chat:
            is_masked = own_parts[LABELS] == NO_LOSS
            own_parts.append(np.argsort(is_masked, axis=1, kind="stable"))
            own_labels = (~is_masked).sum(axis=1).tolist()
        return replace(
            batch,
            unmasked_tokens=takes_loss.sum(axis=1).tolist(),
            tokens=torch.from_numpy(np.stack(own_parts)),
            own_labels=own_labels,
            document_bounds=bounds,
            document_offsets=torch.tensor(all_bounds, dtype=torch.int32),
        )

    def _read_rows(self, indices: list[int]) -> _Rows:
        samples = [self._samples.sample(index) for index in indices]
        tokens = np.stack([sample.tokens for sample in samples])
        ends = [
            self._packing.document_ends(self._samples, index, sample.tokens)
            for index, sample in zip(indices, samples, strict=True)
        ]
        input_ends = np.stack(ends)[:, :-1]
        labels = self._packing.labels(tokens[:, 1:], input_ends)
        for row, (index, sample) in enumerate(zip(indices, samples, strict=True)):
            if sample.loss_mask is not None:
                labels[row, ~sample.loss_mask[1:]] = NO_LOSS
            if self._masked_from is not None and index >= self._masked_from:
                labels[row] = NO_LOSS
        return _Rows(tokens[:, :-1], labels, input_ends)
