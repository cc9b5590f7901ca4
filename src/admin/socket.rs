//! Where the admin sockets are.
//!
//! Processes that are given the same path share it: the first has `PATH`, and the others `PATH.1`,
//! `PATH.2` and so on. Clients ask them all, so a draining process stays in view.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{CWD, Mode, RenameFlags, fchmod, renameat_with};
use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixListener;

const SLOTS: usize = 64;
const BACKLOG: i32 = 64;
const ROOTS_PATH: &str = "/run/hangup/admin.sock";

#[derive(Clone, clap::Args)]
pub struct AdminSocket {
    /// The proxy's socket for `sessions`, `kill` and upgrades [default: /run/hangup/admin.sock for root, else
    /// /tmp/hangup-UID/admin.sock]
    #[arg(long, env = "HANGUP_ADMIN_SOCKET", value_name = "FILE")]
    pub admin_socket: Option<PathBuf>,
}

impl AdminSocket {
    /// The path that `--admin-socket` gives, or else this user's default.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        self.admin_socket.clone().map_or_else(default_path, Ok).context("--admin-socket")
    }
}

/// Checks the owner of the folder in /tmp, because another user may have made it first.
fn default_path() -> io::Result<PathBuf> {
    let user = geteuid();
    if user.is_root() {
        return Ok(ROOTS_PATH.into());
    }
    let folder = std::env::temp_dir().join(format!("hangup-{}", user.as_raw()));
    create_folder(&folder)?;
    let found = fs::symlink_metadata(&folder)?;
    if !found.is_dir() || found.uid() != user.as_raw() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!("{} is not this user's alone", folder.display())));
    }
    Ok(folder.join("admin.sock"))
}

/// Every name that a process given `path` may have, `path` first.
pub fn slots(path: &Path) -> impl DoubleEndedIterator<Item = PathBuf> {
    (0..SLOTS)
        .map(move |slot| if slot == 0 { path.into() } else { path.with_added_extension(slot.to_string()) })
}

/// Never waits: a process that has stopped accepting gives `WouldBlock`.
pub fn connect(path: &Path) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket)
}

/// A name in the file system, removed when this is dropped.
pub struct SocketSlot {
    first: PathBuf,
    own: PathBuf,
    inode: u64,
}

impl SocketSlot {
    /// Takes the first name that no running process has. Only the owner can connect to the socket.
    pub fn claim(path: &Path) -> io::Result<(Self, UnixListener)> {
        path.parent().map(create_folder).transpose()?;
        for own in slots(path) {
            match fs::symlink_metadata(&own) {
                Ok(found) if !found.file_type().is_socket() => {
                    return Err(io::Error::other("something that is not a socket is there"));
                }
                Ok(_) if is_stale(&own) => fs::remove_file(&own)?,
                Ok(_) | Err(_) => {}
            }
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            // Linux gives the file this mode, so there is no moment at which others could connect.
            fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            match socket.bind(&SockAddr::unix(&own)?) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
                result => result?,
            }
            socket.listen(BACKLOG)?;
            let slot = Self { first: path.into(), inode: fs::symlink_metadata(&own)?.ino(), own };
            return Ok((slot, UnixListener::from_std(socket.into())?));
        }
        Err(io::Error::other(format!("{SLOTS} processes share it already")))
    }

    /// Moves to the first name once that is free. Returns a new listener if our name had been removed.
    pub fn tend(&mut self) -> Option<UnixListener> {
        if !self.is_ours() {
            let (slot, listener) = Self::claim(&self.first).ok()?;
            *self = slot;
            return Some(listener);
        }
        if self.own != self.first
            && renameat_with(CWD, &self.own, CWD, &self.first, RenameFlags::NOREPLACE).is_ok()
        {
            self.own.clone_from(&self.first);
        }
        None
    }

    fn is_ours(&self) -> bool {
        fs::symlink_metadata(&self.own).is_ok_and(|found| found.ino() == self.inode)
    }
}

impl Drop for SocketSlot {
    fn drop(&mut self) {
        if self.is_ours() {
            // The next process removes what we cannot.
            let _ = fs::remove_file(&self.own);
        }
    }
}

fn is_stale(path: &Path) -> bool {
    connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_second_process_gets_the_next_name_and_later_the_first() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run/admin.sock");
        let first = SocketSlot::claim(&path).unwrap();
        let (mut second, _listener) = SocketSlot::claim(&path).unwrap();
        assert_eq!(second.own, folder.path().join("run/admin.sock.1"));
        assert_eq!(fs::metadata(&second.own).unwrap().mode() & 0o777, 0o600);
        second.tend();
        assert_ne!(second.own, path);

        drop(first);
        second.tend();
        assert!(connect(&path).is_ok());
        fs::remove_file(&path).unwrap();
        let _listener = second.tend().unwrap();
        assert!(connect(&path).is_ok());
    }

    #[tokio::test]
    async fn replaces_a_dead_socket_but_never_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let (socket, file) = (folder.path().join("socket"), folder.path().join("file"));
        drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
        assert_eq!(SocketSlot::claim(&socket).unwrap().0.own, socket);
        fs::write(&file, "precious").unwrap();
        assert!(SocketSlot::claim(&file).is_err());
        assert_eq!(fs::read(&file).unwrap(), b"precious");
    }
}
