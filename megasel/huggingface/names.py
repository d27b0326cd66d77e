"""The names of a Hugging Face model's tensors, and the rows of megasel's weights that they hold.

Import and export read the same list of tensors, one in each direction.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from megasel.config.model import ModelConfig

OUTPUT_TENSOR = "lm_head.weight"


@dataclass(frozen=True)
class ExpertNaming:
    """The names that a family gives the modules of a layer's experts, in its files on the hub."""

    # The module that holds the router, `gate`, and the list `experts`.
    block: str
    # The linear layers of each expert: the two sections of its first projection, and its second.
    fc1: tuple[str, str]
    fc2: str

    def weight_name(self, expert: int, linear: str) -> str:
        """Return the name, relative to the layer, of the weight of one expert's linear layer."""
        return f"{self.block}.experts.{expert}.{linear}.weight"


@dataclass(frozen=True)
class Naming:
    """The names that a family gives its modules."""

    # This comes before every name but the output layer's. A model saved without its head lacks it.
    prefix: str
    word_embeddings: str
    layers: str
    final_norm: str
    # The names for each module of a megasel layer. A fused linear layer, such as `qkv`, has either
    # one name for the whole or one for each of its sections.
    modules: Mapping[str, tuple[str, ...]]
    position_embeddings: str | None = None
    # Whether a linear layer's weight is stored as [input, output], as in GPT-2.
    transposed: bool = False
    # This is None for a family of dense models.
    experts: ExpertNaming | None = None

    def with_modules(self, **modules: tuple[str, ...]) -> "Naming":
        """Return this naming with some of a layer's modules added or renamed."""
        return replace(self, modules={**self.modules, **modules})


GPT2 = Naming(
    prefix="transformer.",
    word_embeddings="wte",
    position_embeddings="wpe",
    layers="h",
    final_norm="ln_f",
    modules={
        "attn_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "proj": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "fc1": ("mlp.c_fc",),
        "fc2": ("mlp.c_proj",),
    },
    transposed=True,
)
LLAMA = Naming(
    prefix="model.",
    word_embeddings="embed_tokens",
    layers="layers",
    final_norm="norm",
    modules={
        "attn_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "qk_norm.query_norm": ("self_attn.q_norm",),
        "qk_norm.key_norm": ("self_attn.k_norm",),
        "proj": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "fc2": ("mlp.down_proj",),
    },
)
OLMO2 = LLAMA.with_modules(
    attn_post_norm=("post_attention_layernorm",), mlp_post_norm=("post_feedforward_layernorm",)
)
GEMMA3 = OLMO2.with_modules(mlp_norm=("pre_feedforward_layernorm",))
UNGATED_LLAMA = LLAMA.with_modules(fc1=("mlp.up_proj",))
STARCODER2 = LLAMA.with_modules(fc1=("mlp.c_fc",), fc2=("mlp.c_proj",))
PHI3 = LLAMA.with_modules(qkv=("self_attn.qkv_proj",), fc1=("mlp.gate_up_proj",))
MIXTRAL = replace(LLAMA, experts=ExpertNaming("block_sparse_moe", ("w1", "w3"), "w2"))
# OLMoE has these names too.
QWEN_MOE = replace(LLAMA, experts=ExpertNaming("mlp", ("gate_proj", "up_proj"), "down_proj"))
# In megasel, the shared expert has the names of a dense layer's MLP.
_SHARED_EXPERT = LLAMA.with_modules(
    fc1=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    fc2=("mlp.shared_expert.down_proj",),
    shared_gate=("mlp.shared_expert_gate",),
)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a Hugging Face model, which holds some rows of one of megasel's weights."""

    name: str
    # The name of megasel's weight.
    weight: str
    # The rows are those of the whole weight, without sharding and without the vocabulary's padding.
    rows: range
    # This is None for a vector.
    columns: int | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape that the tensor has in a file."""
        if self.columns is None:
            return (len(self.rows),)
        if self.transposed:
            return (self.columns, len(self.rows))
        return (len(self.rows), self.columns)

    @property
    def is_gain(self) -> bool:
        """Return whether this is the weight of a norm."""
        return self.weight.endswith("norm.weight")

    @property
    def is_of_expert(self) -> bool:
        """Return whether this is one expert's part of a weight that holds all of a layer's."""
        return ".experts." in self.weight


def stored_tensors(naming: Naming, model: ModelConfig, vocab_size: int) -> list[StoredTensor]:
    """Return every tensor of the model.

    The word embeddings come first, and the tensors of one weight are next to each other.
    """
    width = model.hidden_size
    name = f"{naming.prefix}{naming.word_embeddings}.weight"
    tensors = [StoredTensor(name, "words.weight", range(vocab_size), width)]
    if naming.position_embeddings:
        name = f"{naming.prefix}{naming.position_embeddings}.weight"
        tensors.append(StoredTensor(name, "positions.weight", range(model.max_positions), width))
    for index, has_experts in enumerate(model.expert_layers):
        for stored in _layer_tensors(naming, model, has_experts):
            name = f"{naming.prefix}{naming.layers}.{index}.{stored.name}"
            tensors.append(replace(stored, name=name, weight=f"layers.{index}.{stored.weight}"))
    tensors += _norm_tensors(naming.prefix + naming.final_norm, "final_norm", width, model)
    if not model.tied_embeddings:
        tensors.append(StoredTensor(OUTPUT_TENSOR, "output.weight", range(vocab_size), width))
    return tensors


def _layer_tensors(naming: Naming, model: ModelConfig, has_experts: bool) -> Iterator[StoredTensor]:
    """Yield the tensors of one layer, with names that are relative to the layer."""
    for module, size in _layer_norm_sizes(model).items():
        (name,) = naming.modules[module]
        yield from _norm_tensors(name, module, size, model)
    width = model.hidden_size
    qkv_widths = model.qkv_widths
    has_bias = not model.disable_bias_linear
    has_qkv_bias = has_bias or model.add_qkv_bias
    has_proj_bias = has_bias or model.add_proj_bias
    yield from _linear_tensors(naming, "qkv", width, list(qkv_widths), has_qkv_bias)
    yield from _linear_tensors(naming, "proj", qkv_widths.queries, [width], has_proj_bias)
    if has_experts:
        assert naming.experts is not None
        yield from _expert_tensors(naming.experts, model)
    else:
        yield from _mlp_tensors(naming, model, model.ffn_size)


def _mlp_tensors(naming: Naming, model: ModelConfig, size: int) -> Iterator[StoredTensor]:
    """Yield the tensors of a dense MLP with `size` inner channels."""
    has_bias = not model.disable_bias_linear
    fc1_sections = [size, size] if model.gated else [size]
    yield from _linear_tensors(naming, "fc1", model.hidden_size, fc1_sections, has_bias)
    yield from _linear_tensors(naming, "fc2", size, [model.hidden_size], has_bias)


def _expert_tensors(naming: ExpertNaming, model: ModelConfig) -> Iterator[StoredTensor]:
    """Yield the tensors of a layer's router, its experts and its shared expert."""
    width = model.hidden_size
    size = model.expert_size
    experts = range(model.num_experts)
    yield StoredTensor(f"{naming.block}.gate.weight", "router.weight", experts, width)
    for section, (expert, linear) in enumerate(product(experts, naming.fc1)):
        rows = range(section * size, (section + 1) * size)
        yield StoredTensor(naming.weight_name(expert, linear), "experts.fc1", rows, width)
    for expert in experts:
        # Here it is megasel that has the weight as [input, output].
        name = naming.weight_name(expert, naming.fc2)
        rows = range(expert * size, (expert + 1) * size)
        yield StoredTensor(name, "experts.fc2", rows, width, transposed=True)
    if model.moe_shared_expert_intermediate_size:
        yield from _mlp_tensors(_SHARED_EXPERT, model, model.moe_shared_expert_intermediate_size)
    if model.has_shared_gate:
        yield from _linear_tensors(_SHARED_EXPERT, "shared_gate", width, [1], has_bias=False)


def _layer_norm_sizes(model: ModelConfig) -> dict[str, int]:
    """Return the size of each norm in a layer, by megasel's name for the module."""
    width = model.hidden_size
    sizes: dict[str, int] = {}
    if model.norm_placement in ("pre", "sandwich"):
        sizes |= {"attn_norm": width, "mlp_norm": width}
    if model.norm_placement in ("post", "sandwich"):
        sizes |= {"attn_post_norm": width, "mlp_post_norm": width}
    if model.qk_layernorm:
        is_per_head = model.qk_layernorm_scope == "head"
        sizes["qk_norm.query_norm"] = model.head_size if is_per_head else model.qkv_widths.queries
        sizes["qk_norm.key_norm"] = model.head_size if is_per_head else model.qkv_widths.keys
    return sizes


def _norm_tensors(name: str, module: str, size: int, model: ModelConfig) -> Iterator[StoredTensor]:
    """Yield the tensors of the norm that the files call `name`, and megasel calls `module`."""
    yield StoredTensor(f"{name}.weight", f"{module}.weight", range(size))
    if model.normalization == "LayerNorm":
        yield StoredTensor(f"{name}.bias", f"{module}.bias", range(size))


def _linear_tensors(
    naming: Naming, module: str, in_features: int, output_sections: list[int], has_bias: bool
) -> Iterator[StoredTensor]:
    """Yield the tensors of a linear layer whose output consists of sections of these sizes."""
    names = naming.modules[module]
    sizes = output_sections if len(names) > 1 else [sum(output_sections)]
    rows_by_name = {}
    start = 0
    for name, size in zip(names, sizes, strict=True):
        rows_by_name[name] = range(start, start + size)
        start += size
    for name, rows in rows_by_name.items():
        yield StoredTensor(
            f"{name}.weight", f"{module}.weight", rows, in_features, naming.transposed
        )
    if has_bias:
        for name, rows in rows_by_name.items():
            yield StoredTensor(f"{name}.bias", f"{module}.bias", rows)
