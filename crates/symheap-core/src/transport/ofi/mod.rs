//! The [`Transport`] on libfabric (OFI): one `FI_EP_RDM` endpoint and its completion queue.
//!
//! It asks for no ordering of messages or completions, and supports all the usual `mr_mode` bits.

mod library;
mod sys;

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use library::{Library, text};
use sys::{Fid, Table};

use super::Transport;
use super::interface::{Access, Buffer, Completion, Failed, GpuMemory, Properties, Region, Rma};
use super::nic::Wishes;
use crate::base::system::random;
use crate::job::NAME_BYTES;
use crate::{Error, Result, ensure, lock};

/// An open libfabric object, which is closed on drop.
struct Owned(Fid);

// SAFETY: under `FI_THREAD_DOMAIN` any thread may use an object, provided that one does at a time.
unsafe impl Send for Owned {}

impl Owned {
    /// Returns one of the object's tables of functions.
    ///
    /// # Safety
    /// The object is of the class that has the table `T`.
    unsafe fn table<T: Table>(&self) -> &T {
        // SAFETY: in that class, field `T::INDEX` points to a `T` that outlives the object.
        unsafe { &*(self.field(T::INDEX) as *const T) }
    }

    /// Reads a word of those that follow the object's `struct fid`.
    ///
    /// # Safety
    /// The object has more than `index` such words.
    unsafe fn field(&self, index: usize) -> usize {
        // SAFETY: the object is open, and `index` is within it, as this function requires.
        unsafe { (&raw const (*self.0).fields).cast::<usize>().add(index).read() }
    }

    fn ops(&self) -> &sys::Ops {
        // SAFETY: every open object begins with a `struct fid`, whose `ops` is valid.
        unsafe { &*(*self.0).ops }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        unsafe { (self.ops().close)(self.0) };
    }
}

/// Fields are dropped in this order, each object before the one that it was opened from.
pub struct Endpoint {
    /// This is `None` once it is [closed](Transport::close).
    endpoint: Option<Owned>,
    /// The regions that are bound to the endpoint, and so have to be closed before it.
    bound: Vec<Weak<Mutex<Option<Owned>>>>,
    queue: Owned,
    address_vector: Owned,
    domain: Owned,
    fabric: Owned,
    library: &'static Library,
    /// The completion queue's wait object, if the provider has one.
    wait_fd: Option<RawFd>,
    mr_mode: c_int,
    /// The bits that a memory key may have.
    key_mask: u64,
    properties: Properties,
}

impl Endpoint {
    /// Opens an endpoint for a job of `pes` PEs, on the NIC that best suits the `wishes`.
    pub fn open(wishes: &Wishes, pes: usize) -> Result<Self> {
        let library = Library::get()?;
        let chosen = library.choose(wishes)?;
        // SAFETY: libfabric fills in all attribute structures of an `fi_info`. Each table is read from
        // an object of its class, and each call gets open objects and attributes that outlive it.
        unsafe {
            let info = &mut *chosen.0;
            let (domain_attr, provider) = (&*info.domain_attr, text((*info.fabric_attr).prov_name));
            let doing = &format!("open libfabric's provider {provider}");
            // Only RMA writes ask for delivery completion. Messages have our own acknowledgements.
            (*info.tx_attr).op_flags = 0;
            let fabric = library.open(doing, |out| (library.fabric)(info.fabric_attr, out, 0))?;
            let open_domain = fabric.table::<sys::FabricOps>().domain;
            let domain = library.open(doing, |out| open_domain(fabric.0, chosen.0, out, 0))?;
            let ops = domain.table::<sys::DomainOps>();
            let mut attr =
                sys::AvAttr { r#type: domain_attr.av_type, count: pes, ..Default::default() };
            let address_vector =
                library.open(doing, |out| (ops.av_open)(domain.0, &mut attr, out, 0))?;
            let queue = |wait_obj| {
                let mut attr =
                    sys::CqAttr { format: sys::CQ_FORMAT_DATA, wait_obj, ..Default::default() };
                library.open(doing, |out| (ops.cq_open)(domain.0, &mut attr, out, 0))
            };
            let (queue, mut wait_fd) =
                (queue(sys::WAIT_FD).or_else(|_| queue(sys::WAIT_NONE))?, -1);
            (queue.ops().control)(queue.0, sys::GETWAIT, (&raw mut wait_fd).cast());
            let endpoint = library.open(doing, |out| (ops.endpoint)(domain.0, chosen.0, out, 0))?;
            let sys::Ops { bind, control, .. } = endpoint.ops();
            library.check(doing, bind(endpoint.0, address_vector.0, 0))?;
            library.check(doing, bind(endpoint.0, queue.0, sys::SEND | sys::RECV))?;
            // A copy by the CUDA runtime would wait for kernels, which may be waiting for the network.
            let forbid_cuda = || {
                let (setopt, no) = (endpoint.table::<sys::EpOps>().setopt, false);
                let option = sys::OPT_CUDA_API_PERMITTED;
                setopt(endpoint.0, sys::OPT_ENDPOINT, option, (&raw const no).cast(), 1) == 0
            };
            let reaches_gpus = info.caps & sys::HMEM != 0
                && (library.api() < sys::WITH_CUDA_OPTION || forbid_cuda());
            // `cxi` and `efa-direct` report a size too, but their RMA takes no data without further set-up.
            let has_immediate_data = domain_attr.cq_data_size >= size_of::<u32>()
                && (provider == "tcp" || provider.ends_with("ofi_rxm"));
            library.check(doing, control(endpoint.0, sys::ENABLE, null_mut()))?;
            // On EFA a message is shorter than an RMA operation, and only this option says so.
            let (mut message_bytes, mut size) = ((*info.ep_attr).max_msg_size, size_of::<usize>());
            let (getopt, value) =
                (endpoint.table::<sys::EpOps>().getopt, (&raw mut message_bytes).cast());
            getopt(endpoint.0, sys::OPT_ENDPOINT, sys::OPT_MAX_MSG_SIZE, value, &mut size);
            Ok(Self {
                endpoint: Some(endpoint),
                bound: Vec::new(),
                queue,
                address_vector,
                domain,
                fabric,
                library,
                wait_fd: (wait_fd >= 0).then_some(wait_fd),
                mr_mode: domain_attr.mr_mode,
                key_mask: u64::MAX >> (64 - 8 * domain_attr.mr_key_size.clamp(1, 8)),
                properties: Properties {
                    provider,
                    nic: text(domain_attr.name),
                    inject_bytes: (*info.tx_attr).inject_size,
                    message_bytes,
                    max_bytes: (*info.ep_attr).max_msg_size,
                    registers_local: domain_attr.mr_mode & sys::MR_LOCAL != 0,
                    reaches_gpus,
                    has_immediate_data,
                },
            })
        }
    }

    fn endpoint(&self) -> Result<&Owned> {
        self.endpoint.as_ref().ok_or_else(|| Error::system("use the network")("it is closed"))
    }

    /// Calls `post` with the endpoint, and returns whether its operation has started.
    fn post(&self, doing: &str, post: impl FnOnce(&Owned) -> isize) -> Result<bool> {
        match post(self.endpoint()?) as c_int {
            sys::AGAIN => Ok(false),
            status => self.library.check(doing, status).map(|()| true),
        }
    }
}

impl Transport for Endpoint {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn name(&self) -> Result<[u8; NAME_BYTES]> {
        let (ep, mut name, mut len) = (self.endpoint()?, [0; _], NAME_BYTES);
        // SAFETY: an endpoint has this table, and `name` has room for `len` bytes.
        let status =
            unsafe { (ep.table::<sys::CmOps>().getname)(ep.0, name.as_mut_ptr(), &mut len) };
        self.library.check("name the endpoint", status).map(|()| name)
    }

    fn resolve(&mut self, name: &[u8; NAME_BYTES]) -> Result<u64> {
        let (av, mut handle, provider) = (&self.address_vector, 0, &self.properties.provider);
        // SAFETY: an address vector has this table, and all names in a job are from this provider.
        let count =
            unsafe { (av.table::<sys::AvOps>().insert)(av.0, name.as_ptr(), 1, &mut handle, 0, 0) };
        ensure!(count == 1, System, "libfabric's provider {provider} refuses its address");
        Ok(handle)
    }

    unsafe fn register(
        &mut self,
        memory: Range<usize>,
        gpu: Option<GpuMemory>,
        access: Access,
    ) -> Result<Region> {
        let (library, doing) = (self.library, "register memory with libfabric (see `ulimit -l`)");
        let iov = [memory.start, memory.len()];
        let attr = sys::MrAttr {
            mr_iov: iov.as_ptr() as usize,
            iov_count: 1,
            access: match access {
                Access::Messages => sys::SEND | sys::RECV,
                Access::Heap => sys::READ | sys::WRITE | sys::REMOTE_READ | sys::REMOTE_WRITE,
            },
            // The key must be hard to guess, and must not be all ones, which is `FI_KEY_NOTAVAIL`.
            requested_key: u64::from_ne_bytes(random()?) & self.key_mask >> 1,
            iface: gpu.map_or(0, |_| sys::HMEM_CUDA),
            device: gpu.map_or(0, |gpu| gpu.ordinal as u64),
            ..Default::default()
        };
        // SAFETY: a domain has this table, and the memory outlives the region, as this function
        // requires. A `fid_mr` has two fields, its descriptor and its key.
        unsafe {
            let register = self.domain.table::<sys::MrOps>().regattr;
            let open =
                |attr, flags| library.open(doing, |out| register(self.domain.0, &attr, flags, out));
            let file =
                gpu.and_then(|gpu| gpu.dma_buf).filter(|_| library.api() >= sys::WITH_DMABUF);
            let dma_buf =
                file.map(|file| [file.as_raw_fd() as usize, 0, memory.len(), memory.start]);
            let by_file = dma_buf.as_ref().and_then(|dma_buf| {
                open(sys::MrAttr { mr_iov: dma_buf.as_ptr() as usize, ..attr }, sys::MR_DMABUF).ok()
            });
            // A NIC or a kernel without dma-buf may still reach the memory by its address.
            let mr = by_file.map_or_else(|| open(attr, 0), Ok)?;
            if self.mr_mode & sys::MR_ENDPOINT != 0 {
                library.check(doing, (mr.ops().bind)(mr.0, self.endpoint()?.0, 0))?;
                library.check(doing, (mr.ops().control)(mr.0, sys::ENABLE, null_mut()))?;
            }
            let base = if self.mr_mode & sys::MR_VIRT_ADDR != 0 { memory.start as u64 } else { 0 };
            let (descriptor, key) = (mr.field(0), mr.field(1) as u64);
            let mr = Arc::new(Mutex::new(Some(mr)));
            if self.mr_mode & sys::MR_ENDPOINT != 0 {
                self.bound.retain(|mr| mr.strong_count() > 0);
                self.bound.push(Arc::downgrade(&mr));
            }
            Ok(Region { descriptor, key, base, _registration: Box::new(mr) })
        }
    }

    unsafe fn receive(&mut self, buffer: Buffer, context: usize) -> Result<bool> {
        let Buffer { at, bytes, descriptor } = buffer;
        // SAFETY: an endpoint has this table, and the buffer and the context outlive the operation.
        self.post("receive", |ep| unsafe {
            (ep.table::<sys::MsgOps>().recv)(ep.0, at, bytes, descriptor, sys::ADDR_UNSPEC, context)
        })
    }

    unsafe fn send(&mut self, buffer: Buffer, peer: u64, context: usize) -> Result<bool> {
        let Buffer { at, bytes, descriptor } = buffer;
        // SAFETY: an endpoint has this table, and the buffer and the context outlive the operation.
        self.post("send", |ep| unsafe {
            (ep.table::<sys::MsgOps>().send)(ep.0, at, bytes, descriptor, peer, context)
        })
    }

    fn inject(&mut self, bytes: &[u8], peer: u64) -> Result<bool> {
        // SAFETY: an endpoint has this table, and `fi_inject` copies the slice before it returns.
        self.post("send", |ep| unsafe {
            (ep.table::<sys::MsgOps>().inject)(ep.0, bytes.as_ptr(), bytes.len(), peer)
        })
    }

    unsafe fn rma(&mut self, rma: Rma, context: usize) -> Result<bool> {
        let Buffer { at, bytes, descriptor } = rma.local;
        let (local, remote) = ([at, bytes], [rma.address, bytes as u64, rma.key]);
        let message = sys::RmaMessage {
            msg_iov: &local,
            desc: &descriptor,
            iov_count: 1,
            addr: rma.peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context,
            data: rma.immediate.unwrap_or(0).into(),
        };
        let flags = sys::COMPLETION | rma.immediate.map_or(0, |_| sys::REMOTE_CQ_DATA);
        // SAFETY: an endpoint has this table, and the buffer and the context outlive the operation.
        self.post("transfer", |ep| unsafe {
            let ops = ep.table::<sys::RmaOps>();
            match rma.is_write {
                true => (ops.writemsg)(ep.0, &message, flags | sys::DELIVERY_COMPLETE),
                false => (ops.readmsg)(ep.0, &message, flags),
            }
        })
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failed> {
        if self.is_closed() {
            return Ok(0);
        }
        let mut entries = [sys::CqEntry::default(); 8];
        let most = entries.len().min(completions.len());
        // SAFETY: a completion queue has this table.
        let (queue, ops) = (self.queue.0, unsafe { self.queue.table::<sys::CqOps>() });
        // SAFETY: `entries` has room for `most` entries of the queue's format.
        match unsafe { (ops.read)(queue, entries.as_mut_ptr(), most) } as c_int {
            sys::AGAIN => Ok(0),
            count @ 0.. => {
                for (completion, entry) in completions.iter_mut().zip(&entries[..count as usize]) {
                    let immediate =
                        (entry.flags & sys::REMOTE_WRITE != 0).then_some(entry.data as u32);
                    *completion =
                        Completion { context: entry.op_context, len: entry.len, immediate };
                }
                Ok(count as usize)
            }
            err => {
                let mut error = sys::CqError { err, ..Default::default() };
                if err == -sys::EAVAIL {
                    // SAFETY: `error` is at least as large as any version's `fi_cq_err_entry`.
                    unsafe { (ops.readerr)(queue, &mut error, 0) };
                }
                let mut cause = self.library.explain(error.err);
                if error.prov_errno != 0 {
                    let (code, mut room) = (error.prov_errno, [0; 256]);
                    // SAFETY: the code and the data are those of the latest error, and `room` has the
                    // size that is given. The result is null or a C string.
                    let own = unsafe {
                        text((ops.strerror)(
                            queue,
                            code,
                            error.err_data,
                            room.as_mut_ptr(),
                            room.len() - 1,
                        ))
                    };
                    cause += &format!(" (the provider's error {code}: {own})");
                }
                Err(Failed { context: error.op_context, cause })
            }
        }
    }

    fn wait_fd(&mut self) -> Option<RawFd> {
        // SAFETY: a fabric has this table, and the list holds one open queue of that fabric.
        self.wait_fd.filter(|_| unsafe {
            (self.fabric.table::<sys::FabricOps>().trywait)(self.fabric.0, &self.queue.0, 1) == 0
        })
    }

    fn close(&mut self) {
        self.bound.drain(..).filter_map(|mr| mr.upgrade()).for_each(|mr| drop(lock(&mr).take()));
        self.endpoint = None;
    }

    fn is_closed(&self) -> bool {
        self.endpoint.is_none()
    }
}
