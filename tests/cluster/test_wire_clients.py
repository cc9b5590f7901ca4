"""Clients work when their WebSocket reaches the node, and none of them falls back to SPDY."""

import hashlib
import random
import re
import subprocess
from functools import partial

from support import concurrently
from support.clients import WEBSOCKET
from support.forward import PortForward, listen_in_pod
from support.runs import MB, Run, Terminal
from support.wire import V5_CLIENTS, closes, translations


def verbose(wire, *arguments, **options):
    return Run(WEBSOCKET.start(wire.ours, "-v=6", *arguments, **options))


def upgrade_methods(run):
    """WebSocket upgrades with GET, and SPDY with POST."""
    return set(re.findall(rb"\b(GET|POST)\b.*/pods/[\w-]+/(?:exec|attach|portforward)", run.err))


def assert_translated(hangup, *runs):
    for run in runs:
        assert upgrade_methods(run) == {b"GET"} and b"fallback" not in run.err.lower(), run.err.decode()
    opened = int(hangup.opened())
    assert opened >= len(runs) and translations(hangup) == {"translated": opened}
    assert all(line["translated"] for line in closes(hangup, opened))


def test_exec_carries_stdin_its_end_both_outputs_and_the_exit_code(wire):
    hangup = wire.serve()
    data = random.Random(1).randbytes(3 * MB)
    script = "echo ready; md5sum; echo to-stderr >&2; exit 7"
    run = verbose(wire, "exec", "-i", "box", "--", "sh", "-c", script, stdin=subprocess.PIPE)
    assert run.expect(b"ready").feed(data).finish(60) == 7, run
    assert run.out.decode() == f"ready\n{hashlib.md5(data).hexdigest()}  -\n"
    assert b"to-stderr\n" in run.err
    assert_translated(hangup, run)


def test_with_translation_off_kubectl_falls_back(wire):
    """This kubelet has no translator. It also shows that the other tests here would notice a fallback."""
    hangup = wire.serve("--translate=off")
    run = verbose(wire, "exec", "box", "--", "true")
    assert run.finish(60) == 0, run
    assert upgrade_methods(run) == {b"GET", b"POST"} and b"fallback" in run.err.lower(), run.err.decode()
    assert translations(hangup) == {"off": 1}


def test_attach_talks_to_the_main_process(wire):
    image = ["--image=localhost/busybox:lab", "--image-pull-policy=Never"]
    spec = '--overrides={"spec": {"nodeName": "node1", "terminationGracePeriodSeconds": 0}}'
    lab = wire.stock
    lab.kubectl("run", "cat", *image, spec, "--stdin", "--leave-stdin-open", "--attach=false", "--", "cat")
    lab.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/cat")
    hangup, runs = wire.serve(), []
    for line in (b"first\n", b"second\n"):
        runs.append(run := verbose(wire, "attach", "-i", "cat", stdin=subprocess.PIPE))
        run.send(line)
        run.expect(line).process.kill()
        run.finish(60)
        hangup.close_reasons()
    assert lab.kubectl("logs", "cat").stdout == "first\nsecond\n"
    lab.kubectl("delete", "pod", "cat", "--wait=false")
    assert_translated(hangup, *runs)


def test_cp_goes_both_ways(wire, tmp_path):
    hangup, runs = wire.serve(), []
    data = random.Random(2).randbytes(5 * MB)
    (tmp_path / "sent").write_bytes(data)
    for source, target in ((tmp_path / "sent", "box:/tmp/copy"), ("box:/tmp/copy", tmp_path / "back")):
        runs.append(run := verbose(wire, "cp", source, target))
        assert run.finish(60) == 0, run
    assert (tmp_path / "back").read_bytes() == data
    assert_translated(hangup, *runs)


def test_port_forward_carries_several_connections(wire):
    listen_in_pod(wire.stock, "box", 8080, "cat")
    hangup = wire.serve()
    forward = PortForward(wire.ours, WEBSOCKET, "box", 8080, "-v=6")

    def echo(seed):
        with forward.connect() as connection, connection.makefile("rb") as reader:
            for _ in range(4):
                data = random.Random(seed).randbytes(40_000)
                connection.sendall(data)
                assert reader.read(len(data)) == data

    concurrently(echo, range(10), at_once=2)
    assert forward.alive
    forward.process.terminate()
    forward.finish(60)
    assert_translated(hangup, forward)


def test_a_terminal_is_resized(wire):
    hangup = wire.serve()
    shell = Terminal(partial(WEBSOCKET.start, wire.ours, "exec", "-it", "box", "--", "sh")).expect(b"# ")
    for rows, columns in ((24, 80), (50, 132)):
        shell.resize(rows, columns)
        shell.send(f'until [ "$(stty size)" = "{rows} {columns}" ]; do sleep 0.1; done; stty size\r'.encode())
        shell.expect(f"\n{rows} {columns}\r".encode())
    shell.send(b"exit 3\r")
    assert shell.finish(60) == 3
    assert translations(hangup) == {"translated": 1}


def test_every_client_gets_its_output_and_exit_code(wire):
    hangup = wire.serve()

    def check(case):
        client, code = case
        run = client.exec(wire.ours, "box", f"echo out; echo err >&2; exit {code}")
        assert (run.finish(60), run.out) == (code, b"out\n") and run.err.startswith(b"err\n"), (client, run)

    cases = [(client, code) for client in V5_CLIENTS for code in (0, 7)]
    concurrently(check, cases, at_once=4)
    assert hangup.close_reasons() == {"completed": len(cases)}
    assert translations(hangup) == {"translated": len(cases)}
