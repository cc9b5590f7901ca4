"""`hangup serve --auto-trust` on a stock kubeadm worker."""

import itertools
import json
import time
from pathlib import Path

from cryptography import x509

from .hangup import BINARY, Hangup
from .lab import Lab, Word

CA_FILE = "/etc/kubernetes/pki/ca.crt"
BLOCK_BYTES = 1024
# The chart's: root, and one capability.
AS_IN_THE_POD = ("setpriv", "--bounding-set=-all,+net_admin", "--inh-caps=-all")

_serial = itertools.count(1)


class Auto(Hangup):
    """On the default ports, so that the next one takes over from this one."""

    def __init__(
        self, lab: Lab, *flags: Word, prefix: tuple[Word, ...] = (), mode: str = "--auto-trust"
    ) -> None:
        self.lab, self.name, self.port, self.metrics_port = lab, f"auto-{next(_serial)}", 10260, 10261
        lab.spawn("node", self.name, *prefix, *AS_IN_THE_POD, BINARY, "serve", mode, *flags)

    def probe(self, path: str) -> tuple[int, str]:
        """Like `get`, with status 0 while nothing listens."""
        try:
            return self.get(path)
        except OSError as error:
            return 0, str(error)

    def seconds_until_ready(self) -> float:
        start = time.monotonic()
        self.wait_until_ready()
        return time.monotonic() - start

    def stop(self) -> None:
        self.lab.kill(self.name, "TERM")


def ca_file(lab: Lab) -> Path:
    return lab.path("node", CA_FILE)


def our_cas(lab: Lab) -> list[x509.Certificate]:
    """Fails unless the file parses, and the cluster's CA comes first."""
    cluster, *others = x509.load_pem_x509_certificates(ca_file(lab).read_bytes())
    assert cluster == x509.load_pem_x509_certificate((lab.pki / "ca.crt").read_bytes())
    return [ca for ca in others if "hangup" in ca.subject.rfc4514_string()]


def doctor(lab: Lab, *prefix: Word) -> dict[str, dict[str, str]]:
    """The findings that are not `ok`, by check.

    The backstop's is left out: without SYS_PTRACE it needs a cgroup that the lab does not give the kubelet.
    """
    findings = json.loads(lab.node(*prefix, BINARY, "doctor", "-o", "json", check=False).stdout)["findings"]
    return {it["check"]: it for it in findings if it["verdict"] != "ok" and it["check"] != "backstop"}
