"""The lines in which a job describes itself before it starts."""

import math
from collections.abc import Iterator, Sequence

import torch

from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.data.chat.preprocess import example_lines
from megasel.data.corpus import Corpus
from megasel.data.messages import first_few
from megasel.data.sampling.samples import OnePass
from megasel.data.splits import DatasetShare, Splits
from megasel.device.kernels import Kernels
from megasel.model.flops import unchosen_parameters
from megasel.reporting.console import FLOP_CONVENTION, microbatches_text
from megasel.runspec.spec import RunSpec
from megasel.tables import format_table

# Up to about this number of epochs, repeated text is nearly as good as new text.
MANY_EPOCHS = 4
SHARDING_BY_ZERO_STAGE = (
    "",
    " with a sharded optimizer",
    " with sharded gradients",
    " with sharded weights",
)


def job_lines(
    config: Config, kernels: Kernels, corpus: Corpus, device: torch.device
) -> Iterator[str]:
    """Yield a line each for the model, any experts, the layout, the kernels and the data."""
    model = config.model
    yield (
        f"model: {model.num_layers} layers, hidden {model.hidden_size}, "
        f"{model.num_attention_heads} heads, sequence {model.seq_length}, "
        f"{config.precision.dtype_name}"
    )
    if model.num_experts:
        yield _experts_line(model)
    yield (
        f"layout: {_layout_text(config)}, on {device.type}; microbatches per rank: "
        f"{microbatches_text(config)} x {config.run.micro_batch_size} samples"
    )
    yield f"kernels: {kernels.describe(model, config.precision, config.loss.reset_attention_mask)}"
    yield f"data: {corpus.description}"
    if config.data.sft:
        yield from example_lines(next(iter(corpus.datasets.values())), corpus.tokenizer)


def _experts_line(model: ModelConfig) -> str:
    line = (
        f"experts: {model.num_experts} of width {model.expert_size} in {sum(model.expert_layers)} "
        f"of {model.num_layers} layers; a token uses {model.moe_router_topk}, by "
        f"{model.moe_router_score_function} scores"
    )
    if model.moe_shared_expert_intermediate_size:
        line += f", and a shared one of width {model.moe_shared_expert_intermediate_size}"
    return line


def _layout_text(config: Config) -> str:
    parallel = config.parallel
    text = f"TP {parallel.tp}"
    if parallel.shards_sequence:
        text += " with SP"
    text += f", PP {parallel.pp}"
    if config.chunks_per_stage > 1:
        text += f" in {config.chunks_per_stage} chunks each"
    if parallel.schedule != "1f1b":
        text += f" under {parallel.schedule}"
    if parallel.cp > 1:
        text += f", CP {parallel.cp}"
    text += f", DP {config.dp}{SHARDING_BY_ZERO_STAGE[config.zero_stage]}"
    if config.model.num_experts:
        text += f" (experts: EP {parallel.ep}, TP {parallel.etp}, DP {config.expert_replicas})"
    return text


def weights_line(spec: RunSpec, parameter_count: int) -> str:
    """Return a line that says how large the model is, and where its weights come from."""
    run = spec.config.run
    if spec.start.checkpoint:
        source = f"from {spec.start.checkpoint.path}"
    elif run.init_from_hf:
        source = f"from the Hugging Face model {run.init_from_hf}"
    else:
        source = f"random, from --seed {run.seed}"
    size = f"{parameter_count:,} parameters"
    if spec.config.model.num_experts:
        active = parameter_count - unchosen_parameters(spec.config.model)
        size += f" ({active:,} active for a token)"
    return f"weights: {size}, {source}"


def training_lines(spec: RunSpec, splits: Splits) -> Iterator[str]:
    """Yield how many tokens the job has yet to train on, and from which datasets."""
    iterations = spec.iterations_left
    seq_length = spec.config.model.seq_length
    if iterations:
        tokens = spec.samples_in_next(iterations) * seq_length
        tokens_so_far = spec.start.consumed_samples * seq_length
        noun = "iterations" if iterations > 1 else "iteration"
        so_far = f", after {tokens_so_far:,} so far" if tokens_so_far else ""
        yield f"training: {tokens:,} tokens in {iterations:,} {noun}{so_far}"
        if splits.packing:
            yield splits.packing
        if splits.shares:
            yield _dataset_table(splits.shares, seq_length)
            yield from _repetition_notice(splits.shares)
    if spec.config.logging.log_throughput:
        yield FLOP_CONVENTION


def _dataset_table(shares: Sequence[DatasetShare], seq_length: int) -> str:
    rows = [["dataset", "share", "tokens", "epochs at the end"]]
    for dataset in shares:
        percent = f"{_three_digits(100 * dataset.share)}%"
        tokens = f"{dataset.samples * seq_length:,}"
        rows.append([dataset.name, percent, tokens, _three_digits(dataset.epochs)])
    return format_table(rows)


def _repetition_notice(shares: Sequence[DatasetShare]) -> Iterator[str]:
    """Yield a notice if the run goes on reading datasets that it will have read many times."""
    repeated = [dataset for dataset in shares if dataset.epochs > MANY_EPOCHS and dataset.samples]
    if not repeated:
        return
    repeated.sort(key=lambda dataset: -dataset.epochs)
    counts = [f"{dataset.name} {_three_digits(dataset.epochs)} times" for dataset in repeated]
    yield (
        f"notice: the run reads {first_few(counts)}, which the model may learn by heart; watch the "
        "validation loss, or give more data, other weights or a shorter run"
    )


def _three_digits(value: float) -> str:
    """Return the value with at least three significant digits, and with no exponent."""
    if not value:
        return "0"
    decimals = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}"


def evaluating_line(config: Config, splits: Splits) -> str:
    """Return a line that says how many tokens of each set --skip-train will evaluate."""
    sets = [*splits.valid_sets.items(), ("validation", splits.valid), ("test", splits.test)]
    sizes = []
    for name, samples in sets:
        if not samples:
            continue
        if isinstance(samples, OnePass):
            count = len(samples)
        else:
            count = config.run.eval_iters * config.global_batch_size
        sizes.append(f"{count * config.model.seq_length:,} tokens of {name}")
    return f"evaluating: {', '.join(sizes)}"


def checkpoints_line(config: Config) -> str:
    """Return a line that says when the job saves, or what is at risk if it does not."""
    flags = config.checkpoint
    if not flags.save:
        when = "none, so the trained weights will not be kept; for that, give --save"
    elif not flags.save_interval:
        when = f"in {flags.save}, only as the job ends; give --save-interval to survive a kill"
    else:
        when = f"in {flags.save}, every {flags.save_interval} iterations and as the job ends"
    return f"checkpoints: {when}"
