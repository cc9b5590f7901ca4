"""The client's end of a transfer, behind one interface that never blocks for long."""

import json
import os
import select
import socket
import ssl
import subprocess
import tempfile
import time
import tty
from abc import ABC, abstractmethod
from contextlib import suppress
from urllib.parse import urlencode

import websocket

from support import CONTROL_IP, Protocol, direct

from .cases import Client, Transfer
from .frames import Codec, Spdy, WebSocketV4, WebSocketV5
from .stage import Command, Route, Stage

CHUNK = 32 * 1024
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class End(ABC):
    ended = False
    exit_code: int | None = None
    # Stderr, and whatever the client itself has to say.
    errors = b""

    @abstractmethod
    def write(self, data: bytes) -> int:
        """Returns how much it took, which may be nothing."""

    @abstractmethod
    def read(self) -> bytes:
        """Returns the output that has arrived, which may be none."""

    @abstractmethod
    def wait(self, reading: bool, writing: bool, seconds: float) -> None: ...

    @abstractmethod
    def end_input(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Goes away at once, as a killed program does."""

    def say_goodbye(self) -> None:
        raise NotImplementedError("this client can only be killed")

    def flush(self) -> bool:
        """Whether the kernel has all that was written."""
        return True

    def _read_status(self, text: bytes) -> None:
        with suppress(ValueError, LookupError):
            status = json.loads(text)
            self.exit_code = (
                0 if status["status"] == "Success" else int(status["details"]["causes"][0]["message"])
            )
        if self.exit_code is None:
            self.errors += text


def start_kubectl(
    stage: Stage, route: Route, client: Client, *arguments: str, **options: object
) -> subprocess.Popen[bytes]:
    protocol: Protocol = "spdy" if client.endswith("spdy") else "websocket"
    return stage.lab.start_kubectl(
        f"--kubeconfig={route.kubeconfig}", *arguments, protocol=protocol, version="", **options
    )


def open_session(stage: Stage, route: Route, client: Client, transfer: Transfer, command: Command) -> End:
    stdin, terminal = transfer.upload > 0 or transfer.terminal, transfer.terminal
    verb, words = ("attach", []) if transfer.attaches else ("exec", ["sh", "-c", command.script])
    if client.startswith("kubectl"):
        flags = ["--quiet", *(["-i"] if stdin else []), *(["-t"] if terminal else [])]
        arguments = [verb, *flags, command.pod, *(["--", *words] if words else [])]
        return Kubectl(stage, route, client, arguments, terminal)
    direct_to_node = client.startswith("direct")
    names = ("input", "output", "error") if direct_to_node else ("stdin", "stdout", "stderr")
    streams = dict(zip(names, (int(stdin), 1, int(not terminal)), strict=True))
    query = urlencode({"command": words, "tty": int(terminal), **streams}, doseq=True)
    if direct_to_node:
        path = f"/{verb}/default/{command.pod}/main?{query}"
        stream = direct.apiserver(stage.lab).connect(stage.lab, route.node_port)
    else:
        path = f"/api/v1/namespaces/default/pods/{command.pod}/{verb}?{query}"
        stream = direct.Caller(stage.lab.pki / "admin").connect(
            stage.lab, route.apiserver_port, host=CONTROL_IP
        )
    codec = {"v4": WebSocketV4(), "v5": WebSocketV5()}.get(client[-2:]) or Spdy(stdin, terminal)
    agent = "Go-http-client/1.1" if client == "direct-go" else "parity"
    try:
        if client.startswith("python"):
            return Python(stream, path, offers_v5=client == "python-v5")
        return Framed(stream, codec, path, agent, transfer.patience)
    except OSError:
        stream.close()
        raise


class Kubectl(End):
    def __init__(
        self, stage: Stage, route: Route, client: Client, arguments: list[str], terminal: bool = False
    ) -> None:
        self._stderr = tempfile.TemporaryFile(dir=stage.folder)  # noqa: SIM115 (`close` closes it)
        if terminal:
            ours, its = os.openpty()
            tty.setraw(its)
        else:
            its, ours = os.pipe()
        self._process = start_kubectl(stage, route, client, *arguments, stdin=its, stderr=self._stderr)
        os.close(its)
        assert self._process.stdout
        self._stdin, self._stdout = os.fdopen(ours, "wb", buffering=0), self._process.stdout
        for pipe in (self._stdin, self._stdout):
            os.set_blocking(pipe.fileno(), False)

    def write(self, data: bytes) -> int:
        with suppress(OSError):
            return os.write(self._stdin.fileno(), data)
        return 0

    def read(self) -> bytes:
        with suppress(BlockingIOError):
            if data := os.read(self._stdout.fileno(), 2 * CHUNK):
                return data
            self.exit_code, self.ended = self._process.wait(), True
            self.errors = os.pread(self._stderr.fileno(), 65536, 0)
        return b""

    def wait(self, reading: bool, writing: bool, seconds: float) -> None:
        _poll(self._stdout.fileno() if reading else None, self._stdin.fileno() if writing else None, seconds)

    def end_input(self) -> None:
        self._stdin.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._stdin, self._stdout, self._stderr):
            file.close()


class Connection(End):
    """A TCP connection, as to a forwarded port."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        stream.setblocking(False)

    def write(self, data: bytes) -> int:
        # After a failed write, what has already arrived can still be read.
        with suppress(OSError):
            return self._stream.send(data)
        return 0

    def read(self) -> bytes:
        try:
            if data := self._stream.recv(2 * CHUNK):
                return data
        except WOULD_BLOCK:
            return b""
        except OSError as error:
            self.errors += repr(error).encode()
        self.ended = True
        return b""

    def wait(self, reading: bool, writing: bool, seconds: float) -> None:
        fd = self._stream.fileno()
        _poll(fd if reading else None, fd if writing else None, seconds)

    def end_input(self) -> None:
        """Says nothing, because the runtime takes a half-close for the end of both directions."""

    def close(self) -> None:
        self._stream.close()


class Framed(Connection):
    """A program that speaks the exec protocol itself. It answers pings only while it is reading."""

    def __init__(self, stream: ssl.SSLSocket, codec: Codec, path: str, agent: str, patience: float) -> None:
        headers = [("host", "node1"), ("user-agent", agent), *codec.headers()]
        lines = [f"{codec.method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers), "", ""]
        stream.sendall("\r\n".join(lines).encode())
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := stream.recv(1)):
            head += byte
        if not head.startswith(b"HTTP/1.1 101"):
            raise ConnectionError(f"no upgrade: {head.splitlines()[:1]}")
        super().__init__(stream)
        self._codec, self._patience = codec, patience
        self._unsent, self._unparsed, self._status = codec.opening(), bytearray(), b""
        self._unopened = codec.streams
        self._pinged_at = self._ponged_at = time.monotonic()

    def write(self, data: bytes) -> int:
        if self._unopened or not self.flush():
            return 0
        self._unsent = self._codec.input(data)
        return len(data)

    def flush(self) -> bool:
        while self._unsent and (sent := super().write(self._unsent)):
            self._unsent = self._unsent[sent:]
        return not self._unsent

    def read(self) -> bytes:
        output = b""
        # All that has arrived, so that the caller cannot take a control frame for silence.
        while not output and not self.ended and (data := super().read()):
            self._unparsed += data
            output = b"".join(self._handle(kind, body) for kind, body in self._codec.parse(self._unparsed))
        self._keep_pinging()
        if self.ended:
            self._read_status(self._status)
        return output

    def _handle(self, kind: int | str, body: bytes) -> bytes:
        if kind == direct.STDERR:
            self.errors += body
        elif kind == direct.ERROR:
            self._status += body
        elif kind == "opened":
            self._unopened -= 1
        elif kind == "answer":
            self._unsent += body
        elif kind == "pong":
            self._ponged_at = time.monotonic()
        elif kind == "goodbye":
            self.ended = True
        return body if kind == direct.STDOUT else b""

    def _keep_pinging(self) -> None:
        now = time.monotonic()
        if now - self._pinged_at > self._patience / 12 and (ping := self._codec.ping()):
            self._unsent, self._pinged_at = self._unsent + ping, now
            if now - self._ponged_at > self._patience:
                self.errors, self.ended = self.errors + f"no pong for {self._patience} s".encode(), True

    def wait(self, reading: bool, writing: bool, seconds: float) -> None:
        super().wait(reading, not self.flush() or (writing and not self._unopened), seconds)

    def end_input(self) -> None:
        self._unsent += self._codec.end_of_input()

    def say_goodbye(self) -> None:
        self._unsent += self._codec.goodbye()


class Python(End):
    """Reads as the Python client does: a frame at a time, with a pong at once, and no further after an error.

    Its writes block, as that client's do, so it is given only uploads that the buffers can hold.
    """

    def __init__(self, stream: ssl.SSLSocket, path: str, offers_v5: bool) -> None:
        self._stream, self._status = stream, b""
        self._socket = websocket.WebSocket(skip_utf8_validation=True)
        offer = [*(["v5.channel.k8s.io"] if offers_v5 else []), "v4.channel.k8s.io"]
        try:
            self._socket.connect(f"wss://node1{path}", socket=stream, subprotocols=offer)
        except websocket.WebSocketException as error:
            raise ConnectionError(f"no upgrade: {error}") from error

    def write(self, data: bytes) -> int:
        try:
            self._socket.send_binary(bytes([direct.STDIN]) + data)
        except (OSError, websocket.WebSocketException) as error:
            raise ConnectionError(f"a write failed: {error!r}") from error
        return len(data)

    def read(self) -> bytes:
        while not self.ended and self._readable(0):
            try:
                opcode, frame = self._socket.recv_data_frame(True)
            except (OSError, websocket.WebSocketException) as error:
                # The caller gets this exception, even if the exit code has already arrived.
                self.errors, self.ended = self.errors + repr(error).encode(), True
                break
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                self.ended = True
                self._read_status(self._status)
            elif opcode == websocket.ABNF.OPCODE_BINARY and (body := bytes(frame.data[1:])):
                if frame.data[0] == direct.STDOUT:
                    return body
                if frame.data[0] == direct.STDERR:
                    self.errors += body
                elif frame.data[0] == direct.ERROR:
                    self._status += body
        return b""

    def _readable(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._stream, select.POLLIN)
        return bool(self._stream.pending() or poll.poll(1000 * seconds))

    def wait(self, reading: bool, writing: bool, seconds: float) -> None:
        if reading:
            self._readable(seconds)
        else:
            time.sleep(seconds)

    def end_input(self) -> None:
        """Says nothing, because most releases of that client cannot."""

    def close(self) -> None:
        self._stream.close()


def _poll(readable: int | None, writable: int | None, seconds: float) -> None:
    wanted: dict[int, int] = {}
    for fd, event in ((readable, select.POLLIN), (writable, select.POLLOUT)):
        if fd is not None:
            wanted[fd] = wanted.get(fd, 0) | event
    poll = select.poll()
    for fd, events in wanted.items():
        poll.register(fd, events)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(1000 * seconds)):
        time.sleep(0.01)  # a broken descriptor is always ready, and the caller may be in a pause
