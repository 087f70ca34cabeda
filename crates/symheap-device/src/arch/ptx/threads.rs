//! Thread indices, barriers, warp exchanges and clocks.

use core::arch::asm;

use crate::Dim3;

/// The polls between two reads of the abort word, about a millisecond. The word is in host memory,
/// so each read crosses the bus.
pub const POLLS_PER_ABORT_CHECK: u32 = 4096;

macro_rules! special {
    ($text:expr) => {{
        let value: u32;
        // SAFETY: it only reads a special register. It is not `pure`, for the reason that `opaque`
        // gives.
        unsafe { asm!($text, out(reg32) value, options(nomem)) };
        value
    }};
}

macro_rules! dims {
    ($($name:ident => $register:literal,)*) => {$(
        #[inline(always)]
        pub fn $name() -> Dim3 {
            Dim3 {
                x: special!(concat!("mov.u32 {}, ", $register, ".x;")) as usize,
                y: special!(concat!("mov.u32 {}, ", $register, ".y;")) as usize,
                z: special!(concat!("mov.u32 {}, ", $register, ".z;")) as usize,
            }
        }
    )*};
}

dims! {
    thread_index => "%tid",
    block_dim => "%ntid",
    block_index => "%ctaid",
    grid_dim => "%nctaid",
}

#[inline(always)]
pub fn cluster_rank() -> u32 {
    special!("mov.u32 {0}, 0; // sm_90: mov.u32 {0}, %cluster_ctarank;")
}

#[inline(always)]
pub fn cluster_size() -> u32 {
    special!("mov.u32 {0}, 1; // sm_90: mov.u32 {0}, %cluster_nctarank;")
}

// A mask of all lanes is valid for a short warp too, and saves checking the mask at run time.
#[inline(always)]
pub fn sync_warp() {
    // SAFETY: a barrier accesses no memory.
    unsafe { asm!("bar.warp.sync -1;") }
}

/// The aligned block barrier. After the unaligned one, a warp that diverged in a wait stays
/// diverged, and runs all later code once for each part. This one needs the whole warp at one
/// instruction, so it uses LLVM's intrinsic, which LLVM does not duplicate, instead of assembly.
#[inline(always)]
pub fn sync_block() {
    // SAFETY: a barrier accesses no memory.
    unsafe { core::arch::nvptx::_syncthreads() }
}

#[inline(always)]
pub fn sync_cluster() {
    // SAFETY: a barrier accesses no memory.
    unsafe { asm!("barrier.sync 0; // sm_90: barrier.cluster.arrive; barrier.cluster.wait;") }
}

#[inline(always)]
pub fn shuffle(value: u32, from: u32) -> u32 {
    let got;
    // SAFETY: the instruction has only register operands.
    unsafe {
        asm!(
            "shfl.sync.idx.b32 {}, {}, {}, 31, -1;",
            out(reg32) got, in(reg32) value, in(reg32) from,
        );
    }
    got
}

#[inline(always)]
pub fn ballot(vote: bool) -> u32 {
    let votes;
    // SAFETY: the instructions have only register operands.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; vote.sync.ballot.b32 {}, p, -1; }}",
            in(reg32) u32::from(vote), out(reg32) votes,
        );
    }
    votes
}

/// Whether to repeat a loop, given whether this lane needs to. The whole warp calls this and stays
/// converged: lanes that left one by one would also run the following code one by one.
#[inline(always)]
pub fn warp_any(needed: bool) -> bool {
    let any: u32;
    // SAFETY: the instructions have only register operands.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; vote.sync.any.pred p, p, -1; selp.u32 {}, 1, 0, p; }}",
            in(reg32) u32::from(needed), out(reg32) any,
        );
    }
    any != 0
}

/// If `wanted`, raises a hardware exception, which ends all of the context's work and makes every
/// later CUDA call of the process fail. The thread then exits. That would release its block's
/// barriers, so a fence first waits for the exception to stop the others.
///
/// The exception is a misaligned load. With a `trap` instruction anywhere in a kernel, `ptxas` stops
/// using uniform registers in it, and small collectives take up to a quarter longer.
///
/// # Safety
/// `at` is the address of two aligned 32-bit words in global memory.
#[inline(always)]
pub unsafe fn trap_if(wanted: bool, at: usize) {
    // SAFETY: the load lies within the two words, and its value is not used.
    unsafe {
        asm!(
            "{{ .reg .pred p; .reg .b32 t; setp.ne.u32 p, {}, 0; @p ld.volatile.global.u32 t, [{}+1];",
            "@p fence.sc.sys; @p exit; }}",
            in(reg32) u32::from(wanted), in(reg64) at,
        );
    }
}

/// Leaves a comment in the PTX, by which the loader knows that the kernel needs the proxy.
#[inline(always)]
pub fn mark_as_printing() {
    special!("mov.u32 {}, 0; // prints");
}

/// Ends the calling thread.
#[inline(always)]
pub fn exit() -> ! {
    // SAFETY: the instruction never returns, and the thread owns nothing that must be dropped.
    unsafe { asm!("exit;", options(noreturn)) }
}

/// Jumps out of a device intrinsic, to the report code that `symheap-bindings` appends to it.
#[cfg(feature = "_intrinsics")]
#[inline(always)]
pub fn go_to_report(fault: u32, a: usize, b: usize) -> ! {
    // SAFETY: the block that `symheap-bindings` generates declares these registers and this label.
    unsafe {
        asm!(
            "mov.b32 fault0, {}; mov.b64 fault1, {}; mov.b64 fault2, {}; bra fault;",
            in(reg32) fault, in(reg64) a, in(reg64) b, options(noreturn),
        )
    }
}

/// Waits for the stream's earlier grids, which a launch may have been allowed to overtake.
#[inline(always)]
pub fn await_earlier_grids() {
    // SAFETY: the instruction only waits, and accesses no memory.
    unsafe { asm!("// sm_90: griddepcontrol.wait;") }
}

/// Lets the stream's next grid start, if it was launched to start early, once every block of this
/// one has said so or ended.
#[inline(always)]
pub fn admit_later_grids() {
    // SAFETY: the instruction only signals, and accesses no memory.
    unsafe { asm!("// sm_90: griddepcontrol.launch_dependents;") }
}

/// The multiprocessor's cycle counter.
#[inline(always)]
pub fn ticks() -> u32 {
    let now;
    // SAFETY: it only reads a special register.
    unsafe { asm!("mov.u32 {}, %clock;", out(reg32) now, options(nomem)) };
    now
}

#[inline(always)]
pub fn nanoseconds() -> u64 {
    let now;
    // SAFETY: it only reads a special register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem)) };
    now
}

/// Lets other threads run. A GPU schedules them by itself.
#[inline(always)]
pub fn pause(_stuck: bool) {}

/// Suspends the thread for about this many `nanoseconds`.
#[inline(always)]
pub fn sleep(nanoseconds: u32) {
    // SAFETY: the instruction only delays the thread.
    unsafe { asm!("nanosleep.u32 {};", in(reg32) nanoseconds, options(nomem)) }
}

/// Marks the start of a polling loop, for a processor whose lanes run in lockstep.
#[inline(always)]
pub fn begin_wait() {}

/// Marks the end of that loop. There, such a processor holds a lane until its neighbours are done.
#[inline(always)]
pub fn end_wait() {}

/// Runs `work`, which holds a lock. Lanes in lockstep must take turns at it, or those that have a
/// lock would wait for neighbours that wait for one. This GPU schedules its lanes independently.
#[inline(always)]
pub fn lane_by_lane<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Marks the usual side of a branch, whose other side calls [`cold_path`].
///
/// `ptxas` heeds the marks only as a pair. Without them it takes both sides to be equally likely,
/// keeps the rare side in the middle of the caller's loop, and decodes the handle anew in each turn
/// to leave that side more registers. A second pair within the rare side undoes the first, and in a
/// collective they cause spills, so only the calls on single elements have them.
#[inline(always)]
pub fn hot_path() {
    // SAFETY: a pragma is no instruction.
    #[cfg(feature = "_intrinsics")]
    unsafe {
        asm!(r#"// ptx_9: .pragma "frequency 1000";"#, options(nomem));
    }
}

/// Marks the rare side of a branch, whose other side calls [`hot_path`].
#[inline(always)]
pub fn cold_path() {
    core::hint::cold_path();
    // SAFETY: a pragma is no instruction.
    #[cfg(feature = "_intrinsics")]
    unsafe {
        asm!(r#"// ptx_9: .pragma "frequency 1";"#, options(nomem));
    }
}

/// An optimization barrier: returns `value`, but LLVM computes nothing from it before this point.
///
/// LLVM assumes unlimited registers, and hoists all that it can out of a loop, so a call in a
/// kernel's main loop would hold dozens of them throughout. `ptxas` sees through the barrier, and
/// hoists only what pays.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    let same;
    // SAFETY: the instruction only copies a register.
    unsafe { asm!("mov.b32 {}, {};", out(reg32) same, in(reg32) value, options(nomem)) };
    same
}

/// Adds `high`, wrapping, to the high half of the address `at`. Like [`opaque`], it is never
/// hoisted, so adding 0 is the optimization barrier for an address.
#[inline(always)]
pub fn add_high(at: usize, high: u32) -> usize {
    let add_high;
    // SAFETY: the instructions have only register operands.
    unsafe {
        asm!(
            "{{ .reg .b32 l, h; mov.b64 {{l, h}}, {}; add.u32 h, h, {}; mov.b64 {}, {{l, h}}; }}",
            in(reg64) at, in(reg32) high, out(reg64) add_high, options(nomem),
        );
    }
    add_high
}

/// Adds `step` bytes to the address `at`. Like [`opaque`], it is never hoisted.
#[inline(always)]
pub fn add_offset(at: usize, step: u32) -> usize {
    let later;
    // SAFETY: the instruction has only register operands.
    unsafe {
        asm!("mad.wide.u32 {}, {}, 1, {};", out(reg64) later, in(reg32) step, in(reg64) at, options(nomem));
    }
    later
}
