//! The check of what a request's URL is taken to ask for.

use crate::model::Target;

/// Request paths and queries.
pub fn target(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (path, query) = text.split_once('?').unwrap_or((&text, ""));
    for target in Target::parse_run(path, query).into_iter().chain([Target::parse(path, query)]) {
        assert!(target.command.len() <= 64);
        for field in [&target.namespace, &target.pod, &target.container].into_iter().chain(&target.command) {
            assert!(field.len() < 4096 && !field.chars().any(char::is_control));
        }
    }
}
