//! Reads a policy file. Whatever could make a rule match more than was meant is refused, with its line.

use std::fmt::Display;

use anyhow::{Result, anyhow, bail, ensure};
use glob::Pattern;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{Abandoned, IdleCounts, Rule, Selector, reach};
use crate::model::{Kind, duration, text};
use crate::yaml;

const VERSION: u32 = 1;
/// Each new session is compared with all of them.
const MAX_RULES: usize = 1000;
const MAX_NAME: usize = 63;

/// The YAML library's words for common slips, and ours.
const PLAIN_WORDS: [(&str, &str); 3] = [
    ("sequence start", "a list, such as [a, b]"),
    ("mapping start", "keys and values"),
    ("reference to unknown value", "no such YAML anchor; put quotes around a pattern that begins with *"),
];

type Word = Spanned<String>;
type List = Spanned<Vec<Word>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Spanned<u32>,
    rules: Option<Vec<Spanned<RuleEntry>>>,
}

/// The chart's values, whose other keys are the chart's to judge.
#[derive(Deserialize)]
struct ChartValues {
    policy: ChartPolicy,
}

/// The chart has defaults for both.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ChartPolicy {
    version: Option<Spanned<u32>>,
    rules: Option<Vec<Spanned<RuleEntry>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct RuleEntry {
    #[serde(deserialize_with = "present")]
    name: Option<Word>,
    #[serde(deserialize_with = "present")]
    namespaces: Option<List>,
    #[serde(deserialize_with = "present")]
    pods: Option<List>,
    #[serde(deserialize_with = "present")]
    kinds: Option<List>,
    #[serde(deserialize_with = "present")]
    tty: Option<bool>,
    #[serde(deserialize_with = "present")]
    idle_timeout: Option<Word>,
    #[serde(deserialize_with = "present")]
    idle_counts: Option<Word>,
    #[serde(deserialize_with = "present")]
    stall_timeout: Option<Word>,
    #[serde(deserialize_with = "present")]
    max_age: Option<Word>,
    #[serde(deserialize_with = "present")]
    abandoned: Option<Word>,
}

/// A key with no value is a mistake, and must not read as a key that was left out.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

pub fn rules(bytes: &[u8]) -> Result<Vec<Rule>> {
    let File { version, rules } = document(bytes)?;
    rules_of(Some(version), &rules.unwrap_or_default())
}

/// What is refused only here has been in files that earlier releases read, so `serve` must go on taking it.
pub fn checked_rules(bytes: &[u8]) -> Result<Vec<Rule>> {
    let typed: Value = document(bytes)?;
    let is_values = typed.is_object() && ["version", "rules"].iter().all(|key| typed.get(key).is_none());
    let (version, entries, typed) = if is_values {
        ensure!(
            typed["policy"].is_object(),
            "it has neither `version` and `rules`, nor the chart's `policy`"
        );
        let ChartValues { policy } = document(bytes)?;
        (policy.version, policy.rules, &typed["policy"])
    } else {
        let file: File = document(bytes)?;
        (Some(file.version), file.rules, &typed)
    };
    let entries = entries.unwrap_or_default();
    if let Some(version) = version.as_ref().filter(|_| typed["version"].is_string()) {
        return Err(at(version, "version: the chart takes it only without quotes"));
    }
    let rules = rules_of(version, &entries)?;
    for (entry, typed) in entries.iter().zip(typed["rules"].as_array().into_iter().flatten()) {
        for (key, value) in typed.as_object().into_iter().flatten() {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            if let Some(why) = items.iter().find_map(|item| charts_objection(key, item)) {
                return Err(at(entry, format!("{key}: the chart would refuse this; {why}")));
            }
        }
    }
    match reach::first_unreachable(&rules) {
        Some((index, why)) => {
            Err(at(&entries[index], format!("rule {} can never match: {why}", rules[index].name)))
        }
        None => Ok(rules),
    }
}

/// We take any scalar as text. Helm gives it a type first, and the chart's schema goes by that.
fn charts_objection(key: &str, value: &Value) -> Option<&'static str> {
    match (key, value.as_str()) {
        ("tty", Some(_)) => Some("write true or false, without quotes"),
        ("name" | "namespaces" | "pods", None) => {
            Some("put quotes around what YAML reads as a number or a boolean")
        }
        (_, Some(word)) if word != word.trim() => Some("remove the space inside the quotes"),
        (_, Some(word)) if word.contains("**") => Some("write * in place of **"),
        _ => None,
    }
}

fn rules_of(version: Option<Spanned<u32>>, entries: &[Spanned<RuleEntry>]) -> Result<Vec<Rule>> {
    if let Some(version) = version.filter(|version| version.value != VERSION) {
        return Err(at(&version, format!("this hangup reads version {VERSION}, not {}", version.value)));
    }
    if let Some(entry) = entries.get(MAX_RULES) {
        return Err(at(entry, format!("there are more than {MAX_RULES} rules")));
    }
    let mut rules: Vec<Rule> = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let rule = rule(&entry.value, index + 1)?;
        if rules.iter().any(|earlier| earlier.name == rule.name) {
            return Err(at(entry, format!("an earlier rule is also named {}", rule.name)));
        }
        if rule == (Rule { name: rule.name.clone(), ..Rule::default() }) && entry.value.abandoned.is_none() {
            return Err(at(entry, "the rule is empty, and would hide every rule after it"));
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn document<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) else {
        bail!("it is not UTF-8 text; save it as UTF-8");
    };
    let documents: Vec<Spanned<T>> =
        yaml::strict_documents(text).map_err(|error| anyhow!("{}", text::escaped(&located(&error))))?;
    let mut documents = documents.into_iter();
    match (documents.next(), documents.next()) {
        (Some(file), None) => Ok(file.value),
        (Some(_), Some(second)) => Err(at(&second, "a second document begins; keep one list of rules")),
        (None, _) => bail!("it is empty; for no rules, write `version: {VERSION}` and `rules: []`"),
    }
}

/// The library ends its message with the place, and ours begin with it.
fn located(error: &serde_saphyr::Error) -> String {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let message = PLAIN_WORDS.iter().fold(message, |message, (theirs, ours)| message.replace(theirs, ours));
    match (error.location(), message.rsplit_once(" at line ")) {
        (Some(place), Some((cause, _))) => format!("line {}: {cause}", place.line()),
        (Some(place), None) => format!("line {}: {message}", place.line()),
        (None, _) => message,
    }
}

fn rule(entry: &RuleEntry, position: usize) -> Result<Rule> {
    let counts = |word: &str| one_of(word, IdleCounts::ALL, IdleCounts::LABELS);
    let abandoned = |word: &str| one_of(word, Abandoned::ALL, Abandoned::LABELS);
    Ok(Rule {
        name: value("name", &entry.name, name)?.unwrap_or_else(|| position.to_string()),
        selector: Selector {
            namespaces: list("namespaces", &entry.namespaces, |word| pattern(word, "-"))?,
            pods: list("pods", &entry.pods, |word| pattern(word, "-."))?,
            kinds: list("kinds", &entry.kinds, str::parse::<Kind>)?,
            tty: entry.tty,
        },
        idle_timeout: value("idleTimeout", &entry.idle_timeout, duration::parse)?,
        idle_counts: value("idleCounts", &entry.idle_counts, counts)?.unwrap_or_default(),
        stall_timeout: value("stallTimeout", &entry.stall_timeout, duration::parse)?,
        max_age: value("maxAge", &entry.max_age, duration::parse)?,
        abandoned: value("abandoned", &entry.abandoned, abandoned)?.unwrap_or_default(),
    })
}

fn value<T>(key: &str, word: &Option<Word>, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    word.as_ref().map(|word| parsed(key, word, parse)).transpose()
}

fn list<T>(key: &str, list: &Option<List>, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>> {
    match list {
        Some(list) if list.value.is_empty() => {
            Err(at(list, format!("{key}: the list is empty; leave the key out to match all")))
        }
        Some(list) => list.value.iter().map(|word| parsed(key, word, &parse)).collect(),
        None => Ok(Vec::new()),
    }
}

fn parsed<T>(key: &str, word: &Word, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
    let shown = text::printable(&word.value);
    parse(word.value.trim()).map_err(|why| at(word, format!("{key}: \"{shown}\": {why}")))
}

fn at<T>(place: &Spanned<T>, why: impl Display) -> anyhow::Error {
    anyhow!("line {}: {why}", place.referenced.line())
}

/// It is shown on users' terminals, and must not pass for a position.
fn name(word: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if word.starts_with(|c: char| c.is_ascii_alphabetic())
        && word.chars().all(allowed)
        && word.len() <= MAX_NAME
    {
        return Ok(word.into());
    }
    Err(format!("begin with a letter, and use up to {MAX_NAME} letters, digits, '-', '_' and '.'"))
}

/// `punctuation` is what such a name may hold besides letters and digits.
fn pattern(word: &str, punctuation: &str) -> Result<Pattern, String> {
    const HINT: &str = "write a name, with *, ? or [a-z] as in a shell";
    let allowed =
        |c: &char| matches!(c, 'a'..='z' | '0'..='9' | '*' | '?' | '[' | ']') || punctuation.contains(*c);
    match word.replace("[!", "[").chars().find(|c| !allowed(c)) {
        _ if word.is_empty() => Err(format!("it is empty; {HINT}")),
        Some(stranger) => Err(format!("no such name can hold {stranger:?}; {HINT}")),
        None if word.matches('[').count() != word.matches(']').count() => {
            Err(format!("its brackets do not pair; {HINT}"))
        }
        None => Pattern::new(word).map_err(|error| format!("{}; {HINT}", error.msg)),
    }
}

fn one_of<T: Copy>(word: &str, all: &[T], labels: &[&str]) -> Result<T, String> {
    let position = labels.iter().position(|label| *label == word);
    position.map(|index| all[index]).ok_or_else(|| format!("write {}", labels.join(" or ")))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const FILE: &str = "version: 1\nrules:\n  - namespaces: [prod-*]\n    idleTimeout: 15m\n    maxAge: 0\n";

    fn complaint(text: &str) -> String {
        rules(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn names_the_line_and_the_cause() {
        for (line, cause) in [
            ("idelTimeout: 1m", "idelTimeout"),
            ("idleTimeout: 1m", "idleTimeout"),
            ("idleCounts: output", "any or input"),
            ("abandoned: hangup", "keep or hangUp"),
            ("abandoned:", ""),
            ("pods: []", "empty"),
            ("pods:", "a list"),
            ("pods: web", "a list"),
            ("pods: ['web-[0']", "brackets"),
            ("pods: [*-web]", "quotes"),
            ("pods: [Web]", "'W'"),
            ("pods: ['a|b']", "'|'"),
            ("kinds: [logs]", "exec, attach or portforward"),
            ("tty: sometimes", ""),
            ("tty:", ""),
            ("name: \"a\\e[2J\"", "\\u{1b}"),
        ] {
            let complaint = complaint(&format!("{FILE}    {line}\n"));
            assert!(complaint.starts_with("line 6: ") && complaint.contains(cause), "{line}: {complaint}");
        }
        for (from, to, start) in [
            ("15m", "15", "line 4: idleTimeout: \"15\": a unit is missing"),
            ("15m", "1d", "line 4: idleTimeout"),
            ("prod-*", "prod-.*", "line 3: namespaces"),
            ("version: 1", "version: 2", "line 1: this hangup reads version 1"),
            ("rules", "rule", "line 2: "),
            ("0\n", "0\n  -\n  - tty: true", "line "),
            ("0\n", "0\n---\nversion: 1", "line 7: a second document"),
            ("0\n", "0\n  - {name: a, tty: true}\n  - {name: a, tty: false}", "line 7: an earlier rule"),
            (FILE, "# nothing yet\n", "it is empty"),
        ] {
            let complaint = complaint(&FILE.replace(from, to));
            assert!(complaint.starts_with(start), "{to}: {complaint}");
        }
    }

    #[test]
    fn a_check_refuses_what_the_chart_would_and_serve_still_reads_it() {
        for (line, cause) in [
            ("pods: [123]", "quotes around"),
            ("pods: [web, no]", "quotes around"),
            ("name: on", "quotes around"),
            ("tty: 'true'", "without quotes"),
            ("pods: ['web ']", "space"),
            ("pods: ['**']", "in place of"),
        ] {
            let text = format!("{FILE}    {line}\n");
            let complaint = checked_rules(text.as_bytes()).unwrap_err().to_string();
            assert!(complaint.starts_with("line 3: ") && complaint.contains(cause), "{line}: {complaint}");
            assert!(rules(text.as_bytes()).is_ok(), "{line}");
        }
    }

    #[test]
    fn a_check_finds_the_rules_among_the_charts_values() {
        let values = format!("hangUp: true\npolicy:\n  {}", FILE.replace('\n', "\n  "));
        for text in [values.clone(), values.replace("  version: 1\n", ""), format!("\u{feff}{values}")] {
            assert_eq!(checked_rules(text.as_bytes()).unwrap(), rules(FILE.as_bytes()).unwrap(), "{text}");
            assert!(rules(text.as_bytes()).is_err());
        }
        for (from, to, start) in [
            ("15m", "15", "line 6: idleTimeout"),
            ("rules", "rule", "line 4: "),
            ("policy", "polcy", "it has neither"),
            ("  rules", "\trules", "line 3: while scanning"),
        ] {
            let complaint = checked_rules(values.replace(from, to).as_bytes()).unwrap_err().to_string();
            assert!(complaint.starts_with(start), "{to}: {complaint}");
        }
    }

    #[test]
    fn reads_a_file_however_it_was_saved() {
        let clean = rules(FILE.as_bytes()).unwrap();
        assert_eq!(
            (clean[0].idle_timeout, clean[0].max_age),
            (Some(Duration::from_secs(900)), Some(Duration::ZERO))
        );
        let json =
            r#"{"version": 1, "rules": [{"namespaces": ["prod-*"], "idleTimeout": "15m", "maxAge": 0}]}"#;
        for text in
            [FILE.replace('\n', "\r\n"), format!("\u{feff}{FILE}"), format!("---\n{FILE}---\n"), json.into()]
        {
            assert_eq!(rules(text.as_bytes()).unwrap(), clean, "{text:?}");
        }
        assert_eq!(rules(b"version: 1\nrules:\n").unwrap(), []);
    }
}
