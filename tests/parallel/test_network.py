"""Sockets on a cluster. Two network namespaces, joined by a veth pair, stand in for two nodes."""

import ctypes
import os
import resource
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from megasel.config.launch import detect_launch
from megasel.config.reading import parse_config
from megasel.parallel import joining
from megasel.parallel.mesh import build_mesh
from tests.ranks import on_ranks, pretrain, words

FLAGS = "--distributed-backend gloo --distributed-timeout-minutes 1"
INTERFACE = "GLOO_SOCKET_IFNAME"
ADDRESSES = ("192.0.2.1", "192.0.2.2")
NEW_HOST_NAME = 0x04000000  # CLONE_NEWUTS
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])


@contextmanager
def namespace():
    """The id of a process that holds a new namespace, until its input is closed."""
    command = ["unshare", "--net", "--uts", "sh", "-c", "echo ready; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot make namespaces, which takes root")
        yield holder.pid


@pytest.fixture(scope="module")
def nodes():
    programs = [shutil.which(name, path=SEARCH_PATH) for name in ("ip", "nsenter", "unshare")]
    if not all(programs):
        pytest.skip("needs iproute2 and util-linux")

    def ip(node, arguments, check=True):
        command = ["nsenter", f"--target={node}", "--net", programs[0], *arguments.split()]
        return subprocess.run(command, check=check, timeout=60).returncode

    with ExitStack() as stack:
        nodes = [stack.enter_context(namespace()) for _ in ADDRESSES]
        if ip(nodes[0], f"link add wire0 type veth peer name wire1 netns {nodes[1]}", check=False):
            pytest.skip("cannot make a veth pair")
        for index, node in enumerate(nodes):
            # An interface that comes first by name and by address, and leads nowhere.
            ip(node, "link add idle type veth peer name idle-end")
            ip(node, "address add 10.0.0.1/24 dev idle")
            ip(node, f"address add {ADDRESSES[index]}/24 dev wire{index}")
            for name in ("lo", "idle", f"wire{index}"):
                ip(node, f"link set {name} up")
        yield nodes


def joined():
    """Every rank's interface, as told over gloo."""
    launch = detect_launch(os.environ)
    config = parse_config(words(FLAGS), launch.world_size)
    with joining.process_group(config, launch) as device:
        return build_mesh(config, device).gather(os.environ.get(INTERFACE))


def joined_from(nodes, host_names, own_name=ADDRESSES[0], chosen=None, choose=True):
    """Two ranks on each node. The first node calls itself `own_name`."""
    node = int(os.environ["RANK"]) // 2
    libc = ctypes.CDLL(None)
    with Path(f"/proc/{nodes[node]}/ns/net").open() as network:
        assert libc.setns(network.fileno(), 0) == 0
    assert libc.unshare(NEW_HOST_NAME) == 0
    socket.sethostname(host_names[node])
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR=ADDRESSES[0] if node else own_name)
    os.environ[INTERFACE] = chosen[node] if chosen else ""
    if not choose:
        joining.choose_gloo_interface = lambda store, launch: None
    return joined()


LOOPBACK = ("localhost", "localhost")
WIRES = ["wire0", "wire0", "wire1", "wire1"]


@pytest.mark.parametrize(
    ("host_names", "own_name", "expected"),
    [
        (LOOPBACK, ADDRESSES[0], WIRES),
        (LOOPBACK, "localhost", WIRES),
        # gloo also takes loopback if the name is another machine's.
        (ADDRESSES[::-1], ADDRESSES[0], WIRES),
        # A host name that serves is left to gloo.
        (("localhost", ADDRESSES[1]), "localhost", ["wire0", "wire0", "", ""]),
    ],
)
def test_nodes_meet_whatever_their_host_names_resolve_to(nodes, host_names, own_name, expected):
    assert on_ranks(4, joined_from, nodes, host_names, own_name) == [expected] * 4


def test_left_alone_gloo_listens_on_loopback(nodes):
    with pytest.raises(AssertionError, match="could not join the job"):
        on_ranks(4, joined_from, nodes, LOOPBACK, ADDRESSES[0], None, False)


def test_the_users_interface_wins(nodes):
    chosen = ("", "wire1")
    assert on_ranks(4, joined_from, nodes, LOOPBACK, "localhost", chosen) == [WIRES] * 4
    with pytest.raises(AssertionError, match="could not join the job"):
        on_ranks(4, joined_from, nodes, LOOPBACK, ADDRESSES[0], ("lo", "lo"))


def test_several_launchers_on_one_machine_stay_on_loopback():
    environment = {"LOCAL_WORLD_SIZE": "1", INTERFACE: ""}
    assert on_ranks(2, joined, environment=environment) == [["", ""]] * 2


def test_an_unknown_interface_is_refused():
    run = pretrain("", check=False, environment={INTERFACE: "lo,missing0"})
    assert run.statuses == [2]
    assert f"{INTERFACE} is lo,missing0, but" in run.output


def limits_around_joining():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard // 2, hard))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    joined()
    return before, *resource.getrlimit(resource.RLIMIT_NOFILE)


def test_a_rank_may_open_as_many_files_as_its_hard_limit_allows():
    ((before, soft, hard),) = on_ranks(1, limits_around_joining)
    assert before < soft == hard
