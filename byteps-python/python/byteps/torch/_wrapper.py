"""Adds methods to an optimizer that the program has already made."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

from .._errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Keeps `torch.compile` from tracing a function that talks to other ranks.

    `torch.compiler.disable` does the same, but would import the whole compiler along with byteps.
    """
    return cast(Function, torch._disable_dynamo(function))


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Wrapper:
    """The base of the mixins that `wrap` puts in front of an optimizer's own class."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "an optimizer that byteps has wrapped cannot be copied; use its state_dict()"
        )


def check_unwrapped(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"expected a torch.optim.Optimizer, but got a {type(optimizer).__name__}")
    if isinstance(optimizer, Wrapper):
        raise InputError("the optimizer is already wrapped by byteps")


def wrap(optimizer: torch.optim.Optimizer, mixin: Any) -> Any:
    """Adds `mixin` to the optimizer's class in place, so that a scheduler that has it still works."""
    check_unwrapped(optimizer)

    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True
        return mixin.step(self, closure)

    # Without these marks, PyTorch would wrap `step` in its hooks a second time, and a scheduler
    # would wrap it too.
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)
    vars(optimizer).pop("step", None)
    optimizer.__class__ = type(type(optimizer).__name__, (mixin, type(optimizer)), {"step": step})
    return optimizer
