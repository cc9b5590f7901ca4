"""The client's end of a transfer, behind one interface that never blocks for long."""

import json
import os
import select
import socket
import ssl
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from urllib.parse import urlencode

from support import CONTROL_IP, Protocol, direct

from .cases import Client, Transfer
from .frames import Codec, Spdy, WebSocketV4, WebSocketV5
from .stage import Route, Stage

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


def start_kubectl(
    stage: Stage, route: Route, client: Client, *arguments: str, **options: object
) -> subprocess.Popen[bytes]:
    protocol: Protocol = "spdy" if client.endswith("spdy") else "websocket"
    return stage.lab.start_kubectl(
        f"--kubeconfig={route.kubeconfig}", *arguments, protocol=protocol, version="", **options
    )


def open_exec(stage: Stage, route: Route, client: Client, transfer: Transfer, script: str) -> End:
    stdin = transfer.upload > 0
    if client.startswith("kubectl"):
        return Kubectl(stage, route, client, script, stdin)
    codec = {"v4": WebSocketV4(), "v5": WebSocketV5()}.get(client[-2:]) or Spdy(stdin)
    if client.startswith("apiserver"):
        query = {"command": ["sh", "-c", script], "stdin": int(stdin), "stdout": 1, "stderr": 1}
        path = f"/api/v1/namespaces/default/pods/{stage.pod}/exec?{urlencode(query, doseq=True)}"
        stream = direct.Caller(stage.lab.pki / "admin").connect(
            stage.lab, route.apiserver_port, host=CONTROL_IP
        )
    else:
        path = direct.exec_path(stage.pod, script, stdin=stdin)
        stream = direct.apiserver(stage.lab).connect(stage.lab, route.node_port)
    agent = "Go-http-client/1.1" if client == "direct-go" else "parity"
    try:
        return Framed(stream, codec, path, agent, transfer.patience)
    except OSError:
        stream.close()
        raise


class Kubectl(End):
    def __init__(self, stage: Stage, route: Route, client: Client, script: str, stdin: bool) -> None:
        self._stderr = tempfile.TemporaryFile(dir=stage.folder)  # noqa: SIM115 (`close` closes it)
        arguments = ["exec", *(["-i"] if stdin else []), stage.pod, "--", "sh", "-c", script]
        self._process = start_kubectl(
            stage, route, client, *arguments, stdin=subprocess.PIPE, stderr=self._stderr
        )
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        for pipe in (self._stdin, self._stdout):
            os.set_blocking(pipe.fileno(), False)

    def write(self, data: bytes) -> int:
        with suppress(BlockingIOError, BrokenPipeError):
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
            self._read_status()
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

    def _read_status(self) -> None:
        with suppress(ValueError, LookupError):
            status = json.loads(self._status)
            self.exit_code = (
                0 if status["status"] == "Success" else int(status["details"]["causes"][0]["message"])
            )
        if self.exit_code is None:
            self.errors += self._status

    def wait(self, reading: bool, writing: bool, seconds: float) -> None:
        super().wait(reading, not self.flush() or (writing and not self._unopened), seconds)

    def end_input(self) -> None:
        self._unsent += self._codec.end_of_input()

    def say_goodbye(self) -> None:
        self._unsent += self._codec.goodbye()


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
