"""The kubelet's sockets that are stranded towards the runtime."""

import hashlib
import json
import random
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from support import LeakMeter, direct, eventually
from support.auto import AS_IN_THE_POD
from support.clients import SPDY
from support.forward import PortForward
from support.hangup import BINARY
from support.node import of_kind, outcomes, own_node, pod
from support.runs import Run, Terminal

SOCKETS = "--checks=sockets"
BACKSTOP = "hangup_node_backstop_total"
RELAYING = ("--takeover=off", "--pacing=off")


@pytest.fixture(scope="module")
def bare_node():
    yield from own_node()


@pytest.fixture
def node(bare_node):
    """Deleting the pod `deaf` ends whatever a test has stranded in it."""
    bare_node.lab.redirect(None)
    bare_node.start(pod("deaf"))
    yield bare_node
    bare_node.lab.end_children()
    bare_node.lab.kubectl("delete", "pod", "deaf")


def wait_until_blocked(clients):
    """Until each has sent more than the runtime's and the kubelet's buffers hold, and has stopped."""

    def bytes_read():
        return [int(Path(f"/proc/{client.pid}/io").read_text().split()[1]) for client in clients]

    def blocked():
        before = bytes_read()
        time.sleep(0.5)
        return min(before) > 10 << 20 and sum(bytes_read()) - sum(before) < 10_000

    eventually(blocked, what="the clients to block")


def flood(node, count, script="exec sleep 2000"):
    """Starts clients whose input nobody reads. Killing them strands the kubelet."""
    with open("/dev/zero", "rb") as zeros:
        command = ["exec", "-i", "deaf", "--", "sh", "-c", script]
        protocols = [("spdy", "websocket")[number % 2] for number in range(count)]
        clients = [node.lab.start_kubectl(*command, protocol=one, stdin=zeros) for one in protocols]
    wait_until_blocked(clients)
    return clients


def kill(clients):
    for client in clients:
        client.kill()


class Upload:
    """A live session whose command reads nothing until it is told to."""

    def __init__(self, node, tmp_path):
        self.node = node
        # Sessions that fell silent within two seconds of each other cannot be told apart.
        time.sleep(2)
        data = random.Random(1).randbytes(40 << 20)
        self.digest = hashlib.md5(data).hexdigest()
        (tmp_path / "upload").write_bytes(data)
        script = "until [ -e /tmp/go ]; do sleep 1; done; md5sum"
        with open(tmp_path / "upload", "rb") as source:
            command = ["exec", "-i", "deaf", "--", "sh", "-c", script]
            self.client = node.lab.start_kubectl(*command, protocol="spdy", stdin=source)
        wait_until_blocked([self.client])

    def finish(self):
        self.node.lab.kubectl("exec", "deaf", "--", "touch", "/tmp/go")
        output, errors = self.client.communicate(timeout=120)
        assert (self.client.returncode, output.decode().split()[:1]) == (0, [self.digest]), errors


def test_ten_sockets_stranded_without_hangup_are_freed(node):
    meter = LeakMeter(node.lab)
    kubelet = node.lab.pid("kubelet")
    kill(flood(node, 10))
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
    kill(flood(node, count))
    node.lab.drop_connections()
    upload = Upload(node, tmp_path)
    assert meter.count() == 2 + 2 * count

    node.find("stranded_socket", SOCKETS, count=count)
    assert outcomes(node.reclaim("stranded_socket", SOCKETS)) == ["reclaimed"] * count
    meter.wait_for(2)
    upload.finish()


def verdicts(hangup):
    return hangup.metrics().by(BACKSTOP, "outcome")


def watched(hangup):
    return hangup.metrics()("hangup_node_backstop_sessions")


def strand(node, count, script="exec sleep 2000"):
    """Sessions that go round hangup. The apiserver keeps their connections open until those are reset."""
    kill(flood(node, count, script))
    node.lab.drop_connections()


def test_the_sweep_frees_what_direct_sessions_strand_and_spares_live_ones(node, serve, tmp_path, scale):
    count, meter = scale(2, 10), LeakMeter(node.lab)
    strand(node, count)
    stranded, uploads = meter.sockets(), [Upload(node, tmp_path)]
    relaying = serve(node.lab, *RELAYING, "--backstop=off")
    uploads.append(Upload(node, tmp_path))
    assert len(stranded) == 2 * count and BACKSTOP not in relaying.metrics().text

    taking_over = serve(node.lab, "--blind-stall-timeout=4s", "--observe", net_admin=True)
    uploads.append(Upload(node, tmp_path))
    assert taking_over.metrics().by("hangup_session_guards", "guard") == {"takeover": 1}
    eventually(partial(verdicts, taking_over), {"observed": count}.__eq__)
    assert stranded <= meter.sockets() and watched(taking_over) == count

    sweeping = serve(node.lab, "--blind-stall-timeout=1s", redirect=False)
    eventually(partial(verdicts, sweeping), {"destroyed": count}.__eq__)
    eventually(lambda: not stranded & meter.sockets(), what="the kubelet to let go")
    eventually(lambda: watched(sweeping) == watched(taking_over) == 0)
    for upload in uploads:
        upload.finish()
    assert (verdicts(sweeping), verdicts(taking_over)) == ({"destroyed": count}, {"observed": count})


def test_a_successor_frees_what_a_killed_hangup_strands(node, serve, scale):
    count, meter = scale(2, 10), LeakMeter(node.lab)
    crashing = serve(node.lab, *RELAYING)
    flood(node, count)
    crashing.kill()

    powerless = serve(node.lab, "--blind-stall-timeout=1s", net_admin=False)
    eventually(partial(verdicts, powerless), {"denied": count}.__eq__)
    assert meter.count() >= count and "NET_ADMIN" in complaint(powerless)

    successor = serve(node.lab, "--blind-stall-timeout=1s", net_admin=True)
    eventually(partial(verdicts, successor), {"destroyed": count}.__eq__)
    meter.wait_for(0)
    assert complaint(successor) is None


def complaint(hangup):
    """What `doctor` says of the backstop, which the log must have said exactly once."""
    done = hangup.lab.node(BINARY, "doctor", "-o=json", f"--admin-socket={hangup.admin_socket}", check=False)
    details = [one["detail"] for one in json.loads(done.stdout)["findings"] if one["check"] == "backstop"]
    assert hangup.log().count("the backstop cannot") == len(details)
    return details[0] if details else None


@pytest.mark.full
def test_without_proof_the_sweep_says_so_and_destroys_nothing(node, serve, monkeypatch):
    """The lab runs the kubelet and hangup in one cgroup."""
    meter = LeakMeter(node.lab)
    strand(node, 1)
    monkeypatch.setattr("support.hangup.WITHOUT_NET_ADMIN", AS_IN_THE_POD)
    hangup = serve(node.lab, "--blind-stall-timeout=1s", net_admin=False)
    time.sleep(4)
    assert "nothing proves" in complaint(hangup)
    assert (meter.count(), verdicts(hangup)) == (2, {})


def test_the_sweep_leaves_input_that_the_runtime_is_still_taking(node, serve):
    """The client has gone, and the command reads too slowly for TCP to show it, for thrice the timeout."""
    slowly = "until [ -e /tmp/go ]; do dd bs=32k count=1 of=/dev/null; sleep 0.5; done 2>&-; cat >/dev/null"
    meter = LeakMeter(node.lab)
    strand(node, 1, f"until [ -e /tmp/slowly ]; do sleep 0.5; done; {slowly}")
    node.lab.kubectl("exec", "deaf", "--", "touch", "/tmp/slowly")
    hangup = serve(node.lab, "--blind-stall-timeout=4s")
    eventually(partial(watched, hangup))
    time.sleep(12)
    assert (meter.count(), verdicts(hangup)) == (2, {})
    node.lab.kubectl("exec", "deaf", "--", "touch", "/tmp/go")
    meter.wait_for(0)
    assert eventually(partial(verdicts, hangup)) == {"clear": 1}


def test_a_frame_larger_than_the_pacers_window_does_not_block_the_kubelet(node, serve):
    hangup = serve(node.lab, "--takeover=off", "--pacing=on", "--backstop=off", "--blind-stall-timeout=2s")
    meter = LeakMeter(node.lab)
    path = direct.exec_path("deaf", "exec sleep 2000", stdin=True)
    session = direct.ChannelSession(direct.apiserver(node.lab).connect(node.lab), path)
    for _ in range(2):
        session.send(bytes(12 << 20))
    session.stream.close()
    assert hangup.close_reasons() == {"blind_stall_timeout": 1}
    meter.wait_for(0)


@pytest.mark.parametrize("guard", ["takeover", pytest.param("none", marks=pytest.mark.full)])
def test_audit_finds_a_stranded_socket_and_abandoned_commands_among_live_sessions(node, serve, scale, guard):
    lab, execs, forwards = node.lab, scale(4, 20), scale(2, 5)
    strand(node, 1, "sleep 2000; true")
    flags = ["--node-audit-interval=1s", "--node-audit-min-age=1s", "--node-audit-checks=sockets"]
    hangup = serve(lab, *flags, *(RELAYING if guard == "none" else ()), net_admin=True)
    command = ["exec", "-i", "deaf", "--", "sh", "-c", "echo up; cat; true"]
    live = [Run(lab.start_kubectl(*command, stdin=subprocess.PIPE)) for _ in range(execs)]
    live += [PortForward(lab, SPDY, "deaf", 80) for _ in range(forwards)]
    shell = Terminal(
        partial(lab.start_kubectl, "exec", "-it", "deaf", "--", "sh", "-c", "echo up; exec sleep 2001")
    )
    for one in [*live, shell]:
        one.expect()
    shell.expect(b"up").process.kill()
    # A live session that is just as blocked is a finding only where it blocks the kubelet.
    blocked = flood(node, 1, "sleep 2002; cat") if guard == "takeover" else []
    assert hangup.metrics().by("hangup_session_guards", "guard").keys() == {guard}

    with_serve = (SOCKETS, f"--admin-socket={hangup.admin_socket}")
    orphans = node.find("orphaned_exec", *with_serve, count=2)
    assert {(one["pod"], one["count"], one["subject"].split()[-1]) for one in orphans} == {
        ("default/deaf", 1, "(sh)"),
        ("default/deaf", 1, "(sleep)"),
    }
    report = node.run("audit", *with_serve)
    assert (len(of_kind(report, "stranded_socket")), len(report["findings"])) == (1, 3)
    assert "unjudged" not in report
    expected = {"stranded_socket": 1, "orphaned_exec": 2}
    eventually(lambda: hangup.metrics().by("hangup_node_findings", "kind"), expected.__eq__)
    assert hangup.metrics()("hangup_node_unjudged") == 0

    # With no `serve` to ask, a port-forward's stream could be any command's.
    assert outcomes(node.reclaim("stranded_socket", SOCKETS)) == ["reclaimed"]
    alone = node.run("audit", SOCKETS)
    assert [one["subject"].split()[-1] for one in alone["findings"]] == ["(sleep)"]
    assert "in default/deaf for" in alone["unjudged"][0]["reason"]
    assert all(one.alive for one in live) and all(one.poll() is None for one in blocked)


@pytest.mark.full
def test_audit_asks_the_runtime_that_the_kubelet_uses(node):
    """It is the second of the usual sockets, and nothing answers at the first."""
    lab, usual, own = node.lab, "/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock"
    arguments = (lab.proc("kubelet") / "cmdline").read_text().replace(usual, own).split("\0")[:-1]
    lab.kill("kubelet")
    lab.node("sh", "-ec", f"mkdir -p {Path(own).parent}; mv {usual} {own}; touch {usual}")
    try:
        assert "both exist" in node.run("audit", "--checks=network")["unknown"][0]["reason"]
        lab.spawn("node", "kubelet", *arguments)
        eventually(lambda: node.run("audit", SOCKETS), lambda report: report["unknown"] == [])
        # Its state is not beside this socket, so its exec processes cannot be listed.
        report = node.run("audit", SOCKETS)
        assert (report["findings"], len(report["unjudged"]), report["exit"]) == ([], 1, 1)
        lab.kill("kubelet")
    finally:
        lab.node("mv", own, usual)
    lab.start("kubelet")
