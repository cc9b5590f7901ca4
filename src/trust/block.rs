//! Our part of the kubelet's client CA file, and the writes that add and remove it.
//!
//! The kubelet watches the file's inode, and can miss every later change once that has been replaced. So
//! we write in place, where a crash or a full disk can cut any write short. To make that harmless, a block
//! is written with its two PEM boundaries spoiled, which readers skip as they do a comment. Each boundary
//! is then mended by a write of one byte. Removal goes the other way.
//!
//! All blocks have one length, so a dead one that cannot be cut off the end is blanked and used again.

use std::ops::Range;

const LEN: usize = 1024;
/// Followed by the id. The version is that of the format.
const HEAD: &str = "\n# hangup auto-trust v1, block ";
const ID_LEN: usize = 16;
const NOTE: &str = "\n# `hangup serve` keeps this block here while it runs. Do not edit it.\n";
const TAIL: &str = "\n# end of hangup's block\n";
const BEGIN: &str = "\n-----BEGIN ";
const END: &str = "\n-----END ";
const SPOILER: u8 = b'#';

pub struct CaBlock {
    /// With both boundaries spoiled, with the first spoiled, and complete.
    stages: [Vec<u8>; 3],
}

#[derive(Debug, PartialEq, Eq)]
pub enum FileWrite {
    Write {
        at: usize,
        bytes: Vec<u8>,
    },
    Truncate(usize),
    /// Someone has added to the file after a block, so only a new file can close the gap.
    Replace(Vec<u8>),
}

impl CaBlock {
    pub fn new(id: &str, certificate: &str) -> Option<Self> {
        let complete = padded(id, certificate).filter(|_| id.len() == ID_LEN)?;
        let spoil = |stage: &[u8]| {
            let mut stage = stage.to_vec();
            let at = boundary(&stage)?;
            stage[at] = SPOILER;
            Some(stage)
        };
        let half = spoil(&complete)?;
        Some(Self { stages: [spoil(&half)?, half, complete] })
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        find(text, &self.stages[2]).is_some()
    }
}

/// The next write on the way to a file that holds `ours`, the blocks of living processes, and no other.
pub fn next_step(text: &[u8], ours: Option<&CaBlock>, is_alive: impl Fn(&[u8]) -> bool) -> Option<FileWrite> {
    let stages = ours.map_or(&[][..], |block| &block.stages);
    let (living, dead): (Vec<_>, Vec<_>) = blocks(text).into_iter().partition(|place| {
        let found = &text[place.clone()];
        match stages.first() {
            _ if found.len() < LEN => false,
            Some(own) if id(own) == id(found) => stages.iter().any(|stage| stage == found),
            Some(_) | None => is_alive(id(found)),
        }
    });
    if let Some(last) = dead.last().filter(|last| last.end == text.len()) {
        return Some(FileWrite::Truncate(last.start));
    }
    let blank = padded(&"0".repeat(ID_LEN), "")?;
    if let Some(place) = dead.iter().find(|place| text[(*place).clone()] != blank) {
        return Some(match boundary(&text[place.clone()]) {
            Some(offset) => FileWrite::Write { at: place.start + offset, bytes: vec![SPOILER] },
            None => FileWrite::Write { at: place.start, bytes: blank },
        });
    }
    let Some(ours) = ours else {
        return (living.is_empty() && !dead.is_empty()).then(|| FileWrite::Replace(without_blocks(text)));
    };
    let own = living.iter().find_map(|place| {
        Some((place.start, stages.iter().position(|stage| *stage == text[place.clone()])?))
    });
    let Some((start, stage)) = own else {
        let at = dead.first().map_or(text.len(), |place| place.start);
        return Some(FileWrite::Write { at, bytes: ours.stages[0].clone() });
    };
    let next = stages.get(stage + 1)?;
    let offset = stages[stage].iter().zip(next).position(|(now, then)| now != then)?;
    Some(FileWrite::Write { at: start + offset, bytes: vec![next[offset]] })
}

/// The file as its owner wrote it.
pub fn without_blocks(text: &[u8]) -> Vec<u8> {
    let mut rest = text.to_vec();
    for place in blocks(text).into_iter().rev() {
        // The block may have been all that parted two lines.
        let parts_lines = place.end < rest.len() && !rest[..place.start].ends_with(b"\n");
        rest.drain(place.start + usize::from(parts_lines)..place.end);
    }
    rest
}

/// Whatever differs from our format is taken for someone else's, and never touched.
fn blocks(text: &[u8]) -> Vec<Range<usize>> {
    let (mut found, mut from) = (Vec::new(), 0);
    while let Some(start) = find(&text[from..], HEAD.as_bytes()).map(|offset| from + offset) {
        let candidate = &text[start..text.len().min(start + LEN)];
        let whole = candidate.len() == LEN && candidate.ends_with(TAIL.as_bytes());
        let cut_short = candidate.len() < LEN && find(candidate, b"-----BEGIN").is_none();
        let alone = find(&candidate[1..], HEAD.as_bytes()).is_none();
        from = start + 1;
        if (whole || cut_short) && alone {
            from = start + candidate.len();
            found.push(start..from);
        }
    }
    found
}

fn padded(id: &str, body: &str) -> Option<Vec<u8>> {
    let text = [HEAD, id, NOTE, body].concat();
    let padding = "#".repeat(LEN.checked_sub(text.len() + TAIL.len())?);
    Some([&text, &padding, TAIL].concat().into_bytes())
}

fn id(block: &[u8]) -> &[u8] {
    &block[HEAD.len()..][..ID_LEN]
}

/// Where the first intact boundary starts. BEGIN goes first and returns last: without its END it is an error.
fn boundary(block: &[u8]) -> Option<usize> {
    [BEGIN, END].iter().find_map(|boundary| find(block, boundary.as_bytes())).map(|newline| newline + 1)
}

fn find(text: &[u8], wanted: &[u8]) -> Option<usize> {
    text.windows(wanted.len()).position(|window| window == wanted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pem;

    const CLUSTER: &str = "-----BEGIN CERTIFICATE-----\nAQ==\n-----END CERTIFICATE-----\n";

    /// Process 1 has the id 1111111111111111, and so on.
    fn block(process: u8) -> CaBlock {
        let body = CLUSTER.replace("AQ==", format!("{process}AAA\n").repeat(100).trim_end());
        CaBlock::new(&process.to_string().repeat(ID_LEN), &body).unwrap()
    }

    fn written(text: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
        [&text[..at], bytes, text.get(at + bytes.len()..).unwrap_or_default()].concat()
    }

    /// Every state that the file passes through, writes cut short at each byte included.
    fn states(text: &[u8], ours: Option<u8>, alive: &[u8]) -> Vec<Vec<u8>> {
        let (ours, mut states) = (ours.map(block), vec![text.to_vec()]);
        loop {
            let text = states.last().unwrap().clone();
            match next_step(&text, ours.as_ref(), |id| alive.contains(&(id[0] - b'0')) && id[0] == id[15]) {
                None => return states,
                Some(FileWrite::Truncate(len)) => states.push(text[..len].to_vec()),
                Some(FileWrite::Replace(new)) => states.push(new),
                Some(FileWrite::Write { at, bytes }) => {
                    states.extend((1..=bytes.len()).map(|len| written(&text, at, &bytes[..len])));
                }
            }
        }
    }

    fn settled(text: &[u8], ours: Option<u8>, alive: &[u8]) -> Vec<u8> {
        states(text, ours, alive).pop().unwrap()
    }

    fn certificates(text: &[u8]) -> usize {
        let all = pem::certificates(text).unwrap();
        assert_eq!(*all[0], [1]);
        all.len()
    }

    #[test]
    fn a_block_comes_and_goes_without_a_trace() {
        for original in
            [CLUSTER, CLUSTER.trim_end(), &CLUSTER.replace('\n', "\r\n"), &format!("{CLUSTER}\n\n# x")]
        {
            let added = settled(original.as_bytes(), Some(1), &[1]);
            assert!(block(1).is_in(&added) && certificates(&added) == 2);
            assert_eq!(settled(&added, None, &[]), original.as_bytes());
        }
    }

    #[test]
    fn a_crash_at_any_byte_leaves_a_file_that_loads_and_that_the_next_process_tidies() {
        let two = settled(&settled(CLUSTER.as_bytes(), Some(1), &[1]), Some(2), &[1, 2]);
        for (before, alive) in [(CLUSTER.as_bytes(), &[3][..]), (&two, &[2, 3])] {
            for state in states(before, Some(3), alive) {
                assert!(certificates(&state) >= alive.len());
                // Too little of a block to be known for ours is a comment, and stays.
                let stub = (1..HEAD.len()).contains(&(state.len() - CLUSTER.len()));
                assert!(stub || settled(&state, None, &[]) == CLUSTER.as_bytes());
            }
        }
    }

    #[test]
    fn overlapping_upgrades_need_two_blocks_at_most() {
        let mut text = settled(CLUSTER.as_bytes(), Some(1), &[1]);
        for new in 2..=9 {
            text = settled(&text, Some(new), &[new - 1, new]);
            assert_eq!((text.len(), certificates(&text)), (CLUSTER.len() + 2 * LEN, 3));
            text = settled(&text, None, &[new]);
            assert!(block(new).is_in(&text) && certificates(&text) == 2);
        }
        assert_eq!(settled(&text, None, &[]), CLUSTER.as_bytes());
    }

    #[test]
    fn a_ca_that_is_added_after_a_block_stays() {
        for original in [CLUSTER, CLUSTER.trim_end()] {
            let rotating = [settled(original.as_bytes(), Some(1), &[1]), CLUSTER.into()].concat();
            assert_eq!(next_step(&rotating, Some(&block(1)), |_| true), None);
            assert_eq!(settled(&rotating, None, &[]), CLUSTER.repeat(2).as_bytes());
        }
    }

    #[test]
    fn a_block_that_someone_has_changed_is_theirs() {
        let added = String::from_utf8(settled(CLUSTER.as_bytes(), Some(1), &[1])).unwrap();
        let cut_then_extended = [&added[..CLUSTER.len() + 50], CLUSTER].concat();
        for text in
            [added.replace('\n', "\r\n"), added.replace(NOTE, &[NOTE, CLUSTER].concat()), cut_then_extended]
        {
            assert_eq!(next_step(text.as_bytes(), None, |_| false), None);
            assert_eq!(settled(&settled(text.as_bytes(), Some(2), &[2]), None, &[]), text.as_bytes());
        }
    }
}
