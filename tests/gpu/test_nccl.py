"""Ranks over NCCL: their calls match up, they give one rank's run, and one that hangs is named."""

import io
import json
import os
import sys
from collections import defaultdict
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.device.kernels import Kernels
from megasel.parallel.joining import process_group
from tests.gpu.shapes import GPU
from tests.parallel.test_watchdog import hurry, once_said, until
from tests.ranks import on_ranks, words
from tests.steps import (
    CP2,
    INTERLEAVED,
    LLAMA,
    PACKED,
    PIECES,
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    ZERO2,
    ZERO3,
    ZERO_BUBBLE,
    Case,
    V,
    reader_for,
    take_steps,
    with_trainers,
)

pytestmark = pytest.mark.gpu

MODEL = TINY + "--num-layers 8 --hidden-size 64 --bf16 --distributed-backend nccl "
FULL = " --recompute-granularity full "
PP4 = " --pipeline-model-parallel-size 4 "
LAYOUTS = [
    PP2 + ZERO3 + FULL,
    PP2 + V + SHARDED + FULL,
    INTERLEAVED + ZERO2 + FULL,
    PP4 + V + FULL,
    PP4 + ZERO_BUBBLE + FULL,
    PP4 + "--pipeline-schedule auto" + FULL,
    PP4 + "--num-layers-per-virtual-pipeline-stage 1",
    TP2 + SP + PP2 + ZERO_BUBBLE + FULL,
    TP2 + SP + CP2 + LLAMA + PACKED + FULL,
    CP2 + ZERO3 + PIECES + FULL,
    "--grad-reduce-in-bf16",
]


class Call(NamedTuple):
    """A line of the null GPU's log. `size`, `rank` and `peer` count within the communicator."""

    call: str
    communicator: str
    size: int
    rank: int
    peer: int
    count: int
    dtype: int

    @property
    def meeting(self):
        """What the calls that complete each other have in common, and their number."""
        ends = {"send": (self.rank, self.peer), "receive": (self.peer, self.rank)}.get(self.call)
        in_common = self.communicator, ends or self.call, self.count, self.dtype
        return in_common, 2 if ends else self.size


def posted(calls):
    """The indices of the calls that a rank waits in. `calls` has the next one last.

    An uneven all-to-all shows as sends and receives on one communicator, which run together.
    """
    first_by_direction = {}
    for index in reversed(range(len(calls))):
        call = calls[index]
        if call.call not in ("send", "receive") or call.communicator != calls[-1].communicator:
            break
        first_by_direction.setdefault((call.call, call.peer), index)
    return first_by_direction.values() or [len(calls) - 1]


def stuck_calls(calls_by_rank):
    """Where the ranks would stop if each call blocked until its peers had made theirs.

    NCCL asks for no more than that order, whatever streams the calls are on.
    """
    remaining = [calls[::-1] for calls in calls_by_rank]
    while True:
        arrived = defaultdict(list)
        for calls in filter(None, remaining):
            for index in posted(calls):
                arrived[calls[index].meeting].append((index, calls))
        complete = [ranks for (_, size), ranks in arrived.items() if len(ranks) == size]
        if not complete:
            return [calls[-1] for calls in remaining if calls]
        for index, calls in sorted(chain(*complete), key=lambda entry: -entry[0]):
            del calls[index]


def uncompiled():
    return Kernels("cuda")


def train_and_evaluate(trainer, _case):
    with reader_for(trainer) as reader:
        for _ in range(2):
            trainer.step(reader.read(trainer.progress.consumed_samples))
        trainer.evaluate([reader.read(0)])


@pytest.mark.null_gpu
def test_every_layouts_calls_match_up_even_if_each_blocks(tmp_path):
    cases = [Case(f"{MODEL} --global-batch-size 16 {each}", kernels=uncompiled) for each in LAYOUTS]
    environment = {"NULL_GPU_NCCL_LOG": str(tmp_path)}
    with_trainers(4, train_and_evaluate, cases, environment=environment, timeout=500)
    logs = [(tmp_path / f"{rank}.jsonl").read_text().splitlines() for rank in range(4)]
    calls = [[Call(**json.loads(line)) for line in log] for log in logs]
    kinds = {"init", "all_gather", "all_reduce", "reduce_scatter", "send", "receive"}
    assert all(kinds <= {each.call for each in own} for own in calls)
    assert stuck_calls(calls) == []

    # The control: one rank makes a gather before the reduction that precedes it.
    names = [each.call for each in calls[0]]
    at = list(pairwise(names)).index(("all_reduce", "all_gather"))
    calls[0][at : at + 2] = calls[0][at + 1], calls[0][at]
    assert stuck_calls(calls)


def on_any_gpus(ranks):
    """Each rank's environment. With too few GPUs, all ranks take turns on the first.

    NCCL refuses two ranks on one GPU of one node. So each then poses as a node of its own, and they
    talk through sockets on the loopback address.
    """
    if torch.cuda.device_count() >= ranks:
        return None
    shared = {"LOCAL_RANK": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    return lambda rank: shared | {"NCCL_HOSTID": f"node-{rank}"}


def gradient_error(steps, reference):
    """The largest relative error of any weight's gradient."""
    return max(
        ((steps.gradients[name] - gradient).norm() / gradient.norm()).item()
        for name, gradient in reference.gradients.items()
    )


def assert_is_the_same_run(steps, reference):
    """To the rounding of bf16."""
    assert steps.losses == pytest.approx(reference.losses, rel=2e-3)
    assert steps.grad_norms == pytest.approx(reference.grad_norms, rel=2e-2)
    assert gradient_error(steps, reference) < 0.03


@pytest.mark.real_gpu
def test_every_layout_gives_one_ranks_run():
    flags = f"{MODEL} --global-batch-size 16 --attention-dropout 0 "
    alone = [flags, flags + LLAMA + PACKED, flags + "--hidden-dropout 0.11"]
    gpt, llama, other_masks = take_steps(1, [Case(each, kernels=uncompiled) for each in alone])
    cases = [Case(flags + layout, kernels=uncompiled) for layout in LAYOUTS]
    in_parallel = take_steps(4, cases, environment=on_any_gpus(4), timeout=500)
    for layout, steps in zip(LAYOUTS, in_parallel, strict=True):
        assert_is_the_same_run(steps, llama if LLAMA in layout else gpt)
    assert gradient_error(other_masks, gpt) > 0.03


@pytest.mark.real_gpu
def test_layouts_agree_with_compiled_kernels_and_a_plan():
    flags = GPU + "--bf16 --attention-dropout 0" + SELECTIVE
    (alone,) = take_steps(1, [flags])
    cases = [flags + layout for layout in (TP2 + SP, PP2, INTERLEAVED, SHARDED)]
    for steps in take_steps(2, cases, environment=on_any_gpus(2)):
        assert_is_the_same_run(steps, alone)


@pytest.mark.real_gpu
def test_replicated_weights_stay_equal_with_compiled_norms():
    """`take_steps` fails if two ranks' copies of a weight differ."""
    case = Case(GPU + LLAMA + TP2 + "--bf16 --lr 0.01", steps=5)
    (steps,) = take_steps(2, [case], environment=on_any_gpus(2))
    assert steps.losses[-1] < steps.losses[0]


def hang_on_rank_one():
    """Rank 1 stands still until rank 0, which is reading a sum from its GPU, has named it."""
    hurry()
    launch = detect_launch(os.environ)
    with process_group(parse_config(words(MODEL), launch.world_size), launch) as device:
        loss = torch.ones((), device=device)
        dist.all_reduce(loss)  # The first call connects the ranks, and holds the host.
        loss.item()
        sys.stderr = io.StringIO()
        once_said("waiting for rank 1, busy in", "named")
        until(lambda: launch.rank == 0 or Path("named").exists())
        dist.all_reduce(loss)
        loss.item()
    return sys.stderr.getvalue()


def test_a_rank_that_hangs_is_named_while_the_others_wait_for_their_gpus():
    said, _ = on_ranks(2, hang_on_rank_one, environment=on_any_gpus(2), timeout=90)
    assert "notice: the job is waiting for rank 1, busy in" in said
    assert "rank 0" not in said
