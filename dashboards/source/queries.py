"""The PromQL that finds leaks. docs/alerts.md explains the method; rules.yaml records the same values.

Every function returns a whole operand, with the labels `cluster` and `node` unless it says otherwise.
"""

from collections.abc import Mapping

CLUSTER = 'cluster=~"$cluster"'
SELECTED = f'{CLUSTER},node=~"$node"'
# Not every Prometheus gives a kubelet's series a node label; `per_kubelet` adds it and filters on it.
KUBELET = f'{CLUSTER},job=~"$kubelet_job"'
CONTAINERD = f'{SELECTED},job="containerd"'
TARGET = "cluster,job,instance"
STREAM_PATHS = "exec|attach|portForward"
TOP_NODES = 10


def per_node(series: str, aggregation: str = "max") -> str:
    return f"{aggregation} by(cluster,node)({series})"


def ours(name: str, *matchers: str) -> str:
    """A selector for one of hangup's metrics on the selected nodes."""
    return f"hangup_{name}{{{','.join([SELECTED, *matchers])}}}"


def per_kubelet(series: str, nodes: str = SELECTED) -> str:
    # Each side is cut to one row, for a kubelet that is scraped twice or whose address another node took.
    names = f"topk by({TARGET})(1,kubelet_node_name{{{nodes}}})"
    return per_node(f"max by({TARGET})({series}) * on({TARGET}) group_left(node) {names}")


KUBELETS = per_node(f"kubelet_node_name{{{SELECTED}}}", "group")
# Not a sum: during a rollout two targets have one address, and the same process answers for both.
SESSIONS = per_node(ours("active_sessions"))
# A session that was taken over is in none of the kubelet's metrics, so it can explain no stream there.
RELAYED = per_node("sum without(guard)(" + ours("session_guards", 'guard!="takeover"') + ")")
# 1 or 0 for each kubelet. During a rollout, one process that takes the traffic is enough.
_TAKES_TRAFFIC = (
    f"{per_node(ours('redirect_enabled') + ' == ' + ours('redirect_active'), 'group')}"
    f" unless {per_node(ours('auto_trust_refused') + ' == 1')}"
)
UNPROTECTED = f"(0*({_TAKES_TRAFFIC}) and {KUBELETS} or {KUBELETS})"


def in_flight(paths: str, *, lasting: bool = False, nodes: str = SELECTED) -> str:
    """The kubelet's open requests. It has no series for a path until the first request."""
    series = f'kubelet_http_inflight_requests{{{KUBELET},path=~"{paths}"}}'
    if lasting:
        series = f"min_over_time({series}[$settle])"
    return per_kubelet(f"sum without(method,path,long_running,server_type)({series})", nodes)


def carried(*, lasting: bool = False, nodes: str = SELECTED) -> str:
    """Rows that add up to what the runtime and apiserver hold: the kubelet's, and those taken over."""
    series = f'hangup_session_guards{{{nodes},guard="takeover"}}'
    if lasting:
        series = f"min_over_time({series}[$settle])"
    return f"{in_flight(STREAM_PATHS, lasting=lasting, nodes=nodes)} or max by(cluster,node,guard)({series})"


def or_zero(series: str) -> str:
    return f"({series} or 0*{KUBELETS})"


STREAMS = or_zero(in_flight(STREAM_PATHS))
# Without hangup no stream is known to be alive, so all of them count.
UNOWNED_STREAMS = f"clamp_min({STREAMS} - {or_zero(RELAYED)},0)"
CLUSTER_STREAMS = f"sum by(cluster)({carried(nodes=CLUSTER)})"
APISERVER_REQUESTS = f'apiserver_longrunning_requests{{{CLUSTER},resource="pods",subresource=~"%s"}}'
APISERVER_STREAMS = (
    f"max by(cluster)(sum by(cluster,job,service)({APISERVER_REQUESTS % 'exec|attach|portforward'}))"
)

OPEN_FDS = {
    "kubelet": per_kubelet(f"process_open_fds{{{KUBELET}}}"),
    "containerd": per_node(f"process_open_fds{{{CONTAINERD}}}"),
    "hangup": per_node(ours("process_open_fds")),
}
FD_LIMIT = {
    "kubelet": per_kubelet(f"process_max_fds{{{KUBELET}}}"),
    "containerd": per_node(f"process_max_fds{{{CONTAINERD}}}"),
    "hangup": per_node(ours("process_max_fds")),
}
SHARE_OF_LIMIT = {name: f"({OPEN_FDS[name]} / {FD_LIMIT[name]})" for name in OPEN_FDS}

LOGS = in_flight("containerLogs")
# hangup gives each log a connection of its own to the kubelet, where the apiserver would share one.
FDS_A_LOG = f"(3 + 0*{SESSIONS} or 2*{KUBELETS})"
# The lesser of the two counts. Streams come from the scrape that gave the descriptors, so a burst that only
# hangup saw causes no dip.
OWNED_STREAMS = or_zero(f"{in_flight(STREAM_PATHS)} < {RELAYED} or {RELAYED}")
KUBELET_FDS_IN_USE = f"(2*{OWNED_STREAMS} + {or_zero(f'{LOGS} * {FDS_A_LOG}')})"
HANGUP_FDS_LEFT = per_node(
    f"{ours('process_open_fds')} - 2*{ours('active_sessions')} - {ours('connections')}"
)
CONTAINERD_FDS_FOR_PODS = per_kubelet(
    f"4*kubelet_running_pods{{{KUBELET}}} + ignoring(container_state)"
    f' 8*kubelet_running_containers{{{KUBELET},container_state="running"}}'
)
UNEXPLAINED_FDS = {
    "kubelet": f"({OPEN_FDS['kubelet']} - {KUBELET_FDS_IN_USE})",
    "containerd": f"({OPEN_FDS['containerd']} - {CONTAINERD_FDS_FOR_PODS}"
    f" - 5*{or_zero(per_node(carried(lasting=True), 'sum'))})",
    "hangup": f"({HANGUP_FDS_LEFT} - ({LOGS} or 0*{SESSIONS}))",
    # The apiserver does not say which node a stream goes to, so this one is for a whole cluster.
    "apiserver": f"(2*({APISERVER_STREAMS} - {CLUSTER_STREAMS}))",
}
# Higher where what is in use can only be estimated.
LEAST_RISE = {"kubelet": 10, "containerd": 50, "hangup": 10, "apiserver": 50}


def floor(series: str, when: str = "") -> str:
    """The level under the bursts. A minimum would follow the dips that come of scraping at two moments."""
    return f"quantile_over_time(0.2,{series}[$settle:]{when})"


def floor_before(series: str, windows: int) -> str:
    """PromQL cannot double a duration, so two windows back is one window before one window back."""
    back = " offset ${window}s"
    return floor(series, back) if windows == 1 else f"last_over_time({floor(series, back)}[$settle:]{back})"


def leak_per_hour(component: str) -> str:
    """Has a row only where the floor rose in each of the last two windows."""
    series, least = UNEXPLAINED_FDS[component], LEAST_RISE[component]
    now, before, earlier = floor(series), floor_before(series, 1), floor_before(series, 2)
    return f"(({now}\n - {before} >= {least}\n and {before}\n - {earlier} >= {least}) * 3600/$window)"


def by_component(series: Mapping[str, str]) -> str:
    """Joins one query for each component, and adds the label `component`."""
    tagged = (f'label_replace({query},"component","{name}","","")' for name, query in series.items())
    return "(" + "\nor ".join(tagged) + ")"


LEAKS = by_component({name: leak_per_hour(name) for name in UNEXPLAINED_FDS})
SECONDS_LEFT = by_component(
    {name: f"3600*({FD_LIMIT[name]} - {OPEN_FDS[name]}) / {leak_per_hour(name)}" for name in OPEN_FDS}
)
STRANDED_STREAMS = f"(floor({floor(UNOWNED_STREAMS)}) and {SESSIONS})"
LEFTOVERS = ours("node_findings", 'kind=~"stale_lease|dead_sandbox|stuck_pod|orphaned_directory"')

# The first that has a row wins.
VERDICT = "\nor ".join(
    [
        f"4*group({by_component(SHARE_OF_LIMIT)} > 0.8)",
        f"3*group({LEAKS})",
        f"2*group({STRANDED_STREAMS} > 0 or {LEFTOVERS} > 0)",
        f"0*group({KUBELETS} and {floor_before(KUBELETS, 2)})",
        f"group({KUBELETS})",
    ]
)


def worst_nodes(series: str) -> str:
    """The nodes that are highest at the end of the graph. A plain topk picks anew at every step."""
    return f"{series} and topk({TOP_NODES},{floor(series, ' @ end()')})"
