"""An optimizer's state on its way to other ranks, and through a checkpoint."""

import enum
import io
import pickle
from collections import deque
from unittest import mock

import byteps.torch as bps
import numpy as np
import pytest
import torch
from jobs import job

import byteps


class Mode(enum.Enum):
    FAST, EXACT = 1, 2


class Preconditioner:
    pass


def assert_identical(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=not want.is_sparse)
    elif isinstance(want, dict):
        assert_identical(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple | deque):
        for one, other in zip(got, want, strict=True):
            assert_identical(one, other)
    else:
        assert np.all(got == want)


def trained(kind, seed):
    torch.manual_seed(seed)
    model = torch.nn.Conv2d(3, 2, 2)
    if kind is not torch.optim.LBFGS:
        model.to(memory_format=torch.channels_last)
    optimizer, images = kind(model.parameters(), lr=0.01 * (1 + seed)), torch.randn(2, 3, 4, 4)

    def closure():
        optimizer.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        return loss

    # Rank 0's optimizer is fresh, and has no state yet.
    for _ in range(2 * seed):
        optimizer.step(closure)
    return optimizer


def settings(rank):
    return {
        "numbers": (float("inf"), 2**70 + rank, 1j * rank, None, rank == 1),
        "numpy": [np.float64(rank / 3), np.float32(rank / 3), np.arange(2) + rank],
        "tensors": [
            torch.tensor([rank == 1]),
            torch.full((3,), rank / 3, dtype=torch.bfloat16),
            torch.empty(0, 2),
            (torch.eye(2) * rank).to_sparse(),
        ],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([rank])],
        "others": {(1, rank): deque([b"\xff", "é"], 3), 2: {rank}},
        "code": [torch.tanh, trained, Preconditioner, Mode(1 + rank)],
    }


def broadcasts():
    bps.init()
    rank = bps.rank()
    for kind in (torch.optim.Adam, torch.optim.LBFGS):
        ours, roots = trained(kind, rank), trained(kind, 1)
        ours.param_groups[0].update(settings(rank))
        roots.param_groups[0].update(settings(1))
        with (
            mock.patch.object(torch, "load", side_effect=AssertionError),
            mock.patch.object(pickle, "loads", side_effect=AssertionError),
        ):
            bps.broadcast_optimizer_state(ours, root_rank=1)
        assert_identical(ours.state_dict(), roots.state_dict())

    ours = trained(torch.optim.Adam, rank)
    if rank == 1:
        ours.param_groups[0]["helper"] = Preconditioner()
    with pytest.raises(byteps.InputError, match=r"\[0\]\['helper'\] is a Preconditioner"):
        bps.broadcast_optimizer_state(ours, root_rank=1)
    assert ours.param_groups[0]["lr"] == 0.01 * (1 + rank)
    assert bps.allreduce(torch.tensor(rank), op=bps.Max) == 1


def test_optimizer_state_is_broadcast_without_a_pickle():
    job(broadcasts)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def start(dtype=torch.float32):
    x = torch.nn.Parameter(torch.zeros(3, dtype=dtype))
    return x, torch.optim.SGD([x], lr=0.1, momentum=0.5)


def descend(x, optimizer, steps):
    for _ in range(steps):
        x.grad = x.data - (1 + 4 * bps.rank())
        optimizer.step()


def centre_of(x, optimizer):
    with optimizer.centre():
        return x.detach().clone()


def resumed_easgd():
    bps.init()
    rank = bps.rank()
    for dtype in (torch.float32, torch.bfloat16):
        x, optimizer = start(dtype)
        bps.EASGD(optimizer, period=3, synchronous=True)
        descend(x, optimizer, 7)
        weights, state = through_a_file((x.data, optimizer.state_dict()))
        saved_centre = centre_of(x, optimizer)
        descend(x, optimizer, 7)
        unbroken = x.detach().clone(), centre_of(x, optimizer)
        for order in ("same optimizer", "wrap first", "load first"):
            if order != "same optimizer":
                x, optimizer = start(dtype)
            if order == "wrap first":
                bps.EASGD(optimizer, period=3, synchronous=True)
            x.data.copy_(weights)
            optimizer.load_state_dict(through_a_file(state))
            if order == "load first":
                bps.EASGD(optimizer, period=3, synchronous=True)
            assert torch.equal(centre_of(x, optimizer), saved_centre)
            descend(x, optimizer, 7)
            assert_identical((x.data, centre_of(x, optimizer)), unbroken)

    # Only rank 0 loads the model before the optimizer is wrapped. The others must not start from nothing.
    x, optimizer = start(dtype)
    if rank == 0:
        x.data.copy_(weights)
        optimizer.load_state_dict(through_a_file(state))
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    bps.EASGD(optimizer)
    assert torch.equal(x, weights if rank == 0 else saved_centre)

    # Only rank 0 reads the checkpoint, and the ranks are asynchronous.
    x, optimizer = start(dtype)
    bps.EASGD(optimizer)
    if rank == 0:
        optimizer.load_state_dict(state)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer.finish()
    assert torch.equal(x, saved_centre)

    # A broadcast with no load before it leaves the centre alone, and no rank waits in its next step.
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    descend(x, optimizer, rank)
    byteps.barrier()
    assert torch.equal(centre_of(x, optimizer), saved_centre)

    # A state dict with no centre, as version 0.1.0 saved it beside the model in `centre()`.
    x, plain = start()
    descend(x, plain, 2)
    x, optimizer = start()
    bps.EASGD(optimizer)
    optimizer.load_state_dict(through_a_file(plain.state_dict()))
    x.data.fill_(7)
    assert_identical(list(optimizer.state.values()), list(plain.state.values()))
    optimizer.finish()
    assert x.tolist() == [7] * 3

    state["state"]["easgd"]["centre"] = [torch.zeros(4)]
    with pytest.raises(byteps.InputError, match=r"shapes \[\(4,\)\]"):
        optimizer.load_state_dict(state)
    bps.shutdown()
    assert optimizer.state_dict()["state"]["easgd"]["centre"][0].tolist() == [7] * 3


def test_easgd_resumes_from_its_state_dict():
    job(resumed_easgd)
