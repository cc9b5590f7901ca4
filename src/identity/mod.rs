//! Who calls, and what we show the kubelet for them.
//!
//! The kubelet makes every decision. A caller with no certificate gets none; one whose certificate
//! verifies gets a copy of its subject, signed by the node's CA; any other gets a certificate that
//! nobody trusts, so that a bad certificate never turns anonymous.

pub(crate) mod chain;
mod client_cas;
mod go_x509;
mod material;
mod probe;
mod provider;
mod reload;
mod stand_in;
mod tenure;
#[cfg(test)]
mod tests;
mod tls;
mod tls12_suites;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use aws_lc_rs::digest;
use lru::LruCache;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ServerConfig};

pub use client_cas::ClientCas;
pub use material::{Error, Inputs, Pem};
pub use provider::PROVIDER;
pub use reload::{Files, PemSource};
pub use tenure::Tenure;
pub use tls12_suites::Tls12Suites;

use crate::model::{Caller, lock};
use material::Material;
use stand_in::Minter;
use tls::Pins;

/// Distinct client certificates whose stand-ins are kept.
const MAX_IDENTITIES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A stand-in lasts a day at most, and is replaced halfway through.
const STAND_IN_SECONDS: i64 = 24 * 3600;

/// What we present to the kubelet. It owns its TLS session cache, and its id keys its connection pool.
pub struct Identity {
    pub id: u64,
    pub caller: Caller,
    pub tls: Arc<ClientConfig>,
    retire_at: i64,
}

/// The certificates that a client showed, and proved the first one's key for.
pub struct Presented {
    chain: Vec<CertificateDer<'static>>,
    fingerprint: Vec<u8>,
    /// The untrusted identity's id and the second of the last failed verification, which is retried once a second.
    refused: Mutex<Option<(u64, i64)>>,
}

impl Presented {
    pub fn new(chain: Option<&[CertificateDer<'static>]>) -> Self {
        let chain = chain.unwrap_or_default().to_vec();
        let mut hash = digest::Context::new(&digest::SHA256);
        for certificate in &chain {
            hash.update(&certificate.len().to_be_bytes());
            hash.update(certificate);
        }
        Self { chain, fingerprint: hash.finish().as_ref().to_vec(), refused: Mutex::default() }
    }
}

pub struct Store {
    pub tenure: Tenure,
    current: ArcSwap<Generation>,
    server: ArcSwap<ServerConfig>,
    /// Held while `server` is made, so that it follows from the newest files and the newest offers.
    offers: Mutex<AllowedSuites>,
    minter: Minter,
    pins: Arc<Pins>,
    watched: Option<Mutex<reload::Watched>>,
}

/// Callers are offered the TLS 1.2 suites that both the operator and the kubelet allow.
#[derive(Default)]
struct AllowedSuites {
    operator: Tls12Suites,
    kubelet: Tls12Suites,
}

/// Everything that follows from one set of files. A change to any file starts afresh, with empty caches.
struct Generation {
    material: Material,
    anonymous: Arc<Identity>,
    untrusted: Arc<Identity>,
    verified: Mutex<LruCache<Vec<u8>, Arc<Identity>>>,
}

impl Store {
    pub fn from_pem(pem: &Pem) -> Result<Self, Error> {
        let material = Material::parse(pem)?;
        let (minter, pins) = (Minter::new()?, Arc::default());
        let server = ArcSwap::new(tls::server_config(&material, &Tls12Suites::default())?);
        let current = ArcSwap::from_pointee(Generation::new(material, &minter, &pins)?);
        Ok(Self {
            tenure: Tenure::default(),
            current,
            server,
            offers: Mutex::default(),
            minter,
            pins,
            watched: None,
        })
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.server.load_full()
    }

    /// Offers callers no more than this, whatever the kubelet accepts.
    pub fn restrict(&self, offer: Tls12Suites) -> Result<(), Error> {
        self.renew_server_config(|offers| offers.operator = offer)
    }

    /// Offers callers no more than the kubelet has been found to accept.
    pub fn follow_kubelet(&self, offer: Tls12Suites) -> Result<(), Error> {
        self.renew_server_config(|offers| offers.kubelet = offer)
    }

    fn renew_server_config(&self, change: impl FnOnce(&mut AllowedSuites)) -> Result<(), Error> {
        let mut offers = lock(&self.offers);
        change(&mut offers);
        let offer = offers.kubelet.within(&offers.operator);
        self.server.store(tls::server_config(&self.current.load().material, &offer)?);
        Ok(())
    }

    /// Called for each request, so that an expiry or a change of CA also reaches open connections.
    pub fn identify(&self, presented: &Presented, now: UnixTime) -> Result<Arc<Identity>, Error> {
        let generation = self.current.load();
        let Some((leaf, intermediates)) = presented.chain.split_first() else {
            return Ok(generation.anonymous.clone());
        };
        let seconds = now.as_secs() as i64;
        if let Some(known) =
            lock(&generation.verified).get(&presented.fingerprint).filter(|known| seconds < known.retire_at)
        {
            return Ok(known.clone());
        }
        let refusal = Some((generation.untrusted.id, seconds));
        let just_refused = *lock(&presented.refused) == refusal;
        let verified =
            if just_refused { None } else { generation.material.roots.verify(leaf, intermediates, now) };
        let Some(verified) = verified else {
            *lock(&presented.refused) = refusal;
            return Ok(generation.untrusted.clone());
        };
        let not_after = verified.not_after.min(seconds + STAND_IN_SECONDS);
        let stand_in =
            self.minter.stand_in(&generation.material.node_ca, &verified.subject, seconds, not_after)?;
        let retire_at = verified.not_after.min(seconds + STAND_IN_SECONDS / 2);
        let identity =
            Identity::new(Caller::Certificate(verified.name), Some(stand_in), retire_at, &self.pins)?;
        lock(&generation.verified).put(presented.fingerprint.clone(), identity.clone());
        Ok(identity)
    }
}

impl Generation {
    fn new(material: Material, minter: &Minter, pins: &Arc<Pins>) -> Result<Self, Error> {
        pins.add(&material.serving.keys);
        Ok(Self {
            anonymous: Identity::new(Caller::Anonymous, None, i64::MAX, pins)?,
            untrusted: Identity::new(
                Caller::UntrustedCertificate,
                Some(minter.untrusted.clone()),
                i64::MAX,
                pins,
            )?,
            verified: Mutex::new(LruCache::sparse(MAX_IDENTITIES)),
            material,
        })
    }
}

impl Identity {
    fn new(
        caller: Caller,
        keys: Option<Arc<CertifiedKey>>,
        retire_at: i64,
        pins: &Arc<Pins>,
    ) -> Result<Arc<Self>, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let tls = tls::client_config(PROVIDER.clone(), tls::ClientCertificate::new(keys), pins)?;
        Ok(Arc::new(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), caller, tls, retire_at }))
    }
}
