use std::sync::Arc;

use super::super::sim;
use super::*;
use crate::policy::{IdleCounts, Rule};

fn named() -> Rule {
    Rule { name: "shells".into(), ..Rule::default() }
}

fn under(setup: Setup, settings: Settings, rule: Rule) -> Sim {
    let mut sim = Sim::opened(setup, Via::Relay, settings);
    sim.control(Control::Rule(Some(Arc::new(rule))));
    sim
}

fn count(sim: &Sim, text: &str) -> usize {
    let bytes = sim.client.far().received.clone();
    String::from_utf8_lossy(&bytes).matches(text).count()
}

/// One byte a second.
fn chat(sim: &mut Sim, from: Side, time: u64) {
    for _ in 0..time {
        sim.send(from, &sim.payload(from, b"x"));
        sim.pass(seconds(1));
    }
}

#[test]
fn a_cut_names_the_flag_or_the_rule_that_set_its_deadline() {
    let flags = Settings {
        idle: Idle { tty: Some(seconds(8)), ..Idle::all(Some(seconds(9))) },
        ..Settings::default()
    };
    for (setup, rule, cited) in [
        (Setup::TTY, named(), "too long (--idle-timeout-tty)"),
        (Setup::SPDY, named(), "too long (--idle-timeout)"),
        (Setup::TTY, Rule { idle_timeout: Some(seconds(20)), ..named() }, "too long (policy rule shells)"),
    ] {
        let mut sim = under(setup, flags, rule);
        sim.pass(seconds(20));
        assert_eq!(count(&sim, cited), 2, "{cited}");
    }
}

#[test]
fn a_rule_can_lift_the_flags_timeout() {
    let mut sim =
        under(Setup::SPDY, Settings::default(), Rule { idle_timeout: Some(Duration::ZERO), ..named() });
    sim.pass(seconds(5 * 3600));
    assert!(!upstream_is_free(&sim));
}

#[test]
fn a_rule_sets_or_lifts_the_stall_timeout_and_is_named() {
    let (some, off) = (Some(seconds(10)), Some(Duration::ZERO));
    for (stall, stall_timeout, cited) in [
        (None, some, Some("waiting (policy rule shells)")),
        (some, None, Some("waiting (--stall-timeout)")),
        (some, off, None),
    ] {
        let mut sim =
            under(Setup::SPDY, Settings { stall, ..Settings::default() }, Rule { stall_timeout, ..named() });
        sim.client.far().room = Some(0);
        stream(&mut sim, Upstream, 100);
        sim.pass(seconds(9));
        assert!(!upstream_is_free(&sim));
        sim.pass(seconds(6));
        assert_eq!(upstream_is_free(&sim), cited.is_some());
        sim.client.far().room = None;
        sim.settle();
        assert_eq!(count(&sim, cited.unwrap_or("hangup:")), if cited.is_some() { 2 } else { 0 });
    }
}

#[test]
fn a_new_stall_timeout_spares_a_reader_that_drains_the_kernel_slowly() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    sim.client.far().health.unsent = 1 << 20;
    stream(&mut sim, Upstream, 1);
    for second in 0..30 {
        sim.client.far().health.acknowledged += 100;
        if second == 14 {
            sim.control(Control::Rule(Some(Arc::new(Rule { stall_timeout: Some(seconds(2)), ..named() }))));
        }
        sim.pass(seconds(1));
    }
    assert!(!upstream_is_free(&sim));
    sim.pass(seconds(5));
    assert!(upstream_is_free(&sim));
}

#[test]
fn output_keeps_a_session_open_unless_only_input_counts() {
    for (idle_counts, from, cut) in [
        (IdleCounts::Any, Upstream, false),
        (IdleCounts::Input, Upstream, true),
        (IdleCounts::Input, Client, false),
    ] {
        let rule = Rule { idle_timeout: Some(seconds(40)), idle_counts, ..named() };
        let mut sim = under(Setup::TTY, Settings::default(), rule);
        chat(&mut sim, from, 40);
        assert_eq!(
            (upstream_is_free(&sim), count(&sim, "is idle and will be closed in 10s")),
            (cut, cut.into())
        );
    }
}

#[test]
fn a_busy_terminal_is_warned_once_and_cut_at_its_maximum_age() {
    let mut sim = under(Setup::TTY, Settings::default(), Rule { max_age: Some(seconds(400)), ..named() });
    chat(&mut sim, Client, 339);
    assert_eq!(count(&sim, "hangup:"), 0);
    chat(&mut sim, Client, 60);
    assert_eq!(count(&sim, "will be closed in 1m (policy rule shells)"), 1);
    assert!(!upstream_is_free(&sim));
    sim.pass(seconds(1));
    assert_failed(&sim, Reason::MaxAge);
}

#[test]
fn a_new_rule_counts_the_past_but_gives_a_terminal_its_warning() {
    for (setup, notice) in [(Setup::SPDY, 0), (Setup::TTY, 60)] {
        let mut sim = Sim::opened(setup, Via::Relay, Settings::default());
        sim.pass(seconds(3000));
        for _ in 0..notice {
            // The file is saved again and again with this rule unchanged.
            sim.control(Control::Rule(Some(Arc::new(Rule { idle_timeout: Some(seconds(900)), ..named() }))));
            assert!(!upstream_is_free(&sim));
            sim.pass(seconds(1));
        }
        sim.control(Control::Rule(Some(Arc::new(Rule { idle_timeout: Some(seconds(900)), ..named() }))));
        sim.settle();
        assert_eq!(count(&sim, "will be closed"), usize::from(notice > 0));
        assert_failed(&sim, Reason::IdleTimeout);
        sim.control(Control::Rule(None));
        sim.settle();
        assert!(!sim.events.contains(&Event::RuleTaken(None)));
    }
}

#[test]
fn no_rule_cuts_the_output_of_a_command_that_has_ended() {
    let rule = Rule {
        max_age: Some(seconds(5)),
        idle_timeout: Some(seconds(5)),
        idle_counts: IdleCounts::Input,
        ..named()
    };
    let mut sim = under(Setup::SPDY, Settings::default(), rule);
    sim.send(Upstream, &sim::encoded(|out| crate::wire::spdy::data(out, sim::ERROR, false, SUCCESS)));
    chat(&mut sim, Upstream, 20);
    assert!(!upstream_is_free(&sim));
}

#[test]
fn observe_reports_each_rule_once_and_ends_nothing() {
    let rule = Rule {
        max_age: Some(seconds(20)),
        idle_timeout: Some(seconds(10)),
        idle_counts: IdleCounts::Input,
        ..named()
    };
    let mut sim = under(Setup::TTY, Settings { observe: true, ..Settings::default() }, rule);
    chat(&mut sim, Upstream, 100);
    assert_eq!(sim.events[1..], [Event::Observed(Reason::IdleTimeout), Event::Observed(Reason::MaxAge)]);
    assert_eq!((upstream_is_free(&sim), count(&sim, "hangup:")), (false, 0));
}
