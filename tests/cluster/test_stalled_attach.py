"""An attach that stops reading freezes the application, unless a rule's `stallTimeout` ends it."""

import json
import time

import pytest

from support import eventually
from support.clients import KUBECTLS
from support.node import pod as pod_manifest
from support.runs import Run

pytestmark = pytest.mark.full

CHATTY = "while :; do head -c 400000 /dev/zero; echo $((n += 1)) >>/tmp/rounds; sleep 0.2; done"


@pytest.mark.parametrize("kubectl", KUBECTLS, ids=str)
def test_a_rule_ends_an_attach_that_stopped_reading_and_the_application_goes_on(
    lab, serve, tmp_path, kubectl
):
    name = f"chatty-{kubectl.protocol}"
    lab.kubectl("apply", "-f", "-", input=json.dumps(pod_manifest(name, {"command": ["sh", "-c", CHATTY]})))
    lab.kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"pod/{name}")
    (policy := tmp_path / "policy.yaml").write_text("version: 1")
    hangup = serve(lab, f"--policy={policy}")

    def rounds():
        return int(lab.kubectl("exec", name, "--", "tail", "-n1", "/tmp/rounds").stdout)

    def frozen():
        before = rounds()
        time.sleep(3)
        return rounds() == before and hangup.metrics()("hangup_stalled_sessions") and before

    try:
        stopped = Run(kubectl.start(lab, "attach", name), paused=True)
        frozen_at = eventually(frozen, within=300, what="the application to freeze")

        policy.write_text("version: 1\nrules: [{name: viewers, kinds: [attach], stallTimeout: 10s}]")
        eventually(rounds, lambda now: now > frozen_at + 5, what="the application to go on")
        stopped.reading.set()
        code = stopped.finish()
        told = code == 255 and b"stalled with data waiting (policy rule viewers)" in stopped.err
        # Over WebSocket, a kubectl that has read nothing for a minute fails by itself.
        assert told or (kubectl.protocol == "websocket" and code == 1 and b"i/o timeout" in stopped.err), (
            stopped
        )

        reading = Run(kubectl.start(lab, "attach", name)).expect()
        time.sleep(12)
        assert reading.alive and hangup.metrics().by("hangup_policy_cuts_total", "reason") == {
            "stall_timeout": 1
        }
    finally:
        lab.kubectl("delete", "pod", name, "--wait=false")
