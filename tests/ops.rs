//! `setup`, `doctor` and the takeover of ports, with the real binary on temporary files and loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// A kubelet's files, and a port that stands for it and answers nothing.
struct Node {
    folder: tempfile::TempDir,
    kubelet_port: u16,
}

struct Done {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

struct Serving {
    child: Child,
    log: BufReader<ChildStderr>,
}

impl Node {
    fn new() -> Self {
        let node = Self { folder: tempfile::tempdir().unwrap(), kubelet_port: free_port() };
        node.write("ca.crt", &certificate().0);
        node.write_serving_certificate();
        let settings = "tlsCertFile: kubelet.crt\ntlsPrivateKeyFile: kubelet.key\naddress: 127.0.0.1";
        let authentication = "authentication:\n  x509:\n    clientCAFile: ca.crt # the cluster's";
        let port = node.kubelet_port;
        node.write(
            "config.yaml",
            &format!("kind: KubeletConfiguration\n{authentication}\n{settings}\nport: {port}\n"),
        );
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn write_serving_certificate(&self) {
        let (cert, key) = certificate();
        self.write("kubelet.crt", &cert);
        self.write("kubelet.key", &key);
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hangup"));
        // With no tools on the path, `doctor` does not look at this machine's firewall.
        command
            .args(words.split(' '))
            .current_dir(self.folder.path())
            .env_clear()
            .env("PATH", self.path("bin"));
        command.env("HANGUP_KUBELET_CONFIG", "config.yaml").env("HANGUP_STATE_DIR", "state");
        // As root, the takeover would add a table to this machine's firewall.
        command.env("HANGUP_TAKEOVER", "off");
        command.env("HANGUP_ADMIN_SOCKET", "admin.sock").env("HANGUP_METRICS_LISTEN", "127.0.0.1:0");
        command
    }

    fn run(&self, words: &str) -> Done {
        let output = self.command(words).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Done { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    fn succeeds(&self, words: &str) -> String {
        let done = self.run(words);
        assert_eq!(done.code, Some(0), "{words}: {}", done.stderr);
        done.stdout
    }

    fn fails(&self, words: &str, code: i32, cause: &str) {
        let done = self.run(words);
        assert_eq!((done.code, done.stderr.lines().count()), (Some(code), 1), "{words}: {}", done.stderr);
        assert!(done.stderr.contains(cause), "{words}: {}", done.stderr);
    }

    /// The fixes that `doctor` gives for one check.
    fn fixes(&self, check: &str) -> String {
        let report: Value = serde_json::from_str(&self.run("doctor -o json").stdout).unwrap();
        let findings: Vec<_> =
            report["findings"].as_array().unwrap().iter().filter(|each| each["check"] == check).collect();
        assert!(!findings.is_empty(), "{report}");
        findings.iter().filter_map(|finding| finding["fix"].as_str()).collect()
    }

    fn serve(&self, flags: &str) -> Serving {
        let mut child = self.command(&format!("serve {flags}")).stderr(Stdio::piped()).spawn().unwrap();
        Serving { log: BufReader::new(child.stderr.take().unwrap()), child }
    }
}

impl Serving {
    fn logs(&mut self, message: &str) -> Value {
        let mut lines = (&mut self.log).lines().map(|line| line.unwrap());
        serde_json::from_str(&lines.find(|line| line.contains(message)).expect(message)).unwrap()
    }

    fn stop(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn certificate() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["node".to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "waited for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn setup_shows_then_applies_then_undoes_one_line() {
    let node = Node::new();
    fs::rename(node.path("config.yaml"), node.path("real.yaml")).unwrap();
    symlink("real.yaml", node.path("config.yaml")).unwrap();
    fs::set_permissions(node.path("real.yaml"), fs::Permissions::from_mode(0o640)).unwrap();
    let (config, ca) = (node.read("config.yaml"), node.read("ca.crt"));
    let bundle = node.path("state/kubelet-client-ca.crt").display().to_string();

    assert!(node.succeeds("setup").contains(&format!("+    clientCAFile: {bundle} # the cluster's")));
    assert_eq!(node.read("config.yaml"), config);
    assert_eq!((node.mode("state"), node.mode("state/node-ca.key")), (0o700, 0o600));
    assert!(node.fixes("setup").contains("setup --apply"));

    let node_ca = node.read("state/node-ca.crt");
    node.succeeds("setup --apply");
    node.succeeds("setup --apply");
    assert_eq!(node.read("real.yaml"), config.replace("ca.crt", &bundle));
    assert_eq!(node.read(&bundle), ca.clone() + &node_ca);
    assert_eq!(node.fixes("setup"), "");

    node.write("real.yaml", &(node.read("real.yaml") + "maxPods: 7\n"));
    node.succeeds("setup --undo");
    assert_eq!((node.read("real.yaml"), node.mode("real.yaml")), (config + "maxPods: 7\n", 0o640));
    assert_eq!(node.read("ca.crt"), ca);
}

#[test]
fn setup_names_what_stops_it_and_changes_nothing() {
    let node = Node::new();
    let config = node.read("config.yaml");
    for (text, cause) in [
        ("kind: [".to_owned(), "config.yaml"),
        ("kind: Config".into(), "not KubeletConfiguration"),
        ("kind: KubeletConfiguration".into(), "no authentication.x509.clientCAFile"),
        (config.replace("ca.crt", "absent.crt"), "absent.crt"),
        (config.replace("ca.crt", "kubelet.key"), "holds no PEM certificate"),
        (config.replace("ca.crt", "state/kubelet-client-ca.crt"), "setup.json is gone"),
    ] {
        node.write("config.yaml", &text);
        node.fails("setup --apply", 1, cause);
        assert_eq!((node.read("config.yaml"), node.path("state").exists()), (text, false));
    }
}

#[test]
fn setup_reads_a_configuration_as_the_kubelet_does() {
    let node = Node::new();
    let (clean, port) = (node.read("config.yaml"), node.kubelet_port);
    for text in [
        format!("{clean}---\n"),
        format!("---\n{clean}---\nport: 1\n"),
        format!("port: 1\nauthentication: {{x509: {{clientCAFile: absent.crt}}}}\n{clean}"),
        format!("\u{feff}{clean}").replace('\n', "\r\n"),
    ] {
        node.write("config.yaml", &text);
        assert!(node.succeeds("setup --apply").contains(&format!("127.0.0.1:{port}")), "{text}");
        assert_eq!(node.fixes("setup"), "");
        node.succeeds("setup --undo");
        assert_eq!(node.read("config.yaml"), text);
    }
}

#[test]
fn a_lost_state_directory_is_made_anew_before_any_restart() {
    let node = Node::new();
    node.succeeds("setup --apply");
    fs::remove_dir_all(node.path("state")).unwrap();
    assert!(node.fixes("setup").starts_with("do not restart the kubelet yet"));
    for words in ["setup --apply", "setup --undo"] {
        node.fails(words, 1, "hangup setup --cluster-ca");
    }
    node.fails("setup --cluster-ca state/kubelet-client-ca.crt", 1, "the bundle itself");
    node.succeeds("setup --cluster-ca ca.crt");
    assert_eq!(node.fixes("setup") + &node.fixes("bundle"), "");
    node.succeeds("setup --undo");
    assert!(node.read("config.yaml").contains(&format!(": {} #", node.path("ca.crt").display())));
    node.fails("setup --cluster-ca kubelet.crt", 1, "leave the flag out");
}

#[test]
fn a_node_that_awaits_setup_stays_stock_and_starts_once_it_has_run() {
    let node = Node::new();
    let upstream = node.kubelet_port;
    let mut serving =
        node.serve(&format!("--await-setup --listen=127.0.0.1:0 --upstream=127.0.0.1:{upstream}"));
    let metrics = serving.logs("serving metrics")["address"].as_str().unwrap().to_owned();
    let code = |path| get(&metrics, path)[9..12].to_owned();
    let refused = || get(&metrics, "/metrics").contains("refused{cause=\"awaiting_setup\"} 1");
    eventually("the refusal", refused);
    assert_eq!([code("/rolloutz"), code("/readyz")], ["200", "503"]);
    assert!(node.succeeds("status").contains("`hangup setup` has not run"));

    // One that took the kubelet's port for granted ends, to be started again.
    let mut mistaken = node.serve("--await-setup --listen=127.0.0.1:0 --admin-socket=other.sock");
    mistaken.logs("leaving this node stock");
    node.succeeds("setup --apply");
    assert_eq!(mistaken.child.wait().unwrap().code(), Some(1));
    serving.logs("listening");
    // No kubelet answers here, which is a fault and not a refusal.
    assert_eq!((code("/rolloutz"), refused()), ("503".into(), false));
}

#[test]
fn a_bundle_that_cannot_follow_the_clusters_ca_says_so() {
    let node = Node::new();
    node.succeeds("setup --apply");
    fs::rename(node.path("ca.crt"), node.path("unmounted.crt")).unwrap();
    let mut serving = node.serve("--listen=127.0.0.1:0");
    let metrics = serving.logs("serving metrics")["address"].as_str().unwrap().to_owned();
    serving.logs("whenever that CA changes");
    let unwatched = || get(&metrics, "/metrics").contains("\nhangup_client_ca_bundle_unwatched 1");
    eventually("the gauge", unwatched);
    assert!(node.fixes("bundle").contains("--cluster-ca"));
    node.succeeds("setup --cluster-ca unmounted.crt");
    eventually("the gauge to fall", || !unwatched());
}

#[test]
fn auto_trust_takes_no_other_ca() {
    let node = Node::new();
    for flag in ["--client-ca", "--node-ca-cert", "--node-ca-key", "--tls-key"] {
        node.fails(&format!("serve --auto-trust {flag}=ca.crt"), 2, flag);
    }
}

#[test]
fn a_renewal_keeps_the_key() {
    let node = Node::new();
    node.succeeds("setup --apply");
    let (cert, key) = (node.read("state/node-ca.crt"), node.read("state/node-ca.key"));
    node.succeeds("setup --renew");
    assert_ne!(node.read("state/node-ca.crt"), cert);
    assert_eq!(node.read("state/node-ca.key"), key);
    assert!(node.read("state/kubelet-client-ca.crt").ends_with(&node.read("state/node-ca.crt")));

    let mut expired = rcgen::CertificateParams::default();
    (expired.is_ca, expired.not_after) =
        (rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained), rcgen::date_time_ymd(2001, 1, 1));
    node.write(
        "state/node-ca.crt",
        &expired.self_signed(&rcgen::KeyPair::from_pem(&key).unwrap()).unwrap().pem(),
    );
    assert!(node.fixes("certificates").contains("--renew"));
    node.succeeds("setup");
    assert_eq!(node.fixes("certificates"), "");
}

#[test]
fn doctor_finds_a_stale_bundle_a_shared_node_ca_and_an_open_key() {
    let node = Node::new();
    node.succeeds("setup --apply");
    assert_eq!(node.fixes("bundle") + &node.fixes("certificates"), "");
    node.write("ca.crt", &certificate().0);
    assert!(node.fixes("bundle").contains("run `hangup setup`"));
    node.succeeds("setup");
    assert_eq!(node.fixes("bundle"), "");
    node.write("ca.crt", &node.read("state/kubelet-client-ca.crt"));
    assert!(node.fixes("bundle").contains("take it out"));
    fs::set_permissions(node.path("state/node-ca.key"), fs::Permissions::from_mode(0o644)).unwrap();
    assert!(node.fixes("certificates").contains("chmod 600"));
    assert_eq!(node.run("doctor").code, Some(1));
}

#[test]
fn serve_keeps_the_bundle_in_step_but_not_with_half_a_file() {
    let node = Node::new();
    node.succeeds("setup --apply");
    let mut serving = node.serve("--listen=127.0.0.1:0");
    let metrics = serving.logs("serving metrics")["address"].as_str().unwrap().to_owned();
    let (before, next) = (node.read("state/kubelet-client-ca.crt"), certificate().0);
    node.write("ca.crt", &next[..next.len() / 2]);
    eventually("the gauge", || get(&metrics, "/metrics").contains("\nhangup_client_ca_bundle_stale 1"));
    assert_eq!(node.read("state/kubelet-client-ca.crt"), before);
    node.write("ca.crt", &next);
    eventually("the new bundle", || node.read("state/kubelet-client-ca.crt").starts_with(&next));
}

#[test]
fn serve_waits_only_for_a_certificate_that_the_kubelet_will_write() {
    let node = Node::new();
    node.fails("serve", 2, "--tls-cert, --client-ca, --node-ca-cert: not given");
    node.succeeds("setup");
    fs::remove_file(node.path("kubelet.crt")).unwrap();
    node.fails("serve --listen=127.0.0.1:0 --tls-cert=kubelet.crt", 1, "--tls-cert: cannot read");
    node.fails("serve --listen=127.0.0.1:0 --client-ca=absent.crt", 1, "--client-ca: cannot read");
    node.serve("--listen=127.0.0.1:0 --tls-cert=kubelet-server-current.pem").logs("waiting for");

    let mut serving = node.serve("--listen=127.0.0.1:0");
    let metrics = serving.logs("serving metrics")["address"].as_str().unwrap().to_owned();
    assert!(get(&metrics, "/readyz").contains("waiting for the kubelet's serving certificate"));
    node.write_serving_certificate();
    serving.logs("listening");
}

#[test]
fn only_a_successor_may_have_a_taken_port() {
    let node = Node::new();
    node.succeeds("setup");
    let (address, metrics) = (format!("127.0.0.1:{}", free_port()), format!("127.0.0.1:{}", free_port()));
    let flags = format!("--listen={address} --metrics-listen={metrics}");
    let mut old = node.serve(&flags);
    old.logs("listening");
    for other in ["--admin-socket=other.sock", "--upstream=127.0.0.1:1"] {
        node.fails(&format!("serve {flags} {other}"), 1, "--listen: cannot listen");
    }
    node.fails(&format!("serve --listen=127.0.0.1:0 --metrics-listen={metrics}"), 1, "--metrics-listen");
    node.fails(&format!("serve {flags} --admin-socket=other.sock"), 1, "another program has this port");

    let mut new = node.serve(&flags);
    new.logs("serving metrics");
    std::thread::scope(|scope| {
        let stopping = scope.spawn(|| old.stop());
        while !stopping.is_finished() {
            drop(TcpStream::connect(&address).unwrap());
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    assert_eq!(new.logs("listening")["address"], address);
    assert_eq!(node.succeeds("sessions -o json"), "{\"version\":1,\"sessions\":[]}\n");
    let missed = node.run("kill 7 -o json");
    assert_eq!(missed.stdout, "{\"version\":1,\"killed\":[],\"unknown\":[7],\"unanswered\":[]}\n");
    assert_eq!(missed.code, Some(1));
    new.stop();
    node.fails("sessions", 1, "no `hangup serve` is listening");
}

#[test]
fn each_probe_reaches_its_own_process_and_the_metrics_port_stays_with_the_one_that_serves() {
    let node = Node::new();
    node.succeeds("setup");
    let metrics = format!("127.0.0.1:{}", free_port());
    let flags = format!("--listen=127.0.0.1:{} --metrics-listen={metrics}", free_port());
    let mut old = node.serve(&format!("{flags} --probe-socket=old.sock"));
    old.logs("listening");
    let mut new =
        node.serve(&format!("{flags} --probe-socket=new.sock --tls-cert=kubelet-server-current.pem"));
    new.logs("waiting for");
    node.fails("probe /readyz --probe-socket=new.sock", 1, "waiting for");
    assert!(!node.run("probe /readyz --probe-socket=old.sock").stderr.contains("waiting for"));
    let new_answers = || get(&metrics, "/readyz").contains("waiting for");
    assert!((0..20).all(|_| !new_answers()));

    kill_process(Pid::from_child(&new.child), Signal::STOP).unwrap();
    assert_eq!(node.succeeds("probe /healthz --probe-socket=old.sock"), "ok\n");
    assert!(get(&metrics, "/metrics").contains("\nhangup_draining 0"));
    node.fails("probe /healthz --probe-socket=new.sock", 1, "no answer");
    kill_process(Pid::from_child(&new.child), Signal::CONT).unwrap();

    old.stop();
    assert!(new_answers());
    node.fails("probe /healthz --probe-socket=old.sock", 1, "no answer");
}

#[test]
fn a_refused_successor_passes_only_where_it_would_remove_no_process_that_is_not_refused() {
    let node = Node::new();
    node.succeeds("setup");
    let refused = |name: &str| {
        let flags = format!("--await-setup --state-dir=none --listen=127.0.0.1:0 --probe-socket={name}");
        let mut serving = node.serve(&flags);
        serving.logs("leaving this node stock");
        serving
    };
    let _both = [refused("a.sock"), refused("b.sock")];
    let passes = || node.run("probe /rolloutz --probe-socket=b.sock").code == Some(0);
    eventually("a pass beside a refused process", passes);
    let mut good = node.serve("--listen=127.0.0.1:0");
    good.logs("listening");
    node.fails("probe /rolloutz --probe-socket=b.sock", 1, "unlike another hangup");
    good.stop();
    eventually("a pass once that has gone", passes);
}

#[test]
fn completions_know_the_flags() {
    let node = Node::new();
    for shell in ["bash", "zsh", "fish"] {
        assert!(node.succeeds(&format!("completions {shell}")).contains("drain-timeout"), "{shell}");
    }
}
