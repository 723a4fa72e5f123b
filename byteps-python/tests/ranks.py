"""Watches and signals the single processes of a job that survives losses."""

import os
import re
import signal
import socket
import time
from contextlib import suppress

from jobs import LIMIT


def eventually(condition):
    """Returns the condition's first true value, or its last value when the time is up."""
    deadline = time.monotonic() + LIMIT
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


class Rank:
    """A process that leads its own group, and writes to the file `log`."""

    def __init__(self, process, log):
        self.process, self._log = process, log

    def output(self):
        return self._log.read_text()

    def has_ended(self):
        return self.process.poll() is not None

    def wait_for(self, pattern):
        eventually(lambda: self.has_ended() or re.search(pattern, self.output()))
        assert re.search(pattern, self.output()), self.output()

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        """Kills the process, unless it has ended, and waits for its exit."""
        if not self.has_ended():
            self.signal(signal.SIGKILL)
            eventually(self.has_ended)

    def ends(self, status=0):
        """Waits for the exit, and returns all that the process wrote."""
        eventually(self.has_ended)
        assert self.process.poll() == status, self.output()
        return self.output()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def job_variables(size, **settings):
    """The variables that a job's processes share. A setting's name is that after `BYTEPS_`."""
    settings = {"size": size, "coordinator": f"127.0.0.1:{free_port()}"} | settings
    return {f"BYTEPS_{name.upper()}": str(value) for name, value in settings.items()}


def common_hash(*ranks, finished=True):
    """Waits until these ranks of `resilient_train` have ended well, all with the returned hash."""
    pattern = rf"finished={finished} parameters=(\w+)"
    hashes = {re.search(pattern, rank.ends())[1] for rank in ranks}
    assert len(hashes) == 1
    return hashes.pop()
