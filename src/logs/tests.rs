use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::Instant;

use super::*;
use crate::model::ResumeOutcome;

const LOOKALIKE: &str = "2031-01-01T00:00:00.000000000Z ";
const TEXTS: [&str; 8] = ["same\n", "same\n", "same\n", "\n", "part", "2031-01-0", LOOKALIKE, "\u{0}é\r\n"];
const ERRORS: [&str; 4] = ["", "", "rpc error: code = NotFound", "2031-01"];

/// A log file: each entry's timestamp and text.
#[derive(Clone, Debug)]
struct LogFile(Vec<(String, &'static str)>);

impl LogFile {
    /// Each step keeps the timestamp, as a runtime does within one read, or moves it either way to a new one.
    fn new(day: u8, zone: &str, steps: &[(i64, usize)]) -> Self {
        let mut time = 500_000_000;
        let entries = steps.iter().enumerate().map(|(serial, (step, text))| {
            time = if *step == 0 { time } else { (time / 1000 + step) * 1000 + serial as i64 };
            (format!("2030-01-{day:02}T00:00:00.{time:09}{zone} "), TEXTS[*text])
        });
        Self(entries.collect())
    }

    /// What a kubelet sends from entry `first` on.
    fn served(&self, first: usize, timestamps: bool) -> Vec<u8> {
        let (mut body, mut new_line) = (String::new(), true);
        for (stamp, text) in self.0.iter().skip(first) {
            body.extend([if timestamps && new_line { stamp.as_str() } else { "" }, text]);
            new_line = text.ends_with('\n');
        }
        body.into()
    }
}

fn log_file(day: u8) -> impl Strategy<Value = LogFile> {
    let zone = prop::sample::select(&["Z", "+05:30", "-08:00"][..]);
    (zone, vec((-1..4i64, 0..TEXTS.len()), 0..40))
        .prop_map(move |(zone, steps)| LogFile::new(day, zone, &steps))
}

fn split(body: &[u8], sizes: &[usize]) -> Vec<Bytes> {
    let (mut body, mut sizes) = (Bytes::copy_from_slice(body), sizes.iter().cycle());
    let next = || (!body.is_empty()).then(|| body.split_to(body.len().min(*sizes.next().unwrap())));
    std::iter::from_fn(next).collect()
}

/// Passes at most `limit` bytes of `pieces` through the cursor.
fn read(cursor: &mut Cursor, pieces: Vec<Bytes>, mut limit: usize, got: &mut Vec<u8>) {
    for mut piece in pieces {
        piece.truncate(limit);
        limit -= piece.len();
        got.extend(std::iter::from_fn(|| cursor.pass(&mut piece)).flatten());
    }
}

/// The pieces that follow the overlap.
fn replayed(cursor: &Cursor, file: &LogFile, first: usize, sizes: &[usize]) -> Result<Vec<Bytes>, Missed> {
    let mut replay = cursor.replay(first > 0);
    let mut pieces = split(&file.served(first, true), sizes).into_iter();
    while let Some(mut piece) = pieces.next() {
        if replay.skip(&mut piece)? {
            return Ok([piece].into_iter().chain(pieces).collect());
        }
    }
    Err(Missed)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 1000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn with_no_break_the_caller_gets_the_stock_bytes(
        file in log_file(1),
        first in 0..5usize,
        strips: bool,
        error in prop::sample::select(&ERRORS[..]),
        sizes in vec(1..90usize, 1..9),
    ) {
        let (mut cursor, mut got) = (Cursor::new(strips, first > 0), Vec::new());
        let body = [file.served(first, true), error.into()].concat();
        read(&mut cursor, split(&body, &sizes), usize::MAX, &mut got);
        got.extend(cursor.take_held());
        prop_assert_eq!(got, [file.served(first, !strips), error.into()].concat());
    }

    #[test]
    fn breaks_at_any_byte_lose_and_repeat_nothing(
        file in log_file(1),
        first in prop_oneof![Just(0), 0..10usize],
        strips: bool,
        breaks in vec((0..200usize, 0..40usize), 1..8),
        sizes in vec(1..90usize, 1..9),
    ) {
        let (mut cursor, mut got) = (Cursor::new(strips, first > 0), Vec::new());
        let (mut pieces, stock) = (split(&file.served(first, true), &sizes), file.served(first, !strips));
        for (limit, tail) in breaks {
            read(&mut cursor, pieces, limit, &mut got);
            cursor.take_held();
            prop_assert!(stock.starts_with(&got));
            if !cursor.has_overlap() {
                prop_assert!(first > 0 || got.is_empty());
                return Ok(());
            }
            let found = replayed(&cursor, &file, tail, &sizes).or_else(|_| replayed(&cursor, &file, 0, &sizes));
            let Ok(rest) = found else {
                // Only a line from before the tail, stamped later than all since, can hide the anchor.
                let latest = file.0[..first].iter().filter_map(|(stamp, _)| stamp.trim_end().parse().ok()).max();
                prop_assert!(latest >= cursor.newest_time());
                return Ok(());
            };
            pieces = rest;
        }
        read(&mut cursor, pieces, usize::MAX, &mut got);
        prop_assert_eq!(got, stock);
    }

    #[test]
    fn the_same_text_from_another_container_is_never_joined_on(
        steps in vec((-1..4i64, 0..TEXTS.len()), 1..40),
        limit in 31..500usize,
        day in prop_oneof![Just(1), Just(3)],
        sizes in vec(1..90usize, 1..9),
    ) {
        let mut cursor = Cursor::new(true, false);
        let body = LogFile::new(2, "Z", &steps).served(0, true);
        read(&mut cursor, split(&body, &sizes), limit, &mut Vec::new());
        prop_assert_eq!(replayed(&cursor, &LogFile::new(day, "Z", &steps), 0, &sizes), Err(Missed));
    }
}

#[test]
fn other_text_under_the_same_timestamp_is_no_overlap() {
    let file = |text| LogFile(vec![(LOOKALIKE.into(), text)]);
    let mut cursor = Cursor::new(true, false);
    read(&mut cursor, split(&file("one\n").served(0, true), &[7]), usize::MAX, &mut Vec::new());
    assert!(replayed(&cursor, &file("one\n"), 0, &[5]).is_ok());
    assert_eq!(replayed(&cursor, &file("two\n"), 0, &[5]), Err(Missed));
}

#[test]
fn only_a_query_that_can_be_exact_is_changed() {
    let parse = |query: &str| LogQuery::parse(query, "2030-01-01T00:01:00.5Z".parse().unwrap());
    let tailed = parse("follow=true&previous=true&tailLines=5&timestamps=false").unwrap();
    assert_eq!(tailed.again(true, None), "timestamps=true&previous=true&follow=true");
    assert_eq!(tailed.stamped.unwrap(), "follow=true&previous=true&tailLines=5&timestamps=true");
    let recent = parse("follow=true&sinceSeconds=60&timestamps=true").unwrap();
    let again = "timestamps=true&sinceTime=2030-01-01T00:00:00.5Z&follow=false&tailLines=9";
    assert_eq!((recent.again(false, Some(9)).as_str(), recent.stamped), (again, None));
    for other in [
        "sinceSeconds=60",
        "sinceTime=2030-01-01T00%3A00%3A00Z",
        "limitBytes=9",
        "stream=Stderr",
        "tail=1",
        "follow=false",
        "timestamps=no",
        "timestamp%73=true",
        "tailLines=1;",
    ] {
        assert!(parse(&format!("follow=true&{other}")).is_none(), "{other}");
    }
    assert!(["follow=true", "follow", "x=1&f%6fllow=no"].into_iter().all(follows));
    assert!(!["", "follow=False", "follow=0", "following=true"].into_iter().any(follows));
}

#[tokio::test(start_paused = true)]
async fn an_outage_may_last_five_minutes_and_a_start_one() {
    use ResumeOutcome::{Gone, NoOverlap, Refused, TimedOut};
    use Setback::{Status, Unreachable};
    // Each setback lasts until the second beside it.
    for (setbacks, outcome, seconds) in [
        (&[(Unreachable, 200), (Status(404), 250), (Status(500), 290)][..], Ok(()), 290),
        (&[(Status(401), 50), (Unreachable, 55), (Status(400), 110)], Ok(()), 110),
        (&[(Unreachable, 999)], Err(TimedOut), 300),
        (&[(Unreachable, 10), (Status(404), 999)], Err(Gone), 70),
        (&[(Status(401), 999)], Err(Refused), 60),
        (&[(Status(403), 999)], Err(Refused), 0),
        (&[(Setback::NoOverlap, 999)], Err(NoOverlap), 0),
    ] {
        let start = Instant::now();
        let attempt = || async {
            let current = setbacks.iter().find(|(_, until)| start.elapsed().as_secs() < *until);
            current.map_or(Ok(()), |(setback, _)| Err(*setback))
        };
        assert_eq!(until_resumed(attempt).await, outcome);
        assert!((seconds..seconds + 3).contains(&start.elapsed().as_secs()), "{setbacks:?}");
    }
    assert_eq!(until_resumed(std::future::pending::<Result<(), _>>).await, Err(TimedOut));
}
