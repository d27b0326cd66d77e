"""--profile, which writes a trace of torch's profiler for each chosen iteration and rank.

Each iteration has a profiler of its own. Only one profiler can run at a time, and on the CPU the
memory meter must stop it to read the iteration's peak.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from megasel.reporting.reporter import Reporter
from megasel.training.setup import Run


class Traces:
    """Traces the iterations that --profile chooses. Every rank must make the same calls."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run = run
        self._reporter = reporter
        self._flags = run.config.profile
        self._iterations = self._flags.iterations
        remaining = range(run.trainer.progress.iteration + 1, run.config.train_iters + 1)
        for notice in self._flags.notices(remaining, run.mesh.world.size):
            reporter.notice(notice)

    def tracing(self, iteration: int) -> AbstractContextManager[None]:
        """Return a context that traces the measured step inside it, if `iteration` is chosen."""
        return self._tracing(iteration) if iteration in self._iterations else nullcontext()

    @contextmanager
    def _tracing(self, iteration: int) -> Iterator[None]:
        mesh = self._run.mesh
        rank = mesh.world.rank
        # A default folder is named by the time, so all ranks take the leader's.
        folder = mesh.broadcast(self._reporter.traces_dir) / f"iter_{iteration:07d}"
        traced_ranks = self._flags.profile_ranks or range(mesh.world.size)
        profiler = self._new_profiler() if rank in traced_ranks else None

        self._attach(profiler)
        try:
            yield
        finally:
            self._attach(None)

        own_problem = None
        if profiler is not None:
            own_problem = _write_trace(profiler, folder / f"rank-{rank}.json.gz")
        # Waiting for all ranks also keeps one rank's writing out of another's next trace.
        problems = [problem for problem in mesh.gather(own_problem) if problem]
        if problems:
            self._reporter.warn(f"{problems[0]}; training goes on without this trace")
        elif min(traced_ranks) < mesh.world.size:  # --profile-ranks may name only absent ranks.
            self._reporter.say(f"traced iteration {iteration} to {folder}")

    def _attach(self, profiler: profile | None) -> None:
        """Have the memory meter run `profiler` around the step, and label the ops in its trace."""
        self._run.meter.profiler = profiler
        self._run.trainer.recompute.labels_ops = profiler is not None

    def _new_profiler(self) -> profile:
        is_cuda = self._run.mesh.device.type == "cuda"
        activities = [ProfilerActivity.CPU]
        if is_cuda:
            activities.append(ProfilerActivity.CUDA)
        return profile(
            activities=activities,
            record_shapes=self._flags.pytorch_profiler_collect_shapes,
            with_stack=self._flags.pytorch_profiler_collect_callstack,
            # On the CPU, the memory meter reads the allocations from this profiler.
            profile_memory=not is_cuda,
        )


def _write_trace(profiler: profile, path: Path) -> str | None:
    """Write the trace, and return what went wrong, if anything."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None
