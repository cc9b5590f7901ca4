"""Installing, renewing and removing, as docs/operations.md says."""

import json

from cryptography import x509

from support import LeakMeter, eventually
from support.direct import Caller
from support.ops import (
    ExecLoop,
    Installed,
    Shell,
    command,
    doctor,
    exec_works,
    forget_node_ca,
    restart_kubelet,
    start_controllers,
    state_dir,
)


def kubelet_status(lab, stem):
    """What a holder of this certificate gets at the node's port."""
    certificate = ["--cert", f"{stem}.crt", "--key", f"{stem}.key"]
    url = "https://10.250.0.2:10250/healthz"
    curl = ["curl", "-sk", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}", *certificate, url]
    return int(lab.control(*curl, check=False).stdout)


def new_ca_with_admin(lab):
    ca, admin = lab.dir / "next-ca", lab.dir / "next-admin"
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    lab.control(*request, "-subj", "/CN=next", "-keyout", f"{ca}.key", "-out", f"{ca}.crt")
    lab.control(
        *request,
        *("-subj", "/O=system:masters/CN=next", "-addext", "basicConstraints=CA:FALSE"),
        *("-CA", f"{ca}.crt", "-CAkey", f"{ca}.key", "-keyout", f"{admin}.key", "-out", f"{admin}.crt"),
    )
    return ca.with_suffix(".crt").read_text(), admin


def test_a_stock_node_is_protected_and_then_restored(new_lab):
    lab = new_lab(LAB_KUBELET_SELF_SIGNED="1")
    config, cluster_ca = forget_node_ca(lab), lab.pki / "ca.crt"
    stock = config.read_text(), cluster_ca.read_text(), lab.node("nft", "list", "ruleset").stdout
    assert doctor(lab).keys() == {"setup", "proxy"}

    assert "kubelet-client-ca.crt" in command(lab, "setup").stdout
    assert config.read_text() == stock[0]
    command(lab, "setup", "--apply")
    assert (state_dir(lab) / "node-ca.key").stat().st_mode & 0o777 == 0o600

    # Started too early, it stays out of the way.
    hangup = Installed(lab, "--redirect")
    eventually(lambda: "does not trust" in doctor(lab)["proxy"])
    assert doctor(lab).keys() == {"trust", "proxy", "redirect"}
    eventually(lambda: exec_works(lab))
    assert hangup.opened() == 0

    restart_kubelet(lab)
    hangup.wait_until_ready()
    assert doctor(lab) == doctor(lab, "warn") == {}
    eventually(lambda: exec_works(lab))
    assert kubelet_status(lab, lab.pki / "nobody") == 403
    meter = LeakMeter(lab)
    with open("/dev/zero") as zeros:
        flood = lab.start_kubectl("exec", "-i", "box", "--", "sleep", 2000, protocol="spdy", stdin=zeros)
    eventually(lambda: "runtime_read" in command(lab, "sessions").stdout)
    command(lab, "kill", "--pod", "box")
    flood.kill()
    meter.wait_for(0)

    # A renewal of the node's CA and a rotation of the cluster's need no restart.
    shell, node_ca = Shell(lab), (state_dir(lab) / "node-ca.crt").read_text()
    next_ca, next_admin = new_ca_with_admin(lab)
    with ExecLoop(lab) as loop:
        command(lab, "setup", "--renew")
        assert (state_dir(lab) / "node-ca.crt").read_text() != node_ca
        eventually(lambda: '"reloaded","certificate":"node_ca"' in hangup.log())
        assert kubelet_status(lab, next_admin) == 401
        cluster_ca.write_text(stock[1] + next_ca)
        eventually(lambda: kubelet_status(lab, next_admin) == 200)
        cluster_ca.write_text(stock[1])
        eventually(lambda: kubelet_status(lab, next_admin) == 401)
        loop.go_on(4)
    assert shell.answers() and not loop.failures

    (state_dir(lab) / "node-ca.key").unlink()
    command(lab, "setup")
    eventually(lambda: hangup.log().count('"reloaded","certificate":"node_ca"') == 2)
    eventually(lambda: exec_works(lab), what="the kubelet to trust the new key")

    # The kubelet can have its port back while our sockets on it are open.
    restart_kubelet(lab)
    assert shell.answers() and shell.finish() == 0
    hangup.wait_until_ready()

    lab.kill(hangup.name, "TERM")
    command(lab, "setup", "--undo")
    restart_kubelet(lab)
    eventually(lambda: exec_works(lab))
    assert (config.read_text(), cluster_ca.read_text(), lab.node("nft", "list", "ruleset").stdout) == stock
    assert not list(lab.path("node", "/run/hangup").iterdir())


def test_waits_for_the_kubelets_certificate_and_follows_its_rotation(new_lab, scale, report):
    lab = new_lab(LAB_KUBELET_SELF_SIGNED="1", LAB_KUBELET_CONFIG="serverTLSBootstrap: true")
    # So short a life that the kubelet asks for the next certificate at once.
    signer = f"--cluster-signing-cert-file={lab.pki}/ca.crt", f"--cluster-signing-key-file={lab.pki}/ca.key"
    start_controllers(lab, "--controllers=csrsigning", "--cluster-signing-duration=30s", *signer)
    assert "not written yet" in command(lab, "setup", "--apply").stdout
    restart_kubelet(lab)
    hangup = Installed(lab, "--redirect")
    eventually(lambda: "waiting for" in hangup.log())
    status, why = hangup.get("/readyz")
    assert status == 503 and why.startswith("waiting for the kubelet's serving certificate")
    assert hangup.get("/healthz")[0] == 200
    assert "certificates" in doctor(lab)

    link = lab.path("node", "/var/lib/kubelet/pki/kubelet-server-current.pem")

    def target():
        return link.is_symlink() and link.readlink()

    def rotate():
        def approve():
            requests = json.loads(lab.kubectl("get", "csr", "-o", "json").stdout)["items"]
            if pending := [request["metadata"]["name"] for request in requests if not request["status"]]:
                lab.kubectl("certificate", "approve", *pending)

        before = target()
        eventually(lambda: target() != before or approve(), what="a new serving certificate")

    def serves_the_current_certificate():
        with Caller().connect(lab) as stream:
            served = x509.load_der_x509_certificate(stream.getpeercert(True))
        return served == x509.load_pem_x509_certificate((link.parent / target().name).read_bytes())

    rotate()
    hangup.wait_until_ready()
    eventually(lambda: exec_works(lab))
    shell, before, rotations = Shell(lab), hangup.opened(), scale(2, 15)
    with ExecLoop(lab) as loop:
        for _ in range(rotations):
            rotate()
            eventually(serves_the_current_certificate, what="hangup to take up the new certificate")
            loop.go_on(6)
    assert shell.answers() and not loop.failures
    assert hangup.opened() - before == loop.passed
    assert hangup.log().count('"reloaded","certificate":"serving"') >= rotations
    report(f"{rotations} rotations of the serving certificate: 0 of {loop.passed} execs failed")
