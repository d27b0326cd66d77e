"""Running an iteration under the clock and the memory meter, and collecting its record.

A record needs the measurements of all ranks. Those travel with the trainer's next `StepGather`, so
that measuring adds no collective. A record is therefore complete only after that gather, which
normally belongs to the next iteration.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megasel.costs.hardware import peak_flops_of
from megasel.device.kernels import synchronize
from megasel.device.memory import MemoryMeter, MemoryRecord
from megasel.model.flops import flops_per_sample
from megasel.model.gpt import GPTChunk
from megasel.planning.prediction import Prediction
from megasel.reporting.records import Evaluation, IterationRecord
from megasel.reporting.timelines import Timelines
from megasel.training.batches import Batch
from megasel.training.trainer import StepResult, Trainer

# fp32 can count up to this number of elements exactly.
ELEMENTS_PER_COUNT = 1 << 24


class _RankMeasurement(NamedTuple):
    """What one rank measured in an iteration. A figure that it did not measure is 0."""

    iteration: int = 0
    seconds: float = 0.0
    recompute_seconds: float = 0.0
    activation_bytes: int = 0
    peak_bytes: int = 0
    live_bytes: int = 0
    reserved_bytes: int = 0
    peak_reserved_bytes: int = 0


@dataclass(frozen=True)
class _PendingRecord:
    """The part of an iteration's record that a rank knows before the measurements arrive."""

    result: StepResult
    consumed_samples: int
    predicted_peak_bytes: list[int]
    memory_budget_bytes: int | None
    timelines: Timelines | None


class MeasuredSteps:
    """Takes a trainer's steps, and makes their records. Every rank must make the same calls."""

    def __init__(self, trainer: Trainer, meter: MemoryMeter, vocab_size: int) -> None:
        config = trainer.config
        self._trainer = trainer
        self._meter = meter
        self._flops_per_sample = flops_per_sample(config.model, vocab_size)
        self._peak_flops = peak_flops_of(trainer.mesh.device)
        # A job's first iteration also compiles and fills caches, so its second is the typical one.
        self._first_typical_iteration = min(trainer.progress.iteration + 2, config.train_iters)
        self.latest_loss = 0.0

        self._own_measurement = _RankMeasurement()
        self._measurements = trainer.step_gather.add_field(lambda: self._own_measurement)
        self._statistics = _WeightStatistics(trainer)

        # These two are keyed by iteration, and hold an entry until its record is complete.
        self._pending: dict[int, _PendingRecord] = {}
        self._evaluations: dict[int, tuple[Evaluation, ...]] = {}
        self._complete_records: list[IterationRecord] = []

        self._previous_had_timeline = False
        self._has_timed_this_plan = False

    def step(
        self, batch: Batch, prediction: Prediction, has_new_plan: bool = False
    ) -> MemoryRecord:
        """Train on the batch, and return this rank's memory, which is empty if not measured.

        Under a memory budget, it is measured in every iteration.
        """
        trainer = self._trainer
        meter = self._meter
        mesh = trainer.mesh
        iteration = trainer.progress.iteration + 1

        has_timeline = has_new_plan or self._is_timeline_due(iteration)
        read_recompute_seconds = None
        if self._decide_to_time_recomputation(iteration, has_timeline, has_new_plan):
            read_recompute_seconds = trainer.recompute.time_replays(mesh.device)

        memory = MemoryRecord()
        with ExitStack() as stack:
            if has_timeline or self._is_memory_needed(iteration, prediction):
                memory = stack.enter_context(meter.record(has_timeline))
            if has_timeline:
                stack.enter_context(trainer.spans.recording(meter.sample))
            if has_timeline and mesh.device.type == "cuda":
                stack.enter_context(sampling_each_layer(trainer.chunks.values(), meter.sample))
            started = time.perf_counter()
            result = self._statistics.step(batch)
            synchronize(mesh.device)
            seconds = time.perf_counter() - started
        self.latest_loss = result.loss
        # This step's gather has brought the measurements of the iteration before it.
        self._complete_record()

        reserved_bytes = meter.reserved_bytes() if memory.peak_bytes else 0
        self._own_measurement = _RankMeasurement(
            iteration=iteration,
            seconds=seconds,
            recompute_seconds=read_recompute_seconds() if read_recompute_seconds else 0.0,
            activation_bytes=trainer.recompute.activation_bytes,
            peak_bytes=memory.peak_bytes,
            live_bytes=memory.live_bytes,
            reserved_bytes=reserved_bytes,
            peak_reserved_bytes=memory.peak_reserved_bytes,
        )
        timelines = None
        if has_timeline:
            timelines = Timelines.gather(mesh, memory.timeline, trainer.spans.recorded, prediction)
        self._pending[iteration] = _PendingRecord(
            result=result,
            consumed_samples=trainer.progress.consumed_samples,
            predicted_peak_bytes=prediction.peak_bytes,
            memory_budget_bytes=prediction.memory_budget,
            timelines=timelines,
        )
        return memory

    def add_evaluations(self, iteration: int, evaluations: Sequence[Evaluation]) -> None:
        """Add evaluations to the record of `iteration`, which is the latest one or the next."""
        self._evaluations[iteration] = (*self._evaluations.get(iteration, ()), *evaluations)

    def take_records(self) -> list[IterationRecord]:
        """Return the records that have become complete since the last call."""
        self._complete_record()
        records = self._complete_records
        self._complete_records = []
        return records

    def _is_timeline_due(self, iteration: int) -> bool:
        """Return whether to record memory and pipeline timelines in this iteration."""
        interval = self._trainer.config.logging.log_memory_interval
        return iteration in (2, self._first_typical_iteration) or iteration % interval == 0

    def _is_memory_needed(self, iteration: int, prediction: Prediction) -> bool:
        """Return whether to measure memory in an iteration that has no timeline."""
        if self._meter.is_cheap or prediction.memory_budget:
            return True
        flags = self._trainer.config.logging
        return flags.log_memory_to_tensorboard and iteration % flags.tensorboard_log_interval == 0

    def _decide_to_time_recomputation(
        self, iteration: int, has_timeline: bool, has_new_plan: bool
    ) -> bool:
        """Return whether to time this iteration's recomputation. Call this once per iteration.

        A timeline slows its iteration, so the timing is done in the iteration after it. The last
        iteration is timed in any case if its plan has not been.
        """
        if has_new_plan:
            self._has_timed_this_plan = False
        follows_timeline = self._previous_had_timeline and not has_timeline
        is_last = iteration == self._trainer.config.train_iters
        is_timed = follows_timeline or (is_last and not self._has_timed_this_plan)

        self._previous_had_timeline = has_timeline
        if is_timed:
            self._has_timed_this_plan = True
        return is_timed

    def _complete_record(self) -> None:
        """Complete the record whose measurements the latest gather brought, unless that is done."""
        if self._measurements.by_rank is None:
            return
        # Each figure becomes a list with the largest value among each pipeline stage's ranks.
        columns = self._measurements.by_rank.amax((1, 2)).T.tolist()
        by_stage = dict(zip(_RankMeasurement._fields, columns, strict=True))
        iteration = int(by_stage["iteration"][0])
        pending = self._pending.pop(iteration, None)
        if pending is None:
            return

        seconds = max(by_stage["seconds"])
        samples_per_second = pending.result.batch_size / seconds
        flops_per_rank = self._flops_per_sample * samples_per_second / self._trainer.mesh.world.size
        recompute_seconds = by_stage["recompute_seconds"]
        totals = self._statistics.totals()
        record = IterationRecord(
            **vars(pending.result),
            iteration=iteration,
            consumed_samples=pending.consumed_samples,
            step_seconds=seconds,
            tokens_per_second=samples_per_second * self._trainer.config.model.seq_length,
            tflops=flops_per_rank / 1e12,
            mfu=flops_per_rank / self._peak_flops if self._peak_flops else None,
            recompute_seconds=recompute_seconds if any(recompute_seconds) else None,
            activation_bytes=[int(size) for size in by_stage["activation_bytes"]],
            peak_bytes=_bytes_if_measured(by_stage["peak_bytes"]),
            live_bytes=_bytes_if_measured(by_stage["live_bytes"]),
            reserved_bytes=_bytes_if_measured(by_stage["reserved_bytes"]),
            peak_reserved_bytes=_bytes_if_measured(by_stage["peak_reserved_bytes"]),
            predicted_peak_bytes=pending.predicted_peak_bytes,
            memory_budget_bytes=pending.memory_budget_bytes,
            timelines=pending.timelines,
            params_norm=totals.params_norm,
            num_zeros=totals.num_zeros,
            evaluations=self._evaluations.pop(iteration, ()),
        )
        self._complete_records.append(record)


@contextmanager
def sampling_each_layer(chunks: Iterable[GPTChunk], sample: Callable[[], Any]) -> Iterator[None]:
    """Call `sample` near the end of each layer, in both passes, for the memory timeline."""

    def sample_in_backward(_gradient: Tensor) -> None:
        sample()

    def sample_in_forward(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        sample()
        if output.requires_grad:
            output.register_hook(sample_in_backward)

    with ExitStack() as hooks:
        for chunk in chunks:
            for layer in chunk.layers.values():
                # The MLP's inner state is still alive at `fc2`, but not every layer has one.
                last_module = getattr(layer, "fc2", layer)
                hooks.enter_context(last_module.register_forward_hook(sample_in_forward))
        yield


def _bytes_if_measured(sizes: list[float]) -> list[int] | None:
    return [int(size) for size in sizes] if any(sizes) else None


class _WeightTotals(NamedTuple):
    """Figures over the whole model. Each is None unless its flag is given."""

    params_norm: float | None
    num_zeros: int | None


class _WeightStatistics:
    """Computes the figures of --log-params-norm and --log-num-zeros-in-grad.

    Like the other measurements, each rank's share travels with the gather after its iteration.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._flags = trainer.config.logging
        self._own_squared_norm = 0.0
        self._own_zeros = 0.0
        self._shares = trainer.step_gather.add_field(
            lambda: [self._own_squared_norm, self._own_zeros]
        )

    def step(self, batch: Batch) -> StepResult:
        """Take the trainer's step. As in Megatron, the norm is that of the updated weights."""
        trainer = self._trainer
        if self._flags.log_num_zeros_in_grad:
            loss, grad_norm = trainer.compute_gradients(batch)
            self._own_zeros = self._count_zeros_in_gradients()
            result = trainer.update(loss, grad_norm)
        else:
            result = trainer.step(batch)
        if self._flags.log_params_norm:
            self._own_squared_norm = self._squared_norm_of_weights()
        return result

    def totals(self) -> _WeightTotals:
        """Return the figures that the latest gather brought."""
        assert self._shares.by_rank is not None
        squared_norm, zeros = self._shares.by_rank.sum((0, 1, 2)).tolist()
        return _WeightTotals(
            params_norm=math.sqrt(squared_norm) if self._flags.log_params_norm else None,
            num_zeros=int(zeros) if self._flags.log_num_zeros_in_grad else None,
        )

    def _squared_norm_of_weights(self) -> float:
        tensors = []
        for weight in self._trainer.owned:
            tensors += [piece.tensor for piece in weight.pieces(weight.local)]
        return torch.nn.utils.get_total_norm(tensors).item() ** 2

    def _count_zeros_in_gradients(self) -> float:
        parts: list[Tensor] = []
        for weight in self._trainer.owned:
            for piece in weight.pieces(weight.local_gradient):
                parts += piece.tensor.flatten().split(ELEMENTS_PER_COUNT)
        if not parts:
            return 0.0
        # The 0-norm counts the elements that are not 0. Unlike a comparison, it allocates no mask.
        counts = [torch.linalg.vector_norm(part, 0) for part in parts]
        nonzeros = torch.stack(counts).double().sum().item()
        return sum(part.numel() for part in parts) - nonzeros
