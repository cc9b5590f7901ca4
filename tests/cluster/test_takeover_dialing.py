"""hangup dials only the URL that the kubelet got for that caller, and sends there only what it must."""

import http.client
import os
import socket
import sys
from contextlib import suppress

import pytest

from support import concurrently, direct, eventually
from support.clients import FOLDER
from support.loopback import Loopback, overwriting
from support.takeover import outcomes

UNPRIVILEGED = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
NETLINK_NETFILTER = "12"
EXEC = direct.exec_path("box", "true")
EARLY = b"GET /sent-before-the-answer HTTP/1.1\r\nhost: node1\r\n\r\n"


class Decoy:
    """A listener on the node that hangup has no reason to dial."""

    def __init__(self, lab):
        with lab.inside("node"):
            self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.setblocking(False)
        self.port = self.socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def requests(self):
        received = []
        with suppress(BlockingIOError):
            while True:
                with self.socket.accept()[0] as connection:
                    connection.settimeout(10)
                    received.append(connection.recv(65536))
        return received


@pytest.fixture
def decoy(cluster):
    decoy = Decoy(cluster.lab)
    with decoy.socket:
        yield decoy


def ask(lab, port=direct.KUBELET_PORT, target=EXEC, host="node1", headers=(), upgrade=None, early=b""):
    """Sends an upgrade straight to the node, and returns the connection without waiting for the answer."""
    fields = [("host", host), *(upgrade or direct.spdy_upgrade()), *headers]
    lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields), "", ""]
    stream = direct.apiserver(lab).connect(lab, port)
    stream.sendall("\r\n".join(lines).encode() + early)
    return stream


def answer(stream):
    """The status, and all that came with it."""
    with stream:
        response = http.client.HTTPResponse(stream)
        response.begin()
        return response.status, response.headers.as_bytes() + response.read()


def withholding_answers(cluster, port):
    """The runtime's answers are lost until this ends, so hangup waits with its ticket pending."""
    return cluster.rule("withhold", "input", f"tcp sport {port} tcp flags & psh == psh drop")


def netlink_ports(hangup):
    proc = hangup.lab.proc(hangup.name)
    inodes = set()
    for fd in (proc / "fd").iterdir():
        with suppress(OSError):
            inodes.add(str(fd.stat().st_ino))
    rows = [row.split() for row in (proc / "net/netlink").read_text().splitlines()[1:]]
    return [row[2] for row in rows if row[1] == NETLINK_NETFILTER and row[-1] in inodes]


def test_each_of_many_execs_at_once_gets_its_own_pods_output(cluster, scale, report):
    pods, count, hangup = cluster.pods(scale(2, 5)), scale(24, 2000), cluster.serve()

    def check(number):
        pod, script = pods[number // 4 % len(pods)], f"echo $HOSTNAME {number}; exit {number % 100}"
        expected = f"{pod} {number}\n".encode()
        if number % 4 == 3:
            channels = cluster.session(direct.exec_path(pod, script)).read_to_end().channels
            assert channels[direct.STDOUT] == expected, channels
        else:
            route = cluster.kubectls[number % 4 % len(cluster.kubectls)]
            run = route.exec(pod, script)
            assert (run.finish(), run.out) == (number % 100, expected), (route, run)

    concurrently(check, range(count), at_once=50)
    assert outcomes(hangup) == {"taken_over": count}
    report(f"takeover: {count} of {count} execs to {len(pods)} pods, 50 at a time, got their own output")


def test_no_host_and_no_header_chooses_what_is_dialed(cluster, decoy):
    lab, hangup = cluster.lab, cluster.serve(redirect=False)
    earlier = cluster.marked_request(hangup.port)
    secret, ticket = earlier.secret.decode(), earlier.host.partition(b".")[2].decode()
    url, mark = f"http://{decoy.address}/exec/chosen", f"{secret * 9}.{ticket}"
    hosts = [
        decoy.address,
        f"node1@{decoy.address}",
        f"{decoy.address}/exec/chosen",
        url,
        "",
        "a b",
        "a" * 2000,
    ]
    hosts += [f"{'0123456789abcdef' * 9}.{ticket}"]
    names = [
        "host",
        "x-forwarded-host",
        "x-forwarded-for",
        "forwarded",
        "location",
        "origin",
        "user-agent",
        "a",
    ]
    requests = [{"host": host} for host in hosts]
    requests += [{"headers": [(name, value)]} for name in names for value in (url, f"GET {url} HTTP/1.1")]
    requests += [{"headers": [("connection", "host")]}, {"target": f"http://{decoy.address}{EXEC}"}]

    def statuses(port, requests):
        answers = concurrently(lambda request: answer(ask(lab, port, **request)), requests, at_once=4)
        assert not [text for _, text in answers if secret.encode() in text]
        return [(request, status) for request, (status, _) in zip(requests, answers, strict=True)]

    assert statuses(hangup.port, requests) == statuses(direct.KUBELET_PORT, requests)
    assert secret not in hangup.log() + hangup.metrics().text
    assert earlier.path.rpartition("/")[2] not in hangup.log()

    # No caller can learn the secret. One that had it could spoil its own request, and do no more.
    knowing = [{"host": mark}, {"host": f"{mark}:{decoy.port}"}]
    knowing += [{"headers": [(name, f"{secret * 20}.{ticket}")]} for name in names]
    assert {status for _, status in statuses(hangup.port, knowing)} <= {101, 400}
    assert decoy.requests() == []
    taken_over = outcomes(hangup)["taken_over"]
    cluster.check_direct_exec(hangup.port)
    assert outcomes(hangup)["taken_over"] == taken_over + 1, "a caller switched the takeover off"


def test_nor_does_an_unprivileged_process_that_knows_the_secret_and_a_pending_ticket(cluster, decoy):
    """The true copy is lost here, so a forged one would be the first with its ticket."""
    lab, hangup = cluster.lab, cluster.serve()
    secret, (_, port) = cluster.marked_request().secret, cluster.runtime_listener()
    (table,), sockets = cluster.tables(), netlink_ports(hangup)
    with cluster.rule("spoil", "output", *overwriting(secret, port, b" ")), Loopback(lab) as loopback:
        with withholding_answers(cluster, port):
            stream = ask(lab)
            forged = eventually(lambda: loopback.marked(port), what="a marked request")[0].unspoiled()
            # The program is passed as text, since that user may be unable to read this folder.
            python = (os.path.realpath(sys.executable), "-c", (FOLDER / "forge_copy.py").read_text())
            group = table.rpartition("_")[2]
            done = lab.node(*UNPRIVILEGED, *python, decoy.port, group, *sockets, input=forged.decode())
        assert "EPERM" in done.stdout and "sent" not in done.stdout
        assert answer(stream)[0] == 101
    assert decoy.requests() == [forged]
    assert outcomes(hangup) == {"taken_over": 1, "copy_lost": 1}


@pytest.mark.parametrize(
    ("upgrade", "accepted"),
    [
        (direct.spdy_upgrade(), True),
        (direct.spdy_upgrade("v9.channel.k8s.io"), False),
        (direct.websocket_upgrade("v4.channel.k8s.io"), True),
        (direct.websocket_upgrade("v9.channel.k8s.io"), False),
    ],
    ids=["spdy", "spdy-refused", "websocket", "websocket-refused"],
)
def test_the_runtime_gets_no_credential_and_no_byte_before_its_101(cluster, upgrade, accepted):
    lab, hangup, (_, port) = cluster.lab, cluster.serve(redirect=False), cluster.runtime_listener()
    # The certificate authenticates this caller, so a stock kubelet would pass the header on.
    request = {"upgrade": upgrade, "headers": [("authorization", "Bearer a-credential")], "early": EARLY}
    stock, _ = answer(ask(lab, upgrade=upgrade))
    assert (stock == 101) == accepted
    with Loopback(lab) as loopback:
        with ask(lab, hangup.port, **request) as stream:
            assert stream.recv(12) == b"HTTP/1.1 %d" % stock
            with suppress(OSError):
                stream.sendall(EARLY)
        hangup.close_reasons()
        (marked,), (dialed,) = loopback.marked(port), loopback.unmarked(port)
    assert (dialed.path, dialed.host) == (marked.path, b"node1")
    assert dialed.answer.startswith(b"HTTP/1.1 %d" % stock)
    assert b"a-credential" not in dialed.sent
    for sent in (marked.sent, dialed.early if accepted else dialed.sent):
        assert sent.partition(b"\r\n\r\n")[1:] == (b"\r\n\r\n", b"")


def test_a_token_is_spent_even_when_its_client_has_left(cluster, scale):
    """A runtime that holds 1,000 unspent tokens refuses every exec on the node."""
    lab, count, (address, port) = cluster.lab, scale(4, 50), cluster.runtime_listener()
    hangup = cluster.serve()

    def is_spent(path):
        connection = http.client.HTTPConnection(address, port, timeout=30)
        with lab.inside("node"):
            connection.request("GET", path)
        with connection.sock:
            return connection.getresponse().status == 404

    def open_connections():
        return lab.node("ss", "-Htn", "state", "established", f"sport = :{hangup.port}").stdout

    with Loopback(lab) as loopback:
        with withholding_answers(cluster, port):
            streams = [ask(lab) for _ in range(count)]
            marked = eventually(lambda: loopback.marked(port), lambda seen: len(seen) == count)
            for stream in streams:
                stream.close()
            eventually(lambda: not open_connections(), what="the clients to have left")
        paths = {each.path for each in marked}
        eventually(
            lambda: {each.path for each in loopback.unmarked(port) if each.answer},
            lambda asked: asked == paths,
            within=30,
            what="hangup to use each token",
        )
    assert all(is_spent(path) for path in paths)
