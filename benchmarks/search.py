"""How long `megasel plan --search` takes, and whether its first layout is the fastest.

python -m benchmarks.search speed      a tiny model, 70B and 405B; the H100s need not be here
python -m benchmarks.search ranking    four CPU ranks, about 10 minutes
"""

import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from benchmarks.harness import markdown, mebibytes, median_ratio, plan, print_parts, torchrun
from benchmarks.tradeoff import MegaselTrainer
from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group

LLAMA_70B = f"--config {Path(__file__).parents[1] / 'configs/llama-70b.toml'} --hardware H100"
LLAMA_405B = (
    f"{LLAMA_70B} --num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 "
    "--num-attention-heads 128 --global-batch-size 2048"
)
RANKS = 4
ROUNDS = 9
TINY = (
    "--mock-data --vocab-size 2048 --num-layers 8 --hidden-size 192 --num-attention-heads 4 "
    "--seq-length 256 --global-batch-size 16"
)
# Plain data parallelism fits this budget only by recomputing.
SMALL = f"{TINY} --distributed-backend gloo --eval-iters 0 --memory-budget 80MiB"
# This budget binds, so each layout that is planned needs the solver.
TIGHT = (
    "--mock-data --vocab-size 32000 --bf16 --num-layers 10 --hidden-size 512 --seq-length 1024 "
    "--num-attention-heads 8 --global-batch-size 48 --hardware A100 --memory-budget 700MiB"
)
SIZES = [(tp, cp, pp) for tp in (1, 2, 4) for cp in (1, 2, 4) for pp in (1, 2, 4)]
FLAGS = "--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size"


def speed() -> str:
    """Time whole commands. The first row shows what Python and torch take to start and stop."""
    rows = [["Model", "Devices", "Command (s)", "Step (s)", "MFU", "First layout"]]
    start = time.perf_counter()
    plan(f"{TINY} --hardware H100 --micro-batch-size 2", 8)
    rows.append(
        ["Tiny, without `--search`", "8 H100s", f"{time.perf_counter() - start:.1f}", "", "", ""]
    )
    jobs = [
        ("Tiny", f"{TINY} --hardware H100", 8, "H100s"),
        ("Tiny", f"{TINY} --distributed-backend gloo", RANKS, "CPU ranks, timed here"),
        ("48M, within 700 MiB", TIGHT, 8, "A100s"),
        ("70B", LLAMA_70B, 256, "H100s"),
        ("405B", LLAMA_405B, 4096, "H100s"),
    ]
    for name, flags, ranks, devices in jobs:
        start = time.perf_counter()
        best = plan(f"{flags} --search", ranks)["layouts"][0]
        figures = f"{time.perf_counter() - start:.1f}", f"{best['step_seconds']:.3g}"
        layout = " ".join(best["flags"])
        rows.append([name, f"{ranks:,} {devices}", *figures, f"{best['mfu']:.1%}", layout])
    return markdown(rows)


def ranking() -> str:
    """Measure the search's layouts, and its best layout for each other division of the ranks."""
    layouts = plan(f"{SMALL} --search", RANKS)["layouts"]
    listed = len(layouts)
    found = {_parallel_sizes(layout["flags"]) for layout in layouts}
    for tp, cp, pp in SIZES:
        if tp * cp * pp <= RANKS and (tp, cp, pp) not in found:
            fixed = " ".join(f"{flag} {n}" for flag, n in zip(FLAGS, (tp, cp, pp), strict=True))
            best = plan(f"{SMALL} --search {fixed}", RANKS)["layouts"][0]
            layouts.append(best | {"flags": [*fixed.split(), *best["flags"]]})
    table = torchrun(RANKS, "-m", "benchmarks.search", json.dumps(layouts)).strip()
    return f"The first {listed} are the search's, in its order.\n\n{table}"


def _parallel_sizes(flags: list[str]) -> tuple[int, int, int]:
    parallel = parse_config([*SMALL.split(), *flags], RANKS).parallel
    return parallel.tp, parallel.cp, parallel.pp


def race(layouts: list[dict], device: torch.device) -> str:
    """Measure the layouts. They take turns step by step, so that drift slows all alike."""
    runs = []
    rows = []
    for layout in layouts:
        config = parse_config([*SMALL.split(), *layout["flags"]], RANKS)
        with closing(MemoryMeter(device)) as meter, meter.record() as memory:
            run = MegaselTrainer(config, meter)
            run.step()
        runs.append(run)
        parallel = config.parallel
        peak = max(run.trainer.mesh.gather(memory.peak_bytes))
        tensor = f"{parallel.tp}+SP" if parallel.shards_sequence else parallel.tp
        row = [tensor, parallel.cp, parallel.pp]
        row += [config.run.micro_batch_size, config.zero_stage]
        row.append(f"{parallel.schedule} x{config.chunks_per_stage}" if parallel.pp > 1 else "")
        rows.append([*row, mebibytes(peak), f"{layout['step_seconds']:.2f}"])
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, own in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            run.step()
            own.append(max(run.trainer.mesh.gather(time.perf_counter() - start)))
    fastest = min(seconds, key=median)
    for row, own in zip(rows, seconds, strict=True):
        row += [f"{median(own):.2f}", f"{median_ratio(own, fastest):.2f}x"]
    header = ["TP", "CP", "PP", "Microbatch", "ZeRO", "Schedule", "Peak (MiB)", "Predicted (s)"]
    return markdown([[*header, "Measured (s)", "Against the fastest"], *rows])


def main() -> None:
    launch = detect_launch(os.environ)
    if not launch.rendezvous:
        print_parts(__doc__, speed, ranking)
        return
    layouts = json.loads(sys.argv[1])
    config = parse_config([*SMALL.split(), *layouts[0]["flags"]], RANKS)
    with process_group(config, launch) as device:
        table = race(layouts, device)
    if launch.rank == 0:
        print(table)


if __name__ == "__main__":
    main()
