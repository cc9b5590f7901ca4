//! What must hold for every session.

use std::time::Duration;

use super::super::pacer;
use super::super::{Budget, Control, End, Idle, Search, Settings};
use super::reader::PeerReader;
use super::script::{FAR_OFF, Script};
use super::{Setup, Sim, translation};
use crate::model::{Guard, Reason, Via};
use crate::wire::codec::Side;
use crate::wire::status;

const SUCCESS: &[u8] = br#"{"metadata":{},"status":"Success"}"#;
const VIAS: [Via; 3] = [Via::Direct, Via::Relay, Via::Translator];
const SIZES: [usize; 8] = [1, 2, 9, 125, 700, 16_384, 32_768, 70_000];
const SIDES: [Side; 2] = [Side::Client, Side::Upstream];
/// With the smallest, memory is tight throughout. With the next, it is as soon as one direction is busy.
const BUDGETS: [usize; 3] = [0, 4 << 20, 256 << 20];

/// One direction of [`relays_every_byte`].
struct Traffic {
    /// Frames that are written, and not yet on the wire.
    unsent: Vec<u8>,
    /// What the other side must receive.
    expected: Vec<u8>,
    /// The peer at the source, as a reader of the other direction.
    reader: PeerReader,
}

/// Bytes out equal bytes in, however they are split, paced and stalled. A kubelet that dies, even
/// in the middle of a frame, leaves whole frames and a failure.
pub fn relays_every_byte(script: &[u8]) {
    let script = &mut Script(script);
    let ended_here = Setup { translated: true, ..Setup::TUNNEL };
    let setup = script.pick(&[
        Setup::SPDY,
        Setup::SPDY_TTY,
        Setup::WEBSOCKET,
        Setup::TTY,
        Setup::PORT_FORWARD,
        Setup::TUNNEL,
        ended_here,
    ]);
    let blind_stall = script.pick(&[None, Some(Duration::from_secs(1))]);
    let settings = Settings { blind_stall, ..Settings::default() };
    let (budget, setup) = (Budget::new(script.pick(&BUDGETS)), setup.with(script.pick(Guard::ALL)));
    let mut sim = Sim::sharing(&budget, setup, script.pick(&VIAS), settings).open();
    let dies = script.pick(&[false, true]);
    let mut flows =
        SIDES.map(|side| Traffic { unsent: Vec::new(), expected: Vec::new(), reader: PeerReader::new(side) });
    let mut pings = 0;
    for step in 0..script.steps() {
        let side = script.pick(&SIDES);
        let flow = &mut flows[side as usize];
        match script.byte() % 9 {
            0..=2 => {
                let frame = sim.payload(side, &vec![step as u8; script.pick(&SIZES)]);
                flow.unsent.extend(&frame);
                flow.expected.extend(frame);
            }
            3 if side == Side::Client => {
                pings += 1;
                flow.unsent.extend(sim.client_ping());
            }
            3 | 4 => {
                let len = flow.unsent.len().min(script.pick(&SIZES) * script.pick(&[1, 5]));
                sim.send(side, flow.unsent.drain(..len).as_slice());
            }
            5 => sim.link(side).far().room = script.pick(&[None, Some(0), Some(5), Some(40_000)]),
            6 => {
                flow.reader.read(&sim);
                flow.unsent.append(&mut flow.reader.echoes);
            }
            7 => sim.control(script.control(FAR_OFF)),
            _ => sim.pass(Duration::from_millis(script.pick(&[1, 150, 4000, 70_000]))),
        }
    }

    for (side, flow) in SIDES.into_iter().zip(&mut flows) {
        sim.link(side).far().room = None;
        sim.send(side, &flow.unsent);
    }
    let [input, output] = &mut flows;
    output.reader.keep_up(&mut sim);
    assert!(output.reader.frames == input.expected, "the input changed");

    let ending = if dies { sim.payload(Side::Upstream, b"never finished") } else { sim.ending(SUCCESS) };
    let len = if dies { usize::from(script.byte()) % ending.len() } else { ending.len() };
    sim.send(Side::Upstream, &ending[..len]);
    sim.hang_up(Side::Upstream, script.pick(&[End::Closed, End::Unclean, End::Broken]));
    input.reader.keep_up(&mut sim);
    sim.pass(Duration::from_secs(200));
    input.reader.read(&sim);

    let client = &input.reader;
    let after_output = client.frames.strip_prefix(&output.expected[..]).expect("the output changed");
    assert!(client.unread.is_empty(), "the output ends in the middle of a frame");
    assert_eq!(client.pongs + output.reader.clients_pings, pings, "each ping is answered or passed on, once");
    if !dies {
        assert_eq!(after_output, ending);
    } else if setup.path.starts_with("/exec") {
        assert_eq!(status::exit_code(&client.status), Some(255));
    }
    assert!(sim.outcome.is_some());
}

/// With pacing in use and output flowing, the kubelet never holds more than a window that the runtime has not read.
pub fn keeps_the_window(script: &[u8]) {
    let script = &mut Script(script);
    let mut sim = Sim::opened(
        script.pick(&[Setup::SPDY, Setup::SPDY_TTY, Setup::WEBSOCKET, Setup::TUNNEL]),
        Via::Relay,
        Settings::default(),
    );
    let mut runtime = PeerReader::new(Side::Upstream);
    sim.send(Side::Client, &sim.payload(Side::Client, &[0; 20_000]).repeat(2));
    runtime.keep_up(&mut sim);
    for _ in 0..script.steps() {
        match script.byte() % 8 {
            0 => runtime.keep_up(&mut sim),
            // An echo goes missing.
            1 => {
                runtime.read(&sim);
                runtime.echoes.clear();
            }
            2 => sim.pass(Duration::from_millis(script.pick(&[50, 5000]))),
            3 => sim.control(script.control(FAR_OFF)),
            _ => sim.send(Side::Client, &sim.payload(Side::Client, &vec![0; script.pick(&SIZES[4..])])),
        }
        assert!(sim.upstream.far().received.len() as u64 <= pacer::WINDOW + 8192);
    }
    sim.control(Control::Search(Search::Found));
    sim.hang_up(Side::Client, End::Closed);
    sim.pass(Duration::from_secs(31));
    runtime.keep_up(&mut sim);
    assert!(sim.client.far().to_proxy.is_empty() && sim.upstream.far().fin.is_some(), "input is stuck");
}

/// Whatever the peers send and in whatever order they go, the session closes both sockets once, in time.
pub fn always_closes(script: &[u8]) {
    let script = &mut Script(script);
    let unknown = Setup { subprotocol: "v9.example", ..Setup::WEBSOCKET };
    let base64 = Setup { subprotocol: "v4.base64.channel.k8s.io", ..Setup::TTY };
    let setup = script.pick(&[
        Setup::SPDY,
        Setup::SPDY_TTY,
        Setup::WEBSOCKET,
        Setup::TTY,
        Setup::PORT_FORWARD,
        Setup::TUNNEL,
        unknown,
        base64,
        translation::EXEC,
    ]);
    let idle = Duration::from_secs(600);
    let stall = script.pick(&[None, Some(Duration::from_secs(20))]);
    let settings = Settings { idle: Idle::all(Some(idle)), stall, ..Settings::default() };
    let (budget, setup) = (Budget::new(script.pick(&BUDGETS)), setup.with(script.pick(Guard::ALL)));
    let sim = Sim::sharing(&budget, setup, script.pick(&VIAS), settings);
    let mut sim = if script.pick(&[true, true, false]) { sim.open() } else { sim };
    for _ in 0..script.steps() {
        let side = script.pick(&SIDES);
        let sending = sim.link(side).far().end.is_none();
        match script.byte() % 32 {
            0..=9 if sending => {
                sim.send(side, &sim.payload(side, &vec![0; script.pick(&SIZES) * script.pick(&[1, 1, 8])]))
            }
            10 | 11 if sending => sim.send(side, &sim.client_ping()),
            12 if sending => sim.send(side, &script.bytes()),
            13 if sending => sim.link(side).send(&script.bytes()),
            14 if sending => sim.send(side, &sim.ending(SUCCESS)),
            15 => sim.hang_up(side, script.pick(&[End::Closed, End::Unclean, End::Broken, End::Dead])),
            16 => sim.control(Control::End(script.pick(&[Reason::Killed, Reason::Panic]))),
            17..=22 => sim.link(side).far().room = script.pick(&[None, Some(0), Some(5), Some(40_000)]),
            23..=25 => sim.control(script.control(&[2, 90, idle.as_secs()])),
            26 => sim.control(Control::ShutdownIn(idle)),
            _ => sim.pass(Duration::from_millis(script.pick(&[1, 150, 4000, 70_000]))),
        }
        sim.settle();
    }
    // The longest road: an idle deadline, as long again for a client that does not read, and a linger.
    sim.pass(idle * 2 + Duration::from_secs(60));
    assert!(sim.outcome.is_some(), "still {:?}", sim.progress());
    assert!(sim.client.far().closed.is_some() && sim.upstream.far().closed.is_some());
    drop(sim);
    assert_eq!(budget.used(), 0, "the session kept some of the budget");
}
