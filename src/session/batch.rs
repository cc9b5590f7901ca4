//! Lets a fast one-way stream gather in the kernel, so that one wake-up moves many frames.
//!
//! Go's SPDY library writes each frame in three pieces, and waking for them costs more than encrypting them.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::net::Socket;

/// A peer that waits for an answer before it sends more must not be delayed. So batching begins only after
/// this much has come with nothing sent back.
const ONE_WAY_BYTES: usize = 8 << 20;
/// A smaller read shows a stream that is too slow to fill a batch.
const FAST_READ_BYTES: usize = 16 << 10;
const BATCH_BYTES: usize = 128 << 10;
const MAX_DELAY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Batching {
    one_way: usize,
    /// While there is a timer, the socket's low-water mark is raised.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Batching {
    pub fn wrote(&mut self) {
        self.one_way = 0;
    }

    pub fn read(&mut self, socket: &Socket, len: usize) {
        self.one_way = self.one_way.saturating_add(len);
        if self.one_way < ONE_WAY_BYTES || len < FAST_READ_BYTES {
            return;
        }
        let until = Instant::now() + MAX_DELAY;
        match &mut self.timer {
            Some(timer) => timer.as_mut().reset(until),
            None => self.timer = socket.wake_at(BATCH_BYTES).ok().map(|()| Box::pin(sleep_until(until))),
        }
    }

    /// Call when the socket is not readable. Lowering the mark makes the kernel report what has gathered.
    pub fn wait(&mut self, socket: &Socket, cx: &mut Context<'_>) {
        if self.timer.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some() {
            let _ = socket.wake_at(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::io::Write;

    use super::super::SocketLeg;
    use super::super::engine::Leg;
    use super::*;

    #[tokio::test]
    async fn less_than_a_batch_arrives_after_a_fast_stream() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = Socket::connect(listener.local_addr().unwrap(), None, None).await.unwrap();
        let (mut leg, mut peer) = (SocketLeg::plain(socket, Vec::new()), listener.accept().unwrap().0);
        let mut received = Vec::new();
        for len in
            std::iter::repeat_n(2 * FAST_READ_BYTES, ONE_WAY_BYTES / FAST_READ_BYTES / 2 + 1).chain([1])
        {
            peer.write_all(&vec![0; len]).unwrap();
            while received.len() < len {
                let read = poll_fn(|cx| leg.poll_read(cx, BATCH_BYTES, &mut received));
                tokio::time::timeout(Duration::from_secs(60), read).await.unwrap().unwrap();
            }
            received.clear();
        }
    }
}
