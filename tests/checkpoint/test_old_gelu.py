"""In format 1, a model with biases had the exact GELU, with no flag to say so."""

import json
import shutil
from pathlib import Path

import pytest

from megasel.cli.main import main
from megasel.config.reading import parse_config
from megasel.runspec.resume import as_restarted
from tests.checkpoint.runs import checkpoint, train
from tests.ranks import read_metrics, warnings_in

# megasel 0.1.0 wrote iteration 2 of these flags, and the metrics of the whole run.
OLD = Path(__file__).parent / "formats" / "v1-biases"
FLAGS = (
    "--num-layers 1 --hidden-size 4 --num-attention-heads 2 --ffn-hidden-size 8 --seq-length 8 "
    "--micro-batch-size 4 --mock-data --vocab-size 16 --train-iters 4 --lr 0.05 --eval-iters 0 "
    "--init-method-std 0.5 --fp64 --distributed-backend gloo"
)


def test_an_old_run_keeps_its_gelu_through_new_checkpoints_and_export(tmp_path):
    run = shutil.copytree(OLD, tmp_path / "run")
    losses = [row["loss"] for row in read_metrics(OLD / "metrics.jsonl")]
    for iteration in (3, 4):
        resumed = train(f"{FLAGS} --load {run} --save {run} --exit-interval 1")
        assert not warnings_in(resumed.output)
        assert resumed.column("loss") == pytest.approx([losses[iteration - 1]], rel=1e-10)
    for iteration in (2, 4):
        output = tmp_path / f"hf{iteration}"
        flags = f"export --load {checkpoint(run, iteration)} --output {output} --no-tokenizer"
        assert main(flags.split()) == 0
        assert json.loads((output / "config.json").read_text())["activation_function"] == "gelu"
    control = train(f"{FLAGS} --load {checkpoint(run, 2)} --no-bias-gelu-fusion false")
    assert "GELU had the exact form" in control.output
    assert control.column("loss") != pytest.approx(losses[2:], rel=1e-8)


def test_a_restarted_job_knows_its_old_checkpoint(tmp_path, monkeypatch):
    shutil.copytree(OLD, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    flags = f"{FLAGS} --save run --save-interval 2 --metrics-file run/metrics.jsonl"
    assert as_restarted(parse_config(flags.split()))
    assert not as_restarted(parse_config(f"{flags} --lr 0.01".split()))
