"""Predicted step times beside those that others measured on GPUs, with other trainers.

python -m benchmarks.published RUNS.csv [SOURCE ...]     no GPU, about 2 minutes

It fits the time model's constants to the runs, and again without each source in turn. A run's
held-out error is by the constants that its source had no part in. `FITTED` and the published errors
in megasel/costs/hardware.py are copied from the first two tables. The fit is linear around
`FITTED`, so run it again after a large change to that.

Eight runs from arXiv 2205.05198 are built in, as the source korthikanti2022.
The file has a row for each run, with these columns:

  source                   aleph-alpha (arXiv 2311.05585), mosaicml (llm-foundry's benchmarks),
                           narayanan2021 (arXiv 2104.04473), nvidia-dgxc (DGX Cloud's recipes) or
                           ultrascale (Hugging Face's Ultra-Scale Playbook)
  gpu, gpus, gpus_per_node a100-80, a100-40 or h100, and how many
  layers, hidden, heads, kv_heads, ffn_hidden, vocab, seq
  gated, tied              1 for a Llama-style layer; 0 for an output layer with its own weights
  micro_batch, global_batch, tp, pp, zero_stage
  virtual_stages           chunks for each pipeline rank
  sequence_parallel, fused_attention     1 or 0
  recompute                none, full or core_attn
  kernel                   te for Transformer Engine, flash for the first FlashAttention, or other
  step_seconds             empty where the run ran out of memory
  note                     with "fp16", "bf16 PURE" or "bf16 grad sync" if gradients travel so
"""

import argparse
import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from benchmarks.harness import markdown
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.costs.hardware import FITTED, KNOWN, FittedConstants, known_hardware
from megasel.costs.machine import Machine
from megasel.errors import UserError
from megasel.planning.target import Target

Run = Mapping[str, str]

GPUS = {"a100-80": "A100", "a100-40": "A100-40GB", "h100": "H100"}
# This source's cluster was shared, and some runs took many times as long as their neighbours.
NOISY_SOURCE = "ultrascale"
# The first FlashAttention is half as fast as megasel's kernels. Up to this share of a layer's
# FLOPs, that hardly matters.
MAX_OLD_ATTENTION_SHARE = 0.1
REDUCED_IN_16_BITS = "fp16", "bf16 PURE", "bf16 grad sync"
FLAGS = {
    "layers": "num-layers",
    "hidden": "hidden-size",
    "heads": "num-attention-heads",
    "kv_heads": "num-query-groups",
    "ffn_hidden": "ffn-hidden-size",
    "vocab": "vocab-size",
    "seq": "seq-length",
    "micro_batch": "micro-batch-size",
    "global_batch": "global-batch-size",
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
}
RECOMPUTE_FLAGS = {
    "none": "--recompute-granularity none",
    "full": "--recompute-granularity full",
    "core_attn": "--recompute-granularity selective --recompute-modules core_attn",
}
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"
SHARDINGS = ("no_shard", "optim", "optim_grads", "optim_grads_params")
# A sweep of layouts holds these columns fixed.
SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn_hidden", "gated", "vocab", "seq", "tied")
SWEEP = (*SHAPE, "gpus", "global_batch")
# Korthikanti et al. 2022, tables 3 and 5: GPTs of 22B, 175B, 530B and 1T parameters. The seconds
# are with full recomputation, and with sequence parallelism and only attention recomputed.
KORTHIKANTI = """\
gpus,layers,hidden,heads,pp,virtual_stages,micro_batch,global_batch,full,core_attn
8,48,6144,64,1,1,4,4,1.42,1.10
64,96,12288,96,8,3,1,64,18.13,13.75
280,105,20480,128,35,3,1,280,49.05,37.83
512,128,25600,160,64,1,1,512,94.42,71.49
"""
KORTHIKANTI_SETTING = {
    "source": "korthikanti2022",
    "gpu": "a100-80",
    "gpus_per_node": "8",
    "vocab": "51200",
    "seq": "2048",
    "gated": "0",
    "tied": "1",
    "tp": "8",
    "zero_stage": "0",
    "fused_attention": "0",
    "kernel": "other",
    "note": "fp16",
}
# Each cost is moved this far to find its slope.
COST_STEP = 0.05
# A cost below 1 would be faster than the hardware's peak.
COST_BOUNDS = (1, None), (1, None)


def korthikanti_runs() -> Iterator[Run]:
    """Yield the built-in runs, with the columns of a row in the file."""
    for row in csv.DictReader(KORTHIKANTI.splitlines()):
        widths = {"kv_heads": row["heads"], "ffn_hidden": str(4 * int(row["hidden"]))}
        for recompute, sequence_parallel in (("full", "0"), ("core_attn", "1")):
            yield {
                **KORTHIKANTI_SETTING,
                **row,
                **widths,
                "recompute": recompute,
                "sequence_parallel": sequence_parallel,
                "step_seconds": row[recompute],
            }


def config_of(run: Run) -> Config:
    """Return the config with which megasel would train a published run."""
    flags = ["--mock-data --bf16 --group-query-attention", RECOMPUTE_FLAGS[run["recompute"]]]
    flags += [f"--{flag} {run[column]}" for column, flag in FLAGS.items()]
    flags.append(f"--data-parallel-sharding-strategy {SHARDINGS[int(run['zero_stage'])]}")
    if run["gated"] == "1":
        flags.append(LLAMA)
    if any(words in run["note"] for words in REDUCED_IN_16_BITS):
        flags.append("--grad-reduce-in-bf16")
    if run["tied"] == "0":
        flags.append("--untie-embeddings-and-output-weights")
    if run["sequence_parallel"] == "1":
        flags.append("--sequence-parallel")
    # Only the runs with unfused attention are from the time when models had dropout.
    if run["fused_attention"] == "1":
        flags.append("--attention-dropout 0 --hidden-dropout 0")
    if run["fused_attention"] == "0":
        flags.append("--attention-backend unfused")
    if run["virtual_stages"] != "1":
        flags.append(f"--num-virtual-stages-per-pipeline-rank {run['virtual_stages']}")
    return parse_config(" ".join(flags).split(), int(run["gpus"]))


class Predictor:
    """Predicts what `megasel plan` would under any constants, and traces each model only once."""

    def __init__(self) -> None:
        self._targets: dict[tuple, Target] = {}
        self._seconds: dict[tuple, float] = {}

    def seconds(self, run: Run, constants: FittedConstants) -> float:
        key = (*run.values(), constants)
        if key not in self._seconds:
            config = config_of(run)
            hardware = known_hardware(constants)[GPUS[run["gpu"]]]
            machine = Machine.of(hardware, True, int(run["gpus_per_node"]), constants)
            target = self._traced_target(run, config).with_machine(machine)
            self._seconds[key] = target.planner(config).predict().step_seconds
        return self._seconds[key]

    def errors(self, runs: Sequence[Run], constants: FittedConstants) -> np.ndarray:
        return np.array([error_of(run, self.seconds(run, constants)) for run in runs])

    def _traced_target(self, run: Run, config: Config) -> Target:
        key = run["gpu"], run["vocab"]
        if key not in self._targets:
            self._targets[key] = Target.of(config, int(run["vocab"]), KNOWN[GPUS[run["gpu"]]], 1)
        self._targets[key].traced(config)
        return self._targets[key]


def measured_seconds(run: Run) -> float:
    return float(run["step_seconds"])


def error_of(run: Run, seconds: float) -> float:
    """Return an estimate's relative error, which is negative if the estimate is too fast."""
    return seconds / measured_seconds(run) - 1


def has_similar_kernels(run: Run) -> bool:
    """Return whether the run's kernels are about as fast as megasel's."""
    length = int(run["seq"])
    mlp_matmuls = 3 if run["gated"] == "1" else 2
    linear_widths = 4 * int(run["hidden"]) + mlp_matmuls * int(run["ffn_hidden"])
    attention_share = length / (length + linear_widths)
    is_slow = run["kernel"] == "flash" and attention_share > MAX_OLD_ATTENTION_SHARE
    return run["kernel"] != "te" and not is_slow


def is_fitted(run: Run) -> bool:
    """Return whether the constants are fitted to this run."""
    return has_similar_kernels(run) and run["source"] != NOISY_SOURCE


def costs_of(constants: FittedConstants) -> np.ndarray:
    """Return the constants' inverses, in which a step's seconds are nearly linear."""
    return np.array([1 / constants.sustained, 1 / constants.collective])


def constants_of(costs: np.ndarray) -> FittedConstants:
    matmul, collective = map(float, costs)
    return FittedConstants(sustained=1 / matmul, collective=1 / collective)


def fit(runs: Sequence[Run], predictor: Predictor) -> FittedConstants:
    """Return the constants with the least mean error, where each source counts the same."""
    start = costs_of(FITTED)
    errors = predictor.errors(runs, FITTED)
    moved = start + COST_STEP * np.eye(len(start))
    changes = [predictor.errors(runs, constants_of(costs)) - errors for costs in moved]
    slopes = np.array(changes) / COST_STEP
    counts = Counter(run["source"] for run in runs)
    weights = [1 / counts[run["source"]] for run in runs]

    def mean_error(costs: np.ndarray) -> float:
        return np.average(abs(errors + (costs - start) @ slopes), weights=weights)

    tolerances = {"xatol": 1e-5, "fatol": 1e-8}
    best = minimize(mean_error, start, method="Nelder-Mead", bounds=COST_BOUNDS, options=tolerances)
    return FittedConstants(*(round(value, 2) for value in constants_of(best.x)))


class Result(NamedTuple):
    """A published run, and two predictions of its step time."""

    run: Run
    # With megasel's own constants.
    seconds: float
    # With the constants that were fitted without the run's source.
    held_out_seconds: float

    @property
    def error(self) -> float:
        return error_of(self.run, self.seconds)

    @property
    def held_out_error(self) -> float:
        return error_of(self.run, self.held_out_seconds)


def constants_table(fits: Mapping[str, FittedConstants]) -> str:
    header = ["Constants", *(name.capitalize() for name in FittedConstants._fields)]
    return markdown([header, *([name, *constants] for name, constants in fits.items())])


def hardware_table(results: Sequence[Result]) -> str:
    """Tabulate the fitted runs' held-out errors, which `megasel plan` says to expect."""
    rows: list[list] = [["Hardware", "Runs", "Mean error", "Nine in ten from", "to"]]
    for names in (["A100"], ["A100-40GB"], ["A100", "A100-40GB"], ["H100"]):
        own = [each for each in results if GPUS[each.run["gpu"]] in names and is_fitted(each.run)]
        errors = [each.held_out_error for each in own]
        if errors:
            mean = fmean(map(abs, errors))
            low, high = np.quantile(errors, [0.05, 0.95])
            rows.append(
                [" and ".join(names), len(own), f"{mean:.1%}", f"{low:+.0%}", f"{high:+.0%}"]
            )
    return markdown(rows)


def errors_table(results: Sequence[Result]) -> str:
    """Tabulate the errors by source and by GPU."""
    groups = defaultdict(list)
    for each in results:
        groups[each.run["source"], each.run["gpu"], not has_similar_kernels(each.run)].append(each)
    rows: list[list] = [["Source", "GPU", "Fitted", "Alike", "Runs", "Mean error", "Worst", "Bias"]]
    rows[0] += ["Held out: mean", "Worst", "Bias"]
    for (source, gpu, differs), own in sorted(groups.items()):
        marks = ("yes" if mark else "no" for mark in (is_fitted(own[0].run), not differs))
        figures = _figures([each.error for each in own])
        figures += _figures([each.held_out_error for each in own])
        rows.append([source, gpu, *marks, len(own), *figures])
    return markdown(rows)


def _figures(errors: Sequence[float]) -> list[str]:
    mean = fmean(map(abs, errors))
    worst = max(errors, key=abs)
    return [f"{mean:.1%}", f"{worst:+.1%}", f"{median(errors):+.1%}"]


def ranking_table(results: Sequence[Result]) -> str:
    """Tabulate how much slower each sweep's predicted winner was than its real one."""
    sweeps = defaultdict(list)
    for each in results:
        sweeps[tuple(each.run[column] for column in ("source", "gpu", *SWEEP))].append(each)
    rows: list[list] = [["Source", "Hidden", "Sequence", "GPUs", "Layouts", "First over the best"]]
    rows[0].append("Held out")
    for own in sweeps.values():
        if len(own) <= 2:
            continue
        best = min(measured_seconds(each.run) for each in own)
        row: list = [*map(own[0].run.get, ("source", "hidden", "seq", "gpus")), len(own)]
        for estimate in (attrgetter("seconds"), attrgetter("held_out_seconds")):
            first = min(own, key=estimate)
            row.append(f"{measured_seconds(first.run) / best - 1:.1%}")
        rows.append(row)
    return markdown(rows)


def is_refused(run: Run, predictor: Predictor) -> bool:
    try:
        predictor.seconds(run, FITTED)
    except UserError:
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=argparse.FileType())
    parser.add_argument("sources", nargs="*", help="whose errors to print; default: all")
    arguments = parser.parse_args()
    timed = [run for run in csv.DictReader(arguments.runs) if run["step_seconds"]]
    timed += korthikanti_runs()
    sources = arguments.sources or sorted({run["source"] for run in timed})
    wanted = [run for run in timed if is_fitted(run) or run["source"] in sources]
    predictor = Predictor()
    runs = [run for run in wanted if not is_refused(run, predictor)]

    fitted = [run for run in runs if is_fitted(run)]
    results = []
    fits = {"megasel's": FITTED, "Fitted to all": fit(fitted, predictor)}
    for source in sources:
        others = [run for run in fitted if run["source"] != source]
        constants = fit(others, predictor)
        if len(others) < len(fitted):
            fits[f"Without {source}"] = constants
        for run in runs:
            if run["source"] == source:
                seconds = predictor.seconds(run, FITTED)
                results.append(Result(run, seconds, predictor.seconds(run, constants)))

    print(constants_table(fits), end="\n\n")
    for table in (hardware_table, errors_table, ranking_table):
        print(table(results), end="\n\n")
    refused = len(wanted) - len(runs)
    print(f"Bias is the median error. megasel refuses the flags of {refused} more runs.")


if __name__ == "__main__":
    main()
