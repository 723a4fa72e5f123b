"""Runs a function of a test module as the ranks of a real job, with the installed package."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BYTEPS = str(Path(sys.executable).with_name("byteps"))
# Only a hang reaches this, however busy the machine is.
LIMIT = 180


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("BYTEPS_")}
    return kept | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"} | variables


def call(function, *arguments):
    """The arguments that make Python call it."""
    return ["-c", f"import {function.__module__} as m; m.{function.__name__}(*{arguments!r})"]


def run(command, status=0, cwd=None, **variables):
    ended = subprocess.run(
        command,
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        check=False,
        text=True,
        timeout=LIMIT,
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


def job(function, *arguments, hosts="aa", servers=0, status=0, **variables):
    """`hosts` has a letter for each rank. Returns all that the ranks wrote."""
    place = f'BYTEPS_HOST_ID=$(echo {hosts} | cut -c $((RANK + 1))) exec "$@"'
    launcher = [
        BYTEPS,
        "run",
        "-n",
        str(len(hosts)),
        "--servers",
        str(servers),
        "sh",
        "-c",
        place,
        "sh",
    ]
    return run([*launcher, sys.executable, *call(function, *arguments)], status, **variables)


def torchrun(function, *arguments, ranks=2, status=0, **variables):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={ranks}", "--no-python"]
    return run(
        [*launcher, sys.executable, *call(function, *arguments)],
        status,
        GLOO_SOCKET_IFNAME="lo",
        **variables,
    )
