"""`kubectl hangup status` as the gate of a rollout. The tests share one cluster, in order."""

import pytest

from support import Lab, eventually
from support.chart import Operator
from support.ops import Shell

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def lab():
    with Lab(LAB_KUBEADM="1") as lab:
        lab.join()
        yield lab


@pytest.fixture(scope="module")
def operator(lab, static_binary):
    operator = Operator(lab, static_binary)
    operator.relay_registry("node2")
    operator.install("trust=auto", "drainSeconds=0", wait=False)
    return operator


def status(operator, *flags):
    return operator.kubectl("hangup", "status", *flags, check=False)


def passes(operator, *flags):
    """Returns the nodes that the gate shows as protected."""
    table = operator.kubectl("hangup", "status", "--wait", "--timeout=4m", *flags).stdout
    return [row[0] for row in map(str.split, table.splitlines()) if row[1] == "yes"]


def holds(operator, why):
    def said():
        done = status(operator, "--wait", "--timeout=1s")
        assert done.returncode == 1, done.stdout
        return done.stderr

    eventually(said, lambda text: why in text)


def staying(operator):
    return {pod["metadata"]["name"] for pod in operator.pods() if "deletionTimestamp" not in pod["metadata"]}


def test_the_gate_waits_for_an_install(operator):
    assert passes(operator) == ["node1", "node2"]
    assert status(operator).returncode == 0


def test_a_new_pod_that_crashes_fails_both_forms_until_the_rollback(operator):
    before = staying(operator)
    operator.install("extraArgs={--no-such-flag}", wait=False)
    holds(operator, "is not ready")
    done = eventually(lambda: status(operator), lambda done: done.returncode == 1)
    assert "is not ready" in done.stderr and done.stdout.count(" yes ") == 2
    operator.helm("rollback", "hangup")
    assert passes(operator) == ["node1", "node2"]
    assert staying(operator) == before and status(operator).returncode == 0


def test_the_gate_waits_for_new_pods_and_not_for_old_ones(lab, operator):
    before, shell = staying(operator), Shell(lab)
    lab.signal("controllers", "STOP")
    try:
        operator.install("podAnnotations.round=two", wait=False)
        holds(operator, "has not seen")
        assert status(operator).returncode == 0
    finally:
        lab.signal("controllers", "CONT")
    assert passes(operator) == ["node1", "node2"]
    assert not staying(operator) & before and len(operator.pods("node1")) == 2
    assert shell.answers()
    (session,) = operator.ask("sessions")["sessions"]
    assert session["process_draining"] and operator.ask("kill", session["id"])["killed"]
    assert shell.failure()[0] == 255


def test_a_refused_node_holds_the_gate_until_the_chart_leaves_it_out(lab, operator):
    lab.path("node2", "/etc/kubernetes/pki/ca.key").write_bytes((lab.pki / "ca.key").read_bytes())
    eventually(operator.protected, {"node1"}.__eq__)
    holds(operator, "node node2")
    assert status(operator).returncode == 0 and passes(operator, "--node=node1") == ["node1"]
    alone = status(operator, "--node=node2")
    assert alone.returncode == 1 and "no node is known to be protected" in alone.stderr
    lab.kubectl("label", "node", "node2", "node-role.kubernetes.io/control-plane=")
    assert passes(operator) == ["node1"]


def test_the_gate_waits_for_both_daemonsets_of_a_release(operator):
    operator.install("autoTrust.controlPlane=setup", wait=False)
    holds(operator, "hangup setup")
    operator.helm("rollback", "hangup")
    assert passes(operator) == ["node1"]


def test_after_an_uninstall_the_last_session_is_listed_and_can_be_killed(lab, operator):
    shell = Shell(lab)
    operator.helm("uninstall", "hangup")
    eventually(lambda: not operator.protected())
    assert status(operator).returncode == 1
    (session,) = operator.ask("sessions")["sessions"]
    assert [it["id"] for it in operator.ask("kill", "--all")["killed"]] == [session["id"]]
    assert shell.failure()[0] == 255
    eventually(lambda: not operator.pods())
