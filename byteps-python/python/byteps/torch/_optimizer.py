"""BytePS's `DistributedOptimizer`: each gradient leaves as soon as the backward pass has made it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from .. import _native
from .._errors import Error, InputError
from ._session import session, shadows_of_steps
from ._transfer import assign, compact, numbers
from .compression import Choice, Compression, split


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


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _version_of(gradient: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if gradient is None else (gradient.data_ptr(), gradient._version)


class _Exchange:
    """One optimizer's gradients, from step to step."""

    def __init__(self, names: dict[torch.Tensor, str], compression: Choice, passes: int) -> None:
        self.names, self.number = names, len(shadows_of_steps)
        self.versions: dict[torch.Tensor, tuple[int, int]] = {}
        self.compressor, self.codec = split(compression)
        self.passes = passes
        # The first layers' gradients come last, and overtake the others.
        self.priorities: dict[torch.Tensor, int] = {}
        self.made: dict[torch.Tensor, int] = {}
        self.sent: dict[torch.Tensor, tuple[_native.Handle, torch.Tensor, Any]] = {}
        self.is_synchronized = False
        self.hooks: list[Any] = []
        own = weakref.ref(self)
        shadows_of_steps.append(lambda: exchange.shadow() if (exchange := own()) else [])

    def watch(self, parameters: list[torch.Tensor]) -> None:
        """Takes in those that are new, or are no longer frozen."""
        for at, parameter in enumerate(parameters):
            if parameter.requires_grad and parameter not in self.priorities:
                self.names.setdefault(parameter, f"unnamed.{at}")
                self.priorities[parameter] = -1 - at
                self.hooks.append(parameter.register_post_accumulate_grad_hook(self.on_gradient))

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def on_gradient(self, parameter: torch.Tensor) -> None:
        if parameter in self.sent:
            raise InputError(
                f"{self.names[parameter]!r} has had more than {self.passes} backward pass(es) since the last step; raise backward_passes_per_step, or call synchronize() before dropping a step"
            )
        self.is_synchronized = False
        self.made[parameter] = self.made.get(parameter, 0) + 1
        if self.made[parameter] >= self.passes:
            self.send(parameter)

    def start(
        self, parameter: torch.Tensor, gradient: torch.Tensor | None, weight: float
    ) -> tuple[_native.Handle, torch.Tensor, Any]:
        values, context = self.compressor.compress(
            torch.zeros_like(parameter) if gradient is None else gradient
        )
        values = compact(values)
        how = ("average", weight, self.priorities[parameter], self.codec, gradient is not None)
        # Looked up anew, since the job may have been suspended and resumed.
        job = session().job.namespace(f"torch.optimizer.{self.number}")
        return (
            job.start_reduce(
                numbers(values, "average")[0], f"Gradient.{self.names[parameter]}", how
            ),
            values,
            context,
        )

    def send(self, parameter: torch.Tensor) -> None:
        self.sent[parameter] = self.start(parameter, parameter.grad, 1.0)
        self.versions[parameter] = _version_of(parameter.grad)
        if len(self.sent) == 1:
            session().announce_step(self.number)

    def spoil(self, what: str) -> NoReturn:
        """The other ranks may have got a part of it, so the job cannot go on."""
        reason = f"{what} on its way; call optimizer.synchronize() before clipping or unscaling"
        session().job.abort(reason)
        raise Error(reason)

    def shadow(self) -> list[_native.Handle]:
        return [self.start(parameter, None, 0.0)[0] for parameter in self.priorities]

    def finish(self) -> None:
        for parameter in self.sent:
            if self.versions[parameter] != _version_of(parameter.grad):
                self.spoil(f"the gradient of {self.names[parameter]!r} was changed")
        for parameter in self.priorities:
            if parameter not in self.sent:
                self.send(parameter)
        sent, self.sent, self.made = self.sent, {}, {}
        for parameter, (handle, values, context) in sent.items():
            if handle.wait() > 0:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                assign(parameter.grad, self.compressor.decompress(values, context))
        self.is_synchronized = True


class _Distributed(Wrapper):
    _exchange: _Exchange

    # GradScaler changes gradients without a trace. It reads one of the next two first.
    @property
    def _step_supports_amp_scaling(self) -> bool:
        if self._exchange.sent:
            self.synchronize()
        return bool(vars(self).get("_step_supports_amp_scaling"))

    @property
    def param_groups(self) -> Any:
        # Anyone may read it, also on one rank, so this only waits and sends nothing.
        if 0 < len(self._exchange.sent) == len(self._exchange.priorities):
            self._exchange.finish()
        return vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        vars(self)["param_groups"] = groups

    @property
    def backward_passes_per_step(self) -> int:
        return self._exchange.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes < 1:
            raise InputError(f"backward_passes_per_step is {passes}, but must be at least 1")
        self._exchange.passes = passes

    def synchronize(self) -> None:
        """Waits until the gradients are the averages, as for clipping them. `step` does so otherwise."""
        self._exchange.watch(parameters_of(self))
        if not self._exchange.is_synchronized:
            self._exchange.finish()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """BytePS needs it around a `step` that follows `synchronize`. Here that never sends twice."""
        yield

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def evaluate() -> Any:
            loss = closure and closure()
            self.synchronize()
            return loss

        try:
            if closure is None:
                self.synchronize()
            return super().step(closure and evaluate)  # type: ignore[misc]
        finally:
            self._exchange.is_synchronized = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._exchange.sent:
            raise InputError(
                "zero_grad was called while gradients are on their way; call step() or synchronize() first"
            )
        self._exchange.made.clear()
        self._exchange.is_synchronized = False
        super().zero_grad(set_to_none)  # type: ignore[misc]


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Choice = Compression.none,
    backward_passes_per_step: int = 1,
) -> Any:
    """Makes the optimizer average its gradients over all ranks, and returns it.

    `named_parameters` gives the names that errors and `byteps status` show. A parameter's gradient leaves
    after `backward_passes_per_step` passes. One that is missing on some ranks counts as zero there.
    """
    named = list(named_parameters or [])
    if not all(isinstance(item, tuple) and len(item) == 2 for item in named):
        raise InputError("named_parameters must be pairs, as from model.named_parameters()")
    if len({name for name, _ in named}) < len(named):
        raise InputError("the names in named_parameters must all differ")
    if backward_passes_per_step < 1:
        raise InputError(
            f"backward_passes_per_step is {backward_passes_per_step}, but must be at least 1"
        )
    session()
    wrapped = wrap(optimizer, _Distributed)
    wrapped._exchange = _Exchange(
        {tensor: name for name, tensor in named}, compression, backward_passes_per_step
    )
    wrapped._exchange.watch(parameters_of(wrapped))
    # Otherwise the hooks of an optimizer that was replaced would go on sending.
    weakref.finalize(wrapped, wrapped._exchange.close)
    return wrapped
