"""The transformers architectures that megasel knows. Import and export read the same entries."""

from dataclasses import dataclass, field, replace

from megasel.config.model import ModelConfig
from megasel.huggingface import names
from megasel.huggingface.expert_settings import (
    DENSE_LAYERS,
    EXPERT_COUNT,
    EXPERT_SIZE,
    GATED_SHARED_EXPERT,
    LOCAL_EXPERT_COUNT,
    NORM_TOPK_PROB,
    TOP_K,
)
from megasel.huggingface.hub import JsonObject
from megasel.huggingface.settings import (
    ATTENTION_AND_MLP_BIAS,
    ATTENTION_BIAS,
    GEMMA_ROPE,
    GEMMA_SCALES,
    NEMOTRON_ROPE,
    OLMO2_ROPE,
    QWEN2_MOE_ROPE,
    ROPE,
    ROPE_BY_LAYER,
    SWITCHED_WINDOW,
    TIED_EMBEDDINGS,
    USE_BIAS,
    WINDOW,
    WINDOW_BY_LAYER,
    ModelFields,
    Setting,
    activation,
    plain_keys,
)


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers."""

    model_type: str
    class_name: str
    naming: names.Naming
    # The flags that all of the family's models have.
    flags: ModelFields
    # The keys of config.json that give the other flags. Every family also has `TIED_EMBEDDINGS`.
    settings: tuple[Setting, ...]
    # Keys that change the result and have no flag, each with the one value that import accepts.
    required_values: JsonObject = field(default_factory=dict)
    # Whether transformers insists that the number of heads divides the hidden size.
    heads_must_divide_width: bool = False
    # Whether transformers gives the input embedding of pad_token_id no gradient.
    has_padding_idx: bool = True

    @property
    def has_experts(self) -> bool:
        return self.naming.experts is not None

    def read(self, config: JsonObject) -> ModelFields:
        """Return the model flags for a config.json in which every default is filled in."""
        fields = dict(self.flags)
        for setting in (TIED_EMBEDDINGS, *self.settings):
            fields |= setting.read(config)
        return fields

    def write(self, model: ModelConfig) -> JsonObject:
        """Return the keys of config.json for this family's nearest model to `model`."""
        config: JsonObject = {}
        for setting in (TIED_EMBEDDINGS, *self.settings):
            config |= setting.write(model)
        return config


def model_with_explicit_sizes(fields: ModelFields) -> ModelConfig:
    """Build a model whose sizes are all spelled out, so that no other flag can move them."""
    model = ModelConfig(**fields)
    groups = fields.get("num_query_groups", model.num_attention_heads)
    return replace(
        model,
        kv_channels=model.head_size,
        ffn_hidden_size=model.ffn_size,
        num_query_groups=groups,
        group_query_attention=groups != model.num_attention_heads,
    )


ROTARY_FLAGS = {
    "position_embedding_type": "rope",
    "disable_bias_linear": True,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
LLAMA_FLAGS = ROTARY_FLAGS | {"normalization": "RMSNorm"}

SIZES = plain_keys(
    num_hidden_layers="num_layers",
    hidden_size="hidden_size",
    num_attention_heads="num_attention_heads",
    num_key_value_heads="num_query_groups",
    intermediate_size="ffn_hidden_size",
    max_position_embeddings="max_position_embeddings",
    attention_dropout="attention_dropout",
)
GPT2_SIZES = plain_keys(
    n_layer="num_layers",
    n_embd="hidden_size",
    n_head="num_attention_heads",
    n_inner="ffn_hidden_size",
    n_positions="max_position_embeddings",
    layer_norm_epsilon="norm_epsilon",
    embd_pdrop="hidden_dropout",
    resid_pdrop="hidden_dropout",
    attn_pdrop="attention_dropout",
)
HEAD_DIM = plain_keys(head_dim="kv_channels")
RMS_EPSILON = plain_keys(rms_norm_eps="norm_epsilon")
PARTIAL_ROTARY = plain_keys(partial_rotary_factor="rotary_percent")
GATED_MLP = activation("hidden_act", gated=True)
UNGATED_MLP = activation("hidden_act", gated=False)
LLAMA_SETTINGS = (SIZES, HEAD_DIM, RMS_EPSILON, GATED_MLP, ROPE)
QWEN_EXPERTS = (EXPERT_COUNT, TOP_K, EXPERT_SIZE, NORM_TOPK_PROB, DENSE_LAYERS)

# If several families compute a model equally well, an export takes the first.
IMPORTABLE_FAMILIES = (
    Family(
        model_type="gpt2",
        class_name="GPT2LMHeadModel",
        naming=names.GPT2,
        flags={},
        settings=(GPT2_SIZES, activation("activation_function", gated=False, tanh_name="gelu_new")),
        required_values={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        heads_must_divide_width=True,
        has_padding_idx=False,
    ),
    Family(
        model_type="llama",
        class_name="LlamaForCausalLM",
        naming=names.LLAMA,
        flags=LLAMA_FLAGS,
        settings=(*LLAMA_SETTINGS, ATTENTION_AND_MLP_BIAS),
        heads_must_divide_width=True,
    ),
    Family(
        model_type="mistral",
        class_name="MistralForCausalLM",
        naming=names.LLAMA,
        flags=LLAMA_FLAGS,
        settings=(*LLAMA_SETTINGS, WINDOW),
    ),
    Family(
        model_type="ministral",
        class_name="MinistralForCausalLM",
        naming=names.LLAMA,
        flags=LLAMA_FLAGS,
        settings=(*LLAMA_SETTINGS, WINDOW_BY_LAYER),
    ),
    Family(
        model_type="qwen2",
        class_name="Qwen2ForCausalLM",
        naming=names.LLAMA,
        flags=LLAMA_FLAGS | {"add_qkv_bias": True},
        settings=(*LLAMA_SETTINGS, WINDOW_BY_LAYER),
    ),
    Family(
        model_type="qwen3",
        class_name="Qwen3ForCausalLM",
        naming=names.LLAMA,
        flags=LLAMA_FLAGS | {"qk_layernorm": True},
        settings=(*LLAMA_SETTINGS, ATTENTION_BIAS, WINDOW_BY_LAYER),
    ),
    Family(
        model_type="olmo2",
        class_name="Olmo2ForCausalLM",
        naming=names.OLMO2,
        flags={
            **LLAMA_FLAGS,
            "norm_placement": "post",
            "qk_layernorm": True,
            "qk_layernorm_scope": "projection",
        },
        settings=(SIZES, HEAD_DIM, RMS_EPSILON, GATED_MLP, ATTENTION_BIAS, OLMO2_ROPE),
    ),
    Family(
        model_type="gemma3_text",
        class_name="Gemma3ForCausalLM",
        naming=names.GEMMA3,
        flags={
            **LLAMA_FLAGS,
            "norm_placement": "sandwich",
            "qk_layernorm": True,
            "apply_layernorm_1p": True,
        },
        settings=(
            SIZES,
            HEAD_DIM,
            RMS_EPSILON,
            activation("hidden_activation", gated=True),
            ATTENTION_BIAS,
            WINDOW_BY_LAYER,
            GEMMA_ROPE,
            GEMMA_SCALES,
        ),
        required_values={
            "use_bidirectional_attention": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        },
        heads_must_divide_width=True,
    ),
    Family(
        model_type="smollm3",
        class_name="SmolLM3ForCausalLM",
        naming=names.LLAMA,
        flags=LLAMA_FLAGS,
        settings=(*LLAMA_SETTINGS, ATTENTION_AND_MLP_BIAS, WINDOW_BY_LAYER, ROPE_BY_LAYER),
    ),
    Family(
        model_type="mixtral",
        class_name="MixtralForCausalLM",
        naming=names.MIXTRAL,
        flags=LLAMA_FLAGS,
        settings=(*LLAMA_SETTINGS, WINDOW, LOCAL_EXPERT_COUNT, TOP_K),
        required_values={"router_jitter_noise": 0},
    ),
    Family(
        model_type="qwen2_moe",
        class_name="Qwen2MoeForCausalLM",
        naming=names.QWEN_MOE,
        flags=LLAMA_FLAGS,
        settings=(
            SIZES,
            HEAD_DIM,
            RMS_EPSILON,
            GATED_MLP,
            QWEN2_MOE_ROPE,
            plain_keys(qkv_bias="add_qkv_bias"),
            WINDOW_BY_LAYER,
            *QWEN_EXPERTS,
            GATED_SHARED_EXPERT,
        ),
    ),
    Family(
        model_type="qwen3_moe",
        class_name="Qwen3MoeForCausalLM",
        naming=names.QWEN_MOE,
        flags=LLAMA_FLAGS | {"qk_layernorm": True},
        settings=(
            *LLAMA_SETTINGS,
            ATTENTION_BIAS,
            SWITCHED_WINDOW,
            # transformers 5 has this key for the number of experts, and transformers 4 the other.
            LOCAL_EXPERT_COUNT,
            *QWEN_EXPERTS,
        ),
    ),
    Family(
        model_type="olmoe",
        class_name="OlmoeForCausalLM",
        naming=names.QWEN_MOE,
        flags=LLAMA_FLAGS | {"qk_layernorm": True, "qk_layernorm_scope": "projection"},
        # Its norms of queries and keys fit only heads that divide the width, so it has no HEAD_DIM.
        settings=(
            SIZES,
            RMS_EPSILON,
            GATED_MLP,
            ROPE,
            ATTENTION_BIAS,
            EXPERT_COUNT,
            TOP_K,
            NORM_TOPK_PROB,
        ),
        required_values={"clip_qkv": None},
        heads_must_divide_width=True,
    ),
)
# These have further keys that change the result. Importing them would need those keys in their
# `required_values`.
EXPORT_ONLY_FAMILIES = (
    Family(
        model_type="phi3",
        class_name="Phi3ForCausalLM",
        naming=names.PHI3,
        flags=LLAMA_FLAGS,
        settings=(
            SIZES,
            HEAD_DIM,
            RMS_EPSILON,
            GATED_MLP,
            PARTIAL_ROTARY,
            WINDOW,
            # Phi-3 has none of megasel's rope scalings, so it does not take `ROPE`.
            plain_keys(rope_theta="rotary_base"),
            plain_keys(original_max_position_embeddings="max_position_embeddings"),
        ),
    ),
    Family(
        model_type="arcee",
        class_name="ArceeForCausalLM",
        naming=names.UNGATED_LLAMA,
        flags=LLAMA_FLAGS,
        settings=(SIZES, HEAD_DIM, RMS_EPSILON, UNGATED_MLP, ROPE, ATTENTION_AND_MLP_BIAS),
        heads_must_divide_width=True,
    ),
    Family(
        model_type="stablelm",
        class_name="StableLmForCausalLM",
        naming=names.LLAMA,
        flags=ROTARY_FLAGS,
        settings=(
            SIZES,
            GATED_MLP,
            ROPE,
            PARTIAL_ROTARY,
            plain_keys(layer_norm_eps="norm_epsilon", use_qkv_bias="add_qkv_bias"),
        ),
        heads_must_divide_width=True,
    ),
    Family(
        model_type="starcoder2",
        class_name="Starcoder2ForCausalLM",
        naming=names.STARCODER2,
        flags=ROTARY_FLAGS,
        settings=(
            SIZES,
            HEAD_DIM,
            UNGATED_MLP,
            ROPE,
            WINDOW,
            USE_BIAS,
            plain_keys(norm_epsilon="norm_epsilon"),
        ),
    ),
    Family(
        model_type="nemotron",
        class_name="NemotronForCausalLM",
        naming=names.UNGATED_LLAMA,
        flags=ROTARY_FLAGS | {"apply_layernorm_1p": True},
        settings=(
            SIZES,
            HEAD_DIM,
            UNGATED_MLP,
            NEMOTRON_ROPE,
            PARTIAL_ROTARY,
            ATTENTION_AND_MLP_BIAS,
            plain_keys(norm_eps="norm_epsilon"),
        ),
    ),
)
