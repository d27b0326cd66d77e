"""Writing a model's safetensors files, with one tensor in memory at a time."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megasel.data.tokenizers.huggingface import require
from megasel.huggingface.hub import INDEX_FILE, WEIGHTS_FILE
from megasel.huggingface.names import Stored


def write_shards(
    folder: Path,
    tensors: Sequence[Stored],
    values_of: Callable[[Stored], Tensor],
    dtype: torch.dtype,
    max_bytes: int,
) -> int:
    """Returns the tensors' size in bytes. One above `max_bytes` gets a file of its own."""
    sizes = [math.prod(stored.shape) * dtype.itemsize for stored in tensors]
    shards: list[list[Stored]] = []
    room = 0
    for stored, size in zip(tensors, sizes, strict=True):
        if size > room:
            shards.append([])
            room = max_bytes
        shards[-1].append(stored)
        room -= size
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / (name if len(shards) > 1 else WEIGHTS_FILE), shard, values_of)
        weight_map |= {stored.name: name for stored in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return sum(sizes)


def _write_file(path: Path, shard: Sequence[Stored], values_of: Callable[[Stored], Tensor]) -> None:
    """The library takes all of a file's tensors at once, so they wait for it on the disk."""
    library = require("safetensors.torch", "megasel export")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        mapped = {t.name: _on_disk(values_of(t), Path(scratch, t.name)) for t in shard}
        try:
            library.save_file(mapped, path, {"format": "pt"})
        except require("safetensors").SafetensorError as error:
            raise OSError(str(error)) from None
        del mapped  # NFS cannot remove a folder whose files are mapped.
        # The library's file is private to its owner, whatever the umask.
        shutil.copymode(Path(scratch, shard[0].name), path)


def _on_disk(values: Tensor, path: Path) -> Tensor:
    path.write_bytes(values.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    mapped = torch.from_file(str(path), shared=True, size=values.numel(), dtype=values.dtype)
    return mapped.view(values.shape)
