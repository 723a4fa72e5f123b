"""Runs commands on emulated hosts, and leaves neither a process nor a namespace behind."""

from __future__ import annotations

import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

PEERS = Path(__file__).resolve().parent / "peers"
NETLAB = str(PEERS / "netlab")
RUN_LIMIT_S = 300
# Shallow, so that senders which burst at one host lose packets.
SWITCH_QUEUE = "1ms"


class BenchError(Exception):
    """Something could not be built or run; the message says what and why."""


@dataclass(frozen=True)
class Process:
    """A command, the variables to add for it, and the host that it runs on."""

    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    host: int = 0


def run_together(processes: Sequence[Process], limit_s: int = RUN_LIMIT_S) -> str:
    """Runs processes until all have ended or one fails, and returns their standard output."""
    with ExitStack() as stack:
        started = []
        for process in processes:
            out, err = (
                stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                for _ in range(2)
            )
            try:
                child = subprocess.Popen(
                    process.command,
                    env={**os.environ, **process.env},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                raise BenchError(f"cannot run {process.command[0]}: {error.strerror}") from error
            stack.callback(_stop, child)
            started.append((process, child, out, err))

        deadline = time.monotonic() + limit_s
        while True:
            statuses = [child.poll() for _, child, _, _ in started]
            for status, (process, _, _, err) in zip(statuses, started, strict=True):
                if status or (status is None and time.monotonic() > deadline):
                    err.seek(0)
                    how = f"ended with status {status}" if status else f"took over {limit_s} s"
                    raise BenchError(f"{shlex.join(process.command)} {how}\n{err.read()[-2000:]}")
            if None not in statuses:
                break
            _wait_for_an_exit([child for _, child, _, _ in started if child.returncode is None])
        for _, _, out, _ in started:
            out.seek(0)
        return "".join(out.read() for _, _, out, _ in started)


def _wait_for_an_exit(children: Sequence[subprocess.Popen[bytes]]) -> None:
    """Sleeps until one of them ends, or for a short while. The contenders need every core."""
    with ExitStack() as stack:
        exits = []
        # A kernel without pidfds leaves only the time limit.
        with suppress(OSError):
            for child in children:
                exits.append(os.pidfd_open(child.pid))
                stack.callback(os.close, exits[-1])
        select.select(exits, [], [], 0.2)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """SIGTERM first, which lets a launcher end its own ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if child.poll() is None:
            os.killpg(child.pid, number)
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout=10)


def usable_cores() -> list[int]:
    """The processors that we may run on, with the second threads of cores last."""

    def is_second_thread(cpu: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        with suppress(OSError):
            return re.split("[,-]", siblings.read_text().strip())[0] != str(cpu)
        return False

    return sorted(sorted(os.sched_getaffinity(0)), key=is_second_thread)


@contextmanager
def confined_to(cores: int | None) -> Iterator[None]:
    """Whatever is started meanwhile runs on so many cores; with None, on all."""
    before = usable_cores()
    os.sched_setaffinity(0, before[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Machine:
    """This machine as it is: one host, on its real network."""

    def __init__(self) -> None:
        self.env: dict[str, str] = {}
        """Variables for every process."""

    def name(self, host: int) -> str:
        return "localhost"

    def address(self, host: int) -> str:
        return "127.0.0.1"

    def run(self, processes: Sequence[Process]) -> str:
        return run_together([Process(p.command, {**self.env, **p.env}) for p in processes])


class Lab(Machine):
    """Hosts made by netlab, under a name that no other run has."""

    def __init__(self) -> None:
        self.prefix = f"bench{os.getpid()}"
        self.env = {"NETLAB_PREFIX": self.prefix, "NETLAB_QUEUE": SWITCH_QUEUE}

    def name(self, host: int) -> str:
        return f"{self.prefix}-h{host}"

    def address(self, host: int) -> str:
        return self.netlab("addr", str(host)).strip()

    def netlab(self, *arguments: str) -> str:
        return run_together([Process([NETLAB, *arguments], self.env)])

    def run(self, processes: Sequence[Process]) -> str:
        return super().run(
            [Process([NETLAB, "exec", str(p.host), *p.command], p.env) for p in processes]
        )

    def goodput(self) -> float:
        """The bytes per second that TCP carries over one link, by iperf3."""
        server = self.address(0)
        # The client has no option to wait for the server.
        client = 'until ss -Hltn -N "$0" "sport = 5201" | grep -q .; do sleep 0.1; done; exec "$@"'
        iperf = ["iperf3", "--client", server, "--time", "2", "--omit", "1", "--json"]
        report = self.run(
            [
                Process(["iperf3", "--server", "--one-off", "-B", server, "--logfile", os.devnull]),
                Process(["sh", "-c", client, self.name(0), *iperf], host=1),
            ]
        )
        try:
            return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 8
        except (KeyError, ValueError) as error:
            raise BenchError(f"iperf3 measured nothing:\n{report[-2000:]}") from error

    def bytes_sent(self, host: int) -> int:
        """What the host has sent so far, with all headers."""
        listing = ["tc", "-n", self.name(host), "-s", "-json", "qdisc", "show", "dev", "eth0"]
        return int(json.loads(run_together([Process(listing)]))[0]["bytes"])

    def remove(self, hosts: int) -> None:
        """Ends what still runs on the hosts, such as a failed mpirun's daemons, then the lab."""
        for host in range(hosts):
            listing = ["ip", "netns", "pids", self.name(host)]
            for pid in subprocess.run(listing, capture_output=True, check=False).stdout.split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        self.netlab("down")


@contextmanager
def open_lab(hosts: int, rate: str, **settings: str) -> Iterator[Lab]:
    """`settings` are variables of netlab."""
    lab = Lab()
    lab.env |= settings
    lab.netlab("up", str(hosts), rate)
    try:
        yield lab
    finally:
        lab.remove(hosts)


@contextmanager
def open_long_link(
    rate: str, round_trip_ms: float, loss: float, congestion_control: str = "cubic"
) -> Iterator[Lab]:
    """Two hosts whose link has a delay, and loses this fraction of the packets in each direction."""
    with ExitStack() as stack:
        line = f"{stack.enter_context(tempfile.TemporaryDirectory())}/delay_line"
        run_together([Process(["cc", "-O2", "-o", line, str(PEERS / "delay_line.c")])])
        lab = stack.enter_context(
            open_lab(2, rate, NETLAB_QUEUE="20ms", NETLAB_CC=congestion_control)
        )
        lab.netlab("far", "1")
        command = ["ip", "netns", "exec", f"{lab.prefix}-sw", "nice", "-n", "-10", line]
        command += ["near", "far", str(round_trip_ms / 2), str(loss)]
        stack.callback(_stop, subprocess.Popen(command, start_new_session=True))
        # A bridge forwards nothing until it has noticed that its port has come up.
        time.sleep(1.2)
        yield lab


def exit_on_signals() -> None:
    """As exceptions, these signals remove the lab on their way out."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def main_in_lab(main: Callable[[], None]) -> None:
    """Runs a script that opens a lab, and ends with its failure as one message."""
    exit_on_signals()
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
