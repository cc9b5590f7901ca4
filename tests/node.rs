//! `hangup node` on temporary directories, against a runtime that misbehaves. The real ones are in
//! `tests/cluster/test_node_*.py`.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use bytes::Bytes;
use http::{HeaderMap, Response};
use serde_json::Value;
use tokio::net::UnixListener;

/// A `StatusResponse` with one condition, `RuntimeReady`, but for the last byte: whether it holds.
const STATUS: &[u8] = b"\0\0\0\0\x14\x0a\x12\x0a\x10\x0a\x0cRuntimeReady\x10";
const EMPTY_LIST: &[u8] = &[0; 5];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Runtime {
    /// It is well, and has no sandbox.
    Empty,
    Absent,
    Silent,
    NotReady,
    /// These fail only when asked for a list, which must not read as an empty one.
    Loading,
    NoBody,
    NoStatus,
}

struct Node {
    dir: tempfile::TempDir,
    _server: tokio::runtime::Runtime,
}

impl Node {
    fn new(runtime: Runtime) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let server =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        if runtime != Runtime::Absent {
            let _context = server.enter();
            server.spawn(serve(UnixListener::bind(dir.path().join("cri.sock")).unwrap(), runtime));
        }
        Self { dir, _server: server }
    }

    /// The address is from a range that no machine has.
    fn lease(&self, network: &str, content: &str) -> PathBuf {
        let dir = self.dir.path().join("networks").join(network);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("lock"), "").unwrap();
        fs::write(dir.join("2001:db8::2"), content).unwrap();
        dir.join("2001:db8::2")
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let dir = self.dir.path().display();
        Command::new(env!("CARGO_BIN_EXE_hangup"))
            .arg("node")
            .args(arguments)
            .args([format!("--cni-dir={dir}"), format!("--kubelet-dir={dir}")])
            .args([&format!("--runtime-endpoint=unix://{dir}/cri.sock"), "--checks=network"])
            .output()
            .unwrap()
    }

    fn json(&self, arguments: &[&str]) -> (Option<i32>, Value) {
        let output = self.run(&[arguments, &["-o", "json"]].concat());
        (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
    }
}

async fn serve(listener: UnixListener, runtime: Runtime) {
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        if runtime == Runtime::Silent {
            return std::future::pending().await;
        }
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((request, mut respond))) = connection.accept().await {
                let (body, status) = match runtime {
                    _ if request.uri().path().ends_with("/Status") => {
                        ([STATUS, &[u8::from(runtime != Runtime::NotReady)]].concat(), Some("0"))
                    }
                    Runtime::Loading => (Vec::new(), Some("2")),
                    Runtime::NoBody => (Vec::new(), Some("0")),
                    Runtime::NoStatus => (EMPTY_LIST.into(), None),
                    _ => (EMPTY_LIST.into(), Some("0")),
                };
                let mut stream = respond.send_response(Response::new(()), false).unwrap();
                stream.send_data(Bytes::from(body), status.is_none()).unwrap();
                if let Some(status) = status {
                    let mut trailers = HeaderMap::new();
                    trailers.insert("grpc-status", status.parse().unwrap());
                    trailers.insert("grpc-message", "still%20loading".parse().unwrap());
                    stream.send_trailers(trailers).unwrap();
                }
            }
        });
    }
}

#[test]
fn a_runtime_in_trouble_means_unknown_and_nothing_changes() {
    for (runtime, timeout, cause) in [
        (Runtime::Absent, "1m", "cannot reach the runtime"),
        (Runtime::Silent, "100ms", "no answer in 100ms"),
        (Runtime::NotReady, "1m", "not ready"),
        (Runtime::Loading, "1m", "still loading"),
        (Runtime::NoBody, "1m", "not one whole"),
        (Runtime::NoStatus, "1m", "no gRPC status"),
    ] {
        let node = Node::new(runtime);
        let lease = node.lease("net", "abc\r\neth0");
        let (code, report) = node.json(&["reclaim", "--apply", "--min-age=0", "--runtime-timeout", timeout]);
        assert_eq!((code, &report["findings"]), (Some(1), &serde_json::json!([])), "{runtime:?}");
        assert!(report["unknown"][0]["reason"].as_str().unwrap().contains(cause), "{report}");
        assert!(lease.exists(), "{runtime:?}");
    }
}

#[test]
fn a_stale_lease_is_found_once_it_is_old_enough_and_a_plan_changes_nothing() {
    let node = Node::new(Runtime::Empty);
    let lease = node.lease("net", "abc\r\neth0");
    let young = node.run(&["audit"]);
    assert_eq!((young.status.code(), &young.stdout[..]), (Some(0), &b"No leak is older than 10m.\n"[..]));

    let (code, report) = node.json(&["reclaim", "--min-age=0"]);
    assert_eq!((code, &report["findings"][0]["kind"]), (Some(1), &"stale_lease".into()));
    assert!(lease.exists());
}

#[test]
fn the_leases_of_other_container_engines_are_not_ours() {
    let node = Node::new(Runtime::Empty);
    node.lease("podman", "abc\r\neth0");
    let entry = r#"{"kind":"cniCacheV1","containerId":"abc","config":"e30=","ifName":"eth0",
                    "networkName":"podman","cniArgs":[["K8S_POD_NAME","web"]]}"#;
    fs::create_dir(node.dir.path().join("results")).unwrap();
    fs::write(node.dir.path().join("results/podman-abc-eth0"), entry).unwrap();
    assert_eq!(node.run(&["audit", "--min-age=0"]).status.code(), Some(0));
}

#[test]
fn a_half_written_lease_is_reported_as_plain_text_and_kept() {
    let node = Node::new(Runtime::Empty);
    let lease = node.lease("\x1b[2Jnet", "");
    let output = String::from_utf8(node.run(&["reclaim", "--apply", "--min-age=0"]).stdout).unwrap();
    assert!(output.contains("unreadable_file") && output.contains("left: "), "{output}");
    assert!(output.contains(r"\u{1b}[2Jnet") && !output.contains('\x1b'), "{output}");
    assert!(lease.exists());
}

#[test]
fn wrong_usage_exits_2() {
    let node = Node::new(Runtime::Absent);
    for arguments in [["audit", "--apply"], ["audit", "--min-age=10"], ["reclaim", "--checks=disks"]] {
        assert_eq!(node.run(&arguments).status.code(), Some(2), "{arguments:?}");
    }
}
