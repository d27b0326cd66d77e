"""Reading the flags of `megasel plan`. `plan_answer.py` then computes and prints the answer.

A script is often planned far from the cluster that has its checkpoints and its tokenizer. So what
is missing here does not stop the command, and neither does a flag that training would refuse only
after it has started. Both are collected as `Findings`, and become part of the answer.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm

from megasel.cli.failure import log
from megasel.cli.imports import importing_torch
from megasel.config.commands import PlanConfig
from megasel.config.data import TokenizerConfig
from megasel.config.parser import Parsed, format_help, wants_help, without_flags
from megasel.config.reading import read_config, validated
from megasel.config.run import Config, config_groups
from megasel.errors import UserError
from megasel.runspec.command_line import (
    also_reporting_flag_problems,
    ckpt_step_problem,
    loads_optimizer,
    missing_checkpoint_problem,
    saves_to_load_folder,
    with_imported_model,
)
from megasel.runspec.learning_rate import new_schedule
from megasel.search.findings import Findings, Source, Unchosen
from megasel.search.layouts import ParallelLayout

USAGE = "megasel plan [TRAINING FLAGS] [--world-size N] [--hardware NAME] [--search] [--json]"
DESCRIPTION = "Say what each stage will hold and how long a step will take, without training."
# If a tokenizer is not on this machine, its size is guessed from its kind. These are the sizes of
# GPT-2's and Llama 2's vocabularies. Any other kind is given Llama 3's.
USUAL_VOCAB_SIZES = {"gpt2": 50257, "sentencepiece": 32000}
LARGE_VOCAB_SIZE = 128256


def run(argv: Sequence[str]) -> None:
    """Read the flags of a training command, and print the plan for it."""
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, [PlanConfig, *config_groups().values()]))
        return
    findings = Findings()
    config, flags = _read_flags(argv, findings)

    with importing_torch():
        from megasel.cli.plan_answer import answer
        from megasel.costs.hardware import find_hardware
        from megasel.planning.target import Target

    hardware = find_hardware(flags.hardware) if flags.hardware else None
    wants_gpu = config.parallel.distributed_backend == "nccl"
    if wants_gpu:
        # Clear the flag, so that a machine without a GPU can plan. With a GPU, nccl is the default.
        config = replace(config, parallel=replace(config.parallel, distributed_backend=None))

    findings.vocabulary_source = _vocabulary_source(config, findings.has_checkpoint)
    vocab_size = _vocab_size(config, findings)
    if config.run.init_from_hf and config.data.paths_by_flag and not findings.has_checkpoint:
        findings.missing_here += _imported_tokenizer_problems(config)
    for problem in (*findings.refusals, *findings.missing_here):
        log(f"warning: training would stop: {problem}")

    if hardware and config.parallel.distributed_backend == "gloo":
        log(f"warning: this plan is for the {hardware.name}, but gloo would train on the CPU")
    target = Target.of(config, vocab_size, hardware, flags.gpus_per_node)
    if wants_gpu and target.device_type == "cpu":
        log("warning: there is no GPU here, so this plan is for the CPU; give --hardware")
    answer(config, target, flags, without_flags(argv, PlanConfig), findings)


def _read_flags(argv: Sequence[str], findings: Findings) -> tuple[Config, PlanConfig]:
    """Return the training flags, filled in as training would fill them, and the plan's own."""
    config, parsed = read_config(argv, [PlanConfig])
    with also_reporting_flag_problems(parsed):
        config = with_imported_model(config)
        if config.checkpoint.load:
            config = _with_loaded_flags(config, findings)

    flags = parsed.build(PlanConfig)
    world_size = flags.world_size or _fewest_ranks(config)
    config = replace(config, world_size=world_size)
    valid = _validated_for_search(config, parsed) if flags.search else validated(config, parsed)
    findings.refusals += _refusals_after_start(valid, findings.has_checkpoint)
    if flags.search and not flags.world_size:
        log(f"notice: without --world-size, the search is for a world size of {world_size}")
    return config, flags


def _fewest_ranks(config: Config) -> int:
    """Return the smallest world size that has room for all of the parallel sizes."""
    parallel = config.parallel
    return lcm(parallel.model_ranks, config.expert_ranks * parallel.pp)


def _validated_for_search(config: Config, parsed: Parsed) -> Config:
    """Validate the flags in the layout that suits them best, since a search needs only one."""
    closest = ParallelLayout.of(config).closest_to_valid()
    try:
        return validated(closest.config, parsed)
    except UserError as error:
        if parsed.problems or not closest.config.batch_size_problems():
            raise
        raise UserError(
            f"no layout on {config.world_size} ranks suits these flags. With "
            f"{' '.join(closest.flags)}: {error}"
        ) from None


def _refusals_after_start(config: Config, has_checkpoint: bool) -> Iterator[str]:
    """Yield what training would find wrong with valid flags once it has started."""
    run = config.run
    loading = config.checkpoint
    if run.apex_norms and (run.no_apex or config.precision.fp64 or config.model.apply_layernorm_1p):
        yield "--apex-norms goes with none of --no-apex, --fp64 and --apply-layernorm-1p; drop it"
    problem = ckpt_step_problem(loading)
    if problem:
        yield problem
    if _needs_loaded_weights(config) and not loading.load:
        flag = "--skip-train" if run.skip_train else "--finetune"
        yield f"{flag} has no weights to start from; give --load or --init-from-hf"
    if run.skip_train:
        return

    # A resumed run may already be past a batch size that does not suit this layout.
    if loading.finetune or not has_checkpoint:
        yield from config.batch_size_problems()[:1]
    # The length of a run in epochs, and so its schedule, depends on data that a plan does not read.
    if not (loading.keeps_schedule or loading.new_lr_schedule or config.train_epochs):
        try:
            new_schedule(config)
        except UserError as error:
            yield str(error)


def _with_loaded_flags(config: Config, findings: Findings) -> Config:
    """Return the flags, filled in from the checkpoint in --load if that is on this machine."""
    from megasel.runspec.compatibility import check_has_optimizer, check_imported_model
    from megasel.runspec.resume import inherit_flags, peek_at_checkpoint
    from megasel.runspec.tokenizer import check_vocab_size

    load = config.checkpoint.load
    checkpoint = None
    try:
        checkpoint = peek_at_checkpoint(config.checkpoint)
    except UserError as error:
        findings.missing_here.append(str(error))
    if checkpoint is None:
        if _needs_checkpoint(config) and not findings.missing_here:
            findings.missing_here.append(f"--load {load} holds no checkpoint")
        log(f"notice: no model comes from --load {load}, so the flags decide")
        return config

    findings.has_checkpoint = True
    config = inherit_flags(config, checkpoint)
    try:
        check_imported_model(checkpoint, config.run.init_from_hf)
        if loads_optimizer(config.checkpoint) and not config.run.skip_train:
            check_has_optimizer(checkpoint)
    except UserError as error:
        findings.refusals.append(str(error))

    if any(config.tokenizer.problems()):
        # Validating the flags will report those.
        return config
    saved_size = checkpoint.manifest.vocab_size
    check_vocab_size(checkpoint, _vocab_size(config, findings, saved_size))
    # A plan needs nothing of the tokenizer but its size.
    return replace(
        config,
        tokenizer=TokenizerConfig(vocab_size=saved_size),
        inherited_model_fields=tuple(
            name for name in config.inherited_model_fields if name != "tokenizer_type"
        ),
    )


def _needs_loaded_weights(config: Config) -> bool:
    """Return whether the job needs trained weights, and only --load can give it those."""
    return (config.checkpoint.finetune or config.run.skip_train) and not config.run.init_from_hf


def _needs_checkpoint(config: Config) -> bool:
    """Return whether training would refuse an empty --load folder, and not begin a new run."""
    if missing_checkpoint_problem(config) or _needs_loaded_weights(config):
        return True
    return bool(config.checkpoint.save) and not saves_to_load_folder(config.checkpoint)


def _imported_tokenizer_problems(config: Config) -> Iterator[str]:
    """Yield the refusal for text data and an --init-from-hf model that has no tokenizer here."""
    from megasel.huggingface.pretrained import check_text_has_tokenizer

    try:
        check_text_has_tokenizer(config)
    except UserError as error:
        yield str(error)


def _vocabulary_source(config: Config, has_checkpoint: bool) -> Source | Unchosen:
    """Return where the size of the vocabulary comes from, unless it must be guessed."""
    if has_checkpoint:
        return "checkpoint"
    if "vocab_size" in config.given:
        return "given"
    if config.run.init_from_hf:
        return "model"
    return "tokenizer" if config.tokenizer.has_files else "default"


def _vocab_size(config: Config, findings: Findings, saved_size: int | None = None) -> int:
    """Return the size of the vocabulary, also if the tokenizer's files are not on this machine."""
    from megasel.data.corpus import vocab_size_of
    from megasel.data.tokenizers import load_tokenizer

    flags = config.tokenizer
    paths = [path for path in (flags.tokenizer_model, flags.vocab_file, flags.merge_file) if path]
    if paths and not any(map(os.path.exists, paths)):
        try:
            # A name that is no path may still be on the hub.
            load_tokenizer(replace(flags, vocab_size=None))
        except UserError as error:
            findings.missing_here.append(str(error))
            return _size_without_tokenizer(flags, findings, saved_size)
    return vocab_size_of(config.data, flags)


def _size_without_tokenizer(
    flags: TokenizerConfig, findings: Findings, saved_size: int | None
) -> int:
    """Return the size that --vocab-size or the checkpoint states, or else a guess, and warn."""
    known_size = flags.vocab_size or saved_size
    if known_size:
        log(f"warning: this plan is for a vocabulary of {known_size:,}")
        return known_size
    kind = "gpt2" if flags.vocab_file else flags.kind
    guess = USUAL_VOCAB_SIZES.get(kind or "", LARGE_VOCAB_SIZE)
    findings.vocabulary_source = "guess"
    log(f"warning: this plan is for a vocabulary of {guess:,}, which is a guess; give --vocab-size")
    return guess
