import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.data.indexed import HEADER, MAGIC, IndexedDataset, IndexedWriter
from megasel.errors import UserError
from tests.data.helpers import (
    corpus_of,
    random_documents,
    read_documents,
    rows,
    splits_of,
    write_documents,
)


@pytest.fixture
def prefix(tmp_path):
    return write_documents(tmp_path / "données du web", random_documents(20))


@settings(max_examples=60)
@given(st.lists(st.lists(st.lists(st.integers(0, 65535), max_size=5), max_size=3), max_size=6))
@pytest.mark.quick
def test_documents_survive_a_round_trip(tmp_path_factory, documents):
    prefix = write_documents(tmp_path_factory.mktemp("pair") / "data", documents)
    assert read_documents(prefix) == documents


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_file_cut_off_anywhere_is_named(prefix, suffix):
    path = Path(prefix + suffix)
    whole = path.read_bytes()
    for size in [*range(40), *range(40, len(whole), 17), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match=f"données du web\\{suffix}"):
            IndexedDataset(prefix)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_missing_half_is_named(tmp_path, prefix, suffix):
    Path(prefix + suffix).unlink()
    with pytest.raises(UserError, match=f"cannot read .*web\\{suffix}"):
        corpus_of(tmp_path, prefix)


def test_a_pair_from_different_runs_is_refused(tmp_path, prefix):
    other = write_documents(tmp_path / "other", random_documents(40, seed=1))
    Path(other + ".bin").replace(prefix + ".bin")
    with pytest.raises(UserError, match=r"web\.bin has .* belongs to another index"):
        IndexedDataset(prefix)


@settings(max_examples=60)
@given(st.integers(0, HEADER.size + 12 * 6 - 1), st.integers(0, 7))
def test_a_flipped_bit_in_the_header_lengths_or_offsets_is_refused(tmp_path_factory, byte, bit):
    folder = tmp_path_factory.mktemp("flip")
    prefix = write_documents(folder / "data", [[[k] * 10] for k in range(6)])
    index = bytearray(Path(prefix + ".idx").read_bytes())
    index[byte] ^= 1 << bit
    Path(prefix + ".idx").write_bytes(index)
    with pytest.raises(UserError, match=r"data\.idx"):
        splits_of(corpus_of(folder, prefix, split="1"))


@pytest.mark.parametrize("token", [1000, -1])
def test_a_token_outside_the_vocabulary_is_refused_on_opening(tmp_path, token):
    prefix = write_documents(tmp_path / "data", [[[1] * 50], [[token]], [[2] * 50]], np.int32)
    with pytest.raises(UserError, match=rf"data\.bin holds token {token}, outside .* 1,000"):
        corpus_of(tmp_path, prefix)


def test_a_token_that_the_spot_check_misses_is_refused_on_reading(tmp_path, monkeypatch):
    monkeypatch.setattr("megasel.data.indexed.SPOT_CHECK_TOKENS", 1)
    prefix = write_documents(tmp_path / "data", [[[1, 1000] + [1] * 999]])
    samples = splits_of(corpus_of(tmp_path, prefix, split="1")).train
    with pytest.raises(UserError, match=r"data\.bin holds token 1000"):
        rows(samples)


def test_tokens_beyond_4_gib_are_read(tmp_path):
    lengths = [2**30, 2**30, 2**30, 17]
    offsets = [0, 2**31, 2**32, 3 * 2**31]
    body = struct.pack("<4i4q5q", *lengths, *offsets, *range(5))
    (tmp_path / "big.idx").write_bytes(HEADER.pack(MAGIC, 1, 8, 4, 5) + body)
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(offsets[-1])  # The hole takes no space.
        file.write(np.arange(17, dtype="<u2").tobytes())
    corpus = corpus_of(tmp_path, tmp_path / "big", split="3,1")
    assert rows(splits_of(corpus, train=0, valid=1).valid) == [list(range(17))]
    train = splits_of(corpus, seq_length=2**16).train
    assert len(train) == 3 * 2**14 - 1
    assert train.order.starts[-1].tolist() == [2, 2**30 - 2**16]


@pytest.mark.quick
def test_offsets_beyond_4_gib_are_written(tmp_path):
    with IndexedWriter(tmp_path / "big", np.uint16) as writer:
        writer.token_count = 2**32
        writer.add([1, 2, 3], np.array([2, 1], np.int32), [2])
        writer.commit()
    offsets = struct.unpack_from("<2q", (tmp_path / "big.idx").read_bytes(), HEADER.size + 8)
    assert offsets == (2**33, 2**33 + 4)


def test_a_writer_without_commit_leaves_the_old_pair_and_nothing_else(tmp_path, prefix):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with IndexedWriter(prefix, np.uint16) as writer:
        writer.add([1, 2], [2], [1])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
