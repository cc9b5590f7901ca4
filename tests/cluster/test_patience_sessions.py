"""Clients and commands that read late. Each runs with default flags, on a stock path and through hangup."""

import subprocess
import sys
import time

import pytest

from support.clients import WEBSOCKET
from support.runs import Run

pytestmark = pytest.mark.full

LATE_PYTHON = """
import sys, time
from kubernetes import client, config
from kubernetes.stream import stream
config.load_kube_config()
api = client.ApiClient()
if sys.argv[1] == "v4":
    api.set_default_header("sec-websocket-protocol", "v4.channel.k8s.io")
command = ["sh", "-c", "head -c 100000 /dev/zero; exit 3"]
session = stream(client.CoreV1Api(api).connect_get_namespaced_pod_exec, "box", "default",
                 command=command, stdout=True, stderr=True, _preload_content=False)
time.sleep(40)
session.run_forever(timeout=60)
print(len(session.read_stdout(timeout=0)), session.returncode)
"""


def test_the_python_client_may_first_read_long_after_its_command_has_ended(wire):
    wire.serve()
    cases = [(wire.stock, "v4"), (wire.ours, "v4"), (wire.ours, "v5")]
    runs = [Run(lab.popen(sys.executable, "-c", LATE_PYTHON, version)) for lab, version in cases]
    assert [(run.finish(), bytes(run.out)) for run in runs] == [(0, b"100000 3\n")] * len(cases), runs


def test_a_websocket_upload_outlasts_a_command_that_reads_nothing_for_100_seconds(wire):
    hangup, size = wire.serve(), 80 << 20
    run = WEBSOCKET.exec(wire.ours, wire.pod(), "sleep 100; wc -c", stdin=subprocess.PIPE).feed(bytes(size))
    assert (run.finish(200), bytes(run.out)) == (0, b"%d\n" % size), run
    assert hangup.metrics()("hangup_translations_total", outcome="translated") == 1


def test_a_session_that_lagged_a_while_ago_ends_before_a_sleep_that_starts_with_its_exit(lab, serve):
    serve(lab)
    script = "head -c 15000000 /dev/zero; echo printed; read go"
    run = WEBSOCKET.exec(lab, "box", script, stdin=subprocess.PIPE, paused=True)
    time.sleep(8)
    run.reading.set()
    run.expect(b"printed")
    time.sleep(20)
    run.send(b"\n")
    assert WEBSOCKET.exec(lab, "box", "sleep 3").finish() == 0
    assert run.process.poll() == 0, run
