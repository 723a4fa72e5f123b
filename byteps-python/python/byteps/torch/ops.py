"""BytePS's operations. `version` is accepted, and has no effect."""

from collections.abc import Callable
from typing import Any

import torch

from .._job import init, local_rank, local_size, rank, resume, shutdown, size, suspend
from ._session import session
from ._transfer import Transfer, assign, compact, copy_of
from .compression import Choice, Compression, split

__all__ = [
    "declare",
    "init",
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


def start(
    tensor: torch.Tensor,
    name: str | None,
    op: str,
    is_in_place: bool,
    priority: int = 0,
    codec: str | None = None,
) -> Transfer:
    values = compact(tensor) if is_in_place else copy_of(tensor)
    handle = session().reduce(values, name, op, priority, codec)
    return Transfer([handle], lambda: assign(tensor, values) if is_in_place else values)


class Differentiable(torch.autograd.Function):
    """An exchange whose gradient is another exchange."""

    @staticmethod
    def forward(
        ctx: Any,
        tensor: torch.Tensor,
        forward_exchange: Callable[[torch.Tensor], torch.Tensor],
        backward_exchange: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        ctx.backward_exchange = backward_exchange
        return forward_exchange(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.backward_exchange(gradient), None, None


def reduce(
    tensor: torch.Tensor, name: str | None, op: str, compression: Choice, priority: int = 0
) -> torch.Tensor:
    compressor, codec = split(compression)

    def forward_exchange(values: torch.Tensor) -> torch.Tensor:
        return start(values, name, op, False, priority, codec).wait()

    def backward_exchange(gradient: torch.Tensor) -> torch.Tensor:
        if op in ("min", "max"):
            raise NotImplementedError(f"the {op} over all ranks has no gradient")
        return start(gradient, name and f"{name}.gradient", op, False, priority).wait()

    sent, context = compressor.compress(tensor)
    return compressor.decompress(
        Differentiable.apply(sent, forward_exchange, backward_exchange), context
    )


def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Choice = Compression.none,
) -> torch.Tensor:
    """Returns a new tensor with the average, or the sum, over all ranks. It is differentiable."""
    return reduce(tensor, name, "average" if average else "sum", compression, priority)


def push_pull_async(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> Transfer:
    """Starts a `push_pull` of a copy. Returns a handle for `poll` and `synchronize`."""
    return start(tensor, name, "average" if average else "sum", False, priority)


def push_pull_async_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> Transfer:
    """Starts a `push_pull` in place. Returns a handle for `poll` and `synchronize`."""
    return start(tensor, name, "average" if average else "sum", True, priority)


def push_pull_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> torch.Tensor:
    """Replaces the tensor with the average, or the sum, and returns it."""
    return push_pull_async_inplace(tensor, average, name, version, priority).wait()


def poll(handle: Transfer) -> bool:
    """Whether `synchronize` would return without waiting."""
    return handle.done()


def synchronize(handle: Transfer) -> torch.Tensor:
    """Waits for an operation, and returns its result."""
    return handle.wait()


def declare(name: str) -> int:
    """Does nothing: a name's first use declares it, in any order."""
    return 0
