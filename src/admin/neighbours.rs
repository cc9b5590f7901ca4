//! How a serving process asks the others that share its admin socket. Nothing here blocks the thread.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{geteuid, getpid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::client::MAX_RESPONSE;
use super::protocol::{self, Request, Response};
use super::socket;

/// Connects to each other process of this user.
pub(super) fn connect(admin_socket: &Path) -> Vec<UnixStream> {
    let open = |slot: &Path| {
        let stream = UnixStream::from_std(socket::connect(slot).ok()?.into()).ok()?;
        // This uses tokio because rustix cannot represent the pid 0 of a peer in another pod.
        let peer = stream.peer_cred().ok()?;
        (peer.uid() == geteuid().as_raw() && peer.pid() != Some(getpid().as_raw_pid())).then_some(stream)
    };
    socket::slots(admin_socket).rev().filter_map(|slot| open(&slot)).collect()
}

/// One entry for each other process, which is empty if that one gave no answer in time.
pub async fn ask(admin_socket: &Path, request: &Request, patience: Duration) -> Vec<Option<Response>> {
    let exchanges = connect(admin_socket).into_iter().map(|it| timeout(patience, exchange(it, request)));
    join_all(exchanges).await.into_iter().map(|answer| answer.ok().flatten()).collect()
}

async fn exchange(mut stream: UnixStream, request: &Request) -> Option<Response> {
    let (question, mut answer) = (protocol::encode(request).ok()?, Vec::new());
    stream.write_all(question.as_bytes()).await.ok()?;
    stream.take(MAX_RESPONSE).read_to_end(&mut answer).await.ok()?;
    protocol::decode(&answer).ok()
}
