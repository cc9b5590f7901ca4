"""No rollout hurts a node: three workers, from the last release to the removal. The tests run in order."""

import json
import os
import time
from functools import partial
from pathlib import Path

import pytest

from support import Lab, eventually
from support.chart import Operator, manual
from support.clients import SPDY
from support.forward import PortForward, listen_in_pod
from support.ops import Installed, Shell
from support.runs import Run, Terminal

pytestmark = pytest.mark.full

BOXES = {"node1": "box", "node2": "box2", "node3": "box3"}
DOWNLOAD_SECONDS = 600
# Over twice the time in which a pod that fails its probes is deleted.
WATCH_SECONDS = 35
CANNOT_SERVE = "extraArgs={--tls-cert=/var/lib/kubelet/pki/absent.pem}"
CRASHES = "extraArgs={--upstream=127.0.0.1:9}"
IS_REFUSED = "trust=setup"


class Work:
    """A slow download, a shell, a port-forward and a followed log, on the first node."""

    def __init__(self, lab, seconds=DOWNLOAD_SECONDS):
        self.lab, self.seconds, self.round = lab, seconds, 0
        script = f"for i in $(seq {seconds}); do seq ${{i}}000 ${{i}}999; sleep 1; done"
        self.download = Run(lab.start_kubectl("exec", "box", "--", "sh", "-c", script)).expect()
        shell = ["exec", "-it", "box", "--", "sh", "-c", "echo ready; exec sh"]
        self.shell = Terminal(partial(lab.start_kubectl, *shell)).expect(b"ready")
        self.forward = PortForward(lab, SPDY, "box", 7000)
        self.connection = self.forward.connect()
        self.log = Run(lab.start_kubectl("logs", "-f", "box"))
        self.goes_on()

    def goes_on(self):
        self.round += 1
        word = f"{id(self)}-{self.round}-".encode()
        self.shell.send(b"echo " + word + b"$((6*7)) | tee /proc/1/fd/1\n")
        self.shell.expect(word + b"42")
        self.log.expect(word + b"42")
        self.connection.sendall(b"x")
        assert self.connection.recv(1) == b"x" and self.download.process.poll() in (None, 0)

    def finish(self):
        assert self.download.finish(self.seconds + 300) == 0, self.download
        assert self.download.out.split() == [b"%d" % it for it in range(1000, self.seconds * 1000 + 1000)]
        self.goes_on()
        self.shell.send(b"exit 3\n")
        assert self.shell.finish() == 3 and b"hangup:" not in self.shell.out + self.log.out
        self.connection.close()
        for run in (self.forward, self.log):
            run.process.kill()


@pytest.fixture(scope="module")
def last_release():
    binary = Path(os.environ.get("HANGUP_RELEASED_BIN", "absent"))
    if not binary.with_name("deploy").exists():
        pytest.skip("HANGUP_RELEASED_BIN does not name what tests/last-release builds")
    return binary


@pytest.fixture(scope="module")
def lab(last_release):
    with Lab(LAB_KUBEADM="1") as lab:
        yield lab


@pytest.fixture(scope="module")
def operator(lab, static_binary, last_release):
    """Has installed the last release."""
    operator = Operator(lab, static_binary)
    for host in ("node2", "node3"):
        lab.join()
        operator.relay_registry(host)
    release = last_release.with_name("deploy") / "release"
    operator.type('RELEASE_BINARY=$1 "$2" --push "$REPOSITORY" last', last_release, release)
    operator.type("helm install hangup last/*.tgz -n kube-system --set trust=auto,drainSeconds=0 --wait")
    listen_in_pod(lab, "box", 7000, "cat")
    lab.drop_connections()
    return operator


@pytest.fixture(scope="module")
def works():
    """All that has been opened so far. Each lasts until the final test."""
    return []


def staying(operator, node=""):
    return {
        pod["metadata"]["name"]: pod
        for pod in operator.pods(node)
        if "deletionTimestamp" not in pod["metadata"]
    }


def exec_everywhere(lab):
    for box in BOXES.values():
        assert lab.kubectl("exec", box, "--", "echo", "hi").stdout == "hi\n"


def stops_at_its_first_node(lab, operator, values):
    good = staying(operator)
    operator.helm("upgrade", "hangup", operator.chart, "--reset-then-reuse-values", f"--set={values}")

    def has_run(pods):
        states = [
            it for name in pods.keys() - good for it in pods[name]["status"].get("containerStatuses", [])
        ]
        return any(it.get("containerID") for it in states)

    eventually(lambda: staying(operator), has_run, within=120)
    end = time.monotonic() + WATCH_SECONDS
    while time.monotonic() < end:
        exec_everywhere(lab)
        pods = staying(operator)
        assert good.keys() <= pods.keys() and len(pods) == len(good) + 1
        time.sleep(3)
    for name in good:
        assert pods[name]["status"]["containerStatuses"] == good[name]["status"]["containerStatuses"]
    assert operator.protected() == set(BOXES)
    assert operator.kubectl("hangup", "status", "--wait", "--timeout=1s", check=False).returncode == 1
    operator.type(manual("Roll back")[0])
    assert staying(operator).keys() == good.keys()


def cuts_nothing(lab, operator, works, commands):
    before = staying(operator).keys()
    works.append(Work(lab))
    operator.type(commands)
    eventually(lambda: not staying(operator).keys() & before, what="the old pods to be deleted")
    eventually(lambda: len(operator.pods("node1")), (len(works) + 1).__eq__, what="one pod for each work")
    for work in works:
        work.goes_on()
    exec_everywhere(lab)


def upgrade(*flags):
    first, rest = manual("Upgrade")[0].split("\n", 1)
    return " ".join([first, *flags]) + "\n" + rest


def shows(lab, operator, works):
    def counts():
        metrics, listed = Installed(lab).metrics(), operator.ask("sessions")["sessions"]
        old = [it["kind"] for it in listed if it["process_draining"]]
        forwards = [old.count("portforward"), metrics("hangup_sessions", kind="portforward")]
        return [*forwards, metrics("hangup_draining_sessions") - len(old)]

    eventually(counts, [len(works), len(works), 0].__eq__)


def test_a_release_that_cannot_serve_displaces_no_pod_of_the_last_release(lab, operator):
    stops_at_its_first_node(lab, operator, CANNOT_SERVE)


def test_the_upgrade_from_the_last_release_cuts_nothing(lab, operator, works):
    cuts_nothing(lab, operator, works, upgrade())
    shows(lab, operator, works)
    assert Installed(lab).metrics()("hangup_draining") == 0


def test_a_rollback_to_the_last_release_cuts_nothing(lab, operator, works):
    cuts_nothing(lab, operator, works, manual("Roll back")[0])


def test_an_upgrade_with_default_values_cuts_nothing(lab, operator, works):
    operator.type(upgrade("--reset-values", "--set=trust=auto").replace("--reset-then-reuse-values", ""))
    cuts_nothing(lab, operator, works, upgrade("--set=podLabels.round=two"))
    shows(lab, operator, works)


def test_a_rollback_with_default_values_cuts_nothing(lab, operator, works):
    cuts_nothing(lab, operator, works, manual("Roll back")[0])
    shows(lab, operator, works)
    for pod in operator.pods("node1"):
        if pod["spec"]["containers"][0]["image"] in json.dumps(staying(operator)):
            log = lab.kubectl("-n", "kube-system", "logs", pod["metadata"]["name"]).stdout
            assert "the redirect is on" in log and "the redirect is off" not in log


@pytest.mark.parametrize("values", [CANNOT_SERVE, CRASHES, IS_REFUSED])
def test_a_bad_release_displaces_no_good_pod(lab, operator, values):
    stops_at_its_first_node(lab, operator, values)


def test_the_pod_sees_no_other_pods_volumes(lab, operator):
    def serving():
        processes = lab.path("node2", "/proc").glob("[0-9]*")
        return [it for it in processes if (it / "cmdline").read_bytes().startswith(b"hangup\0serve")]

    eventually(lambda: len(operator.pods("node2")) == 1)
    (folder,) = (it / "root/var/lib/kubelet" for it in serving())
    assert (folder / "config.yaml").exists() and os.listdir(lab.path("node2", "/var/lib/kubelet/pods"))
    assert not os.listdir(folder / "pods")


def test_one_label_takes_a_node_out_and_its_drain_outlasts_a_restart_of_the_kubelet(lab, operator):
    shell = Shell(lab, "box2")
    operator.type(manual("Choose the nodes")[0].replace("NODE", "node2"))
    eventually(operator.protected, {"node1", "node3"}.__eq__)
    lab.kill("kubelet2", "TERM")
    lab.start("kubelet2")
    time.sleep(10)
    assert shell.answers() and shell.finish() == 0
    eventually(lambda: not operator.pods("node2"))
    exec_everywhere(lab)
    lab.kubectl("label", "node", "node2", "hangup/disabled-")
    eventually(operator.protected, set(BOXES).__eq__)


def test_a_node_that_cannot_run_the_image_gets_no_pod(lab, operator):
    usual = json.loads(lab.kubectl("get", "node", "node1", "-o", "json").stdout)["metadata"]["labels"]
    others = {
        "fargate": {"eks.amazonaws.com/compute-type": "fargate"},
        "virtual": {"type": "virtual-kubelet"},
        "mainframe": {"kubernetes.io/arch": "s390x"},
        "windows": {"kubernetes.io/os": "windows"},
        "usual": {},
    }
    labels = {name: value for name, value in usual.items() if not name.startswith("beta.")}
    for name, own in others.items():
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels | own}}
        lab.kubectl("create", "-f", "-", input=json.dumps(node))
    try:
        eventually(lambda: '["usual"]' in json.dumps(operator.pods()))
        assert len(staying(operator)) == len(BOXES) + 1
    finally:
        lab.kubectl("delete", "node", *others)


def test_a_surge_evicts_nothing_from_a_full_node(lab, operator):
    node = json.loads(lab.kubectl("get", "node", "node3", "-o", "json").stdout)
    # All but what the pod of hangup has asked for.
    rest = {"requests": {"cpu": f"{int(node['status']['allocatable']['cpu']) * 1000 - 20}m"}}
    container = {"name": "main", "image": "localhost/busybox:lab", "resources": rest}
    spec = {"nodeName": "node3", "terminationGracePeriodSeconds": 1, "containers": [container]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "large"}, "spec": spec}
    lab.kubectl("create", "-f", "-", input=json.dumps(pod))
    lab.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/large")
    operator.install("podLabels.round=three", "maxSurge=3", wait=False)
    eventually(lambda: "preemptionPolicy=Never" in json.dumps(operator.pods()))
    assert lab.kubectl("exec", "large", "--", "echo", "hi").stdout == "hi\n"
    assert "node3" in operator.protected()
    lab.kubectl("delete", "pod", "large")
    operator.kubectl("hangup", "status", "--wait")


def test_a_removal_cuts_nothing_and_every_download_is_whole(lab, operator, works, report):
    works.append(Work(lab, seconds=30))
    operator.type(manual("Remove")[0])
    eventually(lambda: not staying(operator) and not operator.protected())
    shows(lab, operator, works)
    for work in works:
        work.finish()
    eventually(lambda: not operator.pods())
    exec_everywhere(lab)
    report(f"upgrades, rollbacks and a removal: none of {len(works) * 4} long sessions was cut")
