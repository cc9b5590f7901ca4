"""kubectl's WebSocket v5 and port-forward tunnel, where hangup cannot translate them.

kubectl and hangup are real. The simulated kubelet refuses SPDY, as some runtimes do, so hangup relays both.
"""

import json
import random
import socket
import subprocess
import time
from contextlib import ExitStack
from subprocess import PIPE

import pytest

from support import Lab, concurrently, eventually
from support.simulated import Apiserver, Kubelet

PATIENCE = 60
# This hangup runs in the machine's own network namespace, so it must leave its sockets and firewall alone.
HARMLESS = ["--backstop=off", "--takeover=off"]


class Chain:
    """kubectl, the apiserver, hangup and the kubelet."""

    def __init__(self, stack, folder, hangup_bin, kubectl, flags):
        self.stack, self.folder, self.kubectl_path = stack, folder, kubectl
        certificate, key = folder / "node.crt", folder / "node.key"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node"
        subprocess.run(
            [*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
        )
        self.kubelet = Kubelet(certificate, key)
        stack.callback(self.kubelet.stop)
        # No caller here shows a certificate, so one pair serves for every flag.
        files = [f"--{flag}={certificate}" for flag in ("tls-cert", "client-ca", "node-ca-cert")]
        files += [f"--tls-key={key}", f"--node-ca-key={key}", f"--admin-socket={folder / 'admin.sock'}"]
        addresses = [
            "--listen=127.0.0.1:0",
            "--metrics-listen=127.0.0.1:0",
            f"--upstream={self.kubelet.address}",
        ]
        with open(folder / "log", "a") as log:
            self.start(hangup_bin, "serve", *HARMLESS, *addresses, *files, *flags, stdout=log, stderr=log)
        self.apiserver = Apiserver(self.line(message="listening")["address"])
        stack.callback(self.apiserver.stop)

    def start(self, *command, **options):
        child = self.stack.enter_context(subprocess.Popen(command, env={"HOME": str(self.folder)}, **options))
        self.stack.callback(child.kill)
        return child

    def line(self, **fields):
        """Waits for a log or audit line that has these fields."""

        def matching():
            lines = map(json.loads, (self.folder / "log").read_text().split("\n")[:-1])
            return [line for line in lines if fields.items() <= line.items()]

        return eventually(matching, what=f"a line with {fields}")[0]

    def kubectl(self, *arguments):
        server = f"--server=http://{self.apiserver.address}"
        return self.start(self.kubectl_path, server, *arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE)

    def cat(self, code=0):
        return self.kubectl("exec", "-i", "box", "--", "cat", str(code))

    def running_cat(self):
        cat = self.cat()
        cat.stdin.write(b"ready\n")
        cat.stdin.flush()
        assert cat.stdout.readline() == b"ready\n", cat.stderr.read()
        return cat

    def port_forward(self):
        """kubectl, and the local port."""
        kubectl = self.kubectl("port-forward", "--address=127.0.0.1", "box", ":80")
        announcement = kubectl.stdout.readline().decode()
        assert announcement.startswith("Forwarding from"), kubectl.stderr.read()
        return kubectl, int(announcement.split(":")[1].split()[0])


@pytest.fixture(scope="module")
def kubectl():
    return Lab().script("client", "1.34.3", timeout=900).stdout.strip()


@pytest.fixture
def chain(tmp_path, hangup_bin, kubectl):
    with ExitStack() as stack:
        yield lambda *flags: Chain(stack, tmp_path, hangup_bin, kubectl, flags)


def echoed(port, payload):
    with (
        socket.create_connection(("127.0.0.1", port), PATIENCE) as connection,
        connection.makefile("rb") as echo,
    ):
        return concurrently(
            lambda step: step(), [lambda: connection.sendall(payload), lambda: echo.read(len(payload))]
        )[1]


def assert_failed(kubectl, code, message):
    assert kubectl.wait(PATIENCE) == code
    assert message in kubectl.stderr.read().decode()


def test_exec_passes_stdin_its_end_the_output_and_the_exit_code(chain):
    chain = chain()
    payload = random.Random(1).randbytes(2 << 20)

    def run(code):
        cat = chain.cat(code)
        output, errors = cat.communicate(payload, PATIENCE)
        assert (cat.returncode, output == payload, b"hangup" in errors) == (code, True, False), errors
        chain.line(
            protocol="websocket", via="relay", reason="completed", exit_code=code, bytes_in=len(payload)
        )

    concurrently(run, [0, 1, 137, 255])


def test_the_tunnel_carries_connections_side_by_side(chain):
    chain = chain()
    kubectl, port = chain.port_forward()
    payloads = [random.Random(seed).randbytes(1 << 20) for seed in range(3)]
    assert concurrently(lambda payload: echoed(port, payload) == payload, payloads) == [True] * 3
    kubectl.terminate()
    chain.line(kind="portforward", protocol="tunnel", bytes_in=3 << 20, bytes_out=3 << 20)


def test_a_kubelet_that_dies_fails_exec_and_port_forward(chain):
    chain = chain()
    cat, (forward, port) = chain.running_cat(), chain.port_forward()
    assert echoed(port, b"hello") == b"hello"
    chain.kubelet.crash()
    assert_failed(cat, 255, "hangup: the connection to the kubelet or the runtime was lost")
    assert_failed(forward, 1, "lost connection to pod")
    chain.line(protocol="tunnel", reason="upstream_lost")


def test_idle_sessions_end_although_kubectl_pings(chain):
    # kubectl pings an exec every 5 s, and the SPDY session inside a tunnel every 10 s.
    chain = chain("--idle-timeout-exec=8s", "--idle-timeout-port-forward=12s")
    forward, port = chain.port_forward()
    began = {"portforward": time.monotonic()}
    assert echoed(port, b"hello") == b"hello"
    began["exec"] = time.monotonic()
    cat = chain.running_cat()

    def pinged():
        return all(chain.apiserver.last_heard[route] > start + 4 for route, start in began.items())

    eventually(pinged, what="a ping in each session")
    assert_failed(cat, 255, "hangup: the session was idle for too long")
    assert_failed(forward, 1, "lost connection to pod")
    assert chain.line(protocol="websocket", reason="idle_timeout")["duration_seconds"] >= 8
    assert chain.line(protocol="tunnel", reason="idle_timeout", bytes_in=5)["duration_seconds"] >= 12
