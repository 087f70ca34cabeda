//! Launching the built-in kernels, which do the GPU's part of host and stream-ordered calls.
//!
//! Their PTX is committed, so that building symheap needs no GPU compiler. `cargo xtask ptx` writes
//! it.

mod kernel;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use symheap_device::Param;
use symheap_device::abi::emulated::REPORTS_ACCESSES;
use symheap_device::abi::{self, Bulk, Handle, Image, Packets, SendRecv, SlotCall, Task, Work};

use super::DeviceState;
use crate::Result;
use crate::gpu::{Backend, FunctionAttribute, LaunchConfig, Module, Queue, start};
use crate::job::caller;

/// The code of the built-in kernels.
pub fn images() -> &'static [Image; 6] {
    macro_rules! images {
        ($($name:ident)*) => {[$(Image {
            compiled: Ok([include_bytes!(concat!(stringify!($name), ".ptx")), b""]),
            is_builtin: true,
            ..*kernel::$name().image()
        }),*]};
    }
    static IMAGES: LazyLock<[Image; 6]> =
        LazyLock::new(|| images!(serve packets simple_packets bulk send_recv slot_call));
    &IMAGES
}

/// A PE's built-in kernels. They are loaded when its GPU is opened, since loading waits for the
/// whole GPU.
pub struct Kernels(Vec<Arc<dyn Module>>);

impl Kernels {
    pub(super) fn load(gpu: &dyn Backend, handle: Handle, queue: &dyn Queue) -> Result<Self> {
        images().iter().map(|image| gpu.load(image, handle, queue)).collect::<Result<_>>().map(Self)
    }

    /// Prepares the kernels for a GPU that this many PEs share.
    ///
    /// From three PEs on, waiting calls on a few streams can cover every multiprocessor, and a late PE's
    /// kernel must start beside them. On an H200 it does so only if all have the largest carve-out of
    /// shared memory. That leaves little L1 cache, which slows large staged calls by a tenth.
    pub(super) fn share_gpu(&self, sharers: usize) -> Result<()> {
        let mut affected = self.0.iter().filter(|_| sharers > 2);
        affected.try_for_each(|it| it.set_attribute(FunctionAttribute::SharedMemoryCarveout(100)))
    }
}

/// The argument of a built-in kernel.
pub trait Argument: Param {
    /// The place among the [`images`] of the kernel to run.
    fn kernel(&self) -> usize;
}

impl Argument for Task {
    fn kernel(&self) -> usize {
        0
    }
}

impl Argument for Packets {
    fn kernel(&self) -> usize {
        1 + usize::from(self.is_simple())
    }
}

impl Argument for Bulk {
    fn kernel(&self) -> usize {
        3
    }
}

impl Argument for SendRecv {
    fn kernel(&self) -> usize {
        4
    }
}

impl Argument for SlotCall {
    fn kernel(&self) -> usize {
        5
    }
}

impl DeviceState {
    /// Queues a one-sided call.
    ///
    /// # Safety
    /// `work` meets the requirements of [`Task::run`] until it has run.
    pub(crate) unsafe fn run(&self, queue: &dyn Queue, work: Work) -> Result<()> {
        let gpu = self.backend.info();
        let threads = match work {
            Work::Copy(_) | Work::CopyAndSignal(..) => self.copying_threads(),
            // With fewer threads the driver makes room for more blocks, and so needs more shared
            // memory than a multiprocessor that runs large blocks is configured for. The launch
            // would wait for those blocks.
            Work::Amo(_) | Work::Additions if !gpu.is_emulated() => 64,
            _ => 1,
        };
        let wanted = match work {
            Work::Copy(rows) if rows.shares_each_row() => rows.bytes / 64,
            Work::Copy(rows) => rows.count,
            _ => 1,
        };
        let most = if gpu.is_emulated() { 3 } else { 8 * gpu.multiprocessors };
        let mut launch = LaunchConfig::new(wanted.div_ceil(threads).clamp(1, most), threads);
        // A large grid that started early could hold the multiprocessors that a peer needs.
        launch.starts_early = launch.grid.x == 1;
        // SAFETY: the work's ranges stay mapped, as this function requires.
        unsafe { self.start(queue, &launch, Task { work }) }
    }

    /// Queues a call between nodes.
    ///
    /// # Safety
    /// `call` meets the requirements of [`SlotCall::run`] until it has run.
    pub(crate) unsafe fn run_slot_call(&self, queue: &dyn Queue, call: SlotCall) -> Result<()> {
        let launch = LaunchConfig::new(1, self.copying_threads());
        // SAFETY: the call's ranges stay mapped, as this function requires.
        unsafe { self.start(queue, &LaunchConfig { starts_early: true, ..launch }, call) }
    }

    fn copying_threads(&self) -> usize {
        if self.backend.info().is_emulated() { 32 } else { 256 }
    }

    /// The most threads in a block of a call that waits for its peers, and may have `blocks` blocks,
    /// if this PE may have such calls on `streams` streams at once.
    ///
    /// Those of all PEs that share the GPU then take at most half of its registers. The rest is for the
    /// kernels that a late PE runs before it joins them.
    pub(crate) fn most_threads(&self, blocks: usize, streams: usize) -> usize {
        let info = self.backend.info();
        match info.is_emulated() {
            // Emulating two warps is faster, but the link model must see the loads of a real block.
            true if !REPORTS_ACCESSES.load(Relaxed) => 64,
            true => 512,
            false => threads_within(self.own_share(2 * info.multiprocessors), blocks, streams),
        }
    }

    /// The number of staging buffers, and the size of each. The emulator uses few and small ones, so
    /// that its tests reach their limits.
    pub(crate) fn staging_buffers(&self) -> (usize, usize) {
        match self.backend.info().is_emulated() {
            true => (4, 16 << 10),
            false => (abi::STAGING_BUFFERS, abi::STAGING_BYTES),
        }
    }

    /// Queues the built-in kernel that takes `argument`.
    ///
    /// # Safety
    /// The argument and the launch meet the requirements of its `run` until it has run.
    pub(crate) unsafe fn start<A: Argument>(
        &self,
        queue: &dyn Queue,
        launch: &LaunchConfig,
        argument: A,
    ) -> Result<()> {
        // SAFETY: the requirements are this function's.
        unsafe { self.start_as(self.builtin_handle(), queue, launch, argument) }
    }

    /// The built-in kernels' handle. The host has checked and traced their calls, so they do neither.
    pub(crate) fn builtin_handle(&self) -> Handle {
        self.handle_for(0, false).observed(false, false).with_team_blocks(false)
    }

    /// Like [`start`](Self::start), on the control block of `handle`.
    ///
    /// # Safety
    /// As for `start`. The handle is the built-in kernels', or that of the staging window.
    pub(crate) unsafe fn start_as<A: Argument>(
        &self,
        handle: Handle,
        queue: &dyn Queue,
        launch: &LaunchConfig,
        argument: A,
    ) -> Result<()> {
        let kernel = &*self.builtin.0[argument.kernel()];
        // SAFETY: the kernel takes one `A`, which is valid, as this function requires.
        let launch = || unsafe { start(kernel, queue, launch, handle, false, (argument,)) };
        self.timed(queue, || caller::describe(false), launch)
    }
}

/// [`DeviceState::most_threads`] of a PE whose share of the GPU has `room` for that many blocks of 512.
fn threads_within(room: usize, blocks: usize, streams: usize) -> usize {
    let most = if 4 * blocks <= room { 512 } else { 256 };
    let within_half = room * 256 / (blocks * streams).max(1);
    1 << within_half.clamp(64, most).ilog2()
}

#[cfg(test)]
mod tests {
    use super::threads_within;

    #[test]
    fn waiting_calls_leave_half_of_the_gpu() {
        // An H100 has room for 264 blocks. These are 1, 2, 8 and 12 PEs with their limits of blocks.
        for (room, blocks, alone) in [(264, 32, 512), (132, 32, 512), (33, 16, 256), (22, 11, 256)]
        {
            assert_eq!(threads_within(room, blocks, 1), alone);
            for streams in 1..=8 {
                let threads = streams * blocks * threads_within(room, blocks, streams);
                assert!(threads <= room * 512 / 2, "{streams} streams in a room of {room}");
            }
        }
    }
}
