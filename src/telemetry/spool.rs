//! Writes lines on a thread of their own, so that a blocked log never blocks traffic.

use std::io::{self, BufRead, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::catalog;
use crate::model::lock;

/// Lines that would take the queue past this many bytes are dropped and counted.
const CAPACITY: usize = 4 << 20;
/// Under load, lines gather for this long and share one write.
const GATHER: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Spool(Arc<SpoolState>);

struct SpoolState {
    name: &'static str,
    queue: Mutex<LineQueue>,
    changed: Condvar,
}

#[derive(Default)]
struct LineQueue {
    bytes: Vec<u8>,
    writing: bool,
}

impl Spool {
    /// `name` labels the count of dropped lines.
    pub fn start(name: &'static str, destination: impl Write + Send + 'static) -> io::Result<Self> {
        let shared = Arc::new(SpoolState { name, queue: Mutex::default(), changed: Condvar::new() });
        let writer = shared.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || writer.drain_into(destination))?;
        Ok(Self(shared))
    }

    /// `line` ends in a newline.
    pub fn push(&self, line: &[u8]) {
        let mut queue = lock(&self.0.queue);
        if queue.bytes.len() + line.len() > CAPACITY {
            return self.0.count_dropped(line);
        }
        queue.bytes.extend_from_slice(line);
        if !std::mem::replace(&mut queue.writing, true) {
            self.0.changed.notify_all();
        }
    }

    /// Waits, for `patience` at most, until every line has been written.
    pub fn flush(&self, patience: Duration) {
        drop(self.0.changed.wait_timeout_while(lock(&self.0.queue), patience, |queue| queue.writing));
    }
}

impl SpoolState {
    fn drain_into(&self, mut destination: impl Write) {
        let mut torn = Vec::new();
        loop {
            let mut queue = lock(&self.queue);
            if queue.bytes.is_empty() {
                queue.writing = false;
                self.changed.notify_all();
                queue = self
                    .changed
                    .wait_while(queue, |queue| !queue.writing)
                    .unwrap_or_else(PoisonError::into_inner);
            }
            let lines = std::mem::take(&mut queue.bytes);
            drop(queue);
            self.count_dropped(write_lines(&mut destination, &mut torn, &lines));
            std::thread::sleep(GATHER);
        }
    }

    fn count_dropped(&self, lines: &[u8]) {
        let count = lines.iter().filter(|byte| **byte == b'\n').count();
        if count > 0 {
            catalog::LINES_DROPPED.counter([self.name]).increment(count as u64);
        }
    }
}

/// Returns the lines that were not written. A full disk can stop a write within a line: `torn` keeps the rest
/// of that one, which is written before any other.
fn write_lines<'a>(destination: &mut impl Write, torn: &mut Vec<u8>, lines: &'a [u8]) -> &'a [u8] {
    torn.drain(..write_until_error(destination, torn));
    if !torn.is_empty() {
        return lines;
    }
    let (written, mut rest) = lines.split_at(write_until_error(destination, lines));
    if written.last().is_some_and(|last| *last != b'\n') {
        let _ = rest.read_until(b'\n', torn);
    }
    let _ = destination.flush();
    rest
}

fn write_until_error(destination: &mut impl Write, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        match destination.write(&bytes[written..]) {
            Ok(count @ 1..) => written += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
        }
    }
    written
}

impl Write for Spool {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_line_that_a_full_disk_tore_is_finished_before_the_next() {
        let (mut disk, mut torn) = ([0; 14], Vec::new());
        assert_eq!(write_lines(&mut &mut disk[..6], &mut torn, b"one\ntwo\nlost\n"), b"lost\n");
        assert_eq!(write_lines(&mut &mut disk[6..7], &mut torn, b"gone\n"), b"gone\n");
        assert_eq!(write_lines(&mut &mut disk[7..], &mut torn, b"three\n"), b"");
        assert_eq!(&disk, b"one\ntwo\nthree\n");
    }

    #[test]
    fn a_blocked_destination_loses_whole_lines_and_blocks_nobody() {
        let (mut reader, writer) = io::pipe().unwrap();
        let spool = Spool::start("log", writer).unwrap();
        let line = [[b'x'; 1023].as_slice(), b"\n"].concat();
        for _ in 0..4 * CAPACITY / line.len() {
            spool.push(&line);
        }
        assert!(lock(&spool.0.queue).bytes.len() <= CAPACITY);
        let mut written = vec![0; CAPACITY];
        reader.read_exact(&mut written).unwrap();
        assert!(written.chunks(line.len()).all(|chunk| chunk == line));
    }
}
