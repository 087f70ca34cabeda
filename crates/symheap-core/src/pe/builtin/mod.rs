//! Launching the built-in kernel, which does the GPU's part of host and stream-ordered calls.
//!
//! Its PTX is committed, so that building symheap needs no GPU compiler. `cargo xtask ptx` writes
//! it.

mod kernel;

use std::sync::LazyLock;

use symheap_device::abi::{CollectiveSync, Image, Reduce, Rows, Task, Work};

use super::DeviceState;
use crate::gpu::{LaunchConfig, Queue, start};
use crate::job::caller;
use crate::{Result, device};

/// The built-in kernel's code.
pub fn image() -> &'static Image {
    static IMAGE: LazyLock<Image> = LazyLock::new(|| Image {
        compiled: Ok([include_bytes!("kernel.ptx"), b""]),
        is_builtin: true,
        ..*kernel::serve().image()
    });
    &IMAGE
}

impl DeviceState {
    /// Queues `work`, which involves no team.
    ///
    /// # Safety
    /// `work` meets the requirements of [`Task::run`] until it has run.
    pub(crate) unsafe fn run(&self, queue: &dyn Queue, work: Work) -> Result<()> {
        // SAFETY: the work's ranges stay mapped, as this function requires, and no block waits for
        // another.
        unsafe { self.start(queue, CollectiveSync::NONE, work, self.blocks_for(work, 1), false) }
    }

    /// Queues the reduction `fold` over `team`, whose hosts synchronise before and after it.
    ///
    /// # Safety
    /// `fold` meets the requirements of [`Task::run`] until it has run.
    pub(crate) unsafe fn fold(
        &self,
        queue: &dyn Queue,
        team: device::Team,
        fold: Reduce,
    ) -> Result<()> {
        let (sync, work) = (CollectiveSync { team, ..CollectiveSync::NONE }, Work::Reduce(fold));
        // SAFETY: the members' ranges stay mapped, as this function requires, and no block waits
        // for another.
        unsafe { self.start(queue, sync, work, self.blocks_for(work, 1), false) }
    }

    /// Queues `work` between the two synchronisation steps of `sync`.
    ///
    /// Blocks that wait for peers must leave room for other streams and other PEs. So work for more
    /// than a few blocks gets a launch of its own, which waits for nobody. If it `starts_early`, it
    /// may begin while the stream's previous kernel is ending, which halves the time from launch to
    /// launch on a shared GPU.
    ///
    /// # Safety
    /// The ranges of `work` stay mapped and aligned on all members until it has run.
    pub(crate) unsafe fn run_collective(
        &self,
        queue: &dyn Queue,
        sync: CollectiveSync,
        work: Work,
        starts_early: bool,
    ) -> Result<()> {
        /// Up to this many rounds of work for each block, using fewer blocks costs less than two
        /// more launches.
        const ROUNDS: usize = 8;
        let blocks = self.blocks_for(work, sync.team.n_pes());
        let multiprocessors = self.backend.info().multiprocessors;
        let few = self.own_share(multiprocessors).min(multiprocessors / 2).max(1);
        let has_shares = matches!(work, Work::Gather(gather) if gather.by_shares);
        // SAFETY: the work's ranges stay mapped, and those few blocks are resident together.
        unsafe {
            if blocks <= ROUNDS * few && !has_shares {
                return self.start(queue, sync, work, blocks.min(few), starts_early);
            }
            self.start(
                queue,
                CollectiveSync { closes: false, ..sync },
                Work::Nothing,
                1,
                starts_early,
            )?;
            // The first step lets no grid start early, since that grid would hold the GPU while the
            // step waits.
            let (opened, early) = (CollectiveSync { opens: false, ..sync }, sync.has_turn);
            self.start(queue, CollectiveSync { closes: false, ..opened }, work, blocks, early)?;
            self.start(queue, opened, Work::Nothing, 1, early)
        }
    }

    fn threads_for(&self, work: Work) -> usize {
        match work {
            // With fewer threads the driver makes room for more blocks, and so needs more shared
            // memory than a multiprocessor that runs large blocks is configured for. The launch
            // would wait for those blocks.
            Work::Amo(_) if !self.backend.info().is_emulated() => 64,
            Work::Set { .. } | Work::Amo(_) | Work::Wait(_) | Work::ProxyRequest(..) => 1,
            Work::Nothing => 32,
            _ if self.backend.info().is_emulated() => 32,
            _ => 256,
        }
    }

    /// The blocks that `work` for a team of `members` could keep busy.
    fn blocks_for(&self, work: Work, members: usize) -> usize {
        let threads = |rows: Rows| if rows.count == 1 { rows.bytes / 64 } else { rows.count };
        let threads = match work {
            Work::Reduce(fold) => fold.bytes / 16,
            Work::Copy(rows) => threads(rows),
            Work::Gather(gather) if gather.by_shares => threads(gather.rows),
            Work::Gather(gather) => threads(gather.rows).max(32).saturating_mul(members),
            _ => 1,
        };
        threads.div_ceil(self.threads_for(work)).max(1)
    }

    /// Queues one launch of up to `blocks` blocks.
    ///
    /// # Safety
    /// `work` meets the requirements of [`Task::run`] until it has run.
    unsafe fn start(
        &self,
        queue: &dyn Queue,
        sync: CollectiveSync,
        work: Work,
        blocks: usize,
        starts_early: bool,
    ) -> Result<()> {
        let gpu = self.backend.info();
        let most = if gpu.is_emulated() { 3 } else { 8 * gpu.multiprocessors };
        let mut launch = LaunchConfig::new(blocks.min(most), self.threads_for(work));
        launch.starts_early = starts_early;
        // The host has checked and traced the call already, so the kernel does neither.
        let (handle, task) = (
            self.handle_for(0, false).observed(false, false).with_team_blocks(false),
            Task { sync, work },
        );
        // SAFETY: the built-in kernel takes one `Task`, whose ranges stay mapped, as this function
        // requires.
        let launch = || unsafe { start(&*self.builtin, queue, &launch, handle, false, (task,)) };
        self.timed(queue, || caller::describe(false), launch)
    }
}
