"""Timing ops on this machine, by a clock that the test sets."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from megasel.config.reading import parse_config
from megasel.costs.machine import Machine
from megasel.planning.target import Target
from megasel.recompute import stopwatch
from tests.steps import TINY


def test_a_machine_that_slows_down_does_not_slow_the_layouts_timed_later(monkeypatch):
    def layer_seconds(target, micro_batch_size, tick):
        monkeypatch.setattr(
            stopwatch, "time", SimpleNamespace(perf_counter=count(0, tick).__next__)
        )
        config = parse_config(f"{TINY} --micro-batch-size {micro_batch_size}".split())
        return target.timed(config).layers[0].forward_seconds

    target = Target(
        vocab_size=64,
        hardware=None,
        device=torch.device("cpu"),
        machine=Machine(flops=1e11, memory_bandwidth=1e10, update_bandwidth=1e9),
        usable_bytes=1 << 30,
        device_bytes=1 << 30,
        peak_flops=1e11,
        times_ops=True,
    )
    first = layer_seconds(target, 1, tick=1)
    assert first > 0
    assert layer_seconds(target, 2, tick=3) == pytest.approx(first)
    # The control: a target that has timed nothing yet takes the slow clock as it is.
    assert layer_seconds(replace(target), 2, tick=3) == pytest.approx(3 * first)
