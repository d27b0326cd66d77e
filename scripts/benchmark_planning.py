"""The planner's promises that take real runs: step times, the OS's memory, and scale.

python scripts/benchmark_planning.py [times] [resident] [scale]     two cores, about 8 minutes
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import markdown, mebibytes, plan, train

COMMON = "--mock-data --eval-iters 0 --distributed-backend gloo"
SELECTIVE, FULL = "--recompute-granularity selective", "--recompute-granularity full"
PP2 = "--pipeline-model-parallel-size 2"
MEDIUM = (
    f"{COMMON} --num-layers 4 --hidden-size 256 --num-attention-heads 8 --seq-length 256 "
    "--vocab-size 4096 --micro-batch-size 2 --global-batch-size 8 --train-iters 8"
)
ROUNDS = 3
HUGE = (
    "--num-layers 128 --hidden-size 16384 --num-attention-heads 128 --seq-length 4096 --bf16 "
    "--vocab-size 128000 --tensor-model-parallel-size 8 --sequence-parallel "
    "--pipeline-model-parallel-size 16 --use-distributed-optimizer --micro-batch-size 4 "
    f"--global-batch-size 2048 {SELECTIVE} --memory-budget auto --pipeline-layer-split auto"
)


def times() -> str:
    runs = {
        "1 rank, none": (1, ""),
        "1 rank, selective": (1, SELECTIVE),
        "1 rank, full": (1, FULL),
        "PP2, selective": (2, f"{PP2} {SELECTIVE}"),
        "TP2 with SP, selective": (
            2,
            f"--tensor-model-parallel-size 2 --sequence-parallel {SELECTIVE}",
        ),
        "DP2 sharded, selective": (2, f"--use-distributed-optimizer {SELECTIVE}"),
    }
    pairs = defaultdict(list)
    # A shared machine's speed drifts, so each prediction is held to the run that follows it.
    for _ in range(ROUNDS):
        for name, (ranks, flags) in runs.items():
            predicted = plan(f"{MEDIUM} {flags}", ranks)["step_seconds"]
            steps = train(f"{MEDIUM} {flags}", ranks)[2:]
            pairs[name].append((predicted, median(row["step_seconds"] for row in steps)))
    rows = [["Run", "Measured (s)", "Error of the prediction: median", "Each round"]]
    for name, rounds in pairs.items():
        errors = [predicted / measured - 1 for predicted, measured in rounds]
        seconds, each = median(m for _, m in rounds), ", ".join(f"{e:+.0%}" for e in errors)
        rows.append([name, f"{seconds:.2f}", f"{median(errors):+.1%}", each])
    return markdown(rows)


def largest_resident_set(*arguments: str, **environment: str) -> tuple[int, str]:
    """Of `python ARGUMENTS`, by the kernel's account; and what it printed."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed")
    return usage.ru_maxrss * 1024, output


def resident() -> str:
    shape = f"{MEDIUM} --num-layers 8 --seq-length 512 --micro-batch-size 8 --global-batch-size 8"
    peaks = {}
    for name, mode in {"none": "", "selective": SELECTIVE, "full": FULL}.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = f"{shape} {mode} --train-iters 2 --tensorboard-dir {folder}"
            flags += f" --metrics-file {folder}/rows"
            # glibc then returns every freed tensor to the kernel.
            size, _ = largest_resident_set(
                "-m", "megasel.pretrain", *flags.split(), MALLOC_MMAP_THRESHOLD_="65536"
            )
            last = json.loads(Path(folder, "rows").read_text().splitlines()[-1])
        peaks[name] = last["peak_bytes"][0], size
    rows = [["Drop from `none` to", "`peak_bytes` (MiB)", "Peak RSS (MiB)", "Difference"]]
    for name in ("selective", "full"):
        own, kernels = (a - b for a, b in zip(peaks["none"], peaks[name], strict=True))
        rows.append([name, mebibytes(own), mebibytes(kernels), f"{own / kernels - 1:+.1%}"])
    return markdown(rows)


def scale() -> str:
    from megasel.config.run import parse_config
    from megasel.planning.forecast import Forecast
    from megasel.planning.hardware import KNOWN

    start = time.perf_counter()
    command = f"-m megasel plan {HUGE} --world-size 512 --hardware H100 --json"
    size, output = largest_resident_set(*command.split())
    seconds = time.perf_counter() - start
    recomputing = sum(bool(ops) for s in json.loads(output)["stages"] for ops in s["recompute"])
    forecast = Forecast(parse_config(HUGE.split(), 512), 128000, KNOWN["H100"])
    start = time.perf_counter()
    assert forecast.outlook.plan
    return (
        f"128 layers on 512 H100s, {recomputing} of them recomputing: {seconds:.1f} s and "
        f"{mebibytes(size)} MiB; the solver takes {time.perf_counter() - start:.1f} s"
    )


def main() -> None:
    parts = {part.__name__: part for part in (times, resident, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    for name in names:
        print(f"{parts[name]()}\n", flush=True)


if __name__ == "__main__":
    main()
