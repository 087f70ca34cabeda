//! NVIDIA GPUs.

mod chunk;
pub mod code;
mod context;
#[doc(hidden)]
pub mod driver;
mod memory;
mod module;
pub mod mps;
mod nvml;
pub mod software;
mod stream;
mod survey;

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, LazyLock, Once};

use context::Context;
pub(crate) use context::{ask_for_connections, is_chosen};
use driver::{self as cu, Object};
pub(super) use nvml::Nvml;
pub use survey::{Survey, survey};
use symheap_device::abi::{Handle, Image};

use super::plan::{Pick, not_usable};
use super::{Attached, Backend, Gpu, Module, Pinned, Queue, Uuid};
use crate::base::Reach;
use crate::bootstrap::Membership;
use crate::{Result, bail, ensure};

/// The number of clients on one GPU that every version of MPS allows.
const MPS_CLIENTS: usize = 48;

/// The GPUs of this process's PEs, and what they share.
pub(super) struct Platform {
    _job_pages: Arc<memory::Registration>,
    window: Arc<chunk::Window>,
    /// The context of each PE of this process, or `None` if it has no GPU.
    contexts: Vec<Option<Arc<Context>>>,
    survey: Survey,
    membership: Arc<Membership>,
    is_for_rdma: bool,
}

/// Surveys the GPUs, and fails unless one of them is usable.
pub fn find() -> Result<Survey> {
    let survey = survey()?;
    if survey.usable().next().is_none() {
        let why = |first: &survey::Found| {
            format!("the {} {}", first.gpu.name, first.flaw.unwrap_or_default())
        };
        bail!(
            Unavailable,
            "{}",
            survey.found.first().map_or("the driver shows no GPU".into(), why)
        );
    }
    Ok(survey)
}

/// Makes the primary context of the GPU with this CUDA ordinal current on this thread, as
/// `cudaSetDevice` does.
pub fn choose_gpu(ordinal: usize) -> Result<()> {
    let survey = find()?;
    let Some(found) = survey.usable().find(|found| found.gpu.ordinal == Some(ordinal)) else {
        bail!(Invalid, "GPU {ordinal} is not one of the {} usable ones", survey.usable().count());
    };
    Context::open(survey.driver, found, None)?.enter().map(context::Entered::stay)
}

impl Platform {
    pub fn open(
        survey: Survey,
        membership: &Arc<Membership>,
        picks: &[Option<Pick>],
        is_for_rdma: bool,
    ) -> Result<Self> {
        let usable: Vec<_> = survey.usable().collect();
        let (pes, under_mps) = (membership.job.local_pes().len(), survey.is_under_mps());
        ensure!(
            membership.link.is_none() || !under_mps || pes <= MPS_CLIENTS * usable.len(),
            Limit,
            "too many PEs: MPS takes {MPS_CLIENTS} processes on a GPU, and there are {pes} for {}",
            usable.len()
        );
        let (driver, gpus) = (survey.driver, usable.len());
        let (mut contexts, mut open) = (Vec::new(), Vec::<Arc<Context>>::new());
        for (pe, &pick) in membership.pes.clone().zip(picks) {
            let adopted = match pick {
                Some(Pick::Context(raw)) => Some(Object(raw)),
                Some(Pick::Current) => context::current(driver)?,
                _ => None,
            };
            let found = match (pick, adopted) {
                (None, _) => {
                    contexts.push(None);
                    continue;
                }
                (_, Some(raw)) => {
                    let device = context::device_of(driver, raw)?;
                    usable.iter().find(|found| found.device == device)
                }
                (Some(Pick::Number(number)), _) => usable.get(number),
                _ => usable.get(membership.job.host_rank(pe) % gpus),
            };
            let found = found.ok_or_else(|| not_usable(gpus).on(pe))?;
            let shared = open.iter().find(|context| context.device == found.device).cloned();
            let context =
                shared.map_or_else(|| Context::open(driver, found, adopted).map(Arc::new), Ok)?;
            open.push(Arc::clone(&context));
            contexts.push(Some(context));
        }
        for context in &open {
            context.has_room_for_pes(
                open.iter().filter(|other| Arc::ptr_eq(context, other)).count(),
            )?;
        }
        let job = &membership.job;
        Ok(Self {
            _job_pages: memory::Registration::shared(&open[0], job.kernel_pages())?,
            window: Arc::new(chunk::Window::reserve(
                &open,
                job.local_pes().len(),
                job.segment_shift(),
                0,
            )?),
            contexts,
            survey,
            membership: Arc::clone(membership),
            is_for_rdma,
        })
    }

    fn context(&self, me: usize) -> &Arc<Context> {
        self.contexts[me - self.membership.pes.start].as_ref().expect("the PE has a GPU")
    }

    pub(super) fn attach(&self, me: usize) -> Attached {
        let (context, window) = (self.context(me), Arc::clone(&self.window));
        let memory = memory::Memory::new(
            Arc::clone(context),
            window,
            Arc::clone(&self.membership),
            me,
            self.is_for_rdma,
        );
        let (backend, backing) = (Arc::new(Arc::clone(context)), Box::new(memory));
        Attached {
            backend,
            backing,
            segment: self.window.segment(self.membership.job.local_rank(me)),
        }
    }

    /// See [`Platform::reach`](super::Platform::reach).
    pub(super) fn reach(&self, me: usize, peers: &[(usize, Uuid)]) -> Vec<Reach> {
        let ours = &self.survey.found[self.context(me).device as usize];
        let nvml = std::cell::LazyCell::new(Nvml::open);
        let to_hidden = |pe: usize, uuid| {
            let reach = nvml.as_ref().and_then(|nvml| nvml.reach(ours.uuid, uuid));
            static SAID: Once = Once::new();
            if reach.is_none() && peers[0].0 == me {
                SAID.call_once(|| {
                    crate::say(&format!(
                        "warning: PE {me} has no access to the GPU of PE {pe}, so their data passes \
                         through host memory. For peer access, give each process access to all of the \
                         job's GPUs on its node, as `srun --gres-flags=allow-task-sharing` does."
                    ))
                });
            }
            reach.unwrap_or(Reach::Staged)
        };
        let reach = |&(pe, uuid): &(usize, Uuid)| {
            let theirs = self.survey.found.iter().find(|found| found.uuid == uuid);
            theirs.map_or_else(|| to_hidden(pe, uuid), |theirs| self.survey.reach(ours, theirs))
        };
        self.warn_of_time_slicing(me, peers);
        peers.iter().map(reach).collect()
    }

    fn warn_of_time_slicing(&self, me: usize, peers: &[(usize, Uuid)]) {
        let sharers = |uuid: Uuid| peers.iter().filter(|peer| peer.1 == uuid).count();
        if peers.iter().find(|peer| sharers(peer.1) > 1).is_some_and(|first| first.0 == me)
            && self.membership.link.is_some()
            && !self.context(me).under_mps
        {
            crate::say(&format!(
                "warning: {} processes share a GPU without MPS. Results are right, \
                 but the GPU runs one process at a time, so each wait for a peer takes \
                 milliseconds. See `symheap doctor`.",
                sharers(self.context(me).uuid)
            ));
        }
    }
}

impl Backend for Arc<Context> {
    fn info(&self) -> &Gpu {
        &self.gpu
    }

    fn uuid(&self) -> Uuid {
        self.uuid
    }

    fn holds(&self, at: usize) -> bool {
        self.memory_type(at) == cu::MEMORY_DEVICE
    }

    fn compute_percent(&self) -> usize {
        static PERCENT: LazyLock<usize> = LazyLock::new(|| {
            let limit = std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok();
            limit.and_then(|limit| limit.parse::<f64>().ok()).map_or(100, |limit| limit as usize)
        });
        if self.under_mps { *PERCENT } else { 100 }
    }

    fn knows(&self, at: usize) -> bool {
        self.memory_type(at) != 0
    }

    fn map_page(&self, at: usize) -> Result<Pinned> {
        Ok(Box::new(chunk::page(self, at)?))
    }

    fn finish_all(&self) -> Result<()> {
        // SAFETY: the context is current.
        Ok(unsafe { self.enter()?.cuCtxSynchronize() }?)
    }

    fn takes_remote_writes(&self) -> bool {
        self.orders_remote_writes || self.flushes_remote_writes
    }

    fn dma_buf(&self, range: Range<usize>) -> Option<OwnedFd> {
        let driver =
            self.enter().ok().filter(|it| it.attribute(cu::DEVICE_DMA_BUF, self.device) != 0)?;
        // SAFETY: the call writes one new descriptor to `file`, which is then ours.
        unsafe {
            let file = cu::output(|file| {
                driver.cuMemGetHandleForAddressRange(
                    file,
                    range.start,
                    range.len(),
                    cu::RANGE_DMA_BUF,
                    0,
                )
            });
            file.ok().map(|file| OwnedFd::from_raw_fd(file))
        }
    }

    fn flush_remote_writes(&self) -> Result<()> {
        if !self.orders_remote_writes && self.flushes_remote_writes {
            let (target, scope) = (cu::RDMA_FLUSH_CURRENT_CONTEXT, cu::RDMA_FLUSH_TO_ALL);
            // SAFETY: the context is current.
            unsafe { self.enter()?.cuFlushGPUDirectRDMAWrites(target, scope) }?;
        }
        Ok(())
    }

    fn become_default(&self) -> Result<()> {
        Context::become_default(self)
    }

    fn native_handle(&self) -> Option<*mut c_void> {
        Some(self.raw.0 as _)
    }

    fn create_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(stream::Stream::create(self)?))
    }

    fn max_queues(&self) -> usize {
        self.connections
    }

    unsafe fn adopt_queue(&self, native: *mut c_void) -> Result<Arc<dyn Queue>> {
        // SAFETY: `native` is a live stream that outlives the queue, as this function requires.
        Ok(Arc::new(unsafe { stream::Stream::adopt(self, Object(native as usize)) }?))
    }

    fn load(
        &self,
        image: &'static Image,
        handle: Handle,
        queue: &dyn Queue,
    ) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(module::Function::load(self, image, handle, queue)?))
    }

    unsafe fn init_module(
        &self,
        module: *mut c_void,
        handle: Handle,
        queue: &dyn Queue,
    ) -> Result<()> {
        // SAFETY: `module` is loaded in this context and `queue` is idle, as this function
        // requires.
        unsafe { module::set_handle(self, Object(module as usize), handle, queue) }
    }

    fn pin(&self, range: Range<usize>) -> Result<Pinned> {
        Ok(Box::new(memory::Registration::new(self, range)?))
    }
}
