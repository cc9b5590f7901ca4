"""One cluster with every path by which a session can reach a node, for the test_takeover_ files."""

import copy
import itertools
import json
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import direct, node, ops
from .clients import PYTHON_V4, SPDY, WEBSOCKET, Kubectl, Library
from .hangup import Hangup
from .lab import Lab, Word
from .loopback import Connection, Loopback
from .runs import Run
from .waiting import concurrently, eventually

DEAF = "echo ready; exec sleep 2000"
# The first release whose apiserver has a gate for WebSocket v5 and one for the port-forward tunnel, both on.
WEBSOCKET_MINOR = 31

_pods = itertools.count(1)


def new_lab() -> Lab:
    """Its runtime and its release of Kubernetes follow the options of `run`."""
    lab = Lab(LAB_WEBSOCKET_TO_NODE="")
    return Lab(LAB_WEBSOCKET_TO_NODE="1", LAB_SECOND_APISERVER="1") if lab.minor >= WEBSOCKET_MINOR else lab


@dataclass(frozen=True)
class Route:
    """A client, and the view of the lab that has the apiserver which it dials."""

    name: str
    lab: Lab
    client: Kubectl | Library

    def __repr__(self) -> str:
        return self.name

    def exec(self, pod: str, script: str, stdin: Any = None, **reading: Any) -> Run:
        return self.client.exec(self.lab, pod, script, stdin, **reading)

    def shell(self, pod: str = "box") -> Run:
        """An open session that echoes its input."""
        return self.exec(pod, "echo ready; exec cat", subprocess.PIPE).expect(b"ready")

    def check_exec(self) -> None:
        run = self.exec("box", "echo hi; exit 3")
        assert (run.finish(60), bytes(run.out)) == (3, b"hi\n"), (self, run)


class Cluster:
    """`kubectls` are the routes of kubectl. `routes` adds a client of the older WebSocket protocol."""

    def __init__(self, lab: Lab, serve: Callable[..., Hangup]) -> None:
        self.lab = lab
        self.kubectls = [Route("spdy", lab, SPDY)]
        if lab.minor >= WEBSOCKET_MINOR:
            second = copy.copy(lab)
            second.kubeconfig = lab.dir / "apiserver2.kubeconfig"
            self.kubectls += [Route("translated", lab, WEBSOCKET), Route("websocket", second, WEBSOCKET)]
        self.routes = [*self.kubectls, Route("websocket-v4", lab, PYTHON_V4)]
        self._serve = serve
        self._pods: list[str] = []

    def serve(self, *flags: Word, net_admin: bool = True, **options: Any) -> Hangup:
        """With --redirect hangup steers the kubelet's port itself. Otherwise the lab does."""
        options.setdefault("redirect", "--redirect" not in flags)
        return self._serve(self.lab, *flags, net_admin=net_admin, **options)

    def spread(self, count: int) -> list[Route]:
        """At least one of each route. The Python client is slow to start, so it gets one in ten."""
        pythons = max(1, count // 10)
        kubectls = itertools.islice(itertools.cycle(self.kubectls), max(count - pythons, len(self.kubectls)))
        return [*kubectls, *self.routes[-1:] * pythons]

    def check_execs(self) -> None:
        """One for each route. A direct session stands in for the Python client, as it speaks the same."""
        concurrently(Route.check_exec, self.kubectls)
        self.check_direct_exec()

    def pods(self, count: int, script: str = "", **spec: Any) -> list[str]:
        """Pods for this test alone. `script` is their main process, which keeps its stdin open."""
        names = [f"takeover-{next(_pods)}" for _ in range(count)]
        self._pods += names
        container = {"stdin": True} | ({"command": ["sh", "-c", script]} if script else {})
        items = [node.pod(name, container, restartPolicy="Never", **spec) for name in names]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.lab.kubectl("create", "-f", "-", input=listed)
        self.lab.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod", *names)
        return names

    def pod(self, script: str = "", **spec: Any) -> str:
        return self.pods(1, script, **spec)[0]

    def session(self, path: str, port: int = direct.KUBELET_PORT) -> direct.ChannelSession:
        """A session that no apiserver carries. It starts no client process, so it is cheap."""
        return direct.ChannelSession(direct.apiserver(self.lab).connect(self.lab, port), path)

    def check_direct_exec(self, port: int = direct.KUBELET_PORT) -> None:
        channels = self.session(direct.exec_path("box", "echo hi"), port).read_to_end().channels
        assert channels[direct.STDOUT] == b"hi\n" and b"Success" in channels[direct.ERROR], channels

    def runtime_listener(self) -> tuple[str, int]:
        """The address and the port of containerd's streaming server."""
        rows = self.lab.node("ss", "-Hltnp").stdout.splitlines()
        (local,) = (row.split()[3] for row in rows if '"containerd"' in row)
        address, _, port = local.rpartition(":")
        return address.strip("[]"), int(port)

    def marked_request(self, port: int = direct.KUBELET_PORT) -> Connection:
        """Runs one exec, and returns what the kubelet sent to the runtime for it."""
        with Loopback(self.lab) as loopback:
            self.check_direct_exec(port)
            marked = loopback.marked(self.runtime_listener()[1])
        assert len(marked) == 1, "the kubelet sent no marked request"
        return marked[0]

    def wait_until_exec_works(self) -> None:
        eventually(lambda: SPDY.exec(self.lab, "box", "true").finish(60) == 0, what="exec to work")

    @contextmanager
    def rule(self, table: str, hook: str, *rules: str) -> Iterator[None]:
        """A table of the test's own on the node, whose rules come before any of hangup's."""
        chain = "\n".join([f"type filter hook {hook} priority -1000", *rules])
        self.lab.node("nft", "-f", "-", input=f"table inet {table} {{\nchain first {{\n{chain}\n}}\n}}\n")
        try:
            yield
        finally:
            self.lab.node("nft", f"delete table inet {table}")

    def tables(self) -> list[str]:
        return re.findall(r"hangup_takeover_\d+", self.lab.node("nft", "list", "tables").stdout)

    def close(self) -> None:
        self.lab.end_children()
        self.lab.redirect(None)
        self.lab.drop_connections()
        if self._pods:
            self.lab.kubectl("delete", "pod", *self._pods, "--wait=false", "--ignore-not-found")


def outcomes(hangup: Hangup) -> dict[str, float]:
    return hangup.metrics().by("hangup_takeovers_total", "outcome")


def status(hangup: Hangup) -> dict[str, Any]:
    done = ops.command(hangup.lab, "status", "-o", "json", "--admin-socket", hangup.admin_socket)
    return dict(json.loads(done.stdout))


def sessions(hangup: Hangup) -> list[dict[str, Any]]:
    return ops.sessions(hangup.lab, "--admin-socket", hangup.admin_socket)


def session_guards(hangup: Hangup) -> Counter[str]:
    return Counter(session["guard"] for session in sessions(hangup))


def closed_guards(hangup: Hangup) -> list[str]:
    """Waits until every session has closed, then gives each one's guard, in the order of their opening."""
    count = sum(hangup.close_reasons().values())
    lines = eventually(
        lambda: ops.audit_lines(hangup.log().rpartition("\n")[0], "close"),
        lambda lines: len(lines) == count,
        what=f"{count} close lines",
    )
    return [line["guard"] for line in sorted(lines, key=lambda line: line["id"])]


def node_guard(hangup: Hangup) -> str:
    """Waits until `status` in both forms and the gauge name the same guard, and returns it."""

    def views() -> set[str]:
        table = ops.command(hangup.lab, "status", "--admin-socket", hangup.admin_socket).stdout
        head, row = table.splitlines()
        gauge = hangup.metrics().by("hangup_guard", "guard")
        return {status(hangup)["guard"], row[head.index("GUARD") :].split()[0], "+".join(gauge)}

    return eventually(views, lambda named: len(named) == 1, within=5, what="one guard in every view").pop()


def doctors_finding(hangup: Hangup) -> dict[str, str]:
    flags = ("-o", "json", "--admin-socket", hangup.admin_socket)
    findings = json.loads(ops.command(hangup.lab, "doctor", *flags, check=False).stdout)["findings"]
    (finding,) = (each for each in findings if each["check"] == "pacing")
    return dict(finding)
