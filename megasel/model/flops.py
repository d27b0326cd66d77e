"""Model FLOPs, the numerator of MFU."""

from megasel.config.model import ModelConfig


def flops_per_sample(model: ModelConfig, vocab_size: int) -> int:
    """Matmuls of forward and backward, with half of attention's square, as Megatron counts them.

    Recomputed work, vocabulary padding and the keys beyond a sliding window do not count.
    """
    length, (queries, keys, _) = model.seq_length, model.qkv_widths
    mlp = (3 if model.gated else 2) * model.ffn_size
    weights = model.num_layers * (2 * queries + 2 * keys + mlp) + vocab_size
    beyond = 0 if model.window is None else length - 1 - model.window
    squares = model.num_layers * length**2 - sum(model.windowed_layers) * beyond**2
    return 6 * (length * model.hidden_size * weights + squares * queries)
