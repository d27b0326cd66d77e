"""Weights & Biases gets TensorBoard's scalars, and cannot stop a run. Nothing leaves the host."""

import json
import os
import socket
import struct
import sys
import time
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megasel.config.notices import flag_notices
from megasel.config.reading import parse_config
from megasel.reporting.records import Evaluation
from megasel.reporting.wandb_run import WandbRun
from tests.checkpoint.runs import MOCK, into, train
from tests.ranks import warnings_in, words
from tests.reporting.records import make_record

BLOCK, HEADER = 32768, struct.Struct("<IHB")
STAND_IN = """
import json, os, time

class Run:
    step = int(os.environ.get("FIRST_STEP", 0))

    def log(self, row, step, commit):
        exec(os.environ.get("ON_LOG", ""))
        note(step)

    def finish(self, exit_code):
        note(f"exit {exit_code}")

def note(value):
    with open(os.environ["CALLS"], "a") as file:
        print(json.dumps(value), file=file)

def init(id, **_):
    note(id)
    return Run()
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """With no login, no error reports, and as the server a port of this test that is closed."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # Its system monitor would ask cloud providers' addresses about this machine.
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        yield


def records_in(path):
    """W&B's file is a LevelDB log, whose records are cut at the ends of blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), HEADER.size, b""
    while at + HEADER.size <= len(data):
        _, size, kind = HEADER.unpack_from(data, at)
        at += HEADER.size + size
        pieces += data[at - size : at]
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""
        if -at % BLOCK < HEADER.size:
            at += -at % BLOCK


def values_of(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_resumed_job_stores_tensorboards_scalars_under_the_same_id(tmp_path):
    folder = tmp_path / "run"
    flags = MOCK + into(folder) + "--train-iters 4 --eval-iters 1 --eval-interval 3 "
    flags += "--wandb-project plays --wandb-exp-name first try --wandb-entity us "
    with patch.dict(sys.modules, wandb=None):
        first = train(flags + "--exit-interval 2")
    assert first.output.count("warning: Weights & Biases is off") == 1
    assert "install megasel's wandb extra" in first.output
    run_id = (folder / "wandb_run_id.txt").read_text().strip()
    assert not warnings_in(train(flags).output)

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(records_in(file))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.run_id, run.project, run.entity) == (run_id, "plays", "us")
    assert run.display_name == "first try"
    assert values_of(run.config.update)["hidden_size"] == 16
    rows = [values_of(record.history.item) for record in records if record.HasField("history")]
    assert [(row["_step"], row.pop("samples vs steps")) for row in rows] == [(3, 12), (4, 16)]
    stored = {(k, row["_step"]): v for row in rows for k, v in row.items() if k[0] != "_"}
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    tags = [tag for tag in board.Tags()["scalars"] if not tag.endswith(" vs samples")]
    drawn = {(tag, e.step): e.value for tag in tags for e in board.Scalars(tag) if e.step > 2}
    assert {("lm loss", 3), ("lm loss validation", 3), ("lm loss test", 4)} <= drawn.keys()
    assert stored == pytest.approx(drawn, rel=1e-6)


def test_without_a_login_it_warns_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    (warning,) = job(tmp_path, range(1, 3))
    assert "wandb login" in warning


def wandb_run(folder, flags="", resumed_at=0, goes_back=False, warn=pytest.fail):
    return WandbRun(
        parse_config(words(f"--wandb-project a {flags}")).wandb,
        hyperparameters={},
        save=str(folder),
        default_dir=folder,
        resumed_at=resumed_at,
        goes_back=goes_back,
        warn=warn,
    )


def job(folder, iterations, flags="", goes_back=False, saves=True, width=1):
    """The warnings of a job that logs these iterations."""
    warnings = []
    run = wandb_run(folder, flags, iterations[0] - 1, goes_back, warnings.append)
    try:
        for iteration in iterations:
            run.add("x" * width, 1.0, iteration)
            run.write(make_record(iteration))
        run.sync()
        if saves and goes_back:
            run.take_over()
    finally:
        run.close()
    return warnings


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """With a stand-in for the library: a function that takes the calls so far."""
    (tmp_path / "wandb.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))

    def take():
        lines = path.read_text().splitlines()
        path.unlink()
        return list(map(json.loads, lines))

    return take


def test_which_jobs_share_a_run(tmp_path, calls, monkeypatch):
    def run_id(iterations, **options):
        assert not job(tmp_path, iterations, **options)
        return calls()[0]

    first = run_id([1, 2])
    assert run_id([3]) == first
    assert run_id([2], goes_back=True, saves=False) != first
    assert run_id([4]) == first
    assert first != run_id([2], goes_back=True) == run_id([3])
    assert run_id([4], flags="--wandb-id mine") == run_id([5]) == "mine"
    assert run_id([1]) != "mine"
    # The server has the steps of a job that was killed after iteration 3.
    monkeypatch.setenv("FIRST_STEP", "4")
    job(tmp_path, range(2, 6))
    assert calls()[1:] == [4, 5, "exit 0"]
    with patch.object(WandbRun, "sync", side_effect=OSError), pytest.raises(OSError):  # noqa: PT011
        job(tmp_path, [6])
    assert calls()[1:] == [6, "exit 1"]


def test_a_baseline_is_step_0_and_comes_first(tmp_path, calls):
    run = wandb_run(tmp_path)
    run.add("lm loss", 1.0, 1)
    run.add("lm loss validation", 2.0, 0)
    baseline = Evaluation("baseline", 0, 0, 2.0, {}, 0.1)
    run.write(make_record(1, evaluations=(baseline,)))
    run.close()
    assert calls()[1:] == [0, 1, "exit 0"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise RuntimeError('the service is gone')", "the service is gone"),
        ("os.kill(os.getpid(), 9)", "status -9"),
        ("time.sleep(100)", "did not end in time"),
    ],
)
def test_a_later_failure_is_one_warning_and_no_wait(tmp_path, calls, monkeypatch, fault, message):
    monkeypatch.setenv("ON_LOG", fault)
    if "sleep" in fault:
        monkeypatch.setattr("megasel.reporting.wandb_process.FINISH_SECONDS", 0.2)
    start = time.monotonic()
    (warning,) = job(tmp_path, range(1, 500), width=1000)  # Far more than a pipe holds.
    assert message in warning
    assert time.monotonic() - start < 30


def test_empty_values_mean_the_defaults():
    config = parse_config(["--wandb-project", "", "--wandb-save-dir", "--wandb-name", "a"])
    assert (config.wandb.wandb_project, config.wandb.wandb_save_dir) == (None, None)
    assert "--wandb-exp-name has no effect without --wandb-project" in flag_notices(config)
