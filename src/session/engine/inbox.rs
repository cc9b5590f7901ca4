//! Bytes that have been read and not yet passed on. An empty inbox owns no memory.

use std::cell::RefCell;

/// Each thread keeps this many emptied buffers for whichever session reads next.
const MAX_SPARES: usize = 4;
const MAX_SPARE_CAPACITY: usize = 1 << 20;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    /// So many bytes from `start` on have passed the gate, and are about to be sent.
    admitted: usize,
}

impl Inbox {
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start + self.admitted..]
    }

    /// Admits as many of the next `len` bytes as have come, and returns their number.
    pub fn admit(&mut self, len: usize) -> usize {
        let len = len.min(self.unread().len());
        self.admitted += len;
        len
    }

    pub fn take_admitted(&mut self, send: impl FnOnce(&[u8])) {
        if let len @ 1.. = std::mem::take(&mut self.admitted) {
            send(&self.buffer[self.start..][..len]);
            self.consume(len);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.buffer.len()
    }

    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// The buffer, to append to.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        if self.buffer.capacity() == 0 {
            self.buffer = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        &mut self.buffer
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.is_empty() {
            self.clear();
        }
    }

    /// Gives up the room that waiting bytes do not need.
    pub fn trim(&mut self) {
        if self.unread().len() < self.capacity() / 2 {
            let buffer = self.unread().to_vec();
            self.clear();
            self.buffer = buffer;
        }
    }

    pub fn clear(&mut self) {
        let mut buffer = std::mem::take(&mut self.buffer);
        (self.start, self.admitted) = (0, 0);
        if (1..=MAX_SPARE_CAPACITY).contains(&buffer.capacity()) {
            buffer.clear();
            SPARES.with_borrow_mut(|spares| {
                if spares.len() < MAX_SPARES {
                    spares.push(buffer);
                }
            });
        }
    }
}
