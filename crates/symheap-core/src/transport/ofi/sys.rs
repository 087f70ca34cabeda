//! The part of libfabric's ABI that we use. Most of its calls are inline functions in C, which go
//! through an object's tables of function pointers.
//!
//! Constants have their C names without `FI_`, and fields have theirs. A field that begins with `_`
//! or is called `rest` stands for members that we do not use. A structure that only libfabric
//! allocates is declared as far as we read it. `tests/headers` compares all this with the headers.

use std::ffi::{c_char, c_int, c_void};

/// The API versions that these declarations are right for: 1.9 to 1.20.
pub const VERSIONS: std::ops::RangeInclusive<u32> = 1 << 16 | 9..=1 << 16 | 20;
/// The first that has [`OPT_CUDA_API_PERMITTED`], and the first that has [`MR_DMABUF`].
pub const WITH_CUDA_OPTION: u32 = 1 << 16 | 18;
pub const WITH_DMABUF: u32 = 1 << 16 | 20;

pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const READ: u64 = 1 << 8;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const REMOTE_CQ_DATA: u64 = 1 << 17;
pub const COMPLETION: u64 = 1 << 24;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const MR_DMABUF: u64 = 1 << 40;
pub const HMEM: u64 = 1 << 47;
pub const REMOTE_COMM: u64 = 1 << 52;
pub const CONTEXT: u64 = 1 << 59;
pub const CONTEXT2: u64 = 1 << 52;

pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;
pub const MR_ENDPOINT: c_int = 1 << 9;
pub const MR_HMEM: c_int = 1 << 10;

pub const EP_RDM: c_int = 3;
pub const THREAD_DOMAIN: c_int = 3;
pub const RM_ENABLED: c_int = 2;
pub const CQ_FORMAT_DATA: c_int = 3;
pub const WAIT_NONE: c_int = 0;
pub const WAIT_FD: c_int = 3;
pub const HMEM_CUDA: c_int = 1;
pub const SOCKADDR: u32 = 1;
pub const SOCKADDR_IN6: u32 = 3;
pub const GETWAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const OPT_ENDPOINT: c_int = 0;
pub const OPT_CUDA_API_PERMITTED: c_int = 10;
/// It came with libfabric 1.22. Earlier providers answer that they do not know it.
pub const OPT_MAX_MSG_SIZE: c_int = 12;
/// The status of a call that is to be tried again.
pub const AGAIN: c_int = -libc::EAGAIN;
pub const EAVAIL: c_int = 259;
pub const ADDR_UNSPEC: u64 = u64::MAX;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    _addrlens: [usize; 2],
    pub src_addr: *const libc::sockaddr,
    _dest_addr_and_handle: [usize; 2],
    pub tx_attr: *mut TxAttr,
    _rx_attr: usize,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    _caps_and_mode: [u64; 2],
    pub op_flags: u64,
    _orders: [u64; 2],
    pub inject_size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub r#type: c_int,
    _protocol: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: usize,
    pub name: *const c_char,
    pub threading: c_int,
    _progress: [c_int; 2],
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric_and_name: [usize; 2],
    pub prov_name: *const c_char,
}

#[derive(Default)]
#[repr(C)]
pub struct AvAttr {
    pub r#type: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub rest: [usize; 4],
}

#[derive(Default)]
#[repr(C)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub rest: [usize; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MrAttr {
    /// With [`MR_DMABUF`] this is the address of a `struct fi_mr_dmabuf`: a descriptor, an offset, a length
    /// and an address.
    pub mr_iov: usize,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub _context_and_auth_key: [usize; 3],
    pub iface: c_int,
    pub device: u64,
    /// Zeroed room for the members that later versions have added.
    pub rest: [usize; 4],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CqEntry {
    pub op_context: usize,
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct CqError {
    pub op_context: usize,
    pub _flags_to_olen: [usize; 6],
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: usize,
    /// The size of that data, and room for the members that later versions have added.
    pub rest: [usize; 3],
}

#[repr(C)]
pub struct RmaMessage {
    /// An address and a length.
    pub msg_iov: *const [usize; 2],
    pub desc: *const usize,
    pub iov_count: usize,
    pub addr: u64,
    /// An address, a length and a key.
    pub rma_iov: *const [u64; 3],
    pub rma_iov_count: usize,
    pub context: usize,
    pub data: u64,
}

/// Any object: a `struct fid`, followed by the fields of its class. Those point to tables of functions,
/// except in a memory region.
#[repr(C)]
pub struct Object {
    _class_and_context: [usize; 2],
    pub ops: *const Ops,
    pub fields: [usize; 0],
}

pub type Fid = *mut Object;
type Open<A> = unsafe extern "C" fn(Fid, *mut A, *mut Fid, usize) -> c_int;
type Unused = usize;

#[repr(C)]
pub struct Ops {
    _size: usize,
    pub close: unsafe extern "C" fn(Fid) -> c_int,
    pub bind: unsafe extern "C" fn(Fid, Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(Fid, c_int, *mut c_void) -> c_int,
}

/// One of an object's tables of functions.
pub trait Table {
    /// The position of the pointer to the table among the object's [`fields`](Object::fields).
    const INDEX: usize;
}

macro_rules! tables {
    ($($name:ident $index:literal { $($field:ident: $ty:ty,)* })*) => {$(
        #[repr(C)]
        pub struct $name { _size: usize, $(pub $field: $ty,)* }

        impl Table for $name {
            const INDEX: usize = $index;
        }
    )*};
}

tables! {
    FabricOps 0 {
        domain: Open<Info>,
        _others: [Unused; 3],
        trywait: unsafe extern "C" fn(Fid, *const Fid, c_int) -> c_int,
    }
    DomainOps 0 {
        av_open: Open<AvAttr>,
        cq_open: Open<CqAttr>,
        endpoint: Open<Info>,
    }
    MrOps 1 {
        _others: [Unused; 2],
        regattr: unsafe extern "C" fn(Fid, *const MrAttr, u64, *mut Fid) -> c_int,
    }
    AvOps 0 {
        insert: unsafe extern "C" fn(Fid, *const u8, usize, *mut u64, u64, usize) -> c_int,
    }
    CqOps 0 {
        read: unsafe extern "C" fn(Fid, *mut CqEntry, usize) -> isize,
        _readfrom: Unused,
        readerr: unsafe extern "C" fn(Fid, *mut CqError, u64) -> isize,
        _blocking: [Unused; 3],
        strerror: unsafe extern "C" fn(Fid, c_int, usize, *mut c_char, usize) -> *const c_char,
    }
    EpOps 0 {
        _cancel: Unused,
        getopt: unsafe extern "C" fn(Fid, c_int, c_int, *mut c_void, *mut usize) -> c_int,
        setopt: unsafe extern "C" fn(Fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    CmOps 1 {
        _setname: Unused,
        getname: unsafe extern "C" fn(Fid, *mut u8, *mut usize) -> c_int,
    }
    MsgOps 2 {
        recv: unsafe extern "C" fn(Fid, usize, usize, usize, u64, usize) -> isize,
        _other_receives: [Unused; 2],
        send: unsafe extern "C" fn(Fid, usize, usize, usize, u64, usize) -> isize,
        _other_sends: [Unused; 2],
        inject: unsafe extern "C" fn(Fid, *const u8, usize, u64) -> isize,
    }
    RmaOps 3 {
        _other_reads: [Unused; 2],
        readmsg: unsafe extern "C" fn(Fid, *const RmaMessage, u64) -> isize,
        _other_writes: [Unused; 2],
        writemsg: unsafe extern "C" fn(Fid, *const RmaMessage, u64) -> isize,
    }
}
