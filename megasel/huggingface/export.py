"""Writing a checkpoint as a folder that transformers loads."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megasel.access import restrict
from megasel.checkpoint.reader import Checkpoint, open_checkpoint
from megasel.config.commands import DEFAULT_SHARD_BYTES, ExportConfig
from megasel.config.data import TokenizerConfig
from megasel.config.model import ModelConfig
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.errors import UserError
from megasel.huggingface.architectures import Architecture
from megasel.huggingface.hub import CONFIG_FILE
from megasel.huggingface.metadata import export_metadata
from megasel.huggingface.names import StoredTensor, stored_tensors
from megasel.huggingface.weight_files import write_shards
from megasel.sizes import format_size

STAGING_FOLDER = "export.partial"


def export_checkpoint(flags: ExportConfig, warn: Callable[[str], None]) -> str:
    """Export the checkpoint that `flags` name, and return a line that says what was written."""
    checkpoint = open_checkpoint(flags.load, warn)
    tokenizer = choose_tokenizer(flags.tokenizer_model, checkpoint)
    if not tokenizer.files and not flags.no_tokenizer:
        warn("the run had only token ids; to export a tokenizer too, give --tokenizer-model")
    includes_tokenizer = bool(tokenizer.files) and not flags.no_tokenizer
    metadata = export_metadata(checkpoint, tokenizer, includes_tokenizer, flags.dtype, warn)

    output = Path(flags.output)
    sources = [*checkpoint.files, *_local_tokenizer_files(flags.tokenizer_model)]
    with _staging_folder(output, sources) as folder:
        size = write_weights(
            checkpoint, metadata.architecture, metadata.dtype_name, folder, flags.max_shard_size
        )
        for name, content in metadata.files.items():
            (folder / name).write_bytes(content)
    with_or_without = "with" if includes_tokenizer else "without"
    return (
        f"wrote {output}: {metadata.architecture.family.class_name} from iteration "
        f"{checkpoint.iteration}, {format_size(size)} of {metadata.dtype_name}, "
        f"{with_or_without} a tokenizer"
    )


def choose_tokenizer(tokenizer_model: str | None, checkpoint: Checkpoint) -> Tokenizer:
    """Return the tokenizer that --tokenizer-model names, or else the checkpoint's."""
    given = load_tokenizer(TokenizerConfig(tokenizer_model=tokenizer_model))
    tokenizer = given or checkpoint.tokenizer()
    if tokenizer_model and tokenizer.min_embeddings > checkpoint.vocab_size:
        raise UserError(
            f"--tokenizer-model {tokenizer_model} has {tokenizer.vocab_size} tokens, but "
            f"the model has {checkpoint.vocab_size}; give the tokenizer that wrote its data"
        )
    return tokenizer


def _local_tokenizer_files(tokenizer_model: str | None) -> list[Path]:
    """Return the files that --tokenizer-model names. A name on the hub has none."""
    if not tokenizer_model:
        return []
    path = Path(tokenizer_model)
    return [file for file in (path, *path.glob("tokenizer*")) if file.is_file()]


# The weights


def write_weights(
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype_name: str,
    folder: Path,
    max_shard_bytes: int | None = None,
) -> int:
    """Write the checkpoint's weights as `architecture` stores them, and return their bytes."""
    family = architecture.family
    tensors = stored_tensors(family.naming, architecture.model, checkpoint.vocab_size)
    unplaced = set(checkpoint.weight_names) - {stored.weight for stored in tensors}
    if unplaced:
        raise UserError(
            f"{family.class_name} has no place for {min(unplaced)}; it cannot be exported"
        )
    dtype = getattr(torch, dtype_name)
    converter = _WeightConverter(checkpoint, architecture.model, dtype)
    max_bytes = max_shard_bytes or DEFAULT_SHARD_BYTES
    return write_shards(folder, tensors, converter.values_of, dtype, max_bytes)


class _WeightConverter:
    """Makes the tensors of an export from a checkpoint's weights.

    It holds the weight that it read last, since up to three tensors in a row are cut from one.
    The weights of a layer's experts can be far larger, so each tensor's rows are read on their own.
    """

    def __init__(self, checkpoint: Checkpoint, target: ModelConfig, dtype: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self._target = target
        self._dtype = dtype
        self._weight_names = set(checkpoint.weight_names)
        # This has at most one entry.
        self._last_read: dict[str, Tensor] = {}

    def values_of(self, stored: StoredTensor) -> Tensor:
        """Return the values of one tensor of the export. A bias that the run lacks is zeros."""
        if stored.weight not in self._weight_names and stored.weight.endswith(".bias"):
            return torch.zeros(stored.shape, dtype=self._dtype)
        if stored.weight not in self._last_read:
            self._last_read.clear()  # Free the previous weight before the next one is read.
        if stored.is_of_expert:
            exact = self._checkpoint.read_weight(stored.weight, stored.rows)
        else:
            exact = self._cut_rows(stored)
        values = exact.to(self._dtype)
        if self._dtype == torch.float16 and values.isinf().any():
            raise UserError(
                f"{stored.weight} reaches {exact.abs().max():g}, which float16 cannot hold; "
                "give --dtype bfloat16 or float32"
            )
        return values.T if stored.transposed else values

    def _cut_rows(self, stored: StoredTensor) -> Tensor:
        """Return the rows of `stored` as a view of its whole weight."""
        if stored.weight not in self._last_read:
            self._last_read[stored.weight] = self._read_weight(stored)
        return self._last_read[stored.weight][stored.rows.start : stored.rows.stop]

    def _read_weight(self, stored: StoredTensor) -> Tensor:
        """Read the whole weight behind `stored`, and adapt it to the target's form."""
        source = self._checkpoint.model
        target = self._target
        weight = self._checkpoint.read_weight(stored.weight)
        if stored.is_gain and source.apply_layernorm_1p != target.apply_layernorm_1p:
            return weight + (1 if source.apply_layernorm_1p else -1)
        if ".qkv." in stored.weight and source.query_groups != target.query_groups:
            # Each head gets its own copy of its group's keys and values.
            heads = weight.unflatten(0, (-1, source.head_size))
            queries, keys_and_values = heads.tensor_split([source.num_attention_heads])
            heads_per_group = target.query_groups // source.query_groups
            copies = keys_and_values.repeat_interleave(heads_per_group, 0)
            return torch.cat([queries, copies]).flatten(0, 1)
        return weight


# The output folder


@contextlib.contextmanager
def _staging_folder(output: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a folder to write into, and move its files to `output` when the block has succeeded.

    The folder lies inside `output`, which may be a mount point and so cannot be replaced by a
    rename. Only those who can read the files `sources` can read what is written.
    """
    staging = output / STAGING_FOLDER
    try:
        with contextlib.ExitStack() as undo:
            if not output.exists():
                output.mkdir(parents=True)
                undo.callback(output.rmdir)
                restrict(output, sources)
            _refuse_unless_empty(output)
            staging.mkdir()  # If two exports run at once, only one gets past this.
            undo.callback(shutil.rmtree, staging, ignore_errors=True)
            restrict(staging, sources)
            yield staging
            # config.json moves last, so that `output` looks like a model only once it is complete.
            files = sorted(staging.iterdir(), key=lambda file: file.name == CONFIG_FILE)
            for file in files:
                restrict(file, sources)
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            for file in files:
                undo.callback((output / file.name).unlink, missing_ok=True)
                file.rename(output / file.name)
            undo.pop_all()
        shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror or error}; give --output a folder in a "
            "writable place with free space"
        ) from None


def _refuse_unless_empty(output: Path) -> None:
    names = sorted(path.name for path in output.iterdir())
    if STAGING_FOLDER in names:
        raise UserError(
            f"--output {output} holds an export that is still running or was killed; wait for "
            "it, or empty the folder"
        )
    if names:
        raise UserError(
            f"--output {output} is not empty (it holds {names[0]}), and nothing is overwritten; "
            "give a new or empty folder"
        )
