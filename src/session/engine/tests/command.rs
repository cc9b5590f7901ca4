use super::super::{Abandonment, Plan, sim};
use super::*;
use crate::model::{Tag, WindowSize};
use crate::wire::spdy;

const RESIZE: u32 = 9;
const TAG: Tag = Tag::Set(WindowSize { columns: 200, rows: 100 });

fn abandonment(sim: &Sim) -> Option<Abandonment> {
    let mut departures = sim.notices.iter().filter_map(|notice| match notice {
        Notice::LeftUpstream(departure) => Some(departure),
        _ => None,
    });
    departures.next().unwrap().abandonment
}

#[test]
fn a_tag_goes_between_the_clients_sizes_and_the_last_of_those_comes_back() {
    let mut sim =
        Sim::opened(Setup { query: Setup::TTY.query, ..Setup::SPDY }, Via::Relay, Policy::default());
    let frame = |text: &str| sim::encoded(|out| spdy::data(out, RESIZE, false, text.as_bytes()));
    sim.engine.tag(Tag::Remove);
    sim.open_stream(RESIZE, "resize");
    assert!(!sim.upstream.take().ends_with(b"}\n"), "a terminal that was never tagged is left alone");
    sim.send(Client, &frame(r#"{"Width":90,"#));
    sim.engine.tag(TAG);
    sim.send(Client, &frame(r#""Height":30}"#));
    sim.engine.tag(Tag::Remove);
    sim.settle();
    let sizes = [
        r#"{"Width":90,"#,
        r#""Height":30}"#,
        "{\"Width\":200,\"Height\":100}\n",
        "{\"Width\":90,\"Height\":30}\n",
    ];
    assert_eq!(sim.upstream.take(), sizes.map(frame).concat());
    assert_eq!(sim.engine.progress().bytes_in, 0);
}

#[test]
fn the_runtime_may_kill_only_a_command_that_should_stop_and_cannot_be_signalled() {
    for (plan, on_our_cut, on_a_bare_close) in
        [(Plan::Keep, true, false), (Plan::Signal, true, true), (Plan::LeaveToRuntime, false, false)]
    {
        let goodbye_sent = |end: fn(&mut Sim)| {
            let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Policy::default());
            sim.engine.set_plan(plan);
            end(&mut sim);
            sim.pass(seconds(100));
            sim.outcome.unwrap().goodbye_sent
        };
        assert_eq!(goodbye_sent(|sim| sim.engine.end(Reason::Killed, sim.now)), on_our_cut, "{plan:?}");
        assert_eq!(goodbye_sent(|sim| sim.hang_up(Client, End::Closed)), on_a_bare_close, "{plan:?}");
    }
}

#[test]
fn only_a_client_that_left_input_behind_is_waited_for() {
    let leave: fn(&mut Sim) = |sim| sim.hang_up(Client, End::Closed);
    for (frames, end, expected) in [
        (1, leave, Some(Abandonment::AfterInput)),
        (0, leave, Some(Abandonment::AtOnce)),
        (1, |sim| sim.engine.end(Reason::Killed, sim.now), Some(Abandonment::AtOnce)),
        (1, |sim| sim.send(Upstream, &sim.ending(SUCCESS)), None),
    ] {
        let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Policy::default());
        stream(&mut sim, Client, frames);
        end(&mut sim);
        sim.pass(seconds(200));
        assert_eq!(abandonment(&sim), expected);
    }
}

#[test]
fn a_terminal_can_still_be_tagged_after_its_client_has_left() {
    let (mut reset, mut goaway) = (b"\x80\x03\0\x03\0\0\0\x08".to_vec(), Vec::new());
    reset.extend([RESIZE, 5].map(u32::to_be_bytes).concat());
    spdy::goaway(&mut goaway, RESIZE);
    for last_words in [Vec::new(), goaway.clone(), [reset, goaway].concat()] {
        let mut sim =
            Sim::opened(Setup { query: Setup::TTY.query, ..Setup::SPDY }, Via::Relay, Policy::default());
        sim.open_stream(RESIZE, "resize");
        sim.engine.set_plan(Plan::Tag);
        sim.send(Client, &last_words);
        sim.hang_up(Client, End::Closed);
        sim.engine.tag(TAG);
        sim.pass(seconds(1));
        assert!(String::from_utf8_lossy(&sim.upstream.take()).contains(r#""Width":200"#));
        assert_eq!(sim.upstream.far().fin, None);
        sim.engine.set_plan(Plan::Signal);
        sim.settle();
        assert!(sim.upstream.far().fin.is_some());
    }
}
