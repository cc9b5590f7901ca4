//! Durations as Go writes them, since every Kubernetes flag does.

use std::time::Duration;

/// Go's own limit, about 292 years, which also keeps `Instant` arithmetic from overflowing.
const MAX_NANOS: f64 = i64::MAX as f64;

pub fn parse(text: &str) -> Result<Duration, String> {
    let invalid = |why: &str| format!("{why}; write a duration such as 500ms, 90s or 1h30m");
    let mut rest = text.trim();
    rest = rest.strip_prefix('+').unwrap_or(rest);
    match rest {
        "0" => return Ok(Duration::ZERO),
        "" => return Err(invalid("it is empty")),
        _ if rest.starts_with('-') => return Err(invalid("it is negative")),
        _ => {}
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0.0;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let number: f64 = number.parse().map_err(|_| invalid("a number is missing"))?;
        nanos += number
            * match unit {
                "ns" => 1.0,
                "us" | "µs" | "μs" => 1e3,
                "ms" => 1e6,
                "s" => 1e9,
                "m" => 60e9,
                "h" => 3600e9,
                "" => return Err(invalid("a unit is missing")),
                _ => {
                    return Err(invalid(&format!("{unit:?} is not one of ns, us, ms, s, m and h")));
                }
            };
        rest = tail;
    }
    if nanos > MAX_NANOS {
        return Err(invalid("it is over 292 years"));
    }
    Ok(Duration::from_nanos(nanos.round() as u64))
}

/// For people: whole seconds, or milliseconds below one second.
pub fn format(duration: Duration) -> String {
    let seconds = duration.as_secs();
    if seconds == 0 {
        return if duration.is_zero() { "0s".into() } else { format!("{}ms", duration.as_millis()) };
    }
    [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')]
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, millis) in
            [("0", 0), ("90s", 90_000), ("1h30m", 5_400_000), ("1.5s", 1500), (".5s", 500), ("2000µs", 2)]
        {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, cause) in [
            ("", "empty"),
            ("30", "unit is missing"),
            ("1d", "\"d\""),
            ("-1s", "negative"),
            ("s", "number"),
            ("9999999999h", "292 years"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn writes_what_it_reads() {
        for text in ["0s", "250ms", "45s", "1h30m", "4h5s"] {
            assert_eq!(format(parse(text).unwrap()), text);
        }
    }
}
