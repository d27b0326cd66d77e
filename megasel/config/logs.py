"""Flags for what a run reports: the console, TensorBoard, Weights & Biases and profiler traces."""

from collections.abc import Iterator
from dataclasses import dataclass

from megasel.config.flag import flag


@dataclass(frozen=True)
class LoggingConfig:
    """Logging."""

    log_interval: int = flag(100, "Iterations between console lines.", at_least=1)
    log_throughput: bool = flag(
        False, "Add TFLOP/s per rank to the console lines, and MFU on known GPUs."
    )
    log_params_norm: bool = flag(False, "Log the norm of all weights after each step.")
    log_num_zeros_in_grad: bool = flag(False, "Log how many of the gradient's elements are 0.")
    moe_per_layer_logging: bool = flag(False, "Also log each layer's balancing losses and z-loss.")
    log_world_size_to_tensorboard: bool = flag(False, "Write the number of ranks to TensorBoard.")
    log_memory_to_tensorboard: bool = flag(
        False, "On the CPU, measure memory for every TensorBoard point. A GPU always does."
    )
    log_memory_interval: int = flag(
        100,
        "Iterations between memory timelines. On the CPU without --memory-budget, peaks are "
        "measured this often too. The second iteration is always measured.",
        at_least=1,
    )
    metrics_file: str | None = flag(None, "Write a JSON line per iteration.", metavar="FILE")
    tensorboard_dir: str | None = flag(
        None,
        "Folder for TensorBoard. Default: tensorboard/ under --save, or else a new one in runs/.",
        metavar="DIR",
    )
    tensorboard_log_interval: int = flag(1, "Iterations between TensorBoard points.", at_least=1)


@dataclass(frozen=True)
class WandbConfig:
    """Weights & Biases."""

    # These have no effect without --wandb-project.
    DEPENDENT_FIELDS = ("wandb_exp_name", "wandb_entity", "wandb_run_id", "wandb_save_dir")

    wandb_project: str | None = flag(
        None, "Log TensorBoard's scalars to this W&B project too.", free_text=True
    )
    wandb_exp_name: str | None = flag(
        None, "The run's name in W&B. Default: W&B chooses one.", free_text=True
    )
    wandb_entity: str | None = flag(None, "The user or team that owns the project.", free_text=True)
    wandb_run_id: str | None = flag(
        None, "The W&B run to continue. Default: the one that a resumed run had.", free_text=True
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

    # These have no effect without --profile.
    DEPENDENT_FIELDS = (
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
        """The iterations to trace. The range is empty without --profile."""
        stop = self.profile_step_end + 1 if self.profile else 0
        return range(self.profile_step_start + 1, stop)

    def notices(self, remaining: range, world_size: int) -> Iterator[str]:
        """Warn of traces that a job which trains the iterations `remaining` will never write."""
        if not self.profile:
            return
        traced = self.iterations
        overlap = range(max(traced.start, remaining.start), min(traced.stop, remaining.stop))
        if not overlap:
            yield (
                "--profile traces nothing: this job trains no iteration after "
                f"--profile-step-start {self.profile_step_start} and up to "
                f"--profile-step-end {self.profile_step_end}"
            )
        absent_ranks = [str(rank) for rank in self.profile_ranks if rank >= world_size]
        if absent_ranks:
            yield f"--profile-ranks: this job has no rank {', '.join(absent_ranks)}"
