"""The keys of a config.json and the flags that mean the same, in both directions."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megasel.config.model import ModelConfig, format_layer_pattern
from megasel.huggingface.equivalence import normal_form, yarn_gain

Values = dict[str, Any]
EXACT_GELUS = ("gelu", "gelu_python")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
SILUS = ("silu", "swish")
FULL, SLIDING = "full_attention", "sliding_attention"
# For each rope_type: the flags that turn it on, and the field for each of its keys.
SCALINGS: dict[str, tuple[Values, dict[str, str]]] = {
    "default": ({}, {}),
    # It sets in only beyond max_position_embeddings, which no sample exceeds.
    "dynamic": ({}, {}),
    "linear": ({}, {"factor": "rotary_seq_len_interpolation_factor"}),
    "llama3": (
        {"use_rope_scaling": True},
        {
            "factor": "rope_scaling_factor",
            "original_max_position_embeddings": "rope_original_max_position_embeddings",
            "low_freq_factor": "rope_low_freq_factor",
            "high_freq_factor": "rope_high_freq_factor",
        },
    ),
    "yarn": (
        {"position_embedding_type": "yarn"},
        {
            "factor": "rotary_scaling_factor",
            "original_max_position_embeddings": "yarn_original_max_position_embeddings",
            "beta_slow": "yarn_beta_slow",
            "beta_fast": "yarn_beta_fast",
        },
    ),
}


class UnsupportedError(Exception):
    """It names a setting that no flag reproduces."""


class Setting(NamedTuple):
    # From a config.json to fields of ModelConfig.
    read: Callable[[Values], Values]
    # The way back. For a model that the keys cannot describe it writes the nearest one.
    write: Callable[[ModelConfig], Values]


def keys(**fields: str) -> Setting:
    """Keys that each hold the value of one field."""

    def read(config: Values) -> Values:
        return {field: config[key] for key, field in fields.items() if config.get(key) is not None}

    def write(model: ModelConfig) -> Values:
        values = vars(model) | normal_form(model) | {"max_position_embeddings": model.max_positions}
        return {key: values[field] for key, field in fields.items()}

    return Setting(read, write)


def activation(key: str, gated: bool, tanh_name: str = "gelu_pytorch_tanh") -> Setting:
    def read(config: Values) -> Values:
        name = config[key]
        if gated and name in SILUS:
            return {"swiglu": True}
        if name not in EXACT_GELUS + TANH_GELUS:
            raise UnsupportedError(f"{key} {name!r:.60}")
        return {
            "geglu": gated,
            "openai_gelu" if name in TANH_GELUS else "no_bias_gelu_fusion": True,
        }

    def write(model: ModelConfig) -> Values:
        return {key: "silu" if gated and model.swiglu else tanh_name if model.tanh_gelu else "gelu"}

    return Setting(read, write)


def _has_bias(model: ModelConfig) -> bool:
    """If any linear layer has one, attention needs them. Export fills the others with zeros."""
    return model.add_qkv_bias or model.add_proj_bias or not model.disable_bias_linear


def _read_biases(config: Values) -> Values:
    if not config["mlp_bias"]:
        return ATTENTION_BIAS.read(config)
    if not config["attention_bias"]:
        raise UnsupportedError("mlp_bias without attention_bias")
    return {"disable_bias_linear": False}


ATTENTION_BIAS = Setting(
    lambda config: dict.fromkeys(("add_qkv_bias", "add_proj_bias"), bool(config["attention_bias"])),
    lambda model: {"attention_bias": _has_bias(model)},
)
BIASES = Setting(
    _read_biases,
    lambda model: ATTENTION_BIAS.write(model) | {"mlp_bias": not model.disable_bias_linear},
)
ONE_BIAS_SWITCH = Setting(
    lambda config: {"disable_bias_linear": not config["use_bias"]},
    lambda model: {"use_bias": _has_bias(model)},
)
TIED = Setting(
    lambda config: {"untie_embeddings_and_output_weights": not config["tie_word_embeddings"]},
    lambda model: {"tie_word_embeddings": model.tied_embeddings},
)


def _read_window(config: Values) -> Values:
    """transformers' window counts the query's own token, and Megatron's does not."""
    span = config["sliding_window"]
    if span is not None and span < 1:
        raise ValueError(f"sliding_window is {span}")
    return {"window_size": span and span - 1}


def _write_window(model: ModelConfig) -> Values:
    size = normal_form(model)["window_size"]
    return {"sliding_window": None if size is None else size + 1}


def _read_layer_windows(config: Values) -> Values:
    marks = [kind == SLIDING for kind in config["layer_types"]]
    if not any(marks):
        return {}
    if config["sliding_window"] is None or config.get("use_sliding_window") is False:
        raise UnsupportedError(f"{SLIDING} in layer_types, but sliding_window turned off")
    return _read_window(config) | {
        "window_attn_skip_freq": None if all(marks) else format_layer_pattern(marks)
    }


def _write_layer_windows(model: ModelConfig) -> Values:
    kinds = [SLIDING if mark else FULL for mark in model.windowed_layers]
    return _write_window(model) | {"layer_types": kinds, "use_sliding_window": SLIDING in kinds}


def _read_rope_layers(config: Values) -> Values:
    """Despite its name, the list has 1 for a layer that rotates."""
    marks = [not entry for entry in config["no_rope_layers"][: config["num_hidden_layers"]]]
    return {"no_rope_freq": format_layer_pattern(marks)} if any(marks) else {}


WINDOW = Setting(_read_window, _write_window)
LAYER_WINDOWS = Setting(_read_layer_windows, _write_layer_windows)
ROPE_LAYERS = Setting(
    _read_rope_layers, lambda model: {"no_rope_layers": list(map(int, model.rotated_layers))}
)


def _read_rope(config: Values) -> Values:
    rope = config["rope_parameters"]
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise UnsupportedError("rope_parameters that differ by layer")
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise UnsupportedError(f"partial_rotary_factor {share}")
    if (kind := rope.get("rope_type", "default")) not in SCALINGS:
        raise UnsupportedError(f"rope scaling of type {kind}")
    switches, fields = SCALINGS[kind]
    if kind == "yarn":
        rope, switches = _read_yarn(rope, config["max_position_embeddings"], switches)
    scaling = {field: rope[key] for key, field in fields.items()}
    return {"rotary_base": float(rope["rope_theta"]), **switches, **scaling}


def _read_yarn(rope: Values, positions: int, flags: Values) -> tuple[Values, Values]:
    """`rope` with transformers' defaults, and `flags` with those that have no key of their own."""
    factor = rope["factor"] or positions / rope["original_max_position_embeddings"]
    betas = {"beta_slow": rope.get("beta_slow") or 1.0, "beta_fast": rope.get("beta_fast") or 32.0}
    flags = flags | {"no_yarn_correction_range_round_to_int": not rope.get("truncate", True)}
    gain, step = rope.get("attention_factor"), math.log(factor) / 10
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        flags |= {name: rope[name] for name in ("mscale", "mscale_all_dim")}
    elif gain is not None and gain > 0 and step > 0:
        flags |= {"mscale": max(gain - 1, 0) / step, "mscale_all_dim": max(1 / gain - 1, 0) / step}
    elif gain not in (None, 1):
        raise UnsupportedError(f"attention_factor {gain} with factor {factor}")
    return rope | betas | {"factor": factor}, flags


def _write_rope(model: ModelConfig) -> Values:
    kind = next(iter(model.rope_scalings), "default")
    scaling = {"rope_type": kind} | {k: getattr(model, f) for k, f in SCALINGS[kind][1].items()}
    if kind == "yarn" and model.no_yarn_correction_range_round_to_int:
        scaling["truncate"] = False
    if kind == "yarn" and (model.mscale, model.mscale_all_dim) != (1, 0):
        scaling["attention_factor"] = yarn_gain(model)
    parameters = scaling | {"rope_theta": float(model.rotary_base)}
    return {"rope_parameters": parameters, **older_rope_keys(parameters)}


def older_rope_keys(parameters: Values) -> Values:
    """`rope_parameters` as transformers 4 spells them, which would else take its defaults."""
    if FULL in parameters:
        local = parameters[SLIDING]
        # It cannot scale the layers that have a window. Without a base it stops, as it should.
        base = local["rope_theta"] if local.get("rope_type", "default") == "default" else None
        return older_rope_keys(parameters[FULL]) | {"rope_local_base_freq": base}
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    is_scaled = scaling.get("rope_type", "default") != "default"
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling if is_scaled else None}


def _read_gemma_rope(config: Values) -> Values:
    # transformers looks for `truncate` beside the layer types, and not in their parameters.
    ropes = config["rope_parameters"]
    full, local = (
        _read_rope(
            config | {"rope_parameters": ropes[kind] | {"truncate": ropes.get("truncate", 1)}}
        )
        for kind in (FULL, SLIDING)
    )
    if local.keys() == {"rotary_base"}:
        return full | {"window_rotary_base": local["rotary_base"]}
    if local != full:
        raise UnsupportedError(f"a rope scaling of its own for {SLIDING}")
    return full


def _write_gemma_rope(model: ModelConfig) -> Values:
    full = local = _write_rope(model)["rope_parameters"]
    if model.window_rotary_base:
        local = {"rope_type": "default", "rope_theta": float(model.window_rotary_base)}
    elif not any(model.windowed_layers):
        local = {"rope_type": "default", "rope_theta": full["rope_theta"]}
    parameters = {FULL: full, SLIDING: local}
    return {
        "rope_parameters": parameters,
        **older_rope_keys(parameters),
        # Gemma builds a window's mask even where no layer uses it.
        "sliding_window": _write_window(model)["sliding_window"] or model.max_positions,
    }


def _write_olmo2_rope(model: ModelConfig) -> Values:
    """For OLMo-2, transformers 4 takes linear scaling alone, and only in its oldest spelling."""
    values, factor = _write_rope(model), model.rotary_seq_len_interpolation_factor
    is_linear = model.rope_scalings == ["linear"]
    return values | {"rope_scaling": {"type": "linear", "factor": factor}} if is_linear else values


def _write_nemotron_rope(model: ModelConfig) -> Values:
    """For Nemotron, transformers 4 ignores a scaling. Without a base it stops, as it should."""
    values = _write_rope(model)
    return values | {"rope_theta": None, "rope_scaling": None} if model.rope_scalings else values


ROPE = Setting(_read_rope, _write_rope)
OLMO2_ROPE = Setting(_read_rope, _write_olmo2_rope)
NEMOTRON_ROPE = Setting(_read_rope, _write_nemotron_rope)
GEMMA_ROPE = Setting(_read_gemma_rope, _write_gemma_rope)
GEMMA_SCALES = Setting(
    lambda config: {
        "embedding_multiplier": config["hidden_size"] ** 0.5,
        "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
    },
    lambda model: {"query_pre_attn_scalar": round(max(model.attention_scale, 1e-9) ** -2) or 1},
)
