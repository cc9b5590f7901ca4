"""The Helm chart with `trust: setup`, in a cluster with a scheduler and a DaemonSet controller."""

import pytest

from support import Lab, LeakMeter, eventually
from support.chart import Operator
from support.ops import (
    ExecLoop,
    Installed,
    Shell,
    command,
    doctor,
    exec_works,
    restart_kubelet,
    sessions,
    state_dir,
)

pytestmark = pytest.mark.full


def abandon_a_blocked_exec(lab):
    """Returns the meter once the client, whose stdin nobody reads, has been killed."""
    meter = LeakMeter(lab)
    with open("/dev/zero") as zeros:
        client = lab.start_kubectl("exec", "-i", "box", "--", "sleep", 2000, protocol="spdy", stdin=zeros)
    eventually(lambda: [s for s in sessions(lab) if s["waiting"] == "runtime_read" and s["idle_seconds"] > 1])
    client.kill()
    return meter


@pytest.fixture(scope="module")
def lab():
    with Lab(LAB_KUBELET_SELF_SIGNED="1") as lab:
        yield lab


@pytest.fixture(scope="module")
def operator(lab, static_binary):
    operator = Operator(lab, static_binary)
    flags = "extraArgs={--dead-peer-timeout=2s,--blind-stall-timeout=4s}"
    operator.install(f"hostPaths.state={state_dir(lab)}", flags)
    # As on a node that has just joined, there was no state folder.
    assert "hangup setup" in operator.status()["node1"]["why_not"]

    command(lab, "setup", "--apply")
    restart_kubelet(lab)
    eventually(operator.protected)
    return operator


def test_the_pod_takes_sessions_over_on_a_node_that_is_set_up(lab, operator):
    hangup = Installed(lab)
    assert doctor(lab) == {}
    eventually(lambda: exec_works(lab))
    assert operator.status()["node1"]["guard"] == "takeover"
    assert "With a failure: 0" in operator.kubectl("hangup", "doctor").stdout

    meter = abandon_a_blocked_exec(lab)
    assert sum(count for reason, count in hangup.close_reasons().items() if reason != "completed") == 1
    meter.wait_for(0)

    shell = Shell(lab)
    assert [session["guard"] for session in sessions(lab)] == ["takeover"]
    restart_kubelet(lab)
    assert shell.answers() and shell.finish() == 0
    eventually(operator.protected)


def test_a_pod_without_the_takeover_paces_and_leaves_no_rule_for_it(lab, operator):
    operator.install("takeover=false")
    assert operator.rolled_out() and operator.status()["node1"]["guard"] == "pacer"
    assert "hangup_takeover" not in lab.node("nft", "list", "tables").stdout
    operator.install("takeover=true")
    assert operator.rolled_out() and operator.status()["node1"]["guard"] == "takeover"


def test_an_upgrade_and_a_removal_fail_no_exec(lab, operator, report):
    hangup, shell = Installed(lab), Shell(lab)
    with ExecLoop(lab) as loop:
        operator.install("extraArgs={--dead-peer-timeout=30s}", wait=False)
        eventually(lambda: [session for session in sessions(lab) if session["process_draining"]])
        loop.go_on(6)
        assert hangup.opened() > 0 and hangup.metrics()("hangup_draining") == 0
        assert shell.answers() and shell.finish() == 0
        assert operator.rolled_out()
        operator.helm("uninstall", "hangup")
        eventually(lambda: not operator.pods())
        loop.go_on(4)
    assert not loop.failures
    assert "hangup" not in lab.node("nft", "list", "tables").stdout
    report(f"helm upgrade and uninstall: 0 of {loop.passed} execs failed")


def test_a_taken_port_is_named_and_an_upgrade_to_other_ports_fails_no_exec(new_lab, static_binary, report):
    lab = new_lab(LAB_KUBEADM="1")
    operator = Operator(lab, static_binary)
    operator.install("trust=auto")
    lab.spawn("node", "squatter", "socat", "TCP-LISTEN:10280,fork", "/dev/null")
    shell = Shell(lab)
    with ExecLoop(lab) as loop:
        operator.install("port=10280", wait=False)
        eventually(lambda: "10280 " in str([pod["status"] for pod in operator.pods()]).replace(":", " "))
        assert not operator.rolled_out(within=10) and operator.protected() == {"node1"}

        operator.install("port=10290", "metrics.port=10291", wait=False)
        eventually(lambda: operator.status()["node1"].get("draining_processes"))
        loop.go_on(10)
        assert shell.answers() and shell.finish() == 0
        assert operator.rolled_out() and operator.protected() == {"node1"}
    assert not loop.failures
    report(f"helm upgrade to a taken port, then to free ones: 0 of {loop.passed} execs failed")
