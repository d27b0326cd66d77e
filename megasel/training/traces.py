"""--profile: a trace of torch's profiler for each chosen iteration and rank.

Each iteration has a profiler of its own. Only one can run at a time, and on the CPU the memory
meter must stop it to read the iteration's peak.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from megasel.reporting.reporter import Reporter
from megasel.training.setup import Run


class Traces:
    """Every rank makes the same calls."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._reporter, self._flags = run, reporter, run.config.profile
        self._iterations = self._flags.iterations
        remaining = range(run.trainer.progress.iteration + 1, run.config.train_iters + 1)
        for notice in self._flags.notices(remaining, run.mesh.world.size):
            reporter.notice(notice)

    def tracing(self, iteration: int) -> AbstractContextManager[None]:
        """To go around one measured step."""
        return self._tracing(iteration) if iteration in self._iterations else nullcontext()

    @contextmanager
    def _tracing(self, iteration: int) -> Iterator[None]:
        run, rank, ranks = self._run, self._run.mesh.world.rank, self._flags.profile_ranks
        # A default folder is named by the leader's clock.
        folder = run.mesh.broadcast(self._reporter.traces_dir) / f"iter_{iteration:07d}"
        profiler = self._new_profiler() if rank in ranks or not ranks else None
        run.meter.profiler, run.trainer.recompute.labels_ops = profiler, profiler is not None
        try:
            yield
        finally:
            run.meter.profiler, run.trainer.recompute.labels_ops = None, False
        # Waiting for all also keeps one rank's writing out of another's next trace.
        problems = run.mesh.gather(profiler and _write(profiler, folder / f"rank-{rank}.json.gz"))
        if problem := next(filter(None, problems), None):
            self._reporter.warn(f"{problem}; training goes on without this trace")
        elif not ranks or min(ranks) < run.mesh.world.size:
            self._reporter.say(f"traced iteration {iteration} to {folder}")

    def _new_profiler(self) -> profile:
        is_cuda = self._run.mesh.device.type == "cuda"
        return profile(
            activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * is_cuda,
            record_shapes=self._flags.pytorch_profiler_collect_shapes,
            with_stack=self._flags.pytorch_profiler_collect_callstack,
            profile_memory=not is_cuda,  # For the meter.
        )


def _write(profiler: profile, path: Path) -> str | None:
    """Returns what went wrong, if anything."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None
