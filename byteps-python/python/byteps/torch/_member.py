"""One rank's membership of a process group: it starts the group's calls, and ends its part."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from .. import _job
from .._errors import Error, InputError
from .._native import Call, Job, mark_helper_thread
from . import _buckets, _forks
from ._call_sites import find_call, reword
from ._futures import TaskThread, is_in_backward_pass, is_in_callback
from ._handshake import named
from ._memory import direct_address, gpu_of, overlap, span_of
from ._operation import Operation
from ._order import Order
from ._pool import Pool
from ._shared_job import SharedJob

Steps = Callable[[Operation], object]

_NO_TIMEOUT = timedelta(0)
_is_profiling = torch.autograd._profiler_enabled


def is_blocking(opts: Any) -> bool:
    """Whether the caller that passed these options will wait for the call next."""
    return not getattr(opts, "asyncOp", True)


class Member:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        members: Sequence[int],
        group_id: str | None,
        timeout: timedelta,
    ) -> None:
        """Joins a group as `rank`. `members` are global ranks, and the default group has no id."""
        self.rank, self.size, self.members = rank, len(members), members
        seconds = timeout.total_seconds()
        if group_id is not None and (shared := SharedJob.covering(members)):
            self._shared, self._is_founder = shared, False
            job = shared.add_group(group_id, members, seconds)
        else:
            self._shared, self._is_founder = SharedJob(store, rank, members, seconds), True
            job = self._shared.job
        # This is `None` once the rank has left.
        self._job: Job | None = job
        self.timeout = timeout
        self._title = (
            "the default group" if group_id is None else f"group {group_id} ({named(members)})"
        )
        self.futures, self.callbacks = TaskThread("byteps-futures"), TaskThread("byteps-callbacks")
        self.order = Order(group_id or "default", self.callbacks)
        self.pool = Pool()
        # What a barrier exchanges.
        self.zero = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        self.collectives_started = 0
        self.last_gpu: torch.device | None = None
        if self._is_founder and self._shared.is_own_job:
            self._follow(job)
            _job.view_followers.append(self._follow)

    def _follow(self, view: Job) -> None:
        """Makes this group that of all ranks in a view of the process's own job."""
        if self._job is not None:
            self._job = view.namespace("torch.distributed").with_timeout(
                self.timeout.total_seconds()
            )
            self.rank, self.size, self.members = view.rank, view.size, range(view.size)
            # The ranks have used different names so far, if one has just joined.
            self.order = Order("default", self.callbacks)

    @property
    def job(self) -> Job:
        if self._job is None:
            raise InputError(f"{self._title} has been destroyed")
        return self._job

    def set_timeout(self, timeout: timedelta) -> None:
        self._job, self.timeout = self.job.with_timeout(timeout.total_seconds()), timeout

    def label(self, method: str) -> str:
        """Describes the call that is being made, for errors."""
        function, place = find_call()
        return f"{function or method} on {self._title}{place}"

    def can_overlap(self) -> bool:
        """Whether an exchange of CPU tensors can go on without holding up the program's computation.

        It cannot if all ranks are on one host and their threads use every core. A further thread would
        then take turns with the program's, which is slower than one alone.
        """
        return self.job.hosts > 1 or torch.get_num_threads() < self.job.compute_threads

    def share_buckets(self, tensors: Sequence[torch.Tensor], caller: FrameType | None) -> None:
        """Moves DDP's buckets among the tensors of an all-reduce into shared buffers."""
        _forks.drop_copies()
        for tensor in tensors:
            if self.job.gains_from_shared_buffers and _buckets.is_ready_to_move(tensor, caller):
                self.order.finish_users_of([], [tensor])
                _buckets.move(self.job, tensor)

    def run_directly(
        self, opts: Any, call: Call, source: torch.Tensor | None, target: torch.Tensor
    ) -> bool:
        """Runs a collective as one `call` of the core, with no copy. Returns `False` if it cannot.

        It can for a blocking function of `torch.distributed` on plain CPU tensors that lie apart,
        while no other collective is unfinished. Such a function only waits for its work, so it needs
        none of its own. Any other call must go through `collective`, which is slower.
        """
        if not is_blocking(opts) or not self.order.is_free() or _is_profiling():
            return False
        if _job.is_catching_up:
            return False
        read, written = None, direct_address(target)
        if written is None:
            return False
        if source is not None:
            read = direct_address(source)
            if read is None or overlap([span_of(source)], [span_of(target)]):
                return False
        function, place = find_call()
        if function is None:
            return False
        job, label = self._job_for(opts), f"{function} on {self._title}{place}"
        mark_autograd_thread()
        name = self.order.names.take()
        try:
            job.run(call, name, read, written, label)
        except Error as error:
            if isinstance(error, InputError):
                self.order.names.put_back()
            reword(error, name, label)
            raise
        self.collectives_started += 1
        return True

    def collective(
        self,
        method: str,
        opts: Any,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        steps: Steps,
        is_alone: bool = True,
    ) -> Operation:
        """Starts a collective that reads `inputs` and writes `outputs`, by calling `steps`.

        If it is not `is_alone`, its caller starts others before it waits.
        """
        job, label, gpu = self._job_for(opts), self.label(method), self._gpu_of((*inputs, *outputs))
        if _job.is_catching_up:
            steps = _as_latecomer(method, inputs, outputs)
        blocks = is_alone and (is_blocking(opts) or is_in_callback())

        def launch(name: str) -> Operation:
            return _launch(Operation(job, name, label, gpu, blocks), method, steps)

        operation = self.order.start(inputs, outputs, launch)
        self.collectives_started += 1
        return operation

    def message(
        self, method: str, tensor: torch.Tensor, peer: int | None, tag: int, steps: Steps
    ) -> Operation:
        """Starts a send or a receive. It follows only the collectives that use the same tensor."""
        gpu = self._gpu_of((tensor,))
        if peer is not None and not 0 <= peer < self.size:
            raise InputError(f"{self._title} has no rank {peer}")
        function, place = find_call()
        other = "any rank" if peer is None else f"rank {self.members[peer]}"
        if method == "send":
            self.order.finish_users_of([tensor], [])
            about = f"to {other}"
        else:
            self.order.finish_users_of([], [tensor])
            about = f"from {other}"
        label = f"{function or method} {about} with tag {tag} on {self._title}{place}"
        # These calls have no options, but `dist.send` and `dist.recv` wait at once.
        blocks = function == method
        return _launch(Operation(self.job, "", label, gpu, blocks), method, steps)

    def _job_for(self, opts: Any) -> Job:
        """Returns the job, with the timeout of a call that has these options."""
        # PyTorch's options have a negative timeout unless the call has one of its own.
        if (timeout := getattr(opts, "timeout", _NO_TIMEOUT)) > _NO_TIMEOUT:
            return self.job.with_timeout(timeout.total_seconds())
        return self.job

    def _gpu_of(self, tensors: Sequence[torch.Tensor]) -> torch.device | None:
        """Checks the tensors of a call, and returns their GPU, or `None` for the CPU."""
        gpu = None
        for tensor in tensors:
            gpu = gpu_of(tensor) or gpu
        if gpu is not None:
            self.last_gpu = gpu
        return gpu

    def leave(self) -> None:
        """Leaves the group. The calls that are under way still finish."""
        if self._job is not None:
            self._job = None
            self.pool.close()
            _forks.drop_copies()
            self._shared.remove_group(self._is_founder)

    def abort(self) -> None:
        """Ends the job for all ranks, and with it every group that shares the job."""
        if self._job is not None:
            self._job.abort(f"{self._title} was aborted")
        self.leave()


def _as_latecomer(
    method: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> Steps:
    """Returns the steps of a collective that the other ranks made before this one joined.

    They send nothing. An all-gather gives this rank's own piece for every rank, which passes the checks
    of DDP's constructor. Any other call leaves its tensors as they are.
    """

    def steps(_: Operation) -> None:
        if method == "all_gather" and (own := inputs[0].detach().flatten()).numel():
            for output in outputs:
                if output.numel() % own.numel() == 0:
                    repeated = own.repeat(output.numel() // own.numel())
                    output.detach().copy_(repeated.view(output.shape))

    return steps


def mark_autograd_thread() -> None:
    # Autograd has a thread for each GPU, which works only while the program waits in `backward`.
    if is_in_backward_pass() and isinstance(threading.current_thread(), threading._DummyThread):
        mark_helper_thread()


def _launch(operation: Operation, method: str, steps: Steps) -> Operation:
    mark_autograd_thread()
    if not _is_profiling():
        return operation.launch(steps)
    with torch.profiler.record_function(f"byteps:{method}"):
        return operation.launch(steps)
