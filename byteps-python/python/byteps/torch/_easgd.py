"""Elastic averaging, after Zhang, Choromanska and LeCun (2015), around any optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .._errors import Error, InputError
from .._job import current, follow_view, rank, size
from .._kvstore import KVStore
from ._drift import hash_bits
from ._wrapper import Wrapper, parameters_of, wrap

# The entry of `state_dict()["state"]` that holds the centre and the count of steps. PyTorch keeps such
# an entry when it loads a state dict, so the centre also survives a load before the optimizer is wrapped.
_STATE_KEY = "easgd"


def _widened_copy(parameter: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return parameter.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)


def _saved_centre(
    saved: dict[str, Any], parameters: list[torch.Tensor]
) -> list[torch.Tensor] | None:
    """Returns a copy of the centre in a state dict's entry, on the parameters' devices, if it has one."""
    centre = saved.get("centre")
    if centre is None:
        return None
    shapes, expected = ([tuple(one.shape) for one in side] for side in (centre, parameters))
    if shapes != expected:
        raise InputError(
            f"the saved centre has the shapes {shapes}, but the parameters have {expected}"
        )
    return [
        _widened_copy(parameter).copy_(values)
        for parameter, values in zip(parameters, centre, strict=True)
    ]


class Elastic(Wrapper):
    """The methods that `EASGD` adds to an optimizer."""

    param_groups: list[dict[str, Any]]
    state: dict[Any, dict[str, Any]]

    def _begin(self, alpha: float, period: int, synchronous: bool) -> None:
        self._alpha, self._period, self._is_synchronous = alpha, period, synchronous
        self._trained = parameters_of(self)
        self._keys = list(range(len(self._trained)))
        saved = self.state.pop(_STATE_KEY, {})
        self._steps: int = saved.get("steps", 0)
        # The centre as this rank last read or loaded it. `None` stands for the parameters' values.
        self._known_centre = _saved_centre(saved, self._trained)
        # True from the load of a state dict until the ranks have put its centre into a store.
        self._is_store_outdated = False
        self._make_store()
        # A rank keeps its parameters only if they are the ones that were saved with its state.
        if not saved or (rank() > 0 and saved.get("hashes") != self._hash_parameters()):
            self._set(self._read_centre())
        self._store.barrier()

    def _hash_parameters(self) -> list[int]:
        return [hash_bits(parameter.detach()) for parameter in self._trained]

    def _make_store(self) -> None:
        """Makes a store whose centre is the one that rank 0 knows. All ranks call it together."""
        self._store = KVStore("dist_sync" if self._is_synchronous else "dist_async")
        self._store.init(self._keys, self._known_centre or self._copy_parameters())
        # The "test" optimizer only adds, so an exchange never changes the sum of the centre and the
        # ranks' parameters.
        self._store.set_optimizer("test")
        self._is_store_outdated = False

    def _copy_parameters(self) -> list[torch.Tensor]:
        return [_widened_copy(parameter) for parameter in self._trained]

    def _read_centre(self) -> list[torch.Tensor]:
        if self._is_store_outdated:
            return self._known_centre or self._copy_parameters()
        centre = self._copy_parameters()
        self._store.pull(self._keys, centre)
        self._known_centre = centre
        return centre

    def _set(self, all_values: list[torch.Tensor]) -> None:
        for parameter, values in zip(self._trained, all_values, strict=True):
            parameter.detach().copy_(values)

    def _weights(self) -> Iterator[torch.Tensor]:
        """Yields each parameter's weights.

        With Nesterov's momentum a parameter holds the point where the next gradient is taken, which
        is ahead of the weights.
        """
        for group in self.param_groups:
            for parameter in group["params"]:
                weights = _widened_copy(parameter)
                momentum = self.state.get(parameter, {}).get("momentum_buffer")
                if group.get("nesterov") and momentum is not None:
                    weights.add_(momentum, alpha=group["momentum"] * float(group["lr"]))
                yield weights

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if len(parameters_of(self)) != len(self._trained):
            raise InputError("parameters cannot be added to an optimizer that EASGD has wrapped")
        if self._is_store_outdated:
            self._make_store()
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
        follow_view()
        return loss

    def _state_dict_with(self, **entries: Any) -> dict[str, Any]:
        state_dict: dict[str, Any] = super().state_dict()  # type: ignore[misc]
        state_dict["state"][_STATE_KEY] = {"steps": self._steps, **entries}
        return state_dict

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's state, with the centre. One rank may call it alone.

        Once the job has ended, the centre is the one that this rank last read.
        """
        with suppress(Error):
            self._read_centre()
        return self._state_dict_with(centre=self._known_centre, hashes=self._hash_parameters())

    def _state_to_broadcast(self) -> dict[str, Any]:
        """Returns the state for `broadcast_optimizer_state`.

        The ranks already share the store's centre, so it is included only if it was just loaded.
        """
        if self._is_store_outdated:
            return self.state_dict()
        return self._state_dict_with(keeps_store=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the optimizer's state and the centre. Without a saved centre, it is rank 0's model.

        All ranks load, or one does and `broadcast_optimizer_state` follows. To allow the latter, this call
        waits for no one, and the ranks replace the centre together in their next `step` or `finish`.
        """
        state = dict(state_dict["state"])
        saved = state.pop(_STATE_KEY, {})
        centre = _saved_centre(saved, self._trained)
        super().load_state_dict({**state_dict, "state": state})  # type: ignore[misc]
        self._steps = saved.get("steps", 0)
        self._is_store_outdated = not saved.get("keeps_store")
        if self._is_store_outdated:
            self._known_centre = centre

    @contextmanager
    def centre(self) -> Iterator[None]:
        """Puts the centre, which is the trained model, into the parameters for the `with` block.

        One rank may do this alone.
        """
        own = [parameter.detach().clone() for parameter in self._trained]
        self._set(self._read_centre())
        try:
            yield
        finally:
            self._set(own)

    def finish(self) -> None:
        """Waits for all ranks, and gives each the centre."""
        if self._is_store_outdated:
            self._make_store()
        self._store.barrier()
        self._set(self._read_centre())
        self._store.barrier()
        follow_view()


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

    If the optimizer has loaded a state dict of EASGD, the saved centre is restored. Ranks that have not
    loaded the parameters that were saved with it then start from that centre.
    """
    if alpha is None:
        alpha = 0.9 / size()
    limit = 2 / (size() + 1) if synchronous else 1
    if not 0 < alpha < limit:
        raise InputError(
            f"alpha is {alpha}, which cannot be stable with {size()} rank(s): it must be above 0 and below {limit:.4f}"
        )
    if period < 1:
        raise InputError(f"the period is {period}, but must be at least 1 step")
    if synchronous and (current().on_loss == "replace" or current().min_ranks > 1):
        raise InputError(
            "BYTEPS_ON_LOSS=replace and BYTEPS_MIN_RANKS cannot go with synchronous EASGD, since a new rank would not know where your loop is; use shrink alone"
        )
    wrapped = wrap(optimizer, Elastic)
    wrapped._begin(alpha, period, synchronous)
    return wrapped
