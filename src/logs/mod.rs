//! Decides how a followed log goes on after its response has broken. Nothing here does I/O.
//!
//! The kubelet is asked to put a timestamp before each line, and a [`Cursor`] takes those off again. After a break
//! the log is read anew, and a [`cursor::Replay`] lets nothing through until it has found the last bytes that the caller got.

mod cursor;
mod outage;
mod query;
mod splitter;
#[cfg(test)]
mod tests;

pub use cursor::{Cursor, Missed};
pub use outage::{Setback, until_resumed};
pub use query::{LogQuery, follows};
