"""The output layer and loss, against plain `linear` and `cross_entropy`, on one CPU thread.

python -m benchmarks.loss     about a minute
"""

import time
from contextlib import closing

import torch
import torch.nn.functional as F

from benchmarks.harness import markdown, mebibytes
from megasel.device.kernels import Kernels
from megasel.device.memory import MemoryMeter
from megasel.parallel.tokens import TensorParallel
from megasel.parallel.vocabulary import VocabParallelTable

VOCABULARY, HIDDEN, TOKENS, ROUNDS = 50_304, 256, 4096, 5


def main() -> None:
    torch.set_num_threads(1)
    table = VocabParallelTable(VOCABULARY, HIDDEN, 128, TensorParallel(), Kernels())
    table.weight.detach().normal_(0, 0.02)
    hidden = torch.randn(TOKENS, HIDDEN, requires_grad=True)
    labels = torch.randint(VOCABULARY, (TOKENS,))
    losses = {
        "`linear` and `cross_entropy`": lambda: F.cross_entropy(
            F.linear(hidden, table.weight), labels
        ),
        "megasel": lambda: table.loss(hidden, labels, 1 / TOKENS),
    }

    def both_passes(name: str) -> float:
        start = time.perf_counter()
        losses[name]().backward()
        hidden.grad = table.weight.grad = None
        return time.perf_counter() - start

    peaks = {}
    for name in losses:
        with closing(MemoryMeter(hidden.device)) as meter, meter.record() as memory:
            both_passes(name)
        peaks[name] = memory.peak_bytes
    rounds = [[both_passes(name) for name in losses] for _ in range(ROUNDS)]
    fastest = list(map(min, zip(*rounds, strict=True)))
    rows = [["", "Peak (MiB)", "Of one fp32 logits tensor", "Seconds", "Time"]]
    for (name, peak), seconds in zip(peaks.items(), fastest, strict=True):
        share, ratio = peak / (4 * VOCABULARY * TOKENS), seconds / fastest[0]
        rows.append([name, mebibytes(peak), f"{share:.2f}", f"{seconds:.2f}", f"{ratio:.2f}x"])
    print(markdown(rows))


if __name__ == "__main__":
    main()
