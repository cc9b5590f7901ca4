"""Plays one case on one route, and says whether it came out right."""

import re
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from support import concurrently, direct
from support.runs import MB

from .cases import Case, Client, Transfer
from .ends import CHUNK, Connection, End, Kubectl, open_session, start_kubectl
from .stage import LAST_WORDS, SERVER_PORT, Command, Log, Route, Stage, noise

TICK = 0.25
# What a stock cluster says while its kubelet is down, or has not yet listed its pods. Clients match the case.
RETRIED = re.compile("error dialing backend|connection refused|NotFound|not found|does not exist")


@dataclass(frozen=True)
class Outcome:
    """`wrong` is empty if the bytes in both directions, stderr and the exit code were all right."""

    wrong: str
    seconds: float
    # Bytes arrived that were never sent in that place. No race excuses this.
    corrupt: bool = False

    def __str__(self) -> str:
        return f"{self.wrong or 'right'} after {self.seconds:.1f} s"


class Limit:
    """When to give up on a case. Another thread may bring that forward."""

    def __init__(self, case: Case, spare: float = 40) -> None:
        self._began = time.monotonic()
        self._seconds = case.waits + 2 * case.leeway + spare + case.size / (2 * MB)
        # Set once the session has reached its command, has been turned away, or has ended.
        self.under_way = threading.Event()

    def restart(self) -> None:
        self._began = time.monotonic()

    def shorten(self, seconds: float) -> None:
        self._seconds = min(self._seconds, seconds)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def passed(self) -> bool:
        return self.elapsed > self._seconds


class Wrong(Exception):
    pass


class Corrupt(Wrong):
    pass


def play(stage: Stage, route: Route, case: Case, limit: Limit) -> Outcome:
    sessions = {"forward": _forward, "logs": _logs, "removed": _knock, "added": _knock}
    session = sessions.get(case.client.partition("-")[0], _exec)

    def one(_: int) -> Outcome:
        while True:
            try:
                session(stage, route, case.client, case.transfers, limit)
                return Outcome("", limit.elapsed)
            except (Wrong, ConnectionError, TimeoutError, ssl.SSLError) as error:
                corrupt = isinstance(error, Corrupt)
                if corrupt or limit.passed or not (case.retries and RETRIED.search(str(error))):
                    return Outcome(str(error) or repr(error), limit.elapsed, corrupt)
            limit.under_way.set()
            time.sleep(1)

    try:
        outcomes = concurrently(one, range(case.copies))
    finally:
        limit.under_way.set()
    return max(outcomes, key=lambda outcome: (outcome.corrupt, bool(outcome.wrong), outcome.seconds))


def _exec(stage: Stage, route: Route, client: Client, transfers: tuple[Transfer, ...], limit: Limit) -> None:
    (transfer,) = transfers
    stays = transfer.leaves == "stays"
    with_stderr = stays and not transfer.terminal
    # These cannot end stdin except by leaving.
    endless = client.endswith("v4") or client.startswith("python") or transfer.terminal
    command = Command(stage, transfer, counted=stays and endless, with_stderr=with_stderr)
    if transfer.attaches:
        limit.restart()  # the start of a pod goes through neither route
    with ExitStack() as cleanup:
        cleanup.callback(command.remove)
        with closing(open_session(stage, route, client, transfer, command)) as end:
            pump = Pump(end, transfer, command, limit)
            pump.run()
        if not stays:
            while not command.finished() and not limit.passed:
                time.sleep(TICK)
        faults = pump.faults()
        if stays and end.ended and end.exit_code != transfer.exit_code:
            faults.append(f"exit {end.exit_code}, not {transfer.exit_code}")
        if with_stderr and end.ended and LAST_WORDS not in end.errors:
            faults.append("stderr is missing")
        if not (end.ended if stays else command.finished()):
            faults.append("it never ended")
        _raise(faults, end.errors.replace(LAST_WORDS, b""))


def _logs(stage: Stage, route: Route, client: Client, transfers: tuple[Transfer, ...], limit: Limit) -> None:
    (transfer,) = transfers
    follows = transfer.command_pause > 0
    flags = [f"--limit-bytes={transfer.download}", *(["--follow", "--tail=1"] if follows else [])]
    with closing(Kubectl(stage, route, client, ["logs", *flags, stage.pod])) as end:
        pump = Pump(end, transfer, Log(follows), limit)
        pump.run()
    ending = [f"exit {end.exit_code}"] if end.ended else ["it never ended"]
    faults = pump.faults()
    _raise(faults + ending if faults or end.exit_code != 0 else [], end.errors)


def _knock(stage: Stage, route: Route, client: Client, _: tuple[Transfer, ...], limit: Limit) -> None:
    """Each route may take a moment to read the client CA file again."""
    wanted = 401 if client == "removed-user" else 200
    while (status := answer(stage, route, client)) != wanted:
        if limit.passed:
            raise Wrong(f"status {status}, not {wanted}")
        time.sleep(2 * TICK)


def answer(stage: Stage, route: Route, user: Client) -> int:
    with direct.Caller(stage.folder / user).connect(stage.lab, route.node_port) as stream:
        return direct.Http1(stream).request("/healthz")[0]


def _forward(
    stage: Stage, route: Route, client: Client, transfers: tuple[Transfer, ...], limit: Limit
) -> None:
    with ExitStack() as cleanup:
        log = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=stage.folder))
        arguments = ["port-forward", "--address=127.0.0.1", stage.pod, f":{SERVER_PORT}"]
        kubectl = start_kubectl(stage, route, client, *arguments, stdout=log, stderr=subprocess.STDOUT)
        cleanup.callback(kubectl.wait)
        cleanup.callback(kubectl.kill)
        while not (ports := re.findall(rb"127\.0\.0\.1:(\d+) -> ", said := Path(log.name).read_bytes())):
            if limit.passed or kubectl.poll() is not None:
                _raise(["no port was forwarded"], said)
            time.sleep(0.05)

        def connect(transfer: Transfer) -> list[str]:
            time.sleep(transfer.starts_after)
            command = Command(stage, transfer, counted=True, with_stderr=False)
            cleanup.callback(command.remove)
            with stage.lab.inside("control"):
                stream = cleanup.enter_context(
                    socket.create_connection(("127.0.0.1", int(ports[0])), timeout=30)
                )
            stream.sendall(f"{command.name}\n".encode())
            pump = Pump(Connection(stream), transfer, command, limit)
            pump.run(until_answered=True)
            if transfer.order == "deaf":
                return []  # it stays open and stalled while the others work
            stream.close()
            return pump.faults()

        results = enumerate(concurrently(connect, transfers), 1)
        faults = [f"connection {number}: {fault}" for number, found in results for fault in found]
        _raise(faults, re.sub(rb"(Forwarding|Handling) .*", b"", Path(log.name).read_bytes()))


def _raise(faults: list[str], said: bytes) -> None:
    if faults:
        words = " ".join(said.decode(errors="replace").split())[-300:]
        raise Wrong(", ".join(faults) + (f" ({words})" if words else ""))


class Pump:
    """Moves a transfer's bytes through an end, with its pauses, and checks the output as it comes."""

    def __init__(self, end: End, transfer: Transfer, command: Command | Log, limit: Limit) -> None:
        self._end, self._transfer, self._command, self._limit = end, transfer, command, limit
        self._sent = self._received = 0
        self._write_at, self._read_at = 0.0, time.monotonic() + transfer.first_read_after

    def run(self, until_answered: bool = False) -> None:
        """Returns when the session ends, the client leaves, or time is up."""
        end, transfer = self._end, self._transfer
        # Until the command runs, a client that leaves is promised nothing, and a terminal is not raw.
        holds_back = transfer.leaves != "stays" or (transfer.terminal and transfer.upload > 0)
        while holds_back and not (self._command.started() or end.ended or self._limit.passed):
            self._read()
            end.wait(True, False, 0.05)
        began = time.monotonic()
        while not end.ended and not self._limit.passed:
            if not self._limit.under_way.is_set() and self._command.connected():
                self._limit.under_way.set()
            now = time.monotonic()
            reading = now >= self._read_at
            writing = now >= self._write_at and self._sent < transfer.upload
            moved = [reading and self._read(), writing and self._write()]
            written = end.flush() and self._sent == transfer.upload
            if transfer.leaves == "killed" and now - began >= transfer.killed_after:
                return
            if written and transfer.leaves in ("goodbye", "drop"):
                return
            if written and until_answered and self._received == transfer.output:
                return
            if not any(moved) and not end.ended:
                resumes = [at - now for at in (self._read_at, self._write_at) if at > now]
                end.wait(reading, writing, min([TICK, *resumes]))

    def _write(self) -> bool:
        transfer, half = self._transfer, self._transfer.upload // 2
        stop = half if transfer.writer_pause and self._sent < half else transfer.upload
        start = self._command.input_offset + self._sent
        taken = self._end.write(noise()[start : start + min(CHUNK, stop - self._sent)])
        self._sent += taken
        if taken and self._sent == half:
            self._write_at = time.monotonic() + transfer.writer_pause
        if self._sent == transfer.upload and transfer.leaves != "drop" and not transfer.terminal:
            self._end.end_input()
            if transfer.leaves == "goodbye":
                self._end.say_goodbye()
        return taken > 0

    def _read(self) -> bool:
        transfer, before = self._transfer, self._received
        data = self._end.read()
        if isinstance(self._command, Log) and b"hangup: this log is incomplete" in data:
            raise Wrong(f"the log was cut after {before} bytes")
        self._received += len(data)
        if self._received > transfer.output or not self._command.expects(data, before):
            raise Corrupt(f"the output is corrupt between bytes {before} and {self._received}")
        if data and transfer.reader_rate:
            self._read_at = time.monotonic() + len(data) / transfer.reader_rate
        if transfer.reader_pause and before < transfer.reader_pause_at <= self._received:
            self._read_at = time.monotonic() + transfer.reader_pause
        return bool(data)

    def faults(self) -> list[str]:
        """What is missing. A killed client's input may stop anywhere, but must be right as far as it goes."""
        transfer, faults = self._transfer, []
        arrived, intact = self._command.received()
        if not intact:
            raise Corrupt(f"the {arrived} bytes that the command read are corrupt")
        if arrived < transfer.upload and transfer.leaves != "killed":
            faults.append(f"{arrived} of {transfer.upload} bytes of input")
        if self._received < transfer.output:
            faults.append(f"{self._received} of {transfer.output} bytes of output")
        return faults
