//! Keys in every usual form work, and a mistake stops start-up with one line that names it.

use std::net::TcpListener;

use aws_lc_rs::encoding::{AsDer, EcPrivateKeyRfc5915Der};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rcgen::KeyPair;

use crate::support::*;

fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<String> = der.chunks(48).map(|line| BASE64.encode(line)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

fn pkcs8(key: &Credential) -> String {
    key.key_pem.clone()
}

fn pkcs1(key: &Credential) -> String {
    let inner = yasna::parse_der(&key.key_der, |der| {
        der.read_sequence(|fields| {
            let _version_and_algorithm = (fields.next().read_der()?, fields.next().read_der()?);
            fields.next().read_bytes()
        })
    });
    pem("RSA PRIVATE KEY", &inner.unwrap())
}

/// With the curve's name ahead of it, as openssl writes one.
fn sec1(key: &Credential) -> String {
    let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &key.key_der).unwrap();
    let der: EcPrivateKeyRfc5915Der = pair.private_key().as_der().unwrap();
    pem("EC PARAMETERS", b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07") + &pem("EC PRIVATE KEY", der.as_ref())
}

#[tokio::test]
async fn keys_work_in_every_form_apart_or_with_their_certificates() {
    let rsa = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem();
    let [p256, p384, ed25519] =
        [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519]
            .map(|algorithm| KeyPair::generate_for(algorithm).unwrap().serialize_pem());
    type Form = fn(&Credential) -> String;
    let forms: [(&str, Form); 6] =
        [(&rsa, pkcs1), (&rsa, pkcs8), (&p256, sec1), (&p256, pkcs8), (&p384, pkcs8), (&ed25519, pkcs8)];
    for ((key, form), combined) in forms.into_iter().flat_map(|form| [(form, false), (form, true)]) {
        let pki = Pki::with_keys(&KeyPair::from_pem(key).unwrap(), KeyPair::from_pem(key).unwrap());
        let serving = (pki.serving.pem.clone() + &pki.cluster.own.pem, &pki.serving);
        for (name, (chain, own)) in [("tls", serving), ("node-ca", (pki.node.own.pem.clone(), &pki.node.own))]
        {
            pki.write(&format!("{name}-key"), &form(own));
            pki.write(&format!("{name}-cert"), &(chain + &if combined { form(own) } else { String::new() }));
            if combined {
                std::fs::remove_file(pki.path(&format!("{name}-key"))).unwrap();
            }
        }
        let rig = Rig::start_with(pki, Version::Http2, |command| command).await;
        let client = rig.client(Version::Http2, Some(&rig.pki.cluster.client("alice"))).await;
        assert_eq!(rig.caller_seen(&client).await, "CN=alice, O=testers");
    }
}

#[tokio::test]
async fn each_mistake_stops_start_up_with_one_line_that_names_the_flag_and_the_cause() {
    let pki = Pki::new();
    let kubelet = Kubelet::start(&pki, Version::Http1);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, own) = (taken.local_addr().unwrap().to_string(), kubelet.address.to_string());
    let file = |name: &str, contents: &str| {
        pki.write(name, contents);
        pki.path(name).to_str().unwrap().to_owned()
    };
    let (leaf, folder) = (pki.cluster.server(), pki.path("").to_str().unwrap().to_owned());
    let missing = format!("{folder}absent/\x1b[2J");
    let (empty, other_key) = (file("empty", ""), file("other-key", &leaf.key_pem));
    let cut_key = file("cut-key", &pki.serving.key_pem[..100]);
    let encrypted = file("encrypted", &pem("ENCRYPTED PRIVATE KEY", b"secret"));
    let not_x509 = file("not-x509", &pem("CERTIFICATE", b"no certificate"));
    let not_a_ca = file("not-a-ca", &leaf.pem);
    let cases: [(&[&str], i32, &str); 26] = [
        (&["--tls-cert", &missing], 1, "No such file"),
        (&["--tls-key", &missing], 1, "No such file"),
        (&["--client-ca", &missing], 1, "No such file"),
        (&["--node-ca-cert", &missing], 1, "No such file"),
        (&["--node-ca-key", &missing], 1, "No such file"),
        (&["--audit-log", &missing], 1, "No such file"),
        (&["--tls-cert", &folder], 1, "directory"),
        (&["--tls-cert", &not_x509], 1, "not valid X.509"),
        (&["--client-ca", &empty], 1, "no PEM certificate"),
        (&["--client-ca", "/dev/zero"], 1, "over 4 MiB"),
        (&["--tls-key", &other_key], 1, "does not match"),
        (&["--node-ca-key", &other_key], 1, "does not match"),
        (&["--tls-key", &cut_key], 1, "middle of a PEM block"),
        (&["--tls-key", &encrypted], 1, "encrypted"),
        (&["--node-ca-cert", &not_a_ca, "--node-ca-key", &other_key], 1, "not a CA"),
        (&["--listen", &taken], 1, "in use"),
        (&["--metrics-listen", &taken], 1, "in use"),
        (&["--upstream", &own, "--listen", &own], 2, "hangup itself"),
        (&["--listen", "127.0.0.1"], 2, "HOST:PORT"),
        (&["--idle-timeout", "30"], 2, "unit is missing"),
        (&["--idle-timeout-tty", "1d"], 2, "\"d\""),
        (&["--drain-timeout", "soon"], 2, "number"),
        (&["--max-sessions", "0"], 2, "not in 1"),
        (&["--tls-min-version", "1.3"], 2, "VersionTLS13"),
        (&["--tls-cipher-suites", "AES128-SHA"], 2, "not one of Go's names"),
        (&["--threads", "many"], 2, "invalid digit"),
    ];
    for (flags, code, cause) in cases {
        let hangup = Hangup::spawn(Hangup::command(&pki, kubelet.address).args(flags));
        let (status, line) = (hangup.exit().await, hangup.stderr());
        let named = line.starts_with("hangup: ") && line.contains(flags[0]) && line.contains(cause);
        assert!(named && !line.contains(char::is_control), "{flags:?}: {line}");
        assert!(!line.contains(&pki.serving.key_pem[30..60]), "{line}");
        assert_eq!((status.code(), hangup.stdout()), (Some(code), String::new()), "{line}");
    }
}

#[tokio::test]
async fn it_is_ready_only_while_the_kubelet_trusts_the_nodes_ca() {
    let rig = Rig::start(&[]).await;
    assert_eq!(rig.hangup.get("/readyz").await.0, 200);
    // Past the request that confirms the first, only a caller's 401 makes hangup ask again.
    pause(2100).await;
    assert_eq!(rig.hangup.get("/readyz").await.0, 200);
    rig.kubelet.reconfigure(&rig.pki.serving, &[&rig.pki.cluster]);
    let call = rig.client(Version::Http1, Some(&rig.pki.cluster.client("alice"))).await.get("/pods").await;
    rig.kubelet.request().await.answer(401, "").await;
    assert_eq!(call.answer().await.0, 401);
    let why = eventually("/readyz to fail", async || {
        Some(rig.hangup.get("/readyz").await).filter(|(code, _)| *code == 503)
    });
    assert!(why.await.1.contains("does not trust the node CA"));
    assert_eq!((rig.hangup.get("/healthz").await.0, rig.hangup.get("/other").await.0), (200, 404));
}

#[tokio::test]
async fn with_no_serving_certificate_yet_it_waits_and_is_not_ready() {
    const ROTATING: &str = "kubelet-server-current.pem";
    let pki = Pki::new();
    let kubelet = Kubelet::start(&pki, Version::Http1);
    std::fs::remove_file(pki.path("tls-key")).unwrap();
    let hangup =
        Hangup::spawn(Hangup::command(&pki, kubelet.address).arg("--tls-cert").arg(pki.path(ROTATING)));
    let (status, why) = hangup.get("/readyz").await;
    assert!(status == 503 && why.contains("serving certificate"), "{status} {why}");
    assert_eq!(hangup.get("/healthz").await.0, 200);

    pki.write(ROTATING, &(pki.serving.pem.clone() + &pki.serving.key_pem));
    let address = hangup.address().await;
    Rig::new(hangup, address, kubelet, pki).exec(Wire::SPDY).await.finish(0).await;
}
