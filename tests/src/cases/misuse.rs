//! Misuses of the safe API, which must not compile. In `tests/misuse`, each rejected line ends in a
//! comment with part of its error. Unlike whole snapshots, those do not change with the compiler.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;

use super::{Finish, program, source_root, test_case_if};

const MARK: &str = " // error: ";

pub fn cases() -> Vec<Trial> {
    let needs_library = || {
        let is_built = program("libsymheap.rlib").exists();
        is_built.then_some(()).ok_or("skipped: needs the library, which `cargo xtask test` builds")
    };
    vec![test_case_if("misuse::does_not_compile", needs_library, does_not_compile)]
}

fn does_not_compile() {
    let (library, output) = (program("libsymheap.rlib"), tempfile::tempdir().expect("a folder"));
    for file in fs::read_dir(source_root().join("tests/misuse")).expect("it is a folder").flatten()
    {
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "--emit=metadata", "--error-format=short", "-Awarnings"]);
        rustc.arg(format!("--extern=symheap={}", library.display()));
        rustc.arg(format!("-Ldependency={}", library.with_file_name("deps").display()));
        let mut outcome = rustc.arg("--out-dir").arg(output.path()).arg(file.path()).finish();
        outcome = outcome.ended_with(1);
        for (number, line) in (1..).zip(fs::read_to_string(file.path()).expect("text").lines()) {
            let place = format!("{}:{number}:", file.file_name().display());
            outcome = match line.split_once(MARK) {
                Some((_, words)) => outcome.said(&[&place, words]),
                None => outcome.said_times(0, &place),
            };
        }
        outcome.said(&[&file.file_name().to_string_lossy(), "error"]);
    }
}
