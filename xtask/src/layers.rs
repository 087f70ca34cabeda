//! The layer lint: `symheap-core`'s folders use only those below them, and no host crate has a cycle
//! among its top-level modules.
//!
//! A module uses another if it names a path into it, or calls a method that the other adds to `Pe`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

const CORE: &str = "symheap-core";
/// Its source is also compiled for GPUs, as one unit.
const DEVICE: &str = "symheap-device";

/// The core's folders, lowest first. Folders of one layer do not use each other.
const LAYERS: [&[&str]; 11] = [
    &["base"],
    &["job"],
    &["hang"],
    &["bootstrap", "transport"],
    &["team"],
    &["heap"],
    &["gpu"],
    &["pe"],
    &["ops"],
    &["service"],
    &["init"],
];

/// What the source of one top-level module mentions. Each map gives the first file that does.
#[derive(Default)]
struct Module {
    /// The names that it takes from the crate's root.
    root_names: BTreeMap<String, String>,
    /// The methods that it calls on a `Pe`.
    pe_calls: BTreeMap<String, String>,
    /// The methods that it adds to `Pe`.
    pe_methods: BTreeSet<String>,
    /// The names that it declares or re-exports as `pub`.
    exports: BTreeSet<String>,
}

/// For each module, the modules that it uses, with an example of each use.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// The tokens of one level of nesting, as text. A group is empty text, with its contents beside it.
fn split(tokens: TokenStream) -> Vec<(String, Option<(Delimiter, TokenStream)>)> {
    let one = |token| match token {
        TokenTree::Group(group) => (String::new(), Some((group.delimiter(), group.stream()))),
        other => (other.to_string(), None),
    };
    tokens.into_iter().map(one).collect()
}

/// The last name of each path in a `use` tree, which is the name that it brings into scope.
fn imported(tree: TokenStream) -> Vec<String> {
    let tokens = split(tree);
    let last = |path: &[(String, Option<(_, TokenStream)>)]| match path.last() {
        Some((_, Some((_, inner)))) => imported(inner.clone()),
        other => other.map(|(name, _)| name.clone()).into_iter().collect(),
    };
    tokens.split(|(text, _)| text == ",").flat_map(last).collect()
}

/// The trees of the `use` items in `tokens` that follow `prefix`.
fn use_trees(tokens: TokenStream, prefix: &[&str]) -> Vec<TokenStream> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is = |at: usize, word: &str| tokens.get(at).is_some_and(|token| token.to_string() == word);
    let starts =
        (0..tokens.len()).filter(|&at| prefix.iter().zip(at..).all(|(word, at)| is(at, word)));
    let tree = |at: usize| (at + prefix.len()..tokens.len()).take_while(|&at| !is(at, ";"));
    starts.map(|at| tree(at).map(|at| tokens[at].clone()).collect()).collect()
}

impl Module {
    /// Records what `tokens` mention. They are `depth` modules below the crate's root.
    fn scan(&mut self, file: &str, tokens: TokenStream, depth: usize, in_impl_pe: bool) {
        self.exports
            .extend(use_trees(tokens.clone(), &["pub", "use"]).into_iter().flat_map(imported));
        let tokens = split(tokens);
        let texts: Vec<_> = tokens.iter().map(|(text, _)| text.as_str()).collect();
        for (at, (_, group)) in tokens.iter().enumerate() {
            let (before, rest) = texts.split_at(at);
            let supers = rest.chunks(3).take_while(|step| *step == ["super", ":", ":"]).count();
            let after_root = match rest {
                ["crate", ":", ":", ..] => Some(at + 3),
                _ => (supers == depth && !before.ends_with(&["super", ":", ":"]))
                    .then_some(at + 3 * supers),
            };
            let names = match after_root.and_then(|at| tokens.get(at)) {
                Some((_, Some((_, list)))) => {
                    let list = split(list.clone());
                    let paths = list.split(|(text, _)| text == ",");
                    paths.filter_map(|path| Some(path.first()?.0.clone())).collect()
                }
                other => Vec::from_iter(other.map(|(name, _)| name.clone())),
            };
            for name in names {
                self.root_names.entry(name).or_insert_with(|| file.into());
            }
            match *rest {
                ["pub", "struct" | "enum" | "trait" | "type" | "fn", name, ..] => {
                    _ = self.exports.insert(name.into())
                }
                ["fn", name, ..] if in_impl_pe => _ = self.pe_methods.insert(name.into()),
                [receiver, ".", name, "", ..]
                    if receiver == "pe" || receiver == "self" && in_impl_pe =>
                {
                    self.pe_calls.entry(name.into()).or_insert_with(|| file.into());
                }
                _ => {}
            }
            if let Some((delimiter, inner)) = group {
                let is_module = *delimiter == Delimiter::Brace && matches!(before, [.., "mod", _]);
                let is_pe = in_impl_pe || matches!(before, [.., "impl" | "for", "Pe"]);
                self.scan(file, inner.clone(), depth + usize::from(is_module), is_pe);
            }
        }
    }
}

/// The uses among the top-level modules of a crate. `files` are paths below `src`, with their text.
fn graph(files: &[(String, String)]) -> Result<Graph> {
    let (mut modules, mut root) = (BTreeMap::<String, Module>::new(), TokenStream::new());
    for (file, text) in files {
        let tokens = text.parse().map_err(|error| anyhow!("cannot read {file}: {error}"))?;
        let path: Vec<_> =
            file.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
        match path[..] {
            ["lib" | "main"] => root = tokens,
            _ => modules.entry(path[0].into()).or_default().scan(file, tokens, path.len(), false),
        }
    }
    // A name that the root imports from a module stands for that module.
    let mut homes: BTreeMap<_, _> =
        modules.keys().map(|name| (name.clone(), name.clone())).collect();
    for tree in use_trees(root, &["use"]) {
        let path = split(tree.clone()).into_iter().map(|(text, _)| text);
        let first = path.into_iter().find(|text| !["crate", "self", ":"].contains(&text.as_str()));
        let Some((home, module)) = first.and_then(|name| modules.get_key_value(&name)) else {
            continue;
        };
        for name in imported(tree) {
            let names = if name == "*" { module.exports.clone() } else { [name].into() };
            homes.extend(
                names
                    .into_iter()
                    .filter(|name| !modules.contains_key(name))
                    .map(|name| (name, home.clone())),
            );
        }
    }
    let uses = |(own, module): (&String, &Module)| {
        let by_path = module.root_names.iter().filter_map(|(name, file)| {
            Some((homes.get(name)?.clone(), format!("`{name}` in {file}")))
        });
        let by_call = module.pe_calls.iter().filter_map(|(name, file)| {
            let (home, _) = modules.iter().find(|(_, other)| other.pe_methods.contains(name))?;
            Some((home.clone(), format!("`Pe::{name}` in {file}")))
        });
        (own.clone(), by_call.chain(by_path).filter(|(home, _)| home != own).collect())
    };
    Ok(modules.iter().map(uses).collect())
}

/// Every use that breaks the order of [`LAYERS`].
fn upward_uses(graph: &Graph) -> Vec<String> {
    let layer = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    let mut found = Vec::new();
    for (from, uses) in graph {
        if layer(from).is_none() {
            found.push(format!("{from} is in no layer"));
        }
        for (to, example) in uses.iter().filter(|(to, _)| layer(to) >= layer(from)) {
            found.push(format!("{from} uses {to}, which is not below it: {example}"));
        }
    }
    found
}

/// Every use that is part of a cycle.
fn cyclic_uses(graph: &Graph) -> Vec<String> {
    let reaches = |from: &String, goal: &String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(graph[module].keys().filter(|&used| seen.insert(used)));
        }
        seen.contains(goal)
    };
    let uses = graph.iter().flat_map(|(from, uses)| uses.iter().map(move |used| (from, used)));
    uses.filter(|(from, (to, _))| reaches(to, from))
        .map(|(from, (to, example))| format!("{from} uses {to}, in a cycle: {example}"))
        .collect()
}

fn read_sources(root: &Path, folder: &Path, files: &mut Vec<(String, String)>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            read_sources(root, &path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files
                .push((path.strip_prefix(root)?.display().to_string(), fs::read_to_string(&path)?));
        }
    }
    Ok(())
}

/// Checks all host crates of the repository at `root`.
pub fn check(root: &Path) -> Result<()> {
    let mut report = String::new();
    let crates = fs::read_dir(root.join("crates"))?.map(|entry| Ok(entry?.path()));
    for folder in crates.chain([Ok(root.join("python"))]).collect::<Result<BTreeSet<_>>>()? {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        if name == DEVICE {
            continue;
        }
        let (source, mut files) = (folder.join("src"), Vec::new());
        read_sources(&source, &source, &mut files)?;
        files.sort();
        let find = if name == CORE { upward_uses } else { cyclic_uses };
        report.extend(find(&graph(&files)?).iter().map(|found| format!("\n  {name}: {found}")));
    }
    ensure!(report.is_empty(), "modules break the layering:{report}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph_of(files: &[(&str, &str)]) -> Graph {
        graph(&Vec::from_iter(files.iter().map(|&(file, text)| (file.into(), text.into()))))
            .unwrap()
    }

    #[test]
    fn a_cycle_is_found_by_any_spelling() {
        for back in [
            "use crate::{Other, a::{X, Y}};",
            "fn f() { super::super::a::g() }",
            "use crate::Named;",
            "fn f() -> crate::Starred {}",
        ] {
            let graph = graph_of(&[
                ("lib.rs", "pub use a::{inner::Named}; pub use a::*;"),
                ("a/mod.rs", "use super::b; pub struct Starred;"),
                ("b/c.rs", back),
            ]);
            assert_eq!(cyclic_uses(&graph).len(), 2, "{back}");
        }
    }

    #[test]
    fn comments_strings_and_inner_modules_are_no_uses() {
        let b = "/// [`crate::a`]\nconst S: &str = \"crate::a\"; mod tests { use super::a; }";
        assert!(cyclic_uses(&graph_of(&[("a.rs", "use crate::b;"), ("b.rs", b)])).is_empty());
    }

    #[test]
    fn layers_cover_imports_and_methods_of_pe() {
        let found = upward_uses(&graph_of(&[
            ("bootstrap/mod.rs", "use crate::transport::Net;"),
            ("transport/mod.rs", ""),
            ("pe/mod.rs", "use crate::bootstrap; impl Pe { fn f(&self) { self.quiet() } }"),
            ("ops/mod.rs", "impl Pe { fn quiet(&self) { self.f() } }"),
        ]));
        assert_eq!(found.len(), 2, "{found:?}");
        assert!(found[0].contains("bootstrap uses transport") && found[1].contains("`Pe::quiet`"));
    }
}
