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
from .._native import Handle
from ._futures import is_in_callback
from ._order import Collective, Order, Started, Write
from ._reductions import op_of, plan
from ._rendezvous import form
from ._transfer import assign, compact, copy_of, export_for_reduction
from ._work import Threads, Work

Tensors = list[torch.Tensor]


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


def _is_blocking(opts: Any) -> bool:
    """Whether the caller will wait for the call next."""
    return not getattr(opts, "asyncOp", True)


def _copy_back(tensor: torch.Tensor, values: torch.Tensor) -> Write:
    """Returns a function that copies `values` into the tensor, or `None` if they are its own
    memory.
    """
    return None if values.data_ptr() == tensor.data_ptr() else lambda: assign(tensor, values)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Any, backend_options: object = None) -> None:
        """Joins the group that PyTorch describes in `group`, a `_DistributedBackendOptions`."""
        super().__init__(group.group_rank, group.group_size)
        # PyTorch lists no members for the default group.
        members = group.global_ranks_in_group or range(group.group_size)
        self._job, self._coordinator = form(
            group.store, group.group_rank, members, group.timeout.total_seconds()
        )
        self._threads = Threads()
        self._order = Order(self._threads.callbacks)
        self._pid = os.getpid()
        self._name = self._description = ""
        _open.append(self)

    def _work(self, collectives: Sequence[Collective], results: Tensors, opts: Any) -> Work:
        work = Work(self._order, self._threads, collectives, results)
        if not _is_blocking(opts):
            work.register_for_graphs()
        return work

    def _reduce(
        self,
        tensor: torch.Tensor,
        output: torch.Tensor | None,
        op: str,
        is_blocking: bool,
        is_scattered: bool = False,
    ) -> Collective:
        """Reduces `tensor` into `output`, which gets only this rank's piece if `is_scattered`."""
        is_in_place = output is tensor and not is_scattered

        def launch(name: str) -> Started:
            reduction = plan(
                compact(tensor) if is_in_place else copy_of(tensor), op, self._job.size
            )
            capsule, arithmetic = export_for_reduction(reduction.operands, reduction.op)
            how = (arithmetic, 1.0, 0, None, True)
            handle = None
            if is_blocking:
                # A blocking call drives the exchange itself, so no other thread is woken.
                self._job.reduce(capsule, name, how)
            else:
                handle = self._job.start_reduce(capsule, name, how)
            if output is None or reduction.operands.data_ptr() == output.data_ptr():
                return handle, None
            if not is_scattered:
                return handle, lambda: assign(output, reduction.result())
            pieces = (self._job.size, output.numel())
            return handle, lambda: assign(output, reduction.result().view(pieces)[self._job.rank])

        return self._order.start([tensor], [] if output is None else [output], launch)

    def _start_gather(self, own: torch.Tensor, everyone: torch.Tensor, name: str) -> Handle:
        assign(everyone.view(self._job.size, own.numel())[self._job.rank], compact(own))
        return self._job.start_gather(export(everyone), name)

    def _gather_into(self, outputs: Tensors, own: torch.Tensor) -> Collective:
        def launch(name: str) -> Started:
            everyone = own.new_empty((self._job.size, own.numel()))

            def write() -> None:
                for output, piece in zip(outputs, everyone, strict=False):
                    assign(output, piece)

            return self._start_gather(own, everyone, name), write

        return self._order.start([own], outputs, launch)

    def allreduce(self, tensors: Tensors | torch.Tensor, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        op, is_blocking = op_of(opts), _is_blocking(opts) and len(tensors) == 1
        started = [self._reduce(tensor, tensor, op, is_blocking) for tensor in tensors]
        return self._work(started, tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        if opts.rootRank == self._job.rank:
            return self.allreduce(tensors, opts)
        op, is_blocking = op_of(opts), _is_blocking(opts) and len(tensors) == 1
        started = [self._reduce(tensor, None, op, is_blocking) for tensor in tensors]
        return self._work(started, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        def start(tensor: torch.Tensor) -> Collective:
            def launch(name: str) -> Started:
                values = compact(tensor)
                handle = self._job.start_broadcast(export(values), name, opts.rootRank)
                return handle, _copy_back(tensor, values)

            return self._order.start([], [tensor], launch)

        return self._work([start(tensor) for tensor in tensors], tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        _check_pieces(outputs[0], inputs[0], self._job.size)
        return self._work([self._gather_into(outputs[0], inputs[0])], outputs[0], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def start(output: torch.Tensor, own: torch.Tensor) -> Collective:
            def launch(name: str) -> Started:
                everyone = compact(output)
                return self._start_gather(own, everyone, name), _copy_back(output, everyone)

            self._check_whole(output, own)
            return self._order.start([own], [output], launch)

        started = [start(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._work(started, outputs, opts)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [own], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        if opts.rootRank == self._job.rank:
            return self.allgather(outputs, inputs, opts)
        return self._work([self._gather_into([], inputs[0])], [], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        output, pieces = outputs[0], []
        if opts.rootRank == self._job.rank:
            _check_pieces(pieces := inputs[0], output, self._job.size)

        def launch(name: str) -> Started:
            everyone = output.new_empty((self._job.size, output.numel()))
            for row, piece in zip(everyone, pieces, strict=False):
                assign(row, compact(piece))
            handle = self._job.start_broadcast(export(everyone), name, opts.rootRank)
            return handle, _copy_back(output, everyone[self._job.rank])

        return self._work([self._order.start(pieces, [output], launch)], outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        _check_pieces(inputs[0], outputs[0], self._job.size)
        self._order.finish_writers_of(inputs[0])
        return self.reduce_scatter_single(
            outputs[0], torch.cat([compact(piece).view(-1) for piece in inputs[0]]), opts
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op, is_blocking = op_of(opts), _is_blocking(opts) and len(inputs) == 1

        def start(output: torch.Tensor, whole: torch.Tensor) -> Collective:
            self._check_whole(whole, output)
            return self._reduce(whole, output, op, is_blocking, is_scattered=True)

        started = [start(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._work(started, outputs, opts)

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
        if _is_blocking(opts) and not is_in_callback():
            self._threads.callbacks.drain()
        # As with NCCL, a rank reaches the barrier when its GPU's current stream does.
        gpu = next(iter(getattr(opts, "device_ids", [])), self._order.last_gpu)
        if gpu is not None and torch.cuda.is_initialized():
            torch.cuda.current_stream(gpu).synchronize()
        nothing = torch.zeros(1, dtype=torch.uint8, device="cpu")
        return self._work([self._reduce(nothing, nothing, "max", _is_blocking(opts))], [], opts)

    # These are the methods' names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    send = _unsupported("send")
    recv = recv_anysource = _unsupported("recv")
    alltoall = _unsupported("all_to_all")
    allgather_coalesced = _unsupported("all_gather_coalesced")
    alltoall_base = all_to_all_single = _unsupported("all_to_all_single")

    def getBackendName(self) -> str:
        return "byteps"

    # PyTorch keeps a group's name and description in its backends, and a group that is written in
    # Python has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)

    def shutdown(self) -> None:
        """Leaves the group in the background.

        The rank serves the others until all have left, and the process's exit waits for that.
        """
        threading.Thread(target=self._close, name="byteps-shutdown").start()

    def abort(self) -> None:
        self._job.abort("the process group was aborted")
        self._close()

    def _close(self) -> None:
        # If the job has failed, every call that the failure affects has raised it already.
        with suppress(Error):
            self._job.shutdown()
        self._threads.close()
        self._coordinator = None
        with suppress(ValueError):
            _open.remove(self)


_open: list[ProcessGroup] = []


@atexit.register
def _end_groups_at_exit() -> None:
    """Leaves the open groups to the C library's exit handler.

    Only that handler knows the exit status, and so whether to shut a job down or to abort it.
    """
    failure = getattr(sys, "last_value", None)
    for group in [group for group in _open if group._pid == os.getpid()]:
        if failure is not None and not hasattr(sys, "ps1"):
            group._job.abort(f"{type(failure).__name__}: {failure}")
        group._job.end_at_exit(group._coordinator)
        group._threads.close(timeout=1)


dist.Backend.register_backend("byteps", ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
