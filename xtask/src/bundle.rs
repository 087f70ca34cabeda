//! The GPU bundle: a folder of stripped programs, with the script that runs them.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub fn pack(sh: &Shell, built: &Path, bundle: &Path) -> Result<()> {
    let _all = sh.push_env("SUITE_ALL_KERNELS", "1");
    // `--tests` selects the same features as `cargo test`, so that nothing is built twice.
    cmd!(sh, "cargo build --release --bins --lib --tests").run()?;
    let format = "--message-format=json-render-diagnostics";
    let messages = cmd!(sh, "cargo test --release --test suite --no-run {format}").read()?;
    let mut programs =
        messages.split("\"executable\":\"").skip(1).filter_map(|rest| rest.split('"').next());
    let suite =
        programs.find(|path| path.contains("/suite-")).context("cargo did not build the suite")?;

    sh.create_dir(bundle)?;
    let prefix = bundle.join("prefix");
    crate::install::install(sh, built, &prefix)?;
    // The archive is large, and no GPU test needs it.
    cmd!(sh, "find {prefix}/lib -name libsymheap.a -delete -o -lname libsymheap.a -delete")
        .quiet()
        .run()?;
    cmd!(sh, "strip {prefix}/bin/symheap {prefix}/lib/libsymheap.so.0").quiet().run()?;
    cmd!(sh, "ln -sfn prefix/bin/symheap {bundle}/symheap").quiet().run()?;
    let source = sh.create_dir(bundle.join("source"))?;
    let parts =
        "tests/c tests/cuda tests/python examples/cuda examples/python docs/python.md bench"
            .split(' ');
    cmd!(sh, "cp -r --parents {parts...} {source}").quiet().run()?;
    crate::python::wheel(sh, &prefix, &bundle.join("wheel"))?;
    let others = ["host-tests", "ring", "bfs", "heat", "moe", "planted", "libstand_in_driver.so"]
        .map(|name| (name, built.join(name)));
    for (name, program) in others.into_iter().chain([("suite", suite.into())]) {
        cmd!(sh, "strip -o {bundle}/{name} {program}").quiet().run()?;
    }
    sh.copy_file("xtask/bundle/run", bundle)?;
    println!("copy {} to the GPU machine, and there: ./run", bundle.display());
    Ok(())
}
