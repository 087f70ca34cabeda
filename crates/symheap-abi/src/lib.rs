//! The private interface between libsymheap and the Python extension module, which loads it.
//!
//! Programs never see this interface, so any version may change it. The module checks
//! [`FunctionTable::version`] and [`FunctionTable::layout`] before it calls anything.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::marker::PhantomData;

/// `shmem_team_t`: a predefined team's number, or a team's index with a serial number above it.
pub type Team = c_int;
/// `shmem_space_t`.
pub type Space = c_int;
/// `shmem_ctx_t`: from the low bits up, a table index, a serial number, and the team's handle.
pub type Ctx = usize;
type Stream = *mut c_void;

/// `SHMEM_TEAM_WORLD`.
pub const TEAM_WORLD: Team = 0;
/// `SHMEM_TEAM_GPU`, the first of the three predefined teams of the device space.
pub const TEAM_GPU: Team = 16;
/// `SHMEM_TEAM_INVALID`.
pub const TEAM_INVALID: Team = -1;
/// `SHMEM_SPACE_DEFAULT`, the host heap.
pub const SPACE_DEFAULT: Space = 0;
/// `SHMEM_SPACE_DEVICE`. The handles of created spaces follow it.
pub const SPACE_DEVICE: Space = 1;
/// `SHMEM_SPACE_INVALID`.
pub const SPACE_INVALID: Space = -1;
/// `SHMEM_CTX_DEFAULT`.
pub const CTX_DEFAULT: Ctx = 1;
/// `SHMEM_CTX_INVALID`.
pub const CTX_INVALID: Ctx = 0;

/// A [`Site::op`] for the average, which is no `Code`.
pub const OP_AVERAGE: u32 = 0x80;
/// Added to the `Code` in a [`Site::op`] if the elements are bools.
pub const OP_LOGICAL: u32 = 0x40;

/// A fingerprint of this interface. It covers every declaration in this file, and the version of
/// the device library's layout, whose codes a [`Site`] carries.
pub const LAYOUT: u64 =
    hash_code(include_bytes!("lib.rs")) ^ symheap_device::abi::LAYOUT_VERSION as u64;

/// Returns the FNV-1a hash of Rust source without its white space and line comments.
const fn hash_code(mut source: &[u8]) -> u64 {
    let (mut hash, mut in_comment) = (0xcbf2_9ce4_8422_2325_u64, false);
    while let [byte, rest @ ..] = source {
        in_comment = *byte != b'\n' && (in_comment || matches!(source, [b'/', b'/', ..]));
        if !in_comment && !byte.is_ascii_whitespace() {
            hash = (hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3);
        }
        source = rest;
    }
    hash
}

/// Describes the C or Python function that is being called: `struct site` of the generated source.
#[repr(C)]
pub struct Site {
    /// The size of an element in bytes.
    pub size: u32,
    /// The code of the element's `DataType`, if it has one.
    pub dtype: u32,
    /// The code of the atomic or the reduction. For a wait on several words it is all, any or some.
    pub op: u32,
    /// The code of the collective.
    pub call: u32,
    /// Whether the call blocks. Tests, `_nbi` transfers and non-fetching atomics do not.
    pub blocks: bool,
    /// The function's name, padded with zeros.
    pub name: [u8; 55],
    /// The reduction loop for `long double`, which Rust lacks.
    pub combine: Option<unsafe extern "C" fn(usize, usize, usize, usize)>,
    /// If set, this receives the call's error, and the error does not end the job.
    pub report: Option<extern "C" fn(ErrorCode, ByteSlice)>,
}

/// The kind of a call's error.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum ErrorCode {
    /// An argument or a setting is wrong.
    Invalid,
    /// A heap cannot grow.
    OutOfMemory,
    /// There are too many PEs, teams, contexts or blocks.
    Limit,
    /// There is no GPU, or it lacks a feature.
    Unavailable,
    /// The operating system or the driver has failed.
    System,
    /// The job has ended because a PE failed.
    Aborted,
    /// A PE has called `global_exit` with this status.
    Exit(c_int),
}

/// A collective's arguments: `struct data` of the generated source.
#[repr(C)]
pub struct CollectiveData {
    /// The address of the destination.
    pub dst: usize,
    /// The address of the source.
    pub src: usize,
    /// The number of elements that a member sends to one other.
    pub count: usize,
    /// The root, or the two strides. For a collect whose destination has a known size, 1 and that
    /// size.
    pub more: [isize; 2],
}

/// The arguments of an all-to-all of unequal parts: `struct parts` of the generated source.
#[repr(C)]
pub struct AlltoallvData {
    /// The address of the destination.
    pub dst: usize,
    /// Its length in elements.
    pub room: usize,
    /// The address of the count from each member.
    pub recv: usize,
    /// The address of the source.
    pub src: usize,
    /// Its length in elements.
    pub len: usize,
    /// The address of the count for each member.
    pub send: usize,
    /// Whether the GPU reads `send` and writes `recv`. Otherwise the call reads both.
    pub on_device: bool,
}

/// A send or a receive: `struct message` of the generated source.
#[repr(C)]
pub struct MessageData {
    /// The address of the buffer.
    pub at: usize,
    /// The number of elements.
    pub count: usize,
    /// The other side's number in the team.
    pub peer: c_int,
}

/// `shmem_team_config_t`.
#[repr(C)]
pub struct TeamConfig {
    /// The number of contexts that the program expects to create.
    pub num_contexts: c_int,
}

/// `SHMEM_TEAM_NUM_CONTEXTS`, in the mask of a team's configuration.
pub const NUM_CONTEXTS: c_long = 1;

/// `shmem_space_config_t`.
#[repr(C)]
pub struct SpaceConfig {
    /// A `shmem_device_type_t`.
    pub device_type: c_int,
    /// The size of the space on each PE, in bytes.
    pub size: usize,
    /// The NUMA node: see [`NODE_SHIFT`].
    pub flags: c_long,
}

/// A space's flags hold its NUMA node's number plus one, shifted left by this many bits.
pub const NODE_SHIFT: u32 = 8;

/// Writes the calling thread's current `file:line`, and returns the length of that text.
pub type Locate = extern "C" fn(&mut [u8; 256]) -> usize;

/// The bytes of a `UniqueId`.
pub type Id = [u8; 120];

/// How a process finds its job.
#[repr(C)]
pub enum Bootstrap<'a> {
    /// A launcher has started the process, or it runs alone.
    Launcher,
    /// The processes share a unique id. `nodes` is 0 if their number is not known.
    Id {
        /// The id.
        id: &'a Id,
        /// This PE's number.
        pe: c_int,
        /// The number of PEs.
        pes: c_int,
        /// The number of nodes.
        nodes: c_int,
    },
    /// The nodes connect over TCP. Negative numbers and empty strings are taken from the
    /// environment.
    Tcp {
        /// The number of nodes, this node's number, and its number of processes.
        numbers: [c_int; 3],
        /// The `HOST:PORT` at which node 0 listens.
        server: ByteSlice<'a>,
        /// The secret that the nodes share.
        secret: ByteSlice<'a>,
    },
}

/// A `&[u8]` with a fixed layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ByteSlice<'a> {
    at: usize,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> ByteSlice<'a> {
    /// Borrows `bytes`.
    pub fn new(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self { at: bytes.as_ptr() as usize, len: bytes.len(), borrow: PhantomData }
    }

    /// Returns the borrowed slice.
    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: `new` took both from a slice that is still borrowed.
        unsafe { std::slice::from_raw_parts(self.at as _, self.len) }
    }

    /// Copies the bytes to a string, replacing invalid UTF-8.
    pub fn string(self) -> String {
        String::from_utf8_lossy(self.bytes()).into()
    }
}

/// A block that stays allocated until its reference is released.
#[derive(Default)]
#[repr(C)]
pub struct Allocation {
    /// The block's address.
    pub at: usize,
    /// The reference, for [`FunctionTable::release`].
    pub reference: usize,
    /// Whether the block is in device memory.
    pub on_device: bool,
}

/// The size and the alignment of a block to allocate.
#[repr(C)]
pub struct BlockRequest {
    /// The number of elements.
    pub count: usize,
    /// The size of an element in bytes.
    pub size: usize,
    /// The block's alignment in bytes.
    pub align: usize,
}

macro_rules! table {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions. All but `release` take a call site first, which the library
        /// wraps in a type `S` of its own.
        #[repr(C)]
        pub struct FunctionTable<S = Site> {
            /// The library's version, as a C string. This field comes first in every version.
            pub version: &'static c_char,
            /// The library's [`LAYOUT`]. This field comes second in every version.
            pub layout: u64,
            /// Releases a reference to a block. It may be called at any time, even after
            /// finalisation.
            pub release: unsafe extern "C" fn(usize),
            $(
                #[doc = concat!("The `", stringify!($name), "` function of `symheap-c`.")]
                pub $name: unsafe extern "C" fn(&S, $($parameter),*) $(-> $result)?,
            )*
        }
    };
}

table! {
    embed(&Bootstrap, extern "C" fn() -> bool, Locate) -> c_int;
    new_id(&mut Id);
    is_multi_node() -> bool;
    ready();
    init_status() -> c_int;
    is_running() -> bool;
    finalize();
    abort(ByteSlice, c_int, bool);
    time_out(ByteSlice);
    longest_stream_wait() -> f64;
    await_kernels();
    open_gpu(c_int) -> c_int;
    gpu_ordinal() -> c_int;
    count_gpus() -> usize;
    synchronize(Option<&Stream>);
    share_of_gpu(c_int) -> c_int;
    agree_launch(usize, c_int, c_int) -> c_int;

    check_handles(Team, Space);
    refuse(Team, Space, ByteSlice, Option<&Stream>);
    agree_on_dtype(Team, Space, &[u8; 16]);
    allocate_ref(Team, Space, &BlockRequest, bool) -> Allocation;
    allocate_copy(Team, usize, usize, &BlockRequest) -> Allocation;
    trim() -> usize;
    buffer_register_symmetric_at_preferred_address(usize, usize, usize, c_int) -> usize;
    buffer_unregister_symmetric(usize, usize) -> c_int;
    is_symmetric(usize, usize) -> bool;
    addr_accessible(usize, c_int) -> c_int;
    team_ptr(Team, usize, c_int) -> usize;
    space_create(&SpaceConfig, &mut Space, &mut Team) -> c_int;
    space_destroy(Space) -> c_int;
    space_get_team(Space, &mut Team) -> c_int;
    space_get_caps(Space, &mut u64) -> c_int;

    team_my_pe(Team) -> c_int;
    team_n_pes(Team) -> c_int;
    team_translate_pe(Team, c_int, Team) -> c_int;
    team_split_strided(Team, c_int, c_int, c_int, Option<&TeamConfig>, c_long, &mut Team) -> c_int;
    team_split_2d(Team, c_int, Option<&TeamConfig>, c_long, &mut Team, Option<&TeamConfig>, c_long, &mut Team) -> c_int;
    team_create(*const c_int, c_int, &mut Team) -> c_int;
    team_get_uniqueid(Option<&mut u64>) -> c_int;
    team_init(&mut Team, u64, c_int, c_int, c_int) -> c_int;
    team_get_config(Team, c_long, *mut TeamConfig) -> c_int;
    team_destroy(Team);
    team_create_ctx(Team, c_long, &mut Ctx) -> c_int;
    ctx_get_team(Ctx, &mut Team) -> c_int;
    ctx_destroy(Ctx);
    session(Ctx);

    p(Ctx, usize, u64, c_int);
    g(Ctx, usize, c_int) -> u64;
    put(Ctx, usize, usize, usize, c_int);
    get(Ctx, usize, usize, usize, c_int);
    strided(Ctx, bool, usize, usize, isize, isize, usize, usize, c_int);
    put_signal(Ctx, usize, usize, usize, usize, u64, c_int, c_int);
    signal(Ctx, usize, u64, c_int, c_int);
    atomic(Ctx, usize, u64, u64, c_int) -> u64;
    deliver(usize, usize);
    wait(usize, c_int, u64) -> u64;
    wait_many(usize, usize, *mut usize, usize, c_int, usize, bool) -> usize;
    signal_fetch(usize) -> u64;
    set_lock(usize);
    test_lock(usize) -> c_int;
    clear_lock(usize);
    fence(Ctx);
    quiet(Ctx);
    pe_quiet(Ctx, *const c_int, usize);
    on_team(Team, Option<&CollectiveData>) -> c_int;

    p_on_stream(usize, u64, c_int, Stream);
    transfer_on_stream(bool, usize, usize, usize, Option<&usize>, u64, c_int, c_int, Stream);
    strided_on_stream(bool, usize, usize, isize, isize, usize, c_int, Stream);
    wait_on_stream(usize, usize, usize, c_int, u64, usize, Stream);
    quiet_on_stream(Stream);
    on_stream(Team, Option<&CollectiveData>, Stream) -> c_int;
    alltoallv(Team, &AlltoallvData, Option<&Stream>) -> c_int;
    send_recv(Team, Option<&MessageData>, Option<&MessageData>, Stream) -> c_int;
}

#[cfg(test)]
mod tests {
    use super::hash_code;

    #[test]
    fn the_fingerprint_follows_declarations_and_ignores_comments() {
        let hash = hash_code(b"put(Ctx, usize);\nget(Ctx);");
        assert_eq!(hash, hash_code(b"/// Puts.\nput(Ctx,\n    usize); // Copies.\nget(Ctx);\n"));
        assert_ne!(hash, hash_code(b"get(Ctx);\nput(Ctx, usize);"));
        assert_ne!(hash, hash_code(b"put(Ctx, usize);\nget(Ctx, bool);"));
    }
}
