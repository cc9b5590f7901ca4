"""What is measured. Each function gets a fresh rig and returns figures for which lower is better."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rig import CORES, OTHER_CORES, Failure, Rig

Figures = dict[str, float]

GIB = 1 << 30
FOREVER = "1h"
# Time for a proxy to give back the buffers of sessions that have gone quiet.
QUIET_SECONDS = 3

# The most that hangup may cost, as a ratio to the best other proxy.
TARGETS = {
    "short session, CPU µs": 0.65,
    "download, CPU s/GiB": 0.80,
    "upload, CPU s/GiB": 0.90,
    "echo, CPU µs": 1.00,
    "idle exec, KiB": 0.52,
}


def cpu(rig: Rig, scenario: str, **flags: Any) -> tuple[float, Any]:
    before = rig.cpu_seconds()
    outcome = rig.load(scenario, **flags)
    return rig.cpu_seconds() - before, outcome


def micros_per_session(rig: Rig) -> float:
    rig.load("exec-loop", sessions=rig.scaled(100))
    seconds, outcome = cpu(rig, "exec-loop", sessions=rig.scaled(2000))
    return seconds / int(outcome["sessions"]) * 1e6


def session(rig: Rig) -> Figures:
    """A proxy that fails to resume with the kubelet pays for it, so that share is shown too."""
    figures = {"short session, CPU µs": micros_per_session(rig)}
    kinds = rig.handshakes()
    print(f"handshakes with the kubelet: {dict(kinds)}", file=sys.stderr)
    full = sum(count for kind, count in kinds.items() if not kind.startswith("Resumed"))
    return figures | {"  not resumed upstream, %": 100 * full / kinds.total()}


def scrape(rig: Rig) -> Figures:
    client = rig.connect(f"127.0.0.1:{rig.site.port}")

    def fetch(times: int) -> None:
        for _ in range(times):
            client.request("GET", "/metrics/cadvisor")
            if len(client.getresponse().read()) != 2_000_000:
                raise Failure("a scrape was cut short")

    os.sched_setaffinity(0, OTHER_CORES)
    fetch(5)
    times, before = rig.scaled(400), rig.cpu_seconds()
    fetch(times)
    os.sched_setaffinity(0, CORES)
    return {"2 MB scrape, CPU µs": (rig.cpu_seconds() - before) / times * 1e6}


def seconds_per_gib(rig: Rig, direction: str, **flags: Any) -> float:
    seconds, outcome = cpu(rig, direction, size=rig.scaled(GIB), **flags)
    return seconds / int(outcome["bytes"]) * GIB


def translate(rig: Rig) -> Figures:
    """WebSocket v5, which hangup translates, over SPDY, which it passes through."""
    figures = {}
    for direction in ("download", "upload"):
        translated, passed = (
            seconds_per_gib(rig, direction, protocol=each, always_v5=True) for each in ("websocket", "spdy")
        )
        figures[f"translated {direction}, CPU ratio"] = translated / passed
    if not rig.metric('hangup_translations_total{outcome="translated"}'):
        raise Failure("nothing was translated")
    return figures


def echo(rig: Rig) -> Figures:
    seconds, outcome = cpu(rig, "echo", keystrokes=rig.scaled(30_000))
    return {"echo, CPU µs": seconds / outcome["latency"]["count"] * 1e6}


def idle(rig: Rig) -> Figures:
    """Each session echoes 256 KiB, and then only pings."""
    sessions, before = rig.scaled(5000), rig.resident_kib()
    with rig.beside("hold", sessions=sessions, duration=FOREVER):
        time.sleep(QUIET_SECONDS)
        return {"idle exec, KiB": (rig.resident_kib() - before) / sessions}


def flat(rig: Rig) -> Figures:
    """The held sessions send no pings here, which would be charged to the short ones."""

    def costs(held: int) -> Figures:
        time.sleep(QUIET_SECONDS)
        return {
            "KiB a session": (rig.resident_kib() - before) / held,
            "short, CPU µs": micros_per_session(rig),
        }

    few, many, before = rig.scaled(500), rig.scaled(5000), rig.resident_kib()
    with rig.beside("hold", sessions=few, duration=FOREVER, ping_interval=FOREVER):
        at_few = costs(few)
        with rig.beside("hold", sessions=many - few, duration=FOREVER, ping_interval=FOREVER):
            at_many = costs(many)
    figures = {}
    for name in at_few:
        figures[f"{few} held: {name}"] = at_few[name]
        figures[f"{many} held: {name}"] = at_many[name]
    return figures


def threads(rig: Rig) -> Figures:
    """The proxy shares the cores with its clients here."""
    seconds, outcome = cpu(rig, "download", sessions=8, size=rig.scaled(GIB // 8))
    gib = outcome["bytes"] / GIB
    return {
        "2 threads: 8 downloads, CPU s/GiB": seconds / gib,
        "2 threads: 8 downloads, s/GiB": outcome["work_s"] / gib,
        "2 threads: short session, CPU µs": micros_per_session(rig),
    }


def terminal(rig: Rig) -> Figures:
    def p99() -> float:
        return float(rig.load("echo", keystrokes=rig.scaled(2000), rate=200)["latency"]["p99_ms"])

    alone = p99()
    with rig.beside("frozen-client", sessions=rig.scaled(100), size="1GiB", duration=FOREVER):
        time.sleep(QUIET_SECONDS)
        with rig.beside("download", size="1000GiB"):
            return {"terminal alone, p99 ms": alone, "terminal beside stalls and bulk, p99 ms": p99()}


@dataclass(frozen=True)
class Measure:
    take: Callable[[Rig], Figures]
    rounds: int
    threads: int = 1
    rivals: bool = True


MEASURES = {
    "session": Measure(session, rounds=5),
    "scrape": Measure(scrape, rounds=9),
    "down": Measure(lambda rig: {"download, CPU s/GiB": seconds_per_gib(rig, "download")}, rounds=9),
    "up": Measure(lambda rig: {"upload, CPU s/GiB": seconds_per_gib(rig, "upload")}, rounds=9),
    "echo": Measure(echo, rounds=5),
    "translate": Measure(translate, rounds=9, rivals=False),
    "idle": Measure(idle, rounds=1),
    "start": Measure(lambda rig: {"at start, MiB": rig.resident_kib() / 1024}, rounds=1),
    "flat": Measure(flat, rounds=1),
    "threads": Measure(threads, rounds=3, threads=2),
    "terminal": Measure(terminal, rounds=3),
}
