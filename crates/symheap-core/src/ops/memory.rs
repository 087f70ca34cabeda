//! Collective allocation, freeing and trimming of a PE's heaps, and the creation of memory spaces.

use std::sync::Arc;

use symheap_device::abi::Call;

use crate::base::Signature;
use crate::heap::{Block, GRANULE, Heap, Pool, Reason, Request};
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::team::{Exchange, TeamState};
use crate::transport::RemoteAddr;
use crate::{Result, bail};

/// The initial contents of a new block.
#[derive(Clone, Copy)]
pub enum Fill {
    /// The block is not initialised.
    Nothing,
    /// The block is filled with zeros.
    Zeros,
    /// The block begins with a copy of other memory.
    Copy {
        /// The address of the source.
        from: usize,
        /// The size of the source, of which as much as fits is copied.
        bytes: usize,
        /// Whether the rest of the block is zeroed.
        zeros: bool,
    },
}

/// Where the memory of a created space is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// In host memory.
    Host {
        /// The NUMA node to bind the memory to.
        numa_node: Option<usize>,
    },
    /// In GPU memory.
    Device,
}

/// The operations that a space supports on this PE: `shmem_space_get_caps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Puts and gets work.
    pub rma: bool,
    /// Collectives work.
    pub collectives: bool,
    /// Atomics work between all PEs that have the space.
    pub atomics: bool,
    /// The host's loads and stores reach the space on all PEs.
    pub direct_access: bool,
    /// All PEs have the space.
    pub world_access: bool,
    /// A buffer has the same address on all PEs.
    pub identical_addresses: bool,
}

impl Capabilities {
    #[doc(hidden)]
    pub fn bits(self) -> u64 {
        let Self { rma, collectives, atomics, direct_access, world_access, identical_addresses } =
            self;
        let flags = [rma, collectives, atomics, direct_access, world_access, identical_addresses];
        flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u64::from(flag))
    }
}

impl Pe {
    /// Returns the capabilities of the default device space, or of the host space.
    pub fn capabilities(&self, on_device: bool) -> Capabilities {
        let has = !on_device || self.layout.has_gpu(self.me);
        Capabilities {
            rma: has,
            collectives: has,
            atomics: has,
            direct_access: !on_device && !self.job.is_multi_node(),
            world_access: !on_device || !self.layout.is_mixed(),
            // Each PE has its own segment, at its own address.
            identical_addresses: false,
        }
    }

    /// Returns the team of the default device space, or the reason why this PE has no GPU.
    pub fn device_team(&self) -> Result<&Arc<TeamState>> {
        self.gpu_team().ok_or_else(|| self.process.plan.lack(self.me))
    }

    /// Collective. Returns the default heap of a space, ready for allocations by `team`.
    pub fn heap(&self, team: &TeamState, on_device: bool) -> Result<&Arc<Heap>> {
        if on_device { self.link(team, Call::Alloc).map(|gpu| &gpu.heap) } else { Ok(&self.host) }
    }

    /// Collective. Allocates a block, after completing this PE's transfers and waiting for its
    /// streams.
    ///
    /// # Safety
    /// The source of a [`Fill::Copy`] is readable.
    pub unsafe fn allocate(
        &self,
        team: &TeamState,
        heap: &Heap,
        request: Request,
        fill: Fill,
    ) -> Result<Block> {
        let mut exchange = team.channel.enter();
        let block = self.place(&mut exchange, heap, request)?;
        let (at, size) = (block.addresses.start, request.count * request.size);
        let write = |from, bytes, zeros| {
            let path = CopyPath::after_streams(self, heap.on_device)?;
            // SAFETY: the new block is mapped and unused, and the source is readable, as this
            // function requires.
            unsafe {
                path.copy(at, from, bytes)?;
                path.zero(at + bytes, if zeros { size - bytes } else { 0 })?;
            }
            path.finish()
        };
        // No peer may write the block before it is filled.
        let filled = match fill {
            Fill::Nothing => Ok(()),
            Fill::Zeros => exchange.agree(Call::Alloc, write(at, 0, true)),
            Fill::Copy { from, bytes, zeros } => {
                exchange.agree(Call::Alloc, write(from, bytes.min(size), zeros))
            }
        };
        filled.inspect_err(|_| heap.free(at))?;
        if Arc::as_ptr(&self.host) == heap {
            self.expose(&block)?;
        }
        if self.is_partial(team, heap) {
            self.team_blocks.add(&block.addresses, &block.members);
        }
        self.publish_allocation_table().map(|()| block)
    }

    /// Whether `team` lacks some of the PEs that have the space of `heap`.
    #[inline]
    pub fn is_partial(&self, team: &TeamState, heap: &Heap) -> bool {
        let all = heap.on_device.then(|| self.gpu_team()).flatten().unwrap_or(&self.teams.world);
        team.members().size() < all.members().size()
    }

    #[inline(always)]
    fn place(&self, exchange: &mut Exchange, heap: &Heap, request: Request) -> Result<Block> {
        // These are taken before the wait below, which then covers all work that was launched on
        // them.
        let retired = heap.take_retired(exchange.members());
        // Mapping waits for the whole GPU, so it could otherwise wait for ever on a running kernel.
        if let Err(error) = self.complete_all() {
            heap.retire_again(&retired);
            return Err(exchange.refuse(Call::Alloc, &error));
        }
        let block = heap.allocate(self, exchange, request, &retired)?;
        self.debug(format_args!("allocated {:#x?} in the {} heap", block.addresses, heap.name));
        Ok(block)
    }

    /// Checks that the block that was `found` starts at `at`, and that `team` allocated it.
    fn check_block(team: &TeamState, heap: &Heap, at: usize, found: Option<&Block>) -> Result<()> {
        let Some(block) = found.filter(|block| block.addresses.start == at) else {
            bail!(Invalid, "{at:#x} is not the start of a block of the {} heap", heap.name);
        };
        if block.members != *team.members().set() {
            let pes: Vec<_> = block.members.iter().collect();
            bail!(Invalid, "the block at {at:#x} belongs to another team, of PEs {pes:?}");
        }
        Ok(())
    }

    /// Collective. Waits until all members have called with the block at `at` and the same new
    /// `size`, and returns the block.
    pub fn barrier_on_block(
        &self,
        team: &TeamState,
        call: Call,
        heap: &Heap,
        at: usize,
        size: usize,
    ) -> Result<Block> {
        let (mut exchange, block) = (team.channel.enter(), heap.block_at(at));
        let ready = Self::check_block(team, heap, at, block.as_ref());
        self.complete_all().and(ready).map_err(|error| exchange.refuse(call, &error))?;
        exchange
            .barrier(Signature { call, arguments: [self.symmetric_offset(at), size as u64, 0] })?;
        Ok(block.expect("it was checked"))
    }

    /// Collective. Frees the block at `at` once all members have called.
    pub fn free(&self, team: &TeamState, heap: &Heap, at: usize) -> Result<()> {
        let (mut exchange, call) = (team.channel.enter(), Call::Free);
        let (block, shrinks) = heap.block_to_free(self, at).unzip();
        let ready = Self::check_block(team, heap, at, block.as_ref());
        self.complete_all().and(ready).map_err(|error| exchange.refuse(call, &error))?;
        // A non-empty message asks the members to shrink the heap, which saves a separate step.
        let shrinks = shrinks == Some(true);
        let signature = Signature { call, arguments: [self.symmetric_offset(at), 0, 0] };
        exchange.step(signature, shrinks.into())?;
        heap.free(at);
        if shrinks || exchange.has_any_payload() {
            heap.release_idle(self, &mut exchange, call, Reason::Surplus)?;
        }
        self.publish_allocation_table()
    }

    /// Collective over the PEs that have the parent space. Creates a space of at least `bytes`.
    pub fn create_space(
        &self,
        team: &TeamState,
        location: Location,
        bytes: usize,
    ) -> Result<Arc<Heap>> {
        let parent = self.heap(team, location == Location::Device)?;
        let mut exchange = team.channel.enter();
        let request =
            Request { count: bytes.div_ceil(GRANULE).max(1), size: GRANULE, align: GRANULE };
        let mut block = self.place(&mut exchange, parent, request)?;
        // In a checked job the block has a guard gap behind it, which is not part of the space.
        block.addresses.end = block.addresses.start + request.count * GRANULE;
        let node = if let Location::Host { numa_node } = location { numa_node } else { None };
        let mut bind = || {
            // Binding does not move existing pages, so they are discarded first.
            self.unexpose(block.members.iter(), &block.addresses);
            self.forget_regions(RemoteAddr::ON_HOSTS);
            exchange.barrier(Call::Alloc)?;
            let bound = node.map_or(Ok(()), |_| {
                // SAFETY: the range is whole granules of the new block, and no GPU has them
                // registered.
                unsafe { self.process.host_window.discard(block.addresses.clone()) };
                Pool::bind(&block.addresses, node)
            });
            exchange.agree(Call::Alloc, bound)?;
            self.expose(&block)
        };
        if !parent.on_device {
            bind().inspect_err(|_| {
                let _ = Pool::bind(&block.addresses, None);
                parent.free(block.addresses.start);
            })?;
        }
        Ok(Arc::new(Pool::heap(Arc::clone(parent), block.addresses, block.members, node.is_some())))
    }

    /// Collective. Releases the memory of both heaps that holds no block, and returns its size.
    pub fn trim(&self) -> Result<usize> {
        let world = &self.teams.world;
        let trim = |team: &TeamState, heap: &Heap| {
            let mut exchange = team.channel.enter();
            let retired = heap.take_retired(team.members());
            self.settle(&mut exchange, Call::Trim)?;
            heap.trim(self, &mut exchange, &retired)
        };
        self.settle(&mut world.channel.enter(), Call::Trim)?;
        self.forget_regions(RemoteAddr::ON_HOSTS);
        let open =
            world.channel.enter().all_gather(Call::Trim, &[self.gpu_if_open().is_some().into()])?;
        let on_device = match self.gpu_team().filter(|_| open.iter().any(|open| open[0] == 1)) {
            Some(team) => self.heap(team, true).and_then(|heap| trim(team, heap)),
            None => Ok(0),
        };
        // This runs even after an error above, because the PEs without a GPU wait in it.
        let on_host = trim(world, &self.host);
        self.publish_allocation_table().and(Ok(on_device? + on_host?))
    }
}
