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


class Wrapper:
    """What is put in front of an optimizer's own class."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "an optimizer that byteps has wrapped cannot be copied; use its state_dict()"
        )


def wrap(optimizer: torch.optim.Optimizer, mixin: Any) -> Any:
    """Changes the optimizer's class, so that a scheduler which already has it goes on working."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"expected a torch.optim.Optimizer, but got a {type(optimizer).__name__}")
    if isinstance(optimizer, Wrapper):
        raise InputError("the optimizer is already wrapped by byteps")

    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True
        return mixin.step(self, closure)

    # PyTorch would otherwise put the hooks around it a second time, and a scheduler its own `step`.
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)
    vars(optimizer).pop("step", None)
    optimizer.__class__ = type(type(optimizer).__name__, (mixin, type(optimizer)), {"step": step})
    return optimizer
