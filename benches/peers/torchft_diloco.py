"""Records the trajectories of torchft's DiLoCo that byteps-core/tests/data/diloco.json holds.

usage: unshare --user --map-root-user --net sh -c 'ip link set lo up && python torchft_diloco.py'

Each replica is a thread. It minimises a quadratic of its own over three tensors of two weights.
"""

from __future__ import annotations

import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from typing import Any

os.environ.update(TORCHFT_USE_OTEL="false", OTEL_SDK_DISABLED="true", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
import torchft
from torchft._torchft import LighthouseServer
from torchft.local_sgd import DiLoCo

REPLICAS, STEPS, HOST = 3, 24, "127.0.0.1"
START = [1.0, -2.0, 0.5, 3.0, -1.0, 0.25]
CURVATURES = [[0.5 + (at + replica) % 4 / 2 for at in range(6)] for replica in range(REPLICAS)]
TARGETS = [[(3 * at + 5 * replica) % 7 - 3.0 for at in range(6)] for replica in range(REPLICAS)]
PLAIN = {"outer_rate": 0.7, "outer_momentum": 0.9, "fragments": 1, "delay": 0, "mix": 0.0}
CASES: list[dict[str, Any]] = [
    {**PLAIN, "inner": "sgd", "period": 4},
    {**PLAIN, "inner": "adamw", "period": 6},
    {**PLAIN, "inner": "sgd", "period": 6, "fragments": 3},
    {**PLAIN, "inner": "adamw", "period": 9, "fragments": 3, "delay": 2},
    {**PLAIN, "inner": "adamw", "period": 6, "fragments": 3, "delay": 1, "mix": 0.5},
]


def train(case: dict[str, Any], lighthouse: str, replica: int) -> list[list[float]]:
    """Returns the replica's weights after each step."""
    model = torch.nn.ParameterList(torch.tensor(START).view(3, 2).clone().unbind())
    fragments = [model] if case["fragments"] == 1 else [torch.nn.ParameterList([p]) for p in model]
    inner: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if case["inner"] == "adamw":
        inner = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    rates = {"lr": case["outer_rate"], "momentum": case["outer_momentum"], "nesterov": True}
    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=60)),
        state_dict=dict,
        load_state_dict=lambda _: None,
        min_replica_size=REPLICAS,
        use_async_quorum=False,
        init_sync=False,
        replica_id=f"replica{replica}",
        rank=0,
        world_size=1,
        hostname=HOST,
        store_addr=HOST,
        store_port=store.port,
        lighthouse_addr=lighthouse,
    )
    curvature, target = torch.tensor(CURVATURES[replica]), torch.tensor(TARGETS[replica])
    trajectory = []
    with DiLoCo(
        manager,
        fragments,
        inner,
        [torch.optim.SGD(fragment.parameters(), **rates) for fragment in fragments],
        sync_every=case["period"],
        fragment_sync_delay=case["delay"],
        fragment_update_alpha=case["mix"],
    ):
        for _ in range(STEPS):
            inner.zero_grad()
            (curvature * (torch.cat(list(model)) - target) ** 2 / 2).sum().backward()
            inner.step()
            trajectory.append([float(f"{one:.8g}") for one in torch.cat(list(model)).tolist()])
    manager.shutdown()
    return trajectory


def main() -> None:
    for case in CASES:
        lighthouse = LighthouseServer(bind=f"{HOST}:0", min_replicas=REPLICAS)
        address = f"http://{HOST}:{lighthouse.address().rsplit(':', 1)[1]}"
        with ThreadPoolExecutor(REPLICAS) as pool:
            case["weights"] = list(pool.map(partial(train, case, address), range(REPLICAS)))
        lighthouse.shutdown()
    source = f"torchft {version('torchft')}, by benches/peers/torchft_diloco.py"
    problem = {"start": START, "curvatures": CURVATURES, "targets": TARGETS}
    print(json.dumps({"source": source, **problem, "cases": CASES}, separators=(",", ":")))


if __name__ == "__main__":
    main()
