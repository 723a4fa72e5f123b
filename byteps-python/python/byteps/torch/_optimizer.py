"""BytePS's `DistributedOptimizer`: each gradient leaves as soon as the backward pass has made it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import _native
from .._errors import InputError
from ._session import session
from ._transfer import assign, compact, numbers
from .compression import Choice, Compression, split


def wrap(optimizer: torch.optim.Optimizer, mixin: type) -> Any:
    """One of a subclass of the optimizer's class, which shares its groups and its state."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"expected a torch.optim.Optimizer, but got a {type(optimizer).__name__}")
    if hasattr(optimizer, "_is_of_byteps"):
        raise InputError("the optimizer is already wrapped by byteps")
    wrapped: Any = object.__new__(
        type(type(optimizer).__name__, (mixin, type(optimizer)), {"_is_of_byteps": True})
    )
    # A learning-rate scheduler may have put a `step` of its own there.
    vars(wrapped).update((name, value) for name, value in vars(optimizer).items() if name != "step")
    return wrapped


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Exchange:
    """One optimizer's gradients, from step to step."""

    def __init__(self, names: dict[torch.Tensor, str], compression: Choice, passes: int) -> None:
        self.session, self.names = session(), names
        self.number = len(self.session.shadows)
        self.job = self.session.job.namespace(f"torch.optimizer.{self.number}")
        self.compressor, self.codec = split(compression)
        self.passes = passes
        # The first layers' gradients come last, and overtake the others.
        self.priorities: dict[torch.Tensor, int] = {}
        self.made: dict[torch.Tensor, int] = {}
        self.sent: dict[torch.Tensor, tuple[_native.Handle, torch.Tensor, Any]] = {}
        self.is_synchronized = False
        self.hooks: list[Any] = []
        own = weakref.ref(self)
        self.session.shadows.append(lambda: exchange.shadow() if (exchange := own()) else [])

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
        return (
            self.job.start_reduce(
                numbers(values, "average")[0], f"Gradient.{self.names[parameter]}", how
            ),
            values,
            context,
        )

    def send(self, parameter: torch.Tensor) -> None:
        self.sent[parameter] = self.start(parameter, parameter.grad, 1.0)
        if len(self.sent) == 1:
            self.session.announce_step(self.number)

    def shadow(self) -> list[_native.Handle]:
        return [self.start(parameter, None, 0.0)[0] for parameter in self.priorities]

    def finish(self) -> None:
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


class _Distributed:
    _exchange: _Exchange

    @property
    def backward_passes_per_step(self) -> int:
        return self._exchange.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes < 1:
            raise InputError(f"backward_passes_per_step is {passes}, but must be at least 1")
        self._exchange.passes = passes

    def synchronize(self) -> None:
        """Waits until the gradients are the averages, as for clipping them. `step` does so otherwise."""
        if not self._exchange.is_synchronized:
            self._exchange.watch(parameters_of(self))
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
    """An optimizer like the given one, whose gradients are averaged over all ranks.

    `named_parameters` gives the names that errors and `byteps status` show. A parameter's gradient leaves
    after `backward_passes_per_step` passes. One that is missing on some ranks counts as zero there.
    """
    named = list(named_parameters or [])
    if not all(isinstance(item, tuple) and len(item) == 2 for item in named):
        raise InputError("named_parameters must be pairs, as from model.named_parameters()")
    if len({name for name, _ in named}) < len(named):
        raise InputError("the names in named_parameters must all differ")
    wrapped = wrap(optimizer, _Distributed)
    wrapped._exchange = _Exchange({tensor: name for name, tensor in named}, compression, 1)
    wrapped.set_backward_passes_per_step(backward_passes_per_step)
    wrapped._exchange.watch(parameters_of(wrapped))
    # Otherwise the hooks of an optimizer that was replaced would go on sending.
    weakref.finalize(wrapped, wrapped._exchange.close)
    return wrapped
