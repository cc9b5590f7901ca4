"""`hangup load` with nothing but a kubeconfig: it makes its own pod, gives a verdict and leaves nothing."""

import json
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from support import Hangup, Lab, LeakMeter, eventually

NAMESPACE = "restricted"
PROMISES = ["No kubelet leak", "No lost output", "No false success", "Idle means idle"]
PROTOCOLS = ["spdy", "websocket"]
# The apiserver, or hangup, keeps one connection open after fetching the kubelet's metrics.
POOLED = 1

Serve = Callable[..., Hangup]
Report = Callable[[str], None]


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
    def __init__(self, lab: Lab, binary: str, folder: Path) -> None:
        self.lab, self.binary, self.saved = lab, binary, folder / "run.json"
        self.meter = LeakMeter(lab)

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


@pytest.fixture
def load(lab: Lab, hangup_bin: str, tmp_path: Path) -> Iterator[Load]:
    """Its pods go to a namespace that enforces the restricted Pod Security level."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}}
    lab.kubectl("apply", "-f", "-", input=json.dumps(namespace))
    yield Load(lab, hangup_bin, tmp_path)
    lab.kubectl("delete", "pods", "-n", NAMESPACE, "--all")


@pytest.mark.full
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stock_cluster_is_told_its_broken_promises(load: Load, report: Report, protocol: str) -> None:
    result = load("faults", f"--protocol={protocol}")
    report(f"load faults, stock, {protocol}: {result.seconds:.0f} s; {result.standings}")
    assert result.code == 1
    assert result.text.startswith("This cluster breaks")
    verdicts = result.verdicts
    # A reader that wakes runs the same race as a slow one, and seldom loses it.
    assert verdicts.pop("frozen-client") in ("ok", "lost_output")
    assert verdicts == {
        "exec-loop": "ok",
        "blocked-stdin": "leak",
        "blocked-forward": "leak",
        "half-close": "ok",
        "silent-upgrade": "leak",
        "slow-download": "lost_output",
        "idle-pings": "inconclusive",
    }
    leak, output, success, idle = result.standings
    assert (leak, output, idle) == ("BROKEN", "BROKEN", "inconclusive")
    # Over WebSocket kubectl mostly notices the loss.
    assert success == "BROKEN" or protocol == "websocket"
    assert "NOT TRIED" in result.text
    assert result.progress.index("Warning:") < result.progress.index("[1/8]")


@pytest.mark.full
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_hangup_with_short_deadlines_keeps_them(
    lab: Lab, serve: Serve, load: Load, report: Report, protocol: str
) -> None:
    serve(lab, "--blind-stall-timeout=20s", "--idle-timeout-tty=30s")
    result = load("faults", f"--protocol={protocol}")
    report(f"load faults, short deadlines, {protocol}: {result.seconds:.0f} s; {result.standings}")
    assert result.text.startswith("This cluster keeps all 4 promises.")
    assert (result.code, list(result.verdicts.values()), result.run["label"]) == (
        0,
        ["ok"] * 8,
        "with hangup",
    )


@pytest.mark.full
def test_default_deadlines_are_never_called_broken(
    lab: Lab, serve: Serve, load: Load, report: Report
) -> None:
    serve(lab, net_admin=True)
    result = load("faults")
    report(f"load faults, default deadlines: {result.seconds:.0f} s; {result.standings}")
    assert (result.code, result.standings) == (0, ["kept", "kept", "not tried", "inconclusive"])
    assert {it["name"]: it["wait_longer"] for it in result.run["scenarios"] if it["verdict"] != "ok"} == {
        "idle-pings": "--idle-timeout 4h"
    }


@pytest.mark.full
def test_the_longer_wait_that_it_advises_decides(lab: Lab, serve: Serve, load: Load, report: Report) -> None:
    serve(lab, "--takeover=off")
    result = load("blocked-stdin", "--settle=6m")
    report(f"load blocked-stdin --settle 6m, paced: {result.seconds:.0f} s")
    assert (result.code, result.standings[0]) == (0, "kept")


@pytest.mark.parametrize(
    ("flags", "verdict", "standing"),
    [
        ([], "inconclusive", "inconclusive"),
        pytest.param(["--observe"], "leak", "BROKEN", marks=pytest.mark.full),
    ],
)
def test_open_fds_are_a_leak_only_where_no_deadline_will_free_them(
    lab: Lab, serve: Serve, load: Load, flags: list[str], verdict: str, standing: str
) -> None:
    serve(lab, "--takeover=off", *flags)
    result = load("blocked-stdin", "--sessions=5", "--settle=1s")
    assert (result.verdicts, result.standings[0]) == ({"blocked-stdin": verdict}, standing)
    assert ("--settle 6m" in result.run["scenarios"][0]["detail"]) == (verdict == "inconclusive")


def test_with_the_takeover_it_waits_for_no_deadline_and_warns_of_nothing(
    lab: Lab, serve: Serve, load: Load
) -> None:
    serve(lab, net_admin=True)
    result = load("blocked-stdin", "--sessions=5")
    assert (result.code, result.standings[0]) == (0, "kept")
    assert "takes sessions over" in result.progress
    assert "Warning:" not in result.progress


def test_ctrl_c_deletes_the_pod_and_frees_what_was_stranded(load: Load) -> None:
    process = load.start("blocked-forward", "blocked-stdin", "--sessions=5", "--settle=1s")
    eventually(load.meter.count, lambda count: count >= 20, what="both scenarios' sockets")
    process.send_signal(signal.SIGINT)
    result = load.finish(process)
    assert result.verdicts == {"blocked-forward": "leak", "blocked-stdin": "interrupted"}
    assert (result.code, result.run["cleanup_error"]) == (1, None)
    assert result.progress.index("can strand about 20") < result.progress.index("[1/2]")


def test_ctrl_c_while_the_pod_starts_deletes_it(load: Load) -> None:
    process = load.start("faults")
    assert process.stderr and b"Starting pod" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    result = load.finish(process)
    assert result.code == 1
    assert "interrupted before the first scenario" in result.progress


def test_names_each_missing_right_before_it_makes_anything(lab: Lab, load: Load, tmp_path: Path) -> None:
    kubeconfig = tmp_path / "nobody.kubeconfig"
    kubeconfig.write_text(lab.kubeconfig.read_text().replace("admin", "nobody"))
    role = ["--verb=create,get", "--resource=pods,pods/exec,pods/portforward"]
    lab.kubectl("create", "role", "load", "-n", NAMESPACE, *role)
    lab.kubectl("create", "rolebinding", "load", "-n", NAMESPACE, "--role=load", "--user=nobody")
    expected = f"hangup: you lack the right to delete pods in the namespace {NAMESPACE}; to get nodes/proxy,"
    eventually(
        lambda: load("faults", f"--kubeconfig={kubeconfig}").progress,
        lambda said: said.startswith(expected),
        within=10,
        what="the two missing rights",
    )


def test_names_a_node_or_an_image_that_will_not_do(load: Load) -> None:
    for flag, cause in [("--node=absent", 'nodes "absent" not found'), ("--image=:", "InvalidImageName")]:
        result = load("faults", flag)
        assert result.code == 1
        assert cause in result.progress.splitlines()[-1]


@pytest.mark.full
def test_a_full_node_is_passed_over(new_lab: Callable[..., Lab], hangup_bin: str, tmp_path: Path) -> None:
    lab = new_lab(LAB_KUBELET_CONFIG="maxPods: 1")
    lab.join()
    lab.kubectl("delete", "pod", "box2")
    lab.kubectl("create", "namespace", NAMESPACE)
    result = Load(lab, hangup_bin, tmp_path)("echo", "--keystrokes=1")
    assert "node1 refused the pod: OutOfpods" in result.progress
    assert result.code == 0
    assert " on node2," in result.run["target"]
