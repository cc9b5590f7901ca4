"""With default flags, hangup waits for whatever a stock node waits for, and fails in the same words.

The lab's first apiserver reaches the kubelet directly, and its second one through hangup.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from support import NODE_IP, eventually
from support.clients import SPDY, WEBSOCKET
from support.direct import KUBELET_PORT, Http1, apiserver, exec_path, spdy_upgrade
from support.runs import Run

STUCK_SECONDS = 36
OUTAGE_SECONDS = 75
PATIENCE = 300


@pytest.fixture
def sides(cluster):
    """hangup, and for each side the lab's view through its apiserver and the port of its node."""
    routes = {route.name: route for route in cluster.kubectls}
    if "websocket" not in routes:
        pytest.skip("needs the second apiserver")
    lab, hangup = cluster.lab, cluster.serve(redirect=False)
    lab.steer(hangup.port)
    lab.drop_connections()
    yield hangup, {"stock": (lab, KUBELET_PORT), "hangup": (routes["websocket"].lab, hangup.port)}
    lab.steer(None)


def connect(lab, port):
    stream = apiserver(lab).connect(lab, port)
    stream.settimeout(PATIENCE)
    return stream


def status_of(request):
    try:
        return request()[0]
    except OSError as error:
        return repr(error)


def get_stats(lab, port):
    return Http1(connect(lab, port)).request("/stats/summary")


def ports_to_the_node(lab):
    rows = lab.control("ss", "-Htn", "state", "established", "dst", NODE_IP).stdout.splitlines()
    local = {row.split()[2].rpartition(":")[2] for row in rows}
    return local - {"6443", "6444"}


@contextmanager
def outage(lab, ports):
    """Drops every packet of the connections from these ports of the control host."""
    listed = ", ".join(ports)
    rules = f"""add table inet outage
        add chain inet outage in {{ type filter hook input priority 0; }}
        add chain inet outage out {{ type filter hook postrouting priority 0; }}
        add rule inet outage in iifname eth0 tcp dport {{ {listed} }} drop
        add rule inet outage out oifname eth0 tcp sport {{ {listed} }} drop"""
    lab.control("nft", rules)
    try:
        yield
    finally:
        lab.control("nft", "delete table inet outage")


@contextmanager
def stopped(lab, service):
    lab.signal(service, "STOP")
    try:
        yield
    finally:
        lab.signal(service, "CONT")


@pytest.mark.full
def test_work_outlasts_an_outage_a_stuck_runtime_and_a_stuck_kubelet(cluster, sides):
    """The outage strikes only the connections that are already open, so the other faults run meanwhile."""
    lab, (hangup, views) = cluster.lab, sides
    runs, answers, slow_heads = {}, {}, {}
    with ThreadPoolExecutor(16) as pool, ExitStack() as healing:
        before = ports_to_the_node(lab)
        # A WebSocket that reaches the node is left out, because kubectl ends it after a minute with no pong.
        for side, port in (("hangup", hangup.port), ("stock", None)):
            lab.redirect(port)
            for client in (SPDY, WEBSOCKET):
                run = client.exec(lab, "box", "echo ready; sleep 85; exit 3")
                runs["outage", side, str(client)] = run.expect(b"ready")
        for side, (_, port) in views.items():
            run_sleep = partial(
                Http1(connect(lab, port)).request, "/run/default/box/main?cmd=sleep+85", (), "POST"
            )
            answers["outage", side, "/run"] = pool.submit(status_of, run_sleep)
            slow_heads[side] = connect(lab, port)
        healing.enter_context(outage(lab, ports_to_the_node(lab) - before))
        heals_at = time.monotonic() + OUTAGE_SECONDS

        for service in ("containerd", "kubelet"):
            with stopped(lab, service):
                for side, (view, port) in views.items():
                    for client in (SPDY, WEBSOCKET):
                        runs[service, side, str(client)] = client.exec(view, "box", "exit 3")
                    answers[service, side, "/stats"] = pool.submit(status_of, partial(get_stats, lab, port))
                time.sleep(STUCK_SECONDS)
            for case, run in runs.items():
                if case[0] == service:
                    run.finish(PATIENCE)
        time.sleep(max(0, heals_at - time.monotonic()))
        healing.close()
        for side, stream in slow_heads.items():
            answers["outage", side, "head"] = pool.submit(
                status_of, partial(Http1(stream).request, "/healthz")
            )

        failed = {case: answer.result() for case, answer in answers.items() if answer.result() != 200}
    assert not failed, failed
    assert not {case: run for case, run in runs.items() if run.finish(PATIENCE) != 3}
    assert hangup.close_reasons() == {"completed": 6}
    assert hangup.takeovers() == {"taken_over": 6}


def test_callers_that_leave_a_stuck_kubelet_leave_nothing_behind(cluster, sides):
    lab, (hangup, _) = cluster.lab, sides
    upgrade = "".join(f"{name}: {value}\r\n" for name, value in spdy_upgrade())
    exec_head = f"POST {exec_path('box', 'true')} HTTP/1.1\r\nhost: node1\r\n{upgrade}\r\n"
    requests = [exec_head, exec_head + "early bytes", "GET /pods HTTP/1.1\r\nhost: node1\r\n\r\n"] * 10
    fds = hangup.fds()
    with stopped(lab, "kubelet"):
        with ExitStack() as callers:
            for request in requests:
                callers.enter_context(connect(lab, hangup.port)).sendall(request.encode())
            eventually(
                hangup.fds, lambda now: now >= fds + 2 * len(requests) - 2, what="the requests to wait"
            )
        # One check of the kubelet and one probe may be under way.
        eventually(hangup.fds, lambda now: now <= fds + 2, within=20, what="their descriptors to close")
    cluster.check_direct_exec(hangup.port)


@pytest.mark.full
def test_without_a_kubelet_clients_see_the_words_that_they_retry_on(cluster, sides):
    lab, (hangup, views) = cluster.lab, sides
    lab.kill("kubelet")
    try:
        for side, (view, _) in views.items():
            for client in (SPDY, WEBSOCKET):
                run = client.exec(view, "box", "true")
                assert run.finish() != 0 and b"connection refused" in run.err, (side, run)
                assert client is WEBSOCKET or b"server: error dialing backend: " in run.err, (side, run)
            logs = Run(SPDY.start(view, "logs", "box"))
            assert logs.finish() != 0 and b"connection refused" in logs.err, (side, logs)
        code, body = Http1(connect(lab, hangup.port)).request(
            exec_path("box", "true"), spdy_upgrade(), "POST"
        )
        assert (code, json.loads(body)["code"]) == (500, 500)
    finally:
        lab.start("kubelet")
        cluster.wait_until_exec_works()
