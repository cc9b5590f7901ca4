"""Ten times each limit, with hangup's memory capped. Most limits are lowered to fit a small machine."""

import re
from collections import Counter
from contextlib import ExitStack, suppress

import h2.connection
import h2.events
import pytest

from support import concurrently, eventually
from support.direct import ChannelSession, Http1, apiserver, exec_path, spdy_upgrade
from support.ops import Shell, exec_works

MEMORY_CAP = 128 << 20
RESERVE = 256
FOLLOW_LOGS = "/containerLogs/default/box/main?follow=true"


@pytest.fixture
def limited(lab, serve, report):
    """Starts hangup and a session, which must outlive whatever the test does."""
    started = []

    def start(flag):
        hangup = serve(lab, flag, "--upgrade-timeout=0", "--handshake-timeout=0")
        lab.node("prlimit", f"--pid={lab.pid(hangup.name)}", f"--data={MEMORY_CAP}")
        started.append((hangup, Shell(lab), flag))
        return hangup

    yield start
    hangup, shell, flag = started[0]
    assert shell.answers()
    eventually(lambda: exec_works(lab), what="a new exec once the flood is over")
    peak = re.search(r"VmHWM:\s*(\d+)", (lab.proc(hangup.name) / "status").read_text())
    report(f"ten times {flag}: peak resident memory {int(peak[1]) // 1024} MiB")


@pytest.fixture
def connect(lab, limited):
    """Its connections close before `limited` looks for recovery."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(apiserver(lab).connect(lab, **options))


def upgrade(connect):
    return Http1(connect()).request(exec_path("box", "true"), spdy_upgrade(), "POST")


def assert_refused(answers, status, flag, *, admitted):
    refusals = [body for code, body in answers if code == status]
    assert len(refusals) == len(answers) - admitted, Counter(code for code, _ in answers)
    assert all(f"at its limit ({flag})".encode() in body for body in refusals)


@pytest.mark.parametrize(("flag", "status"), [("--max-sessions", 503), ("--max-sessions-per-pod", 429)])
def test_sessions(flag, status, lab, limited, connect, scale):
    limit = scale(10, 200)
    limited(f"{flag}={limit}")
    answers = [upgrade(connect) for _ in range(10 * limit)]
    assert_refused(answers, status, flag, admitted=limit - 1)
    assert [Http1(connect()).request(path)[0] for path in ("/healthz", "/metrics")] == [200, 200]
    assert f"at its limit ({flag})" in lab.kubectl("exec", "box", "--", "true", check=False).stderr


def test_connections(lab, limited, connect, scale):
    limit = scale(60, 400)
    hangup = limited(f"--max-connections={limit}")
    assert {Http1(connect()).request("/healthz")[0] for _ in range(10 * limit)} == {200}
    assert hangup.metrics()("hangup_connections") <= limit + 2 * RESERVE < 10 * limit
    assert exec_works(lab)


def test_requests(limited, connect, scale):
    limit = scale(10, 100)
    hangup = limited(f"--max-requests={limit}")
    for _ in range(10 * limit):
        connect().sendall(f"GET {FOLLOW_LOGS} HTTP/1.1\r\nhost: node1\r\n\r\n".encode())
    eventually(lambda: hangup.metrics()("hangup_refusals_total", cause="max_requests") == 9 * limit)
    assert_refused([Http1(connect()).request("/pods")], 503, "--max-requests", admitted=0)


def test_header_size(limited, connect):
    limit = 1 << 20
    limited(f"--max-header-bytes={limit}")

    def send(stream):
        # The answer may come, and the connection close, before all of it has been sent.
        with suppress(OSError):
            stream.sendall(b"GET /healthz HTTP/1.1\r\nhost: node1\r\nx: " + b"x" * 10 * limit + b"\r\n\r\n")
        return stream.recv(12)

    assert concurrently(send, [connect() for _ in range(8)]) == [b"HTTP/1.1 431"] * 8


def burst_of_streams(stream, count, *, cancel):
    """Sends them all before it has read the server's limit. Yields what comes back."""
    state = h2.connection.H2Connection()
    state.initiate_connection()
    head = [(":method", "GET"), (":scheme", "https"), (":authority", "node1"), (":path", FOLLOW_LOGS)]
    for stream_id in range(1, 2 * count, 2):
        state.send_headers(stream_id, head, end_stream=True)
        if cancel:
            state.reset_stream(stream_id)
    stream.sendall(state.data_to_send())
    while data := stream.recv(65536):
        yield from state.receive_data(data)


def test_http2_streams(limited, connect):
    limit = 20
    limited(f"--max-http2-streams={limit}")
    refused = 0
    for event in burst_of_streams(connect(alpn="h2"), 10 * limit, cancel=False):
        refused += isinstance(event, h2.events.StreamReset) and event.error_code.name == "REFUSED_STREAM"
        if refused == 9 * limit:
            break
    assert refused == 9 * limit


def test_http2_resets(limited, connect):
    limit = 20
    limited(f"--max-http2-resets={limit}")
    events = burst_of_streams(connect(alpn="h2"), 10 * limit, cancel=True)
    ending = next(event for event in events if isinstance(event, h2.events.ConnectionTerminated))
    assert ending.error_code.name == "ENHANCE_YOUR_CALM"


def test_buffered_bytes(lab, limited, connect):
    limit = 256 << 10
    hangup = limited(f"--max-buffered-bytes={limit}")
    # Each has more output than ten times the limit, and none is read.
    script = f"read go; head -c {200 * limit} /dev/zero"
    clients = [ChannelSession(connect(), exec_path("box", script, stdin=True)) for _ in range(10)]
    for client in clients:
        client.send(b"\n")
    eventually(lambda: hangup.metrics()("hangup_stalled_sessions") == len(clients), what="all to stall")
    # The limit is a budget: sessions that use it up keep no new one out.
    assert exec_works(lab)
    assert not hangup.metrics()("hangup_refusals_total")
