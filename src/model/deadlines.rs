//! The deadlines of one session, as hangup tells them to a caller that asks.
//!
//! From outside, a leak looks like a deadline that has not run out yet. `hangup load` tells them apart by this.

use std::fmt;
use std::time::Duration;

use super::duration;

/// An upgrade that carries this header gets it back, filled in, with the 101.
pub const HEADER: &str = "hangup-deadlines";
/// The same 101 names hangup's release in this header, from 0.3.0 on.
pub const VERSION_HEADER: &str = "hangup-version";

/// `None` is a deadline that ends nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnnouncedDeadlines {
    pub upgrade: Option<Duration>,
    pub half_close: Option<Duration>,
    pub blind_stall: Option<Duration>,
    pub idle: Option<Duration>,
    /// The kubelet holds nothing for this session, so it has no deadline to wait for.
    pub taken_over: bool,
}

impl AnnouncedDeadlines {
    /// Reads version 1, to which fields may be added.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |name| text.split(' ').find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
        let limit = |name| Some(Some(duration::parse(field(name)?).ok()?).filter(|limit| !limit.is_zero()));
        (field("version")? == "1").then_some(Self {
            upgrade: limit("upgrade")?,
            half_close: limit("half-close")?,
            blind_stall: limit("blind-stall")?,
            idle: limit("idle")?,
            taken_over: field("guard") == Some("takeover"),
        })
    }
}

impl fmt::Display for AnnouncedDeadlines {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [upgrade, half_close, blind_stall, idle] =
            [self.upgrade, self.half_close, self.blind_stall, self.idle]
                .map(|limit| duration::format(limit.unwrap_or_default()));
        write!(
            out,
            "version=1 upgrade={upgrade} half-close={half_close} blind-stall={blind_stall} idle={idle}"
        )?;
        out.write_str(if self.taken_over { " guard=takeover" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_its_own_version_with_any_further_fields() {
        let text = "version=1 upgrade=30s half-close=500ms blind-stall=0s idle=4h";
        let deadlines = AnnouncedDeadlines::parse(&format!("{text} idle-later=1s")).unwrap();
        assert_eq!((deadlines.to_string().as_str(), deadlines.blind_stall), (text, None));
        let taken_over = AnnouncedDeadlines { taken_over: true, ..deadlines };
        assert_eq!(AnnouncedDeadlines::parse(&taken_over.to_string()), Some(taken_over));
        for (from, to) in [("version=1", "version=2"), ("idle=4h", ""), ("30s", "soon")] {
            assert_eq!(AnnouncedDeadlines::parse(&text.replace(from, to)), None, "{to}");
        }
    }
}
