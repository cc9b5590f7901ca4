"""Thousands of stalled sessions against the memory budget, kernel buffers included."""

import mmap
import re
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode

from peers import Peer
from rig import Failure, Rig, Settings

MIB = 1 << 20
ALLOWANCE = 256 << 10
SESSIONS = 4000
# Passes over all clients in which none can write, a second apart.
STILL_PASSES = 3
MAX_SECONDS = 300
SETTLE_SECONDS = 10
# For the clients and the simulated kubelet, whose sockets would otherwise use up the machine's TCP memory.
OWN_SOCKET_BUFFER = 8 << 10

# The commands that the simulated runtime knows, and whether the client floods their input.
STALLS = {
    "output": ("exec dd 2>/dev/null if=/dev/zero bs=65536 count=16384", False),
    "input": ("exec sleep 3600", True),
    "both": ("exec cat", True),
}
# A WebSocket message of 32 KiB for stdin. Its mask is zero.
MESSAGE = b"\x82\xfe\x80\x01" + bytes(4 + 1 + 32768)


def stalled(hangup: Peer, settings: Settings) -> bool:
    held = True
    settings = replace(settings, kubelet_flags=(f"--socket-buffer={OWN_SOCKET_BUFFER}",))
    for name, (script, floods) in STALLS.items():
        with ExitStack() as stack:
            rig = Rig(stack, hangup, settings, relay="none", threads=1)
            count, before = rig.scaled(SESSIONS), rig.resident_kib() << 10
            context = ssl.create_default_context(cafile=rig.site.pki / "ca.crt")
            context.load_cert_chain(rig.site.pki / "client.pem")
            clients = [stack.enter_context(upgrade(rig, context, script)) for _ in range(count)]
            if floods:
                flood(clients)
            for _ in range(SETTLE_SECONDS * 10):
                time.sleep(0.1)
                check_tcp_memory()
            resident, kernel = (rig.resident_kib() << 10) - before, kernel_bytes(rig)
            if rig.metric("hangup_active_sessions") != count:
                raise Failure("some of the stalled sessions have ended")
            rig.load("exec-loop", sessions=10)
            rig.load("download", size=20 * MIB)
            limit = rig.metric("hangup_max_buffered_bytes") + count * ALLOWANCE
            held &= resident + kernel <= limit
            print(
                f"{count} sessions with stalled {name}: {resident / MIB:.0f} MiB resident and "
                f"{kernel / MIB:.0f} MiB in the kernel, of {limit / MIB:.0f} MiB allowed; new execs work",
                flush=True,
            )
    return held


def upgrade(rig: Rig, context: ssl.SSLContext, script: str) -> ssl.SSLSocket:
    """Opens an exec, and reads nothing after the head of the 101."""
    command = ["env", "HANGUP_LOAD_RUN=stalled", "sh", "-c", script]
    query = urlencode(
        {"command": command, "input": int("dd" not in script), "output": 1, "error": 1}, doseq=True
    )
    check_tcp_memory()
    plain = socket.socket()
    plain.settimeout(60)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        plain.setsockopt(socket.SOL_SOCKET, buffer, OWN_SOCKET_BUFFER)
    plain.connect(("127.0.0.1", rig.site.port))
    client = context.wrap_socket(plain, server_hostname="127.0.0.1")
    client.sendall(
        f"GET /exec/default/simulated/main?{query} HTTP/1.1\r\nHost: node\r\nConnection: Upgrade\r\n"
        "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        "Sec-WebSocket-Protocol: v4.channel.k8s.io\r\n\r\n".encode()
    )
    if not (answer := client.recv(1024)).startswith(b"HTTP/1.1 101"):
        raise Failure(f"a session was refused: {answer!r}")
    client.setblocking(False)
    return client


def flood(clients: list[ssl.SSLSocket]) -> None:
    """Writes until no client can."""
    offsets = dict.fromkeys(clients, 0)
    still, deadline = 0, time.monotonic() + MAX_SECONDS
    while still < STILL_PASSES:
        if time.monotonic() > deadline:
            raise Failure("the sessions never stalled")
        written = 0
        for client in clients:
            check_tcp_memory()
            with suppress(ssl.SSLWantWriteError):
                for _ in range(8):
                    taken = client.send(MESSAGE[offsets[client] :])
                    offsets[client] = (offsets[client] + taken) % len(MESSAGE)
                    written += taken
        still = 0 if written else still + 1
        time.sleep(0 if written else 1)


def check_tcp_memory() -> None:
    """Under memory pressure Linux shrinks every socket, which harms other programs and flatters the proxy."""
    pressure = int(Path("/proc/sys/net/ipv4/tcp_mem").read_text().split()[1])
    used = int(Path("/proc/net/sockstat").read_text().partition(" mem ")[2].split()[0])
    if used > 0.9 * pressure:
        mib = pressure * mmap.PAGESIZE // MIB
        raise Failure(f"the machine's TCP memory is near its {mib} MiB (net.ipv4.tcp_mem); lower --scale")


def kernel_bytes(rig: Rig) -> int:
    """What the proxy's ends of its connections hold: received, queued to send, and reserved."""
    ours = f"sport = :{rig.site.port} or dst {rig.site.upstream}"
    listing = subprocess.run(["ss", "-tmnH", ours], capture_output=True, text=True, check=True).stdout
    sockets = re.findall(r"skmem:\(r(\d+),.*?,f(\d+),w(\d+)", listing)
    if not sockets:
        raise Failure("ss shows none of the proxy's sockets")
    return sum(int(count) for counts in sockets for count in counts)
