//! A `hangup serve` process, and what an operator can see of it.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Pki, eventually, patiently};

const FILE_FLAGS: [&str; 5] = ["tls-cert", "tls-key", "client-ca", "node-ca-cert", "node-ca-key"];

pub struct Hangup {
    child: Mutex<Child>,
    pid: Pid,
    stderr: Lines,
    stdout: Lines,
}

impl Hangup {
    /// The settings are variables, so that a test's flags override them.
    pub fn command(pki: &Pki, upstream: SocketAddr) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hangup"));
        command.env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("HANGUP_LISTEN", "127.0.0.1:0").env("HANGUP_METRICS_LISTEN", "127.0.0.1:0");
        command.env("HANGUP_ADMIN_SOCKET", pki.path("admin.sock")).env("HANGUP_BACKSTOP", "off");
        // As root, the takeover would add a table to this machine's firewall.
        command.env("HANGUP_TAKEOVER", "off");
        for flag in
            FILE_FLAGS.into_iter().filter(|flag| pki.path(flag).is_symlink() || pki.path(flag).exists())
        {
            command.env(format!("HANGUP_{}", flag.to_uppercase().replace('-', "_")), pki.path(flag));
        }
        command.env("HANGUP_UPSTREAM", upstream.to_string()).arg("serve");
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (Lines::follow(child.stdout.take()), Lines::follow(child.stderr.take()));
        Self { pid: Pid::from_child(&child), child: Mutex::new(child), stderr, stdout }
    }

    pub async fn address(&self) -> SocketAddr {
        self.logged("listening").await["address"].as_str().unwrap().parse().unwrap()
    }

    /// Waits for a log line with this message.
    pub async fn logged(&self, message: &str) -> Value {
        eventually(message, async || {
            let over = self.stderr.ended();
            let line = self.stderr.json().into_iter().find(|line| line["message"] == message);
            assert!(line.is_some() || !over, "hangup ended without logging {message:?}");
            line
        })
        .await
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn audit(&self, event: &str) -> Vec<Value> {
        self.stdout.json().into_iter().filter(|line| line["event"] == event).collect()
    }

    /// Waits for the one audit line of this kind about a pod.
    pub async fn audited(&self, event: &str, pod: &str) -> Value {
        eventually(&format!("the {event} line of {pod}"), async || {
            let mut lines = self.audit(event);
            lines.retain(|line| line["pod"] == pod);
            assert!(lines.len() <= 1, "{lines:?}");
            lines.pop()
        })
        .await
    }

    /// A request to `--metrics-listen`.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let address = self.logged("serving metrics").await["address"].as_str().unwrap().to_owned();
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        patiently(path, stream.read_to_string(&mut response)).await.unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    /// The sum of the series that `selector` matches: a name, then label values, as in `"hangup_sessions exec"`.
    pub async fn metric(&self, selector: &str) -> f64 {
        let (_, text) = self.get("/metrics").await;
        let words: Vec<&str> = selector.split(' ').collect();
        let named: Vec<&str> =
            text.lines().filter(|line| line.split(['{', ' ']).next() == Some(words[0])).collect();
        let matching = named
            .iter()
            .filter(|line| words[1..].iter().all(|value| line.contains(&format!("=\"{value}\""))));
        let values: Vec<f64> =
            matching.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert!(!values.is_empty(), "no series matches {selector}");
        values.iter().sum()
    }

    pub async fn metric_reaches(&self, selector: &str, value: usize) {
        let what = format!("{selector} to be {value}");
        eventually(&what, async || (self.metric(selector).await == value as f64).then_some(())).await;
    }

    pub fn fds(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().count()
    }

    pub async fn fds_fall_to(&self, count: usize) {
        eventually("hangup's fds to close", async || (self.fds() <= count).then_some(())).await;
    }

    pub fn limit_fds(&self, count: usize) {
        let limit = Some(count as u64);
        prlimit(Some(self.pid), Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    }

    /// Resident bytes that are not the program's own code.
    pub fn memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    }

    /// Hundredths of a second.
    pub fn cpu_ticks(&self) -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).unwrap();
        let times = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
        times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    /// Waits for half a second in which the process does next to nothing, which a busy loop never allows.
    pub async fn rests(&self) {
        eventually("hangup to stop spinning", async || {
            let before = self.cpu_ticks();
            tokio::time::sleep(Duration::from_millis(500)).await;
            (self.cpu_ticks() - before <= 2).then_some(())
        })
        .await;
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid, signal).unwrap();
    }

    pub fn running(&self) -> bool {
        self.child.lock().unwrap().try_wait().unwrap().is_none()
    }

    /// Also waits for the last of its output.
    pub async fn exit(&self) -> ExitStatus {
        let silent = || self.stderr.ended() && self.stdout.ended();
        eventually("hangup to exit", async || {
            self.child.lock().unwrap().try_wait().unwrap().filter(|_| silent())
        })
        .await
    }
}

impl Drop for Hangup {
    fn drop(&mut self) {
        let child = self.child.get_mut().unwrap();
        let _ = (child.kill(), child.wait());
        if std::thread::panicking() {
            eprintln!("--- hangup's last lines\n{}\n{}", self.stderr.tail(), self.stdout.tail());
        } else {
            assert!(!self.stderr().contains("panicked"), "{}", self.stderr());
        }
    }
}

struct Lines(Arc<Mutex<Vec<String>>>);

impl Lines {
    fn follow(pipe: Option<impl Read + Send + 'static>) -> Self {
        let lines = Arc::new(Mutex::new(Vec::new()));
        if let (Some(pipe), lines) = (pipe, lines.clone()) {
            let read = BufReader::new(pipe).lines().map_while(Result::ok);
            std::thread::spawn(move || read.for_each(|line| lines.lock().unwrap().push(line)));
        }
        Self(lines)
    }

    fn ended(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn text(&self) -> String {
        self.0.lock().unwrap().join("\n")
    }

    fn tail(&self) -> String {
        let lines = self.0.lock().unwrap();
        lines[lines.len().saturating_sub(8)..].join("\n")
    }

    fn json(&self) -> Vec<Value> {
        self.0.lock().unwrap().iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}
