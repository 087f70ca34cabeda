//! The device window, the memory behind it, and host memory that kernels reach.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use symheap_device::abi::SLOT_ALIGN;

use super::context::Context;
use super::driver::{self as cu, Allocation, output};
use crate::bootstrap::Membership;
use crate::error::Bytes;
use crate::heap::Backing;
use crate::{Error, ErrorKind, Result};

/// Host memory that all GPUs of the process reach at its own address.
pub struct Registration(Arc<Context>, usize);

impl Registration {
    pub fn new(context: &Arc<Context>, range: Range<usize>) -> Result<Self> {
        // SAFETY: pins pages without changing them; the owner drops this before it unmaps them.
        unsafe {
            context.enter()?.cuMemHostRegister_v2(
                range.start,
                range.len(),
                cu::REGISTER_PORTABLE_AND_MAPPED,
            )
        }?;
        Ok(Self(Arc::clone(context), range.start))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the range was registered, and no kernel uses it any more.
        let _ = self.0.enter().map(|driver| unsafe { driver.cuMemHostUnregister(self.1) });
    }
}

/// Addresses for a slot of each PE.
pub struct Window {
    pub start: usize,
    bytes: usize,
    shift: u32,
    /// For every GPU of this process.
    access: Vec<cu::Access>,
    context: Arc<Context>,
}

impl Window {
    pub fn reserve(contexts: &[Arc<Context>], pes: usize, shift: u32) -> Result<Self> {
        let (context, bytes) = (Arc::clone(&contexts[0]), pes << shift);
        let driver = context.enter()?;
        // SAFETY: writes one address.
        let start = output(|at| unsafe { driver.cuMemAddressReserve(at, bytes, SLOT_ALIGN, 0, 0) })
            .map_err(|refusal| {
                Error::system(&format!("reserve {} of GPU addresses", Bytes(bytes as u128)))(
                    Error::from(refusal),
                )
            })?;
        let devices: std::collections::BTreeSet<c_int> =
            contexts.iter().map(|context| context.device).collect();
        let access = |device| cu::Access {
            location_kind: cu::LOCATION_DEVICE,
            device,
            flags: cu::ACCESS_READ_WRITE,
        };
        Ok(Self { start, bytes, shift, access: devices.into_iter().map(access).collect(), context })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: every chunk has kept the window alive until it was unmapped.
        let _ = self
            .context
            .enter()
            .map(|driver| unsafe { driver.cuMemAddressFree(self.start, self.bytes) });
    }
}

/// Physical memory, mapped in one slot.
struct Chunk {
    allocation: Allocation,
    at: usize,
    range: Range<usize>,
    window: Arc<Window>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let Ok(driver) = self.window.context.enter() else { return };
        // SAFETY: nothing uses the chunk any more. Unmapping one that was never mapped just fails.
        unsafe {
            let _ = driver.cuMemUnmap(self.at, self.range.len());
            let _ = driver.cuMemRelease(self.allocation);
        }
    }
}

/// The chunks that one PE has mapped: its own, and those of PEs in other processes.
pub struct Memory {
    chunks: Vec<Chunk>,
    /// The newest chunk of our own, ready to hand over.
    exported: Option<OwnedFd>,
    window: Arc<Window>,
    context: Arc<Context>,
    membership: Arc<Membership>,
    me: usize,
}

impl Memory {
    pub fn new(
        context: Arc<Context>,
        window: Arc<Window>,
        membership: Arc<Membership>,
        me: usize,
    ) -> Self {
        Self { chunks: Vec::new(), exported: None, window, context, membership, me }
    }

    fn map(&mut self, allocation: Allocation, pe: usize, range: &Range<usize>) -> Result<()> {
        let (window, driver) = (&self.window, self.context.enter()?);
        let at = window.start + (pe << window.shift) + range.start;
        self.chunks.push(Chunk {
            allocation,
            at,
            range: range.clone(),
            window: Arc::clone(window),
        });
        // SAFETY: the addresses are reserved and unmapped, and the allocation has their size.
        unsafe {
            driver.cuMemMap(at, range.len(), 0, allocation, 0)?;
            Ok(driver.cuMemSetAccess(
                at,
                range.len(),
                window.access.as_ptr(),
                window.access.len(),
            )?)
        }
    }

    fn import(&mut self, file: &OwnedFd, pe: usize, range: &Range<usize>) -> Result<()> {
        let (driver, file) = (self.context.enter()?, file.as_raw_fd() as usize);
        // SAFETY: the file is open, and the driver checks that it is an allocation.
        let allocation = output(|to| unsafe {
            driver.cuMemImportFromShareableHandle(to, file, cu::HANDLE_FILE_DESCRIPTOR)
        })?;
        self.map(allocation, pe, range)
    }
}

impl Backing for Memory {
    fn acquire(&mut self, range: Range<usize>) -> Result<()> {
        let (driver, shared) = (self.context.enter()?, self.membership.link.is_some());
        let properties = cu::AllocationProperties {
            kind: cu::ALLOCATION_PINNED,
            handle_types: if shared { cu::HANDLE_FILE_DESCRIPTOR } else { 0 },
            location_kind: cu::LOCATION_DEVICE,
            device: self.context.device,
            ..Default::default()
        };
        // SAFETY: each call writes values of the types that it is given room for, and the
        // exported file is new and ours.
        unsafe {
            let created =
                output(|allocation| driver.cuMemCreate(allocation, range.len(), &properties, 0));
            if created.is_err_and(|refusal| refusal.code == cu::ERROR_OUT_OF_MEMORY) {
                let [free, total] =
                    output(|[free, total]: &mut [usize; 2]| driver.cuMemGetInfo_v2(free, total))?
                        .map(|n| Bytes(n as u128));
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    format!("its GPU has {free} free of {total}"),
                ));
            }
            self.map(created?, self.me, &range)?;
            if shared {
                let allocation = created?;
                let file = output(|file| {
                    driver.cuMemExportToShareableHandle(
                        file,
                        allocation,
                        cu::HANDLE_FILE_DESCRIPTOR,
                        0,
                    )
                })?;
                self.exported = Some(OwnedFd::from_raw_fd(file));
            }
        }
        Ok(())
    }

    fn connect(&mut self, range: Range<usize>) -> Result<()> {
        let membership = Arc::clone(&self.membership);
        let (Some(link), Some(ours)) = (&membership.link, self.exported.take()) else {
            return Ok(());
        };
        // A PE that fails goes on swapping, since the others wait for it.
        let mut imported = Ok(());
        link.swap(&membership.job, ours.as_fd(), |pe, theirs| {
            if imported.is_ok() {
                imported = self.import(&theirs, pe, &range);
            }
        })?;
        imported
    }

    fn release(&mut self, range: Range<usize>) {
        self.exported = None;
        self.chunks.retain(|chunk| chunk.range != range);
    }
}
