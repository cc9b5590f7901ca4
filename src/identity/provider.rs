//! The cryptography that handshakes and certificate checks share.

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs, ring};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = aws_lc_rs::default_provider();
    // Go's first choice as well. It is ring's, because aws-lc uses vector AES only where there is AVX-512.
    let preferred = ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.retain(|suite| suite.suite() != preferred.suite());
    provider.cipher_suites.insert(0, preferred);
    Arc::new(provider)
});

pub static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| PROVIDER.signature_verification_algorithms);
