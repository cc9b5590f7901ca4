"""Benchmarks hangup beside a stock node, HAProxy, nginx and Envoy. The manual is docs/performance.md."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import node
from history import history
from measures import MEASURES, TARGETS
from peers import RIVALS, Peer, find_rival
from results import Results, in_turns, no_results, number, record, spread
from rig import CORES, Failure, Rig, Settings
from soak import soak
from stalled import stalled

ROOT = Path(__file__).parents[2]
ALONE = ("soak", "stalled", "history")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description=__doc__,
        epilog="HANGUP_BIN is the proxy (default: a release build); LOAD_BIN is the clients and the "
        "simulated kubelet (default: the same). HAPROXY_BIN, NGINX_BIN and ENVOY_BIN name the others.",
    )
    add = parser.add_argument
    add(
        "measures",
        nargs="*",
        help=f"beside other proxies: {', '.join(MEASURES)} (default: all these). On a real cluster, as root: "
        f"{', '.join(node.MEASURES)}, or node for all these. Checks: {', '.join(ALONE)}",
    )
    add("--peers", help=f"beside hangup: some of {','.join(RIVALS)}, or none (default: those installed)")
    add(
        "--also",
        action="append",
        default=[],
        nargs=2,
        metavar=("NAME", "BINARY"),
        help="another build of hangup",
    )
    add("--flags", default="", help="more flags for hangup serve, as in --flags='--pacing off'")
    add("--rounds", type=int, help="default: 9 for bulk, 5 for other CPU figures, fewer for the rest")
    add("--scale", type=float, default=1.0, help="multiplies counts, sizes and the soak's length")
    add("--protocol", choices=["spdy", "websocket"], default="spdy")
    add("--profile", metavar="COMMAND", help="runs beside each hangup, as in 'perf record -g -p {pid}'")
    add("--json", type=Path, metavar="FILE", help="save every round's figures")
    options = parser.parse_args()
    if unknown := set(options.measures) - {*MEASURES, *node.MEASURES, "node", *ALONE}:
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    if unknown := set((options.peers or "none").split(",")) - {*RIVALS, "none"}:
        parser.error(f"no such peer: {', '.join(sorted(unknown))}")
    if any(name in ("hangup", node.STOCK.name, *RIVALS) for name, _ in options.also):
        parser.error("--also needs a name of its own")
    if not 0.002 <= options.scale <= 100 or (options.rounds is not None and options.rounds < 1):
        parser.error("--scale lies between 0.002 and 100, and --rounds is at least 1")
    return options


def build() -> str:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return str(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/hangup")


def rivals(wanted: str | None) -> list[Peer]:
    found = []
    for name in RIVALS if wanted is None else [name for name in wanted.split(",") if name != "none"]:
        if peer := find_rival(name):
            found.append(peer)
        elif wanted is None:
            print(f"NOT MEASURED: {name} is not installed", file=sys.stderr)
        else:
            raise Failure(f"{name} is not installed; put it on PATH or set {name.upper()}_BIN")
    return found


def measure(name: str, peers: list[Peer], settings: Settings, rounds: int | None, results: Results) -> None:
    plan = MEASURES[name]
    # Several nginx workers would be several processes.
    peers = [peer for peer in peers if plan.threads == 1 or peer.name != "nginx"]
    peers = [peer for peer in peers if plan.rivals or peer.name == "hangup"]
    for turn, peer in in_turns(peers, rounds or plan.rounds):
        with ExitStack() as stack:
            figures = plan.take(Rig(stack, peer, settings, relay="none", threads=plan.threads))
        record(results, turn, peer, figures)


def ratio(figure: str, taken: dict[str, list[float]]) -> str:
    """hangup's median over the best rival's, and the range of that ratio within single rounds."""
    best = min((name for name in taken if name in RIVALS), key=lambda name: median(taken[name]), default=None)
    if best is None or "hangup" not in taken or min(taken[best]) <= 0:
        return ""
    value = median(taken["hangup"]) / median(taken[best])
    return f"{value:.2f} x {best}{spread(taken['hangup'], taken[best], TARGETS.get(figure))}"


def show(peers: list[Peer], results: Results) -> None:
    print(f"\n{'median':40}" + "".join(f"{peer.name:>10}" for peer in peers) + "   hangup to the best peer")
    for figure, taken in results.items():
        cells = [number(median(taken[peer.name])) if peer.name in taken else "-" for peer in peers]
        print(f"{figure:40}" + "".join(f"{cell:>10}" for cell in cells) + f"   {ratio(figure, taken)}")


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )
    return f"{model}, {len(CORES)} cores, Linux {platform.release()}, load average {os.getloadavg()[0]:.1f}"


def main() -> bool:
    options = parse()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    hangup = Peer("hangup", os.path.abspath(os.environ.get("HANGUP_BIN") or build()), options.flags)
    settings = Settings(
        os.environ.get("LOAD_BIN", hangup.binary), options.protocol, options.scale, options.profile
    )
    names = options.measures or list(MEASURES)
    print(machine := hardware(), flush=True)
    builds = [hangup, *(Peer(name, os.path.abspath(binary), options.flags) for name, binary in options.also)]
    compared = [name for name in names if name in MEASURES]
    on_node = [name for name in node.MEASURES if name in names or "node" in names]
    peers = builds + (rivals(options.peers) if compared else [])
    versions = {peer.name: peer.version() for peer in peers}
    print("\n".join(versions.values()), flush=True)
    beside_peers, beside_stock = no_results(), no_results()
    try:
        for name in compared:
            measure(name, peers, settings, options.rounds, beside_peers)
        if on_node:
            node.measure(on_node, builds, settings, options.rounds, beside_stock)
    finally:
        if beside_peers:
            show(peers, beside_peers)
        if beside_stock:
            node.show(builds, beside_stock)
        if options.json:
            figures = beside_peers | beside_stock
            saved = {"version": 1, "hardware": machine, "peers": versions, "figures": figures}
            options.json.write_text(json.dumps(saved, indent=2, ensure_ascii=False) + "\n")
    return all([check(hangup, settings) for check in (soak, stalled, history) if check.__name__ in names])


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
