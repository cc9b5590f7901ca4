"""Auto-trust fails no request when its file is rewritten or its CA withdrawn, and ignores a tenant."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import test_trust_auto as base
from support import direct, eventually
from support.auto import ca_file, our_cas
from support.direct import Caller
from support.ops import ExecLoop
from support.pki import CA, PEM, issue

shared_lab, stock, auto = base.shared_lab, base.stock, base.auto

pytestmark = pytest.mark.full


@contextmanager
def load(lab):
    """Execs, and plain requests on the apiserver's kept-alive connection. None may fail."""
    stop, statuses = threading.Event(), Counter()

    def ask():
        with Caller(lab.pki / "admin").connect(lab, 6443, host=base.CONTROL_IP) as stream:
            while not stop.wait(0.02):
                statuses[direct.Http1(stream).request("/api/v1/nodes/node1/proxy/healthz")[0]] += 1

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        with ExecLoop(lab) as loop:
            eventually(lambda: statuses)
            yield statuses
    finally:
        stop.set()
        thread.join()
    assert not loop.failures and set(statuses) == {200}, (loop.failures, statuses)


def started(lab, auto):
    hangup = auto("--redirect")
    hangup.wait_until_ready()
    lab.drop_connections()
    eventually(lambda: base.protects(lab, hangup))
    return hangup


def test_no_request_fails_while_the_file_is_rewritten(lab, auto, stock, report):
    def in_place():
        ca_file(lab).write_bytes(stock)

    def by_rename():
        (draft := ca_file(lab).with_name("draft")).write_bytes(stock)
        draft.rename(ca_file(lab))

    def as_install_does():
        ca_file(lab).unlink()
        time.sleep(0.05)
        in_place()

    hangup = started(lab, auto)
    with load(lab) as statuses:
        for replace in [in_place, by_rename, as_install_does] * 5:
            replace()
            eventually(lambda: our_cas(lab), what="the block")
            time.sleep(0.5)
    # A kubelet that has lost its watch would take a minute.
    eventually(lambda: base.protects(lab, hangup), within=30, what="protection")
    report(f"auto-trust: 15 rewrites, and none of {statuses.total()} requests failed")


def test_a_rewrite_that_removes_a_callers_ca_refuses_that_caller(lab, auto, stock, tmp_path):
    ca = issue(None, "CN=leaving", [CA])
    caller = Caller(issue(ca, "CN=user,O=system:masters").save(tmp_path / "user"))
    ca_file(lab).write_bytes(stock + ca.chain[0].public_bytes(PEM))
    started(lab, auto)
    with caller.connect(lab) as stream:
        assert direct.Http1(stream).request("/healthz")[0] == 200
        ca_file(lab).write_bytes(stock)
        eventually(lambda: direct.Http1(stream).request("/healthz")[0] == 401)
    assert base.kubelet_status(lab, caller) == 401


def test_no_request_fails_while_the_ca_is_withdrawn(lab, auto, stock, report):
    started(lab, auto)
    with load(lab) as statuses, base.key_beside_the_file(lab):
        eventually(lambda: ca_file(lab).read_bytes() == stock, what="the withdrawal")
        before = statuses.total()
        eventually(lambda: statuses.total() > before + 50)
    report(f"auto-trust: a withdrawal, and none of {statuses.total()} requests failed")


def test_a_tenants_apiserver_counts_only_if_it_may_reach_the_file(lab, auto, stock):
    def run_in(pod):
        script = "printf '#!/bin/sh\\nsleep 300; true' >$0; chmod +x $0; $0 >/dev/null 2>&1 &"
        lab.kubectl("exec", pod, "--", "sh", "-c", script, "/tmp/kube-apiserver")
        eventually(lambda: lab.node("pgrep", "-x", "kube-apiserver", check=False).stdout)

    try:
        lab.pod("tenant")
        lab.pod("neighbour", "hostPID: true")
        run_in("tenant")
        started(lab, auto)
        run_in("neighbour")
        eventually(lambda: ca_file(lab).read_bytes() == stock, what="the withdrawal")
    finally:
        lab.kubectl("delete", "pod", "tenant", "neighbour", "--grace-period=1", "--ignore-not-found")
