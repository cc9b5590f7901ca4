"""Slow readers get the end of their output."""

import hashlib
import os
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from websocket import WebSocketException

from support import concurrently, direct
from support.clients import CLIENTS, KUBECTLS
from support.forward import PortForward, listen_in_pod
from support.runs import MB, Run

SIZE = 20 * MB
RATE = 1 * MB
PATHS = ("hangup", "stock")


def cat(lab, pod, client):
    return client.exec(lab, pod, "cat /tmp/file", rate=RATE)


def cp(lab, pod, kubectl):
    """The copy lands in a named pipe, which stands in for a slow disk."""
    pipe = Path(tempfile.mkdtemp(dir=lab.dir)) / "copy"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDWR)
    process = kubectl.start(lab, "cp", f"{pod}:/tmp/file", pipe, stdout=subprocess.DEVNULL)
    return Run(process, rate=RATE, source=reader)


def forwarded(lab, pod, kubectl):
    port = PortForward(lab, kubectl, pod, 8080).local_port()
    return Run(lab.popen("socat", "-u", f"TCP:127.0.0.1:{port}", "-"), rate=RATE)


def download(lab, pod, serve, report, rounds):
    """Each round runs its cells at once, without hangup and with it."""
    made = lab.kubectl("exec", pod, "--", "sh", "-c", f"head -c {SIZE} /dev/urandom | tee /tmp/file | md5sum")
    listen_in_pod(lab, pod, 8080, "cat /tmp/file")
    hangup = serve(lab)
    tally, failures = Counter(), []
    for cells in rounds:
        runs = []
        for path, port in zip(PATHS, (hangup.port, None), strict=True):
            lab.redirect(port)
            started = [(f"{how.__name__} {client}", path, how(lab, pod, client)) for how, client in cells]
            runs += [(cell, path, run.expect()) for cell, path, run in started]
        for cell, path, run in runs:
            code, whole = run.finish(), hashlib.md5(run.out).hexdigest() == made.stdout[:32]
            tally[cell, path, "runs"] += 1
            tally[cell, path, "whole"] += whole
            tally[cell, path, "silent"] += not whole and code == 0
            if path == "hangup" and (code != 0 or not whole):
                failures.append(f"{cell}: exit {code}, {len(run.out)} bytes, {bytes(run.err[-300:])}")

    for cell in dict.fromkeys(cell for cell, _, _ in tally):
        ours, stock = (f"{tally[cell, path, 'whole']} of {tally[cell, path, 'runs']}" for path in PATHS)
        silent = tally[cell, "stock", "silent"]
        report(f"slow reader, {cell}: whole in {ours} with hangup; stock {stock}, {silent} short with exit 0")
    assert not failures, "\n".join(failures)
    assert hangup.opened() == sum(map(len, rounds))


def test_slow_readers_get_everything(lab, pod, serve, report, scale):
    kubectl_cells = [(how, kubectl) for how in (cat, cp) for kubectl in KUBECTLS]
    other_cells = [(cat, client) for client in CLIENTS if client not in KUBECTLS]
    other_cells += [(forwarded, kubectl) for kubectl in KUBECTLS]
    rounds = [kubectl_cells * scale(2, 10) for _ in range(scale(1, 5))]
    rounds[-1] += other_cells
    download(lab, pod, serve, report, rounds)


def test_slow_websocket_readers_that_ping_the_node_directly(lab, serve, report):
    size, rate = 12 * MB, 3 * MB
    hangup = serve(lab, redirect=False)

    def read(case):
        port, protocol = case
        path = direct.exec_path("box", f"head -c {size} /dev/zero")
        session = direct.ChannelSession(direct.apiserver(lab).connect(lab, port), path, protocol)
        got, pinged_at = 0, 0
        with session.stream, suppress(OSError, WebSocketException):
            while (message := session.receive())[0] != direct.ERROR:
                got += len(message[1])
                time.sleep(len(message[1]) / rate)
                if got - pinged_at > MB:
                    session.ping()
                    pinged_at = got
        return got

    protocols = ["v4.channel.k8s.io", "v4.base64.channel.k8s.io"]
    got = concurrently(
        read, [(port, name) for port in (hangup.port, direct.KUBELET_PORT) for name in protocols]
    )
    report(f"slow WebSocket v4 readers of {size} bytes get {got[:2]} with hangup; stock {got[2:]}")
    assert got[:2] == [size, size]
