"""Runs checks one after another within a budget of time, and reports on them."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .checks import Check
from .machine import Machine

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"

# The time that is kept for each later check, so that a few hangs cannot use up the whole budget.
RESERVE_SECONDS = 10
# How long a check has to end after each of SIGTERM and SIGKILL.
STOP_SECONDS = 2
# The terminal gets so many of a check's last lines. `output.txt` gets all.
LINES_SHOWN = 25


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    seconds: float = 0
    remark: str = ""
    output: str = ""

    def __str__(self) -> str:
        return f"{self.name:<24}{self.outcome:<8}{self.seconds:>6.1f} s  {self.remark}".rstrip()


def why_skipped(check: Check, machine: Machine) -> str | None:
    return next(filter(None, (need(machine) for need in check.needs)), None)


def time_allowed(check: Check, seconds_left: float, later_checks: int) -> float:
    """Returns the check's limit, lowered as far as the later checks need, down to an even share."""
    even_share = seconds_left / (later_checks + 1)
    available = max(seconds_left - RESERVE_SECONDS * later_checks, even_share)
    return min(check.limit_seconds, available)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a check's processes. SIGTERM comes first, which lets a launcher end its own ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        # A process that hangs in the driver cannot be killed, and must not hold up the run.
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)


def run_check(check: Check, machine: Machine, folder: Path, limit_seconds: float) -> Result:
    if limit_seconds <= 0:
        return Result(check.name, FAILED, remark="no time was left for it")
    started = time.monotonic()
    # A file, unlike a pipe, can be read to its end although some process still has it open.
    with tempfile.TemporaryFile() as file, tempfile.TemporaryDirectory() as scratch:
        variables = {"GPUS": str(machine.gpus), "SCRATCH": scratch}
        try:
            process = subprocess.Popen(
                check.command,
                cwd=folder,
                env=machine.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            return Result(check.name, FAILED, remark=f"it cannot be started: {error}")
        try:
            status = process.wait(limit_seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            stop(process)
        file.seek(0)
        output = file.read().decode(errors="replace")

    last_line = output.strip().rpartition("\n")[2]
    if status is None:
        outcome, remark = FAILED, f"it was stopped at its limit of {limit_seconds:.0f} s"
    elif status != 0:
        # A rank's Python exception says more than the launcher's last line.
        exception = next((line for line in output.splitlines() if "Error: " in line), None)
        outcome, remark = FAILED, f"status {status}: {exception or last_line}"
    elif check.must_print not in output:
        outcome, remark = FAILED, f"it did not print {check.must_print!r}"
    else:
        outcome, remark = PASSED, last_line if check.has_own_summary else ""
    return Result(check.name, outcome, time.monotonic() - started, remark, output)


def summary(results: Sequence[Result]) -> str:
    outcomes = [result.outcome for result in results]
    counts = [f"{outcomes.count(kind)} {kind.lower()}" for kind in (PASSED, FAILED, SKIPPED)]
    return "\n".join(["=== summary", *map(str, results), ", ".join(counts)])


def save(results: Sequence[Result], machine: Machine, out: Path) -> None:
    sections = [f"=== {result.name}\n{result.output}" for result in results if result.output]
    text = "\n".join([str(machine), *sections, summary(results), ""])
    (out / "output.txt").write_text(text, encoding="utf-8")
    record = {"machine": str(machine), "checks": [asdict(result) for result in results]}
    (out / "results.json").write_text(json.dumps(record, indent=1), encoding="utf-8")


def run_all(
    checks: Sequence[Check], machine: Machine, folder: Path, out: Path, deadline: float
) -> list[Result]:
    """Runs the checks until `deadline`, which is a value of `time.monotonic`.

    The files in `out` are written after each check, so an interrupted run keeps its results.
    """
    out.mkdir(parents=True, exist_ok=True)
    print(machine, flush=True)
    results: list[Result] = []
    try:
        for index, check in enumerate(checks):
            if reason := why_skipped(check, machine):
                result = Result(check.name, SKIPPED, remark=reason)
            else:
                print(f"=== {check.name}: {check.purpose}", flush=True)
                later = sum(why_skipped(other, machine) is None for other in checks[index + 1 :])
                limit_seconds = time_allowed(check, deadline - time.monotonic(), later)
                result = run_check(check, machine, folder, limit_seconds)
                lines = [line for line in result.output.splitlines() if "INFO]" not in line]
                print(*lines[-LINES_SHOWN:], result, sep="\n", flush=True)
            results.append(result)
            save(results, machine, out)
    finally:
        print(summary(results), flush=True)
    return results
