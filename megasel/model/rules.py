"""The fixed recompute rules, as plans over this model's ops."""

from collections.abc import Sequence

from megasel.config.recompute import RecomputeConfig
from megasel.recompute.plan import LayerPlan

NORMS = ("attn.norm", "mlp.norm")
SHARED_EXPERT = ("shared.fc1", "shared.act", "shared.fc2", "shared.pieces", "shared.bias")
# The ops that each of Megatron's --recompute-modules stands for.
MODULES = {
    # Megatron keeps attention's inputs and output. Fused attention is a single op, so it has
    # nothing in between to recompute.
    "core_attn": ("attn.scores", "attn.softmax", "attn.weights_mask", "attn.dropout"),
    "mlp": ("mlp.fc1", "mlp.act"),
    "layernorm": NORMS,
    # Unlike Megatron, this keeps the router's choices.
    "moe": ("moe.router", "moe.weights", "moe.send_weights", "moe.fc1", "moe.act", *SHARED_EXPERT),
    "moe_act": ("moe.act",),
    "shared_experts": SHARED_EXPERT,
}
KEPT_BY_SAVE_ATTENTION = ("attn.softmax", "attn.weights_mask", "attn.mask", "mlp.mask")


def rule_plan(recompute: RecomputeConfig, ops: Sequence[str]) -> LayerPlan:
    """Return the plan of --recompute-policy or --recompute-modules for a layer with these ops."""
    if recompute.recompute_policy:
        # The last op's output is the next layer's input. The norms keep their statistics.
        recomputed = set(ops[:-1]).difference(KEPT_BY_SAVE_ATTENTION)
        return LayerPlan.of(recomputed, set(NORMS).intersection(ops))
    listed = {op for module in recompute.recompute_modules for op in MODULES[module]}
    return LayerPlan.of(listed.intersection(ops))
