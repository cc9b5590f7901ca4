"""One real cluster, driven through the `lab` script."""

import ctypes
import itertools
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from .waiting import eventually

SCRIPT = Path(__file__).parents[1] / "lab"
CONTROL_IP = "10.250.0.1"
NODE_IP = "10.250.0.2"
NODE2_IP = "10.250.0.3"
CLONE_NEWNET = 0x40000000

Host = Literal["control", "node", "node2", "node3"]
Protocol = Literal["spdy", "websocket"]
Word = str | int | Path

_serial = itertools.count(1)
_libc = ctypes.CDLL(None, use_errno=True)


class Lab:
    """`settings` are the script's variables, such as LAB_KUBELET_ADDRESS="127.0.0.1"."""

    def __init__(self, **settings: str) -> None:
        self.name = f"{os.environ.get('LAB_NAME', f'hangup-test.{os.getpid()}')}.{next(_serial)}"
        self._environment = {**os.environ, **settings, "LAB_NAME": self.name}
        self._children: list[subprocess.Popen[bytes]] = []
        self._kubectls: dict[str, str] = {}
        self.version = self._environment.get("LAB_K8S", "1.34.3")
        self.minor = int(self.version.split(".")[1])
        self.containerd = self._environment.get("LAB_CONTAINERD", "1.6")
        self.websocket_to_node = bool(self._environment.get("LAB_WEBSOCKET_TO_NODE"))
        self.dir = Path(self.script("dir").stdout.strip())
        self.pki = self.dir / "pki"
        self.kubeconfig = self.dir / "admin.kubeconfig"

    def __enter__(self) -> "Lab":
        try:
            self.up()
        except BaseException:
            self.down()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def script(
        self, *words: Word, check: bool = True, input: str = "", timeout: float = 300
    ) -> subprocess.CompletedProcess[str]:
        """Runs `lab WORDS...` to its end."""
        command = [str(word) for word in (SCRIPT, *words)]
        done = subprocess.run(
            command, env=self._environment, input=input, capture_output=True, text=True, timeout=timeout
        )
        if check and done.returncode != 0:
            raise AssertionError(f"{command[1:]} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def up(self) -> None:
        self.script("up", timeout=900)

    def join(self) -> None:
        """Adds the host node2, with the pod box2. A second call adds node3 and box3."""
        self.script("join")

    def down(self) -> None:
        self.end_children()
        self.script("down")

    def node(self, *command: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.script("node", *command, **options)

    def node2(self, *command: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.script("node2", *command, **options)

    def control(self, *command: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.script("control", *command, **options)

    def kubectl(self, *arguments: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.script("kubectl", *arguments, **options)

    def pod(self, name: str, spec_line: str = "", node: str = "node1") -> None:
        self.script("pod", name, spec_line, node)

    def spawn(self, host: Host, name: str, *command: Word) -> None:
        """Starts a background process on a host; `log`, `pid` and `signal` then know it by `name`."""
        self.script("spawn", host, name, *command)

    def start(self, service: str) -> None:
        self.script("start", service)

    def signal(self, name: str, signal: str) -> None:
        self.script("signal", name, signal)

    def kill(self, name: str, signal: str = "KILL") -> None:
        """Signals a process and waits for its end."""
        self.signal(name, signal)
        eventually(lambda: not self.running(name), what=f"the end of {name}")

    def log(self, name: str) -> str:
        return (self.dir / "log" / f"{name}.log").read_text(errors="replace")

    def pid(self, name: str) -> int:
        """As its own host numbers it."""
        return int((self.dir / "run" / f"{name}.pid").read_text())

    def path(self, host: str, path: str) -> Path:
        """Where this process finds a path of a host's own mounts."""
        return Path(f"/proc/{int((self.dir / f'{host}.pid').read_text())}/root{path}")

    def proc(self, name: str) -> Path:
        """The /proc folder of a service, or of something spawned."""
        host = (self.dir / "run" / f"{name}.host").read_text().strip()
        return self.path(host, f"/proc/{self.pid(name)}")

    def running(self, name: str) -> bool:
        return self.proc(name).exists()

    def redirect(self, port: int | None) -> None:
        """Sends new connections for the kubelet's port to `port`, or with None to the kubelet."""
        self.script("redirect", port or "off")

    def steer(self, port: int | None) -> None:
        """Like `redirect`, for the second apiserver's connections alone."""
        self.script("steer", port or "off")

    def drop_connections(self) -> None:
        """Resets all of control's connections to the kubelet's port, such as the apiserver's pooled one."""
        self.control("ss", "-K", "dst", f"{NODE_IP}:10250")

    @contextmanager
    def inside(self, host: Host) -> Iterator[None]:
        """Sockets that this thread opens meanwhile belong to `host`, and stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}-{host}") as there:
            _enter(there.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())

    def popen(
        self, *command: Word, host: Host = "control", env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        """Starts a child of this process on a host's network. It is killed when the test ends."""
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | options
        # A proxy from the environment has no route here.
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        child = subprocess.Popen(
            ["nsenter", f"--net=/run/netns/{self.name}-{host}", *map(str, command)],
            env={
                **inherited,
                "KUBECONFIG": str(self.kubeconfig),
                "KUBECACHEDIR": str(self.dir / "cache"),
                **(env or {}),
            },
            **options,
        )
        self._children.append(child)
        return child

    def start_kubectl(
        self, *arguments: Word, protocol: Protocol = "websocket", version: str = "", **options: Any
    ) -> subprocess.Popen[bytes]:
        """`popen` for kubectl. `protocol` is what it tries first; older releases fall back to SPDY."""
        version = version or self.version
        if version not in self._kubectls:
            self._kubectls[version] = self.script("client", version, timeout=900).stdout.strip()
        websockets = str(protocol == "websocket").lower()
        env = {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets, "KUBECTL_PORT_FORWARD_WEBSOCKETS": websockets}
        return self.popen(self._kubectls[version], *arguments, env=env, **options)

    def end_children(self) -> None:
        while self._children:
            child = self._children.pop()
            child.kill()
            child.wait()


def _enter(namespace: int) -> None:
    if _libc.setns(namespace, CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "setns")
