"""Sessions that strand the kubelet's sockets on a stock cluster strand none behind hangup.

Each test opens the same sessions without hangup and then with it, and applies one fault to both.
"""

from contextlib import ExitStack, contextmanager

import pytest
from websocket import WebSocketException

from support import LeakMeter, concurrently, direct
from support.clients import KUBECTLS, PYTHON_V4
from support.forward import PortForward, listen_in_pod, send_until_blocked
from support.runs import STILL_SECONDS, Run

DEAD_PEER = "--dead-peer-timeout=3s"
BLIND_STALL = "--blind-stall-timeout=8s"
DEAF = "echo ready; exec sleep 2000"


@pytest.fixture(scope="module")
def shared_lab(own_lab):
    """These tests stop the apiserver and cut the network, so they keep a cluster to themselves."""
    return own_lab


@pytest.fixture
def compare(lab, serve, report, request):
    """Runs `open_sessions` on each path, then yields all the sessions for the test to break."""

    @contextmanager
    def run(open_sessions, *flags):
        stock_meter = LeakMeter(lab)
        stock = open_sessions()
        stock_meter.wait_for(2 * len(stock))
        stock_sockets = stock_meter.sockets()

        meter = LeakMeter(lab)
        hangup = serve(lab, *flags)
        guarded = open_sessions()
        yield stock + guarded

        reasons = hangup.close_reasons()
        meter.wait_for(0)
        assert sum(reasons.values()) == len(guarded)
        assert hangup.takeovers().get("taken_over", 0) == (len(guarded) if hangup.takes_over else 0)
        stranded = len(stock_sockets & stock_meter.sockets())
        report(
            f"{request.node.name}: {len(stock)} sessions strand {stranded} fds, and 0 with hangup {reasons}"
        )
        assert stranded == 2 * len(stock), "a stock session did not leak, so this test shows nothing"

    return run


@pytest.fixture
def kubectls(scale):
    return KUBECTLS * scale(1, 5)


def flood(start):
    """Starts a client with endless stdin. Returns how to kill it, once it cannot send any more."""
    with open("/dev/zero", "rb") as zeros:
        run = start(zeros)
    run.wait_until_input_stalls()
    return run.process.kill


def flood_exec(lab, pod, client):
    return flood(lambda zeros: client.exec(lab, pod, DEAF, stdin=zeros).expect(b"ready"))


def flood_attach(lab, pod, kubectl):
    return flood(lambda zeros: Run(kubectl.start(lab, "attach", "-i", pod, stdin=zeros)))


def flood_port_forward(lab, pod, kubectl):
    forward = PortForward(lab, kubectl, pod, 8080)
    connection = forward.connect()
    send_until_blocked(connection)
    return lambda: (forward.process.kill(), connection.close())


def flood_straight_to_the_node(lab, pod, protocol):
    path = direct.exec_path(pod, DEAF, stdin=True)
    session = direct.ChannelSession(direct.apiserver(lab).connect(lab), path, protocol)
    while session.receive() != (direct.STDOUT, b"ready\n"):
        pass
    session.stream.settimeout(STILL_SECONDS)
    with pytest.raises((WebSocketException, OSError)):
        for _ in range(8192):
            session.send(bytes(32 * 1024))
    return session.stream.close


def test_killed_clients_of_exec_attach_and_port_forward_with_unread_input(lab, pod, compare, kubectls):
    listen_in_pod(lab, pod, 8080, "sleep 2000")
    floods = [
        (how, kubectl) for how in (flood_exec, flood_attach, flood_port_forward) for kubectl in kubectls
    ]
    floods += [(flood_straight_to_the_node, f"v4.{form}channel.k8s.io") for form in ("", "base64.")]
    floods += [(flood_exec, PYTHON_V4)]

    def open_sessions():
        return concurrently(lambda it: it[0](lab, pod, it[1]), floods)

    with compare(open_sessions, DEAD_PEER, BLIND_STALL) as kills:
        for kill in kills:
            kill()


def test_upgrades_that_never_open_a_stream(lab, pod, compare, scale):
    def upgrade(path, protocol):
        connection = direct.Http1(direct.apiserver(lab).connect(lab))
        assert connection.request(path, direct.spdy_upgrade(protocol), "POST")[0] == 101
        return connection

    # A port-forward with no streams is in a normal state, so only its idle timeout ends it.
    kinds = [
        (direct.exec_path(pod, "true"), direct.SPDY_V4),
        (f"/portForward/default/{pod}", "portforward.k8s.io"),
    ]
    flags = ["--upgrade-timeout=3s", "--idle-timeout-port-forward=3s", "--half-close-timeout=1s"]
    with compare(lambda: [upgrade(*kind) for kind in kinds * scale(1, 5)], *flags):
        pass


def test_a_network_partition(lab, pod, compare, kubectls):
    scripts = [DEAF, 'echo ready; while :; do printf "%01000d\\n" 0; sleep 1; done']
    rules = """add table inet cut
        add chain inet cut in { type filter hook input priority 0; }
        add chain inet cut out { type filter hook postrouting priority 0; }
        add rule inet cut in iifname eth0 drop
        add rule inet cut out oifname eth0 drop"""

    def open_sessions():
        runs = [kubectl.exec(lab, pod, script) for kubectl in kubectls for script in scripts]
        return [run.expect(b"ready") for run in runs]

    with ExitStack() as healing, compare(open_sessions, DEAD_PEER):
        lab.control("nft", rules)
        healing.callback(lab.control, "nft", "delete table inet cut")


def test_a_frozen_apiserver(lab, pod, compare, kubectls):
    def open_sessions():
        return [run.expect(b"ready") for run in [kubectl.exec(lab, pod, DEAF) for kubectl in kubectls]]

    # Its kernel still acknowledges everything, so only the idle timeout can tell.
    with ExitStack() as thaw, compare(open_sessions, "--idle-timeout=5s", "--half-close-timeout=1s"):
        lab.signal("apiserver", "STOP")
        thaw.callback(lab.signal, "apiserver", "CONT")


def test_exec_with_unread_stdin_and_a_killed_apiserver(lab, pod, compare, kubectls):
    def open_sessions():
        return concurrently(lambda kubectl: flood_exec(lab, pod, kubectl), kubectls)

    with ExitStack() as restart, compare(open_sessions, DEAD_PEER, BLIND_STALL):
        lab.kill("apiserver")
        restart.callback(lab.start, "apiserver")


def test_a_quiet_session_outlives_a_hop_that_forgets_idle_flows(lab, pod, serve):
    """This client never pings. The hop is control's own connection tracking, set to 4 s for these flows."""
    rules = """add table inet hop
        add chain inet hop in { type filter hook input priority 0; }
        add rule inet hop in tcp sport 10250 ct state { invalid, new } drop"""
    setting = "net.netfilter.nf_conntrack_tcp_timeout_established"
    with ExitStack() as undo:
        lab.control("nft", rules)
        undo.callback(lab.control, "nft", "delete table inet hop")
        lab.control("sysctl", f"{setting}=4")
        undo.callback(lab.control, "sysctl", f"{setting}=432000")

        script = "echo ready; sleep 8; exit 1"
        stock = PYTHON_V4.exec(lab, pod, script).expect(b"ready")
        serve(lab, "--keepalive-interval=1s")
        guarded = PYTHON_V4.exec(lab, pod, script).expect(b"ready")
        assert guarded.finish() == 1
        assert stock.alive, "the hop dropped nothing, so this test shows nothing"
