"""Everyday kubectl works through hangup, and hangup's counters show that it went that way."""

import hashlib
import random
import subprocess
from functools import partial

import pytest

from support import concurrently, eventually
from support.clients import KUBECTLS, SPDY
from support.forward import PortForward, listen_in_pod
from support.runs import MB, Run, Terminal

each_kubectl = pytest.mark.parametrize("kubectl", KUBECTLS, ids=str)


@each_kubectl
def test_exec_keeps_stdout_stderr_and_the_exit_code_apart(lab, serve, kubectl):
    hangup = serve(lab)
    runs = {
        code: kubectl.exec(lab, "box", f"echo out; echo err >&2; exit {code}") for code in (0, 1, 137, 255)
    }
    for code, run in runs.items():
        assert (run.finish(), run.out) == (code, b"out\n")
        assert run.err.startswith(b"err\n") and b"hangup" not in run.err
    assert hangup.opened(kind="exec") == 4
    assert hangup.close_reasons() == {"completed": 4}


def test_kubectl_speaks_the_protocol_that_the_tests_ask_for(lab):
    for kubectl in KUBECTLS:
        run = Run(kubectl.start(lab, "-v=7", "exec", "box", "--", "true"))
        assert run.finish() == 0
        speaks_websocket = b"v5.channel.k8s.io" in run.err and b"POST" not in run.err
        assert speaks_websocket == (kubectl != SPDY and lab.minor >= 30), run.err


@each_kubectl
def test_stdin_arrives_whole_and_then_ends(lab, serve, kubectl):
    hangup = serve(lab)
    for data in (b"", b"x", random.Random(1).randbytes(3 * MB)):
        # containerd can miss an end of stdin that comes before the command has started.
        run = kubectl.exec(lab, "box", "echo ready; md5sum", stdin=subprocess.PIPE).expect(b"ready")
        assert run.feed(data).finish() == 0
        assert run.out.decode() == f"ready\n{hashlib.md5(data).hexdigest()}  -\n"
    assert hangup.close_reasons() == {"completed": 3}


@each_kubectl
def test_a_terminal_is_resized_and_interrupted(lab, serve, kubectl):
    hangup = serve(lab)
    shell = Terminal(partial(kubectl.start, lab, "exec", "-it", "box", "--", "sh")).expect(b"# ")
    for rows, columns in ((24, 80), (50, 132)):
        shell.resize(rows, columns)
        shell.send(f'until [ "$(stty size)" = "{rows} {columns}" ]; do sleep 0.1; done; stty size\r'.encode())
        shell.expect(f"\n{rows} {columns}\r".encode())
    shell.send(b"sh -c 'echo $((6 * 7))s; exec sleep 600'\r")
    shell.expect(b"42s")
    prompts = shell.out.count(b"# ")
    shell.send(b"\x03")
    eventually(lambda: shell.out.count(b"# ") > prompts, what="a prompt after Ctrl-C")
    shell.send(b"exit 3\r")
    assert shell.finish() == 3
    assert hangup.close_reasons() == {"completed": 1}


@each_kubectl
def test_attach_talks_to_the_main_process_and_leaves_it_running(lab, serve, kubectl):
    name = f"cat-{kubectl.protocol}"
    image = ["--image=localhost/busybox:lab", "--image-pull-policy=Never"]
    spec = '--overrides={"spec": {"nodeName": "node1", "terminationGracePeriodSeconds": 0}}'
    lab.kubectl("run", name, *image, spec, "--stdin", "--leave-stdin-open", "--attach=false", "--", "cat")
    lab.kubectl("wait", "--for=condition=Ready", "--timeout=90s", f"pod/{name}")
    hangup = serve(lab)
    for line in (b"first\n", b"second\n"):
        run = Run(kubectl.start(lab, "attach", "-i", name, stdin=subprocess.PIPE))
        run.send(line)
        run.expect(line).process.kill()
        hangup.close_reasons()
    assert hangup.opened(kind="attach") == 2
    assert lab.kubectl("logs", name).stdout == "first\nsecond\n"
    lab.kubectl("delete", "pod", name, "--wait=false")


@each_kubectl
def test_cp_goes_both_ways(lab, serve, kubectl, tmp_path):
    hangup = serve(lab)
    files = {"empty": b"", "deep/er/file": random.Random(2).randbytes(5 * MB)}
    for name, data in files.items():
        (tmp_path / "sent" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sent" / name).write_bytes(data)
    remote = f"box:/tmp/cp-{kubectl.protocol}"
    for source, target in ((tmp_path / "sent", remote), (remote, tmp_path / "back")):
        run = Run(kubectl.start(lab, "cp", source, target))
        assert run.finish() == 0, run
    assert all((tmp_path / "back" / name).read_bytes() == data for name, data in files.items())
    assert hangup.opened(kind="exec") >= 2


@each_kubectl
def test_port_forward_carries_many_connections_at_once(lab, pod, serve, kubectl):
    listen_in_pod(lab, pod, 8080, "cat")
    hangup = serve(lab)
    forward = PortForward(lab, kubectl, pod, 8080)

    def echoed(seed):
        with forward.connect() as connection, connection.makefile("rb") as reader:
            for _ in range(4):
                data = random.Random(seed).randbytes(40_000)
                connection.sendall(data)
                assert reader.read(len(data)) == data

    concurrently(echoed, range(30), at_once=2)
    assert forward.alive
    forward.process.terminate()
    assert sum(hangup.close_reasons().values()) == hangup.opened(kind="portforward") == 1


def test_logs_follow_is_unbuffered_and_outlives_every_deadline(lab, pod, serve):
    def write_log(line):
        lab.kubectl("exec", pod, "--", "sh", "-c", f"echo {line} >/proc/1/fd/1")

    deadlines = ["idle", "stall", "blind-stall", "half-close", "dead-peer", "upgrade", "handshake"]
    hangup = serve(lab, *(f"--{name}-timeout=3s" for name in deadlines))
    logs = Run(SPDY.start(lab, "logs", "-f", pod))
    write_log("before")
    logs.expect(b"before\n")
    with pytest.raises(subprocess.TimeoutExpired):
        logs.process.wait(7)
    write_log("after")
    assert logs.expect(b"after\n").out == b"before\nafter\n"

    hangup.kill()
    logs.finish()  # so the stream did pass through hangup


def test_leaving_logs_follow_cancels_it_in_the_kubelet(lab, serve):
    def open_logs():
        return lab.node("ls", "-l", f"/proc/{lab.pid('kubelet')}/fd", check=False).stdout.count("/main/0.log")

    hangup = serve(lab)
    before = open_logs()
    runs = [Run(SPDY.start(lab, "logs", "-f", "box")) for _ in range(3)]
    eventually(open_logs, lambda now: now >= before + 3, what="the kubelet to follow the log")
    for run in runs:
        run.process.kill()
    eventually(open_logs, lambda now: now <= before, what="the kubelet to stop following")
    assert hangup.metrics()("hangup_requests_total", code="2xx") == 3
