"""A busy node's ordinary load, and a long link. The benchmarks use these too, so they need no package."""

import fcntl
import itertools
import os
import select
import socket
import ssl
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlencode

from .lab import CONTROL_IP, NODE_IP, Host, Lab
from .runs import Run
from .waiting import concurrently

PAUSED_DOWNLOADS = 200
BLOCKED_UPLOADS = 20
# A stock node buffers all of this. More would reach the machine's limit for TCP, and slow every connection.
DOWNLOAD_BYTES = 2_000_000
UPLOAD_BYTES = 20_000_000

TUNSETIFF = 0x400454CA
IFF_TUN, IFF_NO_PI = 0x1, 0x1000

_serial = itertools.count(1)


@contextmanager
def crowd(lab: Lab, downloads: int = PAUSED_DOWNLOADS, uploads: int = BLOCKED_UPLOADS) -> Iterator[None]:
    """Keeps downloads that nobody reads and uploads that no command reads, in a pod of their own."""
    pod = f"crowd-{next(_serial)}"
    lab.pod(pod)
    with ExitStack() as stack:
        stack.callback(lab.kubectl, "delete", "pod", pod, "--wait=false")
        for stream in concurrently(lambda _: _paused_download(lab, pod), range(downloads), at_once=4):
            stack.enter_context(stream)
        # Over WebSocket, kubectl would give up after a minute.
        command = ["exec", "-i", pod, "--", "sleep", "900"]
        blocked, zeros = [], bytes(UPLOAD_BYTES)
        for _ in range(uploads):
            process = lab.start_kubectl(*command, protocol="spdy", stdin=subprocess.PIPE)
            stack.callback(process.kill)
            blocked.append(Run(process).feed(zeros))
        concurrently(Run.wait_until_input_stalls, blocked)
        yield
        assert all(run.alive for run in blocked), blocked


def _paused_download(lab: Lab, pod: str) -> ssl.SSLSocket:
    """It dials the kubelet's port itself, since hundreds of kubectls would take gigabytes."""
    context = ssl.create_default_context(cafile=lab.pki / "ca.crt")
    stem = lab.pki / "apiserver-kubelet-client"
    context.load_cert_chain(f"{stem}.crt", f"{stem}.key")
    with lab.inside("control"):
        plain = socket.create_connection((NODE_IP, 10250), timeout=120)
    stream = context.wrap_socket(plain, server_hostname=NODE_IP)
    command = ["sh", "-c", f"dd if=/dev/zero bs={DOWNLOAD_BYTES // 100} count=100; read never"]
    query = urlencode({"command": command, "input": 1, "output": 1}, doseq=True)
    stream.sendall(
        f"GET /exec/default/{pod}/main?{query} HTTP/1.1\r\nHost: node1\r\nConnection: Upgrade\r\n"
        "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        "Sec-WebSocket-Protocol: v4.channel.k8s.io\r\n\r\n".encode()
    )
    received = stream.recv(4096)
    assert received.startswith(b"HTTP/1.1 101"), received
    while len(received) < 4096:
        assert (more := stream.recv(4096)), received
        received += more
    return stream


@contextmanager
def long_link(lab: Lab, round_trip: float) -> Iterator[None]:
    """Delays every packet between control and the node, on a kernel without netem too.

    A relay of TCP would acknowledge bytes itself, and so hide the size of the receiver's window.
    """
    with ExitStack() as stack:
        ends = [
            stack.enter_context(_tunnel(lab, "control", CONTROL_IP, NODE_IP)),
            stack.enter_context(_tunnel(lab, "node", NODE_IP, CONTROL_IP)),
        ]
        over = threading.Event()
        relay = threading.Thread(target=_relay, args=(ends, round_trip / 2, over))
        relay.start()
        stack.callback(relay.join)
        stack.callback(over.set)
        yield


@contextmanager
def _tunnel(lab: Lab, host: Host, own: str, other: str) -> Iterator[int]:
    """The device and its route go when the descriptor closes."""
    with lab.inside(host):
        end = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", b"far", IFF_TUN | IFF_NO_PI))
        lab.script(host, "ip", "link", "set", "far", "txqueuelen", 20_000, "up")
        lab.script(host, "ip", "address", "add", own, "peer", other, "dev", "far")
        yield end
    finally:
        os.close(end)


def _relay(ends: list[int], delay: float, over: threading.Event) -> None:
    """TCP's windows bound what is on the way."""
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    opposite = dict(zip(ends, reversed(ends), strict=True))
    while not over.is_set():
        wait = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else delay
        for end in select.select(ends, [], [], wait)[0]:
            with suppress(BlockingIOError):
                for _ in range(64):
                    on_the_way.append((time.monotonic() + delay, opposite[end], os.read(end, 2048)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])
