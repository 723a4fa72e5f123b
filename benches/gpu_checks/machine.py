"""What the machine has, and so which checks can run on it."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .bundle import prepend_path

PROBE_SECONDS = 15


@dataclass(frozen=True)
class Machine:
    """Each `no_` field says why the machine lacks that part, and is `None` if it has it."""

    cores: int
    gpus: int
    no_gpu: str | None
    no_nccl: str | None
    no_torch: str | None
    no_torch_cuda: str | None
    environment: dict[str, str]
    """The variables for every check."""

    def __str__(self) -> str:
        nccl = "no NCCL" if self.no_nccl else "NCCL"
        torch = "no PyTorch" if self.no_torch else "PyTorch"
        return f"{self.cores} core(s), {self.gpus} GPU(s), {nccl}, {torch}"


def examine(python: str, environment: dict[str, str]) -> Machine:
    def probe(name: str) -> tuple[str, str | None]:
        """Returns the answer of a function of `probes.py`, and why there is none, if so."""
        command = [python, "-m", "gpu_checks.probes", name]
        try:
            ended = subprocess.run(
                command,
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=PROBE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return "", f"the probe for {name} gave no answer within {PROBE_SECONDS} s"
        if ended.returncode == 0:
            return ended.stdout.strip(), None
        lines = ended.stderr.strip().splitlines()
        return "", lines[-1] if lines else f"the probe for {name} ended with {ended.returncode}"

    gpus, no_gpu = probe("gpus")
    nccl_folder, no_nccl = probe("nccl")
    _, no_torch = probe("torch")
    _, no_torch_cuda = probe("torch_cuda")
    if nccl_folder:
        environment = dict(environment)
        prepend_path(environment, "LD_LIBRARY_PATH", Path(nccl_folder))
    cores = len(os.sched_getaffinity(0))
    return Machine(cores, int(gpus or 0), no_gpu, no_nccl, no_torch, no_torch_cuda, environment)
