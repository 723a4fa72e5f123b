"""`resilient` under harder faults. A test's name begins with its row in docs/internals/testing.md."""

import itertools
import os
import re
import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from fork_server import ForkServer
from jobs import BYTEPS, LIMIT, run
from lab import Lab, address, skip_without_namespaces
from ranks import Rank, common_hash, eventually, job_variables

POLICIES = ["shrink", "replace"]
# Under `shrink` the gradients show that each sample counts once. Under `replace` the hash shows more.
PROGRAMS = {"shrink": "--one-hot", "replace": ""}
# Only tests of silence have this heartbeat timeout, since a busy machine can look like a frozen one.
IMPATIENT = 3


class Job:
    """A job of `resilient_train`, with a letter in `hosts` for each rank.

    Without `steps`, it trains until `finish`. In a `lab`, each rank is on the host with its number.
    """

    def __init__(
        self, server, folder, hosts, policy, flags="", *, steps=None, lab=None, **settings
    ):
        self._server, self._folder, self._lab = server, folder, lab
        self._hosts, self._policy, self._flags = hosts, policy, flags
        self._release = folder / "release"
        endless = f"--steps {2**62} --until {self._release} --pause {0.1 if lab else 0.01}"
        self._length = f"--steps {steps}" if steps else endless
        self._steps = steps
        settings = {"heartbeat_timeout": LIMIT, "startup_timeout": LIMIT} | settings
        self.variables = job_variables(len(hosts), on_loss=policy, **settings)
        # The present process of each rank, and all that there have been.
        self.ranks, self.processes = {}, []

    def add(self, rank, flags="", host=None):
        """Starts a process, with `flags` of its own."""
        own = {"BYTEPS_RANK": str(rank), "BYTEPS_HOST_ID": host or self._hosts[rank]}
        log = self._folder / f"{len(self.processes)}-rank-{rank}.log"
        arguments = f"{self._flags} {self._length} {flags}".split()
        namespaces = self._lab.namespaces(rank) if self._lab else []
        process = self._server.start(
            "resilient_train", arguments, self.variables | own, log, namespaces
        )
        self.ranks[rank] = Rank(process, log)
        self.processes.append(self.ranks[rank])
        return self.ranks[rank]

    def start(self, flags_by_rank=None):
        for rank in range(len(self._hosts)):
            self.add(rank, (flags_by_rank or {}).get(rank, ""))
        return self

    def under_way(self):
        self.ranks[0].wait_for(r"step=2\n")
        return self

    def kill(self, rank):
        victim = self.ranks.pop(rank)
        assert not victim.has_ended(), victim.output()
        victim.kill()
        return victim

    def wait_until_joined(self, *ranks):
        """Waits until these joiners have made a step, after which they print the view's change."""
        for rank in ranks:
            self.ranks[rank].wait_for(r"(?m)^view \d+ has")

    def restart(self, *ranks):
        for rank in ranks:
            self.add(rank)
        self.wait_until_joined(*ranks)

    def finish(self):
        """Lets the job end, and returns its ranks' hash. Under `replace`, that is an unbroken run's."""
        self._release.touch()
        ranks = list(self.ranks.values())
        result = common_hash(*ranks, finished=self._steps is not None)
        if self._policy == "replace":
            count = self._steps or re.search(r"released after (\d+)", ranks[0].output())[1]
            assert result == self._unbroken_hash(count)
        return result

    def _unbroken_hash(self, steps):
        (folder := self._folder / "unbroken").mkdir()
        unbroken = Job(self._server, folder, self._hosts, "stop", self._flags, steps=steps)
        with closing(unbroken):
            return unbroken.start().finish()

    def close(self):
        """Kills what still runs, and prints the logs, which pytest shows if the test has failed."""
        for rank in self.processes:
            output = re.sub(r"(?m)^(step=\d+\n)+", r"\1", rank.output())
            print(f"--- pid {rank.process.pid}, status {rank.process.poll()}\n{output}")
        for rank in self.processes:
            rank.kill()


@pytest.fixture(scope="module")
def server():
    with closing(ForkServer()) as server:
        yield server


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_job(server, cleanup, tmp_path_factory):
    def new_job(*arguments, **options):
        job = Job(server, tmp_path_factory.mktemp("job"), *arguments, **options)
        return cleanup.enter_context(closing(job))

    return new_job


def error_of(rank):
    """Waits until the rank has ended with a `PeerLostError`, and returns the message."""
    error = re.search(r"byteps\.PeerLostError: (.*)", rank.ends(1))
    assert error, rank.output()
    return error[1]


def loss_of(rank):
    """The pattern of the line that reports this process as lost."""
    return rf"pid {rank.process.pid}\) was lost"


@pytest.mark.parametrize("policy", POLICIES)
def test_g2_a_second_process_is_lost_during_the_recovery(new_job, policy):
    job = new_job("aabc", policy, PROGRAMS[policy]).start().under_way()
    # The second victim is the proposer or the next coordinator, or else another donor.
    for first, second, seconds in [(3, 0, 0), (0, 1, 0.001), (2, 1, 0.003), (1, 3, 0.01)]:
        # To wait for this exit would let the recovery end before the second loss.
        (victim := job.ranks[first]).signal(signal.SIGKILL)
        time.sleep(seconds)
        job.kill(second)
        victim.ends(-signal.SIGKILL)
        job.restart(first, second)
    job.finish()


@pytest.mark.parametrize("policy", POLICIES)
def test_g2_a_joiner_or_a_donor_is_lost_before_or_during_the_handover(new_job, tmp_path, policy):
    job = new_job("aaa", policy, PROGRAMS[policy])
    job.start({1: "--state-fault KILL giving"}).under_way()

    # A donor dies while it gives the state. The joiner is rank 0, but has nothing to give yet.
    job.kill(0)
    job.add(0)
    assert "KILL while giving" in job.ranks[1].ends(-signal.SIGKILL)
    job.restart(1)
    job.wait_until_joined(0)

    # A donor dies while the job waits for the joiner's first batch.
    job.kill(0)
    job.add(0, f"--hold {tmp_path}/go").wait_for("holding")
    job.kill(2)
    job.add(2)
    (tmp_path / "go").touch()
    job.wait_until_joined(0, 2)

    # One joiner dies before it has any of the state, and the next when it has a part.
    job.kill(0)
    for moment in ["waiting", "taking"]:
        joiner = job.add(0, f"--state-fault KILL {moment}")
        assert f"KILL while {moment}" in joiner.ends(-signal.SIGKILL)
    job.restart(0)
    job.finish()


def test_g3_one_side_of_a_partition_goes_on_and_the_other_gets_an_error(new_job, cleanup):
    skip_without_namespaces()
    # The policy, the fault, and the ranks that must be out afterwards.
    cases = [
        ("shrink", lambda lab: lab.cut([0, 1], [2, 3]), [2, 3]),
        ("shrink", lambda lab: lab.cut([0], [1, 2, 3]), [0]),
        ("shrink", lambda lab: lab.mute(2), [2]),
        # Both still reach the coordinator, so only a data link is down.
        ("shrink", lambda lab: lab.cut([1], [3]), [3]),
        ("replace", lambda lab: lab.cut([0, 3], [1, 2]), [1, 2]),
    ]
    # A minority waits for six heartbeat timeouts, so the jobs run side by side.
    running = []
    for policy, fault, out in cases:
        lab = Lab(4, cleanup)
        settings = {"coordinator": f"{address(0)}:20000", "heartbeat_timeout": IMPATIENT}
        job = new_job("abcd", policy, PROGRAMS[policy], lab=lab, **settings).start().under_way()
        fault(lab)
        running.append((policy, lab, job, out))

    for policy, lab, job, out in running:
        outcasts = [job.ranks.pop(rank) for rank in out]
        for outcast in outcasts:
            error_of(outcast)
            assert not re.search(r"view \d+ has \d+ rank", outcast.output()), "it went on"
        if policy == "replace":
            lab.mend_cuts()
            job.restart(*out)
        for outcast in outcasts:
            job.ranks[min(job.ranks)].wait_for(loss_of(outcast))
        job.finish()


def test_g4_a_rank_that_wakes_beside_its_replacement_changes_nothing(new_job):
    job = new_job("aaa", "replace", heartbeat_timeout=IMPATIENT)
    frozen = job.start({1: "--fault STOP before 4"}).ranks[1]
    job.ranks[0].wait_for(loss_of(frozen))
    job.restart(1)
    frozen.signal(signal.SIGCONT)
    assert "the job has gone on without rank 1" in error_of(frozen)
    job.finish()


def test_g4_a_root_that_froze_in_a_save_replaces_no_checkpoint(new_job, tmp_path):
    path = tmp_path / "run.safetensors"
    flags = f"--checkpoint {path} --checkpoint-every 3"
    job = new_job("aaa", "shrink", flags, steps=8, heartbeat_timeout=IMPATIENT)
    root = job.start({0: "--state-fault STOP giving"}).ranks.pop(0)
    root.wait_for("step=3\nSTOP while giving")
    result, saved = job.finish(), path.read_bytes()
    root.signal(signal.SIGCONT)
    error_of(root)
    assert path.read_bytes() == saved

    resumed = new_job("a", "stop", flags, steps=8).start()
    assert resumed.finish() == result and "step=" not in resumed.ranks[0].output()


@pytest.mark.parametrize(("policy", "hosts"), [("shrink", "aaaaaa"), ("replace", "aaa")])
def test_g7_a_sample_that_kills_each_rank_is_named(new_job, policy, hosts):
    job = new_job(hosts, policy, "--one-hot --poison 23").start()

    def ended():
        return [number for number, rank in job.ranks.items() if rank.has_ended()]

    def killed():
        return [rank for rank in job.processes if rank.process.poll() == -signal.SIGKILL]

    if policy == "replace":
        for _ in range(3):
            (victim,) = eventually(ended)
            job.add(victim)
    assert eventually(lambda: len(ended()) == len(job.ranks))
    assert len(killed()) == 4
    survivors = set(job.processes) - set(killed())
    assert len(survivors) == 2
    for error in map(error_of, survivors):
        named = re.search(r"4 ranks in a row were lost .* epoch 1, .* indices \[(.*?)\]", error)
        assert named and "23" in named[1].split(", "), error


def test_g7_a_host_whose_joiners_keep_dying_is_turned_away(new_job):
    job = new_job("aab", "shrink", "--one-hot").start().under_way()
    job.kill(2)
    for _ in range(5):
        joiner = job.add(2, "--state-fault KILL waiting")
        joiner.ends(-signal.SIGKILL)
        job.ranks[0].wait_for(loss_of(joiner))
    assert re.search(r"takes no more processes from host \S*/b, since 5", error_of(job.add(2)))
    job.add(2, host="c")
    job.wait_until_joined(2)
    job.finish()


def test_g9_the_duties_of_rank_0_move_on(new_job, tmp_path):
    path = tmp_path / "run.safetensors"
    job = new_job("aab", "shrink", f"--checkpoint {path} --checkpoint-every 3").start().under_way()
    root = job.kill(0)
    job.ranks[1].wait_for(rf"(?s){loss_of(root)}.*step=")
    path.unlink(missing_ok=True)
    assert eventually(path.exists), "the new root does not save"
    status = run([BYTEPS, "status"], **job.variables)
    assert re.search(loss_of(root), status), status
    # The hash covers batch norm's buffers, which are equal only if the new root sends its own.
    job.finish()
    assert "step=" not in job.ranks[2].output()


def resources(rank):
    folder = Path(f"/proc/{rank.process.pid}")
    return {
        "threads": len(os.listdir(folder / "task")),
        "descriptors": len(os.listdir(folder / "fd")),
        "mappings": (folder / "maps").read_text().count("\n"),
        "kB": int(re.search(r"VmRSS:\s*(\d+)", (folder / "status").read_text())[1]),
    }


@pytest.mark.parametrize("policy", POLICIES)
def test_g11_many_views_leak_nothing(new_job, policy):
    job = new_job("aab", policy).start({0: "--workers 1"}).under_way()
    survivor = job.ranks[0]

    def make_views(faults):
        """Each fault makes two views: one without the victim, and one with its successor."""
        for victim in itertools.islice(itertools.cycle([1, 2]), faults):
            job.kill(victim)
            job.restart(victim)

    make_views(6)
    early = resources(survivor)
    make_views(int(os.environ.get("RECOVERY_FAULTS", "16")))
    # The allocator keeps an arena for each thread that has run at the same time, up to a limit.
    # The slack of each count is below the number of views, so that one leak in each view shows.
    slack = {"threads": 3, "descriptors": 8, "mappings": 28, "kB": 40_000}

    def is_flat():
        return all(now <= early[name] + slack[name] for name, now in resources(survivor).items())

    assert eventually(is_flat), f"from {early} to {resources(survivor)}"
    print(f"from {early} to {resources(survivor)}")
    job.finish()
