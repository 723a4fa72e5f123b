"""Verdicts, merging and rendering, on made-up times. Nothing is measured."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import results
from cases import GLOO, OPEN_MPI, Entrant, Stage
from record import Record, Series
from rows import HEAP, ROWS, WITH_SERVERS


def record(row_name: str, times_us: Mapping[Entrant, Sequence[float]]) -> Record:
    """Each entrant takes the same times for all the row's workloads."""
    row = next(row for row in ROWS if row.name == row_name)
    series = [
        Series(entrant.name, entrant.name, workload.name, workload.size, {"median_us": [*times]})
        for entrant, times in times_us.items()
        for workload in row.workloads
    ]
    rounds = len(next(iter(times_us.values())))
    return Record("2000-01-01", "a machine", ["byteps"], [], rounds, None, [], [], series)


class Results(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def add(self, name: str, new: Record) -> dict[str, Any]:
        """Returns all rows of the JSON, by name."""
        results.save(self.folder, results.load(self.folder) | {name: new})
        rows = json.loads((self.folder / "results.json").read_text(encoding="utf-8"))["rows"]
        return {row["name"]: row for row in rows}

    def render(self) -> subprocess.CompletedProcess[str]:
        script = Path(__file__).with_name("compare.py")
        command = [sys.executable, str(script), "--render", "--out", str(self.folder)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)

    def test_a_figure_sets_medians_against_the_best_variant(self) -> None:
        both = record("unshaped", {HEAP: [10, 10, 40, 10, 5], OPEN_MPI: [20] * 5})
        both.series += record("unshaped", {OPEN_MPI: [1, 30, 30, 30, 30]}).series
        row = self.add("unshaped", both)["unshaped"]
        self.assertEqual((row["checks"][0]["figure"], row["verdict"]), (2, "met"))
        self.assertEqual(row["checks"][0]["rounds"], [2, 2, 0.5, 2, 4])

    def test_a_row_is_met_only_with_its_peer_and_enough_rounds(self) -> None:
        for verdict, times_us in {
            "missed": {HEAP: [10] * 5, OPEN_MPI: [19] * 5},
            "no Open MPI": {HEAP: [1] * 5, GLOO: [19] * 5},
            "failed": {OPEN_MPI: [19] * 5},
            "too few rounds": {HEAP: [1] * 4, OPEN_MPI: [19] * 4},
        }.items():
            self.assertEqual(self.add("heap", record("heap", times_us))["heap"]["verdict"], verdict)

    def test_a_later_run_replaces_only_its_own_rows(self) -> None:
        self.add("crowded", record("crowded", {HEAP: [10] * 5, OPEN_MPI: [20] * 5}))
        self.add("heap", record("heap", {HEAP: [10] * 5, OPEN_MPI: [30] * 5}))
        rows = self.add("heap", record("heap", {HEAP: [10] * 5, OPEN_MPI: [10] * 5}))
        verdicts = [rows[name]["verdict"] for name in ("crowded", "heap", "urgent")]
        self.assertEqual(verdicts, ["met", "missed", "not run"])

    def test_rendering_repeats_the_files_and_keeps_odd_text_as_text(self) -> None:
        odd = "<b> & a | b"
        heap = record("heap", {HEAP: [10] * 5, OPEN_MPI: [30] * 5})
        self.add("heap", replace(heap, machine=odd))
        self.add("servers", record("servers", {WITH_SERVERS[4]: [2e6] * 5, GLOO: [3e6] * 5}))
        files = {path.name: path.read_bytes() for path in self.folder.iterdir()}
        for name in ("results.md", "one-host.svg", "shaped.svg"):
            (self.folder / name).unlink()

        self.assertIn(r"\<b> \& a \| b", self.render().stdout)
        self.assertEqual({path.name: path.read_bytes() for path in self.folder.iterdir()}, files)
        self.assertIn(odd, "".join(ElementTree.fromstring(files["one-host.svg"]).itertext()))

    def test_a_damaged_file_is_named_and_left_alone(self) -> None:
        path = self.folder / "results.json"
        path.write_text('{"rows": [')
        run = self.render()
        self.assertEqual((run.returncode, path.read_text()), (1, '{"rows": ['))
        self.assertIn(f"cannot read the results in {path}", run.stderr)

    def test_the_bound_goes_from_a_ring_to_one_pass(self) -> None:
        bounds_us = [Stage(workers=4).bound_us(1000, servers, 1e6) for servers in (0, 2, 4, 8)]
        self.assertEqual(bounds_us, [1500, 1200, 1000, 1000])
