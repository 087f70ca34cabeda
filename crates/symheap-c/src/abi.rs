//! What the core shares with the Python module, which is built from this file too. Programs never
//! see it, so it may change with every version.

// Each side reads fields that the other only writes.
#![allow(dead_code)]

use std::ffi::{c_char, c_int, c_long, c_void};
use std::marker::PhantomData;

/// `shmem_team_t`: a predefined team's number, or a team's index with a serial above it.
pub type Team = c_int;
/// `shmem_space_t`.
pub type Space = c_int;
/// `shmem_ctx_t`: from the low bits up, its place in the table, a serial, and its team's handle.
pub type Ctx = usize;
type Stream = *mut c_void;

/// What a function tells the core about itself: `struct site` of the generated source.
#[repr(C)]
pub struct Site {
    /// Of an element.
    pub size: u32,
    /// A `DataType`, if the type is one.
    pub kind: u32,
    /// An `AmoOp`, a `Code`, or for waits on several words: all, any or some.
    pub op: u32,
    pub call: u32,
    /// Whether the call blocks: it is not a test, an `_nbi` transfer or an atomic with no result.
    pub blocks: bool,
    pub name: [u8; 55],
    /// For `long double`.
    pub combine: Option<unsafe extern "C" fn(usize, usize, usize, usize)>,
    /// Takes the call's error, which then does not end the job.
    pub report: Option<extern "C" fn(Trouble, Text)>,
}

/// What sort of error a call has met.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Trouble {
    Invalid,
    OutOfMemory,
    Limit,
    Unavailable,
    System,
    Aborted,
    /// A PE has called `global_exit` with this status.
    Exit(c_int),
}

/// A collective's arguments: `struct data` of the generated source.
#[repr(C)]
pub struct Data {
    pub dst: usize,
    pub src: usize,
    pub count: usize,
    /// The root, or the two strides. For a collect, 1 and the size of the destination if that is known.
    pub more: [isize; 2],
}

/// `shmem_team_config_t`.
#[repr(C)]
pub struct TeamConfig {
    pub num_contexts: c_int,
}

/// `SHMEM_TEAM_NUM_CONTEXTS`, in the mask of a team's configuration.
pub const NUM_CONTEXTS: c_long = 1;

/// `shmem_space_config_t`.
#[repr(C)]
pub struct SpaceConfig {
    pub device_type: c_int,
    pub size: usize,
    pub flags: c_long,
}

/// In a configuration's flags, a NUMA node's number plus one lies above this many bits.
pub const NODE_SHIFT: u32 = 8;

/// Writes the file and line that the calling thread is at, and returns the length of that.
pub type Locate = extern "C" fn(&mut [u8; 256]) -> usize;

/// A `UniqueId`.
pub type Id = [u8; 120];

/// Where a process finds its job.
#[repr(C)]
pub enum Bootstrap<'a> {
    /// It was started in one, or is alone.
    Launcher,
    /// `machines` is 0 if that is not known.
    Id { id: &'a Id, pe: c_int, pes: c_int, machines: c_int },
    /// The environment has the numbers that are negative, and the texts that are empty.
    Tcp { nodes: c_int, node_id: c_int, pes_per_node: c_int, server: Text<'a>, secret: Text<'a> },
}

/// A slice of bytes, in a form that the two sides agree on.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text<'a> {
    at: usize,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Text<'a> {
    pub fn new(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self { at: bytes.as_ptr() as usize, len: bytes.len(), borrow: PhantomData }
    }

    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: `new` took both from a slice that is still borrowed.
        unsafe { std::slice::from_raw_parts(self.at as _, self.len) }
    }

    pub fn string(self) -> String {
        String::from_utf8_lossy(self.bytes()).into()
    }
}

/// A block that lasts until its `hold` is released.
#[derive(Default)]
#[repr(C)]
pub struct Held {
    pub at: usize,
    pub hold: usize,
    pub on_device: bool,
}

/// The size and the alignment of a block.
#[repr(C)]
pub struct Shape {
    pub count: usize,
    pub size: usize,
    pub align: usize,
}

macro_rules! table {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// The core's functions. Each takes a site first.
        #[repr(C)]
        pub struct Core {
            /// Of the library, with a zero at its end.
            pub version: &'static c_char,
            /// Gives back a block's hold, at any time.
            pub release: unsafe extern "C" fn(usize),
            $(pub $name: unsafe extern "C" fn(&Site, $($parameter),*) $(-> $result)?,)*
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
    abort(Text, c_int, bool);
    await_kernels();
    open_gpu(c_int) -> c_int;
    gpu_ordinal() -> c_int;
    count_gpus() -> usize;
    synchronize(Option<&Stream>);
    share_of_gpu(c_int) -> c_int;
    agree_launch(usize, c_int, c_int) -> c_int;

    check_handles(Team, Space);
    refuse(Team, Space, Text, Option<&Stream>);
    agree_on_dtype(Team, Space, &[u8; 16]);
    hold(Team, Space, &Shape, bool) -> Held;
    hold_copy(Team, usize, usize, &Shape) -> Held;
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
    watch(usize, c_int, u64) -> u64;
    watch_many(usize, usize, *mut usize, usize, c_int, usize, bool) -> usize;
    signal_fetch(usize) -> u64;
    set_lock(usize);
    test_lock(usize) -> c_int;
    clear_lock(usize);
    fence(Ctx);
    quiet(Ctx);
    pe_quiet(Ctx, *const c_int, usize);
    on_team(Team, Option<&Data>) -> c_int;

    p_on_stream(usize, u64, c_int, Stream);
    transfer_on_stream(bool, usize, usize, usize, Option<&usize>, u64, c_int, c_int, Stream);
    strided_on_stream(bool, usize, usize, isize, isize, usize, c_int, Stream);
    watch_on_stream(usize, usize, usize, c_int, u64, usize, Stream);
    quiet_on_stream(Stream);
    on_stream(Team, Option<&Data>, Stream) -> c_int;
}
