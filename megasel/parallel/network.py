"""What a rank's sockets need on a cluster: enough open files, and an address that others reach."""

import ipaddress
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlparse

import psutil
import torch.distributed as dist

from megasel.config.launch import Launch
from megasel.errors import UserError

INTERFACE = "GLOO_SOCKET_IFNAME"


def raise_open_file_limit() -> None:
    """Each world-wide gloo group has a socket per rank, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # The kernel may cap it lower, and a small job needs no more.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def choose_gloo_interface(store: dist.Store, launch: Launch) -> None:
    """Keep gloo off loopback, where it listens if the host name gives it nothing better.

    Every rank must call this. The user's own choice wins.
    """
    interfaces = psutil.net_if_addrs()
    chosen = os.environ.get(INTERFACE)
    if chosen and not set(chosen.split(",")) <= set(interfaces):
        raise UserError(
            f"the variable {INTERFACE} is {chosen}, but {socket.gethostname()} has only the "
            f"interfaces {', '.join(interfaces)}; name one of those, or unset it"
        )
    if launch.world_size <= launch.local_world_size:
        return
    master = urlparse(launch.rendezvous or "").hostname or os.environ["MASTER_ADDR"]
    address = _address_towards(master)
    store.set(f"address-{launch.rank}", address)
    if chosen or _own_address(socket.socket.bind, socket.gethostname(), 0):
        return
    if not address:
        # The first node may know itself as loopback, so it takes the route to another node.
        peers = (store.get(f"address-{rank}").decode() for rank in range(launch.world_size))
        address = next(map(_address_towards, filter(None, peers)), "")
    for name, entries in interfaces.items():
        if address and any(entry.address == address for entry in entries):
            os.environ[INTERFACE] = name


def _address_towards(host: str) -> str:
    """Connecting a UDP socket only looks up the route. It sends nothing, so any port will do."""
    return _own_address(socket.socket.connect, host, 1)


def _own_address(attach: Callable, host: str, port: int) -> str:
    """A socket's address once it is bound or connected to `host`; empty if loopback or none."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                attach(probe, target)
                address = probe.getsockname()[0]
                return "" if ipaddress.ip_address(address).is_loopback else address
    return ""
