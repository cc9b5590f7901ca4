use super::*;
use crate::node::sockets::scene::{KUBELET_CGROUP, KUBELET_PORT, Scene, loopback};

const GRACE: u64 = 60;
const START: u64 = 100;

struct Run {
    scene: Scene,
    holders: Holders,
    watch: Watch,
    second: u64,
}

impl Run {
    /// Blocked sessions that began at these seconds.
    fn new(starts: &[u64]) -> Self {
        let mut scene = Scene::default();
        for second in starts {
            scene.blocked(*second);
        }
        Self {
            scene,
            holders: Holders::default(),
            watch: Watch::new(Duration::from_secs(GRACE)),
            second: START,
        }
    }

    fn now(&self) -> Instant {
        self.scene.start + Duration::from_secs(self.second)
    }

    /// Ends a session with a reset, and tells the watch.
    fn end(&mut self, number: usize) -> bool {
        let session = &mut self.scene.sessions[number - 1];
        session.client = None;
        let began = session.near.last_sent;
        let session = Unguarded {
            session: number as u64,
            local: loopback(1000 + number as u16),
            kubelet: loopback(KUBELET_PORT),
            requested_at: began,
            sent: 9 << 20,
            received: 88,
        };
        self.watch.add(session, self.now())
    }

    /// Steps once a second.
    fn pass(&mut self, seconds: u64) -> Vec<Step> {
        let table = self.scene.table();
        let steps = (0..seconds).flat_map(|_| {
            self.second += 1;
            self.watch.step(&table, &self.holders, self.now())
        });
        steps.collect()
    }
}

fn destroy(number: u64) -> Step {
    Step::Destroy { session: number, socket: Handle::with_cookie(number) }
}

fn settle(session: u64, verdict: Verdict) -> Step {
    Step::Settle { session, verdict }
}

#[test]
fn destroys_once_after_the_grace_period_and_spares_a_live_neighbour() {
    let mut run = Run::new(&[0, 10]);
    run.end(1);
    assert_eq!(run.pass(GRACE), []);
    assert_eq!(run.watch.counts(), (1, 0));
    assert_eq!(run.pass(1), [destroy(1)]);
    assert_eq!(run.pass(2 * PATIENCE.as_secs()), []);
    assert_eq!(run.watch.kubelet(), None);
}

#[test]
fn waits_while_the_runtime_still_takes_input() {
    let mut run = Run::new(&[0]);
    run.end(1);
    for _ in 0..5 {
        assert_eq!(run.pass(GRACE), []);
        run.scene.sessions[0].far.unread -= 1;
    }
    run.scene.sessions[0].near.unsent = 0;
    assert_eq!(run.pass(GRACE), [settle(1, Verdict::Clear)]);
}

#[test]
fn a_live_twin_protects_both_sockets_until_it_ends() {
    let mut run = Run::new(&[0, 0]);
    run.end(1);
    assert_eq!(run.pass(2 * GRACE), []);
    assert_eq!(run.watch.counts(), (0, 1));
    run.scene.sessions.pop();
    assert_eq!(run.pass(1), []);
    assert_eq!(run.pass(1), [destroy(1)]);
}

#[test]
fn gives_up_on_a_socket_that_stays_ambiguous() {
    let mut run = Run::new(&[0, 0]);
    run.end(1);
    assert_eq!(run.pass(2 * PATIENCE.as_secs()), [settle(1, Verdict::Ambiguous)]);
}

#[test]
fn one_table_that_misses_a_live_client_is_not_enough() {
    let mut run = Run::new(&[0, 0]);
    run.end(1);
    run.pass(2 * GRACE);
    let client = run.scene.sessions[1].client.take();
    assert_eq!(run.pass(1), []);
    run.scene.sessions[1].client = client;
    assert_eq!(run.pass(GRACE), []);
}

#[test]
fn our_own_end_of_a_redirected_client_owns_nothing() {
    let mut run = Run::new(&[0, 0]);
    run.end(1);
    run.scene.sessions[1].near.unsent = 0;
    run.holders.ours = [run.scene.sessions[1].client.as_ref().unwrap().inode].into();
    assert_eq!(run.pass(2 * GRACE), [destroy(1)]);
}

#[test]
fn frees_every_socket_of_a_batch() {
    let mut run = Run::new(&[0, 5, 9]);
    for number in [3, 1, 2] {
        run.end(number);
    }
    assert_eq!(run.pass(2 * GRACE), [destroy(1), destroy(2), destroy(3)]);
}

#[test]
fn leaves_sockets_that_were_stranded_by_others() {
    let mut run = Run::new(&[0, 10]);
    run.scene.sessions[0].client = None;
    run.end(2);
    assert_eq!(run.pass(2 * GRACE), [destroy(2)]);
}

#[test]
fn leaves_a_socket_unless_it_is_provably_this_kubelets_and_this_sessions() {
    let doubts: [fn(&mut Run); 6] = [
        |run| run.scene.sessions[0].near.received += 200,
        |run| run.scene.sessions[0].near.cgroup = Some(99),
        |run| run.scene.listeners[1].cgroup = Some(KUBELET_CGROUP),
        |run| run.scene.listeners[1].local.set_ip([0; 4].into()),
        |run| run.holders.kubelet = Some(HashSet::new()),
        |run| run.holders.ours = [run.scene.listeners[1].inode].into(),
    ];
    for (index, doubt) in doubts.into_iter().enumerate() {
        let mut run = Run::new(&[0]);
        run.end(1);
        doubt(&mut run);
        assert!(matches!(run.pass(2 * PATIENCE.as_secs())[..], [Step::Settle { .. }]), "doubt {index}");
    }
}

#[test]
fn without_a_local_kubelet_there_is_nothing_to_watch() {
    let mut run = Run::new(&[0]);
    run.end(1);
    run.scene.listeners[0].local.set_port(1);
    assert_eq!(run.pass(1), [settle(1, Verdict::Unseen)]);
}

#[test]
fn watches_a_bounded_number_of_sessions() {
    let mut run = Run::new(&[0]);
    assert_eq!((0..=MAX_SESSIONS).filter(|_| run.end(1)).count(), MAX_SESSIONS);
}
