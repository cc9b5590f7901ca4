//! Finds a rule that no session can ever get. It reports only what is certain.

use std::collections::BTreeSet;

use glob::Pattern;

use super::Rule;
use crate::model::Kind;

/// What a name can hold. The punctuation comes first.
const ALPHABET: &str = "-.abcdefghijklmnopqrstuvwxyz0123456789";
const PUNCTUATION: u64 = 0b11;

/// Every kind of session, with and without a terminal.
const SORTS: [(Kind, bool); 5] = [
    (Kind::Exec, false),
    (Kind::Exec, true),
    (Kind::Attach, false),
    (Kind::Attach, true),
    (Kind::PortForward, false),
];

#[derive(Clone, Copy)]
enum GlobPiece {
    Star,
    /// One character, from a set with a bit for each of [`ALPHABET`].
    OneOf(u64),
}

type Glob = Vec<GlobPiece>;

/// The position of the first such rule, and why.
pub fn first_unreachable(rules: &[Rule]) -> Option<(usize, String)> {
    let globs: Vec<_> =
        rules.iter().map(|it| [&it.selector.namespaces, &it.selector.pods].map(|it| globs(it))).collect();
    rules.iter().enumerate().find_map(|(index, rule)| {
        let [namespaces, pods] = &globs[index];
        if namespaces.is_empty() || pods.is_empty() {
            let key = if pods.is_empty() { "pods" } else { "namespaces" };
            return Some((
                index,
                format!("no name fits its {key}; a name begins and ends with a letter or digit"),
            ));
        }
        let mut hiders = BTreeSet::new();
        for (kind, tty) in SORTS.into_iter().filter(|(kind, tty)| rule.selector.takes(*kind, *tty)) {
            for (namespace, pod) in namespaces.iter().flat_map(|it| pods.iter().map(move |pod| (it, pod))) {
                hiders.insert((0..index).find(|earlier| {
                    let covered = |list: &[Glob], glob| list.iter().any(|wider| covers(wider, glob));
                    let [their_namespaces, their_pods] = &globs[*earlier];
                    rules[*earlier].selector.takes(kind, tty)
                        && covered(their_namespaces, namespace)
                        && covered(their_pods, pod)
                })?);
            }
        }
        let names = Vec::from_iter(hiders.into_iter().map(|earlier| &*rules[earlier].name));
        let why = match names[..] {
            [] => "a port-forward has no terminal".into(),
            [only] => format!("rule {only} takes all its sessions first"),
            _ => format!("rules {} take all its sessions first", names.join(", ")),
        };
        Some((index, why))
    })
}

/// Leaves out the patterns that no name fits.
fn globs(patterns: &[Pattern]) -> Vec<Glob> {
    if patterns.is_empty() {
        return vec![vec![GlobPiece::Star]];
    }
    let holds = |piece: &GlobPiece, wanted: u64| !matches!(piece, GlobPiece::OneOf(set) if set & wanted == 0);
    let fits_a_name = |glob: &Glob| {
        glob.iter().all(|piece| holds(piece, u64::MAX))
            && [glob.first(), glob.last()].into_iter().flatten().all(|piece| holds(piece, !PUNCTUATION))
    };
    patterns.iter().map(|pattern| pieces(pattern.as_str())).filter(fits_a_name).collect()
}

fn pieces(mut text: &str) -> Glob {
    let mut pieces = Vec::new();
    while let Some(first) = text.chars().next() {
        let end =
            if first == '[' { text.find(']').map_or(text.len(), |at| at + 1) } else { first.len_utf8() };
        let piece;
        (piece, text) = text.split_at(end);
        let pattern = Pattern::new(piece).unwrap_or_default();
        let fitting = (0..ALPHABET.len()).filter(|at| pattern.matches(&ALPHABET[*at..=*at]));
        pieces.push(if first == '*' {
            GlobPiece::Star
        } else {
            GlobPiece::OneOf(fitting.map(|at| 1u64 << at).sum())
        });
    }
    pieces
}

/// Whether `wider` fits every name that `glob` fits, piece by piece.
fn covers(wider: &Glob, glob: &Glob) -> bool {
    // For each length of the start of `glob`, whether the pieces of `wider` so far cover it.
    let mut reached = vec![false; glob.len() + 1];
    reached[0] = true;
    for piece in wider {
        let Some(shortest) = reached.iter().position(|it| *it) else { return false };
        match piece {
            GlobPiece::Star => reached[shortest..].fill(true),
            GlobPiece::OneOf(set) => {
                for (at, theirs) in glob.iter().enumerate().rev() {
                    reached[at + 1] =
                        reached[at] && matches!(theirs, GlobPiece::OneOf(some) if some & !set == 0);
                }
                reached[0] = false;
            }
        }
    }
    reached[glob.len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::super::parse;
    use super::*;

    #[test]
    fn names_what_hides_a_rule_and_passes_one_that_is_only_narrowed() {
        for (rules, expected) in [
            ("{maxAge: 1h}, {namespaces: [ci]}", Some((1, "rule 1 takes"))),
            (
                "{name: all, namespaces: [prod-*]}, {namespaces: [prod-eu, 'prod-[a-c]*']}",
                Some((1, "rule all")),
            ),
            ("{tty: true}, {pods: [a]}, {tty: false}, {pods: [b]}", Some((3, "rules 1, 3 take"))),
            (
                "{namespaces: [a]}, {namespaces: [b]}, {namespaces: [b, a], tty: true}",
                Some((2, "rules 1, 2")),
            ),
            ("{kinds: [exec, attach]}, {tty: true}", Some((1, "rule 1 takes"))),
            ("{kinds: [portforward], tty: true}", Some((0, "no terminal"))),
            ("{namespaces: [prod-]}", Some((0, "its namespaces"))),
            ("{pods: ['a[z-a]']}", Some((0, "its pods"))),
            ("{namespaces: [ci]}, {maxAge: 1h}", None),
            ("{namespaces: [prod-*]}, {namespaces: [prod-eu, ci]}", None),
            ("{namespaces: ['a?']}, {namespaces: ['a*']}", None),
            (
                "{namespaces: [a], pods: [x]}, {namespaces: [b], pods: [z]}, {namespaces: [a, b], pods: [x, z]}",
                None,
            ),
            ("{kinds: [exec, attach]}, {tty: false}", None),
        ] {
            let found =
                first_unreachable(&parse::rules(format!("version: 1\nrules: [{rules}]").as_bytes()).unwrap());
            let agrees = match (&found, expected) {
                (Some((at, why)), Some((index, words))) => *at == index && why.contains(words),
                (found, expected) => found.is_none() && expected.is_none(),
            };
            assert!(agrees, "{rules}: {found:?}");
        }
    }

    fn pattern() -> impl Strategy<Value = Pattern> {
        let piece = prop::sample::select(vec!["a", "b", "?", "*", "[ab]", "[!a]"]);
        prop::collection::vec(piece, 1..4).prop_filter_map("**", |pieces| Pattern::new(&pieces.concat()).ok())
    }

    proptest! {
        #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_pattern_that_covers_another_fits_all_its_names(wider in pattern(), other in pattern()) {
            prop_assert!(covers(&pieces(other.as_str()), &pieces(other.as_str())));
            let mut names = vec![String::new()];
            for _ in 0..if covers(&pieces(wider.as_str()), &pieces(other.as_str())) { 4 } else { 0 } {
                names = names.iter().flat_map(|name| ['a', 'b', 'c'].map(|c| format!("{name}{c}"))).collect();
                prop_assert!(names.iter().all(|name| wider.matches(name) || !other.matches(name)));
            }
        }
    }
}
