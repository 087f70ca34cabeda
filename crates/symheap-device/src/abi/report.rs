//! How a kernel tells the host why it stopped.

#![allow(missing_docs)]

/// Declares an enum that crosses to the host as a number, with the way back.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name { $($(#[$item_doc])* $item,)* }

        impl $name {
            /// The variant whose number is `code`.
            pub fn from_code(code: u32) -> Option<Self> {
                [$(Self::$item),*].get(code as usize).copied()
            }
        }
    };
}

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
        /// PE number, PEs
        NoSuchPe,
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
    }
}

coded! {
    /// The collectives. The low four bits of a header's digest name one.
    Call {
        Sync,
        Barrier,
        Reduce,
        ReduceScatter,
        Broadcast,
        Fcollect,
        Alltoall,
        Alltoallv,
    }
}

/// The abort word is zero while the job is well, else the PE that ended it plus one. This bit
/// says that the cause is in that PE's [`Report`].
pub const ABORT_BY_KERNEL: u32 = 1 << 31;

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
    pub line: u32,
    pub block: u32,
    pub thread: u32,
    pub file: Text,
    pub message: Text,
}
