"""The settings of a config.json that describe a mixture of experts. See `settings`."""

from megasel.config.model import ModelConfig, format_layer_pattern
from megasel.huggingface.equivalence import normal_form
from megasel.huggingface.hub import JsonObject
from megasel.huggingface.settings import ModelFields, Setting, plain_keys

EXPERT_COUNT = plain_keys(num_experts="num_experts")
LOCAL_EXPERT_COUNT = plain_keys(num_local_experts="num_experts")
TOP_K = plain_keys(num_experts_per_tok="moe_router_topk")
# Without this setting, the experts have the width `intermediate_size`.
EXPERT_SIZE = plain_keys(moe_intermediate_size="moe_ffn_hidden_size")


def _read_norm_topk_prob(config: JsonObject) -> ModelFields:
    # Rescaling the chosen probabilities to a sum of 1 equals a softmax over only the chosen logits.
    return {"moe_router_pre_softmax": not config["norm_topk_prob"]}


def _write_norm_topk_prob(model: ModelConfig) -> JsonObject:
    return {"norm_topk_prob": not normal_form(model).get("moe_router_pre_softmax")}


def _read_shared_expert(config: JsonObject) -> ModelFields:
    return {
        "moe_shared_expert_intermediate_size": config["shared_expert_intermediate_size"],
        "moe_shared_expert_gate": True,
    }


def _write_shared_expert(model: ModelConfig) -> JsonObject:
    # The family always has a shared expert, so the nearest model to one without it has one too.
    size = model.moe_shared_expert_intermediate_size or model.expert_size
    return {"shared_expert_intermediate_size": size}


def _read_dense_layers(config: JsonObject) -> ModelFields:
    step = config["decoder_sparse_step"]
    if step < 1:
        raise ValueError(f"decoder_sparse_step is {step}")
    # Unlike --moe-layer-freq, the step gives experts to the last layer of each period.
    has_experts = [
        (index + 1) % step == 0 and index not in config["mlp_only_layers"]
        for index in range(config["num_hidden_layers"])
    ]
    if not any(has_experts):
        return {"num_experts": 0}
    return {} if all(has_experts) else {"moe_layer_freq": format_layer_pattern(has_experts)}


def _write_dense_layers(model: ModelConfig) -> JsonObject:
    dense = [index for index, has_experts in enumerate(model.expert_layers) if not has_experts]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


NORM_TOPK_PROB = Setting(_read_norm_topk_prob, _write_norm_topk_prob)
GATED_SHARED_EXPERT = Setting(_read_shared_expert, _write_shared_expert)
# A family lists this after the number of experts, which it sets to 0 if every layer is dense.
DENSE_LAYERS = Setting(_read_dense_layers, _write_dense_layers)
