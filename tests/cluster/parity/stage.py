"""Where cases are played: a pod that shares a folder with the tests, and the two routes to it."""

import functools
import itertools
import json
import random
import resource
from dataclasses import dataclass
from pathlib import Path

from support import Hangup, Lab, node
from support.direct import KUBELET_PORT
from support.forward import listen_in_pod
from support.runs import MB

from .cases import TRICKLE_BYTES_PER_SECOND, Transfer

SERVER_PORT = 8080
LAST_WORDS = b"said on stderr"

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
        mounts = [{"name": "work", "mountPath": "/work"}]
        volumes = [{"name": "work", "hostPath": {"path": str(self.folder)}}]
        manifest = node.pod(self.pod, {"volumeMounts": mounts}, volumes=volumes)
        self.lab.kubectl("apply", "-f", "-", input=json.dumps(manifest))
        self.lab.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod", self.pod)
        listen_in_pod(self.lab, self.pod, SERVER_PORT, "sh /work/serve")
        return self

    def __exit__(self, *_: object) -> None:
        self.lab.kubectl("delete", "pod", self.pod, "--wait=false")


class Command:
    """The pod's side of one transfer. With `counted` it reads a known length, and otherwise up to the end."""

    def __init__(self, stage: Stage, transfer: Transfer, *, counted: bool, with_stderr: bool) -> None:
        serial = next(_serial)
        self.name = f"command-{serial}"
        self._receipt = stage.folder / f"{self.name}.in"
        self._done = stage.folder / f"{self.name}.done"
        self._size = transfer.upload
        # Each command has bytes of its own, so that mixing two sessions up cannot go unseen.
        self.input_offset = serial * 7919 % MB
        self.output_offset = self.input_offset + (0 if transfer.order == "echo" else 1)
        self.script = self._script(transfer, counted, with_stderr)
        (stage.folder / f"{self.name}.sh").write_text(self.script)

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
        reader = f"{dd} bs=32k count={left}" if counted else "cat"
        sink = f"| tee -a {receipt}" if transfer.order == "echo" else f">>{receipt}"
        read = [f"{reader} {sink}"] if transfer.upload else []
        source = f"if=/work/noise skip={self.output_offset} count={transfer.download}"
        write = [f"{dd} bs=32k {source}"] if transfer.download else []
        work = [*write, *pause, *read] if transfer.order == "write-first" else [*pause, *read, *write]
        words = [f"echo {LAST_WORDS.decode()} >&2"] if with_stderr else []
        ending = [f": >/work/{self.name}.done", f"exit {transfer.exit_code}"]
        return "; ".join([f": >{receipt}", *work, *words, *ending])

    def started(self) -> bool:
        return self._receipt.exists()

    def finished(self) -> bool:
        return self._done.exists()

    def received(self) -> tuple[int, bool]:
        """How many bytes the command has read, and whether they are the right ones so far."""
        data = self._receipt.read_bytes() if self.started() else b""
        return len(data), len(data) <= self._size and noise().startswith(data, self.input_offset)

    def remove(self) -> None:
        self._receipt.unlink(missing_ok=True)
