"""Operations on arrays, in place. They match between ranks by name, and not by the order of calls."""

from typing import Generic, Literal, TypeVar

from . import _native
from ._dlpack import export
from ._job import current

Array = TypeVar("Array")
Op = Literal["sum", "average", "min", "max"]


class Handle(Generic[Array]):
    """An operation under way. Leave its array alone until it has ended. Dropping it cancels nothing."""

    def __init__(self, native: _native.Handle, array: Array) -> None:
        self._native, self._array = native, array

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._native.done()

    def wait(self) -> Array:
        """Blocks until the operation has ended, and returns its array."""
        self._native.wait()
        return self._array


def push_pull(
    array: Array,
    name: str,
    average: bool = True,
    weight: float = 1.0,
    *,
    op: Op | None = None,
    priority: int = 0,
    compression: str | None = None,
    learning_rate: float | None = None,
) -> Array:
    """Replaces the array with the average, or the sum, of all ranks' arrays of this name.

    `weight` is this rank's weight in an average, such as its samples; with 0 its array is not read.
    `op` overrides `average`. A higher `priority` goes first. `compression` is a codec for the links
    between hosts, such as "int8" or "topk:0.01". If the array is a compressed gradient, give the
    `learning_rate` that it will be applied at, so that the codec's residuals follow that rate.
    """
    op = op or ("average" if average else "sum")
    current().reduce(export(array), name, (op, weight, priority, compression, True), learning_rate)
    return array


def push_pull_async(
    array: Array,
    name: str,
    average: bool = True,
    weight: float = 1.0,
    *,
    op: Op | None = None,
    priority: int = 0,
    compression: str | None = None,
    learning_rate: float | None = None,
) -> Handle[Array]:
    """Starts a `push_pull`."""
    how = (op or ("average" if average else "sum"), weight, priority, compression, True)
    return Handle(current().start_reduce(export(array), name, how, learning_rate), array)


def forget_residuals(name: str) -> None:
    """Drops the error-feedback residuals that a compression has kept under this name.

    Call it on all ranks after skipping a step whose gradients overflowed, since their residuals may
    be huge. `DistributedOptimizer` does this by itself.
    """
    current().forget_residuals(name)


def broadcast(array: Array, name: str, root: int = 0) -> Array:
    """Replaces the array, which may be of any type, with the bits of rank `root`'s."""
    return broadcast_async(array, name, root).wait()


def broadcast_async(array: Array, name: str, root: int = 0) -> Handle[Array]:
    """Starts a `broadcast`."""
    return Handle(current().start_broadcast(export(array), name, root), array)


def all_gather(array: Array, name: str) -> Array:
    """Gathers in place, and returns the array.

    The array has an equal piece for each rank. This rank's is read, and the others are written.
    """
    return Handle(current().start_gather(export(array), name), array).wait()


def barrier() -> None:
    """Returns when every rank has called it. It does not wait for other operations."""
    current().barrier()
