"""What ends a port-forward on containerd 2, over SPDY and the tunnel, and what does not."""

import socket
import time
from contextlib import suppress

import pytest

from support import concurrently, eventually
from support.clients import KUBECTLS, WEBSOCKET
from support.forward import PortForward, listen_in_pod
from support.wire import closes, translations

RESETTING, ECHOING, LATE, CLOSED = 8746, 8747, 8748, 8749
TRIES = 5


@pytest.fixture(scope="module", autouse=True)
def servers(wire_lab):
    # A server that exits with input unread resets its connection.
    listen_in_pod(wire_lab, "box", RESETTING, "sh -c 'echo hi; sleep 0.5'")
    listen_in_pod(wire_lab, "box", ECHOING, "cat")
    listen_in_pod(wire_lab, "box", LATE, "sh -c 'read -r delay; sleep $delay; echo late'")


def forwards(wire, port, pod="box"):
    """Through hangup over SPDY and the tunnel, then the same on stock."""
    started = [PortForward(lab, it, pod, port) for lab in (wire.ours, wire.stock) for it in KUBECTLS]
    return [forward.expect(b" -> ") for forward in started]


def ask(forward, line=b"never read\n", half_close=False):
    """All that comes back on one connection."""
    answer = b""
    with suppress(ConnectionError), forward.connect() as connection:
        connection.sendall(line)
        if half_close:
            connection.shutdown(socket.SHUT_WR)
        while chunk := connection.recv(4096):
            answer += chunk
    return answer


def answered(forward):
    return sum(ask(forward) == b"hi\n" for _ in range(TRIES))


def assert_lost(forward, why):
    assert forward.finish(30) == 1 and b"lost connection to pod" in forward.err, forward
    assert why in forward.err, forward.err.decode()


def test_a_forward_outlives_reset_connections(wire, report):
    hangup = wire.serve()
    started = forwards(wire, RESETTING)
    counts = concurrently(answered, started)
    report(f"wire: of {TRIES} reset connections, SPDY and the tunnel answer {counts[:2]}; stock {counts[2:]}")
    for forward in started[2:]:
        assert_lost(forward, b"connection reset by peer")
    assert counts[:2] == [TRIES, TRIES]

    def withheld():
        return hangup.metrics()("hangup_forward_resets_withheld_total")

    eventually(withheld, lambda count: count == 2 * TRIES, within=10, what="every reset to be counted")
    for forward in started[:2]:
        assert forward.alive, forward
        forward.process.terminate()
    lines = sorted((line["translated"], line["resets_withheld"]) for line in closes(hangup, 2))
    assert lines == [(False, TRIES), (True, TRIES)]


def test_a_reset_that_is_passed_on_ends_the_forward_as_on_stock(wire):
    hangup = wire.serve("--forward-resets=pass")
    started = forwards(wire, RESETTING)
    assert concurrently(ask, started) == [b"hi\n"] * len(started)
    for forward in started:
        assert_lost(forward, b"connection reset by peer")
    assert [line["resets_withheld"] for line in closes(hangup, 2)] == [0, 0]


def test_a_refused_port_ends_the_forward_as_on_stock(wire):
    hangup = wire.serve()
    for forward in forwards(wire, CLOSED):
        assert ask(forward) == b""
        assert_lost(forward, b"connection refused")
    assert translations(hangup) == {"translated": 1}


def test_a_deleted_pod_ends_the_forward_as_on_stock(wire):
    pod, hangup = wire.pod(), wire.serve()
    listen_in_pod(wire.stock, pod, ECHOING, "echo hi")
    started = forwards(wire, ECHOING, pod)
    assert [ask(forward, b"") for forward in started] == [b"hi\n"] * len(started)
    wire.stock.kubectl("delete", "pod", pod, "--timeout=60s")
    for forward in started:
        assert ask(forward) == b""
        assert_lost(forward, b"sandbox")
    assert translations(hangup) == {"translated": 1}


def test_a_client_that_half_closes_gets_what_it_gets_on_stock(wire, report):
    """The runtime gives the answer one second, and hangup cannot lengthen that."""
    wire.serve()
    started = forwards(wire, LATE)
    for delay in (0.1, 3):
        got = concurrently(lambda it, delay=delay: ask(it, f"{delay}\n".encode(), half_close=True), started)
        report(f"wire: an answer {delay} s after a half-close: {got[:2]} with hangup; stock {got[2:]}")
        assert got[:2] == got[2:] and (delay > 1 or all(got))


def test_an_idle_tunnel_is_closed_on_time_and_a_busy_one_stays(wire, report):
    timeout = 6  # longer than the 5 s between kubectl's pings
    hangup = wire.serve(f"--idle-timeout-port-forward={timeout}s")
    idle, busy = (PortForward(wire.ours, WEBSOCKET, "box", ECHOING) for _ in range(2))

    def echo(connection):
        connection.sendall(b"x")
        assert connection.recv(1) == b"x"

    with idle.connect() as quiet, busy.connect() as talking:
        last_byte = time.monotonic()
        echo(quiet)
        while idle.alive and time.monotonic() < last_byte + timeout + 4:
            echo(talking)
            time.sleep(0.2)
        took = time.monotonic() - last_byte
        assert not idle.alive and took >= timeout, (took, idle)
        time.sleep(1)
        echo(talking)
    assert_lost(idle, b"")
    report(f"wire: an idle tunnel with a timeout of {timeout} s is closed after {took:.1f} s")
    assert [line["reason"] for line in closes(hangup, 1)] == ["idle_timeout"]
    assert translations(hangup) == {"translated": 2}
