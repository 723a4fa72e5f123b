#!/usr/bin/env python3
"""Trains the example lm on two distant hosts: synchronously, with EASGD and with DiLoCo.

docs/reference/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compare import positive
from contenders import build_example, launch
from lab import Lab, main_in_lab, open_lab, open_long_link
from plots import PALETTE, WIDTH, Canvas

LINK_MBIT, ROUND_TRIP_MS, SMOOTHED_STEPS, PLOTTED_S = 20, 50, 20, 30
MODES = {
    "synchronous": [],
    "EASGD": ["--mode=easgd"],
    "DiLoCo": ["--mode=diloco", "--compression=int8"],
}
# Puts the time before each line of a command's output.
STAMPED = (
    'set -o pipefail; "$@" 2>&1 | while IFS= read -r line; do echo "$EPOCHREALTIME $line"; done'
)

Curve = list[tuple[float, float]]
"""The seconds since the first step, and rank 0's training loss."""


@dataclass(frozen=True)
class Run:
    curve: Curve
    held_out_loss: float
    seconds: float
    outside_model: float
    """The part of the time that rank 0 spent outside its forward and backward passes."""
    blocked: Sequence[float]
    """The part of its time that each rank waited in byteps, with the start-up, from the least."""
    bytes_sent: int


def output_of(lab: Lab, options: Sequence[str], limit_s: int = 0) -> str:
    """Runs the example, for at most so many seconds unless that is 0."""
    program = [build_example("byteps-examples", "lm"), "--log-every=1", *options]
    if limit_s:
        program = ["sh", "-c", f'timeout --signal=KILL {limit_s} "$@" || true', "sh", *program]
    settings = ["RAYON_NUM_THREADS=1", "BYTEPS_LOG_LEVEL=INFO"]
    command = ["env", *settings, "bash", "-c", STAMPED, "bash", *program]
    return lab.run(launch(command, lab, [0, 1]))


def curve_of(output: str) -> Curve:
    steps = re.findall(r"(\S+) step=\d+ loss=(\S+)", output)
    return [(float(time) - float(steps[0][0]), float(loss)) for time, loss in steps]


def seconds_of(duration: str) -> float:
    """Reads a duration as byteps logs it, such as `984.9ms`."""
    ((number, prefix),) = re.findall(r"([\d.]+)(\D?)s", duration)
    return float(number) * {"": 1, "m": 1e-3, "µ": 1e-6, "n": 1e-9}[prefix]


def train(lab: Lab, options: Sequence[str]) -> Run:
    output = output_of(lab, options)
    curve = curve_of(output)
    (held_out,) = re.findall(r"held-out loss=(\S+)", output)
    ((seconds, in_model),) = re.findall(r"trained for (\S+) s, of which (\S+) s in", output)
    outside = 1 - float(in_model) / float(seconds)
    waits = re.findall(r"blocked for (\S+) of (\S+);", output)
    blocked = sorted(seconds_of(waited) / seconds_of(elapsed) for waited, elapsed in waits)
    bytes_sent = sum(map(lab.bytes_sent, (0, 1)))
    return Run(curve, float(held_out), float(seconds), outside, blocked, bytes_sent)


def draw(curves: Mapping[str, Curve]) -> str:
    canvas = Canvas(
        430,
        f"The example lm on 2 sites, at {LINK_MBIT} Mbit/s and a round trip of {ROUND_TRIP_MS} ms",
        f"Rank 0's training loss against time, as the mean of {SMOOTHED_STEPS} steps.",
    )
    left, right, top, bottom, lowest, highest = 64, WIDTH - 30, 104, 390, 1.0, 4.0

    def place(seconds: float, loss: float) -> tuple[float, float]:
        height = (min(max(loss, lowest), highest) - lowest) / (highest - lowest)
        return left + (right - left) * seconds / PLOTTED_S, bottom - (bottom - top) * height

    for halves in range(round(2 * lowest), round(2 * highest) + 1):
        y = place(0, halves / 2)[1]
        canvas.path([(left, y), (right, y)], 'class="grid"')
        canvas.text(left - 8, y, f"{halves / 2:.1f}", "end")
    for second in range(0, PLOTTED_S + 1, 5):
        canvas.text(place(second, 0)[0], bottom + 20, f"{second} s", "middle")
    for index, ((mode, whole), colour) in enumerate(zip(curves.items(), PALETTE, strict=False)):
        line = f'fill="none" stroke="{colour}" stroke-width="2.5"'
        curve = [point for point in whole if point[0] <= PLOTTED_S]
        starts = range(0, len(curve), SMOOTHED_STEPS)
        windows = [curve[start : start + SMOOTHED_STEPS] for start in starts]
        canvas.path([place(w[-1][0], statistics.mean(p[1] for p in w)) for w in windows], line)
        canvas.path([(20 + 150 * index, 76), (44 + 150 * index, 76)], line)
        canvas.text(52 + 150 * index, 76, mode)
    return canvas.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("sites.svg"), help="default: sites.svg")
    parser.add_argument("--seeds", type=positive, default=3, help="default: 3")
    parser.add_argument("--steps", type=positive, default=2000, help="default: 2000")
    args = parser.parse_args()
    args.out.touch()
    distant = partial(open_long_link, f"{LINK_MBIT}mbit", ROUND_TRIP_MS, 0)
    curves = {}
    print("| mode | held-out loss | mean | MB sent | seconds | outside the passes | blocked |")
    print("|---|---|---|---|---|---|---|")
    options = {mode: [f"--steps={args.steps}", *own] for mode, own in MODES.items()}
    for mode in ["synchronous", "DiLoCo"]:
        # A synchronous run's loss and payload do not depend on the link, so its seeds use a fast one.
        is_distant, runs = mode == "DiLoCo", []
        for seed in range(args.seeds):
            with distant() if is_distant else open_lab(2, "10gbit") as lab:
                runs.append(train(lab, [f"--seed={seed}", *options[mode]]))
        curves[mode] = runs[0].curve
        cells = [
            ", ".join(f"{run.held_out_loss:.3f}" for run in runs),
            f"{statistics.mean(run.held_out_loss for run in runs):.3f}",
            ", ".join(f"{run.bytes_sent / 1e6:.1f}" for run in runs),
            ", ".join(f"{run.seconds:.1f}" for run in runs if is_distant),
            ", ".join(f"{run.outside_model:.1%}" for run in runs if is_distant),
            ", ".join("{:.1%} and {:.1%}".format(*run.blocked) for run in runs if is_distant),
        ]
        print(f"| {mode} | {' | '.join(cells)} |", flush=True)
    for mode in ["synchronous", "EASGD"]:
        with distant() as lab:
            curve = curves[mode] = curve_of(output_of(lab, options[mode], PLOTTED_S + 4))
        print(f"\n{mode}: {len(curve)} steps in the first {curve[-1][0]:.1f} s")
    args.out.write_text(draw(curves))


if __name__ == "__main__":
    main_in_lab(main)
