"""The transformers architecture that computes exactly what a megasel model computes."""

from dataclasses import dataclass, replace
from typing import Any

from megasel.config.model import ModelConfig
from megasel.errors import UserError
from megasel.huggingface import names


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    naming: names.Naming
    # The model as this architecture stores it. It may have more biases (zeros), more key-value
    # heads (copies), and gains that are centred differently.
    model: ModelConfig
    # Its own keys of config.json.
    settings: dict[str, Any]

    def config(self, vocab_size: int, dtype_name: str) -> dict[str, Any]:
        return {
            "architectures": [self.class_name],
            "model_type": self.model_type,
            "vocab_size": vocab_size,
            "tie_word_embeddings": self.model.tied_embeddings,
            # transformers 5 renamed this key, and other readers know only the old name.
            "dtype": dtype_name,
            "torch_dtype": dtype_name,
            **self.settings,
        }


def choose_architecture(model: ModelConfig, may_be_qwen2: bool) -> Architecture:
    """transformers gives a qwen2 model Qwen2's tokenizer, whatever the folder says."""
    model = replace(model, apply_layernorm_1p=False)
    is_rms = model.normalization == "RMSNorm"
    if not model.rotary_size:
        return _gpt2(model)
    if model.swiglu:
        return _llama_family(model, may_be_qwen2) if is_rms else _stablelm(model)
    return _arcee(model) if is_rms else _starcoder2_or_nemotron(model)


def _gpt2(model: ModelConfig) -> Architecture:
    unusual = ["--normalization RMSNorm"] * (model.normalization == "RMSNorm")
    unusual += ["--swiglu"] * model.swiglu + _unusual_head_size(model)
    _refuse("learned positions", unusual)
    settings = {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_attention_heads,
        "n_inner": model.ffn_size,
        "n_positions": model.max_positions,
        "layer_norm_epsilon": model.norm_epsilon,
        "activation_function": "gelu_new" if model.tanh_gelu else "gelu",
        "embd_pdrop": model.hidden_dropout,
        "resid_pdrop": model.hidden_dropout,
        "attn_pdrop": model.attention_dropout,
    }
    stored = replace(model, disable_bias_linear=False, group_query_attention=False)
    return Architecture("gpt2", "GPT2LMHeadModel", names.GPT2, stored, settings)


def _llama_family(model: ModelConfig, may_be_qwen2: bool) -> Architecture:
    settings = _rotary_settings(model) | {"rms_norm_eps": model.norm_epsilon}
    unwindowed = settings | {"sliding_window": None}
    if partial := _partial_rotation(model):
        _refuse(f"RMSNorm, --swiglu and {partial[0]}", _biases(model))
        unwindowed["original_max_position_embeddings"] = model.max_positions
        return Architecture("phi3", "Phi3ForCausalLM", names.PHI3, model, unwindowed)
    if model.disable_bias_linear and model.add_qkv_bias and may_be_qwen2:
        return Architecture("qwen2", "Qwen2ForCausalLM", names.LLAMA, model, unwindowed)
    # Llama's configuration insists on this even where head_dim is given; Mistral's does not.
    if indivisible := _indivisible_width(model):
        _refuse(f"RMSNorm, --swiglu and {indivisible[0]}", _biases(model))
        return Architecture("mistral", "MistralForCausalLM", names.LLAMA, model, unwindowed)
    stored, biases = _all_biases_or_none(model)
    return Architecture("llama", "LlamaForCausalLM", names.LLAMA, stored, settings | biases)


def _arcee(model: ModelConfig) -> Architecture:
    _refuse("RMSNorm and GELU", _partial_rotation(model) + _indivisible_width(model))
    stored, biases = _all_biases_or_none(model)
    settings = _rotary_settings(model) | biases | {"rms_norm_eps": model.norm_epsilon}
    return Architecture("arcee", "ArceeForCausalLM", names.UNGATED_LLAMA, stored, settings)


def _stablelm(model: ModelConfig) -> Architecture:
    unusual = [] if model.disable_bias_linear else _biases(model)
    _refuse("LayerNorm and --swiglu", unusual + _unusual_head_size(model))
    settings = _rotary_settings(model) | {
        "layer_norm_eps": model.norm_epsilon,
        "use_qkv_bias": model.add_qkv_bias,
    }
    return Architecture("stablelm", "StableLmForCausalLM", names.LLAMA, model, settings)


def _starcoder2_or_nemotron(model: ModelConfig) -> Architecture:
    stored, biases = _all_biases_or_none(model)
    settings = _rotary_settings(model)
    if _partial_rotation(model):
        stored = replace(stored, apply_layernorm_1p=True)
        settings |= biases | {"norm_eps": model.norm_epsilon}
        naming = names.UNGATED_LLAMA
        return Architecture("nemotron", "NemotronForCausalLM", naming, stored, settings)
    settings |= {"use_bias": not stored.disable_bias_linear, "norm_epsilon": model.norm_epsilon}
    return Architecture("starcoder2", "Starcoder2ForCausalLM", names.STARCODER2, stored, settings)


def _rotary_settings(model: ModelConfig) -> dict[str, Any]:
    rope = {
        "rope_theta": float(model.rotary_base),
        "partial_rotary_factor": float(model.rotary_percent),
    }
    gelu = "gelu_pytorch_tanh" if model.tanh_gelu else "gelu"
    return {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.query_groups,
        "head_dim": model.head_size,
        "intermediate_size": model.ffn_size,
        "max_position_embeddings": model.max_positions,
        "hidden_act": "silu" if model.swiglu else gelu,
        "attention_dropout": model.attention_dropout,
        # The spelling of transformers 5, and the one before it.
        "rope_parameters": {"rope_type": "default", **rope},
        **rope,
    }


def _all_biases_or_none(model: ModelConfig) -> tuple[ModelConfig, dict[str, bool]]:
    """A QKV bias alone becomes biases everywhere, which --init-from-hf can read again."""
    on = bool(_biases(model))
    return replace(model, disable_bias_linear=not on), {"attention_bias": on, "mlp_bias": on}


def _biases(model: ModelConfig) -> list[str]:
    if not model.disable_bias_linear:
        return ["biases (no --disable-bias-linear)"]
    return ["--add-qkv-bias"] * model.add_qkv_bias


def _partial_rotation(model: ModelConfig) -> list[str]:
    return [f"--rotary-percent {model.rotary_percent}"] * (model.rotary_size < model.head_size)


def _unusual_head_size(model: ModelConfig) -> list[str]:
    is_unusual = model.head_size * model.num_attention_heads != model.hidden_size
    return [f"--kv-channels {model.head_size} (not hidden size / heads)"] * is_unusual


def _indivisible_width(model: ModelConfig) -> list[str]:
    text = f"--hidden-size {model.hidden_size} over {model.num_attention_heads} heads"
    return [text] * bool(model.hidden_size % model.num_attention_heads)


def _refuse(base: str, unusual: list[str]) -> None:
    if unusual:
        raise UserError(
            f"the model combines {base} with {' and '.join(unusual)}, and megasel "
            "knows no transformers architecture that does; to export a model, train it with one "
            "of the combinations in docs/huggingface.md"
        )
