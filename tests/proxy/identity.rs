//! The kubelet makes every decision, and sees each caller as no more than it is.

use std::collections::HashMap;

use x509_parser::prelude::{FromDer, X509Certificate};

use crate::support::*;

#[tokio::test]
async fn callers_interleaved_over_warm_pools_are_never_confused() {
    let rig = Rig::start(&[]).await;
    let cluster = &rig.pki.cluster;
    let callers = [
        (None, "anonymous"),
        (Some(cluster.client("alice")), "CN=alice, O=testers"),
        (Some(cluster.client("bob")), "CN=bob, O=testers"),
        (Some(cluster.client_until("alice", 1_000_000_000)), "untrusted"),
        (Some(Authority::new("cluster").client("alice")), "untrusted"),
        (Some(cluster.server()), "untrusted"),
    ];
    let mut owners = HashMap::new();
    for _ in 0..3 {
        for (credential, expected) in &callers {
            for version in Version::BOTH {
                let client = rig.client(version, credential.as_ref()).await;
                let call = client.call("GET", "/pods", &[("authorization", "Bearer t")]).await;
                let request = rig.kubelet.request().await;
                assert_eq!(
                    (&*request.caller(), request.head.all("authorization")),
                    (*expected, vec!["Bearer t"])
                );
                assert_eq!(owners.entry(request.origin.connection).or_insert(expected), &expected);
                request.answer(200, "").await;
                call.answer().await;
            }
            let _client = rig.ask(&Ask { caller: credential.clone(), ..Ask::exec(Wire::SPDY) }).await;
            assert_eq!(rig.kubelet.request().await.caller(), *expected);
        }
    }
    assert!(owners.len() < 3 * callers.len(), "the pools were not warm: {owners:?}");
}

#[tokio::test]
async fn a_stand_in_has_the_same_subject_and_lasts_no_longer_even_on_open_connections() {
    let rig = Rig::start(&[]).await;
    let expiry = jiff::Timestamp::now().as_second() + 4;
    let credential = rig.pki.cluster.client_until("alice", expiry);
    let clients = join_all(Version::BOTH.map(|version| rig.client(version, Some(&credential)))).await;
    for client in &clients {
        let call = client.get("/pods").await;
        let request = rig.kubelet.request().await;
        let stand_in = X509Certificate::from_der(request.origin.certificate.as_ref().unwrap()).unwrap().1;
        assert_eq!(
            stand_in.subject().as_raw(),
            X509Certificate::from_der(&credential.der).unwrap().1.subject().as_raw()
        );
        assert_eq!(stand_in.issuer().to_string(), "CN=node-ca");
        assert!(stand_in.validity().not_after.timestamp() <= expiry && !stand_in.is_ca());
        request.answer(200, "").await;
        call.answer().await;
    }
    eventually("the expiry", async || (jiff::Timestamp::now().as_second() > expiry).then_some(())).await;
    for client in &clients {
        assert_eq!(rig.caller_seen(client).await, "untrusted");
    }
}

#[tokio::test]
async fn a_certificate_without_its_key_gets_nowhere() {
    let rig = Rig::start(&[]).await;
    let (alice, thief) = (rig.pki.cluster.client("alice"), rig.pki.cluster.client("thief"));
    let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&thief.key()).unwrap();
    let stolen = rustls::sign::SingleCertAndKey::from(rustls::sign::CertifiedKey::new(vec![alice.der], key));
    let stolen = std::sync::Arc::new(stolen);
    for (at, version) in [&rustls::version::TLS12, &rustls::version::TLS13].into_iter().enumerate() {
        let config = rig.pki.client_builder(&[version]).with_client_cert_resolver(stolen.clone());
        // In TLS 1.3 a client hears of its refusal only after the handshake.
        if let Ok(stream) = dial(rig.address, config, "http/1.1").await {
            let connection = Connection::new(stream);
            let _ = connection.try_write(b"GET /pods HTTP/1.1\r\nHost: node\r\n\r\n").await;
            assert_eq!(text(&connection.read_to_end().await.0), "");
        }
        rig.hangup.metric_reaches("hangup_connection_errors_total tls", at + 1).await;

        let own =
            rig.pki.client_builder(&[version]).with_client_auth_cert(vec![thief.der.clone()], thief.key());
        let client = Client::connect(rig.address, own.unwrap(), Version::Http1).await;
        assert_eq!(rig.caller_seen(&client).await, "CN=thief, O=testers");
    }
}

/// kubernetes/kubernetes#136550.
#[tokio::test]
async fn a_caller_that_may_only_read_metrics_is_refused_an_exec_on_the_record() {
    let rig = Rig::start(&[]).await;
    let monitor = rig.pki.cluster.client("monitor");
    assert_eq!(
        rig.caller_seen(&rig.client(Version::Http1, Some(&monitor)).await).await,
        "CN=monitor, O=testers"
    );
    let client = rig.ask(&Ask { caller: Some(monitor), ..Ask::exec(Wire::V5) }).await;
    let request = rig.kubelet.request().await;
    assert_eq!(request.caller(), "CN=monitor, O=testers");
    request.answer(403, "Forbidden").await;
    assert_eq!(client.response().await.status(), 403);
    let expected =
        json!({"caller": "monitor", "kind": "exec", "via": "direct", "reason": "kubelet", "status": 403});
    assert_fields(&rig.hangup.audited("refused", "box").await, expected);
    rig.open(Ask { caller: Some(rig.pki.cluster.client("apiserver")), ..Ask::exec(Wire::V5) })
        .await
        .finish(0)
        .await;
}

/// A search for a path through authorities that all have one name tries every order of them.
#[tokio::test]
async fn a_tangled_chain_does_not_keep_the_proxy_busy() {
    let rig = Rig::start(&[]).await;
    let authorities = [(); 10].map(|()| Authority::new("tangle"));
    let leaf = authorities[0].client("stranger");
    let chain = std::iter::once(&leaf).chain(authorities.iter().map(|authority| &authority.own));
    let config = rig.pki.client_builder(rustls::DEFAULT_VERSIONS);
    let config = config.with_client_auth_cert(chain.map(|link| link.der.clone()).collect(), leaf.key());
    let before = rig.hangup.cpu_ticks();
    let client = Client::connect(rig.address, config.unwrap(), Version::Http2).await;
    for _ in 0..10 {
        assert_eq!(rig.caller_seen(&client).await, "untrusted");
        assert!(rig.hangup.cpu_ticks() < before + 100, "over a second of CPU time");
    }
}
