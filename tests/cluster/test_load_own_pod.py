"""`hangup load` with nothing but a kubeconfig: it makes its own pod, gives a verdict and leaves nothing."""

import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from support import Hangup, Lab, eventually
from support.load import NAMESPACE, Load

Serve = Callable[..., Hangup]
Report = Callable[[str], None]


@pytest.fixture
def load(lab: Lab, hangup_bin: str, tmp_path: Path) -> Iterator[Load]:
    yield Load(lab, hangup_bin, tmp_path)
    lab.kubectl("delete", "pods", "-n", NAMESPACE, "--all")


@pytest.mark.full
def test_a_stock_cluster_is_told_its_broken_promises(load: Load, report: Report) -> None:
    result = load("faults", "--protocol=spdy")
    report(f"load faults, stock, spdy: {result.seconds:.0f} s; {result.standings}")
    assert result.code == 1
    assert result.text.startswith("On this cluster, the kubelet leaks, output is lost")
    verdicts = result.verdicts
    # A reader that wakes runs the same race as a slow one, and seldom loses it.
    assert verdicts.pop("frozen-client") in ("ok", "lost_output")
    assert verdicts.pop("slower-download") in ("ok", "lost_output")
    assert verdicts == {
        "exec-loop": "ok",
        "blocked-stdin": "leak",
        "blocked-forward": "leak",
        "half-close": "ok",
        "silent-upgrade": "leak",
        "slow-download": "lost_output",
        "idle-pings": "inconclusive",
    }
    assert result.standings == ["BROKEN", "BROKEN", "BROKEN", "configured"]
    assert "NOT TRIED" in result.text
    assert result.progress.index("Warning:") < result.progress.index("[1/9]")


@pytest.mark.full
def test_hangup_with_short_deadlines_keeps_them_for_spdy(
    lab: Lab, serve: Serve, load: Load, report: Report
) -> None:
    serve(lab, "--blind-stall-timeout=20s", "--idle-timeout-tty=30s")
    result = load("faults", "--protocol=spdy")
    report(f"load faults, short deadlines, spdy: {result.seconds:.0f} s; {result.standings}")
    assert (result.code, list(result.verdicts.values())) == (0, ["ok"] * 9)
    assert result.standings == ["kept" if lab.minor < 30 else "partly kept"] * 4
    assert result.run["label"] == "with hangup"


@pytest.mark.full
def test_the_longer_wait_that_it_advises_decides(lab: Lab, serve: Serve, load: Load, report: Report) -> None:
    serve(lab, "--takeover=off")
    result = load("blocked-stdin", "--settle=6m", "--protocol=spdy")
    report(f"load blocked-stdin --settle 6m, paced: {result.seconds:.0f} s")
    assert (result.code, result.verdicts) == (0, {"blocked-stdin": "ok"})


@pytest.mark.parametrize(
    ("flags", "verdict", "standing"),
    [
        ([], "inconclusive", "configured"),
        pytest.param(["--observe"], "leak", "BROKEN", marks=pytest.mark.full),
    ],
)
def test_open_fds_are_a_leak_only_where_no_deadline_will_free_them(
    lab: Lab, serve: Serve, load: Load, flags: list[str], verdict: str, standing: str
) -> None:
    serve(lab, "--takeover=off", *flags)
    result = load("blocked-stdin", "--sessions=5", "--settle=1s")
    assert (result.verdicts, result.standings[0]) == ({"blocked-stdin": verdict}, standing)
    assert ("after 5m" in result.text and "--settle 6m" in result.text) == (verdict == "inconclusive")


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
    result = Load(lab, hangup_bin, tmp_path)("echo", "--keystrokes=1")
    assert "node1 refused the pod: OutOfpods" in result.progress
    assert result.code == 0
    assert " on node2," in result.run["target"]
