"""Megatron-LM flags that megasel does not implement: the harmless ones and the others."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from megasel.config.parser import Argument

# These change no result. The values say what megasel does instead.
IGNORED = {
    "--transformer-impl": "there is one implementation",
    "--use-mcore-models": "there is one implementation",
    "--no-*-fusion": "kernels are chosen by device",
    "--no-persist-layer-norm": "kernels are chosen by device",
    "--cross-entropy-loss-fusion": "the loss is always fused with the output layer",
    "--overlap-grad-reduce": "gradients are always reduced during the last backward pass",
    "--overlap-param-gather": "weights are always gathered during the first forward pass",
    "--tp-comm-overlap": "backward always overlaps its tensor-parallel collectives",
    "--DDP-impl": "data parallelism is FSDP2",
    "--manual-gc": "no tensor waits for the garbage collector",
    "--manual-gc-interval": "no tensor waits for the garbage collector",
    "--empty-unused-memory-level": "the allocator keeps its cache",
    "--num-workers": "one thread reads ahead",
    "--no-mmap-bin-files": "datasets are always memory-mapped",
    "--data-impl": "datasets are always memory-mapped",
    "--no-create-attention-mask-in-dataloader": "the loader never builds masks",
    "--timing-log-level": "the op table gives timings",
    "--log-*-to-tensorboard": "every curve is always written",
    "--accumulate-allreduce-grads-in-fp32": "gradients always accumulate in fp32",
    "--distribute-saved-activations": "use --sequence-parallel",
}


@dataclass(frozen=True)
class Refusal:
    feature: str
    patterns: tuple[str, ...]
    # The value with which the flag asks for what megasel does anyway.
    harmless: str | None = None


REFUSED = (
    Refusal("8-bit and 4-bit floats", ("--fp8*", "--fp4*")),
    Refusal("context parallelism", ("--context-parallel-size",), harmless="1"),
    Refusal("experts", ("--expert-model-parallel-size",), harmless="1"),
    Refusal("experts", ("--num-experts", "--moe-*", "--expert-*")),
    Refusal(
        "multi-latent attention",
        ("--multi-latent-attention", "--q-lora-rank", "--kv-lora-rank", "--qk-*head-dim"),
    ),
    Refusal("sliding-window attention", ("--window-size",)),
    Refusal("normalized queries and keys", ("--qk-layernorm",)),
    Refusal("scaled or interleaved rotary positions", ("--*rope-scaling*", "--rotary-interleaved")),
    Refusal("optimizers other than AdamW", ("--optimizer",), harmless="adam"),
    Refusal("a separate learning rate for the embeddings", ("--decoupled-*lr",)),
    Refusal("batch-size schedules", ("--rampup-batch-size", "--step-batch-size-schedule")),
    Refusal(
        "masking at document boundaries",
        ("--reset-position-ids", "--reset-attention-mask", "--eod-mask-loss"),
    ),
    Refusal(
        "Megatron's checkpoints",
        ("--ckpt-*", "--use-dist-ckpt", "--auto-detect-ckpt-format", "--pretrained-checkpoint"),
    ),
)


def is_ignored(argument: Argument) -> bool:
    if any(fnmatchcase(argument.name, pattern) for pattern in IGNORED):
        return True
    refusal = find_refusal(argument)
    return refusal is not None and argument.words == (refusal.harmless,)


def find_refusal(argument: Argument) -> Refusal | None:
    for refusal in REFUSED:
        if any(fnmatchcase(argument.name, pattern) for pattern in refusal.patterns):
            return refusal
    return None


def ignored_notice(names: list[str]) -> str:
    notice = f"ignoring {', '.join(names)}: in megasel they would change no result"
    hint = "--distribute-saved-activations"
    return notice + (f" (for {hint}, {IGNORED[hint]})" if hint in names else "")
