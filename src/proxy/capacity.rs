//! Shares out `--max-connections`, so that unauthenticated connections cannot keep a real caller out.
//!
//! Nobody is refused, because only a handshake tells who is calling. At the limit, a new connection closes
//! the oldest connection that has no [`Proof`].

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::model::lock;

/// This many connections without a proof are kept even at the limit, so that each has time to get one.
/// As many slots again are kept for callers with a certificate, such as the apiserver.
const RESERVE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The client CA has signed the caller's certificate.
    Certificate,
    /// The kubelet has granted a request on this connection.
    Granted,
}

pub struct Capacity {
    limit: usize,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// The connections without a proof, oldest first, each with the token that closes it.
    unproven: BTreeMap<u64, CancellationToken>,
    proven: usize,
    last_serial: u64,
}

/// Room for one connection, given back when dropped.
pub struct CapacitySlot {
    capacity: Arc<Capacity>,
    serial: u64,
    shed: CancellationToken,
}

impl Capacity {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>) -> CapacitySlot {
        let mut held = lock(&self.held);
        if held.unproven.len() >= self.limit.saturating_sub(held.proven).max(RESERVE)
            && let Some((_, oldest)) = held.unproven.pop_first()
        {
            oldest.cancel();
        }
        held.last_serial += 1;
        let slot =
            CapacitySlot { capacity: self.clone(), serial: held.last_serial, shed: CancellationToken::new() };
        held.unproven.insert(slot.serial, slot.shed.clone());
        slot
    }

    pub fn in_use(&self) -> usize {
        let held = lock(&self.held);
        held.unproven.len() + held.proven
    }
}

impl CapacitySlot {
    /// Keeps this connection from being shed, if the limit has room. Without room it is served all the same.
    pub fn prove(&self, proof: Proof) {
        let room = self.capacity.limit + if proof == Proof::Certificate { RESERVE } else { 0 };
        let mut held = lock(&self.capacity.held);
        if held.proven < room && held.unproven.remove(&self.serial).is_some() {
            held.proven += 1;
        }
    }

    pub fn is_proven(&self) -> bool {
        !lock(&self.capacity.held).unproven.contains_key(&self.serial) && !self.shed.is_cancelled()
    }

    /// Completes when a newer connection has taken this one's place.
    pub fn shed(&self) -> impl Future<Output = ()> + use<> {
        self.shed.clone().cancelled_owned()
    }
}

impl Drop for CapacitySlot {
    fn drop(&mut self) {
        let mut held = lock(&self.capacity.held);
        if held.unproven.remove(&self.serial).is_none() && !self.shed.is_cancelled() {
            held.proven -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crowd(capacity: &Arc<Capacity>, size: usize, proof: Option<Proof>) -> Vec<CapacitySlot> {
        let arrive = |_| {
            let slot = capacity.take();
            proof.inspect(|proof| slot.prove(*proof));
            slot
        };
        (0..size).map(arrive).collect()
    }

    fn kept(slots: &[CapacitySlot]) -> Vec<usize> {
        (0..slots.len()).filter(|at| !slots[*at].shed.is_cancelled()).collect()
    }

    #[test]
    fn sheds_the_oldest_strangers_and_nobody_else() {
        let capacity = Capacity::new(1000);
        let known = crowd(&capacity, 100, Some(Proof::Granted));
        let strangers = crowd(&capacity, 5000, None);
        assert_eq!(kept(&known).len(), 100);
        assert_eq!(kept(&strangers), Vec::from_iter(4100..5000));
        strangers[0].prove(Proof::Certificate);
        assert_eq!(capacity.in_use(), 1000);
        drop((known, strangers));
        assert_eq!(capacity.in_use(), 0);
    }

    #[test]
    fn a_certificate_keeps_its_place_when_tokens_fill_the_limit() {
        let capacity = Capacity::new(10);
        let tokens = crowd(&capacity, 1000, Some(Proof::Granted));
        let apiserver = crowd(&capacity, 1, Some(Proof::Certificate));
        let strangers = crowd(&capacity, 1000, None);
        assert_eq!((kept(&tokens), kept(&apiserver)), (Vec::from_iter(0..10), vec![0]));
        let certificates = crowd(&capacity, 1000, Some(Proof::Certificate));
        assert_eq!(capacity.in_use(), 10 + 2 * RESERVE);
        drop((tokens, apiserver, strangers, certificates));
        assert_eq!(capacity.in_use(), 0);
    }
}
