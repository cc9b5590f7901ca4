//! The error that makes a command exit with 2 rather than 1.

/// A mistake in the command line that shows only after it has been parsed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);
