//! Blocking, unary gRPC to CRI's RuntimeService on a Unix socket.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::HeaderMap;
use percent_encoding::percent_decode;
use prost::Message;
use tokio::net::UnixStream;

use crate::blocking::{self, within};
use crate::model::text;

/// Twice what the kubelet itself accepts.
const MAX_RESPONSE: usize = 32 << 20;
/// A compression flag and a length.
const PREFIX: usize = 5;
pub const NOT_FOUND: u32 = 5;

pub struct Channel {
    executor: tokio::runtime::Runtime,
    sender: h2::client::SendRequest<Bytes>,
    /// The server's process, if our PID namespace shows it.
    pub pid: Option<u32>,
}

/// An error that the server itself reported.
#[derive(Debug, thiserror::Error)]
#[error("{message} (gRPC code {code})")]
pub struct GrpcError {
    pub code: u32,
    message: String,
}

impl Channel {
    pub fn connect(socket: &Path, timeout: Duration) -> anyhow::Result<Self> {
        let executor = blocking::executor()?;
        let (sender, pid) = executor.block_on(within(timeout, async {
            let stream = UnixStream::connect(socket).await?;
            let pid = stream.peer_cred()?.pid().and_then(|pid| u32::try_from(pid).ok());
            let (sender, connection) = h2::client::handshake(stream).await?;
            tokio::spawn(connection);
            Ok((sender, pid.filter(|pid| *pid != 0)))
        }))?;
        Ok(Self { executor, sender, pid })
    }

    pub fn call<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
        timeout: Duration,
    ) -> anyhow::Result<T> {
        let body = self.executor.block_on(within(timeout, self.exchange(method, frame(request))));
        let answer = body.and_then(|body| Ok(T::decode(unframe(&body)?)?));
        answer.with_context(|| format!("the runtime's {method} failed"))
    }

    async fn exchange(&self, method: &str, request: Bytes) -> anyhow::Result<Vec<u8>> {
        let head = http::Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(())?;
        let (response, mut stream) = self.sender.clone().ready().await?.send_request(head, false)?;
        // A server may answer before it reads the request, and then its answer says more than this error.
        let _ = stream.send_data(request, true);
        let (head, mut stream) = response.await?.into_parts();
        ensure!(head.status.is_success(), "HTTP status {}", head.status);
        if head.headers.contains_key("grpc-status") {
            check(&head.headers)?;
        }
        let mut body = Vec::new();
        while let Some(chunk) = stream.data().await {
            let chunk = chunk?;
            ensure!(
                body.len() + chunk.len() <= MAX_RESPONSE,
                "the answer is over {} MiB",
                MAX_RESPONSE >> 20
            );
            stream.flow_control().release_capacity(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
        check(&stream.trailers().await?.unwrap_or(head.headers))?;
        Ok(body)
    }
}

fn frame(message: &impl Message) -> Bytes {
    let payload = message.encode_to_vec();
    [&[0][..], &(payload.len() as u32).to_be_bytes(), &payload].concat().into()
}

/// An empty list is a valid message, so anything short of a whole frame must be an error.
fn unframe(body: &[u8]) -> anyhow::Result<&[u8]> {
    match body.split_first_chunk::<PREFIX>() {
        Some(([0, length @ ..], payload)) if u32::from_be_bytes(*length) as usize == payload.len() => {
            Ok(payload)
        }
        _ => bail!("the answer is not one whole, uncompressed message"),
    }
}

fn check(headers: &HeaderMap) -> anyhow::Result<()> {
    let code = headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok());
    match code.context("the answer has no gRPC status")? {
        0 => Ok(()),
        code => {
            let message = headers.get("grpc-message").map_or(&[][..], |message| message.as_bytes());
            Err(GrpcError { code, message: text::printable(&percent_decode(message).decode_utf8_lossy()) }
                .into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_frame_is_an_answer() {
        assert_eq!(unframe(&[0, 0, 0, 0, 0]).unwrap(), b"");
        assert_eq!(unframe(&[0, 0, 0, 0, 1, 7]).unwrap(), [7]);
        for body in [&[][..], &[0, 0, 0], &[0, 0, 0, 0, 2, 7], &[0, 0, 0, 0, 0, 7], &[1, 0, 0, 0, 1, 7]] {
            assert!(unframe(body).is_err(), "{body:?}");
        }
    }

    #[test]
    fn a_missing_status_is_not_success() {
        assert!(check(&HeaderMap::new()).is_err());
    }
}
