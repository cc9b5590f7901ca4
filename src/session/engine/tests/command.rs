use super::super::sim::RESIZE;
use super::super::{Abandonment, sim};
use super::*;
use crate::model::{Tag, WindowSize};
use crate::wire::spdy;

const TAG: Tag = Tag::Set(WindowSize { columns: 200, rows: 100 });

fn abandonment(sim: &Sim) -> Option<Abandonment> {
    let mut departures = sim.events.iter().filter_map(|event| match event {
        Event::LeftUpstream { abandonment, .. } => Some(*abandonment),
        _ => None,
    });
    departures.next().unwrap()
}

#[test]
fn a_tag_goes_between_the_clients_sizes_and_the_last_of_those_comes_back() {
    let mut sim = Sim::opened(Setup::SPDY_TTY, Via::Relay, Settings::default());
    let frame = |text: &str| sim::encoded(|out| spdy::data(out, RESIZE, false, text.as_bytes()));
    sim.control(Control::Tag(Tag::Remove));
    sim.settle();
    assert!(sim.upstream.take().is_empty(), "a terminal that was never tagged is left alone");
    sim.send(Client, &frame(r#"{"Width":90,"#));
    sim.control(Control::Tag(TAG));
    sim.send(Client, &frame(r#""Height":30}"#));
    sim.control(Control::Tag(Tag::Remove));
    sim.settle();
    let sizes = [
        r#"{"Width":90,"#,
        r#""Height":30}"#,
        "{\"Width\":200,\"Height\":100}\n",
        "{\"Width\":90,\"Height\":30}\n",
    ];
    assert_eq!(sim.upstream.take(), sizes.map(frame).concat());
    assert_eq!(sim.progress().bytes_in, 0);
}

#[test]
fn the_runtime_may_kill_only_a_command_that_should_stop_and_cannot_be_signalled() {
    for (search, on_our_cut, on_a_bare_close) in
        [(Search::NotWanted, true, false), (Search::Found, true, true), (Search::Failed, false, false)]
    {
        let goodbye_sent = |end: fn(&mut Sim)| {
            let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Settings::default());
            sim.control(Control::Search(search));
            end(&mut sim);
            sim.pass(seconds(100));
            sim.outcome.unwrap().goodbye_sent
        };
        assert_eq!(goodbye_sent(|sim| sim.control(Control::End(Reason::Killed))), on_our_cut, "{search:?}");
        assert_eq!(goodbye_sent(|sim| sim.hang_up(Client, End::Closed)), on_a_bare_close, "{search:?}");
    }
}

#[test]
fn only_a_client_that_left_input_behind_is_waited_for() {
    let leave: fn(&mut Sim) = |sim| sim.hang_up(Client, End::Closed);
    for (frames, end, expected) in [
        (1, leave, Some(Abandonment::AfterInput)),
        (0, leave, Some(Abandonment::AtOnce)),
        (1, |sim| sim.control(Control::End(Reason::Killed)), Some(Abandonment::AtOnce)),
        (1, |sim| sim.send(Upstream, &sim.ending(SUCCESS)), None),
    ] {
        let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Settings::default());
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
        let mut sim = Sim::opened(Setup::SPDY_TTY, Via::Relay, Settings::default());
        sim.control(Control::Search(Search::Pending));
        sim.send(Client, &last_words);
        sim.hang_up(Client, End::Closed);
        sim.control(Control::Tag(TAG));
        sim.pass(seconds(1));
        assert!(String::from_utf8_lossy(&sim.upstream.take()).contains(r#""Width":200"#));
        assert_eq!(sim.upstream.far().fin, None);
        sim.control(Control::Search(Search::Found));
        sim.settle();
        assert!(sim.upstream.far().fin.is_some());
    }
}
