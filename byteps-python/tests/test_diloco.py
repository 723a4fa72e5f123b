"""`bps.DiLoCo`, in programs as users write them."""

import copy
import json
import os
import signal
import time
from pathlib import Path

import byteps.torch as bps
import pytest
import torch
from jobs import ROOT, job


def quadratic(data, rank, optimizer):
    model = torch.nn.ParameterList(torch.tensor(data["start"]).view(3, 2).clone().unbind())
    curvature, target = (torch.tensor(data[name][rank]) for name in ("curvatures", "targets"))

    def backward():
        model.zero_grad()
        (curvature * (torch.cat(list(model)) - target) ** 2 / 2).sum().backward()

    if optimizer == "sgd":
        return model, torch.optim.SGD(model.parameters(), lr=0.1), backward
    return model, torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1), backward


def recorded():
    return json.loads((ROOT / "byteps-core/tests/data/diloco.json").read_text())


def follow_torchft():
    bps.init()
    data = recorded()
    for case in data["cases"]:
        model, inner, backward = quadratic(data, bps.rank(), case["inner"])
        streaming = {name: case[name] for name in ("fragments", "delay", "mix")}
        optimizer = bps.DiLoCo(inner, case["period"], **streaming)
        for step, expected in enumerate(case["weights"][bps.rank()], 1):
            backward()
            optimizer.step()
            got = torch.cat(list(model)).detach()
            torch.testing.assert_close(got, torch.tensor(expected), atol=1e-5, rtol=0)
            if step == 12:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.finish()
        assert optimizer.steps == 24


def test_each_rank_follows_the_trajectory_of_torchft():
    job(follow_torchft, hosts="aab")


def sites_and_unequal_steps():
    bps.init()
    torch.manual_seed(bps.rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    inner = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(inner, 100)
    site = "north" if bps.rank() < 2 else "south"
    options = {"fragments": 2, "delay": 2, "mix": 0.5, "compression": "int8", "site": site}
    optimizer = bps.DiLoCo(inner, 10, outer_momentum=0.5, **options)

    scaler = torch.amp.GradScaler("cpu")

    def loss_of(inputs):
        return torch.nn.functional.mse_loss(model(inputs), inputs[:, :1] - inputs[:, 1:2])

    def everyones_weights():
        return bps.allgather(torch.nn.utils.parameters_to_vector(model.parameters()).detach()[None])

    for step in range(150 if site == "north" else 123):
        optimizer.zero_grad()
        overflow = torch.inf if (step, bps.rank()) == (7, 1) else 1
        scaler.scale(loss_of(torch.randn(16, 4)) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if step == 21:
            first, second, third = everyones_weights()
            assert torch.equal(first, second) and not torch.equal(first, third)
    optimizer.finish()
    assert len(everyones_weights().unique(dim=0)) == 1
    assert loss_of(torch.randn(256, 4)) < 0.2


def test_a_site_trains_as_one_and_sites_may_take_unequal_numbers_of_steps():
    job(sites_and_unequal_steps, hosts="abc")


def lose_rank_0(folder):
    bps.init()
    seat, is_joiner = int(os.environ["RANK"]), (Path(folder) / "killed").exists()
    model, inner, backward = quadratic(recorded(), seat, "sgd")
    options = {"fragments": 3, "delay": 1, "site": str(seat // 2)}
    optimizer = bps.DiLoCo(inner, 6, outer_momentum=0.5, **options)
    assert (optimizer.steps > 0) == is_joiner
    if is_joiner:
        model[0].detach().fill_(1e6)  # as a load of old weights would
    while optimizer.steps < 120:
        if optimizer.steps == 31 and seat == 0 and not is_joiner:
            (Path(folder) / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        backward()
        optimizer.step()
        time.sleep(0.001)
    optimizer.finish()
    assert model[0].abs().max() < 10
    print(f"{bps.size()} ranks end with {torch.cat(list(model)).tolist()}")


@pytest.mark.parametrize(("policy", "ranks"), [("replace", 3), ("shrink", 2)])
def test_the_run_outlives_rank_0(policy, ranks, tmp_path):
    restarts = {"BYTEPS_RESTARTS": "0"} if policy == "shrink" else {}
    output = job(lose_rank_0, str(tmp_path), hosts="abc", BYTEPS_ON_LOSS=policy, **restarts)
    ends = [line.split(" ranks end with ") for line in output.splitlines() if "end with" in line]
    assert len(ends) == ranks and len({weights for _, weights in ends}) == 1, output
    assert ends[0][0].endswith(str(ranks))


def wrong_settings():
    bps.init()
    inner = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)
    for options, phrase in [
        ({"period": 2.5}, "period is 2.5"),
        ({"fragments": 3}, "fragments are 3"),
        ({"delay": -1}, "delay is -1"),
        ({"compression": "zip"}, "zip"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            bps.DiLoCo(inner, **options)
    with pytest.raises(Exception, match=r"rank 0 has period 5.*rank 1 has period 6"):
        bps.DiLoCo(inner, 5 + bps.rank())
    print("all were refused")


def test_wrong_settings_are_refused_by_name():
    assert "all were refused" in job(wrong_settings)


def resume_on_one_rank(sites):
    bps.init()
    _, inner, backward = quadratic(recorded(), bps.rank(), "sgd")
    optimizer = bps.DiLoCo(inner, 6, fragments=3, site=sites[bps.rank()])
    for step in range(20):
        backward()
        optimizer.step()
        if step == 1:
            saved = copy.deepcopy(optimizer.state_dict())
        if step == 5 and bps.rank() == 1:
            optimizer.load_state_dict(saved)
    optimizer.finish()


@pytest.mark.parametrize("sites", [(0, 1), (0, 0)])
def test_ranks_that_resume_from_different_states_get_an_error(sites):
    assert "the ranks differ in DiLoCo's shared" in job(resume_on_one_rank, sites, status=1)
