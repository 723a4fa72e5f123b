"""The process's own job."""

import os
from collections.abc import Callable

from . import _native
from ._errors import InputError

_job: _native.Job | None = None
# Whether this process has come to a running job, and has yet to reach the call that takes it in.
is_catching_up = False
# The functions that are called with each later view of the job.
view_followers: list[Callable[[_native.Job], None]] = []


def current() -> _native.Job:
    if _job is None:
        raise InputError("byteps is not initialised; call byteps.init()")
    return _job


def has_policy() -> bool:
    """Whether the environment gives the job a policy for losses."""
    return os.environ.get("BYTEPS_ON_LOSS", "").strip().lower() not in ("", "stop")


def move_to(view: _native.Job) -> None:
    """Makes the later calls use this view of the job. A joiner has then caught up."""
    global _job, is_catching_up
    if _job is not None and (is_catching_up or _job.view_number != view.view_number):
        _job, is_catching_up = view, False
        for follow in view_followers:
            follow(view)


def follow_view() -> None:
    """Makes `rank` and `size` count the ranks that remain, so that there is a rank 0 after any loss."""
    if current().on_loss != "stop":
        move_to(current().current_view())


def init(lazy: bool = True) -> None:
    """Joins the job that the environment describes; with no launcher, a job of one.

    It returns when all processes are connected. A further call does nothing while the job runs.
    `lazy` is BytePS's, and has no effect.
    """
    global _job, is_catching_up
    if _job is None:
        _job = _native.Job.init()
        is_catching_up = _job.is_joiner


def shutdown() -> None:
    """Ends this rank's part in the job, and serves the other ranks until they have shut down too.

    Exiting the process does the same.
    """
    global _job, is_catching_up
    job, _job, is_catching_up = _job, None, False
    view_followers.clear()
    if job is not None:
        job.shutdown()


def suspend() -> None:
    """Does the same as `shutdown`."""
    shutdown()


def resume(num_workers: int, num_servers: int, global_rank: int, context: object = None) -> None:
    """Joins a job again, after setting BytePS's environment variables to these numbers."""
    os.environ["DMLC_NUM_WORKER"] = str(num_workers)
    os.environ["DMLC_NUM_SERVER"] = str(num_servers)
    os.environ["BYTEPS_GLOBAL_RANK"] = str(global_rank)
    init()


def abort(reason: str) -> None:
    """Ends the job for all ranks at once, with an error that names this one."""
    current().abort(reason)


def rank() -> int:
    """This process's rank, from 0."""
    return current().rank


def size() -> int:
    """The number of ranks."""
    return current().size


def local_rank() -> int:
    """This rank's index on its host."""
    return current().local_rank


def local_size() -> int:
    """The number of ranks on this rank's host."""
    return current().local_size


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not been called since."""
    return _job is not None
