//! A process's mount table.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Context;

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    id: u32,
    parent: u32,
    /// `major:minor`. Every tmpfs has its own.
    pub device: String,
    /// The path inside the file system that is mounted: `/`, unless this is a bind mount.
    pub root: PathBuf,
    pub point: PathBuf,
    pub filesystem: String,
}

/// `process` is a PID or `self`.
pub fn of(process: impl Display) -> anyhow::Result<Vec<Mount>> {
    let path = format!("/proc/{process}/mountinfo");
    let table = std::fs::read(&path).with_context(|| format!("cannot read {path}"))?;
    parse(&table).with_context(|| format!("cannot parse {path}"))
}

/// The device that a process has at `/`, and the directory of that device.
pub fn root(pid: u32) -> Option<(String, PathBuf)> {
    let table = BufReader::new(File::open(format!("/proc/{pid}/mountinfo")).ok()?);
    let mut mounts = table.split(b'\n').map_while(Result::ok).filter_map(|line| parse_line(&line));
    mounts.find(|mount| mount.point.as_os_str() == "/").map(|mount| (mount.device, mount.root))
}

/// One bad line spoils the table, since a mount that we overlook is one that we might delete into.
pub fn parse(table: &[u8]) -> Option<Vec<Mount>> {
    table.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(parse_line).collect()
}

/// Whether a path leads to this mount, rather than to one that was put over a directory above it.
pub fn is_reachable(mount: &Mount, table: &[Mount]) -> bool {
    let parent = |child: &&Mount| table.iter().find(|other| other.id == child.parent && other.id != child.id);
    std::iter::successors(Some(mount), parent).take(table.len()).all(|step| {
        !table.iter().any(|cover| {
            cover.parent == step.parent
                && cover.id != cover.parent
                && cover.point != step.point
                && step.point.starts_with(&cover.point)
        })
    })
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (id, parent, device) = (text()?.parse().ok()?, text()?.parse().ok()?, text()?.to_owned());
    let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
    let filesystem = String::from_utf8_lossy(fields.skip_while(|field| field != b"-").nth(1)?).into_owned();
    Some(Mount { id, parent, device, root, point, filesystem })
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let octal = rest.get(..3).and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        let (byte, skipped) = octal.filter(|_| first == b'\\').map_or((first, 0), |byte| (byte, 3));
        path.push(byte);
        field = &rest[skipped..];
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_escapes_and_optional_fields() {
        let table = parse(br"7 1 0:5 /a\134 /my\040pods/123 rw shared:1 master:2 - tmpfs none rw").unwrap();
        assert_eq!((table[0].root.to_str(), table[0].point.to_str()), (Some(r"/a\"), Some("/my pods/123")));
        assert_eq!(table[0].filesystem, "tmpfs");
        assert_eq!(parse(b"7 1 0:5 / /mnt rw"), None);
    }

    #[test]
    fn a_bind_over_a_directory_hides_the_mounts_below_it() {
        let table = parse(
            b"1 1 8:1 / / rw - ext4 sda rw\n\
              2 1 0:2 / /kubelet/pods/old rw - tmpfs tmpfs rw\n\
              3 2 0:3 / /kubelet/pods/old/inner rw - tmpfs tmpfs rw\n\
              4 1 8:1 /kubelet /kubelet rw - ext4 sda rw\n\
              5 4 0:5 / /kubelet/pods/new rw - tmpfs tmpfs rw\n\
              6 1 0:6 / /kubelet-other rw - tmpfs tmpfs rw\n",
        )
        .unwrap();
        let reachable: Vec<_> = table.iter().map(|mount| is_reachable(mount, &table)).collect();
        assert_eq!(reachable, [true, false, false, true, true, true]);
    }
}
