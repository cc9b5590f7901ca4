"""The takeover's rule alters no packet but the kubelet's marked request, whether hangup lives or not."""

import json
import re
import socket
import subprocess

import h2.connection
import h2.events
import pytest

from support import concurrently, direct, eventually
from support.forward import PortForward, listen_in_pod
from support.loopback import SECRET_LENGTH, Loopback
from support.takeover import outcomes

CAT = "echo ready; exec cat"


def lookalikes(marked):
    """The marked request at the start of a write and at each alignment after it, and the secret all over."""
    pieces = [marked.unspoiled(), marked.secret * 64]
    return [b"-" * shift + piece for piece in pieces for shift in range(SECRET_LENGTH + 1)]


def check_echo(session, pieces):
    """Each piece waits for the echo of the last, so each begins a packet in both directions."""
    for piece in pieces:
        session.send(piece)
        echoed = b""
        while len(echoed) < len(piece):
            echoed += session.receive()[1]
        assert echoed == piece


def check_forwarded_echo(connection, pieces):
    with connection, connection.makefile("rb") as reader:
        for piece in pieces:
            connection.sendall(piece)
            assert reader.read(len(piece)) == piece


def once_ready(session):
    while session.receive() != (direct.STDOUT, b"ready\n"):
        pass
    return session


def crictl_exec(cluster, script):
    """Asks the runtime for a URL over CRI, and dials it as root from the node, as `crictl exec` does."""
    lab = cluster.lab
    (container,) = json.loads(lab.kubectl("get", "pod", "box", "-o", "json").stdout)["status"][
        "containerStatuses"
    ]
    texts = [(1, container["containerID"].partition("://")[2]), (2, "sh"), (2, "-c"), (2, script)]
    # An ExecRequest: its strings, then true for stdin and for stdout.
    request = b"".join(bytes([field << 3 | 2, len(text)]) + text.encode() for field, text in texts)
    request += bytes([4 << 3, 1, 5 << 3, 1])
    head = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "cri",
        ":path": "/runtime.v1.RuntimeService/Exec",
    }
    grpc = h2.connection.H2Connection()
    grpc.initiate_connection()
    grpc.send_headers(1, [*head.items(), ("content-type", "application/grpc")])
    grpc.send_data(1, len(request).to_bytes(5, "big") + request, end_stream=True)
    with socket.socket(socket.AF_UNIX) as cri:
        cri.settimeout(60)
        cri.connect(str(lab.path("node", "/run/containerd/containerd.sock")))
        replies = []
        while not replies:
            cri.sendall(grpc.data_to_send())
            events = grpc.receive_data(cri.recv(65536))
            replies = [event.data for event in events if isinstance(event, h2.events.DataReceived)]
            assert replies or not any(isinstance(event, h2.events.StreamEnded) for event in events), events
    ((address, port, path),) = re.findall(r"http://([\d.]+):(\d+)(/.*)", replies[0].decode("latin-1"))
    with lab.inside("node"):
        return direct.ChannelSession(socket.create_connection((address, int(port)), timeout=60), path)


def test_session_data_that_holds_the_marked_request_arrives_unchanged(cluster):
    lab, pod = cluster.lab, cluster.pod()
    listen_in_pod(lab, pod, 8080, "cat")
    hangup = cluster.serve()
    marked = cluster.marked_request()
    pieces = lookalikes(marked)

    def through_exec(route):
        run = route.exec(pod, CAT, subprocess.PIPE).expect(b"ready\n")
        for piece in pieces:
            size = len(run.out) + len(piece)
            run.send(piece)
            eventually(lambda size=size: len(run.out) >= size, what=f"an echo on {route}")
        assert run.out == b"ready\n" + b"".join(pieces), route

    def through_port_forward(route):
        check_forwarded_echo(PortForward(route.lab, route.client, pod, 8080).connect(), pieces)

    work = [(through_exec, route) for route in cluster.routes]
    work += [(through_port_forward, route) for route in cluster.kubectls]
    with Loopback(lab) as loopback:
        concurrently(lambda it: it[0](it[1]), work)
        assert loopback.rotations_seen(marked.secret) == SECRET_LENGTH, "the rule was not put to the test"
    assert outcomes(hangup) == {"taken_over": 1 + len(work)}


def test_so_does_the_first_write_of_a_port_forward_to_a_pod_on_the_hosts_network(cluster):
    """For such a pod the runtime, which is root, opens a connection on the node's own loopback."""
    pod = cluster.pod(hostNetwork=True)
    listen_in_pod(cluster.lab, pod, 8081, "cat")
    cluster.serve()
    pieces = lookalikes(cluster.marked_request())
    forward = PortForward(cluster.lab, cluster.kubectls[0].client, pod, 8081)
    for piece in pieces:
        check_forwarded_echo(forward.connect(), [piece])


@pytest.mark.parametrize("kind", ["crictl", "direct"])
def test_sessions_that_go_round_hangup_are_untouched_also_by_its_crash(cluster, kind):
    def open_session():
        if kind == "crictl":
            return once_ready(crictl_exec(cluster, CAT))
        return once_ready(cluster.session(direct.exec_path("box", CAT, stdin=True)))

    opened = [open_session()]
    hangup = cluster.serve(redirect=False)
    pieces = lookalikes(cluster.marked_request(hangup.port))
    opened.append(open_session())
    for session in opened:
        check_echo(session, pieces)
    assert outcomes(hangup) == {"taken_over": 1}

    hangup.kill()
    assert cluster.tables(), "no table outlived hangup, so this test shows nothing"
    opened.append(open_session())
    for session in opened:
        with session.stream:
            check_echo(session, pieces)


def test_a_dead_hangups_table_fails_no_exec_and_the_next_hangup_removes_it(cluster):
    dead = [cluster.serve(redirect=False) for _ in range(2)]
    eventually(cluster.tables, lambda tables: len(tables) == len(dead), what="a table for each process")
    for hangup in dead:
        hangup.kill()
    cluster.check_execs()

    hangup = cluster.serve()
    cluster.check_direct_exec()
    assert outcomes(hangup) == {"taken_over": 1}
    eventually(cluster.tables, lambda tables: len(tables) == 1, what="the dead tables to go")
    cluster.lab.kill(hangup.name, "TERM")
    assert cluster.tables() == []
