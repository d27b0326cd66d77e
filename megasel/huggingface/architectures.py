"""Choosing the transformers architecture that computes exactly what a megasel model computes.

Each family writes a config.json for the model and reads it again. The family fits if the same
model comes back, so no flag can be lost on the way.
"""

from dataclasses import dataclass, replace

from megasel.config.model import ModelConfig
from megasel.errors import UserError
from megasel.huggingface.equivalence import describe_field, differences
from megasel.huggingface.families import (
    EXPORT_ONLY_FAMILIES,
    IMPORTABLE_FAMILIES,
    Family,
    model_with_explicit_sizes,
)
from megasel.huggingface.hub import JsonObject
from megasel.huggingface.origin import IMPORTED_CONFIG, SPECIAL_TOKEN_KEYS, Origin, imported_model
from megasel.huggingface.pretrained import Pretrained, language_model_keys, read_pretrained
from megasel.huggingface.settings import STOPS_TRANSFORMERS_4, transformers_4_rope_keys

# transformers' KV cache forgets earlier tokens by these keys, even in a family without windows.
_KV_CACHE_KEYS = ("sliding_window", "attention_chunk_size", "layer_types")


@dataclass(frozen=True)
class Architecture:
    """A family, configured for one model."""

    family: Family
    # The model as this architecture stores it. Compared with the run's, it may have more biases,
    # which are zeros, more key-value heads, which are copies, and norm gains with another centre.
    model: ModelConfig
    # The keys of config.json that describe the model.
    settings: JsonObject

    @classmethod
    def nearest(cls, family: Family, model: ModelConfig) -> "Architecture":
        """Return the member of `family` that comes nearest to `model`."""
        settings = family.write(model)
        return cls(family, model_with_explicit_sizes(family.read(settings)), settings)

    def mismatches(self, model: ModelConfig) -> list[str]:
        """Describe each way in which this architecture would compute something else."""
        heads = model.num_attention_heads
        # An export makes up for these values with biases of zeros and with copies of heads.
        harmless_values = {
            "disable_bias_linear": False,
            "add_qkv_bias": True,
            "add_proj_bias": True,
            "num_query_groups": heads,
        }
        found = []
        for field, (trained, exported) in differences(model, self.model).items():
            if field in harmless_values and exported == harmless_values[field]:
                continue
            if field in ("add_qkv_bias", "add_proj_bias") and not getattr(model, field):
                continue  # The model has this bias only because it has all, which is named too.
            found.append(
                f"{describe_field(field, exported)} in place of {describe_field(field, trained)}"
            )
        if self.family.heads_must_divide_width and model.hidden_size % heads:
            found.append(
                f"a --hidden-size that {heads} heads divide in place of {model.hidden_size}"
            )
        return found

    def config(self, vocab_size: int, dtype_name: str) -> JsonObject:
        """Return the config.json for this architecture."""
        return {
            **self.settings,
            "architectures": [self.family.class_name],
            "model_type": self.family.model_type,
            "vocab_size": vocab_size,
            # transformers 5 renamed this key, and other readers know only the old name.
            "dtype": dtype_name,
            "torch_dtype": dtype_name,
        }


def choose_architecture(model: ModelConfig, may_be_qwen2: bool) -> Architecture:
    """Return the architecture that computes `model` with the fewest additions, or refuse.

    transformers gives a qwen2 model Qwen2's tokenizer, whatever the folder says. So `may_be_qwen2`
    must be false if the export has another tokenizer.
    """
    candidates = [
        Architecture.nearest(family, model)
        for family in IMPORTABLE_FAMILIES + EXPORT_ONLY_FAMILIES
        if family.has_experts == bool(model.num_experts)
        and (may_be_qwen2 or family.model_type != "qwen2")
    ]

    def distance(candidate: Architecture) -> tuple[int, int]:
        return len(candidate.mismatches(model)), len(differences(model, candidate.model))

    best = min(candidates, key=distance)
    mismatches = best.mismatches(model)
    if mismatches:
        raise UserError(
            "megasel knows no transformers architecture that computes this model. The nearest, "
            f"{best.family.model_type}, has {', and '.join(mismatches)}; to export a model, train "
            "it with those flags"
        )
    return best


def restored_architecture(origin: Origin, model: ModelConfig, may_be_qwen2: bool) -> Architecture:
    """Return the architecture for an imported model, with its own config.json where possible.

    That file is changed only as far as the run's flags changed the model. If its family can no
    longer describe the model, another architecture is chosen.
    """
    original = language_model_keys(origin["config"])
    pretrained = imported_model(origin)
    if may_be_qwen2 or pretrained.family.model_type != "qwen2":
        restored = _in_imported_family(original, pretrained, model)
        if restored:
            return restored
    chosen = choose_architecture(model, may_be_qwen2)
    special_tokens = {key: original.get(key) for key in SPECIAL_TOKEN_KEYS}
    return replace(chosen, settings=special_tokens | chosen.settings)


def _in_imported_family(
    original: JsonObject, pretrained: Pretrained, model: ModelConfig
) -> Architecture | None:
    """Edit the `original` config.json to describe `model`, or return None if it cannot."""
    model = _with_imported_window(model, pretrained.model)
    nearest = Architecture.nearest(pretrained.family, model)
    if nearest.mismatches(model):
        return None

    kept = dict(original)
    for key in _KV_CACHE_KEYS:
        if kept.get(key) and key not in nearest.settings:
            del kept[key]
    if kept.get("rope_parameters") and pretrained.model.rotary_size:
        kept |= transformers_4_rope_keys(pretrained.config["rope_parameters"])
        if STOPS_TRANSFORMERS_4.items() <= nearest.settings.items():
            kept |= STOPS_TRANSFORMERS_4
    if "num_experts" in nearest.settings and "num_local_experts" in kept:
        # transformers 5 saves Qwen3-MoE's number of experts under a key that 4 does not know.
        kept.setdefault("num_experts", kept["num_local_experts"])

    as_imported = pretrained.family.write(pretrained.model)
    changed = {key: value for key, value in nearest.settings.items() if value != as_imported[key]}
    if "rope_parameters" in changed:
        changed |= {
            key: value for key, value in nearest.settings.items() if key.startswith("rope_")
        }

    # A kept key can overrule a changed one, or take its default from one. So the result is read
    # back. If the changed keys were not enough, all of the family's keys are written.
    for settings in (kept | changed, kept | nearest.settings):
        read_back = read_pretrained(settings, IMPORTED_CONFIG).model
        if not differences(read_back, nearest.model):
            return replace(nearest, settings=settings)
    return None


def _with_imported_window(model: ModelConfig, imported: ModelConfig) -> ModelConfig:
    """Give `model` the imported model's window, if it has none and no sequence reached it.

    A run that began under checkpoint format 1 could not have a window. By default it kept its
    positions within the window's size instead, which computes the same.
    """
    if imported.window_size is None or model.window_size is not None:
        return model
    window_tokens = imported.window_size + 1
    if model.max_positions > window_tokens:
        return model
    max_positions = model.max_positions
    if max_positions == min(window_tokens, imported.max_positions):
        max_positions = imported.max_positions  # The limit was the default, and not the user's.
    return replace(
        model,
        window_size=imported.window_size,
        window_attn_skip_freq=imported.window_attn_skip_freq,
        max_position_embeddings=max_positions,
    )
