"""Setting a run up: data, plan, model. Every rank takes the same steps."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from megasel.checkpoint.claim import claimed
from megasel.checkpoint.compatibility import (
    check_vocabulary,
)
from megasel.checkpoint.inheritance import inherited_tokenizer
from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.data.corpus import Corpus, Splits, open_corpus
from megasel.device.kernels import Kernels, choose_kernels
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.huggingface.architectures import choose_architecture
from megasel.huggingface.origin import Origin, read_origin
from megasel.model.blueprint import Blueprint
from megasel.parallel.mesh import Mesh, build_mesh
from megasel.planning.advice import Advisor
from megasel.planning.prediction import Prediction
from megasel.recompute.manager import RecomputeManager
from megasel.reporting.console import FLOP_CONVENTION, microbatches_text
from megasel.reporting.reporter import Reporter
from megasel.training.changes import check_schedule, warn_of_changes
from megasel.training.out_of_memory import explaining_out_of_memory
from megasel.training.packing import Packing
from megasel.training.profiling import RunPlanner
from megasel.training.splits import open_splits
from megasel.training.start import Start, find_start
from megasel.training.trainer import Trainer


@dataclass(frozen=True)
class Run:
    config: Config
    mesh: Mesh
    corpus: Corpus
    splits: Splits
    packing: Packing
    planner: RunPlanner
    meter: MemoryMeter
    trainer: Trainer
    start: Start
    origin: Origin | None
    # Closing it lets another job have the --save folder.
    claim: ExitStack

    @property
    def prediction(self) -> Prediction:
        """Of the plan that is in force."""
        return self.planner.prediction

    def advisor(self) -> Advisor:
        graphs = self.prediction.graphs
        return Advisor(self.config, self.corpus.vocab_size, self.mesh.device.type, graphs)


def set_up(
    config: Config,
    launch: Launch,
    meter: MemoryMeter,
    reporter: Reporter,
    kernels: Kernels | None = None,
) -> Run:
    """The trainer's weights are allocated, but not yet initialised or loaded.

    `kernels` replace the device's own, for benchmarks.
    """
    mesh = build_mesh(config, meter.device)
    for notice in config.notices():
        reporter.notice(notice)
    with ExitStack() as claim:
        # First, since a job that is being pre-empted may still add a checkpoint or remove one.
        if config.checkpoint.save:
            claim.enter_context(claimed(Path(config.checkpoint.save), mesh))
            _say_if_not_exportable(config, reporter)
        start = find_start(config, launch, mesh, reporter)
        given, config = config, start.adapt(config)
        with mesh.failing_together():
            check_schedule(start, config, reporter)
            kernels = kernels or choose_kernels(config, mesh.device)
            found, tokenizer = start.found, None
            if found:
                tokenizer = inherited_tokenizer(found, given, start.resumes, reporter.notice)
            corpus = open_corpus(
                config.data, config.tokenizer, reporter.say, start.text_documents, tokenizer
            )
            origin = found.manifest.origin if found else None
            origin = origin or read_origin(config, corpus.tokenizer, reporter.warn)
            if start.found:
                check_vocabulary(start.found, config, corpus, start.resumes)
            splits = open_splits(corpus, config, start, reporter)
            packing = Packing.of(config.loss, corpus.tokenizer)
            if mesh.is_leader:
                warn_of_changes(start, config, corpus, reporter)
        for notice in (*splits.notices, *packing.notices(corpus.datasets)):
            reporter.notice(notice)
        reporter.say(_describe(config, mesh.device))
        masks = config.loss.reset_attention_mask
        reporter.say(f"kernels: {kernels.describe(config.model, config.precision, masks)}")
        reporter.say(f"data: {corpus.description}")
        if config.logging.log_throughput:
            reporter.say(FLOP_CONVENTION)

        blueprint = Blueprint.of(config, corpus.vocab_size, mesh.tp, kernels)
        advisor = Advisor(config, corpus.vocab_size, mesh.device.type)
        with explaining_out_of_memory(launch.rank, advisor.after_out_of_memory):
            planner = RunPlanner(config, blueprint, mesh, launch)
            plan, graphs = planner.prediction.plan, planner.prediction.graphs
            verify = config.recompute.recompute_verify
            recompute = RecomputeManager.agreed(plan, config.run.seed, mesh, verify)
            trainer = Trainer(config, blueprint, mesh, recompute, graphs.partial_gradients)
        return Run(
            config,
            mesh,
            corpus,
            splits,
            packing,
            planner,
            meter,
            trainer,
            start,
            origin,
            claim.pop_all(),
        )


def _say_if_not_exportable(config: Config, reporter: Reporter) -> None:
    try:
        choose_architecture(config.model, may_be_qwen2=True)
    except UserError as error:
        reporter.notice(f"`megasel export` will refuse this run's checkpoints: {error}")


def _describe(config: Config, device: torch.device) -> str:
    model, parallel = config.model, config.parallel
    layout = f"TP {parallel.tp}{' with SP' if parallel.shards_sequence else ''}, PP {parallel.pp}"
    if config.chunks_per_stage > 1:
        layout += f" in {config.chunks_per_stage} chunks each"
    layout += (
        f", DP {config.dp}{' with a sharded optimizer' if config.optimizer_shards > 1 else ''}"
    )
    return (
        f"model: {model.num_layers} layers, hidden {model.hidden_size}, "
        f"{model.num_attention_heads} heads, sequence {model.seq_length}, "
        f"{config.precision.dtype_name}\n"
        f"layout: {layout}, on {device.type}; microbatches per rank: {microbatches_text(config)} x "
        f"{config.run.micro_batch_size} samples"
    )
