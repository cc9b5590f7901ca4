"""The redirect beside other people's rules: it lives with some, and stands down before others."""

import json
import socket
import struct
import time
from contextlib import suppress

import pytest

from support import CONTROL_IP, NODE_IP, Lab, eventually
from support.direct import Http1, apiserver
from support.ops import ExecLoop, Shell, command, exec_works

pytestmark = pytest.mark.full

STRANGER, NOBODY = "10.250.0.66", "10.250.0.67"
NODE_IP6 = "fd00:250::2"
SYN, PSH_ACK = 0x02, 0x18

CILIUM_AND_TAILSCALE = """
    iptables -t mangle -A PREROUTING -m socket --transparent -j MARK --set-mark 0x200
    ip rule add fwmark 0x200/0xf00 lookup 2004
    ip route add local default dev lo table 2004
    sysctl net.ipv4.conf.all.src_valid_mark=1"""
RESTORED_MARK = "iptables -t mangle -A OUTPUT -p tcp -j CONNMARK --restore-mark"
UNDO = """
    iptables -t mangle -F; nft delete table inet other; ip rule del lookup 2004; ip route flush table 2004
    sysctl net.ipv4.conf.all.src_valid_mark=0 net.ipv4.tcp_syncookies=1"""


def rule(hook, text):
    return f"nft 'table inet other {{ chain it {{ type {hook}; {text}; }}; }}'"


# None of them touches loopback, or a stock kubelet's connections.
DROPS_THE_ACK = "iptables -t mangle -A PREROUTING -i eth0 -m socket --transparent -j DROP"
DROPS_THE_SYN = rule("filter hook input priority 0", "iif eth0 socket transparent 1 drop")
DROPS_THE_ANSWER = rule("filter hook output priority 0", "oif eth0 socket transparent 1 drop")


@pytest.fixture(scope="module")
def shared_lab():
    with Lab() as lab:
        lab.control("ip", "address", "add", STRANGER, "dev", "eth0")
        lab.control("ip", "address", "add", "fd00:250::1/64", "dev", "eth0", "nodad")
        lab.node("ip", "address", "add", f"{NODE_IP6}/64", "dev", "eth0", "nodad")
        yield lab


@pytest.fixture
def rules(lab):
    """`rules(script)` runs it on the node, and `rules()` takes every such rule away."""

    def apply(script=None):
        lab.node("sh", "-ec" if script else "-c", script or UNDO)

    yield apply
    apply()


@pytest.fixture
def redirecting(lab, serve):
    return lambda **options: serve(lab, "--redirect", redirect=False, **options)


def stood_down(hangup):
    return list(hangup.metrics().by("hangup_redirect_stood_down", "cause"))


def protected(hangup):
    before = hangup.takeovers().get("taken_over", 0)
    return exec_works(hangup.lab, timeout=20) and hangup.takeovers().get("taken_over", 0) > before


def greet(lab, source="", address=NODE_IP):
    """Connects and sends a byte. Returns the socket, if the node answered."""
    with lab.inside("control"), suppress(TimeoutError):
        connection = socket.create_connection((address, 10250), 3.5, (source, 0))
        connection.send(b"\x16")
        return connection
    return None


@pytest.mark.parametrize(
    "script",
    [CILIUM_AND_TAILSCALE, RESTORED_MARK, f"{RESTORED_MARK}; sysctl net.ipv4.tcp_syncookies=2"],
    ids=["cilium", "connmark", "connmark and cookies"],
)
def test_execs_are_taken_over_beside(script, lab, rules, redirecting):
    rules(script)
    old = redirecting()
    assert exec_works(lab, timeout=20)
    assert all(protected(old) for _ in range(2)) and lab.kubectl("logs", "box").returncode == 0
    shell = Shell(lab)
    new = redirecting(port=old.port, env={"HANGUP_ADMIN_SOCKET": str(old.admin_socket)})
    old.signal("TERM")
    eventually(
        lambda: len([it for it in lab.node("nft", "list", "tables").stdout.split() if it[7:].isdigit()]) == 1
    )
    assert protected(new) and not stood_down(new)
    # An open session needs nobody's table.
    new.signal("TERM")
    eventually(lambda: not new.running())
    assert shell.answers() and shell.finish() == 0
    eventually(lambda: not old.running())


def test_at_a_first_start_it_stands_down_then_tries_without_harm_and_comes_back(
    lab, rules, redirecting, report
):
    rules(DROPS_THE_ACK)
    hangup = redirecting()
    began = time.monotonic()
    assert not exec_works(lab, timeout=20), "the rule does not bite"
    eventually(lambda: stood_down(hangup) == ["stalled"], within=20)
    assert exec_works(lab)
    report(f"with steered ACKs dropped, an exec had worked again after {time.monotonic() - began:.1f} s")

    ask = ("--admin-socket", hangup.admin_socket)
    why = f"stood down: this node dropped the packets of a connection steered from {CONTROL_IP}"
    assert hangup.get("/readyz") == (503, f"the redirect has {why}\n") and not hangup.metrics()(
        "hangup_redirect_active"
    )
    findings = json.loads(command(lab, "doctor", "-o", "json", *ask, check=False).stdout)["findings"]
    assert [it for it in findings if why in it["detail"] and "ip rule" in it["fix"]]

    def tried():
        """Only a trial sends its answers to the discard port."""
        return "packets 0" not in lab.control("nft", "list table inet count").stdout

    counter = "chain it { type filter hook input priority 0; tcp dport 9 counter; }"
    lab.control("nft", f"table inet count {{ {counter}; }}")
    try:
        with ExecLoop(lab) as loop:
            eventually(tried)
            loop.go_on(6)
            assert stood_down(hangup) == ["stalled"] and hangup.opened() == 0
            rules()
            eventually(lambda: not stood_down(hangup), within=120)
            loop.go_on(4)
    finally:
        lab.control("nft", "delete table inet count")
    assert not loop.failures and protected(hangup)


def test_a_later_rule_ends_no_open_session(lab, rules, redirecting):
    hangup = redirecting()
    shell = Shell(lab)
    rules(DROPS_THE_ACK)
    eventually(lambda: exec_works(lab, timeout=20))
    assert stood_down(hangup) == ["stalled"] and shell.answers()


def test_it_notices_over_ipv6_and_a_trials_table_can_be_restored(lab, rules, redirecting):
    rules(rule("filter hook prerouting priority -150", "iif eth0 socket transparent 1 drop"))
    hangup = redirecting()
    with greet(lab, address=NODE_IP6):
        eventually(lambda: "fd00:250::1" in hangup.get("/readyz")[1], within=20)
    eventually(lambda: "withhold" in lab.node("nft", "list", "ruleset").stdout)
    forge(lab, NOBODY, SYN, [2100])
    # Stopped, it cannot mend the table between the steps.
    hangup.signal("STOP")
    script = """nft list ruleset >"$1"; nft -j list ruleset >"$1.json"
        nft -f "$1"; nft flush ruleset; nft -f "$1"; nft flush ruleset; nft -j -f "$1.json" """
    lab.node("sh", "-ec", script, "sh", lab.dir / "ruleset")


@pytest.mark.parametrize("script", [DROPS_THE_SYN, DROPS_THE_ANSWER], ids=["SYN", "answer"])
def test_no_exec_fails_under_a_rule_that_drops_the(script, lab, rules, redirecting):
    rules(script)
    hangup = redirecting()
    with ExecLoop(lab) as loop:
        eventually(lambda: loop.failures or stood_down(hangup) == ["unanswered"])
        loop.go_on(2)
        rules()
        eventually(lambda: loop.failures or hangup.opened(), within=120)
    assert not loop.failures and not stood_down(hangup)


def test_it_stands_down_when_it_dials_itself(lab, rules, redirecting):
    hangup = redirecting()
    rules(RESTORED_MARK)
    rules(rule("nat hook postrouting priority 100", "oif lo tcp dport 10250 masquerade fully-random"))
    eventually(lambda: stood_down(hangup) == ["loop"], within=20)
    assert exec_works(lab)
    rules()
    eventually(lambda: protected(hangup), within=120)


def forge(lab, source, flags, ports):
    """Sends the lab's node one TCP segment from each port, whose numbers ignore any answer."""
    addresses = socket.inet_aton(source) + socket.inet_aton(NODE_IP)
    with lab.inside("control"), socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for port in ports:
            tcp = struct.pack("!HHIIBBH", port, 10250, 1 if flags == SYN else 2, 0, 0x50, flags, 1000)
            total = sum(struct.unpack("!14H", addresses + struct.pack("!HH", 6, 20) + tcp))
            ip = struct.pack("!BBHIBBH", 0x45, 0, 40, 0, 64, 6, 0) + addresses
            raw.sendto(ip + tcp + struct.pack("!HH", -total % 0xFFFF, 0), (NODE_IP, 0))


@pytest.mark.parametrize("somebody_is_known", [False, True])
def test_strangers_and_forgers_change_nothing(somebody_is_known, lab, rules, redirecting):
    # The resets with which the real owner of an address would end the forged handshakes are dropped too.
    rules(
        rule(
            "filter hook input priority 0",
            f"ip saddr {STRANGER} drop; tcp sport 2000-2019 tcp flags != syn drop",
        )
    )
    hangup = redirecting()
    assert not somebody_is_known or protected(hangup)
    for _ in range(2):
        for source in (CONTROL_IP, NOBODY):
            for flags in (SYN, PSH_ACK):
                forge(lab, source, flags, range(2000, 2020))
        assert not greet(lab, STRANGER)
    assert lab.node("ss", "-Htn", "state", "syn-recv").stdout.count(CONTROL_IP) == 20
    assert protected(hangup) and "the redirect is off" not in hangup.log()


def test_a_stranger_that_breaks_its_own_connection_loses_only_its_own_protection(lab, rules, redirecting):
    hangup = redirecting()
    assert Http1(apiserver(lab).connect(lab)).request("/healthz")[0] == 200
    rules(rule("filter hook prerouting priority -150", f"ip saddr {STRANGER} socket transparent 1 drop"))
    with greet(lab, STRANGER):
        eventually(lambda: "left to the kubelet" in hangup.log(), within=20)
    curl = ("curl", "-skm20", "--noproxy", "*", "--interface", STRANGER, f"https://{NODE_IP}:10250/healthz")
    assert "Unauthorized" in lab.control(*curl).stdout
    assert protected(hangup) and "the redirect is off" not in hangup.log()
