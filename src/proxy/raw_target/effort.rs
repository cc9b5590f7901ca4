//! Spreads the decoding of a large header block over many polls.
//!
//! Anyone may send such a block, and the thread that decodes it also carries every session.

/// Bytes of header blocks that are decoded before other tasks get a turn.
pub const BYTES_PER_TURN: usize = 16 << 10;

#[derive(Default)]
pub struct Effort(usize);

impl Effort {
    pub async fn spend(&mut self, bytes: usize) {
        self.0 += bytes;
        if self.0 >= BYTES_PER_TURN {
            self.0 = 0;
            tokio::task::yield_now().await;
        }
    }
}
