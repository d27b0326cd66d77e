"""Compare `selective_recompute` under `torch.compile` with the compiler's own memory budget.

    python -m benchmarks.compiled [llama] [gpt2]

Both parts together take about four minutes on one CPU thread.
"""

from functools import partial

import torch
from torch import nn

import megasel
from benchmarks.any_model import (
    HIDDEN,
    LAYERS,
    LENGTH,
    Run,
    Setting,
    build,
    cache_freed_memory,
    compiled,
    random_tokens,
    take_turns,
)
from benchmarks.harness import markdown, mebibytes, median_ratio, print_parts
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture.blocks import choose_blocks

# Values of the compiler's `activation_memory_budget`. The first is its default.
COMPILER_BUDGETS = (1.0, 0.5, 0.25)
ROUNDS = 9


def compiled_with_megasel(model: nn.Module, share: float) -> None:
    """Compile only each block's forward method, as for the peer, and not the hooks that measure."""
    for block in choose_blocks(model, None):
        block.forward = torch.compile(block.forward, dynamic=False)
    megasel.selective_recompute(model, activation_budget=share)


def compare(family: str) -> str:
    """Return a table of each of the compiler's budgets, and of megasel with no more bytes."""
    meter = MemoryMeter(torch.device("cpu"))

    def start(setting: Setting) -> tuple[Run, int]:
        run = Run(build(family, LAYERS, HIDDEN), setting, random_tokens(LENGTH))
        return run, run.kept_bytes(meter)

    peers = [start(partial(compiled, budget=budget)) for budget in COMPILER_BUDGETS]
    own = [start(partial(compiled_with_megasel, share=1))]
    _, plain_bytes = own[0]
    for _, peer_bytes in peers[1:]:
        own.append(start(partial(compiled_with_megasel, share=peer_bytes / plain_bytes + 1e-4)))
    meter.close()
    take_turns([run for run, _ in peers + own], ROUNDS)

    default_run, _ = peers[0]
    rows = [
        [
            f"{family}: compiler's budget",
            "Its kept MiB",
            "megasel's",
            "Its step time",
            "megasel's",
            "megasel's time over its",
        ]
    ]
    for budget, (peer, peer_bytes), (run, kept) in zip(COMPILER_BUDGETS, peers, own, strict=True):
        pairs = (peer, default_run), (run, default_run), (run, peer)
        ratios = [f"{median_ratio(one.seconds, other.seconds):.3f}x" for one, other in pairs]
        rows.append([str(budget), mebibytes(peer_bytes), mebibytes(kept), *ratios])
    return markdown(rows)


def llama() -> str:
    """Compare on Llama, which has fused attention and no dropout."""
    return compare("llama")


def gpt2() -> str:
    """Compare on GPT-2, whose dropout keeps the CPU from fusing attention."""
    return compare("gpt2")


if __name__ == "__main__":
    cache_freed_memory()
    torch.set_num_threads(1)
    print_parts(__doc__, llama, gpt2)
