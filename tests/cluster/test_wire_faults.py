"""When WebSocket reaches the node, a dead client strands nothing and a cut command fails."""

import pytest

from support import LeakMeter, concurrently, eventually
from support.clients import SPDY, WEBSOCKET
from support.wire import V5_CLIENTS, translations

DEAF = "echo ready; exec sleep 2000"
CLIENTS = 10


def blocked_clients(lab, pod):
    with open("/dev/zero", "rb") as zeros:
        runs = [WEBSOCKET.exec(lab, pod, DEAF, stdin=zeros) for _ in range(CLIENTS)]
    concurrently(lambda run: run.expect(b"ready").wait_until_input_stalls(), runs)
    assert all(run.alive for run in runs), runs
    return runs


def test_killed_clients_with_blocked_stdin_strand_nothing(wire, report):
    pod = wire.pod()
    stock_meter = LeakMeter(wire.stock)
    runs = blocked_clients(wire.stock, pod)
    stock_sockets = stock_meter.sockets()
    meter = LeakMeter(wire.stock)
    hangup = wire.serve("--dead-peer-timeout=3s", "--blind-stall-timeout=8s")
    runs += blocked_clients(wire.ours, pod)
    meter.wait_for(hangup.kubelet_fds(CLIENTS))

    for run in runs:
        run.process.kill()
    reasons = hangup.close_reasons()
    meter.wait_for(0, within=30)
    stranded = len(stock_sockets & stock_meter.sockets())
    report(f"wire: {CLIENTS} killed clients strand 0 fds with hangup {reasons}; stock {stranded}")
    assert stranded, "no stock session leaked, so this test shows nothing"
    assert translations(hangup) == {"translated": CLIENTS}


@pytest.mark.parametrize(
    ("service", "signal", "takeover"),
    [
        ("kubelet", "KILL", "off"),
        ("containerd", "KILL", "on"),
        pytest.param("kubelet", "TERM", "off", marks=pytest.mark.full),
    ],
)
def test_a_service_that_dies_mid_command_gives_255_and_a_reason(wire, report, service, signal, takeover):
    lab, pod, hangup = wire.stock, wire.pod(), wire.serve(f"--takeover={takeover}")
    script = "echo ready; exec sleep 2000"
    stock = WEBSOCKET.exec(lab, pod, script)
    ours = [client.exec(wire.ours, pod, script) for client in V5_CLIENTS]
    for run in [stock, *ours]:
        run.expect(b"ready")

    lab.kill(service, signal)
    try:
        codes = [run.finish(30) for run in ours]
        report(f"wire: {service} gets SIG{signal}: exits {codes} with hangup; stock {stock.finish(30)}")
    finally:
        lab.start(service)
        eventually(lambda: SPDY.exec(lab, "box", "true").finish(60) == 0, what="exec to work")
    for run, code in zip(ours, codes, strict=True):
        assert code == 255 and b"hangup: " in run.err, run
        assert b"was lost before the command finished" in run.err, run
    assert hangup.close_reasons() == {"upstream_lost": len(ours)}
    assert translations(hangup) == {"translated": len(ours)}


def test_the_kubelets_death_ends_no_command(wire):
    lab, pod, hangup = wire.stock, wire.pod(), wire.serve(net_admin=True)
    script = "echo ready; until [ -e /tmp/go ]; do sleep 0.2; done; echo after; exit 7"
    runs = [run.expect(b"ready") for run in [client.exec(wire.ours, pod, script) for client in V5_CLIENTS]]

    lab.kill("kubelet")
    lab.start("kubelet")
    eventually(lambda: SPDY.exec(lab, pod, "touch /tmp/go").finish(60) == 0, what="exec to work")
    for run in runs:
        assert (run.finish(), run.out, b"hangup" in run.err) == (7, b"ready\nafter\n", False), run
    assert hangup.close_reasons() == {"completed": len(runs)}
    assert translations(hangup) == {"translated": len(runs)}
