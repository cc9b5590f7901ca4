"""Programs that run a command in a pod, behind one interface. None of the clients is ours."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .hangup import BINARY
from .lab import Lab, Protocol
from .runs import Run

FOLDER = Path(__file__).parents[1] / "clients"
# What the wrappers exit with when their library reports no exit code.
NO_EXIT_CODE = 200


@dataclass(frozen=True)
class Kubectl:
    protocol: Protocol
    version: str = ""

    def __str__(self) -> str:
        return f"kubectl-{self.version or self.protocol}"

    def start(self, lab: Lab, *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
        return lab.start_kubectl(*arguments, protocol=self.protocol, version=self.version, **options)

    def exec(self, lab: Lab, pod: str, script: str, stdin: Any = None, **reading: Any) -> Run:
        arguments = ["exec", *([] if stdin is None else ["-i"]), pod, "--", "sh", "-c", script]
        return Run(self.start(lab, *arguments, stdin=stdin or subprocess.DEVNULL), **reading)


@dataclass(frozen=True)
class Library:
    name: str
    command: tuple[str | Path, ...]

    def __str__(self) -> str:
        return self.name

    def exec(self, lab: Lab, pod: str, script: str, stdin: Any = None, **reading: Any) -> Run:
        arguments = [*([] if stdin is None else ["-i"]), pod, "sh", "-c", script]
        return Run(lab.popen(*self.command, *arguments, stdin=stdin or subprocess.DEVNULL), **reading)


SPDY = Kubectl("spdy")
WEBSOCKET = Kubectl("websocket")
KUBECTLS = [SPDY, WEBSOCKET]

PYTHON = Library("python", (sys.executable, FOLDER / "python_exec.py"))
PYTHON_V4 = Library("python-v4", (*PYTHON.command, "--v4"))
JAVASCRIPT = Library("javascript", ("node", FOLDER / "javascript_exec.cjs"))
KUBE_RS = Library("kube-rs", (os.environ.get("KUBE_EXEC_BIN", BINARY.parent / "examples/kube_exec"),))

CLIENTS: list[Kubectl | Library] = [
    *KUBECTLS,
    Kubectl("spdy", "1.25.3"),
    Kubectl("spdy", "1.29.4"),
    PYTHON,
    PYTHON_V4,
    JAVASCRIPT,
    KUBE_RS,
]
