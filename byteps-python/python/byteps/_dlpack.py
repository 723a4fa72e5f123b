"""Lends an array's memory to the native module."""

import sys
from contextlib import nullcontext
from typing import Any

from ._errors import InputError

_ON_CUDA = (2, 13)
# The array's library makes this stream wait for its current one, and byteps waits for this one.
_LEGACY_DEFAULT_STREAM = 1


def export(array: Any) -> object:
    """Returns a DLPack capsule of the array's own memory, and never of a copy."""
    if not hasattr(array, "__dlpack__"):
        raise InputError(
            f"a {type(array).__name__} is no array; pass one of NumPy, or any with __dlpack__"
        )
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        is_on_cuda = array.__dlpack_device__()[0] in _ON_CUDA
        options = {"stream": _LEGACY_DEFAULT_STREAM} if is_on_cuda else {}
        # PyTorch exports only the tensors of the thread's current GPU.
        torch = sys.modules.get("torch") if is_on_cuda else None
        is_of_torch = torch is not None and isinstance(array, torch.Tensor)
        with torch.cuda.device(array.device) if torch and is_of_torch else nullcontext():
            try:
                return array.__dlpack__(max_version=(1, 0), copy=False, **options)
            except TypeError:
                return array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as refusal:
        raise InputError(f"the array cannot be shared: {refusal}") from refusal
