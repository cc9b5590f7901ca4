//! hangup in front of a scripted kubelet, and the sessions that tests open through it.

use std::cell::Cell;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use tokio::sync::Mutex;

use super::connection::dial;
use super::{
    Client, Connection, Credential, Frame, Hangup, Kubelet, Peer, Pki, Stream, Value, Version, Wire, join,
    text,
};

pub struct Rig {
    pub hangup: Hangup,
    pub address: SocketAddr,
    pub kubelet: Kubelet,
    pub pki: Pki,
    /// The kubelet's next request must be that of the session being opened.
    opening: Mutex<()>,
    opened: Cell<usize>,
}

/// What a request's headers show to stand between the user and hangup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Direct,
    Relay,
    Translator,
}

/// A request for a session.
#[derive(Clone)]
pub struct Ask {
    pub wire: Wire,
    pub route: &'static str,
    /// Empty for a name that no other session has.
    pub pod: String,
    pub query: String,
    /// In the order in which a SPDY client opens them.
    pub streams: Vec<Stream>,
    pub via: Via,
    pub caller: Option<Credential>,
    /// Whole lines.
    pub headers: String,
}

pub struct Session {
    pub client: Peer,
    pub kubelet: Peer,
    pub pod: String,
    /// No later than any of hangup's timers started.
    pub began: Instant,
}

impl Rig {
    pub async fn start(flags: &[&str]) -> Self {
        Self::start_with(Pki::new(), Version::Http2, |command| command.args(flags)).await
    }

    pub async fn start_with(
        pki: Pki,
        version: Version,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        let kubelet = Kubelet::start(&pki, version);
        let hangup = Hangup::spawn(adjust(&mut Hangup::command(&pki, kubelet.address)));
        let address = hangup.address().await;
        Self::new(hangup, address, kubelet, pki)
    }

    pub fn new(hangup: Hangup, address: SocketAddr, kubelet: Kubelet, pki: Pki) -> Self {
        Self { hangup, address, kubelet, pki, opening: Mutex::default(), opened: Cell::default() }
    }

    pub async fn connect(&self, caller: Option<&Credential>) -> Connection {
        Connection::new(dial(self.address, self.pki.client_config(caller), "http/1.1").await.unwrap())
    }

    pub async fn client(&self, version: Version, caller: Option<&Credential>) -> Client {
        Client::connect(self.address, self.pki.client_config(caller), version).await
    }

    /// Makes a request on `client`, and returns who the kubelet took it for.
    pub async fn caller_seen(&self, client: &Client) -> String {
        let call = client.get("/pods").await;
        let request = self.kubelet.request().await;
        let caller = request.caller();
        request.answer(200, caller).await;
        call.answer().await.1
    }

    pub async fn assert_serving(&self) {
        assert_eq!(self.caller_seen(&self.client(Version::Http1, None).await).await, "anonymous");
    }

    /// Sends the request only.
    pub async fn ask(&self, ask: &Ask) -> Connection {
        let connection = self.connect(ask.caller.as_ref()).await;
        connection.write(ask.request()).await;
        connection
    }

    /// The code and message of an upgrade that hangup answers by itself. kubectl shows only a Status.
    pub async fn refusal(&self, ask: &Ask) -> (u16, String) {
        let connection = self.ask(ask).await;
        let code = connection.response().await.status();
        let status: Value = serde_json::from_slice(&connection.read_to_end().await.0).unwrap();
        super::assert_fields(&status, super::json!({"kind": "Status", "status": "Failure", "code": code}));
        (code, status["message"].as_str().unwrap().into())
    }

    /// Goes as far as the 101.
    pub async fn upgrade(&self, mut ask: Ask) -> Session {
        let turn = self.opening.lock().await;
        if ask.pod.is_empty() {
            ask.pod = format!("pod-{}", self.opened.replace(self.opened.get() + 1));
        }
        let client = self.ask(&ask).await;
        let kubelet = self.kubelet.request().await.hijack();
        drop(turn);
        let began = Instant::now();
        kubelet.write(ask.acceptance()).await;
        assert_eq!(client.response().await.status(), 101);
        let (client, kubelet) = (ask.peer(client, true), ask.peer(kubelet, false));
        Session { client, kubelet, pod: ask.pod, began }
    }

    /// Also opens the streams, as client-go and the runtime do.
    pub async fn open(&self, ask: Ask) -> Session {
        let (streams, forwards_ports) = (ask.streams.clone(), ask.forwards_ports());
        let session = self.upgrade(ask).await;
        let Session { client, kubelet, .. } = &session;
        if !client.wire.has_channels() {
            for stream in streams {
                let name = format!("{stream:?}").to_lowercase();
                let name = if forwards_ports && stream != Stream::Error { "data" } else { &name };
                session.open_stream(client.id(stream), name).await;
            }
        } else if !forwards_ports {
            kubelet.write(Frame::Data(kubelet.id(Stream::Stdout), Vec::new())).await;
            client.next().await;
        }
        session
    }

    pub async fn exec(&self, wire: Wire) -> Session {
        self.open(Ask::exec(wire)).await
    }

    /// Runs another subcommand against this process, and returns what it prints.
    pub async fn operate(&self, arguments: &[&str]) -> String {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_hangup"));
        command.env_clear().args(arguments).arg("--admin-socket").arg(self.pki.path("admin.sock"));
        let output = super::patiently("a subcommand", command.output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        text(&output.stdout)
    }

    /// Waits for the audit line of a session's end.
    pub async fn closed(&self, pod: &str) -> Value {
        self.hangup.audited("close", pod).await
    }
}

impl Session {
    pub async fn open_stream(&self, id: u32, kind: &str) {
        let opening = self.client.opening(id, &[("port", "80"), ("streamtype", kind)]);
        self.client.write(opening.clone()).await;
        join!(self.kubelet.read_frame(opening), self.client.read_frame(Frame::Reply(id)));
    }

    /// Passes a few bytes each way.
    pub async fn assert_alive(&self) {
        for (from, to, stream) in
            [(&self.client, &self.kubelet, Stream::Stdin), (&self.kubelet, &self.client, Stream::Stdout)]
        {
            let before = to.received(stream);
            from.send(stream, "alive").await;
            assert_eq!(text(&to.read(stream, before + 5).await[before..]), "alive");
        }
    }

    /// The command ends, and the client learns its code.
    pub async fn finish(&self, code: u8) {
        join!(self.kubelet.exit(code), self.client.assert_exited(code));
    }
}

impl Ask {
    pub fn exec(wire: Wire) -> Self {
        Self {
            wire,
            route: "exec",
            pod: String::new(),
            query: "command=sh&input=1&output=1&error=1".into(),
            streams: vec![Stream::Error, Stream::Stdin, Stream::Stdout, Stream::Stderr],
            via: Via::Direct,
            caller: None,
            headers: String::new(),
        }
    }

    pub fn attach(wire: Wire) -> Self {
        Self { route: "attach", query: "input=1&output=1&error=1".into(), ..Self::exec(wire) }
    }

    pub fn tty(wire: Wire) -> Self {
        let mut streams = vec![Stream::Error, Stream::Stdin, Stream::Stdout];
        streams.extend((wire != Wire::Spdy("v2.channel.k8s.io")).then_some(Stream::Resize));
        Self { query: "command=sh&input=1&output=1&tty=1".into(), streams, ..Self::exec(wire) }
    }

    pub fn port_forward(wire: Wire) -> Self {
        let streams = vec![Stream::Error, Stream::Stdin];
        Self { route: "portForward", query: "port=80".into(), streams, ..Self::exec(wire) }
    }

    pub fn via(self, via: Via) -> Self {
        Self { via, ..self }
    }

    pub fn pod(self, pod: &str) -> Self {
        Self { pod: pod.into(), ..self }
    }

    pub fn request(&self) -> String {
        let Self { route, query, headers, .. } = self;
        let method = if matches!(self.wire, Wire::Spdy(_)) { "POST" } else { "GET" };
        let pod = if self.pod.is_empty() { "box" } else { &self.pod };
        let container = if self.forwards_ports() { "" } else { "/main" };
        let via = match self.via {
            Via::Direct => "User-Agent: test",
            Via::Relay => "User-Agent: kubectl/v1.34.3\r\nX-Forwarded-For: 192.0.2.1",
            Via::Translator => "User-Agent: Go-http-client/1.1",
        };
        let upgrade = self.upgrade_headers();
        format!(
            "{method} /{route}/default/{pod}{container}?{query} HTTP/1.1\r\nHost: node\r\n{via}\r\n{upgrade}{headers}\r\n"
        )
    }

    pub fn acceptance(&self) -> String {
        format!("HTTP/1.1 101 Switching Protocols\r\n{}\r\n", self.upgrade_headers())
    }

    pub fn peer(&self, connection: Connection, is_client: bool) -> Peer {
        let mut ids = [0, 1, 2, 3, 4];
        if !self.wire.has_channels() {
            ids = [91, 93, 95, 97, 99];
            self.streams.iter().zip((1..).step_by(2)).for_each(|(stream, id)| ids[*stream as usize] = id);
        } else if self.forwards_ports() {
            ids[Stream::Error as usize] = 1;
        }
        if self.forwards_ports() {
            ids[Stream::Stdout as usize] = ids[Stream::Stdin as usize];
        }
        let mut peer = Peer::new(connection, self.wire, is_client, ids);
        if self.wire == Wire::SPDY && self.via != Via::Direct {
            peer.status_opening = " ";
        }
        peer
    }

    fn upgrade_headers(&self) -> String {
        let (protocol, header) = match self.wire {
            Wire::Spdy(_) => ("SPDY/3.1", "X-Stream-Protocol-Version"),
            Wire::WebSocket(_) | Wire::Tunnel => ("websocket", "Sec-WebSocket-Protocol"),
        };
        let name = self.wire.subprotocol();
        let named = if name.is_empty() { String::new() } else { format!("{header}: {name}\r\n") };
        format!("Connection: Upgrade\r\nUpgrade: {protocol}\r\n{named}")
    }

    fn forwards_ports(&self) -> bool {
        self.route == "portForward"
    }
}
