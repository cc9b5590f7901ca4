"""What deploy/release makes, and what the chart renders."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from support.chart import CHART, REPOSITORY, ROOT, helm, tool
from support.hangup import BINARY

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"


def render(*values, chart=CHART, kubernetes="1.34.0", rules=()):
    flags = [f"--set={value}" for value in (f"image.repository={REPOSITORY}", *values)]
    flags += [f"--set-json=policy.rules={json.dumps(rules)}"] if rules else []
    command = [helm(), "template", "hangup", chart, f"--kube-version={kubernetes}", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def objects(*values, **options):
    rendered = render(*values, **options)
    assert rendered.returncode == 0, rendered.stderr
    return list(filter(None, yaml.safe_load_all(rendered.stdout)))


def pods(*values, **options):
    return [it["spec"]["template"] for it in objects(*values, **options) if it["kind"] == "DaemonSet"]


def grants(pod):
    """All that it may do beyond an ordinary pod."""
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    security = container["securityContext"]
    assert security["capabilities"]["drop"] == ["ALL"] and not security.get("privileged")
    hosts = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in spec["volumes"]}
    mounts = [mount for mount in container["volumeMounts"] if hosts[mount["name"]]]
    return {
        *(name for name in ("hostNetwork", "hostPID", "automountServiceAccountToken") if spec[name]),
        *(["events"] if "token" in hosts else []),
        *security["capabilities"]["add"],
        *(["unconfined"] if "unconfined" in json.dumps(pod).lower() else []),
        *(f"{'read' if mount['readOnly'] else 'write'} {hosts[mount['name']]}" for mount in mounts),
    }


def release(binary, *words):
    variables = {"RELEASE_BINARY": str(binary), "PATH": f"{helm().parent}:{os.environ['PATH']}"}
    command = [ROOT / "deploy/release", *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_release_script_names_what_it_cannot_use(tmp_path):
    assert "is not static" in release("/bin/ls", REPOSITORY, tmp_path).stderr
    assert "with no tag" in release(BINARY, f"{REPOSITORY}:1", tmp_path).stderr
    assert "is not empty" in release(BINARY, REPOSITORY, ROOT).stderr
    assert not list(tmp_path.iterdir())


def test_the_static_binary_looks_up_names_without_the_machines_plugins(static_binary, tmp_path):
    """Loading one can crash it. Here the only one listed is missing, so obeying the list finds no name."""
    (tmp_path / "nsswitch.conf").write_text("hosts: missing\n")
    (tmp_path / "hangup").symlink_to(static_binary)
    clusters = [
        {"name": "a", "cluster": {"server": "https://localhost:6443", "insecure-skip-tls-verify": True}}
    ]
    contexts = [{"name": "a", "context": {"cluster": "a"}}]
    (tmp_path / "config").write_text(json.dumps({"clusters": clusters, "contexts": contexts}))
    script = """ip link set lo up; mount --bind nsswitch.conf /etc/nsswitch.conf
        env -i ./hangup load faults --pod box --kubeconfig config --context a"""
    done = subprocess.run(["unshare", "-mn", "sh", "-ec", script], cwd=tmp_path, capture_output=True)
    assert b"Connection refused" in done.stderr


def test_the_workflow_passes_actionlint():
    workflow = ROOT / ".github/workflows/release.yaml"
    subprocess.run([tool("actionlint", "actionlint=1.7"), workflow], check=True)


@pytest.mark.parametrize(("layout", "route"), [("redirect", "/rolloutz"), ("nodeAddress", "/readyz")])
def test_the_defaults_take_few_grants_and_only_the_redirect_may_leave_a_node_stock(layout, route):
    (pod,) = pods(f"layout={layout}", "image.tag=mine")
    folders = {"write /var/lib/hangup", "write /run/hangup", "read /var/lib/kubelet/pki"}
    assert grants(pod) == {"hostNetwork", "NET_ADMIN", "events", "write /var/log/hangup/history", *folders}
    assert CONTROL_PLANE not in json.dumps(pod["spec"]["affinity"])
    assert pod["spec"]["containers"][0]["readinessProbe"]["exec"]["command"][-1] == route


def takeover(pod):
    (container,) = pod["spec"]["containers"]
    return next(each["value"] for each in container["env"] if each["name"] == "HANGUP_TAKEOVER")


def test_values_from_before_the_takeover_turn_it_on(tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's defaults in the place of ours."""
    reused = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "tests/fixtures/chart-0.2.0-values.yaml", reused / "values.yaml")
    then = "drainSeconds=300,priorityClassName=system-node-critical,resources.limits.memory=1Gi"
    for values in ("trust=auto", "layout=nodeAddress,backstop=false"):
        (pod,) = pods(values, chart=reused)
        assert takeover(pod) == "on"
        assert [pod] == pods(values, then, "events=false")
    assert takeover(*pods("takeover=false", chart=reused)) == "off"


@pytest.mark.parametrize("need", [None, "layout=redirect", "takeover=true", "backstop=true"])
def test_net_admin_is_granted_exactly_when_something_needs_it(need):
    (pod,) = pods("layout=nodeAddress,takeover=false,backstop=false", *filter(None, [need]))
    assert ("NET_ADMIN" in grants(pod)) == bool(need)
    assert takeover(pod) == ("on" if need == "takeover=true" else "off")


def test_auto_takes_only_the_grants_that_the_manual_explains():
    (pod,) = pods("trust=auto")
    reads = {"read /etc/kubernetes", "read /var/lib/kubelet", "read /var/lib/kubelet/pki"}
    writes = {"write /var/log/hangup/history", "write /etc/kubernetes/pki", "write /run/hangup"}
    assert grants(pod) == {"hostNetwork", "hostPID", "NET_ADMIN", "events", *reads, *writes}
    manual = (ROOT / "docs/operations.md").read_text()
    assert not [grant for grant in grants(pod) if f"`{grant.split()[-1]}`" not in manual]
    (pod,) = pods("trust=auto", "autoTrust.file=/srv/ca/client.crt")
    writes = writes - {"write /etc/kubernetes/pki"} | {"write /srv/ca"}
    assert {it for it in grants(pod) if "write" in it} == writes


def test_a_policy_changes_no_pod_and_hanging_up_is_granted_only_when_asked():
    rule = "policy.rules[0].abandoned=hangUp,policy.rules[0].idleTimeout=15m"
    assert pods(rule) == pods()
    more = {"hostPID", "SYS_PTRACE", "KILL", "DAC_READ_SEARCH", "unconfined"}
    assert grants(*pods("hangUp=true")) == grants(*pods()) | more


def complaint(text):
    done = subprocess.run([BINARY, "policy", "check", "-"], input=text, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


def test_the_check_and_the_chart_agree_on_a_values_file(tmp_path):
    good = [
        "kinds: [port-forward]",
        "kinds: [portForward]",
        "stallTimeout: 30s",
        "stallTimeout: 0",
        "tty: on",
    ]
    good += ["maxAge: +1.h5µs", "pods: ['123', 'no', '[a?]']"]
    bad = ["pods: [123]", "pods: [no]", "pods: [y]", "pods: [1e3]", "pods: [0x1f]", "pods: ['a ']"]
    bad += ["pods: ['**']", "tty: 'true'", "stallTimeout: 30", "maxAge: '1h '"]
    for rule in good + bad:
        (values := tmp_path / "values.yaml").write_text(f"policy:\n  rules:\n    - {rule}\n")
        command = [helm(), "template", CHART, f"--set=image.repository={REPOSITORY}", "--kube-version=1.34.0"]
        rendered = subprocess.run([*command, "-f", values], capture_output=True).returncode == 0
        assert (rendered, not complaint(values.read_text())) == (rule in good, rule in good), rule


def test_the_chart_refuses_the_rules_that_would_keep_a_pod_from_starting():
    good = yaml.safe_load("""
        - {name: a, namespaces: ['*', 'p-[!0-9]?'], pods: [web.1], kinds: [exec, attach, portforward]}
        - {name: b, pods: [b], idleTimeout: 1h30m, idleCounts: input, maxAge: 0, abandoned: hangUp}
        - {tty: no}
        - {maxAge: 0, pods: [c]}""")
    (text,) = (each["data"]["policy.yaml"] for each in objects(rules=good) if each["kind"] == "ConfigMap")
    assert yaml.safe_load(text)["rules"] == good and not complaint(text)
    bad = yaml.safe_load("""[
        {idelTimeout: 1m}, {idleTimeout: 15}, {maxAge: 1d}, {abandoned: hangup}, {name: c},
        {pods: []}, {pods: ['web-[0']}, {pods: ['a**']}, {namespaces: [prod-.*]}, {name: a, tty: true}]""")
    for rules in ([*good, rule] for rule in bad):
        assert complaint(json.dumps({"version": 1, "rules": rules})), rules[-1]
        assert re.search(r"rules.4", render(rules=rules).stderr), rules[-1]


def test_no_affinity_of_the_operators_puts_auto_on_a_control_plane():
    term = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms"
    own = [f"{term}[{n}].matchExpressions[0].{it}" for n in (0, 1) for it in (f"key=k{n}", "operator=Exists")]
    workers, control_plane = pods("trust=auto", "autoTrust.controlPlane=setup", *own)
    (required,) = workers["spec"]["affinity"]["nodeAffinity"].values()
    demands = [
        {it["key"]: it["operator"] for it in t["matchExpressions"]} for t in required["nodeSelectorTerms"]
    ]
    assert [(it[f"k{n}"], it[CONTROL_PLANE]) for n, it in enumerate(demands)] == [
        ("Exists", "DoesNotExist")
    ] * 2
    assert grants(control_plane) == grants(*pods())
    assert workers["metadata"]["labels"] != control_plane["metadata"]["labels"]


def test_names_labels_a_digest_and_volumes_reach_every_object_that_they_concern():
    digest = "sha256:" + "0" * 64
    values = [
        "trust=auto,podMonitor.enabled=true,nodeAudit.enabled=true,nodeAudit.checks={pods}",
        rf"image.tag=v1,image.digest={digest},commonLabels.team=7,commonLabels.app\.kubernetes\.io/name=other",
        "extraVolumes[0].name=mine,extraVolumeMounts[0].name=mine,extraVolumeMounts[0].mountPath=/mine",
    ]
    for naming, name in (("fullnameOverride=edge", "edge"), ("nameOverride=edge", "hangup-edge")):
        rendered, (pod,) = objects(naming, *values), pods(naming, *values)
        names = {it["metadata"]["name"] for it in rendered}
        assert names == {name, f"{name}-policy", f"{name}-default"}
        for labels in (it["metadata"]["labels"] for it in (*rendered, pod)):
            assert (labels["team"], labels["app.kubernetes.io/name"]) == ("7", "hangup")
        assert pod["spec"]["priorityClassName"] == f"{name}-default"
    (container,) = pod["spec"]["containers"]
    assert container["image"] == f"{REPOSITORY}:v1@{digest}"
    assert {"name": "mine"} in pod["spec"]["volumes"]
    assert {"name": "mine", "mountPath": "/mine"} in container["volumeMounts"]


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        ("drainSeconds=600", 600),
        ("drainSeconds=5,extraArgs={--drain-timeout=48h}", 48 * 3600),
        ("drainSeconds=5,extraArgs={--drain-timeout,48h}", 48 * 3600),
        ("drainSeconds=5,extraEnv[0].name=HANGUP_DRAIN_TIMEOUT,extraEnv[0].value=48h", 48 * 3600),
    ],
)
def test_the_grace_period_fits_the_drain_however_that_is_set(values, seconds):
    (pod,) = pods(values)
    assert pod["spec"]["terminationGracePeriodSeconds"] > seconds
    assert json.dumps(pod).count("HANGUP_DRAIN_TIMEOUT") == 1


def test_apparmor_is_lifted_by_the_field_where_kubernetes_has_it():
    (new,), (old,) = pods("hostPID=true"), pods("hostPID=true", kubernetes="1.29.4")
    assert new["spec"]["containers"][0]["securityContext"]["appArmorProfile"] == {"type": "Unconfined"}
    assert not new["metadata"]["annotations"]
    assert "appArmorProfile" not in json.dumps(old) and "unconfined" in grants(old)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("drainSecond=1", "drainSecond"),
        ("drainSeconds=-1", "drainSeconds"),
        ("trust=yes", "trust"),
        ("image.digest=latest", "digest"),
        ("takeover=off", "takeover"),
        ("trust=auto,layout=nodeAddress", "needs layout=redirect"),
        ("policy.version=null", "version"),
        ("trust=auto,autoTrust.file=/ca.crt", "file"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    refused = render(values)
    assert refused.returncode != 0 and cause in refused.stderr


@pytest.mark.parametrize(
    ("mode", "count"),
    [("layout=nodeAddress", 6), ("trust=auto,autoTrust.controlPlane=setup,autoTrust.file=/a/ca.crt", 7)],
)
def test_every_option_renders_to_what_the_apiserver_and_the_binary_accept(lab, mode, count):
    options = "metrics.onNodeAddress=true,seLinuxOptions.type=spc_t,drainSeconds=0,hangUp=true"
    audit = "nodeAudit.enabled=true,nodeAudit.checks={network,sockets,pods}"
    rendered = render(mode, options, audit, kubernetes=lab.version).stdout
    applied = lab.kubectl("apply", "--dry-run=server", "-f", "-", input=rendered)
    warnings = [line for line in applied.stderr.splitlines() if "node-role.kubernetes.io/master" not in line]
    assert (applied.stdout.count("created"), warnings) == (count, [])
    usage = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    assert set(re.findall(r"HANGUP_\w+", rendered)) <= set(re.findall(r"HANGUP_\w+", usage))


def test_the_monitoring_objects_hold_the_dashboards_own_files():
    rendered = objects("podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true")
    kinds = {each["kind"]: each for each in rendered if each["metadata"]["name"] == "hangup"}
    assert kinds["PrometheusRule"]["spec"] == yaml.safe_load((ROOT / "dashboards/rules.yaml").read_text())
    dashboard = kinds["ConfigMap"]["data"]["hangup.json"]
    assert json.loads(dashboard) == json.loads((ROOT / "dashboards/hangup.json").read_text())
    selector = kinds["PodMonitor"]["spec"]["selector"]
    (instance,) = selector["matchExpressions"]
    for pod in pods("trust=auto", "autoTrust.controlPlane=setup"):
        labels = pod["metadata"]["labels"]
        assert selector["matchLabels"].items() <= labels.items()
        assert labels[instance["key"]] in instance["values"]


def test_each_alert_links_to_the_operators_copy_of_the_runbook():
    rendered = objects("prometheusRule.enabled=true,prometheusRule.runbookUrl=https://wiki.example/alerts")
    (groups,) = (each["spec"]["groups"] for each in rendered if each["kind"] == "PrometheusRule")
    alerts = [rule for group in groups for rule in group["rules"] if "alert" in rule]
    links = [alert["annotations"]["runbook_url"] for alert in alerts]
    assert links and links == [f"https://wiki.example/alerts#{alert['alert'].lower()}" for alert in alerts]
