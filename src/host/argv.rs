//! Whether a process's command line is what an exec asked for.

/// Allows for what a command turns into by itself, with the same pid.
pub fn fits(command: &[String], argv: &[String]) -> bool {
    let (Some((program, arguments)), false) = (command.split_first(), argv.is_empty()) else { return false };
    // `env`, `nice` and their like become the rest of their command line.
    let wrapped = command.ends_with(argv);
    // A script follows its interpreter, by its full path.
    let scripted =
        argv.strip_suffix(arguments).and_then(<[_]>::last).is_some_and(|it| name(it) == name(program));
    // A shell becomes the last command of its `-c`.
    let last_of_script = match arguments {
        [.., option, script] if option.starts_with('-') && option.ends_with('c') => {
            let words: Vec<_> = script.split([' ', ';', '"', '\'']).filter(|word| !word.is_empty()).collect();
            words.ends_with(&argv.iter().flat_map(|word| word.split(' ')).collect::<Vec<_>>())
        }
        _ => false,
    };
    wrapped || scripted || last_of_script
}

fn name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_what_a_command_turns_into_and_nothing_else() {
        let words = |line: &str| line.split_terminator(',').map(String::from).collect::<Vec<_>>();
        for (command, argv, expected) in [
            ("sleep,5", "sleep,5", true),
            ("env,A=1,sleep,5", "sleep,5", true),
            ("backup,--all", "/bin/sh,-e,/usr/bin/backup,--all", true),
            ("sh,-c,cd /; exec tail -f 'a b'", "tail,-f,a b", true),
            ("sleep,5", "sleep,55", false),
            ("sleep", "sleep,5", false),
            ("sh,-c,sleep 5; true", "sleep,5", false),
            ("sh,-c,oversleep 5", "sleep,5", false),
            ("sleep,5", "", false),
            ("", "sleep", false),
        ] {
            assert_eq!(fits(&words(command), &words(argv)), expected, "{command} as {argv}");
        }
    }
}
