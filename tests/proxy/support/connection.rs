//! A TLS connection that both reads and writes through `&self`, and can fail in every way that a peer can.

use std::io::ErrorKind;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use socket2::{SockRef, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Mutex;
use tokio_rustls::{TlsConnector, TlsStream};

use super::{KIB, patiently, text};

/// Set on every test socket, so that the kernel's tuning does not decide how much a paused reader holds.
pub const RECEIVE_BUFFER: u32 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    CloseNotify,
    BareFin,
    Reset,
}

pub type Tls = TlsStream<TcpStream>;

pub struct Connection {
    reader: Mutex<(ReadHalf<Tls>, BytesMut)>,
    writer: Mutex<(WriteHalf<Tls>, BytesMut)>,
    socket: Socket,
    pub peer_certificate: Option<CertificateDer<'static>>,
}

pub async fn dial(address: SocketAddr, config: ClientConfig, protocol: &str) -> std::io::Result<Tls> {
    let socket = TcpSocket::new_v4()?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
    socket.set_nodelay(true)?;
    let connector = TlsConnector::from(Arc::new(config));
    let stream = socket.connect(address).await?;
    let handshake = connector.with_alpn(vec![protocol.into()]).connect("node".try_into().unwrap(), stream);
    patiently("a TLS handshake", handshake).await.map(Tls::from)
}

impl Connection {
    pub fn new(stream: Tls) -> Self {
        let (tcp, tls) = stream.get_ref();
        let socket = SockRef::from(tcp).try_clone().unwrap();
        let peer_certificate = tls.peer_certificates().map(|chain| chain[0].clone());
        let (reader, writer) = tokio::io::split(stream);
        let (reader, writer) = (Mutex::new((reader, BytesMut::new())), Mutex::new((writer, BytesMut::new())));
        Self { reader, writer, socket, peer_certificate }
    }

    pub fn local_address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap().as_socket().unwrap()
    }

    pub async fn write(&self, bytes: impl AsRef<[u8]>) {
        self.try_write(bytes.as_ref()).await.expect("the connection refused a write");
    }

    /// If this is cancelled, the next write sends the rest first.
    pub async fn try_write(&self, bytes: &[u8]) -> std::io::Result<()> {
        let (stream, unsent) = &mut *self.writer.lock().await;
        unsent.extend_from_slice(bytes);
        patiently("room to write", async { stream.write_all_buf(unsent).await.and(stream.flush().await) })
            .await
    }

    pub fn write_beneath_tls(&self, bytes: &[u8]) {
        assert_eq!(self.socket.send(bytes).unwrap(), bytes.len());
    }

    /// Reads until `parse` takes something from the front of what has come.
    pub async fn take<T>(&self, mut parse: impl FnMut(&mut BytesMut) -> Option<T>) -> Result<T, End> {
        let (stream, unread) = &mut *self.reader.lock().await;
        loop {
            if let Some(found) = parse(unread) {
                return Ok(found);
            }
            unread.reserve(32 * KIB);
            match stream.read_buf(unread).await {
                Ok(0) => return Err(End::CloseNotify),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(End::BareFin),
                Err(_) => return Err(End::Reset),
            }
        }
    }

    pub async fn read(&self, len: usize) -> Result<Vec<u8>, End> {
        patiently("bytes", self.take(|unread| (unread.len() >= len).then(|| unread.split_to(len).to_vec())))
            .await
    }

    pub async fn read_through(&self, delimiter: &[u8]) -> Result<String, End> {
        let line = self.take(|unread| {
            let len = unread.windows(delimiter.len()).position(|window| window == delimiter)?;
            let line = text(&unread[..len]);
            unread.advance(len + delimiter.len());
            Some(line)
        });
        line.await
    }

    pub async fn read_head(&self) -> Result<Head, End> {
        let head = self.read_through(b"\r\n\r\n").await?;
        let mut lines = head.split("\r\n");
        let line = lines.next().unwrap().to_owned();
        let headers = lines.map(|line| line.split_once(": ").unwrap());
        Ok(Head { line, headers: headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect() })
    }

    pub async fn response(&self) -> Head {
        patiently("a response", self.read_head()).await.expect("the connection ended with no response")
    }

    pub async fn read_to_end(&self) -> (Vec<u8>, End) {
        let end = patiently("the connection to end", self.take(|_| None::<()>)).await.unwrap_err();
        (self.reader.lock().await.1.split().to_vec(), end)
    }

    /// Ends our direction. A reset happens only when the connection is dropped.
    pub async fn finish(&self, end: End) {
        match end {
            End::CloseNotify => {
                drop(patiently("a close_notify", self.writer.lock().await.0.shutdown()).await)
            }
            End::BareFin => drop(self.socket.shutdown(Shutdown::Write)),
            End::Reset => self.socket.set_linger(Some(Duration::ZERO)).unwrap(),
        }
    }

    /// From now on this socket drops every packet, as a host that has lost its power would.
    #[expect(unsafe_code, reason = "neither socket2 nor rustix wraps IP_MINTTL")]
    pub fn go_dark(&self) {
        // No packet arrives with so much time to live. A socket filter would need root.
        let (fd, ttl) = (self.socket.as_raw_fd(), 255 as libc::c_int);
        let len = size_of_val(&ttl) as libc::socklen_t;
        // SAFETY: the kernel reads `len` bytes of `ttl`, and the borrow keeps the descriptor open.
        let status =
            unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_MINTTL, (&raw const ttl).cast(), len) };
        assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    }
}

/// The head of a request or response. Header names are in lower case.
#[derive(Clone, Debug)]
pub struct Head {
    pub line: String,
    pub headers: Vec<(String, String)>,
}

impl Head {
    pub fn new(line: String, headers: &http::HeaderMap) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes())));
        Self { line, headers: headers.collect() }
    }

    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|(own, _)| own == name).map(|(_, value)| value.as_str()).collect()
    }
}
