"""The join of docs/audit.md, on a real apiserver's audit log."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import direct, eventually
from support.clients import SPDY, WEBSOCKET
from support.runs import Run

ROOT = Path(__file__).parents[2]
POLICY = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]}


@pytest.fixture
def audited(new_lab, tmp_path):
    (tmp_path / "policy.json").write_text(json.dumps(POLICY))
    flags = f"--audit-policy-file={tmp_path}/policy.json --audit-log-path={tmp_path}/apiserver.log"
    return new_lab(LAB_APISERVER_FLAGS=flags)


def test_the_join_names_the_user_and_says_when_two_fit(audited, serve, tmp_path):
    lab = audited
    serve(lab, f"--audit-log={tmp_path}/hangup.log")
    lab.pod("shared")
    lab.pod("translated")

    def run(user, kubectl, pod, *groups):
        flags = [f"--as={user}", *(f"--as-group={group}" for group in groups)]
        return Run(kubectl.start(lab, *flags, "exec", pod, "--", "true"))

    assert run("eve", SPDY, "box").finish() == 1
    for runs in ([("ann", SPDY, "box")], [("bob", WEBSOCKET, "translated")], [("cy", SPDY, "shared")] * 2):
        assert {one.finish() for one in [run(*each, "system:masters") for each in runs]} == {0}
    proxy = direct.Caller(lab.pki / "proxy").connect(lab)
    direct.ChannelSession(proxy, direct.exec_path("box", "true")).read_to_end()

    [command] = re.findall(r"^    (jq (?:.*\\\n)*.*)", (ROOT / "docs/audit.md").read_text(), re.MULTILINE)
    (tmp_path / "docs").symlink_to(ROOT / "docs")

    def join():
        done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    lines = eventually(join, lambda lines: len(lines) == 5)
    found = [(line["pod"], line["match"], [request["as"] for request in line["requests"]]) for line in lines]
    assert found[:2] == [("box", "one", ["ann"]), ("translated", "one", ["bob"])]
    assert found[2:] == [("shared", "ambiguous", ["cy", "cy"])] * 2 + [("box", "direct", [])]
    assert lines[0]["requests"][0]["user"] == "admin"
