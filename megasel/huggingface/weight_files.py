"""Reading slices of a model's weight files, and writing such files one tensor at a time.

Both directions handle safetensors. Reading also handles the pickles that older models come in.
"""

import json
import math
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megasel.data.tokenizers.huggingface import import_hf_package
from megasel.errors import UserError
from megasel.huggingface.hub import INDEX_FILE
from megasel.huggingface.names import StoredTensor

# These are safetensors' names for the types that a weight may have.
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
}

# A part of a tensor, with a slice for each dimension.
Block = tuple[slice, ...]


# Reading

_DAMAGE_REMEDY = "copy or download it again (in a git clone, run git lfs pull)"


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file, whose values have not been read yet."""

    file: Path
    name: str
    shape: tuple[int, ...]
    # The type has safetensors' name, such as BF16.
    dtype: str
    read: Callable[[Block], Tensor]


def tensors_in_files(files: Sequence[Path]) -> Iterator[FileTensor]:
    """Yield every tensor in `files`."""
    # A pickle has no header that could be read alone, so the one that was used last stays open.
    load_pickle = lru_cache(maxsize=1)(_load_pickle)

    def read_from_pickle(path: Path, name: str, block: Block) -> Tensor:
        return load_pickle(path)[name][block]

    for path in files:
        if path.suffix != ".bin":
            yield from _tensors_in_safetensors(path)
            continue
        for name, tensor in load_pickle(path).items():
            dtype = DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            read = partial(read_from_pickle, path, name)
            yield FileTensor(path, name, tuple(tensor.shape), dtype, read)


def _tensors_in_safetensors(path: Path) -> Iterator[FileTensor]:
    with _open_safetensors(path) as file:
        for name in file.keys():  # noqa: SIM118 (the file is not a dict)
            header = file.get_slice(name)
            read = partial(_read_from_safetensors, path, name)
            yield FileTensor(path, name, tuple(header.get_shape()), header.get_dtype(), read)


def _read_from_safetensors(path: Path, name: str, block: Block) -> Tensor:
    # The file is opened for each read, so that the pages of earlier tensors do not stay mapped.
    with _open_safetensors(path) as file:
        return file.get_slice(name)[block]


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    safetensors = import_hf_package("safetensors", "--init-from-hf")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}); {_DAMAGE_REMEDY}"
        ) from None


def _load_pickle(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a pytorch_model.bin, without running any code from it."""
    refusal = UserError(
        f"{path} is not a whole file of tensors alone, and megasel runs no code from a pickle; "
        f"{_DAMAGE_REMEDY}"
    )
    try:
        # `weights_only` lets a pickle build tensors and plain containers, and call nothing else.
        # torch cannot map the format that it wrote before version 1.6, which is not a zip file.
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # A damaged pickle can raise anything.
        raise refusal from None
    if not isinstance(loaded, dict):
        raise refusal
    if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in loaded.items()):
        raise refusal
    return {name: tensor.detach() for name, tensor in loaded.items()}


# Writing. A safetensors file holds the length of its header, that header as JSON, and then the
# tensors' values end to end. The library's own writer needs all of a file's tensors in memory.

_HEADER_LENGTH = struct.Struct("<Q")
# Spaces pad the header to a multiple of this, so that a reader can map the values in place.
_ALIGNMENT = 8


def write_shards(
    folder: Path,
    tensors: Sequence[StoredTensor],
    values_of: Callable[[StoredTensor], Tensor],
    dtype: torch.dtype,
    max_bytes: int,
) -> int:
    """Write `tensors` to safetensors files of up to `max_bytes`, and return their size in bytes.

    A larger tensor gets a file of its own. Only one tensor's values are in memory at a time.
    """
    by_name = {stored.name: stored for stored in tensors}
    hub = import_hf_package("huggingface_hub", "megasel export")
    split = hub.split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda stored: _size_in_bytes(stored, dtype),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_bytes,
    )
    for file_name, names in split.filename_to_tensors.items():
        shard_tensors = [by_name[name] for name in names]
        with (folder / file_name).open("wb") as file:
            file.write(_header(shard_tensors, dtype))
            for stored in shard_tensors:
                values = values_of(stored)
                assert (values.shape, values.dtype) == (stored.shape, dtype), stored.name
                file.write(values.reshape(-1).contiguous().view(torch.uint8).numpy().data)
                del values  # Otherwise it would live on while the next tensor is read.
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return split.metadata["total_size"]


def _size_in_bytes(stored: StoredTensor, dtype: torch.dtype) -> int:
    return math.prod(stored.shape) * dtype.itemsize


def _header(tensors: Sequence[StoredTensor], dtype: torch.dtype) -> bytes:
    """Return the bytes that come before the values of `tensors`, which follow in this order."""
    entries: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    start = 0
    for stored in tensors:
        end = start + _size_in_bytes(stored, dtype)
        entries[stored.name] = {
            "dtype": DTYPE_NAMES[dtype],
            "shape": stored.shape,
            "data_offsets": (start, end),
        }
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return _HEADER_LENGTH.pack(len(text)) + text
