"""Flags for saving, resuming and stopping early."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megasel.config.flag import flag


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints."""

    save: str | None = flag(
        None, "Folder for checkpoints. A run saves when it ends or exits early.", metavar="DIR"
    )
    load: str | None = flag(
        None,
        "Resume from the newest complete checkpoint in this folder, or from this iter_* folder. "
        "The checkpoint supplies the model, the tokenizer and the flags that you leave out. If "
        "this is also the --save folder and holds no checkpoint, a new run starts.",
        metavar="DIR",
    )
    ckpt_step: int | None = flag(
        None, "Load this iteration from --load, instead of the newest.", at_least=0
    )
    save_interval: int | None = flag(None, "Iterations between checkpoints.", at_least=1)
    keep_last_checkpoints: int | None = flag(
        None, "After each save, keep only this many checkpoints. Default: all.", at_least=1
    )
    async_save: bool = flag(False, "Copy the state to host memory, and write it while training.")
    no_save_optim: bool = flag(
        False,
        "Leave Adam's moments out. Such a checkpoint can be exported, but its run can resume only "
        "with a new optimizer.",
    )
    finetune: bool = flag(False, "Load only the weights, and start a new run at iteration 0.")
    no_load_optim: bool = flag(
        False, "Resume, but start Adam, the learning-rate schedule and the loss scale anew."
    )
    no_load_rng: bool = flag(False, "Accepted for Megatron's scripts. No RNG state is stored.")
    exit_on_missing_checkpoint: bool = flag(False, "Fail if --load holds no checkpoint.")
    use_checkpoint_args: bool = flag(
        False, "Accepted for Megatron's scripts. --load always fills in the model's flags."
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False,
        "Take the learning-rate schedule and weight decay from the checkpoint, not the flags.",
    )
    override_opt_param_scheduler: bool = flag(
        False,
        "Use the defaults, not the checkpoint's values, for the learning-rate and weight-decay "
        "flags that you leave out. Only --lr still comes from the checkpoint.",
    )
    new_lr_schedule: Literal["rewarm", "anneal"] | None = flag(
        None,
        "Start a new learning-rate schedule at the loaded iteration, and keep Adam's moments. "
        "rewarm follows the --lr flags from there. anneal decays the current rate to --min-lr.",
    )

    @property
    def keeps_schedule(self) -> bool:
        """Whether the checkpoint's learning-rate schedule overrules the flags.

        As in Megatron, the schedule is loaded only together with the optimizer.
        """
        return self.use_checkpoint_opt_param_scheduler and not (self.finetune or self.no_load_optim)

    def problems(self) -> Iterator[str]:
        if self.exit_on_missing_checkpoint and not self.load:
            yield "--exit-on-missing-checkpoint needs --load"
        if self.use_checkpoint_args and not self.load:
            yield "--use-checkpoint-args needs --load"
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            yield (
                "--override-opt-param-scheduler contradicts --use-checkpoint-opt-param-scheduler; "
                "keep one"
            )
        if self.new_lr_schedule:
            yield from self._new_schedule_problems()
        for name, path in {"--save": self.save, "--load": self.load}.items():
            if path and "://" in path:
                yield f"{name} {path} is a URL; give a folder on a mounted file system"

    def _new_schedule_problems(self) -> Iterator[str]:
        if not self.load:
            yield "--new-lr-schedule needs --load"
        if self.finetune or self.no_load_optim:
            other = "--finetune" if self.finetune else "--no-load-optim"
            yield f"--new-lr-schedule keeps Adam's moments, and {other} drops them; keep one"
        if self.use_checkpoint_opt_param_scheduler:
            yield (
                "--new-lr-schedule and --use-checkpoint-opt-param-scheduler exclude each other; "
                "keep one"
            )


@dataclass(frozen=True)
class ExitConfig:
    """Saving and exiting early."""

    exit_interval: int | None = flag(
        None, "Exit after an iteration that is a multiple of this.", at_least=1
    )
    exit_duration_in_mins: float | None = flag(None, "Exit after this many minutes.", above=0)
    exit_signal_handler: bool = flag(False, "Exit when any rank gets SIGTERM or SIGUSR1.")
    exit_on_file: str | None = flag(None, "Exit once this file exists.", metavar="FILE")
    requeue_file: str | None = flag(
        None,
        "Write this file after the last save, if the run exits because of the duration, a signal "
        "or --exit-on-file. It tells a job script that the run is unfinished.",
        metavar="FILE",
    )
