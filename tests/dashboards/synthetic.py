"""Made-up but seeded metrics for a cluster, labelled as different Prometheus set-ups label them."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

Labels = dict[str, str]
# A value for each minute; None where the series is absent.
Curve = Callable[[int], float | None]
Count = Callable[[int], int]
# The labels of every target that scrapes a component, given the node's name and address.
Layout = Callable[[str, str, str], list[Labels]]
Series = tuple[str, Labels, list[float | None]]

DAY = 86400


def none(_: int) -> int:
    return 0


def per_hour(count: float, start: int = 0) -> Count:
    return lambda minute: int(max(minute - start, 0) * count / 60)


def step(size: int, at: int) -> Count:
    return lambda minute: size if minute >= at else 0


@dataclass
class Node:
    """A busy, healthy node, unless a field says otherwise."""

    name: str
    hangup: Callable[[int], bool] = lambda _: True
    # The node's guard, or None for a release with no takeover.
    guard: Callable[[int], str | None] = lambda _: "takeover"
    # Sessions that come and go between two scrapes, at most.
    churn: int = 20
    lasting_sessions: Count = lambda _: 3
    # Further lasting sessions, which go through the kubelet whatever the node's guard is.
    relayed_sessions: Count = none
    stranded_streams: Count = none
    followed_logs: Count = none
    # Further sessions and logs, which an older process holds while it drains.
    draining: Count = none
    pods: Count = lambda _: 30
    lost_fds: Mapping[str, Count] = field(default_factory=dict)
    kubelet_fd_limit: int = 1_000_000
    # By component and series: a curve that replaces the healthy one.
    faults: Mapping[tuple[str, str], Curve] = field(default_factory=dict)


def scrape(node: Node, minute: int, dice: random.Random) -> dict[tuple[str, str], float]:
    """Each target is scraped at its own moment, and so sees other short sessions."""

    old = node.draining(minute)

    def live() -> int:
        burst = 200 if node.churn and minute % 47 < 3 else 0
        return node.lasting_sessions(minute) + old + dice.randint(0, node.churn) + burst

    def lost(component: str) -> int:
        return node.lost_fds.get(component, none)(minute)

    stranded, logs, pods = node.stranded_streams(minute), node.followed_logs(minute) + old, node.pods(minute)
    guard, relayed = node.guard(minute), node.relayed_sessions(minute)
    takes_over = node.hangup(minute) and guard in ("takeover", "unproven")
    # A request is in flight for a moment while the kubelet authorizes it, even if it is then taken over.
    through_kubelet = int(dice.random() < node.churn / 50) if takes_over else live()
    streams, sessions = through_kubelet + relayed + stranded, live() + relayed
    probes = dice.randint(0, min(node.churn, 4))
    opened = node.churn * minute
    request = 'long_running="true",method="POST",path="exec",server_type="readwrite"'
    log_request = 'long_running="false",method="GET",path="containerLogs",server_type="readwrite"'
    kubelet = {
        f'kubelet_node_name{{node="{node.name}"}}': 1,
        "process_open_fds": 22
        + probes
        + 2 * streams
        + (3 if node.hangup(minute) else 2) * logs
        + lost("kubelet"),
        "process_max_fds": node.kubelet_fd_limit,
        "kubelet_running_pods": pods,
        'kubelet_running_containers{container_state="running"}': 2 * pods,
        'kubelet_running_containers{container_state="exited"}': 5,
    }
    if streams or opened:
        kubelet[f"kubelet_http_inflight_requests{{{request}}}"] = streams
        kubelet[f"kubelet_http_requests_total{{{request}}}"] = opened
    if logs:
        kubelet[f"kubelet_http_inflight_requests{{{log_request}}}"] = logs
    containerd = {
        "process_open_fds": 19 + 20 * pods + 5 * (live() + relayed) + 7 * stranded + lost("containerd"),
        "process_max_fds": 1_048_576,
    }
    hangup = {
        "up": 1,
        "hangup_active_sessions": sessions - old,
        "hangup_max_sessions": 10_000,
        "hangup_connections": 2,
        "hangup_redirect_enabled": 1,
        "hangup_redirect_active": int(minute > 0),
        "hangup_draining": 0,
        "hangup_client_ca_bundle_stale": 0,
        "hangup_process_open_fds": 22 + 2 * (sessions - old) + logs - old + lost("hangup"),
        "hangup_process_max_fds": 1_048_576,
        "hangup_process_start_time_seconds": 0,
        "hangup_sessions_opened_total": opened - opened // 10,
        "hangup_upgrades_refused_total": opened // 10,
        'hangup_refusals_total{cause="bad_request"}': minute,
        # One restart of the kubelet.
        'hangup_refusals_total{cause="kubelet_unreachable"}': step(40, at=100)(minute),
        'hangup_certificate_expiry_timestamp_seconds{certificate="serving"}': 30 * DAY,
        'hangup_certificate_reload_failing{certificate="serving"}': int(minute == 90),
        'hangup_log_lines_dropped_total{log="audit"}': 0,
        'hangup_node_pool_leases{network="pods",subnet="10.1.0.0/24"}': pods,
        'hangup_node_pool_addresses{network="pods",subnet="10.1.0.0/24"}': 253,
        'hangup_node_findings{kind="stale_lease"}': 0,
        'hangup_node_findings{kind="orphaned_exec"}': 2,
    }
    if guard is None:
        guards = {"pending": sessions - sessions // 3, "socket": sessions // 3, "pacer": 0, "none": 0}
    else:
        guards = {"takeover": 0, "pacer": 0, "none": relayed}
        guards["takeover" if takes_over else guard] += sessions - relayed
        hangup |= {"hangup_followed_logs": logs, "hangup_draining_sessions": 2 * old}
        hangup |= {f'hangup_guard{{guard="{each}"}}': int(each == guard) for each in ("unproven", *guards)}
    hangup |= {f'hangup_session_guards{{guard="{each}"}}': count for each, count in guards.items()}
    targets = {
        "kubelet": kubelet,
        "containerd": containerd,
        "hangup": hangup if node.hangup(minute) else {},
        "apiserver": {"requests": live() + relayed + stranded},
    }
    return {(component, name): value for component, its in targets.items() for name, value in its.items()}


def cluster(
    nodes: Sequence[Node], layout: Layout, minutes: range, apiserver_leak: Count = none
) -> Iterator[Series]:
    requests = [float(apiserver_leak(minute)) for minute in minutes]
    for number, node in enumerate(nodes):
        dice = random.Random(node.name)
        scrapes = [scrape(node, minute, dice) for minute in minutes]
        curves: dict[tuple[str, str], list[float | None]] = {
            key: [each.get(key) for each in scrapes] for key in sorted(set().union(*scrapes))
        }
        curves |= {key: [fault(minute) for minute in minutes] for key, fault in node.faults.items()}
        for (component, series), values in curves.items():
            if component == "apiserver":
                requests = [total + (value or 0) for total, value in zip(requests, values, strict=True)]
                continue
            name, _, own = series.removesuffix("}").partition("{")
            labels = dict(pair.replace('"', "").split("=") for pair in own.split(",") if pair)
            for target in layout(component, node.name, f"10.0.{number // 250}.{number % 250}"):
                yield name, target | renamed(labels, target), values
    for target in layout("apiserver", "", "10.9.0.1"):
        labels = target | {"resource": "pods", "subresource": "exec"}
        yield "apiserver_longrunning_requests", labels, list(requests)


def renamed(labels: Labels, target: Labels) -> Labels:
    """A series's own label makes way for a different one of its target."""
    return {
        key if target.get(key, value) == value else f"exported_{key}": value for key, value in labels.items()
    }


def selector(name: str, labels: Mapping[str, str]) -> str:
    return name + "{" + ",".join(f'{label}="{value}"' for label, value in labels.items() if value) + "}"


def shipped_config(component: str, node: str, address: str) -> list[Labels]:
    return [{"job": component, "instance": node or f"{address}:6443", "node": node}]


def kube_prometheus_stack(component: str, node: str, address: str) -> list[Labels]:
    """With the second kubelet Service that a reinstall leaves behind, so that each kubelet is there twice."""
    if component == "kubelet":
        labels = {"job": "kubelet", "instance": f"{address}:10250", "node": node, "metrics_path": "/metrics"}
        return [labels | {"namespace": "kube-system", "service": name} for name in ("kubelet", "old-kubelet")]
    if component == "hangup":
        labels = {"job": "hangup", "instance": f"{address}:10261", "node": node}
        return [labels | {"namespace": "kube-system", "pod": f"hangup-{node}"}]
    return shipped_config(component, node, address)


def prometheus_chart(component: str, node: str, address: str) -> list[Labels]:
    """prometheus-community's plain chart: other job names, and no node label on a kubelet's series."""
    if component == "kubelet":
        return [{"job": "kubernetes-nodes", "instance": node, "kubernetes_io_hostname": node}]
    if component == "apiserver":
        return [{"job": "kubernetes-api-servers", "instance": f"{address}:443"}]
    return shipped_config(component, node, address)


def in_cluster(name: str, layout: Layout) -> Layout:
    return lambda *target: [labels | {"cluster": name} for labels in layout(*target)]
