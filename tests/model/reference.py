"""A plain GPT written with torch.nn. It shares no code with megasel, only parameter names."""

import torch
import torch.nn.functional as F
from torch import nn


def norm(model):
    kind = nn.RMSNorm if model.normalization == "RMSNorm" else nn.LayerNorm
    return kind(model.hidden_size, model.norm_epsilon)


def rotate(x, model):
    """As a multiplication of complex numbers."""
    turned = int(x.shape[-1] * model.rotary_percent)
    real, imaginary = x[..., :turned].chunk(2, -1)
    speeds = model.rotary_base ** -(torch.arange(0, turned, 2, dtype=x.dtype) / turned)
    angles = torch.outer(torch.arange(x.shape[-2], dtype=x.dtype), speeds)
    product = torch.complex(real, imaginary) * torch.exp(1j * angles)
    return torch.cat([product.real, product.imag, x[..., turned:]], -1)


class Layer(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, width, bias = model, model.hidden_size, not model.disable_bias_linear
        self.counts = [model.num_attention_heads, model.query_groups, model.query_groups]
        self.attn_norm, self.mlp_norm = norm(model), norm(model)
        self.qkv = nn.Linear(width, sum(self.counts) * model.head_size, bias or model.add_qkv_bias)
        self.proj = nn.Linear(self.counts[0] * model.head_size, width, bias)
        self.fc1 = nn.Linear(width, model.ffn_size * (1 + model.swiglu), bias)
        self.fc2 = nn.Linear(model.ffn_size, width, bias)

    def forward(self, x, dropout):
        model = self.model
        heads = self.qkv(self.attn_norm(x)).unflatten(-1, (-1, model.head_size)).transpose(1, 2)
        q, k, v = heads.split(self.counts, 1)
        if model.position_embedding_type == "rope":
            q, k = rotate(q, model), rotate(k, model)
        k, v = (t.repeat_interleave(self.counts[0] // self.counts[1], 1) for t in (k, v))
        scores = q @ k.mT / model.head_size**0.5
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        context = dropout("attn.weights", scores.softmax(-1)) @ v
        x = x + dropout("attn.mask", self.proj(context.transpose(1, 2).flatten(2)))
        h = self.fc1(self.mlp_norm(x))
        if model.swiglu:
            h = F.silu(h[..., : model.ffn_size]) * h[..., model.ffn_size :]
        else:
            is_exact = model.no_bias_gelu_fusion or model.disable_bias_linear
            h = F.gelu(h, approximate="none" if is_exact and not model.openai_gelu else "tanh")
        return x + dropout("mlp.mask", self.fc2(h))


class ReferenceGPT(nn.Module):
    def __init__(self, model, vocab_size):
        super().__init__()
        self.words = nn.Embedding(vocab_size, model.hidden_size)
        if model.position_embedding_type != "rope":
            self.positions = nn.Embedding(model.max_positions, model.hidden_size)
        self.layers = nn.ModuleList(Layer(model) for _ in range(model.num_layers))
        self.final_norm = norm(model)
        if model.untie_embeddings_and_output_weights:
            self.output = nn.Linear(model.hidden_size, vocab_size, bias=False)

    def forward(self, tokens, dropout):
        """`dropout(layer, site, x)` applies a mask, with layer -1 for the embedding."""
        x = self.words(tokens[:, :-1])
        if hasattr(self, "positions"):
            x = x + self.positions.weight[: x.shape[1]]
        x = dropout(-1, "embedding.mask", x)
        for index, layer in enumerate(self.layers):
            x = layer(x, lambda site, t, index=index: dropout(index, site, t))
        logits = self.final_norm(x) @ getattr(self, "output", self.words).weight.T
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
