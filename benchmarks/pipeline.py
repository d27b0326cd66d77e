"""What the schedules and recomputing during waits gain, within the same memory.

python -m benchmarks.pipeline bubble      PP 2 on two cores, about 2 minutes
python -m benchmarks.pipeline budget      the same
python -m benchmarks.pipeline simulated   GPT-3 175B on 64 H100s, by `megasel plan`
"""

import os
import sys
import time
import tomllib
from collections.abc import Iterator
from contextlib import closing
from math import ceil
from pathlib import Path
from statistics import median, quantiles

import torch

from benchmarks.harness import markdown, mebibytes, median_ratio, plan, print_parts, torchrun
from benchmarks.tradeoff import FULL, SELECTIVE, MegaselTrainer
from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.planning.job import make_planner, trace_model
from megasel.recompute.solver import HEADROOM

RANKS = 2
LAYERS = 8
MICRO_BATCH_SIZE = 2
SHAPE = (
    f"--pipeline-model-parallel-size {RANKS} --num-layers {LAYERS} --hidden-size 256 "
    f"--num-attention-heads 4 --seq-length 256 --micro-batch-size {MICRO_BATCH_SIZE} "
    "--vocab-size 512 --attention-dropout 0 --mock-data --eval-iters 0 --distributed-backend gloo"
)
# The settings take turns for this long, however slow the machine is.
SECONDS = 100
BASELINE = "1F1B, no recomputation"
RECIPE = Path(__file__).parent.parent / "configs" / "gpt-175b.toml"


class Race:
    """Times several settings of one model, at the same batch size."""

    def __init__(self, microbatches: int, device: torch.device) -> None:
        self.microbatches = microbatches
        self.device = device
        self.runs: dict[str, MegaselTrainer] = {}
        self.peaks: dict[str, list[int]] = {}

    def config(self, flags: str) -> Config:
        batch = f"--global-batch-size {self.microbatches * MICRO_BATCH_SIZE}"
        return parse_config(f"{SHAPE} {batch} {flags}".split(), RANKS)

    def start(self, flags: str) -> tuple[MegaselTrainer, list[int]]:
        """Start a run and take one step. Return the run, and each stage's measured peak."""
        with closing(MemoryMeter(self.device)) as meter, meter.record() as memory:
            run = MegaselTrainer(self.config(flags), meter)
            run.step()
        return run, run.trainer.mesh.gather(memory.peak_bytes)

    def add(self, name: str, flags: str) -> None:
        run, peaks = self.start(flags)
        self.runs[name] = run
        self.peaks[name] = peaks

    def add_planned(self, peak: int, *schedules: str) -> None:
        """Add these schedules, with a budget that leaves them `peak` bytes after its headroom."""
        budget = f"{SELECTIVE} --memory-budget {ceil(peak * (1 + HEADROOM))}"
        for name in schedules:
            self.add(f"`{name}`, planned", f"{budget} --pipeline-schedule {name}")

    def seconds(self) -> dict[str, list[float]]:
        """Return each setting's step times. The settings take turns, step by step."""
        seconds: dict[str, list[float]] = {name: [] for name in self.runs}
        while sum(map(sum, seconds.values())) < SECONDS:
            for name, run in self.runs.items():
                start = time.perf_counter()
                run.step()
                seconds[name].append(max(run.trainer.mesh.gather(time.perf_counter() - start)))
        return seconds

    def table(self, rivals: list[str]) -> str:
        """Run the race. Speeds are the rounds' medians, against the baseline and the `rivals`."""
        seconds = self.seconds()
        base = self.runs[BASELINE].prediction
        rows = [["Setting", "Schedule", "Layers", "Stage 0 keeps", "Peaks (MiB)", "Step (ms)"]]
        rows[0] += ["Speed", "Quartiles", *(f"Against {name}" for name in rivals)]
        for name, run in self.runs.items():
            own = seconds[name]
            prediction = run.prediction
            pairs = zip(seconds[BASELINE], own, strict=True)
            low, speed, high = quantiles(baseline / step for baseline, step in pairs)
            row = [name, prediction.plan.schedule, ", ".join(map(str, prediction.plan.split))]
            row.append(f"{prediction.activation_bytes[0] / base.activation_bytes[0]:.0%}")
            row += [", ".join(map(mebibytes, self.peaks[name])), f"{median(own) * 1e3:.0f}"]
            row += [f"{speed:.3f}x", f"{low:.2f} to {high:.2f}"]
            rows.append(row + [f"{median_ratio(seconds[each], own):.3f}x" for each in rivals])
        rounds = len(seconds[BASELINE])
        return f"{self.microbatches} microbatches, {rounds} rounds\n\n{markdown(rows)}"


def race_in_1f1bs_memory(device: torch.device) -> str:
    """Compare the schedules within the memory that 1F1B takes without recomputation."""
    race = Race(4, device)
    race.add(BASELINE, "")
    race.add_planned(max(race.peaks[BASELINE]), "zero-bubble", "v", "auto")
    return race.table([])


def race_under_a_budget(device: torch.device) -> str:
    """Compare settings within the peak of 1F1B's first stage at 40% of its activations."""
    race = Race(8, device)
    race.add(BASELINE, "")
    _, (limit, _) = race.start(f"{SELECTIVE} --activation-budget 0.4")
    rules = dict(megatrons_rules(race, limit))
    for name, flags in rules.items():
        race.add(name, flags)
    race.add_planned(limit, "1f1b", "auto")
    return f"At most {mebibytes(limit)} MiB; {race.table(list(rules))}"


def megatrons_rules(race: Race, limit: int) -> Iterator[tuple[str, str]]:
    """Yield each family's rule that recomputes the least within `limit`, or else its leanest."""
    plain = race.config("")
    graphs = trace_model(plain, plain.tokenizer.vocab_size, "cpu")
    block = f"{FULL} --recompute-method block --recompute-num-layers"
    modules = "core_attn", "layernorm", "mlp", "mlp layernorm"
    families = (
        {f"`block` {n}": f"{block} {n}" for n in range(1, LAYERS // RANKS + 1)},
        {f"`{names}`": f"{SELECTIVE} --recompute-modules {names}" for names in modules},
    )
    for family in families:
        for name, flags in family.items():
            if max(make_planner(race.config(flags), graphs, "cpu").predict().peak_bytes) <= limit:
                yield name, flags
                break
        else:
            yield f"{name} (over the limit)", flags


def bubble() -> str:
    return torchrun(RANKS, "-m", "benchmarks.pipeline", race_in_1f1bs_memory.__name__).strip()


def budget() -> str:
    return torchrun(RANKS, "-m", "benchmarks.pipeline", race_under_a_budget.__name__).strip()


def simulated() -> str:
    """Compare with the fixed rules under the recipe's interleaved 1F1B. The paper's batch is 64."""
    rows = [["Attention", "Batch", "Schedule", "Step (s)", "MFU", "Peak (GiB)"]]
    rows[0] += ["Over `full`", "Over `core_attn`"]
    recipe = tomllib.loads(RECIPE.read_text())
    size = recipe.pop("num-layers-per-virtual-pipeline-stage")
    typed = [
        f"--{flag}" if value is True else f"--{flag} {value}" for flag, value in recipe.items()
    ]
    model = " ".join(typed)
    schedules = {
        "interleaved": f"--num-layers-per-virtual-pipeline-stage {size}",
        "`auto`": "--pipeline-schedule auto",
    }
    for attention, batch in ("unfused", 64), ("fused", 64), ("fused", 1536):
        flags = f"{model} --hardware H100 --mock-data --global-batch-size {batch}"
        if attention == "unfused":
            flags += " --attention-backend unfused"
        answers = {name: plan(f"{flags} {own}", 64) for name, own in schedules.items()}
        for name, answer in answers.items():
            seconds = answer["step_seconds"]
            row = [attention, batch, name, f"{seconds:.2f}", f"{answer['mfu']:.1%}"]
            row.append(f"{answer['peak_bytes'] / 2**30:.1f}")
            for rule in map(answers["interleaved"]["alternatives"].get, ("full", "core_attn")):
                gain = f"{rule['step_seconds'] / seconds:.3f}x"
                row.append(gain if rule["fits"] else f"{gain}, which does not fit")
            rows.append(row)
    return f"Simulated, not measured\n\n{markdown(rows)}"


def main() -> None:
    launch = detect_launch(os.environ)
    if not launch.rendezvous:
        print_parts(__doc__, bubble, budget, simulated)
        return
    races = {race.__name__: race for race in (race_in_1f1bs_memory, race_under_a_budget)}
    with process_group(parse_config(SHAPE.split(), RANKS), launch) as device:
        table = races[sys.argv[1]](device)
    if launch.rank == 0:
        print(table)


if __name__ == "__main__":
    main()
