"""Damage is named and passed over, and nothing in a checkpoint is ever run."""

import errno
import io
import json
import pickle
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from megasel.checkpoint.checksums import THREADED_BYTES, ChecksummedFile, find_damage, write_file
from megasel.checkpoint.finding import find_checkpoint
from megasel.checkpoint.folder import TRACKER
from megasel.checkpoint.manifest import FORMAT_VERSION, MANIFEST, DamageError, read_manifest
from megasel.checkpoint.storage import read_metadata
from tests.checkpoint.runs import (
    MOCK,
    assert_same_run,
    checkpoint,
    contents,
    copy_run,
    edit_manifest,
    into,
    message_of,
    refusal,
    same_tensors,
    saved,
    succeeded,
    tensors_in,
    train,
    train_each,
)

TENSORS = "__0_0.distcp"


def flip(path, offset=None, bit=1):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= bit
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def empty(path):
    path.write_bytes(b"")


@pytest.fixture
def run(unbroken, tmp_path):
    return copy_run(unbroken, tmp_path / "run", through=4)


@pytest.mark.parametrize("name", [TENSORS, ".metadata", MANIFEST])
@pytest.mark.parametrize("harm", [flip, truncate, empty, Path.unlink])
def test_a_damaged_file_is_named(name, harm, run):
    harm(checkpoint(run, 4) / name)
    warnings = []
    assert find_checkpoint(run, warnings.append).path == checkpoint(run, 2)
    assert len(warnings) == 1
    assert str(checkpoint(run, 4) / name) in warnings[0]

    harm(checkpoint(run, 2) / name)
    before, message = contents(run), refusal(MOCK + into(run))
    assert "has no whole checkpoint" in message
    assert all(str(checkpoint(run, iteration) / name) in message for iteration in (2, 4))
    assert contents(run) == before


@pytest.mark.quick
def test_the_run_falls_back_and_keeps_the_damaged_checkpoint(run, unbroken):
    path = checkpoint(run, 4)
    weight = next(t for key, t in tensors_in(path).items() if key.startswith("model."))
    flip(path / TENSORS, (path / TENSORS).read_bytes().index(weight.numpy().tobytes()))
    # The control: torch alone reads the wrong number without a word.
    assert not same_tensors(path, checkpoint(unbroken, 4))
    damaged = (path / TENSORS).read_bytes()

    output = train(MOCK + into(run) + "--save-interval 2").output
    assert f"warning: a checkpoint is damaged: {path / TENSORS} does not match" in output
    assert f"Falling back to {checkpoint(run, 2)}" in output
    assert_same_run(run, unbroken)
    assert (run / "set_aside_iter_0000004.1" / TENSORS).read_bytes() == damaged


def test_all_ranks_act_on_damage_that_one_finds(unbroken, tmp_path):
    """The ranks share the files out: the first checks the tensors, the second their metadata."""
    one, both = (copy_run(unbroken, tmp_path / name, through=4) for name in ("one", "both"))
    for path in (checkpoint(one, 4), checkpoint(both, 4)):
        flip(path / ".metadata")
    flip(checkpoint(both, 2) / TENSORS)
    jobs = [MOCK + into(folder) + "--exit-interval 3" for folder in (one, both)]
    fell_back, stopped = train_each(2, jobs)
    assert f"resumed from {checkpoint(one, 2)}" in succeeded(fell_back).output
    assert "has no whole checkpoint" in message_of(stopped)


def test_no_flipped_byte_of_the_manifest_changes_what_it_says(run):
    path = checkpoint(run, 4)
    original, size = read_manifest(path), (path / MANIFEST).stat().st_size
    for offset in range(size):
        # This bit turns format version 1 into 3, which must not pass for a newer format.
        flip(path / MANIFEST, offset, bit=2)
        with suppress(DamageError):
            assert read_manifest(path) == original
        flip(path / MANIFEST, offset, bit=2)


@pytest.mark.parametrize("harm", [empty, Path.unlink, lambda path: path.write_text("6")])
def test_a_wrong_tracker_hides_no_checkpoint(harm, run):
    harm(run / TRACKER)
    output = train(MOCK + into(run) + "--exit-interval 5").output
    assert f"warning: {run / TRACKER}" in output
    assert f"resumed from {checkpoint(run, 4)}" in output


def test_a_tracker_without_checkpoints_is_no_fresh_start(run):
    for iteration in saved(run):
        shutil.rmtree(checkpoint(run, iteration))
    assert f"names {checkpoint(run, 4)}, which is missing" in refusal(MOCK + into(run))


def test_a_tracker_that_was_set_back_is_obeyed(run):
    (run / TRACKER).write_text("2\n")
    output = train(MOCK + into(run) + "--exit-interval 3").output
    assert f"resumed from {checkpoint(run, 2)}" in output
    assert saved(run) == [2, 3]
    assert read_manifest(run / "set_aside_iter_0000004.1").iteration == 4


def test_a_file_that_may_be_whole_is_not_passed_over(run):
    """Permissions do not bind root, so the error is made here."""

    def opened(path, *arguments, original=Path.open, **options):
        if path == checkpoint(run, 4) / TENSORS:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path, *arguments, **options)

    message = refusal(MOCK + into(run), lambda: patch.object(Path, "open", opened))
    assert f"cannot read {checkpoint(run, 4) / TENSORS}: Permission denied" in message
    assert saved(run) == [2, 4]


def test_a_newer_format_is_refused_and_not_passed_over(run):
    path = checkpoint(run, 4) / MANIFEST
    content = json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}
    del content["crc32"]
    path.write_text(json.dumps(content))
    before, message = contents(run), refusal(MOCK + into(run))
    assert f"format version {FORMAT_VERSION + 1}" in message
    assert "upgrade megasel" in message
    assert contents(run) == before


def test_megatrons_own_checkpoint_is_recognised(tmp_path):
    (checkpoint(tmp_path, 4) / "mp_rank_00").mkdir(parents=True)
    (tmp_path / TRACKER).write_text("4")
    assert "Megatron-LM's own checkpoints" in refusal(f"{MOCK} --load {tmp_path}")


class Toucher:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def replace_with_valid_checksums(path, files):
    checksums = {name: write_file(path / name, data) for name, data in files.items()}
    edit_manifest(path, files=read_manifest(path).files | checksums)


@pytest.mark.quick
def test_code_in_the_metadata_is_not_run(run, tmp_path):
    path, marker = checkpoint(run, 4), tmp_path / "marker"
    replace_with_valid_checksums(path, {".metadata": pickle.dumps(Toucher(marker))})
    assert "which is not allowed" in refusal(f"{MOCK} --load {path}")
    assert not marker.exists()
    # The control: torch's own reader runs it.
    with suppress(AttributeError):
        tensors_in(path)
    assert marker.exists()


def test_code_in_place_of_a_tensor_is_not_run(run, tmp_path):
    path, marker, payload = checkpoint(run, 4), tmp_path / "marker", io.BytesIO()
    # With a tensor beside it, the archive looks whole and the pickle is reached.
    torch.save([torch.ones(1), Toucher(marker)], payload)
    metadata = read_metadata(path)
    for place in metadata.storage_data.values():
        place.offset, place.length = 0, payload.tell()
    files = {TENSORS: payload.getvalue(), ".metadata": pickle.dumps(metadata)}
    replace_with_valid_checksums(path, files)
    message = refusal(f"{MOCK} --load {path}")
    assert f"cannot load {path}" in message
    assert "Weights only load failed" in message
    assert not marker.exists()
    torch.load(path / TENSORS, weights_only=False)
    assert marker.exists()


def test_a_tensor_that_is_not_stored_is_named(run):
    path = checkpoint(run, 4)
    metadata = read_metadata(path)
    key, _ = metadata.state_dict_metadata.popitem()
    replace_with_valid_checksums(path, {".metadata": pickle.dumps(metadata)})
    assert f"it has no tensor {key}" in refusal(f"{MOCK} --load {path}")


def test_large_and_small_writes_add_up_to_the_files_checksum(tmp_path):
    parts = [b"head", bytes(range(256)) * (THREADED_BYTES // 100), b"tail"]
    with ChecksummedFile(tmp_path / "file") as file:
        for part in parts:
            file.write(part)
    whole = b"".join(parts)
    assert (tmp_path / "file").read_bytes() == whole
    assert file.checksum == (len(whole), zlib.crc32(whole))
    assert find_damage(tmp_path / "file", file.checksum) is None
