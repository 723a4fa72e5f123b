"""What a codec has kept back does no harm when the learning rate rises, or a step is skipped."""

import byteps.torch as bps
import numpy as np
import torch
from jobs import job

import byteps

LENGTH = 1 << 15


def noise(step, rank):
    return torch.randn(LENGTH, generator=torch.Generator().manual_seed(2 * step + rank))


def compressed_sgd(rate):
    weights = torch.nn.Parameter(torch.zeros(LENGTH))
    optimizer = torch.optim.SGD([weights], lr=rate)
    return weights, bps.DistributedOptimizer(optimizer, [("w", weights)], compression="topk:0.1")


def warm_up():
    bps.init()
    weights, optimizer = compressed_sgd(1e-4)
    by_hand = np.zeros(LENGTH, "f4")
    for step in range(40):
        rate = optimizer.param_groups[0]["lr"] = 1e-4 if step < 5 else 0.1
        gradient = noise(step, bps.rank()) * (step < 5)
        optimizer.zero_grad()
        (weights * gradient).sum().backward()
        optimizer.step()
        by_hand -= rate * byteps.push_pull(
            gradient.numpy(), "by hand", compression="topk:0.1", learning_rate=rate
        )
    exact = -1e-4 * sum(noise(step, 0) + noise(step, 1) for step in range(5)) / 2
    for trained in (weights.detach(), torch.from_numpy(by_hand)):
        assert (trained - exact).norm() < 0.01 * exact.norm()


def test_residuals_of_a_warm_up_do_not_arrive_at_the_full_rate():
    job(warm_up, hosts="ab")


def overflow():
    bps.init()
    weights, optimizer = compressed_sgd(0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    # Rank 0 has no batches, and carries some of its host's chunks all the same.
    for step in range(5 if bps.rank() > 0 else 0):
        gradient = torch.zeros(LENGTH)
        if step == 0 and bps.rank() == 1:
            gradient = 1e30 * noise(0, 0)
            gradient[0] = torch.inf
        optimizer.zero_grad()
        scaler.scale((weights * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    bps.join()
    assert (weights == 0).all()


def test_a_skipped_step_leaves_nothing_in_the_residuals():
    job(overflow, hosts="aab", BYTEPS_PARTITION_BYTES="16384")
