#!/usr/bin/env python3
"""Times a pushpull with SGD on the owners against MXNet's.

docs/reference/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial

from contenders import KEEP_HEAP, build_example, free_port, launch
from lab import PEERS, Lab, Process, main_in_lab, open_lab
from record import ROUNDS_MIN, Figure

WORKERS = 2
TARGET = 3.0


def time_byteps(lab: Lab, program: str) -> float:
    return float(json.loads(lab.run(launch([program], lab, [0] * WORKERS)))["median_us"])


def time_mxnet(lab: Lab, python: str, servers: int, threads: int, is_local: bool) -> float:
    job = {
        "DMLC_PS_ROOT_URI": lab.address(0),
        "DMLC_NODE_HOST": lab.address(0),
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NUM_WORKER": str(WORKERS),
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_LOCAL": str(int(is_local)),
        "OMP_NUM_THREADS": str(threads),
        **KEEP_HEAP,
    }
    roles = ["scheduler", *["server"] * servers, *["worker"] * WORKERS]
    command = [python, str(PEERS / "mxnet_pushpull.py")]
    output = lab.run([Process(command, {**job, "DMLC_ROLE": role}) for role in roles])
    by_worker = [json.loads(line)["times_us"] for line in output.splitlines()]
    return float(statistics.median(map(max, *by_worker)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="a Python with mxnet 1.9.1, numpy 1.23")
    python = parser.parse_args().python
    program = build_example("byteps", "pushpull")
    with open_lab(1, "none") as lab:
        contenders: dict[str, Callable[[], float]] = {"byteps": partial(time_byteps, lab, program)}
        for servers, threads, is_local in itertools.product([1, 2, 4], [1, 2], [False, True]):
            way = "Unix sockets" if is_local else "TCP"
            name = f"MXNet, {servers} server(s), {threads} thread(s), {way}"
            contenders[name] = partial(time_mxnet, lab, python, servers, threads, is_local)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for index in range(ROUNDS_MIN):
            print(f"round {index + 1} of {ROUNDS_MIN}", file=sys.stderr)
            for name in list(contenders)[:: -1 if index % 2 else 1]:
                times[name].append(contenders[name]() / 1000)

    figures = {name: Figure.of_rounds(rounds) for name, rounds in times.items()}
    print("| contender | milliseconds | over the rounds |\n|---|---|---|")
    for name, figure in figures.items():
        spread = f"{min(figure.rounds):.0f} to {max(figure.rounds):.0f}"
        print(f"| {name} | {figure.value:.0f} | {spread} |")
    own = figures.pop("byteps")
    ratio = min(figures.values(), key=lambda figure: figure.value) / own
    print(
        f"\nbyteps is {ratio.value:.2f} times as fast as the best of them "
        f"({min(ratio.rounds):.2f} to {max(ratio.rounds):.2f} over the rounds). "
        f"The target of {TARGET:g} is {'met' if ratio.value >= TARGET else 'missed'}."
    )


if __name__ == "__main__":
    main_in_lab(main)
