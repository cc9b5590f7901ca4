"""Plays one case on one route, and says whether it came out right."""

import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from support import concurrently
from support.runs import MB

from .cases import Case, Client, Transfer
from .ends import CHUNK, Connection, End, open_exec, start_kubectl
from .stage import LAST_WORDS, SERVER_PORT, Command, Route, Stage, noise

TICK = 0.25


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
        self._seconds = case.waits + spare + case.size / (2 * MB)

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
    session = _forward if case.client.startswith("forward") else _exec

    def one(_: int) -> Outcome:
        try:
            session(stage, route, case.client, case.transfers, limit)
        except (Wrong, ConnectionError, TimeoutError) as error:
            return Outcome(str(error) or repr(error), limit.elapsed, isinstance(error, Corrupt))
        return Outcome("", limit.elapsed)

    outcomes = concurrently(one, range(case.copies))
    return max(outcomes, key=lambda outcome: (outcome.corrupt, bool(outcome.wrong), outcome.seconds))


def _exec(stage: Stage, route: Route, client: Client, transfers: tuple[Transfer, ...], limit: Limit) -> None:
    (transfer,) = transfers
    stays = transfer.leaves == "stays"
    # Version 4 cannot end stdin except by leaving.
    command = Command(stage, transfer, counted=stays and client.endswith("v4"), with_stderr=stays)
    with ExitStack() as cleanup:
        cleanup.callback(command.remove)
        with closing(open_exec(stage, route, client, transfer, command.script)) as end:
            pump = Pump(end, transfer, command, limit)
            pump.run()
        if not stays:
            while not command.finished() and not limit.passed:
                time.sleep(TICK)
        faults = pump.faults()
        if stays and end.ended and end.exit_code != transfer.exit_code:
            faults.append(f"exit {end.exit_code}, not {transfer.exit_code}")
        if stays and end.ended and LAST_WORDS not in end.errors:
            faults.append("stderr is missing")
        if not (end.ended if stays else command.finished()):
            faults.append("it never ended")
        _raise(faults, end.errors.replace(LAST_WORDS, b""))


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
        words = " ".join(said.decode(errors="replace").split())[-200:]
        raise Wrong(", ".join(faults) + (f" ({words})" if words else ""))


class Pump:
    """Moves a transfer's bytes through an end, with its pauses, and checks the output as it comes."""

    def __init__(self, end: End, transfer: Transfer, command: Command, limit: Limit) -> None:
        self._end, self._transfer, self._command, self._limit = end, transfer, command, limit
        self._sent = self._received = 0
        self._write_at = self._read_at = 0.0

    def run(self, until_answered: bool = False) -> None:
        """Returns when the session ends, the client leaves, or time is up."""
        end, transfer = self._end, self._transfer
        # A client leaves a command that is running. Before that, nothing is promised.
        while transfer.leaves != "stays" and not (self._command.started() or end.ended or self._limit.passed):
            self._read()
            end.wait(True, False, 0.05)
        began = time.monotonic()
        while not end.ended and not self._limit.passed:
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
        if self._sent == transfer.upload and transfer.leaves != "drop":
            self._end.end_input()
            if transfer.leaves == "goodbye":
                self._end.say_goodbye()
        return taken > 0

    def _read(self) -> bool:
        transfer, before = self._transfer, self._received
        data = self._end.read()
        self._received += len(data)
        if self._received > transfer.output or not noise().startswith(
            data, self._command.output_offset + before
        ):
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
