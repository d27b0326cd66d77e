"""Joining the job's default process group, and explaining the failures of its network.

On a cluster a rank's sockets also need enough open files, and an address that other nodes reach.

torch's flight recorder needs no setting here. From torch 2.11 on, it records NCCL's latest
collectives by default, and each rank writes its record to a file when a collective times out.
"""

import ipaddress
import os
import re
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlparse

import psutil
import torch
import torch.distributed as dist

from megasel.config.launch import Launch
from megasel.config.run import Config
from megasel.device.compiler_caches import give_node_its_own_caches
from megasel.device.kernels import choose_device, configure_cuda
from megasel.device.memory import use_expandable_segments
from megasel.errors import UserError
from megasel.parallel.watchdog import Watchdog

# The environment variable that names the network interfaces on which gloo listens.
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
# NCCL ends its message with these words and the cause.
NCCL_CAUSE = "Last error:"


@contextmanager
def process_group(config: Config, launch: Launch) -> Iterator[torch.device]:
    """Join the job, and yield this rank's device. A failure to communicate becomes a UserError."""
    configure_cuda(config.run.deterministic_mode)
    give_node_its_own_caches()
    raise_open_file_limit()
    device = choose_device(config.parallel.distributed_backend, launch.local_rank)
    if device.type == "cuda":
        use_expandable_segments()
    timeout = timedelta(minutes=config.parallel.distributed_timeout_minutes)

    with closing(Watchdog(launch, device)) as watchdog:
        try:
            _join(launch, device, timeout, watchdog)
        except RuntimeError as error:
            raise UserError(
                f"rank {launch.rank} of {launch.world_size} could not join the job "
                f"({_cause(error, watchdog)}); check that all ranks started, and that they can "
                "reach MASTER_ADDR at a free MASTER_PORT"
            ) from None
        try:
            yield device
        except UserError:
            if launch.world_size == 1:
                # The calling script can then train again.
                dist.destroy_process_group()
            raise
        except RuntimeError as error:
            if not _is_communication_error(error):
                raise
            raise UserError(_explain_communication_error(error, launch, watchdog)) from None
    # This is left out after an error, since it would wait for ranks that are stuck in a collective.
    dist.destroy_process_group()


def _join(launch: Launch, device: torch.device, timeout: timedelta, watchdog: Watchdog) -> None:
    store = _connect_to_store(launch, timeout)
    watchdog.connect(dist.PrefixStore("roll-call", store))
    choose_gloo_interface(store, launch)
    # With a `device_id`, each new group would be split from this one, which takes every rank.
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=launch.rank,
        world_size=launch.world_size,
        timeout=timeout,
    )


def _connect_to_store(launch: Launch, timeout: timedelta) -> dist.Store:
    """Return the job's key-value store, under a prefix that no earlier run has used."""
    store: dist.Store = dist.HashStore()
    if launch.rendezvous:
        # Told the true world size, rank 0 would wait here for all ranks, before its watchdog can
        # ask who is missing.
        meetings = dist.rendezvous(launch.rendezvous, launch.rank, world_size=1, timeout=timeout)
        store, _, _ = next(meetings)
    # torchrun's store outlives a restart, and the dead ranks' keys would hang the new ones.
    store = dist.PrefixStore(f"attempt-{launch.restarts}", store)
    # So would the keys of an earlier run in the same script. Each rank counts those for itself.
    run_number = store.add(f"runs-of-rank-{launch.rank}", 1)
    return dist.PrefixStore(f"run-{run_number}", store)


def _is_communication_error(error: RuntimeError) -> bool:
    # gloo has no exception type of its own, but names its source file.
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def _explain_communication_error(error: RuntimeError, launch: Launch, watchdog: Watchdog) -> str:
    """Return the message for a collective or transfer that failed during the run."""
    if NCCL_CAUSE in str(error):
        return (
            f"NCCL failed on rank {launch.rank} ({_first_sentence(error)}); start again "
            "with NCCL_DEBUG=INFO to see more"
        )
    return (
        f"rank {launch.rank} lost contact with another rank ({_cause(error, watchdog)}); "
        "look for that rank's own error, or raise --distributed-timeout-minutes if it was "
        "only slow. With --load, the next start resumes from the last checkpoint"
    )


def _cause(error: RuntimeError, watchdog: Watchdog) -> str:
    """Name the ranks that the job timed out on, or else quote the error."""
    has_timed_out = bool(re.search("timed out|timeout", str(error), re.IGNORECASE))
    ranks = watchdog.blame(has_timed_out)
    return f"timed out waiting for {ranks}" if ranks else _first_sentence(error)


def _first_sentence(error: Exception) -> str:
    """Return the start of the error's cause, without the `[file.cc:123]` that torch puts first."""
    _, _, cause = str(error).rpartition(NCCL_CAUSE)
    line, _, _ = cause.strip().partition("\n")
    if not line.startswith("["):
        return line
    _, _, message = line.partition("] ")
    return message.split(". ")[0]


def raise_open_file_limit() -> None:
    """Allow as many open files as the hard limit does.

    Each gloo group of all ranks has a socket for each rank, and the usual soft limit is 1,024.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The kernel may refuse so many, and a small job needs no more than it has.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def choose_gloo_interface(store: dist.Store, launch: Launch) -> None:
    """In a job of several nodes, keep gloo off the loopback interface. Every rank must call this.

    gloo listens on loopback if the host name resolves to nothing better. It is then pointed at the
    interface that leads to the other nodes, unless the user has chosen one.
    """
    users_choice = os.environ.get(INTERFACE_VARIABLE)
    if users_choice:
        _check_interfaces_exist(users_choice)
    if launch.world_size <= launch.local_world_size:
        return

    master = urlparse(launch.rendezvous or "").hostname or os.environ["MASTER_ADDR"]
    address = _address_towards(master)
    store.set(f"address-{launch.rank}", address)
    host_address = _own_address(socket.socket.bind, socket.gethostname(), port=0)
    if users_choice or host_address:
        return

    # The first node may know itself only as loopback, and then takes the route to another node.
    address = address or _address_towards_another_node(store, launch)
    for name, entries in psutil.net_if_addrs().items():
        if address and any(entry.address == address for entry in entries):
            os.environ[INTERFACE_VARIABLE] = name


def _check_interfaces_exist(names: str) -> None:
    """Refuse a comma-separated list that names an interface which this host lacks."""
    interfaces = psutil.net_if_addrs()
    if not set(names.split(",")) <= set(interfaces):
        raise UserError(
            f"the variable {INTERFACE_VARIABLE} is {names}, but {socket.gethostname()} has only "
            f"the interfaces {', '.join(interfaces)}; name one of those, or unset it"
        )


def _address_towards_another_node(store: dist.Store, launch: Launch) -> str:
    """Return this host's address on the route to the first rank that has published one."""
    for rank in range(launch.world_size):
        peer = store.get(f"address-{rank}").decode()
        if peer:
            return _address_towards(peer)
    return ""


def _address_towards(host: str) -> str:
    """Return this host's address on the route to `host`, or "" if that is loopback or unknown."""
    # Connecting a UDP socket only looks up the route. It sends nothing, so any port will do.
    return _own_address(socket.socket.connect, host, port=1)


def _own_address(attach: Callable, host: str, port: int) -> str:
    """Return a socket's own address once `attach` has bound or connected it to `host`.

    Return "" if that fails, or gives a loopback address.
    """
    with suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                attach(probe, target)
                address = probe.getsockname()[0]
                return "" if ipaddress.ip_address(address).is_loopback else address
    return ""
