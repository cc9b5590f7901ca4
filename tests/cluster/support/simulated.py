"""A kubelet and an apiserver on loopback that put Kubernetes 1.36's wire on the kubelet's port.

They speak just enough for kubectl, and show nothing about the real ones.
"""

import asyncio
import base64
import hashlib
import json
import ssl
import struct
import threading
import time
import zlib
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

Handler = Callable[[StreamReader, StreamWriter], Awaitable[None]]

EXEC = "v5.channel.k8s.io"
TUNNEL = "SPDY/3.1+portforward.k8s.io"
ACCEPT_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
BINARY, CLOSE, PING, PONG = 2, 8, 9, 10
STDIN, STDOUT, ERROR, END_OF_STREAM = b"\x00", b"\x01", b"\x03", b"\xff"
SYN_STREAM, SYN_REPLY, SPDY_PING = 0x80030001, 0x80030002, 0x80030006

POD = "/api/v1/namespaces/default/pods/box"
OBJECTS = {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [{"name": "pods", "singularName": "pod", "namespaced": True, "kind": "Pod"}],
    },
    POD: {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "box", "namespace": "default"},
        "spec": {"containers": [{"name": "main"}]},
        "status": {"phase": "Running"},
    },
}


class Server:
    """Serves on a thread of its own. Leaving `handle` closes the connection."""

    def __init__(self, handle: Handler, tls: ssl.SSLContext | None = None) -> None:
        self._handle = handle
        self._writers: set[StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        )
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        self._writers.add(writer)
        with suppress(OSError, EOFError):
            await self._handle(reader, writer)
        self._writers.remove(writer)
        writer.close()

    def crash(self) -> None:
        """Drops every connection without a word."""
        for writer in list(self._writers):
            self._loop.call_soon_threadsafe(writer.transport.abort)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self.crash()


class Apiserver(Server):
    """Knows one pod, and relays its upgrades to `kubelet` byte for byte."""

    def __init__(self, kubelet: str) -> None:
        self._kubelet = kubelet
        # For each route, when kubectl last sent anything after the upgrade.
        self.last_heard: dict[str, float] = {}
        super().__init__(self._answer)

    async def _answer(self, reader: StreamReader, writer: StreamWriter) -> None:
        method, target, headers = await read_head(reader)
        url = urlsplit(target)
        if url.path not in (f"{POD}/exec", f"{POD}/portforward"):
            status, body = (200, json.dumps(OBJECTS[url.path])) if url.path in OBJECTS else (404, "")
            head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nConnection: close"
            return writer.write(f"{head}\r\n\r\n{body}".encode())

        route, query = url.path.rpartition("/")[2], parse_qs(url.query)
        flags = {"stdin": "input", "stdout": "output", "stderr": "error", "tty": "tty"}
        onward = {"command": query.get("command", [])} | {
            flags[flag]: ["1"] for flag in flags if flag in query
        }
        path = "/exec/default/box/main" if route == "exec" else "/portForward/default/box"
        headers["x-forwarded-for"] = "127.0.0.1"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        # Like an apiserver that has no --kubelet-certificate-authority.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        host, port = self._kubelet.split(":")
        from_kubelet, to_kubelet = await asyncio.open_connection(host, port, ssl=tls)
        to_kubelet.write(f"{method} {path}?{urlencode(onward, doseq=True)} HTTP/1.1\r\n{lines}\r\n".encode())

        async def copy(source: StreamReader, sink: StreamWriter) -> None:
            with suppress(OSError):
                while chunk := await source.read(1 << 16):
                    if source is reader:
                        self.last_heard[route] = time.monotonic()
                    sink.write(chunk)
                    await sink.drain()
            # The end of either direction ends both.
            writer.close()
            to_kubelet.close()

        await asyncio.gather(copy(reader, to_kubelet), copy(from_kubelet, writer))


class Kubelet(Server):
    """Its one command copies stdin to stdout and exits with its argument. Its forwarded ports echo."""

    def __init__(self, certificate: Path, key: Path) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        super().__init__(self._upgrade, tls)

    async def _upgrade(self, reader: StreamReader, writer: StreamWriter) -> None:
        _, target, headers = await read_head(reader)
        protocol = EXEC if target.startswith("/exec/") else TUNNEL
        if protocol not in headers.get("sec-websocket-protocol", ""):
            return writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        accept = base64.b64encode(
            hashlib.sha1((headers["sec-websocket-key"] + ACCEPT_GUID).encode()).digest()
        )
        writer.write(
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Accept: {accept.decode()}\r\nSec-WebSocket-Protocol: {protocol}\r\n\r\n".encode()
        )
        socket = WebSocket(reader, writer)
        if protocol == EXEC:
            await run_command(socket, int(parse_qs(urlsplit(target).query)["command"][-1]))
        else:
            await forward_ports(socket)


class WebSocket:
    """The server's end."""

    def __init__(self, reader: StreamReader, writer: StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unread = b""

    async def send(self, payload: bytes, opcode: int = BINARY) -> None:
        size = len(payload)
        length = bytes([size]) if size < 126 else struct.pack(">BH", 126, size)
        self._writer.write(bytes([0x80 | opcode]) + length + payload)
        await self._writer.drain()

    async def receive(self) -> bytes:
        """The next data message. Answers pings, and raises EOFError at the end."""
        message = b""
        while True:
            first, second = await self._reader.readexactly(2)
            size = second & 0x7F
            if size >= 126:
                size = int.from_bytes(await self._reader.readexactly(2 if size == 126 else 8))
            mask = (await self._reader.readexactly(4) * (size // 4 + 1))[:size]
            payload = (int.from_bytes(await self._reader.readexactly(size)) ^ int.from_bytes(mask)).to_bytes(
                size
            )
            opcode = first & 0x0F
            if opcode == CLOSE:
                raise EOFError
            if opcode == PING:
                await self.send(payload, PONG)
            elif opcode != PONG:
                message += payload
                if first & 0x80:
                    return message

    async def read(self, size: int) -> bytes:
        """Treats the messages as one stream."""
        while len(self._unread) < size:
            self._unread += await self.receive()
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken


async def read_head(reader: StreamReader) -> tuple[str, str, dict[str, str]]:
    line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    method, target, _ = line.split(" ")
    return method, target, {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}


async def run_command(socket: WebSocket, code: int) -> None:
    await socket.send(STDOUT)
    while (message := await socket.receive()) != END_OF_STREAM + STDIN:
        if message.startswith(STDIN):
            await socket.send(STDOUT + message[1:])
    causes = [{"reason": "ExitCode", "message": str(code)}]
    failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    await socket.send(ERROR + json.dumps(failure if code else {"status": "Success"}).encode())
    await socket.send(struct.pack(">H", 1000), CLOSE)


async def forward_ports(socket: WebSocket) -> None:
    deflater = zlib.compressobj()
    while True:
        head = await socket.read(8)
        word, size = struct.unpack(">II", head)
        body = await socket.read(size & 0xFFFFFF)
        if word == SYN_STREAM:
            body = body[:4] + deflater.compress(bytes(4)) + deflater.flush(zlib.Z_SYNC_FLUSH)
            head = struct.pack(">II", SYN_REPLY, len(body))
        # Data, its FIN and pings all go back as they came.
        if word < 0x80000000 or word in (SYN_STREAM, SPDY_PING):
            await socket.send(head)
            await socket.send(body)
