"""Reading a checkpoint outside of training: in one process, and one whole weight at a time."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata

from megasel.checkpoint.blocks import WEIGHT_PREFIX, Block
from megasel.checkpoint.finding import find_checkpoint
from megasel.checkpoint.manifest import TOKENIZER_FOLDER, SavedCheckpoint
from megasel.checkpoint.storage import read_blocks, read_metadata
from megasel.data.tokenizers import Tokenizer, load_saved_tokenizer
from megasel.errors import UserError


class Checkpoint:
    """The model in a checkpoint: its settings, its tokenizer and its weights."""

    def __init__(self, found: SavedCheckpoint) -> None:
        manifest = found.manifest
        self._manifest = manifest
        self._metadata = read_metadata(found.path)
        self.path = found.path
        self.iteration = manifest.iteration
        self.model = manifest.model
        self.vocab_size = manifest.vocab_size
        self.dtype_name = manifest.dtype_name
        self.origin = manifest.origin

    @property
    def end_token(self) -> int | None:
        """The id that ended the run's documents, if a tokenizer's files or a flag named it."""
        tokenizer = self._manifest.tokenizer
        if tokenizer["files"] or self._manifest.flags.get("null_tokenizer_eod_id") is not None:
            return tokenizer["eod"]
        return None

    @property
    def is_chat(self) -> bool:
        """Whether the run trained on conversations."""
        return bool(self._manifest.flags.get("sft"))

    @property
    def chat_template_date(self) -> str | None:
        return self._manifest.flags.get("chat_template_date")

    @property
    def names_null_tokenizer(self) -> bool:
        """Whether the run asked for NullTokenizer, whose documents end with the last id by default.

        Any other run on bare token ids never said which id ends a document.
        """
        return self._manifest.flags.get("tokenizer_type") == "NullTokenizer"

    @property
    def weight_names(self) -> list[str]:
        keys = self._metadata.state_dict_metadata
        return [key.removeprefix(WEIGHT_PREFIX) for key in keys if key.startswith(WEIGHT_PREFIX)]

    @property
    def files(self) -> list[Path]:
        return [path for path in self.path.rglob("*") if path.is_file()]

    def tokenizer(self) -> Tokenizer:
        return load_saved_tokenizer(self.path / TOKENIZER_FOLDER, self._manifest.tokenizer)

    def read_weight(self, name: str, rows: range | None = None) -> Tensor:
        """Return a weight or only some rows of it, unpadded and in the master weights' type."""
        key = WEIGHT_PREFIX + name
        stored = self._metadata.state_dict_metadata.get(key)
        if not isinstance(stored, TensorStorageMetadata):
            raise UserError(f"{self.path} has no weight {name}; use another checkpoint")
        row_count, *columns = stored.size
        rows = range(row_count) if rows is None else rows
        weight = torch.empty(len(rows), *columns, dtype=stored.properties.dtype)
        offset = (rows.start, *[0] * len(columns))
        block = Block(key, shape=tuple(stored.size), offset=offset, tensor=weight)
        read_blocks(self.path, self._metadata, [block])
        return weight


def open_checkpoint(folder: str | Path, warn: Callable[[str], None]) -> Checkpoint:
    """Verify and open one `iter_*` folder, or the newest intact checkpoint in a --save folder."""
    found = find_checkpoint(Path(folder), warn)
    if found is None:
        raise UserError(
            f"{folder} holds no checkpoint; give a run's --save folder, or an iter_* folder in it"
        )
    return Checkpoint(found)
