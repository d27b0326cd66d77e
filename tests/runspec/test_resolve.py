"""Resolving a command against the stored checkpoints, without training."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from megasel.checkpoint.manifest import GIVEN, METADATA, read_manifest
from megasel.config.launch import Launch
from megasel.errors import UserError
from megasel.runspec.command_line import parse_run
from megasel.runspec.learning_rate import LearningRate
from megasel.runspec.spec import resolve
from megasel.runspec.start import find_start
from tests.checkpoint.runs import checkpoint, contents, edit_manifest
from tests.ranks import ROOT, read_metrics, words

FORMATS = Path(__file__).parents[1] / "checkpoint" / "formats"


def spec_of(flags):
    config = parse_run(words(f"--mock-data {flags}"), world_size=1)
    return resolve(config, find_start(config, Launch(), None, Mock()))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["v1", "v1-biases", "v1-batch-change", "v2", "v2-ramp", "v3"])
def test_a_stored_run_goes_on_with_the_samples_and_rates_that_it_had(name):
    """Each folder has the metrics of the whole run that saved its checkpoint."""
    spec = spec_of(f"--load {FORMATS / name}")
    # The metrics of v1 have only losses, but v2 is the same run in the next format.
    recorded = "v2" if name == "v1" else name
    rows = read_metrics(FORMATS / recorded / "metrics.jsonl")[spec.start.iteration :]
    assert spec.iterations_left == len(rows) > 0
    rate = LearningRate(spec.lr_schedule)
    for done, row in enumerate(rows):
        consumed = spec.start.consumed_samples + spec.samples_in_next(done + 1)
        assert consumed == row["consumed_samples"]
        assert rate.at(spec.start.trained_samples + spec.samples_in_next(done)) == row["lr"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flag", "iteration", "consumed_samples", "trained_samples"),
    [("", 2, 8, 8), ("--no-load-optim", 2, 8, 0), ("--finetune", 0, 0, 0)],
)
def test_each_way_of_loading_has_its_position(flag, iteration, consumed_samples, trained_samples):
    spec = spec_of(f"--load {FORMATS / 'v3'} {flag}")
    assert spec.start.iteration == spec.config.resumed_iterations == iteration
    assert spec.start.consumed_samples == spec.config.resumed_samples == consumed_samples
    assert spec.start.trained_samples == trained_samples


def test_after_falling_back_the_flags_are_those_of_the_checkpoint_that_is_loaded(tmp_path):
    run = shutil.copytree(FORMATS / "v3", tmp_path / "run")
    newest = shutil.copytree(checkpoint(run, 2), checkpoint(run, 3))
    (run / "latest_checkpointed_iteration.txt").write_text("3")
    saved = read_manifest(newest)
    edit_manifest(
        newest,
        flags=saved.flags | {"lr": 0.5},
        model=dataclasses.replace(saved.model, hidden_dropout=0.5),
        progress=saved.progress | {"iteration": 3},
    )
    whole = spec_of(f"--load {run}")
    assert (whole.lr_schedule.peak, whole.config.model.hidden_dropout) == (0.5, 0.5)

    (newest / METADATA).write_bytes(b"damaged")
    fallen_back = spec_of(f"--load {run}")
    assert fallen_back.start.iteration == 2
    assert fallen_back.lr_schedule.peak == fallen_back.flags_to_save["lr"] == saved.flags["lr"]
    assert fallen_back.config.model.hidden_dropout == saved.model.hidden_dropout


def test_resolving_writes_nothing_and_does_not_record_the_exit_flags(tmp_path):
    run = shutil.copytree(FORMATS / "v1", tmp_path / "run")
    before = contents(tmp_path)
    spec = spec_of(f"--load {run} --save {run} --exit-interval 3")
    assert contents(tmp_path) == before
    assert spec.flags_to_save[GIVEN] == ["load", "mock_data", "save"]


def test_the_inherited_flags_are_named_before_a_refusal_that_they_cause():
    config = parse_run(words(f"--mock-data --load {FORMATS / 'v3'} --lr-warmup-iters 6"), 1)
    notices = []
    with pytest.raises(UserError, match="warm-up takes 24 samples, but its schedule has 20"):
        resolve(config, find_start(config, Launch(), None, Mock()), notices.append)
    (notice,) = notices
    assert "--train-iters 5" in notice


def test_a_command_that_loads_nothing_is_read_without_torch():
    script = (
        "import sys; from megasel.runspec import command_line, learning_rate; "
        "learning_rate.new_schedule(command_line.parse_run([], 1)); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
