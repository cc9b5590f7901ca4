"""`helm install` on stock kubeadm workers, and `kubectl hangup`. The tests share one cluster, in order."""

import base64
import json
import os
import re
import subprocess
import tarfile
import textwrap
import time
from functools import partial
from types import SimpleNamespace

import pytest

from support import Lab, concurrently, eventually
from support.chart import Operator, manual
from support.direct import KUBELET_PORT, Caller
from support.ops import ExecLoop, Installed, Shell, audit_lines
from support.pki import CA, issue
from support.runs import Terminal
from test_identity import ALLOWED, TRANSPORTS, ask, make_callers

CA_FILE = "/etc/kubernetes/pki/ca.crt"
BOTH = {"node1", "node2"}


@pytest.fixture(scope="module")
def lab():
    with Lab(LAB_KUBEADM="1") as lab:
        yield lab


def answers(lab, callers):
    cases = [(name, transport) for name in callers for transport in TRANSPORTS]
    replies = concurrently(
        lambda case: ask(lab, callers[case[0]][1], KUBELET_PORT, case[1]), cases, at_once=4
    )
    return dict(zip(cases, replies, strict=True))


def files(lab, host):
    """What the node keeps in the folders that the pod may write to, or that `setup` would."""
    folders = (lab.path(host, folder) for folder in ("/etc/kubernetes", "/var/lib/hangup"))
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mode, path.stat().st_uid) for path in paths}


@pytest.fixture(scope="module")
def stock(lab, tmp_path_factory):
    """The first node before hangup."""
    callers = make_callers(lab, tmp_path_factory.mktemp("pki"), anonymous=401)
    return SimpleNamespace(
        callers=callers,
        answers=answers(lab, callers),
        files=files(lab, "node"),
        kubelet=lab.pid("kubelet"),
        shell=Shell(lab),
    )


@pytest.fixture(scope="module")
def operator(lab, stock, static_binary, report):
    """Installs hangup on one node. The second joins afterwards."""
    operator, started = Operator(lab, static_binary), time.monotonic()
    assert re.search(r"(?m)^node1 +yes ", operator.type(manual("Install")[1]).stdout)
    report(f"helm install --wait on a stock worker: {time.monotonic() - started:.0f} s")
    lab.join()
    operator.relay_registry("node2")
    eventually(operator.protected, BOTH.__eq__)
    return operator


def test_helm_install_alone_puts_an_exec_through_hangup(lab, stock, operator):
    before = Installed(lab).opened(kind="exec")
    assert lab.kubectl("exec", "box", "--", "echo", "hi").stdout == "hi\n"
    assert Installed(lab).opened(kind="exec") == before + 1
    assert lab.pid("kubelet") == stock.kubelet and lab.running("kubelet") and stock.shell.answers()
    assert not [path for path, (text, *_) in files(lab, "node").items() if b"PRIVATE KEY" in text]

    header, *rows = (line.split() for line in operator.kubectl("hangup", "status").stdout.splitlines())
    assert header[:6] == ["NODE", "PROTECTED", "VERSION", "GUARD", "MODE", "SESSIONS"]
    version = operator.kubectl("hangup", "--version").stdout.split()[-1]
    assert [row[:6] for row in rows] == [
        [it, "yes", version, "takeover", "enforce", "0"] for it in sorted(BOTH)
    ]
    assert operator.kubectl("hangup", "doctor").stdout.endswith("Nodes examined: 2. With a failure: 0.\n")


def test_the_image_holds_only_the_binary_and_every_file_has_a_checksum(operator):
    files = operator.chart.parent
    checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=files, text=True)
    assert checked.count(": OK") == len(list(files.iterdir())) - 1 == 3
    with tarfile.open(*files.glob("*-image-*.tar")) as image:
        ((layer,),) = (it["Layers"] for it in json.load(image.extractfile("manifest.json")))
        with tarfile.open(fileobj=image.extractfile(layer)) as contents:
            names = {member.name for member in contents if member.isfile()}
    assert names == {
        "usr/local/bin/hangup",
        *(f"usr/share/doc/hangup/{it}" for it in ("LICENSE", "NOTICE.glibc")),
    }
    assert "LESSER GENERAL PUBLIC" in (operator.home / ".local/share/doc/hangup/NOTICE.glibc").read_text()
    assert {"hangup-serve.1", "kubectl-hangup.1"} <= set(os.listdir(operator.home / ".local/share/man/man1"))


@pytest.mark.full
def test_every_caller_gets_the_answer_that_it_got_before(lab, stock, operator):
    assert not [case for case, (status, _) in stock.answers.items() if status != stock.callers[case[0]][0]]
    before = Installed(lab).metrics()("hangup_requests_total")
    assert answers(lab, stock.callers) == stock.answers
    assert Installed(lab).metrics()("hangup_requests_total") >= before + len(stock.answers)


def test_the_plugin_lists_and_kills_a_session_on_each_node(lab, operator):
    first, spared, second = Shell(lab), Shell(lab), Shell(lab, "box2")
    listed = operator.ask("sessions", "-A")["sessions"]
    assert [(it["node"], it["pod"]) for it in listed] == [("node1", "box")] * 2 + [("node2", "box2")]
    assert not [session for session in listed if "command" in session]
    assert operator.ask("sessions", "-n", "kube-system")["sessions"] == []
    table = operator.kubectl("hangup", "sessions", "--node", "node2", "--show-command").stdout.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in table] == [("NODE", "COMMAND"), ("node2", "cat")]

    killed = operator.ask("kill", listed[0]["id"], listed[2]["id"])["killed"]
    assert [(it["node"], it["id"]) for it in killed] == [(it["node"], it["id"]) for it in listed[::2]]
    for shell in (first, second):
        status, message = shell.failure()
        assert status == 255 and "killed by the node's operator" in message
    assert spared.answers()
    again = operator.kubectl("hangup", "kill", listed[0]["id"], check=False)
    assert again.returncode == 1 and "found no session" in again.stderr
    ungranted = operator.kubectl("hangup", "kill", "--pod", "box", "--hang-up")
    assert ungranted.stdout == f"killed {listed[1]['id']} on node1\n" and spared.failure()[0] == 255
    assert re.fullmatch(r"hangup: session \d+ on node1: its command may run on: .*\n", ungranted.stderr)


def test_the_plugin_kills_all_within_its_selectors_and_never_its_own_exec(lab, operator):
    def nodes_of_killed(*selectors):
        return [it["node"] for it in operator.ask("kill", "--all", *selectors)["killed"]]

    shells = [Shell(lab), Shell(lab), Shell(lab, "box2")]
    (pod,) = (it["metadata"]["name"] for it in operator.pods("node1"))
    other = lab.start_kubectl("-n", "kube-system", "exec", pod, "--", "hangup", "sessions", "--watch")
    assert other.stdout.readline()
    assert nodes_of_killed("-n", "kube-public") == []
    assert nodes_of_killed("--node", "node1") == ["node1"] * 2
    assert shells[2].answers() and other.poll() is None
    assert nodes_of_killed("-A") == ["node1", "node2"]
    assert [shell.failure()[0] for shell in shells] + [other.wait(60)] == [255] * 4


def test_only_the_asking_exec_is_left_out_and_it_is_audited(lab, operator):
    (pod,) = (it["metadata"]["name"] for it in operator.pods("node1"))
    other = lab.start_kubectl("-n", "kube-system", "exec", pod, "--", "hangup", "sessions", "--watch")
    assert other.stdout.readline()

    def audited():
        log = lab.kubectl("-n", "kube-system", "logs", pod).stdout
        return sum(line["pod"] == pod for line in audit_lines(log, "open"))

    before = audited()
    (session,) = operator.ask("sessions", "-A", "--show-command")["sessions"]
    assert session["command"] == "hangup sessions --watch"
    eventually(audited, lambda count: count == before + 1)
    operator.ask("kill", session["id"])


@pytest.mark.full
def test_the_plugin_has_kubectls_habits(lab, operator):
    assert operator.kubectl("__complete", "hangup", "status", "--node", "").stdout.split()[:2] == sorted(BOTH)
    denied = operator.kubectl("hangup", "status", "--as", "nobody", check=False)
    assert denied.returncode == 1 and 'User "nobody" cannot list' in denied.stderr
    kubectl = {"KUBECTL_PATH": lab.script("client", lab.version).stdout.strip()}
    watch = lab.popen(operator.bin / "kubectl-hangup", "status", "--watch", "-o", "json", env=kubectl)
    assert [len(json.loads(watch.stdout.readline())["nodes"]) for _ in range(2)] == [2, 2]
    watch.kill()

    wrapped = "\r\n".join(textwrap.wrap(base64.b64encode((lab.pki / "ca.crt").read_bytes()).decode()))
    text = lab.kubeconfig.read_text().replace("current-context: lab", "current-context: elsewhere")
    text = text.replace(f"authority: {lab.pki}/ca.crt", f"authority-data: {json.dumps(wrapped)}")
    (saved := lab.dir / "saved.kubeconfig").write_text(f"\ufeff{text}---\n", newline="\r\n")
    flags = ["--kubeconfig", saved, "--context", "lab"]
    assert len(lab.kubectl("get", "nodes", "-o", "name", *flags).stdout.split()) == 2
    assert len(operator.ask("status", *flags)["nodes"]) == 2


def test_a_node_whose_pod_is_stopped_is_named_and_the_rest_are_shown(lab, operator):
    processes = lab.path("node2", "/proc").glob("[0-9]*")
    (serving,) = (it for it in processes if (it / "cmdline").read_bytes().startswith(b"hangup\0serve"))
    shell = Shell(lab)
    lab.node2("kill", "-STOP", serving.name)
    try:
        status, listing = concurrently(
            lambda word: operator.kubectl("hangup", word, "--request-timeout=7s", check=False),
            ["status", "sessions"],
        )
    finally:
        lab.node2("kill", "-CONT", serving.name)
    for done in (status, listing):
        assert done.returncode == 1 and "node node2" in done.stderr and "node1" not in done.stderr
    rows = [line.split()[:2] for line in status.stdout.splitlines()[1:]]
    assert rows == [["node1", "yes"], ["node2", "unknown"]] and "default/box" in listing.stdout
    assert shell.finish() == 0
    eventually(operator.protected, BOTH.__eq__)


def test_a_change_of_policy_restarts_nothing(lab, operator, pytestconfig, report):
    def containers():
        return [pod["status"]["containerStatuses"][0]["containerID"] for pod in operator.pods()]

    before, spared, cut = containers(), Shell(lab), Shell(lab, "box2")
    rules = [
        {"name": "gentle", "pods": ["box"], "maxAge": "1h"},
        {"name": "brief", "pods": ["box2"], "maxAge": "1s"},
    ]
    upgrade, hurry = manual("Change the policy")
    (values := operator.home / "policy-values.yaml").write_text(json.dumps({"policy": {"rules": rules}}))
    operator.type(upgrade)
    started = time.monotonic()
    if not pytestconfig.getoption("--full"):
        operator.type(hurry)
    cut.client.wait(timeout=120)
    report(f"a change of policy in the chart ended a session after {time.monotonic() - started:.0f} s")
    status, message = cut.failure()
    assert status == 255 and "brief" in message
    eventually(lambda: operator.kubectl("hangup", "sessions").stdout.split()[-1], "gentle".__eq__, within=120)
    assert containers() == before and spared.answers() and spared.finish() == 0

    values.write_text("policy: {rules: []}")
    operator.type(upgrade + hurry)


def test_a_new_cluster_ca_needs_nothing(lab, stock, operator, tmp_path):
    file, new_ca = lab.path("node", CA_FILE), issue(None, "CN=next-ca", [CA])
    caller = Caller(issue(new_ca, ALLOWED).save(tmp_path / "caller"))
    original = stock.files[file][0]

    def through_hangup():
        before = Installed(lab).metrics()("hangup_requests_total")
        status, _ = ask(lab, caller, KUBELET_PORT, "http/1.1")
        return Installed(lab).metrics()("hangup_requests_total") > before and status

    added = new_ca.save(tmp_path / "next").with_suffix(".crt").read_bytes()
    for text, status in ((original + added, 200), (original, 401)):
        file.with_suffix(".new").write_bytes(text)
        file.with_suffix(".new").replace(file)
        eventually(through_hangup, lambda seen, status=status: seen == status, within=20)
    eventually(operator.protected, BOTH.__eq__)


def test_an_upgrade_fails_no_exec_and_passes_a_refused_node(lab, operator, report):
    key = lab.path("node2", CA_FILE).with_suffix(".key")
    key.write_bytes((lab.pki / "ca.key").read_bytes())
    shell = Shell(lab)
    with ExecLoop(lab) as loop:
        operator.install("extraArgs={--observe}", "maxSurge=2", "drainSeconds=0", "hangUp=true", wait=False)
        eventually(lambda: operator.status()["node1"].get("draining_processes"))
        loop.go_on(4)
        assert "open(old)" in operator.kubectl("hangup", "sessions").stdout
        assert shell.answers() and shell.finish() == 0
    assert not loop.failures and operator.rolled_out()
    report(f"helm upgrade with trust=auto: 0 of {loop.passed} execs failed")

    worker, refused = operator.status().values()
    assert worker["protected"] and worker["observes"]
    assert refused["protected"] is False and "ca.key" in refused["why_not"]
    assert lab.path("node2", CA_FILE).read_bytes() == (lab.pki / "ca.crt").read_bytes()
    assert lab.kubectl("exec", "box2", "--", "echo", "hi").stdout == "hi\n"


def test_with_the_grants_a_kill_can_stop_the_command(lab, operator):
    def sleeping(pod):
        return "sleep 777" in lab.kubectl("exec", pod, "--", "ps").stdout

    lab.pod("unprivileged", "securityContext: {runAsUser: 1000}")
    for pod, flags, fate in (("unprivileged", ["--hang-up"], "was stopped"), ("box", [], "may run on")):
        shell = ["exec", "-it", pod, "--", "sh", "-c", "echo ready; sleep 777; true"]
        terminal = Terminal(partial(lab.start_kubectl, *shell)).expect(b"ready")
        assert fate in operator.kubectl("hangup", "kill", "--pod", pod, *flags).stderr
        assert terminal.finish() == 255 and sleeping(pod) == (not flags)


def test_a_control_plane_gets_no_pod(lab, operator):
    lab.kubectl("label", "node", "node2", "node-role.kubernetes.io/control-plane=")
    eventually(lambda: not operator.pods("node2"))
    assert "no hangup pod" in operator.ask("status")["nodes"][1]["why_not"]


@pytest.mark.full
def test_the_same_release_protects_a_control_plane_by_setup(lab, operator):
    lab.kubectl("label", "--overwrite", "node", "node2", "node-role.kubernetes.io/control-plane=")
    operator.install("autoTrust.controlPlane=setup")
    assert "hangup setup" in operator.status()["node2"]["why_not"]
    lab.node2(operator.bin / "hangup", "setup", "--apply")
    lab.kill("kubelet2", "TERM")
    lab.start("kubelet2")
    eventually(operator.protected, BOTH.__eq__)
    assert lab.path("node2", CA_FILE).read_bytes() == (lab.pki / "ca.crt").read_bytes()


@pytest.mark.full
def test_a_terminal_is_warned_before_an_upgrade_cuts_it(lab, operator):
    operator.install("drainSeconds=5")
    assert operator.rolled_out()
    shell = ["exec", "-it", "box", "--", "sh", "-c", "echo ready; exec sh"]
    terminal = Terminal(partial(lab.start_kubectl, *shell)).expect(b"ready")
    operator.type(manual("Upgrade")[0].splitlines()[0] + " --set drainSeconds=0")
    assert terminal.expect(b"hangup:").alive
    assert terminal.finish() == 255 and terminal.out.count(b"hangup:") == 2
    assert operator.rolled_out() and "node1" in operator.protected()


@pytest.mark.full
def test_a_release_that_runs_but_cannot_serve_stops_its_rollout(lab, operator):
    operator.install("extraArgs={--upstream=127.0.0.1:9}", "port=10290", "metrics.port=10291", wait=False)
    assert not operator.rolled_out(within=20)
    states = [it["status"]["containerStatuses"][0] for it in operator.pods("node1")]
    assert sorted((it["ready"], it["restartCount"]) for it in states) == [(False, 0), (True, 0)]
    assert "node1" in operator.protected()
    operator.helm("rollback", "hangup", "--wait")


def test_helm_uninstall_cuts_no_session_and_leaves_the_node_as_it_was(lab, stock, operator):
    assert files(lab, "node") != stock.files
    shell = Shell(lab)
    with ExecLoop(lab) as loop:
        operator.type(manual("Remove")[0])
        eventually(lambda: operator.status()["node1"].get("draining_processes"))
        loop.go_on(4)
        (pod,) = operator.pods("node1")
        assert pod["metadata"]["deletionGracePeriodSeconds"] > 365 * 86400
        assert shell.answers() and shell.finish() == 0
        eventually(lambda: not operator.pods())
        loop.go_on(4)
    assert not loop.failures
    assert files(lab, "node") == stock.files
    assert "hangup" not in lab.node("nft", "list", "tables").stdout
    assert lab.pid("kubelet") == stock.kubelet and stock.shell.answers()
