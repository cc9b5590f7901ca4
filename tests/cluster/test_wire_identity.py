"""A request that hangup translates gets the answer that the kubelet gives to the same GET.

Each request offers v4 after the protocol under test, so that a kubelet with no translator can accept it too.
"""

import base64
import json

import pytest

from support import concurrently, direct
from support.direct import KUBELET_PORT, Caller
from support.pki import Identity, issue
from support.wire import closes, translations
from test_identity import make_callers

V5, TUNNEL, V4 = "v5.channel.k8s.io", "SPDY/3.1+portforward.k8s.io", "v4.channel.k8s.io"
PATHS = {V5: direct.exec_path("box", "true"), TUNNEL: "/portForward/default/box?port=9"}


@pytest.fixture(scope="module")
def callers(wire_lab, tmp_path_factory):
    """Name: (the status of its upgrades, caller)."""
    lab, folder = wire_lab, tmp_path_factory.mktemp("pki")
    made = {}
    for verb, status in {"get": 101, "create": 403}.items():
        name = f"only-{verb}"
        lab.kubectl("create", "clusterrole", name, f"--verb={verb}", "--resource=nodes/proxy")
        lab.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", f"--user={name}")
        made[name] = (status, Caller(issue(Identity.load(lab.pki / "ca"), f"CN={name}").save(folder / name)))
    for name, (status, caller) in make_callers(lab, folder, anonymous=401).items():
        made[name] = (101 if status == 200 else status, caller)
    return made


def answers(wire, hangup, caller, path, offer):
    """The kubelet's status and body, then hangup's."""
    headers = [*direct.websocket_upgrade(f"{offer}, {V4}"), *caller.headers]

    def ask(port):
        with caller.connect(wire.stock, port) as stream:
            return direct.Http1(stream).request(path, headers)

    return ask(KUBELET_PORT), ask(hangup.port)


def test_every_caller_gets_the_kubelets_answer(wire, callers, report):
    hangup = wire.serve()

    def compare(case):
        name, offer = case
        status, caller = callers[name]
        kubelet, ours = answers(wire, hangup, caller, PATHS[offer], offer)
        if kubelet[0] != status:
            return f"{name} on {offer}: expected {status} of the kubelet itself, got {kubelet}"
        return ours != kubelet and f"{name} on {offer}: the kubelet says {kubelet}, hangup {ours}"

    cases = [(name, offer) for name in callers for offer in PATHS]
    differences = list(filter(None, concurrently(compare, cases, at_once=4)))
    assert not differences, "\n".join(differences)
    admitted = sum(callers[name][0] == 101 for name, _ in cases)
    assert set(translations(hangup)) == {"translated"}
    assert all(line["translated"] for line in closes(hangup, admitted))
    report(f"wire: {len(callers)} callers get the kubelet's answer on v5 and the tunnel; {admitted} upgrades")


def test_a_caller_with_only_get_runs_a_command(wire, callers):
    stream = callers["only-get"][1].connect(wire.stock, wire.serve().port)
    channels = direct.ChannelSession(stream, direct.exec_path("box", "echo hi"), V5).read_to_end().channels
    assert (channels[direct.STDOUT], json.loads(channels[direct.ERROR])["status"]) == (b"hi\n", "Success")


def test_the_kubelets_other_refusals_are_relayed(wire):
    hangup = wire.serve()
    for path, offer, status in [
        (direct.exec_path("absent", "true"), V5, 404),
        ("/exec/default/box/main?command=true", V5, 400),
        ("/portForward/default/absent?port=9", TUNNEL, 404),
    ]:
        kubelet, ours = answers(wire, hangup, direct.apiserver(wire.stock), path, offer)
        assert ours == kubelet and kubelet[0] == status, path


def test_a_token_in_a_subprotocol_is_relayed_and_counted(wire, callers):
    hangup = wire.serve()
    names = ["a good token", "an unauthorised token", "a bad token"]
    for name in names:
        status, caller = callers[name]
        token = base64.urlsafe_b64encode(caller.token.encode()).decode().rstrip("=")
        for offer, path in PATHS.items():
            offers = f"base64url.bearer.authorization.k8s.io.{token}, {offer}"
            kubelet, ours = answers(wire, hangup, Caller(), path, offers)
            assert ours == kubelet and kubelet[0] == status, (name, offer)
        assert token not in hangup.log()
    assert translations(hangup) == {"token": len(names) * len(PATHS)}
    assert not any(line["translated"] for line in closes(hangup, len(PATHS)))
