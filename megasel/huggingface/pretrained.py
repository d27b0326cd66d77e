"""A Hugging Face config.json as megasel's model flags, or the reasons why there are none."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megasel.config.data import TokenizerConfig
from megasel.config.flag import flags_of
from megasel.config.model import ModelConfig
from megasel.data.tokenizers.huggingface import require, summary
from megasel.errors import UserError, raise_problems

MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2")
EXACT_GELUS = ("gelu", "gelu_python")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
SILUS = ("silu", "swish")


@dataclass(frozen=True)
class Pretrained:
    # The fields of ModelConfig that the model decides, with their values.
    flags: dict[str, Any]
    # Those for which it has a value that the user may change.
    defaults: dict[str, Any]
    vocab_size: int
    # Over no more tokens than this, the model's sliding window is full attention.
    window: int | None = None


def read_pretrained(values: dict[str, Any], origin: str) -> Pretrained:
    """`values` is the content of the config.json that `origin` names."""
    model_type = values.get("model_type")
    if model_type not in MODEL_TYPES:
        found = f"model_type {model_type}" if model_type else "no model_type"
        raise UserError(f"{origin} has {found}; give a model of type {', '.join(MODEL_TYPES)}")
    if isinstance(layers := values.get("num_hidden_layers"), int):
        _check_ranges({"num_layers": layers}, origin)  # transformers would make a list that long.
    transformers = require("transformers", "--init-from-hf")
    refusals, read = (_gpt2_refusals, _gpt2) if model_type == "gpt2" else (_llama_refusals, _llama)
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
        raise_problems(
            f"{origin} has {refusal}, which megasel cannot reproduce; choose a model without it"
            for refusal in (*_common_refusals(config), *refusals(config))
        )
        pretrained = read(config)
    except UserError:
        raise
    except Exception as error:  # transformers raises nothing narrower.
        raise UserError(f"{origin} is not valid ({summary(error)}); mend it") from None
    _check_ranges(
        pretrained.defaults | pretrained.flags | {"vocab_size": config.vocab_size}, origin
    )
    return pretrained


def _check_ranges(values: dict[str, Any], origin: str) -> None:
    for flag in (*flags_of(ModelConfig), *flags_of(TokenizerConfig)):
        try:
            if flag.field in values:
                flag.convert([str(values[flag.field])])
        except ValueError as error:
            shown = f"{flag.name} {values[flag.field]!r:.60}"
            raise UserError(f"{origin} implies {shown}, which {error}; mend it") from None


def _common_refusals(config: Any) -> Iterator[str]:
    if getattr(config, "quantization_config", None):
        yield "quantized weights (quantization_config)"
    if any(key.startswith("AutoModel") for key in getattr(config, "auto_map", None) or ()):
        yield "its own model code (auto_map)"
    yield from _unlike(config, is_causal=[True], add_cross_attention=[False], pruned_heads=[{}])


def _unlike(config: Any, **allowed: Any) -> Iterator[str]:
    for key, values in allowed.items():
        if (value := getattr(config, key, None)) not in (None, *values):
            yield f"{key} {value!r:.60}"


def _gpt2_refusals(config: Any) -> Iterator[str]:
    yield from _unlike(
        config,
        scale_attn_weights=[True],
        scale_attn_by_inverse_layer_idx=[False],
        activation_function=EXACT_GELUS + TANH_GELUS,
    )


def _gpt2(config: Any) -> Pretrained:
    width, heads = config.n_embd, config.n_head
    if not heads or width % heads:
        raise ValueError(f"n_head {heads} must divide n_embd {width}")
    flags = {
        "num_layers": config.n_layer,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_query_groups": heads,
        "kv_channels": width // heads,
        "ffn_hidden_size": 4 * width if config.n_inner is None else config.n_inner,
        "normalization": "LayerNorm",
        "norm_epsilon": float(config.layer_norm_epsilon),
        "swiglu": False,
        "openai_gelu": config.activation_function in TANH_GELUS,
        "disable_bias_linear": False,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "position_embedding_type": "learned_absolute",
        "max_position_embeddings": config.n_positions,
    }
    if not flags["openai_gelu"]:
        flags["no_bias_gelu_fusion"] = True
    defaults = {"hidden_dropout": config.resid_pdrop, "attention_dropout": config.attn_pdrop}
    return Pretrained(flags, defaults, config.vocab_size)


def _llama_refusals(config: Any) -> Iterator[str]:
    yield from _unlike(config, hidden_act=SILUS)
    rope = config.rope_parameters
    if (kind := rope.get("rope_type", "default")) != "default":
        yield f"rope scaling of type {kind}"
    if any(isinstance(value, dict) for value in rope.values()):
        yield "rope_parameters that differ by layer"
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        yield f"partial_rotary_factor {share}"
    if config.model_type == "llama" and config.attention_bias != config.mlp_bias:
        names = ("mlp_bias", "attention_bias")
        yield " without ".join(names if config.mlp_bias else names[::-1])
    for layer_type in getattr(config, "layer_types", None) or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            yield f"{layer_type} in layer_types"


def _llama(config: Any) -> Pretrained:
    width, heads = config.hidden_size, config.num_attention_heads
    groups = config.num_key_value_heads
    if not groups or heads % groups:
        raise ValueError(f"num_key_value_heads {groups} must divide num_attention_heads {heads}")
    has_biases = config.model_type == "llama" and config.attention_bias
    flags = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "kv_channels": getattr(config, "head_dim", None) or width // heads,
        "ffn_hidden_size": config.intermediate_size,
        "normalization": "RMSNorm",
        "norm_epsilon": float(config.rms_norm_eps),
        "swiglu": True,
        "openai_gelu": False,
        "disable_bias_linear": not has_biases,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": float(config.rope_parameters["rope_theta"]),
        "rotary_percent": 1.0,
    }
    # In the other cases these two switches change nothing, so a launch script may keep them.
    if groups != heads:
        flags["group_query_attention"] = True
    if not has_biases:
        flags["add_qkv_bias"] = config.model_type == "qwen2"
    slides = config.model_type == "mistral" or (
        config.model_type == "qwen2" and "sliding_attention" in config.layer_types
    )
    window, positions = config.sliding_window if slides else None, config.max_position_embeddings
    defaults = {
        "hidden_dropout": 0.0,
        "attention_dropout": config.attention_dropout or 0.0,
        # Rotary positions have no weights, so their limit is the user's to move.
        "max_position_embeddings": min(positions, window or positions),
    }
    return Pretrained(flags, defaults, config.vocab_size, window)
