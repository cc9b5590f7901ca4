//! Which requests for a log can be resumed exactly, and what the kubelet is asked for them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::cursor::Cursor;

/// Whether the kubelet may follow the log. To Go, every value but these two is true.
pub fn follows(query: &str) -> bool {
    form_urlencoded::parse(query.as_bytes())
        .any(|(name, value)| name == "follow" && value != "0" && !value.eq_ignore_ascii_case("false"))
}

pub struct LogQuery {
    /// What to ask in place of the caller's query, if that does not ask for timestamps.
    pub stamped: Option<String>,
    /// The options that hold for every later request.
    lasting: String,
    tailed: bool,
}

impl LogQuery {
    /// `None` if the request must pass unchanged, and so cannot be resumed.
    pub fn parse(query: &str, now: Timestamp) -> Option<Self> {
        let mut options = BTreeMap::new();
        for pair in query.split('&') {
            let (name, value) = pair.split_once('=')?;
            // Go skips a pair with a semicolon, and goes by the first of two.
            if value.contains(';') || options.insert(name, value).is_some() {
                return None;
            }
        }
        let strips = match options.remove("timestamps") {
            None | Some("false" | "0") => true,
            Some("true" | "1") => false,
            Some(_) => return None,
        };
        let mut lasting = String::from("timestamps=true");
        for (&name, &value) in &options {
            match (name, value) {
                ("follow" | "tailLines", _) => {}
                ("previous", _) | ("stream", "All") => lasting += &format!("&{name}={value}"),
                // A filter that drops part of a line makes the kubelet leave a timestamp out, or put one in
                // mid-line. Such a log cannot be stripped exactly.
                ("sinceTime", _) if !strips => lasting += &format!("&{name}={value}"),
                ("sinceSeconds", _) if !strips => {
                    let age = SignedDuration::from_secs(value.parse::<u32>().ok()?.into());
                    lasting += &format!("&sinceTime={}", now.checked_sub(age).ok()?);
                }
                // Among these is `limitBytes`, which counts timestamps, and does not count the kubelet's errors.
                _ => return None,
            }
        }
        let others = options.iter().map(|(name, value)| format!("{name}={value}&"));
        let stamped = strips.then(|| String::from_iter(others) + "timestamps=true");
        Some(Self { stamped, lasting, tailed: options.contains_key("tailLines") })
    }

    pub fn cursor(&self) -> Cursor {
        Cursor::new(self.stamped.is_some(), self.tailed)
    }

    /// `sinceTime` would be no way to skip ahead. It filters every entry, so a step of the clock would lose lines.
    pub fn again(&self, follow: bool, tail: Option<u32>) -> String {
        let tail = tail.map(|entries| format!("&tailLines={entries}")).unwrap_or_default();
        format!("{}&follow={follow}{tail}", self.lasting)
    }
}
