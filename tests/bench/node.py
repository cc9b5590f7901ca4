"""What a node pays: hangup and a real kubelet together, beside that kubelet alone. It needs root."""

import filecmp
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

from measures import FOREVER, GIB, QUIET_SECONDS, Figures
from peers import Peer
from results import Results, in_turns, number, record, spread
from rig import Failure, Settings, cpu_seconds, resident_kib, stop

sys.path.append(str(Path(__file__).parents[1] / "cluster"))
from support import Hangup, Lab, Protocol
from support.crowd import BLOCKED_UPLOADS, PAUSED_DOWNLOADS, crowd, long_link

STOCK = Peer("stock", "")
MIB = 1 << 20
TRANSFER_MIB = 500
FILE_MIB = 200
KUBELET_SETTLE_SECONDS = 10
# Lines of 100 bytes. Their file stays below the 10 MiB at which the kubelet rotates it.
LOG_LINES = 60_000
LOG_FIGURE = "log line, CPU µs"
NO_RESUME = "no resume"
# The most that a followed log may cost, as a share of its cost with --resume-logs off.
RESUME_TARGET = 1.15

# The most that hangup and the kubelet may cost together, as a share of what the kubelet costs alone.
TARGETS = {
    "node: download, CPU s/GiB": 0.90,
    "node: upload, CPU s/GiB": 0.90,
    "node: keystroke, CPU µs": 0.90,
    "node: cp from the pod, ms": 1.00,
    "node: cp to the pod, ms": 1.00,
    "node: idle exec, KiB": 0.25,
    "node: far upload in a crowd, ms": 1.50,
}


class Node:
    """The lab's node, either stock or with a fresh hangup that ends with `stack`."""

    def __init__(self, stack: ExitStack, lab: Lab, peer: Peer, settings: Settings) -> None:
        self.lab, self.settings = lab, settings
        self.pids = {"kubelet": machines_pid(lab, "kubelet")}
        self.hangup = None
        if peer != STOCK:
            self.hangup = Hangup(lab, *shlex.split(peer.flags), binary=Path(peer.binary))
            # An orderly end removes its firewall rules, which the stock kubelet must not pay for.
            stack.callback(lab.kill, self.hangup.name, "TERM")
            self.hangup.wait_until_ready()
            self.pids["hangup"] = machines_pid(lab, self.hangup.name)
        stack.callback(lab.end_children)
        lab.redirect(self.hangup.port if self.hangup else None)
        self.kubectl("exec", "box", "--", "true")
        if self.hangup and settings.profile:
            command = shlex.split(settings.profile.replace("{pid}", str(self.pids["hangup"])))
            stack.callback(stop, subprocess.Popen(command, text=True))

    def guards(self) -> str:
        """How its sessions went, since a figure from the wrong path would mislead."""
        if not self.hangup:
            return "no proxy"
        metrics = self.hangup.metrics()
        if not (opened := metrics("hangup_sessions_opened_total")):
            raise Failure("no session passed through hangup")
        return f"{metrics('hangup_takeovers_total', outcome='taken_over'):g} of {opened:g} taken over"

    @contextmanager
    def metered(self, name: str, meter: Callable[[int], float], unit: float) -> Iterator[Figures]:
        """Fills in what the block added to `meter`, in all and in hangup alone, in multiples of `unit`."""
        figures: Figures = {}
        before = {process: meter(pid) for process, pid in self.pids.items()}
        yield figures
        added = {process: (meter(pid) - before[process]) / unit for process, pid in self.pids.items()}
        figures[f"node: {name}"] = sum(added.values())
        if self.hangup:
            figures[f"  {name.partition(',')[0]}, in hangup"] = added["hangup"]

    def start_kubectl(self, *arguments: str | Path, stdin: int | None = None) -> subprocess.Popen[bytes]:
        protocol: Protocol = "spdy" if self.settings.protocol == "spdy" else "websocket"
        return self.lab.start_kubectl(*arguments, protocol=protocol, stdin=stdin or subprocess.DEVNULL)

    def kubectl(self, *arguments: str | Path) -> bytes:
        return finish(self.start_kubectl(*arguments))

    def start_load(self, scenario: str, *flags: str) -> subprocess.Popen[bytes]:
        common = ["--pod=box", "--no-metrics", "--json=-", f"--protocol={self.settings.protocol}"]
        return self.lab.popen(self.settings.generator, "load", scenario, *common, *flags)


def machines_pid(lab: Lab, name: str) -> int:
    """The lab knows a process only by its id in the node's PID namespace."""
    namespace, inner = (lab.proc(name) / "ns/pid").readlink(), str(lab.pid(name))
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            ids = (folder / "status").read_text().partition("\nNSpid:")[2].partition("\n")[0].split()
            if ids[-1:] == [inner] and (folder / "ns/pid").readlink() == namespace:
                return int(folder.name)
    raise Failure(f"{name} is not running")


def finish(child: subprocess.Popen[bytes]) -> bytes:
    output, errors = child.communicate()
    if child.returncode != 0:
        raise Failure(f"{child.args!r} exited {child.returncode}: {(errors or output)[-2000:].decode()}")
    return output


def down(node: Node) -> Figures:
    mib = node.settings.scaled(TRANSFER_MIB)
    with node.metered("download, CPU s/GiB", cpu_seconds, mib * MIB / GIB) as figures:
        kubectl = node.start_kubectl("exec", "box", "--", "dd", "if=/dev/zero", "bs=1M", f"count={mib}")
        count = int(subprocess.check_output(["wc", "-c"], stdin=kubectl.stdout))
        finish(kubectl)
    # A stock node can lose the end of a download, which makes no difference to its cost.
    if count < mib * MIB * (1 if node.hangup else 0.99):
        raise Failure(f"a download ended after {count} bytes")
    return figures


def up(node: Node) -> Figures:
    mib = node.settings.scaled(TRANSFER_MIB)
    with (
        node.metered("upload, CPU s/GiB", cpu_seconds, mib * MIB / GIB) as figures,
        subprocess.Popen(["head", "-c", f"{mib}M", "/dev/zero"], stdout=subprocess.PIPE) as zeros,
    ):
        assert zeros.stdout
        count = int(
            finish(node.start_kubectl("exec", "-i", "box", "--", "wc", "-c", stdin=zeros.stdout.fileno()))
        )
    if count != mib * MIB:
        raise Failure(f"an upload ended after {count} bytes")
    return figures


def keystroke(node: Node) -> Figures:
    """Each key waits for the echo of the one before."""
    kubectl = node.start_kubectl("exec", "-i", "box", "--", "cat", stdin=subprocess.PIPE)

    def press(times: int) -> None:
        assert kubectl.stdin and kubectl.stdout
        for _ in range(times):
            os.write(kubectl.stdin.fileno(), b"x")
            if os.read(kubectl.stdout.fileno(), 1) != b"x":
                raise Failure("a keystroke had no echo")

    keys = node.settings.scaled(5000)
    press(10)
    with node.metered("keystroke, CPU µs", cpu_seconds, keys / 1e6) as figures:
        press(keys)
    finish(kubectl)
    return figures


def short_exec(node: Node) -> Figures:
    sessions = node.settings.scaled(100)
    with node.metered("short exec, CPU µs", cpu_seconds, sessions / 1e6) as figures:
        finish(node.start_load("exec-loop", f"--sessions={sessions}"))
    return figures


def copy(node: Node) -> Figures:
    def millis(source: str | Path, destination: str | Path) -> float:
        start = time.perf_counter()
        node.kubectl("cp", source, destination)
        return (time.perf_counter() - start) * 1e3

    with tempfile.TemporaryDirectory(prefix="hangup-bench-") as folder:
        sent, received = Path(folder, "sent"), Path(folder, "received")
        sent.write_bytes(os.urandom(MIB) * node.settings.scaled(FILE_MIB))
        figures = {"node: cp to the pod, ms": millis(sent, "box:/tmp/file")}
        try:
            figures["node: cp from the pod, ms"] = millis("box:/tmp/file", received)
            if not filecmp.cmp(sent, received, shallow=False):
                raise Failure("a copy came back changed")
        except Failure as failure:
            if node.hangup:
                raise
            print(f"NOT MEASURED in this round, on the stock node: {failure}", file=sys.stderr)
    node.kubectl("exec", "box", "--", "rm", "/tmp/file")
    return figures


def idle(node: Node) -> Figures:
    """Each session echoes 256 KiB, and then only pings."""
    # The pod's shim holds 16 descriptors for each, and may be limited to 20,000.
    sessions = node.settings.scaled(1000)
    with node.metered("idle exec, KiB", resident_kib, sessions) as figures:
        load = node.start_load("hold", f"--sessions={sessions}", f"--duration={FOREVER}")
        assert load.stderr
        if not any(b"all sessions are" in line for line in load.stderr):
            raise Failure("the idle sessions never opened")
        time.sleep(QUIET_SECONDS)
    load.send_signal(signal.SIGINT)
    outcome = json.loads(load.communicate()[0])["scenarios"][0]
    if outcome["failed"]:
        raise Failure(f"{outcome['failed']} idle sessions failed: {outcome['first_error']}")
    return figures


def crowded(node: Node) -> Figures:
    """Uploads of 10 MiB over a 60 ms link, beside paused downloads and blocked uploads."""

    def millis() -> float:
        start = time.perf_counter()
        kubectl = node.start_kubectl("exec", "-i", "box", "--", "wc", "-c", stdin=subprocess.PIPE)
        count, errors = kubectl.communicate(bytes(10 * MIB))
        if count.strip() != b"%d" % (10 * MIB):
            raise Failure(f"an upload ended after {count!r} bytes: {errors[-2000:].decode()}")
        return (time.perf_counter() - start) * 1e3

    scaled = node.settings.scaled
    with crowd(node.lab, scaled(PAUSED_DOWNLOADS), scaled(BLOCKED_UPLOADS)), long_link(node.lab, 0.06):
        return {"node: far upload in a crowd, ms": median(millis() for _ in range(3))}


def followed_log(node: Node) -> Figures:
    """The container has ended, so the kubelet sends its lines as fast as they are taken."""
    if not node.lab.kubectl("get", "pod", "log", "--ignore-not-found").stdout:
        script = f"yes $(printf %099d 0) | head -n {LOG_LINES}"
        flags = ["--image=localhost/busybox:lab", "--image-pull-policy=Never", "--restart=Never"]
        place = '--overrides={"spec": {"nodeName": "node1"}}'
        node.lab.kubectl("run", "log", *flags, place, "--command", "--", "sh", "-c", script)
        node.lab.kubectl("wait", "pod/log", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s")
    # The apiserver keeps its connection for logs, and with it the path of an earlier round.
    node.lab.drop_connections()
    node.kubectl("logs", "--follow", "--tail=1", "log")
    reads = node.settings.scaled(5)
    with node.metered(LOG_FIGURE, cpu_seconds, reads * LOG_LINES / 1e6) as figures:
        for _ in range(reads):
            if len(node.kubectl("logs", "--follow", "log")) != 100 * LOG_LINES:
                raise Failure("a followed log was not whole")
    if node.hangup and node.hangup.metrics()("hangup_requests_total", code="2xx") <= reads:
        raise Failure("a followed log went round hangup")
    return figures


# Each with its usual number of rounds.
MEASURES: dict[str, tuple[Callable[[Node], Figures], int]] = {
    "node-down": (down, 9),
    "node-up": (up, 9),
    "node-key": (keystroke, 9),
    "node-exec": (short_exec, 5),
    "node-cp": (copy, 9),
    "node-log": (followed_log, 9),
    "node-idle": (idle, 1),
    "node-crowd": (crowded, 3),
}


def measure(
    names: list[str], builds: list[Peer], settings: Settings, rounds: int | None, results: Results
) -> None:
    os.environ.setdefault("LAB_NAME", f"hangup-bench.{os.getpid()}")
    with Lab() as lab:
        print(f"Kubernetes {lab.version}, containerd {lab.containerd}, {settings.protocol}", flush=True)
        for name in names:
            take, usual_rounds = MEASURES[name]
            peers = [STOCK, *builds]
            if take is followed_log:
                peers.append(replace(builds[0], name=NO_RESUME, flags=f"{builds[0].flags} --resume-logs=off"))
            for turn, peer in in_turns(peers, rounds or usual_rounds):
                if take is idle:
                    # A kubelet would reuse the memory that earlier sessions made it take.
                    lab.kill("kubelet")
                    lab.start("kubelet")
                    time.sleep(KUBELET_SETTLE_SECONDS)
                with ExitStack() as stack:
                    node = Node(stack, lab, peer, settings)
                    record(results, turn, peer, take(node))
                    print(f"  {node.guards()}", file=sys.stderr)


def show(builds: list[Peer], results: Results) -> None:
    print(f"\n{'median (share of stock)':32}" + "".join(f"{peer.name:>15}" for peer in [STOCK, *builds]))
    for figure, taken in results.items():
        stock = taken.get(STOCK.name)
        row = f"{figure:32}"
        for values in (taken.get(peer.name) for peer in [STOCK, *builds]):
            share = (
                f" ({median(values) / median(stock):.2f})" if values and stock and values is not stock else ""
            )
            row += f"{number(median(values)) + share if values else '-':>15}"
        if stock and (ours := taken.get(builds[0].name)):
            row += f"   {builds[0].name}{spread(ours, stock, TARGETS.get(figure))}"
        print(row)
        if figure == f"node: {LOG_FIGURE}" and (off := taken.get(NO_RESUME)):
            on = taken[builds[0].name]
            ratio = f"{median(on) / median(off):.2f}{spread(on, off, RESUME_TARGET)}"
            print(f"  with --resume-logs off: {number(median(off))}; on to off: {ratio}")
