"""Builds byteps and its peers, and says how each is started on one host and on several."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import NETLAB, PEERS, BenchError, Lab, Process, run_together

OPEN_MPI_ALGORITHMS = {"default": 0, "doubling": 3, "ring": 4, "segring": 5, "rabenseifner": 6}
# Makes glibc keep freed memory, so that Open MPI's temporary buffers need no new pages.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@dataclass(frozen=True)
class Contender:
    """One way to sum: a library with one choice of its settings."""

    family: str
    name: str
    processes: Callable[[Sequence[int]], list[Process]]
    """What to run, all at once, to time the given sizes."""
    servers: int = 0


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Byteps:
    def __init__(self, program: str | None) -> None:
        self.program = program or self._build()

    @staticmethod
    def _build() -> str:
        command = ["cargo", "build", "--release", "--package=byteps", "--bin=byteps"]
        command.append("--message-format=json-render-diagnostics")
        try:
            build = subprocess.run(command, cwd=PEERS, stdout=subprocess.PIPE, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchError(f"cannot build byteps: {error}") from error
        programs = (json.loads(line).get("executable") for line in build.stdout.splitlines())
        return str(next(filter(None, programs)))

    def _bench(self, sizes: Sequence[int]) -> list[str]:
        return [self.program, "bench", "--json", "--sizes", ",".join(map(str, sizes))]

    def on_one_host(self, ranks: int) -> list[Contender]:
        def processes(sizes: Sequence[int]) -> list[Process]:
            return [Process([*self._bench(sizes), "-n", str(ranks)])]

        return [Contender("byteps", "byteps", processes)]

    def on_hosts(self, lab: Lab, workers: int, servers: int) -> Contender:
        def processes(sizes: Sequence[int]) -> list[Process]:
            job = {
                "BYTEPS_SIZE": str(workers),
                "BYTEPS_NUM_SERVERS": str(servers),
                "BYTEPS_COORDINATOR": f"{lab.address(0)}:{free_port()}",
                "BYTEPS_TOKEN": secrets.token_hex(16),
            }
            return [
                Process(self._bench(sizes), {**job, "BYTEPS_RANK": str(host)}, host)
                if host < workers
                else Process([self.program, "server"], job, host)
                for host in range(workers + servers)
            ]

        return Contender("byteps", f"byteps, {servers} server hosts", processes, servers)


class OpenMpi:
    """One installation, given by its mpirun, with the peer built by the mpicc beside it."""

    def __init__(self, mpirun: str, scratch: Path) -> None:
        found = shutil.which(mpirun)
        if found is None:
            raise BenchError(f"{mpirun} was not found")
        self.mpirun = os.path.abspath(found)
        banner = run_together([Process([self.mpirun, "--version"], AS_ROOT)])
        version = re.search(r"\((?:Open MPI|OpenRTE)\) ((\d+)\S*)", banner)
        if version is None:
            raise BenchError(f"{self.mpirun} is not Open MPI's")
        self.name = f"Open MPI {version[1]}"
        self.uses_prrte = int(version[2]) >= 5
        self.program = str(scratch / f"mpi_allreduce-{secrets.token_hex(4)}")
        mpicc = str(Path(self.mpirun).with_name("mpicc"))
        build = [mpicc, "-O2", str(PEERS / "mpi_allreduce.c"), "-o", self.program]
        run_together([Process(build, {"OMPI_CC": os.environ.get("OMPI_CC", "gcc")})])

    def _variant(self, ranks: int, options: list[str], algorithm: str, keep: bool) -> Contender:
        command = [self.mpirun, "-n", str(ranks), *options, *_mca(pml="ob1")]
        if number := OPEN_MPI_ALGORITHMS[algorithm]:
            command += _mca(coll_tuned_use_dynamic_rules=1, coll_tuned_allreduce_algorithm=number)
        tuning = KEEP_HEAP if keep else {}
        for variable in [*tuning, *({"ITERS"} & os.environ.keys())]:
            command += ["-x", variable]

        def processes(sizes: Sequence[int]) -> list[Process]:
            return [Process([*command, self.program, "ompi", *map(str, sizes)], AS_ROOT | tuning)]

        return Contender("ompi", f"{self.name} {algorithm}{' +malloc' * keep}", processes)

    def on_one_host(self, ranks: int) -> list[Contender]:
        options = _mca(btl="self,sm" if self.uses_prrte else "self,vader")
        if ranks <= len(os.sched_getaffinity(0)):
            options += ["--bind-to", "core"]
        else:
            options += ["--oversubscribe", "--bind-to", "none", *_mca(mpi_yield_when_idle=1)]
        return [
            self._variant(ranks, options, algorithm, keep)
            for algorithm in OPEN_MPI_ALGORITHMS
            for keep in (False, True)
        ]

    def on_hosts(self, lab: Lab, workers: int) -> list[Contender]:
        flag, shell = ("--prtemca", "ssh") if self.uses_prrte else ("--mca", "rsh")
        options = ["--host", ",".join(lab.name(host) for host in range(workers))]
        options += [flag, f"plm_{shell}_agent", f"{NETLAB} rsh"]
        options += [flag, f"plm_{shell}_no_tree_spawn", "1", "--bind-to", "none"]
        options += _mca(btl="self,tcp", btl_tcp_if_include="eth0")
        if workers > len(os.sched_getaffinity(0)):
            options += _mca(mpi_yield_when_idle=1)
        # Between hosts only the rings are fast.
        return [self._variant(workers, options, ring, keep=True) for ring in ("ring", "segring")]


def _mca(**parameters: object) -> list[str]:
    return [word for name, value in parameters.items() for word in ("--mca", name, str(value))]


class Gloo:
    """PyTorch's Gloo backend, in the given Python."""

    def __init__(self, python: str) -> None:
        self.python = python
        probe = "import torch.distributed; print(torch.__version__)"
        try:
            version = run_together([Process([python, "-c", probe])]).strip()
        except BenchError as error:
            raise BenchError(f"{python} cannot import torch") from error
        self.name = f"Gloo (PyTorch {version})"

    def _ranks(self, hosts: Sequence[int], master: str, interface: str) -> list[Contender]:
        def processes(sizes: Sequence[int]) -> list[Process]:
            command = [self.python, str(PEERS / "gloo_allreduce.py"), "sizes", *map(str, sizes)]
            job = {
                "WORLD_SIZE": str(len(hosts)),
                "MASTER_ADDR": master,
                "MASTER_PORT": str(free_port()),
                "GLOO_SOCKET_IFNAME": interface,
            }
            return [
                Process(command, {**job, "RANK": str(rank)}, host)
                for rank, host in enumerate(hosts)
            ]

        return [Contender("gloo", self.name, processes)]

    def on_one_host(self, ranks: int) -> list[Contender]:
        return self._ranks([0] * ranks, "127.0.0.1", "lo")

    def on_hosts(self, lab: Lab, workers: int) -> list[Contender]:
        return self._ranks(range(workers), lab.address(0), "eth0")
