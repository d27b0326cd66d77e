"""The `megasel` command's other subcommands, each from its start to its exit."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import WORKERS, write_text
from benchmarks.features.commands import megasel, run, script
from benchmarks.features.sizes import Size
from benchmarks.features.table import Row
from megasel.data.default_corpus import default_documents

PROMPT, NEW_TOKENS = "17 4 256 99 3", 47
TOKENIZER_TEXT_BYTES, TOKENIZER_PIECES = 300_000, 1_777


def preprocess(size: Size, folder: Path) -> Iterator[Row]:
    pool, sample, text = default_documents(), folder / "sample.jsonl", folder / "text.jsonl"
    write_text(sample, TOKENIZER_TEXT_BYTES, pool)
    write_text(text, size.text_bytes, pool)
    command = megasel("preprocess", "--output-prefix", folder / "data", "--workers", WORKERS)
    run([*command, "--input", sample, "--vocab-size", TOKENIZER_PIECES])
    model = folder / "data.model"
    own = run([*command, "--input", text, "--tokenizer-model", model, "--append-eod"])
    bare = run(script("bare_tokenizer", model, text, WORKERS))
    yield Row("`preprocess`", own.seconds, "The bare tokenizer, which writes nothing", bare.seconds)


def plan(size: Size, folder: Path) -> Iterator[Row]:
    job = [*size.planned_job.split(), "--hardware", "H100", "--bf16", "--micro-batch-size", "1"]
    layout = "--pipeline-model-parallel-size 3 --tensor-model-parallel-size 2 --sequence-parallel"
    fitting = "--data-parallel-sharding-strategy optim_grads_params --memory-budget auto"
    baseline = run(["-c", "import torch"])
    planned = run(megasel("plan", *job, *layout.split(), *fitting.split()))
    yield Row("`plan`", planned.seconds, "`import torch`", baseline.seconds)
    searched = run(megasel("plan", *job, "--search"))
    yield Row("`plan --search`", searched.seconds, "`import torch`", baseline.seconds)


def export(size: Size, folder: Path) -> Iterator[Row]:
    """And `sample`, whose peer reads the exported model."""
    saved, exported = folder / "run", folder / "model"
    one_step = ["--micro-batch-size", "1", "--train-iters", "1", "--eval-iters", "0"]
    run(megasel("pretrain", *size.model_flags, *one_step, "--save", saved))

    own = run(megasel("export", "--load", saved, "--output", exported))
    peer = run(script("plain_transformers", "save", exported, folder / "copy"))
    yield Row("`export`", own.seconds, "`from_pretrained` and `save_pretrained`", peer.seconds)

    greedy = ["--prompt", PROMPT, "--max-new-tokens", NEW_TOKENS, "--temperature", "0"]
    own = run(megasel("sample", "--load", saved, *greedy))
    peer = run(script("plain_transformers", "generate", exported, PROMPT, NEW_TOKENS))
    if own.lines[-1].text.split() != peer.lines[-1].text.split():
        raise SystemExit(f"the samples differ:\n{own.lines[-1].text}{peer.lines[-1].text}")
    yield Row("`sample`", own.seconds, "`from_pretrained` and `generate`", peer.seconds)
