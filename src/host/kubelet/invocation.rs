//! A kubelet's command line.

use std::path::PathBuf;

#[derive(Clone, Default)]
pub struct Invocation {
    pub arguments: Vec<String>,
    /// The working directory, from which relative paths in flags start.
    pub directory: PathBuf,
}

impl Invocation {
    /// The last value of `--name`. A boolean flag takes no argument, and then has the value `alone`.
    pub fn flag<'a>(&'a self, name: &str, alone: Option<&'a str>) -> Option<&'a str> {
        self.arguments.iter().enumerate().rev().find_map(|(index, argument)| {
            let argument = argument.strip_prefix("--")?;
            let (key, value) =
                argument.split_once('=').map_or((argument, None), |(key, value)| (key, Some(value)));
            let next = || self.arguments.get(index + 1).map(String::as_str);
            value.or(alone).or_else(next).filter(|_| key.replace('_', "-") == name)
        })
    }

    /// The value of `--name`, unless it is empty.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.flag(name, None).filter(|value| !value.is_empty())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(|path| self.directory.join(path))
    }

    /// A process that has ended has no arguments.
    pub(super) fn serves(&self) -> bool {
        !self.arguments.is_empty() && !self.arguments.iter().any(|argument| argument == "--version")
    }
}
