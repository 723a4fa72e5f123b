"""Runs a command in each worker of a Ray Train job, and prints what the workers printed.

usage: ray_train.py RAY_ADDRESS WORKERS FOLDER CMD...
"""

import os
import subprocess
import sys
from pathlib import Path

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def main() -> None:
    address, workers, folder, *command = sys.argv[1:]

    def work() -> None:
        with Path(folder, f"rank{os.environ['RANK']}.out").open("w") as out:
            subprocess.run(command, stdout=out, check=True)

    # Workers inherit the environment of their node's daemon, not ours.
    settings = {name: value for name, value in os.environ.items() if name.startswith("BYTEPS_")}
    ray.init(address, runtime_env={"env_vars": settings})
    TorchTrainer(
        work,
        scaling_config=ScalingConfig(num_workers=int(workers)),
        run_config=RunConfig(storage_path=folder),
    ).fit()
    for path in sorted(Path(folder).glob("rank*.out")):
        print(path.read_text(), end="")


if __name__ == "__main__":
    main()
