"""byteps for PyTorch: the backend "byteps" of `torch.distributed`, and the calls of BytePS and Horovod."""

from .._job import init, local_rank, local_size, rank, resume, shutdown, size, suspend
from . import _group  # noqa: F401 (it registers the backend)
from ._broadcasts import broadcast_object, broadcast_optimizer_state, broadcast_parameters
from ._easgd import EASGD
from ._horovod import (
    Average,
    Max,
    Min,
    Sum,
    allgather,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    broadcast,
    broadcast_,
)
from ._optimizer import DistributedOptimizer
from ._session import join
from .compression import Compression
from .ops import (
    declare,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    synchronize,
)

byteps_push_pull = push_pull_async_inplace

__all__ = [
    "EASGD",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Max",
    "Min",
    "Sum",
    "allgather",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "declare",
    "init",
    "join",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]
