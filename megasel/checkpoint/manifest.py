"""`checkpoint.json`: everything in a checkpoint that is not a tensor."""

import dataclasses
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megasel import __version__
from megasel.checkpoint.checksums import Checksum, damage_behind, write_file
from megasel.checkpoint.upgrade import upgrade
from megasel.config.data import TextDocuments
from megasel.config.model import ModelConfig
from megasel.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
TOKENIZER_FOLDER = "tokenizer"
MEGATRON_FILES = ("mp_rank_00", "mp_rank_00_000", "common.pt", "metadata.json")


class DamageError(UserError):
    """A checkpoint is not what was written. An earlier one may still be."""


@dataclass(frozen=True)
class Manifest:
    model: ModelConfig
    # Without padding.
    vocab_size: int
    # The precision that the run computed in. Tensors are stored in that of its master weights.
    dtype_name: str
    tokenizer: dict[str, Any]
    progress: dict[str, Any]
    # The run's other flags, by field name.
    flags: dict[str, Any]
    global_batch_size: int
    # [count, fingerprint of that many samples], for those consumed and for the whole run.
    data_order: list[list[Any]]
    # Where the run ends a document of plain text, whether or not its flags say so.
    text_documents: TextDocuments
    files: dict[str, Checksum] = field(default_factory=dict)

    @property
    def iteration(self) -> int:
        return self.progress["iteration"]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, "written_by": f"megasel {__version__}"}
    content |= dataclasses.asdict(manifest)
    text = json.dumps(content | {"crc32": _checksum(content)}, indent=1)
    write_file(folder / MANIFEST, text.encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        crc = content.pop("crc32", None)
        # First, since a later format may also have another kind of checksum.
        if not _fits_a_known_version(content, crc):
            _refuse_newer(folder, content["format_version"])
        if crc != _checksum(content):
            raise DamageError(f"{path} does not match its checksum")
        upgrade(content)
        values = {each.name: content[each.name] for each in dataclasses.fields(Manifest)}
        values["model"] = _model(folder, values["model"])
        values["files"] = {name: Checksum(*pair) for name, pair in values["files"].items()}
    except OSError as error:
        damage = damage_behind(error, path)
        if any((folder / name).exists() for name in MEGATRON_FILES):
            raise UserError(
                f"{folder} is one of Megatron-LM's own checkpoints, which megasel does not read; "
                "convert it to a Hugging Face model and give that to --init-from-hf"
            ) from None
        raise DamageError(damage) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamageError(f"{path} is cut short or garbled") from None
    return Manifest(**values)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _fits_a_known_version(content: dict[str, Any], crc: Any) -> bool:
    """Tells damage to the version's own digit from a newer format."""
    versions = range(1, FORMAT_VERSION + 1)
    return any(crc == _checksum(content | {"format_version": each}) for each in versions)


def _refuse_newer(folder: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format version {version}, but megasel {__version__} reads "
            f"only up to version {FORMAT_VERSION}; upgrade megasel"
        )


def _model(folder: Path, values: dict[str, Any]) -> ModelConfig:
    unknown = sorted(values.keys() - {each.name for each in dataclasses.fields(ModelConfig)})
    if unknown:
        raise UserError(
            f"the model in {folder} has settings that megasel {__version__} does not know "
            f"({', '.join(unknown)}); upgrade megasel"
        )
    return ModelConfig(**values)
