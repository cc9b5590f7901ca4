//! An operator sees what each session waits for, and ends one without harming the others.

use crate::support::Stream::{Stdin, Stdout};
use crate::support::*;

async fn listed(rig: &Rig) -> Vec<Value> {
    let listing: Value = serde_json::from_str(&rig.operate(&["sessions", "-o", "json"]).await).unwrap();
    listing["sessions"].as_array().unwrap().clone()
}

/// gravitational/teleport#4383.
#[tokio::test]
async fn killing_one_of_three_sessions_fails_only_its_client() {
    let rig = Rig::start(&[]).await;
    let sessions = [rig.exec(Wire::SPDY).await, rig.exec(Wire::V5).await, rig.exec(Wire::SPDY).await];
    join_all(sessions.iter().map(Session::assert_alive)).await;
    let list = listed(&rig).await;
    assert_eq!(list.len(), 3);
    for (line, session) in list.iter().zip(&sessions) {
        assert_fields(line, json!({"pod": session.pod, "state": "open", "bytes_in": 5, "bytes_out": 5}));
        assert!(line["age_seconds"].as_f64().unwrap() > line["idle_seconds"].as_f64().unwrap());
    }
    rig.operate(&["kill", &list[1]["id"].to_string()]).await;
    join!(sessions[1].client.assert_cut("killed"), sessions[1].kubelet.read_to_end());
    join!(sessions[0].finish(0), sessions[2].finish(0));
    for (session, reason) in sessions.iter().zip(["completed", "killed", "completed"]) {
        assert_eq!(rig.closed(&session.pod).await["reason"], reason);
    }
}

#[tokio::test]
async fn the_json_of_a_kill_names_each_session_and_what_became_of_its_command() {
    let rig = Rig::start(&[]).await;
    let session = rig.exec(Wire::SPDY).await;
    session.assert_alive().await;
    let id = listed(&rig).await[0]["id"].clone();
    let report: Value = serde_json::from_str(&rig.operate(&["kill", "--all", "-o", "json"]).await).unwrap();
    assert_fields(&report, json!({"version": 1, "unknown": [], "unanswered": []}));
    let killed = &report["killed"][0];
    assert_eq!((&killed["id"], &killed["command"]["stopped"]), (&id, &json!(false)));
    assert!(killed["command"]["why"].is_string());
    session.client.assert_cut("killed").await;
}

/// kubernetes/kubernetes#129144.
#[tokio::test]
async fn killing_by_pod_frees_clients_whose_runtime_only_answers_pings() {
    let rig = Rig::start(&["--keepalive-interval=100ms"]).await;
    let frozen = join_all(Wire::EXEC.map(|wire| rig.open(Ask::exec(wire).pod("deleted")))).await;
    let other = rig.exec(Wire::SPDY).await;
    join_all(
        frozen.iter().map(|Session { kubelet, .. }| kubelet.read_until("a ping", || kubelet.pings() > 0)),
    )
    .await;
    rig.operate(&["kill", "--pod", "default/deleted"]).await;
    join_all(frozen.iter().map(|session| session.client.assert_cut("killed"))).await;
    other.assert_alive().await;
}

/// kubernetes/kubernetes#138518, cri-o/cri-o#6699.
#[tokio::test]
async fn the_list_shows_what_a_stuck_session_waits_for_and_for_how_long() {
    let rig = Rig::start(&[]).await;
    let [ended, ended_v5, unread_output, unread_input] = [
        rig.exec(Wire::SPDY).await,
        rig.exec(Wire::V5).await,
        rig.exec(Wire::SPDY).await,
        rig.exec(Wire::SPDY).await,
    ];
    ended.client.write(Frame::Data(ended.client.id(Stdin), Vec::new())).await;
    ended_v5.client.write(Frame::Data(255, vec![0])).await;
    let shown = eventually("a second of each wait", async || {
        let list = listed(&rig).await;
        let waits: Vec<_> = list.iter().map(|line| line["waiting"].as_str().unwrap()).collect();
        let long = list.iter().all(|line| line["idle_seconds"].as_f64().unwrap() >= 1.0);
        (long && waits == ["exit", "exit", "client_read", "runtime_read"]).then_some(())
    });
    let floods = async { join!(unread_output.kubelet.flood(Stdout), unread_input.client.flood(Stdin)) };
    ended.client.pinging(during(floods, shown)).await;
}
