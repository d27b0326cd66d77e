"""Flags for the model's shape and architecture."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from megasel.config.flag import flag


@dataclass(frozen=True)
class ModelConfig:
    """Model."""

    num_layers: int = flag(4, "Transformer layers.", at_least=1, at_most=2**12)
    hidden_size: int = flag(128, "Width of the residual stream.", at_least=1, at_most=2**18)
    num_attention_heads: int = flag(4, "Attention heads.", at_least=1, at_most=2**14)
    seq_length: int = flag(128, "Tokens per sample.", at_least=1, at_most=2**24)
    max_position_embeddings: int | None = flag(
        None, "Longest sequence the model takes. Default: --seq-length.", at_least=1, at_most=2**27
    )
    kv_channels: int | None = flag(
        None, "Width of a head. Default: hidden / heads.", at_least=1, at_most=2**16
    )
    ffn_hidden_size: int | None = flag(
        None,
        "Width of the MLP. Default: 4 x hidden; with --swiglu, 8/3 x hidden.",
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
    swiglu: bool = flag(False, "Use a gated SiLU in the MLP instead of GELU.")
    openai_gelu: bool = flag(False, "Use GELU's tanh form, even without biases.")
    no_bias_gelu_fusion: bool = flag(
        False, "Use the exact GELU. Default: the checkpoint's; else, with biases, the tanh form."
    )
    disable_bias_linear: bool = flag(False, "Give the linear layers no biases.")
    add_qkv_bias: bool = flag(False, "Keep the QKV bias despite --disable-bias-linear.")
    untie_embeddings_and_output_weights: bool = flag(False, "Give the output its own weights.")
    position_embedding_type: Literal["learned_absolute", "rope"] = flag(
        "learned_absolute", "How positions are encoded."
    )
    rotary_base: float = flag(10000, "Base of the rotary frequencies.", above=0)
    rotary_percent: float = flag(1.0, "Share of each head that is rotated.", above=0, at_most=1)
    group_query_attention: bool = flag(False, "Let groups of heads share keys and values.")
    num_query_groups: int = flag(1, "Key-value heads, with --group-query-attention.", at_least=1)
    make_vocab_size_divisible_by: int = flag(
        128,
        "Pad each rank's share of the vocabulary to a multiple of this.",
        at_least=1,
        at_most=2**20,
    )
    attention_backend: Literal["auto", "fused", "unfused", "flash", "local"] = flag(
        "auto", "Fused attention (also auto, flash) holds no s-by-s tensor; unfused (local) does."
    )
    use_flash_attn: bool = flag(False, "Same as --attention-backend fused.")
    attention_softmax_in_fp32: bool = flag(
        False, "Run unfused attention's softmax in fp32. Fused attention always does."
    )

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def ffn_size(self) -> int:
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        return int(8 * self.hidden_size / 3 / 64) * 64 if self.swiglu else 4 * self.hidden_size

    @property
    def tanh_gelu(self) -> bool:
        """Megatron fuses the bias with GELU by default, and that kernel computes the tanh form."""
        is_fused = not (self.no_bias_gelu_fusion or self.disable_bias_linear or self.swiglu)
        return self.openai_gelu or is_fused

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings or self.seq_length

    @property
    def rotary_size(self) -> int:
        """Channels of each head that are rotated; 0 without rotary positions."""
        rotated = int(self.head_size * self.rotary_percent)
        return rotated if self.position_embedding_type == "rope" else 0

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
        if self.ffn_size == 0:
            yield f"--swiglu at --hidden-size {self.hidden_size} needs --ffn-hidden-size"
        if self.seq_length > self.max_positions:
            yield (
                f"--seq-length {self.seq_length} is above --max-position-embeddings "
                f"{self.max_positions}; lower the first or raise the second"
            )
        if self.position_embedding_type == "rope" and (
            self.rotary_size % 2 or not self.rotary_size
        ):
            yield (
                f"rotary positions turn pairs of channels, but would cover {self.rotary_size} of "
                "each head; change --rotary-percent or --kv-channels"
            )
        if self.swiglu and self.openai_gelu:
            yield "--swiglu and --openai-gelu are different activations; keep one"
        if self.use_flash_attn and not self.fused_attention:
            yield f"--use-flash-attn contradicts --attention-backend {self.attention_backend}"
