"""Upsets of the node and its network. Each strikes both routes at once, and is undone afterwards."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from support import CONTROL_IP, Hangup, concurrently, eventually, pki
from support.runs import MB

from .cases import Client, Episode, Removal, Transfer
from .ends import open_session
from .play import answer
from .stage import Command, Route, Stage

OUTAGE = f"""table inet outage {{
    chain inbound {{ type filter hook prerouting priority -1000; ip saddr {CONTROL_IP} drop; }}
    chain outbound {{ type filter hook postrouting priority 1000; ip daddr {CONTROL_IP} drop; }}
}}
"""
# For the buffers of the last paused download to fill.
FILLING_SECONDS = 1


class World:
    def __init__(self, stage: Stage, hangup: Hangup, routes: Sequence[Route], client_cas: Path) -> None:
        self._stage, self._lab, self._hangup, self._routes = stage, stage.lab, hangup, routes
        self._ca_files = [client_cas, stage.lab.pki / "kubelet-client-cas.crt"]

    @staticmethod
    def client_cas(stage: Stage) -> Path:
        """A file for hangup's --client-ca, since the apiservers read the lab's own."""
        file = stage.folder / "client-cas.crt"
        file.write_text((stage.lab.pki / "ca.crt").read_text())
        return file

    def upset(self, episode: Episode) -> AbstractContextManager[None]:
        match episode.upset:
            case "stuck_runtime":
                return self._stopped("containerd")
            case "stuck_kubelet":
                return self._stopped("kubelet")
            case "paused_node":
                return self._stopped("kubelet", "containerd", self._hangup.name)
            case "outage":
                return self._outage()
            case "kubelet_restart":
                return self._without_kubelet()
            case "crowd":
                return self._crowded(episode.crowd)
            case "edited_ca":
                assert episode.removal
                return self._ca_replaced(episode.removal)

    @contextmanager
    def _stopped(self, *names: str) -> Iterator[None]:
        pids = [self._lab.pid(name) for name in names]
        try:
            self._lab.node("kill", "-STOP", *pids)
            yield
        finally:
            self._lab.node("kill", "-CONT", *pids)

    @contextmanager
    def _outage(self) -> Iterator[None]:
        self._lab.node("nft", "-f", "-", input=OUTAGE)
        try:
            yield
        finally:
            self._lab.node("nft", "delete table inet outage")

    @contextmanager
    def _without_kubelet(self) -> Iterator[None]:
        self._lab.kill("kubelet", "TERM")
        try:
            yield
        finally:
            self._lab.start("kubelet")
            eventually(
                lambda: self._lab.kubectl("exec", self._stage.pod, "--", "true", check=False).returncode == 0,
                what="the kubelet to know its pods",
            )

    @contextmanager
    def _crowded(self, count: int) -> Iterator[None]:
        download = Transfer(download=50 * MB)
        with ExitStack() as cleanup:

            def pause(route: Route) -> None:
                command = Command(self._stage, download, counted=True, with_stderr=False)
                end = open_session(self._stage, route, "apiserver-v4", download, command)
                cleanup.enter_context(closing(end))
                eventually(command.started, what="a download to start")

            concurrently(pause, [*self._routes] * count, at_once=4)
            time.sleep(FILLING_SECONDS)
            yield

    @contextmanager
    def _ca_replaced(self, removal: Removal) -> Iterator[None]:
        removed, added = self._new_ca("removed-user"), self._new_ca("added-user")
        originals = {file: file.read_text() for file in self._ca_files}

        def append(text: str) -> None:
            for file, original in originals.items():
                draft = file.with_suffix(".draft")
                draft.write_text(original + text)
                draft.replace(file)

        try:
            append(removed)
            eventually(
                lambda: {answer(self._stage, route, "removed-user") for route in self._routes} == {200},
                within=90,
                what="both routes to trust a new CA",
            )
            append(_taken_out(removed, removal) + added)
            yield
        finally:
            append("")

    def _new_ca(self, user: Client) -> str:
        """Saves a certificate for `user` under a name that may use the kubelet, and returns its CA."""
        ca = pki.issue(None, f"CN=the CA of {user}", (pki.CA,))
        pki.issue(ca, "CN=stream-proxy").save(self._stage.folder / user)
        return ca.chain[0].public_bytes(pki.PEM).decode()


def _taken_out(block: str, removal: Removal) -> str:
    begin, *body, end = block.splitlines(keepends=True)
    remains = {
        "deleted": [],
        "commented out": [f"# {line}" for line in (begin, *body, end)],
        "body commented out": [begin, *(f"# {line}" for line in body), end],
        "body cut short": [begin, *body[:2], body[2][:5] + "\n", end],
    }
    return "".join(remains[removal])
