"""A long mix of sessions and faults, after which hangup must hold what it held at its start."""

import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from peers import Peer
from rig import Rig, Settings

SECONDS = 20 * 60
RATE = 90
# Short, so that each fault is over long before the run is.
DEADLINES = "--dead-peer-timeout=5s --half-close-timeout=5s --upgrade-timeout=10s --blind-stall-timeout=10s"
SETTLE_SECONDS = 60
# Level means that the last quarter's median is within this much of the second quarter's.
MEMORY_GROWTH = 1.10


def soak(peer: Peer, settings: Settings) -> bool:
    with ExitStack() as stack:
        rig = Rig(
            stack, replace(peer, flags=f"{DEADLINES} {peer.flags}"), settings, relay="current", threads=1
        )
        # Reading the kubelet's metrics leaves a pooled connection, which belongs to the start.
        rig.load("exec-loop", leaks=True, sessions=10)
        start = min(holdings(rig) for _ in range(10))
        seconds = rig.scaled(SECONDS)
        memory = []
        load = rig.start_load(
            "soak", leaks=True, rate=RATE, duration=f"{seconds}s", settle=f"{SETTLE_SECONDS}s"
        )
        for second in range(seconds):
            time.sleep(1)
            memory.append(rig.resident_kib() / 1024)
            if second % 60 == 59:
                print(f"{second + 1:>5} s: {memory[-1]:.1f} MiB, fds and tasks {holdings(rig)}", flush=True)
        outcome = rig.finish(load)
        deadline = time.monotonic() + SETTLE_SECONDS
        while not released(start, end := holdings(rig)) and time.monotonic() < deadline:
            pass
        quarter = max(1, seconds // 4)
        early, late = median(memory[quarter : 2 * quarter] or memory), median(memory[-quarter:])
        print(f"{outcome['sessions']} sessions in {seconds} s, 4 in 100 with a fault, none failed")
        print(f"short execs: p50 {outcome['latency']['p50_ms']} ms, p99 {outcome['latency']['p99_ms']} ms")
        print("the kubelet's sockets: {before} -> {after}, with {allowance} allowed".format(**outcome["fds"]))
        print(f"hangup's fds: {start[0]} -> {end[0]}; tasks: {start[1]} -> {end[1]}")
        print(f"its MiB: {early:.1f} in the second quarter, {late:.1f} in the last, peak {max(memory):.1f}")
        passed = released(start, end) and late <= early * MEMORY_GROWTH
        print("passed" if passed else "FAILED")
        return passed


def holdings(rig: Rig) -> tuple[int, int]:
    time.sleep(0.1)  # for the previous scrape's connection to close
    return rig.fds(), int(rig.metric("hangup_tasks"))


def released(start: tuple[int, int], end: tuple[int, int]) -> bool:
    return all(after <= before for before, after in zip(start, end, strict=True))
