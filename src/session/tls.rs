//! Feeds rustls the ciphertext of one large read. By itself it would read the socket 4 KiB at a time.

use std::io::{self, BufRead};

use rustls::Connection;

use super::engine::End;

/// Appends the plaintext of every record that `ciphertext` completes.
pub fn decrypt(tls: &mut Connection, mut ciphertext: &[u8], into: &mut Vec<u8>) -> Result<(), End> {
    loop {
        let processed = tls.process_new_packets();
        // Records ahead of a bad one are still good.
        take_plaintext(tls, into)?;
        processed.map_err(|_| End::Broken)?;
        if ciphertext.is_empty() {
            shrink(tls);
            return Ok(());
        }
        tls.read_tls(&mut ciphertext).map_err(|_| End::Broken)?;
    }
}

fn take_plaintext(tls: &mut Connection, into: &mut Vec<u8>) -> Result<(), End> {
    let mut reader = tls.reader();
    while let Ok(chunk) = reader.fill_buf() {
        let len = chunk.len();
        if len == 0 {
            return Err(End::Closed);
        }
        into.extend_from_slice(chunk);
        reader.consume(len);
    }
    Ok(())
}

/// rustls shrinks its record buffer only when asked to read, which an idle session never does.
fn shrink(tls: &mut Connection) {
    struct Nothing;
    impl io::Read for Nothing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::WouldBlock.into())
        }
    }
    let _ = tls.read_tls(&mut Nothing);
}
