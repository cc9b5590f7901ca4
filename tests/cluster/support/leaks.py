"""Counts the sockets that the kubelet holds for streams."""

import os
from contextlib import suppress

from .lab import Lab
from .waiting import eventually

LISTEN = "0A"
APISERVER_PORT = 6443
HEALTH_PORT = 10248


class LeakMeter:
    """The kubelet's stream sockets that are newer than this meter: two for each session that it relays.

    It starts from the process's fds, because a stranded socket that was reset no longer shows in `ss`.
    Comparing inodes keeps older leaks and the kubelet's own traffic to the apiserver out of the count.
    A pooled connection for plain requests, such as logs, counts as one.
    """

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._before = self._sockets()

    def sockets(self) -> set[int]:
        # Two looks, so that a socket caught as it opens or closes is left out.
        return (self._sockets() & self._sockets()) - self._before

    def count(self) -> int:
        return len(self.sockets())

    def wait_for(self, count: int, within: float = 60) -> None:
        eventually(self.count, lambda now: now == count, within=within, what=f"{count} kubelet stream fds")

    def _sockets(self) -> set[int]:
        proc = self._lab.proc("kubelet")
        inodes = set()
        for fd in (proc / "fd").iterdir():
            with suppress(OSError):
                if os.readlink(fd).startswith("socket:") and b"TCP" in os.getxattr(
                    fd, "system.sockprotoname"
                ):
                    inodes.add(fd.stat().st_ino)
        for table in (proc / "net/tcp", proc / "net/tcp6"):
            for row in table.read_text().splitlines()[1:] if table.exists() else []:
                fields = row.split()
                local, remote = (int(address.rpartition(":")[2], 16) for address in fields[1:3])
                if fields[3] == LISTEN or remote == APISERVER_PORT or local == HEALTH_PORT:
                    inodes.discard(int(fields[9]))
        return inodes
