//! Where a thread is, how it meets the others, and how it waits.

use core::arch::asm;

use crate::Dim3;

/// About a millisecond: the abort word is in host memory, a trip over the bus.
pub const POLLS_PER_LOOK: u32 = 4096;

macro_rules! special {
    ($text:expr) => {{
        let value: u32;
        // SAFETY: reads a special register. Not `pure`, for the reason that `here` gives.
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

// A mask of all lanes suits a short warp too, and saves checking the mask at run time.
#[inline(always)]
pub fn sync_warp() {
    // SAFETY: has no operand.
    unsafe { asm!("bar.warp.sync -1;") }
}

/// The aligned barrier. After the other kind, a warp that parted in a wait stays parted, and runs
/// all later code once for each part. This one needs a whole warp at one instruction, so it must
/// be the intrinsic, which LLVM knows not to duplicate, and not assembly.
#[inline(always)]
pub fn sync_block() {
    // SAFETY: has no operand.
    unsafe { core::arch::nvptx::_syncthreads() }
}

#[inline(always)]
pub fn sync_cluster() {
    // SAFETY: has no operand.
    unsafe { asm!("barrier.sync 0; // sm_90: barrier.cluster.arrive; barrier.cluster.wait;") }
}

#[inline(always)]
pub fn shuffle(value: u32, from: u32) -> u32 {
    let got;
    // SAFETY: has no memory operand.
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
    // SAFETY: has no memory operand.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; vote.sync.ballot.b32 {}, p, -1; }}",
            in(reg32) u32::from(vote), out(reg32) votes,
        );
    }
    votes
}

/// Whether to go round a loop again, given whether this lane needs to. The whole warp calls this,
/// and stays together: lanes that left one by one would run on one by one.
#[inline(always)]
pub fn go_on(needed: bool) -> bool {
    let any: u32;
    // SAFETY: has no memory operand.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; vote.sync.any.pred p, p, -1; selp.u32 {}, 1, 0, p; }}",
            in(reg32) u32::from(needed), out(reg32) any,
        );
    }
    any != 0
}

/// Ends all of the context's work, and makes every later CUDA call of the process fail.
#[inline(always)]
pub fn trap() -> ! {
    // SAFETY: ends the thread, which owns nothing.
    unsafe { asm!("trap;", options(noreturn)) }
}

/// Leaves a leaf for the report that `symheap-bindings` puts behind it.
#[cfg(feature = "_leaves")]
#[inline(always)]
pub fn go_to_report(fault: u32, a: usize, b: usize) -> ! {
    // SAFETY: the generated assembly has these registers and this label.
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
    // SAFETY: has no operand.
    unsafe { asm!("// sm_90: griddepcontrol.wait;") }
}

/// A counter that moves on quickly.
#[inline(always)]
pub fn ticks() -> u32 {
    let now;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u32 {}, %clock;", out(reg32) now, options(nomem)) };
    now
}

#[inline(always)]
pub fn nanoseconds() -> u64 {
    let now;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem)) };
    now
}

/// Lets other threads run, which a GPU does unasked.
#[inline(always)]
pub fn pause(_stuck: bool) {}

/// `value`, such that LLVM computes nothing from it before this point.
///
/// LLVM takes registers to be endless, and hoists all it can out of a loop: a call in a kernel's
/// main loop would hold dozens for its whole length. `ptxas` sees through this, and hoists wisely.
#[inline(always)]
pub fn here(value: u32) -> u32 {
    let same;
    // SAFETY: copies a register.
    unsafe { asm!("mov.b32 {}, {};", out(reg32) same, in(reg32) value, options(nomem)) };
    same
}

/// The address `at` with `high` added to its high half, wrapping. Like [`here`], it stays put.
#[inline(always)]
pub fn moved(at: usize, high: u32) -> usize {
    let moved;
    // SAFETY: arithmetic on registers.
    unsafe {
        asm!(
            "{{ .reg .b32 l, h; mov.b64 {{l, h}}, {}; add.u32 h, h, {}; mov.b64 {}, {{l, h}}; }}",
            in(reg64) at, in(reg32) high, out(reg64) moved, options(nomem),
        );
    }
    moved
}

/// The address `step` bytes after `at`. Like [`here`], it stays put.
#[inline(always)]
pub fn advanced(at: usize, step: u32) -> usize {
    let later;
    // SAFETY: arithmetic on registers.
    unsafe {
        asm!("mad.wide.u32 {}, {}, 1, {};", out(reg64) later, in(reg32) step, in(reg64) at, options(nomem));
    }
    later
}
