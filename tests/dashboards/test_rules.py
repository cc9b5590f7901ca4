"""`promtool test rules` on made-up clusters: the alerts, and the dashboard's verdict on the same data."""

import json
import re
import subprocess

import pytest
import yaml

import synthetic
from shipped import RULES, query_of, verdict_for
from synthetic import DAY, Node, cluster, in_cluster, per_hour, selector, step

END = 160
# Minutes between scrapes, and between evaluations.
INTERVAL = 2
MINUTES = range(0, END + 1, INTERVAL)
POOL = 'hangup_node_pool_leases{network="pods",subnet="10.1.0.0/24"}'
EXPIRY = 'hangup_certificate_expiry_timestamp_seconds{certificate="serving"}'
REFUSED = 'hangup_auto_trust_refused{cause="control_plane"}'
STOOD_DOWN = 'hangup_redirect_stood_down{cause="loop"}'
ENDS = 'hangup_abnormal_ends_total{namespace="%s",reason="killed"}'
ABANDONED = 'hangup_abandoned_commands_total{outcome="%s"}'
OPENED = "hangup_sessions_opened_total"
REFUSED_UPGRADES = "hangup_upgrades_refused_total"
REDIALS = 'hangup_takeovers_total{outcome="runtime_failed"}'
NOT_READY = 'kube_node_status_condition{condition="Ready",status="true"}'


def never(_):
    return False


def always(guard):
    return lambda _: guard


def broken(name, series, curve):
    return Node(name, churn=0, faults={("hangup", series): curve})


def out_of_the_path(name, series, when, **fields):
    """While `when` holds, `series` is 1, the redirect is off and hangup opens no session."""
    faults = {
        series: lambda minute: int(when(minute)),
        "hangup_redirect_active": lambda minute: int(not when(minute)),
        OPENED: lambda minute: 20 * sum(not when(past) for past in range(minute)),
    }
    return Node(name, faults={("hangup", key): curve for key, curve in faults.items()}, **fields)


HEALTHY = [
    Node("busy"),
    Node("busy-without-hangup", hangup=never, churn=4),
    Node("never-had-a-stream", hangup=never, churn=0, lasting_sessions=synthetic.none),
    Node("filling", lasting_sessions=per_hour(30), followed_logs=per_hour(20), pods=per_hour(40)),
    Node("filling-mixed", lasting_sessions=per_hour(30), relayed_sessions=per_hour(30)),
    Node("filling-older-release", guard=always(None), lasting_sessions=per_hour(30)),
    Node("unproven", guard=always("unproven"), churn=0, lasting_sessions=synthetic.none),
    Node("lapses", guard=lambda minute: "none" if minute % 10 == 0 else "takeover"),
    Node(
        "asks-twice",
        faults={
            ("hangup", OPENED): per_hour(540),
            ("hangup", REDIALS): per_hour(540),
            ("hangup", REFUSED_UPGRADES): lambda _: 0,
        },
    ),
    Node("emptying", pods=lambda minute: 110 - per_hour(40)(minute)),
    Node("one-step-up", hangup=never, churn=0, lasting_sessions=step(100, at=70)),
    Node("hangup-restarts", hangup=lambda minute: not 80 <= minute < 84),
    Node(
        "hangup-arrives",
        hangup=lambda minute: minute >= 80,
        faults={
            ("hangup", "hangup_process_start_time_seconds"): lambda minute: 4800 if minute >= 80 else None
        },
    ),
    # The old process's sessions and logs end one by one.
    Node("upgraded", draining=lambda minute: 200 - per_hour(60)(minute)),
    Node("loses-its-clients-for-15-minutes", lasting_sessions=lambda minute: 100 * (minute % 40 < 16)),
    out_of_the_path("stood-down-once", STOOD_DOWN, lambda minute: 50 <= minute < 54),
    broken("keeps-commands", ABANDONED % "kept", per_hour(100)),
    broken("in-doubt", ABANDONED % "ambiguous", per_hour(30)),
    Node("full-but-not-ready", faults={("hangup", POOL): lambda _: 253, ("hangup", NOT_READY): lambda _: 0}),
]
STRANDING = Node("stranding", hangup=never, churn=0, stranded_streams=per_hour(12))
# Each node, and every alert that may ever fire for it.
FAULTY = [
    (STRANDING, ["LeakGrowing kubelet"]),
    (
        Node("stranding-busy", stranded_streams=per_hour(60)),
        ["LeakGrowing kubelet", "LeakGrowing containerd"],
    ),
    (
        Node("stranding-mixed", relayed_sessions=per_hour(30), stranded_streams=per_hour(12)),
        ["LeakGrowing kubelet"],
    ),
    (
        Node("stranding-older-release", guard=always(None), churn=0, stranded_streams=per_hour(12)),
        ["LeakGrowing kubelet"],
    ),
    (Node("paced", guard=always("pacer"), lasting_sessions=per_hour(30)), ["TakeoverMissing"]),
    (Node("unguarded", guard=always("none")), ["TakeoverMissing"]),
    (Node("keeps-lapsing", guard=lambda minute: "none" if minute % 8 else "takeover"), ["TakeoverMissing"]),
    (Node("kubelet-loses-fds", lost_fds={"kubelet": per_hour(60)}), ["LeakGrowing kubelet"]),
    (Node("runtime-loses-fds", lost_fds={"containerd": per_hour(200)}), ["LeakGrowing containerd"]),
    (Node("hangup-loses-fds", lost_fds={"hangup": per_hour(12)}), ["LeakGrowing hangup"]),
    (
        Node("running-out", churn=0, lost_fds={"kubelet": per_hour(120)}, kubelet_fd_limit=1062),
        ["LeakGrowing kubelet", "DescriptorsRunningOut kubelet"],
    ),
    (Node("near-limit", churn=0, kubelet_fd_limit=26), ["DescriptorsNearLimit kubelet"]),
    (Node("stranded-once", churn=0, stranded_streams=step(2, at=30)), []),
    (broken("stale", 'hangup_node_findings{kind="stale_lease"}', step(3, at=50)), []),
    # New sessions go to the kubelet, while the last process drains.
    (
        out_of_the_path(
            "uninstalled", "hangup_draining", lambda minute: minute >= 20, stranded_streams=step(5, at=30)
        ),
        [],
    ),
    (out_of_the_path("stood-down", STOOD_DOWN, lambda minute: minute >= 50), ["RedirectStoodDown"]),
    (
        out_of_the_path("keeps-standing-down", STOOD_DOWN, lambda minute: minute % 6 > 0),
        ["RedirectStoodDown"],
    ),
    (Node("bypassed", faults={("hangup", OPENED): lambda _: 0}), ["Bypassed"]),
    (broken("no-rule", "hangup_redirect_active", lambda _: 0), ["RedirectMissing"]),
    (
        Node(
            "stock",
            guard=always("none"),
            churn=0,
            faults={("hangup", REFUSED): lambda _: 1, ("hangup", "hangup_redirect_active"): lambda _: 0},
        ),
        ["NodeUnprotected"],
    ),
    (broken("bad-policy", "hangup_policy_reload_failing", step(1, at=50)), ["PolicyReloadFailing"]),
    (broken("no-privilege", ABANDONED % "unable", step(1, at=50)), ["CommandsNotStopped"]),
    (broken("old-bundle", "hangup_client_ca_bundle_stale", step(1, at=50)), ["KubeletBundleStale"]),
    (broken("down", "up", lambda minute: int(minute < 100)), ["Down"]),
    (Node("pod-deleted", churn=0, hangup=lambda minute: minute < 100), ["Down"]),
    (broken("crowded", "hangup_max_sessions", lambda _: 3), ["SessionsNearLimit"]),
    (broken("refusing", 'hangup_refusals_total{cause="max_sessions"}', per_hour(30)), ["RefusingRequests"]),
    (broken("expiring", EXPIRY, lambda _: 6 * DAY), ["CertificateExpiring"]),
    (broken("expiring-today", EXPIRY, lambda _: DAY / 2), ["CertificateExpiring"]),
    (
        broken("bad-files", 'hangup_certificate_reload_failing{certificate="serving"}', step(1, at=50)),
        ["CertificateReloadFailing"],
    ),
    (broken("lossy", 'hangup_log_lines_dropped_total{log="audit"}', step(1, at=50)), ["AuditLinesLost"]),
    (broken("full", POOL, lambda _: 240), ["AddressPoolNearlyFull"]),
    (
        Node("full-and-ready", faults={("hangup", POOL): lambda _: 240, ("hangup", NOT_READY): lambda _: 1}),
        ["AddressPoolNearlyFull"],
    ),
]
BY_NAME = {node.name: (node, alerts) for node, alerts in FAULTY}


def expect(query, rows, minute=END):
    """`rows` holds labels and a value for each row of the result."""
    samples = [{"labels": selector("", labels), "value": value} for labels, value in rows]
    return {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}


def ever_fired(faulty, minute=END, **labels):
    rows = [
        ({"alertname": f"Hangup{name}", "node": node.name, "component": component, **labels}, 1)
        for node, alerts in faulty
        for name, _, component in (alert.partition(" ") for alert in alerts)
    ]
    fired = f'max_over_time(ALERTS{{alertstate="firing"}}[{minute}m])'
    return expect(f"group by (alertname, cluster, node, component) ({fired})", rows, minute)


def verdict(word, minute=END, **variables):
    return expect(query_of("Verdict", **variables), [({}, verdict_for(word))], minute)


@pytest.fixture
def promtool_test(tmp_path):
    def run(series, queries, alerts=(), interval=INTERVAL, rules=(RULES,)):
        def text(values):
            return " ".join("stale" if value is None else f"{value:f}" for value in values)

        inputs = [
            {"series": selector(name, labels), "values": text(values)} for name, labels, values in series
        ]
        test = {"input_series": inputs, "promql_expr_test": queries, "alert_rule_test": list(alerts)}
        every = f"{interval}m"
        suite = {
            "rule_files": [str(path) for path in rules],
            "evaluation_interval": every,
            "tests": [test | {"interval": every}],
        }
        (tmp_path / "test.yaml").write_text(json.dumps(suite))
        done = subprocess.run(
            ["promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True
        )
        report = done.stdout + done.stderr
        if done.returncode != 0:
            wanted, got = (
                set(re.findall(r"{.*?} [^,\s]+", "".join(re.findall(f"{side}: .*", report))))
                for side in ("exp", "got")
            )
            pytest.fail(f"{report}\nmissing: {wanted - got}\nunexpected: {got - wanted}")

    return run


def test_every_alert_has_a_fault_here():
    groups = yaml.safe_load(RULES.read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}
    assert alerts == {f"Hangup{alert.split()[0]}" for _, alerts in FAULTY for alert in alerts}


def test_each_alert_fires_on_its_fault_and_on_nothing_else(promtool_test):
    nodes = HEALTHY + [node for node, _ in FAULTY]
    critical = 'group by (node) (ALERTS{alertname="HangupCertificateExpiring", severity="critical"})'
    unprotected = {
        "busy-without-hangup": {"why": "no_hangup"},
        "stock": {"why": "left_stock", "cause": "control_plane"},
        "uninstalled": {"why": "draining"},
        "stood-down": {"why": "stood_down", "cause": "loop"},
        "no-rule": {"why": "no_redirect"},
        "unguarded": {"why": "no_guard"},
        "bypassed": {"why": "bypassed"},
    }
    some = "|".join([*unprotected, "busy", "unproven", "paced", "upgraded", "stood-down-once"])
    promtool_test(
        cluster(nodes, synthetic.shipped_config, MINUTES, apiserver_leak=per_hour(60)),
        [
            ever_fired([*FAULTY, (Node(""), ["LeakGrowing apiserver"])]),
            expect(critical, [({"node": "expiring-today"}, 1)]),
            verdict("No leak", node="|".join(node.name for node in HEALTHY)),
            expect(query_of("Unprotected nodes", node=some), [({}, len(unprotected))]),
            expect(
                f"({query_of('Which, and why', node=some)}) > bool 0",
                [({"node": name, **why}, 1) for name, why in unprotected.items()],
            ),
            expect(
                query_of("Leftovers", node="busy|stranding|uninstalled|stranded-once|stale"),
                [
                    ({"node": "stranded-once", "kind": "stranded_stream"}, 2),
                    ({"node": "stale", "kind": "stale_lease"}, 3),
                ],
            ),
        ],
    )


def test_sessions_that_are_taken_over_are_no_leak_in_the_apiserver_or_the_runtime(promtool_test):
    nodes = [Node(name, lasting_sessions=per_hour(60)) for name in ("one", "other")]
    promtool_test(
        cluster(nodes, synthetic.shipped_config, MINUTES),
        [ever_fired([]), verdict("No leak"), verdict("No leak", node="one")],
    )


@pytest.mark.parametrize("layout", [synthetic.kube_prometheus_stack, synthetic.prometheus_chart])
def test_the_verdict_with_other_labels(promtool_test, layout):
    faulty = [
        BY_NAME[name] for name in ("stranding", "running-out", "near-limit", "stranded-once", "bypassed")
    ]
    running_out = {"component": "kubelet", "node": "running-out"}
    alert = {
        "exp_labels": running_out | {"severity": "critical"},
        "exp_annotations": {
            "summary": "A leak will use up a process's file descriptors within 12 hours.",
            "description": "kubelet on running-out reaches its limit in 6h 0m 0s.",
        },
    }
    promtool_test(
        cluster(HEALTHY[:4] + [node for node, _ in faulty], layout, MINUTES),
        [
            ever_fired(faulty),
            verdict("No leak", node="|".join(node.name for node in HEALTHY)),
            verdict("Too early to tell", minute=30, node="busy"),
            verdict("Leftovers", node="stranded-once"),
            verdict("Leaking", node="stranding"),
            verdict("Running out"),
            expect(query_of("Verdict", node="not-scraped"), []),
            expect(
                query_of("Leaks"), [(running_out, 120), ({"component": "kubelet", "node": "stranding"}, 24)]
            ),
            expect(query_of("Leaks", 1, node="running-out"), [(running_out, 6 * 3600)]),
            expect(query_of("Unprotected nodes", node="busy|stranding"), [({}, 1)]),
        ],
        [{"alertname": "HangupDescriptorsRunningOut", "eval_time": f"{END}m", "exp_alerts": [alert]}],
    )


def test_each_abnormal_end_counts_once_for_its_own_namespace(promtool_test):
    def layout(component, node, address):
        """A PodMonitor's target has a namespace of its own."""
        chosen = synthetic.kube_prometheus_stack if node == "first" else synthetic.shipped_config
        return chosen(component, node, address)

    def ends(name, namespace, counts, **fields):
        """`counts` maps a minute to the counter's value from then on."""

        def curve(minute):
            return counts.get(max((at for at in counts if at <= minute), default=None))

        return Node(name, faults={("hangup", ENDS % namespace): curve}, **fields)

    nodes = [
        ends("first", "once", {10: 1}),
        ends("restarts", "twice", {10: 1, 20: None, 30: 1}),
        ends("misses-a-scrape", "thrice", {10: 3, 20: None, 22: 3}, hangup=lambda minute: minute != 20),
        ends("before-our-time", "never", {0: 50}),
    ]
    counts = {"once": 1, "twice": 2, "thrice": 3}
    promtool_test(
        cluster(nodes, layout, range(0, 61, INTERVAL)),
        [
            expect(
                query_of("Whose, and why"),
                [({"namespace": name, "reason": "killed"}, count) for name, count in counts.items()],
                60,
            ),
            expect(query_of("Abnormal ends"), [({}, 6)], 60),
            expect(query_of("Abnormal ends"), [({}, 0)], 8),
        ],
    )


def test_the_verdict_says_when_the_rules_are_not_loaded(promtool_test):
    series = cluster([STRANDING], synthetic.shipped_config, range(1))
    promtool_test(series, [verdict("Load rules.yaml", 0)], rules=[])


def test_clusters_that_share_names_and_addresses_stay_apart(promtool_test):
    layout = synthetic.kube_prometheus_stack
    promtool_test(
        [
            *cluster([STRANDING], in_cluster("east", layout), MINUTES),
            *cluster([Node(STRANDING.name)], in_cluster("west", layout), MINUTES),
        ],
        [
            ever_fired([BY_NAME["stranding"]], cluster="east"),
            verdict("Leaking"),
            verdict("No leak", cluster="west"),
        ],
    )


def test_a_node_that_leaves_raises_no_alert_even_if_its_address_is_taken_at_once(promtool_test):
    def during(minutes, node):
        for name, labels, values in cluster([node], synthetic.kube_prometheus_stack, MINUTES):
            if labels["job"] != "apiserver":
                yield (
                    name,
                    labels,
                    [value if at in minutes else None for at, value in zip(MINUTES, values, strict=True)],
                )

    series = [*during(range(100), Node("old")), *during(range(96, END + 1), Node("new"))]
    promtool_test(series, [ever_fired([]), verdict("Too early to tell", minute=98)])


def test_a_leak_of_one_stream_an_hour_shows_within_a_day(promtool_test):
    slow = Node("slow", hangup=never, churn=0, stranded_streams=per_hour(1))
    office = Node(
        "office", hangup=never, churn=0, lasting_sessions=lambda minute: 20 * (480 < minute % 1440 < 1080)
    )
    end = 26 * 60
    promtool_test(
        cluster([slow, office], synthetic.shipped_config, range(0, end + 1, 10)),
        [
            ever_fired([(slow, ["LeakGrowing kubelet"])], end),
            verdict("No leak", end, node="office"),
            verdict("Leaking", end, node="slow"),
        ],
        interval=10,
    )
