"""Horovod's names for the operations."""

import torch

from .._dlpack import export
from .._errors import InputError
from . import ops
from ._session import session
from ._transfer import Transfer, assign, compact, copy_of
from .compression import Choice, Compression

Average, Sum, Min, Max = "average", "sum", "min", "max"


def _op(average: bool | None, op: str | None) -> str:
    if op is not None and average is not None:
        raise InputError("give op or average, but not both")
    if op not in (None, Average, Sum, Min, Max):
        raise InputError(f"the op is {op!r}, but must be Average, Sum, Min or Max")
    return op or (Average if average is None or average else Sum)


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Choice = Compression.none,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Returns a new tensor with the average over all ranks, or what `op` says. It is
    differentiable.
    """
    scaled = tensor if prescale_factor == 1 else tensor * prescale_factor
    result = ops.reduce(scaled, name, _op(average, op), compression)
    return result if postscale_factor == 1 else result * postscale_factor


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: str | None = None,
) -> Transfer:
    """Starts an `allreduce` of a copy. Returns a handle for `poll` and `synchronize`."""
    return ops.start(tensor, name, _op(average, op), False)


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: str | None = None,
) -> Transfer:
    """Starts an `allreduce` in place. Returns a handle for `poll` and `synchronize`."""
    return ops.start(tensor, name, _op(average, op), True)


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: str | None = None,
) -> torch.Tensor:
    """Does an `allreduce` in place, and returns the tensor."""
    return allreduce_async_(tensor, average, name, op).wait()


def _gather(piece: torch.Tensor, name: str, length: int) -> torch.Tensor:
    job = session().named
    everyone = piece.new_zeros((job.size, length, *piece.shape[1:]))
    everyone[job.rank, : len(piece)] = piece
    job.start_gather(export(everyone), name).wait()
    return everyone


def allgather(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
    """Returns all ranks' tensors, joined along their first axis, in which they may differ.

    It is differentiable.
    """
    shape = compact(tensor).shape
    rank = session().job.rank
    key = session().with_name(name, str)
    lengths = (
        _gather(torch.tensor([shape[0] if shape else 1]), f"{key}.lengths", 1).flatten().tolist()
    )

    def forward_exchange(values: torch.Tensor) -> torch.Tensor:
        pieces = _gather(torch.atleast_1d(values.detach()), key, max(lengths))
        return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])

    def backward_exchange(gradient: torch.Tensor) -> torch.Tensor:
        return (
            ops.start(gradient, f"{key}.gradient", Average, False)
            .wait()
            .split(lengths)[rank]
            .view(shape)
        )

    return ops.Differentiable.apply(tensor, forward_exchange, backward_exchange)


def start_broadcast(tensor: torch.Tensor, root_rank: int, name: str | None) -> Transfer:
    values = compact(tensor)
    handle = session().with_name(
        name, lambda key: session().named.start_broadcast(export(values), key, root_rank)
    )
    return Transfer([handle], lambda: assign(tensor, values))


def broadcast_(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    """Replaces the tensor with that of `root_rank`, and returns it."""
    return start_broadcast(tensor, root_rank, name).wait()


def broadcast(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    """Returns a new tensor with the values that `root_rank` has. It is differentiable."""

    def backward_exchange(gradient: torch.Tensor) -> torch.Tensor:
        mean = ops.start(gradient, name and f"{name}.gradient", Average, False).wait()
        return mean if session().job.rank == root_rank else mean.zero_()

    return ops.Differentiable.apply(
        tensor, lambda values: broadcast_(copy_of(values), root_rank, name), backward_exchange
    )
