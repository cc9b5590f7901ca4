//! The one task that owns a session's two sockets: it gives the engine its turns and its timer.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep};

use super::custody::Custody;
use super::engine::{Abandonment, Control, Engine, Event, Leg, Outcome, Settings, Start, Turn};
use super::handle::Handshake;
use super::record::Record;
use super::registry::{Admission, Registered};
use crate::model::Reason;

/// A session from upstream's 101 on. Its command may be running, even if the client never takes our own 101.
pub struct Opened {
    custody: Option<Arc<Custody>>,
    record: Record,
}

impl Opened {
    pub fn new(admission: Admission, handshake: Handshake) -> Self {
        let Registered { session, custody } = admission.registry.insert(admission.about.clone(), handshake);
        Self { custody, record: Record::open(admission, session) }
    }

    /// `legs` are the client's connection and the upstream one.
    pub fn run<L: Leg>(self, legs: (L, L), settings: Arc<Settings>) -> impl Future<Output = ()> {
        let Record { session, admission, .. } = &self.record;
        let start = Start {
            settings,
            target: &session.about.target,
            rule: session.rule(),
            dialect: session.handshake.dialect,
            via: session.about.via,
            guard: session.handshake.guard,
            account: admission.registry.budget.account(),
        };
        let engine = Engine::new(legs, start, Instant::now().into_std());
        // Boxed, or the future would hold room for it twice.
        let mut driver = Box::new(Driver { engine, opened: self, panicked: false });
        async move {
            let mut timer = pin!(tokio::time::sleep_until(Instant::now()));
            driver.opened.record.outcome = Some(poll_fn(|cx| driver.poll(cx, timer.as_mut())).await);
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(custody) = &self.custody {
            custody.end(Some(Abandonment::AtOnce));
        }
    }
}

/// The engine is first, so that its sockets are closed before the session's end is recorded.
struct Driver<L> {
    engine: Engine<L>,
    opened: Opened,
    panicked: bool,
}

impl<L: Leg> Driver<L> {
    /// Takes one turn and then lets other sessions have theirs, so that a download cannot starve a terminal.
    fn poll(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<Outcome> {
        let now = Instant::now().into_std();
        while let Some(control) = self.opened.record.session.next_control(cx.waker()) {
            self.engine.control(control, now);
            // A new rule can start a search, which the engine must know of before its turn.
            self.hand_on_events();
        }
        let turn = match catch_unwind(AssertUnwindSafe(|| self.engine.turn(cx, now))) {
            Ok(turn) => turn,
            Err(_) if self.panicked => Turn::Closed(Outcome::unfinished(Reason::Panic)),
            // Just closing would read as success, so the engine gets one try at saying what happened.
            Err(_) => {
                self.panicked = true;
                self.engine.control(Control::End(Reason::Panic), now);
                Turn::Again
            }
        };
        self.opened.record.update(self.engine.progress(now));
        self.hand_on_events();
        match turn {
            Turn::Closed(outcome) => return Poll::Ready(outcome),
            Turn::Again => yield_to_others(cx),
            Turn::Wait(None) => {}
            Turn::Wait(Some(deadline)) => {
                // A timer that fires early costs one turn, which is less than moving it on every byte.
                let armed = timer.deadline().into_std();
                if deadline < armed || armed <= now {
                    timer.as_mut().reset(deadline.into());
                }
                if timer.poll(cx).is_ready() {
                    cx.waker().wake_by_ref();
                }
            }
        }
        Poll::Pending
    }

    fn hand_on_events(&mut self) {
        for event in self.engine.take_events() {
            match (&event, &self.opened.custody) {
                (Event::RuleTaken(rule), Some(custody)) => custody.follow_rule(rule.as_deref()),
                (Event::LeftUpstream { abandonment, .. }, Some(custody)) => custody.end(*abandonment),
                _ => {}
            }
            self.opened.record.note(event);
        }
    }
}

/// Unlike waking ourselves, this has the runtime look for other sessions' I/O before we run again.
fn yield_to_others(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::engine::sim::Link;
    use super::super::{Limits, Registry, SocketLeg};
    use super::*;
    use crate::model::{About, Caller, Guard, Target, Via};
    use crate::telemetry::{Audit, Spool};
    use crate::wire::dialect::Dialect;

    /// Runs a session to its end. Returns what the client got, and the audit lines.
    async fn session_with_panics(count: u32) -> (String, String) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let spool = Spool::start("audit", file.reopen().unwrap()).unwrap();
        let registry =
            Registry::new(Limits::default(), Audit { spool: Some(spool.clone()), ..Audit::default() });
        let (target, peer) = (Target::parse("/exec/ns/pod/main", "error=1"), ([127, 0, 0, 1], 1).into());
        let dialect = Dialect::negotiated(target.kind, true, "v4.channel.k8s.io");
        let admission = registry
            .admit(Arc::new(About {
                target,
                caller: Caller::Token,
                peer,
                via: Via::Direct,
                claims: Default::default(),
            }))
            .unwrap();
        let handshake = Handshake { dialect, guard: Guard::None, requested_at: std::time::Instant::now() };
        let client = Link::default();
        client.far().panics = count;
        let legs = (client.clone(), Link::default());
        Opened::new(admission, handshake).run(legs, Arc::default()).await;
        registry.idle().await;
        spool.flush(Duration::from_secs(60));
        (String::from_utf8_lossy(&client.take()).into(), std::fs::read_to_string(file).unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn the_timer_carries_a_silent_session_to_its_idle_deadline() {
        let started = Instant::now();
        let (_, audit) = session_with_panics(0).await;
        assert!(audit.contains(r#""reason":"idle_timeout""#));
        assert_eq!(started.elapsed().as_secs(), 4 * 3600 + 30);
    }

    #[tokio::test(start_paused = true)]
    async fn a_panic_fails_the_command_and_is_recorded_once() {
        for (count, told) in [(1, true), (u32::MAX, false)] {
            let (received, audit) = session_with_panics(count).await;
            assert_eq!(received.contains("NonZeroExitCode"), told);
            assert_eq!((audit.lines().count(), audit.matches(r#""reason":"panic""#).count()), (2, 1));
        }
    }

    #[test]
    fn an_idle_session_stays_small() {
        assert!(size_of::<Driver<SocketLeg>>() < 4096, "{}", size_of::<Driver<SocketLeg>>());
    }
}
