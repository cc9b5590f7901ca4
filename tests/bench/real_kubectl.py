"""What hangup adds to real kubectl commands, on the cluster of tests/cluster. It needs root."""

import os
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Literal

from peers import Peer
from rig import Failure, Settings

EXECS_A_ROUND = 10
FILE_BYTES = 200_000_000


def compare(peer: Peer, settings: Settings, rounds: int) -> None:
    os.environ["HANGUP_BIN"] = peer.binary
    os.environ.setdefault("LAB_NAME", f"hangup-bench.{os.getpid()}")
    sys.path.append(str(Path(__file__).parents[1] / "cluster"))
    from support import Hangup, Lab

    protocol: Literal["spdy", "websocket"] = "spdy" if settings.protocol == "spdy" else "websocket"
    size = max(1, round(FILE_BYTES * settings.scale))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hangup-bench-")))
        (folder / "up").write_bytes(os.urandom(size))
        lab = Lab()
        stack.callback(lab.down)
        lab.up()
        hangup = Hangup(lab, *shlex.split(peer.flags))
        hangup.wait_until_ready()
        commands = {
            "exec -- true": (EXECS_A_ROUND, ["exec", "box", "--", "true"]),
            f"cp {size / 1e6:g} MB to the pod": (1, ["cp", str(folder / "up"), "box:/tmp/file"]),
            f"cp {size / 1e6:g} MB from the pod": (1, ["cp", "box:/tmp/file", str(folder / "down")]),
        }
        print(f"Kubernetes {lab.version}, kubectl over {protocol}, median wall time in ms, {rounds} rounds\n")
        print(f"{'':28}{'direct':>10}{'hangup':>10}{'added':>10}{'ratio':>8}  failed: direct, hangup")
        for name, (repeats, arguments) in commands.items():
            times: dict[bool, list[float]] = {False: [], True: []}
            opened = hangup.opened()
            # The first turn warms both paths and is not counted.
            for turn in range(rounds * repeats + 1):
                for proxied in (turn % 2 == 0, turn % 2 == 1):
                    lab.redirect(hangup.port if proxied else None)
                    start = time.perf_counter()
                    kubectl = lab.start_kubectl(*arguments, protocol=protocol)
                    kubectl.communicate()
                    if turn and kubectl.returncode == 0:
                        times[proxied].append((time.perf_counter() - start) * 1e3)
            if not all(times.values()) or hangup.opened() - opened < rounds * repeats:
                raise Failure(f"kubectl {name} never succeeded on one path, or did not pass through hangup")
            direct, through = median(times[False]), median(times[True])
            failed = ", ".join(str(rounds * repeats - len(taken)) for taken in times.values())
            figures = f"{direct:10.1f}{through:10.1f}{through - direct:+10.1f}{through / direct:8.2f}"
            print(f"{name:28}{figures}  {failed}")
