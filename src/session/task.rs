//! The one task that owns a session's two sockets: it gives the engine its turns and its timer.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep};

use super::engine::{Engine, Leg, Outcome, Policy, Turn};
use super::record::Record;
use crate::model::Reason;

/// After this many turns other sessions get theirs, so that a download cannot starve a terminal.
const TURNS_PER_POLL: usize = 2;

/// `legs` are the client's connection and the kubelet's.
pub fn run<L: Leg>(legs: (L, L), policy: Arc<Policy>, record: Record) -> impl Future<Output = ()> {
    let engine = Engine::new(legs, record.start(policy), Instant::now().into_std());
    // Boxed, or the future would hold room for it twice.
    let mut driver = Box::new(Driver { engine, record, panicked: false });
    async move {
        let mut timer = pin!(tokio::time::sleep_until(Instant::now()));
        let outcome = poll_fn(|cx| driver.poll(cx, timer.as_mut())).await;
        let Driver { engine, record, .. } = *driver;
        drop(engine);
        record.close(outcome);
    }
}

struct Driver<L> {
    engine: Engine<L>,
    record: Record,
    panicked: bool,
}

impl<L: Leg> Driver<L> {
    fn poll(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> Poll<Outcome> {
        let now = Instant::now().into_std();
        let news = self.record.news(cx.waker());
        if let Some(rule) = news.rule
            && self.engine.set_rule(rule.clone(), now)
        {
            self.record.took_rule(rule);
        }
        if news.hang_up {
            self.record.asked_to_hang_up();
        }
        self.engine.set_plan(self.record.plan());
        if let Some(tag) = news.tag {
            self.engine.tag(tag);
        }
        if let Some(reason) = news.order {
            self.engine.end(reason, now);
        }
        if let Some(left) = news.shutdown_in {
            self.engine.warn_of_shutdown(left);
        }
        let turns = catch_unwind(AssertUnwindSafe(|| {
            let turns = (0..TURNS_PER_POLL).map(|_| self.engine.turn(cx, now));
            turns.into_iter().find(|turn| *turn != Turn::Again).unwrap_or(Turn::Again)
        }));
        let turn = match turns {
            Ok(turn) => turn,
            Err(_) if self.panicked => Turn::Closed(Outcome::unfinished(Reason::Panic)),
            // Just closing would read as success, so the engine gets one try at saying what happened.
            Err(_) => {
                self.panicked = true;
                self.engine.end(Reason::Panic, now);
                Turn::Again
            }
        };
        self.record.update(self.engine.progress());
        self.engine.take_notices().into_iter().for_each(|notice| self.record.notice(notice));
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
}

/// Unlike waking ourselves, this has the runtime look for other sessions' I/O before we run again.
fn yield_to_others(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;
    use std::time::Duration;

    use super::super::engine::sim::Link;
    use super::super::engine::{End, Unsent};
    use super::super::{Handshake, Limits, Registry, SocketLeg};
    use super::*;
    use crate::model::{About, Caller, Guard, Target, TcpHealth, Via};
    use crate::telemetry::{Audit, Spool};
    use crate::wire::dialect::Dialect;

    /// Panics when read, as often as it is told to.
    struct Faulty(Link, Rc<Cell<u32>>);

    impl Leg for Faulty {
        fn poll_read(
            &mut self,
            cx: &mut Context<'_>,
            limit: usize,
            into: &mut Vec<u8>,
        ) -> Poll<Result<(), End>> {
            assert_eq!(self.1.replace(self.1.get().saturating_sub(1)), 0, "a planted fault");
            self.0.poll_read(cx, limit, into)
        }

        fn poll_hangup(&mut self, cx: &mut Context<'_>) -> Poll<End> {
            self.0.poll_hangup(cx)
        }

        fn queue(&mut self, bytes: &[u8]) {
            self.0.queue(bytes);
        }

        fn backlog(&self) -> usize {
            self.0.backlog()
        }

        fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
            self.0.poll_flush(cx)
        }

        fn finish(&mut self, clean: bool) {
            self.0.finish(clean);
        }

        fn health(&self) -> Option<TcpHealth> {
            self.0.health()
        }

        fn receive_buffer(&self) -> usize {
            self.0.receive_buffer()
        }

        fn lock_receive_buffer(&mut self, locked: bool) {
            self.0.lock_receive_buffer(locked);
        }

        fn limit_unsent(&mut self, limit: Unsent) {
            self.0.limit_unsent(limit);
        }

        fn close(self, reset: bool) {
            self.0.close(reset);
        }
    }

    /// Runs a session to its end. Returns what the client got, and the audit lines.
    async fn session_with_panics(count: u32) -> (String, String) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let spool = Spool::start("audit", file.reopen().unwrap()).unwrap();
        let registry =
            Registry::new(Limits::default(), Audit { spool: Some(spool.clone()), commands: false });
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
        let (client, panics) = (Link::default(), Rc::new(Cell::new(count)));
        let legs = (Faulty(client.clone(), panics.clone()), Faulty(Link::default(), panics));
        run(legs, Arc::default(), Record::open(admission, handshake)).await;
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
