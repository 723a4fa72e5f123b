"""Forms a job from what PyTorch gives a process group: a rank, a size and a store."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from .. import _native


def _place() -> str:
    """The same for processes that share a loopback interface."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    except OSError:
        return secrets.token_hex()


def _store_host(store: dist.Store) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR")


def _own_host(store_host: str | None) -> str:
    """This host for the others, or "" if it is the store's, which each knows under its own name."""
    if advertised := os.environ.get("BYTEPS_ADVERTISE_ADDRESS"):
        return advertised
    for family, kind, _, _, address in (
        socket.getaddrinfo(store_host, 9, type=socket.SOCK_DGRAM) if store_host else []
    ):
        # Connecting such a socket sends nothing, and only chooses the route.
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            own: str = probe.getsockname()[0]
            return "" if own == address[0] or own.startswith("127.") else own
    return socket.gethostname()


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def form(
    store: dist.Store, rank: int, size: int, timeout: float
) -> tuple[_native.Job, _native.Coordinator | None]:
    """Returns this rank's part, and for rank 0 the coordinator, which must outlive it."""
    # Servers cannot read PyTorch's store, so with them the default group meets where they do.
    has_servers = (
        os.environ.get("BYTEPS_NUM_SERVERS", "0").strip() != "0" and not dist.is_initialized()
    )
    if size == 1 or has_servers:
        return _native.Job.join(rank, size, None, timeout), None

    # A group that is made again finds its predecessor's keys.
    prefix = f"byteps/{(store.add('byteps/arrivals', 1) - 1) // size}"
    store.set(f"{prefix}/place/{rank}", _place())
    coordinator = None
    if rank == 0:
        is_local = len({store.get(f"{prefix}/place/{other}") for other in range(size)}) == 1
        host, nonce = (
            "127.0.0.1" if is_local else _own_host(_store_host(store)),
            secrets.token_hex(16),
        )
        everywhere = "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"
        coordinator = _native.Coordinator(host if is_local else everywhere, size, f"{nonce} {host}")
        store.set(f"{prefix}/coordinator", f"{coordinator.port} {nonce} {host}")
    port, nonce, host = store.get(f"{prefix}/coordinator").decode().split(" ")
    address = f"{_bracketed(host or _store_host(store) or '')}:{port}"
    return _native.Job.join(rank, size, (address, f"{nonce} {host}"), timeout), coordinator
