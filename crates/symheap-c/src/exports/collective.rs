//! Collectives on teams, on active sets and on streams.

use std::ffi::{c_int, c_void};

use symheap_abi::{AlltoallvData, CollectiveData, Team};
use symheap_core::Result;
use symheap_core::ops::{Alltoallv, Collective, Counts, Operands, Pattern, Via};
use symheap_core::team::TeamState;
use symheap_device::abi::Call;

use crate::invalid;
use crate::site::Site;
use crate::state::runtime::Runtime;

impl Runtime {
    /// Runs the site's collective. A sync or a barrier has no `data`.
    #[inline(always)]
    fn collective(
        &self,
        site: &Site,
        via: Via,
        data: Option<&CollectiveData>,
        to_root: bool,
    ) -> Result<()> {
        let Some(&CollectiveData { dst, src, count, more }) = data else {
            return self.pe.barrier(via, site.call() == Call::Barrier);
        };
        let arguments = match site.call() {
            Call::Broadcast => [more[0] as usize, to_root.into()],
            Call::Collect if more[0] == 1 => [more[1] as usize, 0],
            Call::Collect
                if matches!(via, Via::Stream(..)) && dst != 0 && self.find(dst, 0).is_none() =>
            {
                [Collective::UNKNOWN_ROOM, 0]
            }
            Call::Collect => [self.room_at(dst), 0],
            _ => more.map(|argument| argument as usize),
        };
        let pattern = Pattern::new(
            site.call(),
            arguments,
            #[inline(always)]
            || Some(site.reduce_op()),
        )
        .expect("a site with data is a collective on data");
        let mut call = Collective::new(pattern, [dst, src], count, site.size as usize);
        // SAFETY: C's pointers are aligned for their type, and OpenSHMEM forbids freeing a buffer
        // that a collective is using.
        unsafe { self.pe.checked_collective(via, &mut call, self.operands(site)) }
    }

    /// Runs the site's all-to-all of unequal parts.
    ///
    /// # Safety
    /// Counts on the host are null, or arrays with an element for each member.
    unsafe fn alltoallv(&self, site: &Site, via: Via, data: &AlltoallvData) -> Result<()> {
        let &AlltoallvData { dst, room, recv, src, len, send, on_device } = data;
        let list = |at: usize| {
            let is_valid = at != 0 && at.is_multiple_of(align_of::<usize>());
            // SAFETY: the array has an element for each member, as this function requires.
            let read =
                || unsafe { std::slice::from_raw_parts(at as _, via.channel().members.size()) };
            is_valid.then(read).ok_or_else(|| invalid(format!("{at:#x} is not an array of counts")))
        };
        let counts = match on_device {
            true => Counts::Device { send, recv },
            false => Counts::Host { send: list(send)?, recv: list(recv)? },
        };
        let (size, is_symmetric) = (site.size as usize, [false; 2]);
        let mut call = Alltoallv { dst, room, src, len, size, is_symmetric, counts };
        // SAFETY: C's pointers are aligned for their type, and OpenSHMEM forbids freeing a buffer
        // that a collective is using.
        unsafe { self.pe.checked_alltoallv(via, &mut call, self.operands(site), [self; 2]) }
    }

    #[inline(always)]
    fn operands(&self, site: &Site) -> Operands<'_, Self, Self> {
        Operands { dst: self, src: self, lens: None, errors_are_fatal: !site.takes_errors() }
    }

    /// Runs `call`, which queues a collective of `team`. If `stream` cannot be used, the collective
    /// is refused on all members instead.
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

    /// Returns the largest size that a buffer at `at` can have, which bounds a collect's result.
    fn room_at(&self, at: usize) -> usize {
        let Some(at) = self.find(at, 0) else { return 0 };
        let end = match self.pe.is_device(at) {
            // For an address in no block, a size of one byte makes the later check fail.
            _ if let Some(table) = &self.pe.allocation_table => table.end_of(at).unwrap_or(at + 1),
            true => self.block_at(at).map_or(at, |block| block.addresses.end),
            false if self.pe.globals.alias.contains(&at) => self.pe.globals.alias.end,
            false => self.pe.host.addresses().end,
        };
        end - at
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_on_team(site: &Site, team: Team, data: Option<&CollectiveData>) -> c_int {
    site.run(|runtime| {
        let channel = &runtime.team(team)?.channel;
        runtime.collective(site, Via::Host(channel), data, true).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn symheap_on_set(
    site: &Site,
    start: c_int,
    log_stride: c_int,
    size: c_int,
    array: usize,
    data: Option<&CollectiveData>,
) {
    site.run(|runtime| {
        // `pSync` only tells concurrent calls apart, so one that is not symmetric does no harm.
        let array = runtime.on_host(array, 0).unwrap_or(runtime.pe.own_segment());
        let channel = runtime.pe.active_set([start, log_stride, size], array)?;
        runtime.collective(site, Via::Host(channel), data, false)
    })
}

/// # Safety
/// `stream` is a CUDA stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_on_stream(
    site: &Site,
    team: Team,
    data: Option<&CollectiveData>,
    stream: *mut c_void,
) -> c_int {
    site.run(|runtime| {
        let team = runtime.team(team)?;
        let call = |via: Via| runtime.collective(site, via, data, true);
        // SAFETY: `stream` is a CUDA stream, as this function requires.
        unsafe { runtime.collective_on_stream(site, team, stream, call) }
    });
    0
}

/// Runs an all-to-all of unequal parts, or queues it if there is a `stream`.
///
/// # Safety
/// `stream`, if given, is a CUDA stream. Counts on the host have an element for each member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_alltoallv(
    site: &Site,
    team: Team,
    data: &AlltoallvData,
    stream: Option<&*mut c_void>,
) -> c_int {
    // SAFETY: the stream and the counts are valid, as this function requires.
    site.run(|runtime| unsafe {
        let (team, call) = (runtime.team(team)?, |via: Via| runtime.alltoallv(site, via, data));
        match stream {
            Some(&stream) => runtime.collective_on_stream(site, team, stream, call),
            None => call(Via::Host(&team.channel)),
        }
    });
    0
}
