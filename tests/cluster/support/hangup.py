"""A `hangup serve` process on a lab's node, and its metrics."""

import http.client
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from .lab import Lab, Word
from .waiting import eventually

BINARY = Path(os.environ.get("HANGUP_BIN", Path(__file__).parents[3] / "target/debug/hangup"))

WITHOUT_NET_ADMIN = ("setpriv", "--bounding-set=-net_admin", "--inh-caps=-net_admin")
CAP_NET_ADMIN = 12

_serial = itertools.count(1)


class Metrics:
    """One scrape. `metrics("hangup_sessions", kind="exec")` sums the series that have those labels."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.series = [
            (name, dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
        ]

    def __call__(self, name: str, /, **labels: str) -> float:
        return sum(value for its, has, value in self.series if its == name and labels.items() <= has.items())

    def by(self, name: str, label: str) -> dict[str, float]:
        """The sums that are not zero, for each value of a label."""
        values = {has[label] for its, has, value in self.series if its == name and value}
        return {value: self(name, **{label: value}) for value in values}


class Hangup:
    """Each one has ports of its own, so several can run on a node. `flags` replace the defaults they name."""

    def __init__(
        self,
        lab: Lab,
        *flags: Word,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
        net_admin: bool = True,
        binary: Path = BINARY,
    ) -> None:
        serial = next(_serial)
        self.lab = lab
        self.name = f"hangup-{serial}"
        self.port = port or 11000 + serial
        self.metrics_port = 12000 + serial
        self.takes_over = net_admin and "--takeover=off" not in flags
        defaults: dict[str, Word] = {
            "--listen": f"0.0.0.0:{self.port}",
            "--metrics-listen": f"127.0.0.1:{self.metrics_port}",
            "--upstream": "127.0.0.1:10250",
            "--tls-cert": lab.pki / "kubelet-serving.crt",
            "--tls-key": lab.pki / "kubelet-serving.key",
            "--client-ca": lab.pki / "ca.crt",
            "--node-ca-cert": lab.pki / "node-ca.crt",
            "--node-ca-key": lab.pki / "node-ca.key",
        }
        named = {str(flag).partition("=")[0] for flag in flags}
        kept = [word for pair in defaults.items() if pair[0] not in named for word in pair]
        self.admin_socket = lab.dir / "run" / f"{self.name}.sock"
        variables = {"HANGUP_ADMIN_SOCKET": str(self.admin_socket), **(env or {})}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        limits = () if net_admin else WITHOUT_NET_ADMIN
        lab.spawn("node", self.name, *limits, "env", *assignments, binary, "serve", *kept, *flags)

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            assert self.running(), f"hangup ended at start-up:\n{self.log()}"
            try:
                return self.get("/readyz")[0] == 200
            except OSError:
                return False

        eventually(ready, what="hangup's /readyz")

    def get(self, path: str) -> tuple[int, str]:
        """A request to --metrics-listen."""
        connection = http.client.HTTPConnection("127.0.0.1", self.metrics_port, timeout=30)
        try:
            with self.lab.inside("node"):
                connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metrics(self) -> Metrics:
        status, text = self.get("/metrics")
        assert status == 200, text
        return Metrics(text)

    def opened(self, **labels: str) -> float:
        return self.metrics()("hangup_sessions_opened_total", **labels)

    def still_open(self) -> float:
        metrics = self.metrics()
        return metrics("hangup_sessions_opened_total") - metrics("hangup_sessions_closed_total")

    def kubelet_fds(self, sessions: int) -> int:
        """How many sockets the kubelet should hold for so many open sessions of ours."""
        return 0 if self.takes_over else 2 * sessions

    def takeovers(self) -> dict[str, float]:
        return self.metrics().by("hangup_takeovers_total", "outcome")

    def close_reasons(self, within: float = 60) -> dict[str, float]:
        """Waits until every session has closed, then counts them by reason."""
        eventually(self.still_open, lambda now: now == 0, within=within, what="hangup to close its sessions")
        return self.metrics().by("hangup_sessions_closed_total", "reason")

    def fds(self) -> int:
        return len(os.listdir(self.lab.proc(self.name) / "fd"))

    def has_net_admin(self) -> bool:
        status = (self.lab.proc(self.name) / "status").read_text()
        return bool(int(re.findall(r"CapEff:\s*(\w+)", status)[0], 16) >> CAP_NET_ADMIN & 1)

    def log(self) -> str:
        return self.lab.log(self.name)

    def running(self) -> bool:
        return self.lab.running(self.name)

    def signal(self, signal: str) -> None:
        self.lab.signal(self.name, signal)

    def kill(self) -> None:
        if self.running():
            self.lab.kill(self.name)
