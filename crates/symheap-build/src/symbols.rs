//! Finding which items of a module a kernel needs, by the names in their text.

use std::collections::BTreeSet;

/// The runs of `text` that could be a name, with the punctuation that a name may hold.
pub fn words<'a>(text: &'a str, punctuation: &'static str) -> impl Iterator<Item = &'a str> {
    text.split(|c: char| !c.is_alphanumeric() && !punctuation.contains(c))
        .filter(|word| !word.is_empty())
}

/// `start` and all names that it leads to, where `next` gives those that one name uses.
pub fn reachable<'a>(start: &'a str, next: impl Fn(&'a str) -> Vec<&'a str>) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(name) = pending.pop() {
        if found.insert(name) {
            pending.extend(next(name));
        }
    }
    found
}
