"""Deciding whether two sets of model flags compute the same function, however they spell it."""

import math
from typing import Any, NamedTuple

from megasel.config.flag import flag_name
from megasel.config.model import ModelConfig, format_layer_pattern

# Every field of `ModelConfig` that is not listed here is compared. So a model that uses a new field
# cannot be exported until a family reads and writes that field.
NOT_COMPARED = (
    # These change how a model is trained or stored, but not what it computes.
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
    "moe_router_dtype",
    # `normal_form` folds these into other fields.
    "group_query_attention",
    "no_bias_gelu_fusion",
    "mscale_all_dim",
)
# transformers holds its constants in float32, so it cannot tell closer ones apart.
RELATIVE_TOLERANCE = 1e-7


class Difference(NamedTuple):
    """The values that one field has in two models."""

    first: Any
    second: Any


def normal_form(model: ModelConfig) -> dict[str, Any]:
    """Return the fields that affect what `model` computes, with one spelling for each meaning."""
    has_biases = not model.disable_bias_linear
    values = vars(model) | {
        "kv_channels": model.head_size,
        # Without dense layers, this flag is only the default for the experts' width.
        "ffn_hidden_size": model.ffn_size if model.has_dense_layers else model.expert_size,
        "num_query_groups": model.query_groups,
        "openai_gelu": model.tanh_gelu,
        "add_qkv_bias": model.add_qkv_bias or has_biases,
        "add_proj_bias": model.add_proj_bias or has_biases,
        "max_position_embeddings": model.max_positions,
        "mscale": yarn_attention_factor(model),
        "no_rope_freq": None,
        "window_attn_skip_freq": None,
    }
    values |= _normal_expert_fields(model)
    if not all(model.rotated_layers):
        values["no_rope_freq"] = format_layer_pattern(not each for each in model.rotated_layers)
    if not any(model.windowed_layers):
        values["window_size"] = None
        values["window_rotary_base"] = None
    elif not all(model.windowed_layers):
        values["window_attn_skip_freq"] = format_layer_pattern(model.windowed_layers)
    if model.window_rotary_base == model.rotary_base and not model.rope_scalings:
        values["window_rotary_base"] = None
    if _is_same(model.attention_scale, model.head_size**-0.5):
        values["softmax_scale"] = None

    left_out = set(NOT_COMPARED)
    for inactive in model.inactive_fields():
        left_out.update(inactive.fields)
    if model.rotary_size:
        left_out.add("max_position_embeddings")  # Only learned positions have a fixed number.
    return {field: value for field, value in values.items() if field not in left_out}


def _normal_expert_fields(model: ModelConfig) -> dict[str, Any]:
    """Return those of the experts' fields that have several spellings for one meaning."""
    layers = model.expert_layers
    is_softmax = model.moe_router_score_function == "softmax"
    factor = model.moe_router_topk_scaling_factor
    values = {
        "moe_ffn_hidden_size": model.expert_size,
        "moe_layer_freq": "1" if all(layers) else format_layer_pattern(layers),
        "moe_shared_expert_gate": model.has_shared_gate,
        "moe_router_pre_softmax": model.moe_router_pre_softmax and is_softmax,
        "moe_router_topk_scaling_factor": None if factor == 1 else factor,
    }
    if model.moe_router_group_topk in (None, model.moe_router_num_groups):
        # No group is ever ruled out.
        values |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    return values


def yarn_attention_factor(model: ModelConfig) -> float:
    """Return the factor by which YaRN multiplies queries and keys."""
    log_term = math.log(model.rotary_scaling_factor) / 10
    return (1 + model.mscale * log_term) / (1 + model.mscale_all_dim * log_term)


def differences(first: ModelConfig, second: ModelConfig) -> dict[str, Difference]:
    """Return the fields by which two models compute something different.

    A field that has an effect in only one of them is left out, since the field that gives it that
    effect differs already.
    """
    second_values = normal_form(second)
    found = {}
    for field, value in normal_form(first).items():
        if field in second_values and not _is_same(value, second_values[field]):
            found[field] = Difference(value, second_values[field])
    return found


def describe_field(field: str, value: Any) -> str:
    """Format a field's value for a message, such as `--num-layers 4` or `no --swiglu`."""
    name = flag_name(field)
    if value is None or value is False:
        return f"no {name}"
    return name if value is True else f"{name} {value}"


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=RELATIVE_TOLERANCE)
    return one == other
