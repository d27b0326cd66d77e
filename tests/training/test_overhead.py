"""What an iteration does not need the host or the other ranks for. Counts, not times."""

import gc
import importlib
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from megasel.data.sampling.samples import MockSamples
from megasel.errors import UserError
from megasel.parallel.mesh import Mesh
from megasel.recompute.plan import LayerPlan
from megasel.recompute.store import Handle
from megasel.reporting.metrics_file import MetricsFile
from megasel.training.trainer import Trainer
from tests.ranks import pretrain
from tests.steps import PP2, SHARDED, TINY, Case, reader_for, with_trainers

SHORT = TINY + "--seq-length 8 --micro-batch-size 1 "
WATCHED = [(FSDPParamGroup, "pre_forward"), (Handle, "unpack"), (dist, "all_reduce")]


def counting(owner, name, counts):
    original = getattr(owner, name)
    return patch.object(
        owner, name, lambda *args, **more: counts.update([name]) or original(*args, **more)
    )


def calls_by_iteration(trainer, _case):
    iterations = [Counter(), Counter()]
    with reader_for(trainer) as reader:
        for counts in iterations:
            with ExitStack() as stack:
                for owner, name in WATCHED:
                    stack.enter_context(counting(owner, name, counts))
                trainer.step(reader.read(0))
    return iterations


def test_fsdp_runs_once_per_iteration_and_tiny_layers_share_its_collectives():
    flags = SHORT + "--bf16 --num-layers 6 "
    cases = [flags + more for more in ("", "--global-batch-size 16", "--hidden-size 64")]
    few, many, wider = (ranks[0][1] for ranks in with_trainers(2, calls_by_iteration, cases))
    assert few == many
    # Buckets of three layers, or of one; and one for the embedding and the head.
    assert (few["all_reduce"], wider["all_reduce"]) == (2 + 1, 6 + 1)
    assert wider["pre_forward"] == 6 + 1


def test_only_ops_that_read_a_dropped_tensor_have_hooks():
    one_op = Case(SHORT, [LayerPlan.of(["mlp.act"])] + [LayerPlan()] * 3)
    (plain,), (planned,) = with_trainers(1, calls_by_iteration, [SHORT, one_op])
    assert plain[0]["unpack"] > 100, "a plan's first iteration counts all that is kept"
    assert plain[1]["unpack"] == 0
    # In each of 8 microbatches: the activation's input, and its output in mlp.fc2.
    assert planned[1]["unpack"] == 8 * 2


def print_gathers():
    importlib.import_module("tests.frozen_heap").undo()
    counts = Counter()
    for name in ("gather_numbers", "gather", "broadcast"):
        counting(Mesh, name, counts).start()

    def step(trainer, batch, original=Trainer.step):
        print(f"before {trainer.progress.iteration + 1}: {counts.total()}, {gc.get_freeze_count()}")
        counts.clear()
        return original(trainer, batch)

    Trainer.step = step


def test_between_log_lines_an_iteration_has_one_world_wide_collective(tmp_path):
    flags = f"{SHORT} {PP2} {SHARDED} --train-iters 7 --log-interval 4 --exit-signal-handler"
    flags += f" --save {tmp_path} --save-interval 100 --async-save"
    run = pretrain(flags, 4, prepare=print_gathers)
    lines = [line.split(": ")[1] for line in run.outputs[3].splitlines()]
    gathers, frozen = zip(*(map(int, line.split(", ")) for line in lines), strict=True)
    # Iteration 4 also gathers its own measurements, and whether they could be written.
    assert gathers[1:] == (1, 1, 1, 3, 1, 1)
    assert frozen[0] == 0
    assert min(frozen[1:]) > 10_000
    assert run.column("iteration") == [1, 2, 3, 4, 5, 6, 7]
    assert [row["iteration"] for row in run.metrics if "peak_bytes" in row] == [2]


def fail(owner, name, when, error):
    original = getattr(owner, name)

    def method(self, argument):
        if when(argument):
            raise error
        return original(self, argument)

    setattr(owner, name, method)


def break_the_disk():
    fail(MetricsFile, "write", lambda record: record.iteration == 3, OSError(28, "No space left"))


def break_a_sample():
    fail(MockSamples, "__getitem__", partial(int.__eq__, 25), UserError("sample 25 is damaged"))


def break_the_loss():
    def update(trainer, loss, norm, original=Trainer.update):
        return original(trainer, float("nan") if trainer.progress.iteration == 3 else loss, norm)

    Trainer.update = update


@pytest.mark.parametrize(
    ("fault", "message", "rows"),
    [
        (break_the_disk, "No space left", 2),
        (break_a_sample, "sample 25 is damaged", 3),
        (break_the_loss, "iteration 4 is not finite", 3),
    ],
)
def test_a_failure_between_log_lines_stops_every_rank_and_loses_no_row(fault, message, rows):
    run = pretrain(SHORT + "--train-iters 9", 2, check=False, prepare=fault)
    assert run.statuses == [2, 2]
    assert all(message in output for output in run.outputs)
    assert len(run.metrics) == rows
