//! The README's first program, as a package outside the repository that depends on it.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;

use super::{Finish, program, source_root as root, test_case_if};

fn needs_checkout() -> Result<(), &'static str> {
    std::env::var_os("CARGO")
        .filter(|_| root().join(".git").exists())
        .map(drop)
        .ok_or("skipped: needs cargo and a git checkout")
}

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("outside::docs_are_current", needs_checkout, docs_are_current),
        test_case_if("outside::package", needs_checkout, package),
    ]
}

fn read(file: &str) -> String {
    fs::read_to_string(root().join(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

const RING: [&str; 3] = ["build.rs", "src/kernels.rs", "src/main.rs"];

fn docs_are_current() {
    for variable in symheap_core::base::settings::VARIABLES {
        let row = format!("| `{}` | {} |", variable.names.join("`, `"), variable.help);
        assert!(read("docs/settings.md").contains(&row), "docs/settings.md lacks {row}");
    }
    for words in super::limits::words() {
        assert!(read("docs/settings.md").contains(words), "docs/settings.md lacks {words}");
    }
}

/// Builds the package in a folder whose name has a space. With `SUITE_FRESH`, it depends on the
/// last commit through a git URL, and is built from scratch. Otherwise it shares our lock file and
/// our GPU build of `core`.
fn package() {
    let is_fresh = std::env::var_os("SUITE_FRESH").is_some();
    let folder =
        tempfile::Builder::new().prefix("my solver").tempdir().expect("a temporary folder");
    let dependency = |name| match is_fresh {
        true => format!("{name}.git = \"file://{}\"\n", root().display()),
        false => format!("{name}.path = \"{}/crates/{name}\"\n", root().display()),
    };
    let manifest = format!(
        "[package]\nname = \"outside\"\nedition = \
             \"2024\"\n[dependencies]\n{}[build-dependencies]\n{}",
        dependency("symheap"),
        dependency("symheap-build")
    );
    let write = |file: &str, text: &str| {
        fs::write(folder.path().join(file), text).expect("the file is written")
    };
    fs::create_dir(folder.path().join("src")).expect("the folder is made");
    write("Cargo.toml", &manifest);
    RING.iter().for_each(|file| write(file, &read(&format!("examples/ring/{file}"))));
    let target = if is_fresh {
        folder.path().join("target")
    } else {
        write("Cargo.lock", &read("Cargo.lock"));
        program("symheap").ancestors().nth(2).expect("it is in TARGET/PROFILE").into()
    };
    let cargo = |arguments: &[&str]| {
        Command::new("cargo")
            .args(arguments)
            .current_dir(&folder)
            .env("CARGO_TARGET_DIR", &target)
            // Debug information would only slow the build.
            .env("CARGO_PROFILE_DEV_DEBUG", "0")
            .env("SYMHEAP_DUMP", "ptx")
            .finish()
    };
    let run = || cargo(&["run"]);
    run()
        .succeeded()
        .said(&["PE 0 got [3, 3, 3]"])
        .said(&["st.release.sys"])
        .said_times(0, "warning");

    // The GPU code follows a change to the kernel, and can use a submodule, a crate and a `cfg`.
    let kernel = read("examples/ring/src/kernels.rs");
    write("src/kernels.rs", &kernel.replace("Signal::Set", "Signal::Add"));
    run().succeeded().said(&["PE 0 got [3, 3, 3]"]).said(&["red.release.sys"]);
    // symheap depends on this crate too, and would be compiled again if it had more features.
    let with_libm = "[dependencies]\nlibm = { version = \"0.2\", default-features = false }";
    write("Cargo.toml", &manifest.replace("[dependencies]", with_libm));
    let build = r#"symheap_build::Build::new().file("src/kernels.rs").dependency("libm = '0.2'").cfg("on_gpu").compile()"#;
    write("build.rs", &format!("fn main() {{ {build} }}"));
    fs::create_dir(folder.path().join("src/kernels")).expect("the folder is made");
    write("src/kernels/inner.rs", "pub fn one() -> u64 { libm::cbrt(1.0) as u64 }");
    let extras = "mod inner;\n#[cfg(all(target_arch = \"nvptx64\", \
         not(on_gpu)))]\ncompile_error!(\"no cfg\");";
    write("src/kernels.rs", &(kernel.replace("Set(1)", "Set(inner::one())") + extras));
    run().succeeded().said(&["PE 0 got [3, 3, 3]"]).said(&["st.release.sys"]);
    run().succeeded().said_times(0, "Compiling");

    // An ordinary mistake is reported once, as usual. What only the GPU lacks has its line and a cure.
    let with =
        |line| write("src/kernels.rs", &kernel.replace("let next", &format!("{line}\nlet next")));
    with("let _: u8 = 0.5;");
    run().ended_with(101).said_times(1, "mismatched types").said_times(0, "for the GPU");
    for (line, cure) in [
        ("let _ = std::process::id();", "a kernel has no `std`: use `core`"),
        ("let _ = vec![1];", "a kernel cannot allocate"),
        ("println!();", "import `symheap::device::println`"),
    ] {
        with(line);
        run().ended_with(101).said(&["--> src/kernels.rs:5:"]).said(&["help:", cure]);
    }
    // Checking does not compile for the GPU, which would fail here.
    cargo(&["check"]).succeeded();
    with("let _: u8 = 0.5;");
    let messages = cargo(&["check", "--message-format=json"]).ended_with(101);
    messages.said(&["compiler-message", "E0308", r#""line_start":5"#]);
}
