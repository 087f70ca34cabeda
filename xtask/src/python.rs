//! The Python package: its wheel, its linters and its tests.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::target_dir;

const REQUIREMENTS: &str = "tests/python/requirements.txt";

/// Creates a virtual environment with the tests' requirements, and returns its interpreter.
pub fn environment(sh: &Shell) -> Result<PathBuf> {
    let (folder, _lock) = (target_dir()?.join("tools/python"), crate::setup::lock("python")?);
    let (python, installed) = (folder.join("bin/python"), folder.join("requirements.txt"));
    if sh.read_file(&installed).ok() != Some(sh.read_file(REQUIREMENTS)?) {
        cmd!(sh, "python3 -m venv {folder}")
            .run()
            .context("the tests need Python 3.11 or later")?;
        cmd!(sh, "{python} -m pip install --quiet --no-compile -r {REQUIREMENTS}").run()?;
        sh.copy_file(REQUIREMENTS, installed)?;
    }
    Ok(python)
}

pub fn lint(sh: &Shell) -> Result<()> {
    let python = environment(sh)?;
    cmd!(sh, "{python} -m ruff format --check").run()?;
    cmd!(sh, "{python} -m ruff check").run()?;
    Ok(cmd!(sh, "{python} -m mypy").run()?)
}

/// Builds the wheel in `folder`, from the library that is installed in `prefix`.
pub fn wheel(sh: &Shell, prefix: &Path, folder: &Path) -> Result<PathBuf> {
    let python = environment(sh)?;
    sh.remove_path(folder)?;
    cmd!(
        sh,
        "{python} -m pip wheel --quiet --no-deps -w {folder} --config-settings prefix={prefix} ."
    )
    .run()?;
    sh.read_dir(folder)?.pop().context("pip has built no wheel")
}

/// Installs the wheel, and runs `first` and then the tests whose names contain `filter`. Those that only
/// compile kernels take the processor time that `first` leaves idle.
pub fn test_after(
    sh: &Shell,
    prefix: &Path,
    filter: Option<&str>,
    first: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (python, wheel) = (environment(sh)?, wheel(sh, prefix, &target_dir()?.join("wheel"))?);
    cmd!(sh, "{python} -m pip install --quiet --no-deps --force-reinstall {wheel}").run()?;
    let filter = filter.map_or(String::new(), |words| format!(" and ({words})"));
    let [compiling, others] = ["compile", "not compile"].map(|words| format!("{words}{filter}"));
    let (pytest, log) = (
        ["-m", "pytest", "-rs", "--durations=8", "tests/python"],
        target_dir()?.join("compile.log"),
    );
    let mut idle = Command::from(
        cmd!(sh, "nice -n 19 {python} {pytest...} -k {compiling}").env("SUITE_SECONDS", "3600"),
    );
    let mut idle = idle.stdout(File::create(&log)?).spawn()?;
    let mut rest =
        Command::from(cmd!(sh, "{python} {pytest...} -k {others}").env("SUITE_WHEEL", &wheel));
    let rest = first().and_then(|()| Ok(rest.status()?));
    let compiled = idle.wait()?;
    print!("{}", sh.read_file(log)?);
    // pytest's status is 5 if the filter leaves it no test.
    let statuses = [compiled, rest?].map(|status| status.code());
    ensure!(
        matches!(statuses, [Some(0), Some(0 | 5)] | [Some(5), Some(0)]),
        "the Python tests have failed"
    );
    Ok(())
}
