"""The measured cost of recomputation, on a clock that only the replays move by much."""

import re
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import call, patch

import pytest
import torch

from megasel.recompute.stopwatch import Stopwatch
from megasel.recompute.store import FunctionRecipe
from tests.checkpoint.runs import MOCK, train

REPLAY_SECONDS = 100


def test_the_cost_is_that_of_the_replays_and_other_iterations_run_no_clock():
    kinds = []

    def run(recipe, original=FunctionRecipe.run):
        kinds.append(type(recipe))
        return original(recipe)

    def slow_replays():
        stack = ExitStack()
        stack.enter_context(patch.object(FunctionRecipe, "run", run))
        clock = SimpleNamespace(perf_counter=lambda: time.time() + REPLAY_SECONDS * len(kinds))
        for module in ("recompute.stopwatch", "training.measurement"):
            stack.enter_context(patch(f"megasel.{module}.time", clock))
        return stack

    flags = MOCK + "--recompute-granularity full --log-memory-interval 4"
    finished = train(flags, slow_replays)
    replays = len(kinds) // 8
    assert replays > 10
    # Those after the timelines of iterations 2 and 4.
    timed = [row["iteration"] for row in finished.metrics if "recompute_seconds" in row]
    assert timed == [3, 5]
    assert kinds.count(FunctionRecipe) == 6 * replays
    for (seconds,) in finished.column("recompute_seconds"):
        assert seconds == pytest.approx(replays * REPLAY_SECONDS, abs=REPLAY_SECONDS / 2)
    line = r"measured: recomputation took ([\d.,]+) s of a .* \(100\.0%\), in 2 timed iterations"
    assert float(re.search(line, finished.output)[1]) == pytest.approx(seconds, rel=0.01)
    assert "measured: " not in train(MOCK + "--train-iters 3").output


def test_on_cuda_a_lap_only_records_two_events():
    with (
        patch("torch.cuda.Event") as event,
        patch("torch.cuda.current_stream") as stream,
        patch("torch.cuda.synchronize") as synchronize,
        patch("megasel.recompute.stopwatch.keep_gpu_busy") as keep_busy,
    ):
        assert Stopwatch(torch.device("cuda"), head_start=False).time("replay", lambda: 7) == 7
    assert event.return_value.method_calls == 2 * [call.record(stream.return_value)]
    stream.assert_called_once_with(torch.device("cuda"))
    synchronize.assert_not_called()
    keep_busy.assert_not_called()
