"""`hangup setup` and `hangup doctor` on a stock kubeadm worker: their advice is followed to the letter."""

import json
import re
import shutil

import pytest
import yaml

from support import direct, eventually
from support.auto import CA_FILE, Auto, ca_file, doctor
from support.hangup import BINARY
from support.ops import exec_works, restart_kubelet
from support.pki import HOUR, LEAF, SERVER_AUTH, issue

STATE = "/var/lib/hangup"
CONFIG = "/var/lib/kubelet/config.yaml"
DROP_INS = "/etc/kubernetes/kubelet.conf.d"
OWN_CERTIFICATE = "/var/lib/kubelet/pki/kubelet"


@pytest.fixture(scope="module")
def shared_lab(kubeadm_lab):
    return kubeadm_lab


@pytest.fixture
def config(lab):
    """The kubelet's file. After the test it is stock again, and so is the kubelet."""
    path, kubelet = lab.path("node", CONFIG), lab.pid("kubelet")
    stock = path.read_bytes()
    yield path
    path.write_bytes(stock)
    for folder in (STATE, DROP_INS, "/etc/kubernetes/serving"):
        shutil.rmtree(lab.path("node", folder), ignore_errors=True)
    if not lab.running("kubelet"):
        lab.start("kubelet")
    elif lab.pid("kubelet") != kubelet:
        restart_kubelet(lab)
    eventually(lambda: exec_works(lab))


@pytest.fixture
def start(lab, config):
    started = []
    yield lambda *flags, **options: started.append(Auto(lab, "--redirect", *flags, **options)) or started[-1]
    for hangup in started:
        if hangup.running():
            hangup.stop()
        print(f"--- the end of {hangup.name}'s log\n{hangup.log()[-3000:]}")


def follow(lab, finding):
    """Runs the first command that the advice quotes."""
    for command in re.findall(r"`([^`]+)`", finding["fix"])[0].split(" && "):
        program, *words = command.split()
        if command == "systemctl restart kubelet":
            restart_kubelet(lab)
        else:
            lab.node(BINARY if program == "hangup" else program, *words)


def in_a_pod(*mounted):
    """With the chart's trust=setup: no other process, no tools, and of /etc/kubernetes only these folders."""
    script = "".join(f"cp -r {folder} /run/; " for folder in mounted)
    script += "mount -t tmpfs none /etc/kubernetes; mount --bind /dev/null /var/lib/kubelet/config.yaml; "
    script += "".join(f"mv /run/{folder.rsplit('/')[-1]} {folder}; " for folder in mounted)
    script += 'KUBERNETES_SERVICE_HOST=10.252.0.1 exec "$@"'
    return ("unshare", "--mount", "sh", "-ec", script, "sh")


def verdicts(findings):
    return {check: finding["verdict"] for check, finding in findings.items()}


def test_a_new_node_waits_for_setup_and_survives_the_loss_of_its_state(lab, config, start):
    assert "--auto-trust" in doctor(lab)["setup"]["fix"]
    hangup = start(mode="--await-setup")
    eventually(lambda: hangup.probe("/rolloutz")[0] == 200)
    assert hangup.get("/readyz")[0] == 503 and exec_works(lab)
    follow(lab, doctor(lab, *in_a_pod())["setup"])
    hangup.wait_until_ready()
    assert doctor(lab) == {}
    in_pod = doctor(lab, *in_a_pod(), "env", "PATH=/none")
    assert verdicts(in_pod) == {"setup": "skip", "firewall": "skip", "bundle": "warn"}
    assert "each step of a rotation" in in_pod["bundle"]["fix"]

    shutil.rmtree(lab.path("node", STATE))
    follow(lab, doctor(lab)["setup"])
    restart_kubelet(lab)
    eventually(lambda: doctor(lab) == {}, what="a clean bill")
    eventually(lambda: exec_works(lab) and hangup.opened())


@pytest.mark.full
def test_a_serving_certificate_that_the_pod_cannot_see(lab, config, start):
    folder = "/etc/kubernetes/serving"
    lab.path("node", folder).mkdir()
    issue(None, "CN=node1", [LEAF, SERVER_AUTH]).save(lab.path("node", f"{folder}/tls"))
    config.write_text(
        f"{config.read_text()}tlsCertFile: {folder}/tls.crt\ntlsPrivateKeyFile: {folder}/tls.key\n"
    )
    advice = f"add {folder} to"
    assert advice in lab.node(BINARY, "setup", "--apply").stdout
    restart_kubelet(lab)
    blind = start(mode="--await-setup", prefix=in_a_pod())
    eventually(lambda: advice in blind.probe("/rolloutz")[1])
    assert advice in doctor(lab)["proxy"]["detail"]
    assert advice in doctor(lab, *in_a_pod())["certificates"]["fix"]
    blind.stop()
    seeing = start(mode="--await-setup", prefix=in_a_pod(folder))
    seeing.wait_until_ready()
    eventually(lambda: seeing.metrics()("hangup_client_ca_bundle_unwatched") == 1)


@pytest.mark.full
def test_an_expired_self_signed_certificate_is_renewed(lab, start):
    expired = issue(None, "CN=node1", [LEAF, SERVER_AUTH], valid=(-2 * HOUR, -HOUR))
    expired.save(lab.path("node", OWN_CERTIFICATE))
    restart_kubelet(lab)
    hangup = start()
    hangup.wait_until_ready()
    assert verdicts(doctor(lab)) == {"certificates": "warn"}
    follow(lab, doctor(lab)["certificates"])
    eventually(lambda: doctor(lab) == {}, what="a clean bill")
    eventually(lambda: exec_works(lab) and hangup.opened())


@pytest.mark.full
def test_a_refused_node_takes_up_setup_without_a_restart_of_hangup(lab, config, start):
    stock, key = ca_file(lab).read_bytes(), ca_file(lab).with_name("ca.key")
    key.touch()
    try:
        hangup = start()
        eventually(lambda: "ca.key" in hangup.probe("/rolloutz")[1])
        follow(lab, doctor(lab)["trust"])
        eventually(lambda: doctor(lab) == {}, what="a clean bill")
        eventually(lambda: exec_works(lab) and hangup.opened())
        assert ca_file(lab).read_bytes() == stock
    finally:
        key.unlink()


def test_undo_restores_the_main_file_and_the_drop_in(lab, config):
    if lab.minor < 30:
        pytest.skip("--config-dir needs Kubernetes 1.30")
    stock = config.read_text()
    lab.node(BINARY, "setup", "--apply")
    (drop_in := lab.path("node", f"{DROP_INS}/10-ca.conf")).parent.mkdir()
    head = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
    # Merging drop-ins loses the lab's empty list.
    head += "enforceNodeAllocatable: [none]\n"
    drop_in.write_text(
        written := f"{head}authentication: {{x509: {{clientCAFile: /etc/./kubernetes/pki/ca.crt}}}}"
    )
    command = (lab.proc("kubelet") / "cmdline").read_text().split("\0")[:-1]
    lab.kill("kubelet", "TERM")
    lab.spawn("node", "kubelet", *command, f"--config-dir={DROP_INS}")
    eventually(lambda: exec_works(lab) or not lab.running("kubelet"))
    assert lab.running("kubelet"), lab.log("kubelet")[-1000:]

    lab.node(BINARY, "setup", "--apply")
    assert STATE in config.read_text() and STATE in drop_in.read_text()
    lab.node(BINARY, "setup", "--undo")
    assert (config.read_text(), drop_in.read_text()) == (stock, written)


@pytest.mark.full
def test_setup_reads_from_each_spelling_what_the_kubelet_does(lab, config):
    stock = config.read_text()
    other = shutil.copy(lab.pki / "ca.crt", lab.dir / "other-ca.crt")
    section = {"authentication": {"x509": {"clientCAFile": str(other)}}}
    as_json = json.dumps(yaml.safe_load(stock), indent="\t")
    spellings = {
        "a trailing ---": f"{stock}---\n",
        "a second document": f"{stock}---\n{yaml.dump(section)}",
        "a repeated key": stock.replace("    clientCAFile:", f"    clientCAFile: {other}\n    clientCAFile:"),
        "a repeated section": stock + yaml.dump(section),
        "a byte order mark and CRLF": "\ufeff" + stock.replace("\n", "\r\n"),
        "a merge key": stock.replace(f"clientCAFile: {CA_FILE}", f"<<: {{clientCAFile: {other}}}"),
        "JSON": as_json,
        "JSON with a repeated key": f"{as_json[:-1]}, {json.dumps(section)[1:]}",
        "JSON with a section in two halves": as_json[:-1]
        + ', "authentication": {"webhook": {"enabled": true}}}',
    }
    encoded = {name: text.encode() for name, text in spellings.items()} | {"UTF-16": stock.encode("utf-16")}
    differences = {}
    for name, text in encoded.items():
        config.write_bytes(text)
        restart_kubelet(lab)
        with direct.apiserver(lab).connect(lab) as stream:
            settings = json.loads(direct.Http1(stream).request("/configz")[1])["kubeletconfig"]
        shutil.rmtree(lab.path("node", STATE), ignore_errors=True)
        # UTF-16 is read, and then left for the operator to edit.
        done = lab.node(BINARY, "setup", check=False)
        state = lab.path("node", f"{STATE}/setup.json")
        read = state.exists() and json.loads(state.read_text())["client_ca"]
        if read != settings["authentication"]["x509"]["clientCAFile"]:
            differences[name] = read, done.stderr
    assert not differences
