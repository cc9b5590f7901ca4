//! `hangup serve`: starts the proxy, and keeps everything but traffic off its threads.

mod flags;
mod listen;
mod node;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

pub use flags::Args;
use listen::Sockets;

use crate::admin::endpoint::Status;
use crate::identity::{Files, Store};
use crate::proxy::Proxy;
use crate::session::Registry;
use crate::telemetry::{Audit, Exporter, Spool, log};

/// How often certificate files are compared with the ones in use.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
const READINESS_POLL: Duration = Duration::from_millis(50);
const UNGUARDED_QUEUE: usize = 1024;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let log = log::install(args.logs.log_format, args.logs.log_level).context("cannot start the log")?;
    let exporter = Exporter::install().context("cannot start the metrics")?;
    let audit = audit(&args.logs)?;
    raise_descriptor_limit();

    let data_plane = DataPlane::start(args.threads).context("--threads: cannot start them")?;
    let control = Builder::new_current_thread().enable_all().build().context("cannot start the runtime")?;
    let result = control.block_on(serve(&args, exporter, audit.clone(), &data_plane.handle));
    data_plane.stop();
    // Drops the tasks, and so removes the admin socket.
    control.shutdown_background();
    audit.spool.iter().chain([&log]).for_each(|spool| spool.flush(FLUSH_PATIENCE));
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(args: &Args, exporter: Exporter, audit: Audit, data_plane: &Handle) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let identity = Arc::new(Store::from_files(files(&args.certificates))?);
    let (unguarded, backstop) = mpsc::channel(UNGUARDED_QUEUE);
    let registry = Registry::new(args.session_limits(), audit, Some(unguarded));
    let status = Status::new(exporter.clone(), data_plane.clone());
    let config = args.proxy_config();
    let sockets = Sockets::open(args).await?;
    let listener = listen::listen(sockets.proxy.try_clone()?, sockets.addresses.listen)?;
    let address = listener.local_addr()?;
    node::start(&args.node, &config.policy, backstop)?;

    // Start-up has succeeded, so the log may begin.
    let (offer, mut predecessors) = sockets.start(&registry, &status)?;
    let proxy = Proxy::new(config, identity.clone(), registry);
    status.proxy.get_or_init(|| proxy.clone());
    tokio::spawn(keep_house(identity, exporter));
    // While a predecessor serves, a process that does not work must take none of its traffic.
    tokio::select! {
        biased;
        () = predecessors.retired() => {}
        () = until_ready(&status) => {}
        () = stop_signal() => return Ok(()),
    }
    let accepting = data_plane.spawn(proxy.clone().serve(listener));
    tracing::info!(%address, upstream = %args.upstream, version = env!("CARGO_PKG_VERSION"), "listening");

    tokio::select! {
        () = stop_signal() => {}
        result = accepting => return result?.context("--listen: cannot accept connections"),
    }
    tracing::info!("draining");
    offer.withdraw();
    status.draining.cancel();
    let timeout = flags::unless_zero(args.drain_timeout).unwrap_or(Duration::MAX);
    // A second signal cuts the drain short.
    proxy.drain(async { drop(tokio::time::timeout(timeout, stop_signal()).await) }).await;
    Ok(())
}

async fn until_ready(status: &Status) {
    while status.ready().await.is_err() {
        tokio::time::sleep(READINESS_POLL).await;
    }
}

async fn keep_house(identity: Arc<Store>, exporter: Exporter) {
    loop {
        tokio::time::sleep(HOUSEKEEPING).await;
        identity.reload();
        exporter.upkeep();
    }
}

fn files(flags: &flags::Certificates) -> Files {
    Files {
        tls_cert: flags.tls_cert.clone(),
        tls_key: flags.tls_key.as_ref().unwrap_or(&flags.tls_cert).clone(),
        client_ca: flags.client_ca.clone(),
        node_ca_cert: flags.node_ca_cert.clone(),
        node_ca_key: flags.node_ca_key.as_ref().unwrap_or(&flags.node_ca_cert).clone(),
    }
}

fn audit(flags: &flags::Logs) -> anyhow::Result<Audit> {
    let path = &flags.audit_log;
    let spool = match path.to_str() {
        Some("off") => None,
        Some("-") => Some(Spool::start("audit", std::io::stdout())?),
        Some(_) | None => {
            let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
            Some(Spool::start(
                "audit",
                file.with_context(|| format!("--audit-log: cannot open {}", path.display()))?,
            )?)
        }
    };
    Ok(Audit { spool, commands: flags.audit_commands })
}

/// Each session takes two descriptors, and the usual soft limit is 1024.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails we make do, and `hangup_process_max_fds` shows with what.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// The runtime that moves bytes.
struct DataPlane {
    handle: Handle,
    stop: oneshot::Sender<()>,
    thread: std::thread::JoinHandle<()>,
}

impl DataPlane {
    fn start(threads: usize) -> std::io::Result<Self> {
        let mut builder =
            if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime = builder.worker_threads(threads).thread_name("proxy").enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new()
            .name("proxy".into())
            .spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self { handle, stop, thread })
    }

    /// Drops every task, so that each session that is left records its close.
    fn stop(self) {
        drop(self.stop);
        // A panic there has been logged.
        let _ = self.thread.join();
    }
}
