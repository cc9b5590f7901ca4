"""The end of stdin on a terminal, when the client's WebSocket reaches the node."""

import subprocess
import sys

import pytest

from support import eventually
from support.clients import FOLDER
from support.runs import Run
from support.wire import SETTINGS, Wire, translations

LINES = b"".join(b"%d\r\n" % number for number in range(1, 200_001))


@pytest.fixture(params=["2", pytest.param("1.6", marks=pytest.mark.full)])
def runtime(request, new_lab, serve):
    """The wire with this release of containerd."""
    if request.param == SETTINGS["LAB_CONTAINERD"]:
        return request.getfixturevalue("wire")
    request.getfixturevalue("wire_lab")  # It skips on a Kubernetes that is too old.
    return Wire(new_lab(**SETTINGS | {"LAB_CONTAINERD": request.param}), serve)


def type_and_end(lab, keys, *words):
    client = lab.popen(sys.executable, FOLDER / "python_terminal.py", *words, stdin=subprocess.PIPE)
    return Run(client).feed(keys)


def test_a_commands_output_goes_on(runtime):
    def check():
        run = type_and_end(runtime.ours, b"go\n", "box", "sh", "-c", "read word; seq 200000; exit 3")
        assert run.finish(60) == 3, run
        assert run.out.endswith(LINES), run

    check()
    hangup = runtime.serve()
    check()
    assert translations(hangup) == {"translated": 1}


@pytest.mark.full
def test_an_attach_detaches(runtime):
    lab = runtime.stock
    image = ["--image=localhost/busybox:lab", "--image-pull-policy=Never"]
    spec = '--overrides={"spec": {"nodeName": "node1", "terminationGracePeriodSeconds": 0}}'
    lab.kubectl("run", "console", *image, spec, "-it", "--leave-stdin-open", "--attach=false", "--", "cat")
    lab.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/console")
    hangup = runtime.serve()
    for side, word in ((runtime.stock, "first"), (runtime.ours, "second")):
        run = type_and_end(side, f"{word}\n".encode(), "console")
        assert run.finish(60) == 0, run
        eventually(lambda word=word: word in lab.kubectl("logs", "console").stdout)
    lab.kubectl("delete", "pod", "console", "--wait=false")
    assert translations(hangup) == {"translated": 1}
