"""The work that a token takes: its FLOPs, which give MFU, and the parameters that it skips."""

from megasel.config.model import ModelConfig


def flops_per_sample(model: ModelConfig, vocab_size: int) -> int:
    """Count the matmuls of both passes, with half of attention's square, as Megatron does.

    Recomputed work, the vocabulary's padding and the keys beyond a sliding window do not count.
    Neither do routers, nor the experts that a token does not choose.
    """
    length = model.seq_length
    query_width, key_width, value_width = model.qkv_widths
    # Each of these matrices has the hidden size as its other dimension.
    attention_rows = 2 * query_width + key_width + value_width
    expert_layers = sum(model.expert_layers)
    shared_width = model.moe_shared_expert_intermediate_size or 0
    expert_width = model.moe_router_topk * model.expert_size + shared_width
    mlp_widths = expert_layers * expert_width + (model.num_layers - expert_layers) * model.ffn_size
    mlp_rows = (3 if model.gated else 2) * mlp_widths
    weights = model.hidden_size * (model.num_layers * attention_rows + mlp_rows + vocab_size)

    beyond_window = 0 if model.window is None else length - 1 - model.window
    query_key_pairs = model.num_layers * length**2 - sum(model.windowed_layers) * beyond_window**2
    # A multiply-add is two FLOPs, and backward takes twice as many as forward.
    return 6 * (length * weights + query_key_pairs * query_width)


def unchosen_parameters(model: ModelConfig) -> int:
    """Count the parameters of the experts that a token does not choose, in all layers."""
    first_rows = (2 if model.gated else 1) * model.expert_size
    per_expert = (first_rows + model.expert_size) * model.hidden_size
    if not model.disable_bias_linear:
        per_expert += first_rows + model.hidden_size
    return sum(model.expert_layers) * (model.num_experts - model.moe_router_topk) * per_expert
