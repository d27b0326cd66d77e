"""The job script under Apptainer and pyxis, for which small programs stand in.

They keep to what those tools' manuals and sources say of options, variables and folders.
"""

import json
import os
import subprocess
import sys

import pytest
from torch.distributed.elastic.utils.api import macros
from torch.distributed.run import parse_args

from tests.ranks import ROOT

SCRIPT = ROOT / "scripts" / "pretrain.sbatch"
# `apptainer exec [OPTIONS] IMAGE COMMAND`. --cleanenv keeps only the prefixed variables. A
# container that does not mount the working folder is imitated by losing it from the arguments.
APPTAINER = f"""\
#!{sys.executable}
import os, sys
words = sys.argv[2:]
image = next(at for at, word in enumerate(words) if not word.startswith("--"))
options, command = words[:image], words[image + 1 :]
assert words[image] == "my image.sif"
prefix = "APPTAINERENV_"
passed = {{k.removeprefix(prefix): v for k, v in os.environ.items() if k.startswith(prefix)}}
of_image = {{"PATH": os.defpath, "PYTHONPATH": {str(ROOT)!r}}}
if "--contain" in options:
    command[1:] = [word.replace(os.getcwd(), "/not-mounted") for word in command[1:]]
of_host = {{}} if "--cleanenv" in options else os.environ
os.execve(command[0], command, of_host | of_image | passed)
"""
# With pyxis, a task starts in the image's folder, and PyTorch images get torchrun's variables.
SRUN = f"""\
#!{sys.executable}
import json, os, sys
words = sys.argv[1:]
task = words.index("bash")
json.dump(words[:task], open("srun.json", "w"))
options = dict(word.split("=", 1) for word in words[:task] if "=" in word)
if "--container-image" in options:
    os.chdir(options.get("--container-workdir", "/"))
    os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_RANK="0")
os.execvp("bash", words[task:])
"""
RECORDER = f"""\
#!{sys.executable}
import json, os, sys
if sys.argv[1] == "-c":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
json.dump({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}, open("python.json", "w"))
"""
JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NUM_NODES": "1",
    "SLURM_JOB_NODELIST": "node",
    "SLURM_NODEID": "0",
    "MASTER_ADDR": "127.0.0.1",
}


def install(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def in_apptainer(folder, options, python):
    """Return a value for PYTHON that runs `python` under the stand-in for Apptainer."""
    return f"'{install(folder / 'apptainer', APPTAINER)}' exec {options} 'my image.sif' '{python}'"


@pytest.fixture
def python(tmp_path):
    return install(tmp_path / "my tools" / "python", RECORDER)


@pytest.fixture
def job(tmp_path, python):
    install(tmp_path / "bin" / "srun", SRUN)

    def run(*flags, **variables):
        path = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "PYTHON": str(python)}
        command = ["bash", SCRIPT, *flags]
        variables = JOB | path | variables
        return subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=60
        )

    return run


def recorded(folder, name="python"):
    return json.loads((folder / f"{name}.json").read_text())


def test_an_interpreters_path_may_have_spaces(job, tmp_path):
    assert job("--seed", "7").returncode == 0
    assert recorded(tmp_path)["arguments"][-2:] == ["--seed", "7"]


@pytest.mark.quick
def test_the_jobs_settings_get_through_cleanenv(job, python, tmp_path):
    settings = {"NCCL_IB_HCA": "mlx5", "CUDA_VISIBLE_DEVICES": "2,3", "SLURM_RESTART_COUNT": "1"}
    # Without these, a run that was meant to stay offline would not.
    settings |= {"WANDB_MODE": "offline", "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": "/scratch/cache"}
    others = {"CUDA_HOME": "/x", "NCCL_DEBUG": "WARN", "APPTAINERENV_NCCL_DEBUG": "INFO"}
    command = in_apptainer(tmp_path, "--nv --cleanenv", python)
    done = job(PYTHON=command, SLURM_GPUS_ON_NODE="2", **settings, **others)
    assert done.returncode == 0, done.stderr
    seen = recorded(tmp_path)
    assert "--nproc-per-node=2" in seen["arguments"]
    assert settings.items() <= seen["variables"].items()
    assert seen["variables"]["NCCL_DEBUG"] == "INFO"
    assert seen["variables"]["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "120"
    assert "CUDA_HOME" not in seen["variables"]


def test_ranks_that_could_not_hear_of_the_time_limit_do_not_start(job, python, tmp_path):
    done = job(PYTHON=in_apptainer(tmp_path, "--contain", python))
    assert done.returncode == 2
    assert f"cannot see {tmp_path}; " in done.stderr
    assert not (tmp_path / "python.json").exists()


@pytest.mark.parametrize(
    "mounts", ["--container-mounts=/data:/data", "--container-mounts /data:/data"]
)
def test_pyxis_gets_the_working_folder_beside_the_users_mounts(job, tmp_path, mounts):
    done = job(SRUN_ARGS=f"--container-image='my image.sqsh' {mounts}", SLURM_NTASKS="2")
    assert done.returncode == 0, done.stderr
    assert recorded(tmp_path, "srun")[-4:] == [
        "--container-image=my image.sqsh",
        f"--container-mounts={tmp_path}:{tmp_path},/data:/data",
        f"--container-workdir={tmp_path}",
        "--container-readonly",
    ]
    seen = recorded(tmp_path)
    assert seen["arguments"][:2] == ["-m", "megasel.pretrain"]
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} & seen["variables"].keys()


def test_without_a_container_srun_gets_only_the_users_options(job, tmp_path):
    assert job(SRUN_ARGS="--label").returncode == 0
    assert recorded(tmp_path, "srun")[-2:] == ["--cpu-bind=none", "--label"]


def test_a_script_that_sbatch_started_in_the_container_names_the_remedy(tmp_path):
    variables = JOB | {"PATH": str(tmp_path)}
    done = subprocess.run(["/bin/bash", SCRIPT], env=variables, capture_output=True, timeout=60)
    assert done.returncode == 2
    assert b"SRUN_ARGS" in done.stderr


def test_torchrun_leaves_the_trainer_its_flags(job, tmp_path):
    flags = ["--log", "a$$b ${local_rank}", "--max", "--node"]
    assert job(*flags).returncode == 0
    parsed = parse_args(recorded(tmp_path)["arguments"][2:])
    assert (parsed.module, parsed.training_script) == (True, "megasel.pretrain")
    assert macros.substitute(parsed.training_script_args, "0")[-4:] == flags
