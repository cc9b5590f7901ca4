//! Works out the kubelet's settings as the kubelet does: the file, then drop-ins, then flags.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use serde_json::Value;

use super::{DEFAULT_PORT, Invocation, Kubelet, config_file};

/// kubeadm's and EKS's, for a kubelet that is not running.
const USUAL_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet/config.json"];
/// The link that a kubelet with `serverTLSBootstrap` keeps pointing at its newest certificate and key.
pub const ROTATING_CERTIFICATE: &str = "kubelet-server-current.pem";
pub const DEFAULT_CERT_DIR: &str = "/var/lib/kubelet/pki";

pub struct KubeletSettings {
    /// The serving certificate and key, which the kubelet may not have written yet.
    pub serving: (PathBuf, PathBuf),
    pub origin: Origin,
    pub upstream: SocketAddr,
    /// `staticPodPath`.
    pub static_pods: Option<PathBuf>,
    /// The configuration file and its drop-ins.
    pub files: Vec<PathBuf>,
    /// What relative paths in those files start from.
    pub base: PathBuf,
    client_ca: Option<Setting>,
    executable: Option<PathBuf>,
}

/// Where the kubelet's serving certificate comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    SelfSigned,
    /// `serverTLSBootstrap`.
    Requested,
    /// `tlsCertFile`.
    Named,
}

/// A setting that names a file.
pub struct Setting {
    pub as_written: String,
    pub path: PathBuf,
    pub source: SettingSource,
}

pub enum SettingSource {
    File(PathBuf),
    Flag,
}

/// Later files override earlier ones.
struct Layers<'a> {
    process: &'a Invocation,
    files: Vec<(PathBuf, Value)>,
    /// What relative paths in the files start from.
    base: PathBuf,
}

impl KubeletSettings {
    /// With `config`, a running kubelet's flags count only if it reads that file.
    pub fn find(config: Option<&Path>) -> anyhow::Result<Self> {
        let same =
            |a: &Path, b: &Path| fs::canonicalize(a).is_ok_and(|a| fs::canonicalize(b).is_ok_and(|b| a == b));
        let mut processes = Kubelet::standalone();
        if let Some(config) = config {
            processes
                .retain(|kubelet| kubelet.invocation.path("config").is_some_and(|its| same(&its, config)));
        }
        let config = match (&processes[..], config) {
            ([kubelet], _) => return kubelet.settings(),
            ([_, _, ..], _) => bail!("several kubelets are running; choose one with --kubelet-config"),
            ([], Some(config)) => std::path::absolute(config)?,
            ([], None) => (USUAL_CONFIGS.iter().map(PathBuf::from).find(|path| path.exists()))
                .context("no kubelet is running; name its file with --kubelet-config")?,
        };
        Layers::load(&Invocation::default(), Some(config), Path::to_owned)?.resolve()
    }

    pub fn started_as(invocation: &Invocation) -> anyhow::Result<Self> {
        Layers::load(invocation, invocation.path("config"), Path::to_owned)?.resolve()
    }

    pub fn client_ca(&self) -> anyhow::Result<&Setting> {
        self.client_ca.as_ref().context(
            "the kubelet has no authentication.x509.clientCAFile, so it would ignore a node CA; set one first",
        )
    }

    /// The 34 of 1.34, from `kubelet --version`. `None` unless the kubelet is running.
    pub fn minor_version(&self) -> Option<u32> {
        let output = Command::new(self.executable.as_ref()?).arg("--version").output().ok()?;
        String::from_utf8(output.stdout).ok()?.split_once("v1.")?.1.split('.').next()?.parse().ok()
    }
}

impl Kubelet {
    pub fn settings(&self) -> anyhow::Result<KubeletSettings> {
        let executable = Some(self.process.path("exe"));
        Ok(KubeletSettings { executable, ..KubeletSettings::started_as(&self.invocation)? })
    }

    /// Reads the kubelet's files through `/proc`, since a pod that audits the node does not mount them.
    pub fn runtime_endpoint(&self) -> anyhow::Result<Option<String>> {
        runtime_endpoint(&self.invocation, |path| self.process.sees(path))
    }
}

fn runtime_endpoint(
    invocation: &Invocation,
    reach: impl Fn(&Path) -> PathBuf,
) -> anyhow::Result<Option<String>> {
    const FLAG: &str = "container-runtime-endpoint";
    if let Some(endpoint) = invocation.text(FLAG) {
        return Ok(Some(endpoint.into()));
    }
    let layers = Layers::load(invocation, invocation.path("config"), reach)?;
    Ok(layers.value("/containerRuntimeEndpoint", FLAG, None).map(|(endpoint, _)| endpoint))
}

impl<'a> Layers<'a> {
    /// `reach` turns a path of the kubelet's into the path by which this process opens the same file.
    fn load(
        process: &'a Invocation,
        config: Option<PathBuf>,
        reach: impl Fn(&Path) -> PathBuf,
    ) -> anyhow::Result<Self> {
        let base = config.as_deref().and_then(Path::parent).unwrap_or(&process.directory).to_owned();
        let mut paths = Vec::from_iter(config.as_deref().map(&reach));
        if let Some(folder) = process.path("config-dir") {
            drop_ins(&reach(&folder), &mut paths)
                .with_context(|| format!("cannot read {}", folder.display()))?;
        }
        let files = paths.into_iter().map(|path| config_file::load(&path).map(|document| (path, document)));
        Ok(Self { files: files.collect::<Result<_, _>>()?, process, base })
    }

    fn resolve(self) -> anyhow::Result<KubeletSettings> {
        let cert_dir = self.process.path("cert-dir").unwrap_or(DEFAULT_CERT_DIR.into());
        let rotates = self.value("/serverTLSBootstrap", "rotate-server-certificates", Some("true"));
        let rotates = rotates
            .is_some_and(|(value, _)| ["true", "t", "1", "yes", "y", "on"].contains(&&*value.to_lowercase()));
        let given = self
            .file("/tlsCertFile", "tls-cert-file")
            .zip(self.file("/tlsPrivateKeyFile", "tls-private-key-file"));
        let own = |cert, key| (cert_dir.join(cert), cert_dir.join(key));
        let (origin, serving) = match given {
            _ if rotates => (Origin::Requested, own(ROTATING_CERTIFICATE, ROTATING_CERTIFICATE)),
            Some((cert, key)) => (Origin::Named, (cert.path, key.path)),
            None => (Origin::SelfSigned, own("kubelet.crt", "kubelet.key")),
        };
        // On 0.0.0.0 and on :: alike, Go listens on both families.
        let address = self.parsed::<IpAddr>("address")?.filter(|address| !address.is_unspecified());
        let port = self.parsed("port")?.filter(|port| *port != 0);
        Ok(KubeletSettings {
            serving,
            origin,
            upstream: SocketAddr::new(
                address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
                port.unwrap_or(DEFAULT_PORT),
            ),
            static_pods: self.file("/staticPodPath", "pod-manifest-path").map(|setting| setting.path),
            client_ca: self.file(config_file::CLIENT_CA, "client-ca-file"),
            executable: None,
            files: self.files.into_iter().map(|(path, _)| path).collect(),
            base: self.base,
        })
    }

    fn value(&self, pointer: &str, flag: &str, alone: Option<&str>) -> Option<(String, SettingSource)> {
        let in_file = |(path, document): &(PathBuf, Value)| {
            // A drop-in's null removes the setting, or the whole section.
            let step = |value, key| if Value::is_null(value) { Some(value) } else { value.get(key) };
            let text = match pointer.split('/').skip(1).try_fold(document, step)? {
                Value::Null => String::new(),
                Value::String(text) => text.clone(),
                // YAML may spell a port 10250.0.
                Value::Number(number) => number.as_f64()?.to_string(),
                other => other.to_string(),
            };
            Some((text, SettingSource::File(path.clone())))
        };
        let flag = self.process.flag(flag, alone).map(|value| (value.to_owned(), SettingSource::Flag));
        flag.or_else(|| self.files.iter().rev().find_map(in_file)).filter(|(value, _)| !value.is_empty())
    }

    fn file(&self, pointer: &str, flag: &str) -> Option<Setting> {
        let (as_written, source) = self.value(pointer, flag, None)?;
        let base = if matches!(source, SettingSource::Flag) { &self.process.directory } else { &self.base };
        Some(Setting { path: base.join(&as_written), as_written, source })
    }

    fn parsed<T: std::str::FromStr>(&self, name: &str) -> anyhow::Result<Option<T>> {
        let parse = |(value, _): (String, _)| {
            value.parse().ok().with_context(|| format!("the kubelet's {name}, {value}, is not valid"))
        };
        self.value(&format!("/{name}"), name, None).map(parse).transpose()
    }
}

/// In the kubelet's order: by name, and into each folder as it comes. It follows no link to a folder.
fn drop_ins(folder: &Path, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        if entry.file_type()?.is_dir() {
            drop_ins(&entry.path(), found)?;
        } else if entry.path().extension().is_some_and(|extension| extension == "conf") {
            found.push(entry.path());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let files =
            files.iter().map(|(name, settings)| (*name, format!("kind: KubeletConfiguration\n{settings}")));
        crate::host::files::tree(&Vec::from_iter(files))
    }

    /// A kubelet started in a folder that holds these files.
    fn kubelet(arguments: &str, files: &[(&str, &str)]) -> (KubeletSettings, PathBuf) {
        let folder = configs(files);
        let arguments = arguments.split(' ').map(Into::into).collect();
        let process = Invocation { arguments, directory: folder.path().into() };
        (KubeletSettings::started_as(&process).unwrap(), folder.path().into())
    }

    #[test]
    fn the_defaults_are_the_kubelets() {
        let (kubelet, _) = kubelet("kubelet --config c.yaml", &[("c.yaml", "address: '::'")]);
        assert_eq!(kubelet.serving.1, Path::new("/var/lib/kubelet/pki/kubelet.key"));
        assert_eq!(kubelet.upstream.to_string(), "127.0.0.1:10250");
        assert!(kubelet.client_ca().is_err());
    }

    #[test]
    fn the_last_drop_in_overrides_the_file() {
        let ca = |name| format!("authentication: {{x509: {{clientCAFile: {name}}}}}");
        let files = [
            ("etc/c.yaml", &*(ca("a") + "\nserverTLSBootstrap: true")),
            ("d/10.conf", &ca("b")),
            ("d/20.conf", &ca("c")),
            ("d/30.conf", "port: 1"),
            ("d/40.conf.old", &ca("d")),
        ];
        let (kubelet, folder) = kubelet("kubelet --config=etc/c.yaml --config-dir d --cert-dir=/pki", &files);
        let setting = kubelet.client_ca().unwrap();
        assert_eq!(setting.path, folder.join("etc/c"));
        assert!(matches!(&setting.source, SettingSource::File(file) if file.ends_with("20.conf")));
        assert_eq!(kubelet.serving.0, Path::new("/pki/kubelet-server-current.pem"));
        assert_eq!(kubelet.upstream.port(), 1);
    }

    #[test]
    fn the_runtime_endpoint_is_read_below_the_kubelets_root() {
        let [a, b, c] = ["a", "b", "c"].map(|value| format!("containerRuntimeEndpoint: {value}"));
        let root = configs(&[("c.yaml", &a), ("d/1.conf", &b), ("d/2/x.conf", &c)]);
        for (flag, expected) in [("", "a"), ("--config-dir=d", "c"), ("--container_runtime_endpoint=f", "f")]
        {
            let arguments = ["--config=gone", "--config", "c.yaml", flag].map(Into::into).into();
            let invocation = Invocation { arguments, ..Invocation::default() };
            assert_eq!(
                runtime_endpoint(&invocation, |path| root.path().join(path)).unwrap().unwrap(),
                expected
            );
        }
    }

    #[test]
    fn a_null_in_a_drop_in_removes_a_setting_or_its_section() {
        let main = "port: 1\nauthentication: {x509: {clientCAFile: /a}}";
        let files = [("c.yaml", main), ("d/10.conf", "port: null\nauthentication: {x509: null}")];
        let (kubelet, _) = kubelet("kubelet --config c.yaml --config-dir d", &files);
        assert!(kubelet.upstream.port() == DEFAULT_PORT && kubelet.client_ca().is_err());
    }

    #[test]
    fn a_bootstrapped_certificate_beats_a_named_one() {
        let named = "tlsCertFile: /a.crt\ntlsPrivateKeyFile: /a.key\n";
        let serving =
            |settings: &str| kubelet("kubelet --config c.yaml", &[("c.yaml", settings)]).0.serving.0;
        assert_eq!(serving(named), Path::new("/a.crt"));
        assert!(serving(&format!("{named}serverTLSBootstrap: true")).ends_with("kubelet-server-current.pem"));
    }

    #[test]
    fn flags_override_files() {
        let file = [("c.yaml", "authentication: {x509: {clientCAFile: /a}}\naddress: 10.0.0.1")];
        let flags =
            "kubelet --rotate-server-certificates --config c.yaml --client-ca-file /b --address=10.0.0.2";
        let (kubelet, _) = kubelet(flags, &file);
        assert!(
            matches!(kubelet.client_ca().unwrap(), Setting { source: SettingSource::Flag, as_written, .. } if as_written == "/b")
        );
        assert_eq!(kubelet.upstream.to_string(), "10.0.0.2:10250");
        assert!(kubelet.serving.0.ends_with("kubelet-server-current.pem"));
    }
}
