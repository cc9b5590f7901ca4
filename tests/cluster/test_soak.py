"""hangup itself keeps nothing from the sessions that it has carried."""

import socket
import struct
import subprocess

from support import LeakMeter, concurrently, direct, eventually
from support.clients import KUBECTLS
from support.forward import PortForward, listen_in_pod


def mixed_sessions(lab, pod):
    """Each of these opens one session, and they end in every way that a client can choose."""
    caller = direct.apiserver(lab)

    def channel(path):
        return direct.ChannelSession(caller.connect(lab), path)

    def finished_over_spdy(_):
        transcript = direct.SpdySession(caller.connect(lab), direct.exec_path(pod, "echo hi")).read_to_end()
        assert transcript.channels[direct.STDOUT] == b"hi\n"

    def failed_over_websocket(_):
        assert b'"9"' in channel(direct.exec_path(pod, "exit 9")).read_to_end().channels[direct.ERROR]

    def attached_and_closed(_):
        channel(f"/attach/default/{pod}/main?output=1").stream.close()

    def attached_and_reset(_):
        with channel(f"/attach/default/{pod}/main?output=1").stream as stream:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def upgraded_and_left(_):
        with caller.connect(lab) as stream:
            assert (
                direct.Http1(stream).request(direct.exec_path(pod, "true"), direct.spdy_upgrade())[0] == 101
            )

    def left_during_output(_):
        session = channel(direct.exec_path(pod, "head -c 1000000 /dev/zero"))
        while not session.receive()[1]:
            pass
        session.stream.close()

    def refused_then_forwarded(_):
        with caller.connect(lab) as stream:
            assert (
                direct.Http1(stream).request(direct.exec_path("absent", "true"), direct.spdy_upgrade())[0]
                == 404
            )
        channel(f"/portForward/default/{pod}?port=8080").stream.close()

    def kubectl_with_stdin(kubectl):
        run = kubectl.exec(lab, pod, "cat", stdin=subprocess.PIPE).feed(b"hi")
        assert (run.finish(), run.out) == (0, b"hi")

    def kubectl_killed(kubectl):
        kubectl.exec(lab, pod, "echo ready; exec cat", stdin=subprocess.PIPE).expect(b"ready").process.kill()

    def kubectl_port_forward(kubectl):
        forward = PortForward(lab, kubectl, pod, 8080)
        with forward.connect() as connection:
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
            forward.process.kill()

    return [
        finished_over_spdy,
        failed_over_websocket,
        attached_and_closed,
        attached_and_reset,
        upgraded_and_left,
        left_during_output,
        refused_then_forwarded,
        kubectl_with_stdin,
        kubectl_killed,
        kubectl_port_forward,
    ]


def test_fds_and_tasks_return_to_their_start_after_mixed_sessions(lab, pod, serve, report, scale):
    listen_in_pod(lab, pod, 8080, "cat")
    meter = LeakMeter(lab)
    hangup = serve(lab)

    def held():
        return {"fds": hangup.fds(), "tasks": hangup.metrics()("hangup_tasks")}

    start = min((held() for _ in range(5)), key=lambda it: sum(it.values()))
    assert start["tasks"] > 0
    work = [(session, kubectl) for kubectl in KUBECTLS for session in mixed_sessions(lab, pod)] * scale(
        10, 50
    )
    concurrently(lambda job: job[0](job[1]), work, at_once=8)

    reasons = hangup.close_reasons()
    assert sum(reasons.values()) == len(work)
    meter.wait_for(0)
    eventually(held, lambda now: all(now[name] <= start[name] for name in start), what=f"a return to {start}")
    report(f"after {len(work)} sessions {reasons}: back at {start}")
