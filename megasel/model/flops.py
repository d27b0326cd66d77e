"""Model FLOPs, the numerator of MFU."""

from megasel.config.model import ModelConfig


def flops_per_sample(model: ModelConfig, vocab_size: int) -> int:
    """Matmuls of forward and backward, with half of attention's square, as Megatron counts them.

    Recomputed work and vocabulary padding do not count.
    """
    queries = model.num_attention_heads * model.head_size
    keys = model.query_groups * model.head_size
    mlp = (3 if model.swiglu else 2) * model.ffn_size
    layer = model.hidden_size * (2 * queries + 2 * keys + mlp) + model.seq_length * queries
    return 6 * model.seq_length * (model.num_layers * layer + model.hidden_size * vocab_size)
