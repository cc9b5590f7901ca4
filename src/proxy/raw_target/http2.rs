//! Finds each header block on an HTTP/2 connection. Every other frame passes unread.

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

pub struct Http2Filter {
    limit: usize,
    table: hpack::HpackTable,
    /// Whole frames of the block that has begun, in bytes, and their payloads.
    gathered: usize,
    payload: Vec<u8>,
}

impl Http2Filter {
    pub fn new(head_limit: usize) -> Self {
        // h2 answers a block that is somewhat too large with a 431, which spares the connection.
        let limit = head_limit.saturating_add(MAX_FRAME).saturating_mul(2);
        Self { limit, table: hpack::HpackTable::default(), gathered: 0, payload: Vec::new() }
    }

    /// `held` starts with a frame.
    pub(super) fn step(&mut self, held: &[u8]) -> FilterStep {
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
                return self.finish(held).unwrap_or(FilterStep::Refuse("a header block cannot be decoded"));
            }
        }
        FilterStep::NeedMore
    }

    fn finish(&mut self, held: &[u8]) -> Option<FilterStep> {
        let (used, payload) = (std::mem::take(&mut self.gathered), std::mem::take(&mut self.payload));
        let &[_, _, _, _, flags, ref stream @ ..] = held.first_chunk::<FRAME_HEADER>()?;
        let (priority, block) =
            payload.split_at_checked(if flags & PRIORITY != 0 { PRIORITY_LEN } else { 0 })?;
        let instead =
            self.table.read(block).ok()?.map(|block| frames(flags, stream, &[priority, &block].concat()));
        Some(FilterStep::Take { used, instead, then: 0 })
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
