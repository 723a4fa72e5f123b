from collections.abc import Callable
from os import PathLike
from typing import Literal, TypeAlias

from ._views import ViewChange

# The op, the weight, the priority, the codec, and whether this rank has data. The ops are "sum",
# "average", "min", "max", "product", "bit_and", "bit_or" and "bit_xor".
_ReduceArguments: TypeAlias = tuple[str, float, int, str | None, bool]
_Key: TypeAlias = int | str

# Contiguous memory, taken on trust: the object that keeps it allocated, its address, the number of
# elements, their type (such as "float32"), and on a GPU the ordinal and the stream to wait for.
_Address: TypeAlias = tuple[object, int, int, str, tuple[int, int] | None]
# A DLPack capsule or an address. A call that only moves data takes a capsule of any type. It treats
# a type that byteps lacks as bytes, and then the call's counts are in bytes too.
_Array: TypeAlias = object | _Address
# A module's tensor: its name, the type of its elements, its shape, and "trained", "frozen" or "buffer".
_TensorLayout: TypeAlias = tuple[str, str, list[int], str]
# Contiguous CPU memory, taken on trust until the call returns: its address, and its length in bytes.
_Lent: TypeAlias = tuple[int, int]

def mark_helper_thread() -> None:
    """Declares that this thread calls byteps only while the program's own thread waits for it."""

class Call:
    """What `Job.run` or `Job.start` does. It can be used many times.

    Ranks are those of the job or group that runs it. Counts are in elements, one for each rank.
    """

    @staticmethod
    def all_reduce(how: _ReduceArguments, learning_rate: float | None = None) -> Call:
        """Without an input, it works in place in the output."""
    @staticmethod
    def reduce(how: _ReduceArguments, root: int) -> Call:
        """As `all_reduce`, but only the root's output is written."""
    @staticmethod
    def reduce_scatter(how: _ReduceArguments) -> Call:
        """The input has one piece for each rank, as long as the output."""
    @staticmethod
    def broadcast(root: int) -> Call:
        """It works in place in the output."""
    @staticmethod
    def all_gather() -> Call:
        """Without an input, this rank's piece is in its place in the output."""
    @staticmethod
    def all_gather_unequal(counts: list[int]) -> Call:
        """It takes no input. This rank's piece is in its place in the output."""
    @staticmethod
    def gather(root: int) -> Call:
        """Only the root needs an output."""
    @staticmethod
    def scatter(root: int) -> Call:
        """Only the root needs an input."""
    @staticmethod
    def all_to_all() -> Call: ...
    @staticmethod
    def all_to_all_unequal(input_counts: list[int], output_counts: list[int]) -> Call: ...
    @staticmethod
    def send(to: int, tag: int) -> Call:
        """It takes only an input, and ignores its name."""
    @staticmethod
    def recv(sender: int | None, tag: int) -> Call:
        """It takes only an output, and ignores its name. `None` accepts any sender."""

class Handle:
    def done(self) -> bool: ...
    def wait(self) -> int:
        """Waits for the call, and returns how many ranks sent data."""
    def wait_timeout(self, seconds: float) -> bool:
        """Returns whether the call has ended in time. If not, the call and the job go on."""
    def sender(self) -> int | None:
        """Waits for a receive, and returns the rank that sent the message."""

class SharedBuffer:
    """Zeroed bytes that the host's other ranks can reach. They are freed with this object."""

    @property
    def address(self) -> int: ...

class Coordinator:
    def __init__(self, host: str, size: int, job_id: str) -> None: ...
    @property
    def port(self) -> int: ...

class Job:
    @staticmethod
    def init() -> Job: ...
    @staticmethod
    def join(rank: int, size: int, coordinator: tuple[str, str] | None, timeout: float) -> Job: ...
    @staticmethod
    def token_checksum() -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @property
    def gains_from_shared_buffers(self) -> bool: ...
    @property
    def hosts(self) -> int: ...
    @property
    def compute_threads(self) -> int: ...
    @property
    def copied_bytes(self) -> int:
        """How many bytes this rank has copied into and out of its host's rings. Only tests ask."""
    @property
    def on_loss(self) -> Literal["stop", "shrink", "replace"]: ...
    @property
    def min_ranks(self) -> int: ...
    @property
    def view_number(self) -> int: ...
    @property
    def is_joiner(self) -> bool: ...
    def next_view(self) -> Job: ...
    def current_view(self) -> Job:
        """Returns the job in the view that runs now. While the view is changing, it waits."""
    def admit_joiners(self) -> Job: ...
    def changes_since(self, view: int) -> list[ViewChange]: ...
    def shared(self, bytes: int) -> SharedBuffer: ...
    def namespace(self, name: str) -> Job: ...
    def with_timeout(self, seconds: float) -> Job:
        """Returns a handle on which `run`, `start` and `group` end the job if they take longer."""
    def group(self, name: str, ranks: list[int]) -> Job:
        """Makes a group in which `ranks[i]` has rank `i`. Only those ranks call, and all wait."""
    def run(
        self, call: Call, name: str, input: _Array, output: _Array, label: str | None = None
    ) -> int:
        """Runs a call, and returns how many ranks sent data. `input` or `output` may be `None`.

        The input is only read, but must not change until the call has ended. Reports of stalls,
        timeouts and deadlocks call the operation `label`, if there is one.
        """
    def run_all(self, calls: list[tuple[Call, _Array, _Array]], name: str, label: str) -> None:
        """Runs several calls at the same time, each with its input and its output."""
    def start(
        self, call: Call, name: str, input: _Array, output: _Array, label: str | None = None
    ) -> Handle:
        """As `run`, but in the background. The handle keeps the arrays alive."""
    def reduce(
        self, array: _Array, name: str, how: _ReduceArguments, learning_rate: float | None = None
    ) -> int: ...
    def start_reduce(
        self, array: _Array, name: str, how: _ReduceArguments, learning_rate: float | None = None
    ) -> Handle: ...
    def forget_residuals(self, name: str) -> None: ...
    def start_broadcast(self, array: _Array, name: str, root: int) -> Handle: ...
    def start_gather(self, array: _Array, name: str) -> Handle: ...
    def barrier(self) -> None: ...
    def end_at_exit(self, coordinator: Coordinator | None) -> None: ...
    def shutdown(self) -> None: ...
    def abort(self, reason: str) -> None: ...

class Batch:
    """This rank's part of a batch. Padding has one index, and 0 samples."""

    @property
    def indices(self) -> list[int]: ...
    @property
    def samples(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def ends_epoch(self) -> bool: ...
    @property
    def seed(self) -> int: ...

class Trainer:
    def __init__(
        self, job: Job, tensors: list[_TensorLayout], lender: object, plan: object, accumulate: int
    ) -> None:
        """`lender` is a `ModuleTensors`, and `plan` is a `DataPlan`."""
    def keep(
        self,
        name: str,
        is_same_on_all_ranks: bool,
        read: Callable[[], bytearray],
        write: Callable[[bytearray], None],
    ) -> None:
        """Adds state to what joiners and checkpoints get. It is written in the order of the names."""
    def auto_checkpoint(self, path: str | PathLike[str], every_steps: int) -> bool: ...
    def next_batch(self) -> Batch | None: ...
    def batch_after(self, batch: Batch) -> Batch | None:
        """Returns the batch that will follow unless the job's ranks change."""
    def step(
        self, batch: Batch, gradients: list[_Lent | None]
    ) -> Literal["accumulated", "averaged", "not finite", "empty"]:
        """Takes a gradient for each tensor, and gives any averages to the lender."""
    def average_metric(self, name: str, mean: float, samples: int) -> float: ...
    def progress(self) -> tuple[int, int, bool]:
        """Returns the number of steps so far, the epoch, and whether this rank has the root's duties."""
    def close(self) -> None: ...

class Outer:
    def __init__(self, job: Job, given: object, lengths: list[int], parameters: object) -> None: ...
    def site(self) -> Job | None:
        """Returns the ranks with which this one averages its gradients, if there are any."""
    def clock(self) -> int: ...
    def end_step(self) -> None: ...
    def finish(self) -> None: ...
    def state(self) -> list[bytearray]:
        """Returns the shared weights and their momentum, as the bytes of f32 values."""
    def load(self, shared: bytearray, momentum: bytearray, clock: int) -> None: ...

class Store:
    def __init__(self, job: Job | None, kind: str, staleness: int | None) -> None: ...
    @property
    def kind(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def num_workers(self) -> int: ...
    def init(self, keys: list[_Key], values: list[object]) -> None: ...
    def push(self, key: _Key, values: list[object], priority: int) -> None: ...
    def push_rows(
        self, key: _Key, rows: tuple[list[list[int]], int], values: list[object], priority: int
    ) -> None: ...
    def pull(self, keys: list[_Key], outputs: list[list[object]], priority: int) -> None: ...
    def pushpull(
        self, key: _Key, values: list[object], outputs: list[object], priority: int
    ) -> None: ...
    def pull_rows(
        self, key: _Key, rows: tuple[list[int], int], outputs: list[object], priority: int
    ) -> list[int]: ...
    def set_optimizer(self, name: str, settings: list[tuple[str, float]]) -> None: ...
    def set_learning_rate(self, rate: float) -> None: ...
    def set_compression(self, codec: str) -> None: ...
    def pushes(self, key: int | str) -> int: ...
    def barrier(self) -> None: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    def load(self, path: str | PathLike[str]) -> None: ...
