//! The simulated container runtime's streaming server, the real end of SPDY and WebSocket.

use std::collections::HashMap;
use std::future::ready;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use http::header::{
    CONNECTION, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE,
};
use http::{HeaderName, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::process::SimProcess;
use super::tokens::Tokens;
use super::{ECHO_PORT, SimResponse, Tasks, reply};
use crate::load::program::PodProgram;
use crate::load::stream::{ChannelCodec, ChannelLink, LinkEvent, Protocol, StreamTypes};
use crate::model::{Kind, Target, lock};
use crate::wire::codec::Side;
use crate::wire::dialect::{PORT_FORWARD, V4, channel};
use crate::wire::{status, websocket};

const SUCCESS: &[u8] = br#"{"metadata":{},"status":"Success"}"#;
const KILLED: u8 = 137;
const MALFORMED_HOST: &str = "Bad Request: malformed Host header";

pub struct SimRuntime {
    pub tasks: Tasks,
    pub tokens: Tokens,
    /// The runs that have processes. Dropping a sender kills them.
    runs: Mutex<HashMap<String, watch::Sender<()>>>,
}

/// What a request asks for.
struct SimJob {
    process: SimProcess,
    streams: StreamTypes,
    /// How many SPDY streams the client opens before the process starts.
    expected: usize,
    /// The messages with which a WebSocket server begins.
    preamble: Vec<(u8, Vec<u8>)>,
    /// The channel for the status; port-forward has none.
    status: Option<u8>,
    run: String,
}

impl SimRuntime {
    pub fn new(tasks: Tasks) -> Self {
        Self { tasks, tokens: Tokens::default(), runs: Mutex::default() }
    }

    pub async fn serve(self: Arc<Self>, socket: TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let service = service_fn(|request| ready(self.redeem(request)));
        Ok(http1::Builder::new().serve_connection(TokioIo::new(socket), service).with_upgrades().await?)
    }

    /// Go's server refuses a malformed `Host` before any handler runs, so the token is not spent.
    fn redeem(&self, mut request: Request<Incoming>) -> Result<SimResponse> {
        if request.headers().get(HOST).is_some_and(|host| host.as_bytes().contains(&b' ')) {
            let mut refusal = reply(StatusCode::BAD_REQUEST, format!("400 {MALFORMED_HOST}"));
            refusal.extensions_mut().insert(ReasonPhrase::from_static(MALFORMED_HOST.as_bytes()));
            return Ok(refusal);
        }
        let Some(asked) = self.tokens.spend(request.uri().path()) else {
            return Ok(reply(StatusCode::NOT_FOUND, "404 page not found"));
        };
        *request.uri_mut() = asked;
        self.answer(request)
    }

    pub fn answer(&self, mut request: Request<Incoming>) -> Result<SimResponse> {
        let Some(job) = self.job(&request) else {
            return Ok(reply(
                StatusCode::NOT_FOUND,
                "the simulated pod runs only what `hangup load` asks of it",
            ));
        };
        let headers = request.headers();
        let response =
            Response::builder().status(StatusCode::SWITCHING_PROTOCOLS).header(CONNECTION, "Upgrade");
        let (protocol, offer, response) = match (headers.get(UPGRADE), headers.get(SEC_WEBSOCKET_KEY)) {
            (None, _) => return Ok(reply(StatusCode::BAD_REQUEST, "Upgrade request required")),
            (Some(_), None) => {
                let offer = HeaderName::from_static("x-stream-protocol-version");
                (Protocol::Spdy, offer, response.header(UPGRADE, "SPDY/3.1"))
            }
            (Some(_), Some(key)) => {
                let accept = websocket::accept(key.as_bytes());
                let response = response.header(UPGRADE, "websocket").header(SEC_WEBSOCKET_ACCEPT, accept);
                (Protocol::WebSocket, SEC_WEBSOCKET_PROTOCOL, response)
            }
        };
        let offered = headers.get_all(&offer).iter().filter_map(|value| value.to_str().ok());
        let known = |name: &&str| matches!(*name, V4 | PORT_FORWARD);
        let Some(chosen) = offered.flat_map(|list| list.split(',')).map(str::trim).find(known) else {
            return Ok(reply(StatusCode::FORBIDDEN, "unable to negotiate protocol"));
        };
        let response = response.header(offer, chosen).body(Full::default())?;
        let (upgrade, killed) = (hyper::upgrade::on(&mut request), self.join(&job.run));
        self.tasks.spawn(async move {
            let link =
                ChannelLink::new(upgrade.await?, ChannelCodec::new(protocol, Side::Upstream, job.streams));
            stream(link, job, killed).await
        });
        Ok(response)
    }

    fn job(&self, request: &Request<Incoming>) -> Option<SimJob> {
        let query = request.uri().query().unwrap_or("");
        let values = |name: &'static str| {
            form_urlencoded::parse(query.as_bytes())
                .filter(move |(key, _)| key == name)
                .map(|(_, value)| value.into_owned())
        };
        let target = Target::parse(request.uri().path(), query);
        match target.kind {
            Kind::Exec => {
                let command: Vec<String> = values("command").collect();
                let (program, run) = PodProgram::recognise(&command)?;
                let sweep = || lock(&self.runs).remove(run).map_or(0, |processes| processes.receiver_count());
                Some(SimJob {
                    process: SimProcess::start(program, channel::STDOUT, sweep),
                    streams: StreamTypes::EXEC,
                    expected: [true, target.stdin, target.stdout, target.stderr, target.tty]
                        .map(usize::from)
                        .iter()
                        .sum(),
                    preamble: vec![(channel::STDOUT, Vec::new())],
                    status: Some(channel::ERROR),
                    run: if program == PodProgram::Sweep { String::new() } else { run.to_owned() },
                })
            }
            Kind::PortForward => {
                let port: u16 = values("port").next()?.parse().ok()?;
                let program =
                    if port == ECHO_PORT { PodProgram::Cat } else { PodProgram::Sleep { seconds: 3600 } };
                Some(SimJob {
                    process: SimProcess::start(program, 0, || 0),
                    streams: StreamTypes::PORT_FORWARD,
                    expected: 2,
                    preamble: [0, 1].map(|channel| (channel, port.to_le_bytes().to_vec())).into(),
                    status: None,
                    run: String::new(),
                })
            }
            Kind::Attach | Kind::Other => None,
        }
    }

    fn join(&self, run: &str) -> watch::Receiver<()> {
        let mut runs = lock(&self.runs);
        runs.retain(|_, processes| !processes.is_closed());
        runs.entry(run.to_owned()).or_insert_with(|| watch::Sender::new(())).subscribe()
    }
}

/// Serves one session. Like a real runtime, it has no deadline, and answers a PING only after earlier input.
async fn stream(mut link: ChannelLink, job: SimJob, mut killed: watch::Receiver<()>) -> Result<()> {
    let SimJob { mut process, mut expected, .. } = job;
    if link.codec.protocol == Protocol::WebSocket {
        expected = 0;
        job.preamble.iter().for_each(|(channel, bytes)| link.codec.data(*channel, bytes));
    }
    while expected > 0 {
        match link.next_event(true).await? {
            LinkEvent::Opened => expected -= 1,
            LinkEvent::Goodbye | LinkEvent::Closed => return Ok(()),
            LinkEvent::Data(..) | LinkEvent::Pong | LinkEvent::Other => {}
        }
    }
    let status = loop {
        if link.write_failed {
            return Ok(());
        }
        if !process.advance(&mut link) {
            break SUCCESS.to_vec();
        }
        let read = process.takes_input(&link);
        tokio::select! {
            biased;
            event = link.next_event(read) => match event? {
                LinkEvent::Data(channel::STDIN, bytes) => process.input(&bytes, &mut link),
                LinkEvent::Goodbye | LinkEvent::Closed => return Ok(()),
                LinkEvent::Data(..) | LinkEvent::Opened | LinkEvent::Pong | LinkEvent::Other => {}
            },
            () = process.alarm() => {}
            _ = killed.changed() => break status::failure(KILLED, "killed"),
        }
    };
    drop(killed);
    if let Some(channel) = job.status {
        link.codec.data(channel, &status);
    }
    link.codec.goodbye();
    // The close follows at once, with the output still in the socket: a late PING draws a RST.
    link.next_event(false).await.map(drop)
}
