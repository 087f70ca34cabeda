//! Writing a PE's control block: the start of its device segment, which holds its kernels' tables and
//! its teams' states.

use std::ops::Range;
use std::sync::atomic::Ordering;

use bytemuck::Pod;
use symheap_device::abi::{self, MAX_TEAMS, Rows};

use super::{DeviceState, Pe};
use crate::base::Reach;
use crate::base::members::Members;
use crate::gpu::Queue;
use crate::team::TeamState;
use crate::{Result, device};

impl Pe {
    /// Updates the kernels' table of team blocks and, in a checked job, their table of live blocks.
    pub fn publish_allocation_table(&self) -> Result<()> {
        let Some(gpu) = self.gpu_if_open() else { return Ok(()) };
        self.team_blocks.publish(self.job.pes(), |table| {
            // The program's own streams may be running kernels, so the table is emptied while it is
            // rewritten.
            gpu.write(abi::TEAM_BLOCKS, &[0u64])?;
            if table.len() > 1 {
                gpu.write(abi::TEAM_BLOCKS + 8, &table[1..])?;
                gpu.write(abi::TEAM_BLOCKS, &table[..1])?;
            }
            gpu.has_team_blocks.store(table.len() > 1, Ordering::Relaxed);
            self.write_page(gpu, 0, &gpu.handle_for(0, false))
        })?;
        let Some(allocation_table) = &self.allocation_table else { return Ok(()) };
        // No kernel on our streams is reading it, because allocating and freeing wait for them.
        allocation_table.publish(|rows| gpu.write(abi::ALLOCATION_TABLE, rows))
    }

    /// The first PE and the stride of `members`, if kernels can compute every member's segment from
    /// those.
    pub(crate) fn spacing(&self, members: &Members) -> Option<(usize, isize)> {
        let (job, pes) = (&self.job, members.pes());
        let is_alike = |&pe: &usize| {
            job.local_rank(pe).wrapping_sub(job.local_rank(pes[0])) == pe.wrapping_sub(pes[0])
        };
        members
            .spacing()
            .filter(|_| pes.iter().all(is_alike) || pes.iter().any(|&pe| job.is_remote(pe)))
    }

    /// What a team's state has from [`abi::TEAM_SEGMENTS`] on, if its members are not evenly spaced.
    pub(super) fn member_lists(&self, team: &TeamState) -> Vec<u32> {
        let segments_to =
            |&pe: &usize| self.job.local_rank(pe).wrapping_sub(self.job.local_rank(self.me)) as u32;
        let mut lists: Vec<_> = team.channel.local().pes().iter().map(segments_to).collect();
        lists.resize((abi::TEAM_MEMBERS - abi::TEAM_SEGMENTS) / 4, 0);
        lists.extend(team.members().pes().iter().map(|&pe| pe as u32));
        lists
    }

    /// The start of this PE's control block, as it is before any kernel has run.
    pub(super) fn control_header(&self) -> Vec<u8> {
        let (job, me) = (&self.job, self.me);
        let (mut start, [abort, report]) =
            (vec![0u8; abi::ALLOCATION_TABLE], job.kernel_pointers(me));
        for (field, address) in [
            (abi::ABORT_ADDRESS, abort),
            (abi::REPORT_ADDRESS, report),
            (abi::REQUESTS_ADDRESS, self.own_segment()),
            (abi::KERNEL_WAITS_ADDRESS, job.kernel_waits(me) as usize),
        ] {
            start[field..][..size_of::<usize>()].copy_from_slice(&address.to_ne_bytes());
        }
        let above =
            [me - job.local_rank(me), job.pes() - job.local_pes().len()].map(|count| count as u32);
        start[abi::ABOVE_SEGMENTS..][..size_of_val(&above)]
            .copy_from_slice(bytemuck::bytes_of(&above));
        start[abi::NEXT_TICKET..][..4].copy_from_slice(&abi::FIRST_TICKET.to_ne_bytes());
        start
    }

    /// Acquires memory for the states of the new team `index`, and resets them.
    pub(crate) fn add_team(&self, gpu: &DeviceState, index: usize) -> Result<()> {
        gpu.heap.acquire(&(0..abi::teams_end(index + 1)), false)?;
        gpu.reset_teams(index..index + 1)?;
        self.add_staged_team(gpu, index)
    }

    /// The handle by which kernels use `team`. If `stream`, it selects the state for stream-ordered
    /// calls, whose kernels see only the members on this node.
    pub fn team_on_device(&self, team: &TeamState, stream: bool) -> Result<device::Team> {
        let (members, gpu) =
            (if stream { team.channel.local() } else { team.members() }, self.gpu()?);
        let is_staged = gpu.topology(team).is_some_and(|topology| topology.is_staged);
        let (spacing, is_proxied) =
            (self.spacing(members), !stream && (is_staged || team.channel.inter_node.is_some()));
        if spacing.is_none() && team.listed.get().is_none() {
            let lists = self.member_lists(team);
            let queue = gpu.streams.transfers(&*gpu.backend)?;
            for state in [team.index, MAX_TEAMS + team.index].map(abi::team_state) {
                gpu.write_on(&*queue, state + abi::TEAM_SEGMENTS, &lists)?;
            }
            let _ = team.listed.set(());
        }
        let index = team.index + if stream { MAX_TEAMS } else { 0 };
        let mixed =
            self.layout.is_mixed() && members.pes().iter().any(|&pe| !self.layout.has_gpu(pe));
        // SAFETY: the members reset the state when they opened their GPU, or made the team.
        Ok(unsafe {
            device::Team::new(
                spacing.unwrap_or((0, 0)),
                members.size(),
                if stream { team.channel.local_rank() } else { team.channel.rank },
                index,
                [mixed, is_proxied],
            )
        })
    }
}

impl DeviceState {
    /// Fills in the control block of a GPU that has just been opened, for the first `teams` team numbers.
    pub(super) fn init_control_block(&self, pe: &Pe, teams: usize) -> Result<()> {
        self.write(0, &pe.control_header())?;
        self.write_peer_table(pe, self.streams.main())?;
        if pe.allocation_table.is_some() {
            self.write(abi::ALLOCATION_TABLE, &vec![0u8; abi::PEERS - abi::ALLOCATION_TABLE])?;
        }
        self.write(abi::STAGING_LOCKS, &[0u8; abi::STAGING - abi::STAGING_LOCKS])?;
        self.reset_teams(0..teams)
    }

    /// Writes the peer table. An entry changes only as its PE is linked, before which no kernel uses it.
    pub(super) fn write_peer_table(&self, pe: &Pe, queue: &dyn Queue) -> Result<()> {
        let entry = |peer| {
            let segment = || pe.job.local_rank(peer) as u16;
            let place = match self.reach.to(peer) {
                Reach::Remote => abi::IS_REMOTE,
                Reach::Staged => segment() | abi::IS_STAGED,
                Reach::Mapped => segment() | abi::LACKS_ATOMICS,
                Reach::Atomic => segment(),
            };
            place | if pe.layout.has_gpu(peer) { abi::HAS_GPU } else { 0 }
        };
        self.write_on(queue, abi::PEERS, &Vec::from_iter((0..pe.job.pes()).map(entry)))
    }

    /// Writes a part of the control block that no kernel is using.
    pub(super) fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        self.write_on(self.streams.main(), offset, values)
    }

    fn write_on<T: Pod>(&self, queue: &dyn Queue, offset: usize, values: &[T]) -> Result<()> {
        // SAFETY: the control block is mapped, and the copy is waited for.
        unsafe {
            queue.copy(self.heap.segment + offset, values.as_ptr() as usize, size_of_val(values))
        }?;
        queue.finish()
    }

    /// Resets the states of the teams with these numbers, which no kernel is using.
    fn reset_teams(&self, teams: Range<usize>) -> Result<()> {
        const WORDS: usize = abi::TEAM_CLAIM / size_of::<u32>() + 1;
        const BOTH_STATES: usize = abi::TEAM_BYTES + abi::STREAM_BYTES;
        let (first, count) = (teams.start, teams.len());
        let (epochs, queue) = (vec![[abi::FIRST_EPOCH; WORDS]; count], self.streams.main());
        let (dst, src, bytes) =
            (self.heap.segment + abi::team_state(first), epochs.as_ptr() as usize, 4 * WORDS);
        // SAFETY: the control block is mapped, no kernel uses these states, and the copy is waited for.
        unsafe {
            queue.zero(dst, count * BOTH_STATES)?;
            let (dst_step, src_step) = (BOTH_STATES as isize, bytes as isize);
            queue.copy_rows(Rows { dst, dst_step, src, src_step, bytes, count })?;
        }
        queue.finish()
    }
}
