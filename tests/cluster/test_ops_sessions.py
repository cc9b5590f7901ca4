"""`hangup sessions`, `hangup kill` and the audit line, with real clients."""

import re

from support import NODE_IP, eventually
from support.ops import Shell, audit_lines, command, sessions


def test_killing_one_of_three_sessions_fails_only_its_client(lab, serve):
    hangup = serve(lab)
    socket = ("--admin-socket", hangup.admin_socket)
    first, second, third = Shell(lab), Shell(lab), Shell(lab)
    listed = sessions(lab, *socket)
    assert [(session["pod"], session["kind"]) for session in listed] == [("box", "exec")] * 3
    ids = [session["id"] for session in listed]

    assert command(lab, "kill", ids[1], *socket).stdout == f"killed {ids[1]}\n"
    status, message = second.failure()
    assert status == 255 and "hangup: the session was killed by the node's operator" in message
    assert first.answers() and third.answers()
    assert first.finish() == third.finish() == 0

    hangup.close_reasons()
    assert command(lab, "kill", ids[1], *socket, check=False).returncode == 1
    lab.kill(hangup.name, "TERM")
    closes = sorted(
        (line["id"], line["reason"], line["exit_code"]) for line in audit_lines(hangup.log(), "close")
    )
    assert closes == [(ids[0], "completed", 0), (ids[1], "killed", 255), (ids[2], "completed", 0)]


def test_killing_all_fails_every_client_and_is_no_failure_when_there_is_none(lab, serve):
    kill_all = ("kill", "--all", "--admin-socket", serve(lab).admin_socket)
    assert command(lab, *kill_all).stdout == ""
    shells = [Shell(lab) for _ in range(3)]
    assert len(command(lab, *kill_all).stdout.splitlines()) == 3
    assert [shell.failure()[0] for shell in shells] == [255] * 3
    assert Shell(lab).answers()


def test_control_characters_reach_no_terminal_or_log(lab, serve):
    hangup = serve(lab, "--audit-commands", "--log-level=debug")
    lab.start_kubectl("exec", "box", "--", "sh", "-c", "sleep 60", "\x1b[2J\n\u009b\u202e")
    eventually(hangup.opened)
    # No pod can have such a name, but a caller at the kubelet's port can ask for one.
    upgrade = ["--http1.1", "-H", "connection: Upgrade", "-H", "upgrade: SPDY/3.1"]
    url = f"https://{NODE_IP}:10250/exec/default/%1b%5b2J%0a%c2%9b/main"
    lab.control("curl", "-sk", "--noproxy", "*", *upgrade, url)
    # On 1.29 kubectl's own first try, over WebSocket, is refused too.
    refused = eventually(lambda: [it for it in audit_lines(hangup.log(), "refused") if it["via"] == "direct"])

    assert refused[0]["pod"] == r"\u{1b}[2J\n\u{9b}"
    assert audit_lines(hangup.log(), "open")[0]["command"][3] == r"\u{1b}[2J\n\u{9b}\u{202e}"
    socket = ("--admin-socket", hangup.admin_socket)
    complaint = command(lab, "kill", "--pod", "\x1b[2J", *socket, check=False).stderr
    for text in (hangup.log(), command(lab, "sessions", *socket).stdout, complaint):
        assert text and not re.search("[\0-\t\x0b-\x1f\x7f-\x9f\u202e]", text)
