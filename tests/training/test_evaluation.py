"""Baselines, validation sets and --skip-train, held to transformers' losses."""

import math
import re
from statistics import fmean

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoint.runs import (
    EXACT_KEYS,
    MOCK,
    Job,
    contents,
    into,
    message_of,
    refusal,
    saved,
    succeeded,
    train,
    train_each,
)
from tests.data.helpers import write_documents
from tests.huggingface.models import VOCAB, load_model, loss_of, save_random_model
from tests.ranks import read_metrics, warnings_in
from tests.steps import PP2, SHARDED, TP2
from tests.training.faults import damaged_test_data, no_baseline, no_optimizer

LENGTH = 8
SAMPLES = {"web": 40, "books": 3, "wiki": 8, "code": 8, "final": 8}
TOLERANCE = 1e-5


class Data:
    """Each set is one document, so its samples are the same in any order."""

    def __init__(self, folder):
        self.folder, self.model = folder, save_random_model("qwen2", folder / "model")
        self.reference, self.rows = load_model(self.model), {}
        for seed, (name, count) in enumerate(SAMPLES.items()):
            tokens = np.random.default_rng(seed).integers(VOCAB, size=count * LENGTH + 1)
            write_documents(folder / name, [[tokens.tolist()]])
            self.rows[name] = torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)
        self.shape = (
            f"--init-from-hf {self.model} --seq-length {LENGTH} --micro-batch-size 2 "
            "--global-batch-size 4 --distributed-backend gloo "
        )
        # Few evaluations, so that each reads a whole epoch.
        self.flags = self.shape + (
            f"--train-data-path 1 {folder}/web 3 {folder}/books --test-data-path {folder}/final "
            f"--valid-data-path {folder}/wiki {folder}/code --multiple-validation-sets "
            "--train-iters 5 --eval-iters 2 --lr 0.01 "
        )

    def loss(self, *names):
        rows = torch.cat([self.rows[name] for name in names])
        return pytest.approx(loss_of(self.reference, rows), abs=TOLERANCE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(data):
    return train(data.flags + into(data.folder / "run") + "--save-interval 2 --eval-interval 9")


def test_the_start_names_weights_tokens_and_datasets(data, run):
    count = data.reference.num_parameters()
    assert f"weights: {count:,} parameters, from the Hugging Face model {data.model}" in run.output
    assert "training: 160 tokens in 5 iterations\n" in run.output
    assert re.search(r"/web +25\.0% +40 +0\.125\n.*/books +75\.0% +120 +4\.80\n", run.output)
    assert f"notice: the run reads {data.folder}/books 4.80 times, " in run.output


def test_the_baseline_is_transformers_loss_on_each_set(data, run):
    first, last = run.metrics[0], run.metrics[-1]
    assert run.column("iteration") == [1, 2, 3, 4, 5]
    assert len(run.column("loss")) == 5
    assert first["baseline_loss/wiki"] == data.loss("wiki") != first["baseline_loss/code"]
    assert first["baseline_loss/code"] == data.loss("code") != last["valid_loss/code"]
    assert last["valid_loss"] == fmean([last["valid_loss/wiki"], last["valid_loss/code"]])
    assert last["test_ppl"] == math.exp(last["test_loss"])
    shown = run.output.index(" validation-wiki loss at iteration 0 | lm loss value: ")
    assert shown < run.output.index("] iteration")

    events = EventAccumulator(str(data.folder / "run/tensorboard")).Reload()
    expected = {
        "lm loss validation": {0: first["baseline_loss"], 5: last["valid_loss"]},
        "lm loss validation-code ppl": {0: first["baseline_ppl/code"], 5: last["valid_ppl/code"]},
        "lm loss test vs samples": {20: last["test_loss"]},
    }
    for tag, points in expected.items():
        assert {each.step: each.value for each in events.Scalars(tag)} == pytest.approx(points)


def test_skip_train_repeats_the_runs_losses_and_leaves_it_alone(data, run, tmp_path):
    before, flags = contents(data.folder / "run"), data.flags + into(data.folder / "run")
    same_command = train(flags + "--skip-train --activation-budget 0.5", no_optimizer)
    assert "metrics.jsonl stays as it is" in same_command.output
    assert " validation loss at iteration 5 on test set | " in same_command.output
    assert " validation-code loss at iteration 5 on validation set | " in same_command.output
    assert not warnings_in(same_command.output)

    flags += f"--skip-train --metrics-file {tmp_path}/losses --tensorboard-dir {tmp_path}/curves "
    for suffix in ("bin", "idx"):
        (data.folder / f"unopened.{suffix}").write_text("damaged")
    flags += f"--train-data-path {data.folder}/unopened "
    train(flags + "--ckpt-step 2")
    earlier, latest = train(flags).metrics
    assert (earlier["iteration"], latest["iteration"]) == (2, 5)
    for key in ("valid_loss/wiki", "valid_loss/code", "test_loss"):
        assert earlier[key] != latest[key] == run.metrics[-1][key]
    assert contents(data.folder / "run") == before
    assert [path.name for path in tmp_path.iterdir()] == ["losses"]


def test_only_a_new_curve_gets_a_baseline(data, run, tmp_path):
    flags = data.flags + "--eval-interval 9 "
    branch = train(flags + f"--load {data.folder}/run --ckpt-step 4 --save {tmp_path}")
    assert branch.metrics[0]["baseline_loss"] != run.metrics[0]["baseline_loss"]
    assert " validation-wiki loss at iteration 4 | " in branch.output
    assert branch.metrics[0]["valid_loss"] == run.metrics[-1]["valid_loss"]
    resumed = train(flags + into(tmp_path) + "--train-iters 6")
    assert "training: 32 tokens in 1 iteration, after 160 so far" in resumed.output
    assert not resumed.column("baseline_loss")


def test_on_two_ranks(data):
    only = data.flags + "--skip-train "
    # Dropout would show a shifted generator, and FSDP2 runs for the first time in the baseline.
    training = data.flags + f"{SHARDED} --bf16 --hidden-dropout 0.1 --train-iters 2"
    jobs = [only + PP2, only + TP2, training, Job(training, no_baseline), MOCK + "--skip-train"]
    *runs, refused = train_each(2, jobs)
    pipeline, tensor, with_baseline, without = map(succeeded, runs)
    for each in (pipeline, tensor):
        (row,) = each.metrics
        assert row["valid_loss/code"] == data.loss("code")
        assert row["test_loss"] == data.loss("final")
        assert f"weights: {data.reference.num_parameters():,} parameters" in each.output
    assert with_baseline.column("baseline_loss")
    assert not without.column("baseline_loss")
    for key in (*EXACT_KEYS, "valid_loss", "test_loss", "activation_bytes"):
        assert with_baseline.column(key) == without.column(key) != []
    assert "no weights to evaluate" in message_of(refused)


def test_skip_train_with_nothing_to_evaluate_is_refused(data):
    flags = data.shape + f"--skip-train --data-path {data.folder}/web "
    assert "no data to evaluate on" in refusal(flags + "--split 1,0,0")
    assert "raise --eval-iters" in refusal(flags + "--split 0,1,0 --eval-iters 0")


def test_published_weights_are_no_substitute_for_a_missing_checkpoint(data, tmp_path):
    assert "no checkpoint to evaluate" in refusal(data.flags + f"--skip-train --load {tmp_path}/x")


def test_damaged_test_data_does_not_cost_the_last_checkpoint(tmp_path):
    assert "is damaged" in refusal(MOCK + into(tmp_path) + "--eval-iters 1", damaged_test_data)
    assert saved(tmp_path) == [8]
    assert len(read_metrics(tmp_path / "metrics.jsonl")) == 8
