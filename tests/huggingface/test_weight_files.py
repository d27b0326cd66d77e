"""megasel writes a safetensors file a tensor at a time, with the library's own bytes."""

from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from megasel.huggingface.weight_files import DTYPE_NAMES, write_shards


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
@pytest.mark.quick
def test_a_shard_is_the_file_that_the_library_writes(tmp_path, dtype):
    # The library stores tensors in the order of their names.
    values = {"a.bias": torch.randn(7).to(dtype), "b.weight": torch.randn(3, 5).to(dtype)}
    tensors = [SimpleNamespace(name=name, shape=tuple(each.shape)) for name, each in values.items()]
    write_shards(tmp_path, tensors, lambda stored: values[stored.name], dtype, max_bytes=1000)
    written = (tmp_path / "model.safetensors").read_bytes()
    assert written == safetensors.torch.save(values, {"format": "pt"})
    values["a.bias"][0] += 1
    assert written != safetensors.torch.save(values, {"format": "pt"})
