"""`DistributedOptimizer` keeps the ranks' models equal, or says that they are not."""

import byteps.torch as bps
import pytest
import torch
from jobs import job
from nets import Net, assert_same, loss_of, samples

import byteps

X, Y = samples(12)


def loss_on(net, rank, **options):
    return loss_of(net, X[rank :: bps.size()], Y[rank :: bps.size()], **options)


def mean_loss(net, ranks=None):
    ranks = ranks or range(bps.size())
    return sum(loss_on(net, rank) for rank in ranks) / len(ranks)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5)


def assert_replicas_equal(model):
    everyone = bps.allgather(torch.nn.utils.parameters_to_vector(model.parameters())[None])
    assert (everyone == everyone[0]).all()


def changing_parameters():
    bps.init()
    rank = bps.rank()

    def unfreeze(net, optimizer):
        net.side.requires_grad_(True)

    def freeze(net, optimizer):
        net.side.requires_grad_(False)

    def add(net, optimizer):
        optimizer.add_param_group({"params": net.side.parameters(), "lr": 0.03})

    def extend(net, optimizer):
        optimizer.param_groups[0]["params"][:0] = net.side.parameters()

    def set_gradient(net, optimizer):
        net.side.bias.grad = torch.full((300,), float(rank) if net is model else 0.5)

    # From its second step on, the side branch is trained in each of these ways.
    for changes in [
        {"before": unfreeze},
        {"before": unfreeze, "after": freeze},
        {"after": set_gradient},
        {"before": add},
        {"after": add},
        {"synchronized": add},
        {"before": extend},
    ]:
        model, whole = Net(), Net()
        is_added = bool({add, extend} & set(changes.values()))
        optimizers = []
        for net in (model, whole):
            net.side.requires_grad_(is_added)
            known = [*net.first.parameters(), *net.last.parameters()]
            optimizers.append(sgd(known if is_added else net.parameters()))
        bps.DistributedOptimizer(optimizers[0])
        for step in range(4):
            now = changes if step == 1 or (step > 1 and not is_added) else {}
            for net, optimizer in zip((model, whole), optimizers, strict=True):
                net.zero_grad()
                if "before" in now:
                    now["before"](net, optimizer)
                (loss_on(net, rank) if net is model else mean_loss(net)).backward()
                if "after" in now:
                    now["after"](net, optimizer)
                if "synchronized" in now:
                    if net is model:
                        optimizer.synchronize()
                    now["synchronized"](net, optimizer)
                optimizer.step()
            assert_same(model, whole)
        assert_replicas_equal(model)

    # A layer that only one rank unfreezes has a gradient of zero on the other.
    model = Net()
    model.side.requires_grad_(False)
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
    model.side.requires_grad_(rank == 1)
    loss_on(model, rank).backward()
    optimizer.step()
    assert not torch.equal(model.side.bias, Net().side.bias)
    assert_replicas_equal(model)


def test_parameters_that_are_unfrozen_or_added_later_are_averaged():
    job(changing_parameters)


def scaled():
    bps.init()
    rank = bps.rank()
    for unscales, fused in [(False, False), (True, False), (False, True), (True, True)]:
        model, whole = Net(), Net()
        ours = torch.optim.SGD(model.parameters(), lr=0.01, fused=fused)
        ours = bps.DistributedOptimizer(ours, backward_passes_per_step=2)
        theirs = torch.optim.SGD(whole.parameters(), lr=0.01)
        scaler, expected_scale = torch.amp.GradScaler("cpu", init_scale=1024.0), 1024
        # The side branch is used by no rank, by the first, or by both.
        for passes, side_users, overflows in [
            (2, 0, False),
            (2, 1, False),
            (1, 2, True),
            (1, 2, False),
            (2, 1, True),
            (2, 2, False),
        ]:
            model.zero_grad(), whole.zero_grad()
            for _ in range(passes):
                loss = loss_on(model, rank, uses_side=rank < side_users)
                scaler.scale(loss * (1e38 if overflows and rank == 1 else 1)).backward()
                for other in range(2):
                    (loss_on(whole, other, uses_side=other < side_users) / 2).backward()
                # Reading the groups on one rank must not start an exchange.
                if rank == 0:
                    assert ours.param_groups[0]["lr"] == 0.01
            if unscales:
                scaler.unscale_(ours)
                for net in (model, whole):
                    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(ours)
            scaler.update()
            if overflows:
                expected_scale /= 2
            else:
                theirs.step()
            assert scaler.get_scale() == expected_scale
            assert_same(model, whole)
        assert_replicas_equal(model)


def test_a_grad_scaler_sees_the_averages_after_short_accumulations_and_with_unused_parameters():
    job(scaled)


def after_skipped_steps():
    bps.init()
    rank = bps.rank()
    weights = torch.nn.Parameter(torch.zeros(3))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weights], lr=1))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for gradient in (torch.inf if rank else 0.0, 2.0 * rank):
        weights.grad = scaler.scale(torch.full((3,), gradient))
        scaler.step(optimizer)
        scaler.update()
    assert weights.tolist() == [-1] * 3

    # The program drops a step by itself, and in the next one rank 0 has no gradient.
    weights.sum().backward()
    optimizer.synchronize()
    weights.grad = None
    if rank == 1:
        (2 * weights).sum().backward()
    optimizer.step()
    assert weights.tolist() == [-2] * 3


def test_the_step_after_a_skipped_one_is_averaged_even_without_a_backward_pass():
    job(after_skipped_steps)


def clamped():
    bps.init()
    weights = torch.nn.Parameter(torch.zeros(100_000))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weights], lr=1))
    (weights * 8 * bps.rank()).sum().backward()
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.data.clamp_(max=3)
    optimizer.step()
    assert (weights == -3).all()

    # A step may be dropped after a look at them.
    optimizer.zero_grad()
    (weights * 8 * bps.rank()).sum().backward()
    assert (optimizer.param_groups[0]["params"][0].grad == 4).all()
    optimizer.zero_grad()
    (weights * 2 * bps.rank()).sum().backward()
    optimizer.step()
    assert (weights == -4).all()


def test_gradients_that_are_reached_through_the_groups_are_the_averages():
    job(clamped)


def compiled():
    bps.init()
    weights, graphs = torch.nn.Parameter(torch.zeros(3)), []
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weights], lr=1), drift_check_interval=1)
    step = torch.compile(
        lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(2):
        optimizer.zero_grad()
        (weights * 2 * bps.rank()).sum().backward()
        step()
    assert weights.tolist() == [-2] * 3 and graphs


def test_a_compiled_step_averages_and_checks_for_drift():
    job(compiled)


def line_search():
    bps.init()
    rank = bps.rank()
    for style in ("tensor", "number", "assigned gradients"):
        model, whole = Net().double(), Net().double()
        ours, theirs = (
            torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")
            for net in (model, whole)
        )
        ours = bps.DistributedOptimizer(ours)

        def own_loss(model=model):
            return loss_of(model, X[rank::2].double(), Y[rank::2].double())

        def own_closure(model=model, style=style):
            model.zero_grad()
            loss, parameters = own_loss(model), list(model.parameters())
            if style == "assigned gradients":
                gradients = torch.autograd.grad(loss, parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
            else:
                loss.backward()
            return loss.item() if style == "number" else loss

        def whole_closure(whole=whole):
            whole.zero_grad()
            loss = loss_of(whole, X.double(), Y.double())
            loss.backward()
            return loss

        for _ in range(2):
            before = own_loss().item()
            assert ours.step(own_closure) == before
            theirs.step(whole_closure)
        assert_same(model, whole)
        assert_replicas_equal(model)

    # A closure may have no loss on some ranks.
    optimizer = bps.DistributedOptimizer(sgd(Net().parameters()))
    assert optimizer.step(lambda: [None, 3.0][rank]) == [None, 3.0][rank]


def test_a_line_search_takes_the_steps_of_one_process():
    job(line_search)


def uneven_epochs():
    bps.init()
    rank = bps.rank()
    model, whole = Net(), Net()
    ours = bps.DistributedOptimizer(sgd(model.parameters()), drift_check_interval=2)
    theirs = sgd(whole.parameters())
    for counts, expected in [((1, 4, 2), 1), ((3, 0, 1), 0), ((3, 3, 1), 1), ((1, 1, 1), 2)]:
        # The side branch is unfrozen in mid-epoch, when some ranks have already joined.
        for step in range(counts[rank]):
            model.side.requires_grad_(step >= 2)
            ours.zero_grad()
            ours.step(lambda: loss_on(model, rank).backward())
        last = bps.join()
        assert last == expected
        bps.broadcast_parameters(model.state_dict(), last)
        bps.broadcast_optimizer_state(ours, last)
        for step in range(max(counts)):
            whole.side.requires_grad_(step >= 2)
            theirs.zero_grad()
            mean_loss(whole, [other for other in range(3) if step < counts[other]]).backward()
            theirs.step()
        assert_same(model, whole)


def test_join_names_the_same_last_rank_everywhere():
    job(uneven_epochs, hosts="aab")


def left_behind():
    bps.init()
    model = Net()
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
    for _ in range(1 + bps.rank()):
        optimizer.step(lambda: loss_on(model, bps.rank()).backward())
    bps.join()
    with pytest.raises(byteps.MismatchError, match="GradScaler"):
        optimizer.step(lambda: loss_on(model, bps.rank()).backward())


def test_a_rank_that_has_not_caught_up_after_join_is_found_at_the_next_step():
    job(left_behind)


def drifting():
    bps.init()

    def train(steps, **options):
        # The last two values change places, far into a parameter of 16 bits.
        model = torch.nn.ParameterDict(
            {"a": torch.zeros(()), "b": torch.zeros(300_001, dtype=torch.bfloat16)}
        )
        model["b"].data[-1 if bps.rank() == 2 else -2] = 1
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters(), **options)
        for _ in range(steps):
            model["a"].backward()
            optimizer.step()
            optimizer.zero_grad()

    train(101, drift_check_interval=0)
    with pytest.raises(byteps.InputError, match="must not be negative"):
        train(1, drift_check_interval=-1)
    message = "after step 100, parameter 'b' is not the same on rank 2 as on rank 0"
    with pytest.raises(byteps.MismatchError, match=message):
        train(100)
    with pytest.raises(byteps.Error, match=message):
        bps.allreduce(torch.zeros(1))


def test_replicas_that_differ_end_the_job_within_100_steps():
    job(drifting, hosts="aab")
