//! Answers on the admin socket.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::geteuid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::phase::{ProcessPhase, until_draining};
use super::readiness::Readiness;
use crate::admin::handover::SocketOffer;
use crate::admin::kill_server;
use crate::admin::protocol::{self, Handling, ProcessStatus, Request, Response, Session, StockRefusal};
use crate::admin::socket::SocketSlot;
use crate::model::Obstacle;
use crate::session::{Registry, Settings};
use crate::takeover::{Guards, NodeGuard};

const MAX_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);
/// A `hangup kill` that runs in this process's container ends with the container, so it gets this long to report.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);
const TEND_INTERVAL: Duration = Duration::from_secs(1);

pub struct AdminServer {
    pub registry: Arc<Registry>,
    pub readiness: Arc<Readiness>,
    pub guards: Arc<Guards>,
    pub settings: Settings,
    pub way_of_trust: watch::Receiver<Option<&'static str>>,
    pub backstop_obstacle: watch::Receiver<Option<String>>,
    pub offer: Arc<SocketOffer>,
    /// The process waits for these before it exits, because a kill may end the last session of its drain.
    pub kills: TaskTracker,
}

impl AdminServer {
    pub async fn serve(self, mut slot: SocketSlot, mut listener: UnixListener) {
        let (server, connections) = (Arc::new(self), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let mut tend = tokio::time::interval(TEND_INTERVAL);
        while let Ok(permit) = connections.clone().acquire_owned().await {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => {
                        let server = server.clone();
                        tokio::spawn(async move {
                            let _permit = permit;
                            if let Err(error) = server.answer(stream).await {
                                tracing::debug!(%error, "an admin connection failed");
                            }
                        });
                    }
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                },
                _ = tend.tick() => listener = slot.tend().unwrap_or(listener),
            }
        }
    }

    async fn answer(&self, mut stream: UnixStream) -> io::Result<()> {
        let uid = stream.peer_cred()?.uid();
        let mut line = Vec::new();
        let mut reader = BufReader::new((&mut stream).take(protocol::MAX_REQUEST));
        timeout(PATIENCE, reader.read_until(b'\n', &mut line)).await??;
        let draining = self.readiness.phase.borrow().is_draining();
        let response = match protocol::decode(&line) {
            _ if ![0, geteuid().as_raw()].contains(&uid) => {
                Response::Error("only root and the proxy's own user may ask".into())
            }
            Ok(Request::Sessions) => {
                let (sessions, logs) = (self.registry.entries(), self.registry.logs());
                let sessions = sessions.iter().map(|entry| Session::new(&entry.session, draining));
                Response::Sessions(
                    sessions.chain(logs.iter().map(|log| Session::of_log(log, draining))).collect(),
                )
            }
            Ok(Request::Kill { ids, hang_up, note }) => {
                let ids: HashSet<_> = ids.into_iter().collect();
                tracing::info!(sessions = ids.len(), hang_up, uid, "killing sessions on request");
                let _killing = self.kills.token();
                let ended =
                    kill_server::kill(&self.registry, |id| ids.contains(&id), hang_up, note, uid).await;
                self.kills.spawn(tokio::time::sleep(TIME_TO_REPORT));
                Response::Ended(ended)
            }
            Ok(Request::Status) => Response::Status(Box::new(self.status().await)),
            Ok(Request::Takeover(wanted)) => {
                return self
                    .offer
                    .hand_over(stream, wanted, until_draining(self.readiness.phase.clone()))
                    .await;
            }
            Err(why) => Response::Error(why),
        };
        timeout(PATIENCE, stream.write_all(protocol::encode(response)?.as_bytes())).await?
    }

    async fn status(&self) -> ProcessStatus {
        let not_ready = self.readiness.ready().await.err();
        let (phase, NodeGuard { label, obstacle }) = (self.readiness.phase.borrow(), self.guards.of_node());
        ProcessStatus {
            addresses: self.offer.addresses,
            draining: phase.is_draining(),
            not_ready,
            redirect_active: self.readiness.redirect_active(),
            handling: Some(Handling {
                guard: label.label().into(),
                guard_obstacle: obstacle,
                backstop_obstacle: self.backstop_obstacle.borrow().clone(),
                translates: self.settings.translate,
            }),
            release: env!("CARGO_PKG_VERSION").into(),
            observing: self.settings.observe,
            trust: self.way_of_trust.borrow().map(Into::into),
            refused: match phase.clone() {
                ProcessPhase::Stock(Obstacle::Refusal { cause, detail, fix }, _) => {
                    Some(StockRefusal { cause: cause.label().into(), detail, fix })
                }
                _ => None,
            },
        }
    }
}
