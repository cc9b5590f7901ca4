//! Follows one session's own socket, and says when it is to be destroyed.

use std::time::{Duration, Instant};

use crate::node::diag::Handle;
use crate::node::sockets::table::Leg;
use crate::session::LeftBehind;

/// The grace for input that we have cut short ourselves, or that the command no longer wants. It is enough
/// to tell a blocked kubelet from one that is about to let go.
const SHORT_GRACE: Duration = Duration::from_secs(1);

pub struct Watch {
    pub socket: Handle,
    /// What the kubelet wrote ahead of the session's bytes.
    head: u64,
    /// The bytes that the kubelet had written and the runtime had read, and since when.
    counts: (u64, u64),
    still_since: Instant,
    /// One list of sockets can miss one, so it takes two to show that it has gone.
    missed: u8,
    pub session: Session,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Session {
    Live,
    Left { sent: Option<u64>, left_behind: LeftBehind },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    RuntimeRead,
    /// The kubelet has let go by itself.
    Gone,
    Destroy,
    /// More has been written to it than the session sent, so it is not the session's after all.
    Mistaken,
}

impl Watch {
    pub fn new(leg: &Leg<'_>, head: u64, now: Instant) -> Self {
        let socket = leg.near.handle.clone();
        Self { socket, head, counts: counts(leg), still_since: now, missed: 0, session: Session::Live }
    }

    /// When the socket is to be destroyed, if nothing moves until then.
    pub fn due(&self, grace: Duration) -> Option<Instant> {
        match self.session {
            Session::Live => None,
            Session::Left { left_behind: LeftBehind::WholeInput, .. } => Some(self.still_since + grace),
            Session::Left { .. } => Some(self.still_since + grace.min(SHORT_GRACE)),
        }
    }

    /// `leg` is the socket as it is now, if the kubelet still has it open.
    pub fn step(&mut self, leg: Option<&Leg<'_>>, grace: Duration, now: Instant) -> Step {
        self.missed = if leg.is_some() { 0 } else { self.missed.saturating_add(1) };
        let Some(leg) = leg else {
            return if self.missed >= 2 && self.session != Session::Live { Step::Gone } else { Step::Wait };
        };
        let (written, read) = std::mem::replace(&mut self.counts, counts(leg));
        if (written, read) != self.counts {
            self.still_since = now;
        }
        let Session::Left { sent, .. } = self.session else {
            return if read == self.counts.1 { Step::Wait } else { Step::RuntimeRead };
        };
        let due = self.due(grace).is_some_and(|due| now >= due);
        match sent {
            _ if !due || !leg.is_stuck() => Step::Wait,
            Some(sent) if leg.near.written > self.head + sent => Step::Mistaken,
            Some(_) | None => Step::Destroy,
        }
    }
}

/// Read at the runtime's end, which shows a slow reader long before TCP opens its window.
fn counts(leg: &Leg<'_>) -> (u64, u64) {
    (leg.near.written, leg.far.consumed())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::sockets::scene::Scene;

    const GRACE: Duration = Duration::from_secs(300);
    const WHOLE: Session = Session::Left { sent: Some(9 << 20), left_behind: LeftBehind::WholeInput };

    fn blocked() -> (Scene, Watch) {
        let mut scene = Scene::default();
        scene.blocked(0).client = None;
        let watch = Watch::new(&scene.table().legs()[0], 500, scene.start);
        (scene, watch)
    }

    fn step(scene: &Scene, watch: &mut Watch, grace: Duration, second: u64) -> Step {
        watch.step(scene.table().legs().first(), grace, scene.start + Duration::from_secs(second))
    }

    #[test]
    fn the_time_is_counted_once_and_a_live_session_is_never_touched() {
        let (scene, mut watch) = blocked();
        assert_eq!(step(&scene, &mut watch, GRACE, 9999), Step::Wait);
        watch.session = WHOLE;
        assert_eq!(
            [299, 300].map(|second| step(&scene, &mut watch, GRACE, second)),
            [Step::Wait, Step::Destroy]
        );
    }

    #[test]
    fn one_byte_read_by_the_runtime_starts_the_time_again() {
        let (mut scene, mut watch) = blocked();
        scene.sessions[0].far.unread -= 1;
        assert_eq!(step(&scene, &mut watch, GRACE, 100), Step::RuntimeRead);
        watch.session = WHOLE;
        scene.sessions[0].far.unread -= 1;
        let steps = [350, 649, 650].map(|second| step(&scene, &mut watch, GRACE, second));
        assert_eq!(steps, [Step::Wait, Step::Wait, Step::Destroy]);
    }

    #[test]
    fn a_socket_that_carried_more_than_the_session_sent_is_spared() {
        let (scene, mut watch) = blocked();
        watch.session = Session::Left { sent: Some((6 << 20) - 501), left_behind: LeftBehind::PartOfInput };
        assert_eq!(step(&scene, &mut watch, GRACE, 300), Step::Mistaken);
    }

    #[test]
    fn input_that_is_cut_short_already_is_not_waited_for() {
        let (scene, mut watch) = blocked();
        watch.session = WHOLE;
        assert_eq!(step(&scene, &mut watch, GRACE, 1), Step::Wait);
        watch.session = Session::Left { sent: None, left_behind: LeftBehind::PartOfInput };
        assert_eq!(step(&scene, &mut watch, GRACE, 1), Step::Destroy);
    }

    #[test]
    fn a_socket_has_gone_when_two_lists_running_lack_it() {
        let (mut scene, mut watch) = blocked();
        watch.session = WHOLE;
        scene.sessions.clear();
        assert_eq!([1, 2].map(|second| step(&scene, &mut watch, GRACE, second)), [Step::Wait, Step::Gone]);
    }
}
