"""Every caller gets the answer through hangup that the kubelet gives it directly."""

import base64
import datetime
import random
import ssl
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from support import concurrently, direct, pki
from support.clients import KUBECTLS
from support.direct import KUBELET_PORT, Caller
from support.pki import ANY_USAGE, CA, CLIENT_AUTH, HOUR, LEAF, SERVER_AUTH, Identity, issue, key_usage

ALLOWED = "CN=stream-proxy"
TRANSPORTS = ["http/1.1", "h2", "spdy", "websocket"]


def certificates(ca):
    """Name: (the status that the kubelet is known to give, the certificate)."""
    intermediate = issue(ca, "CN=intermediate", [CA, key_usage("key_cert_sign")])
    last_in_line = issue(ca, "CN=last", [x509.BasicConstraints(ca=True, path_length=0)])
    only_example_org = x509.NameConstraints([x509.DNSName("example.org")], None)
    constrained = issue(ca, "CN=constrained", [CA], critical=[only_example_org])
    unknown = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.4.1.32473.1"), b"\x05\x00")

    def named(host):
        return [LEAF, CLIENT_AUTH, x509.SubjectAlternativeName([x509.DNSName(host)])]

    def under(*extensions, **options):
        return issue(issue(ca, "CN=middle", extensions, **options), ALLOWED)

    return {
        "allowed": (200, issue(ca, ALLOWED)),
        "unauthorised": (403, issue(ca, "CN=nobody")),
        "a name that is not ASCII": (403, issue(ca, "CN=Zoë 名")),
        "the middle of several groups is allowed": (200, issue(ca, "CN=u,O=a,O=system:masters,O=z")),
        "groups in one RDN": (200, issue(ca, "CN=u,O=a+O=system:masters")),
        "several groups, none allowed": (403, issue(ca, "CN=u,O=a,O=b,OU=system:masters")),
        "two names, the allowed one last": (200, issue(ca, f"{ALLOWED},CN=nobody")),
        "two names, the allowed one first": (403, issue(ca, f"CN=nobody,{ALLOWED}")),
        "RSA 2048": (200, issue(ca, ALLOWED, key=rsa.generate_private_key(65537, 2048))),
        "P-384": (200, issue(ca, ALLOWED, key=ec.generate_private_key(ec.SECP384R1()))),
        "P-521": (200, issue(ca, ALLOWED, key=ec.generate_private_key(ec.SECP521R1()))),
        "Ed25519": (200, issue(ca, ALLOWED, key=ed25519.Ed25519PrivateKey.generate())),
        "no extensions": (200, issue(ca, ALLOWED, [])),
        "CA:TRUE": (200, issue(ca, ALLOWED, [CA, CLIENT_AUTH])),
        "any usage": (200, issue(ca, ALLOWED, [LEAF, ANY_USAGE])),
        "key usage without signatures": (200, issue(ca, ALLOWED, [CLIENT_AUTH, key_usage("key_agreement")])),
        "server usage only": (401, issue(ca, ALLOWED, [LEAF, SERVER_AUTH])),
        "an unknown extension": (200, issue(ca, ALLOWED, [LEAF, unknown])),
        "an unknown critical extension": (401, issue(ca, ALLOWED, critical=[unknown])),
        "expired": (401, issue(ca, ALLOWED, valid=(-HOUR, -60))),
        "not valid yet": (401, issue(ca, ALLOWED, valid=(HOUR, 2 * HOUR))),
        "self-signed": (401, issue(None, ALLOWED)),
        "a foreign CA": (401, issue(issue(None, "CN=other", [CA]), ALLOWED)),
        "a foreign CA with our CA's name": (401, issue(issue(None, "CN=lab-ca", [CA]), ALLOWED)),
        "the CA itself": (403, ca),
        "an intermediate": (200, issue(intermediate, ALLOWED)),
        "two intermediates": (200, issue(issue(intermediate, "CN=second", [CA]), ALLOWED)),
        "an intermediate that is not sent": (401, issue(intermediate, ALLOWED).alone()),
        "an expired intermediate": (401, under(CA, valid=(-HOUR, -60))),
        "an intermediate for servers": (401, under(CA, SERVER_AUTH)),
        "an intermediate that may not sign": (401, under(CA, key_usage("digital_signature"))),
        "signed by a leaf": (401, under(LEAF, CLIENT_AUTH)),
        "signed by a leaf with no extensions": (401, under()),
        "past the path length": (401, issue(issue(last_in_line, "CN=deeper", [CA]), ALLOWED)),
        "inside name constraints": (200, issue(constrained, ALLOWED, named("a.example.org"))),
        "outside name constraints": (401, issue(constrained, ALLOWED, named("example.com"))),
    }


def service_account_token(lab, name, role=None):
    lab.kubectl("create", "serviceaccount", name, check=False)
    if role:
        binding = [f"--clusterrole={role}", f"--serviceaccount=default:{name}"]
        lab.kubectl("create", "clusterrolebinding", name, *binding, check=False)
    return lab.kubectl("create", "token", name).stdout.strip()


def make_callers(lab, folder, anonymous):
    """Name: (status, caller). `anonymous` is the status of a caller that shows nothing."""
    ca = Identity.load(lab.pki / "ca")
    shapes = certificates(ca) | {"no name": (anonymous, issue(ca, "O=system:masters"))}
    stems = {
        name: (status, it.save(folder / str(n))) for n, (name, (status, it)) in enumerate(shapes.items())
    }
    v1 = pki.issue_with_openssl(lab.pki / "ca", "/CN=stream-proxy", folder / "v1")
    assert Identity.load(v1).chain[0].version == x509.Version.v1
    stems |= {
        "version 1": (200, v1),
        "version 1, unauthorised": (
            403,
            pki.issue_with_openssl(lab.pki / "ca", "/CN=nobody", folder / "v1n"),
        ),
        "signed by a version 1 leaf": (401, issue(Identity.load(v1), ALLOWED).save(folder / "under-v1")),
        "SHA-1": (401, pki.issue_with_openssl(lab.pki / "ca", "/CN=stream-proxy", folder / "sha1", "-sha1")),
        "the node's own": (403, lab.pki / "kubelet"),
    }
    callers = {name: (status, Caller(stem)) for name, (status, stem) in stems.items()}
    for name in ("allowed", "RSA 2048", "P-384", "Ed25519", "version 1", "expired"):
        callers[f"{name}, TLS 1.2"] = (stems[name][0], Caller(stems[name][1], tls=ssl.TLSVersion.TLSv1_2))

    tokens = {
        "a good token": (200, service_account_token(lab, "reader", "system:kubelet-api-admin")),
        "an unauthorised token": (403, service_account_token(lab, "stranger")),
        "a bad token": (401, "not-a-token"),
    }
    callers["anonymous"] = (anonymous, Caller())
    for token_name, (token_status, token) in tokens.items():
        callers[token_name] = (token_status, Caller(token=token))
        for name in ("allowed", "unauthorised", "expired", "a foreign CA", "no name"):
            status = stems[name][0] if name in ("allowed", "unauthorised") else token_status
            callers[f"{name} with {token_name}"] = (status, Caller(stems[name][1], token))
    return callers


@pytest.fixture(scope="module")
def callers(shared_lab, tmp_path_factory):
    return make_callers(shared_lab, tmp_path_factory.mktemp("pki"), anonymous=401)


def connect(lab, caller, port, transport):
    if transport == "h2":
        return direct.Http2(caller.connect(lab, port, "h2"))
    return direct.Http1(caller.connect(lab, port))


def ask(lab, caller, port, transport):
    """The status and the body, which names the user in a refusal. An upgrade's 101 reads as 200."""
    upgrades = {"spdy": direct.spdy_upgrade("portforward.k8s.io"), "websocket": direct.websocket_upgrade()}
    try:
        connection = connect(lab, caller, port, transport)
        with connection.stream:
            if transport not in upgrades:
                return connection.request("/healthz", caller.headers)
            path = "/portForward/default/box?port=9"
            status, body = connection.request(path, [*upgrades[transport], *caller.headers])
            return (200, b"upgraded") if status == 101 else (status, body)
    except (ssl.SSLError, ConnectionError) as error:
        return None, str(error).encode()


def assert_same_answers(lab, hangup, callers):
    def compare(case):
        name, transport = case
        status, caller = callers[name]
        kubelet, ours = (ask(lab, caller, port, transport) for port in (KUBELET_PORT, hangup.port))
        if kubelet[0] != status:
            return f"{name} on {transport}: expected {status} of the kubelet itself, got {kubelet}"
        return ours != kubelet and f"{name} on {transport}: the kubelet says {kubelet}, hangup {ours}"

    cases = [(name, transport) for name in callers for transport in TRANSPORTS]
    differences = list(filter(None, concurrently(compare, cases, at_once=4)))
    assert not differences, "\n".join(differences)


def test_every_caller_gets_the_kubelets_answer(lab, serve, callers, report):
    assert_same_answers(lab, serve(lab, redirect=False), callers)
    report(f"identity: {len(callers)} callers on {len(TRANSPORTS)} transports get the kubelet's answer")


def test_identities_do_not_mix_over_warm_pools(lab, serve, callers, scale):
    """Connections stay open, and each request picks a token afresh."""
    hangup = serve(lab, redirect=False)
    tokens = [
        "",
        *(callers[name][1].token for name in ("a good token", "an unauthorised token", "a bad token")),
    ]
    names = ["anonymous", "allowed", "unauthorised", "the node's own", "expired", "a foreign CA", "no name"]
    stems = [callers[name][1].certificate for name in names]
    expected = {
        (stem, token): ask(lab, Caller(stem, token), KUBELET_PORT, "http/1.1")
        for stem in stems
        for token in tokens
    }

    def interleave(seed):
        choose = random.Random(seed).choice
        warm = [
            (stem, connect(lab, Caller(stem), hangup.port, way)) for stem in stems for way in TRANSPORTS[:2]
        ]
        for _ in range(scale(150, 2000)):
            (stem, connection), token = choose(warm), choose(tokens)
            assert connection.request("/healthz", Caller(stem, token).headers) == expected[stem, token]
            if choose(range(10)) == 0:
                upgrade = ask(lab, Caller(stem, token), hangup.port, choose(TRANSPORTS[2:]))
                assert upgrade[0] == expected[stem, token][0]
        for _, connection in warm:
            connection.stream.close()

    concurrently(interleave, range(4))


def test_the_one_known_difference_is_that_weak_rsa_keys_are_refused(lab, serve, tmp_path):
    hangup = serve(lab, redirect=False)
    weak = issue(Identity.load(lab.pki / "ca"), ALLOWED, key=rsa.generate_private_key(65537, 1024))
    caller = Caller(weak.save(tmp_path / "weak"))
    assert [ask(lab, caller, port, "http/1.1")[0] for port in (KUBELET_PORT, hangup.port)] == [200, None]


def test_a_token_in_a_websocket_subprotocol(lab, serve, callers):
    hangup = serve(lab, redirect=False)
    for name, status in {"a good token": 101, "an unauthorised token": 403, "a bad token": 401}.items():
        token = base64.urlsafe_b64encode(callers[name][1].token.encode()).decode().rstrip("=")
        headers = direct.websocket_upgrade(
            f"base64url.bearer.authorization.k8s.io.{token}, v4.channel.k8s.io"
        )
        for port in (KUBELET_PORT, hangup.port):
            with Caller().connect(lab, port) as stream:
                assert direct.Http1(stream).request(direct.exec_path("box", "true"), headers)[0] == status
        assert token not in hangup.log()


def test_a_certificate_that_expires_while_its_connection_is_warm(lab, serve, tmp_path):
    hangup = serve(lab, redirect=False)
    ca = Identity.load(lab.pki / "ca")
    lasting = issue(ca, ALLOWED).save(tmp_path / "lasting")
    brief = issue(ca, ALLOWED, valid=(-HOUR, 8))
    brief_intermediate = issue(issue(ca, "CN=middle", [CA], valid=(-HOUR, 8)), ALLOWED)
    stems = [lasting, brief.save(tmp_path / "brief"), brief_intermediate.save(tmp_path / "chain"), lasting]
    ways = [(port, way) for port in (KUBELET_PORT, hangup.port) for way in TRANSPORTS[:2]]
    rows = [[connect(lab, Caller(stem), *way) for stem in stems] for way in ways]

    def statuses():
        return [[connection.request("/healthz")[0] for connection in row] for row in rows]

    assert statuses() == [[200, 200, 200, 200]] * len(ways)
    left = brief_intermediate.chain[1].not_valid_after_utc - datetime.datetime.now(datetime.UTC)
    time.sleep(max(0, left.total_seconds()) + 1.5)
    assert statuses() == [[200, 401, 401, 200]] * len(ways)


def test_a_self_signed_kubelet_that_admits_anonymous_callers(new_lab, serve, tmp_path):
    """Here a bad certificate (401) differs from none (403), so one that turned anonymous would show."""
    lab = new_lab(LAB_KUBELET_SELF_SIGNED="1", LAB_KUBELET_ANONYMOUS="true")
    own = "/var/lib/kubelet/pki/kubelet"
    hangup = serve(lab, f"--tls-cert={own}.crt", f"--tls-key={own}.key")
    for kubectl in KUBECTLS:
        run = kubectl.exec(lab, "box", "echo hi")
        assert (run.finish(), run.out) == (0, b"hi\n")
    assert hangup.close_reasons() == {"completed": 2}

    lab.redirect(None)
    assert_same_answers(lab, hangup, make_callers(lab, tmp_path, anonymous=403))
    served = [Caller().connect(lab, port).getpeercert(True) for port in (KUBELET_PORT, hangup.port)]
    assert served[0] == served[1]


def test_the_node_ca_is_worthless_at_the_apiserver(lab, tmp_path):
    for name, accepted in {"ca": True, "node-ca": False}.items():
        stem = issue(Identity.load(lab.pki / name), "CN=admin,O=system:masters").save(tmp_path / name)
        answer = lab.kubectl(
            "get", "nodes", f"--client-certificate={stem}.crt", f"--client-key={stem}.key", check=False
        )
        assert (answer.returncode == 0) == accepted
