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
from statistics import median

import pytest
import yaml

from support import CONTROL_IP, NODE_IP, LeakMeter, eventually
from support.ops import Shell

CHECKS = Path(__file__).parents[1] / "dashboards"
sys.path += [str(CHECKS), str(CHECKS.parents[1] / "dashboards/source")]

import queries  # noqa: E402
import shipped  # noqa: E402
from prometheus import Prometheus  # noqa: E402

LEAK_PANEL = "Kubelet descriptors that no live session explains"
TURNED_OFF = {("Backstop", "A")}
SESSIONS_A_ROUND = 7
ROUNDS = 3
SETTLE = 4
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
    config["rule_files"] = [str(shipped.FOLDER / name) for name in config["rule_files"]]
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


def half(seconds):
    """The trend window of which two span a stretch of time."""
    return str(int(seconds / 2))


class Screen:
    """The dashboard as Grafana would query it, with a settle time of seconds."""

    def __init__(self, prometheus):
        self.prometheus = prometheus
        self.opened = time.time()
        self.variables = {"settle": f"{SETTLE}s", "__rate_interval": "20s"}
        self.variables["kubelet_job"] = "|".join(self.choices("kubelet_job"))

    def choices(self, variable):
        query = shipped.fill(shipped.VARIABLES[variable]["query"])
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return self.prometheus.get(f"label/{label}/values", **{"match[]": series})

    def shows(self, title, values, **variables):
        """Polls, because a scrape that timed out leaves a gap."""
        query = shipped.query_of(title, **self.variables, **variables)
        eventually(lambda: self.prometheus.values(query), lambda seen: seen == values, within=20, what=title)

    def empty_queries(self, moments):
        """Those that return no number at any of the moments, which map a time to a trend window."""
        return [
            (panel["title"], target["refId"])
            for panel in shipped.PANELS
            for target in panel["targets"]
            if not any(self.numbers(target, self.opened, at, window=size) for at, size in moments.items())
        ]

    def numbers(self, target, start, end, **variables):
        query = shipped.fill(target["expr"], **self.variables, **variables)
        rows = self.prometheus.draw(target, query, start, end, step=1)["result"]
        values = [float(value) for row in rows for _, value in row.get("values") or [row["value"]]]
        return [value for value in values if math.isfinite(value)]

    def leak_graph(self, start, end, when="vector(1)"):
        [panel] = [panel for panel in shipped.PANELS if panel["title"] == LEAK_PANEL]
        return self.numbers({"expr": f"({panel['targets'][0]['expr']}) and on() ({when})"}, start, end)

    def settle(self):
        """Waits until the kubelet has been scraped often enough for a floor, and returns the last time."""
        since = time.time()
        scrapes = 'sum_over_time(up{job="kubelet"}[%ds])'
        eventually(
            lambda: self.prometheus.values(scrapes % max(time.time() - since, 1)),
            lambda counts: counts and counts[0] > SETTLE,
            what="scrapes of the kubelet",
        )
        return eventually(lambda: self.prometheus.values("timestamp(kubelet_node_name)"), what="a scrape")[0]


def test_the_leak_panel_rises_without_hangup_and_stays_flat_with_it(
    new_lab, serve, hangup_bin, debian, report, tmp_path
):
    lab = new_lab()
    with open(lab.dir / "containerd.toml", "a") as config:
        config.write(f'[metrics]\naddress = "{NODE_IP}:1338"\n')
    lab.kill("containerd", "TERM")
    lab.start("containerd")
    prometheus = start_prometheus(
        lab, debian / "prometheus", fast_config_without_discovery(tmp_path), tmp_path
    )
    eventually(lambda: sum(prometheus.values("up")) == 3, what="every target but hangup")
    assert targets(prometheus) == TARGETS
    screen = Screen(prometheus)
    assert screen.choices("node") == ["node1"]
    screen.shows("Verdict", [shipped.verdict_for("Too early to tell")])

    def load(*arguments, check=True):
        return lab.control(hangup_bin, "load", *arguments, "--pod=box", check=check)

    meter = LeakMeter(lab)
    start = screen.settle()
    for _ in range(ROUNDS):
        found = load("blocked-stdin", f"--sessions={SESSIONS_A_ROUND}", "--settle=1ms", check=False)
        assert found.returncode == 1, found.stdout + found.stderr
    leaking = screen.settle()
    window = half(leaking - start)
    without = screen.leak_graph(start, leaking)
    clients = ROUNDS * SESSIONS_A_ROUND
    # On a busy machine a client may be killed before it has blocked. The odd socket is the apiserver's.
    stranded = meter.count() // 2
    assert stranded > clients / 2
    assert without[-1] - without[0] == pytest.approx(2 * stranded, abs=NOISE)
    verdict = shipped.query_of("Verdict", **screen.variables, window=window)
    assert prometheus.values(verdict, time=leaking) == [shipped.verdict_for("Leaking")]
    moments = {leaking: window}

    # The backstop might free some of the stranded streams, which the panels must go on showing.
    flags = ["--dead-peer-timeout=4s", "--blind-stall-timeout=4s", "--backstop=off"]
    hangup = serve(lab, *flags, *audit_flags(lab))
    forward = [f"TCP-LISTEN:10261,bind={NODE_IP},fork,reuseaddr", f"TCP:127.0.0.1:{hangup.metrics_port}"]
    lab.spawn("node", "metrics", "socat", *forward)
    lab.drop_connections()
    eventually(lambda: sum(prometheus.values("up")) == 4, what="every target")
    start = screen.settle()
    lab.start_kubectl("logs", "--follow", "box")
    load("blocked-stdin", f"--sessions={clients}", "--settle=60s")
    assert sum(hangup.close_reasons().values()) >= clients
    end = screen.settle()
    window = half(end - start)
    guarded = screen.leak_graph(start, end)
    # While sessions open or close, the two scrapes see different numbers of them. So judge the plateaus.
    [peak] = prometheus.values("max_over_time(hangup_active_sessions[1h])")
    busy = median(screen.leak_graph(start, end, when=f"hangup_active_sessions >= {peak - 2}"))
    assert peak > clients / 2
    assert [guarded[0], busy, guarded[-1]] == pytest.approx([without[-1]] * 3, abs=NOISE), guarded
    assert prometheus.values(shipped.query_of("Leaks", **screen.variables, window=window), time=end) == []
    screen.shows("Stranded streams", [stranded])
    screen.shows("Verdict", [shipped.verdict_for("Leftovers")], window=window)
    report(
        f"dashboard: {clients} killed clients move the leak panel from {without[0]:.0f} to {without[-1]:.0f} "
        f"without hangup, and from {guarded[0]:.0f} to {guarded[-1]:.0f} with it "
        f"({busy:.0f} at {peak:.0f} live sessions)"
    )

    # The panels that name a leak are rightly empty by now, and hangup's were empty then.
    eventually(
        lambda: screen.empty_queries({time.time(): window} | moments),
        lambda empty: set(empty) <= TURNED_OFF,
        what="data in every panel",
    )
    eventually(lambda: idle_parts_of_rules(prometheus), none, what="data for every rule")
    eventually(lambda: prometheus.values("hangup:unowned_streams:sum"), lambda seen: seen == [stranded])

    before = unexplained(screen)
    shells = open_shells(lab, hangup)
    guards = hangup.metrics().by("hangup_session_guards", "guard")
    relayed = len(shells) - guards.get("takeover", 0)
    after = unexplained(screen)
    assert prometheus.values("hangup:kubelet_streams:sum") == [stranded + relayed]
    screen.shows("Stranded streams", [stranded])
    assert prometheus.values("hangup:unowned_streams:sum") == [stranded]
    # The estimate of five a stream leaves out containerd's two for stdin.
    expected = before | {"containerd": before["containerd"] + 2 * len(shells)}
    assert after == pytest.approx(expected, abs=NOISE)
    report(f"dashboard: live sessions {guards} move the unexplained descriptors from {before} to {after}")


def open_shells(lab, hangup):
    """Sessions that are taken over, where hangup can, and at least one that goes through the kubelet."""
    shells = [Shell(lab) for _ in range(SESSIONS_A_ROUND)]

    def relayed():
        # hangup puts its table back within a second, so this may take several tries.
        for table in re.findall(r"hangup_takeover_\d+", lab.node("nft", "list", "tables").stdout):
            lab.node("nft", "delete", "table", "inet", table)
        shells.append(Shell(lab))
        return set(hangup.metrics().by("hangup_session_guards", "guard")) - {"takeover"}

    eventually(relayed, what="a session through the kubelet")
    assert bool(hangup.metrics()("hangup_session_guards", guard="takeover")) == hangup.has_net_admin()
    return shells


def unexplained(screen):
    """Each component's descriptors by the dashboard's queries, once every target has been scraped anew."""
    screen.settle()
    now = screen.settle()
    return {
        name: screen.numbers({"expr": query, "instant": True}, now, now)[0]
        for name, query in queries.UNEXPLAINED_FDS.items()
    }


def none(found):
    return not found


def idle_parts_of_rules(prometheus):
    """Rules that fail, and selectors that match nothing. What takes hours of history is left to promtool."""
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    pattern = r"\b(?:hangup[_:]|kubelet_|process_|apiserver_)[\w:]+(?:\{.*?\})?"
    selectors = {selector for rule in rules for selector in re.findall(pattern, rule["query"])}
    unmatched = [each for each in selectors - {"hangup:leaked_fds:per_hour"} if not prometheus.values(each)]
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
    assert exported == shipped.documented_metrics()
