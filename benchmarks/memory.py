"""Measured peaks against budgets and predictions, over a seeded sweep of runs on real ranks.

python -m benchmarks.memory [--cases N] [--seed 0] [--only PATTERN]

Each run loads a checkpoint whose tensors are whole, and then trains, evaluates and saves.
"""

import argparse
import dataclasses
import json
import os
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.harness import markdown, mebibytes, torchrun
from megasel.config.launch import Launch, detect_launch
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.planning.job import make_planner, trace_model
from megasel.planning.planner import Planner
from megasel.recompute.solver import HEADROOM
from megasel.training.loop import train

TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SP, SHARDED = f"{TP} --sequence-parallel", "--use-distributed-optimizer"
AUTO, SCHEDULE = "--pipeline-layer-split auto", "--pipeline-schedule"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
CP, PIECES = "--context-parallel-size 2", "--mlp-chunks-for-training 4"
ZERO2 = "--data-parallel-sharding-strategy optim_grads"
ZERO3 = f"{ZERO2}_params"
# name: (ranks, data-parallel size, flags)
LAYOUTS = {
    "1 rank": (1, 1, ""),
    "PP2 auto": (2, 1, f"{PP} {AUTO}"),
    "TP2 SP": (2, 1, SP),
    "DP2 sharded": (2, 2, SHARDED),
    "PP2 interleaved": (2, 1, INTERLEAVED),
    "TP2": (2, 1, TP),
    "DP2": (2, 2, ""),
    "PP3": (3, 1, "--pipeline-model-parallel-size 3"),
    "TP2 SP PP2": (4, 1, f"{SP} {PP}"),
    "PP2 interleaved DP2 sharded": (4, 2, f"{INTERLEAVED} {SHARDED}"),
    "TP2 SP DP2 sharded": (4, 2, f"{SP} {SHARDED}"),
    "TP4": (4, 1, "--tensor-model-parallel-size 4"),
    "DP3 sharded": (3, 3, SHARDED),
    "CP4 ZeRO-3 pieces": (4, 1, f"--context-parallel-size 4 {ZERO3} {PIECES}"),
    "DP2 ZeRO-2": (2, 2, ZERO2),
    "CP2": (2, 1, CP),
    "pieces": (1, 1, PIECES),
    "DP2 ZeRO-3": (2, 2, ZERO3),
    "TP2 SP CP2 ZeRO-2 pieces": (4, 1, f"{SP} {CP} {ZERO2} {PIECES}"),
    "PP2 interleaved DP2 ZeRO-3": (4, 2, f"{INTERLEAVED} {ZERO3}"),
    "PP2 CP2 ZeRO-2": (4, 1, f"{PP} {CP} {ZERO2}"),
    "PP2 zero-bubble": (2, 1, f"{PP} {SCHEDULE} zero-bubble"),
    "PP2 v": (2, 1, f"{PP} {SCHEDULE} v"),
    "PP2 auto schedule": (2, 1, f"{PP} {SCHEDULE} auto"),
    "PP2 v DP2 sharded": (4, 2, f"{PP} {SCHEDULE} v {SHARDED}"),
    "TP2 SP PP2 zero-bubble": (4, 1, f"{SP} {PP} {SCHEDULE} zero-bubble"),
}
PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --initial-loss-scale 1024"}
LLAMA = (
    "--normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear "
    "--group-query-attention --num-query-groups 4"
)
FAMILIES = {
    "GPT": "",
    "Llama": LLAMA,
    "Gemma": LLAMA.replace("--swiglu", "--geglu") + " --num-query-groups 1 --qk-layernorm "
    "--norm-placement sandwich --window-size 20,0 --window-attn-skip-freq 2 --window-rotary-base 9",
    "OLMo": f"{LLAMA} --norm-placement post --qk-layernorm --qk-layernorm-scope projection",
    "packed Llama": f"{LLAMA} --reset-attention-mask --reset-position-ids --eod-mask-loss",
}
UNTIED = "--untie-embeddings-and-output-weights"
# Two on the leanest plan, one half the way, and one on the plan that the run settles on.
ITERATIONS = 4


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ranks: int
    model: str
    layout: str
    # Where the budget lies, from the smallest that fits (0) to the peak of `none` (1).
    generosity: float

    @property
    def flags(self) -> str:
        return f"{self.model} {self.layout}"


def sweep(count: int, seed: int, longest: int = 256) -> list[Case]:
    draw, cases = random.Random(seed), []
    for index in range(count):
        layout = list(LAYOUTS)[index % len(LAYOUTS)]
        ranks, dp, layout_flags = LAYOUTS[layout]
        precision = draw.choice(["fp32", "fp32", "bf16", "bf16", "fp16"])
        # A CPU without 16-bit instructions is slow at them.
        hidden = draw.choice([32, 64, 128] if precision == "fp32" else [32, 64])
        stages = 3 if "PP3" in layout else 2 if "PP2" in layout else 1
        has_chunks = "interleaved" in layout or "PP2 v" in layout
        layers = draw.choice([4, 6] if has_chunks else [stages, 3, 4, 5])
        length, micro = draw.choice([(32, 1), (64, 4), (128, 2), (192, 1), (256, 2)])
        length = min(length, longest)
        # From models that are nearly all activations to ones that are nearly all vocabulary.
        vocab = draw.choice([10_000, 30_000] if length == 32 else [300, 1000, 3000])
        microbatches, family = draw.choice([1, 2, 4]), draw.choice(["GPT", *FAMILIES])
        is_unfused, is_untied = draw.random() < 0.25, draw.random() < 0.5
        model = (
            f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads 8 "
            f"--seq-length {length} --vocab-size {vocab} {PRECISIONS[precision]} "
            f"--attention-dropout {draw.choice([0, 0.1])} {FAMILIES[family]} "
            f"{UNTIED * is_untied} "
            f"{'--attention-backend unfused' * is_unfused} --mock-data --distributed-backend gloo"
        )
        layout_flags += (
            f" --micro-batch-size {micro} --global-batch-size {micro * microbatches * dp}"
        )
        name = (
            f"{layout}, {precision}, {family}{' unfused' * is_unfused}"
            f"{' untied' * is_untied}, L{layers} h{hidden} s{length} v{vocab}, "
            f"{microbatches} x {micro}"
        )
        cases.append(Case(name, ranks, model, layout_flags, draw.choice([0, 0, 0.2, 0.5, 0.8, 1])))
    return cases


def planner_for(case: Case, flags: str = "") -> Planner:
    """For a plan that needs no timings. A plan file brings its own split."""
    flags = f"{case.flags.replace(AUTO, '') if flags else case.flags} {flags}"
    config = parse_config(flags.split(), case.ranks)
    return make_planner(config, trace_model(config, config.tokenizer.vocab_size, "cpu"), "cpu")


def budget_for(case: Case) -> int:
    planner = planner_for(case)
    largest = max(planner.predict().peak_bytes) * (1 + HEADROOM) + 1
    smallest, _ = planner.smallest_budget()
    return int(smallest + case.generosity * max(0, largest - smallest))


def with_budget(case: Case, budget: int, more: str = "") -> Config:
    flags = f"{case.flags} --recompute-granularity selective --memory-budget {budget} {more}"
    return parse_config(flags.split(), case.ranks)


def run_case(case: Case, budget: int, launch: Launch, device: torch.device, folder: str) -> dict:
    first = (
        f"{case.model} --micro-batch-size 1 --train-iters 1 --eval-iters 0 --save {folder}/first"
    )
    train(parse_config(first.split(), case.ranks), launch, device)
    flags = f"--load {folder}/first --save {folder}/second --metrics-file {folder}/rows "
    batch = with_budget(case, budget).global_batch_size  # Not the first run's.
    flags += f"--global-batch-size {batch} "
    flags += f"--train-iters {1 + ITERATIONS} --eval-iters 1 --save-recompute-plan {folder}/plan"
    peaks = []

    @contextmanager
    def record(meter: MemoryMeter, *options: bool, original=MemoryMeter.record) -> Iterator:
        with original(meter, *options) as memory:
            yield memory
        peaks.append(memory.peak_bytes)

    with patch.object(MemoryMeter, "record", record):
        train(with_budget(case, budget, flags), launch, device)
    highest = torch.tensor(max(peaks))
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    rows = [json.loads(line) for line in Path(folder, "rows").read_text().splitlines()]
    result = {"budget": budget, "highest": int(highest), "rows": rows}
    if launch.rank == 0:
        prediction = planner_for(case, f"--recompute-plan {folder}/plan").predict()
        result["saved_plans_activations"] = prediction.activation_bytes
    return result


def run_cases(cases: list[Case]) -> list[dict]:
    """Call on every rank. `highest` covers start-up, loading, evaluation and saving too."""
    launch, results = detect_launch(os.environ), []
    with process_group(with_budget(cases[0], 1), launch) as device:
        for case in cases:
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                leaders = [budget_for(case) if launch.rank == 0 else None, folder]
                dist.broadcast_object_list(leaders)
                results.append(run_case(case, leaders[0], launch, device, leaders[1]))
                dist.barrier()
    return results


def worst_error(result: dict) -> float:
    """Of all stages, under each plan of the run."""
    pairs = (
        pair
        for row in result["rows"]
        for pair in zip(row["predicted_peak_bytes"], row["peak_bytes"], strict=True)
    )
    return max((predicted / measured - 1 for predicted, measured in pairs), key=abs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=3 * len(LAYOUTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern that the runs' names must contain")
    arguments = parser.parse_args()
    cases = [c for c in sweep(arguments.cases, arguments.seed) if re.search(arguments.only, c.name)]
    if (launch := detect_launch(os.environ)).rendezvous:
        results = run_cases([case for case in cases if case.ranks == launch.world_size])
        if launch.rank == 0:
            print(json.dumps(results))
        return
    rows = [["Run", "Budget (MiB)", "Highest / budget", "Predicted / measured, worst stage"]]
    shares, errors = [], []
    for ranks in sorted({case.ranks for case in cases}):
        output = torchrun(
            ranks,
            "-m",
            "benchmarks.memory",
            f"--cases={arguments.cases}",
            f"--seed={arguments.seed}",
            f"--only={arguments.only}",
        )
        own = [case for case in cases if case.ranks == ranks]
        for case, result in zip(own, json.loads(output), strict=True):
            shares.append(result["highest"] / result["budget"])
            errors.append(worst_error(result))
            rows.append(
                [case.name, mebibytes(result["budget"]), f"{shares[-1]:.3f}", f"{errors[-1]:+.1%}"]
            )
    print(markdown(rows))
    print(f"\n{len(cases)} runs: highest peak {max(shares):.1%} of its budget; ", end="")
    print(f"predictions from {min(errors):+.1%} to {max(errors):+.1%}")


if __name__ == "__main__":
    main()
