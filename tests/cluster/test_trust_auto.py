"""`serve --auto-trust` on a stock kubeadm worker, with the capabilities of its pod."""

import json
import os
import random
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from ipaddress import ip_address

import pytest
from cryptography import x509

import test_identity as identity
from support import direct, eventually
from support.auto import AS_IN_THE_POD, BLOCK_BYTES, CA_FILE, Auto, ca_file, doctor, our_cas
from support.direct import Caller
from support.hangup import BINARY
from support.lab import CONTROL_IP
from support.ops import ExecLoop, Shell, exec_works, restart_kubelet
from support.pki import CA, LEAF, PEM, SERVER_AUTH, issue

PKI = "/etc/kubernetes/pki"
UNLOADABLE = "error loading CA bundle"


@pytest.fixture(scope="module")
def shared_lab(kubeadm_lab):
    return kubeadm_lab


@pytest.fixture
def stock(lab):
    return (lab.pki / "ca.crt").read_bytes()


@pytest.fixture
def auto(lab, stock):
    """Starts one. After each test the node must be as it was."""
    started = []

    def start(*flags, **options):
        started.append(Auto(lab, *flags, **options))
        return started[-1]

    yield start
    lab.end_children()
    for hangup in started:
        if hangup.running():
            hangup.stop()
        print(f"--- the end of {hangup.name}'s log\n{hangup.log()[-3000:]}")
        assert "panicked" not in hangup.log()
    left = ca_file(lab).read_bytes(), os.listdir(ca_file(lab).parent)
    ca_file(lab).write_bytes(stock)
    assert left == (stock, ["ca.crt"])


def protects(lab, hangup):
    before = hangup.opened()
    return exec_works(lab) and hangup.opened() == before + 1


def status(lab):
    return json.loads(lab.node(BINARY, "status", "-o", "json").stdout)


def kubelet_status(lab, caller):
    with caller.connect(lab) as stream:
        return direct.Http1(stream).request("/healthz")[0]


@contextmanager
def outages(lab):
    """Asks the node's port as the apiserver, every 20 ms. Yields the length of each run of failures."""
    lengths, stop = [], threading.Event()

    def watch():
        since = None
        while not stop.wait(0.02) or since:
            asked = time.monotonic()
            try:
                good = kubelet_status(lab, direct.apiserver(lab)) == 200
            except OSError:
                good = False
            if not good:
                since = since or asked
            if since and (good or asked > since + 20):
                lengths.append(asked - since)
                since = None

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield lengths
    finally:
        stop.set()
        thread.join()


def test_a_stock_worker_is_protected_and_keeps_no_trace(lab, auto, stock, report):
    before, shell = ca_file(lab).stat(), Shell(lab)
    hangup = auto("--redirect", "--observe")
    report(f"auto-trust: ready {hangup.seconds_until_ready():.1f} s after its start")
    assert protects(lab, hangup) and shell.answers()
    assert len(our_cas(lab)) == 1 and ca_file(lab).read_bytes().startswith(stock)
    assert not lab.path("node", "/var/lib/hangup").exists()
    assert hangup.get("/rolloutz") == (200, "ok\n") and status(lab)["protected"]
    assert hangup.metrics()("hangup_observing") == 1 and "--observe is on" in hangup.log()
    assert doctor(lab) == {}
    # Root with the same capabilities may look into an ordinary process, and not into this one.
    lab.spawn("node", "ordinary", *AS_IN_THE_POD, "sleep", "30")
    for name, allowed in (("ordinary", True), (hangup.name, False)):
        look = lab.node(*AS_IN_THE_POD, "readlink", f"/proc/{lab.pid(name)}/exe", check=False)
        assert (look.returncode == 0) == allowed

    hangup.stop()
    after = ca_file(lab).stat()
    assert (after.st_ino, after.st_mode, after.st_uid) == (before.st_ino, before.st_mode, before.st_uid)
    assert exec_works(lab) and shell.answers()


@pytest.mark.full
def test_the_identity_tests(lab, auto, tmp_path, scale, report):
    hangup, callers = auto(), identity.make_callers(lab, tmp_path, anonymous=401)
    hangup.wait_until_ready()

    def serve(*_, **__):
        return hangup

    identity.assert_same_answers(lab, hangup, callers)
    identity.test_identities_do_not_mix_over_warm_pools(lab, serve, callers, scale)
    identity.test_the_one_known_difference_is_that_weak_rsa_keys_are_refused(lab, serve, tmp_path)
    identity.test_a_token_in_a_websocket_subprotocol(lab, serve, callers)
    identity.test_a_certificate_that_expires_while_its_connection_is_warm(lab, serve, tmp_path)
    report(f"auto-trust: {len(callers)} callers on 4 transports get the kubelet's answer")


def test_protection_returns_when_the_file_is_replaced(lab, auto, stock, scale, tmp_path, report):
    def by_rename(text):
        (draft := ca_file(lab).with_name("draft")).write_bytes(text)
        draft.rename(ca_file(lab))

    hangup, choose, returns = auto("--redirect"), random.Random(1), []
    hangup.wait_until_ready()
    shell = Shell(lab)
    with outages(lab) as lengths:
        for replace in [by_rename, ca_file(lab).write_bytes] * scale(1, 15):
            time.sleep(choose.random())
            start = time.monotonic()
            replace(stock)
            eventually(lambda: our_cas(lab) and protects(lab, hangup), within=10, what="protection")
            returns.append(time.monotonic() - start)
    assert not lengths and shell.answers()
    report(
        f"auto-trust: the file replaced {len(returns)} times; an exec was through hangup within "
        f"{max(returns):.1f} s, and no request failed"
    )

    # A rotation: the next CA is added after our block, and stays when the block goes.
    next_ca = issue(None, "CN=next", [CA])
    next_pem = next_ca.chain[0].public_bytes(PEM)
    admin = Caller(issue(next_ca, "CN=next,O=system:masters").save(tmp_path / "admin"))
    assert kubelet_status(lab, admin) == 401
    with ca_file(lab).open("ab") as file:
        file.write(next_pem)
    eventually(lambda: kubelet_status(lab, admin) == 200, within=10)
    shell.finish()
    hangup.stop()
    assert ca_file(lab).read_bytes() == stock + next_pem
    assert kubelet_status(lab, admin) == 200
    ca_file(lab).write_bytes(stock)
    eventually(lambda: kubelet_status(lab, admin) == 401, within=10)


def test_overlapping_upgrades_fail_no_exec_and_pile_up_nothing(lab, auto, stock, scale, report):
    old, upgrades = auto("--redirect"), scale(2, 20)
    old.wait_until_ready()
    with ExecLoop(lab) as loop:
        for _ in range(upgrades):
            new = auto("--redirect")
            eventually(lambda new=new: "the redirect is on" in new.log())
            assert len(our_cas(lab)) == 2 and ca_file(lab).stat().st_size == len(stock) + 2 * BLOCK_BYTES
            old.stop()
            assert len(our_cas(lab)) == 1
            loop.go_on(2)
            old = new
    assert not loop.failures
    report(f"auto-trust: {upgrades} overlapping upgrades, 0 of {loop.passed} execs failed")


def test_kills_at_random_moments_leave_a_file_that_loads(lab, auto, stock, scale, report):
    """Half of them fall around the moment at which the file is first seen to change."""
    choose, kills, states = random.Random(1), scale(10, 200), set()
    logged = len(lab.log("kubelet"))
    host = int((lab.dir / "node.pid").read_text())
    command = ["nsenter", "-t", host, "--mount", "--pid", *AS_IN_THE_POD, BINARY, "serve", "--auto-trust"]
    for number in range(kills):
        before = ca_file(lab).read_bytes()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = lab.popen(*command, "--redirect", host="node", process_group=0, **quiet)
        if number % 2:
            time.sleep(choose.uniform(0, 0.4))
        else:
            deadline = time.monotonic() + 30
            while ca_file(lab).read_bytes() == before:
                assert child.poll() is None and time.monotonic() < deadline
            time.sleep(choose.uniform(0, 0.004))
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        eventually(lambda: "hangup-ca-" not in lab.path("node", "/proc/1/net/unix").read_text())
        text = ca_file(lab).read_bytes()
        assert text.startswith(stock) and len(text) <= len(stock) + BLOCK_BYTES and len(our_cas(lab)) <= 1
        ssl.create_default_context(cafile=ca_file(lab))
        assert kubelet_status(lab, direct.apiserver(lab)) == 200
        states.add((len(text) - len(stock), text.count(b"\n#----")))
    assert UNLOADABLE not in lab.log("kubelet")[logged:]
    hangup = auto("--redirect")
    hangup.wait_until_ready()
    assert len(our_cas(lab)) == 1 and protects(lab, hangup)
    hangup.kill()
    assert "has ended" in doctor(lab)["trust"]["detail"]
    auto().wait_until_ready()
    report(f"auto-trust: {kills} SIGKILLs left (bytes added, boundaries spoiled) in {sorted(states)}")


@pytest.mark.full
def test_a_kubelet_starts_from_a_half_written_block_and_is_protected_again(lab, auto, stock):
    hangup = auto("--redirect")
    hangup.wait_until_ready()
    block = ca_file(lab).read_bytes()[len(stock) :]
    hangup.stop()
    # What the kubelet says of a file that it cannot load, and so never said in the test of kills.
    logged = len(lab.log("kubelet"))
    ca_file(lab).write_bytes(stock[:200])
    eventually(lambda: UNLOADABLE in lab.log("kubelet")[logged:], within=10)
    half = block.replace(b"\n-----BEGIN", b"\n#----BEGIN")
    for leftover in (half, half[:500]):
        ca_file(lab).write_bytes(stock + leftover)
        restart_kubelet(lab)
        eventually(lambda: exec_works(lab))
    hangup = auto("--redirect")
    hangup.wait_until_ready()
    restart_kubelet(lab)
    eventually(lambda: protects(lab, hangup), within=15)
    assert ca_file(lab).stat().st_size == len(stock) + BLOCK_BYTES


def test_a_full_disk_adds_nothing_and_does_not_keep_the_block(lab, auto, stock):
    """The file ends just short of a page, so the disk takes a part of the block."""
    padded = stock.ljust(4000, b"\n")
    # In a mount namespace of its own, so that the kubelet keeps its watch on the real file.
    script = f'mount -t tmpfs -o size=8k tmpfs {PKI} && cp "$0" {CA_FILE} && echo >{PKI}/filler && exec "$@"'
    (source := lab.dir / "padded.crt").write_bytes(padded)
    hangup = auto("--redirect", prefix=("unshare", "--mount", "sh", "-c", script, source))
    eventually(lambda: "No space left" in hangup.probe("/rolloutz")[1])
    folder = lab.proc(hangup.name) / "root" / PKI[1:]
    eventually(lambda: (folder / "ca.crt").read_bytes() == padded)
    assert hangup.get("/rolloutz")[0] == 503 and exec_works(lab) and hangup.opened() == 0

    (folder / "filler").unlink()
    eventually(lambda: b"\n-----BEGIN" in (folder / "ca.crt").read_bytes())
    with open(folder / "ca.crt", "rb") as file:
        with pytest.raises(OSError, match="No space left"):
            (folder / "filler").write_text("x")
        hangup.stop()
        assert file.read() == padded


@contextmanager
def key_beside_the_file(lab):
    (key := ca_file(lab).with_name("ca.key")).write_bytes((lab.pki / "ca.key").read_bytes())
    try:
        yield "ca.key"
    finally:
        key.unlink()


@contextmanager
def apiserver_that_names_it(lab):
    """A real one, which waits for an etcd that accepts and says nothing."""
    with lab.inside("node"), socket.create_server(("127.0.0.1", 2379)):
        key = lab.pki / "sa.key"
        flags = [
            f"--client-ca-file={CA_FILE}",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
        ]
        flags += [f"--service-account-{name}={key}" for name in ("key-file", "signing-key-file")]
        flags += [
            "--service-account-issuer=lab",
            "--advertise-address=10.250.0.2",
            f"--cert-dir={lab.dir}/more",
        ]
        lab.spawn("node", "local-apiserver", "kube-apiserver", *flags)
        try:
            yield "an apiserver is running"
        finally:
            lab.kill("local-apiserver")


@contextmanager
def apiservers_manifest(lab):
    (manifest := lab.path("node", "/etc/kubernetes/manifests/kube-apiserver.yaml")).write_text("")
    try:
        yield "manifest"
    finally:
        manifest.unlink()


@pytest.mark.parametrize(
    "sign",
    [
        key_beside_the_file,
        pytest.param(apiserver_that_names_it, marks=pytest.mark.full),
        pytest.param(apiservers_manifest, marks=pytest.mark.full),
    ],
)
def test_a_control_plane_is_refused_from_the_start_and_later(lab, auto, stock, sign, report):
    untouched = ca_file(lab).stat().st_mtime_ns
    with sign(lab) as words:
        hangup = auto("--redirect", f"--auto-trust-file={CA_FILE}")
        eventually(lambda: words in hangup.probe("/rolloutz")[1])
        assert [hangup.get(path)[0] for path in ("/rolloutz", "/healthz", "/readyz")] == [200, 200, 503]
        assert hangup.metrics().by("hangup_auto_trust_refused", "cause") == {"control_plane": 1}
        assert words in status(lab)["why_not"] and words in doctor(lab)["trust"]["detail"]
        assert exec_works(lab) and hangup.opened() == 0
        assert ca_file(lab).stat().st_mtime_ns == untouched

    hangup.wait_until_ready()
    assert hangup.metrics()("hangup_auto_trust_refused") == 0
    shell = Shell(lab)
    with outages(lab) as lengths, sign(lab):
        start = time.monotonic()
        eventually(lambda: ca_file(lab).read_bytes() == stock, within=10, what="the withdrawal")
        report(f"auto-trust: withdrawn {time.monotonic() - start:.1f} s after {sign.__name__}")
        assert exec_works(lab) and shell.answers() and hangup.opened() == 1
    assert not lengths


def test_the_apiserver_refuses_what_the_ca_signs(lab, auto):
    """With the lab's apiserver as its upstream, hangup shows that a certificate from its CA."""
    serving = [f"--tls-cert={lab.pki}/apiserver.crt", f"--tls-key={lab.pki}/apiserver.key"]
    hangup, admin = auto(f"--upstream={CONTROL_IP}:6443", *serving), Caller(lab.pki / "admin")
    eventually(lambda: "does not trust" in hangup.probe("/readyz")[1])
    routes = [admin.connect(lab, 6443, host=CONTROL_IP), admin.connect(lab, hangup.port)]
    assert [direct.Http1(route).request("/api/v1/nodes")[0] for route in routes] == [200, 401]
    assert "signed by unknown authority" in lab.log("apiserver")


def test_go_and_openssl_refuse_it_as_a_servers_ca(lab, auto, tmp_path):
    """The key cannot be had, so twins with the CA's extensions sign instead. `cargo test` covers rustls."""
    auto().wait_until_ready()
    extensions = {type(each.value): each.value for each in our_cas(lab)[0].extensions}
    usage, names = x509.ExtendedKeyUsage, x509.NameConstraints
    addresses = [x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))]

    def accepted(without, name):
        kept = [
            value for kind, value in extensions.items() if kind not in (*without, x509.SubjectKeyIdentifier)
        ]
        twin = issue(None, "CN=twin", [], critical=kept)
        stem = issue(twin, "CN=a server", [LEAF, SERVER_AUTH, x509.SubjectAlternativeName([name])])
        ca, stem = twin.save(tmp_path / "ca"), stem.save(tmp_path / "server")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{stem}.crt", f"{stem}.key")
        with lab.inside("control"), socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(30)
            url = f"https://127.0.0.1:{listener.getsockname()[1]}"
            trust = [f"--certificate-authority={ca}.crt", f"--tls-server-name={name.value}"]
            kubectl = lab.start_kubectl("get", "--raw=/", f"--server={url}", *trust)
            try:
                context.wrap_socket(listener.accept()[0], server_side=True).close()
                go = True
            except ssl.SSLError:
                go = False
                assert b"x509: " in kubectl.communicate()[1]
            kubectl.kill()
        verify = ["openssl", "verify", "-purpose", "sslserver", "-CAfile", f"{ca}.crt", f"{stem}.crt"]
        return go, subprocess.run(verify, capture_output=True).returncode == 0

    for name in addresses:
        for without in ([], [usage], [names]):
            assert accepted(without, name) == (False, False), (name, without)
        assert accepted([usage, names], name) == (True, True)
