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
    let (about, handshake) = (record.about(), record.handshake());
    let engine =
        Engine::new(legs, policy, &about.target, handshake.dialect, about.via, Instant::now().into_std());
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
        if let Some(reason) = self.record.take_order(cx.waker()) {
            self.engine.end(reason, now);
        }
        let frugal = self.record.memory_is_tight();
        let turns = catch_unwind(AssertUnwindSafe(|| {
            let turns = (0..TURNS_PER_POLL).map(|_| self.engine.turn(cx, now, frugal));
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
