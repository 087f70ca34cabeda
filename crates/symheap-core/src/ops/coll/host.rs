//! What the host's algorithms of more than one step have in common.

use crate::base::{Signature, host_copy};
use crate::ops::CopyPath;
use crate::pe::Pe;
use crate::team::{Channel, Exchange};
use crate::{Error, ErrorKind, Result, ensure};

/// One member's state during a collective on the host.
pub struct HostCall<'a> {
    pub pe: &'a Pe,
    pub channel: &'a Channel,
    /// Makes the copies: the CPU does, or the GPU if either buffer is in the device space.
    pub path: CopyPath<'a>,
    pub exchange: Exchange<'a>,
    pub signature: Signature,
    /// See [`Collective::is_constant`](super::Collective::is_constant).
    pub is_constant: bool,
}

impl<'a> HostCall<'a> {
    /// Begins a call whose source is no constant.
    pub fn new(pe: &'a Pe, channel: &'a Channel, path: CopyPath<'a>, signature: Signature) -> Self {
        Self { pe, channel, path, exchange: channel.enter(), signature, is_constant: false }
    }

    /// Returns the number of members, and this one's rank.
    pub fn team(&self) -> (usize, usize) {
        (self.channel.members.size(), self.channel.rank)
    }

    /// Translates this PE's symmetric address `at` to member `rank`.
    pub fn on(&self, rank: usize, at: usize) -> usize {
        self.pe.on(self.channel.members.pes()[rank], at)
    }

    /// Translates an address in the source to member `rank`. A constant is read locally instead.
    pub fn source(&self, rank: usize, at: usize) -> usize {
        if self.is_constant { at } else { self.on(rank, at) }
    }

    /// Completes this member's copies, and waits until the others have completed theirs.
    pub fn sync(&mut self) -> Result<()> {
        self.sync_with_share(0)
    }

    /// Does the same, and tells the others one word, such as this member's size in a collect.
    pub fn sync_with_share(&mut self, share: usize) -> Result<()> {
        if let Err(error) = self.path.finish() {
            return Err(self.exchange.refuse(self.signature.call, &error));
        }
        // SAFETY: the outbox is ours until the step, and has room for a word.
        unsafe { host_copy(self.exchange.outbox(), &raw const share as usize, size_of::<usize>()) };
        self.exchange.step(self.signature, size_of::<usize>())
    }

    /// Returns the word that member `rank` posted in the latest [`sync_with_share`](Self::sync_with_share).
    pub fn share(&self, rank: usize) -> usize {
        // SAFETY: a member's payload is aligned, begins with its share, and stays until our next step.
        unsafe { (self.exchange.inbox(rank).0 as *const usize).read_volatile() }
    }

    /// Takes the first step of a call in which only `root` has the symmetric buffer `at`. Returns
    /// the address at which this member accesses that buffer.
    pub fn sync_with_root(&mut self, root: usize, at: usize) -> Result<usize> {
        self.sync_with_share(self.pe.symmetric_offset(at) as usize)?;
        self.reach(root, self.share(root) as u64)
    }

    /// Returns the address of member `rank`'s buffer at a [symmetric offset](Pe::symmetric_offset),
    /// and changes to a path that can access it.
    pub fn reach(&mut self, rank: usize, offset: u64) -> Result<usize> {
        if offset & Signature::ON_DEVICE == 0 {
            let (at, pe) =
                (self.pe.own_segment() + offset as usize, self.channel.members.pes()[rank]);
            return self.pe.globals.map_for(at, &[pe]).map(|()| self.pe.on(pe, at));
        }
        if matches!(self.path, CopyPath::Cpu) {
            self.path = CopyPath::new(self.pe, true)?;
        }
        Ok(self.on(rank, self.pe.gpu()?.heap.segment + (offset & !Signature::ON_DEVICE) as usize))
    }

    /// Ends the job for an error that the other members have not been told of. They would wait for
    /// this one for ever.
    pub fn fail(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Invalid => error,
            _ => self.pe.job.abort_for(&error.on(self.pe.me)),
        }
    }

    /// Returns the shares that the members posted in the latest step of a collect, and checks them
    /// against the buffers. An algorithm in which only this member reads its source gives
    /// `buffered`, which is how much of that it reads before it writes.
    pub fn shares(
        &self,
        [dst, src]: [usize; 2],
        room: usize,
        buffered: Option<usize>,
    ) -> Result<Vec<usize>> {
        let shares: Vec<_> =
            (0..self.channel.members.size()).map(|rank| self.share(rank)).collect();
        let (total, most) = (shares.iter().sum::<usize>(), *shares.iter().max().unwrap_or(&0));
        let read = if buffered.is_some() { shares[self.channel.rank] } else { most };
        check_room(total, room)?;
        let is_safe =
            most <= buffered.unwrap_or(0) || read == 0 || dst + total <= src || src + read <= dst;
        ensure!(
            is_safe || shares.len() == 1 && dst == src,
            Invalid,
            "source and destination overlap"
        );
        Ok(shares)
    }
}

/// Checks that the `total` bytes of a collect fit its destination.
pub fn check_room(total: usize, room: usize) -> Result<()> {
    ensure!(
        total <= room,
        Invalid,
        "the members give {total} bytes, and the destination has {room}"
    );
    Ok(())
}
