//! Holds the hand-written bindings of libfabric, PMIx and the CUDA driver to the real headers.
//!
//! Each test reads a binding's Rust source, translates its declarations to C++, and compiles static
//! assertions that they match the header's: constants, sizes, offsets and function signatures. A
//! declaration with no counterpart fails the test, so a new one cannot be forgotten. A test whose
//! header or compiler is missing is reported as ignored, with the reason.

mod bindings;
mod translate;

use std::io::Write;
use std::process::{Command, ExitCode, Stdio};

use bindings::Binding;
use libtest_mimic::{Arguments, Failed, Trial};

/// Compiles `code` after the binding's headers. An error has the compiler's output.
fn compile(binding: &Binding, code: &str) -> Result<(), String> {
    let compiler = std::env::var("CXX").unwrap_or("c++".into());
    let mut child = Command::new(&compiler)
        .args(["-std=c++17", "-fsyntax-only", "-w", "-x", "c++", "-"])
        .args((binding.flags)())
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run {compiler}: {error}"))?;
    let includes = binding.headers.iter().map(|header| format!("#include <{header}>\n"));
    let (text, mut stdin) = (includes.collect::<String>() + code, child.stdin.take().unwrap());
    // The compiler may fill its output pipe, or stop, before it has read everything.
    std::thread::spawn(move || stdin.write_all(text.as_bytes()));
    let output = child.wait_with_output().map_err(|error| error.to_string())?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

fn source(binding: &Binding) -> Result<String, Failed> {
    let read = |file| std::fs::read_to_string(format!("{}/src/{file}", env!("CARGO_MANIFEST_DIR")));
    let parts = binding.files.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    // Inner attributes and module comments are allowed only at the start of a file.
    let lines = parts.iter().flat_map(|part| part.lines());
    Ok(lines
        .filter(|line| !line.starts_with("//!") && !line.starts_with("#!"))
        .collect::<Vec<_>>()
        .join("\n"))
}

fn matches_headers(binding: &Binding) -> Result<(), Failed> {
    Ok(compile(binding, &translate::assertions(binding, &source(binding)?)?)?)
}

/// Plants mistakes in the source, each of which the assertions must find.
fn finds_mistakes(binding: &Binding) -> Result<(), Failed> {
    let source = source(binding)?;
    for (right, wrong) in binding.mistakes {
        if !source.contains(right) {
            return Err(format!("the source no longer has `{right}`").into());
        }
        let code = translate::assertions(binding, &source.replacen(right, wrong, 1))?;
        if !compile(binding, &code).is_err_and(|output| output.contains(translate::MISMATCH)) {
            return Err(format!("`{wrong}` in place of `{right}` was not found").into());
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for binding in bindings::ALL {
        let missing = compile(binding, "").err();
        let reason = format!("skipped: needs a C++ compiler and {}", binding.headers[0]);
        let tests = [
            ("matches_headers", matches_headers as fn(&_) -> _),
            ("finds_mistakes", finds_mistakes),
        ];
        for (name, test) in tests {
            let trial = Trial::test(format!("{}::{name}", binding.name), move || test(binding));
            trials.push(match missing {
                Some(_) => trial.with_kind(&reason).with_ignored_flag(true),
                None => trial,
            });
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
