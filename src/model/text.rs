//! Keeps text from peers harmless in logs, terminals and reports.

const MAX_CHARS: usize = 256;

/// [`escaped`], and cut to 256 characters of the original.
pub fn printable(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => escaped(&text[..end]) + "…",
        None => escaped(text),
    }
}

/// Spells out the characters that could move a cursor, start a line or reorder one.
pub fn escaped(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible = matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
        if c.is_control() || invisible {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_controls_and_keeps_letters() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), "é\\u{1b}[2J\\n\\u{9b}\\u{202e}");
    }

    #[test]
    fn cuts_long_text_at_a_character() {
        assert_eq!(printable(&"é".repeat(300)), "é".repeat(256) + "…");
    }
}
