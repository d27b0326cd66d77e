"""Comparing a command with the checkpoint that it loads.

A change under which the loaded weights would be useless, such as another shape, is refused. A
change that only alters the numbers from here on is described, so that the job can warn of it.
"""

import dataclasses
import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megasel.checkpoint.finding import newest_with_optimizer
from megasel.checkpoint.manifest import Manifest, SavedCheckpoint
from megasel.checkpoint.stored_flags import flags_as_stored, with_defaults, words_of
from megasel.config.data import DataConfig
from megasel.config.flag import flag_name
from megasel.config.model import LLAMA3_FIELDS, YARN_FIELDS, ModelConfig, format_layer_pattern
from megasel.config.run import Config
from megasel.config.training import LossConfig, OptimizerConfig
from megasel.errors import UserError

RUN_LENGTH_FIELDS = ("train_iters", "train_samples", "train_epochs")
BATCH_GROWTH_FIELDS = ("rampup_batch_size", "step_batch_size_schedule")
# Together these decide how many iterations and samples a run has.
LENGTH_AND_GROWTH_FIELDS = (*RUN_LENGTH_FIELDS, *BATCH_GROWTH_FIELDS)
# These change what the model computes, but the same weights still fit it.
ADJUSTABLE_MODEL_FIELDS = (
    "seq_length",
    "hidden_dropout",
    "attention_dropout",
    "norm_epsilon",
    "rotary_base",
    "rotary_percent",
    "position_embedding_type",
    "rotary_seq_len_interpolation_factor",
    "use_rope_scaling",
    *LLAMA3_FIELDS,
    *YARN_FIELDS,
    "no_rope_freq",
    "window_size",
    "window_attn_skip_freq",
    "window_rotary_base",
    "softmax_scale",
    "embedding_multiplier",
    "embedding_padding_idx",
    "moe_router_topk",
    "moe_router_score_function",
    "moe_router_pre_softmax",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_router_topk_scaling_factor",
    "moe_router_dtype",
)

# Two Hugging Face models are compared by these files. Every rank does the comparison, so it reads
# only samples of them.
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
SAMPLES_PER_FILE = 64
SAMPLE_BYTES = 1024


def check_shape(checkpoint: SavedCheckpoint, model: ModelConfig) -> None:
    """Refuse a model whose shape is not that of the checkpoint's."""
    saved = _shape(checkpoint.manifest.model)
    differences = describe_differences(saved, _shape(model), saved.keys())
    if differences:
        raise UserError(
            f"{checkpoint.path} holds a model of another shape: {differences}; drop the flags that "
            "change it, or give another --load"
        )


def _shape(model: ModelConfig) -> dict[str, Any]:
    """Return the fields that decide the shape, in a form in which two spellings are equal."""
    has_position_table = model.position_embedding_type == "learned_absolute"
    expert_shape = {
        "moe_ffn_hidden_size": model.expert_size,
        "moe_layer_freq": format_layer_pattern(model.expert_layers),
        "moe_shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size,
        "moe_shared_expert_gate": model.has_shared_gate,
        "moe_router_enable_expert_bias": model.moe_router_enable_expert_bias,
    }
    return {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "kv_channels": model.head_size,
        "num_query_groups": model.query_groups,
        "ffn_hidden_size": model.ffn_size if model.has_dense_layers else None,
        "num_experts": model.num_experts,
        **(expert_shape if model.num_experts else dict.fromkeys(expert_shape)),
        "swiglu": model.swiglu,
        "geglu": model.geglu,
        "norm_placement": model.norm_placement,
        "qk_layernorm": model.qk_layernorm,
        "qk_layernorm_scope": model.qk_layernorm_scope if model.qk_layernorm else None,
        "normalization": model.normalization,
        "apply_layernorm_1p": model.apply_layernorm_1p,
        "disable_bias_linear": model.disable_bias_linear,
        "add_qkv_bias": model.add_qkv_bias and model.disable_bias_linear,
        "add_proj_bias": model.add_proj_bias and model.disable_bias_linear,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "position_embedding_type": model.position_embedding_type.replace("yarn", "rope"),
        "max_position_embeddings": model.max_positions if has_position_table else None,
    }


def check_data_is_named(checkpoint: SavedCheckpoint, data: DataConfig) -> None:
    """Refuse a command that names no data, which would train loaded weights on the demo corpus."""
    if data.mock_data or data.paths_by_flag:
        return
    saved = with_defaults(checkpoint.manifest.flags)
    words = ["--mock-data"] if saved["mock_data"] else []
    for name in ("data_path", "train_data_path", "valid_data_path", "test_data_path"):
        if saved[name]:
            words += [flag_name(name), *saved[name]]
    for name in ("data_args_path", "per_split_data_args_path"):
        if saved[name]:
            words += [flag_name(name), saved[name]]
    if words:
        raise UserError(
            f"{checkpoint.path} was trained with {shlex.join(words)}, but this command names no "
            "data; give that again, or another --data-path"
        )


def check_has_optimizer(checkpoint: SavedCheckpoint) -> None:
    """Refuse to resume from weights alone, since a new optimizer would make it another run."""
    if checkpoint.manifest.has_optimizer:
        return
    resumable = newest_with_optimizer(checkpoint.path.parent)
    go_back = f"--ckpt-step {resumable} for the last checkpoint that has it, " if resumable else ""
    raise UserError(
        f"{checkpoint.path} was saved with --no-save-optim, so it has no optimizer state to resume "
        f"with; give {go_back}--no-load-optim to go on with a new optimizer and learning-rate "
        "schedule, or --finetune to start a new run"
    )


def check_imported_model(checkpoint: SavedCheckpoint, init_from_hf: str | None) -> None:
    """Refuse an --init-from-hf that the run did not start from, since the checkpoint would win."""
    if init_from_hf is None:
        return
    imported_name = checkpoint.manifest.imported_name
    if imported_name:
        may_match = _may_be_one_model(Path(imported_name).resolve(), Path(init_from_hf).resolve())
    else:
        # An older checkpoint may know that its weights were imported, but not from which model.
        may_match = bool(checkpoint.manifest.origin)
    if not may_match:
        raise UserError(
            f"{checkpoint.path} was trained from {imported_name or 'scratch'}, so the weights of "
            f"--init-from-hf {init_from_hf} would not be used; drop that flag to go on from the "
            "checkpoint, or give another --load and --save to start from that model"
        )


def _may_be_one_model(before: Path, now: Path) -> bool:
    """Return whether two paths may name the same Hugging Face model.

    A folder may have moved, or be a copy of a model on the hub, so the same last name is enough.
    Where both folders exist, their weights must match too.
    """
    if before == now:
        return True
    if before.name != now.name:
        return False
    weights_before = _sample_weight_files(before)
    weights_now = _sample_weight_files(now)
    if not (weights_before and weights_now):
        return True
    return weights_before == weights_now


def _sample_weight_files(folder: Path) -> dict[str, bytes]:
    """Return a few bytes from all over each weight file, or nothing if they cannot be read."""
    samples = {}
    try:
        for pattern in WEIGHT_FILES:
            for path in folder.glob(pattern):
                samples[path.name] = _sample_file(path)
    except OSError:
        return {}
    return samples


def _sample_file(path: Path) -> bytes:
    size = path.stat().st_size
    offsets = [size * index // SAMPLES_PER_FILE for index in range(SAMPLES_PER_FILE)]
    with path.open("rb") as file:
        return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets)


def model_changes(saved: ModelConfig, model: ModelConfig) -> Iterator[str]:
    """Yield a warning for each reason why the loaded weights will not compute what they did."""
    # `window` is the same for two spellings of one --window-size.
    before = vars(saved) | {"window_size": saved.window}
    now = vars(model) | {"window_size": model.window}
    yield from _changed_flags(before, now, ADJUSTABLE_MODEL_FIELDS)
    if saved.tanh_gelu != model.tanh_gelu:
        yield (
            f"changed since the checkpoint: GELU had the {_gelu_form(saved)} form and now has the "
            f"{_gelu_form(model)} form, through --openai-gelu or --no-bias-gelu-fusion"
        )


def _gelu_form(model: ModelConfig) -> str:
    return "tanh" if model.tanh_gelu else "exact"


def run_changes(saved: Manifest, config: Config, ignored: Collection[str]) -> Iterator[str]:
    """Yield a warning for each change in how a resumed run trains, except to `ignored` fields."""
    before = with_defaults(saved.flags)
    now = flags_as_stored(config)
    names = [*field_names(OptimizerConfig), *field_names(LossConfig), *LENGTH_AND_GROWTH_FIELDS]
    yield from _changed_flags(before, now, [name for name in names if name not in ignored])

    if saved.dtype_name != config.precision.dtype_name:
        yield f"the precision was {saved.dtype_name} and is now {config.precision.dtype_name}"
    if saved.global_batch_size != config.global_batch_size:
        yield (
            f"the global batch size was {saved.global_batch_size} and is now "
            f"{config.global_batch_size}; to go on as before, give --global-batch-size "
            f"{saved.global_batch_size}"
        )
    if before["seed"] != now["seed"]:
        yield (
            f"--seed was {before['seed']} and is now {now['seed']}, which changes the dropout "
            "masks and the data order"
        )


def field_names(group: type) -> tuple[str, ...]:
    """Return the fields of a dataclass of flags, in their order."""
    return tuple(each.name for each in dataclasses.fields(group))


def describe_differences(
    before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]
) -> str:
    """Return "--flag was X and is now Y" for each of the fields `names` that has changed."""
    differences = []
    for name in names:
        if before[name] != now[name]:
            change = f"was {_shown(before[name])} and is now {_shown(now[name])}"
            differences.append(f"{flag_name(name)} {change}")
    return ", ".join(differences)


def _changed_flags(
    before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]
) -> Iterator[str]:
    """Yield one warning for all of the fields `names` that have changed, if any has."""
    differences = describe_differences(before, now, names)
    if differences:
        yield f"changed since the checkpoint: {differences}; the new values apply"


def _shown(value: Any) -> str:
    """Return a flag's value as a message shows it."""
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list):
        return " ".join(words_of(value))
    return str(value)
