//! Asks again when the kubelet refused a stand-in because its client CA file had lost the node CA for a moment.
//!
//! The kubelet authenticates before it does anything else, so nothing has run for a request that got a 401.

use std::sync::Arc;

use http::StatusCode;
use rustls::pki_types::UnixTime;
use tokio::time::Instant;

use super::Proxy;
use super::client::Client;
use crate::identity::Identity;

/// One for each request.
#[derive(Default)]
pub struct LapseRetry {
    first_refused: Option<Instant>,
    caller_is_untrusted: bool,
}

impl LapseRetry {
    /// The identity with which to ask again, if any. It is found anew, since the rewrite of the file may have
    /// removed the caller's own CA too.
    pub async fn after(
        &mut self,
        status: StatusCode,
        proxy: &Proxy,
        client: &Client,
        shown: &Identity,
    ) -> Option<Arc<Identity>> {
        if status != StatusCode::UNAUTHORIZED || shown.caller.name().is_none() || self.caller_is_untrusted {
            return None;
        }
        let lapsed = proxy.identity.tenure.lapsed(*self.first_refused.get_or_insert_with(Instant::now)).await;
        let identity = lapsed.then(|| proxy.identity.identify(&client.presented, UnixTime::now()).ok())??;
        self.caller_is_untrusted = identity.caller.name().is_none();
        Some(identity)
    }
}
