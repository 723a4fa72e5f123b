"""Gradient synchronisation for data-parallel training. For PyTorch, import `byteps.torch`."""

from ._errors import (
    CheckpointError,
    ConfigError,
    DeadlockError,
    Error,
    InputError,
    MismatchError,
    PeerLostError,
)
from ._job import abort, init, local_rank, local_size, rank, resume, shutdown, size, suspend
from ._kvstore import KVStore, RowSparse
from ._operations import (
    Handle,
    all_gather,
    barrier,
    broadcast,
    broadcast_async,
    forget_residuals,
    push_pull,
    push_pull_async,
)

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeadlockError",
    "Error",
    "Handle",
    "InputError",
    "KVStore",
    "MismatchError",
    "PeerLostError",
    "RowSparse",
    "abort",
    "all_gather",
    "barrier",
    "broadcast",
    "broadcast_async",
    "forget_residuals",
    "init",
    "local_rank",
    "local_size",
    "push_pull",
    "push_pull_async",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
