//! Reaches a process's terminal and pipes through `/proc`. Only [`empty_pipe`] changes anything.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, Mode, OFlags, fstat, major, open};
use rustix::io::ioctl_fionread;
use rustix::termios::tcgetwinsize;

use crate::host::process::{Process, Stat};
use crate::model::WindowSize;

const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;
/// The most that a process can make a pipe hold without a privilege.
const MAX_PIPE_SIZE: u64 = 1 << 20;

/// The input that a process has yet to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unread {
    Nothing,
    /// This many bytes are in the command's pipe or terminal, and more may follow.
    Bytes(u64),
    Unknown,
}

pub fn window(process: &Stat) -> Option<WindowSize> {
    let size = tcgetwinsize(terminal(process)?).ok()?;
    Some(WindowSize { columns: size.ws_col, rows: size.ws_row })
}

pub fn unread(process: &Stat) -> Unread {
    let input = if process.terminal == 0 {
        descriptor(Process(process.id.pid), 0, is_pipe)
    } else {
        terminal(process)
    };
    // The writer is asked about first, since it could add bytes and close between the two questions.
    let at_end = input.as_ref().is_some_and(|input| process.terminal != 0 || has_no_writer(input));
    match input.and_then(|input| ioctl_fionread(input).ok()) {
        Some(0) if at_end => Unread::Nothing,
        Some(count) => Unread::Bytes(count),
        None => Unread::Unknown,
    }
}

pub fn bytes_in_pipe(process: Process, number: u32, name: &Path) -> Option<u64> {
    ioctl_fionread(named_pipe(process, number, name)?).ok()
}

/// Reads and drops what the pipe holds.
pub fn empty_pipe(process: Process, number: u32, name: &Path) {
    if let Some(pipe) = named_pipe(process, number, name) {
        // This ends with an error when the pipe is empty.
        _ = io::copy(&mut File::from(pipe).take(MAX_PIPE_SIZE), &mut io::sink());
    }
}

/// `None` if the descriptor has come to lead elsewhere.
fn named_pipe(process: Process, number: u32, name: &Path) -> Option<OwnedFd> {
    descriptor(process, number, |file| {
        is_pipe(file) && name.as_os_str() == &*format!("pipe:[{}]", file.st_ino)
    })
}

fn is_pipe(file: &rustix::fs::Stat) -> bool {
    FileType::from_raw_mode(file.st_mode) == FileType::Fifo
}

fn has_no_writer(pipe: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(pipe, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
}

/// The process's controlling terminal, if stdin, stdout or stderr still leads there.
fn terminal(process: &Stat) -> Option<OwnedFd> {
    let is_its_terminal = |file: &rustix::fs::Stat| {
        FileType::from_raw_mode(file.st_mode) == FileType::CharacterDevice
            && file.st_rdev == process.terminal
            && PSEUDO_TERMINALS.contains(&major(file.st_rdev))
    };
    (0..3).find_map(|number| descriptor(Process(process.id.pid), number, is_its_terminal))
}

/// The container chooses what the descriptor leads to, and merely opening some devices has effects. So it
/// is pinned without being opened, and then checked.
fn descriptor(process: Process, number: u32, wanted: impl Fn(&rustix::fs::Stat) -> bool) -> Option<OwnedFd> {
    let path = process.path(&format!("fd/{number}"));
    // Any other file might be on a mount that hangs when asked.
    let target = std::fs::read_link(&path).ok()?;
    target.to_str().filter(|it| it.starts_with("pipe:[") || it.starts_with("/dev/pts/"))?;
    let pinned = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    fstat(&pinned).ok().filter(wanted)?;
    let flags = OFlags::RDONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    open(format!("/proc/self/fd/{}", pinned.as_raw_fd()), flags, Mode::empty()).ok()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn input_is_unread_until_its_pipe_is_both_empty_and_closed() {
        for (input, open, closed) in
            [("", Unread::Bytes(0), Unread::Nothing), ("abc", Unread::Bytes(3), Unread::Bytes(3))]
        {
            let mut child = Command::new("sleep").arg("60").stdin(Stdio::piped()).spawn().unwrap();
            let stat = Stat { terminal: 0, ..Process(child.id()).stat().unwrap() };
            child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
            assert_eq!(unread(&stat), open);
            child.stdin = None;
            // A child that another test is starting can hold a copy of the pipe for a moment.
            let settled = (0..1000).any(|_| {
                unread(&stat) == closed || {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                    false
                }
            });
            child.kill().unwrap();
            child.wait().unwrap();
            assert!(settled, "{input:?}");
        }
    }
}
