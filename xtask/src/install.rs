//! Installs the commands, the C library and its headers into a relocatable folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

const SONAME: &str = "libsymheap.so.0";

/// The packages that the installed libraries and programs are built from.
pub const PACKAGES: [&str; 3] = ["-psymheap-cli", "-psymheap-c", "-psymheap-bindings"];

/// Installs what cargo has put in `built`.
pub fn install(sh: &Shell, built: &Path, prefix: &Path) -> Result<()> {
    let (work, lib) = (sh.create_temp_dir()?, prefix.join("lib"));
    let (work, core, cc) =
        (work.path(), built.join("libsymheap_c.a"), sh.var("CC").unwrap_or("cc".into()));
    let cc: Vec<_> = cc.split_whitespace().collect();
    let (cc, flags) = (cc[0], &cc[1..]);
    cmd!(sh, "{built}/symheap-bindings {prefix} {work}").quiet().run()?;
    let options = [
        "-std=gnu99",
        "-O2",
        "-fPIC",
        "-Wall",
        "-Wno-unused-variable",
        "-Werror=implicit-function-declaration",
    ];
    let objects = ["shmem", "nvshmem"].map(|name| work.join(name).with_extension("o"));
    let start = |object: &PathBuf| {
        let source = object.with_extension("c");
        Command::from(cmd!(
            sh,
            "{cc} {flags...} {options...} -I{prefix}/include -c {source} -o {object}"
        ))
        .spawn()
    };
    for compiler in objects.each_ref().map(start) {
        ensure!(compiler?.wait()?.success(), "{cc} could not compile the library's functions");
    }
    let objects = &objects;

    // Cargo cannot export C's functions, or weak ones, from a shared library. Exit handlers and
    // threads of ours outlive a `dlclose`. Only Python refers to `symheap_core`.
    let link = format!(
        "-Wl,-soname,{SONAME},--version-script=xtask/install/exports.map,--gc-sections,-z,nodelete,-z,defs,-u,symheap_core,-S"
    );
    cmd!(
        sh,
        "{cc} {flags...} -shared {link} {objects...} {core} -lm -ldl -pthread -o {work}/{SONAME}"
    )
    .quiet()
    .run()?;
    cmd!(sh, "objcopy --strip-debug -R .llvmbc -R .llvmcmd {core} {work}/libsymheap.a")
        .quiet()
        .ignore_stderr()
        .run()?;
    cmd!(sh, "ar rs {work}/libsymheap.a {objects...}").quiet().run()?;

    // `install` replaces a file that a running job has mapped, where a copy would overwrite it.
    cmd!(sh, "install -D -t {lib} {work}/{SONAME}").quiet().run()?;
    cmd!(sh, "install -m644 -t {lib} {work}/libsymheap.a").quiet().run()?;
    cmd!(sh, "install -D -t {prefix}/bin {built}/symheap").quiet().run()?;
    let links = ["oshrun", "oshcc", "oshc++", "oshcxx", "oshCC", "oshinfo"]
        .map(|name| ("symheap", format!("bin/{name}")));
    // A build that links NVSHMEM's libraries gets ours, and an empty archive for the device code.
    // We do not take the versioned name, or a process that loads NVSHMEM, as PyTorch does, would
    // get ours.
    let libraries =
        ["libsymheap.so", "libnvshmem_host.so", "libnvshmem.so", "liboshmem.so", "libsma.so"];
    let archives = ["libnvshmem.a", "liboshmem.a", "libsma.a"].map(|name| ("libsymheap.a", name));
    let libraries = libraries.map(|name| (SONAME, name)).into_iter().chain(archives);
    // nvlink refuses an archive with no member.
    cmd!(sh, "{cc} {flags...} -c -xc /dev/null -o {work}/empty.o").quiet().run()?;
    cmd!(sh, "ar rcs {lib}/libnvshmem_device.a {work}/empty.o").quiet().run()?;
    for (target, link) in
        links.into_iter().chain(libraries.map(|(target, name)| (target, format!("lib/{name}"))))
    {
        cmd!(sh, "ln -sfn {target} {prefix}/{link}").quiet().run()?;
    }
    cmd!(sh, "{built}/symheap manual-pages {prefix}/share/man/man1").quiet().run()?;
    let described = [
        ("pkgconfig", "symheap.pc"),
        ("cmake/symheap", "symheapConfig.cmake"),
        ("cmake/symheap", "symheapConfigVersion.cmake"),
        ("cmake/nvshmem", "NVSHMEMConfig.cmake"),
        ("cmake/nvshmem", "NVSHMEMConfigVersion.cmake"),
    ];
    for (folder, file) in described {
        let text = sh
            .read_file(format!("xtask/install/{file}"))?
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        sh.write_file(lib.join(folder).join(file), text)?;
    }
    Ok(())
}
