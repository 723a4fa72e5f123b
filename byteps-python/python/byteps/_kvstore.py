"""MXNet's KVStore, on any arrays."""

import math
import operator
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

from . import _job, _native
from ._dlpack import export
from ._errors import InputError

Key = int | str
Keys = Key | Sequence[Key]


class RowSparse(NamedTuple):
    """Some rows of a value: their indices on its first axis, and an array of just those rows."""

    indices: Any
    data: Any


def _listed(given: Any) -> list[Any]:
    is_list = isinstance(given, list | tuple) and not isinstance(given, RowSparse)
    return list(given) if is_list else [given]


def _exported(arrays: Any) -> list[object]:
    return [export(array) for array in _listed(arrays)]


def _key(key: Any) -> Key:
    if isinstance(key, str):
        return key
    if not hasattr(key, "__index__") or abs(key) >= 2**63:
        raise InputError(f"a key is a string or a 64-bit integer, and not {key!r}")
    return operator.index(key)


def _by_key(key: Keys, given: Any) -> tuple[list[Key], list[Any]]:
    if not isinstance(key, list | tuple):
        return [_key(key)], [given]
    if len(items := _listed(given)) != len(key):
        raise InputError(f"there are {len(key)} keys, but arrays for {len(items)}")
    return [_key(one) for one in key], items


def _rows(indices: Any) -> list[int]:
    rows = indices.reshape(-1).tolist() if hasattr(indices, "reshape") else list(indices)
    if not all(0 <= row < 2**63 and row == int(row) for row in rows):
        raise InputError("the indices of rows must be whole numbers from 0")
    return [int(row) for row in rows]


class KVStore:
    """Values that the job keeps under keys, as in MXNet.

    Without an optimizer, the sum of the workers' pushes replaces a value. With one, that sum is the
    value's gradient.

    A `key` may be a list of keys, with one item for each in `value` and `out`. An item may be a list of
    arrays, one for each device. All workers call `init`, `broadcast`, `set_optimizer`,
    `set_gradient_compression`, `barrier`, `save` and `load` at the same points.
    """

    def __init__(self, name: str = "local", *, staleness: int | None = None) -> None:
        """Creates a store of kind "local", "device", "dist_sync", "dist_device_sync" or "dist_async".

        A distributed store calls `byteps.init`. On "dist_async", `staleness` bounds by how many pushes a
        worker may be ahead of the slowest.
        """
        if staleness is not None and staleness < 0:
            raise InputError(f"the staleness is {staleness}, but must not be negative")
        job = None
        if name.strip().lower().startswith("dist"):
            _job.init()
            job = _job.current()
        self._store = _native.Store(job, name, staleness)
        self._row_lengths: dict[Key, int] = {}

    @property
    def type(self) -> str:
        return self._store.kind

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def num_workers(self) -> int:
        return self._store.num_workers

    def init(self, key: Keys, value: Any) -> None:
        """Creates keys, with worker 0's values."""
        keys, values = _by_key(key, value)
        self._store.init(keys, [export(one) for one in values])
        self._row_lengths.update(
            (one, math.prod(getattr(array, "shape", ())[1:]))
            for one, array in zip(keys, values, strict=True)
        )

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> None:
        """Calls `init`, and then `pull`."""
        self.init(key, value)
        self.pull(key, out, priority)

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        """Starts to push a copy of the value, which may be `RowSparse`. It waits for no other worker."""
        refusals = []
        # The other workers count on each key, so one that is refused does not stop the rest.
        for one, given in zip(*_by_key(key, value), strict=True):
            try:
                self._push(one, _listed(given), priority)
            except InputError as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

    def _push(self, key: Key, values: list[Any], priority: int) -> None:
        if not (values and all(isinstance(one, RowSparse) for one in values)):
            return self._store.push(key, _exported(values), priority)
        rows = [_rows(one.indices) for one in values], self._row_lengths.get(key, 1)
        self._store.push_rows(key, rows, [export(one.data) for one in values], priority)

    def pull(
        self, key: Keys, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        """Copies the value, with this worker's earlier pushes, into `out`. `ignore_sparse` has no effect."""
        keys, outputs = _by_key(key, out)
        self._store.pull(keys, [_exported(one) for one in outputs], priority)

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> None:
        """Does a `push` and then a `pull`, into `out` or else into the value itself."""
        out = value if out is None else out
        if isinstance(key, list | tuple) or any(
            isinstance(one, RowSparse) for one in _listed(value)
        ):
            self.push(key, value, priority)
            return self.pull(key, out, priority)
        self._store.pushpull(_key(key), _exported(value), _exported(out), priority)

    def row_sparse_pull(
        self, key: Key, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> list[int]:
        """Pulls the given rows to the front of `out`, and returns their indices, sorted and unique."""
        if row_ids is None:
            raise InputError("row_sparse_pull needs row_ids")
        rows = _rows(row_ids), self._row_lengths.get(_key(key), 1)
        return self._store.pull_rows(_key(key), rows, _exported(out), priority)

    def set_optimizer(self, optimizer: str, **settings: float) -> None:
        """Sets the optimizer, for which later pushes are gradients.

        It is MXNet's "sgd", "nag", "adam", "adagrad", "rmsprop" or "test".
        """
        if not isinstance(optimizer, str):
            raise InputError(
                'give the optimizer by name, as in set_optimizer("sgd", learning_rate=0.1)'
            )
        self._store.set_optimizer(
            optimizer, [(name, value) for name, value in settings.items() if value is not None]
        )

    def set_learning_rate(self, lr: float) -> None:
        """Sets the optimizer's learning rate, from this worker's next push on."""
        self._store.set_learning_rate(lr)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | str) -> None:
        """Sets the compression of later pushes.

        It takes MXNet's {"type": "2bit", "threshold": 0.5}, or a codec's text such as "topk:0.01".
        """
        if isinstance(compression_params, str):
            return self._store.set_compression(compression_params)
        if not {"type"} <= compression_params.keys() <= {"type", "threshold"}:
            raise InputError(f'{compression_params!r} must have "type", and may have "threshold"')
        self._store.set_compression(
            ":".join(
                str(compression_params[part])
                for part in ("type", "threshold")
                if part in compression_params
            )
        )

    def pushes(self, key: int | str) -> int:
        """How many times this worker has pushed the key.

        On a synchronous store, a joiner starts from the number of rounds that the key has had.
        """
        return self._store.pushes(key)

    def barrier(self) -> None:
        """Waits for this worker's pushes, and then for all workers."""
        self._store.barrier()

    _barrier = barrier

    def save(self, fname: str | PathLike[str]) -> None:
        """Saves the values and the optimizer's state to a safetensors file, which worker 0 writes."""
        self._store.save(fname)

    def load(self, fname: str | PathLike[str]) -> None:
        """Restores what `save` wrote. The keys and the optimizer must first be set up as they were."""
        self._store.load(fname)
