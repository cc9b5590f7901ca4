//! Answers on the admin socket.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::geteuid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::endpoint::Status;
use super::handover::Offer;
use super::kill_server;
use super::protocol::{self, Handling, Process, Request, Response, Session};
use super::socket::Slot;
use crate::model::lock;
use crate::session::Registry;
use crate::takeover::NodeGuard;

const MAX_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);
const TEND_INTERVAL: Duration = Duration::from_secs(1);

pub struct Server {
    pub registry: Arc<Registry>,
    pub status: Arc<Status>,
    pub offer: Arc<Offer>,
}

impl Server {
    pub async fn serve(self, mut slot: Slot, mut listener: UnixListener) {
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
        let draining = self.status.draining.is_cancelled();
        let response = match protocol::decode(&line) {
            _ if ![0, geteuid().as_raw()].contains(&uid) => {
                Response::Error("only root and the proxy's own user may ask".into())
            }
            Ok(Request::Sessions) => Response::Sessions(
                self.registry.list().iter().map(|listing| Session::new(listing, draining)).collect(),
            ),
            Ok(Request::Kill { ids, hang_up }) => {
                let ids: HashSet<_> = ids.into_iter().collect();
                tracing::info!(sessions = ids.len(), hang_up, uid, "killing sessions on request");
                Response::Ended(kill_server::kill(&self.registry, |id| ids.contains(&id), hang_up).await)
            }
            Ok(Request::Status) => Response::Status(Box::new(Process {
                addresses: self.offer.addresses,
                draining,
                not_ready: self.status.ready().await.err(),
                redirect_active: self.status.redirect_active(),
                handling: Some(self.handling()),
                release: env!("CARGO_PKG_VERSION").into(),
                observing: self.status.observing,
                trust: self.status.way_of_trust().map(Into::into),
                refused: self.status.refused(),
            })),
            Ok(Request::Takeover(wanted)) => return self.offer.hand_over(stream, wanted, &self.status).await,
            Err(why) => Response::Error(why),
        };
        timeout(PATIENCE, stream.write_all(protocol::encode(response)?.as_bytes())).await?
    }

    fn handling(&self) -> Handling {
        let NodeGuard { label, obstacle } = self.status.guards.of_node();
        Handling {
            guard: label.label().into(),
            guard_obstacle: obstacle,
            backstop_obstacle: lock(&self.status.backstop_obstacle).clone(),
            translates: self.status.translating,
        }
    }
}
