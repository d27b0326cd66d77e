"""Measure a mixture of experts: its step against transformers', and its memory under imbalance.

python -m benchmarks.experts [speed] [kept] [collapse]       two CPU cores, about 4 minutes
"""

import gc
import json
import os
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.any_model import cache_freed_memory
from benchmarks.harness import markdown, mebibytes, median_ratio, print_parts, torchrun
from benchmarks.peers import PlainAdam
from benchmarks.tradeoff import FULL, SELECTIVE, MegaselTrainer, Result
from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.config.run import Config
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.planning.job import trace_model
from megasel.recompute.costs import evaluate
from megasel.recompute.plan import LayerPlan

RECIPE = Path(__file__).parent.parent / "configs" / "qwen3-30b-a3b.toml"
COMMON = (
    "--mock-data --vocab-size 512 --eval-iters 0 --distributed-backend gloo --lr 1e-4 --swiglu "
    "--normalization RMSNorm --qk-layernorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 "
    "--group-query-attention --num-query-groups 2 --num-attention-heads 8 --seq-length 512"
)
# The first shape has the proportions of Qwen3 30B-A3B, and the second those of Mixtral.
SHAPES = {
    "8 of 64 experts": "--num-layers 4 --hidden-size 256 --moe-ffn-hidden-size 96 "
    "--num-experts 64 --moe-router-topk 8 --micro-batch-size 4",
    "2 of 8 experts": "--num-layers 2 --hidden-size 256 --moe-ffn-hidden-size 896 "
    "--num-experts 8 --moe-router-topk 2 --micro-batch-size 2",
}
IMPLEMENTATIONS = ("grouped_mm", "eager")
SETTINGS = {
    "none": "",
    "selective": SELECTIVE,
    "selective 0.2": "--activation-budget 0.2",
    "full": FULL,
}
ROUNDS = 7
CPU = torch.device("cpu")


class PeerTrainer:
    """transformers' Qwen3-MoE in the shape of `config`, behind `MegaselTrainer`'s interface."""

    def __init__(
        self, config: Config, meter: MemoryMeter, implementation: str, checkpoints: bool
    ) -> None:
        model = config.model
        shape = transformers.Qwen3MoeConfig(
            vocab_size=config.tokenizer.vocab_size,
            hidden_size=model.hidden_size,
            num_hidden_layers=model.num_layers,
            num_attention_heads=model.num_attention_heads,
            num_key_value_heads=model.query_groups,
            head_dim=model.head_size,
            moe_intermediate_size=model.expert_size,
            num_experts=model.num_experts,
            num_experts_per_tok=model.moe_router_topk,
            norm_topk_prob=True,
            use_cache=False,
            experts_implementation=implementation,
        )
        self.model = transformers.AutoModelForCausalLM.from_config(shape).train()
        if checkpoints:
            self.model.gradient_checkpointing_enable()
        self.optimizer = PlainAdam(self.model, config)
        self.tokens = torch.randint(512, (config.run.micro_batch_size, model.seq_length))
        self.meter = meter

    def step(self, count_kept: bool = False) -> None:
        before = self.meter.live_bytes() if count_kept else 0
        hidden = self.model.model(self.tokens).last_hidden_state
        if count_kept:
            # The final norm's three tensors are no part of the layers.
            self.kept_bytes = self.meter.live_bytes() - before - 3 * hidden.nbytes
        logits = self.model.lm_head(hidden)
        self.model.loss_function(logits, self.tokens, logits.shape[-1]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def speed() -> str:
    """Return a table for each shape, in which all settings have taken turns on one thread."""
    cache_freed_memory()
    torch.set_num_threads(1)
    launch = detect_launch(os.environ)
    with process_group(parse_config(COMMON.split()), launch), closing(MemoryMeter(CPU)) as meter:
        return "\n\n".join(speed_table(title, meter) for title in SHAPES)


def speed_table(title: str, meter: MemoryMeter) -> str:
    def config(flags: str = "") -> Config:
        return parse_config(f"{COMMON} {SHAPES[title]} {flags}".split())

    builders = {}
    for checkpoints in False, True:
        for name in IMPLEMENTATIONS:
            label = f"transformers, {name}" + ", checkpointed" * checkpoints
            builders[label] = partial(PeerTrainer, config(), meter, name, checkpoints)
    for name, flags in SETTINGS.items():
        builders[f"megasel, {name}"] = partial(MegaselTrainer, config(flags), meter)

    trainers = {}
    results = {}
    for name, build in builders.items():
        gc.collect()
        held_by_others = meter.live_bytes()
        trainer = trainers[name] = build()
        trainer.step()
        trainer.step(count_kept=True)
        with meter.record() as memory:
            trainer.step()
        results[name] = Result(trainer.kept_bytes, memory.peak_bytes - held_by_others)
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            start = time.process_time()
            trainer.step()
            results[name].seconds.append(time.process_time() - start)

    plain_peers = [results[f"transformers, {name}"] for name in IMPLEMENTATIONS]
    baseline = min(plain_peers, key=lambda result: median(result.seconds))
    rows = [[title, "Kept (MiB)", "Saved", "Peak (MiB)", "Step (ms)", "Step time"]]
    for name, result in results.items():
        sizes = mebibytes(result.kept_bytes), f"{result.saved_share(baseline):.0%}"
        ratio = median_ratio(result.seconds, baseline.seconds)
        times = f"{1000 * median(result.seconds):,.0f}", f"{ratio:.2f}x"
        rows.append([name, *sizes, mebibytes(result.peak_bytes), *times])
    return markdown(rows)


def kept() -> str:
    """Return what the experts of one layer of Qwen3 30B-A3B keep on a GPU, by a trace."""
    config = parse_config(["--config", str(RECIPE), "--mock-data"], world_size=16)
    layer = trace_model(config, config.tokenizer.vocab_size, "cuda").layers[0]
    (candidate,) = evaluate([layer], [LayerPlan.of(["moe.act"])])
    assert candidate.replayed == {"moe.act"}
    ops = {op.name: op for op in layer.ops}
    own = [op for name, op in ops.items() if name.startswith("moe.") and name != "moe.act"]
    saved = sum(value.bytes for op in own for value in op.results if value in layer.saved)
    layer_input = ops["mlp.norm"].output_bytes
    projection = ops["moe.fc1"].output_bytes
    model = config.model
    sonic = (
        2 * model.seq_length * (model.hidden_size + 2 * model.moe_router_topk * model.expert_size)
    )
    sizes = layer_input + projection, saved - projection, sonic
    header = ["Input and first projection (MiB)", "Routing (MiB)", "SonicMoE's 2Th + 4Tkn (MiB)"]
    return markdown([header, list(map(mebibytes, sizes))])


# A bias, which only a sigmoid router has, can steer the choices without changing anything else.
STEERED = (
    f"{COMMON} {SHAPES['8 of 64 experts']} --num-layers 8 --micro-batch-size 2 "
    "--global-batch-size 16 --expert-model-parallel-size 4 --moe-router-score-function sigmoid "
    "--moe-router-enable-expert-bias"
)


def collapse() -> str:
    """Return the fullest of four ranks' memory, with an untrained router and a collapsed one."""
    output = torchrun(4, "-m", "benchmarks.experts", "--on-ranks")
    return markdown(json.loads(output.splitlines()[-1]))


def collapse_on_ranks() -> None:
    rows = [["Router", "Plan", "Fullest rank's load", "Kept (MiB)", "Activations' peak (MiB)"]]
    rows[0] += ["Peak (MiB)", "Predicted (MiB)"]
    launch = detect_launch(os.environ)
    first = parse_config(STEERED.split(), launch.world_size)
    with process_group(first, launch), closing(MemoryMeter(CPU)) as meter:
        for is_collapsed, plan in (False, "none"), (True, "none"), (True, "selective 0.2"):
            config = parse_config(f"{STEERED} {SETTINGS[plan]}".split(), launch.world_size)
            label = "Collapsed" if is_collapsed else "Untrained"
            rows.append([label, plan, *measure_steered(config, is_collapsed, meter)])
    if launch.rank == 0:
        print(json.dumps(rows))


def measure_steered(config: Config, is_collapsed: bool, meter: MemoryMeter) -> list[str]:
    gc.collect()
    held_by_others = meter.live_bytes()
    run = MegaselTrainer(config, meter)
    trainer = run.trainer
    for weight in trainer.stored:
        if is_collapsed and weight.name.endswith("router.bias"):
            weight.local[: config.model.moe_router_topk] = 100
    run.step()
    with meter.record() as memory:
        routing = trainer.step(run.batch).routing
    peak = max(trainer.mesh.gather(memory.peak_bytes - held_by_others))
    (by_kind,) = run.prediction.bytes_by_kind
    lasting = by_kind["weights"] + by_kind["gradients"] + by_kind["optimizer"]
    by_rank = routing.loads.reshape(len(routing.layers), config.parallel.ep, -1).sum(-1)
    sizes = run.kept_bytes, peak - lasting, peak, run.prediction.peak_bytes[0]
    return [f"{by_rank.max() / by_rank.mean():.2f}x", *map(mebibytes, sizes)]


if __name__ == "__main__":
    if sys.argv[1:] == ["--on-ranks"]:
        collapse_on_ranks()
    else:
        print_parts(__doc__, speed, kept, collapse)
