//! How a kernel tells the host why it stopped.

#![allow(missing_docs)]

coded! {
    /// Why a kernel stopped. Each variant lists its two values.
    Fault {
        Panic,
        /// status
        Exit,
        /// index, length
        Index,
        /// end of the range, length
        Range,
        /// PE number, PEs. If it is in range, that PE has no GPU.
        NoSuchPe,
        /// PE number, team size
        NoSuchMember,
        TeamWithoutGpu,
        /// root, team size
        NoSuchRoot,
        /// length given, length needed
        Length,
        /// address, alignment needed
        Misaligned,
        /// the other PE's slot with its `Call` from bit 16, ours from bit 24 and our [`CollectiveArgs::detail`] from
        /// bit 32; our [`CollectiveArgs::bytes`]
        Mismatch,
        Overlap,
        Concurrent,
        NotMember,
        NotCollective,
        PrivateMemory,
        /// PE number
        NoPeerAtomics,
        /// the member's rank, length of the source
        Offsets,
        ZeroStride,
        /// address
        NotSymmetric,
        NoSuchContext,
        /// the number given
        NoSuchComparison,
        /// the number given
        NoSuchSignalOp,
        /// the argument's name with five bits to a letter, elements needed
        ShortArray,
        /// likewise its name
        NotContiguous,
        /// likewise its name
        NotGlobal,
        /// address, bytes
        NotAllocated,
        /// PE number
        OtherMachine,
        /// PE number, address
        NotInTeam,
    }
}

coded! {
    /// The collectives. Kernels and streams make the first 16 at most, since four bits of a
    /// header's digest name the call.
    Call {
        Sync,
        Barrier,
        Reduce,
        ReduceScatter,
        Broadcast,
        Fcollect,
        Alltoall,
        Alltoallv,
        Collect,
        Alltoalls,
        Inscan,
        Exscan,
        /// Takes the place of a stream collective that this member has refused.
        Refused,
        Init,
        Finalize,
        Alloc,
        Realloc,
        Free,
        Trim,
        Split,
        Destroy,
        Load,
        Launch,
        Borrow,
        Return,
    }
}

/// The abort word is zero while the job is well, else the slot of the PE that ended it plus one.
/// This bit says that the cause is in that PE's [`Report`].
pub const ABORT_BY_KERNEL: u32 = 1 << 31;

/// The offset from the abort word of a word that a host sets once it has read the job's failure.
/// Kernels that wait look at that one, and trap.
pub const TRAP_ORDER: usize = 4;

/// This bit says that the PE gave a [`SharedCtx`](crate::SharedCtx) a number that is out of range.
/// That number lies between it and [`ABORT_PE_BITS`].
pub const ABORT_BY_CONTEXT: u32 = 1 << 30;
/// The low bits of the abort word, which name the PE.
pub const ABORT_PE_BITS: u32 = 9;

/// The end of a string, as much as fits.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text {
    pub len: u32,
    pub bytes: [u8; 252],
}

/// The thread that made a call, and where in its source.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Origin {
    /// 0 if the call came from another language. `file` is then the name of the call, or empty.
    pub line: u32,
    pub block: u32,
    pub thread: u32,
    pub file: Text,
}

/// One PE's first fault. It lies in host memory and is complete before the abort word is set.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Report {
    pub values: [u64; 2],
    pub fault: u32,
    /// Written last. A PE fills in its report also when another has ended the job.
    pub is_complete: u32,
    pub origin: Origin,
    pub message: Text,
}

/// The arguments of a collective, for the message when members disagree.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollectiveArgs {
    /// What a member gives to, or gets from, one other.
    pub bytes: usize,
    /// 256 * `DataType` + `Code`, or else the size of an element. The root is in the high half.
    pub detail: u32,
}

impl CollectiveArgs {
    pub const NONE: Self = Self { bytes: 0, detail: 0 };

    /// Of a call that moves `bytes` of elements of `size`.
    #[inline(always)]
    pub const fn moving(bytes: usize, size: usize, root: usize) -> Self {
        Self { bytes, detail: (root as u32) << 16 | if size < 1 << 16 { size as u32 } else { 1 } }
    }
}
