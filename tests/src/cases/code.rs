//! The generated code of kernels. The emulator cannot test a GPU's memory ordering, so these tests
//! inspect the PTX.

use std::process::Command;

use super::{Finish, program, test_case, test_case_if};
use crate::kernels::{atomics, basics, calls, faults, probes, waits};
use libtest_mimic::Trial;
use symheap::device::{KernelFn, Params};
use symheap::{Listing, listing};
use symheap_core::gpu::listing::{find_tool, render};
use symheap_core::pe::library_images;

const ARCHITECTURES: [u32; 2] = [80, 90];

type Lister = Box<dyn Fn(Listing, u32) -> String + Send + Sync>;

fn lister<P: Params>(kernel: KernelFn<P>) -> (&'static str, Lister) {
    (
        kernel().name(),
        Box::new(move |kind, sm| {
            listing(kernel, kind, sm).unwrap_or_else(|error| panic!("{error}"))
        }),
    )
}

macro_rules! listers {
    ($($module:ident::{$($kernel:ident),*}),*) => { vec![$($(lister($module::$kernel)),*),*] };
}

/// Kernels that together make every call, and use every type-dependent instruction.
fn wide_kernels() -> Vec<(&'static str, Lister)> {
    let mut kernels = listers![
        calls::{calls_i16, calls_u64, calls_f16, calls_bf16, calls_f32, calls_f64, calls_u128},
        atomics::{atomics_u32, atomics_i32, atomics_u64, atomics_i64},
        atomics::{atomics_f16, atomics_bf16, atomics_f32, atomics_f64, locked_count},
        waits::{waits_i32, waits_u64, pass_messages},
        basics::{indices, swap_in_cluster, through_shared, shuffles, functions, parameters, single_elements},
        faults::{fail, wait_forever}
    ];
    for image in library_images() {
        let list = |kind, sm| render(image, kind, sm).unwrap_or_else(|error| panic!("{error}"));
        kernels.push((image.name, Box::new(list)));
    }
    kernels
}

/// Each probe kernel, with its register limit and instructions that must appear in order on sm_90.
fn probes() -> Vec<((&'static str, Lister), usize, &'static [&'static str])> {
    const MEET: &[&str] =
        &["bar.sync", "fence.release.sys", "st.relaxed.sys", "ld.acquire.sys", "bar.sync"];
    // A collective's paths for small and large sizes can appear in either order. `scopes` checks both.
    const FENCED: &[&str] = &["fence.release.sys", "ld.acquire.sys"];
    vec![
        (lister(probes::formatted_assert), 32, &[]),
        (lister(probes::put), 48, &["bar.sync", "ld.global.v2.u64", "st.global.v2.u64"]),
        (lister(probes::put_signal_set), 48, &["st.global.v2.u64", "st.release.sys"]),
        (lister(probes::put_signal_add), 48, &["st.global.v2.u64", "red.release.sys"]),
        (lister(probes::get), 48, &["ld.relaxed.sys.global.v2.u64"]),
        (lister(probes::element), 32, &["ld.relaxed.sys", "st.relaxed.sys"]),
        (lister(probes::wait), 32, &["ld.acquire.sys"]),
        (lister(probes::add), 32, &["red.relaxed.sys.global.add.u64"]),
        (lister(probes::fetch_add), 32, &["atom.acquire.sys.global.add.u64"]),
        (lister(probes::fence), 16, &["fence.acq_rel.sys"]),
        (lister(probes::quiet), 16, &["fence.sc.sys"]),
        (
            lister(probes::barrier_thread),
            48,
            &["fence.release.sys", "st.relaxed.sys", "ld.relaxed.sys", "fence.acquire.sys"],
        ),
        (lister(probes::barrier_block), 32, MEET),
        (
            lister(probes::barrier_grid),
            40,
            &["atom.release.gpu", "ld.acquire.gpu", "fence.release.sys", "ld.acquire.sys"],
        ),
        (lister(probes::reduce), 96, FENCED),
        (lister(probes::reduce_bf16), 96, FENCED),
        (lister(probes::reducescatter), 96, FENCED),
        (lister(probes::broadcast), 64, FENCED),
        (lister(probes::fcollect), 80, FENCED),
        (lister(probes::alltoall), 96, FENCED),
    ]
}

fn needs_tools() -> Result<(), &'static str> {
    find_tool("ptxas")
        .and(find_tool("nvdisasm"))
        .map(drop)
        .ok_or("skipped: needs ptxas and nvdisasm, which `cargo xtask test` installs")
}

pub fn cases() -> Vec<Trial> {
    vec![
        test_case("code::scopes", scopes),
        test_case("code::ordering", ordering),
        test_case("code::barrier_is_not_duplicated", || {
            let ptx = lister(probes::barrier_between_branches).1(Listing::Ptx, 90);
            assert_eq!(
                instructions(&ptx).filter(|op| op.starts_with("bar.sync")).count(),
                1,
                "{ptx}"
            );
        }),
        test_case("code::shared_context_has_no_branch", || {
            for sm in ARCHITECTURES {
                let ptx = lister(probes::put_on_shared_context).1(Listing::Ptx, sm);
                let has = |op: &str| instructions(&ptx).any(|line| line.starts_with(op));
                assert!(
                    has("st.relaxed.sys") && !["bra", "brx", "call"].into_iter().any(has),
                    "{ptx}"
                );
            }
        }),
        test_case_if("code::registers", needs_tools, registers),
        test_case_if("code::assembles", needs_tools, assembles),
        test_case_if("code::dumps", needs_tools, dumps),
    ]
}

/// The instructions of the entry point, without their predicates.
fn instructions(ptx: &str) -> impl Iterator<Item = &str> {
    let entry = ptx
        .split_once(".entry")
        .and_then(|(_, rest)| rest.split("\n}\n").next())
        .expect("a module has an entry point");
    entry.lines().map(str::trim).map(|line| {
        if line.starts_with('@') {
            line.split_once(' ').map_or(line, |(_, op)| op.trim())
        } else {
            line
        }
    })
}

/// Every atomic, fence and flag access has an explicit ordering. Its scope is `sys`, unless no
/// other PE uses the word.
fn scopes() {
    for ((name, list), sm) in
        wide_kernels().iter().flat_map(|kernel| ARCHITECTURES.map(|sm| (kernel, sm)))
    {
        for line in list(Listing::Ptx, sm).lines().map(str::trim) {
            let parts: Vec<_> = line
                .split_whitespace()
                .next()
                .unwrap_or("")
                .trim_end_matches(';')
                .split('.')
                .collect();
            let has = |words: &[&str]| parts.iter().any(|part| words.contains(part));
            let ordered = has(&["relaxed", "acquire", "release", "acq_rel", "sc"]);
            assert!(
                !has(&["membar"]) && (ordered || !has(&["atom", "red", "fence"])),
                "{name}: `{line}` has no ordering"
            );
            assert!(
                !ordered || has(&["sys"]) || has(&["gpu"]) && line.ends_with("// own"),
                "{name}: `{line}` is not at system scope"
            );
        }
    }
}

fn ordering() {
    for ((name, list), _, expected) in probes() {
        for sm in ARCHITECTURES {
            let ptx = list(Listing::Ptx, sm);
            // One-way fences need sm_90.
            let for_sm = |op: &str| {
                if sm < 90 && op.starts_with("fence.") && op != "fence.sc.sys" {
                    "fence.acq_rel.sys".into()
                } else {
                    op.to_owned()
                }
            };
            let mut code = instructions(&ptx);
            for op in expected.iter().map(|op| for_sm(op)) {
                assert!(
                    code.any(|line| line.starts_with(&op)),
                    "{name} on sm_{sm} lacks {op} in {expected:?}:\n{ptx}"
                );
            }
        }
    }
}

fn registers() {
    let mut excess = Vec::new();
    for (((name, list), most, _), sm) in
        probes().iter().flat_map(|probe| ARCHITECTURES.map(|sm| (probe, sm)))
    {
        let report = list(Listing::Registers, sm);
        let used = report
            .split_once("Used ")
            .and_then(|(_, rest)| rest.split(' ').next()?.parse::<usize>().ok())
            .expect("a count");
        let spills = report
            .lines()
            .any(|line| line.contains("spill") && !line.contains(" 0 bytes spill stores"));
        // A panic's arguments are on the stack, but only a failing thread writes them.
        let stack = *name != "formatted_assert" && report.contains("cumulative stack");
        if used > *most || spills || stack {
            excess.push(format!(
                "{name} on sm_{sm} may have {most} registers and no stack:\n{report}"
            ));
        }
    }
    assert!(excess.is_empty(), "{}", excess.concat());
}

fn assembles() {
    let mut kernels = wide_kernels();
    // In every build this kernel is whole, for `scopes` to read. It takes over a minute to assemble.
    kernels.retain(|(name, _)| cfg!(all_kernels) || *name != "calls_i16");
    std::thread::scope(|scope| {
        for sm in ARCHITECTURES {
            let kernels = &kernels;
            scope.spawn(move || {
                // The largest kernels differ only in their element type, so each is assembled for
                // one architecture.
                let is_ours = |i: usize, name: &str| {
                    !name.starts_with("calls_") || ARCHITECTURES[i % 2] == sm
                };
                for (i, (name, list)) in kernels.iter().enumerate() {
                    assert!(
                        !is_ours(i, name) || list(Listing::Registers, sm).contains("Used "),
                        "{name}"
                    );
                }
            });
        }
    });
}

fn dumps() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let dumps = folder.path().join("new");
    Command::new(program("ring"))
        .env("SYMHEAP_DUMP", "ptx,llvm,sass,registers")
        .env("SYMHEAP_DUMP_DIR", &dumps)
        .finish()
        .succeeded();
    for (file, text) in [
        ("ring.ptx", "st.release.sys"),
        ("ring.ll", "ptx_kernel"),
        ("ring.sass", "STG.E.128"),
        ("ring.registers.txt", "registers"),
    ] {
        assert!(
            std::fs::read_to_string(dumps.join(file)).is_ok_and(|dump| dump.contains(text)),
            "{file} lacks {text}"
        );
    }
}
