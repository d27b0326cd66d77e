"""The console's lines, for made-up runs whose true figures are known."""

import math
import re

import pytest

from megasel.config.reading import parse_config
from megasel.reporting.console import Console, Forecast, duration_text
from megasel.reporting.records import Evaluation
from tests.ranks import words
from tests.reporting.records import make_record

pytestmark = pytest.mark.quick

RAMP = (
    "--mock-data --vocab-size 101 --seq-length 8 --micro-batch-size 2 --global-batch-size 16 "
    "--rampup-batch-size 2 2 280 --train-samples 1000 --eval-interval 25"
)
VALIDATION_SECONDS = 30


def forecast_for(config):
    return Forecast(config.train_iters, config.batch_sizes, seq_length=8, eval_interval=25)


def records_of(config, seconds_per_step, seconds_per_sample):
    """Return the records of a whole run whose steps take so long."""
    records = []
    consumed = 0
    for iteration in range(1, config.train_iters + 1):
        size = config.batch_sizes.at(consumed)
        consumed += size
        seconds = seconds_per_step + seconds_per_sample * size
        if iteration == 1:
            seconds += 500  # The first step compiles.
        evaluations = ()
        if iteration % 25 == 0 or iteration == config.train_iters:
            evaluations = (Evaluation("valid", iteration, consumed, 1.0, {}, VALIDATION_SECONDS),)
        records.append(
            make_record(
                iteration,
                consumed_samples=consumed,
                batch_size=size,
                step_seconds=seconds,
                evaluations=evaluations,
            )
        )
    return records


@pytest.mark.parametrize(("per_step", "per_sample"), [(0, 2), (7, 1), (9, 0)])
def test_the_time_left_is_right_under_a_batch_ramp(per_step, per_sample):
    config = parse_config(words(RAMP))
    records = records_of(config, per_step, per_sample)
    forecast = forecast_for(config)
    assert records[24].batch_size < records[-1].batch_size
    for done, record in enumerate(records, 1):
        forecast.add(record)
        line = forecast.progress_line([record])
        assert f" {8 * record.consumed_samples:,} of {8 * records[-1].consumed_samples:,} " in line
        left = sum(r.step_seconds + VALIDATION_SECONDS * len(r.evaluations) for r in records[done:])
        # By then, it has seen two batch sizes and a validation.
        if 25 <= done < len(records):
            assert line.endswith(f"| {duration_text(left)} left |"), done
    assert re.fullmatch(r" progress: .* tokens \(100%\) \| \d+ tokens per second \|", line)


def test_durations():
    texts = map(duration_text, (0.2, 59.6, 3599, 7260, 90_000))
    assert list(texts) == ["0 s", "1 min 0 s", "59 min 59 s", "2 h 1 min", "1 d 1 h"]


def test_an_iteration_line_has_the_means_of_its_interval(capsys):
    config = parse_config(words(f"{RAMP} --log-interval 3 --log-throughput"))
    console = Console(config.logging, config.train_iters, forecast_for(config))
    # Each sample is 3 TFLOP of work, so the 12 samples in 9 seconds make 4 TFLOP/s.
    console.write(make_record(1, loss=2.0, batch_size=2, step_seconds=6.0, tflops=1.0))
    console.write(make_record(2, loss=math.inf, skipped=True, step_seconds=2.0, tflops=6.0))
    console.write(make_record(3, loss=4.0, batch_size=6, step_seconds=1.0, tflops=18.0, mfu=0.9))
    line, _progress = capsys.readouterr().out.splitlines()
    fields = {" ".join(field.split()) for field in line.split("|")}
    assert fields >= {
        "elapsed time per iteration (ms): 3000.0",
        "throughput per GPU (TFLOP/s/GPU): 4.0",
        "MFU: 20.0%",
        "lm loss: 3.000000E+00",
        "number of skipped iterations: 1",
        "number of nan iterations: 1",
    }
