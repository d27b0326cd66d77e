"""Two published models on real text: import, one step that changes nothing, export."""

import json
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import pyarrow.parquet
import pytest
import torch
import transformers

from megasel.cli.main import main
from megasel.data.corpus import open_corpus
from megasel.huggingface.hub import CONFIG_FILE, GENERATION_FILE, read_object, without_loader_keys
from megasel.runspec.command_line import parse_run
from tests.huggingface.models import (
    QUIET,
    export,
    first_samples,
    load_model,
    loss_of,
    same_bits,
    tensors_in,
)
from tests.ranks import pretrain, words
from tests.steps import PACKED, PP2, SHARDED, SP, TP2

pytestmark = pytest.mark.network

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = f"--seq-length 48 --micro-batch-size 1 --global-batch-size 2 --train-iters 1 --lr 0 {QUIET}"
# Some English prose.
FLAGS += f"--data-path {Path(__file__).parents[2] / 'README.md'} --split 1,0,0 "
PROMPT = "The capital of France is"


def generated(folder):
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    return load_model(folder).generate(**prompt, max_new_tokens=6, do_sample=False).tolist()


@cache
def original(name):
    """The model's folder, and transformers' loss and continuation."""
    config = parse_run(words(f"--init-from-hf {name} {FLAGS}"), 1)
    splits = open_corpus(config.data, config.tokenizer, print).splits(
        seq_length=48, seed=config.run.seed, train_samples=2, valid_samples=0, test_samples=0
    )
    folder = Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).parent
    return folder, loss_of(load_model(folder), first_samples(splits.train, 2)), generated(folder)


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        (DISTILGPT2, 4, TP2 + SP + PP2),
        (DISTILGPT2, 1, ""),
        (SMOLLM2, 3, "--tensor-model-parallel-size 3" + SP),
        (SMOLLM2, 4, PP2 + SHARDED),
        (SMOLLM2, 1, ""),
    ],
)
def test_loss_and_round_trip(tmp_path, name, ranks, layout):
    flags = f"--init-from-hf {name} {FLAGS} {layout} --save {tmp_path / 'run'}"
    (loss,) = pretrain(flags, ranks).column("loss")
    folder, expected, continuation = original(name)
    print(f"{name} {' '.join(words(layout))}: {loss:.7f}, {abs(loss - expected):.1e} off")
    assert loss == pytest.approx(expected, abs=1e-4)

    weights = {k: v for k, v in tensors_in(folder).items() if not k.endswith(".attn.bias")}
    changed = (
        dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0) if name == DISTILGPT2 else {}
    )
    output = tmp_path / "model"
    assert export(tmp_path / "run", output, "--dtype bfloat16" * (name == SMOLLM2)) == 0
    assert same_bits(weights, tensors_in(output))
    assert generated(output) == continuation
    templates = [
        transformers.AutoTokenizer.from_pretrained(f).chat_template for f in (folder, output)
    ]
    assert templates[0] == templates[1]
    assert read_object(output / GENERATION_FILE) == read_object(folder / GENERATION_FILE)
    assert (
        read_object(output / CONFIG_FILE).items()
        >= (without_loader_keys(read_object(folder / CONFIG_FILE)) | changed).items()
    )


def test_training_goes_on_with_packed_parquet_under_a_budget(tmp_path, capsys):
    data, run, output = tmp_path / "text.parquet", tmp_path / "run", tmp_path / "model"
    paragraphs = [each for text in topics.values() for each in text.split("\n\n")]
    pyarrow.parquet.write_table(pyarrow.table({"text": paragraphs}), data)
    flags = (
        f"--init-from-hf {SMOLLM2} --data-path {data} {PACKED} --calculate-per-token-loss {PP2} "
        f"--seq-length 256 --micro-batch-size 1 --global-batch-size 2 --train-iters 5 {QUIET} "
    )
    assert main(["plan", "--json", *words(flags)]) == 0
    fixed = json.loads(capsys.readouterr().out)["alternatives"]
    budget = (fixed["none"]["peak_bytes"] + fixed["full"]["peak_bytes"]) // 2
    done = pretrain(flags + f"--memory-budget {budget} --save {run}", 2)
    peak = max(map(max, done.column("peak_bytes")))
    assert peak <= budget < fixed["none"]["peak_bytes"]

    config = parse_run(words(flags), 2)
    corpus = open_corpus(config.data, config.tokenizer, print)
    splits = corpus.splits(
        seq_length=256, seed=config.run.seed, train_samples=10, valid_samples=0, test_samples=0
    )
    samples, model = first_samples(splits.train, 2), load_model(SMOLLM2)
    documents = [
        document
        for sample in samples
        for document in sample.tensor_split(torch.where(sample == corpus.tokenizer.eod)[0] + 1)
        if len(document) > 1
    ]
    total = sum(loss_of(model, each[None]) * (len(each) - 1) for each in documents)
    loss, expected = done.column("loss")[0], total / sum(len(each) - 1 for each in documents)
    print(f"{len(documents)} documents: {loss:.7f}, {abs(loss - expected):.1e} off")
    print(f"peak {peak:,} of {budget:,}; without recomputation {fixed['none']['peak_bytes']:,}")
    assert loss == pytest.approx(expected, abs=1e-4)
    assert loss != pytest.approx(loss_of(model, samples), abs=1e-2)

    assert export(run, output) == 0
    assert "Paris" in transformers.AutoTokenizer.from_pretrained(output).decode(*generated(output))
