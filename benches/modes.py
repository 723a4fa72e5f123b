#!/usr/bin/env python3
"""Plots accuracy against time for the MNIST example's four modes.

docs/reference/performance.md has the method.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from contenders import build_example, launch
from lab import Lab, main_in_lab, open_lab
from plots import PALETTE, WIDTH, Canvas

HOSTS, LINK_MBIT, SLOW_MS, BATCH = 4, 100, 20, 16
RATES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
SEEDS = range(5)
GOAL = 0.95
TICKS_S = [0.03, 0.1, 0.3, 1, 3, 6]
# Enough for each mode to level off.
EPOCHS = {"sync": 8, "async": 12, "easgd": 20, "downpour": 20}

Curve = list[tuple[float, float]]
"""Seconds and test accuracy."""


def train(lab: Lab, program: str, mode: str, rate: float, seed: int) -> Curve:
    options = {"mode": mode, "learning-rate": rate, "seed": seed, "epochs": EPOCHS[mode]}
    options |= {"slow-worker": SLOW_MS, "batch-size": BATCH, "device": "cpu"}
    command = ["env", "RAYON_NUM_THREADS=1", program, *(f"--{k}={v}" for k, v in options.items())]
    output = lab.run(launch(command, lab, range(HOSTS)))
    found = re.findall(r"accuracy=(\S+) .*seconds=(\S+)", output)
    return [(float(seconds), float(accuracy)) for accuracy, seconds in found]


def time_to_goal(curve: Curve) -> float:
    return next((seconds for seconds, accuracy in curve if accuracy >= GOAL), math.inf)


def median_time(curves: Sequence[Curve]) -> float:
    return statistics.median(map(time_to_goal, curves))


def draw(runs: Mapping[str, Sequence[Curve]]) -> str:
    canvas = Canvas(
        430,
        f"{HOSTS} workers on links of {LINK_MBIT} Mbit/s, one of them {SLOW_MS} ms slower per step",
        f"Test accuracy on the embedded digits against log time. Bold: the median of {len(SEEDS)} runs.",
    )
    left, right, top, bottom, lowest = 64, WIDTH - 30, 104, 390, 0.6

    def place(seconds: float, accuracy: float) -> tuple[float, float]:
        width = math.log(seconds / TICKS_S[0]) / math.log(TICKS_S[-1] / TICKS_S[0])
        height = (accuracy - lowest) / (1 - lowest)
        return left + (right - left) * width, bottom - (bottom - top) * height

    def is_shown(point: tuple[float, float]) -> bool:
        return TICKS_S[0] <= point[0] <= TICKS_S[-1] and point[1] >= lowest

    for percent in range(round(100 * lowest), 101, 5):
        y = place(1, percent / 100)[1]
        canvas.path([(left, y), (right, y)], 'class="grid"')
        canvas.text(left - 8, y, f"{percent}%", "end")
    for second in TICKS_S:
        canvas.text(place(second, 0)[0], bottom + 20, f"{second} s", "middle")
    for index, ((mode, curves), colour) in enumerate(zip(runs.items(), PALETTE, strict=True)):
        line, typical = f'fill="none" stroke="{colour}"', sorted(curves, key=time_to_goal)
        for curve in curves:
            is_median = curve is typical[len(curves) // 2]
            style = 'stroke-width="3"' if is_median else 'opacity=".35"'
            canvas.path([place(*point) for point in curve if is_shown(point)], f"{line} {style}")
        canvas.path([(20 + 130 * index, 76), (44 + 130 * index, 76)], f'{line} stroke-width="3"')
        canvas.text(52 + 130 * index, 76, mode)
    return canvas.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("modes.svg"), help="default: modes.svg")
    out = parser.parse_args().out
    out.touch()
    program, runs = build_example("byteps-examples", "mnist"), {}
    print(f"| mode | rate | seconds to {GOAL:.0%} | over the seeds | last accuracy |")
    print("|---|---|---|---|---|")
    with open_lab(HOSTS, f"{LINK_MBIT}mbit") as lab:
        for mode in EPOCHS:
            # The rate is chosen on a seed of its own, so that luck does not count twice.
            trials = {rate: train(lab, program, mode, rate, len(SEEDS)) for rate in RATES}
            print(mode, {rate: time_to_goal(c) for rate, c in trials.items()}, file=sys.stderr)
            rate = min(trials, key=lambda rate: (time_to_goal(trials[rate]), -trials[rate][-1][1]))
            curves = runs[mode] = [train(lab, program, mode, rate, seed) for seed in SEEDS]
            times = sorted(map(time_to_goal, curves))
            last = statistics.median(curve[-1][1] for curve in curves)
            spread = f"{times[0]:.2f} to {times[-1]:.2f}"
            print(f"| {mode} | {rate} | {median_time(curves):.2f} | {spread} | {last:.3f} |")
    out.write_text(draw(runs))


if __name__ == "__main__":
    main_in_lab(main)
