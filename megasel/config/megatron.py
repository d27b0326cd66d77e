"""Megatron-LM flags that megasel does not implement: the harmless ones and the others."""

from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megasel.config.parser import Argument

NO_WANDB = "nothing is sent to Weights & Biases; `wandb sync` uploads the TensorBoard folder"
NO_SHARING = "inputs are divided among tensor-parallel ranks only by --sequence-parallel"
# Flags that change no result, under what megasel does instead. `=` marks those that take values.
# Names are exact, since a pattern would also swallow flags that matter. A few are those of older
# versions and of forks.
IGNORED = {
    "there is one implementation": "--transformer-impl= --use-mcore-models --DDP-impl=",
    "kernels are chosen by device": (
        "--no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion "
        "--no-rope-fusion --no-gradient-accumulation-fusion --no-gradient-reduce-div-fusion "
        "--no-persist-layer-norm"
    ),
    "the loss is always fused with the output layer": (
        "--cross-entropy-loss-fusion --cross-entropy-fusion-impl="
    ),
    "gradients are always reduced during the last backward pass": "--overlap-grad-reduce",
    "weights are always gathered during the first forward pass": "--overlap-param-gather",
    "tensor-parallel collectives run behind matmuls; in the forward pass, if the microbatch is "
    "large enough to cut into pieces": (
        "--tp-comm-overlap --no-async-tensor-model-parallel-allreduce"
    ),
    "the schedule decides when a stage waits for a transfer": "--no-overlap-p2p-communication",
    "each layer is a bucket, unless it is tiny": "--ddp-bucket-size=",
    "gradients always accumulate in fp32 or wider": "--accumulate-allreduce-grads-in-fp32",
    NO_SHARING: "--distribute-saved-activations",
    "initial weights are the same on any device": "--use-cpu-initialization",
    "start-up's objects are frozen, so collections are short": "--manual-gc --manual-gc-interval=",
    "the allocator's cache is not emptied each iteration": "--empty-unused-memory-level=",
    "one thread reads ahead": "--num-workers=",
    "one thread builds the sample order": "--num-dataset-builder-threads=",
    "datasets are always memory-mapped": "--no-mmap-bin-files --data-impl=",
    "the loader never builds masks": "--no-create-attention-mask-in-dataloader",
    "there is one checkpoint format, which loads under any layout": (
        "--ckpt-format= --use-dist-ckpt --auto-detect-ckpt-format --dist-ckpt-format= "
        "--dist-ckpt-save-pre-mcore-014 --dist-ckpt-optim-fully-reshardable --ckpt-convert-save= "
        "--ckpt-convert-update-legacy-dist-opt-format --ckpt-drop-redundant-extra-state"
    ),
    "each rank writes and reads its own part of a checkpoint, in one way": (
        "--ckpt-fully-parallel-save --ckpt-fully-parallel-save-process-group= "
        "--ckpt-fully-parallel-load --ckpt-fully-parallel-load-process-group= "
        "--ckpt-fully-parallel-load-exchange-algo= --ckpt-fully-parallel-load-per-rank-objects "
        "--ckpt-assume-constant-structure --ckpt-pg-tensors-cache-path= "
        "--ckpt-pg-tensors-cache-create --dist-ckpt-workers="
    ),
    "a checkpoint of another shape is always refused": "--dist-ckpt-strictness=",
    "no RNG state is stored": "--no-save-rng",
    "the flags always decide the schedule": (
        "--override-opt_param-scheduler --override-opt-param-scheduler"
    ),
    "this curve is always written": (
        "--log-memory-to-tensorboard --log-validation-ppl-to-tensorboard "
        "--log-batch-size-to-tensorboard --log-learning-rate-to-tensorboard "
        "--log-loss-scale-to-tensorboard --log-throughput-to-tensorboard"
    ),
    "the op table and the iteration time are the only timings": (
        "--timing-log-level= --log-timers-to-tensorboard --log-runtime-to-tensorboard "
        "--log-straggler"
    ),
    "it is not logged": (
        "--log-params-norm --log-num-zeros-in-grad --log-world-size-to-tensorboard "
        "--log-optimizer-states-to-tensorboard --log-l2-norm-grad-to-tensorboard"
    ),
    "no progress.txt is written; use --metrics-file": "--log-progress",
    "events are flushed every iteration": "--tensorboard-queue-size=",
    NO_WANDB: (
        "--wandb-project= --wandb-exp-name= --wandb-save-dir= --wandb-entity= --wandb-name= "
        "--wandb-project-name= --wandb-entity-name= --wandb-id= --wandb-resume="
    ),
    "no profiler is started": (
        "--profile --profile-step-start= --profile-step-end= --profile-ranks="
    ),
}
_REASONS = {word: reason for reason, words in IGNORED.items() for word in words.split()}
IGNORED_NAMES = {word.rstrip("="): reason for word, reason in _REASONS.items()}


@dataclass(frozen=True)
class Refusal:
    feature: str
    patterns: tuple[str, ...]
    # The value with which the flag asks for what megasel does anyway. Its names are then exact.
    harmless: str | None = None
    remedy: str = "drop it"


REFUSED = (
    Refusal("8-bit and 4-bit floats", ("--fp8*", "--fp4*")),
    Refusal("context parallelism", ("--context-parallel-size",), harmless="1"),
    Refusal("experts", ("--expert-model-parallel-size", "--expert-tensor-parallel-size"), "1"),
    Refusal("experts", ("--num-experts",), harmless="0"),
    Refusal("experts", ("--moe-*", "--expert-*")),
    Refusal(
        "multi-latent attention",
        ("--multi-latent-attention", "--q-lora-rank", "--kv-lora-rank", "--qk-*head-dim"),
    ),
    Refusal("interleaved rotary positions", ("--rotary-interleaved",)),
    Refusal("optimizers other than AdamW", ("--optimizer",), harmless="adam"),
    Refusal(
        "Megatron's checkpoints",
        ("--pretrained-checkpoint",),
        remedy="use --load with --finetune, or --init-from-hf",
    ),
    Refusal(
        "converting checkpoints",
        ("--ckpt-convert-format",),
        remedy="any layout loads them as they are, and `megasel export` writes Hugging Face models",
    ),
    Refusal("flags from a checkpoint", ("--use-checkpoint-*",), remedy="use --config"),
    Refusal("evaluation without training", ("--skip-train",)),
    Refusal("other sample orders", ("--dataloader-type",), harmless="single"),
    Refusal("extra token ids", ("--vocab-extra-ids",), harmless="0"),
    Refusal("other activations", ("--squared-relu", "--quick-geglu")),
    Refusal("multi-token prediction", ("--mtp-*",)),
    Refusal("weight-decay schedules", ("--start-weight-decay", "--end-weight-decay")),
    Refusal(
        "other mixes of precisions",
        ("--fp32-residual-connection", "--apply-query-key-layer-scaling"),
    ),
    Refusal(
        "the old flags for positions",
        ("--use-rotary-position-embeddings", "--no-position-embedding"),
        remedy="use --position-embedding-type",
    ),
)


def sort_out(arguments: list[Argument], problems: list[str]) -> tuple[list[Argument], list[str]]:
    """megasel's own arguments, and the names of the ignored ones. Refusals go to `problems`."""
    own, ignored = [], []
    for argument in arguments:
        if is_ignored(argument):
            ignored.append(argument.name)
            if has_stray_words(argument):
                problems.append(f"{argument}: these words belong to no flag; flags start with --")
        elif refusal := find_refusal(argument):
            unsupported = f"megasel does not support {refusal.feature}; {refusal.remedy}"
            problems.append(f"{argument}: {unsupported}")
        else:
            own.append(argument)
    return own, ignored


def is_ignored(argument: Argument) -> bool:
    refusal = find_refusal(argument)
    if refusal is None:
        return argument.name in IGNORED_NAMES
    value = " ".join(argument.words)
    if refusal.harmless and refusal.harmless.isdecimal():
        with suppress(ValueError):
            return float(value) == float(refusal.harmless)
    # A config file turns a switch off with `false`.
    return value == (refusal.harmless or "false")


def find_refusal(argument: Argument) -> Refusal | None:
    matching = (r for r in REFUSED if any(fnmatchcase(argument.name, p) for p in r.patterns))
    return next(matching, None)


def has_stray_words(ignored: Argument) -> bool:
    """Whether ignoring the flag would swallow something else, such as a mistyped `-lr 1e-5`."""
    if ignored.name in _REASONS:
        return " ".join(ignored.words).lower() not in ("", "true", "false")
    return any(word.startswith("-") for word in ignored.words)


def ignored_notice(names: list[str]) -> str:
    """It adds the reasons that a user may have to act on."""
    hints = [hint for hint in (NO_SHARING, NO_WANDB) if hint in map(IGNORED_NAMES.get, names)]
    notice = f"ignoring {', '.join(names)}: in megasel they would change no result"
    return notice + "".join(f" ({hint})" for hint in hints)
