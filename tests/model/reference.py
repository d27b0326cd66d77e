"""A plain GPT written with torch.nn. It shares no code with megasel, only parameter names."""

import torch
import torch.nn.functional as F
from torch import nn


def norm(model, size=None):
    kind = nn.RMSNorm if model.normalization == "RMSNorm" else nn.LayerNorm
    return kind(size or model.hidden_size, model.norm_epsilon)


def rotate(x, model, base, positions):
    """As a multiplication of complex numbers."""
    turned = int(x.shape[-1] * model.rotary_percent)
    real, imaginary = x[..., :turned].chunk(2, -1)
    speeds = base ** -(torch.arange(0, turned, 2, dtype=x.dtype) / turned)
    angles = positions[:, None, :, None] * speeds
    product = torch.complex(real, imaginary) * torch.exp(1j * angles)
    return torch.cat([product.real, product.imag, x[..., turned:]], -1)


def is_nth(index, every):
    return every is not None and (index + 1) % int(every) == 0


def activation(h, model):
    is_exact = model.no_bias_gelu_fusion or model.disable_bias_linear or model.geglu
    form = "none" if is_exact and not model.openai_gelu else "tanh"
    gate, up = h.chunk(2, -1) if model.swiglu or model.geglu else (h, 1)
    return up * (F.silu(gate) if model.swiglu else F.gelu(gate, approximate=form))


def route(logits, bias, model):
    """Return a weight for every expert, 0 unless it is chosen, and the scores for balancing."""
    kind, topk = model.moe_router_score_function, model.moe_router_topk
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid()}.get(
        kind, F.softplus(logits).sqrt()
    )
    after_topk = kind == "softmax" and not model.moe_router_pre_softmax
    ranking = (logits if after_topk else scores).detach() + bias
    if model.moe_router_group_topk:
        groups = ranking.unflatten(-1, (model.moe_router_num_groups, -1))
        merits = groups.sort(-1).values[..., -(topk // model.moe_router_group_topk) :].sum(-1)
        is_good = merits >= merits.sort(-1).values[..., -model.moe_router_group_topk, None]
        ranking = torch.where(is_good[..., None], groups, -torch.inf).flatten(-2)
    weights = scores * among_best(ranking, topk)
    if after_topk or (kind != "softmax" and topk > 1):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * (model.moe_router_topk_scaling_factor or 1), F.normalize(scores, 1, -1)


def among_best(ranking, count):
    return ranking >= ranking.sort(-1).values[..., -count, None]


class Layer(nn.Module):
    def __init__(self, model, index):
        super().__init__()
        self.model, width, bias = model, model.hidden_size, not model.disable_bias_linear
        self.counts = [model.num_attention_heads, model.query_groups, model.query_groups]
        self.window = None if is_nth(index, model.window_attn_skip_freq) else model.window_size
        self.base = (self.window is not None and model.window_rotary_base) or model.rotary_base
        self.rotates = model.position_embedding_type == "rope"
        self.rotates &= not is_nth(index, model.no_rope_freq)
        for name, absent in (("norm", "post"), ("post_norm", "pre")):
            for branch in ("attn", "mlp"):
                module = nn.Identity() if model.norm_placement == absent else norm(model)
                setattr(self, f"{branch}_{name}", module)
        counts = [1, 1] if model.qk_layernorm_scope == "head" else self.counts
        names = ["query_norm", "key_norm"] * model.qk_layernorm
        self.qk_norm = nn.ModuleDict(
            {name: norm(model, counts[i] * model.head_size) for i, name in enumerate(names)}
        )
        self.qkv = nn.Linear(width, sum(self.counts) * model.head_size, bias or model.add_qkv_bias)
        self.proj = nn.Linear(self.counts[0] * model.head_size, width, bias)
        self.has_experts = model.expert_layers[index]
        shared = model.moe_shared_expert_intermediate_size
        inner = shared if self.has_experts else model.ffn_size
        sections = 1 + (model.swiglu or model.geglu)
        if inner:
            self.fc1 = nn.Linear(width, inner * sections, bias)
            self.fc2 = nn.Linear(inner, width, bias)
        if not self.has_experts:
            return
        self.router = nn.Linear(width, model.num_experts, False)
        if model.moe_router_enable_expert_bias:
            self.router.bias = nn.Parameter(torch.zeros(model.num_experts), requires_grad=False)
        rows = model.num_experts * model.expert_size
        self.experts = nn.ParameterDict(
            {"fc1": torch.empty(sections * rows, width), "fc2": torch.empty(rows, width)}
        )
        if bias:
            self.experts["fc1_bias"] = torch.empty(sections * rows)
            self.output_biases = nn.Embedding(model.num_experts, width)
        if model.moe_shared_expert_gate:
            self.shared_gate = nn.Linear(width, 1, False)

    def mlp(self, x):
        dense = self.fc2(activation(self.fc1(x), self.model)) if hasattr(self, "fc1") else 0
        if not self.has_experts:
            return dense
        if hasattr(self, "shared_gate"):
            dense = dense * self.shared_gate(x).sigmoid()
        # Every expert sees every token, and the weights pick.
        count = self.model.num_experts
        self.logits = F.linear(x, self.router.weight)
        bias = 0 if self.router.bias is None else self.router.bias
        self.weights, self.scores = route(self.logits, bias, self.model)
        h = F.linear(x, self.experts["fc1"], self.experts.get("fc1_bias"))
        h = activation(h.unflatten(-1, (count, -1)), self.model)
        h = torch.einsum("bten,enh->bteh", h, self.experts["fc2"].unflatten(0, (count, -1)))
        if hasattr(self, "output_biases"):
            h = h + self.output_biases.weight
        return dense + (h * self.weights[..., None]).sum(2)

    def forward(self, x, dropout, positions):
        model = self.model
        parts = list(
            self.qkv(self.attn_norm(x)).split([n * model.head_size for n in self.counts], -1)
        )
        for i, each in enumerate(self.qk_norm.values()):
            parts[i] = each(parts[i].unflatten(-1, (-1, len(each.weight)))).flatten(2)
        q, k, v = (part.unflatten(-1, (-1, model.head_size)).transpose(1, 2) for part in parts)
        if self.rotates:
            q, k = (rotate(t, model, self.base, positions) for t in (q, k))
        k, v = (t.repeat_interleave(self.counts[0] // self.counts[1], 1) for t in (k, v))
        scores = q @ k.mT * (model.softmax_scale or model.head_size**-0.5)
        seen = torch.ones_like(scores).tril()
        seen = seen if self.window is None else seen.triu(-self.window)
        context = dropout("attn.weights", scores.masked_fill(seen == 0, -torch.inf).softmax(-1)) @ v
        h = self.attn_post_norm(self.proj(context.transpose(1, 2).flatten(2)))
        x = x + dropout("attn.mask", h)
        return x + dropout("mlp.mask", self.mlp_post_norm(self.mlp(self.mlp_norm(x))))


class ReferenceGPT(nn.Module):
    def __init__(self, model, vocab_size):
        super().__init__()
        self.multiplier = model.embedding_multiplier
        self.words = nn.Embedding(vocab_size, model.hidden_size)
        if model.position_embedding_type != "rope":
            self.positions = nn.Embedding(model.max_positions, model.hidden_size)
        self.layers = nn.ModuleList(Layer(model, i) for i in range(model.num_layers))
        self.final_norm = norm(model)
        if model.untie_embeddings_and_output_weights:
            self.output = nn.Linear(model.hidden_size, vocab_size, bias=False)

    def forward(self, tokens, dropout):
        logits = self.logits(tokens[:, :-1], dropout)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def logits(self, inputs, dropout=lambda _layer, _site, x: x, positions=None):
        """`dropout(layer, site, x)` applies a mask, with layer -1 for the embedding."""
        positions = torch.arange(inputs.shape[1])[None] if positions is None else positions
        x = self.words(inputs) * self.multiplier
        if hasattr(self, "positions"):
            x = x + self.positions(positions)
        x = dropout(-1, "embedding.mask", x)
        for index, layer in enumerate(self.layers):
            x = layer(x, lambda site, t, index=index: dropout(index, site, t), positions)
        return self.final_norm(x) @ getattr(self, "output", self.words).weight.T
