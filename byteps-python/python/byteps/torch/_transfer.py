"""An operation on tensors of any layout, and what is left to do when it has ended."""

from collections.abc import Callable
from typing import TypeVar

import torch

from .._dlpack import export
from .._errors import InputError

Result = TypeVar("Result")


class NameCycle:
    """Generates names, from a repeating cycle, for calls that have none and so match by order."""

    # How many calls may be under way before one waits for an earlier call of the same name.
    LENGTH = 32

    def __init__(self, prefix: str = "call") -> None:
        self._names = [f"{prefix}.{turn}" for turn in range(self.LENGTH)]
        self._turns = 0

    def take(self) -> str:
        self._turns += 1
        return self._names[self._turns % self.LENGTH]

    def put_back(self) -> None:
        """Returns the name of a call that has sent nothing, to stay in step with the other ranks."""
        self._turns -= 1

    def use(self, call: Callable[[str], Result]) -> Result:
        """Calls `call` with the next name, which is put back if the call is refused."""
        try:
            return call(self.take())
        except InputError:
            self.put_back()
            raise


def check_dense(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"expected a torch.Tensor, but got a {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise InputError("byteps does not send sparse tensors; use to_dense(), or a KVStore's rows")


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's own memory if it is contiguous, and else a contiguous copy."""
    check_dense(tensor)
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    check_dense(tensor)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def assign(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Copies `values` into the tensor, unless they are its own memory, and returns the tensor."""
    if values.data_ptr() != tensor.data_ptr():
        with torch.no_grad():
            tensor.copy_(values.view_as(tensor))
        if values.is_cuda:
            # The stream that allocated the values may be another, and must not reuse them too soon.
            values.record_stream(torch.cuda.current_stream(values.device))
    return tensor


def export_for_reduction(tensor: torch.Tensor, op: str) -> tuple[object, str]:
    """Exports a contiguous tensor for a reduction, and returns what `export` does and the op to apply.

    Complex numbers are summed as pairs of reals. As in Gloo, the sum of booleans is their "or".
    """
    if tensor.dtype == torch.bool and op != "average":
        return export(tensor.view(torch.uint8)), "min" if op == "min" else "max"
    if tensor.is_complex() and op in ("sum", "average"):
        tensor = torch.view_as_real(tensor)
    return export(tensor), op


def name_of_piece(name: str, rank: int) -> str:
    """Names the reduction of one rank's piece, in a reduce-scatter of unequal pieces.

    Padding them to one length would hide that two ranks disagree about a length. The first piece
    keeps the call's name, so that it is compared with the call of a rank whose pieces are equal.
    """
    return f"{name}[{rank}]" if rank else name
