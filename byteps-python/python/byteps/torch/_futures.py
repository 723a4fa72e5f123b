"""Futures whose callbacks make collective calls in the same order on every rank.

A hook such as PowerSGD's starts collectives in the callbacks of a future. On NCCL a callback runs
at once, so its calls have a fixed place in the program. Here it runs when the result has arrived,
which differs between ranks. So callbacks are numbered as they are attached, and a call in one waits
until those with lower numbers have returned.

A group has two such sequences: the callbacks of its own futures, and those of all other groups. A
callback that waits long in one group therefore does not hold up a hook that stays within another.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

_numbers = itertools.count()
# The number of each callback that has not returned, with the callback thread of its future's group.
_pending: dict[int, "TaskThread"] = {}
_pending_changed = threading.Condition()
_running: ContextVar[int] = ContextVar("the number of the callback that this thread is running")


def is_in_callback() -> bool:
    return _running.get(None) is not None


def wait_for_earlier_callbacks(called_group: "TaskThread") -> bool:
    """Waits, in a callback, until the earlier ones of its sequence have returned.

    `called_group` is the callback thread of the group that the callback is calling. Returns whether
    the callback belongs to a future of that same group.
    """
    own = _running.get()
    with _pending_changed:
        is_same_group = _pending[own] is called_group
        _pending_changed.wait_for(
            lambda: all(
                number >= own
                for number, group in _pending.items()
                if (group is called_group) == is_same_group
            )
        )
    return is_same_group


@contextmanager
def _as_callback(number: int | None) -> Iterator[None]:
    """Marks the thread as running callback `number`, or does nothing for a nested callback."""
    if number is None:
        yield
        return
    outside = _running.set(number)
    try:
        yield
    finally:
        _running.reset(outside)
        with _pending_changed:
            del _pending[number]
            _pending_changed.notify_all()


class TaskThread:
    """A thread that runs tasks in the order in which they were added. A task must not raise."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], torch.device | None] | None] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while item := self._tasks.get():
            task, gpu = item
            if gpu is not None:
                # A new thread's device is GPU 0, on which a future would make a CUDA context.
                torch.cuda.set_device(gpu)
            task()
            del item, task

    def add(self, task: Callable[[], None], gpu: torch.device | None = None) -> None:
        """Queues the task. It runs at once if the thread is closed, or is the one that adds it."""
        with self._lock:
            if not self._is_closed and threading.current_thread() is not self._thread:
                self._tasks.put((task, gpu))
                return
        task()

    def drain(self) -> None:
        """Waits for the tasks that have been added so far."""
        reached = threading.Event()
        self.add(reached.set)
        reached.wait()

    def close(self, timeout: float | None = None) -> None:
        with self._lock:
            self._is_closed = True
            self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)


class _Failure(Exception):
    """The value of a future that has failed.

    Python cannot put a future into C++'s error state, so DDP takes this value for a result. It then
    either fails to cast it, and quotes its text, or pickles it in search of tensors. It would crash
    on finding none, so pickling raises the error.
    """

    def __reduce__(self) -> NoReturn:
        raise self.args[0]


def _raise(failure: _Failure) -> NoReturn:
    raise failure.args[0]


class Future(torch.futures.Future):
    """A future whose callbacks run on `callbacks`, or at once if it is already done."""

    def __init__(self, callbacks: TaskThread, gpus: list[torch.device]) -> None:
        super().__init__(devices=gpus)
        self._callbacks, self._gpus = callbacks, gpus

    def complete(self, compute: Callable[[], object]) -> None:
        """Completes the future with what `compute` returns or raises."""
        try:
            result = compute()
        except Exception as error:  # noqa: BLE001 (the future raises it)
            self._set_unwrap_func(_raise)
            result = _Failure(error)
        self.set_result(result)

    def then(self, callback: Callable[[Any], object]) -> "Future":
        return self._attach(lambda: torch.futures.Future.then(self, callback).wait())

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._attach(lambda: torch.futures.Future.add_done_callback(self, callback))

    def _attach(self, run_callback: Callable[[], object]) -> "Future":
        """Calls `run_callback` once this future is done. Returns the future of its result."""
        following = Future(self._callbacks, self._gpus)
        number = None
        if not is_in_callback():
            with _pending_changed:
                number = next(_numbers)
                _pending[number] = self._callbacks

        def compute() -> object:
            with _as_callback(number):
                # The callback is given this future, and learns of a failure from it.
                with suppress(Exception):
                    self.wait()
                return run_callback()

        if number is None or self.done():
            following.complete(compute)
        else:
            self._callbacks.add(lambda: following.complete(compute), next(iter(self._gpus), None))
        return following
