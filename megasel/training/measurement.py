"""Running one iteration under the clock and the memory meter, and collecting its record."""

import dataclasses
import time
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from megasel.device.kernels import synchronize
from megasel.device.memory import MemoryMeter
from megasel.model.flops import flops_per_sample
from megasel.planning.hardware import peak_flops_of
from megasel.planning.outlook import Outlook
from megasel.reporting.records import IterationRecord
from megasel.training.batches import Batch
from megasel.training.trainer import Trainer


class MeasuredSteps:
    def __init__(
        self, trainer: Trainer, meter: MemoryMeter, outlook: Outlook, vocab_size: int
    ) -> None:
        config, device = trainer.config, trainer.mesh.device
        self._trainer, self._meter = trainer, meter
        self._predicted = [stage.peak_bytes for stage in outlook.stages]
        self._flops = flops_per_sample(config.model, vocab_size) * config.global_batch_size
        # The first iteration also compiles and fills caches, so the second is the typical one.
        self._first_measured = min(trainer.progress.iteration + 2, config.train_iters)
        self._peak_flops = peak_flops_of(device)
        if device.type == "cuda":
            for chunk in trainer.chunks.values():
                for layer in chunk.layers.values():
                    layer.register_forward_hook(self._sample_both_ways)

    def _sample_both_ways(self, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        if self._meter.sample() and output.requires_grad:
            output.register_hook(self._sample_in_backward)

    def _sample_in_backward(self, _grad: Tensor) -> None:
        self._meter.sample()

    def step(self, batch: Batch) -> IterationRecord:
        trainer, meter = self._trainer, self._meter
        config, mesh = trainer.config, trainer.mesh
        iteration = trainer.progress.iteration + 1
        in_detail = (
            iteration in (2, self._first_measured)
            or iteration % config.logging.log_memory_interval == 0
        )
        with meter.record(in_detail) if in_detail or meter.is_cheap else nullcontext() as memory:
            start = time.perf_counter()
            result = trainer.step(batch)
            synchronize(mesh.device)
            seconds = time.perf_counter() - start
        own = [seconds, trainer.recompute.activation_bytes]
        if memory:
            own += [memory.peak_bytes, meter.live_bytes(), meter.reserved_bytes()]
        by_stage = mesh.gather_numbers(own).amax((1, 2)).T
        seconds = by_stage[0].max().item()
        activation_bytes, *measured = by_stage[1:].long().tolist()
        flops_per_rank = self._flops / seconds / mesh.world.size
        record = IterationRecord(
            iteration=iteration,
            consumed_samples=trainer.progress.consumed_samples,
            **dataclasses.asdict(result),
            batch_size=config.global_batch_size,
            step_seconds=seconds,
            tokens_per_second=config.global_batch_size * config.model.seq_length / seconds,
            tflops=flops_per_rank / 1e12,
            mfu=flops_per_rank / self._peak_flops if self._peak_flops else None,
            activation_bytes=activation_bytes,
            predicted_peak_bytes=self._predicted,
            **dict(zip(("peak_bytes", "live_bytes", "reserved_bytes"), measured, strict=False)),
        )
        if not (memory and in_detail):
            return record
        speaks_for_stage = mesh.tp.rank == 0 and mesh.dp.rank == 0
        timelines = mesh.gather(memory.timeline if speaks_for_stage else [])
        return dataclasses.replace(record, timelines=[line for line in timelines if line])
