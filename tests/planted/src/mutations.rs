//! Mutations of the device library. The program that each names is correct without it.

use symheap::device::abi::emulated::Instruction::{self, Atomic, Fence, Load, Reduction, Store};
use symheap::device::abi::emulated::Scope::{self, Cta, Gpu};
use symheap_core::gpu::Mutation::{self, Unexcuse};

/// The end of a file's path, and its text.
type Source = (&'static str, &'static str);

macro_rules! library {
    ($file:literal) => {
        ($file, include_str!(concat!("../../../crates/symheap-device/src/", $file)))
    };
}

/// Weakens the `instruction` on the first line of `source` that has `text`, from the one that has `after`.
fn weaken(
    (file, source): Source,
    [after, text]: [&str; 2],
    instruction: Instruction,
    scope: Option<Scope>,
) -> Mutation {
    let mut lines = (1..).zip(source.lines()).skip_while(|(_, line)| !line.contains(after));
    let (line, _) =
        lines.find(|(_, line)| line.contains(text)).unwrap_or_else(|| panic!("{file} has changed"));
    Mutation::Weaken { file, line, instruction, scope }
}

/// Installs the mutation `name`, and returns the name of its program.
pub fn install(name: &str) -> &'static str {
    let (round, channel) = (library!("collective/round.rs"), library!("stream/channel.rs"));
    let (group, peer, wait) = (library!("group.rs"), library!("peer.rs"), library!("wait.rs"));
    // `Group::fence` passes its caller's line on to the instruction.
    let caller = ("programs.rs", include_str!("programs.rs"));
    let (header, stream_header) =
        (["fn store_headers", "arch::fence"], ["fn send_headers", "arch::fence"]);
    let (program, mutation) = match name {
        "barrier_release" => ("barrier", weaken(round, header, Fence, None)),
        "barrier_scope" => ("barrier", weaken(round, header, Fence, Some(Gpu))),
        "barrier_acquire" => ("barrier", weaken(round, ["fn poll_in_warp", "L::load"], Load, None)),
        "thread_acquire" => {
            ("thread_barrier", weaken(round, ["fn await_headers", "arch::fence"], Fence, None))
        }
        "broadcast_acquire" => {
            ("broadcast", weaken(round, ["fn close", "arch::fence"], Fence, None))
        }
        "grid_release" => ("grid", weaken(group, ["fn join_grid", "add_release"], Atomic, None)),
        "grid_scope" => ("grid", weaken(group, ["fn join_grid", "load_acquire"], Load, Some(Cta))),
        "signal_release" => {
            ("signal", weaken(peer, ["Path for Direct", "Ordered::store"], Store, None))
        }
        "signal_scope" => {
            ("signal_add", weaken(peer, ["Path for Direct", "add_release"], Reduction, Some(Gpu)))
        }
        "wait_acquire" => ("signal", weaken(wait, ["fn check", "<Ordered"], Load, None)),
        "fence_scope" => ("fence", weaken(caller, ["fn by_signal", "// fence"], Fence, Some(Gpu))),
        "stream_release" => ("stream_collectives", weaken(channel, stream_header, Fence, None)),
        "stream_scope" => ("stream_collectives", weaken(channel, stream_header, Fence, Some(Gpu))),
        "stream_acquire" => (
            "stream_collectives",
            weaken(channel, ["fn await_headers", "acquire_from"], Load, None),
        ),
        "close_after_pull" => ("reducescatter", Unexcuse),
        "stream_close_after_pull" => ("stream_collectives", Unexcuse),
        "staging_acquire" => {
            let pool = library!("stream/pool.rs");
            ("two_teams", weaken(pool, ["fn take", "arch::fence"], Fence, None))
        }
        _ => panic!("there is no mutation {name}"),
    };
    mutation.install();
    program
}
