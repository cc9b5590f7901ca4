//! Every metric. Their names and labels are a promise to users.

use super::{LabelSet, Metric, MetricFamily, Shape};
use crate::model::{
    Fate, Guard, GuardLabel, Kind, Protocol, Reason, Refusal, ResumeOutcome, StandDownCause, State,
    StockCause, TakeoverOutcome, Translation,
};

const KIND: LabelSet = ("kind", Kind::LABELS);
const PROTOCOL: LabelSet = ("protocol", Protocol::LABELS);
const REASON: LabelSet = ("reason", Reason::LABELS);
const CERTIFICATE: LabelSet = ("certificate", &["serving", "client_ca", "node_ca"]);
const POOL: [LabelSet; 2] = [("network", &[]), ("subnet", &[])];
pub const AUDIT_CHECKS: &[&str] = &["sockets", "network", "pods"];
#[rustfmt::skip]
pub const FINDING_KINDS: &[&str] = &[
    "stranded_socket", "stalled_socket", "orphaned_exec", "stale_lease", "dead_sandbox", "stuck_pod",
    "orphaned_directory", "unreadable_file",
];
const STATUS_CLASSES: &[&str] = &["1xx", "2xx", "3xx", "4xx", "5xx"];

pub fn status_class(status: u16) -> &'static str {
    STATUS_CLASSES[usize::from(status / 100).clamp(1, STATUS_CLASSES.len()) - 1]
}

macro_rules! catalog {
    ($(#[$doc:meta])* $group:ident; $($name:ident: $labels:literal = $shape:ident($id:literal, $sets:expr, $help:literal $(, $buckets:expr)?);)+) => {
        $(pub static $name: Metric<$labels> = Metric::new(Shape::$shape $(($buckets))?, $id, &$sets, $help);)+
        $(#[$doc])*
        pub static $group: &[&MetricFamily] = &[$(&$name.0),+];
    };
}

catalog! {
    /// The exporter starts these at zero.
    ALWAYS;
    SESSIONS: 3 = Gauge("hangup_sessions", [KIND, PROTOCOL, ("state", State::LABELS)],
        "Sessions now, also those of this node's draining processes. Every state after open is half-closed.");
    ACTIVE_SESSIONS: 0 = Gauge("hangup_active_sessions", [], "This process's sessions now, of every kind and in every state.");
    DRAINING_SESSIONS: 0 = Gauge("hangup_draining_sessions", [], "Sessions and followed logs that keep a draining process on this node running.");
    MAX_SESSIONS: 0 = Gauge("hangup_max_sessions", [], "The value of --max-sessions.");
    STALLED_SESSIONS: 1 = Gauge("hangup_stalled_sessions", [("waiting", &["client_read", "runtime_read"])],
        "Sessions in which bytes wait and none has moved for 10 seconds.");
    OLDEST_SESSION: 0 = Gauge("hangup_oldest_session_age_seconds", [], "Age of the oldest session.");
    BUFFERED_BYTES: 0 = Gauge("hangup_buffered_bytes", [], "Memory for sessions' undelivered bytes, large kernel buffers included.");
    MAX_BUFFERED_BYTES: 0 = Gauge("hangup_max_buffered_bytes", [], "The value of --max-buffered-bytes, given or by default.");
    MEMORY_TIGHT: 0 = Gauge("hangup_memory_tight", [], "1 while --max-buffered-bytes gives new sessions small buffers.");
    SESSION_GUARDS: 1 = Gauge("hangup_session_guards", [("guard", Guard::LABELS)],
        "Sessions now, by what keeps them from leaving the kubelet blocked.");
    GUARD: 1 = Gauge("hangup_guard", [("guard", GuardLabel::LABELS)], "1 for the guard that a new session would get.");
    TAKEOVERS: 1 = Counter("hangup_takeovers_total", [("outcome", TakeoverOutcome::LABELS)],
        "Attempts to take a session over. With any outcome but taken_over, the session goes through the kubelet.");
    TRANSLATIONS: 1 = Counter("hangup_translations_total", [("outcome", Translation::LABELS)],
        "Upgrades to WebSocket v5 or the tunnel: translated to SPDY, or why they were relayed.");
    RESETS_WITHHELD: 0 = Counter("hangup_forward_resets_withheld_total", [],
        "Reports of one reset connection that were kept from ending a port-forward.");
    UNDECIDED_STALLS: 0 = Counter("hangup_undecided_stalls_total", [],
        "Times that overdue input could not be read on, and no probe reaches its client.");
    SESSIONS_OPENED: 2 = Counter("hangup_sessions_opened_total", [KIND, PROTOCOL],
        "Upgrades that the kubelet accepted.");
    SESSIONS_CLOSED: 2 = Counter("hangup_sessions_closed_total", [KIND, REASON], "Sessions ended, by their one reason, as in the audit line.");
    ABNORMAL_ENDS: 2 = Counter("hangup_abnormal_ends_total", [("namespace", &[]), ("reason", &[])],
        "Sessions that ended abnormally. The reason is one of the [causes](causes.md). After 100 namespaces, further ones count as _other.");
    EVENTS: 1 = Counter("hangup_events_total", [("outcome", &["sent", "limited", "failed"])],
        "Events for abnormal ends: created, left out by the rate limits, or not taken by the apiserver.");
    SESSION_BYTES: 1 = Counter("hangup_session_bytes_total", [("direction", &["in", "out"])],
        "Payload passed on: in goes to the pod, out to the client.");
    SESSION_DURATION: 1 = Histogram("hangup_session_duration_seconds", [KIND],
        "Time from a session's 101 to its end.",
        &[0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 120.0, 600.0, 3600.0, 14_400.0, 86_400.0]);
    UPGRADE_DURATION: 0 = Histogram("hangup_upgrade_duration_seconds", [],
        "Time from an upgrade request to the kubelet's 101.",
        &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0]);
    FAILURES_REPORTED: 1 = Counter("hangup_failures_reported_total", [REASON],
        "Failure statuses written where the client would have seen none.");
    OBSERVED_CUTS: 1 = Counter("hangup_observed_cuts_total",
        [("reason", &["idle_timeout", "stall_timeout", "blind_stall_timeout", "max_age"])],
        "Deadlines that would have ended a session without --observe.");
    POLICY_RULES: 0 = Gauge("hangup_policy_rules", [], "Rules in force from --policy.");
    POLICY_RELOAD_FAILING: 0 = Gauge("hangup_policy_reload_failing", [],
        "1 while the --policy file is unusable and the last good one is in force.");
    POLICY_CUTS: 1 = Counter("hangup_policy_cuts_total", [("reason", &["idle_timeout", "stall_timeout", "max_age"])],
        "Sessions ended by a deadline that a policy rule set. The audit line names the rule.");
    ABANDONED_COMMANDS: 1 = Counter("hangup_abandoned_commands_total", [("outcome", Fate::LABELS)],
        "Execs whose session ended before their command, by what became of the command.");
    PACING_SUSPENSIONS: 1 = Counter("hangup_pacing_suspensions_total", [("cause", &["output_blocked", "no_echo"])],
        "Times that input was let through unpaced.");
    UNGUARDED_CLOSES: 0 = Counter("hangup_unguarded_closes_total", [],
        "Sessions ended with so much input unconfirmed that the kubelet may be blocked.");
    UNPARSED_STREAMS: 0 = Counter("hangup_unparsed_streams_total", [],
        "Streams relayed unread, with socket-level deadlines only.");

    FOLLOWED_LOGS: 0 = Gauge("hangup_followed_logs", [], "Logs that are being followed now. The metrics of sessions leave them out.");
    LOG_RESUMES: 1 = Counter("hangup_log_resumes_total", [("outcome", ResumeOutcome::LABELS)],
        "Followed logs whose response from the kubelet broke. With any outcome but resumed, the log ended with a line that says why.");

    REQUESTS: 1 = Counter("hangup_requests_total", [("code", STATUS_CLASSES)], "HTTP responses, by class.");
    UPGRADES_REFUSED: 2 = Counter("hangup_upgrades_refused_total",
        [("protocol", &["spdy", "websocket"]), ("code", STATUS_CLASSES)],
        "Upgrades that the kubelet answered with something other than 101.");
    REFUSALS: 1 = Counter("hangup_refusals_total", [("cause", Refusal::LABELS)],
        "Requests that hangup answered itself. It never does so to deny access.");
    CONNECTIONS: 0 = Gauge("hangup_connections", [], "Client connections that are not sessions.");
    CONNECTION_ERRORS: 1 = Counter("hangup_connection_errors_total",
        [("cause", &["accept", "overload", "direct", "tls", "http", "handshake_timeout", "dead_peer"])],
        "Client connections that failed outside a session. overload is one closed for --max-connections, and direct one that dialled --listen under --redirect.");

    CERTIFICATE_EXPIRY: 1 = Gauge("hangup_certificate_expiry_timestamp_seconds", [("certificate", &[])],
        "When the certificate in use expires; for the client CA bundle, its last certificate to do so.");
    CERTIFICATE_RELOAD_FAILING: 1 = Gauge("hangup_certificate_reload_failing", [CERTIFICATE],
        "1 while the files on disk are unusable and the last good ones are in use.");
    CERTIFICATE_RELOAD_ERRORS: 1 = Counter("hangup_certificate_reload_errors_total", [CERTIFICATE],
        "Times that the files on disk became unusable.");
    LINES_DROPPED: 1 = Counter("hangup_log_lines_dropped_total", [("log", &["log", "audit", "history", "events"])],
        "Lines lost because their destination was blocked or failing.");

    REDIRECT_ENABLED: 0 = Gauge("hangup_redirect_enabled", [], "1 with --redirect.");
    REDIRECT_ACTIVE: 0 = Gauge("hangup_redirect_active", [],
        "1 while --redirect steers the kubelet's new connections to this process.");
    REDIRECT_STOOD_DOWN: 1 = Gauge("hangup_redirect_stood_down", [("cause", StandDownCause::LABELS)],
        "1 while the redirect has stood down because steered connections do not arrive.");
    OBSERVING: 0 = Gauge("hangup_observing", [], "1 with --observe.");
    REFUSED: 1 = Gauge("hangup_auto_trust_refused", [("cause", StockCause::LABELS)],
        "1 while --auto-trust or --await-setup leaves this node stock on purpose.");
    DRAINING: 0 = Gauge("hangup_draining", [], "1 once the process has been told to stop.");
    BUNDLE_STALE: 0 = Gauge("hangup_client_ca_bundle_stale", [],
        "1 while the kubelet's client CA bundle cannot be brought in step with the cluster's CA.");
    BUNDLE_UNWATCHED: 0 = Gauge("hangup_client_ca_bundle_unwatched", [],
        "1 while the cluster's CA file is out of view, so that a rotation needs `hangup setup` on the node.");

    BUILD_INFO: 1 = Gauge("hangup_build_info", [("version", &[])], "Always 1.");
    TASKS: 0 = Gauge("hangup_tasks", [], "Tasks alive on the threads that move bytes.");
    OPEN_FDS: 0 = Gauge("hangup_process_open_fds", [], "Open file descriptors.");
    MAX_FDS: 0 = Gauge("hangup_process_max_fds", [], "The limit on open file descriptors.");
    RESIDENT_MEMORY: 0 = Gauge("hangup_process_resident_memory_bytes", [], "Resident memory.");
    START_TIME: 0 = Gauge("hangup_process_start_time_seconds", [], "When the process started.");
}

catalog! {
    /// The exporter writes these out itself, because the library's counters hold whole numbers only.
    #[cfg(test)]
    FRACTIONAL;
    CPU_SECONDS: 0 = Counter("hangup_process_cpu_seconds_total", [], "CPU time used.");
}

catalog! {
    BACKSTOP;
    BACKSTOP_OUTCOMES: 1 = Counter("hangup_node_backstop_total", [("outcome", &["clear", "destroyed", "denied", "observed"])],
        "The kubelet's blocked sockets that had no client, by what became of them. clear needed no help, and the last two are still stranded.");
    BACKSTOP_WATCHED: 1 = Gauge("hangup_node_backstop_sessions", [("state", &["watching"])],
        "The kubelet's blocked sockets that had no client at the last sweep.");
}

catalog! {
    NODE_AUDIT;
    NODE_FINDINGS: 1 = Gauge("hangup_node_findings", [("kind", FINDING_KINDS)], "Leaks in the last audit that could decide.");
    NODE_UNJUDGED: 0 = Gauge("hangup_node_unjudged", [], "Things that the last audit could neither clear nor call a leak.");
    NODE_CHECK_UP: 1 = Gauge("hangup_node_check_up", [("check", AUDIT_CHECKS)],
        "1 if the last audit could decide this check, 0 if the answer is unknown.");
    NODE_POOL_LEASES: 2 = Gauge("hangup_node_pool_leases", POOL, "Addresses leased from a host-local pool, for at most 32 pools.");
    NODE_POOL_ADDRESSES: 2 = Gauge("hangup_node_pool_addresses", POOL, "The size of a host-local pool; 0 once it is gone.");
    NODE_LAST_AUDIT: 0 = Gauge("hangup_node_audit_timestamp_seconds", [], "Unix time at which the last audit ended.");
}
