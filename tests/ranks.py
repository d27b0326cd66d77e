"""Running functions and commands on real ranks, over gloo on the loopback address.

Ranks are forked from a server that has imported torch already, so a launch takes a fraction of
a second instead of five per rank.
"""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 240
PRELOADED = ["megasel.training.loop", "megasel.reporting.tensorboard", "torch._dynamo", "pytest"]
PRELOADED += ["scipy.optimize", "transformers.models.llama.modeling_llama", "tests.frozen_heap"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(folder, rank, environment, function, args):
    os.environ.update(environment)
    os.chdir(folder)
    with Path(f"output-{rank}").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    import torch

    torch.set_num_threads(1)
    try:
        Path(f"result-{rank}").write_bytes(pickle.dumps(function(*args)))
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def launch(count, function, *args, environment=None, timeout=TIMEOUT_SECONDS):
    """Call `function(*args)` on `count` ranks. Returns their results and what they printed.

    `environment` has variables for all ranks, or is a function that gives those of one rank.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    shared = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
    }
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for rank in range(count):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            own |= environment(rank) if callable(environment) else environment or {}
            arguments = folder, rank, own, function, args
            processes.append(context.Process(target=_rank_main, args=arguments))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        running = processes
        while running and time.monotonic() < deadline and not any(p.exitcode for p in processes):
            multiprocessing.connection.wait([p.sentinel for p in running], timeout=1)
            running = [p for p in processes if p.exitcode is None]
        for process in running:
            process.kill()
            process.join()
        files = [Path(folder, f"output-{rank}") for rank in range(count)]
        outputs = [file.read_text() if file.exists() else "" for file in files]
        codes = [process.exitcode for process in processes]
        assert not any(codes), f"ranks ended with {codes}:\n" + "\n".join(dict.fromkeys(outputs))
        results = [pickle.loads(Path(folder, f"result-{r}").read_bytes()) for r in range(count)]
    return results, outputs


def on_ranks(count, function, *args, **options):
    return launch(count, function, *args, **options)[0]


@dataclass
class Finished:
    statuses: list
    outputs: list
    metrics: list

    @property
    def output(self):
        return self.outputs[0]

    def column(self, key):
        return [row[key] for row in self.metrics if key in row]


def words(flags):
    return flags.split() if isinstance(flags, str) else [str(word) for word in flags]


def read_metrics(path):
    path = Path(path)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.is_file() else []


def without_pictures():
    """Drawing them takes as long as a short run."""
    blank = dict.fromkeys(("timeline_image", "plan_image"), lambda *_: np.zeros((1, 1, 3)))
    return patch.multiple("megasel.reporting.tensorboard", **blank)


def _pretrain(argv, prepare, draws):
    from megasel.pretrain import main

    with contextlib.nullcontext() if draws else without_pictures():
        if prepare:
            prepare()
        return main(argv)


def pretrain(flags, ranks=1, *, check=True, prepare=None, draws=False, **options):
    """The training command on `ranks` ranks. `prepare()` runs on each of them first."""
    with tempfile.TemporaryDirectory() as folder:
        argv = ["--distributed-backend", "gloo", "--metrics-file", f"{folder}/metrics.jsonl"]
        argv += words(flags)
        statuses, outputs = launch(ranks, _pretrain, argv, prepare, draws, **options)
        metrics_file = argv[len(argv) - argv[::-1].index("--metrics-file")]
        finished = Finished(statuses, outputs, read_metrics(metrics_file))
    assert not (check and any(statuses)), "\n".join(dict.fromkeys(outputs))
    return finished


def torchrun(ranks, *arguments, cwd, package=ROOT, timeout=TIMEOUT_SECONDS):
    """The real launcher, for what only it can show. Output and errors come as `stdout`."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(package)}
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            # torchrun passes SIGTERM on to its ranks.
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, output)


def warnings_in(output):
    """Return the lines that warn, apart from those that only a busy machine causes."""
    lines = output.lower().splitlines()
    return [line for line in lines if "warning" in line and "is the machine busy?" not in line]
