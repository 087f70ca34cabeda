//! One reliable endpoint of libfabric, with its queue of completions.
//!
//! It asks for no order, of messages or of completions, and works with any of the usual modes of
//! registration. One thread uses it at a time.

mod library;
mod sys;

use std::ffi::c_int;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use library::{Library, text};
pub use sys::CqEntry as Completion;
use sys::{Fid, Table};

use crate::bootstrap::secret::random;
use crate::{Error, Result, ensure};

/// The most bytes of an endpoint's name.
pub const NAME_BYTES: usize = 112;

/// An operation's context begins with this, which is the provider's until the operation completes.
pub type Scratch = [usize; 8];

/// An object that is closed on drop.
struct Owned(Fid);

// SAFETY: libfabric lets any thread use an object, if only one does at a time.
unsafe impl Send for Owned {}

impl Owned {
    /// # Safety
    /// The object has that table.
    unsafe fn table<T: Table>(&self) -> &T {
        // SAFETY: the caller's contract.
        unsafe { &*(self.field(T::INDEX) as *const T) }
    }

    /// # Safety
    /// The object has that many.
    unsafe fn field(&self, index: usize) -> usize {
        // SAFETY: the caller's contract.
        unsafe { (&raw const (*self.0).fields).cast::<usize>().add(index).read() }
    }

    fn ops(&self) -> &sys::Ops {
        // SAFETY: every object has these.
        unsafe { &*(*self.0).ops }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is open, and not used again.
        unsafe { (self.ops().close)(self.0) };
    }
}

/// Registered memory. It is dropped before its endpoint.
pub struct Region {
    _object: Owned,
    pub descriptor: usize,
    pub key: u64,
    /// How peers name its first byte.
    pub base: u64,
}

/// A range of a peer's [`Region`].
#[derive(Clone, Copy)]
pub struct Remote {
    pub peer: u64,
    pub address: u64,
    pub key: u64,
}

/// Fields are dropped in this order.
pub struct Endpoint {
    /// `None` once it is [shut](Self::shut).
    endpoint: Option<Owned>,
    queue: Owned,
    addresses: Owned,
    domain: Owned,
    fabric: Owned,
    library: &'static Library,
    wait: Option<RawFd>,
    mr_mode: c_int,
    key_mask: u64,
    pub provider: String,
    pub domain_name: String,
    pub inject_bytes: usize,
    pub max_bytes: usize,
    pub reaches_gpus: bool,
}

/// Of a call that returns a count or a negative code.
fn check(library: &Library, doing: &str, status: isize) -> Result<usize> {
    usize::try_from(status).map_err(|_| Error::system(doing)(library.explain(status as c_int)))
}

fn open(library: &Library, doing: &str, call: impl FnOnce(*mut Fid) -> c_int) -> Result<Owned> {
    let mut fid = null_mut();
    check(library, doing, call(&mut fid) as isize).map(|_| Owned(fid))
}

/// The contract of the calls that start an operation: `context` points at a [`Scratch`], and that
/// and the memory stay until it completes or the endpoint is shut. They say whether it has started,
/// which it may not have until more has completed.
#[allow(clippy::missing_safety_doc)]
impl Endpoint {
    /// For a job of `pes`, on the network that has the address `near` if there is a choice.
    pub fn open(near: IpAddr, pes: usize, wants_hmem: bool) -> Result<Self> {
        let library = Library::get()?;
        let offer = library.choose(near, wants_hmem)?;
        // SAFETY: an offer has all its parts, and each call gets what its manual page says.
        unsafe {
            let info = &mut *offer.0;
            let provider = text((*info.fabric).prov_name);
            let doing = &format!("open libfabric's provider {provider}");
            // Only writes ask for it. A message's answer says as much.
            (*info.tx).op_flags = 0;
            let fabric = open(library, doing, |out| (library.fabric)(info.fabric, out, 0))?;
            let domain = open(library, doing, |out| {
                (fabric.table::<sys::FabricOps>().domain)(fabric.0, offer.0, out, 0)
            })?;
            let (ops, kind) = (domain.table::<sys::DomainOps>(), (*info.domain).av_type);
            let mut attributes = sys::AvAttr { kind, count: pes, ..Default::default() };
            let addresses =
                open(library, doing, |out| (ops.av_open)(domain.0, &mut attributes, out, 0))?;
            let queue = |wait_obj| {
                let mut attributes =
                    sys::CqAttr { format: sys::CQ_FORMAT_MSG, wait_obj, ..Default::default() };
                open(library, doing, |out| (ops.cq_open)(domain.0, &mut attributes, out, 0))
            };
            let (queue, mut wait) = (queue(sys::WAIT_FD).or_else(|_| queue(sys::WAIT_NONE))?, -1);
            (queue.ops().control)(queue.0, sys::GETWAIT, (&raw mut wait).cast());
            let endpoint = open(library, doing, |out| (ops.endpoint)(domain.0, offer.0, out, 0))?;
            let sys::Ops { bind, control, .. } = endpoint.ops();
            check(library, doing, bind(endpoint.0, addresses.0, 0) as isize)?;
            check(library, doing, bind(endpoint.0, queue.0, sys::SEND | sys::RECV) as isize)?;
            check(library, doing, control(endpoint.0, sys::ENABLE, null_mut()) as isize)?;
            Ok(Self {
                endpoint: Some(endpoint),
                queue,
                addresses,
                domain,
                fabric,
                library,
                wait: (wait >= 0).then_some(wait),
                mr_mode: (*info.domain).mr_mode,
                key_mask: u64::MAX >> (64 - 8 * (*info.domain).mr_key_size.clamp(1, 8)),
                provider,
                domain_name: text((*info.domain).name),
                inject_bytes: (*info.tx).inject_size,
                max_bytes: (*info.ep).max_msg_size,
                reaches_gpus: info.caps & sys::HMEM != 0,
            })
        }
    }

    /// Ends all operations. None completes, and no more start.
    pub fn shut(&mut self) {
        self.endpoint = None;
    }

    pub fn is_shut(&self) -> bool {
        self.endpoint.is_none()
    }

    fn endpoint(&self) -> Result<&Owned> {
        self.endpoint.as_ref().ok_or_else(|| Error::system("use the network")("it is closed"))
    }

    /// What peers [`insert`](Self::insert), filled up with zeros.
    pub fn name(&self) -> Result<[u8; NAME_BYTES]> {
        let (endpoint, mut name, mut len) = (self.endpoint()?, [0; _], NAME_BYTES);
        // SAFETY: there is that much room.
        let status = unsafe {
            (endpoint.table::<sys::CmOps>().getname)(endpoint.0, name.as_mut_ptr(), &mut len)
        };
        check(self.library, "name the endpoint", status as isize).map(|_| name)
    }

    /// The address of the endpoint of that name.
    pub fn insert(&mut self, name: &[u8; NAME_BYTES]) -> Result<u64> {
        let (table, mut address) = (&self.addresses, 0);
        // SAFETY: a name of this provider.
        let count = unsafe {
            (table.table::<sys::AvOps>().insert)(table.0, name.as_ptr(), 1, &mut address, 0, 0)
        };
        ensure!(count == 1, System, "libfabric's provider {} refuses its address", self.provider);
        Ok(address)
    }

    /// Whether the local side of an operation must be registered.
    pub fn needs_region(&self, on_gpu: bool) -> bool {
        on_gpu || self.mr_mode & sys::MR_LOCAL != 0
    }

    /// Registers memory, which is that of the CUDA device `gpu` if there is one, for `access`.
    ///
    /// # Safety
    /// It stays mapped until the region is dropped.
    pub unsafe fn register(
        &mut self,
        range: Range<usize>,
        gpu: Option<usize>,
        access: Access,
    ) -> Result<Region> {
        let (doing, iov) =
            ("register memory with libfabric (see `ulimit -l`)", [range.start, range.len()]);
        let attributes = sys::MrAttr {
            iov: iov.as_ptr() as usize,
            iov_count: 1,
            access: match access {
                Access::Messages => sys::SEND | sys::RECV,
                Access::Source => sys::WRITE,
                Access::Sink => sys::READ,
                Access::Peers => sys::REMOTE_READ | sys::REMOTE_WRITE,
            },
            // One that cannot be guessed, and that is not the "no key" of all ones.
            requested_key: u64::from_ne_bytes(random()?) & self.key_mask >> 1,
            iface: gpu.map_or(0, |_| sys::HMEM_CUDA),
            device: gpu.unwrap_or(0) as u64,
            ..Default::default()
        };
        // SAFETY: the caller's contract. A region's fields are its descriptor and its key.
        unsafe {
            let register = self.domain.table::<sys::MrOps>().regattr;
            let object =
                open(self.library, doing, |out| register(self.domain.0, &attributes, 0, out))?;
            if self.mr_mode & sys::MR_ENDPOINT != 0 {
                let sys::Ops { bind, control, .. } = object.ops();
                check(self.library, doing, bind(object.0, self.endpoint()?.0, 0) as isize)?;
                check(self.library, doing, control(object.0, sys::ENABLE, null_mut()) as isize)?;
            }
            let base = if self.mr_mode & sys::MR_VIRT_ADDR != 0 { range.start as u64 } else { 0 };
            Ok(Region {
                descriptor: object.field(0),
                key: object.field(1) as u64,
                base,
                _object: object,
            })
        }
    }

    fn started(&self, doing: &str, status: isize) -> Result<bool> {
        if status == -libc::EAGAIN as isize {
            Ok(false)
        } else {
            check(self.library, doing, status).map(|_| true)
        }
    }

    pub unsafe fn receive(&mut self, local: Local, context: usize) -> Result<bool> {
        let (endpoint, Local { at, bytes, descriptor }) = (self.endpoint()?, local);
        // SAFETY: the caller's contract.
        let status = unsafe {
            (endpoint.table::<sys::MsgOps>().recv)(
                endpoint.0,
                at,
                bytes,
                descriptor,
                sys::ADDR_UNSPEC,
                context,
            )
        };
        self.started("receive", status)
    }

    pub unsafe fn send(&mut self, local: Local, peer: u64, context: usize) -> Result<bool> {
        let (endpoint, Local { at, bytes, descriptor }) = (self.endpoint()?, local);
        // SAFETY: the caller's contract.
        let status = unsafe {
            (endpoint.table::<sys::MsgOps>().send)(endpoint.0, at, bytes, descriptor, peer, context)
        };
        self.started("send", status)
    }

    /// Sends a copy of up to [`inject_bytes`](Self::inject_bytes), with no completion.
    pub fn inject(&mut self, bytes: &[u8], peer: u64) -> Result<bool> {
        let endpoint = self.endpoint()?;
        // SAFETY: reads the bytes now.
        let status = unsafe {
            (endpoint.table::<sys::MsgOps>().inject)(endpoint.0, bytes.as_ptr(), bytes.len(), peer)
        };
        self.started("send", status)
    }

    /// A write completes when its data is in the peer's memory.
    pub unsafe fn transfer(
        &mut self,
        is_write: bool,
        local: Local,
        remote: Remote,
        context: usize,
    ) -> Result<bool> {
        let endpoint = self.endpoint()?;
        let (near, far) =
            ([local.at, local.bytes], [remote.address, local.bytes as u64, remote.key]);
        let message = sys::RmaMessage {
            local: &near,
            descriptors: &local.descriptor,
            count: 1,
            peer: remote.peer,
            remote: &far,
            remote_count: 1,
            context,
            data: 0,
        };
        // SAFETY: the caller's contract.
        let status = unsafe {
            let ops = endpoint.table::<sys::RmaOps>();
            match is_write {
                true => {
                    (ops.writemsg)(endpoint.0, &message, sys::COMPLETION | sys::DELIVERY_COMPLETE)
                }
                false => (ops.readmsg)(endpoint.0, &message, sys::COMPLETION),
            }
        };
        self.started("transfer", status)
    }

    /// Makes progress, and gives the count of `completions`, or the context of an operation that has
    /// failed, if it has one, and why.
    pub fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, (usize, String)> {
        const AGAIN: c_int = -libc::EAGAIN;
        if self.is_shut() {
            return Ok(0);
        }
        // SAFETY: each call writes what it has room for.
        unsafe {
            let (queue, ops) = (self.queue.0, self.queue.table::<sys::CqOps>());
            match (ops.read)(queue, completions.as_mut_ptr(), completions.len()) as c_int {
                count @ 0.. => Ok(count as usize),
                AGAIN => Ok(0),
                code => {
                    let mut error = sys::CqError { code, ..Default::default() };
                    if code == -sys::EAVAIL {
                        (ops.readerr)(queue, &mut error, 0);
                    }
                    Err((error.context, self.library.explain(error.code)))
                }
            }
        }
    }

    /// A file that becomes readable when there is more to do, if the provider has one and has
    /// nothing to do now.
    pub fn quiescent(&mut self) -> Option<RawFd> {
        // SAFETY: a list of one queue.
        let is_idle = || unsafe { (self.fabric.table::<sys::FabricOps>().trywait)(self.fabric.0, &self.queue.0, 1) } == 0;
        self.wait.filter(|_| is_idle())
    }
}

/// What a region is for.
pub enum Access {
    Messages,
    /// The local side of a write.
    Source,
    /// The local side of a read.
    Sink,
    Peers,
}

/// The local side of an operation.
#[derive(Clone, Copy)]
pub struct Local {
    at: usize,
    bytes: usize,
    descriptor: usize,
}

impl Local {
    pub fn new(at: usize, bytes: usize, region: &Option<Region>) -> Self {
        Self { at, bytes, descriptor: region.as_ref().map_or(0, |region| region.descriptor) }
    }
}
