"""Overflows, the memory that a rank holds, and running out of it."""

import math
import os
from contextlib import closing

import pytest
import torch

from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.parallel.joining import process_group
from megasel.training.trainer import Trainer
from tests.ranks import on_ranks, pretrain, words
from tests.steps import (
    PP2,
    SELECTIVE,
    SHARDED,
    TINY,
    TP2,
    build_trainer,
    reader_for,
    with_trainers,
)


def step_with_one_bad_gradient(trainer, _case):
    """(the step's result or error, whether this rank's weights changed)"""
    before = [weight.local.clone() for weight in trainer.weights]
    if trainer.mesh.world.rank == 1:
        layer = next(iter(trainer.chunks[0].layers.values()))
        layer.qkv.register_forward_hook(
            lambda _module, _inputs, output: output.register_hook(lambda g: g * math.inf) and None
        )
    with reader_for(trainer) as reader:
        try:
            outcome = trainer.step(reader.read(0)).skipped, trainer.progress.loss_scale
        except UserError as error:
            outcome = str(error)
    return outcome, not all(map(torch.equal, before, (w.local for w in trainer.weights)))


def test_one_ranks_overflow_is_skipped_by_all_in_fp16_and_stops_all_otherwise():
    flags = TINY + PP2 + SHARDED
    fp16 = flags + "--fp16 --hysteresis 1 --initial-loss-scale "
    cases = [fp16 + "64", flags, flags + "--bf16", fp16 + "1"]
    skipped, *stopped = with_trainers(4, step_with_one_bad_gradient, cases)
    assert skipped == (((True, 32), False),) * 4
    for message, has_changed in (rank for case in stopped for rank in case):
        assert message.startswith("iteration 1 is not finite")
        assert not has_changed


def test_fp16_finds_its_scale_and_then_learns():
    flags = TINY + "--num-layers 1 --seq-length 16 --fp16 --train-iters 40 --lr 0.01"
    rows = pretrain(flags).metrics
    trained = [row for row in rows if not row["skipped"]]
    assert (rows[0]["loss_scale"], rows[0]["skipped"], rows[0]["grad_norm"]) == (2**32, True, None)
    assert trained[0]["lr"] == 0.01
    assert trained[-1]["loss"] < trained[0]["loss"] - 0.3


def held_and_start_up_peak(all_flags):
    launch, sizes = detect_launch(os.environ), []
    configs = [parse_config(words(flags), launch.world_size) for flags in all_flags]
    with process_group(configs[0], launch) as device:
        for config in configs:
            with closing(MemoryMeter(device)) as meter:
                with meter.record() as start_up:
                    trainer = build_trainer(config, device)
                with reader_for(trainer) as reader:
                    trainer.step(reader.read(0))
                sizes.append((meter.live_bytes(), start_up.peak_bytes))
                del trainer, reader
    return sizes


def test_a_rank_holds_only_its_share_from_the_start():
    flags = TINY + SELECTIVE + "--hidden-size 128 --seq-length 8 "
    (((whole, _),),) = on_ranks(1, held_and_start_up_peak, [flags])
    layouts = {"": 1, SHARDED: 4, SHARDED + "--bf16": 4, TP2 + SHARDED: 4, TP2 + PP2: 4}
    for sizes in on_ranks(4, held_and_start_up_peak, [flags + layout for layout in layouts]):
        for parts, (held, start_up_peak) in zip(layouts.values(), sizes, strict=True):
            assert held == pytest.approx(whole / parts, rel=0.04)
            # Master weights and two moments; the whole weights alone would be a third of `whole`.
            assert start_up_peak < 1.06 * whole / parts


def allocate_too_much():
    Trainer.step = lambda *_: torch.empty(1 << 50, dtype=torch.uint8)


def test_running_out_of_memory_says_what_would_help():
    run = pretrain(TINY, check=False, prepare=allocate_too_much)
    assert run.statuses == [2]
    for words_ in ("ran out of memory", "--memory-budget auto", "--micro-batch-size 1 ("):
        assert words_ in run.output
    assert "Traceback" not in run.output
