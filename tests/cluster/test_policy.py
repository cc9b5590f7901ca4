"""Policy rules and the hanging up of abandoned commands. `--containerd 2` runs them on that runtime."""

import hashlib
import json
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from support import Hangup, Lab, concurrently, direct, eventually
from support.clients import KUBECTLS, SPDY, WEBSOCKET, Kubectl
from support.hangup import BINARY
from support.node import Json
from support.node import pod as pod_manifest
from support.runs import Run, Terminal

HANG_UP = {"abandoned": "hangUp"}
STOPPED = {"hung_up", "killed", "ended"}
NOHUP = b"(trap '' HUP; exec sleep 668 </dev/null >/dev/null 2>&1)"  # the image has no such program
# Says its pid, and notes any signal that can be caught.
WITNESS = "trap 'echo $$ >>/tmp/signalled; exit' HUP CONT TERM INT; echo pid=$$.; sleep 900 & wait; true"


class Policed:
    """A hangup with a policy file, and a namespace `prod` whose pod is also named box."""

    def __init__(self, lab: Lab, serve: Callable[..., Hangup], folder: Path, *rules: Json) -> None:
        self.lab, self.file, self.log = lab, folder / "policy.yaml", folder / "audit.jsonl"
        self.write(*rules)
        self.hangup = serve(lab, f"--policy={self.file}", f"--audit-log={self.log}")

    def write(self, *rules: Json) -> None:
        self.file.write_text(json.dumps({"version": 1, "rules": rules}))

    def audit(self, event: str) -> list[Json]:
        lines = (json.loads(line) for line in self.log.read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    def outcomes(self, count: int) -> list[str]:
        lines = eventually(lambda: self.audit("abandoned"), lambda found: len(found) >= count)
        return [line["outcome"] for line in lines]

    def operate(self, *words: str) -> tuple[str, str]:
        done = self.lab.node(BINARY, *words, f"--admin-socket={self.hangup.admin_socket}")
        return done.stdout, done.stderr

    def newest_session(self) -> str:
        return str(json.loads(self.operate("sessions", "-o", "json")[0])["sessions"][-1]["id"])


@pytest.fixture
def policed(lab, serve, tmp_path):
    return partial(Policed, lab, serve, tmp_path)


@pytest.fixture(scope="module")
def prod(shared_lab):
    shared_lab.kubectl("create", "namespace", "prod")
    start_pod(shared_lab, pod_manifest("box"), "prod")
    yield
    shared_lab.kubectl("delete", "pod", "-n", "prod", "box", "--wait=false")


class Box:
    """The pod prod/box."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self._own = self.pids()

    def run(self, script: str) -> str:
        return self.lab.kubectl("exec", "-n", "prod", "box", "--", "sh", "-c", script).stdout

    def pids(self) -> set[int]:
        return set(map(int, self.run("exec ps -o pid").split()[1:]))

    def clean(self) -> None:
        """Ends the processes that the test has started in it."""
        started = " ".join(map(str, self.pids() - self._own))
        self.run(f"kill -9 {started} 2>/dev/null; rm -f /tmp/signalled /tmp/upload")


@pytest.fixture
def box(lab, prod):
    yield (box := Box(lab))
    lab.redirect(None)
    box.clean()


def start_pod(lab: Lab, manifest: Json, namespace: str) -> None:
    lab.kubectl("apply", "-n", namespace, "-f", "-", input=json.dumps(manifest))
    name = manifest["metadata"]["name"]
    lab.kubectl("wait", "-n", namespace, "--for=condition=Ready", "--timeout=120s", f"pod/{name}")


def terminal(lab: Lab, *command: str, kubectl: Kubectl = SPDY, namespace: str = "prod") -> Terminal:
    return Terminal(partial(kubectl.start, lab, "exec", "-it", "-n", namespace, "box", "--", *command))


def execute(lab: Lab, script: str, kubectl: Kubectl = SPDY, pod: str = "box", **options: Any) -> Run:
    flags = ["-i"] if options else []
    return Run(kubectl.start(lab, "exec", *flags, "-n", "prod", pod, "--", "sh", "-c", script, **options))


def running(lab: Lab, *argv: str) -> set[int]:
    """The node's processes with this command line."""
    wanted, found = "".join(f"{word}\0" for word in argv).encode(), set()
    for folder in lab.path("node", "/proc").glob("[0-9]*"):
        try:
            if (folder / "cmdline").read_bytes() == wanted:
                found.add(int(folder.name))
        except OSError:
            continue
    return found


def runtime_fds(lab: Lab) -> int:
    """containerd's pipes to exec processes. Its other descriptors come and go with the kubelet's calls."""
    links = []
    for fd in (lab.proc("containerd") / "fd").iterdir():
        try:
            links.append(os.readlink(fd))
        except OSError:
            continue
    return sum("/io/" in link for link in links)


def test_one_rule_ends_idle_sessions_with_their_children_and_nothing_else(lab, box, policed, scale, report):
    """`top` only writes, and would keep its session open if output counted."""
    before, all_before = runtime_fds(lab), len(os.listdir(lab.proc("containerd") / "fd"))
    rule = {"name": "prod", "namespaces": ["prod"], **HANG_UP}
    node = policed(rule)
    idle = [terminal(lab, "sh", kubectl=KUBECTLS[number % 2]) for number in range(5)]
    top, typed = terminal(lab, "top", "-d1"), terminal(lab, "sh")
    elsewhere = terminal(lab, "sh", namespace="default")
    quiet = execute(lab, "sleep 666; true")
    for number, one in enumerate(idle):
        # Whatever the shell starts in the background, only `nohup` outlives it.
        one.expect(b"#").send(b"%s & sleep 667\n" % (b"sleep 667" if number else NOHUP))
    for one in (typed, elsewhere):
        one.expect(b"#")
    top.expect(b"Load")
    eventually(lambda: [len(running(lab, "sleep", it)) for it in ("666", "667", "668")], [1, 9, 1].__eq__)

    def type_until(done: Callable[[], bool]) -> None:
        def press_a_key() -> bool:
            typed.send(b" ")
            return done()

        eventually(press_a_key, what="the cuts")

    # Were its misspelt key passed over, this rule would end every session.
    node.write({"maxAge": "1ms", "namespace": ["nowhere"]})
    eventually(
        lambda: node.hangup.metrics()("hangup_policy_reload_failing"), what="the broken file's refusal"
    )
    rule |= {"idleTimeout": f"{scale(4, 10)}s"}
    node.write(rule)
    type_until(lambda: not any(one.alive for one in (*idle, quiet)))
    assert top.alive
    node.write(rule | {"idleCounts": "input"})
    type_until(lambda: not top.alive and len(node.audit("abandoned")) == 7)
    for one in (*idle, top, quiet):
        assert one.finish() == 255 and b"idle for too long (policy rule prod)" in one.out + one.err, one
    assert all(b"will be closed in" in one.out for one in (*idle, top))
    assert set(node.outcomes(7)) <= STOPPED
    assert {(line["reason"], line["rule"]) for line in node.audit("close")} == {("idle_timeout", "prod")}
    assert not running(lab, "sleep", "666") | running(lab, "sleep", "667") | running(lab, "top", "-d1")
    assert len(running(lab, "sleep", "668")) == 1

    for one in (typed, elsewhere):
        one.send(b"stty size; exit 7\n")
        assert one.expect(b"24 80").finish() == 7
    box.clean()
    eventually(lambda: runtime_fds(lab), lambda now: now <= before, what="containerd's pipes to close")
    after = len(os.listdir(lab.proc("containerd") / "fd"))
    report(f"containerd {lab.containerd}: {all_before} fds before the idle cuts, {after} after")


class Witness:
    """A session straight to the node, which is light enough to start 50 at once."""

    def __init__(self, lab: Lab, tty: bool, number: int) -> None:
        path = direct.exec_path("box", WITNESS, stdin=tty).replace("/default/", "/prod/")
        path = path.replace("error=1", "tty=1") if tty else path
        protocol = f"v{4 + number % 2}.channel.k8s.io"
        self.session = direct.ChannelSession(direct.apiserver(lab).connect(lab), path, protocol)
        output = b""
        while not (said := re.search(rb"pid=(\d+)\.", output)):
            message = self.session.receive()
            assert message, output
            output += message[1]
        self.pid = int(said[1])


@pytest.mark.parametrize("tty", [True, False], ids=["tty", "plain"])
def test_of_identical_execs_no_live_one_is_ever_signalled(lab, box, policed, scale, report, tty):
    count, rounds = scale(12, 50), scale(1, 20)
    node = policed({"namespaces": ["prod"], **HANG_UP})
    outcomes: Counter[str] = Counter()
    for number in range(rounds):
        earlier = len(node.audit("abandoned"))
        witnesses = concurrently(partial(Witness, lab, tty), range(count))
        random.Random(number).shuffle(witnesses)
        abandoned, kept = witnesses[: count // 2], witnesses[count // 2 :]
        for one in abandoned:
            one.session.stream.close()
        if tty:
            node.outcomes(earlier + len(abandoned))
        else:
            # Their outcomes may wait for the other sessions, so only time shows that no signal comes.
            time.sleep(4)

        signalled = set(map(int, box.run("cat /tmp/signalled 2>/dev/null || true").split()))
        alive = box.pids()
        assert {one.pid for one in kept} <= alive - signalled
        if tty:
            assert not {one.pid for one in abandoned} & alive, outcomes
        box.clean()
        for one in kept:
            one.session.read_to_end()
        outcomes.update(node.outcomes(earlier + len(abandoned))[earlier:])
    report(f"containerd {lab.containerd}, {rounds} x {count} identical execs, tty={tty}: {dict(outcomes)}")


@pytest.mark.full
@pytest.mark.parametrize("last", ["cancelled", "finished"])
def test_identical_execs_are_all_hung_up_when_the_last_session_has_ended(lab, box, policed, last):
    """A translator leaves with a GOAWAY, so not even containerd 2 kills them."""
    node = policed({"namespaces": ["prod"], **HANG_UP})
    script = "echo pid=$$.; sleep 673; true"
    *cancelled, final = runs = [execute(lab, script, WEBSOCKET) for _ in range(5)]
    pids = [int(re.findall(rb"pid=(\d+)", run.expect(b".").out)[0]) for run in runs]
    for run in cancelled:
        run.process.kill()
    eventually(node.hangup.still_open, (1.0).__eq__, within=120)
    time.sleep(4)
    assert pids[-1] in box.pids()

    if last == "cancelled":
        final.process.kill()
    else:
        box.run(f"kill -9 -{pids[-1]}")
        assert final.finish() == 137
    assert set(node.outcomes(5 if last == "cancelled" else 4)) == {"hung_up"}
    assert not running(lab, "sleep", "673") | running(lab, "sh", "-c", script)


@pytest.mark.full
def test_a_first_process_an_attach_and_a_probe_with_the_same_command_are_never_ended(
    lab, prod, policed, report
):
    noted = "trap 'echo $$ >>/tmp/signalled' HUP CONT; echo pid=$$.; "
    script, first = noted + "sleep 4; true", ["sh", "-c", noted + "while :; do sleep 900 & wait; done"]
    probe = {"exec": {"command": ["sh", "-c", script]}, "periodSeconds": 1, "timeoutSeconds": 60}
    container = {"command": first, "stdin": True, "tty": True, "livenessProbe": probe}
    # The kubelet turns $$ into $.
    start_pod(lab, pod_manifest("probed", json.loads(json.dumps(container).replace("$$", "$$$$"))), "prod")
    node = policed({"namespaces": ["prod"], **HANG_UP})

    attach = Terminal(partial(SPDY.start, lab, "attach", "-it", "-n", "prod", "probed"))
    eventually(lambda: node.hangup.opened(kind="attach"))
    assert "never signalled" in node.operate("kill", "--hang-up", node.newest_session())[1]
    assert attach.finish() == 255

    def abandon(run: Run) -> bytes:
        """Returns its pid, once its command has been seen to."""
        run.expect(b".")
        earlier = len(node.audit("abandoned"))
        run.process.kill()
        node.outcomes(earlier + 1)
        return bytes(re.findall(rb"pid=(\d+)", run.out)[0])

    # An exec of the first process's own command line, then execs all through the probe's cycle.
    twin = abandon(Terminal(partial(SPDY.start, lab, "exec", "-it", "-n", "prod", "probed", "--", *first)))
    ours = {twin, *(abandon(execute(lab, script, pod="probed")) for _ in range(10))}
    signalled = lab.kubectl("exec", "-n", "prod", "probed", "--", "cat", "/tmp/signalled").stdout
    assert {twin} <= set(signalled.encode().split()) <= ours
    eventually(lambda: running(lab, "sh", "-c", script), what="the probe, with the very same command line")
    status = json.loads(lab.kubectl("get", "-n", "prod", "pod/probed", "-o", "json").stdout)["status"]
    assert status["containerStatuses"][0]["restartCount"] == 0
    report(f"containerd {lab.containerd}, beside an identical probe: {dict(Counter(node.outcomes(1)[1:]))}")
    lab.kubectl("delete", "-n", "prod", "pod/probed", "--wait=false")


@pytest.mark.full
def test_a_departed_clients_input_is_delivered_before_its_command_is_hung_up(lab, box, policed):
    node = policed({"namespaces": ["prod"], **HANG_UP})
    data = random.Random(1).randbytes(1_000_000)
    path = direct.exec_path("box", "echo up; sleep 7; cat >/tmp/upload; sleep 669; true", stdin=True)
    stream = direct.apiserver(lab).connect(lab)
    session = direct.ChannelSession(stream, path.replace("/default/", "/prod/"), "v5.channel.k8s.io")
    while session.receive() != (direct.STDOUT, b"up\n"):
        pass
    session.send(data)
    stream.close()
    assert node.outcomes(1) == ["hung_up"]
    assert box.run("md5sum </tmp/upload").split()[0] == hashlib.md5(data).hexdigest()
    assert not running(lab, "sleep", "669")


def test_kill_says_what_became_of_the_command(lab, box, policed):
    node = policed({"namespaces": ["prod"], "tty": True, **HANG_UP})

    def kill(run: Run, *flags: str) -> str:
        run.expect(b"up")
        session = node.newest_session()
        out, err = node.operate("kill", *flags, session)
        assert (out, run.finish()) == (f"killed {session}\n", 255)
        return err.removeprefix(f"hangup: session {session}: its command ")

    assert kill(execute(lab, "echo up; sleep 670; true")).startswith(
        "may run on: no `abandoned: hangUp` rule"
    )
    assert kill(execute(lab, "trap '' HUP; echo up; exec sleep 671"), "--hang-up") == "was stopped\n"
    assert kill(terminal(lab, "sh", "-c", "echo up; sleep 672; true")) == "was stopped\n"
    assert [len(running(lab, "sleep", it)) for it in ("670", "671", "672")] == [1, 0, 0]
    assert node.outcomes(2)[0] == "killed"


@pytest.mark.full
def test_observe_and_a_missing_privilege_signal_nothing(lab, box, serve, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text(json.dumps({"version": 1, "rules": [HANG_UP]}))
    for number, (outcome, flag) in enumerate(
        [("observed", "--observe"), ("unable", "--runtime-endpoint=/none")]
    ):
        hangup = serve(lab, f"--policy={policy}", flag)
        run = execute(lab, f"echo up; sleep 68{number}; true", KUBECTLS[1]).expect(b"up")
        time.sleep(1)
        run.process.kill()
        counted = partial(lambda it: it.metrics().by("hangup_abandoned_commands_total", "outcome"), hangup)
        assert eventually(counted) == {outcome: 1}
        assert running(lab, "sleep", f"68{number}")


@pytest.mark.full
def test_the_documented_privileges_are_enough_for_another_users_terminals(
    lab, prod, serve, tmp_path, monkeypatch
):
    start_pod(lab, pod_manifest("unprivileged", securityContext={"runAsUser": 1000}), "prod")
    only = ("setpriv", "--bounding-set=-all,+sys_ptrace,+kill,+dac_read_search")
    monkeypatch.setattr("support.hangup.WITHOUT_NET_ADMIN", only)
    node = Policed(lab, partial(serve, net_admin=False), tmp_path)
    command = ["exec", "-it", "-n", "prod", "unprivileged", "--", "sh", "-c", "echo up; sleep 690; true"]
    twins = [Terminal(partial(SPDY.start, lab, *command)) for _ in range(3)]
    eventually(lambda: len(running(lab, "sleep", "690")) == 3)
    assert node.operate("kill", "--hang-up", node.newest_session())[1].endswith("was stopped\n")
    eventually(lambda: (sum(twin.alive for twin in twins), len(running(lab, "sleep", "690"))), (2, 2).__eq__)
    lab.kubectl("delete", "-n", "prod", "pod/unprivileged", "--wait=false")
