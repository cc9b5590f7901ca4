//! Reads small files, and replaces them so that no reader sees half of one.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use anyhow::Context;

use crate::file;

pub fn read(path: &Path) -> anyhow::Result<String> {
    file::read(path)
        .and_then(|bytes| io::read_to_string(bytes.as_slice()))
        .with_context(|| format!("cannot read {}", path.display()))
}

pub fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// A file of ours, mode 0600. A link in its place is replaced, never written through.
pub fn replace_private(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    replace(path, contents, None).with_context(|| format!("cannot write {}", path.display()))
}

/// Someone else's file. It keeps its owner and mode, and links to it stay links.
pub fn replace_in_kind(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    fs::canonicalize(path)
        .and_then(|target| replace(&target, contents, Some(fs::metadata(&target)?)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Sixteen random hexadecimal digits.
pub fn new_id() -> io::Result<String> {
    let mut random = [0; 8];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(format!("{:016x}", u64::from_ne_bytes(random)))
}

fn replace(path: &Path, contents: &[u8], like: Option<Metadata>) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{}.new", new_id()?));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let mut finish = || {
        if let Some(like) = &like {
            fchown(&file, Some(like.uid()), Some(like.gid()))?;
            file.set_permissions(like.permissions())?;
        }
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&draft))?;
    // After a power cut, the kubelet's configuration must not name a bundle that never reached the disk.
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}
