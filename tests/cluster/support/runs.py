"""A client process whose output is collected as it comes."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .waiting import eventually

MB = 1_000_000
# A sender that makes no progress for this long is blocked, not just short of CPU.
STILL_SECONDS = 3


class Run:
    """Reads `source` (by default stdout) into `out` at up to `rate` bytes a second, and stderr into `err`."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        *,
        rate: int = 0,
        source: int | None = None,
        paused: bool = False,
    ) -> None:
        self.process = process
        self.out = bytearray()
        self.err = bytearray()
        self.ended_at = 0.0
        self.reading = threading.Event()
        if not paused:
            self.reading.set()
        if source is None:
            assert process.stdout
            source = os.dup(process.stdout.fileno())
        self._threads = [_in_background(self._collect, source, self.out, rate)]
        if process.stderr:
            self._threads.append(_in_background(self._collect, os.dup(process.stderr.fileno()), self.err, 0))
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipe.close()

    def __repr__(self) -> str:
        out = f"{len(self.out)} bytes ending {bytes(self.out[-160:])!r}"
        return f"<exit {self.process.poll()}, stdout {out}, stderr {bytes(self.err[-400:])!r}>"

    def _collect(self, source: int, sink: bytearray, rate: int) -> None:
        self.reading.wait()
        with suppress(OSError):  # how a terminal says that its other end has closed
            while True:
                ended = self.process.poll() is not None
                if not select.select([source], [], [], 0 if ended else 0.2)[0]:
                    if ended:
                        break
                    continue
                began = time.monotonic()
                if not (chunk := os.read(source, 64 * 1024)):
                    break
                sink += chunk
                if rate:
                    time.sleep(max(0, began + len(chunk) / rate - time.monotonic()))
        os.close(source)
        self.ended_at = time.monotonic()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def expect(self, text: bytes = b"") -> "Run":
        """Waits for `text` in the output; with none, for any output."""

        def seen(_: object) -> bool:
            over = not self._threads[0].is_alive()
            found = bool(self.out) and text in self.out
            assert found or not over, f"ended without {text!r}: {self}"
            return found

        eventually(lambda: self, seen, within=120, what=repr(text))
        return self

    def send(self, data: bytes) -> None:
        assert self.process.stdin
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def feed(self, data: bytes) -> "Run":
        """Writes `data` to stdin in the background, then closes it."""

        def write() -> None:
            assert self.process.stdin
            with suppress(BrokenPipeError), self.process.stdin:
                self.process.stdin.write(data)

        _in_background(write)
        return self

    def wait_until_input_stalls(self) -> None:
        """Returns when the process has stopped reading an endless input, because it cannot pass it on."""

        def consumed() -> int:
            return int(Path(f"/proc/{self.process.pid}/io").read_text().split()[1])

        mark, since = 0, time.monotonic()

        def stalled() -> bool:
            nonlocal mark, since
            if not self.alive:
                return True
            if (now := consumed()) < MB or now - mark > 4096:
                mark, since = now, time.monotonic()
            return time.monotonic() - since > STILL_SECONDS

        eventually(stalled, within=120, what="the input to stall")

    def finish(self, within: float = 180) -> int:
        """Waits for the end of the process and of its output, and returns the exit code."""
        try:
            code = self.process.wait(within)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {within} s: {self}") from None
        for thread in self._threads:
            thread.join()
        return code


class Terminal(Run):
    """A run on a pseudo-terminal. `start` takes the stdin, stdout and stderr to use."""

    def __init__(self, start: Callable[..., subprocess.Popen[bytes]]) -> None:
        master, slave = pty.openpty()
        self._keyboard = os.fdopen(os.dup(master), "wb", buffering=0)
        self._set_size(24, 80)
        super().__init__(start(stdin=slave, stdout=slave, stderr=slave), source=master)
        os.close(slave)

    def send(self, data: bytes) -> None:
        self._keyboard.write(data)

    def resize(self, rows: int, columns: int) -> None:
        self._set_size(rows, columns)
        self.process.send_signal(signal.SIGWINCH)

    def _set_size(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _in_background(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
