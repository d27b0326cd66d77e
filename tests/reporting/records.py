"""Made-up records, for tests of the outputs that need no training."""

import dataclasses

from megasel.reporting.records import IterationRecord

BATCH_SIZE = 4


def make_record(iteration, **changes):
    """Return a plausible record of `iteration`, with the fields in `changes` replaced."""
    record = IterationRecord(
        iteration=iteration,
        consumed_samples=BATCH_SIZE * iteration,
        loss=1.0,
        grad_norm=1.0,
        lr=0.1,
        loss_scale=1.0,
        skipped=False,
        batch_size=BATCH_SIZE,
        step_seconds=1.0,
        tokens_per_second=32.0,
        tflops=1.0,
        mfu=None,
        activation_bytes=[0],
        predicted_peak_bytes=[0],
    )
    return dataclasses.replace(record, **changes)
