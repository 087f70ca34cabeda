//! Collectives on teams, on active sets and on streams.

use std::ffi::{c_int, c_void};

use crate::abi::Data;
use crate::runtime::Runtime;
use crate::site::Site;
use crate::team::Team;
use crate::{globals, invalid};
use symheap_core::Result;
use symheap_core::ops::{Collective, Pattern, Via};
use symheap_core::team::{Channel, TeamState};
use symheap_device::abi::Call;

impl Runtime {
    /// Makes the site's call, which has no data if it only synchronises.
    #[inline(always)]
    fn collective(
        &self,
        site: &Site,
        via: Via,
        channel: &Channel,
        data: Option<&Data>,
        to_root: bool,
    ) -> Result<()> {
        let Some(data) = data else {
            return self.pe.barrier(via, site.call() == Call::Barrier);
        };
        match self.checked(site, channel, data, to_root) {
            // SAFETY: both buffers are symmetric, and have the call's extents.
            Ok(call) => unsafe { self.pe.collective(via, &call) },
            Err(error) if site.takes_errors() => Err(self.pe.refuse(via, site.call(), error)),
            // It ends the job, and so the other members' calls.
            Err(error) => Err(error),
        }
    }

    /// The site's call, once its buffers have been found in symmetric memory.
    #[inline(always)]
    fn checked(
        &self,
        site: &Site,
        channel: &Channel,
        &Data { dst, src, count, more }: &Data,
        to_root: bool,
    ) -> Result<Collective> {
        let pattern = match site.call() {
            Call::Broadcast => Pattern::Broadcast { root: more[0] as usize, to_root },
            Call::Collect if more[0] == 1 => Pattern::Collect { room: more[1] as usize },
            Call::Collect => Pattern::Collect { room: self.room_at(dst) },
            Call::Fcollect => Pattern::Fcollect,
            Call::Alltoall => Pattern::Alltoall,
            Call::Alltoalls => Pattern::Alltoalls(more.map(|stride| stride as usize)),
            Call::ReduceScatter => Pattern::ReduceScatter(site.reduce_op()),
            Call::Inscan => Pattern::Inscan(site.reduce_op()),
            Call::Exscan => Pattern::Exscan(site.reduce_op()),
            _ => Pattern::Reduce(site.reduce_op()),
        };
        if count > isize::MAX as usize {
            return Err(invalid(format!("the count {} is negative", count as isize)));
        }
        let mut call =
            Collective { pattern, dst, src, count, size: site.size as usize, is_constant: false };
        let [to, from] = call.extents(channel.members.size());
        let place = |at, bytes| {
            // With nothing to move, programs pass anything.
            let at = if bytes == 0 {
                self.find(at, 0).unwrap_or(self.pe.host.addresses().start)
            } else {
                self.symmetric(at, bytes)?
            };
            if bytes > 0 {
                self.check_peers(at..at + bytes, channel.members.pes())?;
            }
            Result::<_>::Ok(at)
        };
        call.dst = place(dst, to)?;
        call.src = place(src, from).or_else(|error| {
            call.is_constant = globals::is_constant(src, from) && !self.pe.globals.is_empty();
            if call.is_constant { Ok(src) } else { Err(error) }
        })?;
        Ok(call)
    }

    /// Has `call` queue a collective of `team`, or refuses that if `stream` cannot be used.
    ///
    /// # Safety
    /// `stream` is a CUDA stream.
    pub unsafe fn collective_on_stream(
        &self,
        site: &Site,
        team: &TeamState,
        stream: *mut c_void,
        call: impl FnOnce(Via) -> Result<()>,
    ) -> Result<()> {
        let mut is_usable = false;
        // SAFETY: `stream` is a CUDA stream, as this function requires.
        let queued = unsafe {
            self.on_stream(stream, |_, queue| {
                is_usable = true;
                call(Via::Stream(team, queue))
            })
        };
        queued.map_err(|error| match site.takes_errors() && !is_usable {
            true => self.pe.refuse_on_stream(team, None, site.call(), error),
            false => error,
        })
    }

    /// The most that a buffer at `at` can hold.
    fn room_at(&self, at: usize) -> usize {
        let Some(at) = self.find(at, 0) else { return 0 };
        let end = match self.pe.is_device(at) {
            // A byte is enough to have an address refused that is in no block.
            _ if let Some(allocation_table) = &self.pe.allocation_table => {
                allocation_table.end_of(at).unwrap_or(at + 1)
            }
            true => self.block_at(at).map_or(at, |block| block.addresses.end),
            false if self.pe.globals.contains(&at) => self.pe.globals.end,
            false => self.pe.host.addresses().end,
        };
        end - at
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_on_team(site: &Site, team: Team, data: Option<&Data>) -> c_int {
    site.run(|runtime| {
        let channel = &runtime.team(team)?.channel;
        runtime.collective(site, Via::Host(channel), channel, data, true).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn symheap_on_set(
    site: &Site,
    start: c_int,
    log_stride: c_int,
    size: c_int,
    array: usize,
    data: Option<&Data>,
) {
    site.run(|runtime| {
        // The array only tells concurrent calls apart, so one that is not symmetric does no harm.
        let array = runtime.on_host(array, 0).unwrap_or(runtime.pe.own_segment());
        let channel = runtime.pe.active_set([start, log_stride, size], array)?;
        runtime.collective(site, Via::Host(channel), channel, data, false)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_on_stream(
    site: &Site,
    team: Team,
    data: Option<&Data>,
    stream: *mut c_void,
) -> c_int {
    site.run(|runtime| {
        let team = runtime.team(team)?;
        let call = |via: Via| runtime.collective(site, via, &team.channel, data, true);
        // SAFETY: the program's stream.
        unsafe { runtime.collective_on_stream(site, team, stream, call) }
    });
    0
}
