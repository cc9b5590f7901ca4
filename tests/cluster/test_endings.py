"""A command that was cut never looks successful, and one that finished keeps its exit code."""

import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.client import IncompleteRead

import pytest

from support import LeakMeter, concurrently, direct, eventually
from support.clients import CLIENTS, KUBE_RS, KUBECTLS, PYTHON_V4, SPDY
from support.forward import PortForward, listen_in_pod
from support.ops import command, sessions
from support.runs import MB, Run, Terminal

QUIET = "echo ready; exec sleep 2000"


def assert_cut(run, why):
    code = run.finish()
    lines = [line for line in (run.err or run.out).splitlines() if b"hangup: " in line]
    assert code == 255 and any(why.encode() in line for line in lines), run


def start_all(lab, pod, script, clients=CLIENTS, **options):
    return [run.expect(b"ready") for run in [client.exec(lab, pod, script, **options) for client in clients]]


def test_every_client_gets_the_commands_own_exit_code(lab, serve):
    hangup = serve(lab)
    endings = {"exit 0": 0, "exit 1": 1, "kill -KILL $$": 137, "exit 255": 255}

    def check(case):
        client, ending = case
        run = client.exec(lab, "box", f"echo out; {ending}")
        assert (run.finish(), run.out) == (endings[ending], b"out\n"), (client, run)
        assert b"hangup" not in run.err

    cases = [(client, ending) for client in CLIENTS for ending in endings]
    concurrently(check, cases, at_once=4)
    assert hangup.close_reasons() == {"completed": len(cases)}


def test_a_command_that_fails_while_its_input_still_floods(lab, pod, serve, scale, report):
    """The runtime's close then races the input, and can cost the status. That must not read as success."""

    def outcome(kubectl):
        with open("/dev/zero", "rb") as zeros:
            run = kubectl.exec(lab, pod, "head -c 1 >/dev/null; echo ready; exit 3", stdin=zeros)
        eventually(lambda: run.out or not run.alive)
        try:
            return str(kubectl), run.process.wait(scale(5, 20))
        except subprocess.TimeoutExpired:
            run.process.kill()
            return str(kubectl), "hangs"

    stock = Counter(concurrently(outcome, KUBECTLS * scale(3, 20), at_once=10))
    serve(lab)
    ours = Counter(concurrently(outcome, KUBECTLS * scale(3, 20), at_once=10))
    report(f"exit 3 under a flood of input: with hangup {dict(ours)}; stock {dict(stock)}")
    assert 0 not in [code for _, code in ours]


class TestAServiceDiesMidCommand:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared_lab(own_lab):
        return own_lab

    @pytest.fixture(autouse=True)
    def recovered(self, lab):
        eventually(lambda: SPDY.exec(lab, "box", "true").finish() == 0, what="exec to work")

    @pytest.mark.parametrize(
        ("service", "signal", "takeover"),
        [
            ("kubelet", "KILL", "off"),
            ("containerd", "KILL", "on"),
            pytest.param("containerd", "KILL", "off", marks=pytest.mark.full),
            pytest.param("kubelet", "TERM", "off", marks=pytest.mark.full),
        ],
    )
    def test_every_client_reports_it(self, lab, serve, scale, report, service, signal, takeover):
        script = "echo ready; for i in $(seq 600); do echo $i; sleep 0.2; done; exit 7"
        clients = CLIENTS + KUBECTLS * scale(0, 9)
        stock = start_all(lab, "box", script, clients)
        hangup = serve(lab, f"--takeover={takeover}")
        guarded = start_all(lab, "box", script, clients)

        lab.kill(service, signal)
        try:
            for run in guarded:
                assert_cut(run, "was lost before the command finished")
            assert hangup.close_reasons() == {"upstream_lost": len(clients)}
            codes = Counter(
                f"{client} exits {run.finish()}" for client, run in zip(clients, stock, strict=True)
            )
        finally:
            lab.start(service)
        report(
            f"{service} gets SIG{signal}: all {len(clients)} exit 255 with --takeover={takeover}; "
            f"stock {dict(codes)}"
        )
        assert (stock[0].finish(), stock[0].err) == (0, b""), "stock kubectl no longer hides this"

    @pytest.mark.parametrize("signal", ["KILL", pytest.param("TERM", marks=pytest.mark.full)])
    def test_no_client_notices_the_kubelets_death(self, lab, serve, report, signal):
        script = f"echo ready; until [ -e /tmp/{signal} ]; do sleep 0.2; done; echo after; exit 7"
        hangup = serve(lab, net_admin=True)
        runs = start_all(lab, "box", script)
        lab.kill("kubelet", signal)
        lab.start("kubelet")
        eventually(lambda: SPDY.exec(lab, "box", f"touch /tmp/{signal}").finish() == 0, what="exec to work")
        for run in runs:
            assert (run.finish(), run.out, b"hangup" in run.err) == (7, b"ready\nafter\n", False), run
        assert hangup.close_reasons().keys() == {"completed"}
        report(f"kubelet gets SIG{signal}: all {len(runs)} finish with their own output and exit code")

    def test_a_log_with_no_line_yet_fails_with_the_kubelet(self, lab, serve):
        hangup = serve(lab)
        logs = direct.Http1(direct.apiserver(lab).connect(lab))
        with ThreadPoolExecutor() as background, ExitStack() as restart:
            following = background.submit(
                logs.request, "/containerLogs/default/box/main?follow=true&tailLines=0"
            )
            eventually(lambda: hangup.metrics()("hangup_requests_total", code="2xx"))
            lab.kill("kubelet")
            restart.callback(lab.start, "kubelet")
            with pytest.raises((IncompleteRead, OSError)):
                following.result()

    @pytest.mark.parametrize(("service", "takeover"), [("containerd", "on"), ("kubelet", "off")])
    def test_output_in_flight_is_not_corrupted_and_forwards_fail(self, lab, pod, serve, service, takeover):
        listen_in_pod(lab, pod, 8080, "cat")
        serve(lab, f"--takeover={takeover}")
        forwards = [PortForward(lab, kubectl, pod, 8080) for kubectl in KUBECTLS]
        connections = [forward.connect() for forward in forwards]
        for connection in connections:
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
        floods = [
            client.exec(lab, pod, "yes 0123456789", rate=4 * MB).expect() for client in [*KUBECTLS, KUBE_RS]
        ]

        with ExitStack() as restart:
            eventually(lambda: all(len(run.out) > 4 * MB for run in floods))
            lab.kill(service)
            restart.callback(lab.start, service)
            for run in floods:
                assert_cut(run, "was lost before the command finished")
                assert (b"0123456789\n" * (len(run.out) // 11 + 1)).startswith(run.out)
            for forward, connection in zip(forwards, connections, strict=True):
                with connection:
                    assert connection.recv(1) == b""
                # Older releases of kubectl exit 0 here, whatever the server does.
                assert forward.finish() != 0 or lab.minor < 27, forward

    def test_the_apiserver_is_killed(self, lab, serve, report):
        stock = start_all(lab, "box", QUIET, KUBECTLS)
        serve(lab)
        guarded = start_all(lab, "box", QUIET, KUBECTLS)
        lab.kill("apiserver")
        lab.start("apiserver")
        ours, theirs = ([run.finish() for run in runs] for runs in (guarded, stock))
        report(f"the apiserver gets SIGKILL: SPDY and WebSocket exit {ours} with hangup; stock {theirs}")
        assert (ours, theirs[0]) == ([1, 1], 0)

    def test_a_kubelet_that_does_not_answer(self, lab, serve):
        serve(lab, "--upgrade-timeout=2s", "--handshake-timeout=2s")
        lab.signal("kubelet", "STOP")
        try:
            for run in [kubectl.exec(lab, "box", "true") for kubectl in KUBECTLS]:
                assert run.finish() != 0 and b"hangup: " in run.err, run
        finally:
            lab.signal("kubelet", "CONT")


def test_slow_readers_learn_why_they_were_killed(lab, pod, serve):
    """The reason is lost when a ping meets the apiserver's closed socket, so the pings are spread out."""
    hangup, runs = serve(lab), []
    for _ in range(8):
        runs.append(SPDY.exec(lab, pod, "cat /dev/zero", rate=MB).expect())
        time.sleep(1)
    command(lab, "kill", f"--pod={pod}", f"--admin-socket={hangup.admin_socket}")
    for run in runs:
        assert_cut(run, "killed by the node's operator")


@pytest.mark.parametrize("require_status", ["on", "off"])
def test_when_hangup_cannot_say_why_the_command_still_fails(lab, pod, serve, report, require_status):
    """One hangup crashes, and another exits at the end of its drain while its clients are not reading."""
    flag = f"--require-status={require_status}"
    crashing = serve(lab, flag)
    crashed = start_all(lab, pod, QUIET, CLIENTS if require_status == "on" else KUBECTLS)
    draining = serve(lab, flag, "--drain-timeout=1ms")
    drained = [kubectl.exec(lab, pod, "cat /dev/zero", paused=True) for kubectl in KUBECTLS]

    def stalled():
        listed = sessions(lab, f"--admin-socket={draining.admin_socket}")
        return sum(it["waiting"] == "client_read" and it["idle_seconds"] > 1 for it in listed)

    eventually(stalled, lambda count: count == len(drained))
    crashing.kill()
    lab.kill(draining.name, "TERM")
    for run in drained:
        run.reading.set()
    crash, drain = ([run.finish() for run in runs] for runs in (crashed, drained))
    report(f"{flag}: a crash gives exit codes {crash}; a drain past paused readers {drain}")
    if require_status == "on":
        assert 0 not in crash + drain, crashed + drained
    else:
        assert crash == [0, 0] and drain[0] == 0, "kubectl no longer takes a missing status for success"


def test_the_idle_timeout_ends_every_client(lab, pod, serve):
    hangup = serve(lab, "--idle-timeout=6s")  # longer than the 5 s between kubectl's pings
    forwards = [PortForward(lab, kubectl, pod, 8080) for kubectl in KUBECTLS]
    for run in start_all(lab, pod, QUIET):
        assert_cut(run, "--idle-timeout")
    for forward in forwards:
        forward.finish()
        assert b"lost connection to pod" in forward.err, forward
    assert hangup.close_reasons() == {"idle_timeout": len(CLIENTS) + len(forwards)}


def test_the_stall_timeout_ends_unread_input_and_unread_output(lab, pod, serve):
    hangup = serve(lab, "--stall-timeout=3s")
    with open("/dev/zero", "rb") as zeros:
        writers = [client.exec(lab, pod, QUIET, stdin=zeros) for client in [*KUBECTLS, PYTHON_V4]]
    readers = [client.exec(lab, pod, "cat /dev/zero", paused=True) for client in [*KUBECTLS, KUBE_RS]]
    for run in writers:
        assert_cut(run, "--stall-timeout")

    def cut():
        return hangup.metrics()("hangup_sessions", state="open") == 0 and hangup.opened() == 6

    eventually(cut, what="the stalled readers to be cut")
    for run in readers:
        run.reading.set()
    for run in readers:
        assert_cut(run, "--stall-timeout")
    assert hangup.close_reasons() == {"stall_timeout": 6}


def test_the_blind_stall_timeout_ends_a_session_only_once_its_client_has_gone(lab, pod, serve):
    hangup = serve(lab, "--blind-stall-timeout=3s", "--dead-peer-timeout=2s")
    meter = LeakMeter(lab)
    runs = start_all(lab, pod, QUIET, KUBECTLS, stdin=subprocess.PIPE)
    for run in runs:
        run.feed(bytes(20 * MB))
    time.sleep(8)
    assert all(run.alive for run in runs), runs
    assert (hangup.still_open(), meter.count()) == (len(runs), hangup.kubelet_fds(len(runs)))

    for run in runs:
        run.process.kill()
    assert sum(hangup.close_reasons().values()) == len(runs)
    meter.wait_for(0)


def test_idle_shells_end_and_busy_ones_stay(lab, pod, serve, report):
    """One byte either way restarts the timer. Pings, which come every 5 s, do not."""
    timeout = 7

    def shell(kubectl, script="exec sh"):
        arguments = ["exec", "-it", pod, "--", "sh", "-c", f"echo ready; {script}"]
        return Terminal(partial(kubectl.start, lab, *arguments)).expect(b"ready")

    stock = [shell(kubectl) for kubectl in KUBECTLS]
    hangup = serve(lab, f"--idle-timeout-tty={timeout}s")
    plain = SPDY.exec(lab, pod, QUIET)
    began = time.monotonic()
    idle = [shell(kubectl) for kubectl in KUBECTLS]
    printing = [shell(kubectl, "while sleep 2; do printf .; done") for kubectl in KUBECTLS]
    typing = [shell(kubectl, "stty raw -echo; exec cat >/dev/null") for kubectl in KUBECTLS]

    until = time.monotonic() + 1.5 * timeout
    while time.monotonic() < until:
        for run in typing:
            run.send(b"x")
        time.sleep(1)
    for run in idle:
        assert_cut(run, "--idle-timeout")
        assert run.ended_at - began >= timeout
        assert run.out.count(b"hangup: ") == 2, f"expected a warning before the end: {run}"
    assert all(run.alive for run in [*stock, plain, *printing, *typing])
    assert hangup.metrics().by("hangup_sessions_closed_total", "reason") == {"idle_timeout": 2}
    report(f"idle shells: 2 of 2 end at a {timeout} s timeout; stock leaves 2 of 2 open")


def test_observe_ends_nothing(lab, serve):
    hangup = serve(lab, "--observe", "--idle-timeout=1s")
    for run in [kubectl.exec(lab, "box", "sleep 3; exit 7") for kubectl in KUBECTLS]:
        assert run.finish() == 7 and b"hangup" not in run.err, run
    assert hangup.close_reasons() == {"completed": 2}
    assert "idle_timeout" in hangup.log()


def test_deleting_the_pod_gives_the_runtimes_own_status(lab, pod, serve):
    hangup = serve(lab)
    runs = start_all(lab, pod, QUIET, KUBECTLS)
    lab.kubectl("delete", "pod", pod, "--wait=false")
    assert [run.finish() for run in runs] == [137, 137]
    assert hangup.close_reasons() == {"completed": 2}


def test_a_refusal_reads_the_same_as_without_hangup(lab, serve):
    def errors():
        runs = [Run(kubectl.start(lab, "exec", "box", "--", "/no/such/program")) for kubectl in KUBECTLS]
        return [(run.finish(), b"no such file or directory" in run.err, b"hangup" in run.err) for run in runs]

    stock = errors()
    serve(lab)
    assert errors() == stock == [(1, True, False)] * 2
