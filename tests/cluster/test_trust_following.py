"""hangup follows what the running kubelet accepts: its TLS settings, and the CAs that it trusts."""

import socket
import ssl
import time

import pytest

from support import direct, eventually
from support.direct import KUBELET_PORT
from support.lab import NODE_IP
from support.ops import Shell, exec_works

SUITES = [f"ECDHE-ECDSA-{name}" for name in ("AES128-GCM-SHA256", "AES256-GCM-SHA384", "CHACHA20-POLY1305")]
TLS13 = "TLS 1.3"


@pytest.fixture(scope="module")
def shared_lab(own_lab):
    return own_lab


def accepted(lab, port):
    """The TLS 1.2 suites with which a handshake succeeds, and TLS 1.3."""

    def works(suite):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if suite == TLS13:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        else:
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            context.set_ciphers(suite)
        with lab.inside("control"), socket.create_connection((NODE_IP, port), timeout=60) as plain:
            try:
                context.wrap_socket(plain).close()
            except (ssl.SSLError, ConnectionError):
                return False
        return True

    return list(filter(works, [*SUITES, TLS13]))


def test_a_ca_that_leaves_the_kubelets_bundle_turns_the_redirect_off(lab, serve):
    bundle = lab.pki / "kubelet-client-cas.crt"
    both = bundle.read_text()
    hangup = serve(lab, "--redirect", redirect=False)
    lab.drop_connections()
    shell = Shell(lab)
    pooled = direct.Http1(direct.apiserver(lab).connect(lab))
    assert pooled.request("/healthz")[0] == 200
    try:
        bundle.write_text((lab.pki / "ca.crt").read_text())
        eventually(lambda: exec_works(lab) and hangup.get("/readyz")[0] == 503, within=15, what="a way round")
        assert "does not trust" in hangup.get("/readyz")[1]
        assert hangup.get("/rolloutz")[0] == 503
        assert exec_works(lab) and shell.answers()
        # Left open, this connection would get a 401 for ever.
        pooled.stream.settimeout(15)
        assert pooled.stream.recv(1) == b""
    finally:
        bundle.write_text(both)
    hangup.wait_until_ready()
    before = hangup.opened()
    assert exec_works(lab) and hangup.opened() == before + 1


def test_callers_whom_the_kubelet_refuses_do_not_turn_it_off(lab, serve):
    hangup = serve(lab, "--redirect", redirect=False)
    callers = [direct.Caller(), direct.Caller(lab.pki / "kubelet-serving"), direct.Caller(token="bad")]
    # For long enough that hangup checks the kubelet again.
    for caller in callers * 5:
        assert direct.Http1(caller.connect(lab)).request("/healthz", caller.headers)[0] == 401
        assert hangup.get("/readyz")[0] == 200
        time.sleep(0.15)
    assert "the redirect is off" not in hangup.log()


def test_the_flags_narrow_the_offer(lab, serve):
    suites = "--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305"
    for flag, expected in {"--tls-min-version=VersionTLS13": [TLS13], suites: [SUITES[2], TLS13]}.items():
        assert accepted(lab, serve(lab, flag, redirect=False).port) == expected


def test_a_hardened_kubelet_stays_hardened(lab, serve):
    config = lab.dir / "kubelet.yaml"
    stock = config.read_text()
    hangup = serve(lab, redirect=False)
    assert accepted(lab, hangup.port) == accepted(lab, KUBELET_PORT) == [*SUITES, TLS13]
    for setting, expected in {
        "tlsCipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]": [SUITES[0], TLS13],
        "tlsMinVersion: VersionTLS13": [TLS13],
    }.items():
        config.write_text(f"{stock}{setting}\n")
        lab.kill("kubelet", "TERM")
        eventually(lambda: hangup.get("/readyz")[0] == 503)
        lab.start("kubelet")
        hangup.wait_until_ready()
        assert accepted(lab, hangup.port) == accepted(lab, KUBELET_PORT) == expected
    assert accepted(lab, serve(lab, redirect=False).port) == [TLS13]
