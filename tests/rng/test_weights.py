"""Initial weights: their exact values, and what drawing them costs."""

import hashlib
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megasel.device.memory import MemoryMeter
from megasel.rng import streams
from megasel.rng.streams import BitStream, fill_normal
from tests.ranks import on_ranks

KEY = 0xA6B4BB783B0942DD966076CB66B964A8
STD = 0.02


def drawn(shape, offset, columns, dtype=torch.float32, key=KEY):
    piece = torch.empty(shape, dtype=dtype)
    fill_normal(piece, key, offset, columns, STD)
    return piece


def digest(piece):
    return hashlib.sha256(piece.numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("shape", "offset", "columns", "expected"),
    [
        ((5, 3), (2, 1), 7, "10cf4c2afe37f919"),
        ((300, 333), (11, 0), 333, "ad0edf6b37c86cad"),
        ((200, 65), (3, 130), 1001, "fb5935d2bd0f20d9"),
        ((200, 65), (3, 130), 4097, "dd177073e2825ba9"),
        ((200, 64), (3, 129), 4096, "938c426a4087e086"),
        ((1, 2000), (1 << 22, 2000), 4000, "14e17d7766834ec3"),
    ],
)
def test_a_seed_keeps_its_weights(shape, offset, columns, expected):
    assert digest(drawn(shape, offset, columns)) == expected
    assert digest(drawn(shape, offset, columns, key=KEY + 1)) != expected


@given(
    st.tuples(st.integers(1, 300), st.integers(1, 40)),
    st.tuples(st.integers(0, 5), st.integers(0, 5)),
    st.sampled_from([0, 1, 1000, 1023, 1024, 5001]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_each_value_is_the_normal_quantile_of_its_own_bits(shape, offset, further, dtype):
    columns = offset[1] + shape[1] + further
    starts = [(offset[0] + row) * columns + offset[1] for row in range(shape[0])]
    stream = BitStream()
    bits = np.stack([stream.read(KEY, start, shape[1], np.uint32) for start in starts])
    expected = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**32)) * STD
    assert torch.equal(drawn(shape, offset, columns, dtype), expected.to(dtype))


def test_a_row_parallel_weight_is_seeded_per_batch_and_not_per_row():
    def seedings():
        with mock.patch.object(BitStream, "read", autospec=True, side_effect=real) as read:
            drawn((3000, 64), (0, 64), 4096)
        return read.call_count

    real = BitStream.read
    assert seedings() == 12
    with mock.patch.object(streams, "NORMAL_BATCH", 64):
        assert seedings() == 3000


def scratch_share(rows, scratch_bytes):
    """Of the piece's size. On a device the bits are a tensor too, so here they are copied."""
    streams.SCRATCH_BYTES = scratch_bytes
    with closing(MemoryMeter(torch.device("cpu"))) as meter:
        piece = torch.empty(rows, 512)
        before = meter.live_bytes()
        with mock.patch.object(torch, "from_numpy", torch.tensor), meter.record() as record:
            fill_normal(piece, KEY, (0, 512), 4096, STD)
    return (record.peak_bytes - before) / piece.nbytes


def test_scratch_space_is_at_most_a_quarter_of_the_piece():
    # The margin is for tensors that hold one number.
    assert 0.125 < on_ranks(1, scratch_share, 300, streams.SCRATCH_BYTES)[0] < 0.251
    assert on_ranks(1, scratch_share, 300, 4)[0] > 0.5
