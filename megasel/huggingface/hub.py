"""Finding a model's files: in a folder, or on the hub by way of its cache."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megasel.data.tokenizers.huggingface import GPT2_FILES, MAIN_FILE, SIDE_FILES, download, require
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError
from megasel.huggingface.settings import Settings

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SMALL_FILES = (
    CONFIG_FILE,
    INDEX_FILE,
    MAIN_FILE,
    SentencePieceTokenizer.MODEL_FILE,
    *SIDE_FILES,
    *GPT2_FILES,
)


def model_folder(name: str) -> Path:
    """A folder with the model's config.json and tokenizer. No weights are downloaded."""
    folder = _local_folder(name) or _download(name, SMALL_FILES)
    if not (folder / CONFIG_FILE).exists():
        raise UserError(
            f"--init-from-hf {name} has no {CONFIG_FILE}; give a model that transformers saved. "
            "For a megasel checkpoint use --load, and merge an adapter into its model first"
        )
    return folder


def weight_files(name: str, show_progress: bool = False) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
    local = _local_folder(name)
    folder = local or _snapshot_in_use(name)
    files = _weight_file_names(folder)
    if not local and not all((folder / file).exists() for file in files):
        # A snapshot's folder is named after its commit. Every rank asks for every file, so all
        # wait on the cache's locks for as long as it takes, and none in a collective.
        folder = _download(name, files, folder.name, show_progress)
    missing = [file for file in files if not (folder / file).is_file()]
    if missing == [WEIGHTS_FILE]:
        raise UserError(
            f"--init-from-hf {name} has no {WEIGHTS_FILE}, and megasel reads no pickled weights "
            "such as pytorch_model.bin; load the model in transformers and save_pretrained() it"
        )
    if missing:
        raise UserError(
            f"--init-from-hf {name} lacks {missing[0]}, which its {INDEX_FILE} lists; "
            "copy or download the model again"
        )
    return [folder / file for file in files]


def _weight_file_names(folder: Path) -> list[str]:
    # Given both, transformers too takes the single file.
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    files = list(Settings.read(folder / INDEX_FILE).table("weight_map").values.values())
    if not files or not all(map(_is_shard_name, files)):
        raise UserError(
            f"weight_map in {folder / INDEX_FILE} must name .safetensors files in the same "
            "folder; copy or download the model again"
        )
    return sorted(set(files))


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name


def _local_folder(name: str) -> Path | None:
    """None for what may be a name on the hub."""
    try:
        path = Path(name).expanduser()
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


def _snapshot_in_use(name: str) -> Path:
    """Where the shape was read from, even if the model has had a commit since."""
    cached = require("huggingface_hub", "--init-from-hf").try_to_load_from_cache(name, CONFIG_FILE)
    return Path(cached).parent if isinstance(cached, str) else model_folder(name)


def _download(
    name: str, files: Sequence[str], revision: str | None = None, show_progress: bool = False
) -> Path:
    require("huggingface_hub", "--init-from-hf")
    remedy = (
        "check the name and, for a gated model, HF_TOKEN, or download the model and give its folder"
    )
    with _quiet(show_progress):
        return download(name, files, f"--init-from-hf {name} is no local folder", remedy, revision)


@contextmanager
def _quiet(show_progress: bool) -> Iterator[None]:
    """Otherwise every rank draws its own bars and repeats the hub's advice."""
    # The package loads its modules lazily, so this one may not be an attribute of it yet.
    utils = require("huggingface_hub.utils", "--init-from-hf")
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    hides_bars = not show_progress and not utils.are_progress_bars_disabled()
    logger.setLevel(logging.ERROR)
    if hides_bars:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hides_bars:
            utils.enable_progress_bars()
