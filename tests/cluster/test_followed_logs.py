"""A followed log outlives the kubelet, or its last line says why not. Otherwise it is the stock log."""

import http.client
import json
import os
import random
import time
from urllib.parse import urlencode

import pytest

from support import direct, eventually
from support.auto import Auto
from support.clients import SPDY
from support.direct import KUBELET_PORT, Caller, Http1
from support.hangup import BINARY
from support.ops import restart_kubelet
from support.runs import Run

LAST_LINE = b"hangup: this log is incomplete: "
LOOKALIKE = "2031-01-01T00:00:00.000000000Z "


class Writer:
    """A pod with a container for each script. `await WORD` waits for `tell(WORD)`, with no kubelet."""

    def __init__(self, lab, name, restart="Never", **scripts):
        self.lab, self.name, self.folder = lab, name, lab.dir / f"told-{name}"
        self.folder.mkdir()
        prelude = "told() { [ -e /told/$1 ]; }; await() { until told $1; do sleep 0.2; done; }; "
        containers = [
            {
                "name": container,
                "image": "localhost/busybox:lab",
                "imagePullPolicy": "Never",
                "command": ["sh", "-c", prelude + script],
                "volumeMounts": [{"name": "told", "mountPath": "/told"}],
            }
            for container, script in scripts.items()
        ]
        spec = {
            "nodeName": "node1",
            "restartPolicy": restart,
            "terminationGracePeriodSeconds": 1,
            "containers": containers,
            "volumes": [{"name": "told", "hostPath": {"path": str(self.folder)}}],
        }
        self.manifest = json.dumps(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        )
        self.create()

    def create(self):
        self.lab.kubectl("create", "-f", "-", input=self.manifest)

    def reaches(self, phase):
        get = ("get", "pod", self.name, "-o", "jsonpath={.status.phase}")
        eventually(lambda: self.lab.kubectl(*get).stdout, lambda now: now == phase, within=180)
        return self

    def tell(self, word):
        (self.folder / word).touch()

    def follow(self, *flags):
        return Run(SPDY.start(self.lab, "logs", "-f", self.name, *flags)).expect()


@pytest.fixture
def writer(lab):
    name = f"writer-{random.getrandbits(32):x}"
    yield lambda **options: Writer(lab, name, **options)
    lab.kubectl("delete", "pod", name, "--wait=false", "--ignore-not-found")


@pytest.fixture
def hangup(lab, serve):
    if lab.minor < 27:
        pytest.skip("an older kubelet's logs pass unchanged")
    hangup = serve(lab, "--redirect", redirect=False)
    lab.drop_connections()
    return hangup


def resumes(hangup):
    return hangup.metrics().by("hangup_log_resumes_total", "outcome")


def is_whole_or_says_so(run, whole):
    """Returns which."""
    assert run.finish() == 0, run
    got, said, why = bytes(run.out).partition(LAST_LINE)
    assert (whole.startswith(got[:-1]) and why.count(b"\n") == 1) if said else got == whole, run
    return why.decode().strip() or "whole"


@pytest.mark.full
def test_every_kind_of_log_is_whole_after_twenty_restarts(lab, hangup, writer, report):
    def loop(body, pause):
        return f"i=0; until told stop; do i=$((i+1)); {body}; sleep {pause}; done"

    scripts = {
        "numbered": loop("seq $((i*20-19)) $((i*20))", 0.2),
        "identical": loop("for n in 1 2 3 4 5 6 7 8; do echo same; done", 0.2),
        # The count keeps the file below the size at which it is rotated.
        "long": loop("[ $i -gt 90 ] || { printf %050000d $i; sleep 0.5; printf '%050000d\\n' $i; }", 0.5),
        "mixed": loop(f"echo out $i; echo '{LOOKALIKE}err' $i >&2; echo out; echo err >&2", 0.2),
        "unended": "echo first; await stop; printf 'no newline'",
    }
    pod = writer(**scripts).reaches("Running")
    kinds = [(f"--container={name}",) for name in scripts] + [("--container=mixed", "--timestamps")]
    runs = {flags: pod.follow(*flags) for flags in kinds}
    tailed = pod.follow("--container=numbered", "--tail=5")
    draw = random.Random(1)
    for restart in range(20):
        # Half of the restarts strike while the logs flow, and the others wherever a resume has got to.
        if restart % 2 == 0:
            eventually(lambda: all(it["state"] == "following" for it in listed(hangup)), within=120)
        time.sleep(draw.uniform(0, 1.5))
        lab.kill("kubelet", draw.choice(["KILL", "TERM"]))
        lab.start("kubelet")
        assert all(run.alive for run in runs.values()), runs
    pod.tell("stop")
    pod.reaches("Succeeded")
    for flags, run in runs.items():
        assert run.finish() == 0 and run.out == lab.kubectl("logs", pod.name, *flags).stdout.encode(), run
    numbers = runs["--container=numbered",].out
    assert [int(line) for line in numbers.split()] == list(range(1, numbers.count(b"\n") + 1))
    assert tailed.finish() == 0 and numbers.endswith(tailed.out) and tailed.out.count(b"\n") > 100, tailed
    assert runs["--container=unended",].out == b"first\nno newline"
    outcomes = resumes(hangup)
    assert outcomes.keys() == {"resumed"} and outcomes["resumed"] >= 10 * len(runs)
    size = sum(len(run.out) for run in runs.values())
    report(f"logs: {len(runs) + 1} logs of {size} bytes are whole after 20 restarts, with {outcomes}")


@pytest.mark.full
def test_a_log_outlives_a_kubelet_that_trusts_hangup_by_itself(new_lab):
    lab = new_lab(LAB_KUBEADM="1")
    if lab.minor < 27:
        pytest.skip("an older kubelet's logs pass unchanged")
    pod = Writer(lab, "writer", main="echo before; await go; echo after").reaches("Running")
    hangup = Auto(lab, "--redirect")
    hangup.wait_until_ready()
    lab.drop_connections()
    run = pod.follow()
    lab.kill("kubelet", "TERM")
    # Long enough for auto-trust to find that no kubelet runs.
    time.sleep(6)
    pod.tell("go")
    lab.start("kubelet")
    assert (run.finish(), run.out) == (0, b"before\nafter\n"), run


@pytest.mark.full
def test_a_rotation_in_the_gap_leaves_no_silent_gap(lab, hangup, writer, report):
    script = (
        "echo first; await flood; printf '%04000d\\n' $(seq 3000); touch /told/flooded; await stop; echo last"
    )
    pod = writer(main=script).reaches("Running")
    run = pod.follow()
    lab.kill("kubelet")
    pod.tell("flood")
    eventually((pod.folder / "flooded").exists)
    lab.start("kubelet")
    logs = lab.path("node", "/var/log/pods")
    eventually(lambda: list(logs.glob(f"default_{pod.name}_*/main/0.log.*")), within=120, what="a rotation")
    pod.tell("stop")
    whole = b"first\n" + b"".join(b"%04000d\n" % n for n in range(1, 3001)) + b"last\n"
    report(f"logs: a rotation in the gap: {is_whole_or_says_so(run, whole)}")


@pytest.mark.full
def test_a_containers_restart_in_the_gap_leaves_no_silent_gap(lab, hangup, writer, report):
    pod = writer(restart="Always", main="echo first; await exit; rm /told/exit; echo last").reaches("Running")
    run = pod.follow()
    lab.kill("kubelet")
    pod.tell("exit")
    eventually(lambda: not (pod.folder / "exit").exists())
    lab.start("kubelet")
    outcome = is_whole_or_says_so(run, b"first\nlast\n")
    report(f"logs: a container's restart in the gap: {outcome}")


@pytest.mark.full
def test_a_new_pod_of_the_same_name_is_never_joined_on(lab, hangup, writer):
    pod = writer(main="echo same; await go; echo secret; await stop").reaches("Running")
    run = pod.follow()
    lab.kill("kubelet")
    lab.kubectl("delete", "pod", pod.name, "--force", "--grace-period=0")
    pod.create()
    pod.tell("go")
    lab.start("kubelet")
    assert is_whole_or_says_so(run, b"same\n") != "whole"
    assert "resumed" not in resumes(hangup)


@pytest.mark.full
def test_a_direct_caller_who_loses_the_right_gets_no_further_line(lab, hangup, writer):
    pod = writer(main="echo one; await two; echo two; await three; echo three; await stop").reaches("Running")
    if lab.minor < 32:
        # Such a kubelet shows its age only to a caller who may read its metrics.
        pod.follow()
    lab.kubectl("create", "clusterrole", pod.name, "--verb=get", "--resource=nodes/proxy")
    lab.kubectl("create", "clusterrolebinding", pod.name, f"--clusterrole={pod.name}", "--user=nobody")
    try:
        stream = Caller(lab.pki / "nobody").connect(lab)
        stream.settimeout(180)
        stream.sendall(
            f"GET /containerLogs/default/{pod.name}/main?follow=true HTTP/1.1\r\nhost: n\r\n\r\n".encode()
        )
        response = http.client.HTTPResponse(stream)
        response.begin()
        assert response.readline() == b"one\n"
        restart_kubelet(lab)
        pod.tell("two")
        assert response.readline() == b"two\n"
        lab.kill("kubelet")
    finally:
        lab.kubectl("delete", "clusterrolebinding,clusterrole", pod.name)
    pod.tell("three")
    lab.start("kubelet")
    with pytest.raises(http.client.IncompleteRead) as rest:
        response.read()
    assert rest.value.partial == LAST_LINE + b"the kubelet went away, and now refuses this caller\n"


def operate(hangup, *words, binary=BINARY):
    return hangup.lab.node(binary, *words, "--admin-socket", hangup.admin_socket).stdout


def listed(hangup, binary=BINARY):
    return json.loads(operate(hangup, "sessions", "-o", "json", binary=binary))["sessions"]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["kill", "drain"])
def test_kubectl_shows_why_hangup_ended_its_log(ending, lab, serve, writer):
    pod = writer(main="echo first; await stop").reaches("Running")
    hangup = serve(lab, f"--drain-timeout={'0' if ending == 'kill' else '1s'}")
    lab.drop_connections()
    run = pod.follow()
    assert hangup.metrics()("hangup_followed_logs") == 1
    hangup.signal("TERM")
    if ending == "kill":
        # The last release must be able to list it and end it too.
        binary = os.environ.get("HANGUP_RELEASED_BIN", BINARY)
        [log] = listed(hangup, binary)
        assert (log["kind"], log["pod"], log["bytes_out"]) == ("logs", pod.name, 6)
        operate(hangup, "kill", log["id"], binary=binary)
    assert {"kill": "killed", "drain": "shutting down"}[ending] in is_whole_or_says_so(run, b"first\n")
    eventually(lambda: not hangup.running())


@pytest.mark.full
def test_a_thousand_requests_get_the_stock_bytes(lab, serve, writer, report):
    script = f"""
        seq 20; echo; echo '{LOOKALIKE}looks stamped'; echo 2031-01; echo err >&2; printf '\\0\\377\\r\\n'
        printf %016384d 0; printf '{LOOKALIKE}'; sleep 0.3; echo '{LOOKALIKE}glued in' >&2
        sleep 1.1; echo goes on
        printf '%040000d\\n' 1; echo same; echo same; printf 2031-01-01T
        told again || {{ touch /told/again; exit 1; }}"""
    pod = writer(restart="OnFailure", main=script).reaches("Succeeded")
    hangup = serve(lab, redirect=False)
    stock, ours = (Http1(direct.apiserver(lab).connect(lab, port)) for port in (KUBELET_PORT, hangup.port))
    files = lab.path("node", "/var/log/pods").glob(f"default_{pod.name}_*/main/*.log")
    stamps = sorted(
        line.split()[0].decode() for file in files for line in file.read_bytes().split(b"\n") if line
    )
    # From here on, every line is older than a second.
    time.sleep(2)
    draw, whole = random.Random(1), 0
    for _ in range(1000):
        options = {
            "follow": (0.9, "true"),
            "timestamps": (0.3, draw.choice(["true", "false"])),
            "previous": (0.2, "true"),
            "tailLines": (0.5, draw.randint(-1, 40)),
            "limitBytes": (0.2, draw.choice([0, draw.randint(1, 200), draw.randint(1, 70_000)])),
            "sinceTime": (0.2, draw.choice(stamps)),
            "sinceSeconds": (0.1, draw.choice([1, 100_000])),
            "stream": (0.05, draw.choice(["All", "Stdout", "Stderr"])),
        }
        query = urlencode({name: value for name, (odds, value) in options.items() if draw.random() < odds})
        path = f"/containerLogs/default/{pod.name}/main?{query}"
        headers = draw.choice([(), [("accept-encoding", "gzip")]])
        expected = stock.request(path, headers)
        assert ours.request(path, headers) == expected, query
        whole += expected[0] == 200 and len(expected[1]) > 0
    assert whole > 600
    report(f"logs: 1,000 generated requests get the stock bytes; {whole} of them are a 200 with a body")
