"""A command that exits with input unread ends its session, and no live process loses input by that."""

import hashlib
import random
import subprocess
import time
from collections import Counter

import pytest

from support import Lab, concurrently, eventually
from support.clients import KUBECTLS, PYTHON, SPDY
from support.runs import MB, Run

pytestmark = pytest.mark.full

READS_A_LITTLE = "head -c 1000 | wc -c; exit 3"
# More than two pipes and the shim's buffer hold, so containerd blocks. It has the rest in hand by then,
# and so loses none of it when the command closes its output.
BLOCKING = 180_000
WAIT = "until [ -e /tmp/go ]; do sleep 1; done"


@pytest.fixture(scope="module", params=["1.6", "2"], ids="containerd-{}".format)
def shared_lab(request):
    with Lab(LAB_CONTAINERD=request.param) as lab:
        lab.pod("other", "securityContext: {runAsUser: 1000}")
        yield lab


@pytest.fixture
def serve_with(lab, serve, monkeypatch, pytestconfig):
    """Starts hangup with the chart's default capabilities and the given ones."""

    def start(capabilities):
        default = "" if pytestconfig.getoption("--without-net-admin") else ",+net_admin"
        only = ("setpriv", f"--bounding-set=-all{default}{capabilities}")
        monkeypatch.setattr("support.hangup.WITHOUT_NET_ADMIN", only)
        return serve(lab, net_admin=False)

    return start


@pytest.fixture
def hangup(serve_with):
    return serve_with(",+sys_ptrace,+kill,+dac_read_search")


def blocked_and_gone(lab, client=SPDY):
    """The command waits, so that containerd is sure to be blocked when it exits."""
    return client.exec(lab, "other", f"sleep 2; {READS_A_LITTLE}", subprocess.PIPE).feed(bytes(MB))


def test_every_run_ends_with_its_own_exit_code(lab, hangup, report, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(8 * MB))

    def outcome(case):
        command, kubectl = case
        if command == "exec":
            run = kubectl.exec(lab, "other", READS_A_LITTLE, subprocess.PIPE).feed(bytes(MB))
        else:
            run = Run(kubectl.start(lab, "cp", file, "other:/etc/file"))
        eventually(lambda: run.out or run.err or not run.alive, within=120, what="the command's last words")
        exited = time.monotonic()
        code = run.finish(120)
        last_words = b"1000" in run.out if command == "exec" else b"Permission denied" in run.err
        assert last_words and f"terminated with exit code {code}".encode() in run.err, run
        return (command, code), time.monotonic() - exited

    cases = [(command, kubectl) for command in ("exec", "cp") for kubectl in KUBECTLS] * 50
    endings, waits = zip(*concurrently(outcome, cases, at_once=10), strict=True)
    report(f"containerd {lab.containerd}, input unread: 200 runs ended within {max(waits):.1f} s of the exit")
    assert Counter(endings) == {("exec", 3): 100, ("cp", 1): 100}
    assert hangup.close_reasons() == {"completed": hangup.opened()}


def test_only_input_that_no_process_can_read_is_dropped(lab, hangup, tmp_path):
    """They share a pod, and so a shim, with commands whose input is dropped."""
    closed = "exec >/dev/null 2>&1"
    scripts = {
        "closed": f"sleep 3; {closed}; {WAIT}; cat >/tmp/closed; exit 4",
        "moved": f"sleep 3; {closed} 7<&0 </dev/null; {WAIT}; cat <&7 >/tmp/moved; exit 4",
        "child": f"exec 7<&0; sleep 3; {closed}; ({WAIT}; cat <&7 >/tmp/child) & exit 4",
        "daemon": f"exec 7<&0; sleep 3; {closed}; setsid sh -c '{WAIT}; cat <&7 >/tmp/daemon' & exit 4",
    }
    data = random.Random(1).randbytes(BLOCKING)
    (file := tmp_path / "input").write_bytes(data)
    runs = []
    for script in scripts.values():
        with file.open("rb") as stdin:
            runs.append(SPDY.exec(lab, "other", f"echo up; {script}", stdin).expect(b"up"))
    bystander = SPDY.exec(lab, "other", f"({WAIT}) >/dev/null 2>&1 & sleep 2; exit 5", subprocess.PIPE)
    assert bystander.feed(bytes(MB)).finish(120) == 5
    for client in (SPDY, PYTHON):
        assert blocked_and_gone(lab, client).finish(120) == 3

    assert all(run.alive for run in runs), runs
    lab.kubectl("exec", "other", "--", "touch", "/tmp/go")
    assert [run.finish() for run in runs] == [4] * len(runs)
    paths = [f"/tmp/{name}" for name in scripts]
    eventually(
        lambda: lab.kubectl("exec", "other", "--", "md5sum", *paths, check=False).stdout.split()[::2],
        ([hashlib.md5(data).hexdigest()] * len(paths)).__eq__,
    )


def test_without_the_grants_it_hangs_and_reading_to_the_end_is_the_way_round(lab, serve_with):
    serve_with("")
    hanging = blocked_and_gone(lab).expect(b"1000")
    script = "head -c 1000 | wc -c; cat >/dev/null; exit 3"
    assert SPDY.exec(lab, "other", script, subprocess.PIPE).feed(bytes(MB)).finish() == 3
    time.sleep(5)
    assert hanging.alive


def test_a_shell_that_outlives_its_redirection_gets_the_whole_upload(lab, hangup):
    """The manual's way round containerd's ending of stdin when stdout closes."""
    data = random.Random(2).randbytes(8 << 20)
    assert SPDY.exec(lab, "other", "cat >/tmp/f; exit $?", subprocess.PIPE).feed(data).finish() == 0
    assert hashlib.md5(data).hexdigest() in lab.kubectl("exec", "other", "--", "md5sum", "/tmp/f").stdout
