"""The reasons to exit before the last iteration, and how all ranks agree on one.

A signal, a file or the clock may reach one rank before the others. So each rank only notes what it
sees, and all ranks decide by what the iteration's gather has brought from all of them.
"""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from megasel.config.checkpoint import ExitConfig
from megasel.errors import UserError
from megasel.parallel.step_gather import GatheredField, StepGather

EXIT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class EarlyExit:
    """Decides when a job exits under the --exit-* flags.

    Make it before anything else, so that its clock and its signal handlers cover the set-up too.
    """

    def __init__(self, flags: ExitConfig) -> None:
        self._flags = flags
        self._started = time.monotonic()
        self._received_signal = 0
        self._previous_handlers: dict[int, Any] = {}
        # This is set if something outside the run ends the job, which should then be started again.
        self._is_interrupted = False
        self._reasons: GatheredField | None = None
        if flags.exit_signal_handler:
            if threading.current_thread() is not threading.main_thread():
                raise UserError("--exit-signal-handler works only if the main thread trains")
            for number in EXIT_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _frame: object) -> None:
        self._received_signal = number

    def share_reasons(self, step_gather: StepGather, is_leader: bool) -> None:
        """Send this rank's reasons to exit with every iteration's gather from now on."""
        file = self._flags.exit_on_file
        minutes = self._flags.exit_duration_in_mins

        def own_reasons() -> list[float]:
            # Unlike Path.exists, os.access never raises, so the leader cannot miss the gather.
            has_file = bool(file and is_leader and os.access(Path(file), os.F_OK))
            is_late = bool(minutes and time.monotonic() - self._started > 60 * minutes)
            return [self._received_signal, has_file, is_late]

        self._reasons = step_gather.add_field(own_reasons)

    def reason(self, iteration: int) -> str | None:
        """Return why the job should exit after `iteration`, as of the latest gather, or None."""
        interruption = self._interruption()
        if interruption:
            self._is_interrupted = True
            return interruption
        interval = self._flags.exit_interval
        if interval and iteration % interval == 0:
            return f"--exit-interval {interval}"
        return None

    def _interruption(self) -> str | None:
        """Return the signal, file or time limit that any rank has seen, or None."""
        assert self._reasons is not None, "`share_reasons` must come first"
        assert self._reasons.by_rank is not None
        by_rank = self._reasons.by_rank.flatten(end_dim=-2)
        signals, has_file, is_late = by_rank.unbind(-1)
        if signals.any():
            rank = int(signals.argmax())
            return f"{signal.Signals(int(signals[rank])).name} on rank {rank}"
        if has_file.any():
            return f"{self._flags.exit_on_file} exists"
        if is_late.any():
            return f"--exit-duration-in-mins {self._flags.exit_duration_in_mins:g}"
        return None

    def ask_for_requeue(self, reason: str) -> None:
        """Write --requeue-file after an interruption. Call this on the leader, after the save."""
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
        """Restore the signal handlers, or ignore the signals if the job was interrupted."""
        # Launchers repeat a signal, and the repeat must not turn a clean exit into a kill.
        for number, previous in self._previous_handlers.items():
            signal.signal(number, signal.SIG_IGN if self._is_interrupted else previous)
