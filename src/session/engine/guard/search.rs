//! The session's part in finding its own socket among the kubelet's sockets to the runtime.
//!
//! The kubelet passes our bytes on unchanged. So we release the next input in writes of random sizes,
//! and after each the backstop looks for a socket that has grown by exactly as much.

use std::time::{Duration, Instant};

use crate::model::Sighting;

/// Sessions with less input than this cannot block the kubelet, and pay nothing.
pub const START: u64 = 16 << 10;
/// Two writes of up to this size carry more than the 24 random bits that a match needs.
const MAX_WRITE: usize = 8 << 10;
/// A shorter write carries too little chance to be worth a look.
const MIN_WRITE: usize = 4;
/// The backstop answers within milliseconds. Input must not wait for ever if it does not.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// The next input will be cut at a random place.
    Ready,
    /// Input waits for the backstop's answer.
    Asked {
        until: Instant,
    },
    Found,
    Failed,
}

/// The next write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// This many bytes, a number with `bits` of chance in it. A look must follow.
    Random {
        len: usize,
        bits: u32,
    },
    Plain {
        len: usize,
    },
}

impl Search {
    /// What to release of the `waiting` bytes.
    pub fn next(&mut self, waiting: usize, random: impl Fn() -> u32, now: Instant) -> Option<Write> {
        match *self {
            Self::Ready if waiting >= MIN_WRITE => {
                *self = Self::Asked { until: now + PATIENCE };
                let bits = waiting.min(MAX_WRITE).ilog2();
                Some(Write::Random { len: 1 + random() as usize % (1 << bits), bits })
            }
            Self::Ready if waiting > 0 => Some(Write::Plain { len: waiting }),
            Self::Asked { until } if now >= until => {
                *self = Self::Failed;
                None
            }
            Self::Ready | Self::Asked { .. } | Self::Found | Self::Failed => None,
        }
    }

    pub fn hear(&mut self, sighting: Sighting) {
        if let Self::Asked { .. } = self {
            *self = match sighting {
                Sighting::NotYet => Self::Ready,
                Sighting::Found => Self::Found,
                Sighting::Never => Self::Failed,
            };
        }
    }

    pub fn is_over(self) -> bool {
        matches!(self, Self::Found | Self::Failed)
    }

    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Asked { until } => Some(until),
            Self::Ready | Self::Found | Self::Failed => None,
        }
    }
}
