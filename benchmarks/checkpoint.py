"""Time a save of about 100M parameters: plain Distributed Checkpoint, blocking, and async.

python -m benchmarks.checkpoint                  # about a minute; 3 GB of disk, 5 of memory
python -m benchmarks.checkpoint --folder DIR     # on the file system that will be used
python -m benchmarks.checkpoint --num-layers 1 --hidden-size 64   # only checks that it runs
"""

import argparse
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.harness import markdown
from megasel.checkpoint.folder import checkpoint_path
from megasel.config.launch import Launch
from megasel.config.reading import parse_config
from megasel.device.kernels import synchronize
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.checkpoints import Checkpoints
from megasel.training.setup import Run, set_up

FLAGS = (
    "--num-layers 12 --hidden-size 768 --num-attention-heads 4 --seq-length 32 --mock-data "
    "--vocab-size 20000 --micro-batch-size 1 --eval-iters 0 --async-save --save-interval 1000"
)


def seconds(function: Callable[[], object]) -> float:
    """Return the time that a call of `function` takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def remove(*folders: Path) -> None:
    """Remove the folders and wait for the disk, so that the next save does not pay for that."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def measure(run: Run, root: Path, reporter: Reporter, rounds: int) -> dict[str, list[float]]:
    """Return the seconds of each kind of save and step, with an entry for each round.

    The kinds take turns, so that a disk whose speed drifts affects all alike.
    """
    trainer = run.trainer
    times = defaultdict(list)
    with closing(BatchReader(run.data.train, run.data.packing, run.config, run.mesh)) as reader:
        batch = reader.read(0)

    def step() -> None:
        trainer.step(batch)
        synchronize(run.mesh.device)

    def plain_save() -> None:
        """Save the same tensors with torch's default writer, which syncs files but no folder."""
        state: dict[str, object] = {weight.name: weight.local for weight in trainer.weights}
        state |= {f"adam.{name}": pair for name, pair in trainer.optimizer.moments.items()}
        dcp.save(state, checkpoint_id=root / "plain", process_group=run.mesh.control)

    step()
    with closing(Checkpoints(run, root, reporter)) as checkpoints:
        blocking_save = partial(checkpoints.save, in_background=False)
        async_save = partial(checkpoints.save, in_background=True)
        saves = [("plain", plain_save), ("blocking", blocking_save)]
        for _ in range(rounds):
            times["step"].append(seconds(step))
            saved = checkpoint_path(root, trainer.progress.iteration)
            for name, save in saves:
                times[name].append(seconds(save))
                remove(root / "plain", saved)
            # The second save finds pages that the first has just freed, so each goes first in turn.
            saves.reverse()

            times["stall"].append(seconds(async_save))
            times["step during write"].append(seconds(step))
            checkpoints.wait()
            remove(saved)
    return times


def report(run: Run, times: dict[str, list[float]]) -> str:
    """Return the table of the measured times, with a title."""

    def spread(kind: str) -> str:
        return f"{median(times[kind]):.2f} ({min(times[kind]):.2f} to {max(times[kind]):.2f})"

    def ratio(kind: str, base: str, base_label: str) -> str:
        by_round = [own / other for own, other in zip(times[kind], times[base], strict=True)]
        return f"{median(by_round):.2f} x {base_label}"

    rows = [
        ["", "Seconds: median (range)", "Median ratio"],
        ["Plain Distributed Checkpoint save", spread("plain"), ""],
        [
            "Blocking save, with checksums",
            spread("blocking"),
            ratio("blocking", "plain", "the plain save"),
        ],
        [
            "Stall of `--async-save`",
            spread("stall"),
            ratio("stall", "blocking", "the blocking save"),
        ],
        ["Training step", spread("step"), ""],
        [
            "Training step during the write",
            spread("step during write"),
            ratio("step during write", "step", "the step alone"),
        ],
    ]
    parameters = sum(weight.local.numel() for weight in run.trainer.weights)
    title = f"{parameters / 1e6:.0f}M parameters with Adam's moments, on {run.mesh.device.type}"
    return f"{title}, {len(times['plain'])} rounds\n\n{markdown(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    parser.add_argument("--rounds", type=int, default=6)
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        config = parse_config([*FLAGS.split(), "--save", folder, *flags])
        reporter = Reporter(config, is_leader=False)
        with (
            process_group(config, Launch()) as device,
            closing(MemoryMeter(device)) as meter,
            set_up(config, Launch(), meter, reporter) as run,
        ):
            run.trainer.initialize()
            print(report(run, measure(run, Path(folder), reporter, options.rounds)))


if __name__ == "__main__":
    main()
