//! No files or folders under `src/` import each other in a circle.
//!
//! The rule holds among the entries of each folder, and a subfolder counts as one entry with all that
//! it holds. A module and its own children may use each other, but a name that the parent only imports
//! counts as coming from where the parent has it. `use` declarations are read; inline tests are not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A path from the crate's root.
type Name = Vec<String>;
/// For each module, what it imports, by the name that it then has there.
type Imports = BTreeMap<Name, Vec<(String, Name)>>;
type Graph = BTreeMap<Name, BTreeSet<Name>>;

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut sources = Vec::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "", &mut sources);
    let graph = graph(&sources);
    assert!(graph[&name("proxy::connection")].contains(&name("proxy::forward")), "imports were not found");
    let circles = circles(&graph);
    assert!(circles.is_empty(), "these import each other:\n{}", circles.join("\n"));
}

#[test]
fn finds_a_circle_however_it_is_spelled() {
    let found = |a: &str, b: &str| {
        let parent = "pub use a::A;\npub use b::inner::B as Renamed;\npub struct Shared;";
        let sources = [("top", parent), ("top::a", a), ("top::b", ""), ("top::b::inner", b)];
        circles(&graph(&sources.map(|(module, text)| (module.to_owned(), text.to_owned()))))
    };
    for a in ["use super::b;", "use super::{\n    Shared,\n    b::{self, inner},\n};", "use super::Renamed;"]
    {
        for b in ["use crate::top::a::A;", "pub(crate) use super::super::A;", "use crate::top::a::*;"] {
            assert_eq!(found(a, b), ["top::a -> top::b -> top::a"], "{a} {b}");
        }
        for b in ["use crate::top::Shared;", "// use crate::top::A;", "mod tests {\n    use crate::top::A;"] {
            assert!(found(a, b).is_empty(), "{a} {b}");
        }
    }
}

fn read_sources(folder: &Path, module: &str, sources: &mut Vec<(String, String)>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let child = match path.file_stem().unwrap().to_str().unwrap() {
            "mod" | "lib" => module.to_owned(),
            stem => format!("{module}::{stem}"),
        };
        if path.is_dir() {
            read_sources(&path, &child, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push((child, fs::read_to_string(&path).unwrap()));
        }
    }
}

/// Which entry of a folder uses which others.
fn graph(sources: &[(String, String)]) -> Graph {
    let imports: Imports =
        sources.iter().map(|(module, text)| (name(module), imports(&name(module), text))).collect();
    let mut graph = Graph::new();
    for (user, used) in &imports {
        for (from, to) in used.iter().filter_map(|(_, path)| siblings(user, path, &imports)) {
            graph.entry(from).or_default().insert(to);
        }
    }
    graph
}

/// The two entries of one folder that hold `user` and `path`, unless one of those holds the other.
fn siblings(user: &Name, path: &Name, imports: &Imports) -> Option<(Name, Name)> {
    let depth = user.iter().zip(path).position(|(a, b)| a != b)?;
    if imports.contains_key(&path[..=depth]) {
        return Some((user[..=depth].to_vec(), path[..=depth].to_vec()));
    }
    let (_, origin) = imports.get(&path[..depth])?.iter().find(|(alias, _)| *alias == path[depth])?;
    (origin != path).then(|| siblings(user, origin, imports))?
}

/// Relies on rustfmt, which starts each declaration on a line of its own.
fn imports(module: &Name, text: &str) -> Vec<(String, Name)> {
    let mut found = Vec::new();
    let mut lines = text.lines().map(str::trim).take_while(|line| *line != "mod tests {");
    while let Some(line) = lines.next() {
        let Some((before, tree)) = line.split_once("use ") else { continue };
        if ["", "pub ", "pub(crate) ", "pub(super) "].contains(&before) {
            let mut tree = tree.to_owned();
            while !tree.contains(';') {
                tree += lines.next().unwrap();
            }
            expand(module, &tree, &mut found);
        }
    }
    found
}

/// Spells out each path of a tree such as `super::{a, b::{self, C as D}};`.
fn expand(module: &Name, tree: &str, found: &mut Vec<(String, Name)>) {
    let mut prefixes = vec![module.clone()];
    for piece in tree.split_inclusive(['{', '}', ',', ';']) {
        let text = piece.trim_end_matches(['{', '}', ',', ';']).trim();
        let (text, alias) = text.split_once(" as ").map_or((text, None), |(text, alias)| (text, Some(alias)));
        let mut path = prefixes.last().unwrap().clone();
        for segment in name(text) {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment),
            }
        }
        if piece.ends_with('{') {
            prefixes.push(path);
        } else if let Some(last) = path.last().filter(|_| !text.is_empty()) {
            found.push((alias.unwrap_or(last).to_owned(), path));
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
}

/// One circle for each import that leads back to where a walk of the graph has come from.
fn circles(graph: &Graph) -> Vec<String> {
    fn walk<'a>(graph: &'a Graph, trail: &[&'a Name], seen: &mut BTreeSet<&'a Name>) -> Vec<String> {
        let (here, before) = trail.split_last().unwrap();
        if let Some(start) = before.iter().position(|earlier| earlier == here) {
            return vec![trail[start..].iter().map(|name| name.join("::")).collect::<Vec<_>>().join(" -> ")];
        }
        let onward = seen.insert(here).then(|| graph.get(*here)).flatten();
        onward.into_iter().flatten().flat_map(|next| walk(graph, &[trail, &[next]].concat(), seen)).collect()
    }
    let mut seen = BTreeSet::new();
    graph.keys().flat_map(|start| walk(graph, &[start], &mut seen)).collect()
}

fn name(text: &str) -> Name {
    text.split("::").filter(|segment| !segment.is_empty()).map(str::to_owned).collect()
}
