//! The collectives: their codes, the methods that kernels call, and each one's checks and
//! algorithm.

use bytemuck::Pod;

use super::accumulator::Accumulator;
use super::algorithm::one_shot_push::{Incoming, Receiver};
use super::algorithm::{
    direct_pull, direct_push, pairwise_exchange, relayed_broadcast, two_shot_reduce,
};
use super::fragment::Parts;
use super::members::{BATCH, each};
use super::plan::{Collective, Operands, Plan, in_place};
use super::{Digest, Round};
use crate::abi::{Code, CollectiveArgs, Fault};
use crate::arch::{self, Bits};
use crate::fault::require;
use crate::{Group, Number, Operator, Team, View};

coded! {
    /// Every collective, of kernels, streams and hosts. Those that kernels and streams make must be
    /// among the first 16, since a header's digest has four bits for the call.
    Call {
        /// A barrier that does not complete transfers.
        Sync = "sync",
        /// A barrier.
        Barrier = "barrier",
        /// An all-reduce.
        Reduce = "reduce",
        /// A reduce-scatter.
        ReduceScatter = "reducescatter",
        /// A broadcast.
        Broadcast = "broadcast",
        /// An all-gather of equal parts.
        Fcollect = "fcollect",
        /// An all-to-all of equal parts.
        Alltoall = "alltoall",
        /// An all-to-all of unequal parts.
        Alltoallv = "alltoallv",
        /// An all-gather of unequal parts.
        Collect = "collect",
        /// A strided all-to-all.
        Alltoalls = "alltoalls",
        /// An inclusive scan.
        Inscan = "inscan",
        /// An exclusive scan.
        Exscan = "exscan",
        /// A reduction whose result only the root gets.
        ReduceTo = "reduce_to",
        /// A gather to the root.
        Gather = "gather",
        /// A scatter from the root.
        Scatter = "scatter",
        /// Takes the place of a stream collective whose arguments this member has rejected.
        Refused = "a collective with invalid arguments",
        /// A matched send, receive, or both. Only the members that it names take part.
        SendRecv = "sendrecv",
        /// Joining the job.
        Init = "init",
        /// Leaving the job.
        Finalize = "finalize",
        /// Allocating symmetric memory.
        Alloc = "alloc",
        /// Resizing symmetric memory.
        Realloc = "realloc",
        /// Freeing symmetric memory.
        Free = "free",
        /// Returning unused heap memory to the system.
        Trim = "trim",
        /// Splitting a team.
        Split = "split",
        /// Destroying a team.
        Destroy = "destroy",
        /// Loading a kernel.
        Load = "load",
        /// A collective launch.
        Launch = "launch",
        /// Registering the program's own memory as symmetric.
        Borrow = "borrow",
        /// Unregistering that memory.
        Return = "return",
        /// Beginning or ending a measurement of the link model.
        MeasureLinks = "measure_links",
    }
}

/// Every member of the team makes the same calls in the same order, each with one group at a
/// time. The groups may differ in scope and shape.
///
/// A member's buffers are accessed only while it is in the call, so no barrier is needed around a
/// collective.
impl Group {
    /// Waits for the team's other members: `shmem_team_sync`. Each then sees the stores that the
    /// others' groups made before it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn sync(self, team: Team) {
        self.synchronize(team, Digest::of(Call::Sync));
    }

    /// [`sync`](Self::sync) of the world: `shmem_sync_all`.
    #[inline(always)]
    #[track_caller]
    pub fn sync_all(self) {
        self.sync(self.pe.world());
    }

    /// Completes the group's transfers, then does a [`sync`](Self::sync): `shmem_barrier`.
    #[inline(always)]
    #[track_caller]
    pub fn barrier(self, team: Team) {
        self.synchronize(team, Digest::of(Call::Barrier));
    }

    /// [`barrier`](Self::barrier) of the world: `shmem_barrier_all`.
    #[inline(always)]
    #[track_caller]
    pub fn barrier_all(self) {
        self.barrier(self.pe.world());
    }

    #[inline(always)]
    #[track_caller]
    fn synchronize(self, team: Team, digest: Digest) {
        if !self.try_proxied(team, digest, [0; 2], []) {
            Round::open(self, team, digest).sync();
        }
    }

    /// Copies `src` of the member `root` to every member's `dst`, its own too: `shmem_broadcast`.
    /// They have the same length and may be the same buffer.
    #[inline(always)]
    #[track_caller]
    pub fn broadcast<T: Pod>(self, team: Team, dst: View<T>, src: View<T>, root: usize) {
        self.collective(Broadcast(root), Operands { team, dst, src });
    }

    /// Puts the members' `src` one after another in every member's `dst`: `shmem_fcollect`.
    /// `src` may be the first part of `dst` or the caller's own.
    #[inline(always)]
    #[track_caller]
    pub fn fcollect<T: Pod>(self, team: Team, dst: View<T>, src: View<T>) {
        self.collective(Fcollect, Operands { team, dst, src });
    }

    /// Sends part `j` of member `i`'s `src` to part `i` of member `j`'s `dst`: `shmem_alltoall`.
    /// Both have an equal part for each member. They may be the same buffer.
    #[inline(always)]
    #[track_caller]
    pub fn alltoall<T: Pod>(self, team: Team, dst: View<T>, src: View<T>) {
        let part = src.len().checked_div(team.n_pes()).unwrap_or(0);
        self.collective(Alltoall(part), Operands { team, dst, src });
    }

    /// An all-to-all of parts whose lengths only the sender knows.
    ///
    /// The caller sends `src[src_offsets[j]..src_offsets[j + 1]]` to member `j`. What it receives
    /// is packed into `dst` in rank order, and the call fills in `dst_offsets` likewise. Each
    /// list of offsets has one more element than the team has members. No two of the four overlap.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn alltoallv<T: Pod>(
        self,
        team: Team,
        dst: View<T>,
        dst_offsets: View<usize>,
        src: View<T>,
        src_offsets: View<usize>,
    ) {
        let call = Operands { team, dst, src };
        call.require_len(src_offsets.len(), 1, team.n_pes() + 1);
        call.require_len(dst_offsets.len(), 1, team.n_pes() + 1);
        let (sent, received) =
            ([src.cast::<u8>(), src_offsets.cast()], [dst.cast::<u8>(), dst_offsets.cast()]);
        let apart =
            |a: View<u8>, b: View<u8>| a.at.max(b.at) >= (a.at + a.len()).min(b.at + b.len());
        let clear = |a| apart(a, sent[0]) && apart(a, sent[1]);
        require(
            clear(received[0]) && clear(received[1]) && apart(received[0], received[1]),
            Fault::Overlap,
            0,
            0,
        );

        let digest = digest(Call::Alltoallv, src, sent[0].len(), 0).with(src_offsets.at);
        if self.try_proxied(
            team,
            digest,
            [dst.at, src.at],
            [received[0].len(), dst_offsets.at, src_offsets.at],
        ) {
            return;
        }
        // SAFETY: the lists have an offset for each member and one more, and `digest` covers the
        // source and its offsets.
        unsafe {
            direct_pull::all_to_all_v(
                Round::open(self, team, digest),
                call,
                dst_offsets,
                src_offsets,
            )
        }
    }

    /// Combines the members' `src` element by element into every member's `dst`, which has the
    /// same length and may be the same buffer: `shmem_reduce`.
    ///
    /// The buffers may hold [`Atomic`](crate::Atomic) words, whose updates must be complete.
    #[inline(always)]
    #[track_caller]
    pub fn reduce<T: crate::Element<Value: Number>>(
        self,
        team: Team,
        dst: View<T>,
        src: View<T>,
        op: impl Operator<T::Value>,
    ) {
        let (dst, src) = (dst.values(), src.values());
        self.collective(Reduce::<false>(op.code()), Operands { team, dst, src });
    }

    /// Reduces `src`, which has a part of `dst`'s length for each member, and gives each member
    /// its part of the result.
    ///
    /// `dst` may be the first part of `src` or the caller's own. The rest of `src` is then left
    /// with unknown contents.
    #[inline(always)]
    #[track_caller]
    pub fn reducescatter<T: Number>(
        self,
        team: Team,
        dst: View<T>,
        src: View<T>,
        op: impl Operator<T>,
    ) {
        self.collective(Reduce::<true>(op.code()), Operands { team, dst, src });
    }
}

/// The digest of a call that only moves data. `reached` is the buffer that peers read or write, and
/// `bytes` is the size of one member's part.
#[inline(always)]
fn digest<T: Pod>(call: Call, reached: View<T>, bytes: usize, root: usize) -> Digest {
    let collective_args = CollectiveArgs::moving(bytes, size_of::<T>(), root);
    Digest::of(call).on(collective_args).with(reached.len() * size_of::<T>()).with(reached.at)
}

/// A broadcast from the member of this rank.
#[derive(Clone, Copy)]
pub struct Broadcast(pub usize);

impl<T: Pod> Collective<T> for Broadcast {
    const IS_REPLICATED: bool = true;

    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let (Operands { team, dst, src }, root) = (call, self.0);
        call.require_len(dst.len(), 1, src.len());
        call.require(root < team.n_pes(), Fault::NoSuchRoot, root, team.n_pes());
        Plan {
            digest: digest(Call::Broadcast, src, src.len() * size_of::<T>(), root).with(root),
            outgoing: (team.my_pe() == root).then_some(Parts::one(src.at)),
            results: Parts::one(dst.at),
        }
    }

    #[inline(always)]
    fn in_place(self, Operands { dst, src, .. }: Operands<T>) -> bool {
        in_place(dst.at, 1, src.at, 0, src.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, round: Round, call: Operands<T>, in_place: bool) {
        // SAFETY: the call has been checked, and `round` has the digest of its plan.
        unsafe { relayed_broadcast::broadcast(round, call, self.0 as u32, in_place) }
    }
}

impl<T> Receiver<T> for Broadcast {
    #[inline(always)]
    fn receives_from(self, rank: u32) -> bool {
        rank == self.0 as u32
    }

    #[inline(always)]
    unsafe fn all(self, incoming: Incoming<'_>, results: Parts) {
        // SAFETY: `results` is in a heap, as `all` requires, and `plan` checked that the root is a
        // member.
        unsafe { incoming.deliver::<T>(results.at, incoming.batch(self.0 as u32, 1)[0]) }
    }
}

/// An all-gather of equal parts.
#[derive(Clone, Copy)]
pub struct Fcollect;

impl<T> Receiver<T> for Fcollect {}
impl<T: Pod> Collective<T> for Fcollect {
    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let Operands { team, dst, src } = call;
        call.require_len(dst.len(), team.n_pes(), src.len());
        let bytes = src.len() * size_of::<T>();
        Plan {
            digest: digest(Call::Fcollect, dst, bytes, 0),
            outgoing: Some(Parts::one(src.at)),
            results: Parts::each(dst.at, bytes),
        }
    }

    #[inline(always)]
    fn in_place(self, Operands { team, dst, src }: Operands<T>) -> bool {
        in_place(dst.at, team.n_pes(), src.at, team.my_pe(), src.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, round: Round, call: Operands<T>, in_place: bool) {
        // SAFETY: the call has been checked, and `round` has the digest of its plan.
        unsafe { direct_push::all_gather(round, call, in_place) }
    }
}

/// An all-to-all whose parts have this many elements.
#[derive(Clone, Copy)]
pub struct Alltoall(pub usize);

impl<T> Receiver<T> for Alltoall {}
impl<T: Pod> Collective<T> for Alltoall {
    #[inline(always)]
    fn plan(self, call: Operands<T>) -> Plan {
        let Operands { team, dst, src } = call;
        call.require_len(src.len(), team.n_pes(), self.0);
        call.require_len(dst.len(), team.n_pes(), self.0);
        let bytes = self.0 * size_of::<T>();
        Plan {
            digest: digest(Call::Alltoall, dst, bytes, 0).with((dst.at == src.at).into()),
            outgoing: Some(Parts::each(src.at, bytes)),
            results: Parts::each(dst.at, bytes),
        }
    }

    #[inline(always)]
    fn in_place(self, Operands { dst, src, .. }: Operands<T>) -> bool {
        in_place(dst.at, 1, src.at, 0, src.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, round: Round, call: Operands<T>, in_place: bool) {
        // SAFETY: the call has been checked, and `round` has the digest of its plan.
        unsafe { pairwise_exchange::all_to_all(round, call, self.0, in_place) }
    }
}

/// A reduction. Every member gets the whole result, or one part of it if it is `SCATTERED`.
#[derive(Clone, Copy)]
pub struct Reduce<const SCATTERED: bool>(pub Code);

impl<T: Number, const SCATTERED: bool> Collective<T> for Reduce<SCATTERED> {
    const IS_REPLICATED: bool = !SCATTERED;

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn plan(self, call: Operands<T>) -> Plan {
        let Operands { team, dst, src } = call;
        let (bytes, detail) = (dst.len() * size_of::<T>(), (T::DTYPE as u32) << 8 | self.0 as u32);
        let digest = |call| {
            let digest = Digest::of(call).on(CollectiveArgs { bytes, detail });
            digest.with(detail as usize).with(src.len()).with(src.at)
        };
        let (digest, outgoing) = if SCATTERED {
            call.require_len(src.len(), team.n_pes(), dst.len());
            (digest(Call::ReduceScatter), Parts::each(src.at, bytes))
        } else {
            call.require_len(dst.len(), 1, src.len());
            (digest(Call::Reduce).with(dst.at), Parts::one(src.at))
        };
        Plan { digest, outgoing: Some(outgoing), results: Parts::one(dst.at) }
    }

    #[inline(always)]
    fn in_place(self, Operands { team, dst, src }: Operands<T>) -> bool {
        let (parts, own) = if SCATTERED { (team.n_pes(), team.my_pe()) } else { (1, 0) };
        in_place(src.at, parts, dst.at, own, dst.len() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn large(self, round: Round, call: Operands<T>, in_place: bool) {
        // SAFETY: the call has been checked, and `round` has the digest of its plan.
        unsafe {
            if SCATTERED {
                direct_pull::reduce_scatter(round, call, self.0, in_place)
            } else {
                two_shot_reduce::all_reduce(round, call, self.0)
            }
        }
    }
}

impl<T: Number, const SCATTERED: bool> Receiver<T> for Reduce<SCATTERED> {
    #[inline(always)]
    unsafe fn all(self, incoming: Incoming<'_>, results: Parts) {
        let mut totals = Accumulator::<T, u64>::new(self.0);
        // SAFETY: `results` is in a heap, and each batch consists of members that send this
        // fragment.
        unsafe {
            incoming.round.members.batches(
                #[inline(always)]
                |first, count| totals.add(incoming.batch(first, count), count),
            );
            incoming.deliver::<T>(results.at, totals.result());
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn lane(self, incoming: Incoming<'_>, results: Parts, sender: Option<u32>, word: u64) {
        let (mut words, mut totals) =
            ([Bits::default(); BATCH], Accumulator::<T, u64>::new(self.0));
        let Incoming { round, fragment, .. } = incoming;
        each(BATCH as u32, |k| {
            // A fragment's byte offset is also the rank of its first lane.
            let half =
                |bit| u64::from(arch::shuffle((word >> bit) as u32, fragment.offset | k as u32));
            words[k] = (half(0) | half(32) << 32).into();
        });
        totals.add(words, round.members.count);
        if sender == Some(0) {
            // SAFETY: `results` is in a heap, and a lane with a sender has a fragment within it.
            unsafe { fragment.store_in::<T>(results.at, totals.result()) };
        }
    }
}
