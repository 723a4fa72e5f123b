"""`resilient` and the calls for views, in jobs whose processes the tests start and lose."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import byteps.torch as bps
import numpy
import pytest
import torch
import torch.distributed as dist
from jobs import call, environment
from ranks import Rank, common_hash, job_variables

import byteps

# A process imports all that is slow, and then waits for its turn to join.
GATE = """
import torch._dynamo, resilient_train, test_resilient
print("ready", flush=True)
input()
"""


def gated_rank(log, code, arguments, variables):
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", GATE + code, *map(str, arguments)],
            env=environment(**variables),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    return Rank(process, log)


def start(*ranks):
    for rank in ranks:
        rank.wait_for("ready")
    for rank in ranks:
        rank.process.stdin.write(b"\n")
        rank.process.stdin.close()


@pytest.fixture
def job(tmp_path):
    """Describes a job, and returns a function that prepares a process of it."""
    all_ranks = []

    def describe(size, flags="", function=None, **settings):
        variables = job_variables(size, **settings)
        code = call(function)[1] if function else "resilient_train.main()"

        def prepare(rank, fault=None):
            arguments = f"{flags} --fault {fault}" if fault else flags
            log, own = tmp_path / f"{len(all_ranks)}.log", {"BYTEPS_RANK": str(rank)}
            all_ranks.append(gated_rank(log, code, arguments.split(), variables | own))
            return all_ranks[-1]

        return prepare

    yield describe
    for rank in all_ranks:
        rank.kill()


def unbroken_hash(job, flags):
    ranks = list(map(job(2, flags), range(2)))
    start(*ranks)
    return common_hash(*ranks)


def test_under_shrink_each_sample_counts_once_through_every_kind_of_loss(job):
    rank = job(4, "--one-hot --epochs 4 --workers 1 --ddp", on_loss="shrink", min_ranks=2)
    root, frozen = rank(0, "KILL before 3"), rank(1, "STOP before 14")
    killed, leaver = rank(2, "KILL after 6"), rank(3, "TERM before 1")
    first_joiner, second_joiner = rank(2), rank(3)
    start(root, frozen, killed, leaver)

    assert "has left the job after step 1" in leaver.ends(75)
    root.ends(-signal.SIGKILL)
    killed.ends(-signal.SIGKILL)
    start(first_joiner)
    first_joiner.wait_for(r"step=14\n")
    frozen.signal(signal.SIGCONT)
    story = frozen.ends(1)
    assert "byteps.PeerLostError" in story and "step=14\n" not in story
    # It has had the root's duties since rank 0 was lost, and has heard of each change.
    assert re.search(r"rank 3 .* left.*rank 0 .* was lost.*step=3\n.* joined", story, re.DOTALL)

    start(second_joiner)
    common_hash(first_joiner, second_joiner)
    assert "whole_epochs=4" in first_joiner.ends() and "whole_epochs=4" in second_joiner.ends()


@pytest.mark.parametrize(
    ("flags", "wrapper"), [("--workers 1", "--ddp"), ("--accumulate 2 --update-every 2", "")]
)
def test_under_replace_the_run_ends_with_the_bits_of_an_unbroken_one(job, flags, wrapper):
    flags += " --steps 16"
    rank = job(2, f"{flags} {wrapper}", on_loss="replace")
    victims = [rank(0, "KILL before 4"), rank(1, "KILL after 7"), rank(0, "KILL before 16")]
    replacements = [victims[2], rank(1), rank(0)]
    start(*victims[:2])
    for victim, replacement in zip(victims, replacements, strict=True):
        victim.ends(-signal.SIGKILL)
        start(replacement)
    assert common_hash(*replacements[1:]) == unbroken_hash(job, flags)


def test_too_few_ranks_save_and_end_and_the_run_resumes(job, tmp_path):
    flags = f"--steps 12 --checkpoint {tmp_path}/run.safetensors"
    rank = job(2, flags, on_loss="replace", startup_timeout=5)
    victim, survivor = rank(0, "KILL before 4"), rank(1)
    start(victim, survivor)
    assert re.search(r"PeerLostError: .*1 of the 2 ranks.*step 3 is saved", survivor.ends(1))

    # SIGTERM leaves too few as well.
    rank = job(2, flags, on_loss="replace")
    ranks = rank(0), rank(1, "TERM before 9")
    start(*ranks)
    assert re.search(r"ready\nstep=4\n.*has saved step 9", ranks[0].ends(75), re.DOTALL)
    ranks[1].ends(75)
    assert unbroken_hash(job, flags) == unbroken_hash(job, "--steps 12")


def test_a_step_may_lose_all_its_samples_and_sigterm_may_stop_the_loop(job):
    # Rank 0 has the only sample of the epoch's fifth batch. Rank 1 is the root afterwards.
    rank = job(3, "--one-hot --epochs 3", on_loss="shrink", min_ranks=2)
    ranks = rank(0, "KILL before 5"), rank(1), rank(2, "TERM before 7")
    start(*ranks)
    assert re.search(r"step=4\n.*whole_epochs=1\nfinished=False", ranks[1].ends(), re.DOTALL)
    ranks[2].ends(-signal.SIGTERM)


def test_abort_still_ends_the_job(job):
    rank = job(2, "--steps 9", on_loss="shrink")
    ranks = rank(0), rank(1, "abort before 3")
    start(*ranks)
    for rank in ranks:
        assert re.search("rank 1 .*aborted the job: the test says so", rank.ends(1))


def own_protocol():
    dist.init_process_group("byteps")
    if not byteps.is_joiner():
        with pytest.raises(byteps.InputError, match="still runs"):
            byteps.next_view()
        if byteps.rank() == 0:
            byteps.recv(numpy.ones(1), 1)
            os.kill(os.getpid(), signal.SIGKILL)
        handle = byteps.push_pull_async(numpy.ones(1), name="x")
        with suppress(byteps.ViewChangedError):
            byteps.send(numpy.ones(1), 0)
        with pytest.raises(byteps.ViewChangedError, match="rank 0"):
            handle.wait()
        byteps.next_view()
        (change,) = byteps.changes_since(0)
        assert [process.rank for process in change.lost] == [0] and "was lost" in str(change)
        assert (byteps.view_number(), byteps.rank(), byteps.size()) == (1, 0, 1)
        assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
        dist.barrier()
    else:
        # The other rank is past this.
        dist.barrier()
    byteps.admit_joiners()
    assert byteps.all_gather_object(byteps.is_joiner(), "joiners").count(True) == 1
    dist.all_reduce(ones := torch.ones(1))
    assert ones == 2 == dist.get_world_size()
    dist.destroy_process_group()


def test_a_program_with_its_own_protocol_goes_on_in_the_next_view(job):
    rank = job(2, function=own_protocol, on_loss="shrink", min_ranks=2)
    victim, survivor, joiner = rank(0), rank(1), rank(0)
    start(victim, survivor)
    victim.ends(-signal.SIGKILL)
    start(joiner)
    survivor.ends()
    joiner.ends()


def elastic_averaging():
    bps.init()
    synchronous, is_victim = sys.argv[1] == "synchronous", bps.rank() == 0
    weights = torch.nn.Parameter(torch.zeros(50_000))
    optimizer = bps.EASGD(torch.optim.SGD([weights], lr=0.2), period=2, synchronous=synchronous)
    for step in range(60):
        if is_victim and step == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        # Only the first steps learn, so a centre that was lost could not come back.
        weights.grad = weights.detach() - 3 if step < 30 else torch.zeros_like(weights)
        optimizer.step()
    optimizer.finish()
    assert (weights - 3).abs().max() < 0.5, weights
    bps.shutdown()


@pytest.mark.parametrize("timing", ["synchronous", "asynchronous"])
def test_the_centre_of_easgd_outlives_a_rank(job, timing):
    rank = job(3, timing, function=elastic_averaging, on_loss="shrink")
    victim, *survivors = ranks = rank(0), rank(1), rank(2)
    start(*ranks)
    victim.ends(-signal.SIGKILL)
    assert "was lost" in "".join(survivor.ends() for survivor in survivors)


def interrupted_wait():
    # A test run that was started in the background ignores the signal, and so would this process.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader(torch.ones(8, 1))
    for inputs in bps.resilient(model, torch.optim.SGD(model.parameters()), loader):
        if bps.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        model(inputs).sum().backward()


def test_ctrl_c_ends_the_wait_for_a_replacement(job):
    ranks = list(map(job(2, function=interrupted_wait, on_loss="replace"), range(2)))
    start(*ranks)
    ranks[0].wait_for("waits for more")
    ranks[0].signal(signal.SIGINT)
    assert "KeyboardInterrupt" in ranks[0].ends(-signal.SIGINT)
