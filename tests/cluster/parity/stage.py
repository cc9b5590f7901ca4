"""Where cases are played: a pod that shares a folder with the tests, and the two routes to it."""

import functools
import itertools
import json
import random
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import Hangup, Lab, node
from support.direct import KUBELET_PORT
from support.forward import listen_in_pod
from support.runs import MB

from .cases import LOG_BACKLOG_LINES, LOG_LINE_BYTES, TRICKLE_BYTES_PER_SECOND, Transfer

SERVER_PORT = 8080
LAST_WORDS = b"said on stderr"
WRITE_LOG = (
    f"trap exit TERM; line=0; while :; do printf '%0{LOG_LINE_BYTES - 1}d\\n' $line; line=$((line + 1)); "
    f"[ $line -lt {LOG_BACKLOG_LINES} ] || sleep 1; done"
)

_serial = itertools.count(1)


@functools.cache
def noise() -> bytes:
    """Every upload and download is a slice of this."""
    return random.Random(0).randbytes(101 * MB)


@dataclass(frozen=True)
class Route:
    kubeconfig: Path
    apiserver_port: int
    node_port: int


def routes(lab: Lab, hangup: Hangup) -> tuple[Route, Route]:
    """The stock route, and one through `hangup`. The lab must have been started with LAB_SECOND_APISERVER."""
    lab.steer(hangup.port)
    return Route(lab.kubeconfig, 6443, KUBELET_PORT), Route(
        lab.dir / "apiserver2.kubeconfig", 6444, hangup.port
    )


class Stage:
    """What a command received is read from the shared folder, so that checking it needs no session."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.pod = f"stage-{next(_serial)}"
        self.folder = lab.dir / self.pod
        self.folder.mkdir()
        (self.folder / "noise").write_bytes(noise())
        # A connection's first line names the script that serves it.
        (self.folder / "serve").write_text('read -r name; exec sh "/work/$name.sh"\n')
        # Hundreds of clients are open at once.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def __enter__(self) -> "Stage":
        self.start_pod(self.pod, WRITE_LOG, {})
        listen_in_pod(self.lab, self.pod, SERVER_PORT, "sh /work/serve")
        return self

    def start_pod(self, name: str, script: str, container: node.Json, **spec: Any) -> None:
        mounts = [{"name": "work", "mountPath": "/work"}]
        volumes = [{"name": "work", "hostPath": {"path": str(self.folder)}}]
        container = container | {"command": ["sh", "-c", script], "volumeMounts": mounts}
        manifest = node.pod(name, container, volumes=volumes, **spec)
        self.lab.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(manifest))
        self.lab.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod", name)

    def __exit__(self, *_: object) -> None:
        self.lab.kubectl("delete", "pod", self.pod, "--wait=false")


class Command:
    """The pod's side of one transfer. With `counted` it reads a known length, and otherwise up to the end."""

    def __init__(self, stage: Stage, transfer: Transfer, *, counted: bool, with_stderr: bool) -> None:
        serial = next(_serial)
        self.name = f"command-{serial}"
        self.pod = self.name if transfer.attaches else stage.pod
        self._stage, self._attaches = stage, transfer.attaches
        self._receipt = stage.folder / f"{self.name}.in"
        self._done = stage.folder / f"{self.name}.done"
        self._size = transfer.upload
        # Each command has bytes of its own, so that mixing two sessions up cannot go unseen.
        self.input_offset = serial * 7919 % MB
        self.output_offset = self.input_offset + (0 if transfer.order == "echo" else 1)
        self.script = self._script(transfer, counted, with_stderr)
        (stage.folder / f"{self.name}.sh").write_text(self.script)
        if transfer.attaches:
            container = {"stdin": True, "stdinOnce": True, "tty": transfer.terminal}
            stage.start_pod(self.pod, self.script, container, restartPolicy="Never", hostNetwork=True)

    def _script(self, transfer: Transfer, counted: bool, with_stderr: bool) -> str:
        if transfer.order == "deaf":
            return "exec sleep 900"
        receipt, dd = f"/work/{self.name}.in", "dd status=none iflag=skip_bytes,count_bytes,fullblock"
        left, pause = transfer.upload, [f"sleep {transfer.command_pause}"] if transfer.command_pause else []
        if transfer.trickles:
            sips = round(transfer.command_pause)
            left -= sips * TRICKLE_BYTES_PER_SECOND
            sip = f"{dd} count={TRICKLE_BYTES_PER_SECOND} >>{receipt}"
            pause = [f"for second in $(seq {sips}); do {sip}; sleep 1; done"]
        if transfer.attaches:
            # The runtime connects the output a moment after the input, and drops what is printed before.
            left, pause = left - 1, [f"{dd} count=1 >>{receipt}", "sleep 0.5", *pause]
        reader = f"{dd} bs=32k count={left}" if counted else "cat"
        sink = f"| tee -a {receipt}" if transfer.order == "echo" else f">>{receipt}"
        read = [f"{reader} {sink}"] if transfer.upload else []
        source = f"if=/work/noise skip={self.output_offset} count={transfer.download}"
        write = [f"{dd} bs=32k {source}"] if transfer.download else []
        work = [*write, *pause, *read] if transfer.order == "write-first" else [*pause, *read, *write]
        words = [f"echo {LAST_WORDS.decode()} >&2"] if with_stderr else []
        ending = [f": >/work/{self.name}.done", f"exit {transfer.exit_code}"]
        raw = ["stty raw -echo -iexten"] if transfer.terminal else []
        return "; ".join([*raw, f": >{receipt}", *work, *words, *ending])

    def started(self) -> bool:
        return self._receipt.exists()

    def connected(self) -> bool:
        """A container starts before its client attaches, so only input shows that."""
        return self.started() and (not self._attaches or self._receipt.stat().st_size > 0)

    def expects(self, data: bytes, at: int) -> bool:
        return noise().startswith(data, self.output_offset + at)

    def finished(self) -> bool:
        return self._done.exists()

    def received(self) -> tuple[int, bool]:
        """How many bytes the command has read, and whether they are the right ones so far."""
        data = self._receipt.read_bytes() if self.started() else b""
        return len(data), len(data) <= self._size and noise().startswith(data, self.input_offset)

    def remove(self) -> None:
        self._receipt.unlink(missing_ok=True)
        if self._attaches:
            self._stage.lab.kubectl("delete", "pod", self.pod, "--wait=false")


class Log:
    """Stands in for a command when a client reads the stage's log. A follower may start at any line."""

    input_offset = 0

    def __init__(self, follows: bool) -> None:
        self._follows, self._head = follows, b""

    def started(self) -> bool:
        return bool(self._head)

    connected = started

    def expects(self, data: bytes, at: int) -> bool:
        self._head += data[: LOG_LINE_BYTES - len(self._head)]
        if self._follows and len(self._head) < LOG_LINE_BYTES:
            return True
        if self._follows and not self._head.strip().isdigit():
            return False
        line, skip = divmod(at, LOG_LINE_BYTES)
        line += int(self._head) if self._follows else 0
        numbers = range(line, line + len(data) // LOG_LINE_BYTES + 2)
        return b"".join(b"%0*d\n" % (LOG_LINE_BYTES - 1, number) for number in numbers).startswith(data, skip)

    def received(self) -> tuple[int, bool]:
        return 0, True
