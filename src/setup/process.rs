//! The node's processes, from the parts of `/proc` that a pod with no capability can read.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

/// How much is read of a file about any process, whose owner chooses what it holds,
const SHORT: u64 = 4 << 10;
/// and of the kubelet's command line.
const LONG: u64 = 1 << 20;

/// A process as `/proc` lists it. It may end at any moment.
pub struct Listed {
    /// The kernel keeps 15 bytes of it.
    pub name: String,
    folder: PathBuf,
}

/// How a kubelet was started.
#[derive(Clone, Default)]
pub struct Invocation {
    pub arguments: Vec<String>,
    pub directory: PathBuf,
    pub executable: Option<PathBuf>,
}

pub fn all() -> Vec<Listed> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let numbered =
        entries.filter(|entry| entry.file_name().to_str().is_some_and(|id| id.parse::<u32>().is_ok()));
    numbered.filter_map(|entry| Listed::at(entry.path())).collect()
}

impl Listed {
    fn at(folder: PathBuf) -> Option<Self> {
        Some(Self { name: text(&folder.join("comm"), SHORT)?.trim_end().into(), folder })
    }

    /// How its command line begins, with spaces between the words.
    pub fn command_line(&self) -> String {
        text(&self.folder.join("cmdline"), SHORT).unwrap_or_default().replace('\0', " ")
    }

    /// Anyone can call a process `kubelet`, and we write to files that it names and run its program.
    /// So it must be root's, and outside any container.
    pub fn as_kubelet(&self) -> Option<Invocation> {
        let status = (self.name == "kubelet").then(|| text(&self.folder.join("status"), SHORT))??;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let genuine = field("Uid:")?.split_whitespace().all(|uid| uid == "0")
            && root_mount(&self.folder)? == root_mount(Path::new("/proc/1"))?;
        // A child bears the kubelet's name until it has started its own program.
        let parent = Self::at(Path::new("/proc").join(field("PPid:")?));
        let forked = parent.is_some_and(|parent| parent.name == self.name);
        let command_line = (genuine && !forked).then(|| text(&self.folder.join("cmdline"), LONG))??;
        let arguments: Vec<String> = command_line.split_terminator('\0').map(Into::into).collect();
        let serves = !arguments.is_empty() && !arguments.iter().any(|argument| argument == "--version");
        serves.then(|| Invocation {
            arguments,
            // A pod may not read this link. systemd starts a service in the root.
            directory: fs::read_link(self.folder.join("cwd")).unwrap_or("/".into()),
            executable: Some(self.folder.join("exe")),
        })
    }
}

impl Invocation {
    /// The last value given. `alone` is that of a flag that takes none.
    pub fn flag<'a>(&'a self, name: &str, alone: Option<&'a str>) -> Option<&'a str> {
        self.arguments.iter().enumerate().rev().find_map(|(index, argument)| {
            let argument = argument.strip_prefix("--")?;
            let (its, value) =
                argument.split_once('=').map_or((argument, None), |(its, value)| (its, Some(value)));
            let next = || self.arguments.get(index + 1).map(String::as_str);
            value.or(alone).or_else(next).filter(|_| its.replace('_', "-") == name)
        })
    }

    pub fn path(&self, flag: &str) -> Option<PathBuf> {
        self.flag(flag, None).filter(|path| !path.is_empty()).map(|path| self.directory.join(path))
    }
}

/// The device that a process has at `/`, and the folder of that device.
fn root_mount(process: &Path) -> Option<(String, String)> {
    let table = BufReader::new(File::open(process.join("mountinfo")).ok()?);
    table.split(b'\n').map_while(Result::ok).find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(' ').skip(2);
        let (device, folder, point) = (fields.next()?, fields.next()?, fields.next()?);
        (point == "/").then(|| (device.into(), folder.into()))
    })
}

fn text(path: &Path, limit: u64) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
