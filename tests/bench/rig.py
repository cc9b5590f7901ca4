"""A fresh simulated kubelet, one proxy in front of it, and `hangup load` as the client."""

import http.client
import json
import os
import shlex
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peers import Peer, Site

CORES = sorted(os.sched_getaffinity(0))
PROXY_CORES = CORES[-1:]
OTHER_CORES = CORES[:-1] or CORES
START_TIMEOUT = 60
# The takeover would add a table to this machine's firewall, and the other proxies pace nothing.
PLAIN_RELAY = {"HANGUP_TAKEOVER": "off", "HANGUP_PACING": "off"}


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    generator: str
    protocol: str
    scale: float
    profile: str | None
    kubelet_flags: tuple[str, ...] = ()

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


class Rig:
    """Everything that it starts ends with `stack`."""

    def __init__(self, stack: ExitStack, peer: Peer, settings: Settings, relay: str, threads: int) -> None:
        self.settings = settings
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hangup-bench-")))
        self._stack = stack
        pki = self.folder / "pki"
        self.site = Site(self.folder, pki, *free_ports(), self._start_kubelet(pki, relay), threads)
        self._log = self.folder / "proxy.log"
        self.proxy = self._start(
            peer.command(self.site),
            PROXY_CORES if threads == 1 else CORES,
            stdout=stack.enter_context(self._log.open("w")),
            stderr=subprocess.STDOUT,
            env=os.environ | PLAIN_RELAY | {"HANGUP_ADMIN_SOCKET": str(self.folder / "admin.sock")},
        )
        self._wait_for_proxy()
        self.load("exec-loop", sessions=1)
        if settings.profile and peer.is_hangup:
            self._start(shlex.split(settings.profile.replace("{pid}", str(self.proxy.pid))), OTHER_CORES)

    def scaled(self, count: int) -> int:
        return self.settings.scaled(count)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.proxy.pid)

    def resident_kib(self) -> int:
        return resident_kib(self.proxy.pid)

    def fds(self) -> int:
        return len(os.listdir(f"/proc/{self.proxy.pid}/fd"))

    def metric(self, name: str) -> float:
        connection = http.client.HTTPConnection("127.0.0.1", self.site.metrics_port, timeout=30)
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
        connection.close()
        values = [float(line.split()[-1]) for line in lines if line.startswith((name + " ", name + "{"))]
        if not values:
            raise Failure(f"the proxy has no metric {name}")
        return sum(values)

    def connect(self, address: str) -> http.client.HTTPSConnection:
        context = ssl.create_default_context(cafile=self.site.pki / "ca.crt")
        context.load_cert_chain(self.site.pki / "client.pem")
        return self._stack.enter_context(closing(http.client.HTTPSConnection(address, context=context)))

    def handshakes(self) -> Counter[str]:
        """Those that the simulated kubelet has made, by kind and key exchange."""
        kubelet = self.connect(self.site.upstream)
        kubelet.request("GET", "/debug/handshakes")
        return Counter(json.load(kubelet.getresponse()))

    def start_load(self, scenario: str, *, leaks: bool = False, **flags: object) -> subprocess.Popen[str]:
        flags = {
            "kubelet": f"127.0.0.1:{self.site.port}",
            "certificate_authority": self.site.pki / "ca.crt",
            "client_certificate": self.site.pki / "client.crt",
            "client_key": self.site.pki / "client.key",
            "pod": "simulated",
            "container": "main",
            "protocol": self.settings.protocol,
            "json": "-",
        } | flags
        words = [f"--{flag.replace('_', '-')}={value}".removesuffix("=True") for flag, value in flags.items()]
        command = [self.settings.generator, "load", scenario, *words, *([] if leaks else ["--no-metrics"])]
        return self._start(command, OTHER_CORES, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def finish(self, load: subprocess.Popen[str]) -> Any:
        """The scenario's outcome. No figure comes from a run that failed or lost a byte."""
        output, errors = load.communicate()
        if load.returncode != 0:
            why = json.loads(output)["scenarios"][0]["detail"] if output else errors
            raise Failure(f"hangup load: {why}\nThe proxy's log ends:\n{self._log.read_text()[-2000:]}")
        return json.loads(output)["scenarios"][0]

    def load(self, scenario: str, **flags: Any) -> Any:
        return self.finish(self.start_load(scenario, **flags))

    @contextmanager
    def beside(self, scenario: str, **flags: Any) -> Iterator[None]:
        """Keeps a scenario in its steady state for the length of the block."""
        load = self.start_load(scenario, **flags)
        assert load.stderr
        if not any("all sessions are" in line for line in load.stderr):
            raise Failure(f"{scenario} never reached its steady state")
        yield
        if load.poll() is not None:
            raise Failure(f"{scenario} ended too early")
        load.send_signal(signal.SIGINT)
        outcome = json.loads(load.communicate()[0])["scenarios"][0]
        if outcome["failed"]:
            raise Failure(f"{outcome['failed']} sessions of {scenario} failed: {outcome['first_error']}")

    def _start_kubelet(self, pki: Path, relay: str) -> str:
        command = [self.settings.generator, "load", "simulate", f"--pki-dir={pki}", f"--relay={relay}"]
        command += self.settings.kubelet_flags
        output = self._start(command, OTHER_CORES, stdout=subprocess.PIPE).stdout
        if not output or not (address := output.readline().strip()):
            raise Failure("the simulated kubelet did not start")
        for stem in (pki / "kubelet", pki / "client"):  # HAProxy wants each pair in one file
            pair = stem.with_suffix(".crt").read_text() + stem.with_suffix(".key").read_text()
            stem.with_suffix(".pem").write_text(pair)
        return address

    def _wait_for_proxy(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while self.proxy.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.site.port)) == 0:
                    return
            time.sleep(0.05)
        raise Failure(f"the proxy did not start:\n{self._log.read_text()[-2000:]}")

    def _start(self, command: list[str], cores: list[int], **options: Any) -> subprocess.Popen[str]:
        child = subprocess.Popen(
            command, text=True, preexec_fn=lambda: os.sched_setaffinity(0, cores), **options
        )
        self._stack.callback(stop, child)
        return child


def cpu_seconds(pid: int) -> float:
    """User and system time of all its threads, from the nanosecond clock that Linux keeps for a process."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_kib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nRss:")[2].split()[0])


def stop(child: subprocess.Popen[str]) -> None:
    child.terminate()
    try:
        child.communicate(timeout=5)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]
