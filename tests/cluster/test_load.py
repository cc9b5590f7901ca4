"""`hangup load` on a real cluster: it finds the faults without hangup, and none with it."""

import json
import signal

import pytest

from support import concurrently, eventually
from support.lab import NODE_IP

IDLE = "4s"
DEADLINES = [
    "--dead-peer-timeout=2s",
    "--half-close-timeout=2s",
    "--upgrade-timeout=5s",
    "--blind-stall-timeout=10s",
    f"--idle-timeout-tty={IDLE}",
]
# Output is lost when a ping meets a closed socket, so quick pings stand in for a long download.
SHORT_DOWNLOAD = ["--size=6MB", "--read-rate=2MB", "--ping-interval=300ms"]


@pytest.fixture
def start_load(lab, hangup_bin):
    return lambda *arguments: lab.popen(hangup_bin, "load", *arguments, "--pod=box", "--json=-")


def finish(load):
    output, errors = load.communicate(timeout=600)
    assert output, errors.decode()
    run = json.loads(output)
    assert run["cleanup_error"] is None
    return {outcome["name"]: outcome for outcome in run["scenarios"]}


def verdicts(outcomes):
    return {name: outcome["verdict"] for name, outcome in outcomes.items()}


def marked_processes(lab):
    script = "grep -ls HANGUP_LOAD_RUN= /proc/[0-9]*/environ; true"
    return lab.kubectl("exec", "box", "--", "sh", "-c", script).stdout.split()


def at_kubelet(lab):
    return [
        f"--kubelet={NODE_IP}",
        f"--certificate-authority={lab.pki / 'ca.crt'}",
        f"--client-certificate={lab.pki / 'admin.crt'}",
        f"--client-key={lab.pki / 'admin.key'}",
    ]


@pytest.mark.parametrize(
    ("target", "protocol"),
    [
        ("apiserver", "spdy"),
        pytest.param("apiserver", "websocket", marks=pytest.mark.full),
        pytest.param("kubelet", "spdy", marks=pytest.mark.full),
        pytest.param("kubelet", "websocket", marks=pytest.mark.full),
    ],
)
def test_finds_the_faults_only_without_hangup(lab, serve, start_load, report, target, protocol):
    expected = {"blocked-stdin": "leak", "slow-download": "lost_output", "idle-pings": "no_idle_timeout"}
    flags = ["--sessions=5", f"--idle-timeout={IDLE}", f"--protocol={protocol}"]
    flags += at_kubelet(lab) if target == "kubelet" else []
    # Behind a translating apiserver hangup must judge the reader's pace, which a short download hides.
    flags += [] if (target, protocol) == ("apiserver", "websocket") else SHORT_DOWNLOAD

    without = finish(load := start_load(*expected, *flags, "--settle=3s"))
    for _ in range(3):  # the loss is a race, which all five readers may win
        if without["slow-download"]["verdict"] == "ok":
            without |= finish(start_load("slow-download", *flags))
    assert verdicts(without) == expected, without
    assert load.returncode == 1
    assert marked_processes(lab) == []

    hangup = serve(lab, *DEADLINES)
    guarded = finish(load := start_load(*expected, *flags, "--settle=90s"))
    for name in expected:
        details = f"{without[name]['detail']}; with hangup: {guarded[name]['detail']}"
        report(f"load {name}, {target}, {protocol}: {details}")
    assert load.returncode == 0, guarded
    assert set(verdicts(guarded).values()) == {"ok"}, guarded
    assert hangup.opened() >= 15


def test_every_client_is_understood_by_a_real_kubelet(lab, serve, start_load):
    serve(lab)
    scenarios = ["churn", "download", "upload", "echo", "hold"]
    sizes = ["--sessions=2", "--size=1MiB", "--duration=500ms", "--keystrokes=5", "--no-metrics"]
    routes = [["--protocol=websocket"], at_kubelet(lab), ["--protocol=websocket", *at_kubelet(lab)]]
    for outcomes in concurrently(lambda route: finish(start_load(*scenarios, *sizes, *route)), routes):
        assert verdicts(outcomes) == dict.fromkeys(scenarios, "ok"), outcomes
        assert outcomes["download"]["bytes"] == outcomes["upload"]["bytes"] == 2 << 20


def test_ctrl_c_removes_its_processes_and_no_others(lab, start_load):
    bystander = lab.start_kubectl("exec", "box", "--", "sleep", "60")
    load = start_load("blocked-stdin", "--sessions=5", "--settle=10m")
    eventually(lambda: len(marked_processes(lab)) == 5, what="the load's processes")
    load.send_signal(signal.SIGINT)
    assert verdicts(finish(load)) == {"blocked-stdin": "interrupted"}
    assert marked_processes(lab) == []
    assert bystander.poll() is None


def test_names_what_stands_in_its_way(lab, hangup_bin):
    for flags, cause in [
        (["--pod=absent"], 'pods "absent" not found'),
        (["--pod=box", "--container=absent"], "container absent"),
        (["--pod=box", f"--kubeconfig={lab.dir / 'proxy.kubeconfig'}"], "403 Forbidden"),
    ]:
        load = lab.popen(hangup_bin, "load", "echo", *flags)
        assert cause in load.communicate(timeout=60)[1].decode().splitlines()[-1]
        assert load.returncode == 1
