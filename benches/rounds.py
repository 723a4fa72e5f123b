"""Times the contenders in interleaved rounds."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence

from cases import MIB, Entrant, Stage, Workload
from contenders import Contender
from lab import BenchError, Machine
from record import Series

# A peer's variant stays in for a workload while its best round is within this factor of the
# fastest variant's, and it is among this many fastest.
VARIANT_FACTOR_MAX = 2.0
VARIANTS_MAX = 6
# On shaped links a run is long, and the good variants all come close to the same bound.
SHAPED_VARIANTS_MAX = 2
# A run of a smaller size is short enough for one disturbance to spoil it, and cheap to repeat.
SECOND_CHANCE_BELOW = 32 * MIB


class Rounds:
    def __init__(
        self, machine: Machine, stage: Stage, entries: Mapping[Contender, Sequence[Workload]]
    ) -> None:
        self.machine = machine
        self.variants_max = SHAPED_VARIANTS_MAX if stage.is_shaped else VARIANTS_MAX
        self.contenders = list(entries)
        self.series = {
            (contender, w): Series(contender.entrant.name, contender.name, w.name, w.size)
            for contender, workloads in entries.items()
            for w in workloads
        }
        """Those that have been timed in every round."""
        self.failed: list[tuple[Contender, Workload]] = []

    def play(self) -> None:
        """Runs every contender once."""
        for contender in self.contenders:
            own = [workload for owner, workload in self.series if owner is contender]
            # Single tensors share a start-up. A list of tensors has a job of its own.
            singles = sorted((w for w in own if w.tensors == 1), key=lambda w: w.size)
            for workloads in filter(None, [singles, *([w] for w in own if w.tensors > 1)]):
                try:
                    self._time(contender, workloads)
                except BenchError as error:
                    print(f"{contender.name} failed: {error}", file=sys.stderr)
                    for workload in workloads:
                        self.failed.append((contender, workload))
                        del self.series[contender, workload]
        # So that no contender always runs after the same one.
        self.contenders.reverse()
        for entrant, workload in {(each.entrant, workload) for each, workload in self.series}:
            self._drop_slow_variants(entrant, workload)

    def _time(self, contender: Contender, workloads: Sequence[Workload]) -> None:
        output = self.machine.run(contender.processes(workloads))
        try:
            lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"peer"')]
            if [line["bytes"] for line in lines] != [workload.size for workload in workloads]:
                raise ValueError("not one line for each size")
            for workload, line in zip(workloads, lines, strict=True):
                series = self.series[contender, workload]
                for name in contender.entrant.times:
                    series.times_us.setdefault(name, []).append(float(line[name]))
                if (extra := line.get("extra_rss_bytes")) is not None:
                    series.extra_rss_bytes = max(series.extra_rss_bytes or 0, extra)
        except (KeyError, ValueError) as error:
            raise BenchError(f"its output is not as expected ({error}):\n{output}") from error

    def _drop_slow_variants(self, entrant: Entrant, workload: Workload) -> None:
        times_us = {
            contender: series.time_us.rounds
            for (contender, other), series in self.series.items()
            if (contender.entrant, other) == (entrant, workload)
        }
        ranking = sorted(times_us, key=lambda contender: min(times_us[contender]))
        limit_us = VARIANT_FACTOR_MAX * min(times_us[ranking[0]])
        for place, contender in enumerate(ranking):
            if workload.size < SECOND_CHANCE_BELOW and len(times_us[contender]) < 2:
                continue
            if place >= self.variants_max or min(times_us[contender]) > limit_us:
                del self.series[contender, workload]
