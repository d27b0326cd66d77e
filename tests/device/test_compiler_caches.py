"""Each node's own folders for what Inductor and Triton compile."""

import os
import socket
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from torch._inductor.runtime.cache_dir_utils import cache_dir

from megasel.config.launch import Launch
from megasel.config.reading import parse_config
from megasel.device.compiler_caches import give_node_its_own_caches
from megasel.parallel.joining import process_group
from tests.ranks import on_ranks

triton = pytest.importorskip("triton")


def caches_of_two_nodes(shared, variables, joins=True):
    return [on_ranks(1, caches, shared, node, variables, joins)[0] for node in ("a", "b")]


def caches(shared, node, variables, joins):
    """The folders that Inductor and Triton themselves would use."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME"):
        os.environ.pop(name, None)
    os.environ.update(variables)
    tempfile.tempdir, socket.gethostname = str(shared), lambda: node
    cache_dir()  # As importing torch's compiler does, which sets the variable.
    if joins:
        with process_group(parse_config(["--distributed-backend", "gloo"]), Launch()):
            pass
    return Path(cache_dir()), Path(triton.knobs.cache.dir)


def test_nodes_that_share_their_folders_share_no_cache(tmp_path):
    first, second = caches_of_two_nodes(tmp_path, {})
    assert len({*first, *second}) == 4
    assert all(folder.is_relative_to(tmp_path) for folder in first + second)
    first, second = caches_of_two_nodes(tmp_path, {}, joins=False)
    assert first == second


def test_the_users_folders_win(tmp_path):
    mine = tmp_path / "inductor", tmp_path / "triton"
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(mine[0]), "TRITON_CACHE_DIR": str(mine[1])}
    assert caches_of_two_nodes(tmp_path, variables) == [mine, mine]
    first, second = caches_of_two_nodes(tmp_path, {"TRITON_HOME": str(mine[1])})
    assert first[1] == second[1] == mine[1] / ".triton" / "cache"
    assert first[0] != second[0]


@pytest.fixture
def chosen_cache(monkeypatch, tmp_path):
    """Returns the folder that this node takes when `tmp_path` is its temporary folder."""

    def choose():
        with mock.patch.dict(os.environ):
            os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
            give_node_its_own_caches()
            return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return choose


def test_the_default_folder_is_closed_to_others_and_kept(chosen_cache, tmp_path):
    tmp_path.chmod(0o1777)
    folder = chosen_cache().parent
    assert folder.parent == tmp_path.resolve()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert chosen_cache().parent == folder


@pytest.mark.parametrize("flaw", ["writable", "link", "owner", "replaceable"])
def test_a_folder_that_others_could_fill_is_not_used(chosen_cache, tmp_path, flaw):
    folder = chosen_cache().parent
    if flaw == "writable":
        folder.chmod(0o770)
    elif flaw == "link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    elif flaw == "replaceable":
        tmp_path.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    assert not chosen_cache().resolve().is_relative_to(tmp_path.resolve())
