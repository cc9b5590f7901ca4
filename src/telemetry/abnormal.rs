//! Counts abnormal ends by namespace, in a bounded number of series.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::catalog;
use crate::model::lock;

const MAX_NAMESPACES: usize = 100;
/// No namespace can have this name.
const OTHERS: &str = "_other";

/// A series lasts as long as the process, and so does its namespace's name.
static NAMED: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

pub fn count(namespace: &str, cause: &'static str) {
    let namespace = label(&mut lock(&NAMED), namespace);
    catalog::ABNORMAL_ENDS.counter([namespace, cause]).increment(1);
}

fn label(named: &mut BTreeSet<&'static str>, namespace: &str) -> &'static str {
    if named.len() < MAX_NAMESPACES && !namespace.is_empty() && !named.contains(namespace) {
        named.insert(namespace.to_owned().leak());
    }
    named.get(namespace).copied().unwrap_or(OTHERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_namespaces_share_one_label_and_early_ones_keep_theirs() {
        let mut named = BTreeSet::new();
        let labels = BTreeSet::from_iter((0..1000).map(|index| label(&mut named, &format!("ns-{index}"))));
        assert_eq!(labels.len(), MAX_NAMESPACES + 1);
        assert_eq!(["ns-0", "ns-999"].map(|name| label(&mut named, name)), ["ns-0", OTHERS]);
    }
}
