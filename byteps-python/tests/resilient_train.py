"""Trains a small network with `resilient`, and prints `parameters=<hash>` on every rank at the end.

The network has dropout and batch norm, the data is augmented at random, and a scheduler sets the
learning rate. So under BYTEPS_ON_LOSS=replace the hash is that of an unbroken run only if a joiner gets
all of the state. With --one-hot, the gradients show which samples each step has had.
"""

import argparse
import hashlib
import os
import random
import signal
import time
import traceback
from pathlib import Path

import byteps.torch as bps
import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import byteps

SAMPLES = 37


class Augmented(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(8) + random.random() + numpy.random.rand()
        return torch.arange(8.0).mul(index).sin() + 0.1 * noise, index % 3


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="the run's length")
    parser.add_argument("--epochs", type=int, help="the run's length")
    parser.add_argument("--workers", type=int, default=0, help="the loader's processes")
    parser.add_argument("--ddp", action="store_true", help="wrap the model in PyTorch's DDP")
    parser.add_argument("--accumulate", type=int, default=1, help="the batches of one step")
    parser.add_argument("--update-every", type=int, default=1, help="the steps of one update")
    parser.add_argument("--pause", type=float, default=0.0, help="the seconds that a batch takes")
    parser.add_argument("--checkpoint", help="the file to resume from and to save to")
    parser.add_argument("--checkpoint-every", type=int, default=0, help="the steps between saves")
    parser.add_argument("--until", type=Path, help="leave after an epoch, once this file exists")
    parser.add_argument("--hold", type=Path, help="wait for this file before the first batch")
    parser.add_argument("--poison", type=int, help="with --one-hot, a sample that kills in epoch 1")
    parser.add_argument("--one-hot", action="store_true", help="count the samples instead")
    parser.add_argument(
        "--fault",
        nargs=3,
        metavar=("KILL|STOP|TERM|abort", "before|after", "STEP"),
        help="what this process does to itself, before or after the backward pass of a step",
    )
    parser.add_argument(
        "--state-fault",
        nargs=2,
        metavar=("KILL|STOP", "waiting|giving|taking"),
        help="what this process does to itself before its first batch, while the trainer reads its "
        "state for a joiner or a checkpoint, or when it has taken a part of the state",
    )
    return parser.parse_args(arguments)


def backward(loop, loss, options):
    """Runs the backward pass, with the fault if that is due."""
    step = str(loop.steps + 1)

    def strike(moment):
        if options.fault and options.fault[1:] == [moment, step]:
            fault, options.fault = options.fault[0], None
            if fault == "abort":
                byteps.abort("the test says so")
            else:
                os.killpg(0, signal.Signals[f"SIG{fault}"])

    time.sleep(options.pause)
    strike("before")
    loss.backward()
    strike("after")
    for change in loop.take_changes():
        print(change, flush=True)
    if loop.is_root and loop.ends_step:
        print(f"step={loop.steps}", flush=True)


def strike_at(moment, options):
    """Causes the --state-fault, if this is its moment."""
    if options.state_fault and options.state_fault[1] == moment:
        fault, options.state_fault = options.state_fault[0], None
        print(f"{fault} while {moment}", flush=True)
        os.killpg(0, signal.Signals[f"SIG{fault}"])


def watch_state(optimizer, options):
    def on_read(_):
        # The loop also calls `state_dict` for the optimizer's settings, when nothing is handed over.
        if any(frame.name == "_read_moments" for frame in traceback.extract_stack()):
            strike_at("giving", options)

    if options.state_fault:
        optimizer.register_state_dict_pre_hook(on_read)
        # The objects in `keep` are loaded after the optimizer.
        optimizer.register_load_state_dict_post_hook(lambda _: strike_at("taking", options))


def batches(loop, options):
    """Yields the loop's batches, as far as --hold and --until allow."""
    strike_at("waiting", options)
    if options.hold:
        print("holding", flush=True)
        while not options.hold.exists():
            time.sleep(0.01)
    for batch in loop:
        yield batch
        # The ranks may see the file at different times, but must leave at the same step.
        may_leave = options.until and loop.ends_epoch
        if may_leave and loop.average_metric("released", options.until.exists(), 1) > 0:
            print(f"released after {loop.steps} steps")
            break


def loop_over(model, optimizer, dataset, keep, options):
    loader = DataLoader(dataset, batch_size=3, shuffle=True, num_workers=options.workers)
    watch_state(optimizer, options)
    return bps.resilient(
        model,
        optimizer,
        loader,
        epochs=options.epochs,
        keep=keep,
        steps=options.steps,
        accumulate=options.accumulate,
        checkpoint=options.checkpoint,
        checkpoint_every=options.checkpoint_every,
    )


def wrapped(module, options):
    return nn.parallel.DistributedDataParallel(module) if options.ddp else module


def train(options):
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)]
    model = wrapped(nn.Sequential(*layers), options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 50, 500], gamma=0.8)
    counts = {"batches": 0}
    keep = {"scheduler": scheduler, "counts": counts}
    loop = loop_over(model, optimizer, Augmented(), keep, options)
    for inputs, labels in batches(loop, options):
        # A joiner repeats this, so it must get the count from before it.
        counts["batches"] += 1
        smoothing = 0.1 / counts["batches"]
        loss = nn.functional.cross_entropy(model(inputs), labels, label_smoothing=smoothing)
        backward(loop, loss, options)
        if loop.ends_step and loop.steps % options.update_every == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model, loop


def count_samples(options):
    module = nn.Embedding(SAMPLES, 1)
    model = wrapped(module, options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    counts = {}
    loop = loop_over(model, optimizer, range(SAMPLES), {"counts": counts}, options)
    for indices in batches(loop, options):
        if loop.epoch == 1 and loop.samples > 0 and options.poison in indices.tolist():
            os.killpg(0, signal.SIGKILL)
        optimizer.zero_grad()
        backward(loop, model(indices).mean(), options)
        if loop.ends_step:
            gradient = module.weight.grad.flatten()
            is_present = gradient != 0
            assert torch.allclose(gradient, is_present / is_present.sum().clamp(min=1)), gradient
            counts[loop.epoch] = counts.get(loop.epoch, 0) + is_present.int()
            assert counts[loop.epoch].max() <= 1, counts
            assert counts[loop.epoch].all() == loop.ends_epoch, counts
            optimizer.step()
    print(f"whole_epochs={sum(bool(count.all()) for count in counts.values())}")
    return model, loop


def main(arguments=None):
    options = parse(arguments)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.ddp:
        dist.init_process_group("byteps")
        dist.barrier()
    model, loop = count_samples(options) if options.one_hot else train(options)
    state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"finished={loop.is_finished} parameters={hashlib.sha256(state).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
