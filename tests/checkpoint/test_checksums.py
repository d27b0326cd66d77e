"""A checksummed file holds what it was given, and is on the disk once it is closed."""

import os
import random
import zlib
from unittest.mock import patch

import pytest

from megasel.checkpoint.checksums import WRITE_BACK_BYTES, Checksum, ChecksummedFile, write_file

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("refusal", [None, OSError(22, "Invalid argument")])
def test_writing_back_early_changes_no_byte_and_may_be_refused(tmp_path, refusal):
    large = random.Random(0).randbytes(WRITE_BACK_BYTES // 2)
    pieces = [b"header", large, large, b"between", large, large, b"end"]
    advice = patch.object(os, "posix_fadvise", wraps=os.posix_fadvise, side_effect=refusal)
    with advice as calls, ChecksummedFile(tmp_path / "file") as file:
        for piece in pieces:
            file.write(piece)
    whole = b"".join(pieces)
    assert calls.call_count == 2
    assert (tmp_path / "file").read_bytes() == whole
    assert file.checksum == Checksum(len(whole), zlib.crc32(whole))


def test_closing_syncs_the_whole_file(tmp_path):
    synced_sizes = []

    def note_size(descriptor):
        synced_sizes.append(os.fstat(descriptor).st_size)

    with patch.object(os, "fsync", note_size):
        write_file(tmp_path / "file", b"small enough to be buffered")
    assert synced_sizes == [(tmp_path / "file").stat().st_size]
