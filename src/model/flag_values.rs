//! The kinds of value that several flags take.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use super::duration;

pub const MAX_COUNT: u64 = 1 << 28;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum OnOff {
    On,
    Off,
}

/// A deadline that 0 turns off.
#[derive(Clone, Copy)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        duration::parse(text).map(unless_zero).map(Self)
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.map_or("0".into(), duration::format))
    }
}

pub fn unless_zero(timeout: Duration) -> Option<Duration> {
    (!timeout.is_zero()).then_some(timeout)
}

/// Takes a host name, and Go's `:port` for every address. Of a name's addresses, IPv4 comes first.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') && text.matches(':').count() == 1 {
        format!("0.0.0.0{text}")
    } else if text.matches(':').count() == 1 {
        // As in Go, so that a manifest can write `[$(HOST_IP)]:10250` for either family.
        text.replace(['[', ']'], "")
    } else {
        text.into()
    };
    let addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; write HOST:PORT, such as 127.0.0.1:10250 or [::1]:10250"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the name has no address".into())
}

pub fn count(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=max)
}
