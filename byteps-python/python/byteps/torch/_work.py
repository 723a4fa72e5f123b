"""PyTorch's view of an operation under way."""

import queue
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._transfer import Transfer


class Completer:
    """A thread that waits for the operations whose futures are wanted, as DDP's are."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Work, torch.futures.Future] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="byteps-futures", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while item := self._queue.get():
            _complete(*item)
            del item

    def add(self, work: "Work", future: torch.futures.Future) -> None:
        # A callback, such as PowerSGD's, may start an operation and wait for its future.
        if threading.current_thread() is self._thread:
            _complete(work, future)
        else:
            self._queue.put((work, future))

    def close(self, patience: float | None = None) -> None:
        self._queue.put(None)
        self._thread.join(patience)


def _complete(work: "Work", future: torch.futures.Future) -> None:
    try:
        work.wait()
    except Exception as error:  # noqa: BLE001 (the future raises it)
        future.set_exception(error)
    else:
        future.set_result(work.result())


class Work(dist.Work):
    def __init__(
        self, completer: Completer, transfers: Sequence[Transfer], results: list[torch.Tensor]
    ) -> None:
        super().__init__()
        self._completer, self._transfers, self._results = completer, transfers, results
        self._future: torch.futures.Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The group's own timeout applies, and not this one."""
        for transfer in self._transfers:
            transfer.wait()
        return True

    def is_completed(self) -> bool:
        return all(transfer.done() for transfer in self._transfers) and self.wait()

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> Any:
        if self._future is None:
            future = torch.futures.Future(
                devices=list({one.device for one in self._results if one.is_cuda})
            )
            # DDP takes what `set_exception` stores for a result, and crashes. Raised in a callback, it is an error.
            self._future = future.then(lambda ended: ended.wait())
            self._completer.add(self, future)
        return self._future
