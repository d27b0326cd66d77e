"""Two published models on real text: import, one step that changes nothing, export."""

from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from megasel.cli.pretrain import parse_run
from megasel.data.corpus import open_corpus
from megasel.huggingface.hub import CONFIG_FILE, GENERATION_FILE, read_object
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
from tests.steps import PP2, SHARDED, SP, TP2

pytestmark = pytest.mark.network

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = f"--seq-length 48 --micro-batch-size 1 --global-batch-size 2 --train-iters 1 --lr 0 {QUIET}"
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
    # One download for the ranks and for this process, whatever XDG_CACHE_HOME says.
    environment = {"HF_HUB_CACHE": str(huggingface_hub.constants.HF_HUB_CACHE)}
    flags = f"--init-from-hf {name} {FLAGS} {layout} --save {tmp_path / 'run'}"
    (loss,) = pretrain(flags, ranks, environment=environment).column("loss")
    folder, expected, continuation = original(name)
    print(f"{name} {' '.join(words(layout))}: {loss:.7f}, {abs(loss - expected):.1e} off")
    assert loss == pytest.approx(expected, abs=1e-4)

    weights = {k: v for k, v in tensors_in(folder).items() if not k.endswith(".attn.bias")}
    changed = (
        dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0) if name == DISTILGPT2 else {}
    )
    output = tmp_path / "model"
    assert export(tmp_path / "run", output) == 0
    assert same_bits(weights, tensors_in(output))
    assert generated(output) == continuation
    templates = [
        transformers.AutoTokenizer.from_pretrained(f).chat_template for f in (folder, output)
    ]
    assert templates[0] == templates[1]
    assert read_object(output / GENERATION_FILE) == read_object(folder / GENERATION_FILE)
    assert (
        read_object(output / CONFIG_FILE).items()
        >= (read_object(folder / CONFIG_FILE) | changed).items()
    )
