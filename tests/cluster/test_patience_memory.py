"""Ordinary load leaves new sessions the buffers of a stock node. `tests/bench/run node-crowd` times them."""

import hashlib
import os
import subprocess

import pytest

from support import eventually
from support.crowd import BLOCKED_UPLOADS, PAUSED_DOWNLOADS, crowd, long_link
from support.runs import MB, Run

MIB = 1 << 20
# kubectl gives up on a WebSocket whose pings have been stuck behind its input for 61 s.
LATE_SECONDS = 75


@pytest.mark.full
def test_uploads_arrive_beside_paused_downloads_and_blocked_uploads(lab, pod, serve, report):
    data = os.urandom(10 * MIB)

    def upload(size, pause):
        script = f"echo ready; sleep {pause}; md5sum"
        process = lab.start_kubectl("exec", "-i", pod, "--", "sh", "-c", script, stdin=subprocess.PIPE)
        return Run(process).feed(data[:size]).expect(b"ready")

    def arrives(run, size):
        return run.finish() == 0 and hashlib.md5(data[:size]).hexdigest().encode() in run.out

    on_stock = [upload(10 * MB, LATE_SECONDS) for _ in range(3)]
    hangup = serve(lab, net_admin=True)
    with crowd(lab):
        eventually(
            lambda: hangup.metrics()("hangup_stalled_sessions"),
            lambda count: count == PAUSED_DOWNLOADS + BLOCKED_UPLOADS,
            what="the crowd to stall",
        )
        before = hangup.metrics()
        late = [upload(10 * MB, LATE_SECONDS) for _ in range(3)]
        with long_link(lab, 0.06):
            assert arrives(upload(len(data), 0), len(data))
        tight = before("hangup_memory_tight") or hangup.metrics()("hangup_memory_tight")
        stock, ours = (sum(arrives(run, 10 * MB) for run in runs) for runs in (on_stock, late))
    report(
        f"a crowd holds {before('hangup_buffered_bytes') / MIB:.0f} MiB; "
        f"of 3 uploads to a late reader, {stock} arrive on stock and {ours} with hangup"
    )
    assert (tight, ours) == (0, 3), late
