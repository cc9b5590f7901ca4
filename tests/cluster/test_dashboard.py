"""dashboards/ and docs/metrics.md against a real Prometheus, kubelet, apiserver, containerd and hangup."""

import math
import os
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import yaml

from support import CONTROL_IP, NODE_IP, LeakMeter, eventually
from support.ops import Shell

CHECKS = Path(__file__).parents[1] / "dashboards"
sys.path.append(str(CHECKS))

import shipped  # noqa: E402
from prometheus import Prometheus  # noqa: E402

# The rules' hours pass in seconds here. Each `for` lasts as long as a floor.
SETTLE, HOUR, HALF_HOUR = 4, 10, 20
SECONDS = {"2m": 3, "5m": SETTLE, "10m": SETTLE, "30m": HALF_HOUR, "1h": HOUR, "12h": 12 * HOUR}
KILLED_A_ROUND = 7
# Connections for scrapes, for logs and to the apiserver come and go. The leak is five times this.
NOISE = 8
NODE = {"__address__": f"{NODE_IP}:10250", "__meta_kubernetes_node_name": "node1", "instance": "node1"}
APISERVER = {
    "__address__": f"{CONTROL_IP}:6443",
    "__meta_kubernetes_service_name": "kubernetes",
    "__meta_kubernetes_endpoint_port_name": "https",
}
TARGETS = {
    ("kubelet", "node1", f"https://{NODE_IP}:10250/metrics"),
    ("apiserver", None, f"https://{CONTROL_IP}:6443/metrics"),
    ("hangup", "node1", f"http://{NODE_IP}:10261/metrics"),
    ("containerd", "node1", f"http://{NODE_IP}:1338/v1/metrics"),
}
# What a pod is given, in a mount namespace of Prometheus's own.
AS_A_POD = """mount -t tmpfs tmpfs /run && mkdir -p /run/secrets/kubernetes.io &&
    cp -r "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@" """


@pytest.fixture(scope="module")
def debian():
    """The folder of Debian's prometheus and promtool."""
    return Path(subprocess.check_output([CHECKS / "run", "--prometheus"], text=True).strip())


def start_prometheus(lab, program, config, folder):
    """With a service account that has only the rights of rbac.yaml."""
    name = f"prometheus-{os.urandom(4).hex()}"
    lab.kubectl("apply", "-f", shipped.FOLDER / "rbac.yaml")
    lab.kubectl("create", "serviceaccount", name)
    binding = ["--clusterrole=hangup-scraper", f"--serviceaccount=default:{name}"]
    lab.kubectl("create", "clusterrolebinding", name, *binding)
    (account := folder / "account").mkdir()
    (account / "token").write_text(lab.kubectl("create", "token", name).stdout.strip())
    shutil.copy(lab.pki / "ca.crt", account)
    lab.popen(
        *["unshare", "--mount", "sh", "-c", AS_A_POD, account, program, f"--config.file={config}"],
        *[f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:9090", "--log.level=warn"],
        env={"KUBERNETES_SERVICE_HOST": CONTROL_IP, "KUBERNETES_SERVICE_PORT": "6443"},
        stderr=None,
    )
    prometheus = Prometheus(9090, partial(lab.inside, "control"))
    eventually(prometheus.ready, what="Prometheus")
    return prometheus


def targets(prometheus):
    active = prometheus.get("targets")["activeTargets"]
    return {(each["labels"]["job"], each["labels"].get("node"), each["scrapeUrl"]) for each in active}


def fast_config_without_discovery(folder):
    """Debian builds Prometheus without Kubernetes discovery, so it is handed what that would find."""
    config = yaml.safe_load((shipped.FOLDER / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    rules = re.sub(r"for: \w+", f"for: {SETTLE}s", shipped.RULES.read_text())
    rules = re.sub(r"(\[|offset )(\d+[mh])", lambda match: f"{match[1]}{SECONDS[match[2]]}s", rules)
    (folder / shipped.RULES.name).write_text(rules.replace("time() - 1800", f"time() - {HALF_HOUR}"))
    for job in config["scrape_configs"]:
        [discovery] = job.pop("kubernetes_sd_configs")
        labels = dict(NODE if discovery["role"] == "node" else APISERVER)
        job["static_configs"] = [{"targets": [labels.pop("__address__")], "labels": labels}]
        if job["job_name"] == "apiserver":
            job["scrape_interval"] = "4s"
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yaml"


def audit_flags(lab):
    return ["--node-audit-interval=2s", f"--kubeconfig={lab.kubeconfig}", "--node-name=node1"]


class Screen:
    """The dashboard as Grafana would query it, and the alerts."""

    def __init__(self, prometheus):
        self.prometheus = prometheus
        self.opened = time.time()

    def choices(self, variable):
        query = shipped.fill(shipped.VARIABLES[variable]["query"])
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return self.prometheus.get(f"label/{label}/values", **{"match[]": series})

    def table(self, title, *labels):
        return self.rows(shipped.query_of(title).replace(":1m]", ":1s]"), *labels)

    def rows(self, query, *labels):
        result = self.prometheus.post("query", query=query)["result"]
        return {" ".join(row["metric"][name] for name in labels): float(row["value"][1]) for row in result}

    def shows(self, title, *labels, rows):
        """Polls, because a scrape that timed out leaves a gap."""
        eventually(lambda: self.table(title, *labels), lambda seen: seen == rows, what=title)

    def says(self, word):
        return self.table("Verdict") == {"": shipped.verdict_for(word)}

    def ever(self, series, *labels):
        return set(self.rows(f"last_over_time({series}[1h])", *labels))

    def alerts(self):
        """Those that have ever fired."""
        return self.ever('ALERTS{alertstate="firing"}', "alertname")

    def floors(self, holds):
        """Each component's unexplained descriptors."""
        read = partial(self.rows, "hangup:unexplained_fds:floor10m", "component")
        return eventually(read, holds, what="the floors")

    def empty_queries(self, moments):
        """Those that return no number at any of the moments."""
        return [
            (panel["title"], target["refId"])
            for panel in shipped.PANELS
            for target in panel["targets"]
            if not any(self.numbers(target, at) for at in moments)
        ]

    def numbers(self, target, end):
        query = shipped.fill(target["expr"], __rate_interval="20s").replace(":1m]", ":1s]")
        rows = self.prometheus.draw(target, query, self.opened, end, step=1)["result"]
        values = [float(value) for row in rows for _, value in row.get("values") or [row["value"]]]
        return [value for value in values if math.isfinite(value)]


def scrape(lab, hangup):
    forward = [f"TCP-LISTEN:10261,bind={NODE_IP},fork,reuseaddr", f"TCP:127.0.0.1:{hangup.metrics_port}"]
    lab.spawn("node", f"metrics-of-{hangup.name}", "socat", *forward)


def rounds(at_most, seconds):
    """Each round lasts at least `seconds`."""
    for number in range(at_most):
        end = time.monotonic() + seconds
        yield number
        time.sleep(max(end - time.monotonic(), 0))


@pytest.mark.full
def test_a_busy_protected_node_shows_no_leak_and_a_stock_one_that_leaks_does(
    new_lab, serve, hangup_bin, debian, report, tmp_path
):
    lab = new_lab()
    with open(lab.dir / "containerd.toml", "a") as config:
        config.write(f'[metrics]\naddress = "{NODE_IP}:1338"\n')
    lab.kill("containerd", "TERM")
    lab.start("containerd")
    hangup = serve(lab, *audit_flags(lab))
    scrape(lab, hangup)
    lab.drop_connections()
    prometheus = start_prometheus(
        lab, debian / "prometheus", fast_config_without_discovery(tmp_path), tmp_path
    )
    screen = Screen(prometheus)
    eventually(lambda: screen.says("Too early to tell"), what="a first verdict")
    eventually(lambda: sum(prometheus.values("up")) == 4, what="every target")
    assert targets(prometheus) == TARGETS
    assert screen.choices("node") == ["node1"]

    # Sessions and logs pile up for over two of the rules' hours, faster than the least leak.
    shells, logs = [Shell(lab)], []
    time.sleep(SETTLE)
    idle = screen.floors(lambda floors: len(floors) == 4)
    for _ in rounds(9, seconds=HOUR / 4):
        shells += [Shell(lab), Shell(lab)]
        logs += [lab.start_kubectl("logs", "--follow", "box") for _ in range(2)]
    # The estimate of five a stream leaves out containerd's two for stdin.
    expected = idle | {"containerd": idle["containerd"] + 2 * (len(shells) - 1)}
    time.sleep(SETTLE)
    busy = screen.floors(lambda floors: floors == pytest.approx(expected, abs=NOISE))
    assert all(log.poll() is None for log in logs)
    eventually(lambda: screen.says("No leak"), what="the verdict")
    screen.shows("Unprotected nodes", rows={"": 0})
    screen.shows("Abnormal ends", rows={"": 0})
    assert screen.ever("hangup:leaked_fds:per_hour", "component") == set()
    # On a loaded machine, scrapes that have one second can time out several times in a row.
    allowed = {"HangupDown"} if hangup.takes_over else {"HangupDown", "HangupTakeoverMissing"}
    assert screen.alerts() <= allowed
    report(f"dashboard: {len(shells)} shells and {len(logs)} logs move the floors from {idle} to {busy}")

    lab.node(hangup_bin, "kill", "--pod=box", f"--admin-socket={hangup.admin_socket}")
    ended = eventually(lambda: hangup.metrics()("hangup_abnormal_ends_total"), lambda n: n >= len(shells))
    screen.shows("Whose, and why", "namespace", "reason", rows={"default killed": ended})
    moments = [time.time()]

    hangup.kill()
    lab.kill(f"metrics-of-{hangup.name}")
    lab.redirect(None)
    lab.drop_connections()
    meter = LeakMeter(lab)
    for _ in rounds(16, seconds=HOUR / 2.5):
        load = ["blocked-stdin", f"--sessions={KILLED_A_ROUND}", "--settle=1ms", "--pod=box"]
        lab.control(hangup_bin, "load", *load, check=False)
        moments.append(time.time())
        if screen.says("Leaking") and "HangupLeakGrowing" in screen.alerts():
            break
    else:
        pytest.fail("the leak was not found")
    assert "kubelet node1" in screen.ever('hangup:leaked_fds:per_hour{node!=""}', "component", "node")
    assert {"HangupDown", "HangupLeakGrowing"} <= screen.alerts() <= allowed | {"HangupLeakGrowing"}
    eventually(lambda: set(screen.table("Which, and why", "node", "why")) == {"node1 no_hangup"})
    screen.shows("Unprotected nodes", rows={"": 1})

    # The backstop might free some of the stranded streams, which the panels must go on showing.
    scrape(lab, serve(lab, "--backstop=off", "--takeover=off"))
    lab.drop_connections()
    # Each of these is a stream in the kubelet too, but a live one.
    relayed = [Shell(lab) for _ in range(NOISE)]
    # The odd socket is the apiserver's.
    stranded = meter.count() // 2 - len(relayed)
    higher = pytest.approx(idle["kubelet"] + 2 * stranded, abs=NOISE)
    after = screen.floors(lambda floors: floors.get("kubelet") == higher)["kubelet"]
    screen.shows("Leftovers", "kind", rows={"stranded_stream": stranded})
    report(f"dashboard: {stranded} stranded streams move the kubelet's floor to {after}")

    eventually(lambda: screen.empty_queries([time.time(), *moments]), none, what="data in every panel")
    eventually(lambda: idle_parts_of_rules(prometheus), none, what="data for every rule")


def none(found):
    return not found


def idle_parts_of_rules(prometheus):
    """Rules that fail, and selectors that never matched. The faults that no lab has are left to promtool."""
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    pattern = r"\bhangup:[\w:]+|\b(?:hangup|kubelet|process|apiserver)_\w+(?:\{.*?\})?"
    selectors = {selector for rule in rules for selector in re.findall(pattern, rule["query"])}
    recent = selectors - {"hangup:unexplained_fds:rise12h"}
    unmatched = [each for each in recent if not prometheus.values(f"last_over_time({each}[1h])")]
    return unmatched + [rule["name"] for rule in rules if rule["health"] != "ok"]


def test_the_scrape_configuration_discovers_its_targets(lab, tmp_path):
    """Unchanged, in conda-forge's Prometheus, which has Kubernetes discovery."""
    prefix = Path(os.environ.get("LAB_TOOLS", "/var/tmp/lab-tools")) / "prometheus-conda"
    if not (prefix / "bin/prometheus").exists():
        install = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", "prometheus=2.34.0"]
        subprocess.run(install, check=True)
    prometheus = start_prometheus(
        lab, prefix / "bin/prometheus", shipped.FOLDER / "prometheus.yaml", tmp_path
    )
    eventually(lambda: targets(prometheus), lambda found: found == TARGETS, what="the four targets")


def test_the_docs_list_every_metric_label_and_value(lab, serve, debian):
    hangup = serve(lab, *audit_flags(lab), redirect=False)
    eventually(lambda: hangup.metrics()("hangup_node_audit_timestamp_seconds"), what="the first audit")
    metrics = hangup.metrics()
    subprocess.run([debian / "promtool", "check", "metrics"], input=metrics.text, text=True, check=True)

    types = dict(re.findall(r"^# TYPE (\w+) (\w+)$", metrics.text, re.MULTILINE))
    exported = {name: shipped.Documented(kind, {}) for name, kind in types.items()}
    for name, labels, _ in metrics.series:
        family = exported.get(name) or exported[name.rpartition("_")[0]]
        for label, value in labels.items():
            if label != "le":
                values = family.labels.setdefault(label, set())
                values.update(
                    [] if label in ("version", "network", "subnet") or "expiry" in name else [value]
                )
    documented = shipped.documented_metrics()
    # This one has no series until a session has ended abnormally.
    del documented["hangup_abnormal_ends_total"]
    assert exported == documented
