"""Whether two sets of model flags compute the same, however they spell it."""

import math
from typing import Any

from megasel.config.flag import flag_name
from megasel.config.model import ModelConfig, format_layer_pattern

# Every other field counts, so a new one is refused until a family reads and writes it.
NOT_COMPARED = (
    # They change how a model is trained or stored, and not what it computes.
    "seq_length",
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
    "embedding_padding_idx",
    "apply_layernorm_1p",
    "make_vocab_size_divisible_by",
    "attention_backend",
    "use_flash_attn",
    "attention_softmax_in_fp32",
    # `normal_form` folds them into others.
    "group_query_attention",
    "no_bias_gelu_fusion",
    "mscale_all_dim",
)
# Constants closer than this are the same to transformers, which holds them in float32.
TOLERANCE = 1e-7


def normal_form(model: ModelConfig) -> dict[str, Any]:
    """The fields that have an effect, with defaults worked out."""
    rotated, windowed = model.rotated_layers, model.windowed_layers
    has_one_rope = model.window_rotary_base == model.rotary_base and not model.rope_scalings
    values = vars(model) | {
        "kv_channels": model.head_size,
        "ffn_hidden_size": model.ffn_size,
        "num_query_groups": model.query_groups,
        "openai_gelu": model.tanh_gelu,
        "add_qkv_bias": model.add_qkv_bias or not model.disable_bias_linear,
        "add_proj_bias": model.add_proj_bias or not model.disable_bias_linear,
        "max_position_embeddings": model.max_positions,
        "mscale": yarn_gain(model),
        "no_rope_freq": None
        if all(rotated)
        else format_layer_pattern(not mark for mark in rotated),
        "window_size": model.window_size if any(windowed) else None,
        "window_attn_skip_freq": format_layer_pattern(windowed) if len(set(windowed)) > 1 else None,
    }
    if has_one_rope or not any(windowed):
        values["window_rotary_base"] = None
    if _same(model.attention_scale, model.head_size**-0.5):
        values["softmax_scale"] = None
    idle = [name for names, _ in model.idle_flags() for name in names]
    idle += ["max_position_embeddings"] * bool(model.rotary_size)
    return {name: value for name, value in values.items() if name not in (*NOT_COMPARED, *idle)}


def yarn_gain(model: ModelConfig) -> float:
    step = math.log(model.rotary_scaling_factor) / 10
    return (1 + model.mscale * step) / (1 + model.mscale_all_dim * step)


def differences(one: ModelConfig, other: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """By field. Where a field is idle in only one model, the field that makes it so differs."""
    ones, others = normal_form(one), normal_form(other)
    pairs = {name: (value, others[name]) for name, value in ones.items() if name in others}
    return {name: pair for name, pair in pairs.items() if not _same(*pair)}


def spelled(field: str, value: Any) -> str:
    flag = flag_name(field)
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {value}"


def _same(one: Any, other: Any) -> bool:
    are_floats = isinstance(one, float) and isinstance(other, float)
    return math.isclose(one, other, rel_tol=TOLERANCE) if are_floats else one == other
