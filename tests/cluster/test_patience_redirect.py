"""The redirect's rules end no connection that would work on a stock node."""

import os
import socket
import time
from pathlib import Path

import pytest

from support import NODE_IP, eventually
from support.clients import SPDY
from support.hangup import BINARY
from support.runs import Run

# Well past every timeout in the redirect's table, and well short of the apiserver's own patience.
PAUSE = 9


@pytest.fixture
def redirecting(lab, serve):
    return lambda **options: serve(lab, "--redirect", redirect=False, **options)


class FollowedLog:
    """`kubectl logs -f`, on a connection that the apiserver makes afresh."""

    def __init__(self, lab, pod):
        self.lab, self.pod, self.lines = lab, pod, 0
        lab.drop_connections()
        self.run = Run(SPDY.start(lab, "logs", "-f", pod))
        self.goes_on()

    def goes_on(self):
        self.lines += 1
        line = f"line {self.lines} of {id(self)}"
        self.lab.kubectl("exec", self.pod, "--", "sh", "-c", f"echo {line} >/proc/1/fd/1")
        self.run.expect(line.encode())


@pytest.mark.full
@pytest.mark.parametrize("protected", [False, True], ids=["stock", "hangup"])
def test_a_followed_log_outlasts_a_pause_of_the_node(protected, lab, pod, redirecting):
    hangups = [redirecting()] if protected else []
    log = FollowedLog(lab, pod)
    assert all(hangup.metrics()("hangup_requests_total") for hangup in hangups)
    names = ["kubelet", "containerd", *(hangup.name for hangup in hangups)]
    try:
        for name in names:
            lab.signal(name, "STOP")
        time.sleep(PAUSE - 2)
        other = Run(SPDY.start(lab, "logs", pod))
        time.sleep(2)
    finally:
        for name in names:
            lab.signal(name, "CONT")
    log.goes_on()
    assert other.finish(60) == 0 and b"line 1" in other.out, other


@pytest.mark.full
@pytest.mark.parametrize("predecessor", ["this build", "the last release"])
def test_a_draining_log_outlasts_the_crash_of_the_successor(predecessor, lab, pod, redirecting):
    binary = BINARY if predecessor == "this build" else os.environ.get("HANGUP_RELEASED_BIN")
    if not binary:
        pytest.skip("HANGUP_RELEASED_BIN does not name a build of the last release")
    old = redirecting(binary=Path(binary))
    log = FollowedLog(lab, pod)
    new = redirecting(port=old.port, env={"HANGUP_ADMIN_SOCKET": str(old.admin_socket)})
    old.signal("TERM")
    eventually(lambda: '"draining"' in old.log())
    log.goes_on()
    new.kill()
    time.sleep(PAUSE)
    # A reset would answer the packet that acknowledges the first line.
    log.goes_on()
    log.goes_on()
    assert old.running()


def test_others_may_use_the_number_of_our_port(lab, redirecting):
    """Here a transparent proxy takes the port on one address, and a chain in the place of IPVS on another."""
    hangup, proxied, service = redirecting(), "10.250.0.77", "10.250.0.78"

    def connect(address, seconds=30):
        with lab.inside("control"):
            socket.create_connection((address, hangup.port), seconds).close()

    with lab.inside("node"), socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        rules = f"""table ip others {{
            chain proxy {{ type filter hook prerouting priority -150
                ip daddr {proxied} tcp dport {hangup.port} tproxy to 127.0.0.1:{proxy.getsockname()[1]}; }}
            chain services {{ type filter hook input priority 98; ip daddr {service} drop; }}; }}"""
        try:
            for address in (proxied, service):
                lab.node("ip", "address", "add", address, "dev", "eth0")
            lab.node("nft", "-f", "-", input=rules)
            connect(proxied)
            with pytest.raises(TimeoutError):
                connect(service, seconds=1)
            with pytest.raises(ConnectionRefusedError):
                connect(NODE_IP)
        finally:
            lab.node("nft", "delete table ip others", check=False)
            for address in (proxied, service):
                lab.node("ip", "address", "delete", f"{address}/32", "dev", "eth0", check=False)
