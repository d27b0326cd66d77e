"""Host time per layer and microbatch, on tensors so small that kernels take none.

python -m benchmarks.host     two cores, about 4 minutes

It is the slope of the step time between a shallow and a deep model. A GPU waits for the host
wherever a layer's kernels take less than this.
"""

import argparse
import gc
import os
import time
from contextlib import closing

import torch

from benchmarks.harness import markdown, torchrun
from benchmarks.peers import Peer, PlainTrainer
from benchmarks.tradeoff import SELECTIVE, MegaselTrainer
from megasel.config.launch import Launch, detect_launch
from megasel.config.reading import parse_config
from megasel.device.compiler import Compiler
from megasel.device.kernels import Kernels
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group

DEPTHS, MICROBATCHES = (4, 28), 8
SHAPE = (
    "--hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1 --bf16 "
    "--mock-data --vocab-size 128 --eval-iters 0 --attention-dropout 0 --distributed-backend gloo "
    "--no-bias-gelu-fusion"  # The peer computes the exact GELU.
)
SHARDED = "--use-distributed-optimizer"
PLAIN = "PyTorch"
# CUDA's path as far as a CPU runs it: SDPA, and pointwise ops that Inductor compiles.
AS_ON_CUDA = Kernels("cuda", Compiler())


def settings(ranks: int) -> dict[str, tuple[str, Kernels | None]]:
    modes = {"none": "", "selective": SELECTIVE}
    layouts = {"": ""} | ({", sharded optimizer": SHARDED} if ranks > 1 else {})
    paths = {"": None, ", CUDA's ops": AS_ON_CUDA}
    return {PLAIN: ("", None)} | {
        f"megasel, {mode}{layout}{path}": (f"{modes[mode]} {layouts[layout]}", paths[path])
        for path in paths
        for layout in layouts
        for mode in modes
    }


def compare(launch: Launch, flags: str, rounds: int) -> str:
    """The settings take turns, step by step, and the fastest step of each counts."""
    # oneDNN takes 20 us to set up even a tiny bf16 matmul, which would flatter the ratios.
    torch.backends.mkldnn.enabled = False
    ranks = launch.world_size
    shape = f"{SHAPE} --global-batch-size {MICROBATCHES * ranks} {flags}"
    trainers = {}
    with process_group(parse_config(shape.split(), ranks), launch) as device:
        with closing(MemoryMeter(device)) as meter:
            for name, (own, kernels) in settings(ranks).items():
                for depth in DEPTHS:
                    config = parse_config(f"{shape} {own} --num-layers {depth}".split(), ranks)
                    trainers[name, depth] = (
                        PlainTrainer(config, Peer(), meter)
                        if name == PLAIN
                        else MegaselTrainer(config, meter, kernels)
                    )
        gc.freeze()
        fastest = dict.fromkeys(trainers, float("inf"))
        for _ in range(rounds):
            for key, trainer in trainers.items():
                start = time.perf_counter()
                trainer.step()
                fastest[key] = min(fastest[key], time.perf_counter() - start)
    shallow, deep = DEPTHS
    slopes = {
        name: (fastest[name, deep] - fastest[name, shallow]) / (deep - shallow) / MICROBATCHES
        for name in settings(ranks)
    }
    rows = [[f"DP {ranks}", "Per layer and microbatch (us)", "Against PyTorch"]]
    rows += [[name, f"{s * 1e6:.0f}", f"{s / slopes[PLAIN]:.2f}x"] for name, s in slopes.items()]
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="data-parallel sizes")
    parser.add_argument("--rounds", type=int, default=30, help="timed steps; the fastest counts")
    parser.add_argument("--flags", default="", help="training flags that change the shape")
    arguments = parser.parse_args()
    if not (launch := detect_launch(os.environ)).rendezvous:
        for ranks in arguments.ranks:
            print(
                torchrun(
                    ranks,
                    "-m",
                    "benchmarks.host",
                    f"--rounds={arguments.rounds}",
                    f"--flags={arguments.flags}",
                )
            )
        return
    table = compare(launch, arguments.flags, arguments.rounds)
    if launch.rank == 0:
        print(table)


if __name__ == "__main__":
    main()
