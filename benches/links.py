#!/usr/bin/env python3
"""Times all-reduces with and without encryption, on long and lossy links, and on unequal ones.

docs/reference/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from compare import positive, some_of
from contenders import build_command, free_port, launch
from lab import PEERS, Lab, Process, main_in_lab, open_lab, open_long_link

MIB = 1 << 20
LONG_RATE, ROUND_TRIP_MS = "200mbit", 50


def medians(output: str) -> list[float]:
    return [json.loads(line)["median_us"] / 1e6 for line in output.splitlines()]


def time_byteps(
    lab: Lab, hosts: Sequence[int], size: int, iters: int, servers: int = 0, encrypt: bool = True
) -> float:
    program, first_server = build_command(), max(hosts) + 1
    serving = [Process([program, "server"], host=first_server + at) for at in range(servers)]
    job = launch([program, "bench", "--json", "--sizes", str(size)], lab, hosts, serving)
    env = {"ITERS": str(iters)} | ({} if encrypt else {"BYTEPS_ENCRYPT": "0"})
    return medians(lab.run([replace(one, env={**one.env, **env}) for one in job]))[0]


def time_gloo(lab: Lab, python: str, size: int, iters: int) -> float:
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": lab.address(0), "MASTER_PORT": str(free_port())}
    job |= {"GLOO_SOCKET_IFNAME": "eth0", "ITERS": str(iters), "OMP_NUM_THREADS": "1"}
    command = [python, str(PEERS / "gloo_allreduce.py"), "sizes", str(size)]
    return medians(lab.run([Process(command, {**job, "RANK": str(at)}, at) for at in (0, 1)]))[0]


def in_turns(rounds: int, runs: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of each run's seconds, over rounds in which they take turns."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in list(runs)[:: -1 if index % 2 else 1]:
            times[name].append(runs[name]())
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def report(case: str, seconds: Mapping[str, float], figure: str, is_met: bool) -> None:
    times = ", ".join(f"{name} {time:.4g} s" for name, time in seconds.items())
    print(f"| {case} | {times} | {figure} | {'met' if is_met else 'missed'} |", flush=True)


def encryption(args: argparse.Namespace) -> None:
    for case, rate, hosts, servers, size, iters, least in [
        ("4 hosts, 400 Mbit/s", "400mbit", [0, 1, 2, 3], 0, 16 * MIB, 3, 0.98),
        ("4 hosts and 4 servers, 400 Mbit/s", "400mbit", [0, 1, 2, 3], 4, 16 * MIB, 3, 0.98),
        ("2 hosts with 2 ranks each, 400 Mbit/s", "400mbit", [0, 0, 1, 1], 0, 16 * MIB, 3, 0.98),
        ("2 hosts, unshaped", "none", [0, 1], 0, 32 * MIB, 30, 0.6),
    ]:
        with open_lab(max(hosts) + 1 + servers, rate) as lab:
            run = partial(time_byteps, lab, hosts, size, iters, servers)
            times = in_turns(args.rounds, {"encrypted": run, "plain": partial(run, False)})
        speed = times["plain"] / times["encrypted"]
        report(f"{case}, {size // MIB} MiB", times, f"{speed:.3f} of the speed", speed >= least)


def long_links(args: argparse.Namespace) -> None:
    with open_lab(2, LONG_RATE) as lab:
        goodput = lab.goodput()

    def on_link(loss: float, control: str, run: Callable[[Lab], float]) -> float:
        with open_long_link(LONG_RATE, ROUND_TRIP_MS, loss, control) as lab:
            return run(lab)

    for loss in [0, 0.001, 0.01]:
        controls = ["cubic", "bbr"]
        for size, iters in [(4 * MIB, 5), (64 * MIB, 3)]:
            own = partial(time_byteps, hosts=[0, 1], size=size, iters=iters)
            gloo = partial(time_gloo, python=args.python, size=size, iters=iters)
            runs = {"byteps": partial(on_link, loss, "cubic", own)}
            runs["plain"] = partial(on_link, loss, "cubic", partial(own, encrypt=False))
            runs |= {f"Gloo with {one}": partial(on_link, loss, one, gloo) for one in controls}
            times = in_turns(args.rounds, runs)
            best = min(times[f"Gloo with {one}"] for one in controls)
            case, ratio = f"{loss:.1%} loss, {size // MIB} MiB", times["byteps"] / best
            report(case, times, f"{ratio:.3f} of Gloo's time", ratio <= 1)
            if loss == 0 and size == 64 * MIB:
                ratio = times["byteps"] / (size / goodput)
                report(case, {"bound": size / goodput}, f"{ratio:.3f} of the bound", ratio <= 1.1)
            # With losses, CUBIC would need minutes for each sum of the larger size.
            controls = [one for one in controls if times[f"Gloo with {one}"] < 2 * best or not loss]


def slow_server(args: argparse.Namespace) -> None:
    with open_lab(6, "400mbit") as lab:
        lab.netlab("rate", "5", "40mbit")
        run = partial(time_byteps, lab, range(4), 32 * MIB, 3)
        times = in_turns(args.rounds, {"with them": partial(run, 2), "without": run})
    ratio = times["with them"] / times["without"]
    report("servers at 400 and 40 Mbit/s, 32 MiB", times, f"{ratio:.3f} of the time", ratio < 1)


ROWS = {"encryption": encryption, "long": long_links, "unequal": slow_server}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="a Python that has PyTorch, for the row long")
    parser.add_argument("--rows", type=some_of(ROWS), default=",".join(ROWS), help="default: all")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    args = parser.parse_args()
    if long_links in args.rows and args.python is None:
        parser.error("the row long needs --python")
    print("| case | medians | figure | target |\n|---|---|---|---|")
    for row in args.rows:
        row(args)


if __name__ == "__main__":
    main_in_lab(main)
