"""Sizes beyond any real run. Refusing them at once spares the user a hang or a crash."""

from collections.abc import Iterator, Mapping
from typing import Any

from megasel.config.flag import flag_name

FLAG_LIMITS = {
    "num_layers": 1 << 12,
    "hidden_size": 1 << 18,
    "ffn_hidden_size": 1 << 21,
    "num_attention_heads": 1 << 14,
    "kv_channels": 1 << 16,
    "seq_length": 1 << 24,
    "max_position_embeddings": 1 << 27,
    "make_vocab_size_divisible_by": 1 << 20,
    "micro_batch_size": 1 << 20,
    "global_batch_size": 1 << 26,
    "tensor_model_parallel_size": 1 << 12,
    "pipeline_model_parallel_size": 1 << 10,
    "world_size": 1 << 22,
    "train_iters": 10**12,
    "eval_iters": 10**9,
    "distributed_timeout_minutes": 10**7,
}
# The limit, and the remedy.
TOTAL_LIMITS = {
    "microbatches per rank and iteration": (
        1 << 16,
        "lower --global-batch-size, or raise --micro-batch-size or the number of ranks",
    ),
    "microbatches times pipeline chunks": (
        1 << 21,
        "lower --global-batch-size or --pipeline-model-parallel-size",
    ),
    "tokens in a microbatch": (1 << 26, "lower --micro-batch-size or --seq-length"),
    "training tokens": (10**18, "lower --train-iters or --train-samples"),
    "validation tokens": (10**18, "lower --eval-iters, or raise --eval-interval"),
}


def limit_problems(flags: Mapping[str, Any], totals: Mapping[str, int]) -> Iterator[str]:
    """`flags` are by field name. A flag that is too large is blamed alone, not its totals."""
    too_large = [name for name, limit in FLAG_LIMITS.items() if (flags[name] or 0) > limit]
    for name in too_large:
        limit = FLAG_LIMITS[name]
        yield f"{flag_name(name)} {flags[name]} is over the limit of {limit:,}; lower it"
    for name, (limit, remedy) in TOTAL_LIMITS.items():
        if totals[name] > limit and not too_large:
            yield f"{totals[name]:,} {name} are over the limit of {limit:,}; {remedy}"
