"""The wire of Kubernetes 1.36 on containerd 2, beside a stock path to the same pods."""

import copy
import itertools
import subprocess
from collections.abc import Callable
from typing import Any

from .clients import JAVASCRIPT, KUBE_RS, PYTHON, SPDY, WEBSOCKET, Kubectl, Library
from .hangup import Hangup
from .lab import Lab, Word
from .ops import audit_lines
from .waiting import eventually

SETTINGS = {"LAB_CONTAINERD": "2", "LAB_WEBSOCKET_TO_NODE": "1", "LAB_SECOND_APISERVER": "1"}
V5_CLIENTS: list[Kubectl | Library] = [WEBSOCKET, PYTHON, JAVASCRIPT, KUBE_RS]

_pods = itertools.count(1)


class Wire:
    """Two views of one lab, which differ in the apiserver that their clients dial.

    Clients of `stock` meet the apiserver's translator, which is the code that a 1.36 kubelet runs.
    The WebSocket of a client of `ours` reaches the node, and there the hangup that was started last.
    """

    def __init__(self, lab: Lab, serve: Callable[..., Hangup]) -> None:
        self.stock = lab
        self.ours = copy.copy(lab)
        self.ours.kubeconfig = lab.dir / "apiserver2.kubeconfig"
        self._serve = serve
        self._pods: list[str] = []

    def serve(self, *flags: Word, net_admin: bool | None = None) -> Hangup:
        hangup = self._serve(self.stock, *flags, redirect=False, net_admin=net_admin)
        self.stock.steer(hangup.port)
        return hangup

    def pod(self) -> str:
        """A pod for this test alone."""
        self._pods.append(name := f"wire-{next(_pods)}")
        self.stock.pod(name)
        return name

    def put(self, pod: str, path: str, data: bytes) -> None:
        # The shell must keep stdout open, because containerd ends stdin when stdout closes.
        script = f"echo ready; cat >{path}; wc -c <{path}"
        run = SPDY.exec(self.stock, pod, script, stdin=subprocess.PIPE).expect(b"ready")
        assert (run.feed(data).finish(60), bytes(run.out)) == (0, b"ready\n%d\n" % len(data)), run

    def close(self) -> None:
        self.stock.end_children()
        self.stock.steer(None)
        if self._pods:
            self.stock.kubectl("delete", "pod", *self._pods, "--wait=false", "--ignore-not-found")


def closes(hangup: Hangup, count: int) -> list[dict[str, Any]]:
    """Waits for exactly this many close lines in the audit log."""
    return eventually(
        lambda: audit_lines(hangup.log().rpartition("\n")[0], "close"),
        lambda lines: len(lines) == count,
        what=f"{count} close lines",
    )


def translations(hangup: Hangup) -> dict[str, float]:
    return hangup.metrics().by("hangup_translations_total", "outcome")
