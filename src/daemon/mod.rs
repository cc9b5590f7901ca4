//! The life of a serving process: its start, readiness, handover, upkeep and drain.
//!
//! Everything but traffic runs on a control thread, so that it cannot delay a session.

mod admin_server;
mod audit;
mod commands;
mod config;
mod data_plane;
mod listen;
mod malloc_trim;
mod metrics_server;
mod node;
mod phase;
mod policy;
mod readiness;
mod shared_gauges;
mod steering;
mod trust;
mod upkeep;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use admin_server::AdminServer;
pub use config::Config;
use data_plane::DataPlane;
use listen::Listeners;
use metrics_server::MetricsServer;
pub use node::NodeJobs;
use phase::ProcessPhase;
use readiness::Readiness;

use crate::admin::handover::{SocketOffer, claim_metrics_port, until_retired};
use crate::blocking::spawn_thread;
use crate::history::History;
use crate::host::memory;
use crate::model::flag_values::OnOff;
use crate::policy::Follower;
use crate::proxy::{Proxy, ProxyConfig};
use crate::redirect::{MARK, Redirect};
use crate::session::Registry;
use crate::takeover::{Guards, NodeGuard};
use crate::telemetry::{Audit, Exporter, catalog, log};

/// Closing the listener at once would reset the connections that were steered to it a moment ago.
const HANDSHAKES_IN_FLIGHT: Duration = Duration::from_millis(300);
/// A warning garbles a terminal's screen, so a session that has longer than this is left in peace.
const FIRST_WARNING: Duration = Duration::from_secs(600);
const LAST_WARNING: Duration = Duration::from_secs(30);
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// Serves until a signal comes and the drain is over. A process can call this only once.
pub fn run(config: &Config, jobs: &NodeJobs) -> anyhow::Result<()> {
    let log = log::install(config.logs.log_format, config.logs.log_level).context("cannot start the log")?;
    let exporter = Exporter::install().context("cannot start the metrics")?;
    let (audit, history) = audit::start(config, jobs.audit.node_name.as_deref())?;
    raise_descriptor_limit();

    let data_plane = DataPlane::start(config.threads).context("--threads: cannot start them")?;
    let control = Builder::new_current_thread().enable_all().build().context("cannot start the runtime")?;
    let result = control.block_on(serve(config, jobs, exporter, audit.clone(), &data_plane.handle));
    data_plane.stop();
    // Drops the tasks, and so removes the admin socket.
    control.shutdown_background();
    audit.spools().chain([&log]).for_each(|spool| spool.flush(FLUSH_PATIENCE));
    history.into_iter().for_each(History::finish);
    result
}

async fn serve(
    config: &Config,
    jobs: &NodeJobs,
    exporter: Exporter,
    audit: Audit,
    data_plane: &Handle,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Log rotation and closing terminals send SIGHUP. Dying of it would fail every session in silence.
    let _ignored = signal(SignalKind::hangup())?;
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let policy_file = config.policy.as_deref().map(Follower::start).transpose().context("--policy")?;
    let start = trust::CertificateSource::new(config)?;
    let (upstream, folder) = (start.upstream, start.folder.clone());
    let Listeners { addresses, proxy: socket, predecessors, metrics, metrics_are_shared, admin, probes } =
        Listeners::open(config, upstream).await?;
    let retired = until_retired(predecessors).shared();
    let guards = Arc::new(Guards::start(config.takeover == OnOff::On, config.pacing()));
    let phase = watch::Sender::new(ProcessPhase::Starting);
    let readiness = Arc::new(Readiness::new(phase.subscribe(), data_plane.clone(), config.redirect));
    let redirect =
        config.redirect.then(|| Redirect::install(&socket, upstream)).transpose().context("--redirect")?;
    if start.is_loaded() {
        listen::listen(&socket, addresses.listen)?;
    }

    // Start-up has succeeded, so the log may begin.
    let limits = config.session_limits.fitting(memory::of_container(), memory::of_machine());
    let registry = Registry::new(limits, audit);
    let backstop_obstacle = node::start(config, jobs, upstream)?;
    let commands = commands::CommandsThread::start(config, jobs, &registry)?;
    policy_file.map(|(follower, rules)| policy::follow(follower, rules, registry.clone())).transpose()?;
    let mut trusting = start.begin(phase.clone())?;
    let going_without =
        |what, error: &anyhow::Error| tracing::warn!(error = format!("{error:#}"), "serving no {what}");
    let metrics = metrics.inspect_err(|error| going_without("metrics", error)).ok();
    let offer = SocketOffer::new(addresses, socket.try_clone()?, metrics);
    let admin_socket = config.admin_socket.path().ok();
    let metrics_server = Arc::new(MetricsServer {
        exporter: exporter.clone(),
        readiness: readiness.clone(),
        guards: guards.clone(),
        registry: registry.clone(),
        admin_socket: admin_socket.clone().into(),
    });
    if let Some(probes) = probes {
        tokio::spawn(metrics_server.clone().serve_probes(probes));
    }
    if let Some(socket) = &offer.metrics {
        let listener = tokio::net::TcpListener::from_std(socket.try_clone()?.into())?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        let serving = metrics_server.serve_port(listener, offer.successors.subscribe());
        let (retired, phase) = (retired.clone(), phase.subscribe());
        tokio::spawn(async move {
            let mut _claim = Vec::new();
            if let Some(path) = admin_socket.filter(|_| metrics_are_shared) {
                retired.await;
                if !phase.borrow().is_draining() {
                    _claim = claim_metrics_port(&path, addresses).await;
                }
            }
            serving.await;
        });
    }
    let kills = tokio_util::task::TaskTracker::new();
    if let Ok((slot, listener)) = admin.inspect_err(|error| going_without("admin socket", error)) {
        let server = AdminServer {
            registry: registry.clone(),
            readiness: readiness.clone(),
            guards: guards.clone(),
            settings: config.settings(),
            way_of_trust: trusting.way.clone(),
            backstop_obstacle,
            kills: kills.clone(),
            offer: offer.clone(),
        };
        tokio::spawn(server.serve(slot, listener));
    }
    catalog::OBSERVING.gauge([]).set(u8::from(config.observe));
    if config.observe {
        tracing::warn!("--observe is on: deadlines are logged and counted, but end no session");
    }
    if let NodeGuard { label, obstacle: Some(why) } = guards.of_node() {
        tracing::warn!(why, guard = label.label(), "sessions go through the kubelet");
    }
    let prepare = async {
        let identity = trusting.identity(config.upstream.is_none().then_some(upstream)).await?;
        identity.restrict(config.tls())?;
        listen::listen(&socket, addresses.listen)?;
        let settings = ProxyConfig {
            upstream,
            upstream_mark: config.redirect.then_some(MARK),
            handshake_timeout: config.deadlines.handshake_timeout.0,
            settings: config.settings(),
            limits: config.proxy_limits,
            resume_logs: config.resume_logs == OnOff::On,
            guards,
        };
        let proxy = Proxy::new(settings, identity.clone(), registry.clone());
        phase.send_modify(|phase| phase.on_proxy_built(proxy.clone()));
        upkeep::start(identity, exporter, folder)?;
        tokio::spawn(upkeep::follow_kubelet(readiness.clone()));
        // The first caller must not be offered TLS that the kubelet refuses.
        let _ = readiness.works().await;
        // While a predecessor serves, a process that does not work must take none of its traffic.
        tokio::select! {
            biased;
            () = retired => {}
            () = readiness.until_it_works() => {}
        }
        anyhow::Ok(proxy)
    };
    let proxy = tokio::select! {
        proxy = prepare => proxy?,
        () = stop_signal() => return Ok(()),
    };
    let listener = TcpListener::from(socket);
    let address = listener.local_addr()?;
    let mut accepting = data_plane.spawn(proxy.clone().serve(listener));
    let holding = redirect.map(|redirect| tokio::spawn(steering::hold(redirect, readiness, proxy.clone())));
    tracing::info!(%address, %upstream, version = env!("CARGO_PKG_VERSION"), "listening");

    tokio::select! {
        () = stop_signal() => {}
        result = &mut accepting => return result?.context("--listen: cannot accept connections"),
    }
    tracing::info!("draining");
    offer.withdraw();
    phase.send_replace(ProcessPhase::Draining(proxy.clone()));
    if let Some(holding) = holding {
        let redirect = holding.await;
        tokio::time::sleep(HANDSHAKES_IN_FLIGHT).await;
        tokio::spawn(async move { drop((accepting.await, redirect)) });
    }
    if let Some(timeout) = config.drain_timeout.0 {
        tokio::spawn(warn_terminals(timeout, move |left| registry.warn_of_shutdown(left)));
    }
    let timeout = config.drain_timeout.0.unwrap_or(Duration::MAX);
    // A second signal cuts the drain short.
    let deadline = async { drop(tokio::time::timeout(timeout, stop_signal()).await) }.shared();
    proxy.drain(deadline.clone()).await;
    commands.finish(deadline).await;
    kills.close();
    kills.wait().await;
    Ok(())
}

/// Warns near the end of the drain, and again just before it.
async fn warn_terminals(timeout: Duration, mut warn: impl FnMut(Duration)) {
    let left = timeout.min(FIRST_WARNING);
    tokio::time::sleep(timeout - left).await;
    warn(left);
    if left >= LAST_WARNING * 2 {
        tokio::time::sleep(left - LAST_WARNING).await;
        warn(LAST_WARNING);
    }
}

/// Each session takes two descriptors, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the old limit stays, and `hangup_process_max_fds` shows it.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_drain_warns_only_near_its_end_and_a_long_one_twice() {
        for (timeout, expected) in [
            (86_400, vec![(85_800, 600), (86_370, 30)]),
            (300, vec![(0, 300), (270, 30)]),
            (40, vec![(0, 40)]),
        ] {
            let (start, mut warnings) = (tokio::time::Instant::now(), Vec::new());
            let note = |left: Duration| warnings.push((start.elapsed().as_secs(), left.as_secs()));
            warn_terminals(Duration::from_secs(timeout), note).await;
            assert_eq!(warnings, expected);
        }
    }
}
