"""Schedules and loss scaling, against megatron-core's own."""

import dataclasses
import types

import pytest
import torch

from megasel.cli.main import main
from megasel.config.notices import flag_notices
from megasel.config.reading import parse_config
from megasel.config.schedules import ScheduleStart
from megasel.errors import UserError
from megasel.runspec.learning_rate import LearningRate, new_schedule
from megasel.training.progress import Progress
from tests.checkpoint.runs import MOCK, train
from tests.steps import PP2, TINY, Case, take_steps

RUN = "--lr 3e-4 --min-lr 2e-5 --micro-batch-size 4 --train-iters 50 "
DECOUPLED = "--decoupled-lr 9e-4 --decoupled-min-lr 0"
WSD = "WSD --lr-wsd-decay-iters 10 --lr-wsd-decay-style "
STYLES = ["constant", "linear", "cosine", "inverse-square-root"]
STYLES += [WSD + shape for shape in ("exponential", "linear", "cosine", "minus_sqrt")]
# flags: (warm-up, end of the decay), in samples
LENGTHS = {
    "": (0, 200),
    "--lr-warmup-iters 5 --lr-decay-iters 40": (20, 160),
    "--lr-warmup-fraction 0.1 --lr-decay-samples 150": (15, 150),
    "--lr-warmup-samples 18 --lr-warmup-init 0.0": (18, 200),
    # WSD's final decay then begins within the warm-up.
    "--lr-warmup-iters 4 --lr-decay-iters 10": (16, 40),
    "--lr-warmup-iters 6 --lr-warmup-init 1e-4": (24, 200),
}


def rate_of(config):
    return LearningRate(new_schedule(config))


def begun_at_30(kind, flags):
    """With 50 iterations to go. Overflows have cost the run 8 of its 120 samples."""
    config = parse_config(f"{flags} --train-iters 80".split())
    config = dataclasses.replace(config, resumed_iterations=30, resumed_samples=120)
    schedule = new_schedule(config, ScheduleStart(kind, 30, 120, 112, 1e-4, 5e-4))
    return LearningRate(schedule)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_schedules_are_megatrons(style, lengths):
    megatron = pytest.importorskip("megatron.core.optimizer_param_scheduler")
    line = f"{RUN} {lengths} --lr-decay-style {style} {DECOUPLED}"
    config, rewarmed = parse_config(line.split()), begun_at_30("rewarm", line)
    group, tables, flags = {}, {"max_lr": 9e-4, "min_lr": 0.0}, config.optimizer
    theirs = megatron.OptimizerParamScheduler(
        types.SimpleNamespace(param_groups=[group, tables]),
        *(1e-4 if "1e-4" in lengths else 0.0, 3e-4, 2e-5, *LENGTHS[lengths], flags.lr_decay_style),
        *(0.0, 0.0, 200, "constant"),
        wsd_decay_steps=40,
        lr_wsd_decay_style=flags.lr_wsd_decay_style,
    )
    for samples in range(0, 200, 4):
        assert rate_of(config).at(samples) == pytest.approx(group["lr"], rel=1e-12)
        assert rate_of(config).decoupled_at(samples) == pytest.approx(tables["lr"], rel=1e-12)
        assert rewarmed.at(112 + samples) == pytest.approx(group["lr"], rel=1e-12)
        assert rewarmed.decoupled_at(112 + samples) == pytest.approx(tables["lr"], rel=1e-12)
        theirs.step(4)


@pytest.mark.parametrize("style", STYLES)
def test_an_anneal_is_megatrons_final_decay_from_the_current_rates(style):
    megatron = pytest.importorskip("megatron.core.optimizer_param_scheduler")
    unused = "--lr-warmup-iters 5 --lr-decay-iters 40"
    rate = begun_at_30("anneal", f"{RUN} {unused} --lr-decay-style {style} {DECOUPLED}")
    shape = "linear" if style in ("constant", "inverse-square-root") else style.split()[-1]
    group, tables = {}, {"max_lr": 5e-4, "min_lr": 0.0}
    theirs = megatron.OptimizerParamScheduler(
        types.SimpleNamespace(param_groups=[group, tables]),
        *(0.0, 1e-4, 2e-5, 0, 200, "WSD", 0.0, 0.0, 200, "constant"),
        wsd_decay_steps=200,
        lr_wsd_decay_style=shape,
    )
    for samples in range(112, 312, 4):
        assert rate.at(samples) == pytest.approx(group["lr"], rel=1e-12)
        assert rate.decoupled_at(samples) == pytest.approx(tables["lr"], rel=1e-12)
        theirs.step(4)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("warmup", ["--lr-warmup-iters 10", "--lr-warmup-fraction 0.25"])
@pytest.mark.parametrize("end", ["--train-iters 40", "--train-iters 50 --lr-decay-iters 40"])
@pytest.mark.parametrize(
    "growth",
    [
        "--rampup-batch-size 4 4 300 --global-batch-size 16",
        "--step-batch-size-schedule 0:4,2560:8,32000:16",
    ],
)
def test_lengths_in_iterations_follow_a_growing_batch(style, warmup, end, growth):
    config = parse_config(f"{RUN} {end} {growth} {warmup} --lr-decay-style {style}".split())
    consumed = [0]
    for _ in range(50):
        consumed.append(consumed[-1] + config.batch_sizes.at(consumed[-1]))
    assert consumed[31] - consumed[30] < consumed[40] - consumed[39]
    schedule = new_schedule(config)
    start = consumed[30 if "WSD" in style else 10]
    assert (schedule.warmup_end, schedule.decay_start) == (consumed[10], start)
    assert schedule.decay_end == consumed[40]


@pytest.mark.parametrize("start", [None, ScheduleStart("rewarm", 5, 20, 20, 1e-4, None)])
def test_a_schedule_that_begins_in_a_ramp_counts_the_iterations_from_there(start):
    """Without a `start`, that of a new optimizer. The batch has 4 samples up to iteration 10."""
    flags = f"{RUN} --step-batch-size-schedule 0:4,5120:8 --lr-warmup-iters 7 --lr-decay-iters 20"
    config = parse_config(f"{flags} --lr-decay-style {WSD} linear".split())
    config = dataclasses.replace(config, resumed_iterations=5, resumed_samples=20)
    schedule = new_schedule(config, start)
    assert (schedule.warmup_end, schedule.decay_start, schedule.decay_end) == (36, 60, 140)


def test_the_decoupled_rate_moves_the_word_tables_and_nothing_else():
    flags = f"{TINY} --num-layers 2 --seq-length 8 --lr 1e-3 {PP2}"
    for model in ("", "--untie-embeddings-and-output-weights"):
        changes = ("", "--lr 4e-3", "--decoupled-lr 4e-3")
        low, high, mixed = take_steps(2, [Case(f"{flags} {model} {c}", steps=1) for c in changes])
        for name, weight in mixed.weights.items():
            same, other = (high, low) if name in ("words.weight", "output.weight") else (low, high)
            assert torch.equal(weight, same.weights[name]), name
            assert not torch.equal(weight, other.weights[name]), name


@pytest.mark.quick
def test_the_decoupled_rate_is_logged_and_ends_at_the_min_lr_by_default():
    run = train(f"{MOCK} --train-iters 4 --lr-decay-iters 3 --min-lr 1e-3 --decoupled-lr 0.04")
    assert run.column("decoupled_lr") == pytest.approx([0, 0.02, 0.04, 1e-3])
    assert "decoupled learning rate: 1.000000E-03" in run.output
    with pytest.raises(UserError, match="give a lower --decoupled-min-lr"):
        parse_config(f"{RUN} --decoupled-lr 1e-5".split())
    (notice,) = flag_notices(parse_config(["--decoupled-min-lr", "0"]))
    assert "no effect without --decoupled-lr" in notice


def test_a_warm_up_longer_than_the_schedule_is_refused(capsys):
    flags = f"{RUN} --lr-warmup-iters 51 --mock-data --vocab-size 64 --num-layers 1".split()
    with pytest.raises(UserError, match="lower --lr-warmup-iters"):
        rate_of(parse_config(flags))
    assert main(["plan", "--hardware", "H100", *flags]) == 0
    assert "training would stop: the learning rate's warm-up" in capsys.readouterr().err


def test_a_run_that_ends_in_its_warm_up_is_told_so():
    flags = f"{MOCK} --train-iters 1 --lr-decay-iters 4 --lr-warmup-iters "
    assert "never reaches --lr" in train(flags + "2").output
    assert "never reaches --lr" not in train(flags + "1").output


@pytest.mark.quick
def test_the_rate_has_not_run_out_while_the_word_tables_learn():
    flags = f"{RUN} --min-lr 0 --decoupled-lr 1e-3 --decoupled-min-lr "
    assert rate_of(parse_config((flags + "0").split())).has_run_out(200)
    assert not rate_of(parse_config((flags + "1e-4").split())).has_run_out(200)


@pytest.mark.quick
def test_the_loss_scale_halves_after_its_hysteresis_and_doubles_after_its_window():
    flags = "--fp16 --initial-loss-scale 8 --min-loss-scale 2 --loss-scale-window 2"
    precision = parse_config(flags.split()).precision
    progress, scales = Progress.at_start(precision), []
    for outcome in "!.!!!...!!":
        progress.adjust_loss_scale(precision, overflowed=outcome == "!")
        scales.append(progress.loss_scale)
    assert scales == [8, 8, 4, 2, 2, 2, 4, 4, 4, 2]
