"""The time that `hangup history` takes to name the users of many sessions, and how it grows with them."""

import json
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from peers import Peer
from rig import Failure, Settings

SESSIONS = 100_000
MAX_SECONDS = 5
# Four times the sessions may take this many times as long. A join of every pair would take sixteen.
MAX_GROWTH = 6
ROUNDS = 3
AGENT = "kubectl/v1.34.3 (linux/amd64) kubernetes/df11db1"
# An exec's line has these whatever its event.
ABOUT = {
    "version": 1, "node": "node1", "caller": "kube-apiserver-kubelet-client", "auth": "certificate",
    "peer": "192.0.2.1:40000", "via": "relay", "claimed_address": "192.0.2.7", "claimed_user_agent": AGENT,
    "kind": "exec", "protocol": "spdy", "namespace": "jobs", "container": "main", "tty": False,
}  # fmt: skip
ENDING = {
    "reason": "completed", "cause": "completed", "exit_code": 0, "failure_reported": False,
    "process_may_be_running": False, "goodbye_sent": False, "unclean": False, "translated": False,
    "guard": "takeover", "resets_withheld": 0, "bytes_in": 0, "bytes_out": 1000, "duration_seconds": 0.05,
}  # fmt: skip


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(1_700_000_000 + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def write(folder: Path, count: int) -> None:
    """Ten sessions a second. Half are in one pod, which is the join's worst case."""
    with open(folder / f"{1:017}.jsonl", "w") as ours, open(folder / "apiserver.log", "w") as theirs:
        for index in range(count):
            at, pod = index / 10, "busy" if index % 2 else f"web-{index % 1000}"
            about = {**ABOUT, "id": 1_700_000_000_000_000 + index, "pod": pod}
            request = {
                "kind": "Event", "apiVersion": "audit.k8s.io/v1", "level": "Metadata", "verb": "create",
                "auditID": f"{index:036}", "user": {"username": f"owner-of-{pod}", "groups": ["jobs"]},
                "requestURI": f"/api/v1/namespaces/jobs/pods/{pod}/exec?command=date&container=main",
                "objectRef": {"resource": "pods", "namespace": "jobs", "name": pod, "subresource": "exec"},
                "sourceIPs": ["192.0.2.7"], "userAgent": AGENT, "requestReceivedTimestamp": stamp(at),
            }  # fmt: skip
            for file, line in (
                (ours, {**about, "event": "open", "time": stamp(at + 0.01), "setup_seconds": 0.005}),
                (ours, {**about, "event": "close", "time": stamp(at + 0.06), **ENDING}),
                (theirs, {**request, "stage": "RequestReceived", "stageTimestamp": stamp(at)}),
                (theirs, {**request, "stage": "ResponseStarted", "stageTimestamp": stamp(at + 0.01)}),
                (theirs, {**request, "stage": "ResponseComplete", "stageTimestamp": stamp(at + 0.06)}),
            ):
                print(json.dumps(line, separators=(",", ":")), file=file)


def seconds_for(hangup: Peer, count: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), count)
        flags = [f"--history-dir={folder}", f"--apiserver-audit={folder}/apiserver.log"]
        times = []
        for _ in range(ROUNDS):
            began = time.monotonic()
            table = subprocess.check_output([hangup.binary, "history", *flags], text=True)
            times.append(time.monotonic() - began)
        rows = [row.split() for row in table.splitlines()[1:]]
        if sum(row[3] == row[1].replace("jobs/", "owner-of-") for row in rows) != count:
            raise Failure("the history did not name every session's user")
        return min(times)


def history(hangup: Peer, settings: Settings) -> bool:
    most = int(SESSIONS * settings.scale)
    few, many = (seconds_for(hangup, count) for count in (most // 4, most))
    allowed = MAX_SECONDS * settings.scale
    print(f"history of {most // 4} sessions: {few:.2f} s; of {most}: {many:.2f} s, target {allowed:g} s")
    print(f"four times the sessions took {many / few:.1f} times as long, target {MAX_GROWTH}")
    return many <= allowed and many / few <= MAX_GROWTH
