//! The audit line of a request that opens no session. The line is written even if the client leaves first.

use std::sync::Arc;

use http::HeaderMap;

use super::client::Client;
use super::head;
use crate::identity::Identity;
use crate::model::{About, Target};
use crate::telemetry::Audit;
use crate::telemetry::audit::AuditEvent;

pub struct AuditOnDrop<'a> {
    pub audit: &'a Audit,
    pub about: Arc<About>,
    pub protocol: &'static str,
    /// What is written on drop.
    pub event: Option<AuditEvent>,
}

impl Drop for AuditOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(event) = self.event.take() {
            self.audit.write(&self.about, self.protocol, event);
        }
    }
}

pub fn about(target: Target, client: &Client, identity: &Identity, headers: &HeaderMap) -> Arc<About> {
    let caller = head::caller(&identity.caller, headers);
    Arc::new(About {
        target,
        caller,
        peer: client.peer,
        via: head::via(headers),
        claims: head::claims(headers),
    })
}
