//! Shares out `--max-connections`. Nobody is authenticated yet, so one host must not be able to take it all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use crate::model::lock;

/// The size of each of the two classes beyond the limit. Past those, a connection is just closed.
const EXTRA: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Regular,
    /// Served past the limit, because its host holds less than a quarter of it.
    Reserve,
    /// Accepted only to be told that we are full.
    Overflow,
}

pub struct Capacity {
    limit: usize,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    by_class: [usize; 3],
    by_host: HashMap<IpAddr, usize>,
}

/// Room for one connection, given back when dropped.
pub struct Slot {
    capacity: Arc<Capacity>,
    host: IpAddr,
    class: Class,
}

impl Capacity {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, host: IpAddr) -> Option<Slot> {
        let mut held = lock(&self.held);
        let modest = held.by_host.get(&host).copied().unwrap_or(0) < self.limit / 4;
        let sizes = [
            (Class::Regular, self.limit),
            (Class::Reserve, if modest { EXTRA } else { 0 }),
            (Class::Overflow, EXTRA),
        ];
        let (class, _) = sizes.into_iter().find(|(class, size)| held.by_class[*class as usize] < *size)?;
        held.by_class[class as usize] += 1;
        *held.by_host.entry(host).or_default() += 1;
        Some(Slot { capacity: self.clone(), host, class })
    }

    pub fn in_use(&self) -> usize {
        lock(&self.held).by_class.iter().sum()
    }
}

impl Slot {
    pub fn overflowing(&self) -> bool {
        self.class == Class::Overflow
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut held = lock(&self.capacity.held);
        held.by_class[self.class as usize] -= 1;
        match held.by_host.get_mut(&self.host) {
            Some(count) if *count > 1 => *count -= 1,
            Some(_) | None => drop(held.by_host.remove(&self.host)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_takes_everything_does_not_lock_out_another() {
        let capacity = Capacity::new(100);
        let greedy: Vec<Slot> = std::iter::from_fn(|| capacity.take([127, 0, 0, 2].into())).collect();
        assert_eq!(
            (greedy.len(), greedy.iter().filter(|slot| slot.overflowing()).count()),
            (100 + EXTRA, EXTRA)
        );
        assert!(!capacity.take([127, 0, 0, 3].into()).unwrap().overflowing());
        drop(greedy);
        assert_eq!((capacity.in_use(), lock(&capacity.held).by_host.len()), (0, 0));
    }
}
