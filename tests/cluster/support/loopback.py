"""A capture of a lab node's loopback, which shows what the kubelet and hangup say to the runtime."""

import re
import socket
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from .lab import Lab

ETH_P_IP = 0x0800
SO_RCVBUFFORCE = 33
SYN, ACK = 0x02, 0x10
SECRET_LENGTH = 16
# hangup's rule compares the bytes from here on, counted from the start of the TCP header.
RULE_OFFSET = 160


@dataclass
class Connection:
    """`early` is what its client sent before the server's first byte."""

    port: int
    early: bytes = b""
    sent: bytes = b""
    answer: bytes = b""

    @property
    def host(self) -> bytes:
        found = re.search(rb"\r\nhost: ([^\r]*)", self.early, re.IGNORECASE)
        return found[1] if found else b""

    @property
    def path(self) -> str:
        return self.early.split(b" ")[1].decode()

    @property
    def secret(self) -> bytes | None:
        """What the Host of a marked request repeats. One of the repeats may be spoiled."""
        pieces = [self.host[at : at + SECRET_LENGTH] for at in range(0, len(self.host), SECRET_LENGTH)]
        return next((piece for piece, count in Counter(pieces).items() if count >= 8), None)

    def unspoiled(self) -> bytes:
        """A marked request as the kubelet wrote it."""
        assert self.secret
        repeats = self.host.partition(b".")[0]
        return self.early.replace(repeats, self.secret * (len(repeats) // SECRET_LENGTH))


@dataclass
class _Seen:
    connection: Connection
    segments: set[tuple[bool, int]] = field(default_factory=set)


class Loopback:
    """The IPv4 TCP connections that open on the node's `lo` while this is in use."""

    def __init__(self, lab: Lab) -> None:
        with lab.inside("node"):
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        self._socket.bind(("lo", ETH_P_IP))
        self._socket.setblocking(False)
        self._by_ports: dict[tuple[int, int], _Seen] = {}
        self._connections: list[Connection] = []
        self._compared: list[bytes] = []

    def __enter__(self) -> "Loopback":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def to(self, port: int) -> list[Connection]:
        self._read()
        return [each for each in self._connections if each.port == port and each.early]

    def marked(self, port: int) -> list[Connection]:
        return [each for each in self.to(port) if each.secret]

    def unmarked(self, port: int) -> list[Connection]:
        return [each for each in self.to(port) if not each.secret]

    def rotations_seen(self, secret: bytes) -> int:
        """How many of the secret's rotations have passed, unspoiled, at the place that the rule compares."""
        self._read()
        return len(set(self._compared) & set(rotations(secret)))

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while packet := self._socket.recv(1 << 17):
                if packet[9] == socket.IPPROTO_TCP:
                    self._note(packet[(packet[0] & 15) * 4 :])

    def _note(self, segment: bytes) -> None:
        source, target, sequence, _, words, flags = struct.unpack_from("!HHIIBB", segment)
        payload = segment[(words >> 4) * 4 :]
        self._compared.append(segment[RULE_OFFSET : RULE_OFFSET + SECRET_LENGTH])
        if flags & (SYN | ACK) == SYN:
            self._connections.append(Connection(target))
            self._by_ports[source, target] = _Seen(self._connections[-1])
        from_client = (source, target) in self._by_ports
        seen = self._by_ports.get((source, target) if from_client else (target, source))
        if not seen or not payload or (from_client, sequence) in seen.segments:
            return
        seen.segments.add((from_client, sequence))
        if not from_client:
            seen.connection.answer += payload
            return
        seen.connection.sent += payload
        if not seen.connection.answer:
            seen.connection.early += payload


def rotations(secret: bytes) -> list[bytes]:
    return [secret[at:] + secret[:at] for at in range(len(secret))]


def overwriting(secret: bytes, port: int, byte: bytes) -> list[str]:
    """Rules that change the byte that hangup's would, in what goes to `port`, and copy nothing."""
    at = f"@th,{RULE_OFFSET * 8}"
    return [
        f"oif lo tcp dport {port} {at},128 0x{rotation.hex()} {at},8 set 0x{byte.hex()}"
        for rotation in rotations(secret)
    ]
