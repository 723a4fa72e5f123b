"""The calls of a program whose job survives losses. A view is one set of the job's members."""

from dataclasses import dataclass, field
from typing import NamedTuple

from . import _job
from ._errors import InputError


class ChangedProcess(NamedTuple):
    """A process that has left a job or come to it."""

    rank: int | None
    """The rank that it was started with, or `None` for a server."""
    host: str
    pid: int


@dataclass(frozen=True)
class ViewChange:
    """One change of a job's members. Its `str` is a line for a log."""

    view: int
    """The number of the view that the change led to."""
    ranks: int
    """How many ranks that view has."""
    lost: tuple[ChangedProcess, ...]
    """The processes that died, froze or were cut off."""
    left: tuple[ChangedProcess, ...]
    """The processes that left after a signal."""
    joined: tuple[ChangedProcess, ...]
    reason: str
    """Why the view before ended."""
    seconds: float | None
    """The time from the end of the view before until this one ran, once that is known."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


_Processes = list[tuple[int | None, str, int]]


def change_of(
    view: int,
    ranks: int,
    lost: _Processes,
    left: _Processes,
    joined: _Processes,
    reason: str,
    seconds: float | None,
    text: str,
) -> ViewChange:
    """Builds a `ViewChange` from the fields of Rust's."""

    def named(processes: _Processes) -> tuple[ChangedProcess, ...]:
        return tuple(ChangedProcess(*process) for process in processes)

    return ViewChange(view, ranks, named(lost), named(left), named(joined), reason, seconds, text)


def next_view() -> None:
    """Waits for the job's next view, and makes later calls use it. Call it after `ViewChangedError`.

    `rank` and `size` may change. Stores carry over, and groups do not. A call of the old view may have
    succeeded on some ranks and failed on others, so the ranks must agree on where to go on.
    """
    _job.move_to(_job.current().next_view())


def admit_joiners() -> None:
    """Takes in the processes that wait to join, and makes later calls use the view that has them.

    While the job has fewer ranks than its minimum, it waits for more. All ranks must call it at the
    same point, with no operation under way, and a joiner must call it before any other collective, once
    it has set up its stores. Afterwards, give the joiners your program's state.
    """
    _job.move_to(_job.current().admit_joiners())


def on_loss() -> str:
    """What the job does when it loses a process: "stop", "shrink" or "replace"."""
    return _job.current().on_loss


def is_joiner() -> bool:
    """Whether this process came to a job that was already running."""
    return _job.current().is_joiner


def view_number() -> int:
    """The number of the view that the calls use. A job starts with view 0."""
    return _job.current().view_number


def changes_since(view: int) -> list[ViewChange]:
    """The changes of the job's members that this process has seen, after the view with this number."""
    if view < 0:
        raise InputError(f"the view is {view}, but must be 0 or more")
    return _job.current().changes_since(view)
