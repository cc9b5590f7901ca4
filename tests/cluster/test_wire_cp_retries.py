"""`kubectl cp --retries` resumes only after an end that looks like success, so hangup gives it one."""

import os
import random
import re
import select

import pytest

from support import eventually
from support.clients import KUBECTLS
from support.runs import MB, Run
from support.wire import closes

# More than the buffers on the way can hold, so the runtime is still sending when the cut comes.
SIZE = 60 * MB


@pytest.fixture(scope="module")
def data():
    return random.Random(4).randbytes(SIZE)


class Copy(Run):
    """It lands in a named pipe, which is not read until `reading` is set."""

    def __init__(self, lab, kubectl, path):
        os.mkfifo(path)
        self.messages = path.with_suffix(".out")
        with self.messages.open("wb") as stdout:
            process = kubectl.start(lab, "cp", "--retries=5", "box:/tmp/large", path, stdout=stdout)
        self._pipe = os.open(path, os.O_RDWR)
        super().__init__(process, source=self._pipe, paused=True)

    def begun(self):
        return bool(select.select([self._pipe], [], [], 0)[0])

    def resumed(self):
        return "Resuming copy" in self.messages.read_text()


def start_copies(lab, folder):
    """Returns when each copy has begun, and holds them all there."""
    folder.mkdir()
    copies = [Copy(lab, kubectl, folder / kubectl.protocol) for kubectl in KUBECTLS]
    eventually(lambda: all(copy.begun() for copy in copies), what="the copies to begin")
    return copies


def reset_the_kubelets_streams(lab):
    listening = lab.node("ss", "-Hltnp").stdout
    [address] = re.findall(r'(127\.0\.0\.1:\d+) .*"containerd"', listening)
    assert address in lab.node("ss", "-HtnK", "dst", address).stdout


def outcomes(copies, data):
    for copy in copies:
        copy.reading.set()
    return [{"exit": it.finish(90), "whole": it.out == data, "resumed": it.resumed()} for it in copies]


def test_a_copy_resumes_after_the_kubelet_loses_the_runtime(wire, data, tmp_path, report):
    wire.put("box", "/tmp/large", data)
    wire.serve()
    copies = start_copies(wire.ours, tmp_path / "ours") + start_copies(wire.stock, tmp_path / "stock")
    reset_the_kubelets_streams(wire.stock)
    got = outcomes(copies, data)
    report(f"wire: cp --retries over SPDY and WebSocket after a reset: {got[:2]}; stock {got[2:]}")
    resumed = {"exit": 0, "whole": True, "resumed": True}
    assert resumed in got[2:], f"stock did not resume, so this test shows nothing: {copies[2:]}"
    assert got[:2] == [resumed, resumed], copies[:2]


def test_a_drain_never_leaves_a_short_copy_with_exit_0(wire, data, tmp_path, report):
    wire.put("box", "/tmp/large", data)
    draining = wire.serve("--drain-timeout=1ms")
    copies = start_copies(wire.ours, tmp_path / "ours")
    wire.serve()  # where a retry would go
    draining.signal("TERM")
    eventually(lambda: "drain" in draining.log(), what="the drain to begin")
    got = outcomes(copies, data)
    report(f"wire: cp --retries over SPDY and WebSocket after a drain: {got}")
    assert [line["reason"] for line in closes(draining, 2)] == ["shutdown"] * 2
    assert all(it["whole"] or it["exit"] != 0 for it in got), copies


def test_a_cut_between_two_files_leaves_no_short_copy(wire, tmp_path, report):
    """There an end with no status could pass for the end of the archive."""
    # Eight folders and each file take 4 KiB of the archive, which is what tar writes at a time.
    entry, count, folder = 4096, 12_000, "/tmp/many/1/2/3/4/5/6/7"
    fill = f"for i in $(seq {count}); do printf %0{entry - 512}d 0 >x$i; done"
    wire.stock.kubectl("exec", "box", "--", "sh", "-c", f"mkdir -p {folder} && cd {folder} && {fill}")
    wire.serve()
    for kubectl in KUBECTLS:
        target = tmp_path / kubectl.protocol
        copy = Run(kubectl.start(wire.ours, "cp", "--retries=5", "box:/tmp/many", target))
        eventually(target.exists, what="the copy to begin")
        reset_the_kubelets_streams(wire.stock)
        assert copy.finish(90) == 0, copy
        [offset] = map(int, re.findall(rb"Resuming copy at (\d+) bytes", copy.out))
        report(f"wire: cp --retries by {kubectl} is cut {offset % entry} bytes into an entry")
        sizes = [path.stat().st_size for path in target.rglob("x*")]
        assert sizes == [entry - 512] * count
        if offset % entry:
            pytest.skip("the cut fell inside a file, so this run shows nothing")
