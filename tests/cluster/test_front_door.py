"""Crowds, odd addresses and a full disk, which a stock kubelet takes in its stride."""

import json
import resource
import socket
import threading
from contextlib import ExitStack, suppress

import pytest
from websocket import WebSocketTimeoutException

from support import CONTROL_IP, NODE_IP, LeakMeter, eventually
from support.direct import STDOUT, Caller, ChannelSession, Http1, Http2, apiserver, exec_path, spdy_upgrade
from support.ops import exec_works

CROWDS = {"192.0.2.1": 4100, "192.0.2.2": 600}


def test_a_crowd_of_silent_connections_keeps_nobody_out(lab, serve):
    hangup = serve(lab, "--handshake-timeout=0")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    scraper = Http1(apiserver(lab).connect(lab))
    with ExitStack() as stack:
        for address, size in CROWDS.items():
            lab.control("ip", "address", "add", f"{address}/32", "dev", "lo")
            stack.callback(lab.control, "ip", "address", "delete", f"{address}/32", "dev", "lo")
            lab.node("ip", "route", "replace", address, "via", CONTROL_IP)
            with lab.inside("control"):
                for _ in range(size):
                    stack.enter_context(socket.create_connection((NODE_IP, 10250), 30, (address, 0)))
        eventually(lambda: hangup.metrics()("hangup_connection_errors_total", cause="overload"))
        assert all(exec_works(lab) for _ in range(3))
        assert scraper.request("/healthz")[0] == 200
        assert Http1(Caller().connect(lab)).request("/healthz")[0] == 401
        assert hangup.metrics()("hangup_connections") <= 4096


def test_raw_punctuation_in_a_query(lab, serve):
    hangup = serve(lab)
    lab.drop_connections()
    for query in ('a="b"', "a=<b", "a=b>"):
        for client, alpn in ((Http1, "http/1.1"), (Http2, "h2")):
            with apiserver(lab).connect(lab, alpn=alpn) as stream:
                assert client(stream).request(f"/healthz?{query}") == (200, b"ok")
        # kubectl would encode it.
        with Caller(lab.pki / "admin").connect(lab, 6443, host=CONTROL_IP) as stream:
            assert Http1(stream).request(f"/api/v1/nodes/node1/proxy/healthz?{query}") == (200, b"ok")
    assert hangup.metrics()("hangup_requests_total") == 9


def test_an_upgrade_whose_body_never_comes_is_not_the_kubelets_fault(lab, serve):
    hangup = serve(lab, "--upgrade-timeout=1s")
    headers = [*spdy_upgrade(), ("transfer-encoding", "chunked")]
    with Caller().connect(lab) as stream:
        assert 400 <= Http1(stream).request(exec_path("box", "true"), headers, "POST")[0] < 500
    assert not hangup.metrics()("hangup_refusals_total", cause="kubelet_silent")


def through_a_hop(lab, path):
    """A session through a tunnel that takes whatever is sent to a client that has gone."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                with suppress(OSError):
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def relay():
        with listener, listener.accept()[0] as near, far:
            threading.Thread(target=copy, args=(far, near), daemon=True).start()
            copy(near, far)

    with lab.inside("control"):
        listener, far = socket.create_server(("127.0.0.1", 0)), socket.create_connection((NODE_IP, 10250))
    port = listener.getsockname()[1]
    threading.Thread(target=relay, daemon=True).start()
    return ChannelSession(apiserver(lab).connect(lab, port, host="127.0.0.1"), path)


def test_behind_a_hop_that_absorbs_probes_only_the_dead_client_is_cut(lab, pod, serve):
    hangup, meter = serve(lab, "--blind-stall-timeout=3s", net_admin=True), LeakMeter(lab)
    dead = through_a_hop(lab, exec_path(pod, "sleep 2000", stdin=True))
    dead._socket.settimeout(1)
    with suppress(WebSocketTimeoutException):
        while True:
            dead.send(bytes(1 << 15))
    dead.stream.close()

    size = 800 << 15
    live = through_a_hop(lab, exec_path(pod, f"sleep 8; head -c {size} | wc -c", stdin=True))
    for _ in range(800):
        live.send(bytes(1 << 15))
    assert live.read_to_end().channels[STDOUT] == b"%d\n" % size
    assert sum(hangup.close_reasons().values()) == 2
    meter.wait_for(0)


@pytest.fixture
def small_disk(lab):
    folder = lab.dir / "small"
    folder.mkdir(exist_ok=True)
    lab.node("mount", "-t", "tmpfs", "-o", "size=64k", "small", folder)
    yield folder
    lab.node("umount", "--lazy", folder)


def test_a_full_disk_never_joins_two_audit_records(lab, small_disk, serve):
    log = small_disk / "audit.log"
    hangup = serve(lab, f"--audit-log={log}")
    lab.node("sh", "-c", f"echo >{log}.first; head -c 56k /dev/zero >{small_disk}/filler")
    while not hangup.metrics()("hangup_log_lines_dropped_total", log="audit"):
        assert exec_works(lab) and hangup.opened() < 30
    lab.node("rm", small_disk / "filler")
    assert exec_works(lab)
    last = hangup.opened()
    hangup.close_reasons()
    lines = eventually(lambda: lab.node("cat", log).stdout, lambda text: text.endswith("}\n")).splitlines()
    assert all(line.count('"event"') <= 1 for line in lines)
    assert [json.loads(line)["event"] for line in lines[-2:]] == ["open", "close"], last
