"""Flags for the run's batches and length, its optimizer, its loss and its precision."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megasel.config.flag import flag, flag_name, flags_set
from megasel.config.schedules import (
    MAX_BATCH_SIZE,
    Ramp,
    TokenSchedule,
    parse_ramp,
    parse_token_schedule,
)

# The default --lr of a run that starts from a Hugging Face model.
PRETRAINED_LR = 2e-5
DEFAULT_TRAIN_ITERS = 300


def _at_most_one(group: object, *fields: str) -> Iterator[str]:
    """Refuse a group in which more than one of `fields` is set."""
    names = flags_set(group, *fields)
    if len(names) > 1:
        yield f"{' and '.join(names)} exclude each other; keep one"


@dataclass(frozen=True)
class RunConfig:
    """Batches, length and evaluation."""

    micro_batch_size: int = flag(
        8,
        "Samples per forward pass on one rank. --sft makes the default 1.",
        at_least=1,
        at_most=2**20,
    )
    global_batch_size: int | None = flag(
        None,
        "Samples per iteration. Default: microbatch x data-parallel size.",
        at_least=1,
        at_most=MAX_BATCH_SIZE,
    )
    rampup_batch_size: Ramp | None = flag(  # noqa: RUF009 (a Ramp is immutable)
        None,
        "Grow the global batch from START by STEP to --global-batch-size, evenly over SAMPLES.",
        metavar="START STEP SAMPLES",
        parse=parse_ramp,
        joins_with_commas=True,
    )
    step_batch_size_schedule: TokenSchedule | None = flag(  # noqa: RUF009 (it is a tuple)
        None,
        "Change the global batch to SIZE once the run has consumed TOKENS, as in 0:16 2.4B:320.",
        metavar="TOKENS:SIZE ...",
        parse=parse_token_schedule,
        joins_with_commas=True,
    )
    decrease_batch_size_if_needed: bool = flag(
        False, "Round each global batch down to a multiple of microbatch x data-parallel size."
    )
    train_iters: int | None = flag(
        None, f"Iterations to train. Default: {DEFAULT_TRAIN_ITERS}.", at_least=1, at_most=10**12
    )
    train_samples: int | None = flag(None, "Samples to train, instead of iterations.", at_least=1)
    train_epochs: float | None = flag(
        None,
        "Passes over the training data, instead of iterations. Default with --sft: 1.",
        above=0,
        at_most=10**6,
    )
    seed: int = flag(
        1234, "Seed of the weights, the dropout masks and the data order.", at_least=0, below=2**32
    )
    init_from_hf: str | None = flag(
        None,
        "Take the shape, weights and tokenizer from a GPT-2 or Llama-family Hugging Face model.",
        metavar="NAME_OR_DIR",
    )
    eval_interval: int = flag(100, "Iterations between evaluations.", at_least=1)
    eval_iters: int = flag(
        100, "Global batches per evaluation. 0 turns evaluation off.", at_least=0, at_most=10**9
    )
    skip_train: bool = flag(
        False, "Only evaluate the loaded weights, and write nothing into the run's folder."
    )
    deterministic_mode: bool = flag(
        False, "Use only deterministic kernels. A GPU needs this for bit-identical results."
    )
    no_apex: bool = flag(False, "Use torch's Adam even if NVIDIA apex is installed.")
    apex_norms: bool = flag(False, "Use NVIDIA apex's norms instead of torch's.")
    use_te_activation_func: bool = flag(
        False,
        "Compute GELU as Transformer Engine does. This implies --openai-gelu, and changes nothing "
        "with --swiglu.",
    )

    def problems(self) -> Iterator[str]:
        yield from _at_most_one(self, "train_iters", "train_samples", "train_epochs")
        yield from _at_most_one(self, "rampup_batch_size", "step_batch_size_schedule")
        if self.step_batch_size_schedule:
            _, final_size = self.step_batch_size_schedule[-1]
            if self.global_batch_size not in (None, final_size):
                yield (
                    f"--step-batch-size-schedule ends at {final_size}, not at --global-batch-size "
                    f"{self.global_batch_size}; drop one of them"
                )


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW and the learning rate."""

    lr: float = flag(
        1e-3, f"Peak learning rate. --init-from-hf makes the default {PRETRAINED_LR}.", at_least=0
    )
    min_lr: float = flag(0.0, "Learning rate at the end of the decay.", at_least=0)
    decoupled_lr: float | None = flag(
        None, "Peak learning rate of the word embeddings and the output layer.", at_least=0
    )
    decoupled_min_lr: float | None = flag(
        None, "The rate to which --decoupled-lr decays. Default: --min-lr.", at_least=0
    )
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = flag(
        "linear", "Shape of the decay. WSD holds the peak rate until a final decay."
    )
    lr_decay_iters: int | None = flag(
        None, "The iteration at which the decay ends. Default: the run's last.", above=0
    )
    lr_decay_samples: int | None = flag(
        None, "The number of samples after which the decay ends.", above=0
    )
    lr_warmup_iters: int | None = flag(None, "Iterations of linear warm-up.", at_least=0)
    lr_warmup_samples: int | None = flag(None, "Samples of linear warm-up.", at_least=0)
    lr_warmup_fraction: float | None = flag(
        None, "Length of the warm-up, as a fraction of the decay's length.", at_least=0, below=1
    )
    lr_warmup_init: float = flag(0.0, "Learning rate at the start of the warm-up.", at_least=0)
    lr_wsd_decay_iters: int | None = flag(None, "Iterations in WSD's final decay.", above=0)
    lr_wsd_decay_samples: int | None = flag(None, "Samples in WSD's final decay.", above=0)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = flag(
        "exponential", "Shape of WSD's final decay."
    )
    weight_decay: float = flag(0.01, "Decay of all weights but biases and norms.", at_least=0)
    clip_grad: float = flag(
        1.0, "Clip the global gradient norm to this. 0 turns clipping off.", at_least=0
    )
    adam_beta1: float = flag(0.9, "Decay rate of Adam's first moment.", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "Decay rate of Adam's second moment.", at_least=0, below=1)
    adam_eps: float = flag(1e-8, "Adam's epsilon.", above=0)

    @property
    def decoupled_floor(self) -> float:
        """The rate to which --decoupled-lr decays."""
        return self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr

    def problems(self) -> Iterator[str]:
        yield from _at_most_one(self, "lr_decay_iters", "lr_decay_samples")
        yield from _at_most_one(self, "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        yield from _at_most_one(self, "lr_wsd_decay_iters", "lr_wsd_decay_samples")
        for field in ("min_lr", "lr_warmup_init"):
            rate = getattr(self, field)
            if rate > self.lr:
                yield f"{flag_name(field)} {rate} is above --lr {self.lr}; lower it"
        if self.decoupled_lr is not None and self.decoupled_floor > self.decoupled_lr:
            yield (
                f"--decoupled-lr {self.decoupled_lr} would rise to {self.decoupled_floor}; give a "
                "lower --decoupled-min-lr"
            )
        is_wsd = self.lr_decay_style == "WSD"
        has_wsd_length = bool(self.lr_wsd_decay_iters or self.lr_wsd_decay_samples)
        if is_wsd != has_wsd_length:
            yield "--lr-decay-style WSD and --lr-wsd-decay-iters (or -samples) need each other"


BalancingType = Literal[
    "aux_loss", "seq_aux_loss", "global_aux_loss", "none", "sinkhorn", "quantile_balancing"
]


@dataclass(frozen=True)
class LossConfig:
    """Packed documents and the loss."""

    reset_attention_mask: bool = flag(False, "Let no token attend to an earlier document.")
    reset_position_ids: bool = flag(False, "Count positions from each document's start.")
    eod_mask_loss: bool = flag(False, "Take no loss where the input is the end-of-document token.")
    allow_ambiguous_pad_tokens: bool = flag(
        False, "Take no loss on the pad token even if it is also another special token."
    )
    calculate_per_token_loss: bool = flag(
        False,
        "Average the loss over the global batch's unmasked tokens. Default: the mean of the "
        "microbatches' means.",
    )
    z_loss_weight: float = flag(
        0.0, "Add this times the square of the softmax's log-normalizer to the loss.", at_least=0
    )
    moe_router_load_balancing_type: tuple[BalancingType, ...] = flag(
        ("aux_loss",),
        "Balance the experts over each microbatch (aux_loss), each sample (seq_aux_loss), or the "
        "global batch so far (global_aux_loss). Only seq_aux_loss is the same under any layout.",
        metavar="TYPE",
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag(
        (0.0,), "Weight of each balancing loss. 0.01 is usual.", at_least=0
    )
    moe_z_loss_coeff: float | None = flag(
        None, "Add this times the square of the router's log-normalizer to the loss.", at_least=0
    )
    moe_router_bias_update_rate: float = flag(
        0.001, "Step by which each iteration moves the experts' biases.", at_least=0
    )

    @property
    def router_losses(self) -> dict[str, float]:
        """The coefficient of each of the router's losses that is on. `z_loss` comes last."""
        pairs = zip(self.moe_router_load_balancing_type, self.moe_aux_loss_coeff, strict=False)
        coefficients: dict[str, float] = dict(pairs)
        coefficients.pop("none", None)
        coefficients["z_loss"] = self.moe_z_loss_coeff or 0
        return {name: coefficient for name, coefficient in coefficients.items() if coefficient}

    @property
    def finds_documents(self) -> bool:
        """Whether the model must be told where the documents in a sample begin."""
        return self.reset_attention_mask or self.reset_position_ids

    @property
    def needing_eod(self) -> list[str]:
        """The fields that are set and that depend on the end-of-document token."""
        fields = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
        return [field for field in fields if getattr(self, field)]


@dataclass(frozen=True)
class PrecisionConfig:
    """Precision."""

    bf16: bool = flag(False, "Compute in bfloat16, with fp32 master weights and gradients.")
    fp16: bool = flag(
        False, "Compute in float16, with loss scaling and fp32 master weights and gradients."
    )
    fp64: bool = flag(False, "Do everything in float64, to check that two runs agree.")
    grad_reduce_in_bf16: bool = flag(
        False, "With --bf16, average the gradients over the data-parallel ranks in bfloat16."
    )
    disable_bf16_reduced_precision_matmul: bool = flag(
        False, "With --bf16 on a GPU, keep a matmul's partial sums in fp32."
    )
    loss_scale: float | None = flag(None, "Fixed fp16 loss scale. Default: dynamic.", above=0)
    initial_loss_scale: float = flag(
        2.0**32, "First dynamic loss scale. --sft makes the default 65536.", above=0
    )
    min_loss_scale: float = flag(1.0, "Lowest dynamic loss scale.", above=0)
    loss_scale_window: int = flag(
        1000, "Iterations without an overflow before the loss scale doubles.", at_least=1
    )
    hysteresis: int = flag(2, "Overflows before the loss scale halves.", at_least=1)

    @property
    def dtype_name(self) -> str:
        """torch's name for the type that the model computes in."""
        if self.bf16:
            return "bfloat16"
        if self.fp16:
            return "float16"
        return "float64" if self.fp64 else "float32"

    @property
    def mixed(self) -> bool:
        """Whether the run uses mixed precision."""
        return self.bf16 or self.fp16

    def problems(self) -> Iterator[str]:
        yield from _at_most_one(self, "bf16", "fp16", "fp64")
        if self.loss_scale is not None and not self.fp16:
            yield "--loss-scale needs --fp16; other precisions are not scaled"
        if self.min_loss_scale > self.initial_loss_scale:
            yield "--min-loss-scale is above --initial-loss-scale; lower it"
