//! Finds each header block on an HTTP/2 connection. Every other frame passes unread.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use super::{FilterStep, hpack};

pub const PREFACE_LEN: u64 = 24;
const FRAME_HEADER: usize = 9;
/// The largest frame that we tell clients to send.
const MAX_FRAME: usize = 16 << 10;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_LEN: usize = 5;

/// It has the table for as long as it runs. `None` is a malformed block.
type Decoding = BoxFuture<'static, Option<(hpack::HpackTable, FilterStep)>>;

pub struct Http2Filter {
    limit: usize,
    table: hpack::HpackTable,
    /// Whole frames of the block that has begun, in bytes, and their payloads.
    gathered: usize,
    payload: Vec<u8>,
    decoding: Option<Decoding>,
}

impl Http2Filter {
    pub fn new(head_limit: usize) -> Self {
        // h2 answers a block that is somewhat too large with a 431, which spares the connection.
        let limit = head_limit.saturating_add(MAX_FRAME).saturating_mul(2);
        Self { limit, table: hpack::HpackTable::default(), gathered: 0, payload: Vec::new(), decoding: None }
    }

    /// `held` starts with a frame.
    pub(super) fn step(&mut self, cx: &mut Context<'_>, held: &[u8]) -> FilterStep {
        if self.decoding.is_some() {
            return self.decode(cx);
        }
        while let Some(&[a, b, c, kind, flags, ..]) = held[self.gathered..].first_chunk::<FRAME_HEADER>() {
            let first = self.gathered == 0;
            let start = self.gathered + FRAME_HEADER;
            let end = start + u32::from_be_bytes([0, a, b, c]) as usize;
            match kind {
                _ if first && kind != HEADERS => return FilterStep::pass(end as u64),
                _ if !first && kind != CONTINUATION => {
                    return FilterStep::Refuse("a header block was interrupted");
                }
                _ if end > self.limit => return FilterStep::Refuse("a header block is far too large"),
                _ if end > held.len() => break,
                _ => {}
            }
            let Some(payload) = unpadded(&held[start..end], first && flags & PADDED != 0) else {
                return FilterStep::Refuse("a frame has more padding than payload");
            };
            self.payload.extend(payload);
            self.gathered = end;
            if flags & END_HEADERS != 0 {
                self.decoding = self.begin_decoding(held);
                return self.decode(cx);
            }
        }
        FilterStep::NeedMore
    }

    /// Sets the table to work on the block that has been gathered.
    fn begin_decoding(&mut self, held: &[u8]) -> Option<Decoding> {
        let (used, payload) = (std::mem::take(&mut self.gathered), std::mem::take(&mut self.payload));
        let &[_, _, _, _, flags, stream @ ..] = held.first_chunk::<FRAME_HEADER>()?;
        let mut table = std::mem::take(&mut self.table);
        Some(Box::pin(async move {
            let (priority, block) =
                payload.split_at_checked(if flags & PRIORITY != 0 { PRIORITY_LEN } else { 0 })?;
            let block = table.read(block).await.ok()?;
            let instead = block.map(|block| frames(flags, &stream, &[priority, &block].concat()));
            Some((table, FilterStep::Take { used, instead, then: 0 }))
        }))
    }

    fn decode(&mut self, cx: &mut Context<'_>) -> FilterStep {
        let decoded = match self.decoding.as_mut().map(|decoding| decoding.as_mut().poll(cx)) {
            Some(Poll::Pending) => return FilterStep::Busy,
            Some(Poll::Ready(decoded)) => decoded,
            None => None,
        };
        self.decoding = None;
        let Some((table, step)) = decoded else {
            return FilterStep::Refuse("a header block cannot be decoded");
        };
        self.table = table;
        step
    }
}

fn unpadded(payload: &[u8], padded: bool) -> Option<&[u8]> {
    if !padded {
        return Some(payload);
    }
    let end = payload.len().checked_sub(usize::from(*payload.first()?))?;
    payload.get(1..end)
}

fn frames(flags: u8, stream: &[u8], payload: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    let count = payload.len().div_ceil(MAX_FRAME);
    for (index, chunk) in payload.chunks(MAX_FRAME).enumerate() {
        let (kind, flags) =
            if index == 0 { (HEADERS, flags & !(PADDED | END_HEADERS)) } else { (CONTINUATION, 0) };
        frames.extend(&(chunk.len() as u32).to_be_bytes()[1..]);
        frames.extend([kind, if index + 1 == count { flags | END_HEADERS } else { flags }]);
        frames.extend(stream);
        frames.extend(chunk);
    }
    frames
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::super::effort::BYTES_PER_TURN;
    use super::*;

    #[test]
    fn a_large_block_takes_many_polls_and_a_usual_one_takes_one() {
        const LEN: usize = 5 << 18;
        // A compressed `:path` of LEN bytes, in which every five bits are the digit 0.
        let one_value = [&[0x04, 0xff, 0x81, 0xff, 0x4f][..], &[0; LEN]].concat();
        let turns = LEN / BYTES_PER_TURN;
        for (block, expected) in [(one_value, turns), (vec![0x82; LEN], turns), (vec![0x82, 0x84], 0)] {
            let (held, mut filter) = (frames(0, &[0, 0, 0, 1], &block), Http2Filter::new(1 << 20));
            let mut steps =
                std::iter::repeat_with(|| filter.step(&mut Context::from_waker(Waker::noop()), &held));
            let (busy, last) =
                steps.by_ref().enumerate().find(|(_, step)| !matches!(step, FilterStep::Busy)).unwrap();
            assert!(matches!(last, FilterStep::Take { used, instead: None, .. } if used == held.len()));
            assert_eq!(busy, expected);
        }
    }
}
