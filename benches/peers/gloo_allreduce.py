#!/usr/bin/env python3
"""Times an in-place f32 sum with PyTorch's Gloo backend.

docs/reference/performance.md gives the method.

Start one process per rank, with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set.
ITERS in the environment overrides the number of timed iterations.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

MIB = 1 << 20
PERIOD = 251  # prime, so that a misplaced chunk changes the result

# A flat buffer, and each gradient with its place in that buffer.
Bucket = tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]


def size(text: str) -> int:
    shift = {"K": 10, "M": 20, "G": 30}.get(text[-1:], 0)
    n = int(text[:-1] if shift else text) << shift
    if n <= 0 or n % 4:
        raise ValueError(text)
    return n


def measure(tensors: list[torch.Tensor], step: Callable[[], object], **fields: object) -> None:
    """Times step(), which must sum every tensor over the ranks, and prints one line."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    nbytes = 4 * sum(t.numel() for t in tensors)
    iters = int(os.environ.get("ITERS", "0")) or min(max(512 * MIB // nbytes, 9), 1000)
    # Small integers: the sum is exact in any order.
    longest = max(t.numel() for t in tensors)
    pattern = torch.arange(PERIOD, dtype=torch.float32).repeat(longest // PERIOD + 1)

    times = []
    for _ in range(1 + iters // 10 + iters):
        for t in tensors:
            torch.add(pattern[: t.numel()], rank + 1, out=t)
        dist.barrier()
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e6)
        # Keeps an early rank's refill from taking the CPU of a late one.
        dist.barrier()
    for t in tensors:
        if not torch.equal(t, pattern[: t.numel()] * ranks + ranks * (ranks + 1) // 2):
            raise SystemExit("gloo_allreduce: wrong result")

    slowest = torch.tensor(times[-iters:], dtype=torch.float64)
    dist.all_reduce(slowest, op=dist.ReduceOp.MAX)
    us = sorted(round(t, 2) for t in slowest.tolist())
    if rank == 0:
        line = dict(fields, ranks=ranks, bytes=nbytes, median_us=us[iters // 2])
        line.update(min_us=us[0], p90_us=us[iters * 9 // 10], iters=iters)
        print(json.dumps(line, separators=(",", ":")), flush=True)


def make_buckets(grads: list[torch.Tensor], cap: int) -> list[Bucket]:
    """Groups as DDP does: last layer first, closed once full, the first one at 1 MiB."""
    groups: list[list[torch.Tensor]] = [[]]
    filled = 0
    for grad in reversed(grads):
        if filled >= (cap if len(groups) > 1 else min(cap, MIB)):
            groups.append([])
            filled = 0
        groups[-1].append(grad)
        filled += 4 * grad.numel()
    buckets = []
    for group in groups:
        counts = [grad.numel() for grad in group]
        flat = torch.empty(sum(counts))
        buckets.append((flat, list(zip(group, flat.split(counts), strict=True))))
    return buckets


def ddp_step(buckets: list[Bucket]) -> None:
    pending = []
    for flat, pairs in buckets:
        for grad, view in pairs:
            view.copy_(grad)
        pending.append(dist.all_reduce(flat, async_op=True))
    for work, (_, pairs) in zip(pending, buckets, strict=True):
        work.wait()
        for grad, view in pairs:
            grad.copy_(view)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label", default="gloo", help="the output's peer field")
    modes = parser.add_subparsers(dest="mode", required=True)
    sizes = modes.add_parser("sizes", help="one tensor of each size")
    sizes.add_argument("sizes", type=size, nargs="+", help="bytes, optional K, M or G")
    model = modes.add_parser("model", help="all the gradients of a model")
    model.add_argument("file", type=Path, help="a list from models/")
    model.add_argument("--bucket", type=size, default=25 * MIB, help="default 25M")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method="env://", timeout=timedelta(minutes=2))
    if args.mode == "sizes":
        for nbytes in args.sizes:
            tensor = torch.empty(nbytes // 4)
            measure([tensor], partial(dist.all_reduce, tensor), peer=args.label)
    else:
        lines = args.file.read_text().splitlines()
        grads = [torch.empty(int(line.split()[1])) for line in lines]
        buckets = make_buckets(grads, args.bucket)
        measure(grads, lambda: ddp_step(buckets), peer=args.label, model=args.file.stem)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
