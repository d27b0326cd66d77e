"""Batch-size ramps and schedules, against megatron-core's calculator and against counting."""

import contextlib
import dataclasses
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megasel.config.notices import flag_notices
from megasel.config.reading import parse_config
from megasel.config.schedules import BatchSizes, BatchStep, parse_ramp, parse_token_schedule
from megasel.errors import UserError

STEPS = "--step-batch-size-schedule "
GPT3 = "0:16 2.4B:320 4.8B:624 7.2B:928 9.6B:1232 12B:1536"


def parse(flags, ranks=1):
    return parse_config(f"--micro-batch-size 2 --seq-length 8 {flags}".split(), ranks)


@pytest.mark.parametrize("decrease", [False, True])
def test_a_ramp_is_megatrons(decrease):
    megatron = pytest.importorskip("megatron.core.num_microbatches_calculator")
    draw = random.Random(0)
    for _ in range(200):
        start, step = (draw.randint(4, 12) if decrease else 4 * draw.randint(1, 3) for _ in "ab")
        final, samples = start + step * draw.randint(1, 15), draw.randint(1, 400)
        config = parse(
            f"--global-batch-size {final} --rampup-batch-size {start} {step} {samples} "
            f"--train-samples 700 --decrease-batch-size-if-needed {decrease}",
            ranks=2,
        )
        theirs = megatron.RampupBatchsizeNumMicroBatchesCalculator(
            final, 2, 2, decrease, 1, start, step, samples
        )
        sizes = []
        for consumed in range(701):
            theirs.update(consumed, consistency_check=True)
            sizes.append(4 * theirs.get())
        assert list(map(config.batch_sizes.at, range(701))) == sizes
        consumed = iterations = 0
        while consumed + sizes[consumed] <= 700:
            consumed, iterations = consumed + sizes[consumed], iterations + 1
        assert (config.train_iters, config.train_samples) == (iterations, 700)


@given(
    st.dictionaries(st.integers(1, 90), st.integers(1, 30), max_size=6),
    st.integers(0, 100),
    st.integers(0, 200),
)
def test_leaps_equal_counting_batch_by_batch(steps, start, limit):
    sizes = BatchSizes(tuple(map(BatchStep._make, [(0, 3), *sorted(steps.items())])))
    ends = [start]
    for _ in range(200):
        ends.append(ends[-1] + [size for at, size in sizes.steps if at <= ends[-1]][-1])
    assert [sizes.after(start, count) for count in range(201)] == ends
    assert sizes.batches_within(start, limit) == sum(end <= limit for end in ends[1:])


@pytest.mark.quick
def test_a_schedule_counts_tokens_and_completes_its_last_batch():
    config = parse(f"{STEPS} 0.1k:8,0:2 50:4 --train-samples 31")
    assert config.batch_sizes.steps == ((0, 2), (6, 4), (12, 8))
    # 2 2 2 4 4 8 8 8
    assert (config.train_iters, config.train_samples, config.global_batch_size) == (8, 38, 8)
    assert parse(f"{STEPS} 0:8 400:2 --train-iters 5").train_samples == 40


def test_runs_of_real_length_take_no_time():
    start = time.process_time()
    flags = f"--rampup-batch-size 16 16 {10**12} --global-batch-size 8192 --train-samples {10**13}"
    by_step = sum(10**12 / 511 / size for size in range(16, 8192, 16))
    assert parse(flags).train_iters == pytest.approx(by_step + 9 * 10**12 / 8192, abs=512)
    assert time.process_time() - start < 1


def test_the_end_of_a_changed_run_is_the_same_from_every_later_checkpoint():
    config = parse("--global-batch-size 8 --rampup-batch-size 2 2 60 --train-iters 30")
    offsets, consumed = set(), 25  # These flags would have consumed 10.
    for iteration in range(5, 30):
        resumed = dataclasses.replace(
            config, resumed_iterations=iteration, resumed_samples=consumed
        )
        offsets.add((resumed.sample_offset, resumed.train_samples))
        consumed += config.batch_sizes.at(consumed)
    assert offsets == {(consumed - config.batch_sizes.after(0, 30), 240 + min(offsets)[0])}
    assert config.sample_offset == 0 < min(offsets)[0]


def test_megatrons_175b_example_gives_the_batch_size_twice():
    flags = f"{STEPS} {GPT3} --global-batch-size 1536 --seq-length 2048"
    assert parse(flags).batch_sizes.steps[:2] == ((0, 16), (1_171_875, 320))


def test_a_size_that_a_resumed_run_may_be_past_is_only_a_notice():
    config = parse("--global-batch-size 8 --rampup-batch-size 2 2 30 --load run", ranks=2)
    assert config.microbatch_counts == [1, 2]
    assert "the --rampup-batch-size size 6 must be a multiple" in " ".join(flag_notices(config))
    assert not dataclasses.replace(config, resumed_samples=30).batch_size_problems()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rampup-batch-size 4 4", "three whole numbers"),
        ("--rampup-batch-size 4 0 100", "above 0"),
        ("--rampup-batch-size 8 4 100", "does not arrive at --global-batch-size 4"),
        ("--rampup-batch-size 4 8 100 --global-batch-size 16", "4 plus a multiple of 8"),
        ("--rampup-batch-size 4 2 100 --global-batch-size 8", "size 6 must be a multiple of"),
        ("--rampup-batch-size 4 4 100 --global-batch-size 80000", "take larger ones"),
        ("--rampup-batch-size 4 4 100 --global-batch-size 8 --train-samples 3", "batch, 4"),
        (f"--rampup-batch-size 4 4 100 {STEPS} 0:4", "exclude each other"),
        (f"{STEPS} 0:4 1K:8 --global-batch-size 16", "ends at 8, not at --global-batch-size 16"),
        (f"{STEPS} 1K:8", "must start at 0 tokens"),
        (f"{STEPS} 0:4 0:8", "two sizes for one threshold"),
        (f"{STEPS} 0:4 1G:8", "pairs of TOKENS:SIZE"),
        (f"{STEPS} 0:4 1K:0", "each from 1"),
        (f"{STEPS} 0:1M 1K:4", "microbatches per rank"),
        (f"{STEPS} 0:2 1K:4 --decrease-batch-size-if-needed", "size 2 must be a multiple of"),
        (
            f"{STEPS} 0:10 1K:12 --pipeline-model-parallel-size 2 "
            "--num-layers-per-virtual-pipeline-stage 1",
            "cannot divide 5 microbatches",
        ),
    ],
)
def test_mistakes_name_their_cause(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags, ranks=2)


@given(st.lists(st.sampled_from([*"019:,. -_eKT", "0:4 ", "inf", "nan", "9" * 30]), max_size=9))
def test_any_text_gives_sound_steps_or_a_value_error(pieces):
    text = "".join(pieces)
    for steps_of in (
        parse_token_schedule,
        lambda text: (ramp := parse_ramp(text)).steps(sum(ramp[:2])),
    ):
        with contextlib.suppress(ValueError):
            sizes = BatchSizes(tuple(map(BatchStep._make, steps_of(text))))
            assert sizes.after(0, 2) >= 2
            assert sizes.steps[0][0] == 0
