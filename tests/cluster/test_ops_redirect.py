"""Which connections --redirect steers, and what becomes of them when hangup changes, dies or hangs."""

import os
import re
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import CONTROL_IP, NODE_IP, Hangup, Lab, eventually
from support.clients import KUBECTLS
from support.direct import Http1, apiserver
from support.ops import ExecLoop, Shell, command, doctor, exec_works, sessions

NODE_IP6 = "fd00:250::2"
REFUSED, TIMED_OUT = 7, 28


@pytest.fixture(scope="module")
def dual_stack():
    lab = Lab()
    try:
        lab.up()
        lab.control("ip", "address", "add", "fd00:250::1/64", "dev", "eth0", "nodad")
        lab.node("ip", "address", "add", f"{NODE_IP6}/64", "dev", "eth0", "nodad")
        lab.control("ip", "route", "add", "10.251.0.0/24", "via", NODE_IP)
        lab.node("sysctl", "net.ipv4.ip_forward=1")
        lab.node("ip", "-all", "netns", "exec", "ip", "route", "add", "default", "via", "10.251.0.1")
        yield lab
    finally:
        lab.down()


@pytest.fixture
def lab(dual_stack):
    yield dual_stack
    dual_stack.end_children()


@pytest.fixture
def redirecting(serve):
    return lambda lab, *flags, **options: serve(lab, "--redirect", *flags, redirect=False, **options)


def curl(lab, host, address, seconds=30):
    """Its exit code. The kubelet answers 401, which is enough to show who was reached."""
    url = f"https://{address}/healthz"
    return lab.script(host, "curl", "-gsk", "--noproxy", "*", "-m", seconds, url, check=False).returncode


def goes_through(hangup, host, address):
    before = hangup.metrics()("hangup_requests_total")
    assert curl(hangup.lab, host, address) == 0
    return hangup.metrics()("hangup_requests_total") > before


def tables(lab):
    """The redirect's tables, and the takeover's."""
    names = sorted(re.findall(r"hangup\w*", lab.node("nft", "list", "tables").stdout))
    takeovers = [name for name in names if name.startswith("hangup_takeover_")]
    return [name for name in names if name not in takeovers], takeovers


def seconds_until(condition):
    began = time.monotonic()
    eventually(condition, within=120)
    return time.monotonic() - began


def test_steers_both_families_from_outside_and_from_the_node(lab, redirecting):
    hangup = redirecting(lab)
    assert hangup.metrics()("hangup_redirect_active") == 1
    outside = [("control", NODE_IP), ("control", f"[{NODE_IP6}]")]
    inside = [("node", address) for address in (NODE_IP, f"[{NODE_IP6}]", "127.0.0.1", "[::1]")]
    for host, address in outside + inside:
        assert goes_through(hangup, host, f"{address}:10250"), (host, address)
        assert curl(lab, host, f"{address}:{hangup.port}") == REFUSED, (host, address)
    assert exec_works(lab) and hangup.opened() == 1
    assert f'"peer":"{CONTROL_IP}:' in hangup.log()


def test_leaves_open_sessions_and_a_pods_own_port_alone(lab, redirecting):
    earlier = Shell(lab)
    hangup = redirecting(lab)
    assert earlier.answers() and hangup.opened() == 0

    lab.kubectl("exec", "box", "--", "sh", "-c", "echo pod >/tmp/index.html; httpd -p 10250 -h /tmp")
    address = lab.kubectl("get", "pod", "box", "-o", "jsonpath={.status.podIP}").stdout
    for host in ("control", "node"):
        fetched = lab.script(host, "curl", "-sm30", "--noproxy", "*", f"http://{address}:10250")
        assert fetched.stdout == "pod\n"


@pytest.mark.parametrize(("bridge_netfilter", "steered"), [(0, True), (1, False)])
def test_a_pod_on_a_bridge_reaches_its_own_node(bridge_netfilter, steered, lab, redirecting):
    """With bridge netfilter the kernel forgets which socket tproxy chose. The manual and doctor say so."""
    hangup = redirecting(lab)
    lab.node("sysctl", f"net.bridge.bridge-nf-call-iptables={bridge_netfilter}")
    url = f"https://{NODE_IP}:10250/healthz"
    assert (
        "Unauthorized" in lab.node("ip", "-all", "netns", "exec", "curl", "-sk", "--noproxy", "*", url).stdout
    )
    assert hangup.metrics()("hangup_requests_total") == steered
    assert (
        "on a bridge" not in command(lab, "doctor", "--admin-socket", hangup.admin_socket, check=False).stdout
    ) == steered


def test_the_hosts_firewall_means_what_it_meant(lab, redirecting):
    hangup = redirecting(lab)
    rules = f"""table inet wall {{ chain input {{ type filter hook input priority 0; policy drop
        iif lo accept; ct state established accept; meta l4proto ipv6-icmp accept
        ip saddr {CONTROL_IP} tcp dport 10250 accept; }}; }}"""
    lab.node("nft", "-f", "-", input=rules)
    try:
        assert goes_through(hangup, "control", f"{NODE_IP}:10250")
        lab.node("nft", "insert rule inet wall input iif eth0 tcp dport 10250 drop")
        lab.node("nft", "chain inet wall input { policy accept; }")
        assert curl(lab, "control", f"{NODE_IP}:10250", seconds=1) == TIMED_OUT
        assert "tcp dport 10250 drop" in command(lab, "doctor", check=False).stdout
    finally:
        lab.node("nft", "delete table inet wall")
    lab.redirect(hangup.port)
    assert "slips past" in doctor(lab, "warn")["firewall"]
    lab.node("nft", "delete table inet lab")


WALL = "table inet wall { chain input { type filter hook input priority 0; tcp dport 9 drop; }; }"
RELOADS = {
    "nft": 'nft list ruleset >"$1"; nft flush ruleset; nft -f "$1"',
    "nftables.conf": '{ echo flush ruleset; nft list ruleset; } >"$1"; nft -f "$1"',
    "json": 'nft -j list ruleset >"$1"; nft flush ruleset; nft -j -f "$1"',
    "iptables-nft": 'iptables-nft-save >"$1"; iptables-nft -F; iptables-nft -X; iptables-nft-restore <"$1"',
    # firewalld replaces its own table, and flushes those of iptables.
    "firewalld": f"nft 'delete table inet wall; {WALL}'; iptables-nft -t mangle -F",
}


@pytest.fixture
def firewall(lab):
    """Yields a check that the node still has it."""
    lab.node("nft", WALL)
    lab.node("iptables-nft", "-A", "INPUT", "-p", "tcp", "--dport", "7", "-j", "DROP")
    yield lambda: len(re.findall(r"dport [79] .*drop", lab.node("nft", "list", "ruleset").stdout)) == 2
    lab.node("nft", "delete table inet wall", check=False)
    lab.node("iptables-nft", "-F")


def test_the_firewall_can_be_saved_flushed_and_restored(lab, redirecting, firewall, report):
    hangup = redirecting(lab)
    shell, back = Shell(lab), {}
    with ExecLoop(lab) as loop:
        for tool, script in RELOADS.items():
            lab.node("sh", "-ec", script, "sh", lab.dir / "ruleset")
            assert firewall(), tool
            back[tool] = round(seconds_until(lambda: goes_through(hangup, "control", f"{NODE_IP}:10250")), 1)
        loop.go_on(2)
    assert shell.answers()
    report(f"seconds until hangup was back after a reload: {back}")


def test_a_ruleset_saved_under_another_hangup_steers_nothing_astray(lab, redirecting, firewall):
    earlier = redirecting(lab)
    saved = "flush ruleset\n" + lab.node("nft", "list", "ruleset").stdout
    earlier.kill()
    # Something else has taken the port that the saved rules name.
    with lab.inside("node"), socket.create_server(("0.0.0.0", earlier.port)):
        lab.node("nft", "-f", "-", input=saved)
        assert curl(lab, "control", f"{NODE_IP}:10250") == 0
    hangup = redirecting(lab)
    own = tables(lab)
    lab.node("nft", "-f", "-", input=saved)
    assert firewall() and exec_works(lab)
    eventually(lambda: tables(lab) == own and goes_through(hangup, "control", f"{NODE_IP}:10250"))


def test_a_dead_hangups_lease_steers_nothing_to_a_successor_that_is_not_ready(lab, redirecting):
    dead = redirecting(lab)
    dead.kill()
    # Draws out the second in which this can happen.
    lease = f"inet {tables(lab)[0][0]} lease"
    lab.node("nft", f"flush set {lease}; add element {lease} {{ 10250 timeout 1m }}")
    wrong = [f"--tls-cert={lab.pki}/admin.crt", f"--tls-key={lab.pki}/admin.key"]
    successor = Hangup(lab, "--redirect", *wrong, port=dead.port)
    try:
        eventually(lambda: "the redirect is off" in successor.log())
        assert exec_works(lab)
    finally:
        successor.kill()


@pytest.mark.parametrize("setting", ["net.ipv4.tcp_syncookies=2", "net.ipv4.conf.all.src_valid_mark=1"])
def test_every_exec_is_steered_with(setting, lab, redirecting):
    strict = [setting, "net.ipv4.conf.all.rp_filter=1"]
    before = lab.node("sysctl", *(each.partition("=")[0] for each in strict)).stdout.replace(" ", "").split()
    lab.node("sysctl", *strict)
    try:
        hangup = redirecting(lab)
        assert all(exec_works(lab, timeout=10) for _ in range(5)) and hangup.opened() == 5
        assert goes_through(hangup, "node", f"{NODE_IP}:10250")
    finally:
        lab.node("sysctl", *before)


def test_a_full_backlog_loses_no_connection(lab, redirecting):
    def cookies_sent():
        return int(lab.node("nstat", "-asz", "TcpExtSyncookiesSent").stdout.split()[2])

    before = lab.node("sysctl", "-n", "net.core.somaxconn").stdout.strip()
    lab.node("sysctl", "net.core.somaxconn=8")
    hangup = redirecting(lab)
    lab.node("sysctl", f"net.core.somaxconn={before}")
    # These handshakes never finish, so they stay in the backlog.
    unfinished = "tcp sport 20000-20099 tcp flags != syn drop"
    lab.control(
        "nft", f"table inet half {{ chain out {{ type filter hook output priority 0; {unfinished}; }}; }}"
    )
    try:
        with ExitStack() as stack:
            for port in range(20000, 20030):
                with lab.inside("control"):
                    stack.enter_context(socket.create_connection((NODE_IP, 10250), 10, ("", port)))
            sent = cookies_sent()
            assert all(exec_works(lab, timeout=10) for _ in range(3)) and hangup.opened() == 3
            assert cookies_sent() >= sent + 3, "the backlog was not full"
    finally:
        lab.control("nft", "delete table inet half")


@pytest.mark.full
def test_the_apiserver_gives_up_on_a_hung_hangup(lab, redirecting, report):
    """Its HTTP/2 connection sends a PING after 30 s of silence, and waits 15 s for the answer."""
    hangup = redirecting(lab)
    assert lab.kubectl("logs", "box").returncode == 0

    def works():
        return lab.kubectl("logs", "box", "--request-timeout=1s", check=False).returncode == 0

    hangup.signal("STOP")
    logs = seconds_until(works)
    assert Http1(apiserver(lab).connect(lab)).request("/healthz")[0] == 200
    report(f"after SIGSTOP, kubectl logs worked again in {logs:.1f} s")


@pytest.mark.full
def test_the_last_release_hands_over(lab, redirecting, report):
    if not (released := os.environ.get("HANGUP_RELEASED_BIN")):
        pytest.skip("HANGUP_RELEASED_BIN does not name a build of the last release")
    old = redirecting(lab, binary=Path(released))
    shell = Shell(lab)
    with ExecLoop(lab) as loop:
        loop.go_on(10)
        new = redirecting(lab, port=old.port, env={"HANGUP_ADMIN_SOCKET": str(old.admin_socket)})
        old.signal("TERM")
        loop.go_on(20)
    assert shell.answers() and not loop.failures
    assert old.log().count('"event":"open"') + new.opened() == loop.passed + 1, "an exec went round hangup"
    assert [each["process_draining"] for each in sessions(lab, "--admin-socket", old.admin_socket)] == [True]
    assert shell.finish() == 0
    eventually(lambda: not old.running())
    assert goes_through(new, "control", f"{NODE_IP}:10250")
    report(f"handover from the last release: 0 of {loop.passed} execs failed or went round hangup")


def test_an_upgrade_fails_no_exec_and_keeps_a_long_session(lab, redirecting, scale, report):
    first = current = redirecting(lab)
    shell, upgrades, counted = Shell(lab), scale(3, 20), 0
    same = {"port": first.port, "env": {"HANGUP_ADMIN_SOCKET": str(first.admin_socket)}}
    with ExecLoop(lab) as loop:
        for _ in range(upgrades):
            loop.go_on(4)
            old, current = current, redirecting(lab, **same)
            old.signal("TERM")
            eventually(lambda old=old: old is first or not old.running())
            counted += 0 if old is first else old.log().count('"event":"open"')
        loop.go_on(4)
    assert shell.answers() and not loop.failures
    assert counted + first.opened() + current.opened() == loop.passed + 1, "an exec went round hangup"
    listed = eventually(
        lambda: sessions(lab, "--admin-socket", first.admin_socket), lambda all: len(all) == 1
    )
    assert listed[0]["process_draining"] and "the redirect is off" not in first.log()
    assert shell.finish() == 0
    eventually(lambda: not first.running())
    report(f"{upgrades} upgrades: 0 of {loop.passed} execs failed or went round hangup")


def test_a_stop_fails_no_exec_and_ends_a_long_session_with_a_reason(lab, redirecting):
    hangup = redirecting(lab, "--drain-timeout=3s")
    shell = Shell(lab)
    with ExecLoop(lab) as loop:
        loop.go_on(4)
        hangup.signal("TERM")
        status, message = shell.failure()
        loop.go_on(4)
    assert status == 255 and "hangup: the proxy on this node is shutting down" in message
    assert not loop.failures


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_execs_work_again_after(signal, lab, redirecting, report):
    hangup, began = redirecting(lab), {}

    def keep_starting_execs(until):
        """An open loop: one that waited for each exec would hang with the first that hangup had taken."""
        for kubectl in KUBECTLS * 60:
            began[kubectl.exec(lab, "box", "echo hi")] = time.monotonic()
            time.sleep(0.25)
            if until():
                return
        pytest.fail(f"execs do not work: {list(began)}")

    def recovered():
        return [at - signalled for run, at in began.items() if at > signalled and run.process.poll() == 0]

    keep_starting_execs(lambda: hangup.opened() >= 4)
    hangup.signal(signal)
    signalled = time.monotonic()
    keep_starting_execs(lambda: len(recovered()) >= 8)
    report(f"after SIG{signal}, the first exec to work began {min(recovered()):.1f} s later")
    if signal == "KILL":
        redirecting(lab)
        assert [len(names) for names in tables(lab)] == [1, 1], "the next hangup removes what a dead one left"
    else:
        hangup.signal("CONT")
        eventually(lambda: goes_through(hangup, "control", f"{NODE_IP}:10250"))
    assert all(run.finish() != 0 or run.out == b"hi\n" for run in began), "a cut exec looked successful"


def test_out_of_fds_it_keeps_its_sessions_and_steps_aside(lab, redirecting):
    hangup = redirecting(lab)
    shell, process = Shell(lab), f"--pid={lab.pid(hangup.name)}"
    lab.node("prlimit", process, "--nofile=3:")
    eventually(lambda: "the redirect is off" in hangup.log())
    assert exec_works(lab) and shell.answers()
    lab.node("prlimit", process, "--nofile=1024:")
    hangup.wait_until_ready()
    assert goes_through(hangup, "control", f"{NODE_IP}:10250")


def test_a_kubelet_on_loopback_is_reached_only_where_hangup_is_told_to_listen(new_lab, serve, redirecting):
    lab = new_lab(LAB_KUBELET_ADDRESS="127.0.0.1")
    hangup = redirecting(lab)
    assert goes_through(hangup, "node", "127.0.0.1:10250")
    assert curl(lab, "control", f"{NODE_IP}:10250") == curl(lab, "node", "[::1]:10250") == REFUSED
    hangup.kill()

    old = serve(lab, f"--listen={NODE_IP}:10250", redirect=False)
    with ExecLoop(lab) as loop:
        loop.go_on(4)
        same = {"HANGUP_ADMIN_SOCKET": str(old.admin_socket)}
        new = serve(lab, f"--listen={NODE_IP}:10250", redirect=False, env=same)
        lab.kill(old.name, "TERM")
        loop.go_on(4)
    assert new.opened() > 0 and not loop.failures
