"""Starts processes that have PyTorch imported already, which saves each of them some seconds.

A server imports PyTorch once, and forks for each request. The child imports byteps itself, and exits as
any script does. All children have the same seed for hashes, so other tests start fresh interpreters.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from jobs import environment


class ForkServer:
    """The test's side. Each request and each answer is a line of JSON."""

    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, "-u", __file__],
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def start(self, module, arguments, variables, log, namespaces=()):
        """Runs a module as a script, in a session of its own and in the namespaces at these paths."""
        log.touch()
        child = {"module": module, "arguments": arguments, "variables": variables}
        return ForkedProcess(self, self.ask(**child, log=str(log), namespaces=namespaces))

    def close(self):
        self._server.communicate()


class ForkedProcess:
    """A child of the server, with the `pid` and the `poll` of a `Popen`."""

    def __init__(self, server, pid):
        self._server, self.pid, self._status = server, pid, None

    def poll(self):
        if self._status is None:
            self._status = self._server.ask(poll=self.pid)
        return self._status


def reap(child):
    """Returns a child's status, or `None` if it still runs."""
    has_ended, status = os.waitpid(child, os.WNOHANG)
    if not has_ended:
        return None
    # LLVM's OpenMP leaves this file behind when its process is killed.
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{child}_{os.getuid()}").unlink(missing_ok=True)
    return os.waitstatus_to_exitcode(status)


def serve():
    """Answers requests until the input ends. Returns only in a child, with its request."""
    children = set()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            answer = reap(request["poll"])
            if answer is not None:
                children.remove(request["poll"])
        elif (answer := os.fork()) == 0:
            return request
        else:
            children.add(answer)
            # The test may signal the child's group as soon as it has the answer.
            while os.getpgid(answer) != answer:
                os.sched_yield()
        print(json.dumps(answer))
    # Children remain only if the test was killed, and they may be set to run for ever.
    for child in children:
        os.killpg(child, signal.SIGKILL)
    sys.exit()


def run_child(module, arguments, variables, log, namespaces):
    os.setsid()
    with open(os.devnull) as nothing, open(log, "w") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    for path in namespaces:
        with open(path) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {path}")
    os.environ.update(variables)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    importlib.import_module("torch._dynamo")
    # Otherwise a child's collector would touch, and so copy, all of the server's objects.
    gc.freeze()
    run_child(**serve())
