#!/usr/bin/env python3
"""Times byteps against Open MPI and Gloo, interleaved, and prints the ratios.

README.md, beside this file, gives the method.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

import report
from contenders import Byteps, Gloo, OpenMpi
from lab import BenchError, Machine, open_lab
from rounds import Rounds, Series

FAMILIES = ["byteps", *report.PEER_FAMILIES]

T = TypeVar("T")


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
    count = int(match[1]) << report.UNITS.get(match[2], 0) if match else 0
    if count == 0 or count % 4:
        raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of 4 bytes, such as 64K")
    return count


def family(text: str) -> str:
    if text not in FAMILIES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(FAMILIES)}")
    return text


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return count


def list_of(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(item(part.strip()) for part in text.split(",")))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)

    def option(
        mode: argparse.ArgumentParser, flag: str, kind: Callable[[str], T], default: str
    ) -> None:
        mode.add_argument(flag, type=kind, default=default, help=f"default: {default}")

    one = modes.add_parser("one-host", help="several ranks on one host")
    option(one, "--ranks", at_least(2), "2")
    option(one, "--sizes", list_of(size), "4K,256K,4M,64M,256M")
    one.add_argument(
        "--no-lab", action="store_true", help="needs no root, but peers listen on the real network"
    )

    hosts = modes.add_parser("hosts", help="one rank on each of several emulated hosts")
    option(hosts, "--workers", at_least(2), "4")
    option(hosts, "--servers", list_of(at_least(0)), "0,4")
    option(hosts, "--rate", str, "400mbit")
    option(hosts, "--sizes", list_of(size), "32M")
    hosts.set_defaults(no_lab=False)

    for mode in (one, hosts):
        option(mode, "--rounds", at_least(1), "5")
        option(mode, "--contenders", list_of(family), ",".join(FAMILIES))
        mode.add_argument(
            "--mpirun", action="append", help="once for each Open MPI; default: the one on PATH"
        )
        mode.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
        mode.add_argument("--byteps", help="a byteps command; default: build this tree's")
    return parser.parse_args()


class Comparison:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.missing: list[str] = []
        self.ours = [Byteps(args.byteps)] if "byteps" in args.contenders else []
        self.peers: list[OpenMpi | Gloo] = []
        if "ompi" in args.contenders:
            for mpirun in args.mpirun or ["mpirun"]:
                self._add_peer("Open MPI (--mpirun)", partial(OpenMpi, mpirun, scratch))
        if "gloo" in args.contenders:
            self._add_peer("Gloo (--python)", partial(Gloo, args.python))
        if not self.ours and not self.peers:
            raise BenchError("there is no contender to run")

    def _add_peer(self, name: str, prepare: Callable[[], OpenMpi | Gloo]) -> None:
        try:
            self.peers.append(prepare())
        except BenchError as error:
            self.missing.append(f"{name}: {error}")
            print(f"missing: {self.missing[-1]}", file=sys.stderr)

    def one_host(self) -> Rounds:
        args = self.args
        libraries: list[Byteps | OpenMpi | Gloo] = [*self.ours, *self.peers]
        contenders = [each for library in libraries for each in library.on_one_host(args.ranks)]
        with nullcontext(Machine()) if args.no_lab else open_lab(1, "none") as machine:
            rounds = Rounds(machine, contenders, args.sizes)
            for _ in self._count_rounds():
                rounds.play()
        self._print(f"one host, {args.ranks} ranks", rounds, None)
        return rounds

    def hosts(self) -> Rounds:
        args = self.args
        if shutil.which("iperf3") is None:
            raise BenchError("iperf3, which measures the links, was not found")
        # A link takes about a second for each sum, and hardly varies.
        os.environ.setdefault("ITERS", "3")
        with open_lab(args.workers + max(args.servers), args.rate) as lab:
            contenders = [each for peer in self.peers for each in peer.on_hosts(lab, args.workers)]
            for ours in self.ours:
                contenders += [ours.on_hosts(lab, args.workers, k) for k in args.servers]
            rounds = Rounds(lab, contenders, args.sizes)
            goodputs = []
            for _ in self._count_rounds():
                goodputs.append(lab.goodput())
                rounds.play()
        goodput = statistics.median(goodputs)

        def bound_us(series: Series) -> float:
            servers = series.contender.servers
            return 1e6 * report.bound_s(series.size, args.workers, servers, goodput)

        settings = [f"{name}={value}" for name, value in os.environ.items() if "NETLAB_" in name]
        links = f"links of {args.rate} with a goodput of {goodput * 8e-6:.1f} Mbit/s"
        self._print(", ".join([f"{args.workers} worker hosts", links, *settings]), rounds, bound_us)
        return rounds

    def _count_rounds(self) -> Iterator[None]:
        for number in range(1, self.args.rounds + 1):
            print(f"round {number} of {self.args.rounds}", file=sys.stderr)
            yield

    def _print(self, title: str, rounds: Rounds, bound_us: report.Bound | None) -> None:
        cores = len(os.sched_getaffinity(0))
        print(f"{title}, {cores} cores, medians of {self.args.rounds} round(s)\n")
        print(report.times(rounds, bound_us))
        if self.ours:
            print(f"\n{report.ratios(rounds)}")
        for peer in self.missing:
            print(f"missing: {peer}")
        for name in rounds.failed:
            print(f"failed: {name}")


def main() -> int:
    args = parse_arguments()
    # As exceptions, these signals remove the lab on their way out.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if os.geteuid() != 0 and not args.no_lab:
            raise BenchError("netlab needs root; one-host can do without it, with --no-lab")
        with tempfile.TemporaryDirectory(prefix="byteps-compare-") as scratch:
            comparison = Comparison(args, Path(scratch))
            rounds = comparison.hosts() if args.mode == "hosts" else comparison.one_host()
    except BenchError as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1
    return 1 if rounds.failed else 0


if __name__ == "__main__":
    sys.exit(main())
