"""Many short training commands at little cost, and what they leave behind."""

import contextlib
import dataclasses
import io
import os
import pickle
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from megasel.checkpoint.manifest import read_manifest, write_manifest
from megasel.config.launch import detect_launch
from megasel.planning.job import trace_model
from megasel.pretrain import main
from tests.ranks import Finished, on_ranks, read_metrics, without_pictures, words

# Dropout is on, as by default. The vocabulary's padding differs with tensor parallelism.
SMALL = (
    "--num-layers 1 --hidden-size 16 --seq-length 8 --micro-batch-size 2 --global-batch-size 4 "
    "--make-vocab-size-divisible-by 16 --train-iters 8 --lr 0.01 --lr-warmup-iters 2 "
    "--eval-iters 0 --distributed-backend gloo --distributed-timeout-minutes 2 "
)
MOCK = SMALL + "--mock-data --vocab-size 101 "
EXACT_KEYS = ("iteration", "consumed_samples", "loss", "grad_norm", "lr", "loss_scale", "skipped")
TRACES = {}


@dataclass
class Job:
    flags: str
    # Called on every rank; returns a context manager that is open while the command runs.
    fault: object = contextlib.nullcontext


def into(folder):
    """The flags of a run that keeps all it writes in `folder`, and resumes from there."""
    return f" --save {folder} --load {folder} --metrics-file {folder}/metrics.jsonl "


def _traced_once(config, *rest):
    key = config.model, config.parallel, config.precision, config.run.micro_batch_size, *rest
    if key not in TRACES:
        TRACES[key] = trace_model(config, *rest)
    return TRACES[key]


@contextlib.contextmanager
def _quickly():
    """Without the drawing, tracing and garbage collection that are most of so short a run."""
    with (
        without_pictures(),
        patch("megasel.training.planner.trace_model", _traced_once),
        patch("megasel.device.memory.gc"),
    ):
        yield


def _run(job, folder):
    """One rank's status, output and view of the metrics file."""
    argv = ["--metrics-file", f"{folder}/metrics.jsonl", *words(job.flags)]
    launch, output = detect_launch(os.environ), io.StringIO()
    if launch.rendezvous:
        # A port for each of many jobs would have to stay free for too long.
        launch = dataclasses.replace(launch, rendezvous=f"file://{folder}/rendezvous")
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        patch("megasel.cli.pretrain.detect_launch", lambda _: launch),
        _quickly(),
        job.fault(),
    ):
        try:
            status = main(argv)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    metrics = read_metrics(argv[len(argv) - argv[::-1].index("--metrics-file")])
    return status, output.getvalue(), metrics


def _run_in_child(job, folder):
    """So that this rank outlives a command that is killed, and can tell."""
    result = Path(folder, f"result-{os.environ['RANK']}")
    if (child := os.fork()) == 0:
        # Renews torch's thread pool after the fork. Autograd's threads would race to, and abort.
        torch.set_num_threads(1)
        try:
            result.write_bytes(pickle.dumps(_run(job, folder)))
        except BaseException as error:
            result.write_bytes(pickle.dumps((1, f"Traceback: {error!r}", [])))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return (status, "", []) if status else pickle.loads(result.read_bytes())


def _run_each(run, jobs, folders):
    return [run(job, folder) for job, folder in zip(jobs, folders, strict=True)]


def train_each(ranks, jobs, *, isolated=False):
    """The jobs one after another, on the same ranks. `isolated` gives each new processes."""
    jobs = [Job(job) if isinstance(job, str) else job for job in jobs]
    with tempfile.TemporaryDirectory() as root:
        arguments = jobs, [tempfile.mkdtemp(dir=root) for _ in jobs]
        if ranks == 1 and not isolated:
            by_rank = [_run_each(_run, *arguments)]
        else:
            by_rank = on_ranks(ranks, _run_each, _run_in_child if isolated else _run, *arguments)
    by_job = (zip(*results, strict=True) for results in zip(*by_rank, strict=True))
    return [Finished(list(statuses), list(outputs), rows[0]) for statuses, outputs, rows in by_job]


def succeeded(run):
    assert not any(run.statuses), "\n".join(dict.fromkeys(run.outputs))
    return run


def train(flags, fault=contextlib.nullcontext):
    return succeeded(*train_each(1, [Job(flags, fault)]))


def message_of(run):
    """The error that every rank ended with."""
    assert set(run.statuses) == {2}, "\n".join(run.outputs)
    messages = {output.partition("megasel: error: ")[2] for output in run.outputs}
    assert len(messages) == 1, messages
    return messages.pop()


def refusal(flags, fault=contextlib.nullcontext):
    return message_of(*train_each(1, [Job(flags, fault)]))


def checkpoint(folder, iteration):
    return folder / f"iter_{iteration:07d}"


def saved(folder):
    return sorted(int(path.name.removeprefix("iter_")) for path in folder.glob("iter_*"))


def copy_run(source, target, through):
    """The --save folder of a job that was killed before its next save after `through`."""
    later = [checkpoint(source, each).name for each in saved(source) if each > through]
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*later))
    (target / "latest_checkpointed_iteration.txt").write_text(str(through))
    return target


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_manifest(path, **changes):
    write_manifest(path, dataclasses.replace(read_manifest(path), **changes))


def tensors_in(path):
    """Whole tensors, read by torch alone."""
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {key: torch.empty(t.size, dtype=t.properties.dtype) for key, t in stored.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def same_tensors(one, other):
    a, b = tensors_in(one), tensors_in(other)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def history(folder):
    rows = read_metrics(folder / "metrics.jsonl")
    return [{key: row.get(key) for key in (*EXACT_KEYS, "valid_loss")} for row in rows]


def assert_same_run(folder, unbroken):
    """Bit for bit: every iteration's figures, and the final weights, moments and counters."""
    assert history(folder) == history(unbroken)
    ends = [checkpoint(each, len(history(unbroken))) for each in (folder, unbroken)]
    assert read_manifest(ends[0]).progress == read_manifest(ends[1]).progress
    assert same_tensors(*ends)
