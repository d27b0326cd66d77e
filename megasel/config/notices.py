"""Telling a user about flags that have no effect, and about flags that were filled in.

A flag that describes a part which the model does not have stops the run, since the user expects
another model. Any other flag without an effect only gets a notice.
"""

from collections.abc import Iterator, Sequence

from megasel.config import megatron
from megasel.config.checkpoint import ExitConfig
from megasel.config.data import CHAT_FIELDS, TEXT_FIELDS
from megasel.config.experts import FIELDS_THAT_NEED_EXPERTS
from megasel.config.flag import as_typed, flag_name
from megasel.config.logs import ProfileConfig, WandbConfig
from megasel.config.model import EXPERT_FIELDS, ROTARY_POSITIONS, ModelConfig
from megasel.config.run import Config

# Megatron's scripts give these even for learned positions or a dense model, and Megatron ignores
# them then too.
_TOLERATED_FIELDS = ("rotary_base", "rotary_percent", *EXPERT_FIELDS)
# The values that ask for nothing. They are the defaults, but for the rope scaling factor.
_NEUTRAL_VALUES = vars(ModelConfig()) | {"rope_scaling_factor": 1.0}


def inactive_flag_problems(config: Config) -> Iterator[str]:
    """Refuse flags that describe a part which the model does not have."""
    for fields, needed in config.model.inactive_fields():
        remedy = "--position-embedding-type rope" if needed == ROTARY_POSITIONS else needed
        for field in fields:
            if field not in config.given or field in _TOLERATED_FIELDS:
                continue
            if getattr(config.model, field) != _NEUTRAL_VALUES[field]:
                yield (
                    f"{flag_name(field)} needs {remedy} to take effect; add that, or drop the flag"
                )


def flag_notices(config: Config) -> Iterator[str]:
    """Yield the notices about flags that a run prints when it starts."""
    if config.inherited_model_fields:
        values = vars(config.model) | vars(config.tokenizer)
        flags = " ".join(as_typed(field, values[field]) for field in config.inherited_model_fields)
        yield f"from the checkpoint: {flags}"
    if config.ignored_flags:
        yield megatron.ignored_notice(config.ignored_flags)
    yield from _parallel_notices(config)
    yield from _recompute_notices(config)
    yield from _batch_size_notices(config)
    yield from _gradient_precision_notices(config)
    yield from _model_notices(config)
    yield from _expert_notices(config)
    yield from _chat_notices(config)
    if not config.precision.bf16:
        yield from _no_effect(config, ["disable_bf16_reduced_precision_matmul"], without="--bf16")
    yield from _learning_rate_notices(config)
    if not config.wandb.wandb_project:
        yield from _no_effect(config, WandbConfig.DEPENDENT_FIELDS, without="--wandb-project")
    if not config.profile.profile:
        yield from _no_effect(config, ProfileConfig.DEPENDENT_FIELDS, without="--profile")
    yield from _saving_notices(config)
    yield from _loading_notices(config)


def _no_effect(config: Config, fields: Sequence[str], without: str) -> Iterator[str]:
    """Yield a notice for each of `fields` that the user gave."""
    for field in fields:
        if field in config.given:
            yield f"{flag_name(field)} has no effect without {without}"


def _parallel_notices(config: Config) -> Iterator[str]:
    parallel = config.parallel
    if parallel.sequence_parallel and parallel.tp == 1:
        yield "--sequence-parallel is off: it needs --tensor-model-parallel-size 2 or more"
    if parallel.pp == 1:
        yield from _no_effect(config, parallel.stage_fields, without="a pipeline")
        if parallel.pipeline_schedule != "1f1b":
            yield from _no_effect(config, ["pipeline_schedule"], without="a pipeline")
    if not config.has_replicas:
        if parallel.use_distributed_optimizer:
            yield "--use-distributed-optimizer has nothing to divide with one data-parallel rank"
        if parallel.data_parallel_sharding_strategy != "no_shard":
            fields = ["data_parallel_sharding_strategy"]
            yield from _no_effect(config, fields, without="data or context ranks")


def _recompute_notices(config: Config) -> Iterator[str]:
    modules = config.recompute.recompute_modules
    for module, part in _absent_modules(config.model).items():
        if module in modules:
            yield f"--recompute-modules {module} saves nothing without {part}"
    is_chunked = config.parallel.mlp_chunks_for_training > 1
    if "mlp" in modules and config.model.has_dense_layers and is_chunked:
        yield "--recompute-modules mlp saves nothing with --mlp-chunks-for-training"
    if "core_attn" in modules and config.model.fused_attention:
        yield "--recompute-modules core_attn saves nothing with fused attention"
    if "layernorm" in modules and config.model.norm_placement == "post":
        yield "--recompute-modules layernorm saves nothing with --norm-placement post"
    if config.recompute.recompute_verify and config.recompute.mode == "none":
        yield "--recompute-verify has nothing to check: nothing is recomputed"


def _absent_modules(model: ModelConfig) -> dict[str, str]:
    """Return the --recompute-modules that the model lacks, each with what it would need."""
    absent = {}
    if not model.num_experts:
        absent["moe"] = absent["moe_act"] = "--num-experts"
    if not model.moe_shared_expert_intermediate_size:
        absent["shared_experts"] = "a shared expert"
    if not model.has_dense_layers:
        absent["mlp"] = "a dense layer"
    return absent


def _batch_size_notices(config: Config) -> Iterator[str]:
    problems = config.batch_size_problems()
    if problems:
        yield (
            "these flags cannot start a new run, and can only resume one that is past the batch "
            f"size that fails: {problems[-1]}"
        )


def _gradient_precision_notices(config: Config) -> Iterator[str]:
    precision = config.precision
    if precision.grad_reduce_in_bf16 and not config.reduces_in_bf16:
        yield "--grad-reduce-in-bf16 has no effect without --bf16 and data parallelism"
    if not precision.fp16 or precision.loss_scale:
        fields = ["initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis"]
        yield from _no_effect(config, fields, without="--fp16 with a dynamic loss scale")


def _model_notices(config: Config) -> Iterator[str]:
    model = config.model
    for fields, needed in model.inactive_fields():
        yield from _no_effect(config, fields, without=needed)
    if model.num_query_groups != model.query_groups:
        yield from _no_effect(config, ["num_query_groups"], without="--group-query-attention")
    # --use-te-activation-func changes the GELU only where the user gives it. If it comes from a
    # checkpoint that has the exact GELU, the run began while megasel still ignored the flag.
    is_resumed = config.run.use_te_activation_func and "use_te_activation_func" not in config.given
    if is_resumed and model.exact_gelu:
        yield "this run keeps the exact GELU that it began with"


def _expert_notices(config: Config) -> Iterator[str]:
    model = config.model
    if not model.num_experts:
        # The model's own fields have had their notices.
        others = [field for field in FIELDS_THAT_NEED_EXPERTS if field not in EXPERT_FIELDS]
        yield from _no_effect(config, ["expert_model_parallel_size", *others], "--num-experts")
        return
    if model.moe_router_pre_softmax and model.moe_router_score_function != "softmax":
        softmax = "--moe-router-score-function softmax"
        yield from _no_effect(config, ["moe_router_pre_softmax"], without=softmax)
    if not model.moe_router_enable_expert_bias:
        bias = "--moe-router-enable-expert-bias"
        yield from _no_effect(config, ["moe_router_bias_update_rate"], without=bias)
    if not model.moe_router_group_topk:
        yield from _no_effect(config, ["moe_router_num_groups"], without="--moe-router-group-topk")
    if not (model.has_dense_layers or model.moe_shared_expert_intermediate_size):
        dense_mlp = "a dense layer or a shared expert"
        yield from _no_effect(config, ["mlp_chunks_for_training"], without=dense_mlp)
    yield from _balancing_notices(config)


def _balancing_notices(config: Config) -> Iterator[str]:
    loss = config.loss
    # With the router's bias, the default type and its coefficient of 0 are no oversight.
    expects_loss = (
        "moe_router_load_balancing_type" in config.given
        or not config.model.moe_router_enable_expert_bias
    )
    types = loss.moe_router_load_balancing_type
    for name, coefficient in zip(types, loss.moe_aux_loss_coeff, strict=True):
        if name == "none" and coefficient:
            yield "--moe-aux-loss-coeff has no effect with --moe-router-load-balancing-type none"
        elif name != "none" and not coefficient and expects_loss:
            yield (
                f"{name} does not balance the experts, since its --moe-aux-loss-coeff is 0; "
                "0.01 is usual"
            )
    if not loss.router_losses:
        losses = "--moe-aux-loss-coeff or --moe-z-loss-coeff"
        yield from _no_effect(config, ["moe_per_layer_logging"], without=losses)


def _chat_notices(config: Config) -> Iterator[str]:
    if not config.data.sft:
        yield from _no_effect(config, CHAT_FIELDS, without="--sft")
        return
    for field in TEXT_FIELDS:
        if field in config.given:
            yield f"{flag_name(field)} has no effect with --sft"


def _learning_rate_notices(config: Config) -> Iterator[str]:
    flags = config.optimizer
    has_warmup = flags.lr_warmup_iters or flags.lr_warmup_samples or flags.lr_warmup_fraction
    if flags.lr_warmup_init and not has_warmup:
        warmup = "a warm-up, such as --lr-warmup-iters"
        yield from _no_effect(config, ["lr_warmup_init"], without=warmup)
    if flags.decoupled_lr is None:
        yield from _no_effect(config, ["decoupled_min_lr"], without="--decoupled-lr")
    if flags.lr_decay_style != "WSD":
        yield from _no_effect(config, ["lr_wsd_decay_style"], without="--lr-decay-style WSD")


def _saving_notices(config: Config) -> Iterator[str]:
    flags = config.checkpoint
    if not flags.save:
        fields = [
            "save_interval",
            "keep_last_checkpoints",
            "async_save",
            "requeue_file",
            "no_save_optim",
        ]
        yield from _no_effect(config, fields, without="--save")
        if config.exit != ExitConfig():
            yield "without --save, a run that exits early keeps nothing"
        return
    if not flags.save_interval:
        yield from _no_effect(config, ["async_save"], without="--save-interval")
    if flags.no_save_optim:
        yield "with --no-save-optim, a run that is stopped can go on only with a new optimizer"


def _loading_notices(config: Config) -> Iterator[str]:
    flags = config.checkpoint
    scheduler_field = "use_checkpoint_opt_param_scheduler"
    if not flags.load:
        yield from _no_effect(config, ["no_load_optim", scheduler_field], without="--load")
    elif flags.finetune or flags.no_load_optim:
        yield from _no_effect(config, [scheduler_field], without="the checkpoint's optimizer")
    if flags.no_load_rng:
        yield "--no-load-rng changes nothing: masks follow from --seed, not from a saved state"
