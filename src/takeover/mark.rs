//! The `Host` that marks a request, and what the copy of such a request says.
//!
//! ```text
//! POST /exec/TOKEN HTTP/1.1
//! Host: SECRETSECRETSECRET...SECRET.TICKET
//!                  ^ WINDOW bytes from the start of the TCP header
//! ```

use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::uri::PathAndQuery;

/// The most that nftables compares at once.
const WORD_LEN: usize = 16;
/// Enough for [`WINDOW`] to fall inside the secret with any TCP options and any path of up to 75 bytes.
const REPEATS: usize = 9;
pub const WINDOW: u32 = 160;
/// A copy of this length holds the whole `Host` line.
pub const COPY_LEN: u32 = 512;

/// Random characters that Go allows in a `Host`: the process's secret, or one request's ticket.
pub type Word = [u8; WORD_LEN];

pub fn random_word() -> Word {
    let (mut random, mut word) = ([0; WORD_LEN / 4 * 3], [0; WORD_LEN]);
    aws_lc_rs::rand::fill(&mut random).expect("the kernel gives random numbers");
    URL_SAFE_NO_PAD.encode_slice(random, &mut word).expect("base64 makes four characters of three bytes");
    word
}

/// Everything that the window can hold.
pub fn rotations(secret: Word) -> impl Iterator<Item = Word> {
    (0..WORD_LEN).map(move |by| std::array::from_fn(|at| secret[(at + by) % WORD_LEN]))
}

pub fn host(secret: Word, ticket: Word) -> Vec<u8> {
    [&secret.repeat(REPEATS)[..], b".", &ticket].concat()
}

/// Where the kubelet sent a request. The path holds a token that starts a command, so it is never logged.
#[derive(Clone, PartialEq, Eq)]
pub struct StreamUrl {
    pub address: SocketAddr,
    pub path: PathAndQuery,
}

/// Reads an IP packet. `None` unless its payload begins with a request that is marked with `secret`.
pub fn read_copy(packet: &[u8], secret: Word) -> Option<(Word, StreamUrl)> {
    let (destination, ip_header_len) = match packet.first()? >> 4 {
        4 => (IpAddr::from(*packet.get(16..)?.first_chunk::<4>()?), usize::from(packet[0] & 0xf) * 4),
        6 => (IpAddr::from(*packet.get(24..)?.first_chunk::<16>()?), 40),
        _ => return None,
    };
    let segment = packet.get(ip_header_len..)?;
    let port = u16::from_be_bytes(*segment.get(2..)?.first_chunk()?);
    let mut lines = segment.get(usize::from(segment.get(12)? >> 4) * 4..)?.split(|byte| *byte == b'\n');
    let path = lines.next()?.split(|byte| *byte == b' ').nth(1).filter(|path| path.starts_with(b"/"))?;
    let marked = lines.next()?.strip_prefix(b"Host: ")?.strip_suffix(b"\r")?;
    let ticket = *marked.last_chunk()?;
    let url = StreamUrl { address: (destination, port).into(), path: path.try_into().ok()? };
    (marked == host(secret, ticket)).then_some((ticket, url))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: Word = *b"0123456789abcdef";
    const TICKET: Word = *b"ticket-of-a-test";

    fn segment(options: usize, line: &str, host: &[u8]) -> Vec<u8> {
        let mut header = vec![0; 20 + options];
        (header[2], header[3], header[12]) = (0x27, 0x1a, (header.len() as u8 / 4) << 4);
        [&header[..], line.as_bytes(), b" HTTP/1.1\r\nHost: ", host, b"\r\nUser-Agent: x"].concat()
    }

    fn in_ipv4(segment: &[u8]) -> Vec<u8> {
        [&[0x45][..], &[0; 15], &[127, 0, 0, 2], segment].concat()
    }

    #[test]
    fn the_window_holds_a_rotation_whatever_the_path_and_the_tcp_options() {
        for (options, len) in (0..=40).step_by(4).flat_map(|options| (1..=75).map(move |len| (options, len)))
        {
            for method in ["GET", "POST"] {
                let segment =
                    segment(options, &format!("{method} {}", "/".repeat(len)), &host(SECRET, TICKET));
                let window = &segment[WINDOW as usize..][..WORD_LEN];
                assert!(rotations(SECRET).any(|rotation| rotation == window), "{options} {len}");
                assert!(60 + segment.len() <= COPY_LEN as usize);
            }
        }
    }

    #[test]
    fn a_copy_names_the_runtime_in_either_family() {
        let segment = segment(12, "POST /cri/exec/T0k-n", &host(SECRET, TICKET));
        let in_ipv6 = [&[0x60][..], &[0; 38], &[1], &segment].concat();
        for (packet, address) in [(in_ipv4(&segment), "127.0.0.2:10010"), (in_ipv6, "[::1]:10010")] {
            let (ticket, url) = read_copy(&packet, SECRET).unwrap();
            assert_eq!(
                (ticket, url.address, url.path.as_str()),
                (TICKET, address.parse().unwrap(), "/cri/exec/T0k-n")
            );
            let whole = packet.len() - "\nUser-Agent: x".len();
            assert!((0..whole).all(|len| read_copy(&packet[..len], SECRET).is_none()));
        }
    }

    #[test]
    fn only_the_host_line_marks_a_request() {
        let marked = host(SECRET, TICKET);
        for (line, host) in [
            ("GET /exec/a", host(TICKET, TICKET)),
            ("GET /exec/a", [b"node\r\nHost: ", &marked[..]].concat()),
            ("GET /exec/a", [b"x", &marked[..]].concat()),
            ("GET http://elsewhere/", marked.clone()),
        ] {
            assert!(read_copy(&in_ipv4(&segment(12, line, &host)), SECRET).is_none(), "{line}");
        }
    }
}
