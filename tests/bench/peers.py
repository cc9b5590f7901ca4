"""The proxies under test, and the command line that starts each."""

import os
import shlex
import shutil
import string
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

RIVALS = ("haproxy", "nginx", "envoy")


class Config(string.Template):
    delimiter = "@"  # nginx has its own use for $


@dataclass(frozen=True)
class Site:
    """Where one proxy runs. The files in peers/ use these names."""

    folder: Path
    pki: Path
    port: int
    metrics_port: int
    upstream: str
    threads: int

    def render(self, name: str) -> str:
        template = Config((Path(__file__).parent / "peers" / name).read_text())
        path = self.folder / name
        path.write_text(template.substitute(asdict(self), upstream_port=self.upstream.rpartition(":")[2]))
        return str(path)


@dataclass(frozen=True)
class Peer:
    name: str
    binary: str
    flags: str = ""

    @property
    def is_hangup(self) -> bool:
        return self.name not in RIVALS

    def version(self) -> str:
        flag = "-v" if self.name in ("haproxy", "nginx") else "--version"
        done = subprocess.run([self.binary, flag], capture_output=True, text=True, check=True)
        return (
            (done.stdout + done.stderr)
            .strip()
            .splitlines()[0]
            .partition(" - ")[0]
            .replace(f"{self.binary} ", self.name)
        )

    def command(self, site: Site) -> list[str]:
        if self.name == "haproxy":
            groups = f"OPENSSL_CONF={site.render('openssl.cnf')}"
            return ["env", groups, self.binary, "-db", "-f", site.render("haproxy.cfg")]
        if self.name == "nginx":
            # As root it looks up a default user and group, which may not exist.
            options = ["-e", "stderr", *(["-g", "user root root;"] if os.geteuid() == 0 else [])]
            return [self.binary, *options, "-p", str(site.folder), "-c", site.render("nginx.conf")]
        if self.name == "envoy":
            options = ["--disable-hot-restart", "--log-level", "error", "--concurrency", str(site.threads)]
            return [self.binary, *options, "-c", site.render("envoy.yaml")]
        flags = {
            "listen": f"127.0.0.1:{site.port}",
            "metrics-listen": f"127.0.0.1:{site.metrics_port}",
            "upstream": site.upstream,
            "tls-cert": site.pki / "kubelet.crt",
            "tls-key": site.pki / "kubelet.key",
            "client-ca": site.pki / "ca.crt",
            "node-ca-cert": site.pki / "node-ca.crt",
            "node-ca-key": site.pki / "node-ca.key",
            "threads": site.threads,
        }
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        return [self.binary, "serve", *words, *shlex.split(self.flags)]


def find_rival(name: str) -> Peer | None:
    path = os.environ.get("PATH", "") + ":/usr/sbin"
    binary = shutil.which(os.environ.get(f"{name.upper()}_BIN", name), path=path)
    return Peer(name, binary) if binary else None
