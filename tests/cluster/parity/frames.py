"""The client's half of exec over WebSocket and SPDY, with no I/O. It shares no code with hangup."""

import os
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

from support.direct import ERROR, STDERR, STDIN, STDOUT, Headers, spdy_upgrade, websocket_upgrade

# A channel's number with its data, or what a control frame means. "answer" comes with the frame to send.
Event = tuple[int | Literal["opened", "answer", "pong", "goodbye"], bytes]


class Codec(ABC):
    method: str
    # How many "opened" events must come before any input is sent.
    streams = 0

    @abstractmethod
    def headers(self) -> Headers: ...

    @abstractmethod
    def input(self, data: bytes) -> bytes: ...

    @abstractmethod
    def goodbye(self) -> bytes: ...

    @abstractmethod
    def parse(self, buffer: bytearray) -> Iterator[Event]:
        """Takes the whole frames out of `buffer`."""

    def opening(self) -> bytes:
        return b""

    def end_of_input(self) -> bytes:
        return b""

    def ping(self) -> bytes:
        """Empty for a client that never pings."""
        return b""


class WebSocketV4(Codec):
    method = "GET"
    BINARY, CLOSE, PING, PONG = 2, 8, 9, 10
    _channel: int | None = None

    def headers(self) -> Headers:
        return websocket_upgrade("v4.channel.k8s.io")

    def input(self, data: bytes) -> bytes:
        return self._frame(self.BINARY, bytes([STDIN]) + data)

    def goodbye(self) -> bytes:
        return self._frame(self.CLOSE, struct.pack("!H", 1000))

    def parse(self, buffer: bytearray) -> Iterator[Event]:
        while len(buffer) >= 2:
            opcode, length = buffer[0] & 0x0F, buffer[1] & 0x7F
            start = {126: 4, 127: 10}.get(length, 2)
            length = int.from_bytes(buffer[2:start]) if start > 2 else length
            if len(buffer) < start + length:
                return
            body = bytes(buffer[start : start + length])
            del buffer[: start + length]
            if opcode == self.PING:
                yield "answer", self._frame(self.PONG, body)
            elif opcode in (self.PONG, self.CLOSE):
                yield "pong" if opcode == self.PONG else "goodbye", b""
            else:
                if opcode == self.BINARY:
                    self._channel = None
                if self._channel is None and body:
                    self._channel, body = body[0], body[1:]
                if self._channel is not None:
                    yield self._channel, body

    def _frame(self, opcode: int, body: bytes) -> bytes:
        size, key = len(body), os.urandom(4)
        length = bytes([0x80 | size]) if size < 126 else struct.pack("!BH", 0x80 | 126, size)
        masked = int.from_bytes(body) ^ int.from_bytes((key * (size // 4 + 1))[:size])
        return bytes([0x80 | opcode]) + length + key + masked.to_bytes(size)


class WebSocketV5(WebSocketV4):
    def headers(self) -> Headers:
        return websocket_upgrade("v5.channel.k8s.io")

    def end_of_input(self) -> bytes:
        return self._frame(self.BINARY, bytes([0xFF, STDIN]))

    def ping(self) -> bytes:
        return self._frame(self.PING, b"")


class Spdy(Codec):
    method = "POST"
    SYN_STREAM, SYN_REPLY, PING, GOAWAY = 1, 2, 6, 7
    CONTROL, FIN, INPUT = 0x8003_0000, 1 << 24, 7
    RESIZE = 4

    def __init__(self, stdin: bool, terminal: bool) -> None:
        third = ("resize", self.RESIZE) if terminal else ("stderr", STDERR)
        self._roles = {1: ("error", ERROR), 3: ("stdout", STDOUT), 5: third}
        if stdin:
            self._roles[self.INPUT] = ("stdin", STDIN)
        self.streams = len(self._roles)

    def headers(self) -> Headers:
        return spdy_upgrade()

    def opening(self) -> bytes:
        deflate, frames = zlib.compressobj(), b""
        for stream, (role, _) in self._roles.items():
            block = struct.pack("!II10sI", 1, 10, b"streamtype", len(role)) + role.encode()
            packed = deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)
            frames += self._control(self.SYN_STREAM, struct.pack("!IIH", stream, 0, 0) + packed)
        return frames

    def input(self, data: bytes) -> bytes:
        return struct.pack("!II", self.INPUT, len(data)) + data

    def end_of_input(self) -> bytes:
        return struct.pack("!II", self.INPUT, self.FIN)

    def goodbye(self) -> bytes:
        return self._control(self.GOAWAY, bytes(8))

    def parse(self, buffer: bytearray) -> Iterator[Event]:
        while len(buffer) >= 8 and len(buffer) >= (end := 8 + int.from_bytes(buffer[5:8])):
            kind, body = int.from_bytes(buffer[:4]), bytes(buffer[8:end])
            del buffer[:end]
            if kind in self._roles:
                yield self._roles[kind][1], body
            elif kind == self.CONTROL | self.SYN_REPLY:
                yield "opened", b""
            elif kind == self.CONTROL | self.PING and body[-1] % 2 == 0:
                yield "answer", self._control(self.PING, body)
            elif kind == self.CONTROL | self.GOAWAY:
                yield "goodbye", b""

    def _control(self, kind: int, body: bytes) -> bytes:
        return struct.pack("!II", self.CONTROL | kind, len(body)) + body
