"""What is asked of the hub, with a stand-in for its client or with its cache alone."""

import os
import shutil
import subprocess
import sys

import huggingface_hub.utils
import pytest

from megasel.errors import UserError
from megasel.huggingface.hub import find_weight_files
from megasel.runspec.command_line import parse_run
from tests.ranks import ROOT

FLAGS = ["--init-from-hf", "someone/tiny", "--mock-data"]
COMMIT = "c0ffee00" * 5


@pytest.fixture
def hub(copied, tmp_path, monkeypatch):
    """The snapshot's folder, and each request's revision."""
    remote, snapshot, requests = copied("llama"), tmp_path / COMMIT, []
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors"):
        (remote / unwanted).touch()

    def download(name, file, revision):
        if name != "someone/tiny":
            raise OSError("404 Client Error.")
        if not (remote / file).exists():
            raise huggingface_hub.utils.EntryNotFoundError(file)
        requests.append(revision)
        snapshot.mkdir(exist_ok=True)
        return shutil.copy(remote / file, snapshot)

    def cached(name, file):
        return str(snapshot / file) if (snapshot / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return snapshot, requests


def test_weights_come_later_and_from_the_same_commit(hub, saved):
    snapshot, requests = hub
    assert parse_run(FLAGS, 1).model.hidden_size == 32
    assert not list(snapshot.glob("*.safetensors"))

    shards = sorted(file.name for file in saved("llama").glob("*.safetensors"))
    assert find_weight_files("someone/tiny") == [snapshot / shard for shard in shards]
    assert sorted(f.name for f in snapshot.iterdir() if f.suffix != ".json") == shards
    assert requests == [None] + [COMMIT] * (1 + len(shards))


def test_the_real_client_finds_a_cached_model_offline(saved, tmp_path):
    """In a new process, where no other package has imported the client's lazy modules."""
    model = tmp_path / "models--someone--tiny"
    snapshot = shutil.copytree(saved("gpt2"), model / "snapshots" / COMMIT)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(COMMIT)
    program = (
        "from megasel.huggingface.hub import config_file, model_file, find_weight_files; "
        "assert model_file('someone/tiny', 'vocab.json') is None; "
        "print(config_file('someone/tiny').parent, *find_weight_files('someone/tiny'))"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert printed == f"{snapshot} {snapshot / 'model.safetensors'}\n"


def test_an_unknown_name(hub):
    with pytest.raises(UserError, match=r"no local folder, .* \(404 Client Error.\); check"):
        parse_run(["--init-from-hf", "someone/else"], 1)


def test_a_missing_package_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="--init-from-hf needs the package huggingface_hub"):
        parse_run(FLAGS, 1)
    assert find_weight_files(str(saved("gpt2")))
