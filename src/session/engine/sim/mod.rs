//! A session between two scripted peers on a simulated clock, for tests and fuzzers.

mod link;
pub mod properties;
pub mod reader;
mod script;
pub mod translation;

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

pub use link::{Link, RECEIVE_BUFFER};

use super::{Budget, Control, End, Engine, Event, Outcome, Progress, Settings, Start, Turn};
use crate::model::{Guard, Protocol, Target, Via};
use crate::wire::codec::Side;
use crate::wire::dialect::Dialect;
use crate::wire::websocket::{self, Opcode};
use crate::wire::{headers, spdy};

/// Far more than any honest run needs at one instant.
const MAX_TURNS: usize = 100_000;

/// The request and the 101 that a session begins with.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub path: &'static str,
    pub query: &'static str,
    pub websocket: bool,
    pub subprotocol: &'static str,
    pub translated: bool,
    pub guard: Guard,
}

impl Setup {
    pub const SPDY: Self = Self {
        path: "/exec/ns/pod/main",
        query: "input=1&output=1&error=1",
        websocket: false,
        subprotocol: "v4.channel.k8s.io",
        translated: false,
        guard: Guard::Pacer,
    };
    pub const WEBSOCKET: Self = Self { websocket: true, ..Self::SPDY };
    pub const TTY: Self = Self { query: "input=1&output=1&tty=1", ..Self::WEBSOCKET };
    pub const SPDY_TTY: Self = Self { query: Self::TTY.query, ..Self::SPDY };
    pub const PORT_FORWARD: Self =
        Self { path: "/portForward/ns/pod", subprotocol: "portforward.k8s.io", ..Self::SPDY };
    pub const TUNNEL: Self =
        Self { websocket: true, subprotocol: "SPDY/3.1+portforward.k8s.io", ..Self::PORT_FORWARD };

    pub fn with(self, guard: Guard) -> Self {
        Self { guard, ..self }
    }
}

/// Stream ids, in an order that is not kubectl's.
pub const STDERR: u32 = 1;
pub const STDIN: u32 = 3;
pub const ERROR: u32 = 5;
pub const STDOUT: u32 = 7;
pub const RESIZE: u32 = 9;

pub struct Sim {
    pub engine: Engine<Link>,
    pub client: Link,
    pub upstream: Link,
    pub now: Instant,
    pub protocol: Protocol,
    setup: Setup,
    pub outcome: Option<Outcome>,
    pub events: Vec<Event>,
    deadline: Option<Instant>,
    requests: headers::Writer,
    replies: headers::Writer,
}

impl Sim {
    pub fn new(setup: Setup, via: Via, settings: Settings) -> Self {
        Self::sharing(&Budget::new(256 << 20), setup, via, settings)
    }

    pub fn sharing(budget: &Arc<Budget>, setup: Setup, via: Via, settings: Settings) -> Self {
        let target = Target::parse(setup.path, setup.query);
        let negotiated = Dialect::negotiated(target.kind, setup.websocket, setup.subprotocol);
        let dialect = Dialect { translated: setup.translated, ..negotiated };
        let (settings, account) = (Arc::new(settings), budget.account());
        let start =
            Start { settings, target: &target, rule: None, dialect, via, guard: setup.guard, account };
        let (client, upstream, now) = (Link::default(), Link::default(), Instant::now());
        let engine = Engine::new((client.clone(), upstream.clone()), start, now);
        Self {
            engine,
            client,
            upstream,
            now,
            protocol: dialect.protocol,
            setup,
            outcome: None,
            events: Vec::new(),
            deadline: None,
            requests: headers::Writer::default(),
            replies: headers::Writer::default(),
        }
    }

    /// A session whose streams are open, with nothing left on the wire.
    pub fn opened(setup: Setup, via: Via, settings: Settings) -> Self {
        Self::new(setup, via, settings).open()
    }

    pub fn open(mut self) -> Self {
        for (stream, role) in [(STDERR, "stderr"), (STDIN, "stdin"), (ERROR, "error"), (STDOUT, "stdout")] {
            if self.protocol != Protocol::WebSocket {
                self.open_stream(stream, role);
            }
        }
        if self.protocol == Protocol::Spdy && self.setup.query == Setup::TTY.query {
            self.open_stream(RESIZE, "resize");
        }
        self.settle();
        drop((self.client.take(), self.upstream.take()));
        self
    }

    pub fn open_stream(&mut self, stream: u32, role: &str) {
        let (request, reply) = (self.requests.write(&[("streamtype", role)]), self.replies.write(&[]));
        self.send(Side::Client, &encoded(|out| spdy::syn_stream(out, stream, &request)));
        self.send(Side::Upstream, &encoded(|out| spdy::syn_reply(out, stream, &reply)));
    }

    pub fn control(&mut self, control: Control) {
        self.engine.control(control, self.now);
    }

    pub fn progress(&self) -> Progress {
        self.engine.progress(self.now)
    }

    pub fn link(&self, side: Side) -> &Link {
        match side {
            Side::Client => &self.client,
            Side::Upstream => &self.upstream,
        }
    }

    /// Sends bytes of the innermost protocol, and lets the engine deal with them.
    pub fn send(&mut self, from: Side, bytes: &[u8]) {
        match self.is_tunnelled(from) {
            true => self.link(from).send(&message(from, Opcode::Binary, &[bytes])),
            false => self.link(from).send(bytes),
        }
        self.settle();
    }

    pub fn is_tunnelled(&self, side: Side) -> bool {
        self.protocol == Protocol::Tunnel && (side == Side::Client || !self.setup.translated)
    }

    pub fn hang_up(&mut self, side: Side, end: End) {
        self.link(side).far().end.get_or_insert(end);
        self.settle();
    }

    /// A frame of stdin or stdout.
    pub fn payload(&self, from: Side, bytes: &[u8]) -> Vec<u8> {
        match (self.protocol, from) {
            (Protocol::WebSocket, _) => {
                message(from, Opcode::Binary, &[&[u8::from(from == Side::Upstream)], bytes])
            }
            (_, Side::Client) => encoded(|out| spdy::data(out, STDIN, false, bytes)),
            (_, Side::Upstream) => encoded(|out| spdy::data(out, STDOUT, false, bytes)),
        }
    }

    pub fn client_ping(&self) -> Vec<u8> {
        match self.protocol {
            Protocol::WebSocket => message(Side::Client, Opcode::Ping, &[b"alive?"]),
            Protocol::Spdy | Protocol::Tunnel => encoded(|out| spdy::ping(out, 1)),
        }
    }

    /// The runtime's last frames.
    pub fn ending(&self, status: &[u8]) -> Vec<u8> {
        match self.protocol {
            Protocol::WebSocket => {
                let close = message(Side::Upstream, Opcode::Close, &[&websocket::CLOSE_NORMAL.to_be_bytes()]);
                [message(Side::Upstream, Opcode::Binary, &[&[3], status]), close].concat()
            }
            Protocol::Spdy | Protocol::Tunnel => [
                encoded(|out| spdy::data(out, ERROR, false, status)),
                encoded(|out| spdy::goaway(out, STDOUT)),
            ]
            .concat(),
        }
    }

    /// Runs the engine until it waits, and checks that it then really has nothing to do.
    pub fn settle(&mut self) {
        for _ in 0..MAX_TURNS {
            match self.turn() {
                Turn::Again => {}
                Turn::Closed(_) => return,
                Turn::Wait(deadline) => {
                    assert!(deadline.is_none_or(|at| at > self.now), "waits for a time that has come");
                    self.deadline = deadline;
                    return self.assert_asleep();
                }
            }
        }
        panic!("the engine spins");
    }

    /// Lets time pass, waking the engine only when it asked to be.
    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        self.settle();
        while let Some(deadline) = self.deadline.filter(|at| *at <= end && self.outcome.is_none()) {
            self.now = deadline;
            self.settle();
        }
        self.now = end;
        if self.outcome.is_none() {
            self.assert_asleep();
        }
    }

    /// A turn that nobody asked for must find nothing to do. Otherwise a wake-up has been lost.
    fn assert_asleep(&mut self) {
        let trace =
            |sim: &Self| (sim.client.trace(), sim.upstream.trace(), sim.events.len(), sim.progress().state);
        let before = trace(self);
        assert_eq!(self.turn(), Turn::Wait(self.deadline), "slept with work to do");
        assert_eq!(before, trace(self), "slept with work to do");
    }

    fn turn(&mut self) -> Turn {
        if let Some(outcome) = self.outcome {
            return Turn::Closed(outcome);
        }
        let turn = self.engine.turn(&mut Context::from_waker(Waker::noop()), self.now);
        self.events.extend(self.engine.take_events());
        if let Turn::Closed(outcome) = turn {
            self.outcome = Some(outcome);
        }
        turn
    }
}

pub fn encoded(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

pub fn message(from: Side, opcode: Opcode, parts: &[&[u8]]) -> Vec<u8> {
    encoded(|out| websocket::frame(out, opcode, (from == Side::Client).then_some([7, 1, 9, 4]), parts))
}
