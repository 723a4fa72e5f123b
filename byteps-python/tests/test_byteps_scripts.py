"""The calls of BytePS and Horovod, and EASGD."""

import copy
import json

import byteps.torch as bps
import pytest
import torch
from jobs import ROOT, job
from nets import Net, assert_same, loss_of, samples

import byteps


def sgd(model, rate=0.02):
    return torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, weight_decay=0.1)


def optimizer():
    bps.init()
    x, y = samples(12)
    for passes, clips in [(1, False), (2, True)]:
        model, whole = Net(seed=bps.rank()), Net()
        ours = bps.DistributedOptimizer(
            sgd(model, 0.02 * (1 + bps.rank())),
            model.named_parameters(),
            bps.Compression.none,
            passes,
        )
        bps.broadcast_parameters(model.state_dict(), root_rank=0)
        bps.broadcast_optimizer_state(ours, root_rank=0)
        theirs = sgd(whole)
        schedules = [torch.optim.lr_scheduler.StepLR(one, 5, 0.5) for one in (ours, theirs)]
        assert isinstance(ours, torch.optim.SGD)
        for step in range(20):
            # The side branch is used by no rank, by the first, by two, and by all.
            def loss(net, rank, part, step=step, passes=passes):
                own = slice(rank * passes + part, None, 3 * passes)
                return loss_of(net, x[own], y[own], uses_side=rank < step % 4) / passes

            ours.zero_grad(), theirs.zero_grad()
            for part in range(passes):
                loss(model, bps.rank(), part).backward()
                (sum(loss(whole, rank, part) for rank in range(3)) / 3).backward()
            if clips:
                ours.synchronize()
                for net in (model, whole):
                    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
                with ours.skip_synchronize():
                    ours.step()
            else:
                ours.step()
            for stepper in (theirs, *schedules):
                stepper.step()
        assert_same(model, whole)

    for compression in (bps.Compression.fp16, "int8"):
        weights = torch.nn.Parameter(torch.zeros(300, 100).t())
        ours = bps.DistributedOptimizer(torch.optim.SGD([weights], lr=1), compression=compression)
        ours.step(lambda weights=weights: (weights * bps.rank()).sum().backward())
        torch.testing.assert_close(weights.data, -torch.ones(100, 300))
    weights.sum().backward()
    with pytest.raises(byteps.InputError, match="backward_passes_per_step"):
        weights.sum().backward()


def test_the_optimizer_matches_one_process_on_the_whole_batch():
    job(optimizer, hosts="aab")


def habits():
    bps.init()
    weights, steps = torch.nn.Parameter(torch.zeros(3)), []
    ours = torch.optim.SGD([weights], lr=1)
    schedule = torch.optim.lr_scheduler.StepLR(ours, 1, 0.5)
    ours.register_step_post_hook(lambda *_: steps.append(1))
    ours, scaler = (
        bps.DistributedOptimizer(ours, compression=bps.Compression.fp16),
        torch.amp.GradScaler("cpu", 64),
    )
    bps.broadcast_optimizer_state(ours, 0)
    for unscales in (False, True):
        ours.zero_grad()
        scaler.scale((weights * 2 * bps.rank()).sum()).backward()
        scaler.unscale_(ours) if unscales else None
        scaler.step(ours), scaler.update(), schedule.step()
        bps.suspend()
        bps.init()
    assert weights.tolist() == [-1.5] * 3 and len(steps) == 2
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(ours)
    assert bps.allreduce_(torch.tensor([1j + 1j * bps.rank()]).conj().imag, op=bps.Max) == -1


def test_schedulers_hooks_scalers_and_resuming():
    assert "Warning" not in job(habits)


def spoilt():
    bps.init()
    weights = torch.nn.Parameter(torch.zeros(3))
    ours = bps.DistributedOptimizer(torch.optim.SGD([weights], lr=1))
    weights.sum().backward()
    torch.nn.utils.clip_grad_norm_(weights, 1)
    with pytest.raises(byteps.Error, match="call optimizer.synchronize"):
        ours.step()


def test_a_gradient_that_is_changed_on_its_way_is_an_error():
    job(spoilt, hosts="a")


def operations():
    bps.init()
    rank = bps.rank()
    tensor = torch.full((2, 2), float(rank), requires_grad=True)
    mean = bps.push_pull(tensor, name="mean", compression=bps.Compression.fp16)
    assert (mean == 0.5).all() and (tensor == rank).all() and mean.dtype == torch.float32
    (mean * rank).sum().backward()
    assert (tensor.grad == 0.5).all()
    tensor = tensor.detach()
    handle = bps.push_pull_async(tensor, average=False, name="n" * 1000)
    assert (bps.synchronize(handle) == 1).all() and bps.poll(handle) and (tensor == rank).all()
    column = tensor[:, 0]
    assert bps.push_pull_inplace(column, name="column") is column
    assert tensor.tolist() == [[0.5, rank]] * 2
    assert bps.allreduce(torch.tensor(rank), op=bps.Max) == 1
    assert bps.allreduce(torch.tensor(1.0), average=False, postscale_factor=3) == 6
    piece = torch.full((1 + rank, 2), float(rank), requires_grad=True)
    gathered = bps.allgather(piece)
    assert gathered.tolist() == [[0, 0], [1, 1], [1, 1]]
    (gathered * torch.arange(3).view(3, 1)).sum().backward()
    assert piece.grad[:, 0].tolist() == [[0], [1, 2]][rank]
    assert bps.broadcast(torch.tensor(rank), root_rank=1) == 1
    assert bps.broadcast_object({"rank": rank}, root_rank=1) == {"rank": 1}

    # Rank 1 has three batches more.
    weights = torch.nn.Parameter(torch.zeros(50_000))
    ours = bps.DistributedOptimizer(torch.optim.SGD([weights], lr=1), [("weights", weights)])
    for epoch in (1, 2):
        for step in range([1, 4][rank]):
            ours.zero_grad()
            (weights * (1 + 2 * rank)).sum().backward()
            ours.step()
            assert bps.allreduce(torch.tensor(float(rank))) == (1 if step else 0.5)
        last = bps.join()
        bps.broadcast_parameters([weights], last)
        assert last == 1 and (weights == -epoch * (2 + 3 * 3)).all()


def test_operations_and_join():
    job(operations)


CASES = json.loads((ROOT / "byteps-core/tests/data/easgd.json").read_text())["cases"]


def easgd():
    bps.init()
    cases = [case for case in CASES if case["mode"] == "sync" and case["num_workers"] == bps.size()]
    for case in cases:
        params, rank = case["params"], bps.rank()
        x, delta = torch.nn.Parameter(torch.tensor(case["start"]) + rank), params.get("delta", 0)
        inner = torch.optim.SGD([x], lr=params["eta"], momentum=delta, nesterov=delta > 0)
        optimizer = bps.EASGD(inner, params["alpha"], params["tau"], synchronous=True)
        for step in case["steps"]:
            x.grad = torch.tensor(case["curvature"][rank]) * (
                x.data - torch.tensor(case["target"][rank])
            )
            optimizer.step()
            lead = delta * params["eta"] * optimizer.state[x]["momentum_buffer"] if delta else 0
            torch.testing.assert_close(
                x.data + lead, torch.tensor(step["local"][rank]), rtol=1e-5, atol=1e-6
            )
            with optimizer.centre():
                torch.testing.assert_close(
                    x.data, torch.tensor(step["centre"]), rtol=1e-5, atol=1e-6
                )
        print("replayed", case["name"], "on rank", rank)

    # Ranks that take different numbers of steps find the optimum together.
    x = torch.nn.Parameter(torch.zeros(3))
    optimizer = bps.EASGD(torch.optim.SGD([x], lr=0.3), period=2)
    for _ in range(100 + 50 * bps.rank()):
        x.grad = x.data - 5
        optimizer.step()
    optimizer.finish()
    assert (x - 5).abs().max() < 1e-3 and torch.equal(x, bps.broadcast(x, 0))
    with pytest.raises(byteps.InputError, match="cannot be stable"):
        bps.EASGD(torch.optim.SGD([x], lr=0.3), alpha=0.7, synchronous=True)


def test_easgd_follows_the_papers_equations():
    assert (job(easgd, hosts="aab") + job(easgd)).count("on rank 0") == 3
