//! Finding which items of a module a kernel needs, by the names in their text.

use std::collections::BTreeSet;

/// Splits `text` into possible names, which may contain the given `punctuation`.
pub fn words<'a>(text: &'a str, punctuation: &'static str) -> impl Iterator<Item = &'a str> {
    text.split(|c: char| !c.is_alphanumeric() && !punctuation.contains(c))
        .filter(|word| !word.is_empty())
}

/// Returns `start` and all names reachable from it. `next` lists the names that one name uses.
pub fn reachable<'a>(start: &'a str, next: impl Fn(&'a str) -> Vec<&'a str>) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(name) = pending.pop() {
        if found.insert(name) {
            pending.extend(next(name));
        }
    }
    found
}
