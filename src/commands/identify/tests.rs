use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const STEP: u64 = 100;
const AMBIGUOUS: Identification = Identification::Failed(Fate::Ambiguous);

/// An exec as it really is. Times are in milliseconds, and its session and pid are its index.
#[derive(Clone, Copy, Debug)]
struct TrueExec {
    requested: u64,
    /// When we are first told to look for it. Never, for a probe.
    asked: u64,
    started: u64,
    /// From then on its command line is another.
    retitled: u64,
    command: &'static str,
    tty: bool,
}

fn run(at: u64) -> TrueExec {
    TrueExec { requested: at, asked: at, started: at + 100, retitled: u64::MAX, command: "job", tty: false }
}

fn terminal(at: u64) -> TrueExec {
    TrueExec { tty: true, ..run(at) }
}

fn probe(at: u64) -> TrueExec {
    TrueExec { asked: u64::MAX, ..run(at) }
}

fn id(runs: &[TrueExec], index: usize) -> ProcessId {
    ProcessId { started: Duration::from_millis(runs[index].started), pid: index as u32 }
}

thread_local!(static SEED: Cell<u32> = const { Cell::new(1) });

fn random() -> u32 {
    SEED.set(SEED.get().wrapping_mul(747_796_405).wrapping_add(2_891_336_453));
    SEED.get() >> 12
}

/// Checks at every step that no session has found another's process. Returns the last answers, and the tags sent.
fn play(runs: &[TrueExec], until: u64) -> (Vec<Identification>, usize) {
    let (searches, tags) = search(runs, until);
    ((0..runs.len() as u64).map(|session| searches.answer(session)).collect(), tags)
}

/// The first session's twins, once it is checked that they have exactly their own processes.
fn twins(runs: &[TrueExec], until: u64) -> Option<Vec<u64>> {
    let Twins { mut sessions, processes } = search(runs, until).0.take_twins(0)?;
    let own: HashSet<_> = sessions.iter().map(|session| id(runs, *session as usize)).collect();
    assert_eq!(HashSet::from_iter(processes), own);
    sessions.sort();
    Some(sessions)
}

fn search(runs: &[TrueExec], until: u64) -> (Searches, usize) {
    let (mut searches, mut windows, mut tags) = (Searches::default(), vec![None; runs.len()], 0);
    for now in (0..=until).step_by(STEP as usize) {
        for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.asked == now) {
            searches.add(
                index as u64,
                vec![run.command.into()],
                run.tty,
                Duration::from_millis(run.requested),
            );
        }
        let execs = runs.iter().enumerate().filter(|(_, run)| run.started <= now).map(|(index, run)| Exec {
            id: id(runs, index),
            inside: true,
            argv: vec![if now < run.retitled { run.command } else { "worker" }.into()],
            tty: run.tty,
            window: windows[index],
        });
        let starting = runs.iter().any(|run| (run.requested..run.started).contains(&now));
        let scene = ContainerSnapshot {
            now: Duration::from_millis(now),
            execs: execs.collect(),
            starting,
            ..ContainerSnapshot::default()
        };
        for (session, tag) in searches.look(&scene, random) {
            windows[session as usize] = if let Tag::Set(size) = tag { Some(size) } else { None };
            tags += 1;
        }
        for index in 0..runs.len() {
            if let Identification::Found(found) = searches.answer(index as u64) {
                assert_eq!(found, id(runs, index), "at {now} ms");
            }
        }
    }
    assert!(windows.iter().all(Option::is_none), "a terminal is left with a tag");
    (searches, tags)
}

fn assert_all_found(runs: &[TrueExec]) -> usize {
    let (answers, tags) = play(runs, 60_000);
    assert_eq!(answers, Vec::from_iter((0..runs.len()).map(|index| Identification::Found(id(runs, index)))));
    tags
}

#[test]
fn sessions_that_differ_in_time_or_command_are_matched_with_no_tag() {
    let other = TrueExec { command: "other", ..run(0) };
    assert_eq!(assert_all_found(&[run(0), other, terminal(0), run(3000), terminal(3000)]), 0);
}

#[test]
fn identical_terminals_are_told_apart_by_tags_and_others_not_at_all() {
    let shuffled = |index: u64, run: TrueExec| TrueExec { started: 100 + index * 37 % 50 * 100, ..run };
    assert_all_found(&Vec::from_iter((0..50).map(|index| shuffled(index, terminal(0)))));
    assert_eq!(
        play(&Vec::from_iter((0..50).map(|index| shuffled(index, run(0)))), 60_000).0,
        [AMBIGUOUS; 50]
    );
}

#[test]
fn twins_are_known_as_a_whole_only_when_no_process_is_left_over_or_missing() {
    let other = TrueExec { command: "other", ..run(5000) };
    assert_eq!(twins(&[run(0), run(0), run(100), other], 8000), Some(vec![0, 1, 2]));
    assert_eq!(twins(&[run(0), run(1000), run(1000)], 8000), Some(vec![0, 1, 2]));
    assert_eq!(twins(&[run(0); MAX_SEEN], 3000).map(|it| it.len()), Some(MAX_SEEN));
    assert_eq!(twins(&[run(0); MAX_SEEN + 1], 3000), None);
    assert_eq!(twins(&[run(0), run(0), probe(0)], 8000), None);
    assert_eq!(twins(&[run(0), TrueExec { retitled: 0, ..run(0) }, probe(200)], 8000), None);
    assert_eq!(twins(&[run(0), TrueExec { started: 9000, ..run(0) }, probe(200)], 8000), None);
}

#[test]
fn an_ended_session_waits_for_the_search_of_a_younger_twin() {
    let runs = [run(0), run(0), run(1000), run(1000)];
    let (mut searches, _) = search(&runs, 2500);
    assert_eq!(searches.answer(0), AMBIGUOUS);
    searches.session_ended(0);
    assert!(searches.take_twins(0).is_none() && searches.answer(0) == Identification::Pending);
}

#[test]
fn a_terminal_whose_command_line_has_changed_is_tagged() {
    assert_eq!(assert_all_found(&[TrueExec { retitled: 0, ..terminal(0) }]), 3);
}

#[test]
fn a_probe_with_the_same_command_is_never_taken_even_when_it_starts_first() {
    assert_eq!(play(&[TrueExec { started: 9000, ..run(0) }, probe(100)], 60_000).0[0], AMBIGUOUS);
    let runs = [run(1000), probe(0), TrueExec { command: "check", ..probe(5000) }];
    assert_eq!(play(&runs, 60_000).0[0], Identification::Found(id(&runs, 0)));
}

#[test]
fn a_late_search_does_not_take_a_twin_for_a_process_that_has_changed() {
    let first = TrueExec { asked: 25_000, retitled: 20_000, ..run(0) };
    assert_eq!(play(&[first, probe(10_000)], 60_000).0[0], AMBIGUOUS);
    assert_all_found(&[TrueExec { asked: 50_000, ..run(0) }]);
}

#[test]
fn a_command_that_has_left_only_children_is_not_confused_with_its_twin() {
    let mut searches = Searches::default();
    searches.add(0, vec!["job".into()], false, Duration::ZERO);
    let twin =
        Exec { id: id(&[run(5000)], 0), inside: true, argv: vec!["job".into()], tty: false, window: None };
    let leaderless = vec![Duration::from_millis(200)];
    searches
        .look(&ContainerSnapshot { now: WINDOW * 2, execs: vec![twin], starting: false, leaderless }, random);
    assert_eq!(searches.answer(0), AMBIGUOUS);
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_session_finds_anothers_process(
        drawn in prop::collection::vec((0..60u64, 1..40u64, 0..6u8, any::<bool>()), 1..8),
    ) {
        let runs = drawn.into_iter().map(|(at, delay, sort, other)| {
            let run = match sort {
                0 | 1 => terminal(at * STEP),
                2 => probe(at * STEP),
                3 => TrueExec { asked: 12_000, ..run(at * STEP) },
                _ => run(at * STEP),
            };
            TrueExec { started: (at + delay) * STEP, command: if other { "other" } else { "job" }, ..run }
        });
        twins(&Vec::from_iter(runs), 20_000);
    }
}
