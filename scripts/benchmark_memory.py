"""Measured peaks against budgets and predictions, over a seeded sweep of runs on real ranks.

python scripts/benchmark_memory.py [--cases 36] [--seed 0]
"""

import argparse
import dataclasses
import json
import os
import random
from contextlib import closing

import torch.distributed as dist
from harness import markdown, mebibytes, torchrun

from megasel.config.launch import Launch, detect_launch
from megasel.config.run import Config, parse_config
from megasel.device.memory import MemoryMeter
from megasel.parallel.mesh import process_group
from megasel.planning.builder import StageBuilder
from megasel.planning.parts import trace_model
from megasel.planning.planner import HEADROOM, Planner
from megasel.reporting.reporter import Reporter
from megasel.training.batches import BatchReader
from megasel.training.measurement import MeasuredSteps
from megasel.training.setup import set_up

TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SP, SHARDED = f"{TP} --sequence-parallel", "--use-distributed-optimizer"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
# name: (ranks, data-parallel size, flags)
LAYOUTS = {
    "1 rank": (1, 1, ""),
    "PP2 auto": (2, 1, f"{PP} --pipeline-layer-split auto"),
    "TP2 SP": (2, 1, SP),
    "DP2 sharded": (2, 2, SHARDED),
    "PP2 interleaved": (2, 1, INTERLEAVED),
    "TP2": (2, 1, TP),
    "DP2": (2, 2, ""),
    "PP3": (3, 1, "--pipeline-model-parallel-size 3"),
    "TP2 SP PP2": (4, 1, f"{SP} {PP}"),
    "PP2 interleaved DP2 sharded": (4, 2, f"{INTERLEAVED} {SHARDED}"),
    "TP2 SP DP2 sharded": (4, 2, f"{SP} {SHARDED}"),
}
PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --initial-loss-scale 1024"}
LLAMA = (
    "--normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear "
    "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"
)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ranks: int
    flags: str
    # Where the budget lies, from the smallest that fits (0) to the peak of `none` (1).
    generosity: float


def sweep(count: int, seed: int) -> list[Case]:
    draw, cases = random.Random(seed), []
    for index in range(count):
        layout = list(LAYOUTS)[index % len(LAYOUTS)]
        ranks, dp, layout_flags = LAYOUTS[layout]
        precision = draw.choice(["fp32", "fp32", "bf16", "bf16", "fp16"])
        # A CPU without 16-bit instructions is slow at them.
        hidden = draw.choice([64, 128] if precision == "fp32" else [64])
        layers = draw.choice([4, 6] if "interleaved" in layout else [3, 4, 5])
        length, micro = draw.choice([(64, 4), (128, 2), (192, 1), (256, 2)])
        microbatches, vocab = draw.choice([1, 2, 4]), draw.choice([300, 1000, 3000])
        is_llama, is_unfused = draw.random() < 0.35, draw.random() < 0.25
        flags = (
            f"--num-layers {layers} --hidden-size {hidden} --seq-length {length} "
            f"--micro-batch-size {micro} --global-batch-size {micro * microbatches * dp} "
            f"--vocab-size {vocab} --attention-dropout {draw.choice([0, 0.1])} "
            f"{layout_flags} {PRECISIONS[precision]} {LLAMA * is_llama} "
            f"{'--attention-backend unfused' * is_unfused} --mock-data --train-iters 2 "
            "--eval-iters 1 --log-memory-interval 1 --distributed-backend gloo"
        )
        name = (
            f"{layout}, {precision}, {'Llama' if is_llama else 'GPT'}{' unfused' * is_unfused}, "
            f"L{layers} h{hidden} s{length} v{vocab}, {microbatches} x {micro}"
        )
        cases.append(Case(name, ranks, flags, draw.choice([0, 0.2, 0.5, 0.8, 1])))
    return cases


def budget_for(case: Case) -> int:
    plain = parse_config(case.flags.split(), case.ranks)
    builder = StageBuilder(plain, trace_model(plain, plain.tokenizer.vocab_size, "cpu"), "cpu")
    stages = builder.estimate(Planner(plain, builder, None).plan())
    largest = max(stage.peak_bytes for stage in stages) * (1 + HEADROOM) + 1
    smallest, _ = Planner(with_budget(case, 1), builder, 1).smallest_budget()
    return int(smallest + case.generosity * max(0, largest - smallest))


def with_budget(case: Case, budget: int) -> Config:
    flags = f"{case.flags} --recompute-granularity selective --memory-budget {budget}"
    return parse_config(flags.split(), case.ranks)


def run_case(config: Config, launch: Launch, meter: MemoryMeter) -> dict:
    with meter.record() as starting:
        run = set_up(config, launch, meter, Reporter(config, is_leader=False))
        run.trainer.initialize()
    steps = MeasuredSteps(run.trainer, meter, run.outlook, run.corpus.vocab_size)
    with closing(BatchReader(run.splits.train, config, run.mesh)) as reader:
        records = [steps.step(reader.read(i * config.global_batch_size)) for i in range(2)]
        with meter.record() as evaluating:
            run.trainer.evaluate([reader.read(0)])
    elsewhere = run.mesh.gather(max(starting.peak_bytes, evaluating.peak_bytes))
    return {
        "budget": config.recompute.memory_budget,
        "highest": max(*elsewhere, *(peak for record in records for peak in record.peak_bytes)),
        "measured": records[-1].peak_bytes,
        "predicted": records[-1].predicted_peak_bytes,
        "activations": records[-1].activation_bytes,
        "predicted_activations": [stage.activation_bytes for stage in run.outlook.stages],
    }


def run_cases(cases: list[Case]) -> list[dict]:
    """Call on every rank. `highest` covers start-up, profiling and evaluation too."""
    launch, results = detect_launch(os.environ), []
    with process_group(with_budget(cases[0], 1), launch) as device:
        for case in cases:
            budget = [budget_for(case) if launch.rank == 0 else None]
            dist.broadcast_object_list(budget)
            with closing(MemoryMeter(device)) as meter:
                results.append(run_case(with_budget(case, budget[0]), launch, meter))
    return results


def worst_error(result: dict) -> float:
    pairs = zip(result["predicted"], result["measured"], strict=True)
    return max((predicted / measured - 1 for predicted, measured in pairs), key=abs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=36)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cases = sweep(arguments.cases, arguments.seed)
    if (launch := detect_launch(os.environ)).rendezvous:
        results = run_cases([case for case in cases if case.ranks == launch.world_size])
        if launch.rank == 0:
            print(json.dumps(results))
        return
    rows = [["Run", "Budget (MiB)", "Highest / budget", "Predicted / measured, worst stage"]]
    shares, errors = [], []
    for ranks in sorted({case.ranks for case in cases}):
        output = torchrun(ranks, __file__, f"--cases={arguments.cases}", f"--seed={arguments.seed}")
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
