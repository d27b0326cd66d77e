"""Whether reported peaks agree with the OS's count, and how long planning a huge job takes.

python -m benchmarks.planning [resident] [scale]     about 2 minutes
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import markdown, mebibytes, print_parts
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.costs.hardware import KNOWN
from megasel.costs.machine import Machine
from megasel.device.memory import minus_safety_margin
from megasel.planning.job import make_planner, rates_of, trace_model

COMMON = "--mock-data --eval-iters 0 --distributed-backend gloo"
SELECTIVE = "--recompute-granularity selective"
FULL = "--recompute-granularity full"
MEDIUM = (
    f"{COMMON} --num-layers 4 --hidden-size 256 --num-attention-heads 8 --seq-length 256 "
    "--vocab-size 4096 --micro-batch-size 2 --global-batch-size 8 --train-iters 8"
)
HUGE = (
    "--num-layers 128 --hidden-size 16384 --num-attention-heads 128 --seq-length 4096 --bf16 "
    "--vocab-size 128000 --tensor-model-parallel-size 8 --sequence-parallel "
    "--pipeline-model-parallel-size 16 --use-distributed-optimizer --micro-batch-size 4 "
    f"--global-batch-size 2048 {SELECTIVE} --memory-budget auto"
)
PIPELINES = {
    "`auto` split, 128 microbatches": "--pipeline-layer-split auto",
    "Interleaved in 128 chunks, 2,048 microbatches": (
        "--num-layers-per-virtual-pipeline-stage 1 --global-batch-size 32768"
    ),
}


def largest_resident_set(*arguments: str, **environment: str) -> tuple[int, str]:
    """Run `python ARGUMENTS`. Return its peak resident bytes, and what it printed."""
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
    """Compare what recomputation saves by megasel's count and by the kernel's."""
    shape = f"{MEDIUM} --num-layers 8 --seq-length 512 --micro-batch-size 8 --global-batch-size 8"
    reported = {}
    measured = {}
    for name, mode in {"none": "", "selective": SELECTIVE, "full": FULL}.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = f"{shape} {mode} --train-iters 2 --tensorboard-dir {folder}"
            flags += f" --metrics-file {folder}/rows"
            # glibc then returns every freed tensor to the kernel.
            size, _ = largest_resident_set(
                "-m", "megasel.pretrain", *flags.split(), MALLOC_MMAP_THRESHOLD_="65536"
            )
            last = json.loads(Path(folder, "rows").read_text().splitlines()[-1])
        reported[name] = last["peak_bytes"][0]
        measured[name] = size
    rows = [["Drop from `none` to", "`peak_bytes` (MiB)", "Peak RSS (MiB)", "Difference"]]
    for name in ("selective", "full"):
        reported_drop = reported["none"] - reported[name]
        measured_drop = measured["none"] - measured[name]
        difference = f"{reported_drop / measured_drop - 1:+.1%}"
        rows.append([name, mebibytes(reported_drop), mebibytes(measured_drop), difference])
    return markdown(rows)


def start_job(config: Config) -> None:
    """Do all the planning that precedes iteration 1, with rates in the place of timed ops."""
    rates = rates_of(config, Machine.of(KNOWN["H100"], True, gpus_per_node=8))
    budget = minus_safety_margin(KNOWN["H100"].memory_bytes)
    graphs = trace_model(config, config.tokenizer.vocab_size, "cuda")
    make_planner(config, graphs, "cuda", budget).check_budgets()
    timed = graphs.map(lambda _, graph: rates.estimate(graph, was_timed=False))
    planner = make_planner(config, timed, "cuda", budget)
    split = planner.predict().plan.split
    planner.predict(planner.refit(split, [math.inf] * config.parallel.pp))
    planner.simulator.schedule.actions(0)


def scale() -> str:
    """Time `megasel plan`, and a job's own planning, for 128 layers on 512 GPUs."""
    rows = [["Pipeline", "Layers that recompute", "`megasel plan`", "A job's start"]]
    for name, flags in PIPELINES.items():
        start = time.perf_counter()
        command = f"-m megasel plan {HUGE} {flags} --world-size 512 --hardware H100 --json"
        size, output = largest_resident_set(*command.split())
        planned = time.perf_counter()
        start_job(parse_config(f"{HUGE} {flags}".split(), 512))
        times = (
            f"{planned - start:.1f} s, {mebibytes(size)} MiB",
            f"{time.perf_counter() - planned:.1f} s",
        )
        stages = json.loads(output)["stages"]
        recomputing = sum(bool(ops) for stage in stages for ops in stage["recompute"])
        rows.append([name, recomputing, *times])
    return markdown(rows)


if __name__ == "__main__":
    print_parts(__doc__, resident, scale)
