"""Makes a group's collectives take effect in the order of their calls, as on NCCL's stream.

Collectives travel at the same time, and may arrive in any order. Two rules hide that. They are
*finished*, which writes their outputs, strictly in order. And a new one starts only when all that
write to its tensors are finished.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch

from .. import _native
from ._futures import TaskThread, is_in_callback, wait_for_earlier_callbacks
from ._transfer import NameCycle, check_dense

# A function that writes a collective's outputs, or `None` if its result arrives in them.
Write = Callable[[], object] | None
# A collective that has just been started. It has no handle if its result has already arrived.
Started = tuple[_native.Handle | None, Write]


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte, and the one after its last. The tensor is not empty."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return start, start + (last + 1) * tensor.element_size()


class Collective:
    """A collective that has been started. `gpu` is where its tensors are, or `None` on the CPU."""

    def __init__(
        self,
        handle: _native.Handle | None,
        write: Write,
        outputs: Sequence[torch.Tensor],
        gpu: torch.device | None,
    ) -> None:
        self._handle, self._write, self.gpu = handle, write, gpu
        # The outputs are kept alive, so that no other tensor gets their addresses meanwhile.
        self._outputs = outputs
        self._called = None if gpu is None else torch.cuda.current_stream(gpu).record_event()
        self._lock = threading.Lock()
        # Whether it has been finished, or has failed.
        self.has_ended = False

    def has_arrived(self) -> bool:
        """Whether `finish` would return without waiting for another rank."""
        handle = self._handle
        return handle is None or handle.done()

    def finish(self) -> None:
        """Waits for the result, and writes the outputs. Any thread may call it, any number of times."""
        try:
            if (handle := self._handle) is not None:
                handle.wait()
            with self._lock:
                if self._called is not None:
                    self._called.synchronize()
                if self._write is not None:
                    # Only inference mode may write to all tensors, those that were made in it
                    # included.
                    with torch.inference_mode():
                        self._write_outputs(self._write)
                self._handle, self._called, self._write, self._outputs = None, None, None, ()
        finally:
            self.has_ended = True

    def _write_outputs(self, write: Callable[[], object]) -> None:
        if self.gpu is None:
            write()
            return
        # Once the copy has run, every stream sees the outputs, and the temporaries may be freed.
        # It has a stream of its own, so as not to wait for what was queued after the call.
        stream = torch.cuda.Stream(self.gpu)
        with torch.cuda.device(self.gpu), torch.cuda.stream(stream):
            write()
        stream.synchronize()


class Order:
    """The unfinished collectives of one group, whose futures run their callbacks on `callbacks`."""

    def __init__(self, callbacks: TaskThread) -> None:
        self._callbacks = callbacks
        self._names = NameCycle()
        # A callback runs while the program goes on, so ranks would not agree on one order of both
        # their calls. Each kind of caller therefore has its own names.
        self._names_in_own_callbacks = NameCycle("callback")
        self._names_in_other_callbacks = NameCycle("callback of another group")
        # Each collective, oldest first, with the addresses of its outputs.
        self._unfinished: deque[tuple[Collective, list[tuple[int, int]]]] = deque()
        self._lock = threading.Lock()
        self.last_gpu: torch.device | None = None

    def start(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        launch: Callable[[str], Started],
    ) -> Collective:
        """Starts a collective by calling `launch` with its name.

        `launch` must copy the inputs that are not also outputs, since a later call may write to them.
        """
        tensors = [*inputs, *outputs]
        self.finish_writers_of(tensors)
        gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        self.last_gpu = gpu or self.last_gpu

        if is_in_callback():
            is_own = wait_for_earlier_callbacks(self._callbacks)
            names = self._names_in_own_callbacks if is_own else self._names_in_other_callbacks
            collective = Collective(*names.use(launch), outputs, gpu)
            collective.finish()
            return collective

        collective = Collective(*self._names.use(launch), outputs, gpu)
        written = [_addresses(output) for output in outputs if output.numel()]
        with self._lock:
            self._unfinished.append((collective, written))
        return collective

    def wait(self, collective: Collective) -> None:
        """Finishes the collective, and all before it."""
        while (oldest := self._oldest()) and not collective.has_ended:
            self._finish(oldest)
        # If it has failed, this raises its error in every thread that waits.
        collective.finish()

    def poll(self, collective: Collective) -> bool:
        """Finishes the collective if it and all before it have arrived, and returns whether it has."""
        self._finish_arrived()
        if has_ended := collective.has_ended:
            collective.finish()
        return has_ended

    def finish_writers_of(self, tensors: Sequence[torch.Tensor]) -> None:
        """Finishes the collectives that write to any of the tensors, and all before them."""
        for tensor in tensors:
            check_dense(tensor)
        # This keeps the list short in a program that seldom waits.
        self._finish_arrived()
        with self._lock:
            unfinished = list(self._unfinished)
        # CUDA gives the host and all GPUs one address space.
        for start, end in [_addresses(one) for one in tensors if unfinished and one.numel()]:
            for collective, written in unfinished:
                for other_start, other_end in written:
                    if start < other_end and other_start < end:
                        self.wait(collective)

    def _oldest(self) -> Collective | None:
        with self._lock:
            return self._unfinished[0][0] if self._unfinished else None

    def _finish(self, oldest: Collective) -> None:
        try:
            oldest.finish()
        finally:
            with self._lock:
                if self._unfinished and self._unfinished[0][0] is oldest:
                    self._unfinished.popleft()

    def _finish_arrived(self) -> None:
        while (oldest := self._oldest()) and oldest.has_arrived():
            self._finish(oldest)
