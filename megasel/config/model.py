"""Flags for the model's shape and architecture."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megasel.config.flag import flag, flag_name

MAX_POSITIONS = 2**27
# The fields that tune Llama 3.1's rope scaling.
LLAMA3_FIELDS = (
    "rope_scaling_factor",
    "rope_original_max_position_embeddings",
    "rope_low_freq_factor",
    "rope_high_freq_factor",
)
# The fields that tune YaRN's rope scaling.
YARN_FIELDS = (
    "rotary_scaling_factor",
    "yarn_original_max_position_embeddings",
    "yarn_beta_slow",
    "yarn_beta_fast",
    "no_yarn_correction_range_round_to_int",
    "mscale",
    "mscale_all_dim",
)
# The values that give rotary positions with every kind of rope scaling turned off.
UNSCALED: dict[str, Any] = {
    "position_embedding_type": "rope",
    "use_rope_scaling": False,
    "rotary_seq_len_interpolation_factor": 1.0,
}
# The fields that describe the experts and their router, besides `num_experts`.
EXPERT_FIELDS = (
    "moe_router_topk",
    "moe_ffn_hidden_size",
    "moe_layer_freq",
    "moe_shared_expert_intermediate_size",
    "moe_shared_expert_gate",
    "moe_router_score_function",
    "moe_router_pre_softmax",
    "moe_router_enable_expert_bias",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_router_topk_scaling_factor",
    "moe_router_dtype",
)
# What the rotary flags need, as `ModelConfig.inactive_fields` words it.
ROTARY_POSITIONS = "rotary positions"


class QkvWidths(NamedTuple):
    """The channels of the queries, the keys and the values, each summed over its heads."""

    queries: int
    keys: int
    values: int


class InactiveFields(NamedTuple):
    """Fields that have no effect on a model, and a phrase for what they would need."""

    fields: tuple[str, ...]
    needed: str


def _parse_window(text: str) -> int | None:
    """Return the L of Megatron's `L,0`. The value `-1,0` means no window, and gives None."""
    left, _, right = text.strip("()").partition(",")
    left = left.strip()
    if right.strip() in ("", "0"):
        if left == "-1":
            return None
        if left.isdecimal() and int(left) <= MAX_POSITIONS:
            return int(left)
    raise ValueError("must be L,0: each query sees itself and the L keys before it")


# A layer pattern picks out some layers, as in Megatron. It is either a number N, for every N-th
# layer, or a Python expression for a list with a 0 or 1 for each layer, such as `([1]*3+[0])*8`.

MAX_PATTERN_LENGTH = 1 << 12
_PATTERN_PROBLEM = (
    "must be a number above 0, or a list of 0 and 1 such as '[1,1,0]' or '([1]*3+[0])*8'"
)


def parse_layer_pattern(text: str) -> str:
    """Return a layer pattern as it is stored: the number, or the list written out."""
    try:
        value = _evaluate_pattern(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(_PATTERN_PROBLEM) from None
    if not value:
        raise ValueError(_PATTERN_PROBLEM)
    return str(value) if isinstance(value, int) else format_layer_pattern(map(bool, value))


def format_layer_pattern(entries: Iterable[bool]) -> str:
    """Return the pattern that lists these entries, such as `[1,1,0]`."""
    return "[" + ",".join("1" if entry else "0" for entry in entries) + "]"


def expand_layer_pattern(pattern: str, layers: int, nth_entry: bool) -> tuple[bool, ...]:
    """Return the entries of a stored pattern.

    For a number N, every N-th of the `layers` gets `nth_entry`, and the others get its opposite.
    """
    if not pattern.isdecimal():
        return tuple(entry == "1" for entry in pattern.strip("[]").split(","))
    period = int(pattern)
    numbers = range(1, layers + 1)
    return tuple(nth_entry if number % period == 0 else not nth_entry for number in numbers)


def _evaluate_pattern(node: ast.expr) -> int | list[int]:
    """Evaluate numbers, lists of 0 and 1, and their sums and products. Nothing else is run."""
    match node:
        case ast.Constant(int(number)) if number <= MAX_PATTERN_LENGTH:
            return int(number)
        case ast.List(items) if all(_evaluate_pattern(item) in (0, 1) for item in items):
            return [int(_evaluate_pattern(item) == 1) for item in items]
        case ast.BinOp(left, operator, right):
            match _evaluate_pattern(left), operator, _evaluate_pattern(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(entries), ast.Mult(), int(n)) | (int(n), ast.Mult(), list(entries)):
                    if n * len(entries) <= MAX_PATTERN_LENGTH:
                        return entries * n
    raise ValueError(_PATTERN_PROBLEM)


@dataclass(frozen=True)
class ModelConfig:
    """Model."""

    num_layers: int = flag(4, "Transformer layers.", at_least=1, at_most=2**12)
    hidden_size: int = flag(128, "Width of the residual stream.", at_least=1, at_most=2**18)
    num_attention_heads: int = flag(4, "Attention heads.", at_least=1, at_most=2**14)
    seq_length: int = flag(128, "Tokens per sample.", at_least=1, at_most=2**24)
    max_position_embeddings: int | None = flag(
        None,
        "Longest sequence the model takes. Default: --seq-length.",
        at_least=1,
        at_most=MAX_POSITIONS,
    )
    kv_channels: int | None = flag(
        None, "Width of a head. Default: hidden / heads.", at_least=1, at_most=2**16
    )
    ffn_hidden_size: int | None = flag(
        None,
        "Width of the MLP. Default: 4 x hidden, or 8/3 x hidden with a gate.",
        at_least=1,
        at_most=2**21,
    )
    hidden_dropout: float = flag(
        0.1, "Dropout after the embedding and before each residual sum.", at_least=0, below=1
    )
    attention_dropout: float = flag(0.1, "Dropout on attention weights.", at_least=0, below=1)
    init_method_std: float = flag(0.02, "Standard deviation of the initial weights.", above=0)
    normalization: Literal["LayerNorm", "RMSNorm"] = flag("LayerNorm", "Kind of normalization.")
    norm_epsilon: float = flag(1e-5, "Epsilon of the normalization.", above=0)
    apply_layernorm_1p: bool = flag(False, "Store the norms' gains centred on zero.")
    norm_placement: Literal["pre", "post", "sandwich"] = flag(
        "pre", "Normalize each residual branch's input, its output (OLMo-2), or both (Gemma)."
    )
    qk_layernorm: bool = flag(False, "Normalize queries and keys, before their rotation.")
    qk_layernorm_scope: Literal["head", "projection"] = flag(
        "head", "Normalize each head with shared gains, or all heads together (OLMo-2)."
    )
    swiglu: bool = flag(False, "Use a gated SiLU in the MLP instead of GELU.")
    geglu: bool = flag(False, "Use a gated GELU in the MLP. --openai-gelu selects its tanh form.")
    openai_gelu: bool = flag(False, "Use GELU's tanh form, even without biases.")
    no_bias_gelu_fusion: bool = flag(
        False,
        "Use the exact GELU. Without this flag, a new model with biases uses the tanh form, and a "
        "resumed one keeps its own.",
    )
    disable_bias_linear: bool = flag(False, "Give the linear layers no biases.")
    add_qkv_bias: bool = flag(False, "Keep the QKV bias despite --disable-bias-linear.")
    add_proj_bias: bool = flag(
        False, "Keep the bias of attention's output projection despite --disable-bias-linear."
    )
    untie_embeddings_and_output_weights: bool = flag(
        False, "Give the output layer its own weights."
    )
    embedding_multiplier: float = flag(1.0, "Multiply the token embeddings by this.", above=0)
    embedding_padding_idx: int | None = flag(
        None,
        "A token whose embedding gets no gradient from the lookup. Default: none, or an imported "
        "model's pad_token_id.",
        at_least=0,
    )
    position_embedding_type: Literal["learned_absolute", "rope", "yarn"] = flag(
        "learned_absolute", "How positions are encoded. yarn is rope with YaRN's scaling."
    )
    rotary_base: float = flag(10000, "Base of the rotary frequencies.", above=0)
    rotary_percent: float = flag(
        1.0, "Fraction of each head's channels that is rotated.", above=0, at_most=1
    )
    rotary_seq_len_interpolation_factor: float = flag(
        1.0, "Linear rope scaling: divide the positions by this.", above=0
    )
    use_rope_scaling: bool = flag(False, "Lower the low rotary frequencies, as Llama 3.1 does.")
    rope_scaling_factor: float = flag(
        8.0, "Llama's rope scaling divides the low frequencies by this.", above=0
    )
    rope_original_max_position_embeddings: int = flag(
        8192,
        "The context length that Llama's rope scaling extends.",
        at_least=1,
        at_most=MAX_POSITIONS,
    )
    rope_low_freq_factor: float = flag(
        1.0,
        "Llama's rope scaling applies in full to channels that turn fewer times than this in the "
        "original context.",
        above=0,
    )
    rope_high_freq_factor: float = flag(
        4.0,
        "Llama's rope scaling leaves channels alone that turn more times than this in the "
        "original context.",
        above=0,
    )
    rotary_scaling_factor: float = flag(
        1.0, "The factor by which YaRN extends the context.", at_least=1
    )
    yarn_original_max_position_embeddings: int = flag(
        4096, "The context length that YaRN extends.", at_least=1, at_most=MAX_POSITIONS
    )
    yarn_beta_slow: float = flag(
        1.0,
        "YaRN applies in full to channels that turn fewer times than this in the original context.",
        above=0,
    )
    yarn_beta_fast: float = flag(
        32.0,
        "YaRN leaves channels alone that turn more times than this in the original context.",
        above=0,
    )
    no_yarn_correction_range_round_to_int: bool = flag(
        False, "Do not round the limits that YaRN's two betas give to whole channels."
    )
    mscale: float = flag(
        1.0, "YaRN multiplies queries and keys by 1 + this x ln(factor) / 10.", at_least=0
    )
    mscale_all_dim: float = flag(
        0.0, "YaRN divides queries and keys by 1 + this x ln(factor) / 10.", at_least=0
    )
    no_rope_freq: str | None = flag(
        None,
        "Give every N-th layer no rotary positions. A list has a 1 for each layer without them.",
        metavar="N|LIST",
        parse=parse_layer_pattern,
    )
    window_size: int | None = flag(
        None,
        "Sliding window: each query sees itself and the L keys before it.",
        metavar="L,0",
        parse=_parse_window,
        joins_with_commas=True,
    )
    window_attn_skip_freq: str | None = flag(
        None,
        "Give every N-th layer no window. A list has a 1 for each layer that has the window.",
        metavar="N|LIST",
        parse=parse_layer_pattern,
    )
    window_rotary_base: float | None = flag(
        None,
        "Rotary base of the layers with a window, which then have no rope scaling (Gemma 3).",
        above=0,
    )
    softmax_scale: float | None = flag(
        None, "Multiply attention's scores by this. Default: 1 / sqrt(head width).", above=0
    )
    group_query_attention: bool = flag(False, "Let groups of heads share keys and values.")
    num_query_groups: int = flag(1, "Key-value heads, with --group-query-attention.", at_least=1)
    make_vocab_size_divisible_by: int = flag(
        128,
        "Pad each rank's share of the vocabulary to a multiple of this.",
        at_least=1,
        at_most=2**20,
    )
    attention_backend: Literal["auto", "fused", "unfused", "flash", "local"] = flag(
        "auto",
        "fused attention never holds the sequence-by-sequence scores, and unfused does. auto and "
        "flash mean fused, and local means unfused.",
    )
    use_flash_attn: bool = flag(False, "Same as --attention-backend fused.")
    attention_softmax_in_fp32: bool = flag(
        False, "Run unfused attention's softmax in fp32. Fused attention always does."
    )
    num_experts: int = flag(
        0, "Experts in each MLP, of which a token uses a few.", at_least=0, at_most=2**14
    )
    moe_router_topk: int = flag(2, "Experts that each token uses.", at_least=1)
    moe_ffn_hidden_size: int | None = flag(
        None, "Width of each expert. Default: --ffn-hidden-size.", at_least=1, at_most=2**21
    )
    moe_layer_freq: str = flag(
        "1",
        "Give every N-th layer experts, from the first on. A list has a 1 for each such layer.",
        metavar="N|LIST",
        parse=parse_layer_pattern,
    )
    moe_shared_expert_intermediate_size: int | None = flag(
        None, "Width of a shared expert, which every token uses.", at_least=1, at_most=2**21
    )
    moe_shared_expert_gate: bool = flag(False, "Multiply the shared expert by a learned sigmoid.")
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = flag(
        "softmax", "The function that turns the router's logits into the experts' weights."
    )
    moe_router_pre_softmax: bool = flag(
        False, "Take the softmax over all experts instead of the chosen ones, and do not rescale."
    )
    moe_router_enable_expert_bias: bool = flag(
        False, "Balance the experts by a bias that shifts the choices, but not the weights."
    )
    moe_router_num_groups: int | None = flag(
        None, "Divide the experts into this many groups, for --moe-router-group-topk.", at_least=1
    )
    moe_router_group_topk: int | None = flag(
        None, "Let each token choose only within its best few groups of experts.", at_least=1
    )
    moe_router_topk_scaling_factor: float | None = flag(
        None, "Multiply the chosen experts' weights by this.", above=0
    )
    moe_router_dtype: Literal["fp32", "fp64"] | None = flag(
        None, "Compute the router's logits in at least this precision."
    )

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        """The number of key-value heads."""
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def qkv_widths(self) -> QkvWidths:
        query_width = self.num_attention_heads * self.head_size
        key_width = self.query_groups * self.head_size
        return QkvWidths(queries=query_width, keys=key_width, values=key_width)

    @property
    def ffn_size(self) -> int:
        """The width of the MLP. A gated MLP's default is rounded down to 64, as in Megatron."""
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        if self.gated:
            return int(8 * self.hidden_size / 3 / 64) * 64
        return 4 * self.hidden_size

    @property
    def expert_size(self) -> int:
        """The width of each expert."""
        return self.moe_ffn_hidden_size or self.ffn_size

    @property
    def expert_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has experts in place of a dense MLP."""
        pattern = self.moe_layer_freq
        if not self.num_experts:
            return (False,) * self.num_layers
        if pattern.isdecimal():
            # Unlike Megatron's other patterns, this one starts with the first layer.
            return tuple(index % int(pattern) == 0 for index in range(self.num_layers))
        return expand_layer_pattern(pattern, self.num_layers, nth_entry=True)

    @property
    def has_dense_layers(self) -> bool:
        return not all(self.expert_layers)

    @property
    def has_shared_gate(self) -> bool:
        """Whether there is a shared expert with a gate."""
        return self.moe_shared_expert_gate and bool(self.moe_shared_expert_intermediate_size)

    @property
    def softmax_follows_topk(self) -> bool:
        """Whether the router chooses by its logits, and takes a softmax over only the chosen."""
        return self.moe_router_score_function == "softmax" and not self.moe_router_pre_softmax

    @property
    def gated(self) -> bool:
        """Whether the MLP has a gate."""
        return self.swiglu or self.geglu

    @property
    def tanh_gelu(self) -> bool:
        """Whether GELU has its tanh form.

        By default Megatron fuses the bias with GELU, and the fused kernel computes the tanh form.
        """
        is_fused = not (self.no_bias_gelu_fusion or self.disable_bias_linear or self.gated)
        return self.openai_gelu or is_fused

    @property
    def exact_gelu(self) -> bool:
        """Whether the MLP uses GELU, and in its exact form."""
        return not (self.swiglu or self.tanh_gelu)

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings or self.seq_length

    @property
    def rotary_size(self) -> int:
        """The channels of each head that are rotated. It is 0 without rotary positions."""
        if self.position_embedding_type == "learned_absolute":
            return 0
        return int(self.head_size * self.rotary_percent)

    @property
    def rope_scalings(self) -> list[str]:
        """The rope scalings that are on, by transformers' names. A valid model has at most one."""
        if not self.rotary_size:
            return []
        is_on = {
            "linear": self.rotary_seq_len_interpolation_factor != 1,
            "llama3": self.use_rope_scaling,
            "yarn": self.position_embedding_type == "yarn",
        }
        return [scaling for scaling in is_on if is_on[scaling]]

    @property
    def rotated_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has rotary positions."""
        if not self.rotary_size:
            return (False,) * self.num_layers
        if not self.no_rope_freq:
            return (True,) * self.num_layers
        lacks_rope = expand_layer_pattern(self.no_rope_freq, self.num_layers, nth_entry=True)
        return tuple(not lacks for lacks in lacks_rope)

    @property
    def windowed_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has the sliding window."""
        if self.window_size is None:
            return (False,) * self.num_layers
        if not self.window_attn_skip_freq:
            return (True,) * self.num_layers
        return expand_layer_pattern(self.window_attn_skip_freq, self.num_layers, nth_entry=False)

    @property
    def window(self) -> int | None:
        """The `window_size`, or None if the sequence is too short for it to hide any key."""
        if self.window_size is None or self.window_size >= self.seq_length - 1:
            return None
        return self.window_size

    @property
    def attention_scale(self) -> float:
        """The factor on attention's scores."""
        return self.softmax_scale or self.head_size**-0.5

    @property
    def tied_embeddings(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def fused_attention(self) -> bool:
        return self.attention_backend not in ("unfused", "local")

    def problems(self) -> Iterator[str]:
        heads = self.num_attention_heads
        if self.kv_channels is None and self.hidden_size % heads:
            yield (
                f"--hidden-size {self.hidden_size} is not a multiple of --num-attention-heads "
                f"{heads}; change one of them, or give --kv-channels"
            )
        if heads % self.query_groups:
            yield f"--num-query-groups {self.query_groups} must divide the {heads} attention heads"
        if self.num_query_groups not in (1, heads) and not self.group_query_attention:
            yield "--num-query-groups needs --group-query-attention"
        if self.expert_size == 0 or (self.has_dense_layers and self.ffn_size == 0):
            yield f"a gated MLP at --hidden-size {self.hidden_size} needs --ffn-hidden-size"
        if self.seq_length > self.max_positions:
            yield (
                f"--seq-length {self.seq_length} is above --max-position-embeddings "
                f"{self.max_positions}; lower the first or raise the second"
            )
        yield from self._rotary_problems()
        yield from self._layer_pattern_problems()
        if self.swiglu and (self.openai_gelu or self.geglu):
            other = "--geglu" if self.geglu else "--openai-gelu"
            yield f"--swiglu and {other} are different activations; keep one"
        if self.qk_layernorm_scope == "projection" and self.normalization != "RMSNorm":
            yield "--qk-layernorm-scope projection needs --normalization RMSNorm"
        if self.use_flash_attn and not self.fused_attention:
            yield f"--use-flash-attn contradicts --attention-backend {self.attention_backend}"

    def _rotary_problems(self) -> Iterator[str]:
        is_rotary = self.position_embedding_type != "learned_absolute"
        if is_rotary and (self.rotary_size % 2 or not self.rotary_size):
            yield (
                f"rotary positions turn pairs of channels, but would cover {self.rotary_size} of "
                "each head; change --rotary-percent or --kv-channels"
            )
        if len(self.rope_scalings) > 1:
            yield (
                "--rotary-seq-len-interpolation-factor, --use-rope-scaling and "
                "--position-embedding-type yarn each scale the rotary positions; keep one"
            )
        if self.rope_low_freq_factor >= self.rope_high_freq_factor:
            yield "--rope-low-freq-factor must be below --rope-high-freq-factor"
        if self.yarn_beta_slow > self.yarn_beta_fast:
            yield "--yarn-beta-slow must not be above --yarn-beta-fast"
        if "yarn" in self.rope_scalings and self.rotary_base <= 1:
            yield "--position-embedding-type yarn needs a --rotary-base above 1"

    def _layer_pattern_problems(self) -> Iterator[str]:
        expert_fields = ["moe_layer_freq"] if self.num_experts else []
        for field in ("no_rope_freq", "window_attn_skip_freq", *expert_fields):
            pattern = getattr(self, field)
            if not pattern:
                continue
            count = len(expand_layer_pattern(pattern, self.num_layers, nth_entry=True))
            if count != self.num_layers:
                yield (
                    f"{flag_name(field)} lists {count} layers, but --num-layers is "
                    f"{self.num_layers}"
                )

    def inactive_fields(self) -> Iterator[InactiveFields]:
        """Yield the fields that have no effect, because the model lacks the part that they tune."""
        if not self.rotary_size:
            rotary_fields = (
                "rotary_base",
                "rotary_percent",
                "no_rope_freq",
                "window_rotary_base",
                "use_rope_scaling",
                "rotary_seq_len_interpolation_factor",
            )
            yield InactiveFields(rotary_fields, ROTARY_POSITIONS)
        if not self.use_rope_scaling:
            yield InactiveFields(LLAMA3_FIELDS, "--use-rope-scaling")
        if self.position_embedding_type != "yarn":
            yield InactiveFields(YARN_FIELDS, "--position-embedding-type yarn")
        if self.window_size is None:
            yield InactiveFields(("window_attn_skip_freq", "window_rotary_base"), "--window-size")
        if not self.qk_layernorm:
            yield InactiveFields(("qk_layernorm_scope",), "--qk-layernorm")
        if not self.num_experts:
            yield InactiveFields(EXPERT_FIELDS, "--num-experts")
