"""`hangup node` on a lab's node, and the pods that its tests need."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from .hangup import BINARY
from .lab import Lab, Word
from .waiting import eventually

Json = dict[str, Any]

CONTAINER: Json = {"name": "main", "image": "localhost/busybox:lab", "imagePullPolicy": "Never"}


def pod(name: str, container: Json | None = None, **spec: Any) -> Json:
    containers = [CONTAINER | (container or {})]
    spec = {"nodeName": "node1", "terminationGracePeriodSeconds": 1, "containers": containers} | spec
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def pod_with_volumes(name: str) -> Json:
    """A secret at /s and a config map at /c, one key of each at /key and /conf, and an emptyDir."""
    mounts = [
        {"name": "s", "mountPath": "/s"},
        {"name": "s", "mountPath": "/key", "subPath": "k"},
        {"name": "c", "mountPath": "/c"},
        {"name": "c", "mountPath": "/conf", "subPath": "k"},
        {"name": "e", "mountPath": "/e"},
    ]
    volumes = [
        {"name": "s", "secret": {"secretName": "s"}},
        {"name": "c", "configMap": {"name": "c"}},
        {"name": "e", "emptyDir": {}},
    ]
    return pod(name, {"volumeMounts": mounts}, volumes=volumes)


class Node:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"k": "secret"}},
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"k": "config"}},
        )

    def run(self, *arguments: Word, min_age: str = "1s") -> Json:
        """The report, with the exit code added as `exit`."""
        done = self.lab.node(BINARY, "node", *arguments, f"--min-age={min_age}", "-o", "json", check=False)
        assert done.stdout, done.stderr
        return dict(json.loads(done.stdout), exit=done.returncode)

    def find(self, kind: str, *arguments: Word, count: int = 1) -> list[Json]:
        """Audits until there are this many findings of a kind."""
        return eventually(
            lambda: of_kind(self.run("audit", *arguments), kind),
            lambda found: len(found) == count,
            what=f"{count} of {kind}",
        )

    def reclaim(self, kind: str, *arguments: Word) -> list[Json]:
        report = self.run("reclaim", "--apply", *arguments)
        assert report["unknown"] == []
        return of_kind(report, kind)

    def apply(self, *objects: Json) -> None:
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.lab.kubectl("apply", "-f", "-", input=json.dumps(listed))

    def start(self, *pods: Json) -> None:
        self.apply(*pods)
        self.wait_until_ready(one["metadata"]["name"] for one in pods)

    def wait_until_ready(self, names: Iterable[str]) -> None:
        self.lab.kubectl("wait", "--for=condition=Ready", "--timeout=280s", "pod", *names)

    def pods(self) -> dict[str, Json]:
        listed = json.loads(self.lab.kubectl("get", "pods", "-o", "json").stdout)
        return {one["metadata"]["name"]: one for one in listed["items"]}

    def leases(self) -> dict[str, str]:
        """The sandbox that holds each address."""
        files = self.lab.path("node", "/var/lib/cni/networks").glob("*/10.*")
        return {file.name: file.read_text().partition("\n")[0] for file in files}

    def ctr(self, *arguments: Word) -> str:
        return self.lab.node("ctr", "-n", "k8s.io", *arguments).stdout

    def mounts(self, containing: str) -> list[str]:
        table = self.lab.path("node", "/proc/1/mountinfo").read_text()
        return [point for line in table.splitlines() if containing in (point := line.split()[4])]


def own_node(**settings: str) -> Iterator[Node]:
    """For a fixture. An audit sees the whole node, so these tests cannot share one with others."""
    lab = Lab(**settings)
    try:
        lab.up()
        yield Node(lab)
    finally:
        lab.down()


def of_kind(report: Json, kind: str) -> list[Json]:
    return [finding for finding in report["findings"] if finding["kind"] == kind]


def outcomes(findings: list[Json]) -> list[str]:
    return [finding["outcome"] for finding in findings]
