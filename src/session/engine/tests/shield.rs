use std::task::{Context, Waker};

use super::super::sim::{STDOUT, encoded};
use super::*;
use crate::wire::spdy;

/// A header block that is stored and not compressed, so that it fits behind any earlier block.
fn stored(plain: &[u8]) -> Vec<u8> {
    let len = plain.len() as u16;
    [&[0][..], &len.to_le_bytes(), &(!len).to_le_bytes(), plain, b"\0\0\0\xff\xff"].concat()
}

fn syn_stream(plain: &[u8]) -> Vec<u8> {
    encoded(|out| spdy::syn_stream(out, 99, &stored(plain)))
}

#[test]
fn a_frame_whose_counts_do_not_fit_ends_the_session_and_never_reaches_the_runtime() {
    for setup in [Setup::SPDY, Setup::PORT_FORWARD, Setup::TUNNEL] {
        for frame in [
            b"\x80\x03\0\x04\0\0\0\x04\x7f\xff\xff\xff".to_vec(),
            b"\x80\x02\0\x04\0\0\0\x04\x7f\xff\xff\xff".to_vec(),
            // A runtime reads four bytes of this PING, and takes the rest for a SETTINGS frame.
            b"\x80\x03\0\x06\0\0\0\x10ping\x80\x03\0\x04\0\0\0\x04\x7f\xff\xff\xff".to_vec(),
            syn_stream(b"\x7f\xff\xff\xff"),
            syn_stream(b"\0\0\0\x01\x7f\xff\xff\xff"),
            syn_stream(b"\0\0\0\x01\0\0\0\x09short"),
            syn_stream(b"\0\0\0\0\x7f\xff\xff\xff"),
        ] {
            let mut sim = Sim::opened(setup, Via::Direct, Settings::default());
            sim.send(Client, &frame);
            let passed = read(&sim, Upstream).frames;
            assert!(passed.is_empty() || passed == encoded(|out| spdy::goaway(out, STDOUT)), "{frame:?}");
            sim.pass(seconds(60));
            assert_eq!(reason(&sim), Some(Reason::ProtocolError), "{frame:?}");
        }
    }
}

#[test]
fn nor_does_a_frame_that_the_clients_close_cuts_short() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    sim.send(Client, b"\x80\x03\0\x04\0\0\0\x40\x7f\xff\xff\xff");
    sim.hang_up(Client, End::Closed);
    assert_eq!((sim.upstream.take(), sim.upstream.far().fin), (Vec::new(), Some(true)));
}

#[test]
fn sound_control_frames_pass_however_late_but_only_a_few_in_each_turn() {
    let mut sim = Sim::opened(Setup::SPDY.with(Guard::Takeover), Via::Direct, Settings::default());
    let settings = b"\x80\x03\0\x04\0\0\0\x0c\0\0\0\x01\0\0\0\x07\0\x01\0\0";
    let pair = [&syn_stream(b"\0\0\0\x01\0\0\0\x01a\0\0\0\x01b")[..], settings].concat();
    sim.client.send(&pair.repeat(1000));
    sim.engine.turn(&mut Context::from_waker(Waker::noop()), sim.now);
    assert!((1..=32 * pair.len()).contains(&sim.upstream.far().received.len()));
    sim.settle();
    assert!(sim.upstream.take() == pair.repeat(1000));
}
