"""What a job is told, or refused, about its learning rate before it starts.

A schedule that is wrong fails silently: the run trains, but not as its user believes. So every
change on a resume is reported with the rates before and after, and a flag that could no longer
change any rate is refused.
"""

import bisect
from collections.abc import Iterable, Sequence

from megasel.checkpoint.manifest import Manifest
from megasel.checkpoint.stored_flags import flags_as_stored, with_defaults
from megasel.config.flag import flag_name
from megasel.config.run import Config
from megasel.config.schedules import FIELDS_UNUSED_IN_ANNEAL, WARMUP_FIELDS, RateSchedule
from megasel.errors import UserError, raise_problems
from megasel.runspec.compatibility import LENGTH_AND_GROWTH_FIELDS, describe_differences
from megasel.runspec.learning_rate import LearningRate
from megasel.runspec.resume import DECAY_END_FIELDS, saved_lr_schedule
from megasel.runspec.spec import RunSpec
from megasel.runspec.start import Messages

WHAT_AN_ANNEAL_DOES = "an anneal goes from the rate that the run had to --min-lr at the run's end"


def check_schedule(spec: RunSpec, messages: Messages) -> None:
    """Report on the batch sizes and rates still to come, and refuse those that cannot be meant."""
    if not spec.iterations_left:
        return
    assert spec.lr_schedule is not None
    rate = LearningRate(spec.lr_schedule)
    raise_problems(spec.config.batch_size_problems()[:1])

    checkpoint = spec.start.checkpoint
    if checkpoint and spec.start.resumes:
        saved = checkpoint.manifest
        saved_rate = LearningRate(saved_lr_schedule(checkpoint))
        if not spec.config.checkpoint.keeps_schedule:
            _refuse_ineffective_changes(spec, saved, rate.schedule)
        _report_change(spec, saved, saved_rate, rate, messages)
        _report_ineffective_flags(spec, saved, rate.schedule, messages)

    if rate.is_warming_up(_trained_samples_after(spec, spec.iterations_left)):
        messages.warn(
            f"the run ends before its warm-up of {rate.schedule.warmup_end:g} samples does, so it "
            "never reaches --lr"
        )
    _check_rate_lasts(spec, rate, messages)


def ineffective_fields(spec: RunSpec) -> Sequence[str]:
    """Return the schedule's flags that will not do what they say in the rest of a resumed run."""
    schedule = spec.lr_schedule
    if not (schedule and spec.start.loads_optimizer):
        return ()
    if schedule.is_anneal:
        return FIELDS_UNUSED_IN_ANNEAL
    is_warming_up = LearningRate(schedule).is_warming_up(spec.start.trained_samples)
    if schedule.warmup_end and not is_warming_up:
        return WARMUP_FIELDS
    return ()


def _trained_samples_after(spec: RunSpec, iterations: int) -> int:
    """Return the schedule's count of samples after `iterations` more, if none is skipped."""
    return spec.start.trained_samples + spec.samples_in_next(iterations)


def _check_rate_lasts(spec: RunSpec, rate: LearningRate, messages: Messages) -> None:
    """Warn of a rate that reaches 0 before the run's end, and refuse a resume that has only 0."""
    config = spec.config
    useful_iterations = bisect.bisect_left(
        range(spec.iterations_left),
        True,
        key=lambda iterations: rate.has_run_out(_trained_samples_after(spec, iterations)),
    )
    if useful_iterations == spec.iterations_left:
        return

    saved = spec.start.resumed
    if saved and config.checkpoint.keeps_schedule:
        remedy = "give --new-lr-schedule instead of --use-checkpoint-opt-param-scheduler"
    else:
        remedy = "raise --lr-decay-iters or --lr-decay-samples, or give a --min-lr"
    first_useless = spec.start.iteration + useful_iterations + 1
    problem = (
        f"the learning rate is 0 from iteration {first_useless} to {config.train_iters}, since its "
        f"decay ends after {rate.schedule.decay_end} samples; {remedy}"
    )
    # A run that had planned this end from the start, and is merely resumed, only gets the warning.
    if saved and useful_iterations == 0 and _has_other_end(saved, config):
        raise UserError(f"{problem}. To train with frozen weights, give --lr 0")
    messages.warn(problem)


def _has_other_end(saved: Manifest, config: Config) -> bool:
    """Return whether the decay or the run ends elsewhere than the checkpoint's run had planned."""
    if saved.global_batch_size != config.global_batch_size:
        return True
    before = with_defaults(saved.flags)
    now = flags_as_stored(config)
    names = (*LENGTH_AND_GROWTH_FIELDS, *DECAY_END_FIELDS, "lr_decay_style", "min_lr")
    return any(before[name] != now[name] for name in names)


def _refuse_ineffective_changes(spec: RunSpec, saved: Manifest, schedule: RateSchedule) -> None:
    """Refuse a new value that would change no rate. The run's old values may stay in a command."""
    config = spec.config
    before = with_defaults(saved.flags)
    now = flags_as_stored(config)
    changed = []
    for name in ineffective_fields(spec):
        if name in config.given and before[name] != now[name]:
            changed.append(name)
    if not changed:
        return

    if schedule.is_anneal:
        reason = WHAT_AN_ANNEAL_DOES
        harmless = _values_describing_anneal(schedule, config)
        refused = [name for name in changed if now[name] not in harmless[name]]
    else:
        reason = "the run is past the end of its warm-up"
        refused = [name for name in changed if now[name]]
        if config.optimizer.lr_decay_style not in ("constant", "WSD"):
            # These decays begin where the warm-up ends, so its length still changes the rates.
            refused = [name for name in refused if name == "lr_warmup_init"]
    if refused:
        raise UserError(
            f"{describe_differences(before, now, refused)}, which would have no effect: {reason}; "
            f"drop {_flag_names(refused)}, or give --new-lr-schedule rewarm to follow the flags "
            "from here"
        )


def _values_describing_anneal(
    schedule: RateSchedule, config: Config
) -> dict[str, list[float | None]]:
    """Return, for each flag that an anneal does not read, the values that agree with the anneal."""
    assert schedule.start is not None
    iterations = config.train_iters - schedule.start.iteration
    samples = schedule.decay_end
    return {
        "lr": [schedule.peak],
        "decoupled_lr": [schedule.decoupled_peak],
        **{name: [0] for name in WARMUP_FIELDS},
        # The end of the decay may be counted from the anneal's start or from the run's.
        "lr_decay_iters": [iterations, config.train_iters],
        "lr_decay_samples": [samples, schedule.start.consumed_samples + samples],
        "lr_wsd_decay_iters": [iterations],
        "lr_wsd_decay_samples": [samples],
    }


def _report_change(
    spec: RunSpec, saved: Manifest, saved_rate: LearningRate, rate: LearningRate, messages: Messages
) -> None:
    """Say how the resumed run's schedule relates to the checkpoint's."""
    start = rate.schedule.start
    change = _describe_change(spec, saved, saved_rate, rate)
    if start and start != saved_rate.schedule.start:
        messages.say(f"new learning-rate schedule ({start.kind}): {change}")
    elif not spec.start.loads_optimizer:
        messages.say(f"the learning-rate schedule starts again with the optimizer: {change}")
    elif not rate.schedule.is_like(saved_rate.schedule):
        messages.warn(
            f"the learning-rate schedule has changed: {change}. To keep the old one, give "
            "--use-checkpoint-opt-param-scheduler; to start one here, --new-lr-schedule"
        )
    elif start:
        messages.say(f"going on with the {start.kind} that began after iteration {start.iteration}")


def _describe_change(
    spec: RunSpec, saved: Manifest, saved_rate: LearningRate, rate: LearningRate
) -> str:
    """Return the next rate under both schedules, and where the new one leads."""
    trained_samples = spec.start.trained_samples
    text = (
        f"the rate at iteration {saved.iteration + 1} would have been "
        f"{saved_rate.at(saved.trained_samples):.3e} and is now {rate.at(trained_samples):.3e}"
    )

    decoupled_before = saved_rate.decoupled_at(saved.trained_samples)
    decoupled_now = rate.decoupled_at(trained_samples)
    if decoupled_before is not None or decoupled_now is not None:
        both_rates = f"{_rate_text(decoupled_before)}, and now {_rate_text(decoupled_now)}"
        text += f" (the decoupled rate: {both_rates})"

    text += "; it "
    if rate.is_warming_up(trained_samples):
        text += f"warms up to {rate.schedule.peak:.3e}, and "
    last_rate = rate.at(_trained_samples_after(spec, spec.iterations_left - 1))
    return f"{text}ends at {last_rate:.3e} in iteration {spec.config.train_iters}"


def _report_ineffective_flags(
    spec: RunSpec, saved: Manifest, schedule: RateSchedule, messages: Messages
) -> None:
    """Name the schedule's flags that the command gives and the run will not follow."""
    if spec.overruled_fields:
        messages.notice(f"the checkpoint's schedule overrules {_flag_names(spec.overruled_fields)}")
        return

    if schedule.is_anneal:
        unused = [name for name in FIELDS_UNUSED_IN_ANNEAL if name in spec.config.given]
        if unused:
            messages.notice(
                f"{WHAT_AN_ANNEAL_DOES}, so it does not use {_flag_names(unused)}; "
                "--new-lr-schedule rewarm does"
            )
        return

    before = with_defaults(saved.flags)
    now = flags_as_stored(spec.config)
    differences = describe_differences(before, now, ineffective_fields(spec))
    if differences:
        start_iteration = schedule.start.iteration if schedule.start else 0
        messages.warn(
            f"{differences}, but there will be no warm-up: it counts from iteration "
            f"{start_iteration}, and the run is past its end. To warm up from here, give "
            "--new-lr-schedule rewarm"
        )


def _rate_text(rate: float | None) -> str:
    return "unset" if rate is None else f"{rate:.3e}"


def _flag_names(fields: Iterable[str]) -> str:
    return ", ".join(map(flag_name, fields))
