"""A Hugging Face config.json as megasel's model flags, or the reasons why there are none.

Where a key is absent, the default is the one that transformers has for that model type.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megasel.errors import UserError, raise_problems
from megasel.huggingface.settings import Settings

LLAMA_FAMILY: dict[str, dict[str, int]] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    },
}
MODEL_TYPES = ("gpt2", *LLAMA_FAMILY)
EXACT_GELUS = ("gelu", "gelu_python")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
SILUS = ("silu", "swish")


@dataclass(frozen=True)
class Pretrained:
    model_type: str
    # The fields of ModelConfig that the model decides, with their values.
    flags: dict[str, Any]
    vocab_size: int
    max_positions: int
    # Over no more tokens than this, the model's sliding window is full attention.
    window: int | None = None


def read_pretrained(path: Path) -> Pretrained:
    settings = Settings.read(path)
    model_type = settings.text("model_type", "")
    if model_type not in MODEL_TYPES:
        found = settings.show("model_type") if model_type else "no model_type"
        raise UserError(f"{path} has {found}; give a model of type {', '.join(MODEL_TYPES)}")
    if model_type == "gpt2":
        refusals, read = _gpt2_refusals(settings), _gpt2
    else:
        refusals, read = _llama_refusals(settings, model_type), _llama
    raise_problems(
        f"{path} has {refusal}, which megasel cannot reproduce; choose a model without it"
        for refusal in (*_common_refusals(settings), *refusals)
    )
    return read(settings.with_defaults(**LLAMA_FAMILY.get(model_type, {})))


def _common_refusals(settings: Settings) -> Iterator[str]:
    if settings.values.get("quantization_config"):
        yield "quantized weights (quantization_config)"
    if any(key.startswith("AutoModel") for key in settings.table("auto_map").values):
        yield "its own model code (auto_map)"
    yield from _switches_unlike(settings, is_causal=True, add_cross_attention=False)


def _switches_unlike(settings: Settings, **usual: bool) -> Iterator[str]:
    return (settings.show(key) for key, on in usual.items() if settings.switch(key, on) != on)


def _gpt2_refusals(settings: Settings) -> Iterator[str]:
    yield from _switches_unlike(
        settings, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False
    )
    if settings.text("activation_function", "gelu_new") not in EXACT_GELUS + TANH_GELUS:
        yield settings.show("activation_function")
    if settings.values.get("pruned_heads"):
        yield settings.show("pruned_heads")


def _gpt2(settings: Settings) -> Pretrained:
    def count(key: str, alias: str, default: int) -> int:
        return settings.count(alias, settings.count(key, default))

    width, heads = count("n_embd", "hidden_size", 768), count("n_head", "num_attention_heads", 12)
    if width % heads:
        raise UserError(f"{settings.path}: n_head {heads} must divide n_embd {width}; mend it")
    positions = count("n_positions", "max_position_embeddings", 1024)
    flags = {
        "num_layers": count("n_layer", "num_hidden_layers", 12),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_query_groups": heads,
        "kv_channels": width // heads,
        "ffn_hidden_size": settings.count("n_inner", 4 * width),
        "normalization": "LayerNorm",
        "norm_epsilon": settings.number("layer_norm_epsilon", 1e-5),
        "swiglu": False,
        "openai_gelu": settings.text("activation_function", "gelu_new") in TANH_GELUS,
        "disable_bias_linear": False,
        "untie_embeddings_and_output_weights": not settings.switch("tie_word_embeddings", True),
        "position_embedding_type": "learned_absolute",
        "max_position_embeddings": positions,
    }
    if not flags["openai_gelu"]:
        flags["no_bias_gelu_fusion"] = True
    return Pretrained("gpt2", flags, settings.count("vocab_size", 50257, at_least=2), positions)


def _llama_refusals(settings: Settings, model_type: str) -> Iterator[str]:
    if settings.text("hidden_act", "silu") not in SILUS:
        yield settings.show("hidden_act")
    rope = _rope(settings)
    if (kind := rope.text("rope_type", rope.text("type", "default"))) != "default":
        yield f"rope scaling of type {kind}"
    if any(isinstance(value, dict) for value in rope.values.values()):
        yield "rope_parameters that differ by layer"
    if rope.number("partial_rotary_factor", 1) != 1:
        yield rope.show("partial_rotary_factor")
    biases = settings.switch("attention_bias", False), settings.switch("mlp_bias", False)
    if model_type == "llama" and biases[0] != biases[1]:
        yield "attention_bias without mlp_bias" if biases[0] else "mlp_bias without attention_bias"
    for layer_type in settings.items("layer_types"):
        if layer_type not in ("full_attention", "sliding_attention"):
            yield f"{layer_type} in layer_types"


def _rope(settings: Settings) -> Settings:
    """transformers 5 gathers in rope_parameters what earlier versions kept in three keys."""
    rope = settings.table("rope_scaling")
    rope = rope if rope.values else settings.table("rope_parameters")
    outer = ("rope_theta", "partial_rotary_factor")
    return rope.with_defaults(**{key: settings.values.get(key) for key in outer})


def _llama(settings: Settings) -> Pretrained:
    model_type = settings.text("model_type", "")
    defaults = LLAMA_FAMILY[model_type]
    width, heads = settings.count("hidden_size", 4096), settings.count("num_attention_heads", 32)
    layers = settings.count("num_hidden_layers", 32)
    groups = settings.count("num_key_value_heads", heads)
    if heads % groups:
        raise UserError(
            f"{settings.path}: num_key_value_heads {groups} must divide num_attention_heads "
            f"{heads}; mend it"
        )
    has_biases = model_type == "llama" and settings.switch("attention_bias", False)
    flags = {
        "num_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "kv_channels": settings.count("head_dim", width // heads),
        "ffn_hidden_size": settings.count("intermediate_size", defaults["intermediate_size"]),
        "normalization": "RMSNorm",
        "norm_epsilon": settings.number("rms_norm_eps", 1e-6),
        "swiglu": True,
        "openai_gelu": False,
        "disable_bias_linear": not has_biases,
        "untie_embeddings_and_output_weights": not settings.switch("tie_word_embeddings", False),
        "position_embedding_type": "rope",
        "rotary_base": _rope(settings).number("rope_theta", 10000),
        "rotary_percent": 1.0,
    }
    # In the other cases these two switches change nothing, so a launch script may keep them.
    if groups != heads:
        flags["group_query_attention"] = True
    if not has_biases:
        flags["add_qkv_bias"] = model_type == "qwen2"
    return Pretrained(
        model_type,
        flags,
        settings.count("vocab_size", defaults["vocab_size"], at_least=2),
        settings.count("max_position_embeddings", defaults["max_position_embeddings"]),
        _window(settings, model_type, layers),
    )


def _window(settings: Settings, model_type: str, layers: int) -> int | None:
    if model_type == "llama" or settings.values["sliding_window"] is None:
        return None
    if model_type == "qwen2":
        slides = settings.count("max_window_layers", 28, at_least=0) < layers
        if layer_types := settings.items("layer_types"):
            slides = "sliding_attention" in layer_types
        if not (slides and settings.switch("use_sliding_window", False)):
            return None
    return settings.count("sliding_window", 4096)
