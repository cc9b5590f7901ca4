"""Runs `hangup load` in a pod of its own, and reads its report."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .lab import Lab
from .leaks import LeakMeter
from .waiting import eventually

NAMESPACE = "restricted"
PROMISES = ["No kubelet leak", "No lost output", "No false success", "Idle means idle"]
# The apiserver, or hangup, keeps one connection open after fetching the kubelet's metrics.
POOLED = 1


@dataclass
class Result:
    code: int
    text: str
    progress: str
    run: dict[str, Any]
    seconds: float

    @property
    def verdicts(self) -> dict[str, str]:
        return {outcome["name"]: outcome["verdict"] for outcome in self.run["scenarios"]}

    @property
    def standings(self) -> list[str]:
        """Of each promise, as the report prints them."""
        lines = self.text.splitlines()
        found = [next(line for line in lines if line.startswith(name)) for name in PROMISES]
        return [line.split("  ", 1)[1].strip().partition(":")[0] for line in found]


class Load:
    """Its pods go to a namespace that enforces the restricted Pod Security level."""

    def __init__(self, lab: Lab, binary: str, folder: Path) -> None:
        self.lab, self.binary, self.saved = lab, binary, folder / "run.json"
        self.meter = LeakMeter(lab)
        metadata = {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        lab.kubectl("apply", "-f", "-", input=json.dumps(namespace))

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        self.began = time.monotonic()
        return self.lab.popen(self.binary, "load", *arguments, "-n", NAMESPACE, f"--json={self.saved}")

    def finish(self, process: subprocess.Popen[bytes]) -> Result:
        """Also requires that the run has left no pod and no socket."""
        text, progress = (stream.decode() for stream in process.communicate(timeout=900))
        seconds = time.monotonic() - self.began
        print(progress, text)
        assert self.pods() == []
        eventually(self.meter.count, lambda count: count <= POOLED, within=30, what="the kubelet to let go")
        run = json.loads(self.saved.read_text()) if text else {}
        return Result(process.returncode, text.strip(), progress, run, seconds)

    def __call__(self, *arguments: str) -> Result:
        return self.finish(self.start(*arguments))

    def pods(self) -> list[str]:
        return self.lab.kubectl("get", "pods", "-n", NAMESPACE, "-o", "name").stdout.split()
