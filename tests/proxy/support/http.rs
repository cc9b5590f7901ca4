//! Plain requests over HTTP/1.1, written by the byte, and over HTTP/2, behind one interface.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use rustls::ClientConfig;

use super::connection::dial;
use super::{Connection, End, Head, patiently, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Http1,
    Http2,
}

impl Version {
    pub const BOTH: [Self; 2] = [Self::Http1, Self::Http2];
}

/// A body ended in a way that shows it to be incomplete.
#[derive(Debug, PartialEq, Eq)]
pub struct Aborted;

pub enum Incoming {
    Chunked(Arc<Connection>),
    Sized(Arc<Connection>, usize),
    Http2(h2::RecvStream),
}

impl Incoming {
    pub fn after(head: &Head, connection: Arc<Connection>) -> Self {
        match head.all("transfer-encoding")[..] {
            ["chunked"] => Self::Chunked(connection),
            _ => Self::Sized(
                connection,
                head.all("content-length").first().map_or(0, |len| len.parse().unwrap()),
            ),
        }
    }

    /// Empty at the body's proper end.
    pub async fn chunk(&mut self) -> Result<Vec<u8>, Aborted> {
        let chunk = async {
            match self {
                Self::Chunked(connection) => {
                    let len =
                        usize::from_str_radix(&connection.read_through(b"\r\n").await.ok()?, 16).unwrap();
                    Some(connection.read(len + 2).await.ok()?[..len].to_vec())
                }
                Self::Sized(connection, left) => connection.read(std::mem::take(left)).await.ok(),
                Self::Http2(stream) => {
                    let bytes = stream.data().await.transpose().ok()?.unwrap_or_default();
                    let _ = stream.flow_control().release_capacity(bytes.len());
                    Some(bytes.to_vec())
                }
            }
        };
        patiently("more of a body", chunk).await.ok_or(Aborted)
    }

    pub async fn rest(&mut self) -> Result<Vec<u8>, Aborted> {
        let mut body = Vec::new();
        loop {
            match self.chunk().await? {
                chunk if chunk.is_empty() => return Ok(body),
                chunk => body.extend(chunk),
            }
        }
    }
}

pub enum Outgoing {
    Chunked(Arc<Connection>),
    Http2(h2::SendStream<Bytes>),
}

impl Outgoing {
    /// An empty chunk ends the body.
    pub async fn send(&mut self, bytes: &[u8]) {
        self.try_send(bytes).await.expect("the other side refused a chunk");
    }

    pub async fn try_send(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        match self {
            Self::Chunked(connection) => {
                connection
                    .try_write(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
                    .await
            }
            Self::Http2(stream) => stream
                .send_data(Bytes::copy_from_slice(bytes), bytes.is_empty())
                .map_err(std::io::Error::other),
        }
    }

    pub async fn abort(&mut self, reason: h2::Reason) {
        match self {
            Self::Chunked(connection) => connection.finish(End::CloseNotify).await,
            Self::Http2(stream) => stream.send_reset(reason),
        }
    }

    /// Waits until the other side no longer wants this body.
    pub async fn cancelled(&mut self) {
        match self {
            Self::Chunked(connection) => assert_eq!(text(&connection.read_to_end().await.0), ""),
            Self::Http2(stream) => drop(patiently("a reset", poll_fn(|cx| stream.poll_reset(cx))).await),
        }
    }
}

/// One connection.
pub enum Client {
    Http1(Arc<Connection>),
    Http2(h2::client::SendRequest<Bytes>),
}

pub struct Call {
    pub body: Outgoing,
    response: Option<h2::client::ResponseFuture>,
}

impl Client {
    pub async fn connect(address: SocketAddr, config: ClientConfig, version: Version) -> Self {
        if version == Version::Http1 {
            return Self::Http1(Arc::new(Connection::new(dial(address, config, "http/1.1").await.unwrap())));
        }
        let stream = dial(address, config, "h2").await.unwrap();
        // As in Go, one unread stream cannot use up the connection's window.
        let handshake = h2::client::Builder::new().initial_connection_window_size(1 << 30).handshake(stream);
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Self::Http2(sender)
    }

    pub async fn get(&self, target: &str) -> Call {
        self.call("GET", target, &[]).await
    }

    /// Only a POST has a body, which the caller then sends.
    pub async fn call(&self, method: &str, target: &str, headers: &[(&str, &str)]) -> Call {
        match self {
            Self::Http1(connection) => {
                let framing = if method == "POST" { "Transfer-Encoding: chunked\r\n" } else { "" };
                let lines = header_lines(headers);
                connection
                    .write(format!("{method} {target} HTTP/1.1\r\nHost: node\r\n{lines}{framing}\r\n"))
                    .await;
                Call { body: Outgoing::Chunked(connection.clone()), response: None }
            }
            Self::Http2(sender) => {
                let request = http::Request::builder().method(method).uri(format!("https://node{target}"));
                let request =
                    headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
                let mut sender = patiently("room for a stream", sender.clone().ready()).await.unwrap();
                let (response, body) =
                    sender.send_request(request.body(()).unwrap(), method != "POST").unwrap();
                Call { body: Outgoing::Http2(body), response: Some(response) }
            }
        }
    }
}

impl Call {
    pub async fn try_response(&mut self) -> Result<(Head, Incoming), Aborted> {
        if let Outgoing::Chunked(connection) = &self.body {
            let head = patiently("a response", connection.read_head()).await.map_err(|_| Aborted)?;
            let body = Incoming::after(&head, connection.clone());
            return Ok((head, body));
        }
        let response = patiently("a response", self.response.take().unwrap()).await.map_err(|_| Aborted)?;
        let head = Head::new(format!("HTTP/2 {}", response.status().as_u16()), response.headers());
        Ok((head, Incoming::Http2(response.into_body())))
    }

    pub async fn response(mut self) -> (Head, Incoming) {
        self.try_response().await.expect("no response came")
    }

    /// The status and the whole body.
    pub async fn answer(self) -> (u16, String) {
        let (head, mut body) = self.response().await;
        (head.status(), text(&body.rest().await.expect("the response was cut short")))
    }
}

pub fn header_lines(headers: &[(&str, &str)]) -> String {
    headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect()
}
