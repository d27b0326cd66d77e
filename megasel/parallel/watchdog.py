"""Saying which ranks a stalled job is waiting for.

Each rank has a thread that watches its training thread. When that stands still, the watching
thread opens a roll call, and every rank answers with where it is. Roll calls go through the job's
key-value store, which still works when collectives hang. Training itself does nothing for this.

Roll calls are numbered from 0. A rank that times out opens one more, the last call, so that its
error can name the ranks that it waited for.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist

from megasel.config.launch import Launch
from megasel.torch_private import world_collectives

# How often the watching threads wake up.
TICK_SECONDS = 1.0
# How long the training thread must stand still before its rank opens a roll call.
QUIET_SECONDS = 10.0
# How long the ranks have to answer a roll call.
ANSWER_SECONDS = 4.0

# A thread that stands still in one of these modules is waiting for other ranks.
WAITING_MODULES = (
    "torch.distributed.",
    "megasel.parallel.group.",
    "megasel.parallel.joining.",
    "megasel.pipeline.transfers.",
)
# A rank answers with this if it is waiting for others, and else with the function it is busy in.
WAITING = ""
LAST_CALL = "last"

# A message names at most this many runs of consecutive ranks, and this many busy functions.
NAMED_RANGES = 16
NAMED_PLACES = 3


class RollCall:
    """One rank's side of the roll calls. Any rank may open a call, and each answers it once.

    Answering takes a rank the same few requests in a job of any size.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size

    def is_open(self, call: str) -> bool:
        """Return whether any rank has opened this call."""
        return self._store.check([f"{call}/callers"])

    def open(self, call: str) -> bool:
        """Open the call, and return whether this rank was the first to."""
        return self._store.add(f"{call}/callers", 1) == 1

    def answer(self, call: str, place: str) -> None:
        """Answer with WAITING, or with the function in which this rank is busy."""
        line = json.dumps([self._rank, place]) + "\n"
        self._store.append(f"{call}/answers", line)  # type: ignore[attr-defined]
        self._store.add(f"{call}/count", 1)

    def collect(self, call: str, deadline: float) -> dict[int, str] | None:
        """Return the answers by rank, or None while some are missing and there is time left.

        This rank must have answered first, since reading would block if nobody had.
        """
        answer_count = self._store.add(f"{call}/count", 0)
        if answer_count < self._world_size and time.monotonic() < deadline:
            return None
        lines = self._store.get(f"{call}/answers").splitlines()
        return dict(json.loads(line) for line in lines)


def describe_awaited(answers: Mapping[int, str], world_size: int) -> str | None:
    """Describe the ranks that hold the job up, or return None if none does.

    Those are the ranks that did not answer. If all did, they are the busy ones, provided that some
    other rank is waiting.
    """
    silent = [rank for rank in range(world_size) if rank not in answers]
    if silent:
        return f"{name_ranks(silent)}, which did not answer"

    ranks_by_place = defaultdict(list)
    for rank, place in answers.items():
        ranks_by_place[place].append(rank)
    waiting = ranks_by_place.pop(WAITING, [])
    if not waiting or not ranks_by_place:
        return None

    # The rarest places come first, since one rank that is stuck can stall many.
    places = sorted(ranks_by_place, key=lambda place: len(ranks_by_place[place]))
    descriptions = [
        f"{name_ranks(ranks_by_place[place])}, busy in {place}" for place in places[:NAMED_PLACES]
    ]
    others = [rank for place in places[NAMED_PLACES:] for rank in ranks_by_place[place]]
    if others:
        descriptions.append(name_ranks(others))
    return ", and ".join(descriptions)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return a short name for these ranks, such as `rank 3` or `ranks 0, 8-15`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])

    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:NAMED_RANGES]]
    text = ", ".join(names)
    unnamed = sum(len(run) for run in runs[NAMED_RANGES:])
    if unnamed:
        text += f" and {unnamed} more"
    return f"ranks {text}" if len(ordered) > 1 else f"rank {text}"


class _Frame(NamedTuple):
    """A line on the training thread's stack."""

    module: str
    function: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.module}.{self.function}"


class _Position(NamedTuple):
    """How far the training thread has come. A real frame would keep its tensors alive."""

    code_id: int
    instruction: int
    # Every iteration has a collective of all ranks, so waits in different iterations differ.
    world_collectives: int


class _TrainingThread:
    """Looks at the thread that made this object, from another thread."""

    def __init__(self, device: torch.device) -> None:
        self._id = threading.get_ident()
        self._device = device

    def position(self) -> _Position:
        """Return a value that changes whenever the thread moves on."""
        frame = sys._current_frames()[self._id]
        return _Position(id(frame.f_code), frame.f_lasti, world_collectives())

    def stack(self) -> tuple[_Frame, ...]:
        """Return the thread's stack, innermost frame first."""
        frames = traceback.walk_stack(sys._current_frames()[self._id])
        return tuple(
            _Frame(frame.f_globals.get("__name__", ""), frame.f_code.co_name, line)
            for frame, line in frames
        )

    def place(self) -> str:
        """Return WAITING if it waits for other ranks, and else its innermost megasel function."""
        stack = self.stack()
        if stack[0].place.startswith(WAITING_MODULES) or self._has_queued_work():
            return WAITING
        own_frames = [frame for frame in stack if frame.module.startswith("megasel.")]
        return (own_frames or stack)[0].place

    def _has_queued_work(self) -> bool:
        """Return whether the rank's GPU has yet to finish what it was given.

        Under NCCL it is the GPU that waits for other ranks, and the stack does not show that. The
        thread goes on until it reads a value, or until the GPU's queue is full, wherever that is.
        The GPU of a rank that holds the job up has run out of work.
        """
        return self._device.type == "cuda" and not torch.cuda.default_stream(self._device).query()


class _StallDetector:
    """Decides when the training thread has stood still for long enough to open a roll call.

    Each call doubles the patience with the same stack, so a wait that recurs is reported rarely.
    """

    def __init__(self, thread: _TrainingThread) -> None:
        self._thread = thread
        self._position: _Position | None = None
        self._still_since = time.monotonic()
        # The stack is read only once the thread has stood still for a while, and is else empty.
        self._stack: tuple[_Frame, ...] = ()
        self._calls_by_stack: Counter[tuple[_Frame, ...]] = Counter()

    def is_stalled(self) -> bool:
        """Look at the thread again, and return whether a roll call is due."""
        now = time.monotonic()
        position = self._thread.position()
        if position != self._position:
            self._position = position
            self._still_since = now
        still_seconds = now - self._still_since
        self._stack = self._thread.stack() if still_seconds > QUIET_SECONDS / 2 else ()
        return still_seconds > QUIET_SECONDS * 2 ** self._calls_by_stack[self._stack]

    def note_roll_call(self) -> None:
        """Start waiting afresh, after a call that any rank has opened."""
        if self._stack:
            self._calls_by_stack[self._stack] += 1
        self._still_since = time.monotonic()


class _PendingReport(NamedTuple):
    """A roll call whose answers this rank is to report."""

    call: str
    deadline: float
    # How many collectives of all ranks this rank had started when it answered.
    world_collectives: int

    def is_outdated(self) -> bool:
        """Return whether all ranks have been through a collective since, so the wait is over."""
        return world_collectives() > self.world_collectives + 1


class Watchdog:
    """Watches the thread that makes it. In a job of one rank it does nothing."""

    def __init__(self, launch: Launch, device: torch.device) -> None:
        self._launch = launch
        self._training_thread = _TrainingThread(device)
        self._roll_call_thread: threading.Thread | None = None
        # Training has ended or failed.
        self._stopped = threading.Event()
        # Nobody will ask for a verdict any more.
        self._closed = threading.Event()
        self._has_timed_out = False
        # The ranks that the last call found to hold the job up.
        self._verdict: str | None = None
        self._last_store_contact = time.monotonic()

        # One rank of each node reports a store that hangs. Rank 0 cannot, since it holds the store.
        if launch.rank == 1 or (launch.rank > 0 and launch.local_rank == 0):
            threading.Thread(target=self._watch_store, name="megasel-store", daemon=True).start()

    def connect(self, store: dist.Store) -> None:
        """Start taking part in roll calls, which go through `store`."""
        if self._launch.world_size > 1:
            self._roll_call_thread = threading.Thread(
                target=self._take_part, args=(store,), name="megasel-watchdog", daemon=True
            )
            self._roll_call_thread.start()

    def blame(self, has_timed_out: bool) -> str | None:
        """After a wait has failed, describe the ranks that this rank or another timed out on."""
        if self._roll_call_thread is None:
            never_reached_store = has_timed_out and self._launch.rank > 0
            return self._describe_store_host() if never_reached_store else None
        self._has_timed_out = has_timed_out
        self._stopped.set()
        self._roll_call_thread.join(2 * ANSWER_SECONDS)
        if self._roll_call_thread.is_alive():
            # Only a request to the store can take so long.
            return self._describe_store_host()
        return self._verdict

    def close(self) -> None:
        """Stop the watching threads."""
        self._closed.set()
        self._stopped.set()
        if self._roll_call_thread:
            self._roll_call_thread.join(ANSWER_SECONDS)

    def _describe_store_host(self) -> str:
        _, _, address = (self._launch.rendezvous or "").partition("://")
        address = address or f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        return f"rank 0, which did not answer at {address}"

    def _watch_store(self) -> None:
        """Report a store that hangs. This needs its own thread, since a request never returns."""
        # It counts ticks and not time, since no request is made while another thread holds the GIL.
        silent_ticks = 0
        known_contact = self._last_store_contact
        while not self._closed.wait(TICK_SECONDS):
            contact = self._last_store_contact
            silent_ticks = silent_ticks + 1 if contact == known_contact else 0
            known_contact = contact
            if silent_ticks == round(QUIET_SECONDS / TICK_SECONDS):
                _notice(f"rank {self._launch.rank} is waiting for {self._describe_store_host()}")

    def _take_part(self, store: dist.Store) -> None:
        """Answer roll calls until training stops, and hold the last call if a rank timed out."""
        # A store that is gone has ended with rank 0, and the next collective reports that.
        with suppress(RuntimeError):
            # The training thread may be waiting on the store's first connection.
            connection = store.clone()  # type: ignore[attr-defined]
            roll_call = RollCall(connection, self._launch.rank, self._launch.world_size)
            answered_last_call = self._answer_calls(roll_call)
            if self._closed.is_set():
                return
            if self._has_timed_out or roll_call.is_open(LAST_CALL):
                self._verdict = self._hold_last_call(roll_call, answered_last_call)

    def _answer_calls(self, roll_call: RollCall) -> bool:
        """Open, answer and report calls until training stops.

        Return whether this rank has answered the last call.
        """
        number = 0
        # Calls that are open already were held before this rank joined.
        while roll_call.is_open(str(number)):
            number += 1
        stalls = _StallDetector(self._training_thread)
        pending: _PendingReport | None = None
        answered_last_call = False

        while not self._stopped.wait(TICK_SECONDS):
            self._last_store_contact = time.monotonic()
            call = str(number)
            is_caller = stalls.is_stalled() and roll_call.open(call)
            if roll_call.is_open(call):
                roll_call.answer(call, self._place())
                if is_caller or self._launch.rank == 0:
                    deadline = time.monotonic() + ANSWER_SECONDS
                    pending = _PendingReport(call, deadline, world_collectives())
                stalls.note_roll_call()
                number += 1

            if not answered_last_call and roll_call.is_open(LAST_CALL):
                roll_call.answer(LAST_CALL, self._place())
                answered_last_call = True

            # Ranks that have timed out answer only the last call, and would pass for silent.
            if pending and (answered_last_call or pending.is_outdated()):
                pending = None
            if pending:
                answers = roll_call.collect(pending.call, pending.deadline)
                if answers:
                    self._report(answers)
                    pending = None
        return answered_last_call

    def _hold_last_call(self, roll_call: RollCall, has_answered: bool) -> str | None:
        """Ask all ranks once more, and describe those that held the job up."""
        roll_call.open(LAST_CALL)
        if not has_answered:
            roll_call.answer(LAST_CALL, WAITING)
        deadline = time.monotonic() + ANSWER_SECONDS
        answers = roll_call.collect(LAST_CALL, deadline)
        while not answers:
            time.sleep(TICK_SECONDS / 4)
            answers = roll_call.collect(LAST_CALL, deadline)
        # Whatever this rank answered earlier, it has since failed in a wait.
        answers[self._launch.rank] = WAITING
        return describe_awaited(answers, self._launch.world_size)

    def _place(self) -> str:
        """Return this rank's answer to a roll call."""
        place = self._training_thread.place()
        return WAITING if self._stopped.is_set() else place

    def _report(self, answers: dict[int, str]) -> None:
        """Print whom the job waits for. That is for rank 0 to do, unless it did not answer."""
        ranks = describe_awaited(answers, self._launch.world_size)
        is_reporter = self._launch.rank == 0 or 0 not in answers
        if ranks and is_reporter and not self._stopped.is_set():
            _notice(f"the job is waiting for {ranks}")


def _notice(text: str) -> None:
    print(f"notice: {text}", file=sys.stderr, flush=True)
