"""Finding and reading the files of a model, in a local folder or on the Hugging Face hub.

A `name` is the value of --init-from-hf, which may be either.
"""

import json
from pathlib import Path
from typing import Any

from megasel.config.textfile import read_settings_text
from megasel.data.tokenizers.huggingface import import_hf_package, summarize_error
from megasel.errors import UserError

# The content of a file such as config.json.
JsonObject = dict[str, Any]

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# These are in transformers' order of preference.
WEIGHTS_FILES = (WEIGHTS_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILE = "adapter_config.json"
_HUB_REMEDY = (
    "check the name, the network and, for a gated model, HF_TOKEN, or download the model and give "
    "its folder"
)

# These keys steer transformers' loader, and do not describe the model. Some name code to fetch or
# run, and others name files that an export does not have. megasel neither follows them nor passes
# them on.
_LOADER_KEYS = frozenset(
    {
        # These name code, in the folder or on the hub.
        "auto_map",
        "auto_class",
        "custom_generate",
        "custom_pipelines",
        "trust_remote_code",
        "processor_class",
        "tokenizer_class",
        "slow_tokenizer_class",
        # These choose kernels, or rebuild the model in other ways while it loads.
        "attn_implementation",
        "attn_implementation_internal",
        "experts_implementation",
        "experts_implementation_internal",
        "use_kernels",
        "kernel_config",
        "allow_all_kernels",
        "fusion_config",
        "compile_config",
        "distributed_config",
        # These name other files, or say where this one came from.
        "transformers_weights",
        "name_or_path",
        "commit_hash",
        "init_inputs",
        "from_slow",
        # transformers makes up this many label names, which a language model never uses.
        "num_labels",
    }
)


def config_file(name: str) -> Path:
    """Return the model's config.json. On the hub, this fixes the commit that `model_file` reads."""
    folder = _local_folder(name)
    path = folder / CONFIG_FILE if folder else _download(name, CONFIG_FILE)
    if path is None:
        raise UserError(
            f"--init-from-hf {name} is no local folder, and neither the Hugging Face hub nor its "
            f"cache gave a {CONFIG_FILE} for it; {_HUB_REMEDY}"
        )
    if not path.exists():
        raise UserError(
            f"--init-from-hf {name} has no {CONFIG_FILE}; give a model that transformers saved. "
            "For a megasel checkpoint use --load, and merge an adapter into its model first"
        )
    return path


def model_file(name: str, file: str) -> Path | None:
    """Return one of the model's files, downloaded if need be, or None if it has no such file."""
    folder = _local_folder(name)
    if folder:
        path = folder / file
        return path if path.is_file() else None
    hub = import_hf_package("huggingface_hub", "--init-from-hf")
    cached = hub.try_to_load_from_cache(name, CONFIG_FILE)
    config_path = Path(cached) if isinstance(cached, str) else config_file(name)
    # The cache names a snapshot's folder after its commit.
    commit = config_path.parent.name
    # Every rank asks for every file. So all wait on the cache's locks for as long as a download
    # takes, and none waits in a collective that could time out.
    return _download(name, file, commit)


def find_weight_files(name: str, transformers_weights: object = None) -> list[Path]:
    """Return the files that hold the model's weights.

    `transformers_weights` is the key of that name in config.json. It replaces the usual names.
    """
    if model_file(name, ADAPTER_FILE):
        # Whether transformers applies an adapter depends on whether peft is installed.
        raise UserError(
            f"--init-from-hf {name} holds an adapter beside its weights; merge it with peft's "
            "merge_and_unload(), or, if the weights are the model that you mean, give a folder "
            f"without {ADAPTER_FILE}"
        )
    candidates: tuple[str, ...] = WEIGHTS_FILES
    if transformers_weights is not None:
        if not _is_file_name(transformers_weights, (".safetensors", ".safetensors.index.json")):
            raise UserError(
                f"transformers_weights in the {CONFIG_FILE} of {name} must name a .safetensors "
                "file or its index in the same folder; mend it"
            )
        candidates = (str(transformers_weights),)
    for candidate in candidates:
        path = model_file(name, candidate)
        if path:
            return _shards_in_index(name, path) if path.suffix == ".json" else [path]
    raise UserError(
        f"--init-from-hf {name} has no weights: no {', no '.join(candidates)}; give a model "
        "that transformers saved with save_pretrained()"
    )


def _shards_in_index(name: str, index: Path) -> list[Path]:
    """Return the files that an index such as model.safetensors.index.json lists."""
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    weight_map = read_object(index).get("weight_map")
    shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not shards or not all(_is_file_name(shard, (suffix,)) for shard in shards):
        raise UserError(
            f"weight_map in {index} must name {suffix} files in the same folder; copy or "
            "download the model again"
        )
    paths = []
    for shard in sorted(set(shards)):
        path = model_file(name, shard)
        if path is None:
            raise UserError(
                f"--init-from-hf {name} lacks {shard}, which its {index.name} lists; "
                "copy or download the model again"
            )
        paths.append(path)
    return paths


def read_object(path: Path) -> JsonObject:
    """Read a file that must hold one JSON object."""
    remedy = "mend it, or copy it again"
    try:
        values = json.loads(read_settings_text(path, "the model's file"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); {remedy}") from None
    except RecursionError:
        raise UserError(f"{path} nests too deeply; {remedy}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a JSON object; {remedy}")
    return values


def without_loader_keys(values: JsonObject) -> JsonObject:
    """Return a model's, generation's or tokenizer's config without the keys that steer loading."""
    return {key: value for key, value in values.items() if not _is_loader_key(key)}


def _is_loader_key(key: str) -> bool:
    return (
        key.lstrip("_") in _LOADER_KEYS or key.endswith(("_file", "_files")) or key.startswith("__")
    )


def _is_file_name(value: object, endings: tuple[str, ...]) -> bool:
    """Return whether `value` is a file name with one of these endings and without a folder."""
    return isinstance(value, str) and value.endswith(endings) and Path(value).name == value


def _local_folder(name: str) -> Path | None:
    """Return the folder `name`, or None if there is none and it may be a name on the hub."""
    try:
        path = Path(name)
        if path.is_dir():
            return path
        is_file = path.exists()
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot read --init-from-hf {name} ({error}); check the path") from None
    if is_file:
        raise UserError(f"--init-from-hf {name} is a file; give the model's folder")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"--init-from-hf {name}: there is no such folder; check the path")
    return None


def _download(name: str, file: str, revision: str | None = None) -> Path | None:
    """Fetch a file into the hub's cache, and return None if the model has no such file.

    transformers also fetches one file at a time, so a cache that it has filled works offline.
    """
    hub = import_hf_package("huggingface_hub", "--init-from-hf")
    hub_errors = import_hf_package("huggingface_hub.errors", "--init-from-hf")
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except hub_errors.EntryNotFoundError:
        return None
    except Exception as error:  # Its errors differ by version and by HTTP library.
        raise UserError(
            f"--init-from-hf {name} is no local folder, and the Hugging Face hub did not give its "
            f"{file} ({summarize_error(error)}); {_HUB_REMEDY}"
        ) from None
