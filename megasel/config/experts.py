"""The checks that the flags of a mixture of experts go together, and that a layout divides it."""

from collections.abc import Iterator

from megasel.config.model import EXPERT_FIELDS, ModelConfig
from megasel.config.parallel import ParallelConfig
from megasel.config.training import LossConfig

UNSUPPORTED_BALANCING = ("sinkhorn", "quantile_balancing")
# A dense model accepts any value of these. An --expert-model-parallel-size above 1 is refused.
FIELDS_THAT_NEED_EXPERTS = (
    *EXPERT_FIELDS,
    "moe_router_load_balancing_type",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_router_bias_update_rate",
    "moe_per_layer_logging",
    "moe_layer_recompute",
    "expert_tensor_parallel_size",
)


def expert_problems(
    model: ModelConfig, loss: LossConfig, parallel: ParallelConfig, world_size: int
) -> Iterator[str]:
    """Yield every problem of the flags for experts."""
    if not model.num_experts:
        if parallel.ep > 1:
            yield f"--expert-model-parallel-size {parallel.ep} needs --num-experts"
        return
    if not any(model.expert_layers):
        yield "--moe-layer-freq gives no layer experts; change it, or drop --num-experts"
    if model.moe_shared_expert_gate and not model.moe_shared_expert_intermediate_size:
        yield "--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size"
    yield from _router_problems(model)
    yield from _group_problems(model)
    yield from _balancing_problems(loss)
    yield from _layout_problems(model, parallel, world_size)


def _router_problems(model: ModelConfig) -> Iterator[str]:
    topk = model.moe_router_topk
    if topk > model.num_experts:
        yield f"--moe-router-topk {topk} is more than --num-experts {model.num_experts}; lower it"
    if topk == 1 and model.softmax_follows_topk:
        yield (
            "with --moe-router-topk 1, a softmax over the chosen expert is always 1, and the "
            "router would not learn; add --moe-router-pre-softmax"
        )
    if model.moe_router_enable_expert_bias and model.moe_router_score_function == "softmax":
        yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"


def _group_problems(model: ModelConfig) -> Iterator[str]:
    groups = model.moe_router_num_groups
    chosen = model.moe_router_group_topk
    topk = model.moe_router_topk
    if not (groups and chosen):
        # As in Megatron, a number of groups alone limits nothing.
        if chosen:
            yield "--moe-router-group-topk needs --moe-router-num-groups"
    elif model.num_experts % groups:
        yield f"--moe-router-num-groups {groups} must divide --num-experts {model.num_experts}"
    elif chosen > min(groups, topk):
        yield (
            f"--moe-router-group-topk {chosen} must not be more than --moe-router-num-groups "
            f"{groups} or --moe-router-topk {topk}"
        )
    elif chosen * (model.num_experts // groups) < topk:
        yield (
            f"--moe-router-group-topk {chosen} leaves fewer experts than --moe-router-topk {topk}; "
            "choose more groups"
        )


def _balancing_problems(loss: LossConfig) -> Iterator[str]:
    types = loss.moe_router_load_balancing_type
    for name in types:
        if name in UNSUPPORTED_BALANCING:
            yield (
                f"--moe-router-load-balancing-type {name}: megasel does not support it; take "
                "seq_aux_loss, or --moe-router-enable-expert-bias"
            )
    if len(set(types)) < len(types):
        yield "--moe-router-load-balancing-type names a loss twice; keep one"
    if len(loss.moe_aux_loss_coeff) != len(types):
        yield (
            "--moe-aux-loss-coeff needs one number for each --moe-router-load-balancing-type: "
            f"{' '.join(types)}"
        )


def _layout_problems(model: ModelConfig, parallel: ParallelConfig, ranks: int) -> Iterator[str]:
    ep_flag = f"--expert-model-parallel-size {parallel.ep}"
    if model.num_experts % parallel.ep:
        yield f"{ep_flag} must divide --num-experts {model.num_experts}"
    if parallel.tp > 1 and not parallel.sequence_parallel:
        yield "experts with --tensor-model-parallel-size above 1 need --sequence-parallel; add it"
    if parallel.etp not in (1, parallel.tp):
        yield (
            f"--expert-tensor-parallel-size {parallel.etp} must be 1, or equal to "
            f"--tensor-model-parallel-size {parallel.tp}"
        )
        return
    if model.expert_size % parallel.etp:
        yield (
            f"--moe-ffn-hidden-size {model.expert_size} is not a multiple of "
            f"--expert-tensor-parallel-size {parallel.etp}; set that to 1"
        )
    stage_ranks = ranks // parallel.pp
    if ranks % parallel.model_ranks == 0 and stage_ranks % parallel.expert_ranks:
        slices = f" x --expert-tensor-parallel-size {parallel.etp}" if parallel.etp > 1 else ""
        yield (
            f"{ep_flag}{slices} must divide the ranks of a pipeline stage, which are "
            f"{stage_ranks}; change it or the number of ranks (torchrun --nproc-per-node)"
        )
