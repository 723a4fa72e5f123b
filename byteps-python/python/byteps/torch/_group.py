"""The backend "byteps" of `torch.distributed`. Each group is a job of its own."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._dlpack import export
from .._errors import Error, InputError
from ._rendezvous import form
from ._transfer import Ring, Transfer, assign, compact, copy_of, numbers
from ._work import Completer, Work

Tensors = list[torch.Tensor]

_OPS = {"SUM": "sum", "AVG": "average", "MIN": "min", "MAX": "max"}


def _op(opts: Any) -> str:
    given = getattr(opts, "reduceOp", opts) if opts is not None else dist.ReduceOp.SUM
    name = getattr(given, "op", given).name
    if name not in _OPS:
        raise NotImplementedError(f"the byteps backend has no ReduceOp.{name}")
    return _OPS[name]


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f'the byteps backend has no {name}; use a group of another, as in new_group(backend="gloo")'
        )

    return refuse


def _check_pieces(pieces: Sequence[torch.Tensor], like: torch.Tensor, count: int) -> None:
    if len(pieces) != count or any(
        (piece.numel(), piece.dtype) != (like.numel(), like.dtype) for piece in pieces
    ):
        raise InputError(
            f"expected {count} tensors of {like.numel()} x {like.dtype}, one for each rank"
        )


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Any, backend_options: object = None) -> None:
        """Joins the group that PyTorch describes in `group`, a `_DistributedBackendOptions`."""
        super().__init__(group.group_rank, group.group_size)
        # PyTorch lists no members for the default group.
        members = group.global_ranks_in_group or range(group.group_size)
        self._job, self._coordinator = form(
            group.store, group.group_rank, members, group.timeout.total_seconds()
        )
        self._names, self._completer, self._pid = Ring(), Completer(), os.getpid()
        self._name = self._description = ""
        _open.append(self)

    def _broadcast(
        self, values: torch.Tensor, root: int, finish: Callable[[], torch.Tensor]
    ) -> Transfer:
        return Transfer(
            [self._names.use(lambda name: self._job.start_broadcast(export(values), name, root))],
            finish,
        )

    def _work(self, transfers: Sequence[Transfer], results: Tensors) -> Work:
        return Work(self._completer, transfers, results)

    def _reduce(
        self,
        values: torch.Tensor,
        opts: Any,
        finish: Callable[[], torch.Tensor],
        is_only: bool = True,
    ) -> Transfer:
        capsule, op = numbers(values, _op(opts))
        how = (op, 1.0, 0, None, True)
        if is_only and not getattr(opts, "asyncOp", True):
            # The caller would wait next. This way no other thread is woken.
            self._names.use(lambda name: self._job.reduce(capsule, name, how))
            return Transfer([], finish)
        return Transfer(
            [self._names.use(lambda name: self._job.start_reduce(capsule, name, how))], finish
        )

    def _gather(
        self, own: torch.Tensor, everyone: torch.Tensor, finish: Callable[[], torch.Tensor]
    ) -> Transfer:
        assign(everyone.view(self._job.size, own.numel())[self._job.rank], compact(own))
        return Transfer(
            [self._names.use(lambda name: self._job.start_gather(export(everyone), name))], finish
        )

    def _gather_into(self, outputs: Tensors, own: torch.Tensor) -> Transfer:
        everyone = own.new_empty((self._job.size, own.numel()))

        def finish() -> torch.Tensor:
            for output, piece in zip(outputs, everyone, strict=False):
                assign(output, piece)
            return everyone

        return self._gather(own, everyone, finish)

    def allreduce(self, tensors: Tensors | torch.Tensor, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors

        def start(tensor: torch.Tensor) -> Transfer:
            values = compact(tensor)
            return self._reduce(values, opts, lambda: assign(tensor, values), len(tensors) == 1)

        return self._work([start(tensor) for tensor in tensors], tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        if opts.rootRank == self._job.rank:
            return self.allreduce(tensors, opts)
        return self.allreduce([copy_of(tensor) for tensor in tensors], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        def start(tensor: torch.Tensor) -> Transfer:
            values = compact(tensor)
            return self._broadcast(values, opts.rootRank, lambda: assign(tensor, values))

        return self._work([start(tensor) for tensor in tensors], tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        _check_pieces(outputs[0], inputs[0], self._job.size)
        return self._work([self._gather_into(outputs[0], inputs[0])], outputs[0])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def start(output: torch.Tensor, own: torch.Tensor) -> Transfer:
            self._check_whole(output, own)
            everyone = compact(output)
            return self._gather(own, everyone, lambda: assign(output, everyone))

        return self._work([start(*pair) for pair in zip(outputs, inputs, strict=True)], outputs)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [own], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        if opts.rootRank == self._job.rank:
            return self.allgather(outputs, inputs)
        return self._work([self._gather_into([], inputs[0])], [])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        everyone = outputs[0].new_empty((self._job.size, outputs[0].numel()))
        if opts.rootRank == self._job.rank:
            _check_pieces(inputs[0], outputs[0], self._job.size)
            for piece, given in zip(everyone, inputs[0], strict=True):
                assign(piece, compact(given))
        own = everyone[self._job.rank]
        return self._work(
            [self._broadcast(everyone, opts.rootRank, lambda: assign(outputs[0], own))], outputs
        )

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        _check_pieces(inputs[0], outputs[0], self._job.size)
        return self.reduce_scatter_single(
            outputs[0], torch.cat([compact(piece).view(-1) for piece in inputs[0]]), opts
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def start(output: torch.Tensor, whole: torch.Tensor) -> Transfer:
            self._check_whole(whole, output)
            everyone = copy_of(whole).view(self._job.size, output.numel())
            return self._reduce(
                everyone, opts, lambda: assign(output, everyone[self._job.rank]), len(inputs) == 1
            )

        return self._work([start(*pair) for pair in zip(outputs, inputs, strict=True)], outputs)

    def reduce_scatter_single(
        self, output: torch.Tensor, whole: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def _check_whole(self, whole: torch.Tensor, piece: torch.Tensor) -> None:
        if (whole.numel(), whole.dtype) != (self._job.size * piece.numel(), piece.dtype):
            raise InputError(
                f"{whole.numel()} x {whole.dtype} is not {self._job.size} pieces of {piece.numel()} x {piece.dtype}"
            )

    def barrier(self, opts: Any = None) -> Work:
        nothing = torch.zeros(1, dtype=torch.uint8, device="cpu")
        return self._work([self._reduce(nothing, dist.ReduceOp.MAX, lambda: nothing)], [])

    # Their names before PyTorch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = (
        reduce_scatter_single,
        reduce_scatter_single_coalesced,
    )

    send, recv, recv_anysource = _unsupported("send"), _unsupported("recv"), _unsupported("recv")
    alltoall, allgather_coalesced = _unsupported("all_to_all"), _unsupported("all_gather_coalesced")
    alltoall_base = all_to_all_single = _unsupported("all_to_all_single")

    def getBackendName(self) -> str:
        return "byteps"

    # PyTorch keeps these in a group's backends, and one that is written in Python has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)

    def shutdown(self) -> None:
        """The rank serves on until all have left, which the process's exit waits for."""
        threading.Thread(target=self._close, name="byteps-shutdown").start()

    def abort(self) -> None:
        self._job.abort("the process group was aborted")
        self._close()

    def _close(self) -> None:
        # A verdict has been raised by every call that it concerns.
        with suppress(Error):
            self._job.shutdown()
        self._completer.close()
        self._coordinator = None
        with suppress(ValueError):
            _open.remove(self)


_open: list[ProcessGroup] = []


@atexit.register
def _hand_over() -> None:
    """Only the C library's exit handler knows the status, and so whether to shut down or to fail."""
    failure = getattr(sys, "last_value", None)
    for group in [group for group in _open if group._pid == os.getpid()]:
        if failure is not None and not hasattr(sys, "ps1"):
            group._job.abort(f"{type(failure).__name__}: {failure}")
        group._job.end_at_exit(group._coordinator)
        group._completer.close(patience=1)


dist.Backend.register_backend("byteps", ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
