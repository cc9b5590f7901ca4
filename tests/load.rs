//! `hangup load` against the simulated kubelet, in its process and in another.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

const QUICK: &str = "--json - --sessions 2 --ping-interval 200ms";

fn hangup_load(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hangup"));
    command.arg("load").args(arguments.split_whitespace()).env_clear().current_dir(folder);
    command.env("KUBECONFIG", "missing:kubeconfig").stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs them all at once, since they mostly wait.
fn run_all<const N: usize>(folder: &Path, runs: [String; N]) -> [Output; N] {
    runs.map(|arguments| hangup_load(folder, &arguments).spawn().unwrap())
        .map(|child| child.wait_with_output().unwrap())
}

fn saved(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

#[track_caller]
fn assert_verdicts(output: &Output, exit_code: i32, expected: &[&str]) {
    let scenarios = &saved(output)["scenarios"];
    let verdicts: Vec<_> = scenarios.as_array().unwrap().iter().map(|outcome| &outcome["verdict"]).collect();
    assert_eq!(verdicts, expected, "{scenarios:#}");
    assert_eq!(output.status.code(), Some(exit_code));
}

/// `hangup load simulate`, with its certificates in `pki`.
struct Kubelet {
    process: Child,
    address: String,
    folder: TempDir,
}

impl Kubelet {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut process = hangup_load(folder.path(), "simulate --pki-dir pki").spawn().unwrap();
        let address = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address, folder }
    }

    fn load(&self, arguments: &str) -> Command {
        hangup_load(self.folder.path(), &format!("{arguments} --kubelet {} --pod simulated", self.address))
    }

    fn load_as_client(&self, arguments: &str) -> Command {
        let identity = "--client-certificate pki/client.crt --client-key pki/client.key";
        self.load(&format!("{arguments} --certificate-authority pki/ca.crt {identity}"))
    }

    /// Starts a scenario and returns once it has printed `line`.
    fn load_until(&self, arguments: &str, line: &str) -> Child {
        let mut child = self.load_as_client(arguments).spawn().unwrap();
        assert!(
            BufReader::new(child.stderr.as_mut().unwrap()).lines().any(|said| said.unwrap().contains(line))
        );
        child
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn finds_each_fault_without_hangup_and_none_with_it() {
    for_both_protocols(|protocol| {
        let cases = [
            ("exec-loop --relay pre-1.12", &["leak"][..]),
            ("blocked-stdin", &["leak"]),
            ("blocked-forward silent-upgrade", &["leak", "leak"]),
            ("idle-pings", &["no_idle_timeout"]),
        ];
        let runs = |extra| {
            cases.map(|(case, _)| format!("{case} --simulated --protocol {protocol} {QUICK} {extra}"))
        };
        let guarded =
            runs("--with-hangup --settle 60s").map(|run| hangup_load(Path::new("/"), &run).spawn().unwrap());
        let direct = run_all(Path::new("/"), runs("--settle 1s"));
        for (((_, found), direct), guarded) in cases.iter().zip(direct).zip(guarded) {
            assert_verdicts(&direct, 1, found);
            assert_verdicts(&guarded.wait_with_output().unwrap(), 0, &vec!["ok"; found.len()]);
        }
    });
}

/// Over SPDY the loss is a matter of luck, since the client pings again only after an echo.
#[test]
fn finds_lost_output_without_hangup_only() {
    let slow = |extra| format!("slow-download --size 3MB --simulated {QUICK} {extra}");
    let runs = ["--protocol websocket", "--protocol websocket --with-hangup", "--with-hangup"];
    let [direct, guarded @ ..] = run_all(Path::new("/"), runs.map(slow));
    assert_verdicts(&direct, 1, &["lost_output"]);
    guarded.iter().for_each(|output| assert_verdicts(output, 0, &["ok"]));
}

#[test]
fn load_scenarios_do_the_work_that_they_announce() {
    for_both_protocols(|protocol| {
        let sizes = "--size 640KiB --rate 20 --duration 500ms --keystrokes 7";
        let scenarios = "churn download upload echo hold half-close frozen-client";
        let arguments =
            format!("{scenarios} --simulated --with-hangup --protocol {protocol} {QUICK} {sizes}");
        let [output] = run_all(Path::new("/"), [arguments]);
        assert_verdicts(&output, 0, &["ok"; 7]);
        let run = saved(&output);
        let [churn, download, upload, echo, hold, _, frozen] = &run["scenarios"].as_array().unwrap()[..]
        else {
            panic!()
        };
        assert_eq!([&churn["sessions"], &churn["latency"]["count"]], [10, 10]);
        assert_eq!(
            [&download["bytes"], &upload["bytes"], &frozen["bytes"]],
            [2 * 655_360, 2 * 655_360, 655_360]
        );
        assert_eq!([&echo["latency"]["count"], &hold["latency"]["count"]], [14, 2]);
    });
}

fn for_both_protocols(test: impl Fn(&str) + Sync) {
    std::thread::scope(|scope| {
        scope.spawn(|| test("spdy"));
        test("websocket");
    });
}

#[test]
fn the_soak_leaks_without_hangup_only() {
    let soak = |extra| format!("soak --simulated --rate 15 --duration 4s --json - {extra}");
    let [direct, guarded] =
        run_all(Path::new("/"), [soak("--settle 1s"), soak("--with-hangup --settle 60s")]);
    assert_verdicts(&direct, 1, &["leak"]);
    assert_verdicts(&guarded, 0, &["ok"]);
}

#[test]
fn churn_keeps_its_schedule_while_the_kubelet_stalls() {
    let kubelet = Kubelet::start();
    let load = kubelet
        .load_until("echo churn --keystrokes 1 --rate 20 --duration 3s --no-metrics --json -", "echo: ok");
    let signal = |signal| kill_process(Pid::from_child(&kubelet.process), signal).unwrap();
    signal(Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(3));
    signal(Signal::CONT);
    // A client that waited for each answer would have only one slow session.
    let latency = &saved(&load.wait_with_output().unwrap())["scenarios"][1]["latency"];
    assert!(latency["p75_ms"].as_f64() > Some(500.0), "{latency}");
}

#[test]
fn an_interrupted_run_removes_what_it_left_and_saves_what_it_has() {
    let kubelet = Kubelet::start();
    let load =
        kubelet.load_until("blocked-stdin hold --sessions 5 --settle 1ms --duration 1h --json -", "are open");
    kill_process(Pid::from_child(&load), Signal::INT).unwrap();
    let output = load.wait_with_output().unwrap();
    assert_verdicts(&output, 1, &["leak", "interrupted"]);
    let run = saved(&output);
    assert_eq!([&run["interrupted"], &run["cleanup_error"]], [&json!(true), &Value::Null]);
    // Here, unlike on a real node, the death of its process frees a stranded session.
    let after = saved(&kubelet.load_as_client("exec-loop --sessions 1 --json -").output().unwrap());
    assert!(after["scenarios"][0]["fds"]["after"].as_u64() <= Some(2), "{after:#}");
}

#[test]
fn a_kubelet_that_dies_is_never_a_pass() {
    let mut kubelet = Kubelet::start();
    let load = kubelet.load_until("hold --sessions 2 --duration 1h --no-metrics --json -", "are open");
    kubelet.process.kill().unwrap();
    let output = load.wait_with_output().unwrap();
    assert_verdicts(&output, 1, &["failed"]);
    assert!(saved(&output)["cleanup_error"].as_str().unwrap().contains("HANGUP_LOAD_RUN="));
}

#[test]
fn a_run_that_shows_nothing_does_not_pass() {
    let [output] = run_all(Path::new("/"), ["blocked-stdin --simulated --no-metrics --json -".into()]);
    assert_verdicts(&output, 1, &["skipped"]);
}

#[test]
fn a_wait_that_ends_before_hangups_deadline_finds_no_leak() {
    let run = |extra| format!("silent-upgrade --simulated --settle 1ms {QUICK} {extra}");
    let [direct, guarded] = run_all(Path::new("/"), ["", "--with-hangup"].map(run));
    assert_verdicts(&direct, 1, &["leak"]);
    assert_verdicts(&guarded, 1, &["inconclusive"]);
    assert_eq!(saved(&guarded)["scenarios"][0]["wait_longer"], "--settle 1m");
}

#[test]
fn a_broken_kubeconfig_or_plugin_never_shows_its_token() {
    let folder = tempfile::tempdir().unwrap();
    let with_plugin = |script: &str| {
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", script]});
        json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:0", "insecure-skip-tls-verify": true}}],
            "users": [{"name": "u", "user": {"exec": exec}}],
        })
        .to_string()
    };
    for (kubeconfig, cause) in [
        ("users:\n- user:\n    token: SECRET\n\tname: [\n".into(), "line 3"),
        (with_plugin("echo SECRET; exit 3"), "status: 3"),
        (with_plugin("echo '{\"token\": [\"SECRET\"'"), "exec output"),
    ] {
        std::fs::write(folder.path().join("kubeconfig"), kubeconfig).unwrap();
        let said =
            String::from_utf8(hangup_load(folder.path(), "echo --pod box").output().unwrap().stderr).unwrap();
        assert!(said.contains(cause) && !said.contains("SECRET"), "{said}");
    }
}

#[test]
fn says_what_is_wrong_and_changes_nothing() {
    let kubelet = Kubelet::start();
    let folder = kubelet.folder.path();
    std::fs::write(folder.join("kubeconfig"), "apiVersion: v1\nkind: Config\n").unwrap();
    let trusting = |flags| kubelet.load(&format!("echo --certificate-authority pki/ca.crt {flags}"));
    let key = std::fs::read(folder.join("pki/kubelet.key")).unwrap();
    for (mut command, exit_code, cause) in [
        (hangup_load(folder, "faults"), 1, "the kubeconfig"),
        (hangup_load(folder, "faults --with-hangup"), 2, "need --simulated"),
        (hangup_load(folder, "faults --container main"), 2, "--pod"),
        (hangup_load(folder, "faults --kubelet 127.0.0.1:0 --insecure-skip-tls-verify"), 2, "--pod"),
        (hangup_load(folder, "faults --pod box --node node1"), 2, "cannot be used with"),
        (hangup_load(folder, "faults --simulated --image busybox"), 2, "cannot be used with"),
        (hangup_load(folder, "faults --image="), 2, "an image's name"),
        (hangup_load(folder, "faults --simulated --pod box"), 2, "cannot be used with"),
        (hangup_load(folder, "faults --pod box --with-hangup"), 2, "cannot be used with"),
        (hangup_load(folder, "faults --pod ../box"), 2, "lower-case"),
        (hangup_load(folder, "faults --pod box --context absent"), 1, "absent"),
        (hangup_load(folder, "faults --pod box --kubeconfig nowhere"), 1, "nowhere"),
        (hangup_load(folder, "soak --simulated --duration 25h"), 2, "24h"),
        (hangup_load(folder, "churn --simulated --rate 0"), 2, "0.01"),
        (hangup_load(folder, "echo --simulated --json absent/run.json"), 1, "--json absent/run.json"),
        (hangup_load(folder, "echo --simulated --json x --html x"), 2, "twice"),
        (hangup_load(folder, "simulate --pki-dir pki"), 1, "not empty"),
        (hangup_load(folder, "simulate --pki-dir new --listen localhost"), 2, "loopback"),
        (hangup_load(folder, &format!("simulate --pki-dir new --listen {}", kubelet.address)), 1, "--listen"),
        (kubelet.load("echo"), 2, "--certificate-authority"),
        (kubelet.load("echo --certificate-authority pki/node-ca.crt"), 1, "UnknownIssuer"),
        (kubelet.load("echo --certificate-authority pki/client.key"), 1, "no PEM certificate"),
        (kubelet.load("echo --insecure-skip-tls-verify"), 1, "401"),
        (kubelet.load_as_client("echo --namespace other"), 1, "no pod other/simulated"),
        (trusting("--client-certificate pki/client.crt --client-key pki/kubelet.key"), 1, "does not fit"),
        (trusting("--client-certificate absent.crt"), 1, "--client-certificate absent.crt"),
        (trusting("--token-file pki/ca.crt"), 1, "one token"),
    ] {
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains(cause) && output.status.code() == Some(exit_code), "{command:?}: {said}");
    }
    assert_eq!(std::fs::read(folder.join("pki/kubelet.key")).unwrap(), key);
    assert_eq!(folder.read_dir().unwrap().count(), 2);
}
