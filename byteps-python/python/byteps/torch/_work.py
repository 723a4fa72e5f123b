"""PyTorch's view of a collective that is under way."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._futures import Future, TaskThread
from ._order import Collective, Order


class Threads:
    """A group's threads: one completes its futures, and one runs their callbacks."""

    def __init__(self) -> None:
        self.futures = TaskThread("byteps-futures")
        self.callbacks = TaskThread("byteps-callbacks")

    def close(self, timeout: float | None = None) -> None:
        self.futures.close(timeout)
        self.callbacks.close(timeout)


class Work(dist.Work):
    """One call of a group, which has started `collectives` and returns `results`."""

    def __init__(
        self,
        order: Order,
        threads: Threads,
        collectives: Sequence[Collective],
        results: list[torch.Tensor],
    ) -> None:
        super().__init__()
        self._order, self._threads = order, threads
        self._collectives, self._results = collectives, results
        self._future: Future | None = None
        self._is_registered = False

    def register_for_graphs(self) -> None:
        """Makes a compiled graph's `wait_tensor` on a result wait for this work, if that is asked for.

        `allow_inflight_collective_as_graph_input_ctx` asks for it. PyTorch does this by itself only
        for groups that are written in C++.
        """
        if c10d._allow_inflight_collective_as_graph_input():
            # PyTorch keeps this one until `wait_tensor` is called, so it must not hold the results.
            registered = Work(self._order, self._threads, self._collectives, [])
            for result in self._results:
                c10d._register_work(result, registered)
            self._is_registered = True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for this call and all earlier ones. `timeout` is ignored: the group's own applies."""
        self._finish()
        if self._is_registered:
            self._is_registered = False
            # Python has no other way to take a work out of PyTorch's registry.
            for result in self._results:
                torch.ops._c10d_functional.wait_tensor(result)
        return True

    def _finish(self) -> list[torch.Tensor]:
        for collective in self._collectives:
            self._order.wait(collective)
        return self._results

    def is_completed(self) -> bool:
        return all(self._order.poll(collective) for collective in self._collectives)

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> Future:
        if self._future is None:
            gpus = list({one.gpu for one in self._collectives if one.gpu is not None})
            self._future = future = Future(self._threads.callbacks, gpus)
            if all(collective.has_ended for collective in self._collectives):
                future.complete(self._finish)
            else:
                gpu = next(iter(gpus), None)
                self._threads.futures.add(lambda: future.complete(self._finish), gpu)
        return self._future
