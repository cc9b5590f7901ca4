//! One connection of a simulated session.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::super::{End, Leg, Unsent};
use crate::model::TcpHealth;

/// What our kernel takes in when we do not read. The rest stays with the peer, and so does its FIN.
pub const RECEIVE_BUFFER: usize = 2 << 20;

/// The far end of a connection.
#[derive(Default)]
pub struct Far {
    pub to_proxy: VecDeque<u8>,
    pub end: Option<End>,
    /// How many more bytes it will take. `None` is no limit.
    pub room: Option<usize>,
    pub received: Vec<u8>,
    /// Whether our FIN came with a close_notify.
    pub fin: Option<bool>,
    /// Whether our close was a reset.
    pub closed: Option<bool>,
    pub health: TcpHealth,
    /// It has closed its socket, so a byte from us draws a reset, which drops what it has not sent.
    pub has_left: bool,
    pub buffer_locked: bool,
    /// So many more reads panic.
    pub panics: u32,
    /// Our receive buffer has grown with use.
    buffer_grown: bool,
    /// Every other read ends inside a TLS record, and yields nothing.
    inside_record: bool,
    queued: VecDeque<u8>,
    fin_queued: Option<bool>,
}

#[derive(Clone, Default)]
pub struct Link(Rc<RefCell<Far>>);

impl Link {
    pub fn far(&self) -> RefMut<'_, Far> {
        self.0.borrow_mut()
    }

    pub fn send(&self, bytes: &[u8]) {
        self.far().to_proxy.extend(bytes);
    }

    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.far().received)
    }

    /// Changes whenever the engine does anything to this connection.
    pub(super) fn trace(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let far = self.far();
        (far.to_proxy.len(), far.inside_record, far.queued.len(), far.received.len(), far.fin, far.closed)
    }
}

impl Leg for Link {
    fn poll_read(&mut self, _: &mut Context<'_>, limit: usize, into: &mut Vec<u8>) -> Poll<Result<(), End>> {
        let mut far = self.far();
        if far.panics > 0 {
            far.panics -= 1;
            panic!("a planted fault");
        }
        if far.to_proxy.is_empty() {
            return far.end.map_or(Poll::Pending, |end| Poll::Ready(Err(end)));
        }
        far.inside_record = !far.inside_record;
        if !far.inside_record {
            let len = move_bytes(&mut far.to_proxy, limit, into);
            far.buffer_grown |= len >= 64 << 10 && !far.buffer_locked;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_hangup(&mut self, _: &mut Context<'_>) -> Poll<End> {
        let far = self.far();
        let arrived =
            |end: &End| matches!(end, End::Broken | End::Dead) || far.to_proxy.len() <= RECEIVE_BUFFER;
        far.end.filter(arrived).map_or(Poll::Pending, Poll::Ready)
    }

    fn queue(&mut self, bytes: &[u8]) {
        assert!(self.far().fin_queued.is_none(), "wrote after the FIN");
        self.far().queued.extend(bytes);
    }

    fn backlog(&self) -> usize {
        self.far().queued.len()
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<Result<(), End>> {
        let far = &mut *self.far();
        if let Some(end @ (End::Broken | End::Dead)) = far.end {
            return Poll::Ready(Err(end));
        }
        if far.has_left && !far.queued.is_empty() {
            far.queued.clear();
            far.to_proxy.truncate(RECEIVE_BUFFER);
            far.end = Some(End::Broken);
            return Poll::Ready(Err(End::Broken));
        }
        let len = move_bytes(&mut far.queued, far.room.unwrap_or(usize::MAX), &mut far.received);
        far.room = far.room.map(|room| room - len);
        far.health.acknowledged += len as u64;
        if !far.queued.is_empty() {
            return Poll::Pending;
        }
        far.fin = far.fin_queued;
        Poll::Ready(Ok(()))
    }

    fn finish(&mut self, clean: bool) {
        self.far().fin_queued = Some(clean);
    }

    fn health(&self) -> Option<TcpHealth> {
        Some(self.far().health)
    }

    fn receive_buffer(&self) -> usize {
        if self.far().buffer_grown { RECEIVE_BUFFER } else { 64 << 10 }
    }

    fn lock_receive_buffer(&mut self, locked: bool) {
        self.far().buffer_locked = locked;
    }

    fn limit_unsent(&mut self, _: Unsent) {}

    fn close(self, reset: bool) {
        assert_eq!(self.far().closed.replace(reset), None, "closed twice");
    }
}

fn move_bytes(from: &mut VecDeque<u8>, limit: usize, into: &mut Vec<u8>) -> usize {
    let len = limit.min(from.len());
    let (front, back) = from.as_slices();
    into.extend_from_slice(&front[..len.min(front.len())]);
    into.extend_from_slice(&back[..len.saturating_sub(front.len())]);
    from.drain(..len);
    len
}
