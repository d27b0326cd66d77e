"""The trainer and `selective_recompute` on one GPU, each beside its peers.

python -m benchmarks.gpu [gpt] [auto] [llama] [one_line] [host]     8 minutes on an 80 GB H100

Each row is printed when it has been measured. The peers come first, and each of megasel's rows is
compared with the fastest of those that keep no more, and with the fastest of all.
On the null GPU only bytes and the host's time are printed.
"""

import argparse
import gc
import io
import json
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import megasel
from benchmarks.any_model import Run, Setting, compiled, host_table, per_op, whole_blocks
from benchmarks.harness import markdown_row, mebibytes
from benchmarks.models import published
from benchmarks.peers import Peer, PlainAdam, PlainTrainer
from benchmarks.tradeoff import FULL, SELECTIVE
from megasel.cli.main import main as megasel_command
from megasel.config.reading import parse_config
from megasel.costs.hardware import KNOWN, peak_flops_of, recognize
from megasel.device.apex import find_apex
from megasel.device.memory import MemoryMeter, use_expandable_segments
from megasel.model.flops import flops_per_sample
from megasel.pretrain import main as pretrain
from tests.null_gpu import is_null_gpu

GPU = torch.device("cuda", 0)
COMMON = "--bf16 --eval-iters 0 --lr 1e-4 --attention-dropout 0 "
# The peers compute the exact GELU.
GPT = COMMON + (
    "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 "
    "--vocab-size 50304 --mock-data --hidden-dropout 0.1 --no-bias-gelu-fusion "
    "--micro-batch-size 8 --global-batch-size 32 "
)
# Llama 3.2 1B.
LLAMA = COMMON + (
    "--num-layers 16 --hidden-size 2048 --ffn-hidden-size 8192 --num-attention-heads 32 "
    "--group-query-attention --num-query-groups 8 --seq-length 4096 --normalization RMSNorm "
    "--swiglu --position-embedding-type rope --disable-bias-linear --hidden-dropout 0 "
    "--tokenizer-type NullTokenizer --vocab-size 128255 --micro-batch-size 2 "
    "--global-batch-size 12 "
)
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss --split 1,0,0 "
# The trainer compiles, draws timelines, times its replays and settles on a plan in these.
UNTIMED_ITERATIONS = 5
TRANSFORMERS_PEERS: dict[str, Setting | None] = {
    "transformers, no recomputation": None,
    "transformers, checkpointing": whole_blocks,
    "transformers, per-op, every 2nd matmul kept": partial(per_op, every=2),
    "transformers, compile, budget 0.4": partial(compiled, budget=0.4),
}


class Result(NamedTuple):
    # What the layers hold for backward.
    kept_bytes: int
    peak_bytes: int
    # The median step.
    seconds: float
    # What `megasel plan` says of that step.
    predicted_seconds: float | None = None


@dataclass
class Table:
    """Measures one setting after another, since a GPU has room for only one."""

    title: str
    # The FLOPs of the model in one step, for the MFU.
    flops: int | None = None
    peers: dict[str, Result] = field(default_factory=dict)

    def __post_init__(self) -> None:
        columns = [self.title, "Kept (MiB)", "Peak (MiB)"]
        if not is_null_gpu():
            columns += ["Step (ms)", "MFU", "Predicted step"]
            columns += ["Against the fastest peer that keeps no more", "Against the fastest peer"]
        print(f"\n{markdown_row(columns)}\n{markdown_row(['---'] * len(columns))}", flush=True)

    def add_peer(self, name: str, measure: Callable[[], Result]) -> Result | None:
        try:
            self.peers[name] = measure()
        except RuntimeError as error:
            cause = str(error).partition(".")[0].partition("\n")[0]
            print(markdown_row([name, f"failed: {cause}"]), flush=True)
        else:
            self._print(name, self.peers[name], comparisons=[])
        release_memory()
        return self.peers.get(name)

    def add_megasel(self, name: str, measure: Callable[[], Result]) -> None:
        result = measure()
        self._print(f"megasel, {name}", result, self._against_peers(result))
        release_memory()

    def _against_peers(self, result: Result) -> list[str]:
        """A peer that keeps up to 1% more counts as keeping no more."""

        def against_fastest(most_kept: float) -> str:
            seconds = {n: p.seconds for n, p in self.peers.items() if p.kept_bytes <= most_kept}
            fastest = min(seconds, key=seconds.__getitem__, default=None)
            return f"{result.seconds / seconds[fastest]:.3f}x ({fastest})" if fastest else ""

        return [against_fastest(1.01 * result.kept_bytes), against_fastest(math.inf)]

    def _print(self, name: str, result: Result, comparisons: list[str]) -> None:
        cells = [name, mebibytes(result.kept_bytes), mebibytes(result.peak_bytes)]
        if not is_null_gpu():
            peak_flops, predicted = peak_flops_of(GPU), result.predicted_seconds
            mfu = self.flops / peak_flops / result.seconds if self.flops and peak_flops else None
            cells.append(f"{1e3 * result.seconds:.0f}")
            cells.append(f"{mfu:.1%}" if mfu else "")
            cells.append(f"{predicted / result.seconds - 1:+.1%}" if predicted else "")
            cells += comparisons
        print(markdown_row(cells), flush=True)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def timed_steps(step: Callable[[], None], meter: MemoryMeter, rounds: int) -> tuple[int, float]:
    """Return the peak and the median seconds."""
    seconds = []
    with meter.record() as memory:
        for _ in range(rounds):
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    return memory.peak_bytes, statistics.median(seconds)


def measure_plain_gpt(flags: str, peer: Peer, rounds: int) -> Result:
    meter = MemoryMeter(GPU)
    trainer = PlainTrainer(parse_config(flags.split()), peer, meter)
    trainer.step()
    trainer.step(count_kept=True)
    return Result(trainer.kept_bytes, *timed_steps(trainer.step, meter, rounds))


def measure_transformers(start: Callable[[], Run], rounds: int) -> Result:
    meter = MemoryMeter(GPU)
    run = start()
    return Result(run.kept_bytes(meter), *timed_steps(run.step, meter, rounds))


def output_of(command: Callable[[list[str]], int], arguments: list[str]) -> str:
    """Run one of megasel's commands, which is heard only if it fails."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = command(arguments)
    if status:
        raise SystemExit(output.getvalue() + errors.getvalue())
    return output.getvalue()


def measure_trainer(flags: str, rounds: int) -> Result:
    """Run the training command, and `megasel plan` with the same flags."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        job = [*flags.split(), f"--train-iters={UNTIMED_ITERATIONS + rounds}"]
        job.append(f"--data-cache-path={folder}")
        outputs = [f"--metrics-file={metrics}", f"--tensorboard-dir={folder}"]
        output_of(pretrain, [*job, *outputs])
        rows = list(map(json.loads, metrics.read_text().splitlines()))[UNTIMED_ITERATIONS:]
        predicted = predicted_seconds(job)
    return Result(
        kept_bytes=rows[-1]["activation_bytes"][0],
        peak_bytes=max(row["peak_bytes"][0] for row in rows),
        seconds=statistics.median(row["step_seconds"] for row in rows),
        predicted_seconds=predicted,
    )


def predicted_seconds(job: list[str]) -> float | None:
    """Only for a GPU that `--hardware` knows by name."""
    hardware = recognize(GPU)
    for name, known in KNOWN.items():
        if known == hardware:
            answer = output_of(megasel_command, ["plan", "--json", f"--hardware={name}", *job])
            return json.loads(answer)["step_seconds"]
    return None


def trainer_table(title: str, flags: str) -> Table:
    config = parse_config(flags.split())
    flops = flops_per_sample(config.model, config.tokenizer.vocab_size) * config.global_batch_size
    return Table(f"{title}, microbatches of {config.run.micro_batch_size}", flops)


def compare_gpts(flags: str, peers: dict[str, Peer], own: dict[str, str], rounds: int) -> None:
    table = trainer_table("GPT-3 1.3B", flags)
    for name, peer in peers.items():
        table.add_peer(f"PyTorch, {name}", partial(measure_plain_gpt, flags, peer, rounds))
    for name, setting in own.items():
        table.add_megasel(name, partial(measure_trainer, f"{flags} {setting}", rounds))


def gpt(options: argparse.Namespace) -> None:
    peers = {
        "compile": Peer(compile_budget=1),
        "compile, budget 0.4": Peer(compile_budget=0.4),
        "compile, checkpoint every layer": Peer(checkpoint_every=1, compile_budget=1),
        "per-op, every 2nd matmul kept": Peer(keep_every_matmul=2),
    }
    own = {"none": "", "selective 0.4": SELECTIVE, "full": FULL}
    if find_apex():
        own["none, apex's norms"] = "--apex-norms"
    compare_gpts(f"{GPT} {options.flags}", peers, own, options.rounds)


def auto(options: argparse.Namespace) -> None:
    """Microbatches that do not fit without recomputation."""
    flags = f"{GPT} --micro-batch-size 20 --global-batch-size 40 {options.flags}"
    peers = {"compile, budget 0.7": Peer(compile_budget=0.7)}
    own = {"--memory-budget auto": f"{SELECTIVE} --memory-budget auto"}
    compare_gpts(flags, peers, own, options.rounds)


def random_documents(tokens: int) -> Iterator[str]:
    """Lines of JSON for NullTokenizer. The median document has 400 tokens, and a few are long."""
    draw = random.Random(0)
    while tokens > 0:
        length = 1 + int(draw.lognormvariate(6, 1))
        tokens -= length
        yield json.dumps({"text": " ".join(map(str, draw.choices(range(999), k=length)))}) + "\n"


def llama(options: argparse.Namespace) -> None:
    """The peers do not mask documents, since SDPA is faster without a mask than with one."""
    flags = f"{LLAMA} {options.flags}"
    config = parse_config(f"{flags} --mock-data".split())

    def start(setting: Setting | None) -> Run:
        model = published("Llama 3.2 1B", torch.float32)
        shape = config.microbatches, config.run.micro_batch_size, config.model.seq_length
        tokens = torch.randint(model.config.vocab_size, shape, device=GPU)
        return Run(model, setting, tokens, PlainAdam(model, config))

    table = trainer_table("Llama 3.2 1B on packed documents", f"{flags} --mock-data")
    for name, setting in TRANSFORMERS_PEERS.items():
        table.add_peer(name, partial(measure_transformers, partial(start, setting), options.rounds))
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as corpus:
        corpus.writelines(random_documents(tokens=500_000))
        corpus.flush()
        flags += f" {PACKED} --data-path {corpus.name}"
        for name, setting in {"none": "", "selective 0.4": SELECTIVE}.items():
            table.add_megasel(name, partial(measure_trainer, f"{flags} {setting}", options.rounds))
    print("\nThe peers attend across documents, and the MFU counts that attention in every row.")


def one_line(options: argparse.Namespace) -> None:
    """Weights, gradients and Adam's moments are bf16 in every row."""
    for batch, length in ((1, 1024), (4, 2048)):
        compare_one_line(batch, length, options.rounds)


def compare_one_line(batch: int, length: int, rounds: int) -> None:
    """megasel keeps as much as each peer does."""

    def start(setting: Setting | None) -> Run:
        model = published("Qwen3 1.7B")
        tokens = torch.randint(model.config.vocab_size, (1, batch, length), device=GPU)
        return Run(model, setting, tokens)

    def measuring(setting: Setting | None) -> Callable[[], Result]:
        return partial(measure_transformers, partial(start, setting), rounds)

    table = Table(f"selective_recompute, Qwen3 1.7B, {batch} x {length} tokens")
    plain, *peers = [table.add_peer(name, measuring(s)) for name, s in TRANSFORMERS_PEERS.items()]
    for peer in filter(None, peers) if plain else ():
        share = round(peer.kept_bytes / plain.kept_bytes + 5e-4, 3)
        setting = partial(megasel.selective_recompute, activation_budget=share)
        table.add_megasel(f"activation_budget={share}", measuring(setting))


def host(_options: argparse.Namespace) -> None:
    """The host's time for a block under the one line, with kernels too small to matter."""

    def start(mask: torch.Tensor | None, layers: int, setting: Setting | None) -> Run:
        model = published("SmolLM2 135M", num_hidden_layers=layers)
        model.forward = partial(model.forward, attention_mask=mask)
        return Run(model, setting, torch.randint(1000, (1, 1, 64), device=GPU))

    padding = torch.arange(64)[None].lt(60).to(GPU)
    rows = {"Llama": partial(start, None), "Llama, padded": partial(start, padding)}
    print(f"\n{host_table(rows)}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (gpt, auto, llama, one_line, host)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps; the median counts")
    parser.add_argument("--flags", default="", help="training flags that change the batch")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    device = "The null GPU, a simulated device" if is_null_gpu() else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}", flush=True)
    use_expandable_segments()  # For the peers too.
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
