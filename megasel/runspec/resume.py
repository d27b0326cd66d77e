"""What a run takes from the checkpoint that it loads.

With --load, a flag that the command leaves out has the checkpoint's value, and not its default.
docs/checkpoints.md has the table of rules. This module applies them, in four parts:

1. the model's flags (the tokenizer's are in `tokenizer.py`);
2. the run's flags, such as the optimizer's, the batch size and the length;
3. the learning-rate schedule that a resumed run follows;
4. recognising the checkpoints that an earlier attempt of a restarted job has saved.

Flags are named by their fields here. `Config.given` holds those that the command gave. `before`
always holds the checkpoint's values, and `now` this job's.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megasel.checkpoint.finding import checkpoint_at, newest_readable
from megasel.checkpoint.manifest import GIVEN, MANIFEST, Manifest, SavedCheckpoint
from megasel.checkpoint.stored_flags import flags_as_stored, parse_stored_flags, with_defaults
from megasel.config.chat import DEFAULTS_WITH_SFT, IMPLIED_BY_SFT
from megasel.config.checkpoint import CheckpointConfig
from megasel.config.data import parse_number
from megasel.config.model import UNSCALED, ModelConfig
from megasel.config.reading import with_settled_expert_flags
from megasel.config.run import Config
from megasel.config.schedules import (
    FIELDS_UNUSED_IN_ANNEAL,
    SCHEDULE_FIELDS,
    Ramp,
    RateSchedule,
    ScheduleStart,
)
from megasel.config.training import LossConfig, OptimizerConfig, PrecisionConfig, RunConfig
from megasel.errors import UserError
from megasel.runspec.compatibility import (
    ADJUSTABLE_MODEL_FIELDS,
    BATCH_GROWTH_FIELDS,
    RUN_LENGTH_FIELDS,
    check_shape,
    field_names,
)
from megasel.runspec.learning_rate import LearningRate, build_schedule, new_schedule
from megasel.runspec.tokenizer import inherit_tokenizer_flags
from megasel.schema import load

# The values of flags, by field name.
FlagValues = Mapping[str, Any]


def peek_at_checkpoint(flags: CheckpointConfig) -> SavedCheckpoint | None:
    """Return the checkpoint in --load by its manifest alone. The run verifies its files later."""
    if not flags.load:
        return None
    folder = Path(flags.load)
    if flags.ckpt_step:
        folder = checkpoint_at(folder, flags.ckpt_step)
    return newest_readable(folder)


def inherit_flags(config: Config, checkpoint: SavedCheckpoint) -> Config:
    """Return the flags, with the checkpoint's values for those that the command leaves out.

    Call this after --init-from-hf has filled in its flags, and before the flags are validated.
    """
    saved = checkpoint.manifest
    resumes = not config.checkpoint.finetune
    model = inherit_model(saved, config)
    # An imported model brings its own shape, which must match the checkpoint's as it is.
    check_shape(checkpoint, config.model if config.run.init_from_hf is not None else model)
    tokenizer = inherit_tokenizer_flags(checkpoint, config)

    asked = vars(config.model) | vars(config.tokenizer)
    filled = vars(model) | vars(tokenizer)
    inherited = [
        name for name in filled if filled[name] != asked[name] and name not in config.given
    ]

    given = config.given
    # A --tokenizer-type that only names the checkpoint's own tokenizer has been dropped.
    if not tokenizer.tokenizer_type:
        given -= {"tokenizer_type"}
    if resumes:
        given -= _formerly_ignored_fields(saved, model)
    return replace(
        inherit_run_flags(saved, config, resumes),
        model=model,
        tokenizer=tokenizer,
        given=given,
        inherited_model_fields=tuple(inherited),
    )


# 1. The model

# These choose kernels and padding, so each job has its own.
JOB_MODEL_FIELDS = {
    "attention_backend",
    "use_flash_attn",
    "attention_softmax_in_fp32",
    "make_vocab_size_divisible_by",
}
# These only affect training, so they stay the run's even when a model is imported anew.
TRAINING_MODEL_FIELDS = {"hidden_dropout", "attention_dropout", "embedding_padding_idx"}


def inherit_model(saved: Manifest, config: Config) -> ModelConfig:
    """Return the checkpoint's model, changed by the flags that the command gives."""
    saved_model = saved.model
    override_fields = config.given | JOB_MODEL_FIELDS
    overrides = {
        name: value for name, value in asdict(config.model).items() if name in override_fields
    }
    if config.run.init_from_hf and _adjusts_model(saved_model, overrides):
        return _imported_anew(saved_model, config.model, overrides)

    model = replace(saved_model, **overrides)
    if len(model.rope_scalings) > 1:
        # The command's rotary scaling replaces the checkpoint's.
        model = replace(model, **(UNSCALED | overrides))
    if model.seq_length != saved_model.seq_length and "max_position_embeddings" not in overrides:
        # A longer sequence lifts the limit on positions. An imported model was trained up to its
        # limit, though, so there only the flag lifts it.
        lifts_limit = model.seq_length > saved_model.max_positions and not saved.origin
        limit = None if lifts_limit else saved_model.max_positions
        model = replace(model, max_position_embeddings=limit)
    return model


def _adjusts_model(saved_model: ModelConfig, overrides: FlagValues) -> bool:
    """Return whether the command changes a setting such as the context length or its scaling."""
    adjustable = {*ADJUSTABLE_MODEL_FIELDS, "max_position_embeddings"} - TRAINING_MODEL_FIELDS
    return any(
        overrides[name] != getattr(saved_model, name) for name in adjustable & overrides.keys()
    )


def _imported_anew(
    saved_model: ModelConfig, imported: ModelConfig, overrides: FlagValues
) -> ModelConfig:
    """Return the model as --init-from-hf has adjusted it, with the run's own settings.

    Only the import knows how another length or scaling changes that model.
    """
    kept = {name: getattr(saved_model, name) for name in (*TRAINING_MODEL_FIELDS, "seq_length")}
    if saved_model.no_bias_gelu_fusion:
        # Under format 1 the exact GELU needed no flag, so the command may lack it.
        kept["no_bias_gelu_fusion"] = True
    return replace(imported, **{**kept, **overrides})


def _formerly_ignored_fields(saved: Manifest, model: ModelConfig) -> set[str]:
    """Return the flags that formats 1 and 2 ignored, and that this run may have begun with.

    They count as not given, so the run's old command is not refused and still means the same.
    """
    saved_unused = _unused_model_values(saved.model)
    fields = set()
    for name, value in _unused_model_values(model).items():
        if name in saved_unused and saved_unused[name] == value:
            fields.add(name)
    if saved.may_have_had("use_te_activation_func"):
        fields.add("use_te_activation_func")
    return fields


def _unused_model_values(model: ModelConfig) -> FlagValues:
    """Return the values of the flags that describe a part which the model does not have."""
    values = {}
    for names, _condition in model.inactive_fields():
        for name in names:
            values[name] = getattr(model, name)
    return values


# 2. The run

DECAY_END_FIELDS = ("lr_decay_iters", "lr_decay_samples")
WSD_LENGTH_FIELDS = ("lr_wsd_decay_iters", "lr_wsd_decay_samples")
# Megatron's scheduler also holds the weight decay.
SCHEDULER_FIELDS = (*SCHEDULE_FIELDS, "weight_decay")
# These say how the model learns, so a new run from its weights keeps them too.
ALWAYS_INHERITED_FIELDS = (
    *(name for name in field_names(OptimizerConfig) if name not in SCHEDULE_FIELDS),
    *field_names(LossConfig),
    *field_names(PrecisionConfig),
    *RUN_LENGTH_FIELDS,
    "micro_batch_size",
    "seed",
)
# Only a run that resumes keeps these, and one with --finetune does not.
RESUMED_FIELDS = (
    *SCHEDULE_FIELDS,
    *BATCH_GROWTH_FIELDS,
    "global_batch_size",
    "decrease_batch_size_if_needed",
    "deterministic_mode",
    "no_apex",
    "apex_norms",
)
# The flags in a row set the same thing, so one that is given replaces the checkpoint's whole row.
ALTERNATIVE_FIELDS = (
    RUN_LENGTH_FIELDS,
    BATCH_GROWTH_FIELDS,
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
    DECAY_END_FIELDS,
    WSD_LENGTH_FIELDS,
    ("bf16", "fp16", "fp64"),
    ("loss_scale", "initial_loss_scale"),
    ("no_apex", "apex_norms"),
)
VALIDATION_PATH_FIELDS = (
    "data_path",
    "valid_data_path",
    "data_args_path",
    "per_split_data_args_path",
)
PATH_FIELDS = (*VALIDATION_PATH_FIELDS, "train_data_path", "test_data_path")
HELD_OUT_DATA_FIELDS = {"split", "valid_data_path", "test_data_path", "per_split_data_args_path"}


def inherit_run_flags(saved: Manifest, config: Config, resumes: bool) -> Config:
    """Return the flags, with the checkpoint's values for the run's flags that are left out.

    `Config.inherited_run_fields` gains the fields whose values change in this way.
    """
    before = _saved_run_values(saved, config, resumes)
    names = _inheritable_fields(before, config, resumes)
    names -= config.given
    names -= _superseded_fields(saved, before, config)
    values = {name: before[name] for name in names}
    if "lr" in values and (saved.origin or config.checkpoint.new_lr_schedule == "anneal"):
        # An import's default rate rises to --min-lr, and an anneal reads no --lr at all. Neither
        # should be refused because the inherited --lr is below --min-lr.
        min_lr = values.get("min_lr", config.optimizer.min_lr)
        values["lr"] = max(values["lr"], min_lr)

    kept = list(config.inherited_run_fields)
    for name, value in config.flag_values().items():
        if name in values and values[name] != value and name not in kept:
            kept.append(name)
    return replace(config.with_flag_values(values), inherited_run_fields=tuple(kept))


def with_saved_scheduler(saved: Manifest, config: Config) -> Config:
    """Apply --use-checkpoint-opt-param-scheduler, which overrules even flags that are given."""
    if not config.checkpoint.keeps_schedule:
        return config
    before = with_defaults(saved.flags)
    return config.with_flag_values({name: before[name] for name in SCHEDULER_FIELDS})


def _saved_run_values(saved: Manifest, config: Config, resumes: bool) -> FlagValues:
    """Return the checkpoint's flags, with the batch size and --lr that its run really had."""
    values = parse_stored_flags(with_defaults(saved.flags))

    # The default batch size followed the number of ranks that the run had then. A schedule of
    # steps has its own last size, unless this command replaces the schedule by a ramp.
    needs_batch_size = not values["step_batch_size_schedule"] or config.run.rampup_batch_size
    if not resumes or (needs_batch_size and not values["global_batch_size"]):
        values["global_batch_size"] = saved.global_batch_size

    # An anneal needs no --lr, and in format 2 it then recorded the default instead of the run's.
    is_format_2_anneal = _new_schedule_kind(saved) == "anneal" and GIVEN not in saved.flags
    if is_format_2_anneal and saved.flags["lr"] == OptimizerConfig.lr:
        values["lr"] = saved.progress["schedule"]["peak"]
    return values


def _new_schedule_kind(saved: Manifest) -> str | None:
    """Return the --new-lr-schedule that began the checkpoint's schedule, if one did."""
    schedule = saved.progress.get("schedule") or {}
    start = schedule.get("start") or {}
    return start.get("kind")


def _inheritable_fields(before: FlagValues, config: Config, resumes: bool) -> set[str]:
    """Return the run's flags that this kind of load takes, wherever the command says nothing."""
    names = set(ALWAYS_INHERITED_FIELDS)
    names |= _data_reading_fields(before, config, resumes)
    inherits_sft = "sft" in names - config.given
    if before["sft"] != (config.data.sft or inherits_sft):
        # One run is on text and the other on conversations, so these do not suit the new one.
        names -= set(IMPLIED_BY_SFT)
        if not resumes:
            return names - {*RUN_LENGTH_FIELDS, *DEFAULTS_WITH_SFT} | _finetune_rate_fields(config)
    if not resumes:
        return names | _finetune_fields(config)

    names |= set(RESUMED_FIELDS)
    names |= _evaluation_fields(before, config)
    if config.run.skip_train:
        # A machine without apex may evaluate the checkpoint.
        names.remove("apex_norms")
    if _may_keep_overruling_schedule(before, config):
        names.add("use_checkpoint_opt_param_scheduler")
    return names


def _finetune_fields(config: Config) -> set[str]:
    """Return what --finetune keeps of the rates and the batch. Its warm-up and decay are new."""
    names = _finetune_rate_fields(config)
    if config.given.isdisjoint({"micro_batch_size", "step_batch_size_schedule"}):
        names.add("global_batch_size")
    return names


def _finetune_rate_fields(config: Config) -> set[str]:
    return set() if "lr" in config.given else {"lr", "decoupled_lr"}


def _may_keep_overruling_schedule(before: FlagValues, config: Config) -> bool:
    """Return whether the run keeps --use-checkpoint-opt-param-scheduler, if it had that flag.

    The run's flags no longer describe a schedule that has overruled them. The schedule must
    therefore go on overruling them, until a command asks for another one.
    """
    if before["finetune"] or before["no_load_optim"]:
        # The flag had no effect on the job that saved the checkpoint.
        return False
    flags = config.checkpoint
    if flags.new_lr_schedule or flags.override_opt_param_scheduler or flags.no_load_optim:
        return False
    return _changed_fields(before, config).isdisjoint({*SCHEDULER_FIELDS, *RUN_LENGTH_FIELDS})


def _data_reading_fields(before: FlagValues, config: Config, resumes: bool) -> set[str]:
    """Return the flags for how the data is read and divided. Each command names the data itself."""
    data = config.data
    goes_on_training = resumes and not config.run.skip_train
    shared_paths = set(_paths(before, PATH_FIELDS)) & set(_paths(vars(data), PATH_FIELDS))
    if not (goes_on_training or shared_paths or _has_same_data(before, config)):
        return set()
    names = {"json_key", "skip_bad_lines", "text_documents", "long_conversations"}
    if before["sft"]:
        # The template itself comes with the checkpoint's tokenizer.
        names |= {"sft", "chat_template_date"}
    if not (data.train_data_path or data.per_split_data_args_path):
        names.add("split")
    return names


def _evaluation_fields(before: FlagValues, config: Config) -> set[str]:
    """Return the flags for evaluation that a resumed run keeps."""
    trains = not config.run.skip_train
    names = {"eval_interval"}
    # A run that had no evaluation wants one once it gets data for that, or --skip-train.
    adds_held_out_data = _changed_fields(before, config) & HELD_OUT_DATA_FIELDS
    if before["eval_iters"] or (trains and not adds_held_out_data):
        names.add("eval_iters")

    validation_paths = _paths(vars(config.data), VALIDATION_PATH_FIELDS)
    if not (_has_same_data(before, config) or (trains and validation_paths)):
        return names
    names.add("multiple_validation_sets")
    if validation_paths == _paths(before, VALIDATION_PATH_FIELDS):
        names.add("validation_set_names")
    if "eval_iters" not in _changed_fields(before, config):
        names.add("full_validation")
    return names


def _has_same_data(before: FlagValues, config: Config) -> bool:
    has_same_paths = _paths(before, PATH_FIELDS) == _paths(vars(config.data), PATH_FIELDS)
    return has_same_paths and before["mock_data"] == config.data.mock_data


def _paths(values: FlagValues, names: tuple[str, ...]) -> list[str]:
    """Return the paths in the fields `names`, without their weights, and each in one spelling."""
    words: list[str] = []
    for name in names:
        value = values[name]
        if value:
            words += [value] if isinstance(value, str) else value
    return [os.path.realpath(word) for word in words if parse_number(word) is None]


def _superseded_fields(saved: Manifest, before: FlagValues, config: Config) -> set[str]:
    """Return the flags whose values in the checkpoint would contradict a flag that is given."""
    now = config.flag_values()
    changed = _changed_fields(before, config)
    names: set[str] = set()

    for row in ALTERNATIVE_FIELDS:
        # A switch that is turned off, as in --fp16 false, replaces nothing.
        if any(name in config.given and now[name] is not False for name in row):
            names.update(row)

    if "global_batch_size" in changed and now["global_batch_size"] != saved.global_batch_size:
        names.update(BATCH_GROWTH_FIELDS)
    if "step_batch_size_schedule" in changed:
        names.add("global_batch_size")
    if "lr_decay_style" in changed:
        names.update(WSD_LENGTH_FIELDS)

    turns_on_other_precision = any(name in changed and now[name] for name in ("bf16", "fp64"))
    if "fp16" in changed or turns_on_other_precision:
        names.update(("loss_scale", "grad_reduce_in_bf16"))

    if config.checkpoint.override_opt_param_scheduler:
        # Megatron gives all of these their defaults, but it has no default for --lr.
        names.update(set(SCHEDULER_FIELDS) - {"lr"})
    if config.checkpoint.new_lr_schedule == "rewarm":
        is_same_rewarm = _new_schedule_kind(saved) == "rewarm"
        if not is_same_rewarm or changed.intersection(RUN_LENGTH_FIELDS):
            # These said where another schedule ended.
            names.update(DECAY_END_FIELDS)
    return names


def _changed_fields(before: FlagValues, config: Config) -> set[str]:
    """Return the flags that the command gives with other values than the checkpoint has."""
    now = config.flag_values()
    return {name for name in config.given if name in before and now[name] != before[name]}


# 3. The learning-rate schedule


def resumed_lr_schedule(checkpoint: SavedCheckpoint, config: Config) -> RateSchedule:
    """Return the schedule of a run that loads its optimizer.

    That is a new schedule, the checkpoint's as it is, or the checkpoint's as the flags now describe
    it. `config` must already know the iteration at which the run resumes.
    """
    saved = checkpoint.manifest
    saved_schedule = saved_lr_schedule(checkpoint)
    is_complete = saved.iteration >= config.train_iters
    kind = config.checkpoint.new_lr_schedule

    if kind and not _is_on_new_schedule(saved, saved_schedule, config):
        if is_complete:
            raise UserError(
                f"--new-lr-schedule has no iterations to run in: {checkpoint.path} is at iteration "
                f"{saved.iteration}; raise --train-iters, --train-samples or --train-epochs, which "
                "count the whole run"
            )
        saved_rate = LearningRate(saved_schedule)
        start = ScheduleStart(
            kind=kind,
            iteration=saved.iteration,
            consumed_samples=saved.consumed_samples,
            trained_samples=saved.trained_samples,
            lr=saved_rate.at(saved.trained_samples),
            decoupled_lr=saved_rate.decoupled_at(saved.trained_samples),
        )
        return new_schedule(config, start)

    if is_complete or config.checkpoint.keeps_schedule:
        return saved_schedule
    return build_schedule(config, saved_schedule.start, saved_schedule.counts_from)


def saved_lr_schedule(checkpoint: SavedCheckpoint) -> RateSchedule:
    """Return the schedule of the job that saved the checkpoint."""
    stored = checkpoint.manifest.progress.get("schedule")
    if stored:
        return load(RateSchedule, stored, str(checkpoint.path / MANIFEST))
    # Older checkpoints store no schedule, so it is built again from their flags.
    return build_schedule(_saved_schedule_flags(checkpoint.manifest), start=None, counts_from=None)


def with_resume_position(saved: Manifest, config: Config) -> Config:
    """Return the flags with the checkpoint's position, from which the run's end is counted."""
    return replace(
        config,
        resumed_iterations=saved.iteration,
        resumed_samples=saved.consumed_samples,
        unscheduled_samples=saved.unscheduled_samples,
    )


def _saved_schedule_flags(saved: Manifest) -> Config:
    """Return as much of the saving job's flags as decided its schedule."""
    flags = with_defaults(saved.flags)
    ramp = flags["rampup_batch_size"]
    steps = flags["step_batch_size_schedule"]
    run = RunConfig(
        global_batch_size=saved.global_batch_size,
        rampup_batch_size=Ramp(*ramp) if ramp else None,
        step_batch_size_schedule=tuple(map(tuple, steps)) if steps else None,
        train_iters=flags["train_iters"],
        train_samples=flags["train_samples"],
    )
    optimizer = OptimizerConfig(**{name: flags[name] for name in SCHEDULE_FIELDS})
    return with_resume_position(saved, Config(model=saved.model, run=run, optimizer=optimizer))


def _is_on_new_schedule(saved: Manifest, schedule: RateSchedule, config: Config) -> bool:
    """Return whether an earlier job has already begun the new schedule that the flags ask for."""
    if not schedule.start or schedule.start.kind != config.checkpoint.new_lr_schedule:
        return False
    names = {*SCHEDULE_FIELDS, *RUN_LENGTH_FIELDS}
    if schedule.is_anneal:
        names -= set(FIELDS_UNUSED_IN_ANNEAL)
    before = with_defaults(saved.flags)
    now = flags_as_stored(config)
    return all(before[name] == now[name] for name in names)


# 4. Restarted jobs

# Where the command leaves these out, megasel fills them in, and a restarted job may get other
# values for the same thing. They are then not compared.
FILLED_IN_FIELDS = {
    "tokenizer_type",
    "tokenizer_model",
    "vocab_file",
    "merge_file",
    "vocab_size",
    "global_batch_size",
    "chat_template_date",
}


def as_restarted(config: Config) -> Config | None:
    """Return the flags for resuming the newest checkpoint in --save, if this command saved it.

    What the first attempt loaded plays no part, since that may have changed or be gone. The check
    matters because a job that was refused another run's --save folder is restarted too, and must
    not then adopt that run.
    """
    if not config.checkpoint.save:
        return None
    checkpoint = newest_readable(Path(config.checkpoint.save))
    if checkpoint is None:
        return None
    try:
        resumed = inherit_flags(_with_finetune(config, False), checkpoint)
    except UserError:
        # The checkpoint does not suit this command, as with a model of another shape.
        return None
    resumed = _with_finetune(resumed, config.checkpoint.finetune)
    is_own = _was_saved_by(checkpoint.manifest, with_settled_expert_flags(resumed))
    return resumed if is_own else None


def _with_finetune(config: Config, finetune: bool) -> Config:
    return replace(config, checkpoint=replace(config.checkpoint, finetune=finetune))


def _was_saved_by(saved: Manifest, config: Config) -> bool:
    """Return whether the job that saved the checkpoint had the same command as `config`."""
    filled_in = set(FILLED_IN_FIELDS)
    if saved.origin or config.run.init_from_hf or config.checkpoint.new_lr_schedule == "anneal":
        filled_in.add("lr")
    filled_in -= config.given
    if saved.model != config.model or _had_more_flags(saved, config, filled_in):
        return False

    now = flags_as_stored(with_saved_scheduler(saved, config))
    # A flag that the checkpoint lacks was ignored when it was saved.
    compared = (now.keys() & saved.flags.keys()) - filled_in
    return all(now[name] == saved.flags[name] for name in compared)


def _had_more_flags(saved: Manifest, config: Config, filled_in: set[str]) -> bool:
    """Return whether the saving job gave a flag that this command has only inherited."""
    if GIVEN in saved.flags:
        return not config.in_command.issuperset(saved.flags[GIVEN])
    # Formats 1 and 2 gave a flag that was left out its default, so any other value was given.
    inherited = set(config.inherited_run_fields) - filled_in
    if config.checkpoint.keeps_schedule:
        inherited -= set(SCHEDULER_FIELDS)
    return bool(inherited)
