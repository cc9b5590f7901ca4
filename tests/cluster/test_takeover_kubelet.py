"""The kubelet holds nothing for a session, so neither a dead client nor a dead hangup strands anything."""

import re
import subprocess
import time

import pytest

from support import LeakMeter, concurrently
from support.forward import PortForward, listen_in_pod
from support.runs import Run
from support.takeover import DEAF, outcomes, session_guards, sessions

# The source files from which the kubelet logs about streams, and about its server's connections.
STREAM_ERROR = re.compile(
    r"^[EWF]\d{4} .* (?:upgradeaware|server|conn|httpstream|websocket)\.go:.*|.*http: .*", re.M
)


@pytest.fixture
def start(cluster):
    """Starts hangup. From then on the kubelet must log no error about a stream. A stock exec can log one."""
    marks = []

    def serve():
        hangup = cluster.serve()
        marks.append(len(cluster.lab.log("kubelet")))
        return hangup

    yield serve
    for mark in marks:
        assert STREAM_ERROR.findall(cluster.lab.log("kubelet")[mark:]) == []


def blocked_clients(cluster, pod, count):
    with open("/dev/zero", "rb") as zeros:
        runs = [route.exec(pod, DEAF, zeros) for route in cluster.spread(count)]
    concurrently(lambda run: run.expect(b"ready").wait_until_input_stalls(), runs)
    assert all(run.alive for run in runs), runs
    return runs


def test_the_kubelet_holds_no_socket_for_open_sessions(cluster, start, scale, report):
    lab, pod = cluster.lab, cluster.pod("cat")
    listen_in_pod(lab, pod, 8080, "cat")
    meter, hangup = LeakMeter(lab), start()

    def attach(route):
        run = Run(route.client.start(route.lab, "attach", "-i", pod, stdin=subprocess.PIPE))
        run.send(f"{route}\n".encode())
        return run.expect(f"{route}\n".encode())

    def forward(route):
        run = PortForward(route.lab, route.client, pod, 8080)
        with run.connect() as connection:
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
        return run

    runs = concurrently(attach, cluster.kubectls) + concurrently(forward, cluster.kubectls)
    runs += concurrently(lambda route: route.shell(pod), cluster.spread(scale(0, 100) - len(runs)), at_once=8)
    assert meter.count() == 0
    assert session_guards(hangup) == {"takeover": len(runs)}
    assert outcomes(hangup) == {"taken_over": len(runs)}
    execs = [each for each in sessions(hangup) if each["kind"] == "exec"]
    paths = {(each["via"], each["protocol"], each["translated"]) for each in execs}
    assert len(paths) == len(cluster.routes), "two routes reached the node in the same way"
    report(f"takeover: the kubelet holds 0 sockets for {len(runs)} sessions on {cluster.routes}")


def test_nor_one_second_after_clients_with_blocked_input_are_killed(cluster, start, scale, report):
    pod, meter, hangup = cluster.pod(), LeakMeter(cluster.lab), start()
    runs = blocked_clients(cluster, pod, scale(0, 10))
    for run in runs:
        run.process.kill()
    time.sleep(1)
    assert meter.count() == 0
    assert outcomes(hangup) == {"taken_over": len(runs)}
    report(f"takeover: the kubelet holds 0 sockets a second after {len(runs)} blocked clients are killed")


def test_nor_after_hangup_is_killed_with_blocked_sessions_open(cluster, start, scale, report):
    pod, meter, hangup = cluster.pod(), LeakMeter(cluster.lab), start()
    runs = blocked_clients(cluster, pod, scale(0, 10))
    assert hangup.opened() == len(runs)
    hangup.kill()
    meter.wait_for(0, within=5)
    report(f"takeover: the kubelet holds 0 sockets after hangup is killed under {len(runs)} blocked clients")
