"""The Helm chart, in a cluster with a scheduler and a DaemonSet controller."""

import fcntl
import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml

from support import LeakMeter, eventually
from support.hangup import BINARY
from support.ops import (
    ExecLoop,
    Installed,
    Shell,
    command,
    doctor,
    exec_works,
    restart_kubelet,
    sessions,
    start_controllers,
    state_dir,
)

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
IMAGE = ["--set=image.repository=localhost/hangup,image.tag=lab,image.pullPolicy=Never"]


@pytest.fixture(scope="module")
def helm():
    prefix = Path(os.environ["LAB_TOOLS"]) / "helm"
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin/helm").exists():
            create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "kubernetes-helm=4.2"]
            subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    return prefix / "bin/helm"


def import_image(lab):
    """The binary and its libraries, where deploy/Dockerfile puts them."""
    layer, image = lab.dir / "hangup-layer.tar", lab.dir / "hangup-image.tar"
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", BINARY], text=True))
    with tarfile.open(layer, "w", dereference=True) as archive:
        archive.add(BINARY, "usr/local/bin/hangup")
        for library in libraries:
            archive.add(library)
    digest = hashlib.sha256(layer.read_bytes()).hexdigest()
    config = json.loads((lab.dir / "image/config.json").read_text()) | {
        "config": {"Env": ["PATH=/usr/local/bin"], "Entrypoint": ["hangup"], "Cmd": ["serve"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": ["localhost/hangup:lab"], "Layers": ["layer.tar"]}]
    with tarfile.open(image, "w") as archive:
        archive.add(layer, "layer.tar")
        for name, document in (("config.json", config), ("manifest.json", manifest)):
            entry, text = tarfile.TarInfo(name), json.dumps(document).encode()
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    lab.node("ctr", "-n", "k8s.io", "images", "import", image)


def abandon_a_blocked_exec(lab):
    """Returns the meter once the client, whose stdin nobody reads, has been killed."""
    meter = LeakMeter(lab)
    with open("/dev/zero") as zeros:
        client = lab.start_kubectl("exec", "-i", "box", "--", "sleep", 2000, protocol="spdy", stdin=zeros)
    eventually(lambda: [s for s in sessions(lab) if s["waiting"] == "runtime_read" and s["idle_seconds"] > 1])
    client.kill()
    return meter


def test_the_chart_protects_a_node_and_upgrades_without_a_failed_exec(new_lab, helm, report):
    lab = new_lab(LAB_KUBELET_SELF_SIGNED="1")
    start_controllers(lab, "--controllers=daemonset,garbagecollector")
    import_image(lab)
    command(lab, "setup", "--apply")
    restart_kubelet(lab)

    def run_helm(*words):
        home = [f"HELM_{kind}_HOME={lab.dir}/helm" for kind in ("CACHE", "CONFIG", "DATA")]
        lab.control("env", *home, "NO_PROXY=*", helm, "-n", "kube-system", *words)

    def install(*flags):
        values = f"--set=hostPaths.state={state_dir(lab)},extraArgs={{{','.join(flags)}}}"
        run_helm("upgrade", "--install", "hangup", CHART, *IMAGE, values)

    def wait_for_rollout():
        lab.kubectl("-n", "kube-system", "rollout", "status", "--timeout=120s", "daemonset/hangup")

    install("--dead-peer-timeout=2s", "--blind-stall-timeout=4s")
    wait_for_rollout()
    hangup = Installed(lab)
    assert doctor(lab) == {}
    eventually(lambda: exec_works(lab))
    inside = lab.kubectl("-n", "kube-system", "exec", "daemonset/hangup", "--", "hangup", "sessions")
    assert "kube-system/hangup-" in inside.stdout

    meter = abandon_a_blocked_exec(lab)
    assert sum(count for reason, count in hangup.close_reasons().items() if reason != "completed") == 1
    meter.wait_for(0)

    shell = Shell(lab)
    with ExecLoop(lab) as loop:
        install("--dead-peer-timeout=30s")
        eventually(lambda: [session for session in sessions(lab) if session["process_draining"]])
        loop.go_on(6)
        assert hangup.opened() > 0 and hangup.metrics()("hangup_draining") == 0
        assert shell.answers() and shell.finish() == 0
        wait_for_rollout()
        run_helm("uninstall", "hangup")
        eventually(lambda: not lab.kubectl("-n", "kube-system", "get", "pods", "-o", "name").stdout)
        loop.go_on(4)
    assert not loop.failures
    assert "hangup" not in lab.node("nft", "list", "tables").stdout
    report(f"helm upgrade and uninstall: 0 of {loop.passed} execs failed")


def render(helm, values):
    return subprocess.run(
        [helm, "template", CHART, *IMAGE, f"--set={values}"], capture_output=True, text=True
    )


def test_every_option_renders_to_what_the_apiserver_and_the_binary_accept(lab, helm):
    options = "layout=nodeAddress,metrics.onNodeAddress=true,seLinuxOptions.type=spc_t"
    rendered = render(
        helm, f"{options},nodeAudit.enabled=true,nodeAudit.checks={{network,sockets,pods}}"
    ).stdout
    assert lab.kubectl("apply", "--dry-run=server", "-f", "-", input=rendered).stdout.count("created") == 4
    usage = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    assert set(re.findall(r"HANGUP_\w+", rendered)) <= set(re.findall(r"HANGUP_\w+", usage))
    assert "drainSecond" in render(helm, "drainSecond=1").stderr


def test_the_monitoring_objects_hold_the_dashboards_own_files(helm):
    rendered = render(helm, "podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true")
    objects = {each["kind"]: each for each in yaml.safe_load_all(rendered.stdout)}
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((ROOT / "dashboards/rules.yaml").read_text())
    dashboard = objects["ConfigMap"]["data"]["hangup.json"]
    assert json.loads(dashboard) == json.loads((ROOT / "dashboards/hangup.json").read_text())
    selector = objects["PodMonitor"]["spec"]["selector"]["matchLabels"]
    assert selector.items() <= objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"].items()
