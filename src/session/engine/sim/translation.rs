//! What must hold for every session whose WebSocket channels are turned into SPDY streams.

use std::time::Duration;

use super::super::{End, Settings};
use super::script::{FAR_OFF, Script};
use super::{Setup, Sim, encoded, message};
use crate::model::{Guard, Via};
use crate::wire::codec::Side::{Client, Upstream};
use crate::wire::websocket::{Opcode, WebSocketHead};
use crate::wire::{headers, spdy, status};

pub const EXEC: Setup = Setup { subprotocol: "v5.channel.k8s.io", translated: true, ..Setup::WEBSOCKET };
pub const SUCCESS: &[u8] = br#"{"metadata":{},"status":"Success"}"#;
const SIZES: [usize; 7] = [1, 2, 125, 700, 32_768, 32_769, 70_000];

/// Both peers of a translated session, and what each has received.
pub struct TranslatedSim {
    pub sim: Sim,
    /// Each `streamtype` that was opened, and its id.
    pub streams: Vec<(String, u32)>,
    /// What the runtime has had on each stream, with `None` for a FIN. Adjacent data is joined.
    pub input: Vec<(u32, Option<Vec<u8>>)>,
    pub goaway: bool,
    /// The client's messages, as channel and data. Adjacent ones of a channel are joined.
    pub output: Vec<(u8, Vec<u8>)>,
    pub pongs: usize,
    pub close: Option<u16>,
    unread: [Vec<u8>; 2],
    inflater: headers::Reader,
}

impl TranslatedSim {
    /// A session whose runtime has yet to reply to the streams.
    pub fn new(setup: Setup, via: Via, settings: Settings) -> Self {
        let (streams, input, output, unread, inflater) = Default::default();
        let sim = Sim::new(setup, via, settings);
        let mut peers =
            Self { sim, streams, input, goaway: false, output, pongs: 0, close: None, unread, inflater };
        peers.read();
        peers
    }

    pub fn opened(setup: Setup, via: Via, settings: Settings) -> Self {
        let mut peers = Self::new(setup, via, settings);
        peers.reply();
        peers.output.clear();
        peers
    }

    pub fn reply(&mut self) {
        let mut writer = headers::Writer::default();
        for (_, id) in &self.streams {
            self.sim.send(Upstream, &encoded(|out| spdy::syn_reply(out, *id, &writer.write(&[]))));
        }
        self.read();
    }

    pub fn id(&self, name: &str) -> u32 {
        self.streams.iter().find(|(known, _)| known == name).expect("no such stream").1
    }

    pub fn data(&self, name: &str, bytes: &[u8]) -> Vec<u8> {
        encoded(|out| spdy::data(out, self.id(name), false, bytes))
    }

    /// The runtime's last frames.
    pub fn ending(&self, status: &[u8]) -> Vec<u8> {
        [self.data("error", status), encoded(|out| spdy::goaway(out, 0))].concat()
    }

    pub fn exit_code(&self) -> Option<u8> {
        self.output
            .iter()
            .find(|(channel, _)| *channel == 3)
            .and_then(|(_, status)| status::exit_code(status))
    }

    /// Both read what has come. The runtime echoes pings, and the client does not.
    pub fn read(&mut self) {
        loop {
            self.sim.settle();
            self.read_as_client();
            let echoes = self.read_as_runtime();
            if echoes.is_empty() || self.sim.upstream.far().end.is_some() {
                return;
            }
            self.sim.upstream.send(&echoes);
        }
    }

    fn read_as_runtime(&mut self) -> Vec<u8> {
        let bytes = [std::mem::take(&mut self.unread[1]), self.sim.upstream.take()].concat();
        let (mut rest, mut echoes) = (&bytes[..], Vec::new());
        while let Some((frame, len)) = spdy::parse(rest).expect("we sent the runtime a bad frame") {
            assert!(!self.goaway, "a frame follows our GOAWAY");
            match frame {
                spdy::Frame::SynStream { stream, headers } => {
                    let block = self.inflater.read(headers).unwrap();
                    self.streams
                        .push((String::from_utf8_lossy(block.get("streamtype").unwrap()).into(), stream));
                }
                spdy::Frame::Data { stream, fin: true, payload: [] } => self.input.push((stream, None)),
                spdy::Frame::Data { stream, fin: false, payload } => {
                    join_input(&mut self.input, stream, payload)
                }
                spdy::Frame::Ping(id) => spdy::ping(&mut echoes, id),
                spdy::Frame::GoAway => self.goaway = true,
                other => panic!("we sent the runtime {other:?}"),
            }
            rest = &rest[len..];
        }
        self.unread[1] = rest.to_vec();
        echoes
    }

    fn read_as_client(&mut self) {
        let bytes = [std::mem::take(&mut self.unread[0]), self.sim.client.take()].concat();
        let mut rest = &bytes[..];
        while let Some(head) =
            WebSocketHead::parse(rest).unwrap().filter(|head| head.frame_len() <= rest.len())
        {
            assert!(head.fin && head.mask.is_none() && self.close.is_none());
            match (head.opcode, &head.payload(rest, usize::MAX)[..]) {
                (Opcode::Binary, [channel, data @ ..]) => join_output(&mut self.output, *channel, data),
                (Opcode::Close, [high, low, ..]) => self.close = Some(u16::from_be_bytes([*high, *low])),
                (Opcode::Pong, _) => self.pongs += 1,
                (Opcode::Ping, _) => {}
                other => panic!("kubectl would fail on {other:?}"),
            }
            rest = &rest[head.frame_len()..];
        }
        self.unread[0] = rest.to_vec();
    }
}

fn join_input(input: &mut Vec<(u32, Option<Vec<u8>>)>, stream: u32, bytes: &[u8]) {
    match input.last_mut() {
        Some((last, Some(data))) if *last == stream => data.extend_from_slice(bytes),
        _ => input.push((stream, Some(bytes.to_vec()))),
    }
}

fn join_output(output: &mut Vec<(u8, Vec<u8>)>, channel: u8, bytes: &[u8]) {
    match output.last_mut() {
        Some((last, data)) if *last == channel => data.extend_from_slice(bytes),
        _ => output.push((channel, bytes.to_vec())),
    }
}

/// A client's message, cut into frames at the script's choice, with pings between them.
fn fragments(script: &mut Script<'_>, mut payload: &[u8]) -> Vec<u8> {
    let (mut out, mut opcode) = (Vec::new(), script.pick(&[Opcode::Binary, Opcode::Text]));
    for _ in 0..script.pick(&[0, 0, 1, 3]) {
        let (front, rest) = payload.split_at(script.pick(&[0, 1, 2, 600]).min(payload.len()));
        let mut frame = message(Client, opcode, &[front]);
        frame[0] &= 0x7f;
        out.extend([frame, message(Client, Opcode::Ping, &[])].concat());
        (payload, opcode) = (rest, Opcode::Continuation);
    }
    [out, message(Client, opcode, &[payload])].concat()
}

/// Bytes and their order survive any split and any stall, and the status comes last.
pub fn keeps_bytes_and_order(script: &[u8]) {
    let script = &mut Script(script);
    let tty = script.pick(&[false, true]);
    let query = if tty { "input=1&output=1&tty=1" } else { EXEC.query };
    let setup = Setup { query, ..EXEC }.with(script.pick(Guard::ALL));
    let mut peers = TranslatedSim::opened(setup, Via::Relay, Settings::default());
    let (mut input, mut output, mut unsent) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    for step in 0..script.steps() {
        let side = script.pick(&[Client, Upstream]);
        let data: Vec<u8> = (step..step + script.pick(&SIZES)).map(|at| at as u8).collect();
        match (script.byte() % 9, side) {
            (0..=3, Client) => {
                let (channel, name) = script.pick(&[(0, "stdin"), (4, "resize")][..1 + usize::from(tty)]);
                unsent[0].extend(fragments(script, &[&[channel], &data[..]].concat()));
                join_input(&mut input, peers.id(name), &data);
            }
            (0..=3, Upstream) => {
                let (channel, name) = script.pick(&[(1, "stdout"), (2, "stderr")][..2 - usize::from(tty)]);
                unsent[1].extend(peers.data(name, &data));
                join_output(&mut output, channel, &data);
            }
            (4 | 5, _) => {
                let unsent = &mut unsent[side as usize];
                peers.sim.send(side, unsent.drain(..data.len().min(unsent.len())).as_slice());
            }
            (6, _) => peers.sim.link(side).far().room = script.pick(&[None, Some(0), Some(5), Some(40_000)]),
            // A tag would add to the sizes that this property compares.
            (7, _) if !tty => peers.sim.control(script.control(FAR_OFF)),
            _ => peers.sim.pass(Duration::from_secs(script.pick(&[1, 20]))),
        }
    }
    unsent[0].extend(fragments(script, &[255, 0]));
    input.extend((!tty).then(|| (peers.id("stdin"), None)));
    for side in [Client, Upstream] {
        peers.sim.link(side).far().room = None;
        peers.sim.send(side, &unsent[side as usize]);
    }
    peers.read();
    assert!(peers.input == input, "the input changed");

    let dies = script.pick(&[false, true]);
    let ending = peers.ending(SUCCESS);
    peers.sim.send(Upstream, &ending[..if dies { script.pick(&[0, 3, 20]) } else { ending.len() }]);
    peers.sim.hang_up(Upstream, End::Unclean);
    peers.read();
    assert_eq!((peers.exit_code(), peers.close), (Some(if dies { 255 } else { 0 }), Some(1000)));
    if !dies {
        output.push((3, SUCCESS.to_vec()));
        assert!(peers.output == output, "the output changed");
    }
}

/// Whatever either peer sends, the other gets well-formed frames, and the client no success that the runtime
/// did not report.
pub fn survives_anything(script: &[u8]) {
    let script = &mut Script(script);
    let mut peers =
        TranslatedSim::opened(EXEC.with(script.pick(Guard::ALL)), Via::Direct, Settings::default());
    let mut client_closed = false;
    for _ in 0..script.steps() {
        let (choice, bytes) = (script.byte() % 7, script.bytes());
        let opcode = script.pick(&[Opcode::Binary, Opcode::Continuation, Opcode::Ping, Opcode::Pong]);
        match choice {
            0 => peers.sim.send(Client, &bytes),
            1 | 2 => peers
                .sim
                .send(Client, &message(Client, opcode, &[&[script.pick(&[0, 1, 4, 9, 255])], &bytes])),
            3 => {
                peers.sim.send(Upstream, &encoded(|out| spdy::data(out, script.byte().into(), false, &bytes)))
            }
            4 => peers.sim.send(Upstream, &encoded(|out| spdy::goaway(out, 0))),
            5 => peers.sim.control(script.control(&[2, 90])),
            _ => peers.sim.send(Upstream, &bytes),
        }
        client_closed |= peers.sim.engine.peers.client.said_goodbye;
        assert!(peers.sim.progress().buffered < 20 << 20);
    }
    peers.sim.hang_up(Upstream, End::Closed);
    peers.sim.pass(Duration::from_secs(60));
    if !client_closed {
        peers.read();
        let has_status = peers.output.iter().any(|(channel, _)| *channel == 3);
        assert!(has_status || peers.close == Some(1011), "this end reads as success");
    }
    assert!(peers.sim.outcome.is_some());
}
