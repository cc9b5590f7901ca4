"""Who had a session and why it ended, on two nodes with the chart. The tests share one cluster, in order."""

import json
import subprocess
from datetime import UTC, datetime
from functools import partial

import pytest

from support import Lab, eventually
from support.chart import Operator
from support.lab import CONTROL_IP
from support.ops import Installed, Shell, exec_works
from support.runs import Run, Terminal

pytestmark = pytest.mark.full

BOTH = {"node1", "node2"}
POLICY = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]}
SECRET = "c2VjcmV0"
# The lab has no kube-proxy, and so no address for the `kubernetes` Service.
APISERVER = {"KUBERNETES_SERVICE_HOST": CONTROL_IP, "KUBERNETES_SERVICE_PORT": "6443"}


@pytest.fixture(scope="module")
def audit_log(tmp_path_factory):
    return tmp_path_factory.mktemp("apiserver") / "audit.log"


@pytest.fixture(scope="module")
def lab(audit_log):
    (policy := audit_log.with_name("policy.json")).write_text(json.dumps(POLICY))
    flags = f"--audit-policy-file={policy} --audit-log-path={audit_log}"
    with Lab(LAB_KUBEADM="1", LAB_APISERVER_FLAGS=flags) as lab:
        yield lab


@pytest.fixture(scope="module")
def operator(lab, static_binary):
    operator = Operator(lab, static_binary, "clusterrole-aggregation")
    authority = f"--from-file=ca.crt={lab.pki}/ca.crt"
    lab.kubectl("-n", "kube-system", "create", "configmap", "kube-root-ca.crt", authority)
    lab.kubectl("create", "rolebinding", "editors", "--clusterrole=edit", "--user=ann", "--user=job")
    lab.kubectl("create", "rolebinding", "viewers", "--clusterrole=view", "--user=viewer")
    lab.join()
    operator.relay_registry("node2")
    variables = json.dumps([{"name": name, "value": value} for name, value in APISERVER.items()])
    operator.helm("install", "hangup", operator.chart, "--set=trust=auto", f"--set-json=extraEnv={variables}")
    eventually(operator.protected, BOTH.__eq__, within=180)
    return operator


def shell_of_ann(lab, pod):
    words = ["--as=ann", "exec", "-it", pod, "--", "sh", "-c", f"echo ready; exec sh -s {SECRET}"]
    return Terminal(partial(lab.start_kubectl, *words)).expect(b"ready")


def dump_of_job(lab, pod, protocol="websocket"):
    words = ["--as=job", "exec", "-i", pod, "--", "sh", "-c", f"echo ready; exec cat # {SECRET}"]
    return Run(lab.start_kubectl(*words, protocol=protocol, stdin=subprocess.PIPE)).expect(b"ready")


def crash(lab, host):
    pid = lab.script(host, "pgrep", "-f", "^hangup serve").stdout
    lab.script(host, "kill", "-KILL", int(pid))


def events(lab, pod):
    """What hangup has said of a pod, as a user who may only view its namespace reads it."""
    listing = lab.kubectl("--as=viewer", "events", f"--for=pod/{pod}", "-o", "json").stdout
    items = json.loads(listing or "{}").get("items") or []
    assert SECRET not in listing
    return [(it["reason"], it["message"]) for it in items if it["source"].get("component") == "hangup"]


def causes(operator, pod, *flags):
    return [it["cause"] for it in operator.ask("history", "--pod", pod, *flags)["sessions"]]


def test_one_command_names_each_user_and_cause_after_an_upgrade_and_a_crash(lab, operator, audit_log):
    began = datetime.now(UTC)
    shell, dump = shell_of_ann(lab, "box"), dump_of_job(lab, "box")
    (killed,) = (it["id"] for it in operator.ask("sessions")["sessions"] if it["tty"])
    operator.kubectl("hangup", "kill", killed, "--reason", "left open overnight")
    assert shell.finish() == 255 and b"operator: left open overnight" in shell.out

    # The dump ends in the old pod, while the new one also writes.
    old = {pod["metadata"]["name"] for pod in operator.pods()}
    operator.install("podAnnotations.release=next", "maxSurge=2", wait=False)
    eventually(lambda: operator.status()["node1"].get("draining_processes"), within=180)
    assert lab.kubectl("exec", "box", "--", "sh", "-c", "exit 3", check=False).returncode == 3
    assert dump.feed(b"").finish() == 0
    eventually(lambda: not old & {pod["metadata"]["name"] for pod in operator.pods()}, within=180)
    eventually(operator.protected, BOTH.__eq__)

    lost = dump_of_job(lab, "box2", "spdy")
    eventually(lambda: causes(operator, "box2"), ["open"].__eq__)
    crash(lab, "node2")
    crashed = datetime.now(UTC)
    assert lost.finish() != 0
    eventually(operator.protected, BOTH.__eq__, within=180)

    table = operator.kubectl("hangup", "history", "--apiserver-audit", audit_log).stdout
    print(table)
    found = operator.ask("history", "--apiserver-audit", audit_log)["sessions"]
    assert [(it["node"], it["users"], it["cause"], it["exit_code"]) for it in found] == [
        ("node1", [{"user": "admin", "as": "ann"}], "killed", 255),
        ("node1", [{"user": "admin", "as": "job"}], "completed", 0),
        ("node1", [{"user": "admin", "as": None}], "completed", 3),
        ("node2", [{"user": "admin", "as": "job"}], "crashed", None),
    ]
    for session, row in zip(found, table.splitlines()[1:], strict=True):
        start, end = (datetime.fromisoformat(session[name]) for name in ("start", "end"))
        assert began < start <= end < crashed
        assert row.split()[0] == session["node"] and f"{start:%FT%TZ}  {end:%FT%TZ}" in row
        assert session["users"][0]["user"] in row and session["explanation"] in row
    killer = "admin" if lab.minor >= 28 else "kubectl hangup"
    assert f"left open overnight (by {killer})" in table

    def picked(*flags):
        return [it["id"] for it in operator.ask("history", *flags)["sessions"]]

    ids = [it["id"] for it in found]
    assert picked("--at", found[2]["start"]) == ids[1:3] and picked("--since", found[2]["end"]) == ids[1:]
    assert picked("--node", "node2") == ids[3:] and picked("-n", "kube-public") == []
    on_node = lab.node2(operator.bin / "hangup", "history", "-n", "default", "-o", "wide").stdout
    assert on_node.splitlines()[1].split()[:2] == ["node2", str(ids[3])]


def test_a_viewer_learns_from_events_why_an_exec_ended(lab, operator):
    (killed,) = eventually(lambda: events(lab, "box"))
    assert killed[0] == "SessionKilled" and "operator: left open overnight" in killed[1]
    assert [reason for reason, _ in eventually(lambda: events(lab, "box2"))] == ["SessionCrashed"]
    assert "left open overnight" in lab.kubectl("--as=viewer", "events").stdout


def test_a_deleted_pod_a_sigkill_and_a_missing_command_are_told_apart(lab, operator, audit_log):
    lab.pod("doomed")
    for command in (["sh", "-c", "kill -9 $$"], [SECRET], [f"/{SECRET}"], ["/tmp"]):
        assert lab.kubectl("exec", "doomed", "--", *command, check=False).returncode != 0
    left = dump_of_job(lab, "doomed", "spdy")
    eventually(lambda: len(events(lab, "doomed")) == 4)
    # A deletion within a second of a SIGKILL is taken for its cause.
    killed_at = datetime.fromisoformat(operator.ask("history", "--pod", "doomed")["sessions"][0]["end"])
    eventually(lambda: (datetime.now(UTC) - killed_at).total_seconds() > 2)
    lab.kubectl("--as=ann", "delete", "pod", "doomed")
    assert left.finish() == 137

    expected = ["sigkill", "command_not_found", "command_not_found", "runtime_error", "pod_deleted"]
    eventually(lambda: causes(operator, "doomed", "--apiserver-audit", audit_log), expected.__eq__)
    counted = partial(Installed(lab).metrics(), "hangup_abnormal_ends_total", namespace="default")
    assert (counted(reason="sigkill"), counted(reason="command_not_found"), counted()) == (2, 2, 5)
    files = lab.path("node", "/var/log/hangup/history").iterdir()
    assert not [file for file in files if SECRET in file.read_text() or file.stat().st_mode & 0o77]


def test_a_client_that_leaves_its_command_behind_is_counted_by_namespace(lab, operator):
    def counted():
        metrics = Installed(lab).metrics()
        return metrics("hangup_abnormal_ends_total", namespace="default")

    lab.pod("leaky")
    before = counted()
    assert lab.kubectl("exec", "leaky", "--", "false", check=False).returncode == 1
    words = ["exec", "leaky", "--", "sh", "-c", "echo ready; exec sleep 600"]
    Run(lab.start_kubectl(*words, protocol="spdy")).expect(b"ready").process.kill()
    ((reason, _),) = eventually(lambda: events(lab, "leaky"), within=180)
    assert reason in ("SessionClientClosed", "SessionClientLost", "SessionHalfCloseTimeout")
    assert counted() == before + 1


def test_the_token_can_only_create_events(lab, operator):
    def rights(account):
        listing = lab.kubectl("auth", "can-i", "--list", f"--as=system:serviceaccount:kube-system:{account}")
        return {" ".join(line.split()) for line in listing.stdout.splitlines()}

    assert rights("hangup") - rights("nobody") == {"events [] [] [create]"}


def failed_events(lab):
    try:
        return Installed(lab).metrics()("hangup_events_total", outcome="failed")
    except OSError:
        return 0


def test_a_silent_apiserver_does_not_keep_hangup_from_starting(lab, operator):
    lab.pod("unlucky")
    lost = dump_of_job(lab, "unlucky")
    eventually(lambda: causes(operator, "unlucky"), ["open"].__eq__)
    lab.signal("apiserver", "STOP")
    try:
        crash(lab, "node")
        # Only the restarted process has an Event to send.
        eventually(lambda: failed_events(lab), within=180)
    finally:
        lab.signal("apiserver", "CONT")
    assert lost.finish() != 0
    eventually(operator.protected, BOTH.__eq__, within=180)
    assert causes(operator, "unlucky") == ["crashed"]


def test_an_apiserver_that_refuses_events_costs_no_session_anything(lab, operator):
    before, shell = failed_events(lab), Shell(lab)
    lab.kubectl("delete", "clusterrolebinding", "hangup-kube-system")
    assert lab.kubectl("exec", "box", "--", "sh", "-c", "kill -9 $$", check=False).returncode == 137
    eventually(lambda: failed_events(lab) > before)
    assert shell.answers() and shell.finish() == 0 and exec_works(lab)
    assert causes(operator, "box").count("sigkill") == 1
