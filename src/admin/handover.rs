//! Passes the listening sockets to a new process, so that an upgrade refuses no connection.
//!
//! A successor is a process of the same user with the same `--admin-socket`, `--listen` and
//! `--upstream`. Anything else finds the port taken. The two then hold one socket and one queue, and
//! keep their connection open: the predecessor half-closes it when it starts to drain.
//!
//! A process leaves the metrics port alone for as long as a connection on which it passed that socket
//! stays open. The probes of a 0.2.0 pod come to that port, and a DaemonSet deletes a pod that fails
//! them. So a successor holds such a connection open only once its predecessors drain.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::timeout;

use super::protocol::{self, Addresses, Request, Response};
use super::{client, neighbours};
use crate::model::lock;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));
/// No process serves metrics here, so a request that names this address gets no metrics socket.
const NO_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::BROADCAST), 0);

/// The sockets that this process would pass on.
pub struct SocketOffer {
    pub addresses: Addresses,
    listen: Mutex<Option<Socket>>,
    pub metrics: Option<Socket>,
    /// How many newer processes answer on our metrics port.
    pub successors: watch::Sender<usize>,
}

impl SocketOffer {
    pub fn new(addresses: Addresses, listen: Socket, metrics: Option<Socket>) -> Arc<Self> {
        Arc::new(Self {
            addresses,
            listen: Mutex::new(Some(listen)),
            metrics,
            successors: watch::Sender::new(0),
        })
    }

    /// Closes this copy of the listening socket, where connections would otherwise queue with nobody to accept them.
    pub fn withdraw(&self) {
        lock(&self.listen).take();
    }

    /// Sends the sockets, and returns when the successor closes the connection.
    pub async fn hand_over(
        &self,
        mut stream: UnixStream,
        wanted: Addresses,
        draining: impl Future<Output = ()>,
    ) -> io::Result<()> {
        if (wanted.listen, wanted.upstream) != (self.addresses.listen, self.addresses.upstream) {
            let refusal = Response::Error("this process has another --listen or --upstream".into());
            return stream.write_all(protocol::encode(refusal)?.as_bytes()).await;
        }
        let metrics = self.metrics.as_ref().filter(|_| wanted.metrics == self.addresses.metrics);
        // Scrapes must all reach one process, or its counters would seem to jump.
        let yielded = usize::from(metrics.is_some());
        self.successors.send_modify(|count| *count += yielded);
        let sharing = async {
            let send = || send(stream.as_fd(), lock(&self.listen).as_ref(), metrics);
            stream.async_io(Interest::WRITABLE, send).await?;
            tracing::info!(metrics = metrics.is_some(), "passed our sockets to a new process");
            tokio::select! {
                _ = stream.read_u8() => {}
                () = draining => {
                    stream.shutdown().await?;
                    let _ = stream.read_u8().await;
                }
            }
            Ok(())
        };
        let result = sharing.await;
        self.successors.send_modify(|count| *count -= yielded);
        result
    }
}

/// What running predecessors have passed to this process.
#[derive(Default)]
pub struct Inheritance {
    pub listen: Option<Socket>,
    pub metrics: Option<Socket>,
    /// A connection to each predecessor.
    pub predecessors: Vec<UnixStream>,
}

impl Inheritance {
    /// Takes no work from any predecessor. One that does not answer passes on nothing, and its port is then found taken.
    pub async fn collect(admin_socket: &Path, wanted: Addresses) -> Self {
        let mut inheritance = Self::default();
        for loan in Loan::from_all(admin_socket, Addresses { metrics: NO_METRICS, ..wanted }).await {
            inheritance.listen = loan.listen.or(inheritance.listen);
            inheritance.predecessors.push(loan.connection);
        }
        if !inheritance.predecessors.is_empty() {
            let loans = Loan::from_all(admin_socket, wanted).await;
            inheritance.metrics = loans.into_iter().find_map(|loan| loan.metrics);
        }
        inheritance
    }
}

/// Waits until no predecessor accepts connections any more.
pub async fn until_retired(predecessors: Vec<UnixStream>) {
    for mut stream in predecessors {
        while stream.read_u8().await.is_ok() {}
    }
}

/// The processes that drain leave the metrics port to this one until the result is dropped. A process that
/// drains must not call this, or two could leave the port to each other.
pub async fn claim_metrics_port(admin_socket: &Path, wanted: Addresses) -> Vec<UnixStream> {
    let loans = Loan::from_all(admin_socket, wanted).await;
    loans.into_iter().filter(|loan| loan.listen.is_none()).map(|loan| loan.connection).collect()
}

/// One process's answer to a request for its sockets.
struct Loan {
    connection: UnixStream,
    /// Absent if the process drains.
    listen: Option<Socket>,
    metrics: Option<Socket>,
}

impl Loan {
    async fn from_all(admin_socket: &Path, wanted: Addresses) -> Vec<Self> {
        let mut loans = Vec::new();
        for connection in neighbours::connect(admin_socket) {
            loans.extend(timeout(client::PATIENCE, Self::ask(connection, wanted)).await.ok().flatten());
        }
        loans
    }

    async fn ask(mut connection: UnixStream, wanted: Addresses) -> Option<Self> {
        let request = protocol::encode(Request::Takeover(wanted)).ok()?;
        connection.write_all(request.as_bytes()).await.ok()?;
        let (line, sockets) =
            connection.async_io(Interest::READABLE, || receive(connection.as_fd())).await.ok()?;
        let Ok(Response::Sockets { listen, metrics }) = protocol::decode(&line) else { return None };
        let mut sockets = sockets.into_iter().map(Socket::from);
        let [listen, metrics] = [listen, metrics].map(|sent| if sent { sockets.next() } else { None });
        Some(Self { connection, listen, metrics })
    }
}

fn send(stream: BorrowedFd<'_>, listen: Option<&Socket>, metrics: Option<&Socket>) -> io::Result<()> {
    let line = protocol::encode(Response::Sockets { listen: listen.is_some(), metrics: metrics.is_some() })?;
    let sockets: Vec<_> = [listen, metrics].into_iter().flatten().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(stream, &[IoSlice::new(line.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// One short write on a unix socket arrives in one piece.
fn receive(stream: BorrowedFd<'_>) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (mut line, mut space) = (vec![0; 1024], [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len =
        recvmsg(stream, &mut [IoSliceMut::new(&mut line)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    line.truncate(len);
    let mut sockets = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            sockets.extend(received);
        }
    }
    Ok((line, sockets))
}
