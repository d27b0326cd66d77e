"""Writing safetensors files one tensor at a time.

The library's writer wants a whole file's tensors in memory. The format is a JSON header and then
the tensors end to end, and all shapes are known beforehand, so it can be streamed instead.
"""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megasel.huggingface.hub import INDEX_FILE, WEIGHTS_FILE
from megasel.huggingface.names import Stored

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
}
ALIGNMENT = 8


def write_shards(
    folder: Path,
    tensors: Sequence[Stored],
    values_of: Callable[[Stored], Tensor],
    dtype: torch.dtype,
    max_bytes: int,
) -> int:
    """Returns the tensors' size in bytes. One above `max_bytes` gets a file of its own."""
    shards: list[list[Stored]] = []
    room = 0
    for stored in tensors:
        if _size(stored, dtype) > room:
            shards.append([])
            room = max_bytes
        shards[-1].append(stored)
        room -= _size(stored, dtype)
    total = sum(_size(stored, dtype) for stored in tensors)
    if len(shards) == 1:
        _write_file(folder / WEIGHTS_FILE, tensors, values_of, dtype)
        return total
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / name, shard, values_of, dtype)
        weight_map |= {stored.name: name for stored in shard}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return total


def _write_file(
    path: Path, tensors: Sequence[Stored], values_of: Callable[[Stored], Tensor], dtype: torch.dtype
) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for stored in tensors:
        start, end = end, end + _size(stored, dtype)
        header[stored.name] = {
            "dtype": DTYPE_CODES[dtype],
            "shape": stored.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for stored in tensors:
            values = values_of(stored)
            assert (values.shape, values.dtype) == (stored.shape, dtype), stored
            file.write(values.reshape(-1).contiguous().view(torch.uint8).numpy().data)
            del values


def _size(stored: Stored, dtype: torch.dtype) -> int:
    return math.prod(stored.shape) * dtype.itemsize
