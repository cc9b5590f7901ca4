#!/usr/bin/env python3
"""Writes dashboards/hangup.json: which panels it has, and what they say."""

import json
from pathlib import Path

import queries as q
from grafana import Json, choice_variable, graph, label_variable, lay_out, row, stat, table, thresholds
from queries import ours, per_node

OUTPUT = Path(__file__).parents[1] / "hangup.json"
HOUR = 3600
WHERE = "{{component}} {{node}}"


def rate(name: str, *matchers: str) -> str:
    return f"rate({ours(name, *matchers)}[$__rate_interval])"


def per_minute(name: str, label: str = "", *matchers: str) -> str:
    return f"60*sum by({label})({rate(name, *matchers)})"


def percentiles(histogram: str) -> dict[str, str]:
    buckets = f"sum by(le)({rate(f'{histogram}_bucket')})"
    return {name: f"histogram_quantile({at},{buckets})" for name, at in [("median", 0.5), ("p99", 0.99)]}


def worst_and_mean(series: str) -> dict[str, str]:
    return {"highest node": f"max({series})", "mean": f"avg({series})"}


def verdict() -> list[Json]:
    return [
        stat(
            "Verdict",
            "Running out: a process uses over 80% of its descriptors. Leaking: descriptors that nothing "
            "explains rose in each of the last two trend windows. Leftovers: nothing grows, but streams are "
            "stranded or a node's audit has findings. Too early: there are not yet two windows of history.",
            q.VERDICT,
            unit="none",
            colors=thresholds("purple"),
            empty="No kubelet is scraped",
            words={
                0: ("No leak", "green"),
                1: ("Too early to tell", "blue"),
                2: ("Leftovers", "orange"),
                3: ("Leaking", "red"),
                4: ("Running out", "dark-red"),
            },
        ),
        stat(
            "Fastest leak",
            "The component and node that gain unexplained descriptors fastest, over the last trend window.",
            f"topk(1,{q.LEAKS})",
            unit="suffix: fds/h",
            colors=thresholds("text", (0.01, "red")),
            empty="None",
            legend=WHERE,
        ),
        stat(
            "Runs out in",
            "The time until the first leaking process reaches its limit on descriptors, at its present rate. "
            "Memory may go first: a stranded stream can hold megabytes of socket buffer.",
            f"bottomk(1,{q.SECONDS_LEFT})",
            unit="s",
            colors=thresholds("text", (0, "red"), (12 * HOUR, "orange"), (7 * 24 * HOUR, "text")),
            empty="Not in sight",
            legend=WHERE,
        ),
        stat(
            "Nodes leaking",
            "Nodes on which the kubelet, containerd or hangup leaks.",
            f"count({per_node(q.by_component({name: q.leak_per_hour(name) for name in q.OPEN_FDS}))})"
            f" or 0*group({q.KUBELETS})",
            unit="none",
            colors=thresholds("text", (1, "red")),
            empty="-",
        ),
        stat(
            "Stranded streams",
            "Streams that a kubelet has held for the settle time although they carry no session of hangup's. "
            "Live sessions that bypass hangup, or are older than it, count too. Needs hangup.",
            f"sum({q.STRANDED_STREAMS})",
            unit="none",
            colors=thresholds("text", (1, "orange")),
            empty="Needs hangup",
        ),
        stat(
            "Nodes protected",
            "The share of scraped kubelets whose hangup answers and takes their traffic. Unprotected nodes, "
            "under The proxy's health, names the others.",
            f"1 - avg({q.UNPROTECTED})",
            unit="percentunit",
            colors=thresholds("orange", (1, "green")),
            empty="-",
        ),
    ]


def leaks() -> list[Json]:
    without_hangup = "Without hangup none is known to be alive: live ones show as bumps, a leak as stairs."
    logs_too = q.APISERVER_REQUESTS % "exec|attach|portforward|log"
    return [
        graph(
            "Kubelet descriptors that no live session explains",
            "Open descriptors, less those of relayed sessions and followed logs, on the ten highest nodes. "
            f"A healthy kubelet is level. {without_hangup}",
            {"{{node}}": q.worst_nodes(q.UNEXPLAINED_FDS["kubelet"])},
            width=12,
        ),
        graph(
            "Kubelet streams with no live session",
            "The kubelet's exec, attach and port-forward requests, less the sessions that hangup relays "
            f"through it, on the ten highest nodes. Healthy is zero. {without_hangup}",
            {"{{node}}": q.worst_nodes(q.UNOWNED_STREAMS)},
            width=12,
        ),
        table(
            "Leaks",
            "Everything whose unexplained descriptors rose in each of the last two trend windows. The "
            "apiserver is judged for its whole cluster, whichever nodes are selected.",
            {"Rate": ("suffix: fds/h", q.LEAKS), "Runs out in": ("s", q.SECONDS_LEFT)},
            width=10,
            empty="Nothing leaks",
        ),
        table(
            "Worst nodes",
            "Each node's kubelet, the most unexplained descriptors first. Click a node to see it alone.",
            {
                "Unexplained fds": (
                    "none",
                    f"round({q.floor(q.UNEXPLAINED_FDS['kubelet'])}) and {q.KUBELETS}",
                ),
                "Streams": ("none", q.STREAMS),
                "Relayed sessions": ("none", q.RELAYED),
                "Open fds": ("none", q.OPEN_FDS["kubelet"]),
                "Of limit": ("percentunit", q.SHARE_OF_LIMIT["kubelet"]),
            },
            width=14,
            empty="No kubelet is scraped",
        ),
        graph(
            "Descriptors against the limit",
            "For each component, the node that is closest to its limit. At the limit a kubelet accepts no "
            "connection and cannot reach the runtime.",
            {name: f"max({share})" for name, share in q.SHARE_OF_LIMIT.items()},
            unit="percentunit",
            danger=0.8,
        ),
        graph(
            "Kubelet descriptors against sessions",
            "Totals. Logs and relayed sessions move both lines together; a leak widens the gap between them.",
            {
                "open": f"sum({q.OPEN_FDS['kubelet']})",
                "explained by relayed sessions and logs": f"sum({q.KUBELET_FDS_IN_USE})",
            },
        ),
        graph(
            "Kubelet goroutines against streams",
            "Each stream keeps a few goroutines. If they rise while streams do not, something else leaks.",
            {
                "goroutines": f"sum({q.per_kubelet(f'go_goroutines{{{q.KUBELET}}}')})",
                "streams": f"sum({q.STREAMS})",
            },
            right_axis="streams",
        ),
        graph(
            "Streams at each hop",
            "With hangup on every node, it and the apiserver agree, and the kubelet has only the relayed. "
            "The apiserver's count is for the whole cluster, whichever nodes are selected.",
            {
                "apiserver": f"sum({q.APISERVER_STREAMS})",
                "hangup": f"sum({q.SESSIONS})",
                "hangup, relayed": f"sum({q.RELAYED})",
                "kubelet": f"sum({q.STREAMS})",
            },
        ),
        graph(
            "Apiserver long-running requests",
            "Open requests to pods, for the whole cluster, whichever nodes are selected.",
            {
                "{{subresource}}": "sum by(subresource)(max by(cluster,subresource)"
                f"(sum by(cluster,job,service,subresource)({logs_too})))"
            },
            stacked=True,
        ),
        graph(
            "containerd descriptors",
            "Only where containerd is scraped. Unexplained is what pods, containers and streams leave over, "
            "by estimate. A process that outlives its client keeps descriptors here, unless it is hung up.",
            {
                "open": f"sum({q.OPEN_FDS['containerd']})",
                "unexplained": f"sum({q.UNEXPLAINED_FDS['containerd']})",
            },
        ),
    ]


def sessions() -> list[Json]:
    half_closed = ours("sessions", 'state!~"opening|open"')
    return [
        graph(
            "Sessions",
            "Sessions in any state, by kind and protocol.",
            {"{{kind}} {{protocol}}": f"sum by(kind,protocol)({ours('sessions')})"},
            stacked=True,
        ),
        graph(
            "Half-closed and stalled",
            "Half-closed sessions by state, and those whose bytes have waited 10 seconds for a reader. "
            "Both should come and go.",
            {
                "{{state}}": f"sum by(state)({half_closed})",
                "stalled: {{waiting}}": f"sum by(waiting)({ours('stalled_sessions')})",
            },
        ),
        graph(
            "Oldest session",
            "The age of the oldest session. `hangup sessions` on its node says whose it is.",
            {"age": f"max({ours('oldest_session_age_seconds')})"},
            unit="s",
        ),
        graph(
            "Sessions opened",
            "Upgrades that the kubelet accepted.",
            {"{{kind}}": per_minute("sessions_opened_total", "kind")},
            unit="cpm",
            stacked=True,
        ),
        graph(
            "Sessions closed, by reason",
            "completed and client_closed are ordinary. Each timeout is named after the flag that sets it.",
            {"{{reason}}": per_minute("sessions_closed_total", "reason")},
            unit="cpm",
            stacked=True,
        ),
        graph(
            "False successes prevented",
            "Commands that were cut short and failed with a reason, where the client would have seen exit 0.",
            {"{{reason}}": per_minute("failures_reported_total", "reason")},
            unit="cpm",
            stacked=True,
        ),
        graph(
            "Upgrade latency",
            "From the request to the 101, which includes the kubelet's authorization and the runtime.",
            percentiles("upgrade_duration_seconds"),
            unit="s",
            width=6,
        ),
        graph(
            "Session duration",
            "Of the sessions that ended.",
            percentiles("session_duration_seconds"),
            unit="s",
            width=6,
        ),
        graph(
            "Payload",
            "In goes to pods, out to clients.",
            {"{{direction}}": f"sum by(direction)({rate('session_bytes_total')})"},
            unit="Bps",
            width=6,
        ),
        graph(
            "What --observe would have cut",
            "Deadlines that passed and ended nothing. Look here before you turn --observe off.",
            {"{{reason}}": per_minute("observed_cuts_total", "reason")},
            unit="cpm",
            width=6,
        ),
    ]


def policy() -> list[Json]:
    return [
        graph(
            "Policy cuts",
            "Sessions ended by a deadline that a policy rule set. The audit log names the rule.",
            {"{{reason}}": per_minute("policy_cuts_total", "reason")},
            unit="cpm",
            stacked=True,
        ),
        graph(
            "Abandoned commands",
            "Execs whose session ended before their command. hung_up, killed and ended have stopped. kept "
            "and observed were left alone on purpose. The rest should have stopped, and may run on.",
            {"{{outcome}}": per_minute("abandoned_commands_total", "outcome")},
            unit="cpm",
            stacked=True,
        ),
        graph(
            "Policy files",
            "The fewest and the most rules on any node, which differ while a change spreads, and the nodes "
            "whose file is unusable.",
            {
                "fewest rules": f"min({ours('policy_rules')})",
                "most rules": f"max({ours('policy_rules')})",
                "nodes with a bad file": f"sum({per_node(ours('policy_reload_failing'))})",
            },
        ),
    ]


def proxy() -> list[Json]:
    unredirected = f"{ours('redirect_enabled')} - {ours('redirect_active')}"
    weak_guard = "sum without(guard)(" + ours("guard", 'guard=~"pacer|none"') + ")"
    expiry = ours("certificate_expiry_timestamp_seconds")
    return [
        graph(
            "Responses",
            "All HTTP responses by class, the kubelet's and hangup's own.",
            {"{{code}}": f"sum by(code)({rate('requests_total')})"},
            unit="reqps",
            width=6,
        ),
        graph(
            "Refusals",
            "Requests that hangup answered itself, by cause, and upgrades that the kubelet turned down. "
            "Clients that try WebSocket and fall back to SPDY cause some of the latter.",
            {
                "{{cause}}": per_minute("refusals_total", "cause"),
                "upgrade refused by the kubelet": per_minute("upgrades_refused_total"),
            },
            unit="cpm",
            width=6,
        ),
        graph(
            "Connection errors",
            "Client connections that failed outside a session.",
            {"{{cause}}": per_minute("connection_errors_total", "cause")},
            unit="cpm",
            width=6,
        ),
        graph(
            "Gaps in the guard",
            "Times that hangup could not protect the kubelet. Undecided stalls need more buffers.",
            {
                "pacing suspended: {{cause}}": per_minute("pacing_suspensions_total", "cause"),
                "unguarded close": per_minute("unguarded_closes_total"),
                "undecided stall": per_minute("undecided_stalls_total"),
                "unparsed stream": per_minute("unparsed_streams_total"),
            },
            unit="cpm",
            width=6,
        ),
        graph(
            "Guards",
            "What keeps the kubelet from leaking. An unproven node has yet to take a session over. For pacer "
            "and none, hangup doctor says why.",
            {
                "nodes: {{guard}}": f"sum by(guard)(max by(cluster,node,guard)({ours('guard')}))",
                "sessions: {{guard}}": f"sum by(guard)({ours('session_guards')})",
            },
            width=12,
        ),
        graph(
            "Takeovers and translations",
            "Sessions taken over, or why they went through the kubelet. WebSocket v5 and tunnels translated "
            "by hangup, or why not: a kubelet of 1.36 or later then translates them, and can leak.",
            {
                "takeover: {{outcome}}": per_minute("takeovers_total", "outcome"),
                "WebSocket: {{outcome}}": per_minute("translations_total", "outcome"),
            },
            unit="cpm",
            width=12,
        ),
        graph(
            "Sessions against the limit",
            "The share of --max-sessions in use. Past it, new sessions get a 503.",
            worst_and_mean(f"{ours('active_sessions')} / {ours('max_sessions')}"),
            unit="percentunit",
            width=6,
            danger=0.8,
        ),
        graph(
            "Memory",
            "Resident memory, and the buffers for undelivered bytes, which include the kernel's.",
            worst_and_mean(ours("process_resident_memory_bytes"))
            | {"buffers, highest node": f"max({ours('buffered_bytes')})"},
            unit="bytes",
            width=6,
        ),
        graph(
            "CPU",
            "100% is one core, which is all that the default --threads 1 moves bytes on.",
            worst_and_mean(rate("process_cpu_seconds_total")),
            unit="percentunit",
            width=6,
        ),
        graph(
            "hangup's descriptors and tasks",
            "Totals. Both follow sessions and connections; unexplained descriptors should be level.",
            {
                "descriptors": f"sum({ours('process_open_fds')})",
                "unexplained descriptors": f"sum({q.UNEXPLAINED_FDS['hangup']})",
                "tasks": f"sum({ours('tasks')})",
            },
            width=6,
        ),
        table(
            "Certificates",
            "The certificates in use, the first to expire first. Reload failing is 1 while the files on disk "
            "are unusable.",
            {
                "Expires in": ("s", f"min by(cluster,node,certificate)({expiry}) - time()"),
                "Reload failing": (
                    "none",
                    f"max by(cluster,node,certificate)({ours('certificate_reload_failing')})",
                ),
            },
            width=12,
            empty="Needs hangup",
            descending=False,
        ),
        table(
            "Unprotected nodes",
            "A 1 under Unprotected means that hangup is missing or does not redirect. Left stock means that "
            "it declines on purpose, No takeover that it paces or has no guard. "
            "`kubectl hangup status` says why.",
            {
                "Unprotected": ("none", q.UNPROTECTED),
                "Left stock": ("none", per_node(ours("auto_trust_refused"))),
                "No takeover": ("none", per_node(weak_guard)),
            },
            width=12,
            empty="No kubelet is scraped",
        ),
        graph(
            "Rollout",
            "Nodes by version, and those where hangup is draining or has --redirect and no rule in place.",
            {
                "{{version}}": f"count by(version)(group by(cluster,node,version)({ours('build_info')}))",
                "draining": f"sum({per_node(ours('draining'))})",
                "not redirecting": f"sum({per_node(unredirected)})",
            },
            width=12,
        ),
        graph(
            "Log lines dropped",
            "Lines lost because their destination was blocked or failing.",
            {"{{log}}": per_minute("log_lines_dropped_total", "log")},
            unit="cpm",
            width=12,
        ),
    ]


def node() -> list[Json]:
    def per_pool(series: str) -> str:
        return f"max by(cluster,node,network,subnet)({series})"

    size = f"({ours('node_pool_addresses')} > 0)"
    fullness = f"{ours('node_pool_leases')} / {size}"
    needs = "Needs --node-audit-interval"
    return [
        graph(
            "Audit findings",
            f"What has outlived its owner; `hangup node audit` on the node shows the evidence. {needs}.",
            {"{{kind}}": f"sum by(kind)({ours('node_findings')})"},
            stacked=True,
        ),
        graph(
            "Fullest address pools",
            "The leased share of the fullest host-local pool, on the ten highest nodes. A full pool starts "
            f"no pod, and its node stays Ready. {needs}.",
            {"{{node}}": q.worst_nodes(per_node(fullness))},
            unit="percentunit",
            danger=0.9,
        ),
        graph(
            "Backstop",
            "What became of the kubelet's blocked sockets that had no client. clear and destroyed are fine; "
            "denied and observed leave a socket stranded.",
            {"{{outcome}}": per_minute("node_backstop_total", "outcome")},
            unit="cpm",
            stacked=True,
        ),
        table(
            "Audits by node",
            "Unknown checks could not decide, so their findings are those of an earlier audit.",
            {
                "Findings": ("none", per_node(ours("node_findings"), "sum")),
                "Unknown checks": ("none", per_node(f"1 - {ours('node_check_up')}", "sum")),
                "Last audit": ("dateTimeFromNow", f"1000*{per_node(ours('node_audit_timestamp_seconds'))}"),
            },
            width=12,
            empty=needs,
        ),
        table(
            "Address pools",
            "Every host-local pool, the fullest first.",
            {"Leased": ("percentunit", per_pool(fullness)), "Addresses": ("short", per_pool(size))},
            width=12,
            empty=needs,
        ),
    ]


def variables() -> list[Json]:
    kubelets = f"kubelet_node_name{{{q.CLUSTER}}}"
    return [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
        # ".*" also matches where there is no such label, and keeps 1,000 names out of every query.
        label_variable("cluster", "Cluster", "label_values(kubelet_node_name, cluster)", allValue=".*"),
        label_variable("node", "Node", f"label_values({kubelets}, node)", allValue=".*"),
        label_variable("kubelet_job", "Kubelet job", f"label_values({kubelets}, job)", hide=2),
        choice_variable(
            "window",
            "Trend window",
            "A leak is a rise in each of the last two windows. A longer one finds slower leaks.",
            {"10m": "600", "1h": "3600", "12h": "43200", "3d": "259200"},
            default="1h",
        ),
        choice_variable(
            "settle",
            "Settle time",
            "Bursts that are shorter than this do not count. Keep it above two evaluation intervals.",
            {"3m": "3m", "10m": "10m", "30m": "30m"},
            default="10m",
        ),
    ]


def render() -> str:
    rows = [
        row("Leaks", leaks(), collapsed=False),
        # Grafana runs a collapsed row's queries only when it is opened, and these read the most series.
        row("Sessions", sessions(), collapsed=True),
        row("Policy", policy(), collapsed=True),
        row("The proxy's health", proxy(), collapsed=True),
        row("Leases, sandboxes and pod directories", node(), collapsed=True),
    ]
    dashboard = {
        "uid": "hangup",
        "title": "hangup: stream leaks",
        "description": "Whether a node leaks, in which component, how fast, and when it will run out.",
        "tags": ["hangup", "kubernetes"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "5m",
        "templating": {"list": variables()},
        "panels": lay_out(verdict(), rows),
    }
    return json.dumps(dashboard, indent=2) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
