"""An operator's view of a lab: hangup's own commands on the node, and steady traffic to judge them by."""

import json
import subprocess
import threading
from pathlib import Path
from typing import Any

from .hangup import BINARY, Hangup
from .lab import CONTROL_IP, Lab, Word
from .waiting import eventually


def state_dir(lab: Lab) -> Path:
    """The node shares /var/lib with this machine, so the default is no place for a test."""
    return lab.dir / "hangup"


def command(lab: Lab, *words: Word, check: bool = True) -> subprocess.CompletedProcess[str]:
    return lab.node("env", f"HANGUP_STATE_DIR={state_dir(lab)}", BINARY, *words, check=check)


def doctor(lab: Lab, verdict: str = "fail") -> dict[str, str]:
    """What each check says, of those with this verdict."""
    done = command(lab, "doctor", "-o", "json", check=False)
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == any(finding["verdict"] == "fail" for finding in findings)
    assert all(finding["fix"] for finding in findings if finding["verdict"] != "ok")
    return {finding["check"]: finding["detail"] for finding in findings if finding["verdict"] == verdict}


def sessions(lab: Lab, *flags: Word) -> list[dict[str, Any]]:
    return list(json.loads(command(lab, "sessions", "-o", "json", *flags).stdout)["sessions"])


def audit_lines(log: str, event: str) -> list[dict[str, Any]]:
    return [line for line in map(json.loads, log.splitlines()) if line.get("event") == event]


def restart_kubelet(lab: Lab) -> None:
    lab.kill("kubelet", "TERM")
    lab.start("kubelet")


def forget_node_ca(lab: Lab) -> Path:
    """Leaves the kubelet as kubeadm does, trusting the apiserver's own CA file. Returns its configuration."""
    config = lab.dir / "kubelet.yaml"
    config.write_text(config.read_text().replace("kubelet-client-cas.crt", "ca.crt"))
    restart_kubelet(lab)
    return config


def exec_works(lab: Lab, timeout: float = 60) -> bool:
    client = lab.start_kubectl("exec", "box", "--", "echo", "hi")
    try:
        return client.communicate(timeout=timeout)[0] == b"hi\n" and client.returncode == 0
    except subprocess.TimeoutExpired:
        client.kill()
        return False


def start_controllers(lab: Lab, *flags: Word) -> None:
    common: list[Word] = ["--kubeconfig", lab.kubeconfig, "--leader-elect=false"]
    lab.spawn("control", "controllers", "kube-controller-manager", *common, "--secure-port=0", *flags)
    lab.spawn("control", "scheduler", "kube-scheduler", *common, f"--bind-address={CONTROL_IP}")


class Installed(Hangup):
    """`hangup serve` as the manual starts it. With no flags, a view of one that runs in a pod."""

    def __init__(self, lab: Lab, *flags: Word) -> None:
        self.lab, self.name, self.port, self.metrics_port = lab, "hangup", 10260, 10261
        if flags:
            lab.spawn("node", self.name, "env", f"HANGUP_STATE_DIR={state_dir(lab)}", BINARY, "serve", *flags)


class ExecLoop:
    """Runs short execs back to back, on both protocols, for as long as the `with` lasts."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.passed = 0
        self.failures: list[bytes] = []
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[each]) for each in ("spdy", "websocket")]

    def __enter__(self) -> "ExecLoop":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def go_on(self, execs: int) -> None:
        goal = self.passed + execs
        eventually(lambda: self.passed >= goal or self.failures, what=f"{execs} more execs")
        assert not self.failures

    def _run(self, protocol: Any) -> None:
        while not self._stop.is_set():
            client = self.lab.start_kubectl("exec", "box", "--", "echo", "hi", protocol=protocol)
            try:
                output, errors = client.communicate(timeout=60)
            except subprocess.TimeoutExpired:
                output, errors = b"", b"timed out"
            with self._lock:
                if (output, client.returncode) == (b"hi\n", 0):
                    self.passed += 1
                else:
                    self.failures.append(errors)


class Shell:
    """A long session that can be asked whether it is still there."""

    def __init__(self, lab: Lab, pod: str = "box") -> None:
        self.client = lab.start_kubectl("exec", "-i", pod, "--", "cat", stdin=subprocess.PIPE, bufsize=0)
        assert self.answers()

    def answers(self) -> bool:
        assert self.client.stdin and self.client.stdout
        self.client.stdin.write(b"still there\n")
        return bool(self.client.stdout.readline() == b"still there\n")

    def finish(self) -> int:
        self.client.communicate(timeout=60)
        return self.client.returncode

    def failure(self) -> tuple[int, str]:
        """Waits for it to be ended from the other side."""
        assert self.client.stderr
        return self.client.wait(timeout=60), self.client.stderr.read().decode()
