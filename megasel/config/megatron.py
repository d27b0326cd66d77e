"""Megatron-LM flags that megasel does not implement: the harmless ones and the others."""

from collections.abc import Iterable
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
    "--tp-comm-overlap": "tensor-parallel collectives always run behind matmuls",
    "--DDP-impl": "data parallelism is FSDP2",
    "--manual-gc": "start-up's objects are frozen, so collections are short",
    "--manual-gc-interval": "start-up's objects are frozen, so collections are short",
    "--empty-unused-memory-level": "the allocator keeps its cache",
    "--num-workers": "one thread reads ahead",
    "--no-mmap-bin-files": "datasets are always memory-mapped",
    "--data-impl": "datasets are always memory-mapped",
    "--no-create-attention-mask-in-dataloader": "the loader never builds masks",
    "--timing-log-level": "the op table gives timings",
    "--log-*-to-tensorboard": "every curve is always written",
    "--accumulate-allreduce-grads-in-fp32": "gradients always accumulate in fp32",
    "--distribute-saved-activations": "use --sequence-parallel",
    "--cross-entropy-fusion-impl": "there is one implementation",
    "--calculate-per-token-loss": "every token always counts the same",
    "--use-cpu-initialization": "initial weights are the same on any device",
    "--no-async-tensor-model-parallel-allreduce": "backward always overlaps its collectives",
    "--no-overlap-p2p-communication": "the schedule decides",
    "--ddp-bucket-size": "each layer is a bucket, unless it is tiny",
    "--num-dataset-builder-threads": "indices are built with NumPy",
    "--ckpt-*": "there is one checkpoint format",
    "--use-dist-ckpt": "there is one checkpoint format",
    "--auto-detect-ckpt-format": "there is one checkpoint format",
    "--dist-ckpt-*": "there is one checkpoint format",
    "--no-save-rng": "no RNG state is stored",
    "--override-opt?param-scheduler": "the flags always decide the schedule",
    "--log-params-norm": "it is not logged",
    "--log-num-zeros-in-grad": "it is not logged",
    "--log-progress": "use --metrics-file",
    "--log-straggler": "it is not logged",
    "--tensorboard-queue-size": "events are written at once",
    "--wandb-*": "point Weights & Biases at the TensorBoard folder",
    "--profile*": "no profiler range is set",
}
# Of those, the ones that take values. After any other, a word is a mistake.
IGNORED_WITH_VALUES = (
    "--*-impl",
    "--*-level",
    "--*-size",
    "--*-interval",
    "--num-*",
    "--ckpt-*",
    "--dist-ckpt-*",
    "--wandb-*",
    "--profile-*",
)


@dataclass(frozen=True)
class Refusal:
    feature: str
    patterns: tuple[str, ...]
    # The value with which the flag asks for what megasel does anyway.
    harmless: str | None = None
    remedy: str = "drop it"


REFUSED = (
    Refusal("8-bit and 4-bit floats", ("--fp8*", "--fp4*")),
    Refusal("context parallelism", ("--context-parallel-size",), harmless="1"),
    Refusal("experts", ("--expert-*-parallel-size",), harmless="1"),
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
        ("--pretrained-checkpoint",),
        remedy="use --load with --finetune, or --init-from-hf",
    ),
    Refusal("flags from a checkpoint", ("--use-checkpoint-*",), remedy="use --config"),
    Refusal("checkpoints without the optimizer", ("--no-save-optim",)),
    Refusal("evaluation without training", ("--skip-train",)),
    Refusal("other sample orders", ("--dataloader-type",), harmless="single"),
    Refusal("extra token ids", ("--vocab-extra-ids",), harmless="0"),
    Refusal("other activations", ("--squared-relu", "--quick-geglu")),
    Refusal("multi-token prediction", ("--mtp-*",)),
    Refusal("a warm-up that starts above 0", ("--lr-warmup-init",), harmless="0"),
    Refusal("weight-decay schedules", ("--start-weight-decay", "--end-weight-decay")),
    Refusal(
        "other mixes of precisions",
        ("--grad-reduce-in-bf16", "--fp32-residual-connection", "--apply-query-key-layer-scaling"),
    ),
    Refusal(
        "the old flags for positions",
        ("--use-rotary-position-embeddings", "--no-position-embedding"),
        remedy="use --position-embedding-type",
    ),
    Refusal(
        "layer counts for the end stages alone",
        ("--decoder-*-pipeline-num-layers",),
        remedy="use --pipeline-layer-split",
    ),
    Refusal(
        "a count of virtual stages",
        ("--num-virtual-stages-per-pipeline-rank",),
        remedy="use --num-layers-per-virtual-pipeline-stage",
    ),
)


def is_ignored(argument: Argument) -> bool:
    if _matches(argument, IGNORED):
        return True
    refusal = find_refusal(argument)
    return refusal is not None and argument.words == (refusal.harmless,)


def find_refusal(argument: Argument) -> Refusal | None:
    return next((refusal for refusal in REFUSED if _matches(argument, refusal.patterns)), None)


def has_stray_words(ignored: Argument) -> bool:
    """Whether ignoring the flag would swallow something else, such as a mistyped `-lr 1e-5`."""
    takes_values = _matches(ignored, IGNORED_WITH_VALUES) or find_refusal(ignored)
    if takes_values:
        return any(word.startswith("-") for word in ignored.words)
    return ignored.words not in ((), ("true",), ("false",))


def _matches(argument: Argument, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(argument.name, pattern) for pattern in patterns)


def ignored_notice(names: list[str]) -> str:
    notice = f"ignoring {', '.join(names)}: in megasel they would change no result"
    hint = "--distribute-saved-activations"
    return notice + (f" (for {hint}, {IGNORED[hint]})" if hint in names else "")
