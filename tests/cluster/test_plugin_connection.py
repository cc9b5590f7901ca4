"""The plugin reaches the cluster in every way that kubectl does, and needs no more rights."""

import base64
import json
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from support import Lab
from support.hangup import BINARY
from support.lab import CONTROL_IP

pytestmark = pytest.mark.full

SERVER = f"https://{CONTROL_IP}:6443"
ANSWER = {
    "version": 1,
    "protected": True,
    "release": "9",
    "guard": "takeover",
    "observes": False,
    "sessions": 0,
    "draining_processes": 0,
}
# Stands in for hangup in a pod. Its list of sessions is 30 MB long, and it lingers, because a stock node
# drops the output that is still on its way when a command exits.
STAND_IN = f"""#!/bin/sh
[ $1 = status ] && exec echo '{json.dumps(ANSWER)}'
head -c 30000000 /dev/zero | tr '\\0' ' '
echo '{{"version": 1, "sessions": []}}'
sleep 5
"""


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        container = {
            "name": "hangup",
            "image": "localhost/busybox:lab",
            "imagePullPolicy": "Never",
            "command": [
                "sh",
                "-c",
                'echo "$0" >/bin/hangup; chmod +x /bin/hangup; exec sleep 9999',
                STAND_IN,
            ],
        }
        metadata = {
            "name": "hangup",
            "namespace": "kube-system",
            "labels": {"app.kubernetes.io/name": "hangup"},
        }
        spec = {"nodeName": "node1", "hostNetwork": True, "containers": [container]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        lab.kubectl("create", "-f-", input=json.dumps(pod))
        for words in (
            "serviceaccount oncall",
            "role pods --verb=get,list --resource=pods",
            "role exec --verb=create --resource=pods/exec",
            "rolebinding pods --role=pods --serviceaccount=kube-system:oncall",
            "rolebinding exec --role=exec --serviceaccount=kube-system:oncall",
        ):
            lab.kubectl("-n", "kube-system", "create", *words.split())
        lab.kubectl("-n", "kube-system", "wait", "--for=condition=Ready", "--timeout=90s", "pod/hangup")
        (lab.dir / "kubectl-hangup").symlink_to(BINARY)
        yield lab


@pytest.fixture(scope="module")
def token(lab):
    """Its holder may not list nodes, and has `create` but not `get` on `pods/exec`."""
    return lab.kubectl("-n", "kube-system", "create", "token", "oncall").stdout.strip()


@pytest.fixture
def start(lab, tmp_path):
    """Starts `kubectl hangup` with the kubeconfig in `tmp_path`, if there is one."""
    folder = Path(lab.script("client", lab.version).stdout.strip()).parent
    env = {"PATH": f"{lab.dir}:{folder}:/usr/bin:/bin", "KUBECONFIG": str(tmp_path / "config")}
    yield lambda *words: lab.popen("kubectl", "hangup", *words, env=env, text=True)
    lab.end_children()


def works(plugin):
    """Returns its stderr."""
    output, errors = plugin.communicate(timeout=120)
    assert plugin.returncode == 0 and output.splitlines()[1].split()[:3] == ["node1", "yes", "9"], errors
    return errors


def fails(plugin):
    output, errors = plugin.communicate(timeout=120)
    assert (plugin.returncode, output) == (1, ""), errors
    return errors


def configure(lab, folder, user, **cluster):
    cluster = {"server": SERVER, "certificate-authority": str(lab.pki / "ca.crt"), **cluster}
    config = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "me", "namespace": "team"}}],
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "me", "user": user}],
    }
    (folder / "config").write_text(json.dumps(config))


def with_helper(lab, folder, script):
    """The script may call `answer FIELDS` to print a credential."""
    version = "client.authentication.k8s.io/v1"
    answer = f"""printf '{{"apiVersion": "{version}", "kind": "ExecCredential", "status": %s}}' "$1" """
    (folder / "helper").write_text(f'#!/bin/sh\nanswer() {{ {answer}; }}\necho "$1" >&2\n{script}\n')
    (folder / "helper").chmod(0o700)
    helper = {"apiVersion": version, "command": "./helper", "args": ["log in"], "interactiveMode": "Never"}
    configure(lab, folder, {"exec": helper})


@contextmanager
def serving(lab, handler, tls=None):
    """Yields the port of a server on the control host."""
    with lab.inside("control"):
        server = socketserver.ThreadingTCPServer((CONTROL_IP, 0), handler)
    server.daemon_threads = True
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


def test_a_token_file_may_end_in_a_newline(lab, token, start, tmp_path):
    (tmp_path / "token").write_text(f"{token}\n")
    configure(lab, tmp_path, {"tokenFile": "token"})
    assert works(start("status")) == ""


def test_flags_alone_are_enough(lab, token, start):
    ca = f"--certificate-authority={lab.pki}/ca.crt"
    works(start("status", "--server", SERVER, "--token", token, ca, "--request-timeout=30"))
    admin = [f"--client-certificate={lab.pki}/admin.crt", f"--client-key={lab.pki}/admin.key"]
    works(start("status", "-s", SERVER, "--insecure-skip-tls-verify", *admin))
    assert "certificate" in fails(start("status", "-s", SERVER, *admin))
    assert "must be logged in" in fails(start("status", "-s", SERVER, "--token=wrong", ca))


def test_an_answer_of_tens_of_megabytes_arrives_in_the_contexts_namespace(lab, token, start, tmp_path):
    configure(lab, tmp_path, {"token": token})
    plugin = start("sessions")
    assert plugin.communicate(timeout=120) == ("", "No sessions found in team namespace.\n")
    assert plugin.returncode == 0


def test_a_credential_helper_runs_once_and_is_heard(lab, token, start, tmp_path):
    with_helper(lab, tmp_path, f"""answer '{{"token": "{token}"}}'""")
    assert works(start("status")) == "log in\n"
    assert works(start("status", "--kubeconfig", tmp_path / "config", "--user=me")) == "log in\n"
    assert works(start("status", "--token", token)) == ""
    pair = {"clientCertificateData": "admin.crt", "clientKeyData": "admin.key"}
    pair = {field: (lab.pki / name).read_text() for field, name in pair.items()}
    with_helper(lab, tmp_path, f"answer '{json.dumps(pair)}'")
    assert works(start("status")) == "log in\n"
    with_helper(lab, tmp_path, "echo SECRET; exit 3")
    errors = fails(start("status"))
    assert errors.count("log in\n") == 2 and errors.endswith("could not log in\n") and "SECRET" not in errors


def test_a_watch_asks_the_helper_again_when_its_answer_expires(lab, token, start, tmp_path):
    soon = f"""{{"token": "{token}", "expirationTimestamp": "'$(date -ud +8sec +%FT%TZ)'"}}"""
    lasting = f"""answer '{{"token": "{token}"}}'"""
    once = tmp_path / "once"
    with_helper(lab, tmp_path, f"if [ -e {once} ]; then {lasting}; else touch {once}; answer '{soon}'; fi")
    watch = start("status", "--watch", "-o", "json")
    for _ in range(4):
        assert json.loads(watch.stdout.readline())["nodes"][0]["protected"]
    watch.kill()
    assert watch.communicate()[1] == "log in\n" * 2


def test_an_expired_oidc_token_is_refreshed_once_and_saved(lab, token, start, tmp_path):
    """The issuer hands out the service account's token, which the apiserver already takes."""
    refreshes = []

    class Issuer(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"token_endpoint": f"https://{self.headers['Host']}/token"})

        def do_POST(self):
            refreshes.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply({"access_token": "unused", "id_token": token, "refresh_token": "the-next"})

        def reply(self, body):
            text = json.dumps(body).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(lab.pki / "apiserver.crt", lab.pki / "apiserver.key")
    with serving(lab, Issuer, tls) as port:
        settings = {
            "idp-issuer-url": f"https://{CONTROL_IP}:{port}",
            "idp-certificate-authority": str(lab.pki / "ca.crt"),
            "client-id": "lab",
            "id-token": "e30." + base64.urlsafe_b64encode(b'{"exp": 1}').decode().rstrip("=") + ".e30",
            "refresh-token": "the-first",
        }
        configure(lab, tmp_path, {"auth-provider": {"name": "oidc", "config": settings}})
        works(start("status"))
    assert len(refreshes) == 1 and "the-next" in (tmp_path / "config").read_text()


def test_execs_go_through_the_kubeconfigs_proxy(lab, token, start, tmp_path):
    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            with lab.inside("control"):
                upstream = socket.create_connection((CONTROL_IP, 6443))
            self.send_response(200)
            self.end_headers()
            with upstream:
                ends = [upstream.fileno(), self.connection.fileno()]
                subprocess.run(["socat", *(f"FD:{end}" for end in ends)], pass_fds=ends, timeout=120)

    with serving(lab, Proxy) as port:
        # Nothing listens on this port, so only the proxy leads to the apiserver.
        route = {"server": f"https://{CONTROL_IP}:9", "proxy-url": f"http://{CONTROL_IP}:{port}"}
        configure(lab, tmp_path, {"token": token}, **route)
        works(start("status"))
