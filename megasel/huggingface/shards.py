"""Writing a model's safetensors files, with one tensor in memory at a time."""

import json
import math
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from megasel.data.tokenizers.huggingface import require
from megasel.huggingface.hub import INDEX_FILE
from megasel.huggingface.names import Stored


def write_shards(
    folder: Path,
    tensors: Sequence[Stored],
    values_of: Callable[[Stored], Tensor],
    dtype: torch.dtype,
    max_bytes: int,
) -> int:
    """Returns the tensors' size in bytes. One above `max_bytes` gets a file of its own."""
    by_name = {stored.name: stored for stored in tensors}
    split = require("huggingface_hub", "megasel export").split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda stored: math.prod(stored.shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        places = _write_blank(folder / file, [by_name[name] for name in names], dtype)
        with (folder / file).open("r+b") as shard:
            for name in names:
                values = values_of(by_name[name])
                assert (values.shape, values.dtype) == (by_name[name].shape, dtype), name
                shard.seek(places[name], os.SEEK_END)
                shard.write(values.reshape(-1).contiguous().view(torch.uint8).numpy().data)
                del values
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return split.metadata["total_size"]


def _write_blank(path: Path, tensors: Sequence[Stored], dtype: torch.dtype) -> dict[str, int]:
    """Returns where each tensor starts, counted from the file's end.

    The library wants all of a file's tensors at once. Empty ones take no memory until written to.
    """
    library = require("safetensors", "megasel export")
    blanks = {stored.name: torch.empty(stored.shape, dtype=dtype) for stored in tensors}
    path.touch()
    mode = path.stat().st_mode
    try:
        require("safetensors.torch").save_file(blanks, path, {"format": "pt"})
    except library.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # The library's file is private to its owner, whatever the umask.
    with library.safe_open(path, "np") as file:
        names = file.offset_keys()[::-1]
    return dict(zip(names, accumulate(-blanks[name].nbytes for name in names), strict=True))
