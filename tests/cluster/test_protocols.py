"""The protocol versions that kubectl no longer picks, spoken straight to the node."""

import json

import pytest

from support import concurrently, direct
from support.direct import ERROR, KUBELET_PORT, STDERR, STDOUT, ChannelSession, SpdySession
from support.forward import listen_in_pod

DIALECTS = [
    (SpdySession, "v2.channel.k8s.io"),
    (SpdySession, "v3.channel.k8s.io"),
    (SpdySession, "v4.channel.k8s.io"),
    (ChannelSession, ""),
    (ChannelSession, "channel.k8s.io"),
    (ChannelSession, "base64.channel.k8s.io"),
    (ChannelSession, "v4.channel.k8s.io"),
    (ChannelSession, "v4.base64.channel.k8s.io"),
]


def transcripts(lab, port, pod, script):
    def run(dialect):
        session, protocol = dialect
        return session(
            direct.apiserver(lab).connect(lab, port), direct.exec_path(pod, script), protocol
        ).read_to_end()

    return concurrently(run, DIALECTS)


@pytest.mark.parametrize("code", [0, 3])
def test_a_finished_command_reads_the_same_as_without_hangup(lab, serve, code):
    hangup = serve(lab, redirect=False)
    script = f"seq 20000; echo err >&2; exit {code}"
    stock = transcripts(lab, KUBELET_PORT, "box", script)
    assert all(it.channels[STDOUT].endswith(b"\n20000\n") and it.said_goodbye for it in stock)
    assert transcripts(lab, hangup.port, "box", script) == stock
    assert hangup.close_reasons() == {"completed": len(DIALECTS)}


def test_a_cut_is_reported_in_each_protocols_own_form(lab, pod, serve):
    hangup = serve(lab, "--idle-timeout=4s", redirect=False)
    cut = transcripts(lab, hangup.port, pod, "echo out; exec sleep 2000")
    for (_, protocol), transcript in zip(DIALECTS, cut, strict=True):
        assert transcript.channels[STDOUT] == b"out\n" and transcript.said_goodbye, protocol
        assert transcript.channels[STDERR].strip().startswith(b"hangup: "), protocol
        if protocol.startswith("v4."):
            status = json.loads(transcript.channels[ERROR])
            assert (status["status"], status["reason"]) == ("Failure", "NonZeroExitCode")
            assert status["details"]["causes"] == [{"reason": "ExitCode", "message": "255"}]
        else:
            assert b"--idle-timeout" in transcript.channels[ERROR] and b"{" not in transcript.channels[ERROR]


@pytest.mark.parametrize("protocol", ["v4.channel.k8s.io", "v4.base64.channel.k8s.io"])
def test_port_forward_over_websocket_channels(lab, pod, serve, protocol):
    listen_in_pod(lab, pod, 8080, "cat")
    hangup = serve(lab, redirect=False)
    stream = direct.apiserver(lab).connect(lab, hangup.port)
    session = ChannelSession(stream, f"/portForward/default/{pod}?port=8080", protocol)
    assert {session.receive(), session.receive()} == {
        (channel, (8080).to_bytes(2, "little")) for channel in (0, 1)
    }
    for round in range(60):  # several pacing windows
        sent, echoed = bytes([round]) * 20_000, b""
        session.send(sent)
        while len(echoed) < len(sent):
            echoed += session.receive()[1]
        assert echoed == sent
    stream.close()
    assert sum(hangup.close_reasons().values()) == hangup.opened(kind="portforward") == 1
