//! Identity on a simulated clock. The real kubelet's verdicts are in `tests/cluster`.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};

use super::*;

type Ca = CertifiedIssuer<'static, KeyPair>;
type Tweak = fn(&mut CertificateParams);

fn year(year: i32) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(date_time_ymd(year, 1, 1).unix_timestamp() as u64))
}

pub(super) fn params(name: &str, is_ca: IsCa, tweak: Tweak) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after, params.is_ca) =
        (date_time_ymd(2020, 1, 1), date_time_ymd(2060, 1, 1), is_ca);
    tweak(&mut params);
    params
}

fn ca(name: &str, parent: Option<&Ca>, tweak: Tweak) -> Ca {
    let (params, key) =
        (params(name, IsCa::Ca(BasicConstraints::Unconstrained), tweak), KeyPair::generate().unwrap());
    match parent {
        Some(parent) => Ca::signed_by(params, key, parent).unwrap(),
        None => Ca::self_signed(params, key).unwrap(),
    }
}

fn leaf(issuer: &Ca, tweak: Tweak) -> CertificateDer<'static> {
    params("alice", IsCa::ExplicitNoCa, tweak)
        .signed_by(&KeyPair::generate().unwrap(), issuer)
        .unwrap()
        .into()
}

fn store(root: &Ca, node_ca: &Ca) -> Store {
    let (cert, key) = (node_ca.pem().into_bytes(), node_ca.key().serialize_pem().into_bytes());
    let client_ca = root.pem().into_bytes();
    Store::from_pem(&Pem {
        tls_cert: cert.clone(),
        tls_key: key.clone(),
        client_ca,
        node_ca_cert: cert,
        node_ca_key: key,
    })
    .unwrap()
}

fn shown(identity: &Identity) -> Option<CertificateDer<'static>> {
    identity.tls.client_auth_cert_resolver.resolve(&[], &[]).map(|keys| keys.cert[0].clone())
}

const PLAIN: Tweak = |_| {};
const MARKED_CA: Tweak = |params| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
const ENDS_2030: Tweak = |params| params.not_after = date_time_ymd(2030, 1, 1);
const SERVER_ONLY: Tweak = |params| params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
const NOT_A_CA: Tweak = |params| params.is_ca = IsCa::ExplicitNoCa;
const NO_CERT_SIGN: Tweak = |params| params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
const NO_INTERMEDIATES: Tweak = |params| params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));

#[test]
fn a_fault_anywhere_on_the_path_makes_a_certificate_untrusted() {
    let mut cases =
        vec![(PLAIN, PLAIN, true), (NO_INTERMEDIATES, PLAIN, false), (PLAIN, NO_INTERMEDIATES, true)];
    for fault in [ENDS_2030, SERVER_ONLY, NOT_A_CA, NO_CERT_SIGN] {
        cases.extend([(fault, PLAIN, false), (PLAIN, fault, false)]);
    }
    for (index, (root_tweak, middle_tweak, trusted)) in cases.into_iter().enumerate() {
        let root = ca("root", None, root_tweak);
        let middle = ca("middle", Some(&root), middle_tweak);
        let store = store(&root, &ca("node", None, PLAIN));
        // One leaf for webpki, and one for the path that takes what webpki will not.
        for form in [PLAIN, MARKED_CA] {
            let presented = Presented::new(Some(&[leaf(&middle, form), middle.der().clone()]));
            let expected =
                if trusted { Caller::Certificate("alice".into()) } else { Caller::UntrustedCertificate };
            assert_eq!(store.identify(&presented, year(2031)).unwrap().caller, expected, "case {index}");
        }
    }
}

#[test]
fn a_bad_certificate_never_turns_anonymous() {
    let (root, node) = (ca("root", None, PLAIN), ca("node", None, PLAIN));
    let (store, impostor) = (store(&root, &node), ca("root", None, PLAIN));
    let bad = [
        leaf(&impostor, PLAIN),
        leaf(&impostor, MARKED_CA),
        leaf(&root, SERVER_ONLY),
        leaf(&node, PLAIN),
        vec![1, 2].into(),
    ];
    for certificate in bad {
        let identity = store
            .identify(&Presented::new(Some(&[certificate, impostor.der().clone()])), year(2025))
            .unwrap();
        assert_eq!(identity.caller, Caller::UntrustedCertificate);
        assert!(
            chain::Roots::new(vec![node.der().clone()])
                .verify(&shown(&identity).unwrap(), &[], year(2025))
                .is_none()
        );
    }
    assert_eq!(shown(&store.identify(&Presented::new(None), year(2025)).unwrap()), None);
}

#[test]
fn a_stand_in_has_the_same_subject_and_expires_no_later() {
    let (root, node) = (ca("root", None, ENDS_2030), ca("node", None, PLAIN));
    let (store, original) = (store(&root, &node), leaf(&root, PLAIN));
    let presented = Presented::new(Some(std::slice::from_ref(&original)));
    let last_second = UnixTime::since_unix_epoch(Duration::from_secs(year(2030).as_secs() - 1));
    let stand_in = shown(&store.identify(&presented, last_second).unwrap()).unwrap();
    let seen = chain::Roots::new(vec![node.der().clone()]).verify(&stand_in, &[], last_second).unwrap();
    assert_eq!(seen.subject, chain::parse(&original).unwrap().subject().as_raw());
    assert_eq!(seen.not_after as u64, year(2030).as_secs());
    assert_eq!(store.identify(&presented, year(2030)).unwrap().caller, Caller::UntrustedCertificate);
}

#[test]
fn an_identity_and_its_pool_are_retired_before_its_stand_in_expires() {
    let root = ca("root", None, PLAIN);
    let (store, presented) =
        (store(&root, &ca("node", None, PLAIN)), Presented::new(Some(&[leaf(&root, PLAIN)])));
    let after =
        |hours: u64| UnixTime::since_unix_epoch(Duration::from_secs(year(2055).as_secs() + hours * 3600));
    let ids = [0, 11, 12].map(|hours| store.identify(&presented, after(hours)).unwrap().id);
    assert!(ids[0] == ids[1] && ids[1] != ids[2]);
}
