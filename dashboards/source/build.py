#!/usr/bin/env python3
"""Writes dashboards/hangup.json: which panels it has, and what they say.

A query stays short enough to read. Whatever takes more is recorded by rules.yaml, under a name with colons.
"""

import json
from pathlib import Path

from grafana import Json, graph, label_variable, lay_out, row, stat, table, thresholds

OUTPUT = Path(__file__).parents[1] / "hangup.json"
CLUSTER = 'cluster=~"$cluster"'


def on(name: str, *matchers: str) -> str:
    """A selector for a metric on the selected nodes."""
    return name + "{" + ", ".join([CLUSTER, 'node=~"$node"', *matchers]) + "}"


def by(labels: str, series: str, aggregation: str = "sum") -> str:
    return f"{aggregation} by ({labels}) ({series})"


def rate(name: str) -> str:
    return f"rate({on(name)}[$__rate_interval])"


def per_minute(name: str, label: str) -> str:
    return f"60 * {by(label, rate(name))}"


def counted(title: str, description: str, name: str, label: str) -> Json:
    """A graph of one counter, stacked by a label."""
    return graph(title, description, {"{{" + label + "}}": per_minute(name, label)}, unit="cpm", stacked=True)


def leaking() -> list[Json]:
    kubelet = 'component="kubelet"'
    each = "cluster, node, component"
    # A plain topk would pick other nodes at every step.
    highest = f"topk(10, {on('hangup:unexplained_fds:floor10m', kubelet)} @ end())"
    return [
        stat(
            "Verdict",
            "The worst of the selected nodes. Running out: a process uses over 80% of its descriptors. "
            "Leaking: descriptors that nothing explains keep rising. Leftovers: something has outlived its "
            "owner, but nothing grows. Too early: the rules have run for under two hours.",
            f"max({on('hangup:leak_verdict:code')}) or 0 * group({on('kubelet_node_name')})",
            unit="none",
            colors=thresholds("purple"),
            empty="No kubelet is scraped",
            words={
                0: ("Load rules.yaml", "purple"),
                1: ("Too early to tell", "blue"),
                2: ("No leak", "green"),
                3: ("Leftovers", "orange"),
                4: ("Leaking", "red"),
                5: ("Running out", "dark-red"),
            },
        ),
        table(
            "Leaks",
            "Each process that leaks, and when it will reach its limit on descriptors. Memory may go first. "
            "The apiserver is judged for its whole cluster, and shows only while all nodes are selected.",
            {
                "Rate": ("suffix: fds/h", by(each, on("hangup:leaked_fds:per_hour"), "max")),
                "Runs out in": ("s", by(each, on("hangup:fds_run_out:seconds"), "max")),
            },
            width=8,
            empty="Nothing leaks",
        ),
        graph(
            "Unexplained kubelet descriptors",
            "Open descriptors, less those of relayed sessions and followed logs, on the ten highest nodes. "
            "A healthy kubelet is level. Without hangup, live sessions show as bumps and a leak as stairs.",
            {"{{node}}": f"{on('hangup:unexplained_fds:sum', kubelet)} and {highest}"},
            width=6,
        ),
        table(
            "Leftovers",
            "Streams in a kubelet that carry no session of hangup's, which may be alive if they are older "
            "than hangup, and what the node audit has found. `hangup node audit` on the node says more.",
            {"Count": ("none", by("cluster, node, kind", on("hangup:leftovers:sum")))},
            width=6,
            empty="None",
        ),
    ]


def protected() -> list[Json]:
    unprotected, nodes = on("hangup:unprotected:info"), on("hangup:protected:bool")
    return [
        stat(
            "Unprotected nodes",
            "Nodes whose new sessions do not pass through hangup, or get no guard there.",
            f"sum(1 - {nodes})",
            unit="none",
            colors=thresholds("purple", (0, "green"), (1, "orange")),
            empty="Unknown",
            words={0: ("None", "green")},
        ),
        table(
            "Which, and why",
            "The nodes that are unprotected now, and for how long they have been so within the time range. "
            "no_hangup also means that hangup is not scraped. `kubectl hangup status` says more.",
            {"For": ("m", f"count_over_time({unprotected}[$__range:1m]) and {unprotected}")},
            width=10,
            empty="None",
        ),
        graph(
            "Nodes by protection",
            "A node that is unprotected for two reasons counts under both.",
            {"protected": f"sum({nodes})", "{{why}}": by("why", unprotected)},
            width=10,
            stacked=True,
        ),
    ]


def ending_badly() -> list[Json]:
    ends = "hangup:abnormal_ends:total"
    in_range = f"increase({on(ends)}[$__range])"
    highest = f"topk(10, {by('namespace', f'increase({on(ends)}[$__range] @ end())')} > 0)"
    return [
        stat(
            "Abnormal ends",
            "About how many sessions ended abnormally in the time range, up to two minutes ago. A command's "
            "own exit code does not count.",
            f"round(sum({in_range})) or 0 * group({on('hangup:protected:bool')} == 1)",
            unit="none",
            colors=thresholds("purple", (0, "green"), (1, "blue")),
            empty="Unknown",
            words={0: ("None", "green")},
        ),
        table(
            "Whose, and why",
            "The 20 most frequent in the time range. `kubectl hangup history -n NAMESPACE` lists the "
            "sessions, with each cause in words.",
            {"Ends": ("none", f"topk(20, round({by('cluster, namespace, reason', in_range)}) > 0)")},
            width=10,
            empty="None",
        ),
        graph(
            "Abnormal ends by namespace",
            "The ten namespaces with the most in the time range.",
            {"{{namespace}}": f"{per_minute(ends, 'namespace')} and {highest}"},
            unit="cpm",
            width=10,
            stacked=True,
        ),
    ]


def leaks() -> list[Json]:
    share = f"{on('hangup:open_fds:max')} / hangup:fd_limit:max"
    return [
        graph(
            "Unexplained descriptors by component",
            "Totals, which are level when nothing leaks. For containerd and the apiserver, by estimate.",
            {"{{component}}": by("component", on("hangup:unexplained_fds:sum"))},
        ),
        graph(
            "Descriptors against the limit",
            "For each component, the node that is closest to its limit. At the limit a kubelet accepts no "
            "connection and cannot reach the runtime.",
            {"{{component}}": by("component", share, "max")},
            unit="percentunit",
            danger=0.8,
        ),
        graph(
            "Streams in the kubelet",
            "A session that hangup has taken over is no stream there. Without hangup, no stream is known to "
            "be alive.",
            {
                "all": f"sum({on('hangup:kubelet_streams:sum')})",
                "with no session of hangup's": f"sum({on('hangup:unowned_streams:sum')})",
            },
        ),
        graph(
            "Fullest address pools",
            "The leased share of the fullest host-local pool of any node. A full pool starts no pod, and its "
            "node stays Ready. Needs --node-audit-interval.",
            {"highest": f"max({on('hangup_node_pool_leases')} / (hangup_node_pool_addresses > 0))"},
            unit="percentunit",
            width=12,
            danger=0.9,
        ),
        table(
            "Audits by node",
            "Unknown checks could not decide, so their findings are those of an earlier audit.",
            {
                "Unknown checks": ("none", by("cluster, node", f"1 - {on('hangup_node_check_up')}")),
                "Findings": ("none", by("cluster, node", on("hangup_node_findings"))),
                "Last audit": (
                    "dateTimeFromNow",
                    "1000 * " + by("cluster, node", on("hangup_node_audit_timestamp_seconds"), "max"),
                ),
            },
            width=12,
            empty="Needs --node-audit-interval",
        ),
    ]


def sessions() -> list[Json]:
    return [
        graph(
            "Open sessions and logs",
            "These include what draining processes hold.",
            {
                "{{kind}}": by("kind", on("hangup_sessions")),
                "followed logs": f"sum({on('hangup_followed_logs')})",
            },
            stacked=True,
        ),
        graph(
            "Half-closed and stalled",
            "Half-closed sessions by state, and those whose bytes have waited 10 seconds for a reader. "
            "`hangup sessions` shows what each waits for.",
            {
                "{{state}}": by("state", on("hangup_sessions", 'state!~"opening|open"')),
                "stalled: {{waiting}}": by("waiting", on("hangup_stalled_sessions")),
            },
        ),
        counted(
            "Sessions closed, by reason",
            "Each timeout is named after the flag that sets it.",
            "hangup_sessions_closed_total",
            "reason",
        ),
        counted(
            "Followed logs that broke",
            "With any outcome but resumed, the log ended with a line that says why.",
            "hangup_log_resumes_total",
            "outcome",
        ),
        counted(
            "Abandoned commands",
            "Execs whose session ended before their command. hung_up, killed and ended have stopped. kept "
            "and observed were left alone on purpose. The rest should have stopped, and may run on.",
            "hangup_abandoned_commands_total",
            "outcome",
        ),
        graph(
            "Cuts by policy, and under --observe",
            "Sessions that a rule ended, and deadlines that would have ended one without --observe.",
            {
                "policy: {{reason}}": per_minute("hangup_policy_cuts_total", "reason"),
                "observed: {{reason}}": per_minute("hangup_observed_cuts_total", "reason"),
            },
            unit="cpm",
        ),
    ]


def proxy() -> list[Json]:
    expiry = on("hangup_certificate_expiry_timestamp_seconds")
    return [
        graph(
            "Rollout",
            "Nodes by the version that answers, and the sessions and logs that keep old processes running.",
            {
                "{{version}}": by("version", by("cluster, node, version", on("hangup_build_info"), "max")),
                "draining sessions": f"sum({on('hangup_draining_sessions')})",
            },
        ),
        counted(
            "Takeovers",
            "Sessions taken over, or why they went through the kubelet.",
            "hangup_takeovers_total",
            "outcome",
        ),
        counted("Refusals", "Requests that hangup answered itself.", "hangup_refusals_total", "cause"),
        graph(
            "Memory",
            "On the highest node. The buffers hold undelivered bytes, and include the kernel's.",
            {
                "resident": f"max({on('hangup_process_resident_memory_bytes')})",
                "buffers": f"max({on('hangup_buffered_bytes')})",
            },
            unit="bytes",
        ),
        graph(
            "CPU",
            "On the highest node. 100% is one core, which is all that --threads 1 moves bytes on.",
            {"used": f"max({rate('hangup_process_cpu_seconds_total')})"},
            unit="percentunit",
        ),
        table(
            "Certificates",
            "The certificates in use, the first to expire first.",
            {"Expires in": ("s", by("cluster, node, certificate", expiry, "min") + " - time()")},
            width=8,
            empty="Needs hangup",
            descending=False,
        ),
    ]


def render() -> str:
    rows = [
        row("Is a node leaking?", leaking(), collapsed=False),
        row("Is every node protected?", protected(), collapsed=False),
        row("Whose sessions end badly?", ending_badly(), collapsed=False),
        # Grafana runs a collapsed row's queries only when it is opened, and these read the most series.
        row("Leaks in detail", leaks(), collapsed=True),
        row("Sessions in detail", sessions(), collapsed=True),
        row("hangup itself", proxy(), collapsed=True),
    ]
    variables = [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
        label_variable("cluster", "Cluster", "label_values(kubelet_node_name, cluster)"),
        label_variable("node", "Node", f"label_values(kubelet_node_name{{{CLUSTER}}}, node)"),
    ]
    dashboard = {
        "uid": "hangup",
        "title": "hangup",
        "description": "Whether a node leaks, whether every node is protected, and whose sessions end badly.",
        "tags": ["hangup", "kubernetes"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "5m",
        "templating": {"list": variables},
        "panels": lay_out(rows),
    }
    return json.dumps(dashboard, indent=2) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
