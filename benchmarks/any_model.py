"""Compare `selective_recompute` with transformers' checkpointing and with PyTorch's own policies.

    python -m benchmarks.any_model [peers] [others] [host]

All three parts together take about 25 minutes on one CPU thread.
"""

import ctypes
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch._functorch.config
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import megasel
from benchmarks.harness import markdown, mebibytes, print_parts
from benchmarks.peers import PlainAdam, per_op_contexts
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture.blocks import choose_blocks

LAYERS = 4
HIDDEN = 512
LENGTH = 512
BATCH = 2
VOCAB = 512
ROUNDS = 20
WARM_UP_STEPS = 2
# The host's time per block is the slope between models of these two depths.
FEW_BLOCKS = 2
MANY_BLOCKS = 14
HOST_ROUNDS = 60
# glibc's numbers for two options of `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4

# A function that turns one kind of recomputation on for a model.
Setting = Callable[[nn.Module], object]


def build(family: str, layers: int, hidden: int) -> nn.Module:
    """Return a model with the family's own defaults for dropout, activation and attention."""
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": 8,
        "vocab_size": VOCAB,
        "use_cache": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    gated = {"intermediate_size": hidden * 43 // 16, "num_key_value_heads": 8}
    settings_by_family = {
        "llama": gated,
        "qwen3": gated | {"num_key_value_heads": 4, "head_dim": hidden // 8},
        "gpt_neox": {"intermediate_size": 4 * hidden},
        "bert": {"intermediate_size": 4 * hidden, "is_decoder": True},
    }
    settings |= settings_by_family.get(family, {})
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def random_tokens(length: int) -> torch.Tensor:
    return torch.randint(VOCAB, (1, BATCH, length))


def whole_blocks(model: nn.Module) -> None:
    """Turn on transformers' checkpointing, which recomputes each block whole."""
    model.gradient_checkpointing_enable()


def per_op(model: nn.Module, every: int) -> None:
    """Turn on PyTorch's selective checkpointing, keeping one matmul in `every`."""
    contexts = partial(per_op_contexts, every)
    for block in choose_blocks(model, None):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)


def compiled(model: nn.Module, budget: float) -> None:
    """Compile each block, with `budget` as the compiler's `activation_memory_budget`."""

    def call(block: nn.Module, *args: object, **kwargs: object) -> object:
        return type(block).forward(block, *args, **kwargs)

    # Without a code object of its own, dynamo would reuse a graph made under another budget.
    call.__code__ = call.__code__.replace(co_name=f"call_{id(model)}")
    for block in choose_blocks(model, None):
        block.forward = partial(torch.compile(call, dynamic=False), block)
    model.compile_budget = budget


class Run:
    """A transformers model in training. `tokens` is [microbatch, sample, position]."""

    def __init__(
        self,
        model: nn.Module,
        setting: Setting | None,
        tokens: torch.Tensor,
        optimizer: PlainAdam | None = None,
    ) -> None:
        self.model = model
        self.tokens = tokens
        self.optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        self.seconds: list[float] = []
        if setting:
            setting(model)
        for _ in range(WARM_UP_STEPS):
            self.step()
        self.seconds.clear()

    def step(self) -> None:
        """Train for one step, and add its time to `seconds`."""
        start = time.perf_counter()
        budget = getattr(self.model, "compile_budget", 1.0)
        with torch._functorch.config.patch(activation_memory_budget=budget):
            for tokens in self.tokens:
                self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)

    def kept_bytes(self, meter: MemoryMeter) -> int:
        """Return the allocator's growth across the blocks.

        The last block's output counts in place of the first block's input.
        """
        blocks = list(choose_blocks(self.model, None))
        live_bytes = []

        def note(*_: object) -> None:
            live_bytes.append(meter.live_bytes())

        with blocks[0].register_forward_pre_hook(note), blocks[-1].register_forward_hook(note):
            self.step()
        self.seconds.clear()
        return live_bytes[1] - live_bytes[0]


def take_turns(runs: list[Run], rounds: int) -> list[float]:
    """Step the runs in random order, and return each one's median time.

    The minimum would mislead, since on a shared machine the fastest of a few long steps is luck.
    """
    order = random.Random(0)
    for _ in range(rounds):
        for run in order.sample(runs, len(runs)):
            run.step()
    return [statistics.median(run.seconds) for run in runs]


def compare(family: str, peers: dict[str, Setting]) -> str:
    """Return a table of the peers, and of megasel at its default and at each peer's memory."""
    meter = MemoryMeter(torch.device("cpu"))
    runs = {}
    kept = {}

    def add(name: str, setting: Setting | None) -> None:
        runs[name] = Run(build(family, LAYERS, HIDDEN), setting, random_tokens(LENGTH))
        kept[name] = runs[name].kept_bytes(meter)

    add("Plain", None)
    add("Whole blocks", whole_blocks)
    add("megasel, 0.4", megasel.selective_recompute)
    for name, setting in peers.items():
        add(name, setting)
    for name in ["Whole blocks", *peers]:
        share = kept[name] / kept["Plain"] + 1e-4
        add(f"megasel, as {name}", partial(megasel.selective_recompute, activation_budget=share))
    meter.close()
    seconds = dict(zip(runs, take_turns(list(runs.values()), ROUNDS), strict=True))
    plain = seconds["Plain"]
    whole = seconds["Whole blocks"]
    rows = [
        [family, "Kept (MiB)", "Saved", "Step (ms)", "Step time", "Of whole blocks' extra time"]
    ]
    for name, own in seconds.items():
        saved = 1 - kept[name] / kept["Plain"]
        extra = (own - plain) / (whole - plain)
        times = [f"{1000 * own:.0f}", f"{own / plain:.3f}x", f"{extra:.0%}"]
        rows.append([name, mebibytes(kept[name]), f"{saved:.1%}", *times])
    return markdown(rows)


def peers() -> str:
    """Compare with all peers on Llama and GPT-2."""
    settings = per_op_settings() | {
        "Compile, budget 0.5": partial(compiled, budget=0.5),
        "Compile, budget 0.25": partial(compiled, budget=0.25),
    }
    return "\n\n".join(compare(family, settings) for family in ("llama", "gpt2"))


def others() -> str:
    """Compare with the peers that need no compiler, on three more families."""
    families = "qwen3", "gpt_neox", "bert"
    return "\n\n".join(compare(family, per_op_settings()) for family in families)


def per_op_settings() -> dict[str, Setting]:
    return {
        "Per-op, all matmuls kept": partial(per_op, every=1),
        "Per-op, every 2nd matmul kept": partial(per_op, every=2),
    }


def host() -> str:
    """Measure the host's time per block on the CPU."""

    def start(family: str, layers: int, setting: Setting | None) -> Run:
        return Run(build(family, layers, 16), setting, random_tokens(8))

    return host_table({family: partial(start, family) for family in ("llama", "gpt2")})


def host_table(families: dict[str, Callable[[int, Setting | None], Run]]) -> str:
    """Return a table of the host's time per block, for runs whose kernels take no time.

    Each of `families` starts such a run, given its number of layers and a setting.
    """
    settings = {
        "Plain": None,
        "Whole blocks": whole_blocks,
        "Per-op, all matmuls kept": partial(per_op, every=1),
        "megasel, 0.4": megasel.selective_recompute,
    }
    rows = [["Per block (us)", *settings]]
    for family, start in families.items():
        depths = FEW_BLOCKS, MANY_BLOCKS
        runs = [start(layers, setting) for setting in settings.values() for layers in depths]
        seconds = take_turns(runs, HOST_ROUNDS)
        row = [family]
        for few, many in zip(seconds[::2], seconds[1::2], strict=True):
            slope = (many - few) / (MANY_BLOCKS - FEW_BLOCKS)
            row.append(f"{1e6 * slope:,.0f}")
        rows.append(row)
    return markdown(rows)


def cache_freed_memory() -> None:
    """Make malloc keep freed memory, as CUDA's allocator does.

    Page faults would otherwise slow whichever setting keeps the most.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)


if __name__ == "__main__":
    cache_freed_memory()
    torch.set_num_threads(1)
    print_parts(__doc__, peers, others, host)
