"""Any part of a stored block is read exactly, and a bad block is refused without a crash."""

import io
import random
import sys
import zipfile
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

from megasel.checkpoint.blocks import Block
from megasel.checkpoint.storage import StoredBlock, read_blocks, read_metadata
from megasel.errors import UserError
from tests.checkpoint.runs import checkpoint, copy_run

VALUES = torch.arange(7 * 5, dtype=torch.float32).view(7, 5)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def read(data, offset=(0, 0), shape=VALUES.shape):
    """From between other bytes, as in a checkpoint's file."""
    target = torch.empty(shape)
    StoredBlock(io.BytesIO(b"before" + data + saved(-VALUES)), 6, len(data)).copy_to(target, offset)
    return target


@pytest.mark.quick
@pytest.mark.parametrize("buffer", [1, 45, 1 << 20])
@pytest.mark.parametrize("values", [VALUES, VALUES.double(), VALUES.flatten()])
def test_any_part_comes_through_a_buffer_of_any_size(values, buffer):
    pick = random.Random(0)
    with patch("megasel.checkpoint.storage.READ_BUFFER_BYTES", buffer):
        for _ in range(20):
            part = tuple(slice(*sorted(pick.sample(range(n + 1), 2))) for n in values.shape)
            got = read(saved(values), [span.start for span in part], values[part].shape)
            assert torch.equal(got, values[part].float())


@pytest.mark.quick
def test_no_read_is_larger_than_the_buffer():
    sizes = []

    class Watched(io.BytesIO):
        def readinto(self, buffer):
            sizes.append(len(buffer))
            return super().readinto(buffer)

    values = torch.ones(1 << 10, 1 << 10)
    data = saved(values)
    StoredBlock(Watched(data), 0, len(data)).copy_to(values[:, :3], (0, 9))
    assert max(sizes) == 1 << 20 < values.nbytes


def in_the_other_byte_order():
    with patch("sys.byteorder", "big" if sys.byteorder == "little" else "little"):
        return saved(VALUES)


def compressed():
    source, file = zipfile.ZipFile(io.BytesIO(saved(VALUES))), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (in_the_other_byte_order, "another byte order"),
        (compressed, "compressed"),
        (lambda: saved(VALUES.T.contiguous().T), "not one contiguous tensor"),
        (lambda: saved(VALUES.repeat(2, 1)[7:]), "not one contiguous tensor"),
        (lambda: saved([VALUES]), "not one contiguous tensor"),
        (lambda: saved(VALUES[:6].clone()), "smaller than the metadata says"),
        (lambda: saved(VALUES[:, :4].clone()), "smaller than the metadata says"),
    ],
)
def test_a_block_that_would_be_misread_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        read(data())


@pytest.mark.filterwarnings("ignore")
def test_no_flipped_byte_crashes_the_reader():
    data, survived = saved(VALUES), 0
    for at in range(len(data)):
        with suppress(Exception):
            read(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
            survived += 1
    assert VALUES.nbytes <= survived < len(data)


@pytest.mark.parametrize("kept", [0, 100, None])
def test_a_file_that_goes_bad_after_its_check_is_named(kept, unbroken, tmp_path):
    path = checkpoint(copy_run(unbroken, tmp_path / "run", through=2), 2)
    metadata, key, file = read_metadata(path), "model.words.weight", path / "__0_0.distcp"
    blocks = [Block(key, (101, 16), (0, 0), torch.empty(101, 16))]
    read_blocks(path, metadata, blocks)
    if kept is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"cannot load {path}: .*{file.name}: .*; use another"):
        read_blocks(path, metadata, blocks)
