//! NVIDIA GPUs.

pub mod code;
mod context;
mod driver;
mod memory;
mod module;
mod stream;
mod survey;

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use context::Context;
use driver::{self as cu, Object};
pub use survey::{Survey, survey};
use symheap_device::abi::{Handle, Image};

use super::{Attached, Backend, Choice, Gpu, Module, Pinned, Queue};
use crate::bootstrap::Membership;
use crate::error::{bail, ensure};
use crate::exchange::{Call, Exchange};
use crate::{Error, ErrorKind, Placement, Result};

/// What every version of MPS allows.
const MPS_CLIENTS: usize = 48;

/// The GPUs of this process's PEs, and what they share.
pub struct Platform {
    _job_pages: memory::Registration,
    window: Arc<memory::Window>,
    /// Of each PE of this process.
    contexts: Vec<Arc<Context>>,
    survey: Survey,
    membership: Arc<Membership>,
}

impl Platform {
    /// The GPUs, if one of them is usable.
    pub fn find(membership: &Membership) -> Result<Survey> {
        context::ask_for_connections(membership.pes.len());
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

    pub fn open(
        survey: Survey,
        membership: &Arc<Membership>,
        choice: &Choice,
    ) -> Result<Arc<Self>> {
        let usable: Vec<_> = survey.usable().collect();
        let (pes, under_mps) = (
            membership.job.pes(),
            survey.driver.attribute(cu::DEVICE_MPS_ENABLED, usable[0].device) != 0,
        );
        ensure!(
            membership.link.is_none() || !under_mps || pes <= MPS_CLIENTS * usable.len(),
            Limit,
            "too many PEs: MPS takes {MPS_CLIENTS} processes on a GPU, and there are {pes} for {}",
            usable.len()
        );
        let mut contexts: Vec<Arc<Context>> = Vec::new();
        for pe in membership.pes.clone() {
            let (gpus, adopted) = (
                usable.len(),
                if let Choice::Context(raw) = choice { Some(Object(*raw)) } else { None },
            );
            let chosen = match choice {
                Choice::InTurn => pe % gpus,
                Choice::By(choose) => choose(Placement { pe, node_pe: pe, gpus }),
                Choice::Context(raw) => {
                    let device = context::device_of(survey.driver, Object(*raw))?;
                    usable.iter().position(|found| found.device == device).unwrap_or(gpus)
                }
            };
            let found = usable.get(chosen).ok_or_else(|| {
                Error::new(
                    ErrorKind::Invalid,
                    format!("its GPU is not one of the {gpus} usable ones, numbered from 0"),
                )
                .on(pe)
            })?;
            let shared = contexts.iter().find(|context| context.device == found.device).cloned();
            contexts.push(
                shared.map_or_else(
                    || Context::open(survey.driver, found, adopted).map(Arc::new),
                    Ok,
                )?,
            );
        }
        for context in &contexts {
            context.has_room_for_pes(
                contexts.iter().filter(|other| Arc::ptr_eq(context, other)).count(),
            )?;
        }
        let job = &membership.job;
        Ok(Arc::new(Self {
            _job_pages: memory::Registration::new(&contexts[0], job.kernel_pages())?,
            window: Arc::new(memory::Window::reserve(&contexts, job.pes(), job.slot_shift())?),
            contexts,
            survey,
            membership: Arc::clone(membership),
        }))
    }

    /// Collective.
    pub fn attach(&self, me: usize, world: &mut Exchange) -> Result<Attached> {
        let context = &self.contexts[me - self.membership.pes.start];
        let ours = &self.survey.found[context.device as usize];
        let uuids = world.all_gather(Call::Init, &ours.uuid)?;
        let sharers = |pe: usize| uuids.iter().filter(|uuid| **uuid == uuids[pe]).count();

        let link_to = |(pe, uuid): (usize, &Vec<u64>)| {
            // Of a GPU that is hidden from this process nothing is known, and mapping will tell.
            let Some(theirs) = self.survey.found.iter().find(|found| found.uuid[..] == uuid[..])
            else {
                return Ok(false);
            };
            let (reaches, atomics) = self.survey.link(ours, theirs);
            ensure!(
                reaches,
                Unavailable,
                "its GPU has no peer access to that of PE {pe}; pick \
                     GPUs that do with CUDA_VISIBLE_DEVICES"
            );
            Ok(atomics)
        };
        let atomics: Vec<bool> =
            world.agree(Call::Init, uuids.iter().enumerate().map(link_to).collect())?;

        let first_to_share = (0..uuids.len()).find(|&pe| sharers(pe) > 1) == Some(me);
        if first_to_share
            && self.membership.link.is_some()
            && self.survey.driver.attribute(cu::DEVICE_MPS_ENABLED, context.device) == 0
        {
            eprintln!(
                "symheap: warning: {} processes share a GPU without MPS. Results are right, \
                 but the GPU runs one process at a time, so each wait for a peer takes \
                 milliseconds. See `symheap doctor`.",
                sharers(me)
            );
        }
        let memory = memory::Memory::new(
            Arc::clone(context),
            Arc::clone(&self.window),
            Arc::clone(&self.membership),
            me,
        );
        Ok(Attached {
            gpu: Arc::new(Arc::clone(context)),
            backing: Box::new(memory),
            window: self.window.start,
            sharers: sharers(me),
            peer_atomics: atomics.iter().all(|&native| native),
        })
    }
}

impl Backend for Arc<Context> {
    fn info(&self) -> &Gpu {
        &self.gpu
    }

    fn raw_context(&self) -> Option<*mut c_void> {
        Some(self.raw.0 as _)
    }

    fn create_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(stream::Stream::create(self)?))
    }

    unsafe fn adopt_queue(&self, stream: *mut c_void) -> Result<Arc<dyn Queue>> {
        // SAFETY: the caller's contract.
        Ok(Arc::new(unsafe { stream::Stream::adopt(self, Object(stream as usize)) }?))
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
        // SAFETY: the caller's contract.
        unsafe { module::set_handle(self, Object(module as usize), handle, queue) }
    }

    fn pin(&self, range: Range<usize>) -> Result<Pinned> {
        Ok(Box::new(memory::Registration::new(self, range)?))
    }
}
