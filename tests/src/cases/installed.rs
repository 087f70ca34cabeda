//! The installed folder: `oshrun`, the compilers, the headers, and the files for build systems.

use std::fs;
use std::process::Command;

use super::c::{build, oshrun, source, tool};
use super::{Finish, needs_prefix, prefix, test_case_if};
use libtest_mimic::Trial;
use symheap_core::gpu::listing::find_tool;

pub fn cases() -> Vec<Trial> {
    vec![
        test_case_if("installed::flags", needs_prefix, flags),
        test_case_if("installed::input_and_output", needs_prefix, input_and_output),
        test_case_if("installed::signals", needs_prefix, signals),
        test_case_if("installed::headers", needs_prefix, headers),
        test_case_if("installed::usual_names", needs_build_systems, usual_names),
        test_case_if("installed::moved", needs_build_systems, moved),
    ]
}

/// The program that `variable` names, or else `name` from the path.
pub fn build_system(variable: &str, name: &str) -> Option<Command> {
    std::env::var_os(variable).map(Into::into).or_else(|| find_tool(name)).map(Command::new)
}

fn needs_build_systems() -> Result<(), &'static str> {
    let found =
        build_system("CMAKE", "cmake").and(build_system("PKG_CONFIG", "pkg-config")).is_some();
    let is_whole = prefix().join("lib/libsymheap.a").exists();
    (found && is_whole).then_some(()).ok_or("skipped: needs all that `cargo xtask test` installs")
}

fn flags() {
    let run = |args: &str, script: &str| {
        tool("oshrun").args(args.split(' ')).args(["sh", "-c", script]).env("KEPT", "too").finish()
    };
    let all = "--oversubscribe --allow-run-as-root --mca btl self -x A=b=c -x KEPT --map-by core -H localhost:4 -n 3";
    run(all, "echo $A $KEPT").succeeded().said_times(3, "b=c too");
    run("--np=2 -wdir /", "echo in $PWD.").succeeded().said_times(2, "in /.");
    let cpus = "grep Cpus_allowed_list /proc/self/status";
    let bound = run("-np 2 --bind-to hwthread:overload-allowed", cpus).succeeded().output;
    assert!(!bound.contains([',', '-']), "{bound}");
    let free = Command::new("sh").args(["-c", cpus]).finish().output;
    run("-np 2 --bind-to none", cpus).succeeded().said_times(2, &free);
    run("-n2 --bind-to hwthread --report-bindings", "true")
        .succeeded()
        .said(&["PE 1 is bound to CPU"]);
    run("-np3 -H LocalHost:3", "echo here").succeeded().said_times(3, "here");
    run("-n 1 --timeout 200MS", "exec sleep 60").ended_with(1).said(&["--timeout of 200ms"]);
    run("-n 1 --timeout soon", "true").ended_with(2).said(&["such as 30s"]);
    let logs = tempfile::tempdir().expect("a temporary folder");
    let tagged = format!("-n 2 --tag-output --output-filename {}", logs.path().display());
    let outcome = run(&tagged, "printf 'a\\nb\\n'; echo c$SYMHEAP_PE >&2").succeeded();
    outcome.said(&["[1,0]<stdout>:a"]).said(&["[1,1]<stdout>:b"]).said(&["[1,1]<stderr>:c1"]);
    let logged = |name| fs::read_to_string(logs.path().join("1").join(name)).expect("it is there");
    assert_eq!(["rank.0/stdout", "rank.1/stderr"].map(logged), ["a\nb\n", "c1\n"]);
    run("-np 1 --bind-to socket", "true").succeeded();
    run("-np 1 --bind-to desk", "true").ended_with(2).said(&["desk"]);
    run("--frobnicate", "true").ended_with(1).said(&["does not know the flag --frobnicate"]);
    run("-H elsewhere", "true").ended_with(1).said(&["elsewhere is not this one"]);
    let hello = build("hello.c", &[]);
    let (folder, name) = hello.parent().zip(hello.file_name()).expect("it is a file");
    oshrun(2).arg(name).current_dir(folder).finish().succeeded().said(&["PE 1 read 100"]);
}

/// What build systems and job scripts for other libraries look for.
fn usual_names() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let (program, lib) = (folder.path().join("hello"), prefix().join("lib"));
    for library in ["-loshmem", "-lsma", "-l:libnvshmem.a"] {
        let mut cc = Command::new("cc");
        cc.arg("-I").arg(prefix().join("include")).args(["-include", "nvshmem_version.h"]);
        cc.arg(source("hello.c")).arg("-L").arg(&lib).args([library, "-lm", "-o"]).arg(&program);
        cc.finish().succeeded();
        oshrun(2).arg(&program).finish().succeeded().said(&["PE 1 read 100"]);
    }
    tool("oshCC").arg("--showme").finish().succeeded().said(&["c++", "-lsymheap"]);
    tool("oshinfo").finish().succeeded().said(&["OpenSHMEM 1.6"]).said(&["SYMHEAP_TIMEOUT"]);
    for (page, words) in [("symheap-run", "timeout"), ("oshrun", "hostfile"), ("oshcc", "showme")] {
        let text = fs::read_to_string(prefix().join(format!("share/man/man1/{page}.1")));
        assert!(text.is_ok_and(|text| text.contains(words)), "{page}");
    }
    tool("oshcc").arg(source("shmem4py.c")).arg("-o").arg(&program).finish().succeeded();
    oshrun(2).arg(&program).finish().succeeded();
}

fn input_and_output() {
    let script = "echo typed | $0 -n 2 sh -c 'echo $SYMHEAP_PE got $(cat).'";
    let outcome = Command::new("sh").args(["-c", script]).arg(prefix().join("bin/oshrun")).finish();
    outcome.succeeded().said(&["0 got typed."]).said(&["1 got ."]);

    // Each line is written in pieces, and the last one has no newline.
    let script = "for i in $(seq 200); do printf a$SYMHEAP_PE; printf b$SYMHEAP_PE; echo; done; printf a; sleep 0.2; printf b";
    let output = oshrun(4).args(["sh", "-c", script]).finish().succeeded().output;
    let is_whole = |line: &str| line == "ab" || (0..4).any(|pe| line == format!("a{pe}b{pe}"));
    assert!(output.lines().count() == 804 && output.lines().all(is_whole), "{output}");

    let outcome = Command::new("sh")
        .args(["-c", "$0 -n 2 yes | head -1"])
        .arg(prefix().join("bin/oshrun"))
        .finish();
    outcome.succeeded().said(&["SIGPIPE"]);
}

fn signals() {
    let outcome = oshrun(3).arg(build("endings.c", &[])).arg("handler").finish();
    outcome.succeeded().said_times(3, "saved its work");
    let outcome = oshrun(2)
        .args(["sh", "-c", "trap '' TERM; test $SYMHEAP_PE = 0 && kill $PPID; exec sleep 60"])
        .finish();
    outcome.ended_with(143).said(&["the launcher got SIGTERM"]);
}

fn headers() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let compile = |compiler, standard: &str, text: &str| {
        let file = folder.path().join(if compiler == "oshcc" { "test.c" } else { "test.cpp" });
        fs::write(&file, format!("#include <pshmem.h>\n#include <mpp/shmemx.h>\n{text}\n"))
            .expect("the file is written");
        tool(compiler)
            .args([standard, "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"])
            .arg(file)
            .finish()
    };
    for (compiler, standard) in [
        ("oshcc", "-std=c99"),
        ("oshcc", "-std=c11"),
        ("oshc++", "-std=c++11"),
        ("oshc++", "-std=c++20"),
    ] {
        compile(
            compiler,
            standard,
            "shmem_ctx_t ctx = SHMEM_CTX_DEFAULT; long sync_array[_SHMEM_BCAST_SYNC_SIZE];",
        )
        .succeeded();
    }
    for call in ["shmem_atomic_and(x, 1, 0)", "shmem_atomic_and(SHMEM_CTX_DEFAULT, x, 1, 0)"] {
        for (compiler, standard) in [("oshcc", "-std=c11"), ("oshc++", "-std=c++11")] {
            compile(compiler, standard, &format!("void f(float *x) {{ {call}; }}"))
                .ended_with(1)
                .said(&["error"]);
        }
    }
    let waits = "volatile long flag; volatile int flags[2]; void f() { shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1); \
        shmem_wait_until(&flag, SHMEM_CMP_EQ, 1); shmem_test(flags, SHMEM_CMP_EQ, 1); shmem_wait(&flag, 0); \
        shmem_int_wait_until_all(flags, 2, 0, SHMEM_CMP_EQ, 1); shmem_set_lock(&flag); shmem_clear_lock(&flag); }";
    compile("oshc++", "-std=c++11", waits).succeeded();
    let other = folder.path().join("mpi");
    fs::create_dir(&other)
        .and_then(|()| fs::write(other.join("shmem.h"), "#error another library's header\n"))
        .expect("the header is written");
    tool("oshcc")
        .arg("-I")
        .arg(other)
        .arg("-fsyntax-only")
        .arg(source("hello.c"))
        .finish()
        .succeeded();
    tool("oshcc").arg("-v").finish().succeeded();
    tool("oshcc").arg("--showme:link").finish().succeeded().said(&["-lsymheap"]);
    tool("oshcc")
        .arg("x.c")
        .env("SYMHEAP_CC", "no-such-cc")
        .finish()
        .ended_with(1)
        .said(&["no-such-cc", "SYMHEAP_CC"]);
    // Programs probe for the first of these symbols, and then assume Cray's library.
    let exported = Command::new("nm").arg("-D").arg(prefix().join("lib/libsymheap.so")).finish();
    exported
        .succeeded()
        .said_times(0, " shmemx_alltoallv\n")
        .said(&["W shmem_long_put"])
        .said_times(0, "symheap_put");
}

fn moved() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let (here, moved) = (folder.path(), folder.path().join("moved"));
    Command::new("cp").arg("-a").args([prefix(), moved.clone()]).finish().succeeded();
    fs::copy(source("hello.c"), here.join("hello.c")).expect("the file is copied");
    let project = "cmake_minimum_required(VERSION 3.16)\nproject(hello C)\nfind_package(symheap 0.1 REQUIRED)\n\
        foreach(form symheap static)\nadd_executable(${form} hello.c)\ntarget_link_libraries(${form} symheap::${form})\nendforeach()\n";
    fs::write(here.join("CMakeLists.txt"), project).expect("the file is written");
    let cmake = |args: &[&str]| {
        build_system("CMAKE", "cmake").expect("it was found").args(args).current_dir(here).finish()
    };
    cmake(&["-B.", &format!("-DCMAKE_PREFIX_PATH={}", moved.display())]).succeeded();
    cmake(&["--build", "."]).succeeded();
    let mut pkg_config = build_system("PKG_CONFIG", "pkg-config").expect("it was found");
    let flags = pkg_config
        .args(["--cflags", "--libs", "symheap"])
        .env("PKG_CONFIG_PATH", moved.join("lib/pkgconfig"))
        .finish();
    let flags = flags.succeeded().output;
    Command::new("cc")
        .args(["hello.c", "-o", "described"])
        .args(flags.split_whitespace())
        .current_dir(here)
        .finish()
        .succeeded();
    Command::new(moved.join("bin/oshcc"))
        .args(["hello.c", "-o", "wrapped"])
        .current_dir(here)
        .finish()
        .succeeded();
    for name in ["symheap", "static", "described", "wrapped"] {
        let libraries = Command::new("ldd").arg(here.join(name)).finish();
        libraries.said_times((name != "static").into(), "/moved/");
        Command::new(moved.join("bin/oshrun"))
            .args(["-n", "2"])
            .arg(here.join(name))
            .finish()
            .succeeded()
            .said(&["PE 1 read 100"]);
    }
}
