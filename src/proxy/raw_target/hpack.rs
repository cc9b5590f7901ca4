//! Finds `:path` in HPACK header blocks (RFC 7541), and replaces one that h2 would refuse or change.
//!
//! All other bytes stay as they are. The replacement takes as much room in h2's table of recent headers as
//! the real path does in the client's, so the two go on agreeing.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::effort::Effort;
use super::huffman;
use super::target::{self, CARRIER};

/// We never offer a client a larger table.
const TABLE_SIZE: usize = 4096;
const ENTRY_OVERHEAD: usize = 32;
const PATH: &[u8] = b":path";
/// The lengths of the names in the static table, from index 1, and where `:path` is in it.
const STATIC_NAME_LENGTHS: [u8; 61] = [
    10, 7, 7, 5, 5, 7, 7, 7, 7, 7, 7, 7, 7, 7, 14, 15, 15, 13, 6, 27, 3, 5, 13, 13, 19, 16, 16, 14, 16, 13,
    12, 6, 4, 4, 6, 7, 4, 4, 8, 17, 13, 8, 19, 13, 4, 8, 12, 18, 19, 5, 7, 7, 11, 6, 10, 25, 17, 10, 4, 3,
    16,
];
const STATIC_PATHS: [usize; 2] = [4, 5];

pub struct Malformed;

/// What we need to know of the client's table. The newest entry comes first.
pub struct HpackTable {
    entries: VecDeque<HpackEntry>,
    size: usize,
    capacity: usize,
    effort: Effort,
}

struct HpackEntry {
    name: Name,
    size: usize,
    carried_path: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
struct Name {
    len: usize,
    is_path: bool,
}

impl Default for HpackTable {
    fn default() -> Self {
        Self { entries: VecDeque::new(), size: 0, capacity: TABLE_SIZE, effort: Effort::default() }
    }
}

impl HpackTable {
    /// Applies one header block to the table. Returns a rewritten block if its `:path` must be carried.
    pub async fn read(&mut self, block: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let (mut rest, mut rewritten, mut copied, mut path) = (block, Vec::new(), 0, None);
        while let Some(&first) = rest.first() {
            self.effort.spend(1).await;
            if first & 0x80 != 0 {
                let entry = self.dynamic(integer(&mut rest, 7)?);
                path = path.or_else(|| entry?.carried_path.clone());
                continue;
            }
            if first & 0xe0 == 0x20 {
                self.capacity = integer(&mut rest, 5)?.min(TABLE_SIZE);
                self.evict();
                continue;
            }
            let indexed = first & 0x40 != 0;
            let name = self.name(integer(&mut rest, if indexed { 6 } else { 4 })?, &mut rest).await?;
            let value_at = block.len() - rest.len();
            let value = Literal::read(&mut rest)?;
            if !indexed && !name.is_path {
                continue;
            }
            let value = value.decode(&mut self.effort).await?;
            let carried = name.is_path && value.starts_with(b"/") && target::needs_carrying(&value);
            if carried {
                rewritten.extend(&block[copied..value_at]);
                // Any entry of the table's size or more empties the table, so longer filler would change nothing.
                write_literal(&mut rewritten, &[b'/'; TABLE_SIZE][..value.len().min(TABLE_SIZE)]);
                copied = block.len() - rest.len();
                path.get_or_insert_with(|| value.to_vec());
            }
            if indexed {
                let size = name.len + value.len() + ENTRY_OVERHEAD;
                self.entries.push_front(HpackEntry {
                    name,
                    size,
                    carried_path: carried.then(|| value.into()),
                });
                self.size += size;
                self.evict();
            }
        }
        Ok(path.map(|path| {
            rewritten.extend(&block[copied..]);
            // A header with a new name, that enters no table.
            rewritten.push(0);
            write_literal(&mut rewritten, CARRIER.as_str().as_bytes());
            // The kubelet will read it in HTTP/1.1, where a space would end it.
            write_literal(
                &mut rewritten,
                &path.split(|byte| *byte == b' ').collect::<Vec<_>>().join(&b"%20"[..]),
            );
            rewritten
        }))
    }

    fn dynamic(&self, index: usize) -> Option<&HpackEntry> {
        self.entries.get(index.checked_sub(STATIC_NAME_LENGTHS.len() + 1)?)
    }

    async fn name(&mut self, index: usize, rest: &mut &[u8]) -> Result<Name, Malformed> {
        if index == 0 {
            let name = Literal::read(rest)?.decode(&mut self.effort).await?;
            return Ok(Name { len: name.len(), is_path: *name == *PATH });
        }
        match STATIC_NAME_LENGTHS.get(index - 1) {
            Some(len) => Ok(Name { len: usize::from(*len), is_path: STATIC_PATHS.contains(&index) }),
            None => self.dynamic(index).map(|entry| entry.name).ok_or(Malformed),
        }
    }

    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some(oldest) = self.entries.pop_back()
        {
            self.size -= oldest.size;
        }
    }
}

struct Literal<'a> {
    bytes: &'a [u8],
    compressed: bool,
}

impl<'a> Literal<'a> {
    fn read(rest: &mut &'a [u8]) -> Result<Self, Malformed> {
        let compressed = rest.first().is_some_and(|first| first & 0x80 != 0);
        let len = integer(rest, 7)?;
        Ok(Self { bytes: rest.split_off(..len).ok_or(Malformed)?, compressed })
    }

    async fn decode(&self, effort: &mut Effort) -> Result<Cow<'a, [u8]>, Malformed> {
        if self.compressed {
            huffman::decode(self.bytes, effort).await.map(Cow::from).ok_or(Malformed)
        } else {
            Ok(self.bytes.into())
        }
    }
}

/// An integer that starts in the low `bits` of a byte.
fn integer(rest: &mut &[u8], bits: u32) -> Result<usize, Malformed> {
    let mut next = || rest.split_off_first().map(|byte| usize::from(*byte)).ok_or(Malformed);
    let full = (1 << bits) - 1;
    let mut value = next()? & full;
    if value < full {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed)
}

fn write_literal(block: &mut Vec<u8>, bytes: &[u8]) {
    block.push(bytes.len().min(0x7f) as u8);
    if let Some(mut rest) = bytes.len().checked_sub(0x7f) {
        while rest >= 0x80 {
            block.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        block.push(rest as u8);
    }
    block.extend(bytes);
}
