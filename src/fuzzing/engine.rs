//! The checks that run whole sessions in the engine's simulator.

use crate::model::Via;
use crate::session::engine::sim::{Setup, Sim, encoded, properties, translation};
use crate::session::engine::{End, Settings};
use crate::wire::codec::Side;
use crate::wire::{self, headers, spdy, websocket_reader};

/// SPDY frames and their compressed headers.
pub fn spdy(data: &[u8]) {
    let mut reader = headers::Reader::default();
    // Behind a valid zlib header, the input reaches the inflater and the block parser.
    let primed = reader.read(&headers::Writer::default().write(&[]));
    assert!(primed.is_ok());
    if let Ok(block) = reader.read(data) {
        assert!(block.get("streamtype").unwrap_or_default().len() <= headers::MAX_BLOCK);
    }
    if let Ok(Some((_, len))) = spdy::parse(data) {
        assert!((spdy::HEAD_LEN..=data.len()).contains(&len));
    }
    let opening = encoded(|out| {
        spdy::syn_stream(out, 1, &headers::Writer::default().write(&[("streamtype", "error")]))
    });
    split_makes_no_difference(&[Setup::SPDY, Setup::PORT_FORWARD], &opening, data);
}

/// WebSocket frames, their channels and the tunnel.
pub fn websocket(data: &[u8]) {
    let unwrapped = |size: usize| {
        let (mut unwrapper, mut inner, mut controls) =
            (websocket_reader::WebSocketReader::default(), Vec::new(), Vec::new());
        let result: Result<(), wire::Error> = data.chunks(size).try_for_each(|mut piece| {
            while let Some(control) = unwrapper.unwrap(&mut piece, &mut inner)? {
                controls.push(control);
            }
            Ok(())
        });
        (result, inner, controls)
    };
    assert_eq!(unwrapped(3), unwrapped(usize::MAX));

    let base64 = Setup { subprotocol: "v4.base64.channel.k8s.io", ..Setup::WEBSOCKET };
    let channels = Setup { websocket: true, subprotocol: "v4.channel.k8s.io", ..Setup::PORT_FORWARD };
    split_makes_no_difference(&[Setup::WEBSOCKET, base64, channels], &[], data);
    for side in [Side::Client, Side::Upstream] {
        relayed(Setup::TUNNEL, &[], side, data, 7);
    }
}

/// A whole session, scripted by the input.
pub fn session(data: &[u8]) {
    let checks = [properties::relays_every_byte, properties::keeps_the_window, properties::always_closes];
    if let Some((choice, script)) = data.split_first() {
        checks[usize::from(*choice) % checks.len()](script);
    }
}

/// A version 5 WebSocket that is turned into SPDY.
pub fn translate(data: &[u8]) {
    let checks = [translation::keeps_bytes_and_order, translation::survives_anything];
    if let Some((choice, script)) = data.split_first() {
        checks[usize::from(*choice) % checks.len()](script);
    }
}

/// Whatever one peer sends, the other receives the same however it was split.
fn split_makes_no_difference(setups: &[Setup], opening: &[u8], data: &[u8]) {
    let Some((choice, data)) = data.split_first() else { return };
    let choice = usize::from(*choice);
    let (setup, side) = (setups[(choice >> 5) % setups.len()], [Side::Client, Side::Upstream][choice & 1]);
    let whole = relayed(setup, opening, side, data, usize::MAX);
    assert_eq!(relayed(setup, opening, side, data, 1 + (choice >> 1 & 15)), whole);
}

fn relayed(setup: Setup, opening: &[u8], from: Side, data: &[u8], size: usize) -> Vec<u8> {
    let mut sim = Sim::new(setup, Via::Direct, Settings::default());
    sim.send(Side::Client, opening);
    for piece in data.chunks(size) {
        sim.link(from).send(piece);
        sim.settle();
    }
    sim.hang_up(from, End::Closed);
    sim.pass(std::time::Duration::from_secs(600));
    assert!(sim.outcome.is_some());
    sim.link(if from == Side::Client { Side::Upstream } else { Side::Client }).take()
}
