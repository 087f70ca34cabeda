//! Building the command, the C library and its headers into a folder that can be moved.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

const SONAME: &str = "libsymheap.so.0";

/// What the installed libraries and programs are built from.
pub const PACKAGES: [&str; 3] = ["-psymheap-cli", "-psymheap-c", "-psymheap-bindings"];

/// Installs what cargo has put in `built`.
pub fn install(sh: &Shell, built: &Path, prefix: &Path) -> Result<()> {
    let (work, lib) = (sh.create_temp_dir()?, prefix.join("lib"));
    let (work, core, cc) =
        (work.path(), built.join("libsymheap_c.a"), sh.var("CC").unwrap_or("cc".into()));
    let cc: Vec<_> = cc.split_whitespace().collect();
    let (cc, flags) = (cc[0], &cc[1..]);
    cmd!(sh, "{built}/symheap-bindings {prefix}/include {work}/functions.c").quiet().run()?;
    let options = [
        "-std=gnu99",
        "-O2",
        "-fPIC",
        "-Wall",
        "-Wno-unused-variable",
        "-Werror=implicit-function-declaration",
    ];
    cmd!(sh, "{cc} {flags...} {options...} -I{prefix}/include -c {work}/functions.c -o {work}/functions.o").quiet().run()?;

    // Cargo cannot export C's functions, or weak ones, from a shared library. Exit handlers and
    // threads of ours outlive a `dlclose`.
    let link = format!(
        "-Wl,-soname,{SONAME},--version-script=xtask/install/exports.map,--gc-sections,-z,nodelete,-z,defs,-S"
    );
    cmd!(sh, "{cc} {flags...} -shared {link} {work}/functions.o {core} -lm -ldl -pthread -o {work}/{SONAME}").quiet().run()?;
    cmd!(sh, "objcopy --strip-debug -R .llvmbc -R .llvmcmd {core} {work}/libsymheap.a")
        .quiet()
        .ignore_stderr()
        .run()?;
    cmd!(sh, "ar rs {work}/libsymheap.a {work}/functions.o").quiet().run()?;

    // `install` replaces a file that a running job has mapped, where a copy would overwrite it.
    cmd!(sh, "install -D -t {lib} {work}/{SONAME}").quiet().run()?;
    cmd!(sh, "install -m644 -t {lib} {work}/libsymheap.a").quiet().run()?;
    cmd!(sh, "install -D -t {prefix}/bin {built}/symheap").quiet().run()?;
    let links =
        ["oshrun", "oshcc", "oshc++", "oshcxx"].map(|name| ("symheap", format!("bin/{name}")));
    for (target, link) in links.into_iter().chain([(SONAME, "lib/libsymheap.so".into())]) {
        cmd!(sh, "ln -sfn {target} {prefix}/{link}").quiet().run()?;
    }
    let described = [
        ("pkgconfig", "symheap.pc"),
        ("cmake/symheap", "symheapConfig.cmake"),
        ("cmake/symheap", "symheapConfigVersion.cmake"),
    ];
    for (folder, file) in described {
        let text = sh
            .read_file(format!("xtask/install/{file}"))?
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        sh.write_file(lib.join(folder).join(file), text)?;
    }
    Ok(())
}
