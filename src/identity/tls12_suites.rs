//! The TLS 1.2 cipher suites that we offer to callers. TLS 1.3 is always on, as it is at the kubelet.

use rustls::CipherSuite::{self, *};

/// The TLS 1.2 suites that both Go and rustls have. The first two of each three use AES-GCM.
const SHARED: [(&str, CipherSuite); 6] = [
    ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];
/// Go's other TLS 1.2 suites. Each is weaker than all of the shared ones.
const WEAKER: [&str; 16] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];
/// Go accepts these names and ignores them.
const OF_TLS13: [&str; 3] =
    ["TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"];

/// A set of TLS 1.2 suites. An empty set means that only TLS 1.3 is offered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls12Suites(Vec<CipherSuite>);

impl Default for Tls12Suites {
    fn default() -> Self {
        SHARED.into_iter().map(|(_, suite)| suite).collect()
    }
}

impl FromIterator<CipherSuite> for Tls12Suites {
    fn from_iter<T: IntoIterator<Item = CipherSuite>>(suites: T) -> Self {
        Self(suites.into_iter().collect())
    }
}

impl Tls12Suites {
    pub const TLS13_ALONE: Self = Self(Vec::new());

    /// What we offer when the kubelet accepts only weaker suites, so that TLS 1.2 callers are not locked out.
    pub fn aes_gcm() -> Self {
        SHARED.chunks(3).flat_map(|family| &family[..2]).map(|(_, suite)| *suite).collect()
    }

    /// Reads a value of the kubelet's `--tls-min-version`.
    pub fn of_min_version(name: &str) -> Result<Self, String> {
        match name.trim() {
            "" | "VersionTLS10" | "VersionTLS11" | "VersionTLS12" => Ok(Self::default()),
            "VersionTLS13" => Ok(Self::TLS13_ALONE),
            _ => Err("expected one of Go's names, such as VersionTLS12 or VersionTLS13".into()),
        }
    }

    /// Reads a value of the kubelet's `--tls-cipher-suites`.
    pub fn of_suites(list: &str) -> Result<Self, String> {
        let names: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        // Go's earlier names for the ChaCha suites lack the hash.
        let means = |name: &str, full: &str| {
            name == full || (name.ends_with("POLY1305") && full.strip_suffix("_SHA256") == Some(name))
        };
        let known = |name: &str| {
            WEAKER.contains(&name)
                || OF_TLS13.contains(&name)
                || SHARED.iter().any(|(full, _)| means(name, full))
        };
        if let Some(name) = names.iter().find(|name| !known(name)) {
            return Err(format!("{name:?} is not one of Go's names for a cipher suite"));
        }
        let for_one_kind_of_key = |family: &'static [(&str, CipherSuite)]| {
            let ecdsa = |name: &str| name.contains("ECDSA");
            let listed =
                |(full, _): &&(&str, _)| names.is_empty() || names.iter().any(|name| means(name, full));
            let weaker = |name: &&str| WEAKER.contains(name) && ecdsa(name) == ecdsa(family[0].0);
            let shared: Vec<_> = family.iter().filter(listed).collect();
            if shared.is_empty() && names.iter().any(weaker) { family[..2].iter().collect() } else { shared }
        };
        Ok(SHARED.chunks(3).flat_map(for_one_kind_of_key).map(|(_, suite)| *suite).collect())
    }

    /// The intersection of the two sets.
    pub fn within(&self, other: &Self) -> Self {
        self.0.iter().copied().filter(|suite| other.has(*suite)).collect()
    }

    pub fn has(&self, suite: CipherSuite) -> bool {
        self.0.contains(&suite)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_gos_lists() {
        for (list, suites) in [
            (
                "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305, TLS_RSA_WITH_AES_256_GCM_SHA384,TLS_AES_128_GCM_SHA256,",
                vec![TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256],
            ),
            (
                "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
                vec![
                    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
                    TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
                    TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
                ],
            ),
            ("TLS_AES_256_GCM_SHA384", vec![]),
        ] {
            assert_eq!(Tls12Suites::of_suites(list), Ok(Tls12Suites(suites)), "{list}");
        }
        assert_eq!(Tls12Suites::of_suites(""), Ok(Tls12Suites::default()));
    }

    #[test]
    fn names_a_suite_that_go_does_not_know() {
        for name in ["ECDHE-RSA-AES128-GCM-SHA256", "TLS_ECDHE_RSA_WITH_AES_128_GCM"] {
            assert!(Tls12Suites::of_suites(name).unwrap_err().contains(name));
        }
    }
}
