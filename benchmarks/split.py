"""What per-stage plans and the automatic split gain over Megatron's best fixed setting.

python -m benchmarks.split     two cores, about 4 minutes
"""

import os
import time
from contextlib import closing

from benchmarks.harness import markdown, mebibytes, torchrun
from benchmarks.tradeoff import FULL, SELECTIVE, MegaselTrainer
from megasel.config.launch import Launch, detect_launch
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.planning.job import make_planner, trace_model

SHAPE = (
    "--pipeline-model-parallel-size 2 --num-layers 8 --hidden-size 256 --num-attention-heads 8 "
    "--seq-length 512 --vocab-size 16384 --micro-batch-size 2 --global-batch-size 16 "
    "--mock-data --eval-iters 0 --distributed-backend gloo"
)
RANKS = 2
TOKENS_PER_STEP = 16 * 512
ROUNDS = 10


def config_of(flags: str) -> Config:
    return parse_config(f"{SHAPE} {flags}".split(), RANKS)


def budget_and_settings() -> tuple[int, dict[str, str]]:
    """Return a budget halfway between no and full recomputation, and the settings that meet it."""
    plain = config_of("")
    graphs = trace_model(plain, plain.tokenizer.vocab_size, "cpu")

    def peak(flags: str) -> int:
        return max(make_planner(config_of(flags), graphs, "cpu").predict().peak_bytes)

    budget = (peak("") + peak(FULL)) // 2
    block = f"{FULL} --recompute-method block --recompute-num-layers"
    count = next(count for count in range(1, 5) if peak(f"{block} {count}") <= budget)
    planned = f"{SELECTIVE} --memory-budget {budget}"
    return budget, {
        f"`block`, {count} layers": f"{block} {count}",
        "`selective`": planned,
        "`selective`, `auto` split": f"{planned} --pipeline-layer-split auto",
    }


def compare(launch: Launch) -> str:
    """Measure the settings. They take turns step by step, so that drift slows all alike."""
    budget, settings = budget_and_settings()
    runs = {}
    peaks = {}
    seconds: dict[str, list[float]] = {name: [] for name in settings}
    with process_group(config_of(""), launch) as device:
        for name, flags in settings.items():
            with closing(MemoryMeter(device)) as meter, meter.record() as memory:
                runs[name] = MegaselTrainer(config_of(flags), meter)
                runs[name].step()
            peaks[name] = runs[name].trainer.mesh.gather(memory.peak_bytes)
        for _ in range(ROUNDS):
            for name, run in runs.items():
                start = time.perf_counter()
                run.step()
                seconds[name].append(max(run.trainer.mesh.gather(time.perf_counter() - start)))
    fixed_rule, *_ = settings
    base = min(seconds[fixed_rule])
    rows = [["Setting", "Layers", "Peaks (MiB)", "Tokens per second", "Gain"]]
    for name, run in runs.items():
        split = run.trainer.recompute.plan.split
        fastest = min(seconds[name])
        layout = [", ".join(map(str, split)), ", ".join(map(mebibytes, peaks[name]))]
        rows.append([name, *layout, f"{TOKENS_PER_STEP / fastest:,.0f}", f"{base / fastest:.2f}x"])
    return f"Budget {mebibytes(budget)} MiB\n\n{markdown(rows)}"


def main() -> None:
    launch = detect_launch(os.environ)
    if not launch.rendezvous:
        print(torchrun(RANKS, "-m", "benchmarks.split"), end="")
        return
    table = compare(launch)
    if launch.rank == 0:
        print(table)


if __name__ == "__main__":
    main()
