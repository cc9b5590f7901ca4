"""The kubelet's sockets that are stranded towards the runtime."""

import hashlib
import random
import time
from pathlib import Path

import pytest

from support import Lab, LeakMeter, eventually
from support.node import Node, outcomes, pod

SOCKETS = "--checks=sockets"
BACKSTOP = "hangup_node_backstop_total"


@pytest.fixture(scope="module")
def own_lab():
    lab = Lab()
    try:
        lab.up()
        yield lab
    finally:
        lab.down()


@pytest.fixture
def node(own_lab):
    """Deleting the pod `deaf` ends whatever a test has stranded in it."""
    own_lab.redirect(None)
    node = Node(own_lab)
    node.start(pod("deaf"))
    yield node
    own_lab.end_children()
    own_lab.kubectl("delete", "pod", "deaf")


def wait_until_blocked(node, count):
    def blocked():
        sockets = node.lab.node("ss", "-Htnpo").stdout.splitlines()
        return sum('"kubelet"' in line and "persist" in line for line in sockets)

    eventually(blocked, lambda now: now == count, what=f"{count} blocked kubelet sockets")


def strand(node, count, blocked_before=0, script="exec sleep 2000"):
    """Kills clients whose input nobody reads, once it has filled every buffer."""
    with open("/dev/zero", "rb") as zeros:
        command = ["exec", "-i", "deaf", "--", "sh", "-c", script]
        protocols = [("spdy", "websocket")[number % 2] for number in range(count)]
        clients = [node.lab.start_kubectl(*command, protocol=one, stdin=zeros) for one in protocols]
    wait_until_blocked(node, blocked_before + count)

    def bytes_read():
        return sum(int(Path(f"/proc/{client.pid}/io").read_text().split()[1]) for client in clients)

    def stands_still():
        before = bytes_read()
        time.sleep(0.5)
        return bytes_read() - before < 10_000

    eventually(stands_still, what="the clients to block")
    for client in clients:
        client.kill()


class Upload:
    """A live session whose command reads nothing until it is told to."""

    def __init__(self, node, tmp_path):
        self.node = node
        data = random.Random(1).randbytes(40 << 20)
        self.digest = hashlib.md5(data).hexdigest()
        (tmp_path / "upload").write_bytes(data)
        script = "until [ -e /tmp/go ]; do sleep 1; done; md5sum"
        with open(tmp_path / "upload", "rb") as source:
            command = ["exec", "-i", "deaf", "--", "sh", "-c", script]
            self.client = node.lab.start_kubectl(*command, protocol="spdy", stdin=source)
        wait_until_blocked(node, 1)
        # Sessions that fell silent within two seconds of each other cannot be told apart.
        time.sleep(2.5)

    def finish(self):
        self.node.lab.kubectl("exec", "deaf", "--", "touch", "/tmp/go")
        output, errors = self.client.communicate(timeout=120)
        assert (self.client.returncode, output.decode().split()[:1]) == (0, [self.digest]), errors


def test_ten_sockets_stranded_without_hangup_are_freed(node):
    meter = LeakMeter(node.lab)
    kubelet = node.lab.pid("kubelet")
    strand(node, 10)
    assert meter.count() == 20

    # The apiserver keeps its end open, just as it would for a live client.
    node.find("stalled_socket", SOCKETS, count=10)
    assert outcomes(node.reclaim("stalled_socket", SOCKETS)) == ["left"] * 10
    assert meter.count() == 20

    assert outcomes(node.reclaim("stalled_socket", SOCKETS, "--stall-timeout=1s")) == ["reclaimed"] * 10
    meter.wait_for(0)
    assert node.lab.running("kubelet") and node.lab.pid("kubelet") == kubelet
    orphans = node.find("orphaned_exec", SOCKETS, count=10)
    assert {(one["pod"], one["action"]) for one in orphans} == {("default/deaf", None)}


@pytest.mark.full
def test_reclaim_frees_sockets_whose_client_was_reset_and_spares_a_live_one(node, tmp_path):
    count = 10
    meter = LeakMeter(node.lab)
    upload = Upload(node, tmp_path)
    live = node.lab.control("ss", "-Htn", "dport", "= 10250").stdout.split()[3].rpartition(":")[2]
    strand(node, count, blocked_before=1)
    node.lab.control("ss", "-K", f"dport = 10250 and sport != {live}")
    assert meter.count() == 2 + 2 * count

    node.find("stranded_socket", SOCKETS, count=count)
    assert outcomes(node.reclaim("stranded_socket", SOCKETS)) == ["reclaimed"] * count
    meter.wait_for(2)
    upload.finish()


@pytest.mark.parametrize("backstop", ["on", pytest.param("off", marks=pytest.mark.full)])
def test_serve_frees_the_kubelet_without_pacing_and_spares_a_live_session(
    node, serve, tmp_path, scale, backstop
):
    count = scale(4, 10)
    flags = ["--pacing=off", "--dead-peer-timeout=2s", "--blind-stall-timeout=3s", f"--backstop={backstop}"]
    hangup = serve(node.lab, *flags)
    meter = LeakMeter(node.lab)
    upload = Upload(node, tmp_path)
    strand(node, count, blocked_before=1)

    outcome, left = ("destroyed", 0) if backstop == "on" else ("observed", count)
    eventually(
        lambda: hangup.metrics().by(BACKSTOP, "outcome"), lambda now: now == {outcome: count}, within=120
    )
    meter.wait_for(2 + 2 * left)
    upload.finish()


@pytest.mark.full
def test_serve_leaves_input_that_the_runtime_is_still_taking(node, serve):
    """The session ends, and the kubelet stays blocked for several times the grace period."""
    hangup = serve(node.lab, "--pacing=off", "--dead-peer-timeout=2s", "--blind-stall-timeout=4s")
    meter = LeakMeter(node.lab)
    strand(
        node,
        1,
        script="for i in $(seq 25); do dd bs=32k count=2 of=/dev/null; sleep 1; done 2>&-; cat >/dev/null",
    )

    eventually(
        hangup.metrics, lambda now: now("hangup_node_backstop_sessions") == 1, what="the session's end"
    )
    watched = time.monotonic()
    assert eventually(lambda: hangup.metrics().by(BACKSTOP, "outcome")) == {"clear": 1}
    assert time.monotonic() - watched > 8, "the command did not outlast the grace period"
    meter.wait_for(0)
