"""A rank that waits says for whom, and a time-out names the ranks that did not answer."""

import ctypes
import importlib
import io
import math
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock, patch

import psutil
import pytest
import torch
import torch.distributed as dist

from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.errors import UserError
from megasel.parallel import watchdog
from megasel.parallel.joining import process_group
from megasel.parallel.watchdog import WAITING, RollCall, describe_awaited
from megasel.torch_private import world_collectives
from tests.ranks import on_ranks, words


def hurry():
    watchdog.TICK_SECONDS, watchdog.QUIET_SECONDS, watchdog.ANSWER_SECONDS = 0.05, 0.5, 1.0
    sys.stderr = io.StringIO()


def joined(minutes):
    launch = detect_launch(os.environ)
    flags = f"--distributed-backend gloo --distributed-timeout-minutes {minutes}"
    return process_group(parse_config(words(flags), launch.world_size), launch)


def until(condition):
    while not condition():
        time.sleep(0.02)


def once_said(text, path):
    """Make the file when this rank has printed `text`."""

    def watch():
        until(lambda: text in sys.stderr.getvalue())
        Path(path).touch()

    threading.Thread(target=watch, daemon=True).start()


def late_and_then_slow(late):
    """Rank `late` goes on only after another has named it."""
    hurry()
    is_late = int(os.environ["RANK"]) == late
    once_said(f"waiting for rank {late}, which did not answer", "missed")
    once_said(f"waiting for rank 1, busy in {__name__}.until", "awaited")
    until(lambda: not is_late or Path("missed").exists())
    with joined(1):
        until(lambda: dist.get_rank() != 1 or Path("awaited").exists())
        dist.barrier()
    return sys.stderr.getvalue()


def test_a_late_rank_and_a_slow_one_are_named_while_the_others_wait():
    first, *_ = on_ranks(3, late_and_then_slow, 2, timeout=60)
    assert "notice: the job is waiting for rank 2, which did not answer" in first
    _, second = on_ranks(2, late_and_then_slow, 0, timeout=60)
    assert "notice: rank 1 is waiting for rank 0, which did not answer at 127.0.0.1:" in second


def hang_in_a_parallel_layer():
    """Rank 1 blocks in a call that a function of `megasel.parallel` makes, as a kernel might."""
    hurry()
    with joined(1):
        dist.barrier()
        sys.stderr = io.StringIO()
        once_said("waiting for rank 1, busy in megasel.parallel.linear", "named")
        layer = {"__name__": "megasel.parallel.linear", "Path": Path, "time": time}
        if dist.get_rank() == 1:
            exec("while not Path('named').exists(): time.sleep(0.02)", layer)
        dist.barrier()
    return sys.stderr.getvalue()


def test_a_rank_that_hangs_in_a_parallel_layer_does_not_pass_for_waiting():
    said, _ = on_ranks(2, hang_in_a_parallel_layer, timeout=60)
    assert "the job is waiting for rank 1, busy in megasel.parallel.linear" in said


def healthy():
    """Rank 0 spends nearly all its time waiting, and later rank 1 holds the GIL."""
    hurry()
    # On a busy machine one rank starts late, and would rightly be named.
    Path(f"started-{os.environ['RANK']}").touch()
    until(lambda: len(list(Path().glob("started-*"))) == 2)
    with joined(1):
        dist.barrier()
        sys.stderr = io.StringIO()
        for _ in range(20):
            time.sleep(0.08 * dist.get_rank())
            dist.all_reduce(torch.ones(1))
        in_steps = sys.stderr.getvalue()
        ctypes.PyDLL(None).sleep(dist.get_rank())
        time.sleep(0.2)
        dist.barrier()
        return in_steps, sys.stderr.getvalue(), world_collectives()


def test_steps_that_move_are_no_wait_and_a_busy_rank_does_not_blame_the_store():
    (in_steps, _, count), (_, busy, _) = on_ranks(2, healthy, timeout=60)
    assert in_steps == ""
    assert "waiting for rank 0" not in busy
    assert count >= 20


def late_by_little():
    """Rank 1 misses the roll call, but the job moves on before the call's time is up."""
    hurry()
    watchdog.ANSWER_SECONDS, opened, open_call = 3.0, Path("opened"), RollCall.open

    def open_and_tell(roll, call):
        is_first = open_call(roll, call)
        opened.touch()
        return is_first

    with patch.object(RollCall, "open", open_and_tell):
        until(lambda: os.environ["RANK"] == "0" or opened.exists())
        with joined(1):
            sys.stderr = io.StringIO()
            for _ in range(70):
                dist.all_reduce(torch.ones(1))
                time.sleep(0.05)
            return sys.stderr.getvalue()


def test_a_wait_that_has_ended_is_not_reported():
    assert on_ranks(2, late_by_little, timeout=60) == ["", ""]


def stopped(victim):
    hurry()
    try:
        with joined(1):
            pids = [None, None]
            dist.all_gather_object(pids, os.getpid())
            if dist.get_rank() == victim:
                os.kill(os.getpid(), signal.SIGSTOP)
                raise UserError("woken")
            until(lambda: psutil.Process(pids[victim]).status() == psutil.STATUS_STOPPED)
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            dist.all_gather_object(pids.copy(), None)
    except UserError as error:
        os.kill(pids[victim], signal.SIGCONT)
        until(lambda: not any(t.name == "megasel-watchdog" for t in threading.enumerate()))
        return str(error)


def test_a_time_out_names_the_stopped_rank_even_if_it_holds_the_store():
    for victim in (0, 1):
        message = on_ranks(2, stopped, victim, timeout=60)[1 - victim]
        assert f"timed out waiting for rank {victim}, which did not answer" in message


def test_a_roll_call_of_1024_ranks_costs_each_the_same_few_requests():
    requests = []
    for size in (4, 1024):
        store = Mock(wraps=dist.HashStore())
        for rank in range(size):
            RollCall(store, rank, size).answer("call", "reading" if rank == 3 else WAITING)
        answers = RollCall(store, 0, size).collect("call", deadline=math.inf)
        assert describe_awaited(answers, size) == "rank 3, busy in reading"
        requests.append(len(store.method_calls) - 2 * size)
    assert requests == [2, 2]


def test_the_modules_that_count_as_waiting_exist():
    """They are only strings, which a module's new name would silently leave behind."""
    for prefix in watchdog.WAITING_MODULES:
        importlib.import_module(prefix.removesuffix("."))


@pytest.mark.quick
def test_ranks_are_named_briefly_and_only_if_some_wait():
    answers = dict.fromkeys(set(range(1024)) - {5, *range(8, 16)}, WAITING)
    assert describe_awaited(answers, 1024) == "ranks 5, 8-15, which did not answer"
    assert "30 and 496 more" in describe_awaited(dict.fromkeys(range(1, 1024, 2), WAITING), 1024)
    assert describe_awaited({0: "compiling", 1: "compiling"}, 2) is None
    assert describe_awaited({0: WAITING, 1: WAITING}, 2) is None
