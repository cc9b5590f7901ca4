"""A release as deploy/release makes it, and the tools that an operator uses it with."""

import fcntl
import json
import os
import re
import subprocess
import textwrap
from pathlib import Path
from typing import Any

from .hangup import BINARY
from .lab import CONTROL_IP, Host, Lab, Word
from .ops import start_controllers

ROOT = Path(__file__).parents[3]
CHART = ROOT / "deploy/chart"
REGISTRY = "localhost:5000"
REPOSITORY = f"{REGISTRY}/hangup"


def tool(name: str, package: str) -> Path:
    """Installs a program from conda-forge, once."""
    prefix = Path(os.environ["LAB_TOOLS"]) / name
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin" / name).exists():
            create = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", package]
            subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    return prefix / "bin" / name


def helm() -> Path:
    return tool("helm", "kubernetes-helm=4.2")


def link_statically(folder: Path) -> Path:
    """The binary under test if it is static, or else the checkout's debug build, linked again."""
    if "=>" not in subprocess.run(["ldd", BINARY], capture_output=True, text=True).stdout:
        return BINARY
    # `cargo rustc` would replace the binary that other tests are running.
    build = ["cargo", "build", "--locked", "--quiet", "--bins", "--examples", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    files = (Path(name) for message in messages for name in message.get("filenames", []))
    library = next(file for file in files if file.match("libhangup-*.rlib"))
    link = ["rustc", "src/main.rs", "--edition=2024", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"]
    link += [f"--extern=hangup={library}", f"-Ldependency={library.parent}", f"-o{folder}/hangup"]
    subprocess.run(link, cwd=ROOT, check=True)
    return folder / "hangup"


def manual(heading: str) -> list[str]:
    """The blocks of commands under a heading of docs/operations.md."""
    sections = re.split(r"(?m)^#+ ", (ROOT / "docs/operations.md").read_text())
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    return [textwrap.dedent(block) for block in re.findall(r"(?m)(?:^    .*\n)+", section)]


class Operator:
    """Someone with a checkout and a registry, who has made a release as the manual says.

    The lab gains that registry and a scheduler.
    """

    def __init__(self, lab: Lab, binary: Path, *controllers: str) -> None:
        self.lab, self.home = lab, lab.dir / "operator"
        self.bin = self.home / ".local/bin"
        self.bin.mkdir(parents=True)
        (self.home / "deploy").symlink_to(ROOT / "deploy")
        (self.home / "registries.conf").write_text(
            f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n'
        )
        self._environment = [
            f"HOME={self.home}",
            f"REPOSITORY={REPOSITORY}",
            f"RELEASE_BINARY={binary}",
            f"CONTAINERS_REGISTRIES_CONF={self.home}/registries.conf",
            "NO_PROXY=*",
        ]
        settings = {
            "storage": {"filesystem": {"rootdirectory": f"{lab.dir}/images"}},
            "http": {"addr": ":5000"},
        }
        (lab.dir / "registry.yaml").write_text(json.dumps({"version": "0.1", **settings}))
        registry = Path(os.environ["LAB_TOOLS"]) / "registry/usr/bin/docker-registry"
        lab.spawn("control", "registry", registry, "serve", lab.dir / "registry.yaml")
        self.relay_registry("node")
        start_controllers(lab, ",".join(["--controllers=daemonset,garbagecollector", *controllers]))
        self.type(manual("Install")[0])
        (self.chart,) = self.home.glob("dist/*.tgz")

    def relay_registry(self, host: Host) -> None:
        """containerd pulls without TLS only from localhost."""
        self.lab.spawn(host, f"registry-{host}", "socat", "TCP-LISTEN:5000,fork", f"TCP:{CONTROL_IP}:5000")

    def type(self, commands: str, *words: Word, check: bool = True) -> subprocess.CompletedProcess[str]:
        script = f"cd; PATH={self.bin}:{helm().parent}:$PATH\n{commands}"
        return self.lab.control("env", *self._environment, "bash", "-ec", script, "bash", *words, check=check)

    def helm(self, *words: Word, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.type('helm -n kube-system "$@"', *words, check=check)

    def install(self, *values: str, wait: bool = True) -> None:
        """Or upgrades, keeping the values that it does not name."""
        flags = [f"--set={value}" for value in values] + (["--wait", "--timeout=120s"] if wait else [])
        self.helm("upgrade", "--install", "--reuse-values", "hangup", self.chart, *flags)

    def rolled_out(self, within: int = 120) -> bool:
        status = ["rollout", "status", f"--timeout={within}s", "daemonset/hangup"]
        return self.lab.kubectl("-n", "kube-system", *status, check=False).returncode == 0

    def pods(self, node: str = "") -> list[dict[str, Any]]:
        only = [f"--field-selector=spec.nodeName={node}"] if node else []
        listing = self.lab.kubectl("-n", "kube-system", "get", "pods", "-o", "json", *only)
        return list(json.loads(listing.stdout)["items"])

    def kubectl(self, *words: Word, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.type('kubectl "$@"', *words, check=check)

    def ask(self, *words: Word, check: bool = True) -> dict[str, Any]:
        """The JSON of `kubectl hangup WORDS...`."""
        return dict(json.loads(self.kubectl("hangup", *words, "-o", "json", check=check).stdout))

    def status(self) -> dict[str, dict[str, Any]]:
        return {node["node"]: node for node in self.ask("status", check=False)["nodes"]}

    def protected(self) -> set[str]:
        return {name for name, node in self.status().items() if node["protected"]}
