"""Builds byteps and its peers, and says how each is tuned and started on a stage."""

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
from functools import cache, partial
from itertools import product
from pathlib import Path

from cases import Entrant, Stage, Workload
from lab import NETLAB, PEERS, BenchError, Machine, Process, run_together, usable_cores

OPEN_MPI_ALGORITHMS = {"default": 0, "doubling": 3, "ring": 4, "segring": 5, "rabenseifner": 6}
# Makes glibc keep freed memory, so that Open MPI's temporary buffers need no new pages.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# mpirun's own binding knows neither that emulated hosts share cores, nor of a stage's limit.
# $0 holds the cores of each rank, with slashes between them.
PIN_RANK = 'exec taskset -c "$(echo "$0" | cut -d/ -f$((OMPI_COMM_WORLD_RANK + 1)))" "$@"'


@dataclass(frozen=True)
class Contender:
    """One way to sum: an entrant with one choice of its settings."""

    entrant: Entrant
    name: str
    processes: Callable[[Sequence[Workload]], list[Process]]
    """What to run, all at once, to time either single tensors or one list of tensors."""


def free_port() -> int:
    """Free on every IPv4 address, since PyTorch listens on all. The probe never listens."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _build(package: str, program: str, targets: Sequence[str]) -> str:
    command = ["cargo", "build", "--release", f"--package={package}", *targets]
    command.append("--message-format=json-render-diagnostics")
    try:
        build = subprocess.run(command, cwd=PEERS, stdout=subprocess.PIPE, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"cannot build {program}: {error}") from error
    programs = (json.loads(line).get("executable") for line in build.stdout.splitlines())
    return str(next(path for path in programs if path and Path(path).name == program))


@cache
def build_command() -> str:
    return _build("byteps", "byteps", ["--bin=byteps"])


def build_example(package: str, name: str) -> str:
    return _build(package, name, [f"--example={name}"])


def launch(
    command: Sequence[str], lab: Machine, hosts: Sequence[int], servers: Sequence[Process] = ()
) -> list[Process]:
    """A job of byteps with one rank on each of `hosts`."""
    job = {
        "BYTEPS_SIZE": str(len(hosts)),
        "BYTEPS_NUM_SERVERS": str(len(servers)),
        "BYTEPS_COORDINATOR": f"{lab.address(0)}:{free_port()}",
        "BYTEPS_TOKEN": secrets.token_hex(16),
    }
    return [
        *(Process(command, {**job, "BYTEPS_RANK": str(r)}, h) for r, h in enumerate(hosts)),
        *(Process(server.command, job, server.host) for server in servers),
    ]


class Byteps:
    """The command, with the examples in the folder where cargo puts them beside it."""

    def __init__(self, program: str | None, examples: Sequence[str], scratch: Path) -> None:
        targets = ["--bin=byteps", *(f"--example={example}" for example in examples)]
        found = shutil.which(program) if program else _build("byteps", "byteps", targets)
        if found is None:
            raise BenchError(f"{program} was not found")
        self.program = os.path.abspath(found)
        self.scratch = scratch
        self.name = run_together([Process([self.program, "--version"])]).strip()
        for example in examples:
            if not os.path.exists(self._example(example)):
                raise BenchError(f"{self._example(example)} was not found; build with --examples")

    def _example(self, name: str) -> str:
        return str(Path(self.program).parent / "examples" / name)

    def _rank(self, entrant: Entrant, workloads: Sequence[Workload]) -> list[str]:
        listing = [w.listing(self.scratch) for w in workloads if w.tensors > 1]
        if entrant.example:
            return [self._example(entrant.example), *listing]
        sizes = ",".join(str(workload.size) for workload in workloads)
        what = ["--model", *listing] if listing else ["--sizes", sizes]
        return [self.program, "bench", "--json", *entrant.options, *what]

    def contenders(self, entrant: Entrant, stage: Stage, lab: Machine) -> list[Contender]:
        def processes(workloads: Sequence[Workload]) -> list[Process]:
            command, hosts = self._rank(entrant, workloads), stage.hosts_of_ranks
            if stage.workers == 1:
                return [Process([*command, "-n", str(len(hosts))])]
            server_hosts = range(stage.workers, stage.workers + entrant.servers)
            servers = [Process([self.program, "server"], host=host) for host in server_hosts]
            return launch(command, lab, hosts, servers)

        return [Contender(entrant, entrant.name, processes)]

    def predict_us(self, stage: Stage, servers: int, workload: Workload, goodput: float) -> float:
        """What `byteps plan` expects of links with this goodput."""
        command = [self.program, "plan", "--json", "--model", workload.listing(self.scratch)]
        command += ["--hosts", str(stage.workers), "--ranks-per-host", str(stage.ranks_per_host)]
        command += ["--servers", str(servers), "--rate", f"{goodput * 8e-6:.2f}mbit"]
        return float(json.loads(run_together([Process(command)]))["predicted_us"])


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

    def contenders(self, entrant: Entrant, stage: Stage, lab: Machine) -> list[Contender]:
        ranks = len(stage.hosts_of_ranks)
        launch = [self.mpirun, "-n", str(ranks), "-x", "ITERS", *self._transport(stage, lab)]
        if ranks > len(usable_cores()):
            launch += _mca(mpi_yield_when_idle=1)
        # Where the links are the limit, the other algorithms send more or meet in the switch.
        algorithms = ["ring", "segring"] if stage.is_shaped else list(OPEN_MPI_ALGORITHMS)
        # Keeping memory can cost time only with small tensors, which only two ranks of a host sum.
        mallocs = [False, True] if (stage.workers, ranks) == (1, 2) else [True]
        placements = _placements(stage)

        contenders = []
        for algorithm, keep, placement in product(algorithms, mallocs, placements):
            command, tuning = list(launch), KEEP_HEAP if keep else {}
            if number := OPEN_MPI_ALGORITHMS[algorithm]:
                command += _mca(coll_tuned_use_dynamic_rules=1)
                command += _mca(coll_tuned_allreduce_algorithm=number)
            command += [word for variable in tuning for word in ("-x", variable)]
            command += [*placements[placement], self.program, "ompi"]
            name = f"{self.name} {algorithm}{' +malloc' * keep}, {placement}"
            contenders.append(Contender(entrant, name, partial(_flat, command, AS_ROOT | tuning)))
        return contenders

    def _transport(self, stage: Stage, lab: Machine) -> list[str]:
        if stage.workers == 1:
            shared_memory = "self,sm" if self.uses_prrte else "self,vader"
            return ["--oversubscribe", *_mca(pml="ob1", btl=shared_memory)]
        flag, shell = ("--prtemca", "ssh") if self.uses_prrte else ("--mca", "rsh")
        options = ["--host", ",".join(lab.name(host) for host in stage.hosts_of_ranks)]
        options += [flag, f"plm_{shell}_agent", f"{NETLAB} rsh"]
        options += [flag, f"plm_{shell}_no_tree_spawn", "1"]
        return options + _mca(pml="ob1", btl="self,tcp", btl_tcp_if_include="eth0")


def _flat(command: list[str], env: dict[str, str], workloads: Sequence[Workload]) -> list[Process]:
    """Open MPI takes a model as one tensor, which spares it the copies into buckets."""
    return [Process([*command, *(str(workload.size) for workload in workloads)], env)]


def _placements(stage: Stage) -> dict[str, list[str]]:
    """The ways to put Open MPI's ranks on cores, each with the end of mpirun's arguments."""
    cores, count = [str(core) for core in usable_cores()], len(stage.hosts_of_ranks)
    if stage.workers == 1 and count <= len(cores):
        return {"bound": ["--bind-to", "core"]}
    layouts = {"unbound": [",".join(cores)] * count}
    if not stage.is_shaped:
        layouts["bound"] = [cores[rank % len(cores)] for rank in range(count)]
        if count > len(cores):
            layouts["neighbours bound together"] = sorted(layouts["bound"])
    return {
        name: ["--bind-to", "none", "sh", "-c", PIN_RANK, "/".join(layout)]
        for name, layout in layouts.items()
    }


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
        self.name = f"Gloo of PyTorch {version}"

    def contenders(self, entrant: Entrant, stage: Stage, lab: Machine) -> list[Contender]:
        master, interface = ("127.0.0.1", "lo") if stage.workers == 1 else (lab.address(0), "eth0")

        def processes(workloads: Sequence[Workload], flat: bool) -> list[Process]:
            command = [self.python, str(PEERS / "gloo_allreduce.py")]
            if workloads[0].model and not flat:
                command += ["model", str(workloads[0].model)]
            else:
                command += ["sizes", *(str(workload.size) for workload in workloads)]
            job = {
                "WORLD_SIZE": str(len(stage.hosts_of_ranks)),
                "MASTER_ADDR": master,
                "MASTER_PORT": str(free_port()),
                "GLOO_SOCKET_IFNAME": interface,
            }
            return [
                Process(command, {**job, "RANK": str(rank)}, host)
                for rank, host in enumerate(stage.hosts_of_ranks)
            ]

        contenders = [Contender(entrant, self.name, partial(processes, flat=False))]
        if stage.is_shaped:
            name = f"{self.name}, one flat tensor"
            contenders.append(Contender(entrant, name, partial(processes, flat=True)))
        return contenders
