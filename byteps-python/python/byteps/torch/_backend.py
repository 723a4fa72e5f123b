"""The object that PyTorch calls a group's backend for a device."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._calls import Calls
from ._member import Member
from ._versions import CAN_MOVE_STORAGE, HAS_PYTHON_BACKENDS


class _Abilities:
    """The optional abilities of a backend. PyTorch's own properties crash in a Python subclass."""

    _member: Member

    supports_splitting = supports_coalescing = supports_shrinking = False
    supports_time_estimate = supports_reconfigure = supports_window = False

    def supports_tensor_alloc(self, device: object) -> bool:
        """Whether `allocate_tensor` gives shared buffers on this device.

        A caller in C++ passes a number, and is refused: PyTorch cannot pass its options to Python.
        """
        is_cpu = isinstance(device, torch.device) and device.type == "cpu"
        # Only a storage that can be moved can be kept from a forked child.
        return is_cpu and CAN_MOVE_STORAGE and self._member.job.gains_from_shared_buffers

    def allocate_tensor(
        self, size: int, *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if not self.supports_tensor_alloc(device):
            return torch.empty(size, dtype=dtype, device=device)
        return self._member.pool.tensor(self._member.job, size, dtype)


class BackendStandIn(Calls, _Abilities):
    """What a group gives as its backend before PyTorch 2.14. Only Python code can use it."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def name(self) -> str:
        return "byteps"

    def rank(self) -> int:
        return self._member.rank

    def size(self) -> int:
        return self._member.size


if HAS_PYTHON_BACKENDS or TYPE_CHECKING:

    class Backend(Calls, _Abilities, c10d.Backend):
        def __init__(self, member: Member) -> None:
            c10d.Backend.__init__(self, member.rank, member.size)
            self._member = member

        @property
        def options(self) -> Any:
            return c10d.Backend.Options("byteps", self._member.timeout)

        def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "Backend":
            """Makes a group of some of this one's ranks.

            `split_group` calls it if another device's backend, such as NCCL, can be split.
            """
            parent = self._member
            if parent.rank not in ranks:
                raise NotImplementedError(
                    "the byteps backend has no split_group that leaves a rank out; use new_group"
                )
            members = [parent.members[rank] for rank in ranks]
            return Backend(Member(store, ranks.index(parent.rank), members, "split", opts._timeout))
