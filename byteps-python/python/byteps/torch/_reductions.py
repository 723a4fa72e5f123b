"""PyTorch's `ReduceOp`s in terms of the reductions of byteps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_OPS = {"SUM": "sum", "AVG": "average", "MIN": "min", "MAX": "max"}
_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int32)


@dataclass(frozen=True)
class Reduction:
    """How to reduce a tensor: apply `op` to `operands` in place, and then call `result`."""

    operands: torch.Tensor
    op: str
    result: Callable[[], torch.Tensor]


def op_of(opts: Any) -> str:
    """The name in byteps of the op in PyTorch's options, or of a bare `ReduceOp`."""
    if opts is None:
        return "sum"
    given = getattr(opts, "reduceOp", opts)
    name = getattr(given, "op", given).name
    if name not in _OPS:
        raise NotImplementedError(f"the byteps backend has no ReduceOp.{name}")
    return _OPS[name]


def plan(values: torch.Tensor, op: str, ranks: int) -> Reduction:
    """Plans the reduction of contiguous values, which it may overwrite.

    An average of integers is rounded towards zero, as NCCL's is, and no sum on the way overflows.
    """
    if op == "average" and values.dtype in _SHORT_INTEGERS:
        sums = values.long()
        return Reduction(sums, "sum", lambda: sums.div(ranks, rounding_mode="trunc"))
    if op == "average" and values.dtype == torch.int64:
        # There is no wider type, so each value is split into a quotient and a remainder.
        parts = torch.stack([values.div(ranks, rounding_mode="floor"), values.remainder(ranks)])

        def average() -> torch.Tensor:
            quotients, remainders = parts
            floor = quotients + remainders.div(ranks, rounding_mode="floor")
            return floor + ((floor < 0) & (remainders.remainder(ranks) != 0))

        return Reduction(parts, "sum", average)
    return Reduction(values, op, lambda: values)
