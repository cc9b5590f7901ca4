//! How far a caller has read, in a form that can be found again in another response.
//!
//! A timestamp alone is no position: lines can share one, and stdout and stderr are stamped out of order. So the
//! anchor is the first line with the greatest timestamp so far, which no earlier line has. The overlap is every byte
//! from there on. Only its length and checksum are kept, so a line may be of any length.

use std::cmp::Ordering;

use bytes::{Buf, Bytes};
use flate2::Crc;
use jiff::Timestamp;

use super::splitter::{Span, Splitter};

pub struct Cursor {
    splitter: Splitter,
    strips: bool,
    /// The anchor's timestamp and its space. Timestamps of one zone sort as their bytes do.
    anchor: Vec<u8>,
    /// Lines with the anchor's timestamp may have come before the point where `tailLines` began.
    anchor_may_have_twins: bool,
    overlap: Overlap,
}

#[derive(Default)]
struct Overlap {
    len: u64,
    checksum: Crc,
}

/// Looks for a cursor's overlap in a new response.
pub struct Replay<'a> {
    cursor: &'a Cursor,
    splitter: Splitter,
    /// The response began early enough to hold the first line with the anchor's timestamp.
    reaches_back: bool,
    seen: Overlap,
}

/// The response does not hold the overlap.
#[derive(Debug, PartialEq, Eq)]
pub struct Missed;

impl Cursor {
    /// `strips` takes the timestamps off. `tailed` says that the response begins in the middle of the log.
    pub fn new(strips: bool, tailed: bool) -> Self {
        let (splitter, overlap) = Default::default();
        Self { splitter, strips, anchor: Vec::new(), anchor_may_have_twins: tailed, overlap }
    }

    /// Takes the next bytes for the caller off `input`, with no copy. They are never empty.
    pub fn pass(&mut self, input: &mut Bytes) -> Option<Bytes> {
        loop {
            let Span { len, stamp } = self.splitter.next(input)?;
            let mut piece = if len == input.len() { std::mem::take(input) } else { input.split_to(len) };
            if piece[..stamp] > self.anchor[..] {
                self.anchor_may_have_twins &= self.anchor.is_empty();
                self.anchor.clear();
                self.anchor.extend_from_slice(&piece[..stamp]);
                self.overlap.len = 0;
                self.overlap.checksum.reset();
            }
            self.overlap.add(&piece);
            piece.advance(if self.strips { stamp } else { 0 });
            if !piece.is_empty() {
                return Some(piece);
            }
        }
    }

    /// Call this when a response is over. After a proper end the bytes are the log's last. After a break the next
    /// response brings them again.
    pub fn take_held(&mut self) -> Bytes {
        self.splitter.take_held()
    }

    pub fn has_overlap(&self) -> bool {
        !self.anchor.is_empty() && !self.anchor_may_have_twins
    }

    pub fn newest_time(&self) -> Option<Timestamp> {
        str::from_utf8(self.anchor.trim_ascii_end()).ok()?.parse().ok()
    }

    /// `tailed` says that the new response begins in the middle of the log.
    pub fn replay(&self, tailed: bool) -> Replay<'_> {
        Replay {
            cursor: self,
            splitter: Splitter::default(),
            reaches_back: !tailed,
            seen: Overlap::default(),
        }
    }
}

impl Replay<'_> {
    /// Takes the bytes that the caller has had off `input`. After `true`, all that is left or follows is new.
    pub fn skip(&mut self, input: &mut Bytes) -> Result<bool, Missed> {
        let Cursor { anchor, overlap, .. } = self.cursor;
        while self.seen.len == 0 {
            let Some(Span { len, stamp }) = self.splitter.next(input) else { return Ok(false) };
            match input[..stamp].cmp(anchor) {
                Ordering::Less => self.reaches_back |= stamp > 0,
                Ordering::Equal if self.reaches_back => break,
                Ordering::Equal | Ordering::Greater => return Err(Missed),
            }
            input.advance(len);
        }
        let wanted = usize::try_from(overlap.len - self.seen.len).unwrap_or(usize::MAX);
        self.seen.add(&input.split_to(wanted.min(input.len())));
        if self.seen.len < overlap.len {
            return Ok(false);
        }
        if self.seen.checksum.sum() == overlap.checksum.sum() { Ok(true) } else { Err(Missed) }
    }
}

impl Overlap {
    fn add(&mut self, bytes: &[u8]) {
        self.len += bytes.len() as u64;
        self.checksum.update(bytes);
    }
}
