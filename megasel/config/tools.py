"""Flags for other tools: Weights & Biases and torch's profiler."""

from collections.abc import Iterator
from dataclasses import dataclass

from megasel.config.flag import flag


@dataclass(frozen=True)
class WandbConfig:
    """Weights & Biases."""

    DETAILS = ("wandb_exp_name", "wandb_entity", "wandb_run_id", "wandb_save_dir")

    wandb_project: str | None = flag(
        None, "Log TensorBoard's scalars to this W&B project too.", free_text=True
    )
    wandb_exp_name: str | None = flag(
        None, "The run's name there. Default: W&B chooses one.", free_text=True
    )
    wandb_entity: str | None = flag(None, "The user or team that owns it.", free_text=True)
    wandb_run_id: str | None = flag(
        None, "The W&B run to go on in. Default: a resumed run's own.", free_text=True
    )
    wandb_save_dir: str | None = flag(
        None,
        "Where W&B makes its folder, wandb/. Default: --save, or else TensorBoard's folder.",
        metavar="DIR",
        free_text=True,
    )


@dataclass(frozen=True)
class ProfileConfig:
    """Profiling."""

    DETAILS = (
        "profile_step_start",
        "profile_step_end",
        "profile_ranks",
        "pytorch_profiler_collect_shapes",
        "pytorch_profiler_collect_callstack",
    )

    profile: bool = flag(False, "Write torch profiler traces beside TensorBoard's folder.")
    profile_step_start: int = flag(10, "Start tracing after this iteration.", at_least=0)
    profile_step_end: int = flag(12, "The last iteration to trace.", at_least=0)
    profile_ranks: tuple[int, ...] = flag((), "The ranks to trace. Default: all.", at_least=0)
    pytorch_profiler_collect_shapes: bool = flag(False, "Record the shapes of tensors.")
    pytorch_profiler_collect_callstack: bool = flag(False, "Record Python's call stacks.")

    @property
    def iterations(self) -> range:
        """Those to trace."""
        return range(self.profile_step_start + 1, self.profile_step_end + 1 if self.profile else 0)

    def notices(self, remaining: range, world_size: int) -> Iterator[str]:
        """`remaining` has the iterations that this job trains."""
        own = self.iterations
        if self.profile and max(own.start, remaining.start) >= min(own.stop, remaining.stop):
            yield (
                "--profile traces nothing: this job trains no iteration after "
                f"--profile-step-start {self.profile_step_start} and up to "
                f"--profile-step-end {self.profile_step_end}"
            )
        if self.profile and (absent := [r for r in self.profile_ranks if r >= world_size]):
            yield f"--profile-ranks: this job has no rank {', '.join(map(str, absent))}"
