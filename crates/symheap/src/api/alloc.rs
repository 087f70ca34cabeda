//! Allocating buffers: in the default spaces, by teams, and in pools.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use bytemuck::Pod;
use symheap_device::Element;
use symheap_device::abi::Call;

use crate::{Capabilities, Context, Host, Result, Space, Sym, Team};
use symheap_core::heap::{ALIGN, Heap, Request};
use symheap_core::ops::memory::{Fill, Location};

/// These are collective over the space's team, which for the device is the PEs that have a GPU.
/// Any other PE gets an error at once. See [`Team::alloc_in`] for the rest.
impl Context {
    /// The PEs that have the space `S`, if this is one: `shmem_space_get_team`.
    pub fn space_team<S: Space>(&self) -> Option<Team> {
        self.team_of::<S>().ok()
    }

    /// What the space `S` offers this PE.
    pub fn capabilities<S: Space>(&self) -> Capabilities {
        self.pe.capabilities(S::IS_DEVICE)
    }

    fn team_of<S: Space>(&self) -> Result<Team> {
        let team = if S::IS_DEVICE { self.pe.device_team()? } else { &self.pe.teams.world };
        Ok(Team::new(&self.pe, team))
    }

    /// A zeroed buffer of `len` elements on the device.
    #[track_caller]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Sym<T>> {
        self.alloc_in(len)
    }

    /// A buffer on the device that holds this PE's `values`.
    #[track_caller]
    pub fn alloc_from<T: Pod>(&self, values: &[T]) -> Result<Sym<T>> {
        self.team_of::<crate::Device>()?.alloc_from(values)
    }

    /// A zeroed buffer of `len` elements in the space `S`: `shmem_space_calloc`.
    #[track_caller]
    pub fn alloc_in<T: Element, S: Space>(&self, len: usize) -> Result<Sym<T, S>> {
        self.team_of::<S>()?.alloc_in(len)
    }

    /// A further space of at least `bytes` on each PE, taken from `S`: `shmem_space_create`.
    #[track_caller]
    pub fn create_pool<S: Space>(&self, bytes: usize) -> Result<Pool<S>> {
        self.pool(
            if S::IS_DEVICE { Location::Device } else { Location::Host { numa_node: None } },
            bytes,
        )
    }

    /// A further host space whose memory is on a NUMA node, which each PE picks for itself.
    #[track_caller]
    pub fn create_pool_on_numa_node(&self, node: usize, bytes: usize) -> Result<Pool<Host>> {
        self.pool(Location::Host { numa_node: Some(node) }, bytes)
    }

    #[track_caller]
    fn pool<S: Space>(&self, location: Location, bytes: usize) -> Result<Pool<S>> {
        let team = self.team_of::<S>()?;
        let heap =
            self.pe.call("create_pool", || self.pe.create_space(&team.state, location, bytes))?;
        Ok(Pool { heap, team, space: PhantomData })
    }

    /// Collective over all PEs. Gives back what both heaps keep for later buffers,
    /// and returns how many bytes that was on this PE.
    #[track_caller]
    pub fn trim(&self) -> Result<usize> {
        self.pe.call("trim", || self.pe.trim())
    }
}

/// These are collective over the team alone, and only its members have the buffer. They wait for
/// this PE's streams. If the members ask for different lengths, or the heap cannot grow, all get an
/// error and the heap stays usable.
impl Team {
    /// A zeroed buffer of `len` elements in the space `S`: `shmem_team_malloc`.
    #[track_caller]
    pub fn alloc_in<T: Element, S: Space>(&self, len: usize) -> Result<Sym<T, S>> {
        self.alloc_aligned(ALIGN, len)
    }

    /// The same at a multiple of `align` bytes, a power of two: `shmem_align`.
    #[track_caller]
    pub fn alloc_aligned<T: Element, S: Space>(
        &self,
        align: usize,
        len: usize,
    ) -> Result<Sym<T, S>> {
        self.allocate(None, align, len, Fill::Zeros)
    }

    /// A buffer in the space `S` that holds this PE's `values`.
    #[track_caller]
    pub fn alloc_from<T: Pod, S: Space>(&self, values: &[T]) -> Result<Sym<T, S>> {
        let fill =
            Fill::Copy { from: values.as_ptr() as usize, bytes: size_of_val(values), zeros: false };
        self.allocate(None, ALIGN, values.len(), fill)
    }

    /// Gives a buffer of this team `len` elements, of which the new ones are zero: `shmem_realloc`.
    /// After an error it is as it was.
    #[track_caller]
    pub fn realloc<T: Element, S: Space>(&self, buffer: &mut Sym<T, S>, len: usize) -> Result<()> {
        self.meet_at(Call::Realloc, buffer)?;
        let (from, bytes) = (buffer.as_ptr() as usize, buffer.len() * size_of::<T::Value>());
        *buffer = self.allocate(
            Some(buffer.heap()),
            ALIGN,
            len,
            Fill::Copy { from, bytes, zeros: true },
        )?;
        Ok(())
    }

    /// Lends each member its own part of a buffer of this team as a slice, with no copy. No peer
    /// can write it meanwhile, since they are all in this call too. A panic in `compute` ends the job.
    #[track_caller]
    pub fn with_local<T: Pod, R>(
        &self,
        buffer: &mut Sym<T, Host>,
        compute: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        self.meet_at(Call::Borrow, buffer)?;
        // SAFETY: every PE that has the buffer has finished its streams and holds it mutably, until
        // the second meeting or the end of the job, after which no call does anything.
        let part = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), buffer.len()) };
        // A PE that caught the panic could write the parts that its peers still hold.
        let result = catch_unwind(AssertUnwindSafe(|| compute(part))).unwrap_or_else(|payload| {
            self.pe.job.abort(symheap_core::base::panic::latest().failure(self.pe.me));
            resume_unwind(payload)
        });
        self.meet_at(Call::Return, buffer).map(|()| result)
    }

    #[track_caller]
    fn meet_at<T: Element, S: Space>(&self, call: Call, buffer: &Sym<T, S>) -> Result<()> {
        self.pe.call("a collective on a buffer", || {
            if let Err(error) = buffer.view().on(&self.pe, self.pe.me) {
                return Err(self.state.channel.enter().refuse(call, &error));
            }
            self.pe.meet_at(&self.state, call, buffer.heap(), buffer.as_ptr() as usize, 0).map(drop)
        })
    }

    /// In `heap`, or in the default one of `S`.
    #[track_caller]
    fn allocate<T: Element, S: Space>(
        &self,
        heap: Option<&Arc<Heap>>,
        align: usize,
        len: usize,
        fill: Fill,
    ) -> Result<Sym<T, S>> {
        let pe = &self.pe;
        pe.call("alloc", || {
            let heap = heap.map_or_else(|| pe.heap(&self.state, S::IS_DEVICE), Ok)?;
            let align =
                if align.is_power_of_two() { align.max(align_of::<T::Value>()) } else { align };
            let request = Request { count: len, size: size_of::<T::Value>(), align };
            // SAFETY: the callers borrow what `fill` copies.
            let block = unsafe { pe.allocate(&self.state, heap, request, fill) }?;
            Ok(Sym::new(pe, heap, &block, len))
        })
    }
}

/// A further space, of a fixed size. It goes back to `S` once all PEs have dropped it and its buffers.
pub struct Pool<S: Space> {
    heap: Arc<Heap>,
    team: Team,
    space: PhantomData<fn() -> S>,
}

impl<S: Space> fmt::Debug for Pool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.heap.addresses().len();
        f.debug_struct("Pool").field("bytes", &bytes).field("team", &self.team).finish()
    }
}

impl<S: Space> Pool<S> {
    /// The PEs that have it.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Collective over its team. A zeroed buffer of `len` elements: `shmem_space_calloc`.
    #[track_caller]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Sym<T, S>> {
        self.team.allocate(Some(&self.heap), ALIGN, len, Fill::Zeros)
    }
}
