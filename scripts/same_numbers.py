"""Check that the working tree trains and plans exactly as an earlier commit does.

    python scripts/same_numbers.py COMMIT [NAME ...]     about 7 minutes on two cores

Run it after a change that should alter no result, such as moving or rewriting code. It uses only
the command line and the files that megasel writes, so it works across any internal change. Names
choose the comparisons that contain them. The commit's results are kept in `runs/same-numbers`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 600

GPT = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 72 --micro-batch-size 2 "
    "--global-batch-size 16 --mock-data --vocab-size 101 --make-vocab-size-divisible-by 16 "
    "--distributed-backend gloo --train-iters 4 --lr 0.01 --lr-warmup-iters 1 "
    "--lr-decay-style cosine --eval-iters 1 --eval-interval 2 --log-memory-to-tensorboard "
    "--log-params-norm "
)
LLAMA = GPT + (
    "--normalization RMSNorm --swiglu --ffn-hidden-size 48 --position-embedding-type rope "
    "--group-query-attention --num-query-groups 2 --disable-bias-linear "
    "--untie-embeddings-and-output-weights "
)
GEMMA = LLAMA + "--qk-layernorm --norm-placement sandwich --apply-layernorm-1p --window-size 5,0 "
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss "
TENSOR = "--tensor-model-parallel-size 2 "
PIPELINE = "--pipeline-model-parallel-size 2 "
ZERO = "--data-parallel-sharding-strategy "
# A solved plan depends on measured times, so these runs follow fixed rules.
FULL = "--recompute-granularity full "
MODULES = "--recompute-granularity selective --recompute-modules mlp layernorm "

# By name: the number of ranks, and the flags.
RUNS = {
    "plain": (1, GPT),
    "bf16, full": (1, GPT + FULL + "--bf16 --decoupled-lr 0.002"),
    "fp16, modules": (1, GPT + MODULES + "--fp16 --attention-backend unfused"),
    "uniform": (1, GPT + "--recompute-granularity uniform --recompute-num-layers 2"),
    "packed, pieces": (1, GEMMA + PACKED + MODULES + "--mlp-chunks-for-training 3"),
    "tensor": (2, GEMMA + TENSOR + FULL),
    "sequence": (2, GPT + TENSOR + MODULES + "--sequence-parallel --bf16"),
    "context": (2, LLAMA + PACKED + FULL + "--context-parallel-size 2"),
    "1f1b": (2, GPT + PIPELINE + MODULES),
    "interleaved": (4, GPT + PIPELINE + FULL + "--num-layers-per-virtual-pipeline-stage 1 --bf16"),
    "zero-bubble": (2, LLAMA + PIPELINE + "--pipeline-schedule zero-bubble"),
    "v": (4, GPT + PIPELINE + "--pipeline-schedule v --use-distributed-optimizer"),
    "ZeRO 0": (2, LLAMA + PACKED + "--calculate-per-token-loss"),
    "ZeRO 2": (2, GPT + FULL + ZERO + "optim_grads --bf16"),
    "ZeRO 3": (4, LLAMA + TENSOR + FULL + ZERO + "optim_grads_params --bf16"),
}
COMPARED_METRICS = (
    *("iteration", "consumed_samples", "batch_size", "lr", "decoupled_lr", "loss_scale"),
    *("loss", "grad_norm", "params_norm", "valid_loss", "test_loss"),
    *("activation_bytes", "predicted_peak_bytes"),
)

# By name: the flags of `megasel plan`, without the hardware.
PLANS = {
    "1.3B": "--config configs/gpt3-1.3b.toml --world-size 8",
    "1.3B in 30 GiB": "--config configs/gpt3-1.3b.toml --world-size 1 --memory-budget 30GiB",
    "8B": "--config configs/qwen3-8b.toml --world-size 8",
    "long 8B": "--config configs/long-8b.toml --world-size 8",
    "70B": f"--config configs/llama-70b.toml --world-size 64 {TENSOR} {ZERO} optim_grads_params",
    "175B": "--config configs/gpt-175b.toml --world-size 64",
    "8B, search": "--config configs/llama3.1-8b.toml --world-size 16 --search",
}


def run_python(checkout: Path, arguments: list[str]) -> str:
    """Run Python with the megasel of `checkout`, and return what it prints."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    finished = subprocess.run(
        [sys.executable, *arguments],
        cwd=checkout,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if finished.returncode:
        raise SystemExit(f"{' '.join(arguments)}\n{finished.stdout}\n{finished.stderr}")
    return finished.stdout


def train_and_resume(ranks: int, flags: str, checkout: Path) -> list[dict[str, Any]]:
    """Train in two jobs, and return the metrics that must not change."""
    with tempfile.TemporaryDirectory() as folder:
        metrics_file = Path(folder, "metrics.jsonl")
        job = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        job += [f"--nproc-per-node={ranks}", "-m", "megasel.pretrain", *flags.split()]
        job += [f"--save={folder}/run", f"--load={folder}/run", f"--metrics-file={metrics_file}"]
        job += [f"--tensorboard-dir={folder}/tensorboard"]
        run_python(checkout, [*job, "--exit-interval=2"])
        run_python(checkout, job)
        rows = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    # Among several ranks, the moment at which gloo frees a buffer moves the peak a little.
    keys = (*COMPARED_METRICS, "peak_bytes") if ranks == 1 else COMPARED_METRICS
    return [{key: row[key] for key in keys if key in row} for row in rows]


def plan(flags: str, checkout: Path) -> dict[str, Any]:
    """Return the answer of `megasel plan --json` for H100s."""
    command = ["-m", "megasel", "plan", "--json", "--hardware=H100", *flags.split()]
    return json.loads(run_python(checkout, command))


def differences(before: Any, after: Any, where: str = "") -> list[str]:
    """Describe each place in which two JSON values differ."""
    if isinstance(before, list) and isinstance(after, list):
        before = dict(enumerate(before))
        after = dict(enumerate(after))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [] if before == after else [f"{where}: {before} has become {after}"]
    found = []
    for key in before | after:
        found += differences(before.get(key), after.get(key), f"{where}/{key}")
    return found


def check_out(commit: str) -> Path:
    """Return a folder with the files of `commit`."""
    git = partial(subprocess.check_output, cwd=ROOT)
    full_hash = git(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).strip()
    checkout = ROOT / "runs" / "same-numbers" / full_hash
    checkout.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["tar", "-x"], input=git(["git", "archive", full_hash]), cwd=checkout, check=True
    )
    return checkout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=[""])
    options = parser.parse_args()
    comparisons: dict[str, Callable[[Path], Any]] = {}
    for name, (ranks, flags) in RUNS.items():
        comparisons[f"train {name}"] = partial(train_and_resume, ranks, flags)
    for name, flags in PLANS.items():
        comparisons[f"plan {name}"] = partial(plan, flags)
    chosen = [name for name in comparisons if any(word in name for word in options.names)]
    if not chosen:
        parser.error(f"no comparison has such a name; there are: {'; '.join(comparisons)}")

    earlier = check_out(options.commit)
    has_differed = False
    for name in chosen:
        stored = earlier / f"{name}.json"
        if not stored.exists():
            stored.write_text(json.dumps(comparisons[name](earlier)))
        found = differences(json.loads(stored.read_text()), comparisons[name](ROOT))
        print(f"{name}: {'differs' if found else 'the same'}", *found[:5], sep="\n  ", flush=True)
        has_differed |= bool(found)
    return int(has_differed)


if __name__ == "__main__":
    sys.exit(main())
