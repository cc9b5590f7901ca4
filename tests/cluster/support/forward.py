"""`kubectl port-forward`, and servers in a pod for it to reach."""

import re
import socket

from .clients import Kubectl
from .lab import Lab
from .runs import STILL_SECONDS, Run
from .waiting import eventually


def listen_in_pod(lab: Lab, pod: str, port: int, program: str) -> None:
    """Runs `program` for each connection to a port of the pod."""
    lab.kubectl("exec", pod, "--", "sh", "-c", f"setsid nc -ll -p {port} -e {program} >/dev/null 2>&1 &")
    eventually(lambda: f":{port} " in lab.kubectl("exec", pod, "--", "netstat", "-ltn").stdout)


class PortForward(Run):
    def __init__(self, lab: Lab, kubectl: Kubectl, pod: str, port: int, *flags: str) -> None:
        super().__init__(kubectl.start(lab, "port-forward", "--address=127.0.0.1", *flags, pod, f":{port}"))
        self._lab = lab

    def local_port(self) -> int:
        return int(re.findall(rb"127\.0\.0\.1:(\d+)", self.expect(b" -> ").out)[0])

    def connect(self) -> socket.socket:
        port = self.local_port()
        with self._lab.inside("control"):
            return socket.create_connection(("127.0.0.1", port), timeout=60)


def send_until_blocked(connection: socket.socket) -> None:
    connection.settimeout(STILL_SECONDS)
    try:
        for _ in range(4096):
            connection.sendall(bytes(64 * 1024))
    except (TimeoutError, ConnectionError):
        return
    raise AssertionError("the peer took 256 MiB that nothing reads")
