"""Where the takeover lapses, sessions go through the kubelet and no exec fails."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import eventually
from support.loopback import overwriting
from support.takeover import closed_guards, doctors_finding, node_guard, outcomes, status

MISSES_BEFORE_PACING = 5
RELOADS = [
    "nft flush ruleset",
    'nft list ruleset >"$1"; nft flush ruleset; nft -f "$1"',
    '{ echo flush ruleset; nft list ruleset; } >"$1"; nft -f "$1"',
    'nft list ruleset >"$1"; nft -f "$1"',
]


@contextmanager
def steady_execs(cluster):
    """Runs execs back to back on kubectl's routes and straight to the node. Yields the count of each."""
    passed, stop = Counter(), threading.Event()

    def repeat(name, check):
        while not stop.is_set():
            check()
            passed[name] += 1
            stop.wait(0.1)

    checks = {route.name: route.check_exec for route in cluster.kubectls} | {
        "direct": cluster.check_direct_exec
    }
    with ThreadPoolExecutor(len(checks)) as pool:
        loops = [pool.submit(repeat, *check) for check in checks.items()]

        def go_on(execs):
            goals = {name: passed[name] + execs for name in checks}
            eventually(lambda: any(loop.done() for loop in loops) or Counter(goals) <= passed, within=300)
            for loop in loops:
                assert not loop.done() or loop.result()
            return passed.total()

        try:
            yield go_on
        finally:
            stop.set()
    for loop in loops:
        loop.result()


def wait_for_a_takeover(hangup):
    before = outcomes(hangup).get("taken_over", 0)
    eventually(lambda: outcomes(hangup).get("taken_over", 0) > before + 4, within=45, what="more takeovers")


def test_a_flushed_or_restored_ruleset_fails_no_exec(cluster, scale, report):
    lab, hangup = cluster.lab, cluster.serve("--redirect")
    with steady_execs(cluster) as go_on:
        for reload in RELOADS * scale(1, 4):
            lab.node("sh", "-ec", reload, "sh", lab.dir / "ruleset")
            eventually(cluster.tables, what="the table to be put back")
            wait_for_a_takeover(hangup)
        passed = go_on(1)
    assert "pacer" not in closed_guards(hangup) and node_guard(hangup) == "takeover"
    report(f"takeover: 0 of {passed} execs fail in {scale(1, 4) * len(RELOADS)} reloads; {outcomes(hangup)}")


@pytest.mark.full
def test_a_ruleset_saved_under_an_earlier_hangup_fails_no_exec(cluster):
    lab, earlier = cluster.lab, cluster.serve("--redirect")
    saved = lab.node("nft", "list", "ruleset").stdout
    lab.kill(earlier.name, "TERM")
    hangup = cluster.serve("--redirect")
    with steady_execs(cluster) as go_on:
        lab.node("nft", "-f", "-", input=f"flush ruleset\n{saved}")
        go_on(1)
        wait_for_a_takeover(hangup)
    assert "pacer" not in closed_guards(hangup) and node_guard(hangup) == "takeover"


def test_a_passing_lapse_paces_nothing(cluster):
    hangup = cluster.serve()
    cluster.check_direct_exec()
    (table,) = cluster.tables()

    def lapse():
        cluster.lab.node("nft", f"add table inet {table}; delete table inet {table}")
        cluster.check_direct_exec()
        return hangup.opened() - outcomes(hangup)["taken_over"]

    eventually(lapse, lambda missed: missed >= 2 * MISSES_BEFORE_PACING, what="sessions with no rule")
    eventually(cluster.tables, what="the table to be put back")
    cluster.check_direct_exec()
    guards = closed_guards(hangup)
    assert (set(guards), guards[-1], node_guard(hangup)) == ({"takeover", "none"}, "takeover", "takeover")


@pytest.mark.parametrize(
    ("flags", "guard"),
    [((), "pacer"), pytest.param(("--observe",), "none", marks=pytest.mark.full)],
    ids=["enforce", "observe"],
)
def test_a_node_that_misses_every_session_says_so_and_paces_unless_it_observes(cluster, flags, guard):
    """A valid character in place of the spoiled one hides each marked request from hangup's rule."""
    hangup = cluster.serve(*flags)
    secret, (_, port) = cluster.marked_request().secret, cluster.runtime_listener()
    with cluster.rule("hide", "output", *overwriting(secret, port, b"~")):
        for _ in range(MISSES_BEFORE_PACING):
            cluster.check_direct_exec()
        eventually(lambda: node_guard(hangup), lambda now: now == guard, within=10, what=f"the guard {guard}")
        assert status(hangup)["guard_obstacle"] and doctors_finding(hangup)["verdict"] == "warn"
        cluster.check_execs()
    guards = closed_guards(hangup)
    assert guards[:MISSES_BEFORE_PACING] == ["takeover", *["none"] * (MISSES_BEFORE_PACING - 1)]
    assert guards[-len(cluster.routes) :] == [guard] * len(cluster.routes)
    assert outcomes(hangup) == {"taken_over": 1, "missed": len(guards) - 1}

    cluster.check_direct_exec()
    assert (closed_guards(hangup)[-1], node_guard(hangup)) == ("takeover", "takeover")


def lose_copies(cluster):
    secret, (_, port) = cluster.marked_request().secret, cluster.runtime_listener()
    return cluster.rule("spoil", "output", *overwriting(secret, port, b" "))


def test_lost_copies_fail_no_exec_and_stop_the_marking(cluster, scale, report):
    """Each lost copy leaves a token unspent, so hangup must not go on marking."""
    hangup, rounds = cluster.serve(), scale(1, 5)
    with lose_copies(cluster):
        for _ in range(rounds):
            cluster.check_execs()
        lost = outcomes(hangup)["copy_lost"]
        for _ in range(MISSES_BEFORE_PACING):
            cluster.check_direct_exec()
        assert node_guard(hangup) == "none" and status(hangup)["guard_obstacle"]
    count = rounds * len(cluster.routes) + MISSES_BEFORE_PACING
    assert lost <= len(cluster.routes)
    assert outcomes(hangup) == {"taken_over": 1, "copy_lost": lost, "unmarked": count - lost}
    assert closed_guards(hangup) == ["takeover", *["none"] * count]
    report(f"takeover: 0 of {count} execs fail with copies lost; {outcomes(hangup)}")


@pytest.mark.full
def test_the_marking_begins_again_after_a_lost_copy(cluster):
    hangup = cluster.serve()
    with lose_copies(cluster):
        cluster.check_direct_exec()
    eventually(
        lambda: hangup.metrics()("hangup_guard", guard="none") == 0, within=120, what="the pause to end"
    )
    cluster.check_direct_exec()
    assert closed_guards(hangup) == ["takeover", "none", "takeover"] and node_guard(hangup) == "takeover"


def test_with_no_net_admin_no_exec_fails(cluster, scale):
    hangup = cluster.serve(net_admin=False)
    for _ in range(scale(1, 5)):
        cluster.check_execs()
    assert closed_guards(hangup) == ["pacer"] * scale(1, 5) * len(cluster.routes)


def test_the_release_before_the_takeover_hands_over_and_no_exec_fails(cluster, scale, report):
    if not (released := os.environ.get("HANGUP_RELEASED_BIN")):
        pytest.skip("HANGUP_RELEASED_BIN does not name a build of the last release")
    old = cluster.serve("--redirect", binary=Path(released))
    shells = [route.shell() for route in cluster.routes]
    with steady_execs(cluster) as go_on:
        go_on(scale(1, 10))
        new = cluster.serve("--redirect", port=old.port, env={"HANGUP_ADMIN_SOCKET": str(old.admin_socket)})
        go_on(scale(1, 5))
        old.signal("TERM")
        go_on(scale(2, 10))
        for shell in shells:
            shell.send(b"still there\n")
            shell.expect(b"still there\n").process.kill()
        eventually(lambda: not old.running(), what="the old process to end")
        passed = go_on(scale(1, 10))
    assert set(closed_guards(new)) == {"takeover"}
    report(f"takeover: 0 of {passed} execs fail in a handover from the last release; {outcomes(new)}")
