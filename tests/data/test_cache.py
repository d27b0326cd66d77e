import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megasel.data import cache as cache_module
from megasel.data.cache import Cache, default_cache_folder, identify_files
from megasel.errors import UserError
from tests.data.helpers import corpus_of, rows, splits_of, write_book

RANK = """
import sys
from pathlib import Path
from tests.data.helpers import corpus_of, splits_of

print("ready", flush=True)
sys.stdin.readline()
folder = Path(sys.argv[1])
corpus = corpus_of(folder, folder / "book.txt", log=print)
print(splits_of(corpus, train=500).train.order_fingerprint(500))
assert "torch" not in sys.modules
"""


def fill(folder):
    (folder / "file").write_text("whole")


def built_files(folder):
    files = sorted(folder.glob("cache/*/*"))
    return [path for path in files if not path.name.startswith(("manifest", "used-on"))]


def fail(folder):
    (folder / "file").write_text("half")
    raise KeyboardInterrupt


def test_ranks_that_start_together_build_once_and_agree(tmp_path, pytestconfig):
    write_book(tmp_path / "book.txt", 3000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", RANK, str(tmp_path)]
    ranks = [subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) for _ in range(4)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 4
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 4
    assert len({output.split()[-1] for output in outputs}) == 1
    assert "".join(outputs).count("training a") == "".join(outputs).count("tokenizing") == 1
    assert not list(tmp_path.glob("cache/*partial*"))


def test_builders_that_no_lock_keeps_apart_get_one_whole_entry(tmp_path, monkeypatch):
    def no_locks(*arguments, **options):
        raise NotImplementedError

    monkeypatch.setattr(cache_module.FileLock, "acquire", no_locks)
    all_building = threading.Barrier(3, timeout=60)

    def build(folder):
        (folder / "first").write_text(folder.name)
        all_building.wait()
        (folder / "second").write_text(folder.name)

    with ThreadPoolExecutor(3) as pool:
        (entry,) = set(pool.map(lambda _: Cache(tmp_path, print).entry("x", 1, 0, build), "abc"))
    assert (entry / "first").read_text() == (entry / "second").read_text()
    assert list(tmp_path.iterdir()) == [entry]


def test_an_interrupted_build_leaves_no_entry_and_a_finished_one_is_reused(tmp_path):
    cache = Cache(tmp_path, print)
    with pytest.raises(KeyboardInterrupt):
        cache.entry("x", 1, "key", fail)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    assert cache.entry("x", 1, "key", fill) == cache.entry("x", 1, "key", fail)


def test_kind_version_and_key_each_make_another_entry(tmp_path):
    names = [("x", 1, "a"), ("y", 1, "a"), ("x", 2, "a"), ("x", 1, "b")]
    assert len({Cache(tmp_path, print).entry(*name, fill) for name in names}) == 4


@pytest.mark.parametrize("name", ["file", "manifest.json"])
@pytest.mark.quick
def test_a_damaged_entry_is_built_again(tmp_path, name):
    entry = Cache(tmp_path, print).entry("x", 1, 0, fill)
    (entry / name).write_text("[")
    assert (Cache(tmp_path, print).entry("x", 1, 0, fill) / "file").read_text() == "whole"


def test_any_damaged_byte_of_any_entry_changes_no_sample(tmp_path):
    def samples():
        corpus = corpus_of(tmp_path, 1, books[0], 2, books[1], split="8,2")
        made = splits_of(corpus, valid=5)
        return rows(made.train), rows(made.valid)

    books = [write_book(tmp_path / f"{seed}.txt", 100, seed) for seed in range(2)]
    expected = samples()
    kinds = {
        (path.parent.name.partition("-")[0], path.name): path for path in built_files(tmp_path)
    }
    assert len(kinds) >= 12
    for path in kinds.values():
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        assert samples() == expected
        assert path.read_bytes() == whole


def test_an_entry_under_anothers_name_or_with_a_file_more_is_built_again(tmp_path):
    cache = Cache(tmp_path, print)
    entry, other = cache.entry("x", 1, 0, fill), cache.entry("x", 1, 1, lambda _: None)
    (entry / "more").touch()
    assert not (cache.entry("x", 1, 0, fill) / "more").exists()
    shutil.rmtree(entry)
    other.rename(entry)
    assert (cache.entry("x", 1, 0, fill) / "file").exists()


def test_only_what_a_dead_builder_left_is_removed(tmp_path):
    entry = Cache(tmp_path, print).entry("x", 1, 0, fill)
    (entry / "file").unlink()
    host, no_such_pid = socket.gethostname(), 2**22 + 1
    builders = [f"{host}-{no_such_pid}", f"{host}-{os.getpid()}", f"other-node-{no_such_pid}"]
    folders = [tmp_path / f"{entry.name}.partial-{builder}-0a0a" for builder in builders]
    for folder in folders:
        folder.mkdir()
    Cache(tmp_path, print).entry("x", 1, 0, fill)
    assert [folder.exists() for folder in folders] == [False, True, True]


def test_a_cache_that_cannot_be_written_names_the_flag(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(UserError, match="give --data-cache-path a writable folder"):
        Cache(tmp_path / "taken" / "cache", print).entry("x", 1, 0, fill)


def test_a_large_file_is_identified_by_its_stamps(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_HASHED_BYTES", 0)
    path = write_book(tmp_path / "book.txt")
    before = identify_files([path])
    assert identify_files([path]) == before
    os.utime(path, (0, 0))
    assert identify_files([path]) != before


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_cache_folder() == tmp_path / ".cache" / "megasel"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "scratch"))
    assert default_cache_folder() == tmp_path / "scratch" / "megasel"


def entry_of_age(folder, key, days):
    entry = Cache(folder, print).entry("x", 1, key, lambda f: (f / "file").write_bytes(bytes(9000)))
    for file in entry.iterdir():
        os.utime(file, (time.time() - days * 86400,) * 2)
    return entry


def test_the_least_recently_used_entries_go_until_the_rest_fit(tmp_path):
    entries = [entry_of_age(tmp_path, days, days) for days in (5, 4, 3, 2)]
    (mine := tmp_path / "my own folder").mkdir()
    (mine / "manifest.json").write_text("x" * 99000)
    Cache(tmp_path, print).entry("x", 1, 5, fail)
    said = []
    cache = Cache(tmp_path, said.append)
    cache.entry("x", 1, "new", fill)
    cache.evict(40000)
    assert not said
    cache.evict(20000)
    assert [entry.exists() for entry in entries] == [True, False, False, True]
    assert said[0].startswith("evicted 17.8 KiB")
    assert (mine / "manifest.json").exists()
    assert not list(tmp_path.glob("*partial*"))


def test_what_another_machine_may_still_use_is_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "other-node")
        entries = [entry_of_age(tmp_path, days, days) for days in (29, 31)]
    cache = Cache(tmp_path, print)
    entries.append(cache.entry("x", 1, "new", fill))
    cache.evict(1)
    assert [entry.exists() for entry in entries] == [True, False, True]


def test_a_job_keeps_its_entries_for_a_day_and_its_samples_for_good(tmp_path):
    def samples_with_no_room(seed):
        book = write_book(tmp_path / "book.txt", seed=seed)
        return splits_of(corpus_of(tmp_path, book, data_cache_size=1)).train

    running = samples_with_no_room(seed=0)
    its_entries = list(tmp_path.glob("cache/*/manifest.json"))
    samples_with_no_room(seed=1)
    assert [entry.exists() for entry in its_entries] == [True] * 4
    for file in tmp_path.glob("cache/*/*"):
        os.utime(file, (time.time() - 25 * 3600,) * 2)
    samples_with_no_room(seed=2)
    assert [entry.exists() for entry in its_entries] == [False] * 4
    assert rows(running) == rows(samples_with_no_room(seed=0))
