"""Measure memory against step time for megasel's recompute settings and for PyTorch's own.

python -m benchmarks.tradeoff --output docs/images       one CPU thread, about 10 minutes
"""

import argparse
import gc
import os
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import markdown, mebibytes, median_ratio
from benchmarks.peers import Peer, PlainTrainer
from megasel.config.launch import Launch, detect_launch
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.device.kernels import Kernels
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.setup import set_up

# The peers compute the exact GELU.
COMMON = "--mock-data --eval-iters 0 --hidden-dropout 0.1 --lr 1e-4 --no-bias-gelu-fusion"
CPU_SHAPE = (
    "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 512 "
    "--micro-batch-size 2 --vocab-size 512 --distributed-backend gloo"
)
SELECTIVE = "--recompute-granularity selective"
FULL = "--recompute-granularity full"
UNFUSED = f"{SELECTIVE} --attention-backend unfused"
BASELINE = "PyTorch, no recomputation"

# Each setting has a name, and is either one of PyTorch's or the flags for megasel.
Settings = dict[str, Peer | str]
WITHOUT_ATTENTION_DROPOUT: Settings = {
    BASELINE: Peer(),
    "PyTorch, checkpoint every 2nd layer": Peer(checkpoint_every=2),
    "PyTorch, checkpoint every layer": Peer(checkpoint_every=1),
    "PyTorch, per-op checkpoint, all matmuls kept": Peer(keep_every_matmul=1),
    "PyTorch, per-op checkpoint, every 2nd matmul kept": Peer(keep_every_matmul=2),
    "PyTorch, compile, budget 0.6": Peer(compile_budget=0.6),
    "PyTorch, compile, budget 0.4": Peer(compile_budget=0.4),
    "PyTorch, compile, budget 0.2": Peer(compile_budget=0.2),
    "megasel, none": "",
    "megasel, selective 0.61": f"{SELECTIVE} --activation-budget 0.61",
    "megasel, selective 0.436": f"{SELECTIVE} --activation-budget 0.436",
    "megasel, selective 0.4 (default)": SELECTIVE,
    "megasel, selective 0.13": f"{SELECTIVE} --activation-budget 0.13",
    "megasel, block 2": f"{FULL} --recompute-method block --recompute-num-layers 2",
    "megasel, full": FULL,
    "megasel, uniform 4": "--recompute-granularity uniform --recompute-num-layers 4",
}
WITH_ATTENTION_DROPOUT: Settings = {
    BASELINE: Peer(),
    "PyTorch, checkpoint every layer": Peer(checkpoint_every=1),
    "megasel, none": "",
    "megasel, selective 0.4 (default)": SELECTIVE,
    "megasel, none, unfused": "--attention-backend unfused",
    "megasel, core_attn, unfused": f"{UNFUSED} --recompute-modules core_attn",
    "megasel, save-attention, unfused": f"{UNFUSED} --recompute-policy save-attention",
}


class MegaselTrainer:
    """megasel's trainer behind the interface of `PlainTrainer`. It repeats its first batch."""

    def __init__(self, config: Config, meter: MemoryMeter, kernels: Kernels | None = None) -> None:
        reporter = Reporter(config, is_leader=False)
        with set_up(config, detect_launch(os.environ), meter, reporter, kernels) as run:
            self.trainer = run.trainer
            self.prediction = run.prediction
        self.trainer.initialize()
        with closing(BatchReader(run.data.train, run.data.packing, config, run.mesh)) as reader:
            self.batch = reader.read(0)

    def step(self, count_kept: bool = False) -> None:
        """Take a step. megasel knows its kept bytes anyway, so `count_kept` changes nothing."""
        self.trainer.step(self.batch)
        self.kept_bytes = self.trainer.recompute.activation_bytes


@dataclass
class Result:
    """The memory of one setting, and its step time in each round."""

    kept_bytes: int
    peak_bytes: int
    seconds: list[float] = field(default_factory=list)

    def saved_share(self, baseline: "Result") -> float:
        """Return the share of the baseline's activation memory that this setting does not keep."""
        return 1 - self.kept_bytes / baseline.kept_bytes

    def time_ratio(self, baseline: "Result") -> float:
        """Return this setting's fastest step as a multiple of the baseline's."""
        return min(self.seconds) / min(baseline.seconds)


def measure(shape: str, settings: Settings, meter: MemoryMeter, rounds: int) -> dict[str, Result]:
    """Measure each setting. They take turns step by step, so that drift affects all alike."""
    trainers = {}
    results = {}
    for name, setting in settings.items():
        print(f"preparing {name}", file=sys.stderr, flush=True)
        try:
            trainers[name], results[name] = warm_up(shape, setting, meter)
        except RuntimeError as error:
            if name == BASELINE:
                raise
            print(f"{name} failed and is left out: {error}", flush=True)
    for _ in range(rounds):
        for name, trainer in trainers.items():
            start = time.perf_counter()
            trainer.step()
            results[name].seconds.append(time.perf_counter() - start)
    return results


def warm_up(
    shape: str, setting: Peer | str, meter: MemoryMeter
) -> tuple[MegaselTrainer | PlainTrainer, Result]:
    """Build a setting's trainer, take three steps, and return it with its memory."""
    gc.collect()
    # The trainers of earlier settings are still alive, and do not count towards this one's peak.
    held_by_others = meter.live_bytes()
    if isinstance(setting, Peer):
        trainer = PlainTrainer(parse_config(shape.split()), setting, meter)
    else:
        config = parse_config(f"{shape} {setting}".split())
        trainer = MegaselTrainer(config, meter)
    trainer.step()
    trainer.step(count_kept=True)
    with meter.record() as memory:
        trainer.step()
    return trainer, Result(trainer.kept_bytes, memory.peak_bytes - held_by_others)


def table(results: dict[str, Result]) -> str:
    """Return the results as a Markdown table."""
    baseline = results[BASELINE]
    rows = [["Setting", "Kept (MiB)", "Saved", "Peak (MiB)", "Step (ms)", "Step time", "By round"]]
    for name, result in results.items():
        row = [
            name,
            mebibytes(result.kept_bytes),
            f"{result.saved_share(baseline):.1%}",
            mebibytes(result.peak_bytes),
            f"{min(result.seconds) * 1e3:.0f}",
            f"{result.time_ratio(baseline):.3f}x",
            f"{median_ratio(result.seconds, baseline.seconds):.3f}x",
        ]
        rows.append(row)
    return markdown(rows)


def plot(panels: dict[str, dict[str, Result]], path: Path) -> None:
    """Draw a panel of step time against saved memory for each titled set of results."""
    figure = Figure(figsize=(6.5 * len(panels), 6.5), dpi=110, layout="constrained")
    (row_of_axes,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, title in zip(row_of_axes, panels, strict=True):
        plot_panel(axes, title, panels[title])
    figure.savefig(path)


def plot_panel(axes: Axes, title: str, results: dict[str, Result]) -> None:
    """Draw a point for each setting, and a line from megasel's "none" through to its "full"."""
    baseline = results[BASELINE]
    markers = {"PyTorch": iter("os^vD<>p"), "megasel": iter("os*^vD<>p")}
    line = []
    for name, result in results.items():
        library = name.partition(",")[0]
        point = (100 * result.saved_share(baseline), result.time_ratio(baseline))
        if library == "PyTorch":
            colour = "tab:grey"
        elif "selective" in name or name in ("megasel, none", "megasel, full"):
            colour = "tab:blue"
            line.append(point)
        else:
            colour = "tab:orange"
        axes.plot(*point, next(markers[library]), color=colour, label=name)
    axes.plot(*zip(*sorted(line), strict=True), color="tab:blue", linewidth=1)
    axes.set(title=title, xlabel="activation memory saved (%)", ylabel="step time (x baseline)")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.12))


def select(settings: Settings, words: list[str]) -> Settings:
    """Return the baseline, and the settings whose names hold any of the words."""
    wanted = [BASELINE, *words]
    return {name: settings[name] for name in settings if any(word in name for word in wanted)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10, help="timed steps; the fastest counts")
    parser.add_argument("--only", nargs="+", default=[""], help="settings whose names hold these")
    parser.add_argument("--flags", default="", help="training flags that change the shape")
    parser.add_argument("--output", type=Path, default=Path("runs"), help="for table and plot")
    arguments = parser.parse_args()
    shape = f"{COMMON} {CPU_SHAPE} {arguments.flags}"
    suites = {0.0: WITHOUT_ATTENTION_DROPOUT, 0.1: WITH_ATTENTION_DROPOUT}
    torch.set_num_threads(1)
    config = parse_config(shape.split())
    panels = {}
    text = ""
    with process_group(config, Launch()) as device, closing(MemoryMeter(device)) as meter:
        for dropout, settings in suites.items():
            chosen = select(settings, arguments.only)
            if dropout and list(chosen) == [BASELINE]:
                continue
            title = f"Attention dropout {dropout:g}"
            panels[title] = measure(
                f"{shape} --attention-dropout {dropout}", chosen, meter, arguments.rounds
            )
            section = f"{title}\n\n{table(panels[title])}\n\n"
            print(section, end="", flush=True)
            text += section
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "benchmark.md").write_text(text)
    plot(panels, arguments.output / "benchmark.png")


if __name__ == "__main__":
    main()
