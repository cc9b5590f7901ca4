"""Slow readers get the end of their output."""

import hashlib
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from support.clients import CLIENTS, KUBECTLS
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


def download(lab, pod, serve, report, rounds):
    """Each round runs its cells at once, without hangup and with it."""
    made = lab.kubectl("exec", pod, "--", "sh", "-c", f"head -c {SIZE} /dev/urandom | tee /tmp/file | md5sum")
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
    rounds = [kubectl_cells * scale(2, 10) for _ in range(scale(1, 5))]
    rounds[-1] += other_cells
    download(lab, pod, serve, report, rounds)
