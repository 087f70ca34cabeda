//! Extracts one kernel's functions from a module of LLVM IR, for people to read.

use std::collections::HashMap;

use crate::symbols::{reachable, words};

/// The text of each function, by name.
pub struct Module<'a>(HashMap<&'a str, &'a str>);

fn names(text: &str) -> impl Iterator<Item = &str> {
    words(text, "_$.@\"").filter_map(|word| word.strip_prefix('@'))
}

impl<'a> Module<'a> {
    pub fn parse(text: &'a str) -> Self {
        let functions = text.match_indices("\ndefine ").filter_map(|(start, _)| {
            let function = &text[start..start + text[start..].find("\n}\n")? + 3];
            Some((names(function).next()?, function))
        });
        Self(functions.collect())
    }

    /// The kernel's function, then those that it calls.
    pub fn extract(&self, kernel: &'a str) -> String {
        let used =
            reachable(kernel, |name| self.0.get(name).map_or(vec![], |text| names(text).collect()));
        let callees = used.into_iter().filter(|name| *name != kernel);
        [kernel].into_iter().chain(callees).filter_map(|name| self.0.get(name).copied()).collect()
    }
}
