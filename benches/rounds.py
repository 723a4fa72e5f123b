"""Times the contenders in interleaved rounds."""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from contenders import Contender
from lab import BenchError, Machine

# An Open MPI variant stays in for a size while its best round is within this factor of the
# fastest variant's, and it is among this many fastest.
VARIANT_FACTOR_MAX = 2.0
VARIANTS_MAX = 6
# A run of a smaller size is short enough for one disturbance to spoil it, and cheap to repeat.
SECOND_CHANCE_BELOW = 32 << 20


@dataclass
class Series:
    """One contender at one size."""

    contender: Contender
    size: int
    medians_us: list[float] = field(default_factory=list)
    """The median of each round."""
    extra_rss_bytes: int = 0

    @property
    def median_us(self) -> float:
        return statistics.median(self.medians_us)


class Rounds:
    def __init__(
        self, machine: Machine, contenders: Sequence[Contender], sizes: Sequence[int]
    ) -> None:
        self.machine = machine
        self.contenders = list(contenders)
        self.sizes = sizes
        self.series = [Series(contender, size) for size in sizes for contender in contenders]
        """Those that have been timed in every round."""
        self.failed: list[str] = []

    def play(self) -> None:
        """Runs every contender once."""
        for contender in self.contenders:
            own = [series for series in self.series if series.contender is contender]
            try:
                self._time(contender, own)
            except BenchError as error:
                print(f"{contender.name} failed: {error}", file=sys.stderr)
                self.failed.append(contender.name)
                self.series = [series for series in self.series if series not in own]
        # So that no contender always runs after the same one.
        self.contenders.reverse()
        self._drop_slow_variants()

    def _time(self, contender: Contender, own: Sequence[Series]) -> None:
        if not own:
            return
        output = self.machine.run(contender.processes([series.size for series in own]))
        lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"peer"')]
        if [line["bytes"] for line in lines] != [series.size for series in own]:
            raise BenchError(f"it did not print one line for each size:\n{output}")
        for series, line in zip(own, lines, strict=True):
            series.medians_us.append(line["median_us"])
            series.extra_rss_bytes = max(series.extra_rss_bytes, line.get("extra_rss_bytes", 0))

    def _drop_slow_variants(self) -> None:
        for size in self.sizes:
            variants = sorted(self.of(size, "ompi"), key=lambda series: min(series.medians_us))
            for place, series in enumerate(variants):
                if size < SECOND_CHANCE_BELOW and len(series.medians_us) < 2:
                    continue
                limit_us = VARIANT_FACTOR_MAX * min(variants[0].medians_us)
                if place >= VARIANTS_MAX or min(series.medians_us) > limit_us:
                    self.series.remove(series)

    def of(self, size: int, family: str) -> list[Series]:
        return [s for s in self.series if s.size == size and s.contender.family == family]

    def best(self, size: int, family: str) -> Series | None:
        return min(self.of(size, family), key=lambda series: series.median_us, default=None)
