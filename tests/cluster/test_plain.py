"""Requests that are not upgrades come back as the kubelet sent them."""

import gzip
import json

import pytest

from support import direct, eventually
from support.clients import SPDY
from support.direct import KUBELET_PORT
from support.ops import audit_lines
from support.runs import MB, Run

REQUESTS = [
    ("GET", "/healthz"),
    ("GET", "/healthz/"),
    ("HEAD", "/healthz"),
    ("GET", "/configz"),
    ("GET", "/no/such/path"),
    ("DELETE", "/pods"),
    ("GET", "/containerLogs/default/absent/main"),
    ("GET", "/containerLogs/default/box/main?tailLines=minus"),
    ("GET", "/exec/default/box/main"),
    ("POST", "/run/default/box/main?cmd=echo+a%20b"),
    ("GET", "/logs/pods"),
]


@pytest.fixture(params=["http/1.1", "h2"])
def ask(lab, request):
    def once(port, method, path, headers=()):
        with direct.apiserver(lab).connect(lab, port, request.param) as stream:
            return (direct.Http2 if request.param == "h2" else direct.Http1)(stream).request(
                path, headers, method
            )

    return once


def test_answers_are_the_kubelets_own(lab, serve, ask):
    hangup = serve(lab, redirect=False)
    stock, ours = ({it: ask(port, *it) for it in REQUESTS} for port in (KUBELET_PORT, hangup.port))
    assert ours == stock
    assert stock["POST", "/run/default/box/main?cmd=echo+a%20b"] == (200, b"a b\n")
    [run] = eventually(lambda: audit_lines(hangup.log(), "run"))
    assert (run["pod"], run["status"]) == ("box", 200)


def test_large_and_compressed_bodies(lab, serve, ask):
    hangup = serve(lab, redirect=False)
    assert b"kubelet_running_pods" in gzip.decompress(
        ask(hangup.port, "GET", "/metrics", [("accept-encoding", "gzip")])[1]
    )
    assert "box" in [
        pod["metadata"]["name"] for pod in json.loads(ask(hangup.port, "GET", "/pods")[1])["items"]
    ]


def test_a_log_reader_that_stops_holds_up_no_other(lab, pod, serve):
    """The apiserver sends all of these over one HTTP/2 connection."""
    line = b"0" * 3999 + b"\n"
    script = "yes $(printf %03999d 0) | head -n 2000 >/proc/1/fd/1"
    lab.kubectl("exec", pod, "--", "sh", "-c", script)
    eventually(lambda: len(lab.kubectl("logs", pod).stdout), lambda size: size == 8 * MB)
    lab.drop_connections()

    hangup = serve(lab)
    stopped = [Run(SPDY.start(lab, "logs", pod), paused=True) for _ in range(8)]
    eventually(
        lambda: hangup.metrics()("hangup_requests_total", code="2xx"), lambda count: count == len(stopped)
    )
    for run in [Run(SPDY.start(lab, "logs", pod)), *stopped]:
        run.reading.set()
        assert run.finish() == 0 and run.out == line * 2000, run
