//! Writes to the kubelet's client CA file, which other programs and other hangups write too.

use std::fs::{self, File, TryLockError};
use std::io::Seek;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use super::authority::is_alive;
use super::block::{self, CaBlock, FileWrite};
use crate::file;
use crate::identity::ClientCas;
use crate::setup::files;

/// The file must have been left alone for this long, since its owner may be halfway through writing it.
const QUIET: Duration = Duration::from_millis(30);
const ATTEMPTS: usize = 50;
/// Removing a dead block takes three writes, and so does adding ours.
const MAX_STEPS: usize = 256;

/// Leaves the file with `ours`, the blocks of living processes, and no other. Opens it for writing only if it must,
/// and returns whether it had to.
pub fn update(path: &Path, ours: Option<&CaBlock>) -> anyhow::Result<bool> {
    let attempts = || {
        for attempted in 0..ATTEMPTS {
            let seen = file::read(path)?;
            if block::next_step(&seen, ours, is_alive).is_none() {
                return Ok(attempted > 0);
            }
            std::thread::sleep(QUIET);
            attempt(path, &seen, ours)?;
        }
        bail!("another program keeps it locked, or keeps changing it")
    };
    attempts().with_context(|| format!("cannot update {}", path.display()))
}

pub fn has_dead_blocks(path: &Path) -> bool {
    file::read(path).is_ok_and(|text| block::next_step(&text, None, is_alive).is_some())
}

/// Stops as soon as someone else has the file or has changed it.
fn attempt(path: &Path, seen: &[u8], ours: Option<&CaBlock>) -> anyhow::Result<()> {
    let mut file = File::options().read(true).write(true).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(()),
        locked => locked?,
    }
    let mut expected = seen.to_vec();
    for _ in 0..MAX_STEPS {
        let Some(step) = block::next_step(&expected, ours, is_alive) else { break };
        file.rewind()?;
        if file::read_opened(file.try_clone()?)? != expected
            || fs::metadata(path)?.ino() != file.metadata()?.ino()
        {
            break;
        }
        // A kubelet keeps its last good CAs while the file has none. With ours alone it would drop them.
        ensure!(
            ours.is_none() || ClientCas::read(&block::without_blocks(&expected)).is_ok(),
            "it holds no whole certificate"
        );
        match step {
            FileWrite::Write { at, bytes } => {
                // A full disk can leave part of a block at the end.
                file.write_all_at(&bytes, at as u64)
                    .inspect_err(|_| _ = file.set_len(expected.len() as u64))?;
                expected.splice(at..expected.len().min(at + bytes.len()), bytes);
            }
            FileWrite::Truncate(len) => {
                file.set_len(len as u64)?;
                expected.truncate(len);
            }
            FileWrite::Replace(text) => return files::replace_in_kind(path, &text),
        }
        // The steps must reach the disk in their order.
        file.sync_data()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::trust::authority::Authority;

    fn cluster() -> String {
        rcgen::generate_simple_self_signed([]).unwrap().cert.pem()
    }

    #[test]
    fn processes_share_the_file_and_leave_its_inode_and_mode() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (path, cluster) = (file.path(), cluster());
        fs::write(path, &cluster).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o640)).unwrap();
        let before = fs::metadata(path).unwrap();
        let count = || ClientCas::read(&fs::read(path).unwrap()).unwrap().certificates.len();

        let mut all: Vec<_> = (0..4).map(|_| Authority::new().unwrap()).collect();
        std::thread::scope(|scope| {
            for ca in &all {
                scope.spawn(|| update(path, Some(&ca.block)).unwrap());
            }
        });
        assert_eq!(count(), 5);
        all.truncate(1);
        update(path, None).unwrap();
        assert!(count() == 2 && all[0].block.is_in(&fs::read(path).unwrap()));
        all.clear();
        update(path, None).unwrap();
        let after = fs::metadata(path).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), cluster);
        assert_eq!((after.ino(), after.mode()), (before.ino(), before.mode()));
    }

    #[test]
    fn adds_nothing_to_a_file_that_the_kubelet_cannot_load() {
        let (file, ca) = (tempfile::NamedTempFile::new().unwrap(), Authority::new().unwrap());
        let cluster = cluster();
        let with_damage = cluster.replace("\nMI", "\nAAAAMI") + &cluster;
        for text in ["", &cluster[..30], &with_damage, &format!("\u{feff}{cluster}")] {
            fs::write(file.path(), text).unwrap();
            let error = update(file.path(), Some(&ca.block)).unwrap_err();
            assert!(format!("{error:#}").contains("no whole certificate"), "{error:#}");
            assert_eq!(fs::read_to_string(file.path()).unwrap(), text);
        }
    }
}
