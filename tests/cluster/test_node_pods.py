"""A healthy node is left alone, and the directories of pods that are gone are cleared."""

import json
import shlex
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import concurrently, eventually
from support.node import outcomes, own_node, pod, pod_with_volumes

PODS = "--checks=pods"
SECRET = "volumes/kubernetes.io~secret/s"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    manifests = tmp_path_factory.mktemp("static")
    (manifests / "static.json").write_text(json.dumps(pod("static")))
    yield from own_node(LAB_KUBELET_CONFIG=f"staticPodPath: {manifests}")


def test_a_healthy_node_has_no_findings(node):
    waiting = pod_with_volumes("waiting")
    waiting["spec"]["volumes"][1]["configMap"]["name"] = "missing"
    node.apply(waiting, pod("completed", {"command": ["true"]}, restartPolicy="Never"))
    node.start(pod_with_volumes("ordinary"), pod("host", hostNetwork=True))
    phases = {"completed": "Succeeded", "waiting": "Pending", "static-node1": "Running"}
    eventually(
        lambda: {name: one["status"]["phase"] for name, one in node.pods().items()},
        lambda now: phases.items() <= now.items(),
    )
    eventually(node.leases, lambda leases: len(leases) == 3, what="the completed pod to give up its address")
    assert node.mounts(node.pods()["waiting"]["metadata"]["uid"]), "a pod with a secret and no sandbox"
    shell = node.lab.start_kubectl("exec", "box", "--", "sh", "-c", "echo up; exec sleep 600")
    assert shell.stdout.readline() == b"up\n"

    assert node.run("audit", min_age="0") == {
        "version": 1,
        "findings": [],
        "pools": [{"network": "lab", "subnet": "10.251.0.0/24", "leases": 3, "addresses": 253}],
        "unknown": [],
        "exit": 0,
    }
    node.lab.kubectl("exec", "box", "--", "sh", "-c", "kill $(ps | awk '/sleep 60[0]$/ {print $1}')")


def test_another_nodes_pod_list_is_no_proof(node):
    node.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})
    report = node.run("audit", PODS, "--node-name=other", "--kubeconfig", node.lab.kubeconfig, min_age="0")
    assert report["findings"] == [] and "not this machine" in report["unknown"][0]["reason"]


def test_an_unprivileged_listener_is_not_taken_for_the_kubelet(node):
    lab, port, folder = node.lab, 10999, "/run/impostor"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [f"{folder}/ran"]}
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{port}"}}],
        "users": [{"name": "u", "user": {"exec": plugin | {"interactiveMode": "Never"}}}],
    }
    lab.node("mkdir", "-m755", folder)
    lab.path("node", f"{folder}/kubeconfig").write_text(json.dumps(kubeconfig))
    script = (
        "import socket; open('/proc/self/comm', 'w').write('kubelet')\n"
        f"server = socket.create_server(('127.0.0.1', {port}))\n"
        "while True: server.accept()[0].close()"
    )
    nobody = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
    lab.spawn(
        "node", "impostor", *nobody, "/usr/bin/python3", "-c", script, f"--kubeconfig={folder}/kubeconfig"
    )
    try:
        eventually(lambda: lab.node("ss", "-Hltn", f"sport = :{port}").stdout, what="the impostor to listen")
        report = node.run("audit", PODS, f"--kubelet-port={port}")
    finally:
        lab.kill("impostor")
    assert not lab.path("node", f"{folder}/ran").exists()
    assert "neither the kubelet's kubeconfig" in report["unknown"][0]["reason"]


@pytest.mark.full
def test_reclaiming_while_pods_start_and_stop_harms_none(node, report):
    total, wave = 50, 10
    done = threading.Event()

    def reclaim_in_a_loop():
        reports = []
        while not done.is_set():
            reports.append(node.run("reclaim", "--apply", min_age="0"))
        return reports

    def address_seen_by(name):
        script = "cat /s/k /key /c/k /conf; ping -c1 -W20 10.251.0.1 >/dev/null && ip -4 -o address show eth0"
        output = node.lab.kubectl("exec", name, "--", "sh", "-c", script).stdout
        assert output.startswith("secretsecretconfigconfig")
        return output.split("inet ")[1].partition("/")[0]

    with ThreadPoolExecutor() as pool:
        loop = pool.submit(reclaim_in_a_loop)
        try:
            leaving = []
            for first in range(0, total, wave):
                names = [f"churn-{number}" for number in range(first, first + wave)]
                node.start(*map(pod_with_volumes, names))
                alive = leaving + names
                addresses = concurrently(address_seen_by, alive)
                assert len(set(addresses)) == len(alive)
                for name, status in ((name, node.pods()[name]["status"]) for name in alive):
                    assert status["podIP"] == addresses[alive.index(name)]
                    assert status["containerStatuses"][0]["restartCount"] == 0
                if leaving:
                    node.lab.kubectl("delete", "pod", *leaving, "--wait=false")
                leaving = names
            node.lab.kubectl("delete", "pod", *leaving)
        finally:
            done.set()
    reports = loop.result()

    events = node.lab.kubectl("get", "events", "--no-headers").stdout.splitlines()
    troubles = "FailedCreatePodSandBox", "SandboxChanged", "FailedKillPod"
    assert [event for event in events if "churn-" in event and any(word in event for word in troubles)] == []
    decided = [one for one in reports if not one["unknown"]]
    assert len(decided) > len(reports) / 2
    seen = Counter(f"{one['kind']} {one['outcome']}" for each in reports for one in each["findings"])
    assert not [name for name in seen if name.endswith("failed")], reports
    report(f"node reclaim: {len(reports)} runs at --min-age 0 while {total} pods came and went: {dict(seen)}")


def test_directories_that_the_kubelet_cannot_clear(node):
    lab = node.lab
    names = ["hidden", "busy", "planted"]
    node.start(*map(pod_with_volumes, names))
    hidden, busy, planted = (
        f"/var/lib/kubelet/pods/{node.pods()[name]['metadata']['uid']}" for name in names
    )
    command = (lab.proc("kubelet") / "cmdline").read_text().rstrip("\0").split("\0")
    lab.kill("kubelet")
    lab.kubectl("delete", "pod", *names, "--force")

    lab.spawn("node", "holder", "sh", "-c", f"cd {busy}/{SECRET}; exec sleep 1000")
    precious = [f"{planted}/extra", f"{planted}/volumes/kubernetes.io~csi/pv/mount"]
    for path in precious:
        lab.node("sh", "-c", f"mkdir -p {path} && mount -t tmpfs tmpfs {path} && echo keep >{path}/data")
    lab.node("ln", "-s", precious[0], f"{planted}/volumes/kubernetes.io~configmap/c/link")
    # A containerised kubelet whose directory is bound without the mounts below it.
    script = (
        "mount --make-rslave / && mkdir /run/k && mount --bind /var/lib/kubelet /run/k && "
        f"mount --move /run/k /var/lib/kubelet && exec {shlex.join(command)}"
    )
    lab.spawn("node", "kubelet", "unshare", "-m", "--propagation=unchanged", "sh", "-c", script)

    found = {
        one["subject"]: "\n".join(one["evidence"]) for one in node.find("orphaned_directory", PODS, count=3)
    }
    assert f"{SECRET} is mounted (tmpfs), hidden from the kubelet's mount namespace" in found[hidden]
    assert f"busy: held by pid {lab.pid('holder')} (sleep)" in found[busy]
    assert lab.path("node", f"{hidden}/{SECRET}/k").read_text() == "secret"

    after = {one["subject"]: one for one in node.reclaim("orphaned_directory", PODS)}
    assert after[hidden]["outcome"] == "reclaimed", after
    assert f"{SECRET} is busy" in after[busy]["reason"]
    assert "persistent volume" in after[planted]["reason"] and "extra" in after[planted]["reason"]
    assert node.mounts(planted) == precious
    assert [lab.path("node", f"{path}/data").read_text() for path in precious] == ["keep\n"] * 2

    lab.kill("holder")
    [again] = [one for one in node.reclaim("orphaned_directory", PODS) if one["subject"] == busy]
    assert outcomes([again]) == ["reclaimed"]
    for path in hidden, busy:
        eventually(
            lambda path=path: not lab.path("node", path).exists(), what=f"the kubelet to remove {path}"
        )
    lab.kill("kubelet")
    lab.start("kubelet")
