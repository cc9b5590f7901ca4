"""Odd requests drawn from a seed, and a client that sends them byte for byte."""

import io
import random
import ssl
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import hpack

Fields = list[tuple[bytes, bytes]]

ODD_TEXT = [bytes([byte]) for byte in b"\"<>\\^`{|}[]#?%&=+;:@!$'()*,~/. \t\x00\x7f\x80\xff"] + [
    *(b"%00", b"%2F", b"%2e%2e", b"%zz", b"%", b"%25", b"%0d%0a", b"//", b"/../", b"/./"),
    "é→".encode(),
    b"a" * 70_000,
]
ODD_METHODS = b"HEAD POST PUT DELETE PATCH OPTIONS TRACE CONNECT PROPFIND get G+T G(T PRI".split()
ODD_VERSIONS = b"HTTP/1.0 HTTP/1.2 HTTP/2.0 HTTP/0.9 http/1.1 HTTP/1.10".split()
ODD_HOSTS = [b"", b"node1:10250", b"[::1]:1", b"a b", b"a%41", b"u@node1", b"node1:x", b"a,b;c", b"\xff"]
ODD_FIELDS: Fields = [
    (b"accept", b"*/*"),
    (b"accept", b"application/x-none"),
    (b"accept-encoding", b"identity"),
    (b"authorization", b"Bearer nonsense"),
    (b"connection", b"close"),
    (b"connection", b"keep-alive, x-odd"),
    (b"cookie", b"a=b; c=d"),
    (b"expect", b"100-continue"),
    (b"expect", b"a-pony"),
    (b"host", b"other"),
    (b"keep-alive", b"timeout=5"),
    (b"range", b"bytes=0-0"),
    (b"te", b"trailers"),
    (b"te", b"gzip"),
    (b"trailer", b"x-sum"),
    (b"upgrade", b"h2c"),
    (b"x-empty", b""),
    (b"x-folded", b"a\r\n b"),
    (b"x-large", b"v" * 100_000),
    (b"x_under.dot!", b"v"),
]
WEBSOCKET: Fields = [
    (b"sec-websocket-version", b"13"),
    (b"sec-websocket-key", b"dGhlIHNhbXBsZSBub25jZQ=="),
    (b"sec-websocket-protocol", b"v4.channel.k8s.io"),
]
SPDY: Fields = [(b"x-stream-protocol-version", b"v4.channel.k8s.io")]
# Each has an answer that does not change from one request to the next. The odd text goes at the `@`.
ROUTES = [
    (b"GET", b"/healthz?a=@"),
    (b"GET", b"/healthz@"),
    (b"GET", b"/@healthz"),
    (b"GET", b"https://node1/healthz?@"),
    (b"GET", b"/containerLogs/default/box/main?tailLines=0&@"),
    (b"GET", b"/containerLogs/default/@/main"),
    (b"POST", b"/run/default/box/main?cmd=echo+x@y"),
    (b"OPTIONS", b"*"),
]
EXEC = b"/exec/default/box/main?output=1&command=echo&command=x@y"


@dataclass
class Request:
    form: Literal["http/1.1", "h2", "websocket", "spdy"]
    anonymous: bool
    method: bytes
    target: bytes
    version: bytes = b"HTTP/1.1"
    host: bytes | None = b"node1"
    fields: Fields = field(default_factory=list)
    body: bytes = b""
    before: bytes = b""
    newline: bytes = b"\r\n"

    def values(self, name: bytes) -> list[bytes]:
        return [value for its, value in self.fields if its.lower() == name]

    def __str__(self) -> str:
        def short(value: object) -> object:
            if isinstance(value, list | tuple):
                return [short(each) for each in value[:9] if each not in WEBSOCKET]
            return value[:70] + b"..." + value[-10:] if isinstance(value, bytes) and value[90:] else value

        plain = vars(Request(self.form, False, b"", b""))
        odd = [f"{name}={short(value)}" for name, value in vars(self).items() if value != plain[name]]
        return " ".join([self.form, *odd])


@dataclass(frozen=True)
class Answer:
    """A status of 0 is a reset or a close. After a 101 over WebSocket the body is the command's output."""

    status: int = 0
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()


def generate(seed: int, number: int) -> Request:
    draw = random.Random(f"{seed}/{number}")

    def text() -> bytes:
        return b"".join(draw.choices(ODD_TEXT, k=draw.choice([0, 1, 1, 1, 2, 3])))

    def sometimes(one_in: int) -> bool:
        return draw.randrange(one_in) == 0

    request = Request("http/1.1", sometimes(6), *draw.choice(ROUTES))
    if sometimes(5):
        request.form = "websocket" if sometimes(2) else "spdy"
        name, fields = (b"websocket", WEBSOCKET) if request.form == "websocket" else (b"SPDY/3.1", SPDY)
        request.method, request.target = b"GET" if fields is WEBSOCKET else b"POST", EXEC
        connection = draw.choice([b"Upgrade", b"Upgrade", b"keep-alive, upgrade"])
        request.fields = [
            (b"connection", connection),
            (b"upgrade", draw.choice([name, name.upper()])),
            *fields,
        ]
    elif sometimes(2):
        request.form = "h2"
    request.target = request.target.replace(b"@", text())
    request.fields += draw.sample(ODD_FIELDS, draw.choice([0, 0, 1, 2]))
    if sometimes(5):
        request.fields.append((b"x-odd", b"v" + text() + b"v"))
    if sometimes(20):
        request.fields.append((b"x-" + text()[:100], b"v"))
    if sometimes(40):
        request.fields += [(b"x-%d" % each, b"v") for each in range(draw.choice([200, 300]))]
    if sometimes(8):
        request.method = draw.choice(ODD_METHODS)
    if sometimes(12):
        request.host = draw.choice([None, *ODD_HOSTS])
    if request.form != "h2":
        request.version = draw.choice(ODD_VERSIONS) if sometimes(12) else request.version
        request.newline = b"\n" if sometimes(20) else request.newline
        request.before = b"\r\n" if sometimes(50) else b""
    if sometimes(4):
        _add_body(request, draw)
    return request


def _add_body(request: Request, draw: random.Random) -> None:
    body = b"b" * draw.choice([0, 1, 1000, 15_000])
    size = b"%d" % len(body)
    length, chunked = (b"content-length", size), (b"transfer-encoding", b"chunked")
    chunk = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
    framings: list[tuple[Fields, bytes]] = [
        ([length], body),
        ([length, length], body),
        ([length, (b"content-length", b"0")], body),
        ([(b"content-length", b"00" + size)], body),
        ([(b"content-length", b"+" + size)], body),
        ([(b"content-length", size + b", " + size)], body),
        ([], body),
    ]
    if request.form != "h2":
        framings[-1:] = [
            ([chunked], chunk + b"0\r\n\r\n"),
            ([chunked], chunk + b"0;a=b\r\nx-sum: 1\r\n\r\n"),
            ([chunked, length], chunk + b"0\r\n\r\n"),
            ([(b"transfer-encoding", b"Chunked")], chunk + b"0\r\n\r\n"),
            ([(b"transfer-encoding", b"gzip, chunked")], chunk + b"0\r\n\r\n"),
            ([(b"transfer-encoding", b"identity"), length], body),
        ]
    fields, request.body = draw.choice(framings)
    request.fields += fields


def send(request: Request, stream: ssl.SSLSocket) -> Answer:
    with stream, stream.makefile("rb") as incoming:
        # A refusal may come, and the connection close, before all of it has been sent.
        with suppress(ConnectionError, ssl.SSLError):
            stream.sendall(_http2_bytes(request) if request.form == "h2" else _http1_bytes(request))
        with suppress(ConnectionError, ssl.SSLError):
            return _http2_answer(incoming) if request.form == "h2" else _http1_answer(request, incoming)
    return Answer()


def _http1_bytes(request: Request) -> bytes:
    host: Fields = [] if request.host is None else [(b"host", request.host)]
    lines = [b" ".join([request.method, request.target, request.version])]
    lines += [name + b": " + value for name, value in host + request.fields]
    return request.before + request.newline.join([*lines, b"", b""]) + request.body


def _http1_answer(request: Request, incoming: io.BufferedReader) -> Answer:
    status = 100
    while status == 100:
        if not (line := incoming.readline()):
            return Answer()
        status = int(line.split()[1])
        fields = []
        while line := incoming.readline().strip():
            name, _, value = line.decode("latin-1").partition(":")
            fields.append((name.lower(), value.strip()))
    framing = dict(fields)
    if status == 101:
        body = b"".join(_output(incoming)) if request.form == "websocket" else b""
    elif request.method == b"HEAD":
        body = b""
    elif "transfer-encoding" in framing:
        body = b"".join(_chunks(incoming))
    else:
        body = incoming.read(int(framing.get("content-length", -1)))
    return Answer(status, body, _end_to_end(fields))


def _chunks(incoming: io.BufferedReader) -> Iterator[bytes]:
    while size := int(incoming.readline(), 16):
        yield incoming.read(size + 2)[:-2]


def _output(incoming: io.BufferedReader) -> Iterator[bytes]:
    while len(head := incoming.read(2)) == 2 and head[0] != 0x88:
        size = head[1] if head[1] < 126 else int.from_bytes(incoming.read(2 if head[1] == 126 else 8))
        message = incoming.read(size)
        if head[0] == 0x82:
            yield message[1:]


DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 7, 8, 9
END_STREAM, END_HEADERS, MAX_FRAME, WINDOW = 1, 4, 16384, 1 << 24


def _frame(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream_id) + payload


def _http2_bytes(request: Request) -> bytes:
    head: Fields = [(b":method", request.method), (b":scheme", b"https"), (b":path", request.target)]
    head += [] if request.host is None else [(b":authority", request.host)]
    # Python's Huffman coder is too slow for the long ones.
    short = sum(len(value) for _, value in head + request.fields) < 5000
    block = hpack.Encoder().encode(head + request.fields, huffman=short)
    sent = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(SETTINGS, 0, 0, struct.pack("!HI", 4, WINDOW))
    sent += _frame(WINDOW_UPDATE, 0, 0, WINDOW.to_bytes(4))
    for at in range(0, len(block), MAX_FRAME):
        flags = END_HEADERS * (at + MAX_FRAME >= len(block)) | END_STREAM * (at == 0 and not request.body)
        sent += _frame(CONTINUATION if at else HEADERS, flags, 1, block[at : at + MAX_FRAME])
    return sent + (_frame(DATA, END_STREAM, 1, request.body) if request.body else b"")


def _http2_answer(incoming: io.BufferedReader) -> Answer:
    decoder, block, body = hpack.Decoder(1 << 20), b"", b""
    fields: list[tuple[str, str]] = []
    ended = False
    while len(head := incoming.read(9)) == 9:
        kind, flags, payload = head[3], head[4], incoming.read(int.from_bytes(head[:3]))
        if kind == RST_STREAM or (kind == GOAWAY and any(payload[4:8])):
            break
        if kind == DATA:
            body += payload
        elif kind in (HEADERS, CONTINUATION):
            block += payload
            if flags & END_HEADERS:
                pairs = decoder.decode(block, raw=True)
                fields, block = [(name.decode(), value.decode("latin-1")) for name, value in pairs], b""
        ended |= kind in (DATA, HEADERS) and bool(flags & END_STREAM)
        if ended and not block:
            return Answer(int(dict(fields)[":status"]), body, _end_to_end(fields))
    return Answer()


def _end_to_end(fields: list[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    per_hop = {":status", "date", "connection", "content-length", "transfer-encoding"}
    return tuple(sorted(pair for pair in fields if pair[0] not in per_hop))
