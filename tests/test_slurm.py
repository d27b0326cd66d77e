"""The shipped job script, unchanged, on a real two-node SLURM."""

import fcntl
import json
import os
import subprocess
import sys
import termios

import pytest

from megasel.data.default_corpus import default_documents
from tests.ranks import ROOT, pretrain
from tests.slurm import reason_to_skip, running_cluster
from tests.test_containers import in_apptainer

SCRIPT = ROOT / "scripts" / "pretrain.sbatch"
ITERATIONS = 12
RECIPE = f"""\
num-layers = 1
hidden-size = 16
seq-length = 16
vocab-size = 400
micro-batch-size = 2
global-batch-size = 4
train-iters = {ITERATIONS}
eval-iters = 0
distributed-backend = "gloo"
distributed-timeout-minutes = 2
"""
AWKWARD = """it's a "run" for $$5 ${local_rank} `date` *; \\n"""
# Stands in for Python, and records what each node was asked to run.
RECORDER = f"""\
#!{sys.executable}
import json, os, sys
json.dump(sys.argv[1:], open("node-" + os.environ["SLURM_NODEID"], "w"))
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := reason_to_skip():
        pytest.skip(reason)
    with running_cluster() as started:
        yield started


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    text = folder / "some text.txt"
    text.write_text("\n\n".join(default_documents())[:40_000])
    (folder / "my recipe.toml").write_text(f"{RECIPE}data-path = {json.dumps(str(text))}\n")
    return folder / "my recipe.toml"


@pytest.fixture(scope="module")
def unbroken_losses(recipe):
    return pretrain(["--config", recipe], 2).column("loss")


def output_of(folder, job):
    path = folder / f"slurm-{job}.out"
    return path.read_text() if path.exists() else ""


class MetricsPipe:
    """A metrics file that holds a run up after a few iterations, so that a signal finds it there.

    It is a pipe that is nearly full. The run blocks on it until the pipe is made larger.
    """

    def __init__(self, path, descriptor):
        self.path = path
        self._descriptor = descriptor
        size = fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 4096)
        self._filler = os.write(descriptor, b"\n" * (size - 2000))

    def has_three_rows(self):
        held = fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4))
        return int.from_bytes(held, sys.byteorder) - self._filler > 1000

    def let_the_run_go_on(self):
        fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, 1 << 17)

    def take_losses(self):
        rows = os.read(self._descriptor, 1 << 17).splitlines()
        return [json.loads(row)["loss"] for row in rows if row]


@pytest.fixture
def metrics(tmp_path):
    os.mkfifo(tmp_path / "metrics")
    descriptor = os.open(tmp_path / "metrics", os.O_RDWR | os.O_NONBLOCK)
    yield MetricsPipe(tmp_path / "metrics", descriptor)
    os.close(descriptor)


def signal_mid_run(cluster, job, metrics, *options):
    """Send SIGUSR1 with scancel's `options`, once the job has trained a few iterations."""
    cluster.wait_for(lambda: metrics.has_three_rows() or cluster.has_ended(job))
    assert not cluster.has_ended(job), output_of(metrics.path.parent, job)
    cluster.run("scancel", *options, "--signal=USR1", job)
    cluster.wait_for((metrics.path.parent / f".megasel-job-{job}" / "exit").exists, pause=0.05)
    metrics.let_the_run_go_on()


def test_a_job_saves_at_the_signal_requeues_and_finishes(
    cluster, recipe, unbroken_losses, metrics, tmp_path
):
    save = tmp_path / AWKWARD
    # Both nodes find the cache empty, and each needs the tokenizer, the tokens and their order.
    flags = ["--save", save, "--load", save, "--data-cache-path", "cache"]
    flags += ["--metrics-file", metrics.path]
    job = cluster.submit("--nodes=2", "--time=60", SCRIPT, recipe, *flags, cwd=tmp_path)
    # What the script's --signal line has SLURM do before the time limit.
    signal_mid_run(cluster, job, metrics, "--batch")
    cluster.wait_for(lambda: cluster.has_ended(job))

    output = output_of(tmp_path, job)
    state = cluster.job(job)
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "1"), output
    stopped, finished = sorted(int(path.name[5:]) for path in save.glob("iter_*"))
    assert 3 <= stopped < finished == ITERATIONS
    assert f"exiting at iteration {stopped}:" in output
    assert f"resumed from {save}/iter_{stopped:07d}" in output
    assert "warning: " not in output
    # The first node's torchrun may close its store before the other has heard that all are done.
    # That one then logs a traceback and succeeds. There must be no other.
    assert output.count("Traceback") == output.count("Error waiting on exit barrier"), output
    assert metrics.take_losses() == unbroken_losses
    assert not list(tmp_path.glob("cache/*partial*")) + list(tmp_path.glob(".megasel-job-*"))


def test_srun_tasks_are_ranks(cluster, recipe, unbroken_losses, metrics, tmp_path):
    """First under the script, with the signal sent to the tasks; then under plain srun."""
    flags = ["--save", "run", "--load", "run", "--metrics-file", metrics.path]
    job = cluster.submit("--nodes=1", "--ntasks=2", SCRIPT, recipe, *flags, cwd=tmp_path)
    signal_mid_run(cluster, job, metrics)
    cluster.wait_for(lambda: cluster.job(job)["Restarts"] == "1" or cluster.has_ended(job))
    cluster.run("scancel", job)
    assert "requeueing" in output_of(tmp_path, job)
    assert "DP 2" in output_of(tmp_path, job)
    losses = metrics.take_losses()
    assert 3 <= len(losses) < ITERATIONS

    command = [sys.executable, ROOT / "pretrain_gpt.py", "--config", recipe, *flags]
    done = cluster.run("srun", "--nodes=2", "--ntasks=2", *command, cwd=tmp_path)
    assert done.stdout.count("resumed from") == 1
    assert losses + metrics.take_losses() == unbroken_losses


def test_tasks_in_a_clean_container_save_requeue_and_finish(
    cluster, recipe, unbroken_losses, metrics, tmp_path
):
    """Without --load, only SLURM's count of restarts tells the second attempt to resume."""
    python = in_apptainer(tmp_path, "--cleanenv", sys.executable)
    flags = ["--save", "run", "--data-cache-path", "cache", "--metrics-file", metrics.path]
    options = ["--nodes=1", "--ntasks=2", SCRIPT, recipe, *flags]
    job = cluster.submit(*options, cwd=tmp_path, PYTHON=python)
    signal_mid_run(cluster, job, metrics, "--batch")
    cluster.wait_for(lambda: cluster.has_ended(job))
    output = output_of(tmp_path, job)
    state = cluster.job(job)
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "1"), output
    assert "DP 2" in output
    assert metrics.take_losses() == unbroken_losses


def test_account_partition_and_gpus_are_sbatchs_own_options(cluster, tmp_path):
    recorder = tmp_path / "python"
    recorder.write_text(RECORDER)
    recorder.chmod(0o755)
    options = ["--nodes=2", "--gpus-per-node=2", "--cpus-per-task=2", "--account=physics"]
    environment = {"PYTHON": str(recorder), "SBATCH_PARTITION": "special"}
    job = cluster.submit(*options, SCRIPT, "--seed", "7", cwd=tmp_path, **environment)
    cluster.wait_for(lambda: cluster.has_ended(job))

    state = cluster.job(job)
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "0"), output_of(tmp_path, job)
    assert (state["Account"], state["Partition"]) == ("physics", "special")
    for node in range(2):
        words = json.loads((tmp_path / f"node-{node}").read_text())
        wanted = {"--nnodes=2", f"--node-rank={node}", "--nproc-per-node=2"}
        assert wanted | {"--master-addr=127.0.0.1"} <= set(words)
        assert words[-2:] == ["--seed", "7"]


@pytest.mark.parametrize(
    ("option", "field", "value"),
    [
        ("--mem=0", "MinMemoryNode", "0"),
        ("--mem=1", "MinMemoryNode", "1M"),
        ("--mem-per-cpu=1", "MinMemoryCPU", "1M"),
        ("--mem-per-gpu=1", "MemPerTres", "gres:gpu:1"),
    ],
)
def test_memory_can_be_asked_for_in_any_of_sbatchs_ways(cluster, tmp_path, option, field, value):
    options = ["--hold", "--gpus-per-node=1", option]
    job = cluster.submit(*options, SCRIPT, cwd=tmp_path)
    assert cluster.job(job)[field] == value
    cluster.run("scancel", job)
    if "-per-" in option:
        fixed = tmp_path / "fixed.sbatch"
        fixed.write_text(SCRIPT.read_text().replace("#SBATCH", "#SBATCH --mem=0\n#SBATCH", 1))
        assert "mutually exclusive" in cluster.run("sbatch", *options, fixed, check=False).stderr


def test_torchrun_may_open_as_many_files_as_its_hard_limit_allows(cluster, tmp_path):
    recorder = tmp_path / "python"
    recorder.write_text("#!/bin/bash\necho $(ulimit -Sn) $(ulimit -Hn) >limits\n")
    recorder.chmod(0o755)
    # SLURM hands the submitting shell's soft limit on to the job.
    submit = ["bash", "-c", 'ulimit -Sn 200 && exec sbatch --wait "$@"', "-"]
    cluster.run(*submit, "--wrap", f"srun {recorder}", cwd=tmp_path)
    assert (tmp_path / "limits").read_text().split()[0] == "200"
    cluster.run(*submit, SCRIPT, cwd=tmp_path, PYTHON=str(recorder))
    soft, hard = (tmp_path / "limits").read_text().split()
    assert soft == hard != "200"


def test_a_wrong_flag_fails_the_job_with_one_message(cluster, tmp_path):
    job = cluster.submit("--nodes=2", "--ntasks=4", SCRIPT, "--sav", "x", cwd=tmp_path)
    cluster.wait_for(lambda: cluster.has_ended(job))
    state = cluster.job(job)
    assert (state["JobState"], state["Restarts"]) == ("FAILED", "0")
    assert output_of(tmp_path, job).count("did you mean --save?") == 1


def test_the_script_keeps_its_own_exit_file():
    command = ["/bin/bash", SCRIPT, "--exit-on-file=stop"]
    done = subprocess.run(command, env={"SLURM_JOB_ID": "1"}, capture_output=True, timeout=60)
    assert done.returncode == 2
    assert b"needs --exit-on-file for itself" in done.stderr


def test_outside_a_job_the_script_shows_its_usage():
    done = subprocess.run(["/bin/bash", SCRIPT], env={}, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert done.stderr.startswith("usage: sbatch")
