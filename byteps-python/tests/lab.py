"""Hosts that are network namespaces, in a user namespace of their own, so that no root is needed.

Each host has an `eth0` on one switch, and no other route. A namespace is held by a process that ends with
its input, so nothing outlives the test.
"""

import os
import subprocess

import pytest

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
ENVIRONMENT = os.environ | {"PATH": os.environ.get("PATH", "") + ":/usr/sbin:/sbin"}


def skip_without_namespaces():
    """Skips the test where the system allows no lab, unless `CI` is set."""
    script = "ip link add sw type bridge && tc -V && nsenter -V"
    trial = subprocess.run(
        ["env", *UNSHARE, "sh", "-c", script], env=ENVIRONMENT, capture_output=True, check=False
    )
    if trial.returncode != 0:
        assert "CI" not in os.environ, f"no lab can be made: {trial}"
        pytest.skip(f"it needs user namespaces and iproute2: {trial.stderr}")


def address(host):
    return f"10.7.0.{host + 1}"


def _enter(holder):
    return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


def _run_in(holder, script):
    subprocess.run([*_enter(holder), "sh", "-ec", script], env=ENVIRONMENT, check=True)


class Lab:
    def __init__(self, hosts, cleanup):
        """The namespaces last until the `ExitStack` `cleanup` closes."""

        def hold(unshare):
            command = [*unshare, "sh", "-c", "echo made && exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert cleanup.enter_context(holder).stdout.readline() == b"made\n"
            return holder

        self._switch = hold(UNSHARE)
        self._hosts = [hold([*_enter(self._switch), "unshare", "--net"]) for _ in range(hosts)]
        _run_in(self._switch, "ip link add sw up type bridge")
        for host, holder in enumerate(self._hosts):
            cable = f"type veth peer name eth0 netns {holder.pid}"
            _run_in(self._switch, f"ip link add port{host} up master sw {cable}")
            _run_in(holder, f"ip address add {address(host)}/24 dev eth0")
            _run_in(holder, "ip link set lo up; ip link set eth0 up")

    def namespaces(self, host):
        """The paths of the namespaces that a process enters, in this order, to be on the host."""
        return [f"/proc/{self._hosts[host].pid}/ns/{kind}" for kind in ("user", "net")]

    def cut(self, side, other_side):
        """Silently drops all that the hosts of one side and those of the other send each other."""
        for senders, receivers in [(side, other_side), (other_side, side)]:
            nowhere = "lladdr 02:00:00:00:00:99 dev eth0 nud permanent"
            script = "\n".join(f"ip neighbour replace {address(to)} {nowhere}" for to in receivers)
            for host in senders:
                _run_in(self._hosts[host], script)

    def mend_cuts(self):
        for holder in self._hosts:
            _run_in(holder, "ip neighbour flush dev eth0 nud all")

    def mute(self, host):
        """Drops all that the host sends. It still receives."""
        _run_in(self._hosts[host], "tc qdisc add dev eth0 root pfifo limit 0")
