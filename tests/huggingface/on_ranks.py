"""What the tests run on ranks. They get parsed flags, so that none imports transformers."""

import os
import resource
from itertools import chain
from pathlib import Path

import torch

from megasel.config.launch import detect_launch
from megasel.device.kernels import choose_kernels
from megasel.errors import UserError
from megasel.huggingface.names import StoredTensor
from megasel.huggingface.weight_files import write_shards
from megasel.model.context import ModelContext
from megasel.parallel.joining import process_group
from megasel.parallel.mesh import build_mesh
from megasel.recompute.manager import RecomputeManager
from megasel.runspec.command_line import parse_run
from megasel.training.loop import train
from megasel.training.trainer import Trainer
from tests.ranks import on_ranks, read_metrics, words
from tests.steps import Steps, assemble, build_trainer, pieces_of, reader_for


def _first_losses(configs):
    launch = detect_launch(os.environ)
    results = []
    with process_group(configs[0], launch) as device:
        for config in configs:
            try:
                trainer = build_trainer(config, device)
            except UserError as error:
                results.append(str(error))
                continue
            with reader_for(trainer) as reader:
                results.append(trainer.compute_gradients(reader.read(0))[0])
    return results


def first_losses(ranks, cases):
    """For each case, the first batch's loss or the error, which all ranks must agree on."""
    first, *others = on_ranks(ranks, _first_losses, [parse_run(words(c), ranks) for c in cases])
    assert all(results == first for results in others)
    return first


def _first_gradients(cases):
    results = []
    with process_group(cases[0][0], detect_launch(os.environ)) as device:
        # One for all, since each keeps the threads of its groups until the launch ends.
        mesh = build_mesh(cases[0][0], device)
        for config, plan, partial_gradients in cases:
            kernels = choose_kernels(config, device)
            context = ModelContext.on_mesh(config, config.tokenizer.vocab_size, mesh, kernels)
            recompute = RecomputeManager.agreed(plan, config.run.seed, mesh, False)
            trainer = Trainer(config, context, mesh, recompute, partial_gradients)
            trainer.initialize()
            with reader_for(trainer) as reader:
                loss, _ = trainer.compute_gradients(reader.read(0))
            gradients = pieces_of(trainer, lambda weight: weight.local_gradient)
            results.append((loss, gradients, recompute.activation_bytes))
    return results


def first_gradients(ranks, cases):
    """For each configuration, plan and partial gradients, all in one layout, the `Steps`."""
    by_rank = on_ranks(ranks, _first_gradients, cases)
    steps = []
    for results in zip(*by_rank, strict=True):
        losses, pieces, held = zip(*results, strict=True)
        gradients = assemble(chain(*pieces))
        steps.append(Steps(sorted(set(losses)), gradients=gradients, activation_bytes=max(held)))
    return steps


def _train_and_save(configs):
    launch = detect_launch(os.environ)
    with process_group(configs[0], launch) as device:
        for config in configs:
            train(config, launch, device)


def _outputs(folder):
    return words(["--save", folder, "--metrics-file", f"{folder}.jsonl", "--train-iters", 1])


def train_and_save(ranks, runs):
    """One iteration of each `{folder: flags}`, in one launch. Returns its metrics by folder."""
    configs = [parse_run([*words(flags), *_outputs(to)], ranks) for to, flags in runs.items()]
    on_ranks(ranks, _train_and_save, configs)
    return {folder: read_metrics(f"{folder}.jsonl")[0] for folder in runs}


def growth_while_writing():
    """Bytes by which the peak grows for a shard of 256 MiB, and then for holding as much."""
    tensors = [StoredTensor(f"t{i}", "w", range(1024), 1024) for i in range(64)]
    peaks = []
    for work in (
        lambda: write_shards(Path(), tensors[:1], lambda t: torch.ones(t.shape), torch.float32, 1),
        lambda: write_shards(Path(), tensors, lambda t: torch.ones(t.shape), torch.float32, 10**9),
        lambda: [torch.ones(t.shape) for t in tensors],
    ):
        work()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    return peaks[1] - peaks[0], peaks[2] - peaks[0]
