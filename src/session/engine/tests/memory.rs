use super::super::budget::{ALLOWANCE, Claim};
use super::super::sim::RECEIVE_BUFFER;
use super::*;

#[test]
fn stalled_sessions_are_charged_for_kernel_buffers_until_the_rest_get_small_ones() {
    let budget = Budget::new(32 << 20);
    let stall = |_| {
        let mut sim = Sim::sharing(&budget, Setup::SPDY, Via::Direct, Settings::default()).open();
        sim.client.far().room = Some(1 << 20);
        stream(&mut sim, Upstream, 64);
        sim.pass(seconds(10));
        sim
    };
    let sims: Vec<Sim> = (0..40).map(stall).collect();
    let (first, last) = (&sims[0], &sims[39]);
    assert!(first.progress().buffered > RECEIVE_BUFFER && !first.upstream.far().buffer_locked);
    assert!(last.progress().buffered < ALLOWANCE && last.upstream.far().buffer_locked);
    assert!((16 << 20..20 << 20).contains(&budget.used()));

    let mut last = sims.into_iter().next_back().unwrap();
    last.client.far().room = None;
    last.settle();
    assert!(!last.upstream.far().buffer_locked, "the buffer stays small when memory is free again");
    assert!(last.client.take().len() > 64 * (32 << 10));
}

#[test]
fn a_session_that_has_gone_quiet_costs_nothing_until_it_is_busy_again() {
    let budget = Budget::new(256 << 20);
    let mut sim = Sim::sharing(&budget, Setup::SPDY, Via::Direct, Settings::default()).open();
    stream(&mut sim, Upstream, 64);
    assert!(budget.used() > RECEIVE_BUFFER);
    sim.pass(seconds(10));
    assert_eq!(budget.used(), 0);

    // Its buffer is still large, and is charged again with the next bulk, however tight memory is.
    let mut other = budget.account();
    other.hold(256 << 20, 0);
    sim.pass(seconds(15));
    stream(&mut sim, Upstream, 64);
    assert!(sim.progress().buffered > RECEIVE_BUFFER);
}

#[test]
fn sessions_that_read_far_ahead_leave_a_newcomer_its_buffers() {
    let budget = Budget::new(256 << 20);
    let read_ahead = |wanted, claim| {
        let mut account = budget.account();
        let granted = account.reserve(wanted, claim);
        account.hold(ALLOWANCE + granted, granted);
        (account, granted)
    };
    let blocked = [(); 4].map(|()| read_ahead(64 << 20, Claim::FurtherLook));
    assert_eq!(blocked.each_ref().map(|(_, granted)| granted >> 20), [64, 64, 24, 8]);
    assert_eq!(read_ahead(8 << 20, Claim::Spare).1, 8 << 20);

    let crowd = [(); 100].map(|()| read_ahead(8 << 20, Claim::Spare));
    assert!(!budget.is_tight() && budget.used() <= 256 << 20);
    drop((blocked, crowd));
    assert_eq!(budget.used(), 0);
}
