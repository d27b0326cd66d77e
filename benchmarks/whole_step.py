"""Compare a memory budget with checkpointing and chunked losses, by the peak of the whole step.

    python -m benchmarks.whole_step time --output docs/images      two CPU cores, 8 minutes
    python -m tests.null_gpu -m benchmarks.whole_step bytes length     the null GPU, over 15 minutes

Every peak is the allocator's over all steps, with the weights and the optimizer's state.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from time import process_time
from typing import TypeVar
from unittest import mock

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

import megasel
from benchmarks.any_model import cache_freed_memory
from benchmarks.fused_heads import Loss, Peer, own_loss
from benchmarks.harness import markdown, mebibytes, median_ratio
from benchmarks.models import published
from megasel.device.memory import MemoryMeter, use_expandable_segments
from megasel.recompute.capture.handle import SelectiveRecompute
from megasel.recompute.solver import HEADROOM
from megasel.sizes import parse_size

PLAIN = "Plain"
CHECKPOINTING = "transformers' checkpointing"
LOWEST_PEER = "Chunked loss, every layer checkpointed"
PEERS = {
    PLAIN: Peer(),
    CHECKPOINTING: Peer(checkpoint_every=1),
    "Chunked loss": Peer(has_chunked_loss=True),
    "Chunked loss, every 2nd layer checkpointed": Peer(has_chunked_loss=True, checkpoint_every=2),
    LOWEST_PEER: Peer(has_chunked_loss=True, checkpoint_every=1),
}
# The peers whose peaks megasel gets as budgets.
RIVALS = [name for name in PEERS if name != PLAIN]
LOWEST = "megasel's lowest peak"
MODES = {True: "exact", False: "exact=False"}
# A memory budget measures its first steps, and has its lasting plan in the last of these.
SETTLING_STEPS = 3
# Each run's process is a fork of one that has done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")

warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")


@dataclass
class Budget:
    """Training with megasel under a memory budget."""

    size: int
    exact: bool
    handle: SelectiveRecompute | None = field(default=None, repr=False)

    def apply(self, model: transformers.PreTrainedModel) -> Loss:
        """Change the model, and return the function that computes its loss."""
        self.handle = megasel.selective_recompute(model, memory_budget=self.size, exact=self.exact)
        return partial(own_loss, model)

    def replay_seconds(self) -> float:
        """Return the time of the ops that the plan runs again, as its report gives it."""
        number, unit = re.search(r"Recomputing takes ([\d.]+) (\w+)", str(self.handle)).groups()
        return float(number) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]


Setting = Peer | Budget
Result = TypeVar("Result")


class RefusedError(Exception):
    """megasel has refused a budget, and has named the smallest that it can meet."""

    @property
    def smallest_budget(self) -> int:
        return self.args[0]


def make_step(model: nn.Module, setting: Setting, length: int, **inputs: object) -> Callable:
    """Return a function that trains the model for one step on a sequence of random tokens."""
    loss = setting.apply(model)
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def step() -> None:
        try:
            loss(tokens, **inputs).backward()
            optimizer.step()
        except ValueError as error:
            if match := re.search(r"the smallest that can is \W?([\d.]+ ?\w*)", str(error)):
                raise RefusedError(parse_size(match[1])) from None
            raise
        optimizer.zero_grad()

    return step


def under_smallest_budget(train: Callable[[Budget], Result], exact: bool) -> Result:
    """Start from a budget of one byte, and follow megasel's refusals until one is accepted."""
    size = 1
    while True:
        try:
            return train(Budget(size, exact))
        except RefusedError as refusal:
            size = max(refusal.smallest_budget, size + size // 100)


# Step time against peak, on the CPU.

# Qwen3 0.6B at an eighth of its width. A quarter of its layers and a 32nd of its vocabulary leave
# the head its share of the bytes and of the work.
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 4748,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 7,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "Qwen3": QWEN3,
    # Llama 3.2 1B, scaled in the same way.
    "Llama": {
        "model_type": "llama",
        "vocab_size": 4008,
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    # Gemma 2 2B at a 16th of its width, with 4 of its 26 layers. It caps its logits and its
    # attention scores, so its attention is not fused.
    "Gemma 2": {
        "model_type": "gemma2",
        "vocab_size": 2462,
        "hidden_size": 144,
        "intermediate_size": 576,
        "num_hidden_layers": 4,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 128,
    },
    # A token does as much work in its two experts as in the dense MLP.
    "Qwen3-MoE": QWEN3
    | {
        "model_type": "qwen3_moe",
        "vocab_size": 2713,
        "num_hidden_layers": 4,
        "moe_intermediate_size": 192,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
}
# The lengths of the sequences, each with the number of timed steps.
ROUNDS_BY_LENGTH = {2048: 5, 512: 7}
PLOTTED_CASE = "Qwen3", 2048
CORES = 2
SMALLEST_EXTRA_TIME = 0.05


def serve(connection: Connection, family: str, length: int, setting: Setting) -> None:
    """Send the peak of the first steps, or a refusal. Then time one step for each request."""
    cache_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with closing(MemoryMeter(torch.device("cpu"))) as meter:
        config = transformers.AutoConfig.for_model(**FAMILIES[family], use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        step = make_step(model, setting, length)
        try:
            with meter.record() as memory:
                for _ in range(SETTLING_STEPS):
                    step()
        except RefusedError as refusal:
            connection.send(refusal)
            return
    connection.send(memory.peak_bytes)
    while connection.recv():
        start = process_time()
        step()
        connection.send(process_time() - start)
    connection.send(setting.replay_seconds() if isinstance(setting, Budget) else 0)


class Run:
    """A setting in training. It has its own process, since a budget counts all of one's tensors."""

    def __init__(self, family: str, length: int, setting: Setting) -> None:
        self.setting = setting
        self.seconds: list[float] = []
        self.replay_seconds = 0.0
        self._connection, other_end = PROCESSES.Pipe()
        self._process = PROCESSES.Process(
            target=serve, args=(other_end, family, length, setting), daemon=True
        )
        self._process.start()
        other_end.close()
        answer = self._connection.recv()
        if isinstance(answer, RefusedError):
            raise answer
        self.peak_bytes: int = answer

    def step(self) -> None:
        """Train for one step, and add its time to `seconds`."""
        self._connection.send(True)
        self.seconds.append(self._connection.recv())

    def close(self) -> None:
        self._connection.send(False)
        self.replay_seconds = self._connection.recv()
        self._process.join()


@dataclass
class Case:
    """The runs of one model at one length."""

    peers: dict[str, Run]
    # By the peer whose peak is the budget, or `LOWEST`, and by `exact`. None stands for a refusal.
    own: dict[tuple[str, bool], Run | None]

    def time_ratio(self, run: Run) -> float:
        """Return the run's step time as a multiple of the plain model's."""
        return median_ratio(run.seconds, self.peers[PLAIN].seconds)


def measure(family: str, length: int, rounds: int) -> Case:
    """Start the peers, then megasel at their peaks, and let all take turns in random order."""
    start = partial(Run, family, length)

    def start_megasel(key: tuple[str, bool]) -> Run | None:
        name, exact = key
        if name == LOWEST:
            return under_smallest_budget(start, exact)
        try:
            return start(Budget(peers[name].peak_bytes, exact))
        except RefusedError:
            return None

    with ThreadPoolExecutor(CORES) as cores:
        peers = dict(zip(PEERS, cores.map(start, PEERS.values()), strict=True))
        keys = [(name, exact) for name in [LOWEST, *RIVALS] for exact in MODES]
        own = dict(zip(keys, cores.map(start_megasel, keys), strict=True))
        runs = [*peers.values(), *filter(None, own.values())]
        order = random.Random(0)
        for _ in range(rounds):
            list(cores.map(Run.step, order.sample(runs, len(runs))))
        list(cores.map(Run.close, runs))
    return Case(peers, own)


def time_table(title: str, case: Case) -> str:
    """Return a table with a row for each peer, and megasel's runs at its peak beside it."""

    def cells(run: Run | None, peer: Run | None = None) -> list[str]:
        if run is None:
            return ["refused", ""]
        peak = mebibytes(run.peak_bytes)
        if isinstance(run.setting, Budget) and run.peak_bytes > run.setting.size:
            peak += ", OVER ITS BUDGET"
        ratio = case.time_ratio(run)
        # A share of an extra time that is itself within the noise would mean nothing.
        if peer and case.time_ratio(peer) >= 1 + SMALLEST_EXTRA_TIME:
            return [peak, f"{ratio:.2f}x ({(ratio - 1) / (case.time_ratio(peer) - 1):.0%})"]
        return [peak, f"{ratio:.2f}x"]

    rows = [[title, "Peak (MiB)", "Time"]]
    for mode in MODES.values():
        rows[0] += [f"megasel, {mode}: peak", "Time (of the peer's extra)"]
    rows[0].append("Exact replays alone")
    rows.append([PLAIN, *cells(case.peers[PLAIN]), "", "", "", "", ""])
    plain_seconds = statistics.median(case.peers[PLAIN].seconds)
    for name in [*RIVALS, LOWEST]:
        peer = case.peers.get(name)
        own = [cell for exact in MODES for cell in cells(case.own[name, exact], peer)]
        exact = case.own[name, True]
        replays = f"{1 + exact.replay_seconds / plain_seconds:.2f}x" if exact else ""
        rows.append([name, *(cells(peer) if peer else ["", ""]), *own, replays])
    deviations = [
        abs(seconds / statistics.median(run.seconds) - 1)
        for run in [*case.peers.values(), *filter(None, case.own.values())]
        for seconds in run.seconds
    ]
    return (
        f"{markdown(rows)}\n\n"
        f"A plain step takes {1000 * plain_seconds:,.0f} ms. "
        f"Nine steps in ten are within {statistics.quantiles(deviations, n=10)[-1]:.1%} "
        "of their run's median."
    )


def plot(title: str, case: Case, path: Path) -> None:
    """Draw a point for each peer, and a line through megasel's runs in each of its modes."""

    def point(run: Run) -> tuple[float, float]:
        return run.peak_bytes / 2**20, case.time_ratio(run)

    figure = Figure(figsize=(8, 6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for marker, (name, run) in zip("os^vD", case.peers.items(), strict=True):
        axes.plot(*point(run), marker, color="tab:grey", label=name, zorder=3)
    for colour, (exact, mode) in zip(["tab:blue", "tab:orange"], MODES.items(), strict=True):
        runs = [case.own[name, exact] for name in [*RIVALS, LOWEST]]
        line = zip(*sorted(map(point, filter(None, runs))), strict=True)
        axes.plot(*line, "o-", color=colour, linewidth=1, label=f"megasel, {mode}")
    axes.set(title=title, xlabel="peak of the whole step (MiB)", ylabel="step time (x plain)")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.12))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def print_times(families: list[str], lengths: list[int], output: Path | None) -> None:
    """Print a table for each family at each length, and draw one of them in `output`."""
    for family, length in product(families, lengths):
        title = f"{family}, {length:,} tokens"
        case = measure(family, length, ROUNDS_BY_LENGTH[length])
        print(f"{time_table(title, case)}\n", flush=True)
        if output and (family, length) == PLOTTED_CASE:
            plot(f"{title}, on the CPU", case, output / "whole-step.png")


# Bytes and lengths, on a GPU or the null GPU.

GPU_MODEL = "Qwen3 1.7B"
GPU_LENGTH = 16_384
GPU_BYTES = 80 * 10**9
LORA_RANK = 16
# The search for the longest sequence starts from these lengths, and tries multiples of a step.
FIRST_LENGTHS = 65_536, 131_072
LENGTH_STEP = 4096


class LoraLinear(nn.Module):
    """A frozen linear layer, and the product of two thin matrices that trains beside it."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        like = {"bias": False, "device": frozen.weight.device, "dtype": frozen.weight.dtype}
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, LORA_RANK, **like)
        self.up = nn.Linear(LORA_RANK, frozen.out_features, **like)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def add_lora(model: transformers.PreTrainedModel) -> None:
    """Freeze the model, and give every linear layer in its blocks an adapter."""
    model.requires_grad_(False)
    for parent in list(model.model.layers.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoraLinear(child))


def gpu_peak(setting: Setting, length: int = GPU_LENGTH, lora: bool = False) -> int:
    """Return the result of `train_on_gpu`, from a process that holds no earlier run's tensors."""
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(train_on_gpu, setting, length, lora).result()


def train_on_gpu(setting: Setting, length: int, lora: bool) -> int:
    """Train a new model until a budget has settled, and return the peak of all steps."""
    use_expandable_segments()
    model = published(GPU_MODEL, max_position_embeddings=length)
    if lora:
        add_lora(model)
    # Without this, transformers searches the positions for packed sequences. The null GPU does not
    # compute so many positions, and would make it find some.
    step = make_step(model, setting, length, attention_mask={"full_attention": None})
    peaks = []
    reset_peak = torch.cuda.reset_peak_memory_stats

    def note_peak_and_reset(device: torch.device | None = None) -> None:
        peaks.append(torch.cuda.max_memory_allocated(device))
        reset_peak(device)

    # megasel resets the allocator's peak while it measures, which must not hide any from here.
    with mock.patch("torch.cuda.reset_peak_memory_stats", note_peak_and_reset):
        for _ in range(SETTLING_STEPS):
            step()
    return max([*peaks, torch.cuda.max_memory_allocated()])


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f}"


def bytes_table() -> str:
    """Return a table of two peers' peaks, and of the lowest that megasel accepts."""
    rows = [[f"{GPU_MODEL}, {GPU_LENGTH:,} tokens", "Peak (GiB)", "Smallest budget (GiB)"]]
    for name in CHECKPOINTING, LOWEST_PEER:
        rows.append([name, gibibytes(gpu_peak(PEERS[name])), ""])
    for exact, mode in MODES.items():
        sizes = under_smallest_budget(lambda budget: (gpu_peak(budget), budget.size), exact)
        rows.append([f"megasel, {mode}", *map(gibibytes, sizes)])
    return markdown(rows)


def needed_bytes(setting: Setting, length: int, lora: bool) -> int:
    """Return a peer's peak, or the lowest peak that megasel's refusal of one byte implies."""
    if isinstance(setting, Peer):
        return gpu_peak(setting, length, lora)
    try:
        return gpu_peak(Budget(1, setting.exact), length, lora)
    except RefusedError as refusal:
        return round(refusal.smallest_budget / (1 + HEADROOM))


def longest(setting: Setting, lora: bool) -> tuple[int, int]:
    """Return the longest sequence that has trained within `GPU_BYTES`, and its peak.

    A line through two measured lengths gives an estimate, from which the search walks up or down.
    """

    def peak_if_it_fits(length: int) -> int | None:
        print(f"trying {setting}, {lora=}, at {length:,} tokens", file=sys.stderr, flush=True)
        try:
            peak = gpu_peak(setting, length, lora)
        except (RefusedError, torch.OutOfMemoryError):
            return None
        return peak if peak <= GPU_BYTES else None

    needs = [needed_bytes(setting, length, lora) for length in FIRST_LENGTHS]
    slope, intercept = statistics.linear_regression(FIRST_LENGTHS, needs)
    length = int((GPU_BYTES - intercept) / slope) // LENGTH_STEP * LENGTH_STEP
    # Walk away from the estimate in growing strides, until the answer lies between two lengths.
    fitting, fitting_peak, too_long = 0, 0, None
    stride = LENGTH_STEP
    while too_long is None or too_long - fitting > LENGTH_STEP:
        if peak := peak_if_it_fits(length):
            fitting, fitting_peak = length, peak
        else:
            too_long = length
        if too_long is None:
            length += stride
        elif not fitting:
            length = max(LENGTH_STEP, length - stride)
        else:
            length = (fitting + too_long) // 2 // LENGTH_STEP * LENGTH_STEP
        stride *= 4
    return fitting, fitting_peak


def length_table() -> str:
    """Return a table of the longest sequences, for the lowest peer and for megasel."""
    settings: dict[str, Setting] = {LOWEST_PEER: PEERS[LOWEST_PEER]}
    settings |= {f"megasel, {mode}": Budget(GPU_BYTES, exact) for exact, mode in MODES.items()}
    rows = [["Training", "Setting", "Longest sequence", "Against the peer", "Peak (GiB)"]]
    # Each process has a null GPU of its own. A real GPU has room for only one search.
    with ThreadPoolExecutor(CORES if "NULL_GPU" in os.environ else 1) as cores:
        searches = {
            (lora, name): cores.submit(longest, settings[name], lora)
            for lora, name in product([False, True], settings)
        }
    for (lora, name), search in searches.items():
        length, peak = search.result()
        peers_length, _ = searches[lora, LOWEST_PEER].result()
        lengths = [f"{length:,}", f"{length / peers_length:.2f}x"]
        rows.append(["LoRA" if lora else "Full", name, *lengths, gibibytes(peak)])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=["time", "bytes", "length"])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    lengths = list(ROUNDS_BY_LENGTH)
    parser.add_argument("--lengths", nargs="+", type=int, choices=lengths, default=lengths)
    parser.add_argument("--output", type=Path, help="the folder for the plot of the part `time`")
    arguments = parser.parse_args()
    if set(arguments.parts) != {"time"} and not torch.cuda.is_available():
        parser.error("bytes and length need a GPU or the null GPU; see docs/gpu.md")
    kinds = [settings["model_type"] for settings in FAMILIES.values()]
    models = [f"transformers.models.{kind}.modeling_{kind}" for kind in kinds]
    PROCESSES.set_forkserver_preload(
        [
            "benchmarks.any_model",
            "matplotlib.figure",
            "megasel.recompute.capture.handle",
            "trl.trainer.utils",
            *models,
        ]
    )
    for part in arguments.parts:
        if part == "time":
            print_times(arguments.families, arguments.lengths, arguments.output)
        else:
            print(f"{bytes_table() if part == 'bytes' else length_table()}\n", flush=True)


if __name__ == "__main__":
    main()
