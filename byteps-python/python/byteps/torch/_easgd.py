"""Elastic averaging, after Zhang, Choromanska and LeCun (2015), around any optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._errors import InputError
from .._job import size
from .._kvstore import KVStore
from ._optimizer import Wrapper, parameters_of, wrap


def _wide(parameter: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return parameter.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)


class _Elastic(Wrapper):
    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, dict[str, Any]]

    def _begin(self, alpha: float, period: int, synchronous: bool) -> None:
        self._alpha, self._period, self._steps = alpha, period, 0
        self._trained = parameters_of(self)
        self._keys = list(range(len(self._trained)))
        self._store = KVStore("dist_sync" if synchronous else "dist_async")
        self._store.init(self._keys, [_wide(parameter) for parameter in self._trained])
        # It only adds, so an exchange never changes the centre plus the sum of the ranks.
        self._store.set_optimizer("test")
        self._set(self._read_centre())
        self._store.barrier()

    def _read_centre(self) -> list[torch.Tensor]:
        centre = [_wide(parameter) for parameter in self._trained]
        self._store.pull(self._keys, centre)
        return centre

    def _set(self, all_values: list[torch.Tensor]) -> None:
        for parameter, values in zip(self._trained, all_values, strict=True):
            parameter.detach().copy_(values)

    def _weights(self) -> Iterator[torch.Tensor]:
        """With Nesterov's momentum a parameter is ahead of the weights, where the next gradient is due."""
        for group in self.param_groups:
            for parameter in group["params"]:
                weights, momentum = (
                    _wide(parameter),
                    self.state.get(parameter, {}).get("momentum_buffer"),
                )
                if group.get("nesterov") and momentum is not None:
                    weights.add_(momentum, alpha=group["momentum"] * float(group["lr"]))
                yield weights

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if len(parameters_of(self)) != len(self._trained):
            raise InputError("parameters cannot be added to an optimizer that EASGD has wrapped")
        moves = []
        if self._steps % self._period == 0:
            moves = [
                weights.sub_(centre).mul_(self._alpha)
                for weights, centre in zip(self._weights(), self._read_centre(), strict=True)
            ]
            self._store.push(self._keys, moves)
        loss = super().step(closure)  # type: ignore[misc]
        for parameter, move in zip(self._trained, moves, strict=False):
            parameter.detach().sub_(move)
        self._steps += 1
        return loss

    @contextmanager
    def centre(self) -> Iterator[None]:
        """Puts the centre, which is the trained model, into the parameters meanwhile. One rank may do it alone."""
        own = [parameter.detach().clone() for parameter in self._trained]
        self._set(self._read_centre())
        try:
            yield
        finally:
            self._set(own)

    def finish(self) -> None:
        """Waits for all ranks, and gives each the centre."""
        self._store.barrier()
        self._set(self._read_centre())
        self._store.barrier()


def EASGD(
    optimizer: torch.optim.Optimizer,
    alpha: float | None = None,
    period: int = 10,
    synchronous: bool = False,
) -> Any:
    """Makes each rank's optimizer train its own copy of rank 0's parameters, and returns it.

    Once in `period` steps, a rank and the centre move towards each other by `alpha` of their distance,
    which is 0.9 over the number of ranks unless given. Around `SGD(nesterov=True)` it is EAMSGD.
    `synchronous` ranks exchange together, and must take equally many steps.
    """
    alpha, limit = 0.9 / size() if alpha is None else alpha, 2 / (size() + 1) if synchronous else 1
    if not 0 < alpha < limit:
        raise InputError(
            f"alpha is {alpha}, which cannot be stable with {size()} rank(s): it must be above 0 and below {limit:.4f}"
        )
    if period < 1:
        raise InputError(f"the period is {period}, but must be at least 1 step")
    wrapped = wrap(optimizer, _Elastic)
    wrapped._begin(alpha, period, synchronous)
    return wrapped
