//! The README and the manual: every code block is compiled or run, and every link resolves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use super::c::{oshrun, tool, with_device};
use super::{Finish, needs_prefix, source_root, test_case_if};

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("manual::code", || needs_manual().and_then(|()| needs_prefix()), code),
        test_case_if("manual::links", needs_manual, links),
    ]
}

fn needs_manual() -> Result<(), &'static str> {
    source_root().join("docs").exists().then_some(()).ok_or("skipped: needs the repository")
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).expect("it is a folder").flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn pages() -> Vec<PathBuf> {
    let mut pages = files_under(&source_root().join("docs"));
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.extend(
        ["README.md", "CONTRIBUTING.md", "SECURITY.md"].map(|name| source_root().join(name)),
    );
    pages
}

/// The text of a page without its code blocks.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

fn code() {
    // A block that equals an example is covered by that example's test.
    let examples = files_under(&source_root().join("examples"));
    let examples: Vec<_> = examples.iter().flat_map(fs::read_to_string).collect();
    let library = read(&source_root().join("crates/symheap/src/lib.rs"));
    for page in pages() {
        let name = page.file_name().expect("it is a file").display().to_string();
        for block in read(&page).split("```").skip(1).step_by(2) {
            let (language, code) = block.split_once('\n').expect("a block has lines");
            match language {
                "text" => {}
                "sh" => _ = Command::new("sh").args(["-nc", code]).finish().succeeded(),
                "c" => run_c(code),
                _ if examples.iter().any(|example| example == code) => {}
                "rust" | "rust,no_run" if library.contains(&format!("docs/{name}")) => {}
                _ => panic!("in {name} this is no example and no documentation test:\n{code}"),
            }
        }
    }
}

/// Compiles and runs a C program, which checks its own results.
fn run_c(code: &str) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    fs::write(folder.path().join("main.c"), code).expect("the file is written");
    tool("oshcc").args(["-Wall", "-Werror", "main.c"]).current_dir(&folder).finish().succeeded();
    with_device(oshrun(4).arg(folder.path().join("a.out"))).finish().succeeded();
}

fn links() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
        Some(title.replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-', ""))
    };
    for page in pages() {
        let text = prose(&page);
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.starts_with("https://")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || prose(&file).lines().filter_map(anchor).any(|own| own == heading);
            assert!(
                file.exists() && (heading.is_empty() || has_heading()),
                "{} links to {target}, which is not there",
                page.display()
            );
        }
    }
}
