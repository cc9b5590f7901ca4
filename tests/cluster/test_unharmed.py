"""Work that succeeds without hangup succeeds with it, even with its deadlines set short."""

import hashlib
import random
import subprocess
import time

import pytest

from support import direct, eventually
from support.clients import KUBE_RS, KUBECTLS
from support.runs import MB

DEAD_PEER_SECONDS = 2
LONGER = 3 * DEAD_PEER_SECONDS


@pytest.fixture
def hangup(lab, serve):
    return serve(lab, f"--dead-peer-timeout={DEAD_PEER_SECONDS}s")


def noise(size):
    return random.Random(size).randbytes(size)


def md5(data):
    return hashlib.md5(data).hexdigest()


def piped(lab, pod, script, data, **reading):
    return [
        kubectl.exec(lab, pod, script, stdin=subprocess.PIPE, **reading).feed(data) for kubectl in KUBECTLS
    ]


def test_200_mb_each_way(lab, pod, hangup):
    data = noise(200 * MB)
    for run in piped(lab, pod, "cat >/tmp/$$ && cat /tmp/$$ && rm /tmp/$$", data):
        assert (run.finish(), len(run.out), md5(run.out)) == (0, len(data), md5(data)), run
    assert hangup.close_reasons() == {"completed": 2}


def test_both_ways_at_once_with_a_slow_reader(lab, pod, hangup):
    data = noise(40 * MB)
    for run in piped(lab, pod, "cat", data, rate=5 * MB):
        assert (run.finish(), len(run.out), md5(run.out)) == (0, len(data), md5(data)), run
    assert hangup.close_reasons() == {"completed": 2}


def test_a_process_that_reads_its_input_late(lab, pod, hangup):
    data = noise(30 * MB)
    for run in piped(lab, pod, f"sleep {LONGER}; md5sum", data):
        assert (run.finish(), run.out[:32].decode()) == (0, md5(data)), run
    assert hangup.close_reasons() == {"completed": 2}


def test_a_process_that_writes_30_mb_before_it_reads(lab, pod, hangup):
    data = noise(30 * MB)
    for run in piped(lab, pod, f"head -c {30 * MB} /dev/zero; md5sum", data):
        assert (run.finish(), run.out[30 * MB :][:32].decode()) == (0, md5(data)), run
    assert hangup.close_reasons() == {"completed": 2}


def test_a_reader_that_pauses_for_longer_than_the_dead_peer_timeout(lab, pod, hangup):
    clients = [*KUBECTLS, KUBE_RS]
    runs = [client.exec(lab, pod, f"head -c {60 * MB} /dev/zero; exit 7", paused=True) for client in clients]
    eventually(hangup.opened, lambda count: count == len(runs))
    time.sleep(LONGER + 2)
    assert not hangup.metrics()("hangup_sessions_closed_total")
    for run in runs:
        run.reading.set()
    for run in runs:
        assert (run.finish(), len(run.out)) == (7, 60 * MB), run
    assert hangup.close_reasons() == {"completed": len(runs)}


@pytest.mark.parametrize("delay", [0, 1], ids=["read-at-once", "read-late"])
@pytest.mark.parametrize("path", ["stock", "hangup"])
def test_a_client_that_uploads_and_leaves(lab, pod, serve, path, delay):
    """Before v5 a WebSocket cannot end stdin, so clients close instead, with their input still queued."""
    port = serve(lab, redirect=False).port if path == "hangup" else direct.KUBELET_PORT
    data = noise(3 * MB)
    # Through a pipe, so that the shell keeps stdout open: the runtime ends stdin along with it.
    script = f"echo ready; sleep {delay}; cat | cat >/tmp/upload"
    stream = direct.apiserver(lab).connect(lab, port)
    session = direct.ChannelSession(stream, direct.exec_path(pod, script, stdin=True))
    while session.receive() != (direct.STDOUT, b"ready\n"):
        pass
    for start in range(0, len(data), 32 * 1024):
        session.send(data[start : start + 32 * 1024])
    stream.close()

    def received():
        return lab.kubectl(
            "exec", pod, "--", "sh", "-c", "md5sum /tmp/upload; wc -c /tmp/upload", check=False
        ).stdout

    eventually(received, lambda text: text.startswith(md5(data)), within=30, what="the whole upload")
