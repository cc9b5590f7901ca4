//! Byte counts, as people write and read them.

const MAX: f64 = (1u64 << 40) as f64;

pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale: u64 = match unit.trim().to_ascii_lowercase().trim_end_matches('b') {
        "" => 1,
        "k" => 1000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "ki" => 1 << 10,
        "mi" => 1 << 20,
        "gi" => 1 << 30,
        _ => 0,
    };
    match number.parse::<f64>().map(|number| number * scale as f64) {
        Ok(bytes) if (1.0..=MAX).contains(&bytes) => Ok(bytes as u64),
        _ => Err("write a size from 1 byte to 1024GiB, such as 500kB, 20MB or 1GiB".into()),
    }
}

pub fn format(bytes: u64) -> String {
    match bytes {
        0..1000 => format!("{bytes} B"),
        1000..1_000_000 => format!("{:.0} kB", bytes as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_decimal_and_binary_units() {
        for (text, bytes) in
            [("7", 7), ("1.5kB", 1500), ("20 MB", 20_000_000), ("1Gi", 1 << 30), ("2mib", 2 << 20)]
        {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
        for text in ["", "0", "-1MB", "MB", "1,5MB", "3 parsecs", "2000GiB"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
