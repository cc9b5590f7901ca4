"""`status`, `doctor`, `sessions`, the metrics and the audit line tell the truth about the guard."""

import subprocess

import pytest

from support import LeakMeter, concurrently, direct
from support.runs import MB
from support.takeover import closed_guards, doctors_finding, node_guard, session_guards, status

NO_NET_ADMIN = "no NET_ADMIN"
GUARDS = {
    (): "takeover",
    ("--observe",): "takeover",
    ("--pacing=on",): "takeover",
    ("--takeover=off",): "pacer",
    ("--takeover=off", "--observe"): "none",
    ("--takeover=off", "--pacing=off"): "none",
    (NO_NET_ADMIN,): "pacer",
    (NO_NET_ADMIN, "--observe"): "none",
}


@pytest.mark.parametrize("setting", GUARDS, ids=lambda setting: " ".join(setting) or "default")
def test_every_view_names_the_guard_from_start_up_on(cluster, setting):
    guard, flags = GUARDS[setting], [flag for flag in setting if flag != NO_NET_ADMIN]
    taken_over = guard == "takeover"
    meter, hangup = LeakMeter(cluster.lab), cluster.serve(*flags, net_admin=NO_NET_ADMIN not in setting)
    assert node_guard(hangup) == ("unproven" if taken_over else guard)
    finding = doctors_finding(hangup)
    if taken_over:
        assert "unproven" in finding["detail"]
    else:
        cause = "NET_ADMIN" if NO_NET_ADMIN in setting else "--takeover"
        assert finding["verdict"] == "warn" and cause in finding["detail"]
        assert cause in status(hangup)["guard_obstacle"]

    with cluster.session(direct.exec_path("box", "cat", stdin=True)).stream:
        meter.wait_for(0 if taken_over else 2, within=5)
        assert session_guards(hangup) == hangup.metrics().by("hangup_session_guards", "guard") == {guard: 1}
    assert closed_guards(hangup) == [guard]
    assert node_guard(hangup) == guard
    if taken_over:
        finding = doctors_finding(hangup)
        assert finding["verdict"] == "ok" and "unproven" not in finding["detail"]
        assert status(hangup)["guard_obstacle"] is None


def test_an_upload_to_a_late_reader_succeeds_as_the_guard_promised(cluster, scale, report):
    """A paced WebSocket upload times out after a minute, so only --full can tell pacing by its harm."""
    script, hangups, runs = f"echo ready; sleep {scale(1, 80)}; wc -c", [], []
    for flags in ((), ("--observe",)):
        hangups.append(cluster.serve(*flags))
        uploads = [route.exec("box", script, subprocess.PIPE) for route in cluster.kubectls * scale(1, 3)]
        runs += concurrently(lambda run: run.expect(b"ready").feed(bytes(6 * MB)), uploads)
    for run in runs:
        assert (run.finish(), run.out) == (0, b"ready\n%d\n" % (6 * MB)), run
    for hangup in hangups:
        assert (closed_guards(hangup), node_guard(hangup)) == (["takeover"] * len(uploads), "takeover")
    report(
        f"takeover: {len(runs)} of {len(runs)} uploads of 6 MB reach a reader that is {scale(1, 80)} s late"
    )
