"""Turns the rounds into tables of medians and ratios."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rounds import Rounds, Series

UNITS = {"G": 30, "M": 20, "K": 10}
PEER_FAMILIES = {"ompi": "Open MPI", "gloo": "Gloo"}

Bound = Callable[[Series], float]


def bound_s(size: int, workers: int, servers: int, goodput: float) -> float:
    """The least time in which the links can carry an exchange (BytePS, OSDI 2020).

    Server hosts beyond the number of workers gain nothing.
    """
    n, k = workers, min(servers, workers)
    return 2 * n * (n - 1) * size / ((n * n + k * n - 2 * k) * goodput)


def format_size(size: int) -> str:
    for unit, shift in UNITS.items():
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return str(size)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first two columns hold words, the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def times(rounds: Rounds, bound_us: Bound | None) -> str:
    """Every contender that took part to the end, fastest first."""
    rows = [["size", "contender", "median us", "best round", "worst round"]]
    rows[0] += ["bound us", "time / bound"] if bound_us else []
    for series in sorted(rounds.series, key=lambda series: (series.size, series.median_us)):
        figures = [series.median_us, min(series.medians_us), max(series.medians_us)]
        row = [format_size(series.size), series.contender.name, *(f"{us:.2f}" for us in figures)]
        if bound_us:
            row += [f"{bound_us(series):.2f}", f"{series.median_us / bound_us(series):.3f}"]
        rows.append(row)
    return table(rows)


def ratios(rounds: Rounds) -> str:
    """How many times as fast as the best of each peer byteps is."""
    rows = [["size", "contender", *(f"vs {peer}" for peer in PEER_FAMILIES.values()), "extra MiB"]]
    for size in rounds.sizes:
        peers = [rounds.best(size, family) for family in PEER_FAMILIES]
        for ours in rounds.of(size, "byteps"):
            speedups = [f"{p.median_us / ours.median_us:.2f}x" if p else "-" for p in peers]
            memory = f"{ours.extra_rss_bytes / 2**20:.1f}"
            rows.append([format_size(size), ours.contender.name, *speedups, memory])
    return table(rows)
