"""What is made from a file is no more readable than that file."""

import os
import stat

import pytest

from megasel.access import restrict
from megasel.config.data import DataConfig, TokenizerConfig
from megasel.data.corpus import open_corpus
from tests.checkpoint.runs import SMALL, checkpoint, into, train
from tests.data.helpers import corpus_of, splits_of, write_book


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def source_in(folder, folder_mode=0o755, file_mode=0o644):
    folder.mkdir(folder_mode)
    book = write_book(folder / "book.txt")
    book.chmod(file_mode)
    return book


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [
        (0o755, 0o644, 0o644),
        (0o755, 0o666, 0o644),
        (0o711, 0o644, 0o644),
        (0o755, 0o640, 0o640),
        (0o750, 0o644, 0o640),
        (0o755, 0o600, 0o600),
        (0o700, 0o644, 0o600),
    ],
)
@pytest.mark.quick
def test_the_file_and_the_folders_above_it_count(tmp_path, folder_mode, file_mode, expected):
    (tmp_path / "link").symlink_to(source_in(tmp_path / "data", folder_mode, file_mode))
    (derived := tmp_path / "derived").touch()
    restrict(derived, [source_in(tmp_path / "public"), tmp_path / "link"])
    assert mode_of(derived) == expected


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files to any group")
def test_one_groups_data_stays_that_groups_and_two_groups_data_is_private(tmp_path):
    sources = [source_in(tmp_path / str(group), file_mode=0o640) for group in (41, 42)]
    for group, source in enumerate(sources, start=41):
        os.chown(source, -1, group)
    (derived := tmp_path / "derived").touch()
    restrict(derived, sources[:1])
    assert (mode_of(derived), derived.stat().st_gid) == (0o640, 41)
    restrict(derived, sources)
    assert mode_of(derived) == 0o600


def test_a_pipe_counts_as_private(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (derived := tmp_path / "derived").touch()
    restrict(derived, [tmp_path / "pipe"])
    assert mode_of(derived) == 0o600


def test_cache_entries_follow_their_corpus_also_when_it_is_closed_later(tmp_path):
    book = source_in(tmp_path / "data")
    for file_mode, expected in ((0o644, 0o755), (0o600, 0o700)):
        book.chmod(file_mode)
        splits_of(corpus_of(tmp_path, book))
        entries = [path.parent for path in tmp_path.glob("cache/*/manifest.json")]
        assert [mode_of(entry) for entry in entries] == [expected] * 4


def test_the_default_cache_is_closed_with_all_that_it_already_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "megasel").mkdir()
    data = DataConfig((str(source_in(tmp_path / "data")),))
    open_corpus(data, TokenizerConfig(vocab_size=300), lambda _: None)
    assert mode_of(tmp_path / "megasel") == 0o700


def test_checkpoints_follow_their_corpus_and_their_earlier_checkpoint(tmp_path):
    public = source_in(tmp_path / "public")
    private = source_in(tmp_path / "private", file_mode=0o600)
    modes = []
    for end, book in enumerate([public, private, public], start=3):
        flags = f"--data-path {book} --vocab-size 300 --train-iters {end} --lr-decay-style constant"
        train(f"{SMALL} {flags} {into(tmp_path / 'run')} --keep-last-checkpoints 1")
        modes.append(mode_of(checkpoint(tmp_path / "run", end)))
    assert modes == [0o755, 0o700, 0o700]


def test_checkpoints_follow_their_tokenizer(tmp_path):
    book = source_in(tmp_path / "public")
    corpus_of(tmp_path, book, tokenizer=TokenizerConfig(vocab_size=300)).tokenizer.save(tmp_path)
    for file_mode, expected in ((0o644, 0o755), (0o600, 0o700)):
        (tmp_path / "tokenizer.model").chmod(file_mode)
        flags = f"--data-path {book} --tokenizer-model {tmp_path}/tokenizer.model --train-iters 3"
        train(f"{SMALL} {flags} {into(tmp_path / str(file_mode))}")
        assert mode_of(checkpoint(tmp_path / str(file_mode), 3)) == expected


def test_checkpoints_follow_their_imported_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    for file_mode, expected in ((0o644, 0o755), (0o600, 0o700)):
        (tmp_path / "model/model.safetensors").chmod(file_mode)
        flags = f"--init-from-hf {tmp_path}/model --mock-data --train-iters 3"
        train(f"{SMALL} {flags} {into(tmp_path / str(file_mode))}")
        assert mode_of(checkpoint(tmp_path / str(file_mode), 3)) == expected
