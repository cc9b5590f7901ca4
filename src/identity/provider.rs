//! The cryptography that handshakes and certificate checks share.

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs, ring};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = aws_lc_rs::default_provider();
    // Go also prefers AES-128-GCM. aws-lc's is faster than ring's with AVX-512, but has no vector AES without.
    let preferred = match has_avx512() {
        true => aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256,
        false => ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
    };
    provider.cipher_suites.retain(|suite| suite.suite() != preferred.suite());
    provider.cipher_suites.insert(0, preferred);
    Arc::new(provider)
});

pub static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| PROVIDER.signature_verification_algorithms);

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512vl");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
