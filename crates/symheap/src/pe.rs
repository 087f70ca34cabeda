//! The state of one PE, which its context, buffers, teams, streams and kernels all keep alive.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use symheap_device::abi::{self, Handle};

use crate::bootstrap::{GRACE, Membership, abandon};
use crate::error::ensure;
use crate::exchange::{self, Call, Exchange};
use crate::gpu::{Attached, Backend, Module, Platform, Queue};
use crate::heap::{FileBacking, Heap};
use crate::job::{Job, Mapping, State};
use crate::settings::Settings;
use crate::stream::Streams;
use crate::team::Members;
use crate::{Result, lock};

/// What the PEs of this process share.
pub struct Process {
    pub platform: Platform,
    pub host_window: Arc<Mapping>,
    pub settings: Settings,
    pub membership: Arc<Membership>,
}

/// A PE's side of one space.
pub struct SpaceState {
    /// The address of slot 0.
    pub window: usize,
    heap: Mutex<Heap>,
    /// Offsets of the blocks that were dropped since the last collective call on the heap.
    pub retired: Mutex<Vec<u64>>,
}

/// Fields are dropped in this order: work first, then what it used.
pub struct Pe {
    pub streams: Streams,
    /// Loaded kernels, by the address of their image. Unloading one would wait for the whole GPU.
    pub modules: Mutex<HashMap<usize, Arc<dyn Module>>>,
    pub host: SpaceState,
    pub device: SpaceState,
    pub gpu: Arc<dyn Backend>,
    pub world: Mutex<Exchange>,
    /// A bit for each team state in use.
    pub teams: AtomicU64,
    pub handle: Handle,
    /// PEs that use the same GPU, this one included.
    pub sharers: usize,
    pub me: usize,
    pub job: Arc<Job>,
    pub process: Arc<Process>,
}

impl Pe {
    /// Collective.
    pub fn join(process: Arc<Process>, me: usize) -> Result<Arc<Self>> {
        let job = Arc::clone(&process.membership.job);
        job.advance(me, State::Absent, State::Joined);
        let (window, slot_bytes) = (&process.host_window, 1 << job.slot_shift());
        // SAFETY: `process`, which the PE keeps, holds the window.
        let mut world = unsafe {
            Exchange::new(Arc::clone(&job), window.start(), Members::world(job.pes()), me, 0)
        };

        let Attached { gpu, backing, window: device_window, sharers, peer_atomics } =
            process.platform.attach(me, &mut world)?;
        let streams = world.agree(Call::Init, Streams::new(&*gpu))?;
        let pinning = (Arc::clone(&gpu), process.membership.slots_of(me));
        let file =
            Box::new(FileBacking::new(Arc::clone(&job), Arc::clone(window), me, Some(pinning)));
        let mut space = |name, window, backing, control_bytes| -> Result<_> {
            let heap = Heap::new(&mut world, name, backing, control_bytes, slot_bytes)?;
            Ok(SpaceState { window, heap: Mutex::new(heap), retired: Mutex::default() })
        };
        let host = space("host", window.start(), file, exchange::CONTROL_BYTES)?;
        let device = space("device", device_window, backing, abi::CONTROL_BYTES)?;

        let handle = Handle::new(
            device_window + me * slot_bytes,
            me,
            job.pes(),
            job.slot_shift(),
            peer_atomics,
        );
        let (world, teams, modules) = (Mutex::new(world), AtomicU64::new(1), Mutex::default());
        let pe = Self {
            streams,
            modules,
            host,
            device,
            gpu,
            world,
            teams,
            handle,
            sharers,
            me,
            job,
            process,
        };
        let ready = pe.reset_control();
        lock(&pe.world).agree(Call::Init, ready)?;
        Ok(Arc::new(pe))
    }

    /// The address of `offset` in `pe`'s slot of `space`.
    pub fn address(&self, space: &SpaceState, pe: usize, offset: usize) -> usize {
        space.window + (pe << self.job.slot_shift()) + offset
    }

    /// Zeroes `bytes` at `offset` of the device control block, and then writes `start` there.
    fn reset(&self, offset: usize, bytes: usize, start: &[u8]) -> Result<()> {
        let (at, queue) = (self.address(&self.device, self.me, offset), self.streams.main());
        // SAFETY: the control block is mapped, and no kernel uses this part of it.
        unsafe {
            queue.zero(at, bytes)?;
            queue.copy(at, start.as_ptr() as usize, start.len())?;
        }
        queue.finish()
    }

    fn reset_control(&self) -> Result<()> {
        const { assert!(abi::ABORT_ADDRESS == 0 && abi::REPORT_ADDRESS == size_of::<usize>()) };
        self.reset(0, abi::team_state(0), bytemuck::bytes_of(&self.job.kernel_pointers(self.me)))?;
        self.reset_team(0)
    }

    pub fn reset_team(&self, index: usize) -> Result<()> {
        let epochs = [abi::FIRST_EPOCH; abi::TEAM_CLAIM / size_of::<u32>() + 1];
        self.reset(abi::team_state(index), abi::TEAM_BYTES, bytemuck::bytes_of(&epochs))
    }

    /// Runs a public call: only in a live job, and with this PE named in its errors.
    pub fn call<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let checked = || {
            self.job.check()?;
            ensure!(
                self.job.state(self.me) == State::Joined,
                Invalid,
                "the context has been finalised"
            );
            call()
        };
        checked().map_err(|error| {
            self.follow_global_exit();
            error.on(self.me)
        })
    }

    /// Ends the process if a PE called `global_exit`.
    pub fn follow_global_exit(&self) {
        if let Some(failure) = self.job.failure().filter(|failure| failure.on_purpose) {
            self.drain();
            std::process::exit(failure.status);
        }
    }

    /// Waits for `queue`. Fails if the job has, since a kernel that gave up looks finished.
    pub fn wait_for(&self, queue: &dyn Queue) -> Result<()> {
        let idle = || queue.is_idle().map_err(|error| self.job.abort_for(&error.on(self.me)));
        self.job.wait(|| Ok(idle()?.then_some(())))?;
        self.job.check()
    }

    /// Waits for all of this PE's streams.
    pub fn synchronize(&self) -> Result<()> {
        self.streams.all().iter().try_for_each(|queue| self.wait_for(&**queue))
    }

    /// Waits for the kernels of a failed job to leave. Only the end of the process stops one that
    /// does not, and freeing anything would wait for it.
    pub fn drain(&self) {
        let (began, mut backoff) = (Instant::now(), self.job.backoff());
        while self.streams.all().iter().any(|queue| matches!(queue.is_idle(), Ok(false))) {
            if began.elapsed() > GRACE {
                abandon(&self.job);
            }
            backoff.pause();
        }
    }

    /// Collective. Runs `change` on a heap, with the blocks that this PE is done with.
    pub fn change_heap<T>(
        &self,
        space: &SpaceState,
        change: impl FnOnce(&mut Heap, &mut Exchange, &[u64]) -> Result<T>,
    ) -> Result<T> {
        let mut world = lock(&self.world);
        // Taken first: all work on these blocks was launched before they were dropped.
        let retired = std::mem::take(&mut *lock(&space.retired));
        // This also keeps mapping, which waits for the whole GPU, from waiting on a kernel forever.
        self.synchronize()?;
        change(&mut lock(&space.heap), &mut world, &retired)
    }
}
