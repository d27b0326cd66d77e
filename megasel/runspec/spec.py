"""`RunSpec`, the whole description of a run, and `resolve`, the one place that makes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from megasel.checkpoint.manifest import GIVEN, Manifest
from megasel.checkpoint.stored_flags import flags_as_stored, words_of
from megasel.config.data import TokenizerConfig
from megasel.config.flag import as_typed
from megasel.config.run import Config
from megasel.config.schedules import RateSchedule
from megasel.runspec.learning_rate import new_schedule
from megasel.runspec.resume import (
    inherit_model,
    inherit_run_flags,
    resumed_lr_schedule,
    with_resume_position,
    with_saved_scheduler,
)
from megasel.runspec.start import StartState
from megasel.runspec.tokenizer import with_saved_files


@dataclass(frozen=True)
class RunSpec:
    """A run as its command and its checkpoint describe it together."""

    # These are the flags in force: the model, the tokenizer, the layout, the batch sizes and so on.
    config: Config
    start: StartState
    # This is None with --skip-train, and while a run in epochs waits for `with_epoch_size`.
    lr_schedule: RateSchedule | None
    # The run's checkpoints store these flags, as the user gave them or the run inherited them.
    flags_to_save: dict[str, Any]
    # These are the tokenizer's flags before they were pointed at the checkpoint's files.
    tokenizer_as_given: TokenizerConfig
    # The command gave these flags, but --use-checkpoint-opt-param-scheduler has replaced them.
    overruled_fields: tuple[str, ...]

    @property
    def iterations_left(self) -> int:
        """Return the number of iterations from the start of this job to the end of the run."""
        return max(0, self.config.train_iters - self.start.iteration)

    def samples_in_next(self, iterations: int) -> int:
        """Return the number of samples in this job's first `iterations`."""
        consumed = self.start.consumed_samples
        return self.config.batch_sizes.after(consumed, iterations) - consumed

    def with_epoch_size(self, samples_per_epoch: int) -> "RunSpec":
        """Return the run with the length and the schedule that follow from its data."""
        config = replace(self.config, samples_per_epoch=samples_per_epoch)
        return replace(self, config=config, lr_schedule=_lr_schedule(config, self.start))


def resolve(
    given_config: Config, start: StartState, notice: Callable[[str], None] = lambda _text: None
) -> RunSpec:
    """Return the run that `given_config` describes, when it begins at `start`.

    This reads and writes no file, and needs no other rank. `notice` is told which flags come from
    the checkpoint, before any refusal that they may cause.
    """
    checkpoint = start.checkpoint
    config = given_config
    if checkpoint:
        config = _with_saved_run(checkpoint.manifest, config, start.resumes)
    if config.data.sft and not config.data.chat_template_date:
        config = config.with_flag_values({"chat_template_date": start.today})

    asked = flags_as_stored(given_config)
    in_force = flags_as_stored(config)
    overruled = [
        name for name in asked if name in given_config.given and asked[name] != in_force[name]
    ]
    # The exit flags concern only one job, so a restarted job need not repeat them.
    given = sorted(given_config.in_command - vars(given_config.exit).keys())

    if checkpoint:
        if config.inherited_run_fields:
            inherited = _as_command_line(config.inherited_run_fields, in_force)
            notice(f"as in the checkpoint's run: {inherited}")
        config = replace(
            config,
            model=inherit_model(checkpoint.manifest, config),
            tokenizer=with_saved_files(checkpoint, config.tokenizer),
        )
    # The run's end is counted on from the resume position, so that must not lie beyond the end.
    if start.resumed and not _has_reached_train_iters(start.resumed, config):
        config = with_resume_position(start.resumed, config)

    return RunSpec(
        config=config,
        start=start,
        lr_schedule=None if config.train_epochs else _lr_schedule(config, start),
        flags_to_save=in_force | {GIVEN: given},
        tokenizer_as_given=given_config.tokenizer,
        overruled_fields=tuple(overruled),
    )


def _with_saved_run(saved: Manifest, config: Config, resumes: bool) -> Config:
    """Fill in the run's flags again, from the checkpoint that has been verified.

    `parse_run` filled them in from the newest checkpoint in --load, which this need not be.
    """
    inherited = inherit_run_flags(saved, config, resumes)
    # The precision stays, since the ranks have already set themselves up for it.
    inherited = replace(inherited, precision=config.precision)
    return with_saved_scheduler(saved, inherited)


def _has_reached_train_iters(saved: Manifest, config: Config) -> bool:
    """Return whether the run's length is in iterations, and the checkpoint is at or past it."""
    is_in_iterations = not (config.run.train_samples or config.train_epochs)
    return is_in_iterations and saved.iteration >= config.train_iters


def _lr_schedule(config: Config, start: StartState) -> RateSchedule | None:
    if config.run.skip_train:
        return None
    if start.checkpoint and start.loads_optimizer:
        return resumed_lr_schedule(start.checkpoint, config)
    return new_schedule(config)


def _as_command_line(names: Iterable[str], stored: dict[str, Any]) -> str:
    """Return the fields `names` with their stored values, as a user would type them."""
    flags = []
    for name in names:
        value = stored[name]
        if isinstance(value, list):
            value = " ".join(words_of(value))
        flags.append(as_typed(name, value))
    return " ".join(flags)
