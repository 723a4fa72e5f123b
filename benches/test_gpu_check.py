"""The runner and the bundle of `gpu_check`, with shell commands in place of the real checks."""

from __future__ import annotations

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from contextlib import redirect_stdout
from pathlib import Path

from gpu_checks import bundle, runner
from gpu_checks.checks import Check, Need, all_checks, cores, gpu
from gpu_checks.command import BUDGET_SECONDS
from gpu_checks.machine import Machine

MACHINE = Machine(2, 0, "there is no driver", None, None, None, dict(os.environ))


def shell(name: str, script: str, *needs: Need, limit: float = 60, must_print: str = "") -> Check:
    return Check(name, "a test", ["sh", "-c", script], limit, needs, must_print)


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)


class Runner(InFolder):
    def run_all(self, *checks: Check, seconds: float = 600) -> list[tuple[str, str]]:
        """Returns each check's outcome and remark, as the file of results has them."""
        with redirect_stdout(io.StringIO()) as printed:
            runner.run_all(checks, MACHINE, self.folder, self.folder, time.monotonic() + seconds)
        self.printed = printed.getvalue()
        results = json.loads((self.folder / "results.json").read_text())["checks"]
        return [(result["outcome"], result["remark"]) for result in results]

    def test_no_failure_stops_the_rest(self) -> None:
        results = self.run_all(
            shell("wrong", r"printf '\377\n'; echo a wrong sum >&2; exit 3"),
            shell("hangs", "trap '' TERM; sleep 600", limit=1),
            Check("absent", "a test", ["./absent"], 60),
            shell("other route", "echo copies", must_print="NCCL"),
            shell("needs a GPU", "false", gpu),
            shell("needs cores", "false", cores(2), cores(16)),
            shell("right", "echo a figure"),
        )
        wanted = [
            ("FAILED", "status 3: a wrong sum"),
            ("FAILED", "it was stopped at its limit of 1 s"),
            ("FAILED", "it cannot be started: [Errno 2] No such file or directory: './absent'"),
            ("FAILED", "it did not print 'NCCL'"),
            ("skipped", "there is no driver"),
            ("skipped", "it needs 16 cores, and has 2"),
            ("passed", ""),
        ]
        self.assertEqual(results, wanted)
        self.assertEqual(self.printed.splitlines()[-1], "1 passed, 4 failed, 2 skipped")
        self.assertIn("=== right\na figure\n", (self.folder / "output.txt").read_text())

    def test_a_check_for_which_no_time_is_left_fails(self) -> None:
        results = self.run_all(shell("late", "true"), seconds=0)
        self.assertEqual(results, [("FAILED", "no time was left for it")])

    def test_if_every_check_hangs_each_has_its_turn_within_eight_minutes(self) -> None:
        checks, left = all_checks("cuda", "python"), float(BUDGET_SECONDS)
        self.assertEqual(len({check.name for check in checks}), len(checks))
        for index, check in enumerate(checks):
            allowed = runner.time_allowed(check, left, len(checks) - index - 1)
            self.assertGreater(allowed, 0, check.name)
            left -= allowed + runner.STOP_SECONDS
        self.assertLess(BUDGET_SECONDS - left + runner.STOP_SECONDS, 8 * 60)


class Bundle(InFolder):
    def setUp(self) -> None:
        super().setUp()
        self.bundle = self.folder / "bundle"
        # Any program that succeeds can stand in for the binaries.
        for name in ("byteps", "libbyteps_python.so"):
            shutil.copy("/bin/true", self.folder / name)

    def test_it_runs_from_wherever_it_is_moved(self) -> None:
        bundle.pack(self.folder, self.bundle)
        script = self.bundle.rename(self.folder / "another place") / "gpu_check"
        command = [sys.executable, str(script), "--device=cpu", "--only=selftest-*"]
        ended = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True)
        self.assertEqual(ended.stdout.splitlines()[-1], "1 passed, 0 failed, 0 skipped")

    def test_one_that_is_too_large_is_refused_and_the_earlier_one_stays(self) -> None:
        size = bundle.pack(self.folder, self.bundle)
        with self.assertRaisesRegex(bundle.BundleError, "would hold"):
            bundle.pack(self.folder, self.bundle, bytes_max=size - 1)
        self.assertTrue((self.bundle / "bin/byteps").exists())
        self.assertEqual(bundle.pack(self.folder, self.bundle, bytes_max=size), size)

    def test_a_folder_of_other_files_is_not_replaced(self) -> None:
        with self.assertRaisesRegex(bundle.BundleError, "other files"):
            bundle.pack(self.folder, self.folder)
        self.assertTrue((self.folder / "byteps").exists())
