"""Only processes with a group's token can join it, and PyTorch's open store does not give it away."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import byteps.torch
import pytest
import torch
import torch.distributed as dist
from jobs import LIMIT, call, run

OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
MASTER = "10.7.0.1"
TWO_HOSTS = f"""
    mount -t tmpfs hosts /run
    ip netns add remote
    ip link add eth0 type veth peer name eth0 netns remote
    ip address add {MASTER}/24 dev eth0
    ip -n remote address add 10.7.0.2/24 dev eth0
    for link in lo eth0; do ip link set $link up; ip -n remote link set $link up; done
    exec "$@"
"""
HERE, REMOTE = [], ["ip", "netns", "exec", "remote"]


def run_on_two_hosts(function, *arguments):
    run([*OWN_NETWORK, "sh", "-ec", TWO_HOSTS, "sh", sys.executable, *call(function, *arguments)])


def open_store(is_master=False):
    return dist.TCPStore(MASTER, 29500, is_master=is_master, timeout=timedelta(seconds=LIMIT))


def join(rank):
    dist.init_process_group(
        "byteps", store=open_store(), rank=rank, world_size=2, timeout=timedelta(seconds=LIMIT)
    )


def member(rank):
    join(rank)
    dist.all_reduce(value := torch.tensor([rank + 1.0]))
    assert value.item() == 3


def stranger():
    with pytest.raises(byteps.Error, match="another token.* same secret in BYTEPS_TOKEN"):
        join(1)


def strangers_come_first(folder):
    store, pool = open_store(is_master=True), ThreadPoolExecutor(4)

    def start(user, host, function, *arguments):
        """Each user has a home folder, in which byteps makes a token file."""
        (home := Path(folder, user)).mkdir(exist_ok=True)
        return pool.submit(run, [*host, sys.executable, *call(function, *arguments)], HOME=home)

    first = start("owner", HERE, member, 0)
    for refused in [start("neighbour", HERE, stranger), start("outsider", REMOTE, stranger)]:
        refused.result()
    start("owner", REMOTE, member, 1).result()
    first.result()

    contents = "\n".join(f"{key} {store.get(key)}" for key in store.list_keys())
    assert '"port"' in contents
    assert Path(folder, "owner/.byteps/token").read_text().strip() not in contents


def test_other_users_are_turned_away_on_any_host_and_the_group_keeps_waiting(tmp_path):
    run_on_two_hosts(strangers_come_first, str(tmp_path))


def stranger_has_the_same_checksum():
    tokens = {}
    for token in map(str, itertools.count()):
        os.environ["BYTEPS_TOKEN"] = token
        if (other := tokens.setdefault(byteps._native.Job.token_checksum(), token)) != token:
            break
    _store = open_store(is_master=True)
    threading.Thread(target=join, args=(0,), daemon=True).start()
    output = run([*REMOTE, sys.executable, *call(join, 1)], status=1, BYTEPS_TOKEN=other)
    assert "the coordinator at 10.7.0.1" in output and "has another token" in output
    assert not dist.is_initialized()
    # Rank 0 is still waiting for rank 1.
    os._exit(0)


def test_all_that_the_store_holds_does_not_let_a_stranger_in():
    run_on_two_hosts(stranger_has_the_same_checksum)
