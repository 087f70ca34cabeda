//! `oshcc` and `oshc++`: wrappers that add the include and link flags of their own installation.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

/// The folder in which this command is installed.
pub fn prefix() -> Result<std::path::PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("the program is not in a bin folder")?.into())
}

/// Executes the compiler that the environment `variable` names, or else `default`. With Open MPI's
/// `--showme` or MPICH's `-show`, it prints the command line instead.
pub fn main(variable: &str, default: &str, args: Vec<OsString>) -> Result<u8> {
    let prefix = prefix()?;
    let [include, mpp, lib] = ["include", "include/mpp", "lib"].map(|name| prefix.join(name));
    // Compilers ignore `-I` of a system folder such as /usr/local/include, but not of `mpp` inside it.
    let compile: Vec<OsString> = vec!["-I".into(), mpp.into(), "-I".into(), include.into()];
    let mut link: Vec<OsString> = vec!["-L".into(), lib.clone().into()];
    link.extend(["-Xlinker".into(), "-rpath".into(), "-Xlinker".into(), lib.into()]);
    // Open MPI's wrappers add the last two, and programs have come to rely on that.
    link.extend(["-lsymheap", "-lm", "-pthread"].map(OsString::from));
    let compiler =
        env::var(variable).ok().filter(|name| !name.trim().is_empty()).unwrap_or(default.into());

    let is_query = |arg: &OsString| {
        arg.to_str()
            .is_some_and(|arg| arg.trim_start_matches('-').starts_with("showme") || arg == "-show")
    };
    let (queries, args): (Vec<_>, Vec<_>) = args.into_iter().partition(is_query);
    let early_stops = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only"];
    let stops_early = args.iter().any(|arg| early_stops.iter().any(|flag| arg == flag));
    // With nothing to link, as in `oshcc -v`, naming the library would make the compiler try to link.
    let has_input = !queries.is_empty()
        || args.iter().any(|arg| arg == "-" || !arg.as_encoded_bytes().starts_with(b"-"));
    // Our headers come first, since the folder that has `mpi.h` may have Open MPI's `shmem.h` too.
    let words = compiler.split_whitespace().map(OsString::from);
    let mut line: Vec<_> = words.chain(compile.clone()).chain(args).collect();
    line.extend(link.iter().filter(|_| has_input && !stops_early).cloned());

    let Some(query) = queries.first().map(|query| query.to_string_lossy()) else {
        let cause = Command::new(&line[0]).args(&line[1..]).exec();
        return Err(cause).with_context(|| {
            format!("cannot run `{compiler}`; {variable} names another compiler")
        });
    };
    let shown = match query.split_once(':') {
        Some((_, "compile")) => compile,
        Some((_, "link")) => link,
        _ => line,
    };
    println!("{}", shown.join(" ".as_ref()).display());
    Ok(0)
}
