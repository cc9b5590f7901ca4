//! Follows the window sizes that a terminal's client sends, so that one of ours can go between them.

use serde_json::Value;

use crate::model::WindowSize;

/// A size takes about 30 bytes. A client that sends more without completing one is not followed further.
const MAX_PARTIAL: usize = 256;

pub struct Window {
    /// The start of a JSON value. `None` once the stream has made no sense.
    partial: Option<Vec<u8>>,
    pub latest: Option<WindowSize>,
}

impl Window {
    pub fn new() -> Self {
        Self { partial: Some(Vec::new()), latest: None }
    }

    /// Takes more of the resize stream, which may be cut anywhere.
    pub fn read(&mut self, bytes: &[u8]) {
        let Some(mut partial) = self.partial.take() else { return };
        partial.extend_from_slice(bytes);
        let mut values = serde_json::Deserializer::from_slice(&partial).into_iter::<Value>();
        for value in &mut values {
            match value {
                Ok(value) => self.latest = size(&value).or(self.latest),
                Err(error) if error.is_eof() => break,
                Err(_) => return,
            }
        }
        let rest = partial[values.byte_offset()..].trim_ascii_start();
        self.partial = (rest.len() <= MAX_PARTIAL).then(|| rest.to_vec());
    }

    pub fn is_between_sizes(&self) -> bool {
        self.partial.as_ref().is_some_and(Vec::is_empty)
    }
}

/// As Go reads it: keys in any case. Runtimes ignore a size of zero.
fn size(value: &Value) -> Option<WindowSize> {
    let field = |name: &str| {
        let (_, number) = value.as_object()?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        u16::try_from(number.as_u64()?).ok().filter(|number| *number > 0)
    };
    Some(WindowSize { columns: field("width")?, rows: field("height")? })
}

pub fn encode(WindowSize { columns, rows }: WindowSize) -> Vec<u8> {
    format!("{{\"Width\":{columns},\"Height\":{rows}}}\n").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_last_size_wherever_the_stream_is_cut() {
        let stream =
            b"{\"Width\":80,\"Height\":24}\n{\"height\":50,\"width\":132}{\"Width\":0,\"Height\":0}\n";
        for cut in 0..stream.len() {
            let mut window = Window::new();
            window.read(&stream[..cut]);
            let between = matches!(stream[..cut].last(), None | Some(b'}' | b'\n'));
            assert_eq!(window.is_between_sizes(), between, "{cut}");
            window.read(&stream[cut..]);
            assert_eq!(window.latest, Some(WindowSize { columns: 132, rows: 50 }));
        }
    }

    #[test]
    fn gives_up_on_nonsense() {
        for bytes in [&b"}"[..], &[b'"'; 1], &[b'['; 300]] {
            let mut window = Window::new();
            window.read(bytes);
            window.read(&[b'x'; 300]);
            assert_eq!(window.partial, None);
        }
    }
}
