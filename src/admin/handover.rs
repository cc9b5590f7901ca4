//! Passes the listening sockets to a new process, so that an upgrade refuses no connection.
//!
//! A successor is a process of the same user with the same `--admin-socket`, `--listen` and
//! `--upstream`. Anything else finds the port taken. The two then hold one socket and one queue, and
//! keep their connection open: the predecessor half-closes it when it starts to drain, and an EOF
//! tells the predecessor that the successor has gone.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use rustix::process::geteuid;
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::client;
use super::protocol::{self, Addresses, Request, Response};
use crate::model::lock;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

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

    /// Sends the sockets, and returns when the successor has gone.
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
        // Probes and scrapes must all reach the newest process, so this one stops accepting them.
        let yielded = usize::from(metrics.is_some());
        self.successors.send_modify(|count| *count += yielded);
        let sharing = async {
            let send = || send(stream.as_fd(), lock(&self.listen).as_ref(), metrics);
            stream.async_io(Interest::WRITABLE, send).await?;
            tracing::info!("a new process shares the port");
            tokio::select! {
                _ = stream.read_u8() => {}
                () = draining => {
                    stream.shutdown().await?;
                    let _ = stream.read_u8().await;
                }
            }
            tracing::info!("the new process has gone");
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
    /// A connection to each predecessor, which must stay open until this process ends.
    pub predecessors: Vec<UnixStream>,
}

impl Inheritance {
    /// A process that does not answer passes on nothing, and its port is then found taken.
    pub fn collect(admin_socket: &Path, wanted: Addresses) -> Self {
        let mut inheritance = Self::default();
        for (_, stream) in client::connections(admin_socket) {
            let _ = stream.and_then(|stream| inheritance.ask(stream, wanted));
        }
        inheritance
    }

    fn ask(&mut self, mut stream: std::os::unix::net::UnixStream, wanted: Addresses) -> io::Result<()> {
        stream.write_all(protocol::encode(Request::Takeover(wanted))?.as_bytes())?;
        let (line, sockets) = receive(stream.as_fd())?;
        stream.set_nonblocking(true)?;
        let stream = UnixStream::from_std(stream)?;
        // This uses tokio because rustix cannot represent the pid 0 of a peer in another pod.
        if stream.peer_cred()?.uid() != geteuid().as_raw() {
            return Ok(());
        }
        if let Ok(Response::Sockets { listen, metrics }) = protocol::decode(&line) {
            let mut sockets = sockets.into_iter().map(Socket::from);
            for (sent, place) in [(listen, &mut self.listen), (metrics, &mut self.metrics)] {
                if sent {
                    *place = sockets.next();
                }
            }
            self.predecessors.push(stream);
        }
        Ok(())
    }
}

/// Waits until no predecessor accepts connections any more.
pub async fn until_retired(predecessors: &mut [UnixStream]) {
    for stream in predecessors {
        while stream.read_u8().await.is_ok() {}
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
