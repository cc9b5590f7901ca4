//! Reads small files whole, with a bound on their size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::Context;

/// Far above any CA bundle, kubelet configuration or CNI cache entry. It keeps a wrong path, such as
/// a device, from filling memory.
const MAX_LEN: u64 = 4 << 20;

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_opened(File::open(path)?)
}

/// As [`read`], with the path in the error.
pub fn load(path: &Path) -> anyhow::Result<Vec<u8>> {
    read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// For a caller that must choose how the file is opened.
pub fn read_opened(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(MAX_LEN + 1).read_to_end(&mut bytes)? as u64 > MAX_LEN {
        return Err(io::Error::other(format!("it is over {} MiB", MAX_LEN >> 20)));
    }
    Ok(bytes)
}

/// Drops the UTF-8 byte order mark that some Windows editors put at the start of a file.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_up_to_the_bound_and_refuses_one_byte_more() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_LEN).unwrap();
        assert_eq!(read(file.path()).unwrap().len() as u64, MAX_LEN);
        file.as_file().set_len(MAX_LEN + 1).unwrap();
        assert_eq!(read(file.path()).unwrap_err().to_string(), "it is over 4 MiB");
    }
}
