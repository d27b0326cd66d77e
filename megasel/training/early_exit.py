"""Reasons to exit before the last iteration, on which all ranks agree at the same one."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from megasel.config.checkpoint import ExitConfig
from megasel.errors import UserError
from megasel.parallel.poll import Poll

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class EarlyExit:
    """Made first of all, so that its clock and its handlers cover the start of the run too."""

    def __init__(self, flags: ExitConfig) -> None:
        self._flags, self._start = flags, time.monotonic()
        self._signal = 0
        self._previous_handlers: dict[int, Any] = {}
        # Whether something outside the run ended it, so that it should be started again.
        self._is_interrupted = False
        if flags.exit_signal_handler:
            if threading.current_thread() is not threading.main_thread():
                raise UserError("--exit-signal-handler works only if the main thread trains")
            self._previous_handlers = {each: signal.signal(each, self._note) for each in SIGNALS}

    def _note(self, number: int, _frame: object) -> None:
        self._signal = number

    def take_part(self, poll: Poll, is_leader: bool) -> None:
        """Share this rank's reasons in every poll."""
        file, minutes = self._flags.exit_on_file, self._flags.exit_duration_in_mins

        def answer() -> list[float]:
            # Unlike Path.exists, this raises nothing, so it cannot part the leader from the rest.
            has_file = bool(file and is_leader and os.access(Path(file), os.F_OK))
            is_late = bool(minutes and time.monotonic() - self._start > 60 * minutes)
            return [self._signal, has_file, is_late]

        self._question = poll.ask(answer)

    def reason(self, iteration: int) -> str | None:
        """Why to exit after `iteration`, if at all, as of the latest poll."""
        if reason := self._interruption():
            self._is_interrupted = True
            return reason
        interval = self._flags.exit_interval
        return f"--exit-interval {interval}" if interval and iteration % interval == 0 else None

    def _interruption(self) -> str | None:
        file, minutes = self._flags.exit_on_file, self._flags.exit_duration_in_mins
        assert self._question.answers is not None
        table = self._question.answers.reshape(-1, 3)
        number, any_file, any_late = table.amax(0).tolist()
        if number:
            return f"{signal.Signals(int(number)).name} on rank {int(table[:, 0].argmax())}"
        if any_file:
            return f"{file} exists"
        return f"--exit-duration-in-mins {minutes:g}" if any_late else None

    def ask_for_requeue(self, reason: str) -> None:
        """On the leader, once the checkpoint is published."""
        if not (self._is_interrupted and self._flags.requeue_file):
            return
        path = Path(self._flags.requeue_file)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(reason + "\n")
        except OSError as error:
            raise UserError(
                f"cannot write --requeue-file {path}: {error.strerror}; the checkpoint is saved, "
                "so submit the job again yourself"
            ) from None

    def close(self) -> None:
        # Launchers repeat a signal, and the repeat must not turn a clean exit into a kill.
        for number, previous in self._previous_handlers.items():
            signal.signal(number, signal.SIG_IGN if self._is_interrupted else previous)
