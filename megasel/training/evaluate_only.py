"""--skip-train, which evaluates loaded weights and leaves out all that only training needs.

It has no optimizer, recomputes nothing, and writes nothing into the run that it loads.
"""

from contextlib import closing
from dataclasses import replace

import torch

from megasel.config.data import DataConfig
from megasel.config.launch import Launch
from megasel.config.notices import flag_notices
from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config
from megasel.data.corpus import Corpus, Splits
from megasel.data.sources import blend_words
from megasel.device.kernels import choose_kernels
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.parallel.mesh import build_mesh
from megasel.reporting.records import EvaluationKind
from megasel.reporting.reporter import Reporter
from megasel.runspec.spec import RunSpec, resolve
from megasel.runspec.start import find_start
from megasel.training.checkpoints import load_tensors
from megasel.training.data import open_run_corpus
from megasel.training.description import evaluating_line
from megasel.training.evaluation import check_final_losses, evaluate, has_data_for
from megasel.training.out_of_memory import explaining_out_of_memory
from megasel.training.setup import Run, build_run, describe_job, warn_of_model_changes

KINDS: tuple[EvaluationKind, ...] = ("valid", "test")
NO_DATA = (
    "--skip-train has no data to evaluate on; give --valid-data-path or --test-data-path, or "
    "--data-path with a --split such as 0,100,0"
)


def evaluate_only(config: Config, launch: Launch, device: torch.device) -> None:
    """Evaluate the weights of --load or --init-from-hf, on the default process group's ranks.

    As in Megatron, each set is read from its start, so all checkpoints get the same samples.
    """
    with (
        explaining_out_of_memory(launch.rank, _out_of_memory_advice),
        closing(MemoryMeter(device)) as meter,
    ):
        reporter = Reporter(config, is_leader=launch.rank == 0)
        run = _set_up(config, launch, meter, reporter)
        _load_weights(run, reporter)
        evaluations = []
        for kind in KINDS:
            if has_data_for(run, kind):
                evaluation = evaluate(run, kind)
                reporter.show_evaluation(evaluation, names_set=True)
                evaluations.append(evaluation)
    with run.mesh.failing_together():
        reporter.write_evaluations(run.config, evaluations)
    check_final_losses(evaluations)


def _set_up(config: Config, launch: Launch, meter: MemoryMeter, reporter: Reporter) -> Run:
    mesh = build_mesh(config, meter.device)
    for notice in flag_notices(config):
        reporter.notice(notice)
    reporter.notice(
        "--skip-train only evaluates, so the flags for training, recomputation, saving, exits and "
        "curves have no effect"
    )
    config = _without_training_flags(config)
    spec = resolve(config, find_start(config, launch, mesh, reporter), reporter.notice)

    with mesh.failing_together():
        _check_has_weights(spec)
        config = replace(spec.config, data=_without_training_data(spec.config.data))
        spec = replace(spec, config=config)
        kernels = choose_kernels(config, mesh.device)
        opened = open_run_corpus(spec, reporter)
        data = opened.with_splits(_held_out_splits(spec, opened.corpus), config)
        if mesh.is_leader:
            warn_of_model_changes(spec, data, reporter)
    describe_job(spec, data, kernels, mesh, reporter)
    reporter.say(evaluating_line(config, data.splits))
    return build_run(spec, data, kernels, mesh, launch, meter, reporter, _out_of_memory_advice)


def _load_weights(run: Run, reporter: Reporter) -> None:
    """Load the weights, and the checkpoint's iteration, by which the results are labelled."""
    checkpoint = run.start.checkpoint
    if checkpoint is None:
        run.trainer.initialize(reporter.warn)
        return
    load_tensors(run.trainer, checkpoint, with_optimizer=False)
    run.trainer.progress.restore_position(checkpoint.manifest.progress)


def _without_training_flags(config: Config) -> Config:
    """Return the flags without saving, recomputation and the optimizer's state.

    The length of the run stays, since the order of the validation samples depends on it.
    """
    checkpoint = replace(config.checkpoint, save=None, no_load_optim=True)
    return replace(config, checkpoint=checkpoint, recompute=RecomputeConfig())


def _without_training_data(data: DataConfig) -> DataConfig:
    """Drop training data that has paths of its own, so that those files need not exist."""
    words_by_flag = blend_words(data)
    if not words_by_flag or "--data-path" in words_by_flag:
        return data
    valid_paths = words_by_flag.get("--valid-data-path", ())
    test_paths = words_by_flag.get("--test-data-path", ())
    if not (valid_paths or test_paths):
        raise UserError(NO_DATA)
    return replace(
        data,
        per_split_data_args_path=None,
        train_data_path=(),
        valid_data_path=valid_paths,
        test_data_path=test_paths,
    )


def _held_out_splits(spec: RunSpec, corpus: Corpus) -> Splits:
    """Return the validation and test splits, which skip what the loaded run's own ones skipped."""
    config = spec.config
    if not config.valid_samples:
        raise UserError("--skip-train with --eval-iters 0 would do nothing; raise --eval-iters")
    splits = corpus.splits(
        seq_length=config.model.seq_length,
        seed=config.run.seed,
        train_samples=0,
        valid_samples=config.valid_samples,
        test_samples=config.run.eval_iters * config.global_batch_size,
        saved=spec.start.data_mix,
    )
    if not (splits.valid or splits.valid_sets or splits.test):
        raise UserError(NO_DATA)
    return splits


def _check_has_weights(spec: RunSpec) -> None:
    """Refuse to evaluate random weights, or an imported model in place of a missing checkpoint."""
    if spec.start.checkpoint:
        return
    load = spec.config.checkpoint.load
    pretrained = spec.config.run.init_from_hf
    if not pretrained:
        raise UserError(
            "--skip-train has no weights to evaluate; give --load a folder that holds a "
            "checkpoint, or give --init-from-hf"
        )
    if load:
        raise UserError(
            f"--load {load} holds no checkpoint to evaluate; check the path, or drop --load to "
            f"evaluate {pretrained}"
        )


def _out_of_memory_advice() -> str:
    return "Lower --micro-batch-size, or divide the model over more tensor or pipeline ranks"
