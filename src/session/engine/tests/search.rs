use super::super::guard::pacer::WINDOW;
use super::super::guard::search::START;
use super::*;
use crate::model::Guarded;

fn looks(sim: &Sim) -> Vec<(u64, u32)> {
    let look =
        |notice: &Notice| if let Notice::Look { sent, bits } = notice { Some((*sent, *bits)) } else { None };
    sim.notices.iter().filter_map(look).collect()
}

#[test]
fn a_session_with_little_input_asks_for_no_look() {
    let mut sim = Sim::opened(Setup::SPDY.with(Backstop::Hangs), Via::Relay, Policy::default());
    let frame = sim.payload(Client, &[0; 15_000]);
    sim.send(Client, &frame);
    assert_eq!((sim.upstream.take(), looks(&sim)), (frame, Vec::new()));
}

#[test]
fn a_session_whose_socket_is_found_has_nothing_added_and_nothing_held_back() {
    for setup in EXECS {
        let mut sim = Sim::opened(setup.with(Backstop::Finds), Via::Relay, Policy::default());
        let input = sim.payload(Client, &[7; 32 << 10]).repeat(100);
        sim.send(Client, &input);
        assert!(sim.upstream.take() == input);
        assert_eq!((looks(&sim).len(), sim.engine.progress().guard), (3, Guarded::Socket));
        sim.engine.end(Reason::Killed, sim.now);
        sim.settle();
        assert!(!is_unguarded(&sim));
    }
}

#[test]
fn a_look_is_about_exactly_what_has_been_written() {
    let mut sim = Sim::opened(Setup::WEBSOCKET.with(Backstop::Hangs), Via::Relay, Policy::default());
    stream(&mut sim, Client, 10);
    let [(sent, 13)] = looks(&sim)[..] else { panic!("{:?}", sim.notices) };
    assert!(sent > START && sent == sim.upstream.take().len() as u64);
}

#[test]
fn keystrokes_are_enough_to_find_the_socket() {
    let mut sim = Sim::opened(Setup::TTY.with(Backstop::Finds), Via::Relay, Policy::default());
    let key = sim.payload(Client, b"x");
    for _ in 0..START as usize / key.len() + 20 {
        sim.send(Client, &key);
        assert_eq!(sim.upstream.take(), key);
    }
    assert_eq!(sim.engine.progress().guard, Guarded::Socket);
}

#[test]
fn the_pacer_takes_over_early_in_the_input_when_the_search_fails() {
    for backstop in [Backstop::FindsNothing, Backstop::Hangs] {
        let mut sim = Sim::opened(Setup::WEBSOCKET.with(backstop), Via::Relay, Policy::default());
        stream(&mut sim, Client, 40);
        sim.pass(seconds(if backstop == Backstop::Hangs { 15 } else { 0 }));
        let sent = sim.upstream.take();
        let first_marker = (32 << 10) + 9;
        assert!(sent.len() as u64 <= WINDOW && sent[first_marker] == 0x89);
        assert_eq!(sim.engine.progress().guard, Guarded::Pacer);
    }
}
