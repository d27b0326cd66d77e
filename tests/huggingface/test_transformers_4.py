"""transformers 4 reads an export as transformers 5 does. It is installed beside it for this."""

import json
import os
import subprocess
import sys

import pytest
import transformers

from megasel.checkpoint.reader import open_checkpoint
from tests.data.helpers import write_book
from tests.huggingface.models import (
    BATCH,
    FAMILIES,
    MIXTURES,
    MODELS,
    QUIET,
    export,
    load_model,
    loss_of,
    save_byte_level_tokenizer,
)
from tests.huggingface.on_ranks import train_and_save
from tests.huggingface.test_export import BASE, EXPORTABLE
from tests.huggingface.test_families import EXTENSIONS, SAMPLES

pytestmark = pytest.mark.network

TEXT = "The naïve  rank, it's said,\n keeps 12 <|end|> things."
READER = """
import json, sys, torch, transformers
folders, samples, text = json.load(sys.stdin)
samples, results = torch.tensor(samples), {}
for folder, has_tokenizer in folders.items():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model(samples[:, :-1]).logits.flatten(0, 1).double()
        loss = torch.nn.functional.cross_entropy(logits, samples[:, 1:].flatten())
        results[folder] = [loss.item()]
        for use_fast in (True, False) * has_tokenizer:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, use_fast=use_fast)
            results[folder] += [[tokenizer(text).input_ids, tokenizer.eos_token_id]]
    except Exception as error:
        results[folder] = repr(error)
print(json.dumps([transformers.__version__, results]))
"""
# transformers 4 has no way to compute these. It must then stop, and not compute something else.
BEYOND_IT = {"gemma3_text-one-rope", "nemotron", "imported-olmo2-16"}
BEYOND_IT |= {"qwen2_moe", "imported-qwen2_moe-21"}


def test_loss_and_ids(copied, tmp_path):
    older = tmp_path / "older"
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", older]
    subprocess.run([*install, "transformers==4.57.*"], check=True, timeout=600)

    runs = {name: BASE + flags for name, flags in EXPORTABLE.items()}
    book = write_book(tmp_path / "book.txt")
    runs["pieces"] = f"--data-path {book} --num-layers 1 --seq-length 32 {QUIET}"
    imports = [*((name, "") for name in MODELS | FAMILIES), *(case[:2] for case in EXTENSIONS)]
    imports += [("olmo2", "--rotary-seq-len-interpolation-factor 2")]
    imports += [(name, "") for name in MIXTURES]
    kinds = {"qwen": "Qwen2Tokenizer", "gpt2": "GPT2Tokenizer"}
    for index, (name, flags) in enumerate(imports):
        source = copied(name, f"source{index}")
        settings = {"tokenizer_class": kinds.get(name[:4], "PreTrainedTokenizerFast")}
        settings |= {"eos_token": "<|endoftext|>", "additional_special_tokens": ["<|end|>"]}
        settings |= {"image_token": "<|end|>"} if "gemma" in name else {}
        save_byte_level_tokenizer(source, 90, add_prefix_space=index % 2 == 1, **settings)
        runs[f"imported-{name}-{index}"] = f"--init-from-hf {source} {BATCH} {flags}"
    train_and_save(1, {tmp_path / f"{name}-run": flags for name, flags in runs.items()})

    expected = {}
    for name in runs:
        run, output = tmp_path / f"{name}-run", tmp_path / name
        assert export(run, output) == 0
        expected[name] = [pytest.approx(loss_of(load_model(output), SAMPLES), abs=1e-5)]
        if (own := open_checkpoint(run, pytest.fail).tokenizer()).files:
            ids = [*own.prefix, *own.encode(TEXT), *own.suffix]
            assert transformers.AutoTokenizer.from_pretrained(output)(TEXT).input_ids == ids, name
            expected[name] += [[ids, own.eod]] * 2
    folders = {name: len(results) > 1 for name, results in expected.items()}
    printed = subprocess.check_output(
        [sys.executable, "-c", READER],
        input=json.dumps([folders, SAMPLES.tolist(), TEXT]),
        env=os.environ | {"PYTHONPATH": str(older)},
        cwd=tmp_path,
        text=True,
        timeout=600,
    )
    version, results = json.loads(printed.splitlines()[-1])
    assert version.startswith("4.57")
    wrong = {name: results[name] for name in runs if results[name] != expected[name]}
    assert wrong.keys() == BEYOND_IT, json.dumps(wrong)
    assert all(isinstance(error, str) for error in wrong.values()), wrong
