"""DiLoCo, after Douillard and others (2023 and 2025), around any optimizer.

The native outer optimizer makes the outer steps. This file gives it the parameters, and averages the
gradients within a site.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from .. import _job, _native
from .._errors import InputError, ViewChangedError
from .._groups import Group
from .._operations import push_pull, push_pull_async
from ._wrapper import Wrapper, check_unwrapped, never_compiled, parameters_of, wrap

# The entry of `state_dict()["state"]` that holds the shared weights and their momentum. PyTorch keeps such
# an entry when it loads a state dict, so it also survives a load before the optimizer is wrapped.
_STATE_KEY = "diloco"


@dataclass(frozen=True)
class _Settings:
    period: int
    outer_lr: float
    outer_momentum: float
    fragments: int
    delay: int
    mix: float
    compression: str | None
    site: str | None


def _as_tensor(values: bytearray) -> torch.Tensor:
    return torch.frombuffer(values, dtype=torch.float32) if values else torch.empty(0)


def _as_bytes(tensor: torch.Tensor) -> bytearray:
    values = bytearray(4 * tensor.numel())
    _as_tensor(values).view(tensor.shape).copy_(tensor.detach())
    return values


@dataclass(frozen=True)
class _Parameters:
    """Reads and writes each parameter as the bytes of its f32 values."""

    tensors: Sequence[torch.Tensor]

    def read(self, index: int) -> bytearray:
        return _as_bytes(self.tensors[index])

    def write(self, index: int, values: bytearray) -> None:
        parameter = self.tensors[index]
        parameter.detach().copy_(_as_tensor(values).view(parameter.shape))


def _average_gradients(parameters: Sequence[torch.Tensor], site: Group) -> None:
    """Gives each parameter the mean of the site's gradients, if any of its ranks has one."""
    has_gradients = torch.tensor([one.grad is not None for one in parameters], dtype=torch.uint8)
    push_pull(has_gradients, "has gradients", op="max", group=site)
    averages = []
    for index in has_gradients.nonzero().flatten().tolist():
        parameter = parameters[index]
        mean = torch.zeros_like(parameter, memory_format=torch.contiguous_format)
        if parameter.grad is not None:
            mean.add_(parameter.grad.detach())
        averages.append((parameter, push_pull_async(mean, f"gradient.{index}", group=site)))
    # After a loss the rank's own gradients must be whole, so they change only once all means have come.
    for parameter, mean in [(parameter, handle.wait()) for parameter, handle in averages]:
        parameter.grad = mean


class WithOuterSteps(Wrapper):
    """The methods that `DiLoCo` adds to an optimizer."""

    state: dict[Any, dict[str, Any]]
    steps: int
    """How many inner steps the run has made. A joiner and a loaded state go on from the job's count."""

    # `GradScaler` then calls `step` even after an overflow, so the ranks count the same steps.
    _step_supports_amp_scaling = True

    def _begin(self, outer: _native.Outer) -> None:
        self._outer, self._trained = outer, parameters_of(self)
        self.steps = outer.clock()

    def _restore(self, saved: dict[str, Any]) -> None:
        self._outer.load(_as_bytes(saved["shared"]), _as_bytes(saved["momentum"]), saved["clock"])
        if self._outer.clock() == saved["clock"]:
            self.steps = saved["steps"]

    def _unscale(self) -> None:
        """Does what `GradScaler` has left to `step`. After an overflow this rank has no gradients."""
        if (found_inf := getattr(self, "found_inf", None)) is None:
            return
        has_overflowed, scale = bool(found_inf), getattr(self, "grad_scale", None)
        for parameter in self._trained:
            if has_overflowed:
                parameter.grad = None
            elif scale is not None and parameter.grad is not None:
                parameter.grad.div_(scale.to(parameter.device))
        self.found_inf = self.grad_scale = None

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if len(parameters_of(self)) != len(self._trained):
            raise InputError("parameters cannot be added to an optimizer that DiLoCo has wrapped")
        self._unscale()
        site = self._outer.site()
        loss = None
        if site is not None:
            if closure is not None:
                with torch.enable_grad():
                    loss, closure = closure(), None
            # After a loss, each rank trains by itself until the next outer step.
            with suppress(ViewChangedError):
                _average_gradients(self._trained, Group(site, ()))
        result = super().step(closure)  # type: ignore[misc]
        self._outer.end_step()
        self.steps += 1
        _job.follow_view()
        return result if loss is None else loss

    def finish(self) -> None:
        """Waits for all ranks, and gives each the shared weights, with every rank's last steps in them."""
        self._outer.finish()
        _job.follow_view()

    def state_dict(self) -> dict[str, Any]:
        """Returns the inner optimizer's state, with the outer one's. One rank may call it alone."""
        state_dict: dict[str, Any] = super().state_dict()  # type: ignore[misc]
        shared, momentum = map(_as_tensor, self._outer.state())
        counts = {"clock": self._outer.clock(), "steps": self.steps}
        state_dict["state"][_STATE_KEY] = {"shared": shared, "momentum": momentum, **counts}
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores both optimizers. All ranks must load the same run's state, after the same step."""
        state = dict(state_dict["state"])
        if _STATE_KEY not in state:
            raise InputError(
                "the state has no outer optimizer; load it, and the model, before you call DiLoCo"
            )
        self._restore(state.pop(_STATE_KEY))
        super().load_state_dict({**state_dict, "state": state})  # type: ignore[misc]


def _whole_number(name: str, number: Any, least: int) -> int:
    with suppress(TypeError):
        if least <= (whole := operator.index(number)) < 2**63:
            return whole
    raise InputError(
        f"DiLoCo's {name} is {number!r}, but must be a whole number of {least} or more"
    )


def DiLoCo(
    optimizer: torch.optim.Optimizer,
    period: int = 100,
    outer_lr: float = 0.7,
    outer_momentum: float = 0.9,
    *,
    fragments: int = 1,
    delay: int = 0,
    mix: float = 0.0,
    compression: str | None = None,
    site: str | int | None = None,
) -> Any:
    """Makes each site's optimizer train its own copy of rank 0's parameters, and returns it.

    Once in `period` steps the sites average their changes, and apply that average to the weights that
    they share, with Nesterov's momentum. All ranks must call it, and `finish()` after their last step.

    Args:
        fragments: Cuts the parameters into this many runs, which are exchanged in turn. It must divide
            `period`.
        delay: Sends each fragment this many steps before it is applied, so that training goes on.
        mix: How much of its own weights a site keeps at an outer step.
        compression: A codec for the changes, such as "int8".
        site: This rank's site, in place of `BYTEPS_SITE`. The ranks of a site average their gradients
            in `step`. A rank without one is a site by itself.
    """
    check_unwrapped(optimizer)
    parameters = parameters_of(optimizer)
    for one in parameters:
        if one.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InputError(f"a parameter is {one.dtype}, but DiLoCo keeps its weights in float32")
    settings = _Settings(
        _whole_number("period", period, 1),
        outer_lr,
        outer_momentum,
        _whole_number("number of fragments", fragments, 1),
        _whole_number("delay", delay, 0),
        mix,
        compression,
        None if site is None else str(site),
    )
    _job.init()
    saved = optimizer.state.pop(_STATE_KEY, None)
    lengths = [one.numel() for one in parameters]
    outer = _native.Outer(_job.current(), settings, lengths, _Parameters(parameters))
    wrapped = wrap(optimizer, WithOuterSteps)
    wrapped._begin(outer)
    if saved is not None:
        wrapped._restore(saved)
    _job.follow_view()
    return wrapped
