//! One end of a session. It reads only when told to, and keeps all that it has read.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use flate2::{Compress, Compression, FlushCompress};

use super::frames::Codec;
use super::{Connection, End, Frame, KIB, Value, Wire, during, json, patiently, pattern, pause, text};

/// As the runtimes write.
const FRAME_SIZE: usize = 32 * KIB;

/// In port-forward, `Stdin` and `Stdout` are the two directions of the one data stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdin,
    Stdout,
    Stderr,
    Error,
    Resize,
}

pub struct Peer {
    pub connection: Connection,
    pub wire: Wire,
    /// Whether it answers the pings that it reads.
    pub echoes: Cell<bool>,
    /// What hangup writes ahead of the kubelet's status.
    pub status_opening: &'static str,
    /// The SPDY stream or WebSocket channel of each [`Stream`].
    ids: [u32; 5],
    codec: RefCell<Codec>,
    deflater: RefCell<Option<Compress>>,
    data: RefCell<HashMap<u32, Vec<u8>>>,
    /// Data frames are here without their bytes.
    frames: RefCell<Vec<Frame>>,
    end: Cell<Option<End>>,
    pings_sent: Cell<u32>,
}

impl Peer {
    pub fn new(connection: Connection, wire: Wire, is_client: bool, ids: [u32; 5]) -> Self {
        Self {
            connection,
            wire,
            echoes: Cell::new(true),
            status_opening: "",
            ids,
            codec: RefCell::new(Codec::new(wire, is_client)),
            deflater: RefCell::default(),
            data: RefCell::default(),
            frames: RefCell::default(),
            end: Cell::default(),
            pings_sent: Cell::default(),
        }
    }

    pub fn id(&self, stream: Stream) -> u32 {
        self.ids[stream as usize]
    }

    pub fn encode(&self, frame: &Frame) -> Vec<u8> {
        self.codec.borrow().encode(frame)
    }

    pub async fn write(&self, frame: Frame) {
        self.connection.write(self.encode(&frame)).await;
    }

    pub async fn send(&self, stream: Stream, bytes: impl AsRef<[u8]>) {
        for piece in bytes.as_ref().chunks(FRAME_SIZE) {
            self.write(Frame::Data(self.id(stream), piece.to_vec())).await;
        }
    }

    /// Sends until the connection fails.
    pub async fn flood(&self, stream: Stream) {
        let frame = self.encode(&Frame::Data(self.id(stream), pattern(FRAME_SIZE)));
        while self.connection.try_write(&frame).await.is_ok() {}
    }

    /// The next header block of this connection's one zlib stream.
    pub fn deflate(&self, plain: &[u8]) -> Vec<u8> {
        let mut deflater = self.deflater.borrow_mut();
        let deflater = deflater.get_or_insert_with(|| Compress::new(Compression::default(), true));
        let mut block = Vec::with_capacity(64 * KIB);
        deflater.compress_vec(plain, &mut block, FlushCompress::Sync).unwrap();
        block
    }

    pub fn opening(&self, id: u32, headers: &[(&str, &str)]) -> Frame {
        let mut plain = (headers.len() as u32).to_be_bytes().to_vec();
        for field in headers.iter().flat_map(|(name, value)| [name, value]) {
            plain.extend([&(field.len() as u32).to_be_bytes(), field.as_bytes()].concat());
        }
        Frame::Open(id, self.deflate(&plain))
    }

    /// A client's ping.
    pub async fn ping(&self) {
        let id = self.pings_sent.replace(self.pings_sent.get() + 1) * 2 + 1;
        let _ = self.connection.try_write(&self.encode(&Frame::Ping(id.to_be_bytes().into()))).await;
    }

    /// Pings ten times a second during `work`.
    pub async fn pinging<T>(&self, work: impl Future<Output = T>) -> T {
        let pings = async {
            loop {
                self.ping().await;
                pause(100).await;
            }
        };
        during(pings, work).await
    }

    pub async fn echo_pings_so_far(&self) {
        self.echoes.set(true);
        for frame in self.frames() {
            if let Frame::Ping(id) = frame {
                self.write(Frame::Pong(id)).await;
            }
        }
    }

    /// Ends a command as a runtime does, but leaves the connection open.
    pub async fn report(&self, code: u8) {
        self.send(Stream::Error, status(self.wire, code)).await;
        self.write(if self.wire.has_channels() { Frame::Close(1000, String::new()) } else { Frame::GoAway })
            .await;
    }

    pub async fn exit(&self, code: u8) {
        self.report(code).await;
        self.connection.finish(End::CloseNotify).await;
    }

    pub async fn leave(self, end: End) {
        self.connection.finish(end).await;
    }

    /// Reads one frame. `None` once the connection has ended.
    pub async fn next(&self) -> Option<Frame> {
        if self.end.get().is_some() {
            return None;
        }
        let frame = self.connection.take(|unread| self.codec.borrow_mut().decode(unread)).await;
        let frame = frame.inspect_err(|end| self.end.set(Some(*end))).ok()?;
        self.frames.borrow_mut().push(match &frame {
            Frame::Data(id, bytes) => {
                self.data.borrow_mut().entry(*id).or_default().extend_from_slice(bytes);
                Frame::Data(*id, Vec::new())
            }
            other => other.clone(),
        });
        let answer = match &frame {
            Frame::Ping(bytes) if self.echoes.get() => Frame::Pong(bytes.clone()),
            Frame::Open(id, _) => Frame::Reply(*id),
            _ => return Some(frame),
        };
        let _ = self.connection.try_write(&self.encode(&answer)).await;
        Some(frame)
    }

    pub async fn read_until(&self, what: &str, done: impl Fn() -> bool) {
        let what = format!("{what} on {:?}", self.wire);
        patiently(&what, async {
            while !done() {
                assert!(
                    self.next().await.is_some(),
                    "{:?} before {what}: {}",
                    self.end.get(),
                    self.summary()
                );
            }
        })
        .await;
    }

    pub async fn read_frame(&self, frame: Frame) {
        self.read_until(&format!("{frame:?}"), || self.frames.borrow().contains(&frame)).await;
    }

    /// Reads until `stream` has brought this many bytes in all, and returns them all.
    pub async fn read(&self, stream: Stream, len: usize) -> Vec<u8> {
        self.read_until(&format!("{len} bytes of {stream:?}"), || self.received(stream) >= len).await;
        self.bytes(stream)
    }

    /// Takes a frame every few milliseconds, up to the end.
    pub async fn read_slowly(&self, millis: u64) {
        while patiently("a frame", self.next()).await.is_some() {
            pause(millis).await;
        }
    }

    pub async fn read_to_end(&self) -> End {
        let what = format!("the end of {:?}", self.wire);
        patiently(&what, async { while self.next().await.is_some() {} }).await;
        self.end.get().unwrap()
    }

    /// Reads to the end, then closes in turn.
    pub async fn follow(&self) -> End {
        let end = self.read_to_end().await;
        self.connection.finish(End::CloseNotify).await;
        end
    }

    pub fn received(&self, stream: Stream) -> usize {
        self.data.borrow().get(&self.id(stream)).map_or(0, Vec::len)
    }

    pub fn bytes(&self, stream: Stream) -> Vec<u8> {
        self.data.borrow().get(&self.id(stream)).cloned().unwrap_or_default()
    }

    pub fn text(&self, stream: Stream) -> String {
        text(&self.bytes(stream))
    }

    pub fn frames(&self) -> Vec<Frame> {
        self.frames.borrow().clone()
    }

    pub fn pings(&self) -> usize {
        self.frames.borrow().iter().filter(|frame| matches!(frame, Frame::Ping(_))).count()
    }

    pub fn pongs(&self) -> usize {
        self.frames.borrow().iter().filter(|frame| matches!(frame, Frame::Pong(id) if !id.is_empty())).count()
    }

    /// Frames that mean nothing and ask for nothing.
    pub fn probes(&self) -> usize {
        let probes = [Frame::Settings, Frame::Pong(Vec::new())];
        self.frames.borrow().iter().filter(|frame| probes.contains(frame)).count()
    }

    fn summary(&self) -> String {
        let frames = self.frames.borrow();
        let (out, last) = (self.received(Stream::Stdout), &frames[frames.len().saturating_sub(6)..]);
        format!("{:?} ended {:?} after {out} bytes of output and {last:?}", self.wire, self.end.get())
    }

    /// Reads to the end, which must be the kubelet's own status and goodbye.
    pub async fn assert_exited(&self, code: u8) {
        self.assert_orderly_end().await;
        let expected = self.status_opening.to_owned() + &status(self.wire, code);
        assert_eq!(self.text(Stream::Error), expected, "{}", self.summary());
        assert!(!self.text(Stream::Stderr).contains("hangup:"), "{}", self.text(Stream::Stderr));
    }

    /// Reads to the end, which must be a line on stderr and a failure that both contain `why`.
    pub async fn assert_cut(&self, why: &str) {
        self.assert_failed(why).await;
        let stderr = self.text(Stream::Stderr);
        assert!(
            stderr.starts_with("hangup: ") && stderr.contains(why) && stderr.ends_with('\n'),
            "{stderr:?}"
        );
    }

    pub async fn assert_failed(&self, why: &str) {
        self.assert_orderly_end().await;
        let mut message = self.text(Stream::Error);
        if self.wire.has_json_status() {
            let status: Value =
                serde_json::from_str(&message).unwrap_or_else(|_| panic!("{}", self.summary()));
            // The Python client crashes on any other shape: kubernetes-client/python#1840.
            let details = json!({"causes": [{"reason": "ExitCode", "message": "255"}]});
            super::assert_fields(
                &status,
                json!({"status": "Failure", "reason": "NonZeroExitCode", "details": details}),
            );
            message = status["message"].as_str().unwrap().into();
        }
        assert!(message.starts_with("hangup: ") && message.contains(why), "{message:?}: {}", self.summary());
    }

    /// One goodbye, with no data after it and no piece of a frame. kubectl ignores a status before any other close code.
    async fn assert_orderly_end(&self) {
        self.follow().await;
        let mut frames = self.frames();
        frames.retain(|frame| matches!(frame, Frame::Data(..) | Frame::GoAway | Frame::Close(..)));
        let goodbye = frames.iter().position(|frame| matches!(frame, Frame::GoAway | Frame::Close(1000, _)));
        assert_eq!(goodbye.map(|at| at + 1), Some(frames.len()), "{}", self.summary());
        let unfinished = self.connection.read_to_end().await.0.len() + self.codec.borrow().unfinished_bytes();
        assert_eq!(unfinished, 0, "bytes of an unfinished frame on {:?}", self.wire);
    }
}

fn status(wire: Wire, code: u8) -> String {
    let message = format!("command terminated with non-zero exit code: {code}");
    let details = json!({"causes": [{"reason": "ExitCode", "message": code.to_string()}]});
    match (wire.has_json_status(), code) {
        (false, 0) => String::new(),
        (false, _) => message,
        (true, 0) => r#"{"metadata":{},"status":"Success"}"#.into(),
        (true, _) => {
            json!({"status": "Failure", "message": message, "reason": "NonZeroExitCode", "details": details})
                .to_string()
        }
    }
}
