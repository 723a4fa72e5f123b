"""Lab hosts for launchers, and Slurm and Ray clusters on them that end with the lab."""

from __future__ import annotations

import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lab import NETLAB, BenchError, Lab, Process, open_lab, run_together

HOSTS = 3
"""Two for ranks, and one for a server."""
RANKS_PER_HOST = 2
LIMIT_S = 180
# The machine's name server is out of the hosts' reach. The mount is private to the command.
WITHOUT_DNS = ["sh", "-ec", 'mount --bind /dev/null /etc/resolv.conf; exec "$@"', "sh"]


class Site:
    """A lab, with a folder that is its processes' home and holds all their files."""

    def __init__(self, lab: Lab, folder: Path, cleanup: ExitStack) -> None:
        self.lab, self.folder, self._cleanup = lab, folder, cleanup
        self.env = {**lab.env, "HOME": str(folder), "TMPDIR": str(folder)}
        """Variables for every process."""
        self._daemons: list[tuple[subprocess.Popen[bytes], Path]] = []

    def _placed(self, process: Process) -> Process:
        host = [NETLAB, "exec", str(process.host), *WITHOUT_DNS, "env", "-C", str(self.folder)]
        return Process([*host, *process.command], {**self.env, **process.env})

    def run(self, *processes: Process) -> str:
        return run_together([self._placed(process) for process in processes], LIMIT_S)

    def start(self, name: str, process: Process) -> None:
        """Starts a daemon, which must stay in the foreground. Removing the lab kills it."""
        log, placed = self.folder / f"{name}-h{process.host}.log", self._placed(process)
        with log.open("w") as out:
            daemon = subprocess.Popen(
                placed.command,
                env={**os.environ, **placed.env},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        self._cleanup.callback(daemon.wait)
        self._cleanup.callback(daemon.kill)
        self._daemons.append((daemon, log))

    def wait_until(self, what: str, is_so: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LIMIT_S
        while not is_so():
            for daemon, log in self._daemons:
                if daemon.poll() is not None:
                    raise BenchError(f"{log.stem} ended before {what}\n{log.read_text()[-2000:]}")
            if time.monotonic() > deadline:
                raise BenchError(f"{LIMIT_S} s passed before {what}")
            time.sleep(0.2)

    def is_listening(self, host: int, port: int) -> bool:
        return bool(self.run(Process(["ss", "-Hltn", f"sport = {port}"], host=host)))

    def write(self, name: str, lines: Sequence[str], mode: int = 0o600) -> str:
        path = self.folder / name
        path.touch(mode)
        path.write_text("".join(f"{line}\n" for line in lines))
        return str(path)


@contextmanager
def open_site() -> Iterator[Site]:
    with (
        # A short name, because Ray's sockets lie deep inside.
        tempfile.TemporaryDirectory(prefix="bps", dir="/tmp") as folder,
        ExitStack() as cleanup,
        open_lab(HOSTS, "none") as lab,
    ):
        yield Site(lab, Path(folder), cleanup)


def start_slurm(site: Site) -> None:
    """A controller on host 0, and every host as a node. Slurm's commands then work on `site`."""
    folder, names = site.folder, [site.lab.name(host) for host in range(HOSTS)]
    # munged insists that everyone can reach its socket.
    folder.chmod(0o711)
    key, socket = site.write("munge.key", [secrets.token_hex(64)]), folder / "munge"
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed")]
    munged = ["munged", "--foreground", f"--socket={socket}", f"--key-file={key}", *files]
    site.start("munged", Process(munged))
    site.wait_until("munged listened", socket.exists)

    settings = {
        "ClusterName": "lab",
        "SlurmctldHost": names[0],
        "SlurmUser": "root",
        "AuthInfo": f"socket={socket}",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        # Only the backfill scheduler starts a job of several components.
        "SchedulerParameters": "bf_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "NodeName": f"{','.join(names)} CPUs={RANKS_PER_HOST}",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    site.env["SLURM_CONF"] = site.write("slurm.conf", [f"{k}={v}" for k, v in settings.items()])
    # No cgroup is used, but slurmd fails to guess their version where none is mounted.
    site.write("cgroup.conf", ["CgroupPlugin=cgroup/v1"])
    for name in ("state", *names):
        (folder / name).mkdir()
    site.start("slurmctld", Process(["slurmctld", "-D"]))
    site.wait_until("slurmctld listened", lambda: site.is_listening(0, 6817))
    for host in range(HOSTS):
        site.start("slurmd", Process(["slurmd", "-D"], host=host))
    states = Process(["sinfo", "--noheader", "--Node", "--format=%T"])
    site.wait_until("the nodes were idle", lambda: site.run(states).split() == ["idle"] * HOSTS)


# Ray's processes learn their own address by asking for the route to a public name server, even if
# it was given. With this variable they do not; the `ray` command needs the feature, so it is told.
NO_ROUTE_LOOKUP = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
RAY = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main

own_address = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: own_address
main()
"""


def start_ray(site: Site, python: str, hosts: int) -> str:
    """A head on host 0 and further nodes, with a CPU for each rank. Returns the head's address."""
    site.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    site.env |= {"RAY_TMPDIR": str(site.folder), **NO_ROUTE_LOOKUP}
    # With statistics off, the head still reports that they are off, unless it has no URL for that.
    site.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
    # Without this file the head asks clouds' metadata services where it is, statistics or not.
    site.write("ray_bootstrap_config.yaml", ["provider: {type: local}"])
    port = 6379
    address = f"{site.lab.address(0)}:{port}"
    head = ["--head", f"--port={port}", "--include-dashboard=false"]
    for host in range(hosts):
        own = site.lab.address(host)
        options = [f"--node-ip-address={own}", "--disable-usage-stats"]
        options += [f"--num-cpus={RANKS_PER_HOST}", "--num-gpus=0"]
        options += [f"--object-store-memory={100 << 20}"]
        options += [f"--address={address}"] if host else head
        command = [python, "-u", "-c", RAY, own, "start", "--block", *options]
        site.start("ray", Process(command, host=host))
        _wait_for_line(site, site.folder / f"ray-h{host}.log", "Ray runtime started")
    return address


def _wait_for_line(site: Site, log: Path, text: str) -> None:
    site.wait_until(f"{log.stem} said {text!r}", lambda: text in log.read_text())
