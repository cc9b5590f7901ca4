//! Certificates change under a running process, and no session notices.

use std::os::unix::fs::symlink;

use crate::support::*;

async fn serves(rig: &Rig, certificate: &Credential) -> bool {
    rig.connect(None).await.peer_certificate.as_ref() == Some(&certificate.der)
}

/// As the kubelet does: a new file with the certificate and its key, then a new link.
fn rotate(pki: &Pki, serving: &Credential, name: &str) {
    pki.write(name, &(serving.pem.clone() + &serving.key_pem));
    symlink(name, pki.path("link")).unwrap();
    std::fs::rename(pki.path("link"), pki.path("tls-cert")).unwrap();
}

#[tokio::test]
async fn the_kubelets_rotation_fails_no_session_whichever_side_is_first() {
    let pki = Pki::new();
    std::fs::remove_file(pki.path("tls-key")).unwrap();
    rotate(&pki, &pki.serving, "first.pem");
    let rig = Rig::start_with(pki, Version::Http2, |command| command).await;
    let (pki, old) = (&rig.pki, rig.exec(Wire::SPDY).await);

    let second = pki.cluster.server();
    rotate(pki, &second, "second.pem");
    rig.kubelet.reconfigure(&second, &[&pki.cluster, &pki.node]);
    rig.exec(Wire::SPDY).await.finish(0).await;

    let third = pki.cluster.server();
    rotate(pki, &third, "third.pem");
    eventually("the new certificate", async || serves(&rig, &third).await.then_some(())).await;
    rig.exec(Wire::SPDY).await.finish(0).await;
    old.assert_alive().await;
}

#[tokio::test]
async fn unusable_files_keep_the_last_good_ones_and_raise_a_metric() {
    let rig = Rig::start(&[]).await;
    let (pki, next) = (&rig.pki, rig.pki.cluster.server());
    pki.write("tls-cert", &next.pem);
    pki.write("client-ca", &pki.cluster.own.pem[..200]);
    std::fs::remove_file(pki.path("node-ca-key")).unwrap();
    rig.hangup.metric_reaches("hangup_certificate_reload_failing", 3).await;
    assert!(serves(&rig, &pki.serving).await);
    let client = rig.client(Version::Http1, Some(&pki.cluster.client("alice"))).await;
    assert_eq!(rig.caller_seen(&client).await, "CN=alice, O=testers");

    pki.write("tls-key", &next.key_pem);
    rig.hangup.metric_reaches("hangup_certificate_reload_failing serving", 0).await;
    eventually("the new certificate", async || serves(&rig, &next).await.then_some(())).await;
    assert_eq!(rig.hangup.metric("hangup_certificate_reload_errors_total").await, 3.0);
    let now = jiff::Timestamp::now().as_second() as f64;
    assert!(rig.hangup.metric("hangup_certificate_expiry_timestamp_seconds serving").await > now);
}

#[tokio::test]
async fn a_change_of_client_ca_reaches_connections_that_are_open() {
    let rig = Rig::start(&[]).await;
    let successor = Authority::new("successor");
    let old = rig.client(Version::Http2, Some(&rig.pki.cluster.client("alice"))).await;
    let new = rig.client(Version::Http2, Some(&successor.client("bob"))).await;
    assert_eq!(
        [rig.caller_seen(&old).await, rig.caller_seen(&new).await],
        ["CN=alice, O=testers", "untrusted"]
    );
    rig.pki.write("client-ca", &successor.own.pem);
    eventually("the new CA", async || (rig.caller_seen(&new).await == "CN=bob, O=testers").then_some(()))
        .await;
    assert_eq!(rig.caller_seen(&old).await, "untrusted");
}

#[tokio::test]
async fn the_nodes_ca_can_be_renewed() {
    let rig = Rig::start(&[]).await;
    let client = rig.client(Version::Http2, Some(&rig.pki.cluster.client("alice"))).await;
    rig.caller_seen(&client).await;
    let renewed = Authority::new("node-ca");
    rig.pki.write("node-ca-key", &renewed.own.key_pem);
    rig.pki.write("node-ca-cert", &renewed.own.pem);
    rig.kubelet.reconfigure(&rig.pki.serving, &[&rig.pki.cluster, &renewed]);
    let ask = Ask { caller: Some(rig.pki.cluster.client("alice")), ..Ask::exec(Wire::SPDY) };
    eventually("a stand-in from the new CA", async || {
        let _client = rig.ask(&ask).await;
        (rig.kubelet.request().await.caller() == "CN=alice, O=testers").then_some(())
    })
    .await;
    assert_eq!(rig.caller_seen(&client).await, "CN=alice, O=testers");
}

#[tokio::test]
async fn a_file_whose_read_hangs_stops_neither_probes_nor_signals() {
    let rig = Rig::start(&[]).await;
    let (pipe, file) = (rig.pki.path("pipe"), rig.pki.path("node-ca-key"));
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::fs::rename(pipe, &file).unwrap();
    // This end opens only once hangup has opened the other.
    let open = async || tokio::net::unix::pipe::OpenOptions::new().open_sender(&file).ok();
    let _never_written = eventually("hangup to read the file", open).await;
    assert_eq!(rig.hangup.get("/healthz").await.0, 200);
    rig.exec(Wire::SPDY).await.finish(0).await;
    rig.hangup.terminate();
    assert!(rig.hangup.exit().await.success());
}
