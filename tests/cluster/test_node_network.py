"""Leases and sandboxes that outlive their pod, made as they arise on real nodes."""

import json

import pytest

from support import concurrently, eventually
from support.hangup import BINARY
from support.node import of_kind, outcomes, own_node, pod

NETWORK = "--checks=network"


@pytest.fixture(scope="module")
def node():
    yield from own_node()


def configure(node, name="lab", **ipam):
    """Rewrites the CNI configuration, which containerd reloads."""
    ipam = {"type": "host-local", "subnet": "10.251.0.0/24"} | ipam
    plugin = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": ipam}
    config = {"cniVersion": "0.4.0", "name": name, "plugins": [plugin]}
    (node.lab.dir / "cni/10-lab.conflist").write_text(json.dumps(config))


def start(node, name):
    """Returns the new pod's address and sandbox."""
    node.start(pod(name))
    address = node.pods()[name]["status"]["podIP"]
    return address, node.leases()[address]


def answers(node, address):
    return node.lab.node("busybox", "ping", "-c1", "-W1", address, check=False).returncode == 0


def traces(node, sandbox):
    cached = [file.name for file in node.lab.path("node", "/var/lib/cni/results").glob(f"*{sandbox}*")]
    return cached + [address for address, holder in node.leases().items() if holder == sandbox]


def stop_task(node, sandbox):
    node.ctr("task", "kill", "-s", "KILL", sandbox)
    eventually(lambda: sandbox not in node.ctr("task", "ls", "-q"), what="the end of the sandbox")


def test_a_lease_left_by_renaming_the_network(node):
    address, sandbox = start(node, "renamed")
    configure(node, "other")
    node.lab.kubectl("delete", "pod", "renamed")
    configure(node)
    assert address in node.leases()

    [finding] = eventually(lambda: node.run("audit", NETWORK)["findings"])
    assert (finding["pod"], finding["subject"]) == ("default/renamed", f"sandbox {sandbox}")
    assert node.run("audit", NETWORK, min_age="1h")["exit"] == 0
    assert node.run("reclaim", NETWORK)["findings"][0]["action"]
    assert address in node.leases(), "a plan changed the node"

    report = node.run("reclaim", "--apply", NETWORK)
    assert (outcomes(report["findings"]), report["exit"]) == (["reclaimed"], 0)
    assert traces(node, sandbox) == []


def test_a_dead_sandbox_and_pods_stuck_in_teardown(node):
    node.start(pod("host", hostNetwork=True))
    address, sandbox = start(node, "dead")
    node.lab.kill("kubelet")
    node.lab.kubectl("delete", "pod", "dead", "host", "--wait=false")
    stop_task(node, sandbox)

    [finding] = node.find("dead_sandbox", NETWORK)
    assert "have not exited" in finding["reason"]
    for container in node.ctr("container", "ls", "-q", 'labels."io.kubernetes.pod.name"==dead').split():
        if container != sandbox:
            stop_task(node, container)

    api = ["--kubeconfig", node.lab.dir / "kubelet.kubeconfig", "--node-name=node1", "--checks=pods"]
    stuck = {one["pod"]: one["evidence"] for one in node.find("stuck_pod", *api, count=2)}
    assert "it is on the host network" in stuck["default/host"]
    assert "it is on the host network" not in stuck["default/dead"]

    assert "have the runtime" in node.find("dead_sandbox", NETWORK)[0]["action"]
    assert answers(node, address)
    assert outcomes(node.reclaim("dead_sandbox", NETWORK)) == ["reclaimed"]
    assert traces(node, sandbox) == [] and not answers(node, address)
    node.lab.start("kubelet")


def test_a_sandbox_removed_behind_the_runtime_even_when_reclaim_is_killed(node, tmp_path):
    lab = node.lab
    address, sandbox = start(node, "lost")
    lab.kill("kubelet")
    stop_task(node, sandbox)
    node.ctr("container", "rm", sandbox)
    lab.kill("containerd")
    lab.start("containerd")

    # The pod's container has outlived its sandbox, and still uses the address.
    node.find("stale_lease", NETWORK)
    [finding] = node.reclaim("stale_lease", NETWORK)
    assert finding["outcome"] == "left" and "in use by pid" in finding["reason"]
    [container] = node.ctr("container", "ls", "-q", 'labels."io.kubernetes.pod.name"==lost').split()
    lab.kubectl("delete", "pod", "lost", "--force")
    stop_task(node, container)

    # A runtime that is down or frozen is no proof of anything.
    before = traces(node, sandbox), node.leases()
    lab.signal("containerd", "STOP")
    frozen = node.run("reclaim", "--apply", "--runtime-timeout=1s")
    lab.kill("containerd")
    for report in frozen, node.run("reclaim", "--apply"):
        assert (report["findings"], len(report["unknown"]), report["exit"]) == ([], 3, 1)
    assert (traces(node, sandbox), node.leases()) == before
    lab.start("containerd")

    [finding] = node.find("stale_lease", NETWORK)
    assert finding["pod"] == "default/lost" and answers(node, address)
    namespace = finding["evidence"][-1].rpartition("/")[2]
    assert node.mounts(namespace)

    (tmp_path / "host-local").symlink_to("/usr/lib/cni/host-local")
    for bridge, leased in ("kill -KILL $PPID", True), ("/usr/lib/cni/bridge; kill -KILL $PPID", False):
        (tmp_path / "bridge").write_text(f"#!/bin/sh\n{bridge}\n")
        (tmp_path / "bridge").chmod(0o755)
        command = ["node", "reclaim", "--apply", "--min-age=1s", NETWORK, "--cni-bin-dir", tmp_path]
        assert "reclaimed:" not in lab.node(BINARY, *command, check=False).stdout
        assert (address in node.leases()) == answers(node, address) == leased

    assert outcomes(node.reclaim("stale_lease", NETWORK)) == ["reclaimed"]
    assert traces(node, sandbox) == [] and node.mounts(namespace) == []
    lab.start("kubelet")


def test_a_sandbox_that_is_slow_to_start_keeps_its_address(node, tmp_path):
    """Held between CNI ADD and its first process, it looks just like the lost one above."""
    runc = node.lab.dir / "runc"
    usual = runc.read_text()
    hold = f'case "$*" in *" create "*) until [ -e {tmp_path}/go ]; do sleep 0.1; done ;; esac\n'
    runc.write_text(usual.replace("exec ", hold + "exec "))
    try:
        node.apply(pod("slow"))
        eventually(lambda: "default/slow" in [one["pod"] for one in node.run("audit", NETWORK)["findings"]])
        leases = node.leases()
        [finding] = node.run("reclaim", "--apply", NETWORK, min_age="0")["findings"]
        assert finding["outcome"] == "left" and "setting it up" in finding["reason"]
    finally:
        (tmp_path / "go").touch()
    node.wait_until_ready(["slow"])
    runc.write_text(usual)
    assert node.leases() == leases and answers(node, node.pods()["slow"]["status"]["podIP"])


def test_leases_without_a_cache_entry(node):
    pool = node.lab.path("node", "/var/lib/cni/networks/lab")
    node.lab.node("ip", "address", "add", "10.251.0.201/32", "dev", "lo")
    contents = {"10.251.0.200": "aa\r\neth0", "10.251.0.201": "bb\r\neth0", "10.251.0.202": ""}
    for address, content in contents.items():
        (pool / address).write_text(content)
    node.find("unreadable_file", NETWORK)

    report = node.run("reclaim", "--apply", NETWORK)
    unused, used = of_kind(report, "stale_lease")
    assert unused["outcome"] == "reclaimed" and "10.251.0.201 is in use" in used["reason"]
    assert outcomes(of_kind(report, "unreadable_file")) == ["left"]
    assert [(pool / address).exists() for address in contents] == [False, True, True]
    for address in contents:
        (pool / address).unlink(missing_ok=True)


def test_a_pool_exhausted_by_losing_the_runtimes_state_starts_pods_again(node, serve):
    lab = node.lab
    names = ["box", "a", "b"]
    lab.kubectl("delete", "pod", "--field-selector=metadata.name!=box")
    configure(node, rangeStart="10.251.0.2", rangeEnd="10.251.0.4")
    node.start(pod("a"), pod("b"))
    stale = node.leases()
    assert len(stale) == 3

    lab.kill("kubelet")
    concurrently(lambda task: stop_task(node, task), node.ctr("task", "ls", "-q").split())
    lab.kill("containerd")
    (lab.dir / "containerd").rename(lab.dir / "containerd.lost")
    lab.start("containerd")
    node.ctr("images", "import", lab.dir / "image.tar")
    lab.start("kubelet")
    eventually(lambda: "no IP addresses available" in lab.log("kubelet"), what="a pod to find the pool empty")

    hangup = serve(lab, "--node-audit-interval=1s", "--node-audit-min-age=1s", redirect=False)
    metrics = eventually(hangup.metrics, lambda now: now("hangup_node_findings", kind="stale_lease") == 3)
    assert metrics("hangup_node_pool_leases", network="lab") == 3
    assert metrics("hangup_node_pool_addresses", network="lab") == 3
    assert metrics("hangup_node_check_up") == 3

    assert outcomes(node.reclaim("stale_lease", NETWORK)) == ["reclaimed"] * 3
    for name in names:
        eventually(lambda name=name: lab.kubectl("exec", name, "--", "true", check=False).returncode == 0)
    assert node.leases().keys() == stale.keys() and not set(node.leases().values()) & set(stale.values())
    eventually(hangup.metrics, lambda now: now("hangup_node_findings") == 0, what="the gauges to clear")
