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
        /// the other member's rank, its `Call` + 256 * ours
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

/// The abort word is zero while the job is well, else the PE that ended it plus one. This bit
/// says that the cause is in that PE's [`Report`].
pub const ABORT_BY_KERNEL: u32 = 1 << 31;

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

/// One PE's first fault. It lies in host memory and is complete before the abort word is set.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Report {
    pub values: [u64; 2],
    pub fault: u32,
    /// 0 if the call came from another language. `file` is then the name of the call.
    pub line: u32,
    pub block: u32,
    pub thread: u32,
    pub file: Text,
    pub message: Text,
}
