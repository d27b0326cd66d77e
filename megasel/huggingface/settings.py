"""Translating between the keys of a config.json and megasel's model flags, in both directions.

Each `Setting` covers one aspect of a model, such as its biases or its rotary positions. A family
lists the settings that its config.json has.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megasel.config.model import ModelConfig, format_layer_pattern
from megasel.huggingface.equivalence import normal_form, yarn_attention_factor
from megasel.huggingface.hub import JsonObject

# Values for some fields of `ModelConfig`, by field name.
ModelFields = dict[str, Any]


class UnsupportedError(Exception):
    """A config.json has a setting that no flag reproduces. The message names that setting."""


@dataclass(frozen=True)
class Setting:
    """The translation of a few keys of a config.json to model flags, and back."""

    # This takes a whole config.json, and may raise UnsupportedError.
    read: Callable[[JsonObject], ModelFields]
    # If the keys cannot describe the model, this describes the nearest one that they can.
    write: Callable[[ModelConfig], JsonObject]


def plain_keys(**field_by_key: str) -> Setting:
    """Return the setting for keys that each hold the value of one field."""

    def read(config: JsonObject) -> ModelFields:
        given_keys = [key for key in field_by_key if config.get(key) is not None]
        return {field_by_key[key]: config[key] for key in given_keys}

    def write(model: ModelConfig) -> JsonObject:
        values = vars(model) | normal_form(model) | {"max_position_embeddings": model.max_positions}
        return {key: values[field] for key, field in field_by_key.items()}

    return Setting(read, write)


# Activations

_EXACT_GELUS = ("gelu", "gelu_python")
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_SILUS = ("silu", "swish")


def activation(key: str, gated: bool, tanh_name: str = "gelu_pytorch_tanh") -> Setting:
    """Return the setting for the `key` that names an MLP's activation.

    An export calls GELU's tanh form `tanh_name`.
    """

    def read(config: JsonObject) -> ModelFields:
        name = config[key]
        if gated and name in _SILUS:
            return {"swiglu": True}
        if name in _TANH_GELUS:
            return {"geglu": gated, "openai_gelu": True}
        if name in _EXACT_GELUS:
            return {"geglu": gated, "no_bias_gelu_fusion": True}
        raise UnsupportedError(f"{key} {name!r:.60}")

    def write(model: ModelConfig) -> JsonObject:
        if gated and model.swiglu:
            return {key: "silu"}
        return {key: tanh_name if model.tanh_gelu else "gelu"}

    return Setting(read, write)


# Biases. One key often covers several linear layers. If any of those has a bias, the key is set,
# and an export gives the others a bias of zeros.


def _has_any_bias(model: ModelConfig) -> bool:
    return model.add_qkv_bias or model.add_proj_bias or not model.disable_bias_linear


def _read_attention_bias(config: JsonObject) -> ModelFields:
    has_bias = bool(config["attention_bias"])
    return {"add_qkv_bias": has_bias, "add_proj_bias": has_bias}


def _write_attention_bias(model: ModelConfig) -> JsonObject:
    return {"attention_bias": _has_any_bias(model)}


def _read_attention_and_mlp_bias(config: JsonObject) -> ModelFields:
    if not config["mlp_bias"]:
        return _read_attention_bias(config)
    if not config["attention_bias"]:
        raise UnsupportedError("mlp_bias without attention_bias")
    return {"disable_bias_linear": False}


def _write_attention_and_mlp_bias(model: ModelConfig) -> JsonObject:
    return _write_attention_bias(model) | {"mlp_bias": not model.disable_bias_linear}


ATTENTION_BIAS = Setting(_read_attention_bias, _write_attention_bias)
ATTENTION_AND_MLP_BIAS = Setting(_read_attention_and_mlp_bias, _write_attention_and_mlp_bias)
USE_BIAS = Setting(
    read=lambda config: {"disable_bias_linear": not config["use_bias"]},
    write=lambda model: {"use_bias": _has_any_bias(model)},
)


# Embeddings and scales


def _read_gemma_scales(config: JsonObject) -> ModelFields:
    return {
        "embedding_multiplier": config["hidden_size"] ** 0.5,
        "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
    }


def _write_gemma_scales(model: ModelConfig) -> JsonObject:
    # The key is a positive integer. The lower limit on the scale keeps the power from overflowing.
    scale = max(model.attention_scale, 1e-9)
    return {"query_pre_attn_scalar": max(1, round(scale**-2))}


GEMMA_SCALES = Setting(_read_gemma_scales, _write_gemma_scales)
TIED_EMBEDDINGS = Setting(
    read=lambda config: {"untie_embeddings_and_output_weights": not config["tie_word_embeddings"]},
    write=lambda model: {"tie_word_embeddings": model.tied_embeddings},
)


# Sliding windows. transformers' window counts the query's own token, and Megatron's does not.

# These are the entries of `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


def _read_window(config: JsonObject) -> ModelFields:
    window = config["sliding_window"]
    if window is None:
        return {"window_size": None}
    if window < 1:
        raise ValueError(f"sliding_window is {window}")
    return {"window_size": window - 1}


def _write_window(model: ModelConfig) -> JsonObject:
    size = normal_form(model)["window_size"]
    return {"sliding_window": None if size is None else size + 1}


def _write_switched_window(model: ModelConfig) -> JsonObject:
    return _write_window(model) | {"use_sliding_window": any(model.windowed_layers)}


def _read_window_by_layer(config: JsonObject) -> ModelFields:
    has_window = [layer_type == SLIDING_ATTENTION for layer_type in config["layer_types"]]
    if not any(has_window):
        return {}
    if config["sliding_window"] is None or config.get("use_sliding_window") is False:
        raise UnsupportedError(f"{SLIDING_ATTENTION} in layer_types, but sliding_window turned off")
    pattern = None if all(has_window) else format_layer_pattern(has_window)
    return _read_window(config) | {"window_attn_skip_freq": pattern}


def _write_window_by_layer(model: ModelConfig) -> JsonObject:
    layer_types = [SLIDING_ATTENTION if each else FULL_ATTENTION for each in model.windowed_layers]
    return _write_switched_window(model) | {"layer_types": layer_types}


WINDOW = Setting(_read_window, _write_window)
# transformers sets `sliding_window` to None unless `use_sliding_window` is on.
SWITCHED_WINDOW = Setting(_read_window, _write_switched_window)
WINDOW_BY_LAYER = Setting(_read_window_by_layer, _write_window_by_layer)


# Rotary positions

# transformers 4 fails on these values, and transformers 5 reads `rope_parameters` instead.
STOPS_TRANSFORMERS_4: JsonObject = {"rope_theta": None, "rope_scaling": None}


@dataclass(frozen=True)
class _RopeScaling:
    """The flags for one `rope_type`."""

    # The values that turn this scaling on.
    switches: ModelFields
    # The field for each of the scaling's keys in `rope_parameters`.
    field_by_key: dict[str, str]


_ROPE_SCALINGS = {
    "default": _RopeScaling({}, {}),
    # Dynamic scaling sets in only beyond max_position_embeddings, which no sample exceeds.
    "dynamic": _RopeScaling({}, {}),
    "linear": _RopeScaling({}, {"factor": "rotary_seq_len_interpolation_factor"}),
    "llama3": _RopeScaling(
        {"use_rope_scaling": True},
        {
            "factor": "rope_scaling_factor",
            "original_max_position_embeddings": "rope_original_max_position_embeddings",
            "low_freq_factor": "rope_low_freq_factor",
            "high_freq_factor": "rope_high_freq_factor",
        },
    ),
    "yarn": _RopeScaling(
        {"position_embedding_type": "yarn"},
        {
            "factor": "rotary_scaling_factor",
            "original_max_position_embeddings": "yarn_original_max_position_embeddings",
            "beta_slow": "yarn_beta_slow",
            "beta_fast": "yarn_beta_fast",
        },
    ),
}


def _rope_type(rope: JsonObject) -> str:
    return rope.get("rope_type", "default")


def _read_rope(config: JsonObject) -> ModelFields:
    return _read_rope_parameters(config["rope_parameters"], config)


def _read_rope_parameters(rope: JsonObject, config: JsonObject) -> ModelFields:
    """Translate `rope`, which is the `rope_parameters` of `config` or one layer type's part."""
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise UnsupportedError("rope_parameters that differ by layer")
    rotated_fraction = rope.get("partial_rotary_factor")
    if rotated_fraction not in (None, 1):
        raise UnsupportedError(f"partial_rotary_factor {rotated_fraction}")
    rope_type = _rope_type(rope)
    if rope_type not in _ROPE_SCALINGS:
        raise UnsupportedError(f"rope scaling of type {rope_type}")
    scaling = _ROPE_SCALINGS[rope_type]
    fields = dict(scaling.switches)
    if rope_type == "yarn":
        rope = _with_yarn_defaults(rope, config["max_position_embeddings"])
        fields["no_yarn_correction_range_round_to_int"] = not rope.get("truncate", True)
        fields |= _read_yarn_attention_factor(rope)
    for key, field in scaling.field_by_key.items():
        fields[field] = rope[key]
    fields["rotary_base"] = float(rope["rope_theta"])
    return fields


def _with_yarn_defaults(rope: JsonObject, max_positions: int) -> JsonObject:
    """Fill in the values that transformers takes for YaRN's missing parameters."""
    return rope | {
        "factor": rope["factor"] or max_positions / rope["original_max_position_embeddings"],
        "beta_slow": rope.get("beta_slow") or 1.0,
        "beta_fast": rope.get("beta_fast") or 32.0,
    }


def _read_yarn_attention_factor(rope: JsonObject) -> ModelFields:
    """Return the `mscale` and `mscale_all_dim` that give YaRN's factor on queries and keys."""
    attention_factor = rope.get("attention_factor")
    log_term = math.log(rope["factor"]) / 10
    if attention_factor is None:
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            return {"mscale": rope["mscale"], "mscale_all_dim": rope["mscale_all_dim"]}
        return {}
    if attention_factor > 0 and log_term > 0:
        # This inverts `yarn_attention_factor`, with one of the two fields at 0.
        return {
            "mscale": max(attention_factor - 1, 0) / log_term,
            "mscale_all_dim": max(1 / attention_factor - 1, 0) / log_term,
        }
    if attention_factor != 1:
        raise UnsupportedError(f"attention_factor {attention_factor} with factor {rope['factor']}")
    return {}


def _rope_parameters(model: ModelConfig) -> JsonObject:
    """Return the `rope_parameters` that describe `model`."""
    rope_type = model.rope_scalings[0] if model.rope_scalings else "default"
    rope: JsonObject = {"rope_type": rope_type}
    for key, field in _ROPE_SCALINGS[rope_type].field_by_key.items():
        rope[key] = getattr(model, field)
    if rope_type == "yarn":
        if model.no_yarn_correction_range_round_to_int:
            rope["truncate"] = False
        if model.mscale != 1 or model.mscale_all_dim != 0:
            rope["attention_factor"] = yarn_attention_factor(model)
    rope["rope_theta"] = float(model.rotary_base)
    return rope


def _write_rope(model: ModelConfig) -> JsonObject:
    rope = _rope_parameters(model)
    return {"rope_parameters": rope, **transformers_4_rope_keys(rope)}


def transformers_4_rope_keys(rope: JsonObject) -> JsonObject:
    """Spell `rope_parameters` as transformers 4 does, which would otherwise take its defaults."""
    if FULL_ATTENTION in rope:
        # The parameters differ by layer type. transformers 4 cannot scale the layers with a
        # window, so such a model gets no base for them, and fails instead of computing wrongly.
        windowed = rope[SLIDING_ATTENTION]
        base = windowed["rope_theta"] if _rope_type(windowed) == "default" else None
        return transformers_4_rope_keys(rope[FULL_ATTENTION]) | {"rope_local_base_freq": base}
    scaling = None
    if _rope_type(rope) != "default":
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def _read_gemma_rope(config: JsonObject) -> ModelFields:
    """Read `rope_parameters` that have a part for each layer type."""
    by_layer_type = config["rope_parameters"]
    # transformers looks for `truncate` beside the layer types, and not in their parameters.
    truncate = {"truncate": by_layer_type.get("truncate", True)}
    full = _read_rope_parameters(by_layer_type[FULL_ATTENTION] | truncate, config)
    windowed = _read_rope_parameters(by_layer_type[SLIDING_ATTENTION] | truncate, config)
    if windowed.keys() == {"rotary_base"}:
        return full | {"window_rotary_base": windowed["rotary_base"]}
    if windowed != full:
        raise UnsupportedError(f"a rope scaling of its own for {SLIDING_ATTENTION}")
    return full


def _write_gemma_rope(model: ModelConfig) -> JsonObject:
    full = _rope_parameters(model)
    if model.window_rotary_base:
        windowed = {"rope_type": "default", "rope_theta": float(model.window_rotary_base)}
    elif not any(model.windowed_layers):
        windowed = {"rope_type": "default", "rope_theta": full["rope_theta"]}
    else:
        windowed = full
    by_layer_type = {FULL_ATTENTION: full, SLIDING_ATTENTION: windowed}
    return {
        "rope_parameters": by_layer_type,
        **transformers_4_rope_keys(by_layer_type),
        # Gemma builds a window's mask even if no layer uses it, so it always needs a size.
        "sliding_window": _write_window(model)["sliding_window"] or model.max_positions,
    }


def _write_olmo2_rope(model: ModelConfig) -> JsonObject:
    """Write linear scaling in its oldest spelling, the only one in transformers 4's OLMo-2."""
    keys = _write_rope(model)
    if model.rope_scalings == ["linear"]:
        factor = model.rotary_seq_len_interpolation_factor
        keys["rope_scaling"] = {"type": "linear", "factor": factor}
    return keys


def _write_nemotron_rope(model: ModelConfig) -> JsonObject:
    """Make transformers 4 fail on a scaled Nemotron, since it would ignore the scaling."""
    keys = _write_rope(model)
    if model.rope_scalings:
        keys |= STOPS_TRANSFORMERS_4
    return keys


def _write_qwen2_moe_rope(model: ModelConfig) -> JsonObject:
    """Make transformers 4 fail on a Qwen2-MoE with windows, since it would ignore `layer_types`."""
    keys = _write_rope(model)
    if any(model.windowed_layers):
        keys |= STOPS_TRANSFORMERS_4
    return keys


def _read_rope_by_layer(config: JsonObject) -> ModelFields:
    # Despite its name, this list has a 1 for each layer that does have rotary positions.
    has_rope = config["no_rope_layers"][: config["num_hidden_layers"]]
    if all(has_rope):
        return {}
    return {"no_rope_freq": format_layer_pattern(not each for each in has_rope)}


def _write_rope_by_layer(model: ModelConfig) -> JsonObject:
    return {"no_rope_layers": [int(has_rope) for has_rope in model.rotated_layers]}


ROPE = Setting(_read_rope, _write_rope)
OLMO2_ROPE = Setting(_read_rope, _write_olmo2_rope)
NEMOTRON_ROPE = Setting(_read_rope, _write_nemotron_rope)
QWEN2_MOE_ROPE = Setting(_read_rope, _write_qwen2_moe_rope)
GEMMA_ROPE = Setting(_read_gemma_rope, _write_gemma_rope)
ROPE_BY_LAYER = Setting(_read_rope_by_layer, _write_rope_by_layer)
