use super::super::PacingSuspension;
use super::super::pacer::WINDOW;
use super::*;

const FRAME: usize = 32 << 10;

#[test]
fn a_small_session_sees_no_marker() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    let frame = sim.payload(Client, &[0; 10_000]);
    sim.send(Client, &frame);
    sim.hang_up(Client, End::Closed);
    assert_eq!((sim.upstream.take(), sim.upstream.far().fin), (frame, Some(true)));
}

#[test]
fn a_blocked_runtime_gets_one_window_from_a_paced_session_and_everything_from_others() {
    for &guard in Guard::ALL {
        let mut sim = blocked_on_stdin(Setup::SPDY.with(guard), Via::Relay, Settings::default());
        sim.pass(seconds(600));
        assert_eq!(sim.upstream.take().len() as u64 <= WINDOW, guard == Guard::Pacer);
        sim.control(Control::End(Reason::Killed));
        sim.settle();
        assert_eq!(is_unguarded(&sim), guard == Guard::None);
    }
}

#[test]
fn a_session_that_waits_for_its_tag_does_not_keep_pinging() {
    let mut sim = Sim::opened(Setup::SPDY_TTY, Via::Relay, Settings::default());
    sim.control(Control::Search(Search::Pending));
    sim.send(Client, &super::super::sim::encoded(|out| crate::wire::spdy::goaway(out, 7)));
    assert_eq!(read(&sim, Upstream).pings, 0);
}

#[test]
fn a_peer_that_never_echoes_gets_everything() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Direct, Settings::default());
    stream(&mut sim, Client, 40);
    sim.pass(seconds(3));
    assert!(sim.upstream.take().len() > 40 * FRAME);
    assert_eq!(sim.events, [Event::PacingSuspended(PacingSuspension::NoEcho)]);
}

#[test]
fn a_frame_larger_than_the_window_waits_for_an_echo_and_then_passes_whole() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Direct, Settings::default());
    let frames = sim.payload(Client, &vec![1; 1 << 20]).repeat(2);
    sim.send(Client, &frames);
    let mut runtime = read(&sim, Upstream);
    assert_eq!((runtime.frames.len(), runtime.pings), (0, 1));
    runtime.keep_up(&mut sim);
    assert!(runtime.frames == frames);
}

#[test]
fn an_upload_outlives_its_client_and_ends_only_once_the_runtime_has_it() {
    let mut sim = blocked_on_stdin(Setup::SPDY, Via::Direct, Settings::default());
    sim.hang_up(Client, End::Broken);
    let mut runtime = PeerReader::new(Upstream);
    while runtime.frames.len() < 40 * (FRAME + 8) {
        sim.send(Upstream, &std::mem::take(&mut runtime.echoes));
        sim.pass(seconds(200));
        runtime.read(&sim);
        assert_eq!((sim.upstream.far().fin, sim.outcome), (None, None));
    }
    runtime.keep_up(&mut sim);
    assert_eq!(sim.upstream.far().fin, Some(true));
}

#[test]
fn blocked_output_suspends_the_window_and_sends_no_marker() {
    let mut sim = blocked_on_stdin(Setup::SPDY, Via::Direct, Settings::default());
    drop(sim.upstream.take());
    sim.client.far().room = Some(0);
    stream(&mut sim, Upstream, 10);
    sim.pass(seconds(1));
    assert!(sim.client.far().to_proxy.is_empty());
    assert_eq!(read(&sim, Upstream).pings, 0);
    assert_eq!(sim.events, [Event::PacingSuspended(PacingSuspension::OutputBlocked)]);
}

#[test]
fn output_is_read_ahead_to_free_a_runtime_that_our_marker_has_wedged() {
    let mut sim = blocked_on_stdin(Setup::WEBSOCKET, Via::Direct, Settings::default());
    let runtime = read(&sim, Upstream);
    (sim.client.far().room, sim.upstream.far().room) = (Some(0), Some(0));
    stream(&mut sim, Upstream, 200);
    sim.send(Upstream, &runtime.echoes);
    stream(&mut sim, Upstream, 200);
    sim.pass(seconds(2));
    let unread = sim.upstream.far().to_proxy.len();
    assert!((190 * FRAME..201 * FRAME).contains(&unread), "reads up to the echo and no further: {unread}");
}

#[test]
fn a_flood_of_output_for_a_client_that_has_gone_is_not_read_for_ever() {
    let mut sim = blocked_on_stdin(Setup::SPDY, Via::Relay, Settings::default());
    sim.hang_up(Client, End::Broken);
    for _ in 0..65 {
        assert!(sim.upstream.far().to_proxy.is_empty());
        stream(&mut sim, Upstream, 32);
    }
    assert!(!sim.upstream.far().to_proxy.is_empty());
}
