//! How large the kernel's buffers for one direction may be, and what they cost the budget.
//!
//! A direction is charged for the size of its buffers, not for their content: when its destination
//! stops reading they fill up without our having a say.

use super::leg::{Leg, Unsent};

/// The size of one read, which bounds the work in one turn.
pub const READ_SIZE: usize = 256 << 10;
const SMALL_READ_SIZE: usize = 16 << 10;
/// A receive buffer grows only as we read, so it is measured after this much.
const MEASURE_EVERY: u64 = 64 << 10;
/// Output beyond what the peer has room for. Bytes in flight are not limited, so distance costs no speed.
const ROOMY_UNSENT: usize = 256 << 10;
/// A receive buffer of up to this size is within the session's allowance.
const SMALL_RECEIVE: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelBuffers {
    /// The buffers may grow, and little has gone through them since `received` bytes had.
    Resting { received: u64 },
    /// The buffers may grow. The receive buffer had this size after `received` bytes.
    Growing { size: usize, received: u64 },
    /// Memory is tight. The direction keeps what it has been charged for, and gets no more.
    Frozen { size: usize },
    /// Memory is tight, and the direction has been slow or quiet since `received` bytes.
    Small { size: usize, received: u64 },
}

impl KernelBuffers {
    pub const NEW: Self = Self::Resting { received: 0 };

    /// `received` is all that has been read from `source`.
    pub fn fit<L: Leg>(&mut self, source: &mut L, destination: &mut L, received: u64, tight: bool) {
        *self = match (*self, tight) {
            (Self::Resting { received: before } | Self::Growing { received: before, .. }, false)
                if received - before >= MEASURE_EVERY =>
            {
                destination.limit_unsent(Unsent::UpTo(ROOMY_UNSENT));
                source.widen_receive_buffer();
                Self::Growing { size: source.receive_buffer(), received }
            }
            (Self::Resting { .. }, true) => {
                source.lock_receive_buffer(true);
                destination.limit_unsent(Unsent::OneWrite);
                Self::Small { size: source.receive_buffer(), received }
            }
            (Self::Growing { .. }, true) => {
                source.lock_receive_buffer(true);
                Self::Frozen { size: source.receive_buffer() }
            }
            // The buffer grew in better times, and is in use again.
            (Self::Small { size, received: before }, true)
                if size > SMALL_RECEIVE && received - before >= SMALL_READ_SIZE as u64 =>
            {
                Self::Frozen { size }
            }
            (Self::Frozen { size }, false) => {
                source.lock_receive_buffer(false);
                Self::Growing { size, received }
            }
            (Self::Small { .. }, false) => {
                source.lock_receive_buffer(false);
                destination.limit_unsent(Unsent::UpTo(ROOMY_UNSENT));
                Self::Resting { received }
            }
            (Self::Resting { .. } | Self::Growing { .. }, false)
            | (Self::Frozen { .. } | Self::Small { .. }, true) => *self,
        };
    }

    /// Nothing waits. If there has been little `recent` traffic too, the buffers are empty and cost nothing.
    pub fn rest<L: Leg>(&mut self, source: &mut L, received: u64, recent: u64) {
        if recent >= MEASURE_EVERY {
            return;
        }
        match self {
            Self::Frozen { .. } => source.lock_receive_buffer(false),
            Self::Growing { .. } => {}
            Self::Resting { .. } | Self::Small { .. } => return,
        }
        *self = Self::Resting { received };
    }

    pub fn charge(&self) -> usize {
        match self {
            Self::Growing { size, .. } | Self::Frozen { size } => size + ROOMY_UNSENT,
            Self::Resting { .. } | Self::Small { .. } => 0,
        }
    }

    pub fn read_size(&self) -> usize {
        match self {
            Self::Resting { .. } | Self::Growing { .. } | Self::Frozen { .. } => READ_SIZE,
            Self::Small { .. } => SMALL_READ_SIZE,
        }
    }
}
