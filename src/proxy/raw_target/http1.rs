//! Finds each request's head on an HTTP/1 connection, and rewrites what Go takes and hyper does not.

use super::FilterStep;
use super::target::{self, CARRIER, PLACEHOLDER};

pub struct Http1Filter {
    limit: usize,
    /// How many bytes have been searched for the end of the head.
    searched: usize,
}

impl Http1Filter {
    pub fn new(limit: usize) -> Self {
        Self { limit, searched: 0 }
    }

    /// `held` starts where a request may.
    pub(super) fn step(&mut self, held: &[u8]) -> FilterStep {
        match held.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count() {
            0 => {}
            blank => return FilterStep::pass(blank as u64),
        }
        let end = (self.searched..held.len()).find_map(|at| match held[at..] {
            [b'\n', b'\n', ..] => Some(at + 2),
            [b'\n', b'\r', b'\n', ..] => Some(at + 3),
            _ => None,
        });
        self.searched = if end.is_some() { 0 } else { held.len().saturating_sub(2) };
        // hyper refuses what is too large or malformed, and closes the connection.
        match end {
            None if held.len() <= self.limit => FilterStep::NeedMore,
            Some(end) if end <= self.limit => judge(&held[..end]).unwrap_or(FilterStep::pass(u64::MAX)),
            None | Some(_) => FilterStep::pass(u64::MAX),
        }
    }
}

fn judge(head: &[u8]) -> Option<FilterStep> {
    let (first, headers) = head.split_at(head.iter().position(|byte| *byte == b'\n')? + 1);
    let mut words = without_ending(first).splitn(3, |byte| *byte == b' ');
    let (method, target, version) = (words.next()?, words.next()?, words.next()?);
    let unfolded = unfold(headers);
    let headers = unfolded.as_deref().unwrap_or(headers);

    let upgrade = value(headers, "upgrade").is_some();
    let known_version = match version {
        [b'H', b'T', b'T', b'P', b'/', b'1', b'.', b'2'..=b'9'] => b"HTTP/1.1",
        _ => version,
    };
    let then = match value(headers, "content-length") {
        // Such a request is the last of its connection.
        _ if upgrade || value(headers, "transfer-encoding").is_some() => u64::MAX,
        Some(length) => str::from_utf8(length).ok()?.parse().ok()?,
        None => 0,
    };
    let instead = if target::needs_carrying(target) {
        let first = [method, b" ", PLACEHOLDER.as_bytes(), b" ", known_version, b"\r\n"].concat();
        Some([&first, CARRIER.as_str().as_bytes(), b": ", target, b"\r\n", headers].concat())
    } else {
        (unfolded.is_some() || known_version != version)
            .then(|| [method, b" ", target, b" ", known_version, b"\r\n", headers].concat())
    };
    Some(FilterStep::Take { used: head.len(), instead, then })
}

/// Joins each line that starts with a blank to the one before. `None` if there is none.
fn unfold(headers: &[u8]) -> Option<Vec<u8>> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    headers.windows(2).find(|pair| pair[0] == b'\n' && is_blank(&pair[1]))?;
    let mut joined = Vec::with_capacity(headers.len());
    for line in headers.split_inclusive(|byte| *byte == b'\n') {
        let indent = line.iter().take_while(|byte| is_blank(byte)).count();
        if indent == 0 || joined.is_empty() {
            joined.extend(line);
            continue;
        }
        let before = without_ending(&joined);
        joined.truncate(before.len() - before.iter().rev().take_while(|byte| is_blank(byte)).count());
        joined.push(b' ');
        joined.extend(&line[indent..]);
    }
    Some(joined)
}

fn value<'a>(headers: &'a [u8], name: &str) -> Option<&'a [u8]> {
    headers.split(|byte| *byte == b'\n').find_map(|line| {
        let (start, rest) = line.split_at_checked(name.len())?;
        Some(rest.strip_prefix(b":").filter(|_| start.eq_ignore_ascii_case(name.as_bytes()))?.trim_ascii())
    })
}

fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}
