"""Clients that talk straight to the kubelet's port, or to hangup's, from the control host."""

import base64
import http.client
import os
import socket
import ssl
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlencode

import h2.connection
import h2.events
import websocket

from .lab import NODE_IP, Lab

KUBELET_PORT = 10250
SPDY_V4 = "v4.channel.k8s.io"
STDIN, STDOUT, STDERR, ERROR = range(4)

Headers = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Caller:
    """`certificate` is a file stem: STEM.crt holds the chain and STEM.key the key."""

    certificate: Path | None = None
    token: str = ""
    tls: ssl.TLSVersion = ssl.TLSVersion.MAXIMUM_SUPPORTED

    @property
    def headers(self) -> Headers:
        return [("authorization", f"Bearer {self.token}")] if self.token else []

    def connect(
        self, lab: Lab, port: int = KUBELET_PORT, alpn: str = "http/1.1", host: str = NODE_IP
    ) -> ssl.SSLSocket:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.maximum_version = self.tls
        context.set_alpn_protocols([alpn])
        context.set_ciphers("DEFAULT:@SECLEVEL=0")  # weak certificates are for the server to refuse
        if self.certificate:
            context.load_cert_chain(f"{self.certificate}.crt", f"{self.certificate}.key")
        with lab.inside("control"):
            plain = socket.create_connection((host, port), timeout=60)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(plain)


def apiserver(lab: Lab) -> Caller:
    return Caller(lab.pki / "apiserver-kubelet-client")


def exec_path(pod: str, script: str, *, stdin: bool = False) -> str:
    query = {"command": ["sh", "-c", script], "input": int(stdin), "output": 1, "error": 1}
    return f"/exec/default/{pod}/main?{urlencode(query, doseq=True)}"


def spdy_upgrade(protocol: str = SPDY_V4) -> Headers:
    return [("connection", "Upgrade"), ("upgrade", "SPDY/3.1"), ("x-stream-protocol-version", protocol)]


def websocket_upgrade(protocols: str = "v4.channel.k8s.io") -> Headers:
    return [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", base64.b64encode(os.urandom(16)).decode()),
        ("sec-websocket-protocol", protocols),
    ]


class Http1:
    def __init__(self, stream: ssl.SSLSocket) -> None:
        self.stream = stream

    def request(self, path: str, headers: Headers = (), method: str = "GET") -> tuple[int, bytes]:
        lines = [f"{method} {path} HTTP/1.1", "host: node1", *(f"{name}: {value}" for name, value in headers)]
        self.stream.sendall("\r\n".join([*lines, "", ""]).encode())
        response = http.client.HTTPResponse(self.stream, method=method)
        response.begin()
        return response.status, response.read()


class Http2:
    def __init__(self, stream: ssl.SSLSocket) -> None:
        assert stream.selected_alpn_protocol() == "h2"
        self.stream = stream
        self._state = h2.connection.H2Connection()
        self._state.initiate_connection()

    def request(self, path: str, headers: Headers = (), method: str = "GET") -> tuple[int, bytes]:
        head = [(":method", method), (":scheme", "https"), (":authority", "node1"), (":path", path)]
        self._state.send_headers(
            self._state.get_next_available_stream_id(), [*head, *headers], end_stream=True
        )
        status, body = 0, b""
        while True:
            self.stream.sendall(self._state.data_to_send())
            if not (data := self.stream.recv(65536)):
                raise ConnectionError("closed before the response ended")
            for event in self._state.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    status = int(dict(event.headers)[b":status"])
                elif isinstance(event, h2.events.DataReceived):
                    body += event.data
                    self._state.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    return status, body


@dataclass
class Transcript:
    """What arrived on each channel, and whether a Close or GOAWAY followed."""

    channels: dict[int, bytes] = field(default_factory=lambda: {STDOUT: b"", STDERR: b"", ERROR: b""})
    said_goodbye: bool = False


class ChannelSession:
    """A WebSocket session in one of the channel protocols."""

    def __init__(self, stream: ssl.SSLSocket, path: str, protocol: str = "v4.channel.k8s.io") -> None:
        self.stream = stream
        self._base64 = "base64" in protocol
        self._socket = websocket.WebSocket(skip_utf8_validation=True)
        self._socket.connect(
            f"wss://node1{path}", socket=stream, subprotocols=[protocol] if protocol else None
        )

    def send(self, data: bytes, channel: int = STDIN) -> None:
        if self._base64:
            self._socket.send(f"{channel}{base64.b64encode(data).decode()}")
        else:
            self._socket.send_binary(bytes([channel]) + data)

    def ping(self) -> None:
        self._socket.ping()

    def receive(self) -> tuple[int, bytes] | None:
        """The next message, or None after a Close."""
        opcode, data = self._socket.recv_data()
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            return None
        return (int(data[:1]), base64.b64decode(data[1:])) if self._base64 else (data[0], data[1:])

    def read_to_end(self) -> Transcript:
        transcript = Transcript()
        with self.stream:
            try:
                while message := self.receive():
                    transcript.channels[message[0]] += message[1]
                transcript.said_goodbye = True
            except (websocket.WebSocketConnectionClosedException, ConnectionError):
                pass
        return transcript


class SpdySession:
    """An exec over SPDY that opens its streams in the opposite order to kubectl's."""

    STREAMS = {1: ("stderr", STDERR), 3: ("stdout", STDOUT), 5: ("error", ERROR)}
    SYN_STREAM, GOAWAY = 1, 7

    def __init__(self, stream: ssl.SSLSocket, path: str, protocol: str = SPDY_V4) -> None:
        self.stream = stream
        status, body = Http1(stream).request(path, spdy_upgrade(protocol), "POST")
        assert status == 101, body
        deflate = zlib.compressobj()
        for stream_id, (role, _) in self.STREAMS.items():
            block = struct.pack("!II10sI", 1, 10, b"streamtype", len(role)) + role.encode()
            body = (
                struct.pack("!IIH", stream_id, 0, 0)
                + deflate.compress(block)
                + deflate.flush(zlib.Z_SYNC_FLUSH)
            )
            stream.sendall(struct.pack("!HHI", 0x8003, self.SYN_STREAM, len(body)) + body)

    def read_to_end(self) -> Transcript:
        transcript = Transcript()
        with self.stream, self.stream.makefile("rb") as frames:
            while not transcript.said_goodbye and len(head := frames.read(8)) == 8:
                first, second = struct.unpack("!II", head)
                body = frames.read(second & 0xFFFFFF)
                if first in self.STREAMS:
                    transcript.channels[self.STREAMS[first][1]] += body
                transcript.said_goodbye = first == 0x8003_0000 | self.GOAWAY
        return transcript
