//! Carries out a build script's plans. `#[kernel]` calls this inside the host's compiler.
//!
//! A build script cannot tell `cargo check` from `cargo build`, and its errors never reach an editor.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::cargo::Plan;
use crate::{PLANS, Result, llvm, ptx};

/// For words in an error of the GPU's compilation alone: what to do about it. The first match counts.
const CURES: [(&[&str], &str); 4] = [
    (&["`println`", "`print`", "`eprintln`", "`dbg`"], "import `symheap::device::println`"),
    (
        &["`Vec`", "`vec`", "`Box`", "`String`", "`format`", "`to_vec`", "`to_string`", "alloc"],
        "a kernel cannot allocate: use an array, `shared!`, or a buffer that the host passes",
    ),
    (&["`std`"], "a kernel has no `std`: use `core` or `symheap::device`"),
    (
        &["E0432", "E0433"],
        "a kernel sees only the modules and crates that `symheap_build::Build` is given in build.rs",
    ),
];

/// What a package's plans have made.
#[derive(Default)]
pub struct Kernels {
    /// Each kernel's PTX and LLVM IR, deflated, by its symbol.
    pub code: HashMap<String, [Vec<u8>; 2]>,
    /// The files whose change outdates the code.
    pub sources: Vec<PathBuf>,
    /// Why the kernels could not be compiled.
    pub error: Option<String>,
}

/// Compiles this package's kernels, if the calling process is a compiler that generates code.
pub fn compile() -> Kernels {
    let plans = env::var_os(PLANS).and_then(|folder| fs::read_dir(folder).ok());
    let mut kernels = Kernels::default();
    for plan in plans.into_iter().flatten().flatten() {
        kernels.sources.push(plan.path());
        if generates_code()
            && let Err(error) = kernels.add(&plan.path())
        {
            kernels.error = Some(with_cures(&error.to_string()));
        }
    }
    kernels
}

fn generates_code() -> bool {
    let links = |word: &str| word.starts_with("--emit=") && word.contains("link");
    env::args_os().any(|argument| match argument.to_string_lossy().strip_prefix('@') {
        Some(file) => fs::read_to_string(file).is_ok_and(|text| text.lines().any(links)),
        None => links(&argument.to_string_lossy()),
    })
}

fn with_cures(errors: &str) -> String {
    let mut text = String::from("symheap could not compile the kernels for the GPU:");
    for line in errors.lines().filter(|line| !line.starts_with("error: could not compile")) {
        text += &format!("\n{line}");
        if let Some((_, cure)) = CURES.iter().find(|it| it.0.iter().any(|it| line.contains(it))) {
            text += &format!("\n    help: {cure}");
        }
    }
    text
}

impl Kernels {
    fn add(&mut self, plan: &Path) -> Result<()> {
        let plan = Plan::read(plan)?;
        let (compiled, folder) = (plan.compile()?, plan.package.join("kernels"));
        let changed = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
        if changed(&folder) <= changed(&plan.package.join("all.ptx")) {
            split(&plan.package, &folder)?;
        }
        for kernel in fs::read_dir(&folder)? {
            let kernel = kernel?;
            let [ptx, ir] = ["ptx", "ll"].map(|name| fs::read(kernel.path().join(name)));
            self.code.insert(kernel.file_name().to_string_lossy().into(), [ptx?, ir?]);
        }
        self.sources.extend(compiled.sources);
        Ok(())
    }
}

/// Replaces `folder` by one that has a folder for each kernel of the compiled `package`.
fn split(package: &Path, folder: &Path) -> Result<()> {
    let [ptx, ir] = ["all.ptx", "all.ll"].map(|name| fs::read_to_string(package.join(name)));
    let (ptx, ir, unfinished) = (ptx?, ir?, folder.with_extension("new"));
    let (ptx, ir) = (ptx::Module::parse(&ptx), llvm::Module::parse(&ir));
    let _ = [folder, &unfinished].map(fs::remove_dir_all);
    fs::create_dir(&unfinished)?;
    for symbol in ptx.kernels() {
        fs::create_dir(unfinished.join(symbol))?;
        for (name, text) in [("ptx", ptx.extract(symbol)?), ("ll", ir.extract(symbol))] {
            // Both are embedded in the program, and uncompressed they would be most of its size.
            let packed = miniz_oxide::deflate::compress_to_vec(text.as_bytes(), 3);
            fs::write(unfinished.join(symbol).join(name), packed)?;
        }
    }
    Ok(fs::rename(unfinished, folder)?)
}
